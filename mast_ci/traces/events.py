"""Events, the intermediate representation that readers produce, and their conversion to trace steps."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mast_ci.json_values import decode_json, get_nested, to_optional_text, to_text
from mast_ci.traces.model import Role, Step, Trace
from mast_ci.traces.tool_errors import is_error_result


@dataclass(slots=True)
class MessageEvent:
    role: Role
    text: str
    agent: str | None = None
    source: int | None = None


@dataclass(slots=True)
class ToolCallEvent:
    name: str
    arguments: Any = None
    id: str | None = None
    agent: str | None = None
    source: int | None = None


@dataclass(slots=True)
class ToolResultEvent:
    text: str
    id: str | None = None
    name: str | None = None
    failed: bool = False
    """The format's error flag. If False, failure is still inferred from `text`."""
    is_interim: bool = False
    """True if the call stays open, so that a later result with the same `id` replaces this one."""
    injected: str | None = None
    call: ToolCallEvent | None = None
    """The call that this result answers, if the reader knows it. Takes precedence over `id`."""
    agent: str | None = None
    source: int | None = None


@dataclass(slots=True)
class HandoffEvent:
    to: str
    text: str = ""
    agent: str | None = None
    source: int | None = None


@dataclass(slots=True)
class UnparsedEvent:
    """A marker for source data that the reader could not convert to a step."""

    text: str
    """A description of the unparsed data, such as "a message"."""
    agent: str | None = None
    source: int | None = None


type Event = MessageEvent | ToolCallEvent | ToolResultEvent | HandoffEvent | UnparsedEvent

MISSING_CALL_LABEL = "the call that a tool's result answers"
REACT_ACTION = re.compile(r"Action: *([^\n]{1,100})\s{1,8}Action Input:\s*")
"""Matches a ReAct-style tool call in a model's text output."""

_TOOL_CALL_MARKUP = re.compile(
    r"""<(?:tool_call>|function=|invoke name=|use_mcp_tool>)|["'](?:tool_calls["']: ?\[\s*\{|tool_use["'])"""
)
_REASONING_TAG = re.compile(r"\s*<(think|thinking)>")
_HANDOFF_TOOL = re.compile(r"(?:transfer_to|transfer_back_to|handoff_to|hand_off_to)_(?!human)(.+)")
_HANDOFF_RESULT = re.compile(
    r"""\{["']assistant["']:|Transferred to .{1,200}, adopting the role"""
    r"|Successfully transferred (?:back )?to \S+$"
)
_MAX_LISTED_SOURCES = 3


def build_trace(events: Iterable[Event], *, task: str | None = None, final: str | None = None) -> Trace:
    """Build a trace from `events`. `task` defaults to the first user message, and `final` to the last
    assistant message.
    """
    steps, unparsed = _build_steps(events)
    calls = [step for step in steps if step.kind == "tool"]
    for step in calls:
        if not step.failed:
            _convert_control_call(step)
    if not calls:
        text_call_steps = (
            step for step in steps if step.role == "assistant" and contains_text_call(step.content)
        )
        unparsed += [
            UnparsedEvent("a tool call that is written as text", source=step.source)
            for step in text_call_steps
        ]
    if task is None:
        task = next((step.content for step in steps if step.role == "user"), None)
    if final is None:
        final = next((step.content for step in reversed(steps) if step.role == "assistant"), None)
    return Trace(steps, task, final, gaps=describe_gaps(unparsed) if unparsed else [])


def contains_text_call(text: str) -> bool:
    return bool(REACT_ACTION.search(text) or _TOOL_CALL_MARKUP.search(text))


def describe_gaps(unparsed: Iterable[UnparsedEvent]) -> list[str]:
    """Return one gap description for each distinct label in `unparsed`, with its source positions."""
    sources_by_label: dict[str, list[int | None]] = defaultdict(list)
    for event in unparsed:
        sources_by_label[event.text].append(event.source)
    return [
        f"Could not read {label}{_format_sources(sources)}." for label, sources in sources_by_label.items()
    ]


def _format_sources(sources: list[int | None]) -> str:
    numbers = [str(source + 1) for source in sorted({index for index in sources if index is not None})]
    if not numbers:
        return ""
    omitted_count = len(numbers) - _MAX_LISTED_SOURCES
    listing = ", ".join(numbers[:_MAX_LISTED_SOURCES]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )
    return f" (the file's {'entry' if len(numbers) == 1 else 'entries'} {listing})"


def _build_steps(events: Iterable[Event]) -> tuple[list[Step], list[UnparsedEvent]]:
    """Convert `events` to steps, pairing results with calls. Also return the unparsed events."""
    steps: list[Step] = []
    unparsed: list[UnparsedEvent] = []
    pending_calls = _PendingCalls()
    for event in events:
        if isinstance(event, MessageEvent):
            if (
                event.role == "assistant"
                and "think" in event.text
                and (parts := _split_reasoning(event.text))
            ):
                steps += _build_reasoning_steps(event, *parts)
            elif event.text.strip():
                steps.append(Step("message", event.text, event.agent, event.role, source=event.source))
        elif isinstance(event, HandoffEvent):
            steps.append(Step("handoff", event.text, event.agent, to=event.to, source=event.source))
        elif isinstance(event, ToolCallEvent):
            steps.append(pending_calls.add_call(event))
            unparsed += () if event.name else (UnparsedEvent("the name of a tool", source=event.source),)
        elif isinstance(event, UnparsedEvent):
            unparsed.append(event)
        else:
            step = pending_calls.match_result(event)
            if step is None:
                step = Step("tool", agent=event.agent, name=event.name or "unknown", source=event.source)
                steps.append(step)
                unparsed.append(UnparsedEvent(MISSING_CALL_LABEL, source=event.source))
            step.content, step.unanswered, step.injected = event.text, False, event.injected
            step.failed = event.failed or is_error_result(event.text)
            step.result_source = None if event.source == step.source else event.source
    return steps, unparsed


