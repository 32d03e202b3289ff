"""Anthropic's Messages API."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_nested, to_optional_text, to_text
from mast_ci.providers.base import ANY_TOOL, ContentBlockFormat
from mast_ci.providers.content import ProviderToolCall
from mast_ci.providers.usage import BilledUsage, TokenUsage, get_cache_write_counts, get_count

_CLIENT_TOOL_TYPES = ("custom", "bash_", "text_editor_", "computer_", "memory_")
_SEPARATE_ITERATION_TYPES = ("compaction", "advisor_message")
"""The entries of `usage.iterations` whose tokens the top-level counts exclude."""
_STOP_KEYS = ("stop_reason", "stop_sequence")


class AnthropicFormat(ContentBlockFormat):
    name = "Anthropic's Messages"
    path_pattern = re.compile(
        r"(?!.*/threads/).*/messages/?"
        r"|.*/publishers/anthropic/models/(?!count-tokens)[^/]+(?::|%3A)(?:rawPredict|streamRawPredict)"
    )

    def matches_body(self, body: JsonObject) -> bool:
        is_reply = "role" in body and not (body.get("tool_calls") or body.get("function_call"))
        return is_reply or "thread" in body or body.get("type") == "message_start"

    def has_server_side_history(self, request: JsonObject) -> bool:
        return bool(get_nested(request, "thread", "previous_message_id"))

    def parse_usage(self, reply: JsonObject) -> TokenUsage | None:
        inferences = self.parse_billed_usage(reply)
        return sum((inference.tokens for inference in inferences), TokenUsage()) if inferences else None

    def parse_billed_usage(self, reply: JsonObject) -> list[BilledUsage]:
        if not (usage := reply.get("usage")):
            return []
        iterations = filter_objects(get_nested(usage, "iterations"))
        separate = [entry for entry in iterations if entry.get("type") in _SEPARATE_ITERATION_TYPES]
        return [_parse_inference_usage(entry) for entry in (usage, *separate)]

    def is_complete_reply(self, reply: JsonObject) -> bool:
        return "content" in reply

    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None:
        message: JsonObject = {}
        blocks: list[tuple[JsonObject, dict[str, list[Any]]]] = []
        by_index = {}
        for event in events:
            match event.get("type"):
                case "message_start":
                    message = event["message"]
                case "content_block_start":
                    blocks.append((event["content_block"], defaultdict(list)))
                    by_index[event.get("index")] = blocks[-1]
                case "content_block_delta":
                    # Gateways that translate from another API sometimes send a wrong index.
                    _, fragments = by_index.get(event.get("index"), blocks[-1])
                    for key in event["delta"].keys() - {"type"}:
                        fragments[key].append(event["delta"][key])
                case "message_delta":
                    counts = {key: count for key, count in (event.get("usage") or {}).items() if count}
                    message |= (event.get("delta") or {}) | {"usage": (message.get("usage") or {}) | counts}
        content = [*filter_objects(message.get("content")), *(_assemble_block(*block) for block in blocks)]
        is_finished = any(event.get("type") == "message_stop" for event in events)
        return message | {"content": content} if is_finished else None

    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]:
        yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}
        for index, block in enumerate(filter_objects(reply.get("content"))):
            start, deltas = _split_block(block)
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        stop_fields = {key: reply.get(key) for key in _STOP_KEYS}
        yield {
            "type": "message_delta",
            "delta": stop_fields,
            "usage": reply.get("usage") or {"output_tokens": 0},
        }
        yield {"type": "message_stop"}

    def get_reply_parts(self, reply: JsonObject) -> list[Any]:
        return reply.get("content") or []

    def is_tool_call(self, part: JsonObject) -> bool:
        return part.get("type") == "tool_use"

    def is_tool_result(self, part: JsonObject) -> bool:
        return part.get("type") == "tool_result"

    def build_empty_result(self, call: ProviderToolCall) -> JsonObject:
        return {"type": "tool_result", "tool_use_id": call.id} | (
            {"toolset_name": toolset_name} if (toolset_name := call.part.get("toolset_name")) else {}
        )

    def set_result(self, part: JsonObject, text: str, failed: bool) -> None:
        # The API rejects a block that has both `status` and `is_error`.
        state = {"status": "failed" if failed else "completed"} if "status" in part else {"is_error": failed}
        part |= {"content": text, **state}

    def build_follow_up_request(
        self, request: JsonObject, reply: JsonObject, results: list[JsonObject]
    ) -> JsonObject:
        next_request = super().build_follow_up_request(request, reply, results)
        if self.has_server_side_history(request):
            next_request["thread"] = request["thread"] | {"previous_message_id": reply.get("id")}
        if container_id := get_nested(reply, "container", "id"):
            # The API requires it while a tool call from code execution is pending.
            container = request.get("container")
            next_request["container"] = (
                container | {"id": container_id} if isinstance(container, dict) else container_id
            )
        return next_request

    def get_hosted_tools(self, request: JsonObject) -> list[str]:
        names = [
            to_text(tool["name"])
            for tool in filter_objects(request.get("tools"))
            if tool.get("name") and not to_text(tool.get("type") or "custom").startswith(_CLIENT_TOOL_TYPES)
        ]
        return [*names, ANY_TOOL] if request.get("mcp_servers") else names


def _parse_inference_usage(usage: Any) -> BilledUsage:
    uncached = get_count(usage, "input_tokens") + get_count(usage, "cache_creation_input_tokens")
    tokens = TokenUsage(
        uncached, get_count(usage, "cache_read_input_tokens"), get_count(usage, "output_tokens")
    )
    return BilledUsage(tokens, to_optional_text(get_nested(usage, "model")), *get_cache_write_counts(usage))


def _assemble_block(start: JsonObject, fragments: dict[str, list[Any]]) -> JsonObject:
    block = dict(start)
    for key, values in fragments.items():
        if key == "citation":
            block["citations"] = values
        elif key == "partial_json":
            block["input"] = decode_json("".join(values) or start.get("input") or {})
        elif all(isinstance(value, str) for value in values):
            block[key] = to_text(start.get(key)) + "".join(values)
    return block


def _split_block(block: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    if (kind := block.get("type")) in ("text", "thinking"):
        keys = [kind, "signature"] if block.get("signature") else [kind]
        deltas = [{"type": f"{key}_delta", key: block.get(key, "")} for key in keys]
        citation_deltas = [
            {"type": "citations_delta", "citation": citation}
            for citation in filter_objects(block.get("citations"))
        ]
        return block | dict.fromkeys(keys, "") | ({"citations": []} if citation_deltas else {}), [
            *citation_deltas,
            *deltas,
        ]
    if "input" in block:
        return block | {"input": {}}, [
            {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        ]
    return block, []
