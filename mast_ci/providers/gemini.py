"""Gemini's generateContent API, also on Vertex AI. Keys may be in camel case or snake case."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any, ClassVar

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_first, get_nested, to_text
from mast_ci.providers.base import ANY_TOOL, ContentBlockFormat
from mast_ci.providers.content import ProviderToolCall
from mast_ci.providers.sse import SSE_CONTENT_TYPE, encode_sse_events
from mast_ci.providers.usage import TokenUsage, get_count

_WRAPPER_KEYS = ("result", "output", "content", "error")
"""A function response must be an object, so SDKs wrap any other value under one of these keys."""
_STATUS_NAMES = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED", 500: "INTERNAL"}


class GeminiFormat(ContentBlockFormat):
    name = "Gemini's generateContent"
    path_pattern = re.compile(r".*/(?P<model>[^/]+)(?::|%3A)(?:generateContent|streamGenerateContent)")
    placeholder_variables: ClassVar = dict.fromkeys(
        ("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"), "placeholder"
    )
    history_key = "contents"
    system_prompt_keys = ("systemInstruction", "system_instruction")
    non_setting_keys = ("systemInstruction", "system_instruction", "tools", "model")
    blocks_key = "parts"
    model_role = "model"
    tool_choice_path = ("toolConfig", "functionCallingConfig")
    time_fields: ClassVar = {"createTime": None}

    def matches_body(self, body: JsonObject) -> bool:
        return "contents" in body or "candidates" in body

    def get_system_prompt(self, request: JsonObject) -> Any:
        instruction = _get_setting(request, "systemInstruction")
        return self.convert_item(instruction)["content"] if isinstance(instruction, dict) else instruction

    def convert_item(self, item: JsonObject) -> JsonObject:
        """Convert a `Content` object of the Gemini API, Google's ADK or Gemini CLI to a chat message."""
        blocks = [block for block in map(convert_gemini_part, self.get_item_parts(item)) if block]
        return {"role": "assistant" if self.is_model_item(item) else "user", "content": blocks}

    def get_tools(self, request: JsonObject) -> Any:
        tools = self.get_tool_definitions(request)
        return [
            {"name": declaration.get("name"), "parameters": _get_field(declaration, "parametersJsonSchema")}
            for declaration in tools
        ]

    def get_tool_definitions(self, request: JsonObject) -> list[JsonObject]:
        tools = filter_objects(_get_setting(request, "tools"))
        declared = [
            declaration
            for tool in tools
            for declaration in filter_objects(_get_field(tool, "functionDeclarations"))
        ]
        return [*declared, *({"name": name} for name in self.get_hosted_tools(request))]

    def get_model_name(self, path: str, request: JsonObject, reply: JsonObject) -> str:
        match = self.path_pattern.fullmatch(path)
        return to_text(_get_field(reply, "modelVersion") or (match["model"] if match else None))

    def parse_usage(self, reply: JsonObject) -> TokenUsage | None:
        if not (usage := _get_field(reply, "usageMetadata")):
            return None
        kinds = ("prompt", "toolUsePrompt", "cachedContent", "candidates", "thoughts")
        prompt, tool_prompt, cached, output, reasoning = (
            get_count(_get_field(usage, f"{kind}TokenCount")) for kind in kinds
        )
        return TokenUsage(max(0, prompt - cached) + tool_prompt, cached, output + reasoning)

    def get_opaque_keys(self, container: JsonObject) -> Sequence[str]:
        return ("thoughtSignature", "thought_signature")

    def iter_generated_ids(self, reply: JsonObject) -> Iterator[Any]:
        yield reply.get("responseId")
        yield from super().iter_generated_ids(reply)

    def is_complete_reply(self, reply: JsonObject) -> bool:
        return bool(
            filter_objects(reply.get("candidates")) or get_nested(reply, "promptFeedback", "blockReason")
        )

    def build_error_body(self, status: int, message: str) -> JsonObject:
        return build_google_error_body(status, message)

    def is_stream_request(self, path: str, request: JsonObject) -> bool:
        return path.endswith("streamGenerateContent")

    def decode_events(self, data: bytes) -> list[JsonObject]:
        """Decode `data` as SSE, or as the JSON array that is sent without `alt=sse`."""
        is_list = data.lstrip().startswith(b"[")
        return (
            filter_objects(decode_json(data.decode(errors="replace")))
            if is_list
            else super().decode_events(data)
        )

    def encode_events(self, events: list[JsonObject], target: str) -> tuple[bytes, str]:
        if "alt=sse" in target:
            return encode_sse_events(events), SSE_CONTENT_TYPE
        return json.dumps(events).encode(), "application/json"

    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None:
        reply: JsonObject = {}
        candidates: dict[Any, JsonObject] = {}
        parts: dict[Any, list[JsonObject]] = {}
        for event in events:
            reply |= event
            for fragment in filter_objects(event.get("candidates")):
                candidates.setdefault(index := fragment.get("index", 0), {}).update(fragment)
                parts.setdefault(index, []).extend(filter_objects(get_nested(fragment, "content", "parts")))
        if not candidates:
            return reply if self.is_complete_reply(reply) else None
        reply["candidates"] = [
            candidate | {"content": {"role": "model", "parts": list(_merge_text_parts(parts[index]))}}
            for index, candidate in candidates.items()
        ]
        return reply if any(candidate.get("finishReason") for candidate in candidates.values()) else None

    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]:
        yield reply

    def get_history(self, request: JsonObject) -> list[Any]:
        contents = request.get("contents")
        if isinstance(contents, str | dict):
            return [
                contents if isinstance(contents, dict) else {"role": "user", "parts": [{"text": contents}]}
            ]
        return super().get_history(request)

    def get_item_parts(self, item: JsonObject) -> list[JsonObject]:
        return [item["parts"]] if isinstance(item.get("parts"), dict) else super().get_item_parts(item)

    def get_reply_parts(self, reply: JsonObject) -> list[Any]:
        return get_nested(reply, "candidates", 0, "content", "parts") or []

    def is_tool_call(self, part: JsonObject) -> bool:
        return bool(_get_field(part, "functionCall"))

    def is_tool_result(self, part: JsonObject) -> bool:
        return isinstance(_get_field(part, "functionResponse"), dict)

    def convert_part(self, part: JsonObject) -> JsonObject:
        return convert_gemini_part(part) or {}

    def build_empty_result(self, call: ProviderToolCall) -> JsonObject:
        return {"functionResponse": {"name": call.name} | ({"id": call.id} if call.id else {})}

    def set_result(self, part: JsonObject, text: str, failed: bool) -> None:
        value = decode_json(text)
        wrapped = value if isinstance(value, dict) else {"result": text}
        _get_field(part, "functionResponse")["response"] = {"error": text} if failed else wrapped

    def get_hosted_tools(self, request: JsonObject) -> list[str]:
        tools = filter_objects(_get_setting(request, "tools"))
        kinds = [_to_snake_case(key) for tool in tools for key, value in tool.items() if value is not None]
        return [
            ANY_TOOL if kind == "mcp_servers" else kind for kind in kinds if kind != "function_declarations"
        ]

    def requests_multiple_choices(self, request: JsonObject) -> bool:
        return get_count(_get_field(_get_field(request, "generationConfig"), "candidateCount")) > 1


