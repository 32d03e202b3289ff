"""Reader for smolagents memory: `get_full_steps()`, `get_succinct_steps()`, a `RunResult` or its messages."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_iso_date, to_optional_text, to_text
from mast_ci.providers.content import extract_text
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.calls.prompt_formats import distribute_result
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_messages, parse_tool_call
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unparsed

_IGNORED_KEYS = ("model_input_messages",)
_TASK_PREFIX, _ERROR_PREFIX, _MAX_STEPS_MESSAGE = "New task:\n", "Error:\n", "Reached max steps"
_FINAL_ANSWER_CALL = re.compile(r"^[ \t]*final_answer\(", re.MULTILINE)
_OUTPUT_PREFIX = "Last output from code snippet:\n"


def matches(data: Any) -> bool:
    return any(
        _is_task(record) or (_is_action(record) and "tool_calls" in record)
        for record in filter_objects(get_messages(data)[:4])
    )


def _is_task(message: JsonObject) -> bool:
    return to_text(get_nested(message, "content", 0, "text")).startswith(_TASK_PREFIX)


def _is_action(step: JsonObject) -> bool:
    """Return whether `step` is an action step. Earlier versions store the number under `step`."""
    return "step_number" in step or {"step", "action_output"} <= step.keys()


def read(data: Any) -> list[Trace]:
    steps = get_messages(data)
    if any(map(_is_task, filter_objects(steps[:4]))):
        return [apply_envelope_metadata(_build_message_trace(parse_messages(steps)), data)]
    last_step = steps[-1]
    events = (event for index, step in enumerate(steps) for event in assign_source(_parse_step(step), index))
    trace = build_trace(events, final=to_optional_text(last_step.get("action_output")))
    if get_nested(last_step, "error", "type") == "AgentMaxStepsError":
        trace.crash = to_text(last_step["error"].get("message"))
    trace.tokens = sum(get_total_tokens(step.get("token_usage")) for step in steps) or None
    trace.date = to_iso_date(get_nested(last_step, "timing", "start_time"))
    return [trace]


def _build_message_trace(message_events: list[Event]) -> Trace:
    """Build a trace from smolagents' `message_events`.

    Each step consists of reasoning, calls, and then one combined result, an error, or both.
    """
    events: list[Event] = []
    calls: list[ToolCallEvent] = []
    crash = None
    for previous_event, event in pairwise([None, *message_events]):
        if (
            isinstance(previous_event, MessageEvent)
            and previous_event.role == "assistant"
            and isinstance(event, ToolCallEvent | ToolResultEvent)
        ):
            previous_event.role = "reasoning"
        if isinstance(event, ToolResultEvent):
            crash = _MAX_STEPS_MESSAGE if event.text.startswith(_ERROR_PREFIX + _MAX_STEPS_MESSAGE) else None
            events += assign_source(_assign_results(event, [] if crash else calls), event.source)
        elif event:
            calls = calls if isinstance(previous_event, ToolCallEvent) else []
            calls += [event] if isinstance(event, ToolCallEvent) else []
            events.append(event)
            if isinstance(event, MessageEvent):
                event.text = event.text.removeprefix(_TASK_PREFIX)
    return replace(build_trace(events), crash=crash)


def _assign_results(result: ToolResultEvent, calls: list[ToolCallEvent]) -> list[Event]:
    result.failed = result.text.startswith(_ERROR_PREFIX)
    if not calls:
        return [MessageEvent("system", result.text)] if result.failed else [result]
    events: list[Event] = [replace(answer, call=call) for call, answer in distribute_result(result, calls)]
    _, has_output, output = result.text.rpartition(_OUTPUT_PREFIX)
    if has_output and _FINAL_ANSWER_CALL.search(to_text(calls[-1].arguments)):
        events.append(MessageEvent("assistant", output))
    return events


def _parse_step(step: JsonObject) -> list[Event]:
    if not _is_action(step):
        task_events: list[Event] = [
            MessageEvent("user", to_text(step.get("task"))),
            MessageEvent("reasoning", to_text(step.get("plan"))),
        ]
        return flag_unparsed(step, task_events, _IGNORED_KEYS)
    # A step in which a call failed lists none, and only the model's message still has them.
    requested_calls = step.get("tool_calls") or get_nested(step, "model_output_message", "tool_calls")
    calls = [parse_tool_call(call) for call in filter_objects(requested_calls)]
    error = to_text(get_nested(step, "error", "message"))
    observations = to_text(step.get("observations"))
    events: list[Event] = [MessageEvent("reasoning", extract_text(step.get("model_output"))), *calls]
    if not calls:
        events += [
            MessageEvent("system", error),
            MessageEvent("assistant", to_text(step.get("action_output"))),
        ]
        return flag_unparsed(step, events, _IGNORED_KEYS)
    result = ToolResultEvent(f"{observations}\n{error}".strip(), failed=bool(error))
    events += [replace(answer, call=call) for call, answer in distribute_result(result, calls)]
    if step.get("is_final_answer") and all(call.name != "final_answer" for call in calls):
        events.append(MessageEvent("assistant", to_text(step.get("action_output"))))
    return events
