"""LangChain and pydantic-ai messages, which occur both in saved files and in span attributes."""

from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_first, get_nested, to_optional_text
from mast_ci.providers.content import extract_text, format_media_placeholder
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent
from mast_ci.traces.model import Role
from mast_ci.traces.unparsed import flag_unparsed

_LANGCHAIN_ROLES = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "function",
}

_PYDANTIC_ROLES: dict[str, Role] = {
    "system-prompt": "system",
    "user-prompt": "user",
    "retry-prompt": "user",
    "thinking": "reasoning",
}


def is_langchain_message(message: Any) -> bool:
    return _get_langchain_role(message) is not None


def convert_langchain_message(message: Any) -> Any:
    """Convert a LangChain `message` to an OpenAI chat message. Return any other value unchanged."""
    if (role := _get_langchain_role(message)) is None:
        return message
    fields = get_first(message, "kwargs", "data") or message
    extra = fields.get("additional_kwargs") or {}
    calls = [*filter_objects(fields.get("tool_calls")), *filter_objects(fields.get("invalid_tool_calls"))]
    content = fields.get("content")
    if calls and isinstance(content, list):
        # Provider content blocks duplicate the entries of `tool_calls`.
        content = [
            block
            for block in content
            if get_nested(block, "type") not in ("tool_use", "tool_call", "function_call")
        ]
    return fields | {
        "role": role,
        "content": content,
        "tool_calls": calls or extra.get("tool_calls"),
        "function_call": extra.get("function_call"),
        "reasoning_content": extra.get("reasoning_content"),
    }


def _get_langchain_role(message: Any) -> str | None:
    if not isinstance(message, dict) or ("role" in message and "additional_kwargs" not in message):
        return None
    fields = get_first(message, "kwargs", "data") or message
    if not isinstance(fields, dict) or "content" not in fields:
        return None
    path = message.get("id")
    kind = path[-1] if "lc" in message and path else get_first(message, "role", "type")
    kind = str(kind).lower().removesuffix("chunk").removesuffix("message")
    return _LANGCHAIN_ROLES.get(kind) or fields.get("role")


def is_pydantic_message(message: Any) -> bool:
    return isinstance(message, dict) and "parts" in message and message.get("kind") in ("request", "response")


def parse_pydantic_message(message: JsonObject) -> list[Event]:
    return [
        event
        for part in message["parts"]
        for event in flag_unparsed(part, [_parse_pydantic_part(part)], ("provider_details",))
    ]


def _parse_pydantic_part(part: JsonObject) -> Event:
    kind, name, call_id = part["part_kind"], to_optional_text(part.get("tool_name")), part.get("tool_call_id")
    if name and kind.endswith("tool-call"):
        return ToolCallEvent(name, part.get("args") or {}, call_id)
    text = _extract_pydantic_text(part.get("content"))
    if name:
        failed = kind == "retry-prompt" or part.get("outcome") not in (None, "success")
        return ToolResultEvent(text, call_id, name, failed)
    return MessageEvent(_PYDANTIC_ROLES.get(kind, "assistant"), text)


def _extract_pydantic_text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    media = [_get_media_placeholder(part) for part in parts]
    if not any(media):
        return extract_text(content)
    return "\n".join(
        placeholder or extract_text(part) for part, placeholder in zip(parts, media, strict=True)
    )


def _get_media_placeholder(part: Any) -> str | None:
    kind = str(get_nested(part, "kind"))
    if kind == "binary":
        return format_media_placeholder(
            str(part.get("media_type", "file")).partition("/")[0], part.get("data")
        )
    return (
        format_media_placeholder(kind.removesuffix("-url"), part.get("url"))
        if kind.endswith("-url")
        else None
    )
