"""`ProviderFormat`: the parser and serializer of one provider API's messages, streams, usage and errors.

A *reply* is a complete response body, assembled if it was streamed. A request's *history* is a list of
*items*, such as messages. A *part* is an item, or an element of one, that may be a tool call or a tool
result.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_text
from mast_ci.providers.content import (
    ProviderToolCall,
    ProviderToolResult,
    decode_tool_call,
    decode_tool_result,
    get_hosted_tool_name,
    get_result_content,
    unwrap_tool_definition,
)
from mast_ci.providers.sse import SSE_CONTENT_TYPE, encode_sse_events, parse_sse_events
from mast_ci.providers.usage import BilledUsage, TokenUsage, get_cache_write_counts, get_count

ANY_TOOL = "*"
"""In a list of hosted tools, an MCP server whose tools the request does not list."""

_ERROR_PATTERN_BY_STATUS = {
    401: re.compile(r"authentication|invalid_api_key|permission_|accessdenied"),
    429: re.compile(r"rate_limit|throttling|insufficient_quota"),
    400: re.compile(r"invalid_request|invalid_prompt|context_length|validation|content_filter"),
}
_UNFORCED_TOOL_CHOICE = re.compile(r'(?i)(?:^|")(?:auto|none|validated)(?:"|$)')
_METADATA_KEYS = frozenset(
    (
        *("stream", "stream_options", "user", "metadata", "requestMetadata", "labels", "safety_identifier"),
        *("previous_response_id", "conversation", "thread", "prompt_cache_key", "container"),
        *("previous_interaction_id", "continuation_token"),
    )
)


@dataclass(frozen=True)
class WithheldCall:
    """A tool call that the proxy removed from a reply, with the result that the model receives."""

    index: int
    """The index among the tool calls of the reply."""
    call: JsonObject
    result: JsonObject


@dataclass(frozen=True)
class ProviderFailure:
    """An error that a provider reported, possibly in the body of a response with status 200."""

    status: int
    """The HTTP status that corresponds to the error."""
    error: Any

    @classmethod
    def from_error(cls, error: Any) -> ProviderFailure:
        if 400 <= (code := get_count(error, "code") or get_count(error, "status")) < 600:
            return cls(code, error)
        kind = f"{get_nested(error, 'type')} {get_nested(error, 'code')}".lower()
        return cls(
            next((code for code, pattern in _ERROR_PATTERN_BY_STATUS.items() if pattern.search(kind)), 502),
            error,
        )


class ProviderFormat(ABC):
    """The interface that each provider API implements."""

    name: ClassVar[str]
    path_pattern: ClassVar[re.Pattern[str]]
    """Matches the path of a model call, without the query. The group `model` is the model name."""
    placeholder_variables: ClassVar[dict[str, str]] = {}
    """Environment variables that the provider's SDK requires, for a replay without an API key."""
    pricing_provider_id: ClassVar[str | None] = None
    """The provider's id in the price table, if the model name does not identify it."""
    history_key: ClassVar[str] = "messages"
    system_prompt_keys: ClassVar[tuple[str, ...]] = ("system",)
    """The request keys that may contain a system prompt outside the history."""
    tool_choice_path: ClassVar[tuple[str, ...]] = ("tool_choice",)
    """The key path of the request field that forces a tool call."""
    non_setting_keys: ClassVar[tuple[str, ...]] = ("system", "instructions", "tools", "functions", "model")
    """The request keys, other than `history_key`, that `get_settings` omits."""
    echoed_fields: ClassVar[JsonObject] = {}
    """The request keys that a reply echoes, each with its default value."""
    time_fields: ClassVar[JsonObject] = {}
    """The reply keys that contain a time, each with the constant that a recording stores instead."""

    # Requests and replies

    @abstractmethod
    def matches_body(self, body: JsonObject) -> bool:
        """Return whether `body`, a request or reply stored without its endpoint, has this format."""

    def get_system_prompt(self, request: JsonObject) -> Any:
        """Return the system prompt of `request`, if it is separate from the history."""
        return request.get("system")

    def edit_system_prompts(self, request: JsonObject, edit: Callable[[str], str]) -> JsonObject:
        """Return a copy of `request` with `edit` applied to each text of its system and developer prompts."""
        edited = {key: _edit_texts(request[key], edit) for key in self.system_prompt_keys if key in request}
        if isinstance(history := request.get(self.history_key), list):
            edited[self.history_key] = [
                _edit_texts(item, edit) if get_nested(item, "role") in ("system", "developer") else item
                for item in history
            ]
        return request | edited

    def convert_item(self, item: JsonObject) -> JsonObject:
        return item

    def get_tools(self, request: JsonObject) -> Any:
        return request.get("tools")

    def get_tool_definitions(self, request: JsonObject) -> list[JsonObject]:
        """Return the full definition of each tool that `request` offers."""
        return [unwrap_tool_definition(tool) for tool in filter_objects(self.get_tools(request))]

    def get_settings(self, request: JsonObject) -> JsonObject:
        """Return the fields of `request` that affect the reply, except history, prompt, tools and model."""
        excluded_keys = _METADATA_KEYS.union(self.non_setting_keys, [self.history_key])
        return {
            key: value for key, value in request.items() if key not in excluded_keys and value is not None
        }

    def has_server_side_history(self, request: JsonObject) -> bool:
        """Return whether the provider stores the history, so that `request` contains only new items."""
        return False

    def is_continuation(self, request: JsonObject) -> bool:
        """Return whether `request` resumes an unfinished reply, and so may repeat the previous history."""
        return False

    def get_referenced_id(self, item: Any) -> str | None:
        """Return the id of the stored item that the history `item` refers to; None if it is no reference."""
        return None

    def depends_on_stored_state(self, request: JsonObject) -> bool:
        """Return whether the provider completes `request` with content that it stored in earlier calls."""
        return self.has_server_side_history(request) or any(
            map(self.get_referenced_id, self.get_history(request))
        )

    def get_model_name(self, path: str, request: JsonObject, reply: JsonObject) -> str:
        return to_text(reply.get("model") or request.get("model"))

    @abstractmethod
    def parse_usage(self, reply: JsonObject) -> TokenUsage | None: ...

    def parse_billed_usage(self, reply: JsonObject) -> list[BilledUsage]:
        """Return the usage of each separately priced inference in `reply`. They sum to `parse_usage`."""
        tokens = self.parse_usage(reply)
        return [BilledUsage(tokens, None, *get_cache_write_counts(reply.get("usage")))] if tokens else []

    def get_price_context(self, reply: JsonObject) -> dict[str, str]:
        """Return the fields of `reply` that select a price variant in the price table."""
        return {
            key: value
            for key in ("service_tier", "speed")
            if isinstance(value := reply.get(key) or get_nested(reply, "usage", key), str)
        }

    def get_opaque_keys(self, container: JsonObject) -> Sequence[str]:
        """Return the keys of `container` that store encrypted reasoning or its signature."""
        return (
            ("signature", "encrypted_content") if container.get("type") in ("thinking", "reasoning") else ()
        )

    def iter_generated_ids(self, reply: JsonObject) -> Iterator[Any]:
        """Yield the ids in `reply` that the provider generated."""
        yield reply.get("id")
        for part in filter_objects(self.get_reply_parts(reply)):
            yield from (part.get("id"), (call := self.parse_tool_call(part)) and call.id)

    # Errors

    @abstractmethod
    def is_complete_reply(self, reply: JsonObject) -> bool:
        """Return whether `reply` contains model output."""

    def is_pending_reply(self, reply: JsonObject) -> bool:
        """Return whether `reply` is an unfinished background response, which the agent polls by its id."""
        return False

    def get_failure(self, reply: JsonObject) -> ProviderFailure | None:
        return ProviderFailure.from_error(reply["error"]) if reply.get("error") else None

    def build_error_body(self, status: int, message: str) -> JsonObject:
        """Build a response body that the provider's SDK parses as an error."""
        kind = {400: "invalid_request_error", 429: "rate_limit_error"}.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "code": kind, "message": message}}

    # Streams

    def is_stream_request(self, path: str, request: JsonObject) -> bool:
        return bool(request.get("stream"))

    def read_stream(self, data: bytes) -> JsonObject | None:
        """Return the assembled reply or the error event in `data`; None if it is truncated or malformed."""
        events = self.decode_events(data)
        try:
            return next((event for event in events if self.get_failure(event)), None) or self.assemble_reply(
                events
            )
        except AttributeError, LookupError, TypeError:
            return None

    def write_stream(self, reply: JsonObject, target: str, request: JsonObject) -> tuple[bytes, str]:
        """Return `reply` as a stream, and its content type. `target` is the request path with its query."""
        return self.encode_events(
            [reply] if self.get_failure(reply) else list(self.generate_events(reply, request)), target
        )

    def decode_events(self, data: bytes) -> list[JsonObject]:
        return parse_sse_events(data)

    def encode_events(self, events: list[JsonObject], target: str) -> tuple[bytes, str]:
        return encode_sse_events(events, named=True), SSE_CONTENT_TYPE

    @abstractmethod
    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None: ...

    @abstractmethod
    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]: ...

    def enable_stream_usage(self, request: JsonObject) -> JsonObject | None:
        """Return `request` with usage reporting enabled, or None if it needs no change."""
        return None

    def is_usage_only_event(self, event: JsonObject) -> bool:
        """Return whether `event` was sent only because of `enable_stream_usage`."""
        return False

    # Tools

    def get_history(self, request: JsonObject) -> list[Any]:
        items = request.get(self.history_key)
        return items if isinstance(items, list) else []

    @abstractmethod
    def get_reply_items(self, reply: JsonObject) -> list[JsonObject]:
        """Return the items that `reply` adds to a history."""

    def is_model_item(self, item: JsonObject) -> bool:
        return item.get("role") == "assistant"

    @abstractmethod
    def get_item_parts(self, item: JsonObject) -> list[JsonObject]: ...

    @abstractmethod
    def get_reply_parts(self, reply: JsonObject) -> list[Any]:
        """Return the list of parts in `reply`. It is not a copy: mutating it mutates `reply`."""

    @abstractmethod
    def is_tool_call(self, part: JsonObject) -> bool:
        """Return whether `part` is a tool call that the agent must execute."""

    @abstractmethod
    def is_tool_result(self, part: JsonObject) -> bool: ...

    def convert_part(self, part: JsonObject) -> JsonObject:
        """Convert a tool call or result `part` to a block that `providers.content` can decode."""
        return part

    def parse_tool_call(self, part: JsonObject) -> ProviderToolCall | None:
        if not self.is_tool_call(part):
            return None
        return replace(decode_tool_call(self.convert_part(part)), part=part)

    def parse_tool_result(self, part: JsonObject) -> ProviderToolResult | None:
        if not self.is_tool_result(part):
            return None
        block = self.convert_part(part)
        return replace(decode_tool_result(block, get_result_content(block)), part=part)

    def get_tool_calls(self, reply: JsonObject) -> list[ProviderToolCall]:
        """Return the tool calls in `reply` that the agent must execute."""
        return [
            call
            for item in self.get_reply_items(reply)
            for call in map(self.parse_tool_call, self.get_item_parts(item))
            if call
        ]

    def remove_tool_calls(self, reply: JsonObject, calls: Sequence[ProviderToolCall]) -> None:
        """Remove `calls` from `reply` in place."""
        parts = self.get_reply_parts(reply)
        parts[:] = [part for part in parts if not any(part is call.part for call in calls)]

    @abstractmethod
    def build_empty_result(self, call: ProviderToolCall) -> JsonObject: ...

    @abstractmethod
    def set_result(self, part: JsonObject, text: str, failed: bool) -> None: ...

    def build_result_items(self, results: list[JsonObject]) -> list[JsonObject]:
        return results

    def build_follow_up_request(
        self, request: JsonObject, reply: JsonObject, results: list[JsonObject]
    ) -> JsonObject:
        """Build the request that follows `reply`, given the `results` of all its tool calls."""
        previous_items = (
            []
            if self.has_server_side_history(request)
            else [*self.get_history(request), *self.get_reply_items(reply)]
        )
        return request | {self.history_key: [*previous_items, *self.build_result_items(results)]}

    def insert_results(self, history: list[Any], index: int, withheld: Sequence[WithheldCall]) -> None:
        """Insert the results of `withheld` among the results that start at `history[index]`."""
        for withheld_call in withheld:
            insert_among_matching(
                history, withheld_call.result, withheld_call.index, self.is_tool_result, index
            )

    @abstractmethod
    def reinsert_calls(self, history: list[Any], index: int, withheld: Sequence[WithheldCall]) -> None:
        """Insert the `withheld` calls among the calls that start at `history[index]`, and their results."""

    def get_hosted_tools(self, request: JsonObject) -> list[str]:
        """Return the offered tools that `get_tool_calls` never reports, such as provider-run tools."""
        names: list[str] = []
        for tool in filter_objects(request.get("tools")):
            allowed = get_nested(tool, "allowed_tools", "tool_names") or tool.get("allowed_tools")
            if (kind := to_text(tool.get("type"))) == "mcp":
                names += map(to_text, allowed) if allowed and isinstance(allowed, list) else [ANY_TOOL]
            elif kind not in ("", "function", "custom", "namespace"):
                names.append(get_hosted_tool_name(kind))
        return names

    def is_tool_forced(self, request: JsonObject) -> bool:
        choice = get_nested(request, *self.tool_choice_path)
        return bool(choice) and not _UNFORCED_TOOL_CHOICE.search(to_text(choice))

    def requests_multiple_choices(self, request: JsonObject) -> bool:
        """Return whether `request` asks for more than one completion."""
        return False


