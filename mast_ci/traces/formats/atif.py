"""Reader for Harbor's Agent Trajectory Interchange Format (ATIF)."""

from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_iso_date,
    to_optional_text,
    to_text,
)
from mast_ci.providers.content import extract_text, parse_tool_definitions
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import (
    Event,
    MessageEvent,
    ToolCallEvent,
    ToolResultEvent,
    UnparsedEvent,
    build_trace,
)
from mast_ci.traces.messages import ROLES, assign_source
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import TOOL_CALL_LABEL, contains_tool_call, flag_unparsed

_PARSED_KEYS = {"tool_calls", "extra", "metrics"}


def matches(data: Any) -> bool:
    return str(get_nested(data, "schema_version")).upper().startswith("ATIF")


def read(data: Any) -> list[Trace]:
    steps, agent = data["steps"], to_optional_text(get_nested(data, "agent", "name"))
    trace = build_trace(
        event for index, step in enumerate(steps) for event in assign_source(_parse_step(step), index, agent)
    )
    trace.id = to_optional_text(data.get("session_id"))
    trace.tools = parse_tool_definitions(get_nested(data, "agent", "tool_definitions")) or None
    trace.tokens = sum(get_total_tokens(step.get("metrics")) for step in steps) or None
    trace.date = next(filter(None, (to_iso_date(step.get("timestamp")) for step in steps)), None)
    return [trace]


def _parse_step(step: JsonObject) -> list[Event]:
    calls = filter_objects(step.get("tool_calls"))
    events: list[Event] = [
        MessageEvent("reasoning", extract_text(step.get("reasoning_content"))),
        MessageEvent(ROLES[step["source"]], extract_text(step.get("message"))),
        *(
            ToolCallEvent(to_text(call["function_name"]), call.get("arguments"), call.get("tool_call_id"))
            for call in calls
        ),
    ]
    for index, result in enumerate(filter_objects(get_nested(step, "observation", "results"))):
        content = result.get("content")
        text = extract_text(
            decode_json(content) if get_nested(decode_json(content), "type") == "text" else content
        )
        call_id = result.get("source_call_id") or (
            calls[index].get("tool_call_id") if index < len(calls) else None
        )
        failed = get_first(result.get("extra") or {}, "tool_result_is_error", "is_error")
        event = (
            ToolResultEvent(text, call_id, failed=bool(failed)) if call_id else MessageEvent("system", text)
        )
        events += flag_unparsed(result, [event], ("extra", "subagent_trajectory_ref"))
        if result.get("subagent_trajectory_ref"):
            events.append(UnparsedEvent("a sub-agent's steps, which are in a separate trajectory"))
    remaining_fields = {key: step[key] for key in step.keys() - _PARSED_KEYS}
    if calls and not get_nested(step, "observation", "results") and contains_tool_call(remaining_fields):
        events.append(UnparsedEvent(TOOL_CALL_LABEL))
    return flag_unparsed(step, events, ("extra",))
