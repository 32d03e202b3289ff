"""Detection of tool calls, results and messages that a reader did not parse, in any format.

Only data that produced no events is searched, so the cost for a well-formed file is negligible.
"""

import re
from collections.abc import Collection
from typing import Any

from mast_ci.json_values import JsonObject, decode_json
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, UnparsedEvent

TOOL_CALL_LABEL, MESSAGE_LABEL = "a tool call or result", "a message"

_ID_KEYS = {"tool_call_id", "tool_use_id", "call_id", "toolCallId", "toolUseId", "tool_id", "source_call_id"}
_NAME_KEYS = {"name", "toolName", "tool_name", "function_name", "tool", "function"}
_PAYLOAD_KEYS = {"arguments", "args", "input", "tool_input", "response", "result", "output"}
_TEXT_KEY = re.compile(r"content|text|message|output|result|parts|answer|observation", re.IGNORECASE)
_LABEL_KEY = re.compile(
    r"(?:^|_)(?:id|type|kind|name|role|source|author|agent|sender|status|reason|model|at|date|tools)$"
    r"|Id$|time|meta|usage|signature|encrypted",
    re.IGNORECASE,
)
_REFERENCE_KEY = re.compile("expect|gold|truth|reference|target|example", re.IGNORECASE)


def flag_unparsed(record: JsonObject, events: list[Event], ignored_keys: Collection[str] = ()) -> list[Event]:
    """Return `events`, plus an `UnparsedEvent` if `record` contains a call or text that they lack.

    `ignored_keys` are not searched, because they were parsed or duplicate other keys.
    """
    has_text = False
    for event in events:
        # A second, unparsed call is detected later, when its result matches no call.
        if isinstance(event, ToolCallEvent | UnparsedEvent) or (
            event.text and not isinstance(event, MessageEvent)
        ):
            return events
        has_text = has_text or bool(event.text)
    remaining_fields = {key: value for key, value in record.items() if value and key not in ignored_keys}
    is_result = any(not isinstance(event, MessageEvent) for event in events)
    if not is_result and contains_tool_call(remaining_fields):
        return [*events, UnparsedEvent(TOOL_CALL_LABEL)]
    if not has_text and contains_text(remaining_fields):
        return [*events, UnparsedEvent(TOOL_CALL_LABEL if is_result else MESSAGE_LABEL)]
    return events


def flag_unknown_record(record: Any) -> list[Event]:
    """Return an `UnparsedEvent` if `record`, of an unknown type, contains a call or a message."""
    if contains_tool_call(record):
        return [UnparsedEvent(TOOL_CALL_LABEL)]
    parts = [record, *record.values()] if isinstance(record, dict) else []
    return [UnparsedEvent(MESSAGE_LABEL)] if any(map(_is_message, parts)) else []


def contains_tool_call(value: Any) -> bool:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if _is_tool_call(value):
                return True
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return False


def contains_text(value: Any) -> bool:
    """Return whether `value` contains a sentence, or any text under a key such as `content`.

    Identifiers and labels are ignored.
    """
    pending: list[tuple[str, Any]] = [("", decode_json(value))]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += (pair for pair in value.items() if pair[1] and not _LABEL_KEY.search(pair[0]))
        elif isinstance(value, list):
            pending += ((key, item) for item in value)
        elif isinstance(value, str) and (text := value.strip()) and (" " in text or _TEXT_KEY.search(key)):
            return True
    return False


def is_reference_key(key: str) -> bool:
    """Return whether `key` names expected (ground truth) data instead of observed data."""
    return bool(_REFERENCE_KEY.search(key))


def _is_tool_call(value: JsonObject) -> bool:
    keys = value.keys()
    if any(value[key] for key in keys & _ID_KEYS):
        return True
    is_named = any(value[key] and isinstance(value[key], str) for key in keys & _NAME_KEYS)
    return is_named and any(value[key] is not None for key in keys & _PAYLOAD_KEYS)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and contains_text(value)
