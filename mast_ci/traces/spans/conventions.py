"""Interpretation of spans under the GenAI, OpenInference and OpenLLMetry semantic conventions."""

import re
from typing import Any

from mast_ci.json_values import decode_json, filter_objects, get_first, get_nested, to_optional_text, to_text
from mast_ci.providers.content import extract_text, get_block_text
from mast_ci.traces.calls.activity import Activity, ToolExecution, try_parse_messages
from mast_ci.traces.events import Event, HandoffEvent, MessageEvent, ToolCallEvent, ToolResultEvent
from mast_ci.traces.framework_messages import is_langchain_message
from mast_ci.traces.messages import parse_literal
from mast_ci.traces.spans.model_calls import parse_model_span
from mast_ci.traces.spans.payloads import extract_answer, extract_prompt, find_messages, repair_events
from mast_ci.traces.spans.span import Span

_KINDS = {
    **dict.fromkeys(("llm", "chat", "text_completion", "completion", "generate_content"), "model"),
    **dict.fromkeys(("chat_model", "generation", "call_llm"), "model"),
    **dict.fromkeys(("tool", "execute_tool"), "tool"),
    **dict.fromkeys(("agent", "invoke_agent"), "agent"),
    **dict.fromkeys(("handoff", "agent_handoff"), "handoff"),
}
_KIND_KEYS = ("openinference.span.kind", "gen_ai.operation.name", "traceloop.span.kind", "llm.request.type")
_UNSPECIFIED_KINDS = ("", "span", "UNKNOWN")
_MODEL_ATTRIBUTES = (
    "gen_ai.request.model",
    "llm.input_messages.0.message.role",
    "llm.output_messages.0.message.role",
)
_WRAPPER_SPAN_NAMES = (
    "Agent workflow",
    "LangGraph",
    "OpenAI Agent",
    "agent",
    "agent run",
    "invoke_agent",
    "Task._execute_core",
)
_INPUT_KEYS = ("input.value", "traceloop.entity.input")
_OUTPUT_KEYS = ("output.value", "traceloop.entity.output")
_TOOL_SPAN_PREFIX = "execute_tool "
_AGENT_SPAN_NAME = re.compile(r"(?:invoke_agent |agent_run )?\[?(.*?)\]?\s?(?:\.run|\.agent)?", re.DOTALL)
_RUN_ID = re.compile(r"\w+\.[0-9a-f]{8}-[0-9a-f-]{27}")


def classify_span(span: Span) -> str | None:
    """Return the kind of `span`: `model`, `tool`, `agent`, `handoff` or None."""
    attributes = span.attributes
    declared_kind = get_first(attributes, *_KIND_KEYS)
    kind = _KINDS.get(str(declared_kind).lower())
    if kind == "tool" and span.name.startswith("handoff to ") and "tool.name" not in attributes:
        return "handoff"
    if declared_kind is None or declared_kind in _UNSPECIFIED_KINDS:
        if (
            "gen_ai.tool.name" in attributes
            or "tool.name" in attributes
            or span.name.startswith(_TOOL_SPAN_PREFIX)
        ):
            return "tool"
        return "model" if not attributes.keys().isdisjoint(_MODEL_ATTRIBUTES) else None
    return kind


def parse_activity(span: Span) -> Activity | None:
    activity: Activity
    match span.kind:
        case "model":
            activity = parse_model_span(span)
        case "tool":
            activity = _parse_tool_execution(span)
        case "handoff":
            target = span.attributes.get("gen_ai.handoff.to_agent") or span.name.removeprefix("handoff to ")
            activity = HandoffEvent(to_text(target))
        case _:
            return None
    activity.agent, activity.source = find_agent_name(span), span.source
    return activity


def find_agent_name(span: Span) -> str | None:
    """Return the agent name of `span` or of its nearest ancestor that has one."""
    names = (_get_agent_name(ancestor) for ancestor in span.iter_self_and_ancestors())
    return next((name for name in names if name and name not in _WRAPPER_SPAN_NAMES), None)


def get_span_task(span: Span) -> str | None:
    """Return the task if the input of `span` identifies one explicitly or contains a user message."""
    for task in filter_objects(decode_json(span.attributes.get("crew_tasks")))[:1]:
        return to_optional_text(task.get("description"))
    span_input = decode_json(get_first(span.attributes, *_INPUT_KEYS))
    span_input = get_nested(span_input, "inputs") or span_input
    if isinstance(task := get_nested(span_input, "task"), str):
        return task
    events = find_messages(span_input)
    return next(
        (event.text for event in events if isinstance(event, MessageEvent) and event.role == "user"), None
    )


def get_span_prompt(span: Span) -> str:
    # Strands records the prompt as a span event.
    event_fields = dict(span.events).get("gen_ai.user.message", {})
    prompt = extract_prompt(get_first(span.attributes, *_INPUT_KEYS))
    return prompt or _get_last_text([{"role": "user", "content": decode_json(event_fields.get("content"))}])


