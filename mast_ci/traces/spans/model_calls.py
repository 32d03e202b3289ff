"""Parsing of a model call from a GenAI, OpenInference or OpenLLMetry span."""

import re
from typing import Any

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_first, get_nested, to_count
from mast_ci.providers.content import extract_text, parse_tool_definitions
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.calls.activity import ModelCall, parse_model_call, try_parse_messages
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent
from mast_ci.traces.spans.payloads import (
    find_messages,
    join_streamed_tokens,
    parse_response_payload,
    parse_text_prompt,
    repair_events,
)
from mast_ci.traces.spans.span import DROPPED_COUNT_ATTRIBUTE, Span

# One instrumentor writes a tool call as the text of its Python repr.
_CALL_REPR = re.compile(
    r"^ResponseFunctionToolCall\(arguments='(.*?)', call_id='([\w-]+)', name='([\w.-]+)'", re.MULTILINE
)
_ESCAPE = re.compile(r"\\([\\'])")
_REPR_PREFIXES = ("ResponseFunctionToolCall(", "ResponseReasoningItem(")


def parse_model_span(span: Span) -> ModelCall:
    attributes = dict(span.attributes)
    for name, fields in span.events:
        if name == "gen_ai.client.inference.operation.details":
            attributes |= fields
    # Raw bodies take precedence over flattened messages, which the attribute limit can truncate.
    call = parse_model_call(
        decode_json(attributes.get("input.value")), decode_json(attributes.get("output.value"))
    )
    call.inputs = _parse_inputs(attributes, span, call.inputs)
    call.outputs = _parse_outputs(attributes, span, call.outputs)
    if not call.tools:
        call.tools = _parse_tools(attributes)
    call.tokens = _count_tokens(attributes) or call.tokens
    if span.error is not None:
        call.outputs, call.error = [], f"the last model call failed: {span.error}".removesuffix(": ")
    return call


def _parse_inputs(attributes: JsonObject, span: Span, body_events: list[Event]) -> list[Event]:
    logged_messages = [
        {"role": name.split(".")[1]} | fields
        for name, fields in _get_span_events(span)
        if name.startswith("gen_ai.") and name.endswith(".message")
    ]
    events = repair_events(
        try_parse_messages(attributes.get("gen_ai.input.messages"))
        or try_parse_messages(logged_messages)
        or body_events
        or _parse_flattened_messages(attributes, "llm.input_messages.")
        or _parse_flattened_messages(attributes, "gen_ai.prompt.")
        or find_messages(attributes.get("input.value"))
        or parse_text_prompt(attributes.get("input.value"))
    )
    system_texts = [
        event.text for event in events if isinstance(event, MessageEvent) and event.role == "system"
    ]
    system = extract_text(decode_json(attributes.get("gen_ai.system_instructions")))
    if not (system or system_texts) and attributes.get("llm.input_messages.0.message.role") == "system":
        system = extract_text(attributes.get("llm.input_messages.0.message.content"))
    is_new = system and not any(system in text or text in system for text in system_texts)
    return [MessageEvent("system", system), *events] if is_new else events


def _parse_outputs(attributes: JsonObject, span: Span, body_events: list[Event]) -> list[Event]:
    choices = [fields.get("message") for name, fields in _get_span_events(span) if name == "gen_ai.choice"]
    events = (
        try_parse_messages(attributes.get("gen_ai.output.messages"))
        or try_parse_messages([_choice_to_message(choice) for choice in choices[:1] if choice])
        or body_events
        or _parse_flattened_messages(attributes, "llm.output_messages.")
        or _parse_flattened_messages(attributes, "gen_ai.completion.")
        or parse_response_payload(attributes.get("output.value"))
    )
    events = join_streamed_tokens(repair_events(events))
    return [parsed_event for event in events for parsed_event in _parse_call_reprs(event)]


def _parse_call_reprs(event: Event) -> list[Event]:
    if not (isinstance(event, MessageEvent) and event.text.startswith(_REPR_PREFIXES)):
        return [event]
    calls = _CALL_REPR.findall(event.text)
    return [ToolCallEvent(name, _ESCAPE.sub(r"\1", arguments), call_id) for arguments, call_id, name in calls]


def _get_span_events(span: Span) -> list[tuple[str, JsonObject]]:
    """Return the events of `span`, including those that Logfire stores in the `events` attribute."""
    attribute_events = filter_objects(decode_json(span.attributes.get("events")))
    return [*span.events, *((str(event.get("event.name")), event) for event in attribute_events)]


def _choice_to_message(choice: Any) -> JsonObject:
    message = decode_json(choice)
    return {"role": "assistant"} | (message if isinstance(message, dict) else {"content": choice})


def _parse_tools(attributes: JsonObject) -> JsonObject | None:
    definitions = (
        attributes.get("gen_ai.tool.definitions")
        or decode_json(attributes.get("mlflow.chat.tools"))
        or [
            decode_json(get_nested(tool, "tool", "json_schema"))
            for tool in _list_indexed_children(_unflatten_attributes(attributes, "llm.tools."))
        ]
        or _list_indexed_children(_unflatten_attributes(attributes, "llm.request.functions."))
    )
    return None if attributes.get(DROPPED_COUNT_ATTRIBUTE) else parse_tool_definitions(definitions)


def _count_tokens(attributes: JsonObject) -> int:
    total = to_count(get_first(attributes, "llm.token_count.total", "llm.usage.total_tokens"))
    if total := total or sum(
        to_count(attributes.get(f"llm.token_count.{key}")) or 0 for key in ("prompt", "completion")
    ):
        return total
    usage = {
        key: count
        for key, count in _unflatten_attributes(attributes, "gen_ai.usage.").items()
        if "cache" not in key
    }
    return get_total_tokens(usage or decode_json(attributes.get("mlflow.chat.tokenUsage")))


def _parse_flattened_messages(attributes: JsonObject, prefix: str) -> list[Event]:
    messages = []
    for entry in _list_indexed_children(_unflatten_attributes(attributes, prefix)):
        message = {"role": "assistant"} | entry.get("message", entry)
        # OpenLLMetry JSON-encodes the empty content of a message with tool calls.
        if message.get("tool_calls") and message.get("content") in ('""', "null"):
            message["content"] = None
        message["tool_calls"] = [
            call.get("tool_call", call) for call in _list_indexed_children(message.get("tool_calls"))
        ]
        if parts := _list_indexed_children(message.get("contents")):
            message["content"] = [
                part.get("message_content", part)
                for part in parts
                if get_nested(part, "message_content", "type") != "tool_use"
            ]
        if name := message.get("function_call_name"):
            message["function_call"] = {
                "name": name,
                "arguments": message.get("function_call_arguments_json"),
            }
        messages.append(message)
    return try_parse_messages(messages)


def _unflatten_attributes(attributes: JsonObject, prefix: str) -> JsonObject:
    """Return the `attributes` that start with `prefix` as a dict nested at the dots in their keys."""
    tree: JsonObject = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            *path, leaf = key.removeprefix(prefix).split(".")
            node = tree
            for part in path:
                if not isinstance(node.get(part), dict):
                    node[part] = {}
                node = node[part]
            node[leaf] = value
    return tree


def _list_indexed_children(node: Any) -> list[JsonObject]:
    if not isinstance(node, dict):
        return filter_objects(decode_json(node))
    return filter_objects([node[key] for key in sorted(filter(str.isdecimal, node), key=int)])