class FlatItemFormat(ProviderFormat, ABC):
    """A format in which each tool call and each result is a separate item of the history."""

    def get_item_parts(self, item: JsonObject) -> list[JsonObject]:
        return [item]

    def reinsert_calls(self, history: list[Any], index: int, withheld: Sequence[WithheldCall]) -> None:
        for withheld_call in withheld:
            insert_among_matching(history, withheld_call.call, withheld_call.index, self.is_tool_call, index)
        while (
            index < len(history) and isinstance(history[index], dict) and self.is_model_item(history[index])
        ):
            index += 1
        self.insert_results(history, index, withheld)


class ContentBlockFormat(ProviderFormat, ABC):
    """A format whose tool calls are blocks of one message, and whose results are blocks of the next."""

    blocks_key: ClassVar[str] = "content"
    model_role: ClassVar[str] = "assistant"

    def get_reply_items(self, reply: JsonObject) -> list[JsonObject]:
        return [{"role": self.model_role, self.blocks_key: self.get_reply_parts(reply)}]

    def is_model_item(self, item: JsonObject) -> bool:
        return item.get("role") == self.model_role

    def get_item_parts(self, item: JsonObject) -> list[JsonObject]:
        return filter_objects(item.get(self.blocks_key))

    def build_result_items(self, results: list[JsonObject]) -> list[JsonObject]:
        return [{"role": "user", self.blocks_key: results}]

    def reinsert_calls(self, history: list[Any], index: int, withheld: Sequence[WithheldCall]) -> None:
        blocks = history[index][self.blocks_key]
        start = next(
            (n for n, block in enumerate(filter_objects(blocks)) if self.is_tool_call(block)), len(blocks)
        )
        for withheld_call in withheld:
            insert_among_matching(blocks, withheld_call.call, withheld_call.index, self.is_tool_call, start)
        self.insert_results(history, index + 1, withheld)

    def insert_results(self, history: list[Any], index: int, withheld: Sequence[WithheldCall]) -> None:
        if not any(map(self.is_tool_result, filter_objects(get_nested(history, index, self.blocks_key)))):
            history[index:index] = self.build_result_items([])
        super().insert_results(history[index][self.blocks_key], 0, withheld)


def insert_among_matching(
    items: list[Any], item: JsonObject, offset: int, predicate: Callable[[JsonObject], Any], start: int
) -> None:
    """Insert `item` after at most `offset` consecutive `items` from `start` that satisfy `predicate`."""
    index = start
    while (
        index < min(len(items), start + offset) and isinstance(items[index], dict) and predicate(items[index])
    ):
        index += 1
    items.insert(index, item)


def build_result_key(call_id: str | None, tool: str | None, number: int) -> str:
    """Return the key of a tool result: `call_id`, or `tool` and `number` if the call has no id."""
    return call_id or f"{tool} {number}"


def _edit_texts(content: Any, edit: Callable[[str], str]) -> Any:
    """Apply `edit` to the texts in `content`, which is a string, a block, a message or a list of them."""
    if isinstance(content, list):
        return [_edit_texts(item, edit) for item in content]
    if isinstance(content, dict):
        return content | {
            key: _edit_texts(content[key], edit) for key in ("text", "content", "parts") if key in content
        }
    return edit(content) if isinstance(content, str) else content
