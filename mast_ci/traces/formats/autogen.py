"""Reader for AutoGen AgentChat: a `TaskResult`, its message list, or the saved state of a team or agent."""

from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_iso_date, to_optional_text, to_text
from mast_ci.providers.content import extract_text, format_media_placeholder
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import Event, HandoffEvent, MessageEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_tool_call
from mast_ci.traces.model import Role, Trace
from mast_ci.traces.unparsed import flag_unparsed

# These message types duplicate the content of other messages.
_DUPLICATE_TYPES = ("ToolCallSummaryMessage", "ModelClientStreamingChunkEvent")
_SYSTEM_TYPES = ("MemoryQueryEvent", "SelectSpeakerEvent", "SystemMessage")


def matches(data: Any) -> bool:
    first_messages = filter_objects(_get_history(data)[:1])
    return any(
        "source" in message and str(message.get("type")).endswith(("Message", "Event"))
        for message in first_messages
    )


def read(data: Any) -> list[Trace]:
    messages = _get_history(data)
    events: list[Event] = []
    for index, message in enumerate(messages):
        if not _is_duplicate_handoff(message, events):
            events += assign_source(_parse_record(message), index, to_optional_text(message.get("source")))
    ends_with_summary = messages[-1].get("type") == "ToolCallSummaryMessage"
    trace = build_trace(events, final=extract_text(messages[-1]["content"]) if ends_with_summary else None)
    trace.tokens = sum(get_total_tokens(message.get("models_usage")) for message in messages) or None
    trace.date = to_iso_date(messages[0].get("created_at"))
    return [apply_envelope_metadata(trace, data)]


def _get_history(data: Any) -> list[Any]:
    if not isinstance(states := get_nested(data, "agent_states"), dict):
        return get_messages(get_nested(data, "llm_context") or data)
    # The team's manager keeps the whole conversation, and each agent only its own view.
    return next((thread for state in states.values() if (thread := get_nested(state, "message_thread"))), [])


def _is_duplicate_handoff(message: JsonObject, previous_events: list[Event]) -> bool:
    """Return whether `message` is a `HandoffMessage` that repeats the transfer call ending
    `previous_events`.
    """
    last_event = previous_events[-1] if previous_events else None
    return (
        message.get("type") == "HandoffMessage"
        and isinstance(last_event, ToolResultEvent)
        and last_event.name == f"transfer_to_{message['target']}"
    )


def _parse_record(message: JsonObject) -> list[Event]:
    kind, content = message.get("type"), message.get("content")
    if kind in _DUPLICATE_TYPES:
        return []
    if kind == "ToolCallRequestEvent" or (kind == "AssistantMessage" and isinstance(content, list)):
        return [parse_tool_call(call) for call in message["content"]]
    if kind in ("ToolCallExecutionEvent", "FunctionExecutionResultMessage"):
        return [
            ToolResultEvent(
                extract_text(result["content"]),
                result.get("call_id") or None,
                to_optional_text(result.get("name")),
                bool(result.get("is_error")),
            )
            for result in message["content"]
        ]
    if kind == "HandoffMessage":
        return [HandoffEvent(to_text(message["target"]), extract_text(content))]
    if kind == "MultiModalMessage":
        content = "\n".join(
            part if isinstance(part, str) else format_media_placeholder("image", part)
            for part in message["content"]
        )
    event = MessageEvent(
        _get_role(message), extract_text(message.get("result") if content is None else content)
    )
    return flag_unparsed(message, [event], ("content",) if kind == "StructuredMessage" else ())


def _get_role(message: JsonObject) -> Role:
    if message.get("source") == "user":
        return "user"
    if message.get("type") == "ThoughtEvent":
        return "reasoning"
    return "system" if message.get("type") in _SYSTEM_TYPES else "assistant"
