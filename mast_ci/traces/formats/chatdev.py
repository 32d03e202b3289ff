"""Reader for ChatDev logs."""

import re
from collections.abc import Iterator
from typing import Any

from mast_ci.traces.envelopes import apply_envelope_metadata
from mast_ci.traces.events import Event, MessageEvent, build_trace
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import extract_log, split_log

_HEADER = re.compile(
    r"^\[\d{4}-\d\d-\d\d [\d:]+ [A-Z]+\] "
    r"(?:(?P<speaker>[\w ]{1,60}): \*\*(?:(?P<start>\[Start Chat\])|[\w ]{1,60}<->[^*\n]*)\*\*$)?",
    re.MULTILINE,
)
_TASK = re.compile(r"^\*\*task_prompt\*\*: (.*?)\s^\*\*project_name\*\*", re.MULTILINE | re.DOTALL)
_TOKENS = re.compile(r"^total_tokens: (\d{1,12})$", re.MULTILINE)
_IGNORED_PREFIXES = ("flask app.py did not start", "HTTP Request: ", "**[OpenAI_Usage_Info Receive]**")


def matches(data: Any) -> bool:
    log = extract_log(data)
    return ("**ChatDev Starts**" in log or "**[Start Chat]**" in log) and bool(_HEADER.search(log))


def read(data: Any) -> list[Trace]:
    log = extract_log(data)
    task = _TASK.match(log, max(0, log.find("**task_prompt**: ")))
    trace = build_trace(_parse_log(log), task=task[1].strip() if task else None)
    trace.tokens = sum(map(int, _TOKENS.findall(log))) or None
    return [apply_envelope_metadata(trace, data)]


def _parse_log(log: str) -> Iterator[Event]:
    seen_prompts = set()
    for entry in split_log(log, _HEADER):
        speaker, text = entry.header.get("speaker"), entry.text
        if not speaker:
            if not text.startswith(_IGNORED_PREFIXES):
                yield MessageEvent("system", text, None, entry.line)
            continue
        # Each turn repeats the listener's role prompt, in brackets.
        prompt, bracket, remainder = text.partition("]\n\n")
        if bracket and prompt.startswith("["):
            text = remainder
            if prompt not in seen_prompts:
                seen_prompts.add(prompt)
                yield MessageEvent("system", prompt[1:], None, entry.line)
        yield MessageEvent("user" if "start" in entry.header else "assistant", text, speaker, entry.line)
