"""Reader for SWE-agent `.traj` files."""

import re
from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_count, to_optional_text, to_text
from mast_ci.providers.content import extract_text
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unparsed

# SWE-agent has no error flag. These are the error messages of its built-in tools.
_ERROR_PREFIX = re.compile(
    r"\s*(?:(?:OBSERVATION|Observation):\s*)?(?:Your proposed edit has introduced new syntax error"
    r"|Your edit was not applied|No replacement was performed|Invalid `(?:view_range|insert_line|path)`"
    r"|No file open|File \S+ not found|Directory \S+ not found|The path \S+ does not exist"
    r"|File already exists at|EXECUTION TIMED OUT|COMMAND FAILED TO EXECUTE"
    r"|Your bash command contained syntax"
    r"|(?s:The command '.{0,5000}?' was cancelled because)|Traceback \(most recent call last\)|Error:)"
)


def matches(data: Any) -> bool:
    return isinstance(data, dict) and {"trajectory", "history", "info"} <= data.keys()


def read(data: Any) -> list[Trace]:
    """Parse `history`, which has the same steps as `trajectory` and also includes the task."""
    status = to_text(get_nested(data, "info", "exit_status"))
    events: list[Event] = []
    for index, message in enumerate(data["history"]):
        if not message.get("is_demo"):
            has_pending_call = bool(events) and isinstance(events[-1], ToolCallEvent)
            events += assign_source(
                _parse_record(message, has_pending_call), index, to_optional_text(message.get("agent"))
            )
    trace = build_trace(events)
    # The history may lack the last action, which only ends the run.
    action_count = sum(
        step.get("action") not in (None, "") for step in filter_objects(data["trajectory"])[:-1]
    )
    if action_count > sum(isinstance(event, ToolCallEvent) for event in events):
        trace.gaps.append("The file's `trajectory` has more actions than its `history`, which was read.")
    counts = (get_nested(data, "info", "model_stats", key) for key in ("tokens_sent", "tokens_received"))
    trace.tokens = sum(to_count(count) or 0 for count in counts) or None
    if "exit_" in status:
        trace.crash = status
    return [trace]


def _parse_record(message: JsonObject, has_pending_call: bool) -> list[Event]:
    text = extract_text(message.get("content"))
    if ids := message.get("tool_call_ids"):
        return [ToolResultEvent(text, call_id, failed=bool(_ERROR_PREFIX.match(text))) for call_id in ids]
    # Without function calling, the action is a command line and its result the next user message.
    if message.get("action") and not message.get("tool_calls"):
        command = message["action"].strip()
        return [
            MessageEvent("assistant", message.get("thought") or text),
            ToolCallEvent("bash", {"command": command}),
        ]
    if has_pending_call and message["role"] == "user":
        return flag_unparsed(message, [ToolResultEvent(text, failed=bool(_ERROR_PREFIX.match(text)))])
    return parse_message(message)
