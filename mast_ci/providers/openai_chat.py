"""OpenAI's chat completions API, as implemented by OpenAI and by compatible servers.

Server-specific fields are preserved when a stream is assembled or generated.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar

from mast_ci.json_values import JsonObject, filter_objects, get_first, get_nested
from mast_ci.providers.base import ProviderFailure, ProviderFormat, WithheldCall
from mast_ci.providers.content import ProviderToolCall
from mast_ci.providers.sse import DONE_EVENT, SSE_CONTENT_TYPE, encode_sse_events
from mast_ci.providers.usage import TokenUsage, get_count, parse_openai_usage

_ERROR_FINISH_REASONS = ("error", "network_error", "insufficient_system_resource", "abort")
"""The values of `finish_reason` that indicate a server-side error."""

_INLINE_USAGE_KEY = "usage_beside_choice"
"""Marks a reply whose usage was not in a separate chunk, so that a replay sends none either."""
_PER_CHUNK_KEYS = ("choices", "object", "obfuscation")
_REPEATED_KEYS = ("role", "name", "channel")
"""The string fields of a delta that are repeated in full instead of concatenated."""


class OpenAIChatFormat(ProviderFormat):
    name = "OpenAI's chat completions"
    path_pattern = re.compile(r".*/chat/completions/?")
    time_fields: ClassVar = {"created": 0}

    def matches_body(self, body: JsonObject) -> bool:
        return "choices" in body or "messages" in body

    def get_tools(self, request: JsonObject) -> Any:
        return get_first(request, "tools", "functions")

    def parse_usage(self, reply: JsonObject) -> TokenUsage | None:
        return parse_openai_usage(reply.get("usage") or get_nested(reply, "x_groq", "usage"))

    def is_complete_reply(self, reply: JsonObject) -> bool:
        return bool(filter_objects(reply.get("choices")))

    def get_failure(self, reply: JsonObject) -> ProviderFailure | None:
        for choice in filter_objects(reply.get("choices")):
            if choice.get("error") or choice.get("finish_reason") in _ERROR_FINISH_REASONS:
                return ProviderFailure.from_error(
                    choice.get("error") or reply.get("error") or choice["finish_reason"]
                )
        return (
            ProviderFailure.from_error(reply)
            if reply.get("object") == "error"
            else super().get_failure(reply)
        )

    def encode_events(self, events: list[JsonObject], target: str) -> tuple[bytes, str]:
        return encode_sse_events([*events, DONE_EVENT]), SSE_CONTENT_TYPE

    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None:
        return _assemble_completion(events)

    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]:
        return _generate_chunks(reply, bool(get_nested(request, "stream_options", "include_usage")))

    def enable_stream_usage(self, request: JsonObject) -> JsonObject | None:
        options = request.get("stream_options") or {}
        if not request.get("stream") or not isinstance(options, dict) or options.get("include_usage"):
            return None
        return request | {"stream_options": options | {"include_usage": True}}

    def is_usage_only_event(self, event: JsonObject) -> bool:
        return bool(event.get("usage")) and not event.get("choices") and not event.get("error")

    def get_reply_items(self, reply: JsonObject) -> list[JsonObject]:
        if not self.is_complete_reply(reply):
            return []
        message = filter_objects(reply["choices"])[0].get("message") or {}
        return [
            {"role": "assistant", "content": None} | {key: value for key, value in message.items() if value}
        ]

    def get_item_parts(self, item: JsonObject) -> list[JsonObject]:
        return [item, *filter_objects(item.get("tool_calls"))]

    def get_reply_message(self, reply: Any) -> Any:
        """Return the message of the first choice in `reply`, or None."""
        return get_nested(reply, "choices", 0, "message")

    def get_reply_parts(self, reply: JsonObject) -> list[Any]:
        return get_nested(self.get_reply_message(reply), "tool_calls") or []

    def is_tool_call(self, part: JsonObject) -> bool:
        return bool(get_nested(get_first(part, "function", "custom", "function_call"), "name"))

    def is_tool_result(self, part: JsonObject) -> bool:
        return part.get("role") in ("tool", "function")

    def convert_part(self, part: JsonObject) -> JsonObject:
        # The deprecated `function_call` is a field of the message, not an entry of `tool_calls`.
        function = part.get("function_call")
        return {"id": part.get("id"), "function": function} if function else part

    def remove_tool_calls(self, reply: JsonObject, calls: Sequence[ProviderToolCall]) -> None:
        super().remove_tool_calls(reply, calls)
        if any(call.part.get("function_call") for call in calls):
            del reply["choices"][0]["message"]["function_call"]

    def build_empty_result(self, call: ProviderToolCall) -> JsonObject:
        if call.part.get("function_call"):
            return {"role": "function", "name": call.name}
        return {"role": "tool", "tool_call_id": call.id}

    def set_result(self, part: JsonObject, text: str, failed: bool) -> None:
        part["content"] = text

    def reinsert_calls(self, history: list[Any], index: int, withheld: Sequence[WithheldCall]) -> None:
        for withheld_call in withheld:
            history[index].setdefault("tool_calls", []).insert(withheld_call.index, withheld_call.call)
        self.insert_results(history, index + 1, withheld)

    def get_hosted_tools(self, request: JsonObject) -> list[str]:
        return [
            *super().get_hosted_tools(request),
            *(["web_search"] if "web_search_options" in request else []),
        ]

    def requests_multiple_choices(self, request: JsonObject) -> bool:
        return get_count(request, "n") > 1


def _assemble_completion(events: list[JsonObject]) -> JsonObject | None:
    by_index: dict[Any, list[JsonObject]] = defaultdict(list)
    reply: JsonObject = {}
    for event in events:
        choices = filter_objects(event.get("choices"))
        for choice in choices:
            by_index[choice.get("index") or 0].append(choice)
        if event is not DONE_EVENT:
            reply |= {key: value for key, value in event.items() if value and key not in _PER_CHUNK_KEYS}
        if usage := event.get("usage") or get_nested(choices, 0, "usage"):
            reply |= {"usage": usage, _INLINE_USAGE_KEY: bool(choices)}
    if not reply.get(_INLINE_USAGE_KEY):
        reply.pop(_INLINE_USAGE_KEY, None)
    reply["choices"] = [_assemble_choice(index, choice_chunks) for index, choice_chunks in by_index.items()]
    is_finished = DONE_EVENT in events or any(choice["finish_reason"] for choice in reply["choices"])
    return reply if by_index and is_finished else None


def _assemble_choice(index: int, choice_chunks: list[JsonObject]) -> JsonObject:
    choice: JsonObject = {"index": index, "finish_reason": None}
    for chunk in choice_chunks:
        choice |= {key: value for key, value in chunk.items() if value and key not in ("delta", "usage")}
    if logprobs := filter_objects([chunk.get("logprobs") for chunk in choice_chunks]):
        choice["logprobs"] = merge_deltas(logprobs)
    deltas = filter_objects([chunk.get("delta") for chunk in choice_chunks])
    message: JsonObject = {"role": "assistant", "content": None} | merge_deltas(deltas)
    if fragments := filter_objects(message.get("tool_calls")):
        message["tool_calls"] = [
            _assemble_tool_call(call_fragments) for call_fragments in _group_by_call(fragments)
        ]
    if message.get("function_call"):
        message["function_call"] = _assemble_function([delta.get("function_call") for delta in deltas])
    return choice | {"message": message}


def merge_deltas(deltas: list[JsonObject]) -> JsonObject:
    values_by_key: dict[str, list[Any]] = defaultdict(list)
    for delta in deltas:
        for key, value in delta.items():
            values_by_key[key] += [value] if value else []
    return {key: _merge_values(key, values) for key, values in values_by_key.items() if values}


def _merge_values(key: str, values: list[Any]) -> Any:
    if all(isinstance(value, dict) for value in values):
        return merge_deltas(values)
    if key in _REPEATED_KEYS or not all(isinstance(value, str | list) for value in values):
        return values[-1]
    if all(isinstance(value, str) for value in values):
        return "".join(values)
    items = [item for value in values for item in ([value] if isinstance(value, str) else value)]
    return list(_merge_blocks(items)) if key == "content" else items


def _merge_blocks(items: list[Any]) -> Iterator[Any]:
    """Merge streamed content blocks, possibly interleaved with strings as in Mistral's reasoning."""
    blocks = ({"type": "text", "text": item} if isinstance(item, str) else item for item in items)
    for kind, group in groupby(blocks, lambda block: get_nested(block, "type")):
        group_blocks = list(group)
        if kind == "text":
            yield group_blocks[0] | {"text": "".join(block["text"] for block in group_blocks)}
        elif kind == "thinking":
            yield group_blocks[0] | {
                "thinking": _merge_values("content", [block["thinking"] for block in group_blocks])
            }
        else:
            yield from group_blocks


