"""Reader for Google Agent Development Kit sessions and event lists, with snake_case or camelCase keys."""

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
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unparsed

# Session state and model call metadata, which are not part of the conversation.
_IGNORED_KEYS = (
    *("actions", "options", "content", "branch", "error_message", "errorMessage"),
    *("grounding_metadata", "groundingMetadata", "custom_metadata", "customMetadata"),
)


def matches(data: Any) -> bool:
    events = _get_records(data)
    return isinstance(events, list) and any(
        "author" in event
        and (event.keys() & {"invocation_id", "invocationId"} or get_nested(event, "content", "parts"))
        for event in filter_objects(events[:2])
    )


def read(data: Any) -> list[Trace]:
    records = _filter_active_records(_get_records(data))
    trace = build_trace(
        event
        for index, record in records
        for event in assign_source(_parse_record(record), index, _get_agent_name(record))
    )
    trace.id, last_record = to_optional_text(get_nested(data, "id")), records[-1][1] if records else {}
    trace.date = to_iso_date(last_record.get("timestamp"))
    trace.tokens = (
        sum(
            get_total_tokens(get_first(event_record, "usage_metadata", "usageMetadata"))
            for _, event_record in records
        )
        or None
    )
    trace.crash = to_optional_text(
        get_first(last_record, "error_message", "errorMessage", "error_code", "errorCode")
    )
    return [trace]


def _get_records(data: Any) -> Any:
    return data.get("events") if isinstance(data, dict) else data


def _filter_active_records(records: list[JsonObject]) -> list[tuple[int, JsonObject]]:
    """Return the indexed `records` without rewound invocations and without partial chunks of streamed
    responses.
    """
    active: list[tuple[int, JsonObject]] = []
    starts: dict[Any, int] = {}
    for index, record in enumerate(records):
        if rewound_id := get_first(
            record.get("actions") or {}, "rewind_before_invocation_id", "rewindBeforeInvocationId"
        ):
            del active[starts.get(rewound_id, len(active)) :]
        elif not record.get("partial") or index == len(records) - 1:
            starts.setdefault(get_first(record, "invocation_id", "invocationId"), len(active))
            active.append((index, record))
    return active


def _get_agent_name(record: JsonObject) -> str | None:
    return None if record.get("author") == "user" else to_optional_text(record.get("author"))


def _parse_record(record: JsonObject) -> list[Event]:
    content = record.get("content") or {}
    is_from_user = record.get("author", content.get("role")) == "user"
    transcription = get_first(
        record, "input_transcription", "inputTranscription", "output_transcription", "outputTranscription"
    )
    message = {
        "role": "user" if is_from_user else "assistant",
        "content": to_text(get_nested(transcription, "text")),
    }
    events = parse_message(content | message)
    for event in events:
        if isinstance(event, ToolResultEvent):
            # A long-running tool, or one that needs confirmation, responds to the same call id again.
            event.is_interim = True
    return flag_unparsed(record, events, _IGNORED_KEYS)
