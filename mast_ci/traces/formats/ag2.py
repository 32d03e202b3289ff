"""Reader for AG2 1.x (`import ag2`) history events, which have no type field and are identified by their
keys.
"""

from typing import Any

from mast_ci.json_values import (
    JsonObject,
    filter_objects,
    get_first,
    get_nested,
    to_iso_date,
    to_optional_text,
    to_text,
)
from mast_ci.providers.content import extract_text, format_media_placeholder
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, MessageEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_tool_call
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unparsed


def matches(data: Any) -> bool:
    parts = (part for event in filter_objects(data)[:8] for part in filter_objects(event.get("parts")))
    return any("__event__" in part for part in parts)


def read(data: Any) -> list[Trace]:
    trace = build_trace(
        event for index, record in enumerate(data) for event in assign_source(_parse_record(record), index)
    )
    trace.tokens = (
        sum(
            get_total_tokens(get_nested(record, "usage", "data")) for record in data if "tool_calls" in record
        )
        or None
    )
    trace.date = to_iso_date(data[0].get("created_at"))
    return [trace]


def _parse_record(record: JsonObject) -> list[Event]:
    """Parse calls from model responses and results from result events. Other events duplicate them."""
    if "tool_calls" in record:
        calls = filter_objects(get_nested(record, "tool_calls", "calls"))
        message = MessageEvent("assistant", extract_text(get_nested(record, "message", "content")))
        return flag_unparsed(record, [message, *map(parse_tool_call, calls)])
    if "parent_id" in record and ("result" in record or "error" in record):
        text = _join_parts(get_nested(record, "result", "data", "parts")) or to_text(
            get_nested(record, "error", "message")
        )
        return [
            ToolResultEvent(
                text, record["parent_id"], to_optional_text(record.get("name")), bool(record.get("error"))
            )
        ]
    return (
        flag_unparsed(record, [MessageEvent("user", _join_parts(record["parts"]))])
        if "parts" in record
        else []
    )


def _join_parts(parts: Any) -> str:
    return "\n".join(map(_get_part_text, filter_objects(parts)))


def _get_part_text(part: JsonObject) -> str:
    kind = str(part.get("__event__")).rpartition(".")[2]
    if kind in ("TextInput", "DataInput"):
        return to_text(part.get("content", part.get("data")))
    return format_media_placeholder(
        kind.removesuffix("Input").lower(), get_first(part, "data", "url", "file_id")
    )
