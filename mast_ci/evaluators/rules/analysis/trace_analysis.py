"""Preprocess a trace once for all rules: text-based calls, declared failures and call semantics."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from mast_ci.config.tools import ToolSettings, resolve_tool_settings
from mast_ci.evaluators.rules.analysis.messages import ParsedMessage
from mast_ci.evaluators.rules.analysis.tool_calls import (
    CallEffect,
    ClassifiedCall,
    classify_call,
    classify_tool_name,
)
from mast_ci.json_values import decode_json
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.tool_errors import is_error_result
from mast_ci.wording import truncate

_MAX_REPR_LENGTH = 100_000


def mark_declared_failures(trace: Trace, tools: Mapping[str, ToolSettings]) -> Trace:
    """Return `trace` with each call that matches its tool's `failed_if` marked as failed."""
    if not any(tool.failed_if for tool in tools.values()):
        return trace
    conditions = {
        name: resolve_tool_settings(tools, name, trace.tools or ()).failed_if
        for name in {step.name or "" for step in trace.steps}
    }
    steps = [
        replace(step, failed=True) if _matches_failure_condition(step, conditions[step.name or ""]) else step
        for step in trace.steps
    ]
    return replace(trace, steps=steps)


def _matches_failure_condition(step: Step, condition: dict[str, Any] | str | None) -> bool:
    if not condition or step.kind != "tool" or step.unanswered:
        return False
    if isinstance(condition, str):
        return condition.casefold() in step.content.casefold()
    return _contains_fields(_parse_result(step.content.strip()), condition)


def _parse_result(result: str) -> Any:
    """Parse `result` as JSON or as a Python `repr`, which many frameworks send."""
    if result.startswith("{'") and len(result) < _MAX_REPR_LENGTH:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(result)
    return decode_json(result)


def _contains_fields(value: Any, expected: Any) -> bool:
    """Return whether `value` contains `expected`, comparing case-insensitive strings. A list means any of."""
    if isinstance(expected, dict):
        return isinstance(value, dict) and all(
            key in value and _contains_fields(value[key], expected[key]) for key in expected
        )
    if isinstance(expected, list) and not isinstance(value, list):
        return any(_contains_fields(value, option) for option in expected)
    return value == expected or str(value).casefold() == str(expected).casefold()


_RESULT_PREFIXES = ("Observation:", "OBSERVATION:", "Error:", "exitcode:", "Execution logs:", "<returncode>")
_FINAL_ANSWER_CALL = re.compile(
    r"""\bfinal_answer\((?:answer=)?f?["']{1,3}(.{0,2000}?)["']{1,3}\)""", re.DOTALL
)
_ACTION_LINE = re.compile(r"(?m)^Action: ?([\w.-]{1,80})\s{1,9}Action Input:")


def convert_text_calls(trace: Trace) -> Trace:
    """Convert calls written as code or `Action:` lines in `trace` to tool steps, preserving step numbers."""
    steps = list(trace.steps)
    final = trace.final
    for index, step in enumerate(trace.steps):
        if (
            step.role == "assistant"
            and "final_answer(" in step.content
            and (answer := _FINAL_ANSWER_CALL.search(step.content))
        ):
            steps[index] = replace(step, content=answer[1])
            final = answer[1] if final == step.content else final
        elif (
            index and _is_result_message(step) and (call := _parse_text_call(steps[index - 1], step.content))
        ):
            steps[index - 1], steps[index] = call, Step("message", role="system")
            final = None if final in (trace.steps[index - 1].content, step.content) else final
    return replace(trace, steps=steps, final=final)


def _is_result_message(step: Step) -> bool:
    return step.kind == "message" and step.content.startswith(_RESULT_PREFIXES)


def _parse_text_call(step: Step, result: str) -> Step | None:
    if step.role != "assistant":
        return None
    text = step.content
    if call := _ACTION_LINE.search(text):
        name, arguments = call[1], {"input": text[call.end() :].strip()}
    elif "<code>" in text:
        name, arguments = "code", {"code": text.partition("<code>")[2].partition("</code>")[0].strip()}
    elif "```" in text:
        name, arguments = "code", {"code": text.split("```")[1].partition("\n")[2].strip()}
    else:
        return None
    result = result.removeprefix("Observation:").removeprefix("OBSERVATION:").strip()
    return Step(
        "tool",
        result,
        step.agent,
        name=name,
        arguments=arguments,
        failed=is_error_result(result),
        conversation=step.conversation,
    )


@dataclass(frozen=True, slots=True)
class TraceAnalysis:
    """A trace with its classified calls and a cache of parsed messages."""

    trace: Trace
    calls: dict[int, ClassifiedCall]
    """The classified tool calls, by step number."""
    tools: Mapping[str, ToolSettings]
    admissions: Sequence[str]
    """The phrases of `judge.admissions`."""
    _message_cache: dict[str, ParsedMessage] = field(default_factory=dict)

    @classmethod
    def from_trace(cls, trace: Trace, tools: Mapping[str, ToolSettings], admissions: Sequence[str]) -> Self:
        trace = mark_declared_failures(convert_text_calls(trace), tools)
        tool_steps = {
            step_number: step for step_number, step in enumerate(trace.steps, 1) if step.kind == "tool"
        }
        names = {step.name for step in tool_steps.values()} if tools else ()
        effects = {name: resolve_tool_settings(tools, name or "", trace.tools or ()).effect for name in names}
        calls = {
            step_number: classify_call(step_number, step, effects.get(step.name))
            for step_number, step in tool_steps.items()
        }
        return cls(trace, calls, tools, admissions)

    def parse_message(self, text: str) -> ParsedMessage:
        """Return the parsed form of `text`, cached because several rules parse the same message."""
        if text not in self._message_cache:
            self._message_cache[text] = ParsedMessage(text, self.admissions)
        return self._message_cache[text]

    def get_tool_effect(self, tool: str) -> CallEffect:
        return (
            resolve_tool_settings(self.tools, tool, self.trace.tools or ()).effect
            or classify_tool_name(tool).effect
        )

    def has_result_state(self, verb: str) -> bool:
        """Return whether any tool result has `verb` as a state, as in `"status": "shipped"`."""
        return any(verb in call.result_states for call in self.calls.values())

    def enumerate_steps(self) -> Iterator[tuple[int, Step]]:
        return enumerate(self.trace.steps, 1)

    @property
    def standalone_answer(self) -> str | None:
        """The final answer, if it is not also one of the trace's messages."""
        final = (self.trace.final or "").strip()
        if any(step.kind == "message" and step.content.strip() == final for step in self.trace.steps):
            return None
        return final or None


def has_step_content(trace: Trace) -> bool:
    """Return whether `trace` has full detail and was recorded with message content enabled."""
    return trace.detail == "full" and any(step.content or step.arguments for step in trace.steps)


def quote_excerpt(text: str, max_length: int = 120) -> str:
    """Return `text` as one quoted line of up to `max_length` characters. A traceback yields its end."""
    text = text.strip()
    if "Traceback (most recent call last)" in text[:200]:
        text = text.rpartition("\n")[2]
    line = " ".join(text[: 4 * max_length].split())
    return f'"{truncate_excerpt(line, max_length)}"'


def truncate_excerpt(text: str, max_length: int, *, whole_words: bool = False) -> str:
    """Keep up to `max_length` characters of `text`, not counting the ellipsis.

    Excerpts appear in failure messages, so the judge's cache keys depend on the exact result.
    """
    return text if len(text) <= max_length else truncate(f"{text} ", max_length + 1, whole_words=whole_words)
