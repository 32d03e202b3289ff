"""Conversion of chat messages to events.

`providers.content` decodes the fields and blocks of a message. This module resolves roles and agent names,
handles the roles that frameworks add, and flags content that produced no event.
"""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_first, to_optional_text, to_text
from mast_ci.providers.content import (
    METADATA_ITEM_TYPES,
    STANDARD_MESSAGE_KEYS,
    ProviderToolCall,
    ProviderToolResult,
    classify_block,
    decode_hosted_call,
    decode_tool_call,
    decode_tool_result,
    extract_text,
    get_block_text,
    get_message_calls,
    get_message_content,
    get_message_reasoning,
    get_reasoning_texts,
    get_result_content,
    get_result_text,
)
from mast_ci.providers.registry import normalize_block
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, UnparsedEvent
from mast_ci.traces.model import Role, TraceError
from mast_ci.traces.unparsed import flag_unknown_record, flag_unparsed

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "agent": "assistant",
}
_RESULT_ROLES = ("tool", "function", "tool-response", "tool_result", "toolresult", "observation", "ipython")
_MESSAGE_KEYS = frozenset(("role", "type", "tool_call_id"))
_OBSERVATION_PREFIX = re.compile(r"(?:Call id: (.*)\n)?(?:Observation:\n|(?=Error:\n))")
_MAX_LITERAL_LENGTH = 100_000


def parse_messages(messages: Iterable[Any]) -> list[Event]:
    """Parse `messages`, setting each event's `source` to the index of its message. Raises `TraceError`."""
    events: list[Event] = []
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or _MESSAGE_KEYS.isdisjoint(message):
            remedy = "Save each message as an object with 'role' and 'content', such as its model_dump()."
            raise TraceError(f"message {index + 1} has no role", remedy)
        message_events = assign_source(parse_message(message), index)
        if any(isinstance(event, ToolCallEvent) and not event.name for event in message_events):
            remedy = "Save the tool call unchanged, including its 'name'."
            raise TraceError(f"message {index + 1} calls a tool without a name", remedy)
        events += message_events
    return events


def assign_source(events: list[Event], source: int | None, agent: str | None = None) -> list[Event]:
    """Set `source` on `events`, and `agent` on those that have none and are not user messages."""
    for event in events:
        event.source = source
        if agent and not (isinstance(event, MessageEvent) and event.role == "user"):
            event.agent = event.agent or agent
    return events


def parse_message(message: JsonObject) -> list[Event]:
    """Parse a chat `message`, or a Responses API item, which has a `type` and may have no role."""
    if "role" in message:
        return _parse_role_message(message)
    if "type" not in message and "tool_call_id" in message:
        return _parse_role_message(message | {"role": "tool"})
    return [] if message.get("type") in METADATA_ITEM_TYPES else _parse_block(message, None)


def parse_tool_call(call: JsonObject) -> ToolCallEvent:
    return _make_call_event(decode_tool_call(call))


def parse_literal(serialized: Any) -> Any:
    """Decode `serialized` as JSON, or as the repr of a dict or list of dicts. Return other values as is."""
    value = decode_json(serialized)
    if isinstance(value, str) and value.startswith(("{'", "[{'")) and len(value) < _MAX_LITERAL_LENGTH:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return decode_json(to_text(ast.literal_eval(value)))
    return value


def _parse_role_message(message: JsonObject) -> list[Event]:
    role = str(message["role"])
    if role not in ROLES:
        role = normalize("NFKC", role).strip(" .:").lower()
    content = get_message_content(message)
    if role in _RESULT_ROLES or (role not in ROLES and "tool_call_id" in message):
        return flag_unparsed(message, _parse_result_message(message, content), STANDARD_MESSAGE_KEYS)
    # smolagents replays its calls as a Python repr under the role `tool-call`.
    if role == "tool-call" and (
        text_calls := filter_objects(parse_literal(extract_text(content).partition("\n")[2]))
    ):
        return [parse_tool_call(call) for call in text_calls]
    events: list[Event] = []
    if reasoning := get_message_reasoning(message):
        events.append(MessageEvent("reasoning", extract_text(reasoning)))
    events += _parse_content(content, ROLES.get(role, "assistant"))
    if calls := get_message_calls(message):
        events = _append_tool_calls(events, calls)
    agent = to_optional_text(
        get_first(message, "name", "agent", "sender") or (None if role in ROLES else message["role"])
    )
    if agent and agent != "user":
        for event in events:
            event.agent = agent
    return events if calls else flag_unparsed(message, events, STANDARD_MESSAGE_KEYS)