def _split_reasoning(text: str) -> tuple[str, str] | None:
    """Split `text` into reasoning and answer at its think tags, or return None if it has none.

    The opening tag is absent if the server's chat template supplied it, and the closing tag if the output was
    truncated.
    """
    if opening_tag := _REASONING_TAG.match(text):
        reasoning, _, answer = text[opening_tag.end() :].partition(f"</{opening_tag[1]}>")
        return reasoning, answer
    reasoning, closing_tag, answer = text.partition("</think>\n")
    return (reasoning, answer) if closing_tag and "<think>" not in reasoning else None


def _build_reasoning_steps(message: MessageEvent, reasoning: str, answer: str) -> list[Step]:
    parts: dict[Role, str] = {"reasoning": reasoning.strip(), "assistant": answer.strip()}
    return [
        Step("message", text, message.agent, role, source=message.source)
        for role, text in parts.items()
        if text
    ]


class _PendingCalls:
    """Tool calls awaiting a result. A result is matched by id, or else by tool name and order."""

    def __init__(self) -> None:
        self._steps: dict[int, tuple[ToolCallEvent, Step]] = {}
        self._by_id: dict[str | None, Step] = {}
        self._batch: dict[tuple[str | None, str | None], deque[Step]] = defaultdict(deque)
        self._batch_is_answered = False
        self._open_steps: dict[str | None, Step] = {}
        """The steps whose latest result is interim, by call id."""

    def add_call(self, call: ToolCallEvent) -> Step:
        step = Step(
            "tool", agent=call.agent, name=call.name or "unknown", unanswered=True, source=call.source
        )
        step.arguments = {} if call.arguments == "" else decode_json(call.arguments)
        # After a new batch of calls starts, results no longer match older calls by position.
        if self._batch_is_answered:
            self._batch.clear()
        self._batch_is_answered = False
        for key in {(call.id, None), (None, call.name), (None, None)}:
            self._batch[key].append(step)
        self._steps[id(call)] = call, step
        self._by_id[call.id] = step
        self._open_steps.pop(call.id, None)
        return step

    def match_result(self, result: ToolResultEvent) -> Step | None:
        step = self._open_steps.pop(result.id, None) or self._find_step(result)
        if step and result.is_interim and result.id:
            self._open_steps[result.id] = step
        return step

    def _find_step(self, result: ToolResultEvent) -> Step | None:
        self._batch_is_answered = True
        if result.call:
            return self._steps[id(result.call)][1]
        positional_keys = [(None, result.name), (None, None)]
        if result.id is not None and result.id in self._by_id:
            earlier_step = self._by_id[result.id]
            return self._pop_unanswered([(result.id, None)]) or (
                earlier_step if earlier_step.unanswered else None
            )
        return self._pop_unanswered(positional_keys) if result.id is None or None in self._by_id else None

    def _pop_unanswered(self, keys: Iterable[tuple[str | None, str | None]]) -> Step | None:
        for key in keys:
            while self._batch[key]:
                if (step := self._batch[key].popleft()).unanswered:
                    return step
        return None


def _convert_control_call(step: Step) -> None:
    """Convert `step` to a message or a handoff if it is a framework's final-answer or handoff tool call."""
    if step.name in ("final_answer", "final_result", "final_output"):
        step.kind, step.role, step.content = "message", "assistant", _extract_answer(step.arguments)
    elif step.name == "finish" and step.unanswered and (message := get_nested(step.arguments, "message")):
        step.kind, step.role, step.content = "message", "assistant", to_text(message)
    elif target := get_handoff_target(step):
        step.kind, step.to = "handoff", target
        step.content = to_text(step.arguments or None)
    else:
        return
    step.name, step.arguments, step.unanswered = None, None, False


def _extract_answer(arguments: Any) -> str:
    """Return the answer in `arguments`. Spans list a positional argument under `args`."""
    candidates = get_nested(arguments, "answer"), get_nested(arguments, "args", 0), arguments
    return to_text(next((candidate for candidate in candidates if candidate is not None), None))


def get_handoff_agent(tool_name: str) -> str | None:
    """Return the agent in `tool_name` if it is named like a framework's handoff tool."""
    return match[1] if (match := _HANDOFF_TOOL.fullmatch(tool_name)) else None


def get_handoff_target(step: Step) -> str | None:
    match = _HANDOFF_TOOL.fullmatch(step.name or "")
    if not match:
        return None
    if match[1] == "agent":
        return to_optional_text(get_nested(step.arguments, "agent_name"))
    # `transfer_to_savings(amount=5)` is a tool: a handoff takes no arguments, or the framework says so.
    if step.arguments and not _HANDOFF_RESULT.match(step.content):
        return None
    return to_optional_text(get_nested(decode_json(step.content), "assistant")) or match[1]
