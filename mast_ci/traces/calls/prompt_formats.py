"""Parsing of agent names, tool calls and results that frameworks embed in prompt text.

Covers smolagents, pydantic-ai retries, and ReAct agents such as CrewAI's.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from mast_ci.json_values import DECODER, decode_json, to_text
from mast_ci.traces.calls.activity import Activity, ModelCall, ToolExecution
from mast_ci.traces.events import REACT_ACTION, Event, MessageEvent, ToolCallEvent, ToolResultEvent
from mast_ci.traces.model import Trace

_CREWAI_ROLE = re.compile(r"You are ([^\n]{1,200}?)\n?\. ")
_SMOLAGENTS_PART = re.compile(r"\n(?=(?:Observation|Error|New task):\n)")
_SMOLAGENTS_RESULT = re.compile(r"Observation:\n|(?=Error:\n)")
_PYDANTIC_AI_RETRY = "\n\nFix the errors and try again."
_SMOLAGENTS_CALLS = re.compile(r"(?:^|\n)Calling tools:\n.*")
_SMOLAGENTS_CODE = re.compile(r"(?:```(?:python|py)\n|<code>)(.*?)(?:```|</code>|\Z)", re.DOTALL)

_CREWAI_TOOL_REMINDER = "\nYou ONLY have access to the following tools"


def parse_agent_name(system_prompt: str) -> str | None:
    """Return the agent role from a CrewAI `system_prompt`, or None for other prompts."""
    match = _CREWAI_ROLE.match(system_prompt)
    return match[1] if match and "\nYour personal goal is: " in system_prompt else None


def is_smolagents_history(inputs: list[Event]) -> bool:
    """Return whether `inputs` come from smolagents.

    smolagents replays calls and results as text, and merges adjacent messages with the same role.
    """
    return any(
        isinstance(event, MessageEvent) and event.text.startswith("New task:\n") for event in inputs[:2]
    )


def extract_smolagents_call(reply: list[Event]) -> list[Event]:
    """Convert a JSON tool call in the last message of `reply` to a call event, as smolagents does."""
    if (
        not reply
        or not isinstance(message := reply[-1], MessageEvent)
        or not (call := _parse_text_call(message.text))
    ):
        return reply
    return [*reply[:-1], MessageEvent("reasoning", message.text), call]


def _parse_text_call(text: str) -> ToolCallEvent | None:
    with suppress(ValueError, LookupError, RecursionError):
        action, _ = DECODER.raw_decode(text, text.index("{"))
        return ToolCallEvent(action["name"], action["arguments"]) if isinstance(action["name"], str) else None
    return None


def apply_code_actions(trace: Trace, calls: Sequence[ModelCall]) -> None:
    """Set the task and answer of `trace` if `calls` come from a smolagents CodeAgent without tool spans."""
    if any(step.kind == "tool" for step in trace.steps):
        return
    agent_calls = [call for call in calls if is_smolagents_history(call.inputs)]
    code_blocks = [
        code
        for call in agent_calls
        for event in call.outputs
        if isinstance(event, MessageEvent) and event.role == "assistant"
        for code in _SMOLAGENTS_CODE.findall(event.text)
    ]
    if not code_blocks:
        return
    # A planning call may precede the first call that states the task.
    texts = (event.text for event in agent_calls[0].inputs if isinstance(event, MessageEvent))
    trace.task = next(text for text in texts if text.startswith("New task:\n"))
    if (answer := _parse_final_answer(code_blocks[-1])) is not None:
        trace.final = answer


def has_unrecorded_code_calls(trace: Trace) -> bool:
    """Return whether `trace` is from a smolagents CodeAgent whose tool calls appear only inside its code."""
    return (
        not any(step.kind == "tool" for step in trace.steps)
        and any(step.role == "user" and step.content.startswith("New task:\n") for step in trace.steps)
        and any(step.role == "assistant" and _SMOLAGENTS_CODE.search(step.content) for step in trace.steps)
    )


def _parse_final_answer(code: str) -> str | None:
    """Return the argument of the `final_answer` call that ends `code`, if it is a literal."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        match ast.parse(code.strip()).body:
            case [*_, ast.Expr(ast.Call(ast.Name("final_answer"), [argument]))]:
                return to_text(ast.literal_eval(argument))
            case [*_, ast.Expr(ast.Call(ast.Name("final_answer"), [], [ast.keyword(value=argument)]))]:
                return to_text(ast.literal_eval(argument))
    return None


