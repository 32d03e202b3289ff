"""Reader for Magentic-One and AutoGen console logs, and for histories whose roles are speaker names."""

import re
from typing import Any

from mast_ci.json_values import filter_objects
from mast_ci.providers.content import extract_text
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import build_trace
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import extract_log, parse_turn, split_log

_HEADER = re.compile(
    r"^(?:-{10} (?:\w+(?:Message|Event) \((?P<source>[^)\n]+)\)|(?P<name>\w+)) -{10}"
    r"|-{40,}\n\[\d{4}-[\d\-T:.]+\], (?P<role>[^\n:]{1,100}):) *$",
    re.MULTILINE,
)
_FINAL_ANSWER = re.compile(r"^FINAL ANSWER: *(.+)", re.MULTILINE)


def matches(data: Any) -> bool:
    roles = (str(message.get("role")) for message in filter_objects(get_messages(data)[:8]))
    if any(role.startswith("Orchestrator (") for role in roles):
        return True
    speakers = (match[0] for match in _HEADER.finditer(extract_log(data)))
    return any("user" in speaker.lower() or "Orchestrator" in speaker for speaker in speakers)


def read(data: Any) -> list[Trace]:
    if log := extract_log(data):
        turns = split_log(log, _HEADER)
        events = [
            parse_turn(next(iter(entry.header.values()), "system"), entry.text, entry.line) for entry in turns
        ]
    else:
        history = enumerate(get_messages(data))
        events = [
            parse_turn(message["role"], extract_text(message["content"]), index) for index, message in history
        ]
    trace = build_trace(events)
    # The benchmark's harness prints the answer after whichever turn came last.
    if trace.steps and (answers := _FINAL_ANSWER.findall(trace.steps[-1].content)):
        trace.final = answers[-1]
    return [apply_envelope_metadata(trace, data)]