def _group_by_call(fragments: list[JsonObject]) -> list[list[JsonObject]]:
    """Group tool call `fragments` by call.

    Some servers give parallel calls one index, or one call several indexes, so only a name starts a call.
    """
    calls: list[list[JsonObject]] = []
    by_index: dict[Any, list[JsonObject]] = {}
    by_id: dict[Any, list[JsonObject]] = {}
    for fragment in fragments:
        index, call_id, name = (
            fragment.get("index"),
            fragment.get("id"),
            get_nested(fragment, "function", "name"),
        )
        call = by_index.get(index)
        if not name and not fragment.get("custom"):
            is_head = call_id and not get_nested(fragment, "function", "arguments") and call_id not in by_id
            call = call or by_id.get(call_id) or (calls[-1] if calls and not is_head else None)
        elif call is None:
            call = by_id.get(call_id) if _has_incomplete_arguments(by_id.get(call_id)) else None
        elif call_id not in (None, "", call[0].get("id")) or (
            _has_arguments(fragment) and not _has_incomplete_arguments(call)
        ):
            call = None
        if call is None:
            calls.append(call := [])
        call.append(fragment)
        by_index[index] = call
        if call_id:
            by_id[call_id] = call
    return calls


def _has_arguments(fragment: JsonObject) -> bool:
    return bool(get_nested(fragment, "function", "arguments"))