def _append_tool_calls(events: list[Event], calls: list[Any]) -> list[Event]:
    """Return `events` followed by `calls`, dropping content blocks that duplicate one of the calls."""
    call_events = [
        parse_tool_call(call) if isinstance(call, dict) else ToolCallEvent("", call) for call in calls
    ]
    call_ids = {call.id for call in call_events if call.id}
    remaining = [event for event in events if not (isinstance(event, ToolCallEvent) and event.id in call_ids)]
    return [*remaining, *call_events]


def _parse_content(content: Any, role: Role) -> list[Event]:
    """Parse `content`, which is text or a list of blocks. Adjacent text blocks are joined."""
    if not isinstance(content, list):
        if not (text := extract_text(content)):
            return []
        unparsed = flag_unknown_record(content) if isinstance(content, dict) else []
        return [MessageEvent(role, text), *unparsed]
    events: list[Event] = []
    texts: list[str] = []
    for block in content:
        for event in _parse_block(block, role):
            if isinstance(event, MessageEvent) and event.role == role:
                texts.append(event.text)
            else:
                events += [MessageEvent(role, "\n".join(texts)), event] if texts else [event]
                texts = []
    return [*events, MessageEvent(role, "\n".join(texts))] if texts else events


def _parse_block(block: Any, role: Role | None) -> list[Event]:
    """Parse a content `block`. `role` is None for a top-level item of the message list."""
    if not isinstance(block, dict):
        return [MessageEvent(role or "assistant", to_text(block))]
    block = normalize_block(block)
    match classify_block(block):
        case "reasoning":
            return [MessageEvent("reasoning", text) for text in get_reasoning_texts(block)]
        case "tool_result":
            return flag_unparsed(block, [_parse_tool_result(block, get_result_content(block))], ("tools",))
        case "tool_call":
            return [parse_tool_call(block)]
        case "hosted_call":
            call, result = decode_hosted_call(block)
            return [_make_call_event(call), *([_make_result_event(result)] if result else [])]
    if (text := get_block_text(block)) is not None:
        return [MessageEvent(role or "assistant", text)]
    if role is None:
        return flag_unknown_record(block) or [UnparsedEvent("an entry of an unknown kind")]
    return [MessageEvent(role, to_text(block)), *flag_unknown_record(block)] if block else []


def _parse_result_message(message: JsonObject, content: Any) -> list[Event]:
    if responses := filter_objects(message.get("tool_responses")):
        return [_parse_tool_result(response, response.get("content")) for response in responses]
    if message["role"] == "tool-response" and (
        prefix := _OBSERVATION_PREFIX.match(text := extract_text(content))
    ):
        return [ToolResultEvent(text[prefix.end() :], prefix[1])]
    if isinstance(content, list):
        events = [event for event in _parse_content(content, "user") if not isinstance(event, MessageEvent)]
        if any(isinstance(event, ToolResultEvent) for event in events):
            return list(events)
    return [_parse_tool_result(message, content)]


def _parse_tool_result(block: JsonObject, content: Any) -> ToolResultEvent:
    return _make_result_event(decode_tool_result(block, content))


def _make_call_event(call: ProviderToolCall) -> ToolCallEvent:
    return ToolCallEvent(call.name, call.arguments, call.id)


def _make_result_event(result: ProviderToolResult) -> ToolResultEvent:
    is_interim = result.part.get("status") == "running"
    return ToolResultEvent(get_result_text(result), result.id, result.name, result.failed, is_interim)
