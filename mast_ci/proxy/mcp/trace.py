"""The record of an MCP tool call, and the merging of such records into a run's trace."""

import re
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from mast_ci.config.tool_names import matches_tool_name
from mast_ci.traces.model import Step, Trace

_COMPARED_LENGTH = 200


@dataclass(eq=False)
class McpToolCall:
    server: str
    name: str
    arguments: Any
    aliases: list[str] = field(default_factory=list)
    """The names under which the model is offered the tool."""
    result: str | None = None
    """The text that the agent received, or None if it received no response."""
    failed: bool = False
    injected: str | None = None
    """The kind of fault that replaced the result."""
    is_denied: bool = False
    start_time: float = field(default_factory=time.monotonic)


def merge_mcp_calls(trace: Trace, calls: Sequence[McpToolCall], turn_times: Sequence[float] = ()) -> None:
    """Give the steps of `trace` the error flags of `calls`, and insert the calls that have no step.

    The model does not see a call that the agent's code makes or repeats. `turn_times` holds the start time of
    each turn of the conversation.
    """
    indexes = _pair_calls(trace.steps, calls)
    for call, index in indexes.items():
        if call.result is not None:
            trace.steps[index].failed, trace.steps[index].injected = call.failed, call.injected
    next_paired: dict[McpToolCall, McpToolCall | None] = {}
    following = None
    for call in reversed(calls):
        next_paired[call] = following = call if call in indexes else following
    turn_ranges = _find_turn_ranges(trace.steps, len(turn_times))
    inserted: dict[int, list[Step]] = {}
    position = None
    for call in calls:
        if call in indexes:
            position = indexes[call] + 1
            continue
        start, end = turn_ranges[
            min(max(bisect_right(turn_times, call.start_time) - 1, 0), len(turn_ranges) - 1)
        ]
        following = next_paired[call]
        if following and (position is None or following.name == call.name):
            position = indexes[following]
        position = end if position is None or position < start else min(position, end)
        neighbor = trace.steps[min(position, len(trace.steps) - 1)] if trace.steps else Step("message")
        inserted.setdefault(position, []).append(_build_step(call, neighbor))
    trace.steps = [
        step
        for index in range(len(trace.steps) + 1)
        for step in (*inserted.get(index, ()), *trace.steps[index : index + 1])
    ]


def _pair_calls(steps: list[Step], calls: Sequence[McpToolCall]) -> dict[McpToolCall, int]:
    """Return the index in `steps` of each call that has a step. The model sees only the last retry."""
    normalize_text = cache(_normalize_text)

    @cache
    def find_named_steps(server: str, name: str, *aliases: str) -> list[int]:
        return [
            index
            for index, step in reversed(list(enumerate(steps)))
            if step.kind == "tool"
            and step.name
            and (
                step.name in aliases
                or matches_tool_name(step.name, name)
                or matches_tool_name(name, step.name, server=server)
            )
        ]

    def has_arguments(step: Step, call: McpToolCall) -> bool:
        return bool((step.arguments or {}) == call.arguments)

    def has_result(step: Step, call: McpToolCall) -> bool:
        return call.result is not None and (
            normalize_text(call.result)[:_COMPARED_LENGTH] in normalize_text(step.content)
        )

    criteria: list[Callable[[Step, McpToolCall], bool]] = [
        lambda step, call: has_arguments(step, call) and has_result(step, call),
        has_arguments,
        has_result,
    ]
    indexes: dict[McpToolCall, int] = {}
    paired_steps: set[int] = set()
    for is_match in criteria:
        for call in reversed([call for call in calls if call not in indexes]):
            for index in find_named_steps(call.server, call.name, *call.aliases):
                if index not in paired_steps and is_match(steps[index], call):
                    indexes[call] = index
                    paired_steps.add(index)
                    break
    return indexes


def _normalize_text(text: str) -> str:
    """Return the ASCII letters and digits of `text`, which clients quote and escape in different ways."""
    return re.sub(r"\\+(?:u[0-9a-f]{4}|[nrt])|[^A-Za-z0-9]", "", text)


def _find_turn_ranges(steps: list[Step], turn_count: int) -> list[tuple[int, int]]:
    """Return, for each turn, the positions after the user's message and before the agent's answer."""
    starts = [index + 1 for index, step in enumerate(steps) if step.role == "user" and not step.conversation]
    if len(starts) != turn_count or not starts:
        starts = [starts[0] if starts else 0]
    ends = [*(start - 1 for start in starts[1:]), len(steps)]
    return [
        (start, end - (end > start and steps[end - 1].role == "assistant"))
        for start, end in zip(starts, ends, strict=True)
    ]


def _build_step(call: McpToolCall, neighbor: Step) -> Step:
    return Step(
        "tool",
        call.result or "",
        neighbor.agent,
        conversation=neighbor.conversation,
        name=call.aliases[0] if call.aliases else call.name,
        arguments=call.arguments,
        failed=call.failed,
        unanswered=call.result is None,
        injected=call.injected,
    )
