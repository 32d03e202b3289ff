"""Detection of data that is missing from a run's spans or that produced no step."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from mast_ci.json_values import decode_json, get_first, get_nested, to_text
from mast_ci.providers.registry import OPENAI_CHAT
from mast_ci.traces.calls.activity import Activity, ModelCall, ToolExecution
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent
from mast_ci.traces.model import Trace
from mast_ci.traces.spans.payloads import find_messages, is_truncated, parse_response_payload, repair_events
from mast_ci.traces.spans.span import DROPPED_COUNT_ATTRIBUTE, Span
from mast_ci.traces.unparsed import contains_text, contains_tool_call

_RESPONSE_ATTRIBUTES = (
    "output.value",
    "llm.output_messages.",
    "gen_ai.completion.",
    "gen_ai.output.messages",
)
_BODY_ATTRIBUTES = ("input.value", "output.value", "gen_ai.input.messages", "gen_ai.output.messages")
_CALL_ATTRIBUTES = (
    "llm.output_messages.",
    "gen_ai.output.messages",
    "gen_ai.tool.call.",
    "gen_ai.completion.",
)
_MESSAGE_LIST_PREFIXES = ("llm.input_messages.", "llm.output_messages.")
_ATTRIBUTE_LIMIT_HINT = "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."


def find_export_gaps(spans: list[Span], activities: dict[Span, Activity]) -> Iterator[str]:
    """Yield gaps for data that the exporter dropped or truncated. Call before `merge_activities` mutates
    `activities`.
    """
    span_activities = [(span, activities[span]) for span in spans if span in activities]
    calls = [(span, item) for span, item in span_activities if isinstance(item, ModelCall)]
    for (span, call), next_activity in zip_longest(
        span_activities, [item for _, item in span_activities[1:]]
    ):
        if not isinstance(call, ModelCall):
            continue
        if not (call.outputs or call.error or _reveals_response(next_activity) or has_empty_response(span)):
            yield f"The span '{span.name:.60}' contains no parsable model response."
    if calls and not any(call.inputs for _, call in calls):
        first_span = calls[0][0]
        if contains_text(get_nested(decode_json(first_span.attributes.get("input.value")), "messages")):
            yield f"The span '{first_span.name:.60}' contains model input messages that could not be parsed."
    truncation_lengths = {
        len(span.attributes[key])
        for span, _ in calls
        for key in _BODY_ATTRIBUTES
        if is_truncated(span.attributes.get(key))
    }
    for span, activity in span_activities:
        if _has_dropped_attributes(span) and not _has_complete_bodies(span, activity):
            yield (
                f"The exporter dropped attributes or events of the span '{span.name:.60}'. "
                + _ATTRIBUTE_LIMIT_HINT
            )
        if _has_truncated_text(span, activity, truncation_lengths):
            yield f"The exporter truncated the text of the span '{span.name:.60}'."


def has_empty_response(span: Span) -> bool:
    """Return whether `span` records an empty model response, as opposed to not recording the response."""
    replies = {
        key: decode_json(value)
        for key, value in span.attributes.items()
        if key.startswith(_RESPONSE_ATTRIBUTES) and value is not None
    }
    recorded = [*replies.values(), *(fields for name, fields in span.events if name == "gen_ai.choice")]
    recorded = [
        get_first(response, "choices", "output", "generations") or response
        if isinstance(response, dict)
        else response
        for response in recorded
    ]
    return bool(recorded) and not (
        span.attributes.get(DROPPED_COUNT_ATTRIBUTE) or any(map(_has_content, recorded))
    )


def _has_content(value: Any) -> bool:
    if isinstance(value, dict) and value.get("output") == []:
        return False
    return is_truncated(value) or contains_text(value) or contains_tool_call(value)


def _reveals_response(next_activity: Activity | None) -> bool:
    """Return whether `next_activity` shows the last response: as a tool span, a replay or a separate span."""
    if not isinstance(next_activity, ModelCall):
        return next_activity is not None
    return not next_activity.inputs or any(map(_is_model_output, next_activity.inputs))


def _is_model_output(event: Event) -> bool:
    return isinstance(event, ToolCallEvent) or (isinstance(event, MessageEvent) and event.role == "assistant")


def _has_dropped_attributes(span: Span) -> bool:
    """Return whether the exporter dropped attributes of `span`.

    Not every export has a dropped count. The oldest attributes are dropped first, so a message list then
    lacks index 0.
    """
    attributes = span.attributes
    return bool(attributes.get(DROPPED_COUNT_ATTRIBUTE)) or (
        span.kind == "model"
        and "llm.input_messages.0.message.role" not in attributes
        and "llm.output_messages.0.message.role" not in attributes
        and any(
            key.startswith(_MESSAGE_LIST_PREFIXES) and not key.partition("_messages.")[2].startswith("0.")
            for key in attributes
        )
    )


def _has_complete_bodies(span: Span, activity: Activity) -> bool:
    if not isinstance(activity, ModelCall):
        return not isinstance(activity, ToolExecution) or None not in (activity.arguments, activity.result)
    bodies = sum(isinstance(decode_json(span.attributes.get(key)), dict | list) for key in _BODY_ATTRIBUTES)
    return bool(activity.inputs and activity.outputs) and bodies >= 2


def _has_truncated_text(span: Span, activity: Activity, truncation_lengths: set[int]) -> bool:
    """Return whether text in `activity` was truncated.

    `truncation_lengths` are the lengths of this run's truncated JSON. Text of exactly such a length was also
    truncated.
    """
    if isinstance(activity, ToolExecution):
        length = len(activity.result or "")
        is_round = length >= 100 and (length % 100 == 0 or length.bit_count() == 1)
        return length in truncation_lengths or (is_round and is_truncated(activity.result))
    if not (truncation_lengths and isinstance(activity, ModelCall)):
        return False
    texts = (
        event.text for event in (*activity.inputs, *activity.outputs) if not isinstance(event, ToolCallEvent)
    )
    is_incomplete = not (activity.inputs and activity.outputs)
    return any(len(text) in truncation_lengths for text in texts) or (
        is_incomplete and any(is_truncated(span.attributes.get(key)) for key in _BODY_ATTRIBUTES)
    )


def find_unparsed_span_gaps(spans: list[Span], trace: Trace) -> Iterator[str]:
    """Yield gaps for spans that are not model or tool spans but reference a call missing from `trace`."""
    parsed_names = "\n".join({step.name or step.to or "" for step in trace.steps}).lower()
    assistant_texts = {step.content.strip() for step in trace.steps if step.role == "assistant"}
    parents = {span.parent for span in spans}
    call_span_names = {span.name for span in spans if span.kind in ("model", "tool")}
    for span in spans:
        if span.kind in (None, "agent"):
            is_leaf = span not in parents and span.kind is None
            events = _parse_output_events(span, is_leaf) if is_leaf or span.parent is None else []
            names = [event.name for event in events if isinstance(event, ToolCallEvent)]
            names.append(to_text(get_first(span.attributes, "tool.name", "gen_ai.tool.name")))
            if missing_name := next(
                (name for name in names if not _is_parsed_call(name.lower(), parsed_names)), None
            ):
                yield f"A span references a call to '{missing_name:.60}' that could not be parsed."
            elif is_leaf and (
                _is_unparsed_call(span, events, assistant_texts) or _is_empty_call_span(span, call_span_names)
            ):
                yield f"The span '{span.name:.60}' appears to be a call but has no span kind."


def _is_empty_call_span(span: Span, call_span_names: set[str]) -> bool:
    """Return whether `span` has one of `call_span_names` but no attribute values."""
    return span.name in call_span_names and not any(span.attributes.values())


def _is_parsed_call(name: str, parsed_names: str) -> bool:
    """Return whether `name` is in `parsed_names`, or is a handoff or final-answer tool, whose steps have no
    name.
    """
    return name in parsed_names or name.startswith(("transfer_", "handoff_", "hand_off_", "final_"))


def _parse_output_events(span: Span, is_leaf: bool) -> list[Event]:
    output = span.attributes.get("output.value")
    keywords = ("choices",) if span.parent else ("call", "tool_use", "choices")
    if isinstance(output, str) and not any(keyword in output for keyword in keywords):
        return []
    output = decode_json(output)
    if is_leaf and get_nested(output, "choices"):
        return parse_response_payload(OPENAI_CHAT.get_reply_message(output))
    if span.parent:
        return []
    # A graph state also contains the calls of earlier turns, which belong to other runs.
    return repair_events(find_messages(output)[len(find_messages(span.attributes.get("input.value"))) :])


def _is_unparsed_call(span: Span, events: list[Event], assistant_texts: set[str]) -> bool:
    if get_nested(decode_json(span.attributes.get("output.value")) if events else None, "choices"):
        return any(
            isinstance(event, MessageEvent) and event.text.strip() not in assistant_texts for event in events
        )
    return span.attributes.get("openinference.span.kind") != "CHAIN" and any(
        key.startswith(_CALL_ATTRIBUTES) for key in span.attributes
    )
