"""Reader for Langfuse: a downloaded trace, an API trace, or a list of observations or traces."""

from dataclasses import replace
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_list,
    to_text,
)
from mast_ci.traces.model import Trace
from mast_ci.traces.spans.conventions import parse_langchain_result
from mast_ci.traces.spans.dialects import KIND_ATTRIBUTE
from mast_ci.traces.spans.records import parse_attributes
from mast_ci.traces.spans.runs import build_span_traces
from mast_ci.traces.spans.span import Span, to_nanoseconds

_GENERIC_KINDS = ("SPAN", "EVENT", "CHAIN", "")
_NO_OBSERVATIONS_GAP = (
    "The file contains the input and the output of the trace, and none of its observations."
)
_TRACE_KEYS = frozenset(("id", "timestamp", "input", "output"))
_LANGFUSE_KEYS = frozenset(("htmlPath", "html_path", "bookmarked", "observations"))


def matches(data: Any) -> bool:
    return _has_observations(data) or bool(_get_summaries(data))


def _get_summaries(data: Any) -> list[JsonObject]:
    """Return the traces in `data` if all are summaries, with input, output and at most observation ids."""
    traces = to_list(get_nested(data, "data") or data)
    are_summaries = all(
        isinstance(trace, dict)
        and trace.keys() >= _TRACE_KEYS
        and not _LANGFUSE_KEYS.isdisjoint(trace)
        and not filter_objects(trace.get("observations"))
        for trace in traces
    )
    return traces if are_summaries else []


def _has_observations(data: Any) -> bool:
    return any(
        "type" in observation
        and get_first(observation, "startTime", "start_time")
        and (get_first(observation, "traceId", "trace_id") or get_nested(data, "observations"))
        and "attributes" not in observation
        for observation in _get_observations(data)[:1]
    )


def read(data: Any) -> list[Trace]:
    if summaries := _get_summaries(data):
        traces = build_span_traces(
            _make_root_span(summary, summary["id"], to_nanoseconds(summary["timestamp"]), 0)
            for summary in summaries
        )
        return [replace(trace, gaps=[*trace.gaps, _NO_OBSERVATIONS_GAP]) for trace in traces]
    spans = [_parse_observation(observation) for observation in _get_observations(data)]
    trace_record = get_nested(data, "trace") or data
    if spans and isinstance(trace_record, dict) and (trace_record.get("input") or trace_record.get("output")):
        # The trace-level input and output may be absent from every observation.
        start, end = min(span.start for span in spans) - 1, max(max(span.start, span.end) for span in spans)
        spans.append(_make_root_span(trace_record, spans[0].trace_id, start, end))
    return build_span_traces(spans)


def _make_root_span(trace: JsonObject, trace_id: str, start: int, end: int) -> Span:
    attributes = {KIND_ATTRIBUTE: "CHAIN"} | {
        f"{side}.value": trace.get(side) for side in ("input", "output")
    }
    return Span(trace_id, "", None, to_text(trace.get("name")), start, max(start, end), attributes)


def _get_observations(data: Any) -> list[JsonObject]:
    return filter_objects(
        get_nested(data, "observations")
        or get_nested(data, "trace", "observations")
        or get_nested(data, "data")
        or data
    )


def _parse_observation(observation: JsonObject) -> Span:
    span_input, output = decode_json(observation.get("input")), observation.get("output")
    kind, metadata = to_text(observation["type"]).upper(), decode_json(observation.get("metadata"))
    attributes = parse_attributes(get_nested(metadata, "attributes"))
    attributes.setdefault("metadata", metadata)
    # Older LangChain integrations save a tool as a plain span.
    if kind in _GENERIC_KINDS and parse_langchain_result(output):
        kind = "TOOL"
    if kind not in _GENERIC_KINDS and attributes.get("gen_ai.operation.name") != "invoke_agent":
        attributes[KIND_ATTRIBUTE] = kind
    if kind == "GENERATION" and isinstance(span_input, list):
        # Those integrations also list tool definitions among the messages.
        tools = [message["content"] for message in span_input if _is_tool_definition(message)]
        span_input = {
            "messages": [message for message in span_input if not _is_tool_definition(message)],
            "tools": tools,
        }
    usage = get_first(observation, "usageDetails", "usage_details", "usage")
    fields = {
        "input.value": span_input,
        "output.value": output,
        "llm.token_count.total": get_nested(usage, "total"),
    }
    failed = observation.get("level") == "ERROR"
    return Span(
        trace_id=to_text(get_first(observation, "traceId", "trace_id")),
        id=observation["id"],
        parent_id=get_first(observation, "parentObservationId", "parent_observation_id"),
        name=to_text(observation.get("name")),
        start=to_nanoseconds(get_first(observation, "startTime", "start_time")),
        end=to_nanoseconds(get_first(observation, "endTime", "end_time")),
        attributes=attributes | {key: value for key, value in fields.items() if value is not None},
        error=to_text(get_first(observation, "statusMessage", "status_message")) if failed else None,
    )


def _is_tool_definition(message: Any) -> bool:
    content = get_nested(message, "content")
    return (
        get_nested(message, "role") == "tool"
        and isinstance(content, dict)
        and "tool_call_id" not in message
        and bool(content.keys() & {"function", "input_schema"})
    )
