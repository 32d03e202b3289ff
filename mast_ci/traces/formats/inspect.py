"""Reader for Inspect logs, as JSON or `.eval` archives. Each sample and epoch is one run."""

from typing import Any

from mast_ci.json_values import (
    JsonObject,
    filter_objects,
    get_nested,
    map_strings,
    to_count,
    to_iso_date,
    to_optional_text,
)
from mast_ci.providers.content import parse_tool_definitions
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import ToolCallEvent, build_trace
from mast_ci.traces.messages import parse_messages
from mast_ci.traces.model import Trace, TraceError

_ATTACHMENT_PREFIX = "attachment://"


def matches(data: Any) -> bool:
    return isinstance(get_nested(data, "eval"), dict) and "status" in data


def read(data: Any) -> list[Trace]:
    if not data.get("samples"):
        raise TraceError("is an Inspect log without samples", "Run the evaluation without --no-log-samples.")
    return [_parse_sample(sample) for sample in data["samples"]]


def _parse_sample(sample: JsonObject) -> Trace:
    messages, attachments = sample["messages"], sample.get("attachments")
    if attachments:
        messages = map_strings(
            messages,
            lambda text: (
                attachments.get(text[len(_ATTACHMENT_PREFIX) :], text)
                if text.startswith(_ATTACHMENT_PREFIX)
                else text
            ),
        )
    events = parse_messages(messages)
    trace = build_trace(events)
    call_ids = {event.id for event in events if isinstance(event, ToolCallEvent)}
    tool_events = (record for record in filter_objects(sample.get("events")) if record.get("event") == "tool")
    # An agent's `submit` becomes its last message.
    if unlisted_calls := [
        record
        for record in tool_events
        if record.get("id") not in call_ids and record.get("function") != "submit"
    ]:
        tool_name = unlisted_calls[0].get("function")
        trace.gaps.append(f"The events contain calls that the messages lack, such as '{tool_name!s:.60}'.")
    trace.scenario, trace.trial = to_optional_text(sample.get("id")), to_count(sample.get("epoch"))
    trace.id = f"{trace.scenario}-{trace.trial}"
    trace.date = to_iso_date(sample.get("started_at"))
    trace.tokens = sum(map(get_total_tokens, (sample.get("model_usage") or {}).values())) or None
    offered_tools = [
        tool for event in filter_objects(sample.get("events")) for tool in filter_objects(event.get("tools"))
    ]
    trace.tools = parse_tool_definitions(offered_tools) or None
    if limit := get_nested(sample, "limit", "type"):
        trace.crash = f"the {limit} limit was reached"
    trace.crash = to_optional_text(get_nested(sample, "error", "message")) or trace.crash
    return trace
