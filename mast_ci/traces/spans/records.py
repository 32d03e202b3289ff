"""Parsing of spans from JSON objects, under the field names that SDKs and tracing servers use."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_optional_text,
    to_text,
)
from mast_ci.traces.spans.dialects import KIND_ATTRIBUTE
from mast_ci.traces.spans.span import (
    DROPPED_COUNT_ATTRIBUTE,
    Span,
    get_error_message,
    parse_log_event,
    to_nanoseconds,
)

_TRACE_ID_KEYS = ("trace_id", "traceId", "traceID", "TraceId", "context.trace_id")
_SPAN_ID_KEYS = ("span_id", "spanId", "spanID", "SpanId", "context.span_id")
_PARENT_ID_KEYS = ("parent_span_id", "parentSpanId", "parent_id", "parentId", "ParentSpanId", "parentSpanID")
_CONTEXT_KEYS = ("context", "spanContext", "_spanContext", "span_context")
_START_TIME_KEYS = ("start_time", "startTime", "start_time_unix_nano", "startTimeUnixNano", "start_time_ns")
_END_TIME_KEYS = ("end_time", "endTime", "end_time_unix_nano", "endTimeUnixNano", "end_time_ns")
_ATTRIBUTE_KEYS = ("attributes", "span_attributes", "SpanAttributes", "tags")
_CONVENTION_PREFIXES = ("gen_ai.", "openinference.", "ai.operationId", "traceloop.")
_CONTAINER_TYPES = {dict, list}
_CHILD_KEYS = ("child_spans", "children")
_OTEL_KINDS = re.compile(r"(?i)(?:.*[._])?(?:internal|client|server|producer|consumer|unspecified|\d)")
# Phoenix nests attributes at their dots. `_LEAF_KEYS` contain values, which are not flattened.
_NAMESPACES = ("openinference", "llm", "input", "output", "tool", "gen_ai", "agent")
_LEAF_KEYS = {
    "value",
    "parameters",
    "json_schema",
    "arguments",
    "result",
    "messages",
    "definitions",
    "system_instructions",
}


def is_span(record: JsonObject) -> bool:
    has_id = _get_id_field(record, _SPAN_ID_KEYS) or (
        "id" in record and "traceId" in record and "tags" in record
    )
    if has_id:
        return any(key in _ATTRIBUTE_KEYS or key.startswith("attributes.") for key in record)
    attributes = record.get("attributes")
    return isinstance(attributes, dict) and any(key.startswith(_CONVENTION_PREFIXES) for key in attributes)


def parse_spans_and_logs(records: Iterable[JsonObject]) -> list[Span]:
    """Parse `records` as spans. A record with a body is a log record, and becomes an event of its span."""
    spans: list[Span] = []
    logs: list[JsonObject] = []
    for record in records:
        if "body" in record and not get_first(record, *_START_TIME_KEYS):
            logs.append(record)
        else:
            spans.append(parse_span(record))
    by_id = {span.id: span for span in reversed(spans)}
    # A store may list the newest first.
    for log in sorted(
        logs, key=lambda log: to_nanoseconds(get_first(log, "timeUnixNano", "observedTimeUnixNano"))
    ):
        if span := by_id.get(_normalize_id(_get_id_field(log, _SPAN_ID_KEYS))):
            name = get_first(log, "event_name", "eventName")
            span.events.append(parse_log_event(name, parse_attributes(log.get("attributes")), log["body"]))
    return spans


def flatten_span_tree(records: list[JsonObject]) -> Iterator[JsonObject]:
    pending = records[::-1]
    while pending:
        yield (record := pending.pop())
        inherited_ids = {
            "parent_span_id": _get_id_field(record, _SPAN_ID_KEYS),
            "trace_id": _get_id_field(record, _TRACE_ID_KEYS),
        }
        pending += (
            inherited_ids | child for child in reversed(filter_objects(get_first(record, *_CHILD_KEYS)))
        )


def parse_span(record: JsonObject) -> Span:
    attributes = parse_attributes(get_first(record, *_ATTRIBUTE_KEYS))
    attributes = attributes or {
        key[11:]: value for key, value in record.items() if key.startswith("attributes.") and value
    }
    kind = get_first(record, "span_kind", "spanKind", "span_type")
    if kind and not _OTEL_KINDS.fullmatch(to_text(kind)):
        attributes.setdefault(KIND_ATTRIBUTE, kind)
    if not _CONTAINER_TYPES.isdisjoint(map(type, attributes.values())):
        attributes = dict(_flatten_attributes(attributes))
    if "root_span_id" in record:
        record, attributes = _normalize_braintrust_record(record, attributes)
    dropped = get_first(record, "dropped_attributes_count", "droppedAttributesCount")
    attributes[DROPPED_COUNT_ATTRIBUTE] = dropped or attributes.get(DROPPED_COUNT_ATTRIBUTE)
    events = [
        parse_log_event(
            get_first(event, "name", "event_name"),
            parse_attributes(event.get("attributes")),
            event.get("body"),
        )
        for event in filter_objects(get_first(record, "events", "span_events"))
    ]
    start = to_nanoseconds(get_first(record, *_START_TIME_KEYS, "timestamp", "Timestamp"))
    parent = get_first(record, "parent", "parentSpanContext")
    return Span(
        trace_id=_normalize_id(_get_id_field(record, _TRACE_ID_KEYS)),
        id=_normalize_id(_get_id_field(record, _SPAN_ID_KEYS) or record.get("id")),
        parent_id=_normalize_id(
            get_first(record, *_PARENT_ID_KEYS)
            or (get_first(parent, *_SPAN_ID_KEYS) if isinstance(parent, dict) else parent)
        ),
        name=to_text(get_first(record, "name", "span_name", "spanName", "SpanName")),
        start=start,
        end=to_nanoseconds(get_first(record, *_END_TIME_KEYS)) or start + _get_duration_ns(record),
        attributes=attributes,
        error=get_error_message(*_get_status(record, attributes), attributes, events),
        events=events,
        scope=to_text(get_nested(get_first(record, "instrumentation_scope", "instrumentationScope"), "name")),
    )


def _normalize_braintrust_record(record: JsonObject, attributes: JsonObject) -> tuple[JsonObject, JsonObject]:
    fields = {
        "trace_id": record["root_span_id"],
        "parent_id": get_nested(record, "span_parents", 0),
        "name": attributes.get("name"),
        "start_time": get_nested(record, "metrics", "start"),
        "end_time": get_nested(record, "metrics", "end"),
        "status": {"code": "ERROR", "message": to_text(record["error"])} if record.get("error") else None,
    }
    return record | fields, {
        KIND_ATTRIBUTE: attributes.get("type"),
        "input.value": record.get("input"),
        "output.value": record.get("output"),
    }


def parse_attributes(raw_attributes: Any) -> JsonObject:
    """Parse `raw_attributes`: an object, or a list of key-value pairs that may be typed as in OTLP."""
    if isinstance(raw_attributes := decode_json(raw_attributes), dict):
        return dict(raw_attributes)
    return {
        pair.get("key") or "": parse_any_value(pair.get("value")) for pair in filter_objects(raw_attributes)
    }


def parse_any_value(value: Any) -> Any:
    """Decode an OTLP `AnyValue`. As OTLP specifies, unknown fields are ignored and null means unset."""
    if not isinstance(value, dict):
        return value
    if (text := value.get("stringValue")) is not None:
        return text
    for kind, inner in value.items():
        if inner is None:
            continue
        if kind in ("boolValue", "doubleValue", "bytesValue", "string_value", "bool_value"):
            return inner
        if kind in ("intValue", "int_value"):
            return int(inner)
        if kind in ("arrayValue", "array_value"):
            return [parse_any_value(item) for item in inner.get("values") or ()]
        if kind in ("kvlistValue", "kvlist_value"):
            return parse_attributes(inner.get("values"))
    return None


def _get_id_field(record: JsonObject, keys: tuple[str, ...]) -> Any:
    context = get_first(record, *_CONTEXT_KEYS)
    return get_first(record, *keys) or (get_first(context, *keys) if isinstance(context, dict) else None)


def _normalize_id(value: Any) -> str:
    return (to_optional_text(value) or "").removeprefix("0x")


def _get_duration_ns(record: JsonObject) -> int:
    """Return the `duration` of `record` in nanoseconds. Zipkin, Jaeger and the JavaScript console use
    microseconds.
    """
    duration = record.get("duration")
    return round(duration * 1000) if isinstance(duration, int | float) else 0


def _get_status(record: JsonObject, attributes: JsonObject) -> tuple[bool, Any]:
    status = get_first(record, "status", "status_code", "statusCode", "StatusCode")
    message = get_first(record, "status_message", "statusMessage", "StatusMessage")
    if isinstance(status, dict):
        status, message = (
            get_first(status, "status_code", "code"),
            get_first(status, "description", "message"),
        )
    code = to_text(status or attributes.get("otel.status_code")).upper()
    is_error = code == "2" or code.endswith("ERROR") or attributes.get("error") in (True, "true")
    return is_error, message or attributes.get("otel.status_description")


def _flatten_attributes(attributes: JsonObject, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in attributes.items():
        is_known_namespace = prefix or key.partition(".")[0] in _NAMESPACES
        if is_known_namespace and isinstance(value, dict | list) and key.rpartition(".")[2] not in _LEAF_KEYS:
            inner = (
                value if isinstance(value, dict) else {str(index): item for index, item in enumerate(value)}
            )
            if prefix or isinstance(value, dict) or key.startswith("llm."):
                yield from _flatten_attributes(inner, f"{prefix}{key}.")
                continue
        yield prefix + key, value
