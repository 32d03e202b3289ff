"""Parsing of framework-specific span inputs and outputs that are not provider API bodies."""

import re
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    list_children,
    to_text,
)
from mast_ci.providers.content import extract_text, is_content_block
from mast_ci.providers.registry import BEDROCK
from mast_ci.traces.calls.activity import try_parse_messages
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent
from mast_ci.traces.framework_messages import is_langchain_message, is_pydantic_message
from mast_ci.traces.messages import ROLES, parse_message, parse_tool_call
from mast_ci.traces.unparsed import contains_tool_call

_PROMPT_KEYS = (
    "prompt",
    "question",
    "query",
    "user_input",
    "user_prompt",
    "user_message",
    "message",
    "input",
    "text",
    "request",
)
_RESPONSE_KEYS = ("message", "output", "outputs", "result", "response", "content", "completion", "text")
_ENVELOPE_KEYS = {"usage", "model", "finish_reason", "choices", "candidates", "generations", "llm_output"}
_ROLE_PREFIX = re.compile(r"^(system|developer|user|assistant|tool|System|Human|AI|Tool): ", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:\[\s*)*\{\s*"')
_TRUNCATION_MARKER = re.compile(r"(?i)(?:<truncated[^>]{0,80}>|\[truncated\]|\.\.\. ?\(truncated\))\W{0,4}\Z")
_JSON_LIST_PREFIXES = ("[{", "[\n")
_MAX_NESTING = 4


def is_truncated(value: Any) -> bool:
    """Return whether `value` is unterminated JSON or ends with an exporter's truncation marker."""
    if not isinstance(value, str):
        return False
    end = value[-100:]
    if "runcated" in end.lower() and _TRUNCATION_MARKER.search(end):
        return True
    return bool(_JSON_START.match(value)) and _is_unterminated(value) and decode_json(value) is value


def _is_unterminated(text: str) -> bool:
    return not text.endswith(("}", "]")) or text.count("{") > text.count("}")


def find_messages(payload: Any, depth: int = 0) -> list[Event]:
    """Return the events of the first message list found in `payload`, a span input or a graph state."""
    payload = decode_json(payload)
    if not isinstance(payload, dict):
        return try_parse_messages(payload)
    if "role" in payload or is_langchain_message(payload):
        return try_parse_messages([payload])
    container_keys = ("messages", "contents", "new_message", "input", "inputs", "request", "kwargs", "args")
    children = (payload[key] for key in container_keys if key in payload and depth < _MAX_NESTING)
    return next(
        filter(None, (find_messages(_normalize_messages(child), depth + 1) for child in children)), []
    )


def _normalize_messages(value: Any) -> Any:
    """Convert LangGraph's `[role, text]` pairs in `value` to message objects."""
    if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and value[0] in ROLES:
        value = [value]
    if isinstance(value, list) and all(isinstance(item, list) and len(item) == 2 for item in value):
        return [{"role": role, "content": text} if str(role) in ROLES else role for role, text in value]
    return value[0] if isinstance(get_nested(value, 0), dict) and "messages" in value[0] else value


def extract_prompt(payload: Any) -> str:
    """Return `payload` if it is text, else its prompt-like or only argument, else ""."""
    for _ in range(_MAX_NESTING):
        payload = decode_json(payload)
        if isinstance(payload, dict):
            fallback = get_nested(payload, "args", 0) or payload.get("contents") or payload.get("prompts")
            payload = (
                get_first(payload, *_PROMPT_KEYS, "inputs", "messages") or payload.get("kwargs") or fallback
            )
        elif isinstance(payload, list) and len(payload) == 1:
            payload = payload[0]
    return payload if isinstance(payload, str) and not is_truncated(payload) else ""


def parse_text_prompt(payload: Any) -> list[Event]:
    """Parse a plain-text prompt. OpenLIT serializes a whole conversation as `role: text` lines."""
    text = extract_prompt(payload)
    if not _ROLE_PREFIX.match(text):
        return [MessageEvent("user", text)] if text else []
    parts = _ROLE_PREFIX.split(text)[1:]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return try_parse_messages(
        [{"role": role, "content": content.strip()} for role, content in pairs if content.strip() != "None"]
    )


def parse_response_payload(output: Any, depth: int = 0) -> list[Event]:
    """Parse the model `output`, which may be a choice, a message, text or structured output."""
    value = decode_json(output)
    if is_pydantic_message(value):
        return try_parse_messages([value])
    if get_nested(value, 0, "message", "role"):
        value = value[0]
    value = get_nested(value, "response", "messages") or value
    if (
        isinstance(value, dict)
        and not value.keys() & {"role", "tool_calls"}
        and not is_langchain_message(value)
    ):
        value = get_nested(value, "choices", 0) or get_nested(value, "generations", 0, 0) or value
        inner = get_first(value, *_RESPONSE_KEYS) if isinstance(value, dict) else None
        is_wrapper = (
            len(value) == 1 or bool(value.keys() & {"index", *_ENVELOPE_KEYS}) or get_nested(inner, "role")
        )
        if inner is not None and is_wrapper and depth < _MAX_NESTING:
            return parse_response_payload(inner, depth + 1)
        if (
            value.keys() & _ENVELOPE_KEYS
            or contains_tool_call(value)
            or any("role" in nested for nested in _list_nested_objects(value))
        ):
            return []
    elif isinstance(value, dict):
        return try_parse_messages([value if is_langchain_message(value) else {"role": "assistant"} | value])
    if events := try_parse_messages(value):
        return events
    return (
        [MessageEvent("assistant", to_text(value))]
        if value not in (None, {}, []) and not is_truncated(value)
        else []
    )


def _list_nested_objects(value: Any) -> list[JsonObject]:
    level, nested_objects = [value], []
    for _ in range(_MAX_NESTING):
        level = list_children(level)
        nested_objects += filter_objects(level)
    return nested_objects


def repair_events(events: list[Event]) -> list[Event]:
    """Restore call ids that an integration dropped from `events`, and parse blocks that it serialized as
    text.
    """
    repaired: list[Event] = []
    pending_calls: list[ToolCallEvent] = []
    if any(
        not isinstance(item, ToolCallEvent) and item.text.startswith(_JSON_LIST_PREFIXES) for item in events
    ):
        events = [item for serialized in events for item in _parse_serialized_blocks(serialized)]
    for event in events:
        if isinstance(event, ToolCallEvent):
            pending_calls = pending_calls if repaired and isinstance(repaired[-1], ToolCallEvent) else []
            pending_calls.append(event)
        elif pending_calls:
            event = _link_result(event, pending_calls)
        repaired.append(event)
    return repaired


def _link_result(event: Event, pending_calls: list[ToolCallEvent]) -> Event:
    # Langfuse's LangChain integrations write the tool's name as the role of its result.
    if (
        isinstance(event, MessageEvent)
        and event.role == "assistant"
        and any(event.agent == pending_call.name for pending_call in pending_calls)
    ):
        event = ToolResultEvent(event.text, name=event.agent)
    if isinstance(event, ToolResultEvent):
        for index, call in enumerate(pending_calls):
            if call.id == event.id if event.id else event.name in (None, call.name):
                event.id = pending_calls.pop(index).id
                break
    return event


def _parse_serialized_blocks(event: Event) -> list[Event]:
    if not isinstance(event, MessageEvent | ToolResultEvent) or not event.text.startswith(
        _JSON_LIST_PREFIXES
    ):
        return [event]
    items = decode_json(event.text)
    if not isinstance(items, list) or not items or len(filter_objects(items)) < len(items):
        return [event]
    is_by_model = event.role == "assistant" if isinstance(event, MessageEvent) else event.id is None
    if is_by_model and all(calls := [_parse_serialized_call(item) for item in items]):
        return [call for call in calls if call]
    if isinstance(event, ToolResultEvent):
        are_results = BEDROCK.is_tool_result(items[0])
        return parse_message({"role": "user", "content": items}) if are_results else [event]
    are_blocks = all(map(is_content_block, items))
    return parse_message({"role": event.role, "content": items}) if are_blocks else [event]


def _parse_serialized_call(item: JsonObject) -> ToolCallEvent | None:
    if "tool.name" in item:
        return ToolCallEvent(to_text(item["tool.name"]), item.get("tool.args"))
    is_call = (
        get_nested(item, "function", "arguments") is not None or {"toolCallId", "toolName"} <= item.keys()
    )
    return parse_tool_call(item) if is_call and item.get("type") != "tool-result" else None


def join_streamed_tokens(reply: list[Event]) -> list[Event]:
    """Join the assistant messages in `reply` if they are the tokens of one streamed response.

    Tokens are recognized by their short average length or a leading space.
    """
    texts = [event.text for event in reply if isinstance(event, MessageEvent) and event.role == "assistant"]
    is_short = len(texts) > 2 and sum(map(len, texts)) < 8 * len(texts)
    if not (is_short or any(text[:1] == " " for text in texts[1:])):
        return reply
    other_events = [
        event for event in reply if not (isinstance(event, MessageEvent) and event.role == "assistant")
    ]
    reasoning_events = [event for event in other_events if isinstance(event, MessageEvent)]
    return [
        *reasoning_events,
        MessageEvent("assistant", "".join(texts)),
        *(event for event in other_events if not isinstance(event, MessageEvent)),
    ]


def extract_answer(output: Any) -> str:
    """Return the agent's answer from the `output` of its span."""
    output = decode_json(output)
    events = find_messages(output)
    messages = [event for event in events if isinstance(event, MessageEvent) and event.role == "assistant"]
    if events:
        return messages[-1].text if messages else ""
    if isinstance(output, dict):
        if (answer := get_first(output, "raw", "output", "final_output", "answer")) is not None:
            return extract_answer(answer) if isinstance(answer, list | dict) else extract_text(answer)
        messages = [event for event in parse_response_payload(output) if isinstance(event, MessageEvent)]
    return messages[-1].text if messages else "" if is_truncated(output) else extract_text(output)