def get_prompt_and_answer(span: Span) -> tuple[str, str]:
    """Return the prompt and answer of an agent `span`, for runs that have no model spans."""
    span_input, output = (
        decode_json(get_first(span.attributes, *keys)) for keys in (_INPUT_KEYS, _OUTPUT_KEYS)
    )
    prompt = (
        get_span_task(span) or get_nested(output, "description") or extract_prompt(span_input) or span_input
    )
    return extract_text(prompt) or _get_last_text(
        span.attributes.get("gen_ai.input.messages")
    ), get_span_answer(span)


def get_span_answer(span: Span) -> str:
    return (
        extract_answer(get_first(span.attributes, *_OUTPUT_KEYS))
        or _get_last_text(span.attributes.get("gen_ai.output.messages"))
        or extract_text(span.attributes.get("final_result"))
    )


def parse_conversation(span: Span) -> list[Event]:
    """Return the events in the output of `span` if it is a conversation state with tool calls, as in
    LangGraph.
    """
    events = repair_events(find_messages(get_first(span.attributes, *_OUTPUT_KEYS, "gen_ai.output.messages")))
    return events if any(isinstance(event, ToolCallEvent) for event in events) else []


def _get_last_text(messages: Any) -> str:
    return next(
        (event.text for event in reversed(try_parse_messages(messages)) if isinstance(event, MessageEvent)),
        "",
    )


def _get_agent_name(span: Span) -> str | None:
    attributes = span.attributes
    if name := get_first(attributes, "gen_ai.agent.name", "traceloop.association.properties.lc_agent_name"):
        return to_text(name)
    if span.kind != "agent":
        return to_optional_text(get_nested(decode_json(attributes.get("metadata")), "lc_agent_name"))
    name = get_first(attributes, "agent.name", "graph.node.id", "traceloop.entity.name")
    match = None if _RUN_ID.fullmatch(span.name) else _AGENT_SPAN_NAME.fullmatch(span.name)
    return to_optional_text(name) or (match[1] if match else None)


def _unwrap_tool_result(result: Any) -> Any:
    """Return the content of `result`, which newer GenAI conventions wrap as `{value}` or `{parts}`."""
    wrapper = decode_json(result)
    if not (isinstance(wrapper, dict) and len(wrapper) == 1):
        return result
    if "value" in wrapper:
        return to_text(wrapper["value"])
    parts = wrapper.get("parts")
    is_content = isinstance(parts, list) and any(
        get_block_text(part) is not None for part in filter_objects(parts)
    )
    return parts if is_content else result


def _parse_tool_execution(span: Span) -> ToolExecution:
    attributes = span.attributes
    name = get_first(attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name")
    output = _unwrap_tool_result(attributes.get("gen_ai.tool.call.result"))
    output = get_first(attributes, "tool_response", *_OUTPUT_KEYS) if output is None else output
    span_input = get_first(attributes, "gen_ai.tool.call.arguments", "tool_arguments", *_INPUT_KEYS)
    # Strands records the arguments and the result as span events.
    span_events = dict(span.events)
    span_input = (
        get_nested(span_events, "gen_ai.tool.message", "content") if span_input is None else span_input
    )
    output = get_nested(span_events, "gen_ai.choice", "message") if output is None else output
    execution = ToolExecution(
        to_optional_text(name) or span.name.removeprefix(_TOOL_SPAN_PREFIX),
        _unwrap_arguments(span_input),
        to_optional_text(get_first(attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id")),
        None if output is None else extract_text(output),
        span.error is not None or get_first(attributes, "gen_ai.tool.status", "tool.status") == "error",
    )
    if result := parse_langchain_result(output):
        execution.result, execution.id, execution.failed = (
            result.text,
            execution.id or result.id,
            execution.failed or result.failed,
        )
    execution.result = execution.result or span.error or execution.result
    return execution


def parse_langchain_result(output: Any) -> ToolResultEvent | None:
    """Parse `output` as a LangChain tool message, which has the call id and error flag, or return None."""
    message = decode_json(output)
    message = get_nested(message, "output") or message
    # A tool may also return a command that updates the graph's state.
    message = (filter_objects(get_nested(message, "update", "messages")) or [message])[-1]
    events = try_parse_messages([message]) if is_langchain_message(message) else []
    return events[0] if events and isinstance(events[0], ToolResultEvent) else None


def _unwrap_arguments(span_input: Any) -> Any:
    arguments = parse_literal(span_input)
    if not isinstance(arguments, dict):
        return arguments
    if "input_str" in arguments:
        return arguments.get("inputs") or parse_literal(arguments["input_str"])
    if {"args", "kwargs"} <= arguments.keys() or "sanitize_inputs_outputs" in arguments:
        positional, keyword_arguments = arguments.get("args"), arguments.get("kwargs", {})
        return {"args": positional, **keyword_arguments} if positional else keyword_arguments
    if arguments.get("type") == "tool_call" and "args" in arguments:
        return arguments["args"]
    inner = (
        parse_literal(get_first(arguments, "input", "arguments", "args", "kwargs"))
        if len(arguments) == 1
        else None
    )
    return inner if isinstance(inner, dict) else arguments