def build_google_error_body(status: int, message: str) -> JsonObject:
    return {"error": {"code": status, "message": message, "status": _STATUS_NAMES.get(status, "UNAVAILABLE")}}


@cache
def _to_snake_case(key: str) -> str:
    return re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", key)


def _get_field(container: Any, key: str) -> Any:
    return get_first(container, key, _to_snake_case(key)) if isinstance(container, dict) else None


def _get_setting(request: JsonObject, key: str) -> Any:
    """Return the setting `key` of `request`. Spans record the SDK's form, which nests it under `config`."""
    return _get_field(request, key) or _get_field(request.get("config"), key)


def convert_gemini_part(part: JsonObject) -> JsonObject | None:
    if isinstance(call := _get_field(part, "functionCall"), dict):
        return {
            "type": "tool_use",
            "id": call.get("id"),
            "name": call.get("name"),
            "input": call.get("args") or {},
        }
    if isinstance(result := _get_field(part, "functionResponse"), dict):
        block = {key: value for key, value in result.items() if key != "response"} | {"type": "tool_result"}
        return block | {
            "content": _unwrap_response(result),
            "is_error": bool(get_nested(result, "response", "error")),
        }
    if code := _get_field(part, "executableCode"):
        return {"type": "tool_use", "name": "code_execution", "input": code}
    if isinstance(execution := _get_field(part, "codeExecutionResult"), dict):
        failed = execution.get("outcome") not in (None, "OUTCOME_OK")
        return {
            "type": "tool_result",
            "name": "code_execution",
            "content": execution.get("output"),
            "is_error": failed,
        }
    if media := _get_field(part, "inlineData") or _get_field(part, "fileData"):
        media_type = to_text(_get_field(media, "mimeType")).partition("/")[0]
        return {"type": media_type if media_type in ("image", "audio", "video") else "file", "data": media}
    kind = "thinking" if part.get("thought") else "text"
    if part.get("text"):
        return {"type": kind, "text": part["text"]}
    # The SDK serializes unset fields too. A part of an unknown type is passed through.
    return {key: value for key, value in part.items() if value and not key.startswith("thought")} or None


def _unwrap_response(result: JsonObject) -> Any:
    response = result.get("response")
    is_wrapper = isinstance(response, dict) and len(response) == 1
    inner = get_first(response, *_WRAPPER_KEYS) if isinstance(response, dict) and is_wrapper else None
    return response if inner is None else inner


def _merge_text_parts(parts: list[JsonObject]) -> Iterator[JsonObject]:
    """Merge adjacent text parts, and adjacent thought parts."""
    for (is_text, _), group in groupby(parts, lambda part: ("text" in part, bool(part.get("thought")))):
        group_parts = list(group)
        if not is_text:
            yield from group_parts
            continue
        merged = {key: value for part in group_parts for key, value in part.items()}
        merged["text"] = "".join(part["text"] for part in group_parts)
        if merged != {"text": ""}:
            yield merged
