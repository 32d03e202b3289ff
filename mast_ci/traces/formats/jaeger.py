"""Reader for traces from the Jaeger UI and API."""

from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_list
from mast_ci.traces.model import Trace
from mast_ci.traces.spans.records import parse_attributes, parse_span
from mast_ci.traces.spans.runs import build_span_traces
from mast_ci.traces.spans.span import Span


def matches(data: Any) -> bool:
    return any(
        "operationName" in span
        for span in filter_objects(get_nested(_get_trace_records(data), 0, "spans"))[:2]
    )


def read(data: Any) -> list[Trace]:
    return build_span_traces(
        _parse_record(record) for trace in _get_trace_records(data) for record in trace["spans"]
    )


def _get_trace_records(data: Any) -> list[Any]:
    return to_list(get_nested(data, "data") or data)


def _parse_record(record: JsonObject) -> Span:
    logs = [parse_attributes(log.get("fields")) for log in filter_objects(record.get("logs"))]
    parents = (
        reference.get("spanID")
        for reference in filter_objects(record.get("references"))
        if reference.get("refType") == "CHILD_OF"
    )
    span = parse_span(
        record
        | {
            "name": record.get("operationName"),
            "parent_id": next(parents, None),
            "events": [{"name": fields.get("event"), "attributes": fields} for fields in logs],
        }
    )
    span.scope = span.attributes.get("otel.scope.name") or span.attributes.get("otel.library.name") or ""
    return span
