"""Amazon Bedrock's Converse and ConverseStream."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar
from urllib.parse import unquote

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_first, get_nested, to_text
from mast_ci.providers.aws_event_stream import (
    AWS_EVENT_STREAM_CONTENT_TYPE,
    decode_event_stream,
    encode_event_stream,
)
from mast_ci.providers.base import ContentBlockFormat
from mast_ci.providers.content import ProviderToolCall
from mast_ci.providers.usage import TokenUsage, get_count

_MEDIA_KEYS = ("image", "document", "video", "audio")
_STOP_KEYS = ("stopReason", "additionalModelResponseFields")
_IGNORABLE_BLOCK_KEYS = {"text", "json", "cachePoint", "reasoningContent"}
_PADDING_KEY = "p"
_EXCEPTION_BY_STATUS = {400: "ValidationException", 429: "ThrottlingException"}


class BedrockFormat(ContentBlockFormat):
    name = "Bedrock's Converse"
    pricing_provider_id = "aws"
    path_pattern = re.compile(r".*/model/(?P<model>.+)/converse(?:-stream)?")
    placeholder_variables: ClassVar = {
        "AWS_BEARER_TOKEN_BEDROCK": "placeholder",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    tool_choice_path = ("toolConfig", "toolChoice")
    time_fields: ClassVar = {"metrics": {"latencyMs": 0}}

    def matches_body(self, body: JsonObject) -> bool:
        is_request = "messages" in body and ("modelId" in body or "toolConfig" in body)
        return is_request or "stopReason" in body

    def get_system_prompt(self, request: JsonObject) -> Any:
        return _convert_blocks(request.get("system"))

    def convert_item(self, item: JsonObject) -> JsonObject:
        return {"role": item.get("role"), "content": _convert_blocks(item.get("content"))}

    def get_tools(self, request: JsonObject) -> Any:
        specs = self.get_tool_definitions(request)
        return [
            {"name": spec.get("name"), "parameters": get_nested(spec, "inputSchema", "json")}
            for spec in specs
        ]

    def get_tool_definitions(self, request: JsonObject) -> list[JsonObject]:
        return filter_objects(
            [get_first(tool, "toolSpec", "systemTool") for tool in _get_tool_entries(request)]
        )

    def get_settings(self, request: JsonObject) -> JsonObject:
        return super().get_settings(
            request | {"toolConfig": None, "toolChoice": get_nested(request, *self.tool_choice_path)}
        )

    def get_model_name(self, path: str, request: JsonObject, reply: JsonObject) -> str:
        return parse_model_id(self.path_pattern.fullmatch(path))

    def parse_usage(self, reply: JsonObject) -> TokenUsage | None:
        if not (usage := reply.get("usage")):
            return None
        uncached = get_count(usage, "inputTokens") + get_count(usage, "cacheWriteInputTokens")
        return TokenUsage(
            uncached, get_count(usage, "cacheReadInputTokens"), get_count(usage, "outputTokens")
        )

    def get_opaque_keys(self, holder: JsonObject) -> Sequence[str]:
        return ("signature",) if holder.keys() == {"text", "signature"} else ("redactedContent",)

    def is_complete_reply(self, reply: JsonObject) -> bool:
        return isinstance(get_nested(reply, "output", "message"), dict)

    def build_error_body(self, status: int, message: str) -> JsonObject:
        return build_bedrock_error(status, message)

    def is_stream_request(self, path: str, request: JsonObject) -> bool:
        return path.endswith("-stream")

    def decode_events(self, data: bytes) -> list[JsonObject]:
        return list(decode_event_stream(data))

    def encode_events(self, events: list[JsonObject], target: str) -> tuple[bytes, str]:
        return encode_event_stream(events), AWS_EVENT_STREAM_CONTENT_TYPE

    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None:
        reply: JsonObject = {}
        deltas_by_index: dict[int, list[JsonObject]] = defaultdict(list)
        for event in events:
            if block := get_first(event, "contentBlockStart", "contentBlockDelta"):
                deltas_by_index[block["contentBlockIndex"]].append(get_first(block, "start", "delta") or {})
            reply |= get_first(event, "messageStop", "metadata") or {}
        reply.pop(_PADDING_KEY, None)
        content = [
            block for block_deltas in deltas_by_index.values() for block in _assemble_blocks(block_deltas)
        ]
        message = {"role": "assistant", "content": content}
        return reply | {"output": {"message": message}} if "stopReason" in reply else None

    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]:
        yield {"messageStart": {"role": "assistant"}}
        for index, block in enumerate(self.get_reply_parts(reply)):
            index_field = {"contentBlockIndex": index}
            deltas = [block]
            if call := block.get("toolUse"):
                start = {key: value for key, value in call.items() if key != "input"}
                yield {"contentBlockStart": index_field | {"start": {"toolUse": start}}}
                deltas = [{"toolUse": {"input": json.dumps(call.get("input", {}))}}]
            elif reasoning := get_nested(block, "reasoningContent", "reasoningText"):
                deltas = [{"reasoningContent": {key: value}} for key, value in reasoning.items()]
            yield from ({"contentBlockDelta": index_field | {"delta": delta}} for delta in deltas)
            yield {"contentBlockStop": index_field}
        yield {"messageStop": {key: reply[key] for key in _STOP_KEYS if key in reply}}
        metadata = {key: value for key, value in reply.items() if key not in ("output", *_STOP_KEYS)}
        yield {"metadata": metadata}

    def get_reply_parts(self, reply: JsonObject) -> list[Any]:
        return get_nested(reply, "output", "message", "content") or []

    def is_tool_call(self, part: JsonObject) -> bool:
        call = part.get("toolUse")
        return isinstance(call, dict) and call.get("type") != "server_tool_use"

    def is_tool_result(self, part: JsonObject) -> bool:
        return isinstance(part.get("toolResult"), dict)

    def convert_part(self, part: JsonObject) -> JsonObject:
        return convert_bedrock_block(part) or {}

    def build_empty_result(self, call: ProviderToolCall) -> JsonObject:
        return {"toolResult": {"toolUseId": call.id}}

    def set_result(self, part: JsonObject, text: str, failed: bool) -> None:
        result = part["toolResult"]
        result["content"] = [{"text": text}]
        # Only some models accept `status`, so set it only if the agent sent it.
        if "status" in result:
            result["status"] = "error" if failed else "success"

    def get_hosted_tools(self, request: JsonObject) -> list[str]:
        return [
            to_text(get_nested(tool, "systemTool", "name"))
            for tool in _get_tool_entries(request)
            if "systemTool" in tool
        ]


def parse_model_id(path_match: re.Match[str] | None) -> str:
    """Return the group `model` of `path_match` without the prefix of an ARN, which has the account id."""
    return unquote(path_match["model"]).rpartition("/")[2] if path_match else ""


def build_bedrock_error(status: int, message: str) -> JsonObject:
    return {"__type": _EXCEPTION_BY_STATUS.get(status, "InternalServerException"), "message": message}


def _get_tool_entries(request: JsonObject) -> list[JsonObject]:
    return filter_objects(get_nested(request, "toolConfig", "tools"))


def _convert_blocks(content: Any) -> Any:
    return (
        [block for block in map(convert_bedrock_block, filter_objects(content)) if block]
        if isinstance(content, list)
        else content
    )


def convert_bedrock_block(block: JsonObject) -> JsonObject | None:
    if isinstance(call := block.get("toolUse"), dict):
        return call | {"type": "tool_use"}
    if isinstance(result := block.get("toolResult"), dict):
        return result | {"type": "tool_result", "content": _convert_blocks(result.get("content")) or ""}
    if reasoning := get_nested(block, "reasoningContent", "reasoningText", "text"):
        return {"type": "thinking", "text": reasoning}
    if media_type := next((key for key in _MEDIA_KEYS if key in block), None):
        return {"type": media_type, "data": block[media_type]}
    cited_text = "".join(
        to_text(citation.get("text"))
        for citation in filter_objects(get_nested(block, "citationsContent", "content"))
    )
    text = to_text(
        get_first(block, "text", "json") or get_nested(block, "guardContent", "text", "text") or cited_text
    )
    if text:
        return {"type": "text", "text": text}
    return None if block.keys() & _IGNORABLE_BLOCK_KEYS else block


def _assemble_blocks(deltas: list[JsonObject]) -> Iterator[JsonObject]:
    def join_fragments(*keys: str) -> str:
        return "".join(get_nested(delta, *keys) or "" for delta in deltas)

    if reasoning := {
        key: text for key in ("text", "signature") if (text := join_fragments("reasoningContent", key))
    }:
        yield {"reasoningContent": {"reasoningText": reasoning}}
    if redacted := join_fragments("reasoningContent", "redactedContent"):
        yield {"reasoningContent": {"redactedContent": redacted}}
    if text := join_fragments("text"):
        yield {"text": text}
    if start := next((delta["toolUse"] for delta in deltas if "toolUse" in delta), None):
        yield {"toolUse": start | {"input": decode_json(join_fragments("toolUse", "input") or {})}}
