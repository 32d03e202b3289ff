"""Merging of a sequence of model calls and tool executions into traces."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from mast_ci.traces.calls.activity import Activity, ModelCall, ToolExecution
from mast_ci.traces.calls.history import EventHistory
from mast_ci.traces.calls.prompt_formats import (
    apply_code_actions,
    extract_smolagents_call,
    insert_react_executions,
    is_smolagents_history,
    mark_retries,
    parse_agent_name,
)
from mast_ci.traces.events import Event, MessageEvent, ToolResultEvent, build_trace
from mast_ci.traces.model import Trace


def merge_activities(activities: Sequence[Activity]) -> Trace:
    """Merge the `activities` of one run into a trace. Their events are mutated and must not be reused."""
    calls = [item for item in activities if isinstance(item, ModelCall)]
    tools = collect_offered_tools(calls)
    for call in calls:
        mark_retries(call.inputs)
        if is_smolagents_history(call.inputs):
            call.outputs = extract_smolagents_call(call.outputs)
    events: list[Event] = []
    histories: dict[str | None, EventHistory] = defaultdict(lambda: EventHistory(events))
    history = histories[None]
    for activity in insert_react_executions(_drop_retries(activities)):
        if isinstance(activity, ModelCall):
            activity.agent = activity.agent or parse_agent_name(activity.system_prompt)
            history = histories[activity.conversation]
            history.add_model_call(activity)
        elif not isinstance(activity, ToolExecution):
            history.add_handoff(activity)
        elif not history.add_tool_execution(activity) and tools:
            # Application code invoked this tool, so it must not be reported as hallucinated.
            tools.setdefault(activity.name, None)
    _assign_agents_by_prompt(calls)
    for history in histories.values():
        history.finalize_events()
    trace = build_trace(events)
    apply_code_actions(trace, calls)
    trace.tools = tools
    trace.tokens = sum(call.tokens for call in calls) or None
    trace.date = next((call.date for call in calls if call.date), None)
    trace.crash = calls[-1].error if calls else None
    return trace


def split_into_runs(activities: Sequence[Activity]) -> list[slice]:
    """Return one slice for each run in `activities` that have no grouping id.

    A run starts when, after an answer, the first agent sends a request that does not contain that answer.
    """
    starts = [0]
    calls = [(index, item) for index, item in enumerate(activities) if isinstance(item, ModelCall)]
    for (_, previous), (index, call) in pairwise(calls):
        texts = [
            item.text
            for item in call.inputs
            if isinstance(item, MessageEvent) and item.role in ("system", "user")
        ]
        answer = previous.outputs[-1] if previous.outputs else None
        if (
            isinstance(answer, MessageEvent)
            and not previous.has_tool_call
            and not call.has_server_history
            and len(texts) == len(call.inputs)
            and call.system_prompt == calls[0][1].system_prompt
            and call.inputs != previous.inputs
            and not any(answer.text.strip() in text for text in texts)
        ):
            starts.append(index)
    return [slice(*bounds) for bounds in pairwise([*starts, len(activities)])]


def _drop_retries(activities: Sequence[Activity]) -> list[Activity]:
    """Drop requests that were immediately repeated unchanged, since the agent did not use their responses."""
    remaining = []
    next_by_conversation: dict[str | None, Activity] = {}
    for activity in reversed(activities):
        conversation = activity.conversation if isinstance(activity, ModelCall) else None
        if not _is_retry(activity, next_by_conversation.get(conversation)):
            remaining.append(activity)
        next_by_conversation[conversation] = activity
    return remaining[::-1]


def _is_retry(first: Activity, second: Activity | None) -> bool:
    if not (isinstance(first, ModelCall) and isinstance(second, ModelCall) and first.inputs):
        return False
    if first.has_server_history and not any(isinstance(event, ToolResultEvent) for event in first.inputs):
        # With the history on the server, a user's second "yes" makes the same request as the first.
        return first.error is not None
    if second.is_continuation and first.error is None:
        return False
    return first.inputs == second.inputs and first.agent == second.agent


def collect_offered_tools(calls: list[ModelCall]) -> dict[str, Any] | None:
    """Return the union of the offered tools, or None if a call used a tool without listing its tools."""
    tools: dict[str, Any] = {}
    for call in calls:
        has_tool_call = call.has_tool_call
        if has_tool_call and (call.tools is None or not (call.tools or (call.has_server_history and tools))):
            return None
        for name, schema in (call.tools or {}).items():
            tools[name] = schema if tools.get(name, schema) == schema else None
    return tools or None


def _assign_agents_by_prompt(calls: list[ModelCall]) -> None:
    """Assign an agent to responses that share a system prompt with that agent's responses.

    Requests name the agent of earlier responses only, so the last response would otherwise have none.
    """
    replies: dict[str, list[Event]] = defaultdict(list)
    for call in calls:
        replies[call.system_prompt] += call.outputs
    for prompt, events in replies.items():
        names = {event.agent for event in events if event.agent}
        if prompt and len(names) == 1:
            for event in events:
                event.agent = next(iter(names))
