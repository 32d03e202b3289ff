"""Normalization of vendor-specific span attributes to the OpenInference and GenAI conventions."""

import re
from typing import Any

from mast_ci.json_values import decode_json, filter_objects, get_nested, to_text
from mast_ci.traces.spans.span import Span

KIND_ATTRIBUTE = "openinference.span.kind"

_ALIASES = {
    "input.value": (
        *("mlflow.spanInputs", "langfuse.observation.input", "ai.prompt.messages", "ai.prompt"),
        *("gcp.vertex.agent.llm_request", "gen_ai.prompt", "gen_ai.input"),
    ),
    "output.value": (
        *("mlflow.spanOutputs", "langfuse.observation.output", "ai.response.object"),
        *("gcp.vertex.agent.llm_response", "gen_ai.completion", "gen_ai.output"),
    ),
    "gen_ai.tool.name": ("ai.toolCall.name",),
    "gen_ai.tool.call.id": ("ai.toolCall.id",),
    "gen_ai.tool.call.arguments": (
        *("ai.toolCall.args", "ai.toolCall.input", "gcp.vertex.agent.tool_call_args", "gen_ai.tool.args"),
        *("gen_ai.tool.input", "tool.input", "tool.arguments", "tool.args"),
    ),
    "gen_ai.tool.call.result": (
        *("ai.toolCall.result", "ai.toolCall.output", "gcp.vertex.agent.tool_response", "gen_ai.tool.output"),
        *("tool.output", "tool.result"),
    ),
    KIND_ATTRIBUTE: ("mlflow.spanType", "langfuse.observation.type", "langsmith.span.kind"),
}
_CANONICAL_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}

_AI_SDK_CALL = re.compile(r"ai\.(?:generate|stream)(?:Text|Object)(\.do\w+)?")
_BEEAI_EVENT = re.compile(r"(tool|agent|backend)\.(?:[\w.]+\.)?(\w+)\.(\w+)-\d+")
_BEEAI_CALLS = {"tool": ("success", "error"), "backend": ("start", "success", "error")}
_ADK_SUMMARY_PREFIXES = ("execute_tool (merged", "tool_call [", "send_data")
_AWS_LOG_PREFIXES = ("openinference.instrumentation.", "opentelemetry.instrumentation.")
_CONTROL_FLOW_EXCEPTION = re.compile(
    r"(?:[\w.]+\.)?(?:(?P<pause>GraphInterrupt|NodeInterrupt|ApprovalRequired|CallDeferred)"
    r"|ParentCommand|GraphBubbleUp)\b|(?P<interrupt>[(\[]Interrupt\(value=)|Command\((?:graph|update|goto)="
)


def normalize_span(span: Span) -> None:
    """Rewrite the attributes and error of `span` in place."""
    attributes = span.attributes
    if span.events:
        _normalize_aws_logs(span)
    if not attributes.keys().isdisjoint(_CANONICAL_NAMES):
        for alias, name in _CANONICAL_NAMES.items():
            if alias in attributes and attributes.get(name) is None:
                value = attributes[alias]
                attributes[name] = _decode_mlflow_value(value) if alias.startswith("mlflow") else value
    operation = to_text(attributes.get("ai.operationId")) or span.name
    if operation.startswith("ai."):
        _normalize_ai_sdk_span(span, operation)
    elif span.name.startswith(_ADK_SUMMARY_PREFIXES):
        span.attributes = {KIND_ATTRIBUTE: "CHAIN"}
    elif span.name.startswith("tool_response ["):
        attributes |= {KIND_ATTRIBUTE: "TOOL", "tool.name": span.name[:-1].partition("[")[2]}
    elif match := _BEEAI_EVENT.fullmatch(span.name[:200]):
        _normalize_beeai_span(span, *match.groups())
    # Some instrumentors set the status to OK, but still record the exception as an event.
    if span.error is not None or span.events:
        _clear_control_flow_error(span)


def _decode_mlflow_value(serialized: Any) -> Any:
    """Decode an MLflow attribute, unwrapping string-like objects serialized as `{"_value": ...}`."""
    value = decode_json(serialized)
    return value["_value"] if isinstance(value, dict) and list(value) == ["_value"] else value


def _normalize_aws_logs(span: Span) -> None:
    """Restore the input and output of `span` from the log records to which AWS's distribution moves them."""
    for body in (fields for name, fields in span.events if name.startswith(_AWS_LOG_PREFIXES)):
        for side in ("input", "output"):
            for message in filter_objects(get_nested(body, side, "messages")):
                key = "gen_ai.system_instructions" if message.get("role") == "system" else f"{side}.value"
                span.attributes.setdefault(key, message.get("content"))


def _normalize_ai_sdk_span(span: Span, operation: str) -> None:
    attributes = span.attributes
    if operation == "ai.toolCall":
        attributes[KIND_ATTRIBUTE] = "TOOL"
    elif match := _AI_SDK_CALL.fullmatch(operation):
        # The outer span covers the whole loop of calls.
        attributes[KIND_ATTRIBUTE] = "LLM" if match[1] else "CHAIN"
        text, calls = attributes.get("ai.response.text"), attributes.get("ai.response.toolCalls")
        if text or calls:
            attributes["output.value"] = {"role": "assistant", "content": text, "tool_calls": calls}


def _normalize_beeai_span(span: Span, subject: str, name: str, event: str) -> None:
    """Set the kind of a BeeAI `span`. BeeAI emits one span for each `event`, such as start, success and
    finish.
    """
    if subject == "tool":
        span.attributes.setdefault("tool.name", name)
        span.attributes.setdefault("input.value", span.attributes.get("tool.parameters"))
    if (subject, event) == ("agent", "success"):
        # The model's own span has one message per token, and the attribute limit drops most.
        span.attributes[KIND_ATTRIBUTE] = "LLM"
    elif event not in _BEEAI_CALLS.get(subject, ()):
        span.attributes[KIND_ATTRIBUTE] = "CHAIN"


def _clear_control_flow_error(span: Span) -> None:
    """Clear the error of `span` if LangGraph or pydantic-ai raised it for a handoff or for human input."""
    exception_types = (fields.get("exception.type") for name, fields in span.events if name == "exception")
    for error_text in (span.error, span.attributes.get("error.type"), *exception_types):
        if match := _CONTROL_FLOW_EXCEPTION.match(to_text(error_text)[:200]):
            span.error, span.paused = None, bool(match["pause"] or match["interrupt"])
            return
