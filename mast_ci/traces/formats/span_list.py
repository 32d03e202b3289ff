"""Reader for lists of spans, optionally in an envelope, from SDKs, Phoenix, Braintrust and Zipkin."""

from typing import Any

from mast_ci.json_values import filter_objects, get_first, to_list
from mast_ci.traces.model import Trace
from mast_ci.traces.spans.records import flatten_span_tree, is_span, parse_spans_and_logs
from mast_ci.traces.spans.runs import build_span_traces


def matches(data: Any) -> bool:
    return any(map(is_span, filter_objects(_get_span_records(data)[:2])))


def read(data: Any) -> list[Trace]:
    return build_span_traces(parse_spans_and_logs(flatten_span_tree(filter_objects(_get_span_records(data)))))


def _get_span_records(data: Any) -> list[Any]:
    if not isinstance(data, dict):
        return to_list(data)
    grouped = [
        span for trace in filter_objects(data.get("traces")) for span in filter_objects(trace.get("spans"))
    ]
    return grouped or to_list(get_first(data, "spans", "data") or data)
