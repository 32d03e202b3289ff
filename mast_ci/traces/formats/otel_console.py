"""Reader for the output of OpenTelemetry's Python console exporters: consecutive JSON objects."""

import re
from typing import Any

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_nested, to_list
from mast_ci.traces.model import Trace, TraceError
from mast_ci.traces.spans.records import is_span, parse_spans_and_logs
from mast_ci.traces.spans.runs import build_span_traces

_SPAN_START = '"context": {\n        "trace_id": "0x'


def matches(data: Any) -> bool:
    if isinstance(data, str):
        return _SPAN_START in data.replace("\r\n", "\n")
    lines = filter_objects(to_list(data)[:1])
    return any(
        get_nested(line, "context", "span_id") or {"body", "span_id", "resource"} <= line.keys()
        for line in lines
    )


def read(data: Any) -> list[Trace]:
    records = _extract_records(data) if isinstance(data, str) else to_list(data)
    telemetry_records = (
        record
        for record in records
        if "body" in record or is_span(record) or get_nested(record, "context", "span_id")
    )
    return build_span_traces(parse_spans_and_logs(telemetry_records))


def _extract_records(text: str) -> list[JsonObject]:
    """Extract the exporter's JSON objects from `text`, ignoring other program output."""
    records = []
    for chunk in re.split(r"(?m)^(?=\{$)", text.replace("\r\n", "\n")):
        record = decode_json(chunk.partition("\n}")[0] + "}")
        if isinstance(record, dict):
            records.append(record)
        elif _SPAN_START in chunk:
            raise TraceError("contains a truncated span", "Let the program end before it is read.")
    return records