def mark_retries(inputs: list[Event]) -> None:
    """Mark results in `inputs` as failed if they end with pydantic-ai's retry prompt."""
    for event in inputs:
        if isinstance(event, ToolResultEvent) and event.text.endswith(_PYDANTIC_AI_RETRY):
            event.failed = True


def split_smolagents_history(inputs: list[Event]) -> list[Event]:
    """Split merged results in `inputs` into separate messages, and strip the text form of the calls."""
    events: list[Event] = []
    for event in inputs:
        if isinstance(event, MessageEvent) and event.role == "user":
            parts = _SMOLAGENTS_PART.split(re.sub(r"(?m)^Call id: .*\n(?=Error:\n)", "", event.text))
            events += [MessageEvent("user", part) for part in parts]
        elif isinstance(event, MessageEvent) and event.role == "assistant":
            events.append(MessageEvent("assistant", _SMOLAGENTS_CALLS.sub("", event.text)))
        else:
            events.append(event)
    return events


def parse_observation(message: MessageEvent) -> ToolResultEvent | None:
    match = _SMOLAGENTS_RESULT.match(message.text)
    return ToolResultEvent(message.text[match.end() :], failed=not match[0]) if match else None


def distribute_result(
    result: ToolResultEvent, calls: list[ToolCallEvent]
) -> list[tuple[ToolCallEvent, ToolResultEvent]]:
    """Assign smolagents' combined `result` to `calls`. It is one error, or all results ordered by call id."""
    if result.failed:
        failed_candidates = [call for call in calls if f"'{call.name}'" in result.text] or calls
        return (
            [
                (
                    max(failed_candidates, key=lambda call: str(decode_json(call.arguments)) in result.text),
                    result,
                )
            ]
            if calls
            else []
        )
    # Results are joined by newlines, so only single-line results can be separated.
    lines = result.text.split("\n")
    texts = lines if len(lines) == len(calls) else [result.text] * len(calls)
    ordered = sorted(calls, key=lambda call: call.id or "")
    return [(call, ToolResultEvent(text)) for call, text in zip(ordered, texts, strict=True)]


def insert_react_executions(activities: Sequence[Activity]) -> Iterator[Activity]:
    """Yield `activities`, adding a tool execution after each ReAct action that received an observation.

    Nothing is added if the source records structured tool calls.
    """
    if any(map(_has_structured_call, activities)):
        yield from activities
        return
    for activity, next_activity in zip_longest(activities, activities[1:]):
        yield activity
        if isinstance(next_activity, ModelCall) and (
            execution := _parse_react_execution(activity, next_activity)
        ):
            yield execution


def _has_structured_call(activity: Activity) -> bool:
    if isinstance(activity, ModelCall):
        return activity.has_tool_call
    return isinstance(activity, ToolExecution)


def _parse_react_execution(call: Activity, next_call: ModelCall) -> ToolExecution | None:
    if not (
        isinstance(call, ModelCall) and call.outputs and isinstance(reply := call.outputs[-1], MessageEvent)
    ):
        return None
    if not (action := REACT_ACTION.search(reply.text)):
        return None
    history = "\n".join(event.text for event in next_call.inputs if isinstance(event, MessageEvent))
    action_input = reply.text[action.end() :].partition("Observation:")[0].strip("` \n")
    _, replayed_action, remainder = history.rpartition(action[0] + action_input.partition("\n")[0])
    _, observation_marker, result = remainder.partition("Observation:")
    if not (replayed_action and observation_marker):
        return None
    result = result.partition(_CREWAI_TOOL_REMINDER)[0].strip()
    return ToolExecution(
        action[1].strip(),
        _parse_react_arguments(action_input),
        result=result,
        agent=call.agent,
        source=call.source,
    )


def _parse_react_arguments(action_input: str) -> Any:
    with suppress(ValueError, RecursionError):
        return DECODER.raw_decode(action_input)[0] if action_input.startswith("{") else action_input
    return action_input