def _has_incomplete_arguments(call: list[JsonObject] | None) -> bool:
    """Return whether the arguments in the fragments of `call` are not yet valid JSON."""
    if not call:
        return False
    last = next(
        (fragment["function"]["arguments"] for fragment in reversed(call) if _has_arguments(fragment)), ""
    )
    if isinstance(last, str) and not last.rstrip().endswith("}"):
        return True
    try:
        json.loads(_assemble_function([fragment.get("function") for fragment in call])["arguments"])
    except ValueError, RecursionError:
        return True
    return False


def _assemble_tool_call(fragments: list[JsonObject]) -> JsonObject:
    """Assemble a tool call, keeping provider-specific fields that the agent must send back."""
    call = {
        key: value for fragment in fragments for key, value in fragment.items() if value and key != "index"
    }
    call["id"] = next(filter(None, (fragment.get("id") for fragment in fragments)), None)
    if "custom" in call:
        return call | {
            "custom": merge_deltas(filter_objects([fragment.get("custom") for fragment in fragments]))
        }
    return call | {
        "type": "function",
        "function": _assemble_function([fragment.get("function") for fragment in fragments]),
    }


def _assemble_function(fragments: list[Any]) -> JsonObject:
    # The name is sent once, repeated in every fragment, or split across fragments.
    names = dict.fromkeys(filter(None, (get_nested(fragment, "name") for fragment in fragments)))
    parts = (get_nested(fragment, "arguments") or "" for fragment in fragments)
    arguments = "".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
    return {"name": "".join(names), "arguments": arguments}


def _generate_chunks(reply: JsonObject, include_usage: bool) -> Iterator[JsonObject]:
    """Yield the stream chunks of `reply`.

    A chunk without choices is sent only if `include_usage` is set, since other clients read `choices[0]`.
    """
    envelope = {key: value for key, value in reply.items() if key not in ("usage", _INLINE_USAGE_KEY)}
    envelope |= {"object": "chat.completion.chunk", "created": reply.get("created", 0)}
    usage = {"usage": reply["usage"]} if reply.get("usage") else {}
    has_usage_chunk = include_usage and not reply.get(_INLINE_USAGE_KEY)
    for choice in filter_objects(reply["choices"]):
        index_field = {"index": choice.get("index", 0)}
        for delta in _generate_deltas(choice["message"]):
            yield envelope | {"choices": [index_field | {"delta": delta, "finish_reason": None}]}
        final_choice = {key: value for key, value in choice.items() if key != "message"}
        final_choice |= index_field | {"delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
        yield envelope | {"choices": [final_choice]} | ({} if has_usage_chunk else usage)
    if usage and has_usage_chunk:
        yield envelope | {"choices": []} | usage


def _generate_deltas(message: JsonObject) -> Iterator[JsonObject]:
    """Yield the deltas of `message`: reasoning first, then content, then tool calls."""
    yield {"role": "assistant"}
    for key, value in message.items():
        if value and key not in ("role", "content", "tool_calls"):
            yield from ({key: [item]} for item in value) if isinstance(value, list) else [{key: value}]
    content = message.get("content")
    for block in content if isinstance(content, list) else filter(None, [content]):
        is_plain = get_nested(block, "type") == "text" and get_nested(content, 0, "type") == "thinking"
        yield {"content": block["text"] if is_plain else block if block is content else [block]}
    for index, call in enumerate(filter_objects(message.get("tool_calls"))):
        yield {"tool_calls": [call | {"index": index}]}
