"""Reader for AppWorld logs from the MAST study, with a supervisor and one agent for each app."""

import re
from textwrap import dedent
from typing import Any

from mast_ci.traces.events import Event, HandoffEvent, MessageEvent, build_trace
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import LogEntry, extract_log, split_log

_BANNER = re.compile(r"^ *\*{5,} *Task \d+/\d+ \((?P<id>[^)\n]*)\) *\*{5,} *$", re.MULTILINE)
_HEADER = re.compile(
    r"^ *(?:Response from (?P<speaker>\w+) Agent|Reply from (?P<replier>\w+) Agent to Supervisor"
    r"|Entering (?P<entered>\w+) Agent message loop|Exiting \w+ Agent message loop"
    r"|(?P<input>Message to \w+ Agent|Code Execution Output|Response from send_message API)) *$",
    re.MULTILINE,
)


def matches(data: Any) -> bool:
    return any(match["speaker"] == "Supervisor" for match in _HEADER.finditer(extract_log(data)))


def read(data: Any) -> list[Trace]:
    traces = []
    for task in split_log(extract_log(data), _BANNER):
        if _HEADER.search(task.text):
            trace = build_trace(
                _parse_log_entry(entry, task.line + bool(task.header))
                for entry in split_log(task.text, _HEADER)
            )
            trace.id = trace.scenario = task.header.get("id")
            traces.append(trace)
    return traces


def _parse_log_entry(entry: LogEntry, first_line: int) -> Event:
    text, line = dedent(entry.text).strip(), first_line + entry.line
    # One app is spelt both "spotify" and "Spotify".
    names = {group: name.capitalize() for group, name in entry.header.items()}
    if "entered" in names:
        return HandoffEvent(names["entered"], text, "Supervisor", line)
    if agent := names.get("speaker") or names.get("replier"):
        return MessageEvent("assistant", text, agent, line)
    return MessageEvent("user", text, None, line)
