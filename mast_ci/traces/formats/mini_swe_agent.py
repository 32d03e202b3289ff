"""Reader for mini-swe-agent `.traj.json` files."""

import re
from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_iso_date, to_optional_text, to_text
from mast_ci.providers.content import extract_text
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message
from mast_ci.traces.model import Trace

_COMMAND = re.compile(r"^```(?:bash|mswea_bash_command)\s*\n(.*?)(?:\n```|\Z)", re.DOTALL | re.MULTILINE)


def matches(data: Any) -> bool:
    return str(get_nested(data, "trajectory_format")).startswith("mini-swe-agent")


def read(data: Any) -> list[Trace]:
    messages = data["messages"]
    events: list[Event] = []
    for index, message in enumerate(messages):
        has_pending_call = bool(events) and isinstance(events[-1], ToolCallEvent)
        events += assign_source(_parse_record(message, has_pending_call), index)
    trace = build_trace(events, final=to_optional_text(get_nested(data, "info", "submission")))
    status = to_optional_text(get_nested(data, "info", "exit_status"))
    trace.crash = None if status == "Submitted" else status
    trace.tokens = (
        sum(get_total_tokens(get_nested(record, "extra", "response", "usage")) for record in messages) or None
    )
    trace.date = next(
        filter(None, (to_iso_date(get_nested(record, "extra", "timestamp")) for record in messages)), None
    )
    return [trace]


def _parse_record(message: JsonObject, has_pending_call: bool) -> list[Event]:
    extra, text = message.get("extra") or {}, extract_text(message.get("content"))
    if message.get("role") == "exit":
        if extra.get("exit_status") != "Submitted":
            return [MessageEvent("system", text)]
        # The command that submits has the submission as its output.
        return [*([ToolResultEvent(text)] if has_pending_call else []), MessageEvent("assistant", text)]
    if "returncode" in extra:
        call_id = message.get("tool_call_id") or message.get("call_id")
        return [
            ToolResultEvent(text or to_text(message.get("output")), call_id, failed=bool(extra["returncode"]))
        ]
    if has_pending_call and message.get("role") == "user" and not extra:
        return [ToolResultEvent(text)]
    items = filter_objects(message.get("output")) or [message]
    events = [event for item in items for event in parse_message(item)]
    if not any(isinstance(event, ToolCallEvent) for event in events):
        commands = [action.get("command") for action in filter_objects(extra.get("actions"))]
        # Version 1 has no `actions`. It runs the code block of a response that has exactly one.
        if "actions" not in extra and message.get("role") == "assistant":
            commands = code_blocks if len(code_blocks := _COMMAND.findall(text)) == 1 else []
        events += [ToolCallEvent("bash", {"command": command}) for command in commands]
    return events
