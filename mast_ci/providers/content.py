"""The decoder of messages and typed content blocks, shared by `ProviderFormat` and the trace readers.

Recordings, spans and exports often mix the field names of several APIs in one message, so each function
accepts those of OpenAI (Chat Completions and Responses), Anthropic, the OpenTelemetry GenAI conventions and
the SDKs that wrap them. Gemini and Bedrock blocks have no `type`; `ProviderFormat.convert_part` adds it.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal
from zlib import crc32

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_list,
    to_optional_text,
    to_text,
)

type BlockKind = Literal["reasoning", "tool_result", "tool_call", "hosted_call", "other"]

STANDARD_MESSAGE_KEYS = frozenset(
    (
        *("role", "content", "name", "tool_calls", "function_call", "refusal", "reasoning_content"),
        *("id", "type", "model", "usage", "stop_reason", "stop_sequence", "status", "annotations"),
    )
)
"""Message keys that are either decoded or known to contain only metadata."""
METADATA_ITEM_TYPES = ("item_reference", "mcp_list_tools", "compaction")
"""Responses API items that are not part of the conversation."""

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_MEDIA_TYPES = ("image", "audio", "video", "file", "document", "blob", "binary", "screenshot")
_REASONING_TYPES = (
    *("thinking", "reasoning", "redacted_thinking", "redacted_reasoning"),
    "Microsoft.Extensions.AI.TextReasoningContent",
)
_CALL_TYPES = ("tool_call", "toolCall", "function_call", "custom_tool_call")
_RESULT_SUFFIXES = ("tool_result", "tool_error", "_call_output", "tool_call_response", "tool_search_output")
_COMMON_BLOCK_TYPES = (
    *("text", "input_text", "output_text", "image", "image_url", "input_image", "thinking"),
    *("tool_use", "tool_result", "tool-call", "tool-result"),
)
_UNTYPED_BLOCK_KEYS = {"text", "toolUse", "toolResult", "reasoningContent"}
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "toolUseId", "toolCallId", "id")
_TOOL_NAME_KEYS = ("name", "function", "toolName")
_ARGUMENT_KEYS = ("arguments", "args", "input", "action", "operation", "queries", "code")
# The Vercel AI SDK wraps each result in an object with one of these types.
_ERROR_OUTPUT_TYPES = ("error-text", "error-json", "execution-denied")
_OUTPUT_TYPES = ("text", "json", "content", *_ERROR_OUTPUT_TYPES)
# A call to a hosted tool has no name, only a type such as `web_search_call`.
_HOSTED_CALL_TYPE = re.compile(r"(?!(?:function|tool|custom_tool)_call)(\w+)_call")
_VERSION_SUFFIX = re.compile(r"(?:_use)?_preview.*|_\d{4}_\d\d_\d\d$")


@dataclass(frozen=True)
class ProviderToolCall:
    id: str | None
    name: str
    arguments: Any
    part: JsonObject
    """The object in the request or reply that this call was decoded from."""


@dataclass(frozen=True)
class ProviderToolResult:
    id: str | None
    name: str | None
    content: Any
    """A string, a list of content blocks or another JSON value."""
    failed: bool
    part: JsonObject
    """The object in the request that this result was decoded from."""


def get_message_content(message: JsonObject) -> Any:
    """Return the content of `message`: a string, a list of blocks or None."""
    content = get_first(message, "content", "parts", "refusal", "text", "message")
    return message["parts"] if not content and "parts" in message else content


def get_message_reasoning(message: JsonObject) -> Any:
    """Return the reasoning that an OpenAI-compatible server stores outside the content of `message`."""
    return message.get("reasoning_content") or message.get("reasoning")


def get_message_calls(message: JsonObject) -> list[Any]:
    """Return the tool calls that `message` lists outside its content."""
    return to_list(decode_json(message.get("tool_calls")) or message.get("function_call") or [])


def is_content_block(value: JsonObject) -> bool:
    """Return whether `value` is unambiguously a content block, as opposed to application data."""
    return value.get("type") in _COMMON_BLOCK_TYPES or (bool(value) and value.keys() <= _UNTYPED_BLOCK_KEYS)


def classify_block(block: JsonObject) -> BlockKind:
    """Return the kind of the typed `block`. Text and media are `other`; see `get_block_text`."""
    block_type = _get_block_type(block)
    if block_type in _REASONING_TYPES or block.get("thought") is True:
        return "reasoning"
    if block_type.endswith(_RESULT_SUFFIXES):
        return "tool_result"
    if block_type.endswith("tool_use") or block_type in _CALL_TYPES:
        return "tool_call"
    return "hosted_call" if block_type.endswith("_call") else "other"


def _get_block_type(block: JsonObject) -> str:
    return str(block.get("type")).replace("-", "_")


def get_block_text(block: JsonObject) -> str | None:
    """Return the text of a text `block`, a placeholder for a media block, or None for any other."""
    block_type = block.get("type")
    if not isinstance(block_type, str):
        return None
    if block_type in _TEXT_TYPES:
        text = get_first(block, "text", "content", "refusal")
        return text if isinstance(text, str) else None
    unprefixed = block_type.removeprefix("input_").removeprefix("output_").removeprefix("computer_")
    media_type = unprefixed.split("_")[0]
    data_keys = ("source", "data", "image_url", "file_id", "file_data", "base64", "url")
    data = get_first(block, *data_keys, media_type, block_type, "content")
    if media_type in _MEDIA_TYPES and data is not None:
        return format_media_placeholder(block.get("modality") or media_type, data)
    return None


def get_reasoning_texts(block: JsonObject) -> list[str]:
    """Return the texts of a reasoning `block`. Encrypted reasoning has none."""
    values = (block.get(key) for key in ("thinking", "reasoning", "summary", "content", "text"))
    return [extract_text(value) for value in values if value]


def extract_text(content: Any) -> str:
    """Convert `content` to one string. Media blocks become placeholders, and other data becomes JSON."""
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        text = get_block_text(content)
        return to_text(content) if text is None else text
    if any(get_block_text(block) is not None for block in filter_objects(content)):
        return "\n".join(map(extract_text, content))
    return to_text(content)


def format_media_placeholder(media_type: str, data: Any) -> str:
    """Return a placeholder with a checksum of `data`, so that different images do not compare equal."""
    return f"[{media_type} {crc32(to_text(data).encode(errors='replace')) & 0xFFFF:04x}]"


def decode_tool_call(block: JsonObject) -> ProviderToolCall:
    """Decode a tool call `block`, or an entry of `tool_calls`. The name is "" if it has none."""
    function = next((block[key] for key in ("custom", "function") if isinstance(block.get(key), dict)), block)
    name = get_first(function, *_TOOL_NAME_KEYS)
    if not name and (match := _HOSTED_CALL_TYPE.fullmatch(to_text(block.get("type")))):
        name = match[1]
    return ProviderToolCall(_get_call_id(block), to_text(name), get_first(function, *_ARGUMENT_KEYS), block)


def _get_call_id(block: JsonObject) -> str | None:
    return to_optional_text(get_first(block, *_CALL_ID_KEYS))


def get_result_content(block: JsonObject) -> Any:
    return get_first(block, "content", "output", "response", "result", _get_block_type(block))


def decode_tool_result(block: JsonObject, content: Any) -> ProviderToolResult:
    """Decode a tool result from `block`, which is a result block or message, and its `content`."""
    failed = bool(
        block.get("error")
        or get_first(block, "is_error", "isError")
        or block.get("status") in ("error", "failed")
    )
    if isinstance(content, dict) and content.get("type") in _OUTPUT_TYPES and "text" not in content:
        failed = failed or content["type"] in _ERROR_OUTPUT_TYPES
        content = content.get("value", content.get("reason", content))
    name = to_optional_text(get_first(block, *_TOOL_NAME_KEYS))
    return ProviderToolResult(_get_call_id(block), name, content, failed, block)


def get_result_text(result: ProviderToolResult) -> str:
    """Return the text of `result`, or its error message if it has no content."""
    error = result.part.get("error")
    return extract_text(result.content) or to_text(get_nested(error, "message") or error or None)


def decode_hosted_call(item: JsonObject) -> tuple[ProviderToolCall, ProviderToolResult | None]:
    """Decode a call to a provider-defined tool, and its result if the same `item` contains it."""
    call = decode_tool_call(item)
    if "server_tool_call" in item:
        # In the GenAI conventions, the result is a separate part.
        return ProviderToolCall(call.id, call.name, item["server_tool_call"], item), None
    if "call_id" in item:
        return call, None
    content = get_first(item, "error", "output", "outputs", "results", "result", "status")
    if item["type"] == "image_generation_call" and item.get("result"):
        content = format_media_placeholder("image", content)
    return call, decode_tool_result(item, content)


def unwrap_tool_definition(tool: JsonObject) -> JsonObject:
    """Return the definition that Chat Completions nests under `function` or `custom`, or else `tool`."""
    definition = get_first(tool, "function", "custom")
    return definition if isinstance(definition, dict) else tool


def parse_tool_definitions(definitions: Any) -> dict[str, Any]:
    """Map each tool name in `definitions` to its JSON Schema, or to None if it has no schema."""
    schemas = {}
    for tool in map(unwrap_tool_definition, filter_objects(decode_json(definitions))):
        if name := to_optional_text(tool.get("name") or get_hosted_tool_name(to_text(tool.get("type")))):
            schema = decode_json(get_first(tool, "parameters", "input_schema", "parameters_json_schema"))
            schemas[name] = schema if isinstance(schema, dict) else None
    return schemas


def get_hosted_tool_name(tool_type: str) -> str:
    """Return the name of a hosted tool: `tool_type` without its version suffix."""
    return _VERSION_SUFFIX.sub("", tool_type)
