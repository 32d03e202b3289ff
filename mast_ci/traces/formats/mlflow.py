"""Reader for MLflow traces from `Trace.to_json()` or the API. Span attributes are JSON-encoded strings."""

from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_list,
    to_optional_text,
)
from mast_ci.traces.model import Trace
from mast_ci.traces.spans.records import parse_span
from mast_ci.traces.spans.runs import build_span_traces
from mast_ci.traces.spans.span import Span


def matches(data: Any) -> bool:
    return any(
        _get_span_records(trace) and trace.keys() & {"info", "trace_info"}
        for trace in _get_trace_records(data)[:1]
    )


def read(data: Any) -> list[Trace]:
    return build_span_traces(
        _parse_record(record, trace)
        for trace in _get_trace_records(data)
        for record in _get_span_records(trace) or trace["data"]["spans"]
    )


def _get_trace_records(data: Any) -> list[JsonObject]:
    return filter_objects(
        to_list(decode_json(get_first(data, "traces", "trace")) or data if isinstance(data, dict) else data)
    )


def _get_span_records(trace: JsonObject) -> list[JsonObject]:
    return filter_objects(get_nested(trace, "data", "spans") or trace.get("spans"))


def _parse_record(record: JsonObject, trace: JsonObject) -> Span:
    span = parse_span(record)
    span.trace_id = (
        to_optional_text(get_first(trace.get("info") or {}, "trace_id", "request_id")) or span.trace_id
    )
    return span
