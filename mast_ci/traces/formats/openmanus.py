"""Reader for OpenManus logs."""

import re
from collections.abc import Iterator
from typing import Any

from mast_ci.json_values import to_iso_date
from mast_ci.traces.envelopes import apply_envelope_metadata
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import LOGURU_HEADER, extract_log, split_log

_THOUGHTS = re.compile(r"✨ (.{1,60}?)'s thoughts: ?(.*)", re.DOTALL)
_ARGUMENTS = re.compile(r"🔧 Tool arguments: (.*)", re.DOTALL)
_ACTIVATION = re.compile(r"🔧 Activating tool: '([^']+)'")
_RESULT = re.compile(
    r"🎯 Tool '([^']+)' completed its mission! Result: (?:Observed output of cmd `[^`]*` executed:\n)?(.*)",
    re.DOTALL,
)
_PROMPT = re.compile(r"^Enter your prompt: (?!\d{4}-)(.+)", re.MULTILINE)
_TOKENS = re.compile(r" - Token usage: Input=(\d{1,12}), Completion=(\d{1,12})")
_IGNORED_ENTRY = re.compile(r"Token usage: |Executing step |🛠️? .* selected \d|🧰 Tools being prepared")


def matches(data: Any) -> bool:
    return "| app.agent.toolcall:" in extract_log(data)


def read(data: Any) -> list[Trace]:
    log = extract_log(data)
    prompt, header = _PROMPT.search(log), LOGURU_HEADER.search(log)
    trace = build_trace(_parse_log(log), task=prompt[1] if prompt else None)
    trace.tokens = (
        sum(int(input_tokens) + int(output_tokens) for input_tokens, output_tokens in _TOKENS.findall(log))
        or None
    )
    trace.date = to_iso_date(header and header["date"])
    return [apply_envelope_metadata(trace, data)]


def _parse_log(log: str) -> Iterator[Event]:
    agent = arguments = None
    for entry in split_log(log, LOGURU_HEADER):
        if match := _THOUGHTS.match(entry.text):
            agent = match[1]
            yield MessageEvent("assistant", match[2], agent, entry.line)
        elif match := _ARGUMENTS.match(entry.text):
            arguments = match[1]
        elif match := _ACTIVATION.match(entry.text):
            yield ToolCallEvent(match[1], arguments, None, agent, entry.line)
            # The log has the arguments of only the first call in each step.
            arguments = None
        elif match := _RESULT.match(entry.text):
            yield ToolResultEvent(match[2], name=match[1], agent=agent, source=entry.line)
        elif not _IGNORED_ENTRY.match(entry.text):
            yield MessageEvent("system", entry.text, None, entry.line)
