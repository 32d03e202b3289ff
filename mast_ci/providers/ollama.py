"""Ollama's native chat API. Its requests resemble chat completions, and its streams are JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_nested, to_list
from mast_ci.providers.content import ProviderToolCall
from mast_ci.providers.openai_chat import OpenAIChatFormat, merge_deltas
from mast_ci.providers.usage import TokenUsage, get_count

_DURATION_KEYS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")
_RENAMED_KEYS = {"thinking": "reasoning_content", "tool_name": "name"}


class OllamaFormat(OpenAIChatFormat):
    name = "Ollama's chat"
    path_pattern = re.compile(r"/api/chat/?")
    # Typed clients require a timestamp. This one is Go's zero value.
    time_fields: ClassVar = {"created_at": "0001-01-01T00:00:00Z", **dict.fromkeys(_DURATION_KEYS, 0)}

    def matches_body(self, body: JsonObject) -> bool:
        return "done" in body and self.get_reply_message(body) is not None

    def convert_item(self, item: JsonObject) -> JsonObject:
        message = {_RENAMED_KEYS.get(key, key): value for key, value in item.items()}
        if images := message.pop("images", None):
            text_block = {"type": "text", "text": message.get("content") or ""}
            message["content"] = [text_block, *({"type": "image", "data": data} for data in to_list(images))]
        return message

    def convert_part(self, part: JsonObject) -> JsonObject:
        return self.convert_item(part)

    def parse_usage(self, reply: JsonObject) -> TokenUsage | None:
        total_input = get_count(reply, "prompt_eval_count")
        cached = min(total_input, get_count(reply, "prompt_eval_cached_count"))
        return TokenUsage(total_input - cached, cached, get_count(reply, "eval_count"))

    def is_complete_reply(self, reply: JsonObject) -> bool:
        return bool(reply.get("done")) and isinstance(reply.get("message"), dict)

    def build_error_body(self, status: int, message: str) -> JsonObject:
        return {"error": message}

    def is_stream_request(self, path: str, request: JsonObject) -> bool:
        return request.get("stream") is not False

    def decode_events(self, data: bytes) -> list[JsonObject]:
        return filter_objects([decode_json(line.decode(errors="replace")) for line in data.splitlines()])

    def encode_events(self, events: list[JsonObject], target: str) -> tuple[bytes, str]:
        return "".join(f"{json.dumps(event)}\n" for event in events).encode(), "application/x-ndjson"

    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None:
        deltas = [{key: event.get(key) for key in ("message", "logprobs")} for event in events]
        reply = events[-1] | merge_deltas(deltas)
        return reply | {"message": {"content": ""} | reply["message"]} if reply.get("done") else None

    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]:
        yield {key: reply.get(key) for key in ("model", "created_at", "message")} | {"done": False}
        yield reply | {"message": {"role": "assistant", "content": ""}}

    def enable_stream_usage(self, request: JsonObject) -> JsonObject | None:
        return None

    def get_reply_message(self, reply: Any) -> Any:
        return get_nested(reply, "message")

    def get_reply_items(self, reply: JsonObject) -> list[JsonObject]:
        return [dict(message) for message in filter_objects([self.get_reply_message(reply)])]

    def build_empty_result(self, call: ProviderToolCall) -> JsonObject:
        return {"role": "tool", "tool_name": call.name} | ({"tool_call_id": call.id} if call.id else {})
