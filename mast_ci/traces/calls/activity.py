"""Model calls and tool executions, and the parsing of request and response bodies into events."""

from dataclasses import dataclass, field
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_iso_date,
    to_list,
    to_optional_text,
)
from mast_ci.providers.base import ProviderFormat
from mast_ci.providers.content import extract_text, parse_tool_definitions
from mast_ci.providers.registry import OPENAI_CHAT, detect_provider_format
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, HandoffEvent, MessageEvent, ToolCallEvent
from mast_ci.traces.framework_messages import (
    convert_langchain_message,
    is_pydantic_message,
    parse_pydantic_message,
)
from mast_ci.traces.messages import parse_message
from mast_ci.traces.unparsed import contains_text, contains_tool_call

_TOOL_SET_TYPES = ("mcp", "namespace", "code_execution_")
"""Prefixes of tool types that expand to several tools with their own names."""


@dataclass(slots=True)
class ModelCall:
    """One request to a model and its response."""

    inputs: list[Event] = field(default_factory=list)
    outputs: list[Event] = field(default_factory=list)
    tools: dict[str, Any] | None = None
    """The tools offered in the request. None if the source does not list them all."""
    forces_tool: bool = False
    """True if the request required the model to call a tool."""
    tokens: int = 0
    has_server_history: bool = False
    """True if the server stores the history, so `inputs` contains only new messages."""
    is_continuation: bool = False
    """True if the request resumes the previous response, so equal `inputs` do not make it a retry."""
    unparsed: list[str] = field(default_factory=list)
    """Descriptions of body content that produced no event, such as "a request"."""
    error: str | None = None
    date: str | None = None
    agent: str | None = None
    source: int | None = None
    response_id: str | None = None
    previous_response_id: str | None = None
    conversation: str | None = None
    """See `Step.conversation`."""

    @property
    def has_tool_call(self) -> bool:
        return any(isinstance(event, ToolCallEvent) for event in self.outputs)

    @property
    def system_prompt(self) -> str:
        return next(
            (
                event.text
                for event in self.inputs
                if isinstance(event, MessageEvent) and event.role == "system"
            ),
            "",
        )


@dataclass(slots=True)
class ToolExecution:
    """One execution of a tool, as recorded by a span."""

    name: str
    arguments: Any = None
    id: str | None = None
    result: str | None = None
    """None when the source did not capture it."""
    failed: bool = False
    agent: str | None = None
    source: int | None = None


type Activity = ModelCall | ToolExecution | HandoffEvent


def parse_provider_call(provider: ProviderFormat, request: JsonObject, reply: JsonObject) -> ModelCall:
    """Parse the `request` and `reply` bodies of a call in the format `provider`."""
    call = _apply_response(_parse_request(provider, request, reply), provider, reply)
    call.response_id = to_optional_text(reply.get("id"))
    call.previous_response_id = to_optional_text(
        get_first(request, "previous_response_id", "previous_interaction_id")
    )
    if not call.inputs and (provider.get_history(request) or contains_tool_call(request)):
        call.unparsed.append("the messages of a request")
    if not call.outputs and _has_answer(provider, reply):
        call.unparsed.append("a reply of the model")
    return call


def _has_answer(provider: ProviderFormat, reply: JsonObject) -> bool:
    reply_fields = {key: value for key, value in reply.items() if key not in provider.echoed_fields}
    return contains_text(reply_fields) or contains_tool_call(reply_fields)


def parse_model_call(request: Any, response: Any) -> ModelCall:
    """Parse `request` and `response`, inferring their provider. Either may be a list of messages.

    Unrecognized bodies produce no events.
    """
    reply = response if isinstance(response, dict) else {}
    reply_provider = detect_provider_format(reply)
    if isinstance(request, dict):
        call = _parse_request(
            detect_provider_format(request) or reply_provider or OPENAI_CHAT, request, reply
        )
    else:
        call = _parse_request(
            provider := reply_provider or OPENAI_CHAT,
            {provider.history_key: decode_json(request)},
            reply,
            skip_conversion=True,
        )
    call.tokens = get_total_tokens(reply.get("usage"))
    if reply_provider:
        _apply_response(call, reply_provider, reply)
    generations = [
        generation.get("message")
        for generation in filter_objects(to_list(get_nested(reply, "generations", 0)))[:1]
    ]
    call.outputs = call.outputs or try_parse_messages(generations or reply.get("output", response))
    return call


def try_parse_messages(messages: Any) -> list[Event]:
    """Parse a list of `messages`. Return no events if it contains anything else, such as Python reprs."""
    messages = decode_json(messages)
    if not isinstance(messages, list) or not messages:
        return []
    if isinstance(messages[0], list):
        return try_parse_messages(messages[0])
    if all(map(is_pydantic_message, messages)):
        return [event for message in messages for event in parse_pydantic_message(message)]
    messages = [convert_langchain_message(message) for message in messages]
    if not all(isinstance(item, dict) and ("role" in item or "type" in item) for item in messages):
        return []
    return [event for message in messages for event in parse_message(message)]


def parse_history_items(provider: ProviderFormat, items: list[Any]) -> list[Event]:
    return try_parse_messages(
        [provider.convert_item(item) if isinstance(item, dict) else item for item in items]
    )


def _parse_request(
    provider: ProviderFormat, request: JsonObject, reply: JsonObject, skip_conversion: bool = False
) -> ModelCall:
    request = {
        key: reply[key] for key in (*provider.echoed_fields, "previous_response_id") if reply.get(key)
    } | request
    raw_history = request.get(provider.history_key)
    inputs = (
        try_parse_messages(raw_history)
        if skip_conversion
        else parse_history_items(provider, provider.get_history(request)) or try_parse_messages(raw_history)
    )
    system, tools = provider.get_system_prompt(request), provider.get_tools(request)
    has_tool_sets = any(str(tool.get("type")).startswith(_TOOL_SET_TYPES) for tool in filter_objects(tools))
    return ModelCall(
        inputs=[MessageEvent("system", extract_text(system)), *inputs] if system and inputs else inputs,
        tools=None if has_tool_sets else parse_tool_definitions(tools),
        forces_tool=provider.is_tool_forced(request),
        has_server_history=provider.has_server_side_history(request),
        is_continuation=provider.is_continuation(request),
    )


def _apply_response(call: ModelCall, provider: ProviderFormat, reply: JsonObject) -> ModelCall:
    usage = provider.parse_usage(reply)
    call.outputs = try_parse_messages(
        [provider.convert_item(item) for item in provider.get_reply_items(reply)]
    )
    call.tokens = (usage.total if usage else 0) or get_total_tokens(reply.get("usage"))
    call.date = to_iso_date(get_first(reply, *provider.time_fields))
    return call
