"""Reader for Codex CLI session files: Responses API items, interleaved with events that mostly duplicate
them.
"""

import re
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_count,
    to_iso_date,
    to_optional_text,
    to_text,
)
from mast_ci.providers.content import extract_text
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unknown_record, flag_unparsed

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context")
# Context that Codex injects with the user role.
_INJECTED_CONTEXT = re.compile(r"\s*(?:<(?:[a-z]+[_ ][a-z_]+|skill|INSTRUCTIONS)>|# AGENTS\.md instructions)")
_IMAGE_TAG = re.compile(r"</?image\b[^>\n]{0,200}>")
_REQUEST_HEADING = "## My request for Codex:"
_ERROR_PREFIX = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n){0,2}(?:Process exited with code|Exit code:) -?[1-9]"
    r"|[a-z]+_[a-z_]+ (?:verification )?failed[: ]|failed in sandbox|execution error|unsupported call"
    r"|(?:exec command|patch) rejected|(?:Wall time: .*\n)?aborted|command timed out|Script failed"
)
_DUPLICATE_TYPE_PREFIXES = ("item_", "web_search", "raw_", "token_count")
_ROLES = {"user_message": "user", "agent_message": "assistant"}


def matches(data: Any) -> bool:
    first_lines = filter_objects(data[:3]) if isinstance(data, list) else []
    return any(
        ("payload" in line and line.get("type") in _LINE_TYPES) or "record_type" in line
        for line in first_lines
    )


def read(data: Any) -> list[Trace]:
    lines = [(index, _normalize_line(line)) for index, line in enumerate(data) if isinstance(line, dict)]
    notifications = [line["payload"] for _, line in lines if line["type"] == "event_msg"]
    trace = build_trace(_parse_conversation(lines, notifications))
    header = next((line for _, line in lines if line["type"] == "session_meta"), {})
    trace.id, trace.date = (
        to_optional_text(get_nested(header, "payload", "id")),
        to_iso_date(lines[0][1].get("timestamp")),
    )
    for notification in notifications:
        trace.tokens = get_total_tokens(get_nested(notification, "info", "total_token_usage")) or trace.tokens
        if notification.get("type") in ("error", "turn_aborted"):
            trace.crash = (
                to_text(notification.get("message"))
                or f"the turn was {notification.get('reason') or 'aborted'}"
            )
        elif notification.get("type") in ("task_started", *_ROLES):
            trace.crash = None
    return [trace]


def _normalize_line(line: JsonObject) -> JsonObject:
    """Wrap a bare item, as written by early Codex versions, in a `payload` envelope."""
    if isinstance(line.get("payload"), dict):
        return line if "type" in line else line | {"type": None}
    is_item = "type" in line and line["type"] not in _LINE_TYPES
    return {"type": "response_item" if is_item else None, "payload": line, "timestamp": line.get("timestamp")}


def _parse_conversation(lines: list[tuple[int, JsonObject]], notifications: list[JsonObject]) -> list[Event]:
    user_prompts = {
        to_text(entry.get("message")).strip()
        for entry in notifications
        if entry.get("type") == "user_message"
    }
    items = {
        index: _parse_item(line["payload"], user_prompts)
        for index, line in lines
        if line["type"] == "response_item"
    }
    item_events = [event for events in items.values() for event in events]
    roles = {event.role for event in item_events if isinstance(event, MessageEvent)}
    calls = {event.id: event.name for event in item_events if isinstance(event, ToolCallEvent)}
    failed_call_ids = {
        notification.get("call_id") for notification in notifications if _reports_failure(notification)
    } - {None}
    events: list[Event] = []
    for index, line in lines:
        payload = line["payload"]
        if payload.get("type") == "thread_rolled_back":
            _roll_back_turns(events, to_count(payload.get("num_turns")) or 0)
        elif index in items:
            events += assign_source(items[index], index)
        elif line["type"] == "event_msg":
            events += assign_source(_parse_notification(payload, roles, calls), index)
        elif line["type"] not in ("session_meta", "turn_context", "compacted", "world_state"):
            events += assign_source(flag_unknown_record(payload), index)
    for event in item_events:
        if isinstance(event, ToolResultEvent):
            _normalize_result(event, event.id in failed_call_ids, calls.get(event.id))
    return events


def _parse_item(item: JsonObject, user_prompts: set[str]) -> list[Event]:
    if item.get("type") == "ghost_snapshot":
        return []
    if item.get("type") == "agent_message":
        return [
            MessageEvent("system", extract_text(item.get("content")), to_optional_text(item.get("author")))
        ]
    if item.get("role") != "user" or not filter_objects(item.get("content")):
        return parse_message(item)
    texts = [text for text in map(extract_text, item["content"]) if not _IMAGE_TAG.fullmatch(text)]
    context = [text for text in texts if _INJECTED_CONTEXT.match(text) and text.strip() not in user_prompts]
    editor_context, _, prompt = "\n".join(text for text in texts if text not in context).rpartition(
        _REQUEST_HEADING
    )
    return [
        MessageEvent("system", "\n".join([*context, editor_context]).strip()),
        MessageEvent("user", prompt.strip()),
    ]


def _parse_notification(
    notification: JsonObject, roles: set[Any], calls: dict[str | None, str]
) -> list[Event]:
    """Parse `notification` unless it duplicates an item, as indicated by the items' `roles` and `calls`."""
    kind = to_text(notification.get("type"))
    if kind in _ROLES and _ROLES[kind] not in roles:
        return flag_unparsed(
            notification, parse_message({"role": _ROLES[kind], "content": notification.get("message")})
        )
    call_id = get_first(notification, "call_id", "callId")
    # A script that the model gives to `exec` is one step, with all that it calls.
    is_in_script = to_text(call_id).startswith("exec-") and "exec" in calls.values()
    is_duplicate = call_id in calls or is_in_script or kind.startswith(_DUPLICATE_TYPE_PREFIXES)
    return [] if is_duplicate else flag_unknown_record(notification)


def _reports_failure(notification: JsonObject) -> bool:
    return bool(
        notification.get("exit_code")
        or notification.get("success") is False
        or notification.get("status") in ("failed", "declined")
        or get_nested(notification, "result", "Err")
        or get_nested(notification, "result", "Ok", "isError")
    )


def _normalize_result(result: ToolResultEvent, has_error_notification: bool, tool: str | None) -> None:
    wrapped = decode_json(result.text) if result.text.startswith("{") else None
    if (exit_code := get_nested(wrapped, "metadata", "exit_code")) is not None:
        result.text = to_text(get_nested(wrapped, "output"))
    # `spawn_agent` returns JSON on success and plain text on failure.
    is_rejected = tool == "spawn_agent" and wrapped is None
    result.failed |= bool(
        exit_code or has_error_notification or is_rejected or _ERROR_PREFIX.match(result.text)
    )


def _roll_back_turns(events: list[Event], turn_count: int) -> None:
    while turn_count and events:
        event = events.pop()
        turn_count -= isinstance(event, MessageEvent) and event.role == "user" and bool(event.text)
