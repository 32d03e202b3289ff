"""Reader for OTLP export requests, in JSON or protobuf, and for Grafana Tempo traces."""

import base64
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

lazy from google.protobuf.json_format import MessageToDict
lazy from google.protobuf.message import DecodeError
lazy from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
lazy from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from mast_ci.json_values import JsonObject, filter_objects, get_first, get_nested, to_count, to_list, to_text
from mast_ci.traces.model import Trace, TraceError
from mast_ci.traces.spans.records import parse_any_value, parse_attributes, parse_span
from mast_ci.traces.spans.runs import build_span_traces
from mast_ci.traces.spans.span import DROPPED_COUNT_ATTRIBUTE, Span, get_error_message, parse_log_event
from mast_ci.traces.validation import convert_to_trace_errors, validate_traces

# The tag of the request's only field, its length, and the tag of the first field inside.
_PROTOBUF_START = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f][\n\x12]")
_SIGNAL_KEYS = {"resourceSpans", "resourceLogs", "resourceMetrics", "resource_spans", "batches"}


def matches(data: Any) -> bool:
    if isinstance(data, bytes):
        return bool(_PROTOBUF_START.match(data))
    return any(
        request.keys() & _SIGNAL_KEYS
        for request in filter_objects([_unwrap_request(record) for record in to_list(data)[:1]])
    )


def read(data: Any) -> list[Trace]:
    if isinstance(data, bytes):
        data = decode_protobuf_request(data)
    return build_span_traces(_parse_spans([_unwrap_request(request) for request in to_list(data)]))


def parse_otlp_requests(requests: Iterable[JsonObject]) -> Trace:
    """Build one trace from the trace and log `requests` of a single run. Raise `TraceError` if invalid."""
    with convert_to_trace_errors():
        [trace] = validate_traces(build_span_traces(_parse_spans(list(requests)), one_run=True))
    trace.format = "otlp"
    return trace


def decode_protobuf_request(body: bytes, *, logs: bool = False) -> JsonObject:
    """Decode a `/v1/traces` protobuf `body`, or a `/v1/logs` body if `logs`, to its JSON form.

    Raises `TraceError` if `body` is invalid.
    """
    try:
        message = (
            ExportLogsServiceRequest.FromString(body) if logs else ExportTraceServiceRequest.FromString(body)
        )
    except DecodeError as error:
        raise TraceError("is truncated or corrupt OTLP protobuf", "Export it again.") from error
    request = MessageToDict(message)
    for _, record in (
        *_iter_records(request, "Spans", "spans"),
        *_iter_records(request, "Logs", "logRecords"),
    ):
        for key in record.keys() & {"traceId", "spanId", "parentSpanId"}:
            record[key] = base64.b64decode(record[key]).hex()
    return request


def _unwrap_request(request: Any) -> Any:
    """Remove the `trace` or `result` envelope that the Tempo and Jaeger APIs add to `request`."""
    return get_first(request, "trace", "result") or request if isinstance(request, dict) else request


def _iter_records(request: JsonObject, signal: str, key: str) -> Iterator[tuple[str, JsonObject]]:
    legacy_keys = ("batches", "resource_spans") if signal == "Spans" else ()
    for resource in filter_objects(get_first(request, f"resource{signal}", *legacy_keys)):
        scopes = get_first(resource, f"scope{signal}", f"instrumentationLibrary{signal}", "scope_spans")
        for scope in filter_objects(scopes):
            for record in filter_objects(scope.get(key)):
                yield to_text(get_nested(get_first(scope, "scope", "instrumentationLibrary"), "name")), record


def _parse_spans(requests: list[JsonObject]) -> list[Span]:
    spans = [
        _parse_record(*scoped_record)
        for request in requests
        for scoped_record in _iter_records(request, "Spans", "spans")
    ]
    by_id = {(span.trace_id, span.id): span for span in reversed(spans)}
    trace_ids = {span.trace_id for span in spans}
    seen_records = set()
    for _, record in (
        scoped_record
        for request in requests
        for scoped_record in _iter_records(request, "Logs", "logRecords")
    ):
        key = _get_id(record, "traceId"), _get_id(record, "spanId")
        fields, body = parse_attributes(record.get("attributes")), parse_any_value(record.get("body"))
        event = parse_log_event(record.get("eventName"), fields, body)
        if key not in by_id and key[0] in trace_ids and event[0].startswith("gen_ai."):
            # The span is missing, so create one for its logged messages.
            time = int(get_first(record, "timeUnixNano", "observedTimeUnixNano") or 0)
            by_id[key] = Span(*key, None, "chat", time, time, {"gen_ai.operation.name": "chat"})
            spans.append(by_id[key])
        # A batch that was sent twice repeats its records exactly, times included.
        identity = to_text(record) if record.keys() & {"timeUnixNano", "observedTimeUnixNano"} else id(record)
        if key in by_id and identity not in seen_records:
            seen_records.add(identity)
            by_id[key].events.append(event)
    return spans


def _parse_record(scope: str, record: JsonObject) -> Span:
    if "span_id" in record:
        return replace(parse_span(record), scope=scope)
    events = [
        (to_text(event.get("name")), parse_attributes(event.get("attributes")))
        for event in filter_objects(record.get("events"))
    ]
    attributes = parse_attributes(record.get("attributes"))
    attributes[DROPPED_COUNT_ATTRIBUTE] = to_count(record.get("droppedAttributesCount")) or to_count(
        record.get("droppedEventsCount")
    )
    has_error_status = get_nested(record, "status", "code") in (2, "2", "STATUS_CODE_ERROR")
    return Span(
        trace_id=_get_id(record, "traceId"),
        id=_get_id(record, "spanId"),
        parent_id=_get_id(record, "parentSpanId"),
        name=to_text(record.get("name")),
        start=int(record.get("startTimeUnixNano") or 0),
        end=int(record.get("endTimeUnixNano") or 0),
        attributes=attributes,
        error=get_error_message(
            has_error_status, get_nested(record, "status", "message"), attributes, events
        ),
        events=events,
        scope=scope,
    )


def _get_id(record: JsonObject, key: str) -> str:
    return to_text(record.get(key)).lower()
