"""Checks for the contract keys about tool calls: FM-1.1, FM-3.1 and FM-3.2."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice, pairwise

from mast_ci.config.contract import CallPattern, RequiredVerification, join_alternatives
from mast_ci.config.matchers import UncheckableError
from mast_ci.errors import suggest_name
from mast_ci.evaluators.contracts.call_matching import (
    find_matching_calls,
    matches_step_name,
    require_known_names,
)
from mast_ci.evaluators.rules.analysis.tool_calls import classify_call
from mast_ci.evaluators.rules.analysis.trace_analysis import quote_excerpt
from mast_ci.evaluators.rules.rule import RuleViolation
from mast_ci.parsing.json_schema import SchemaValidator, check_schema
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.turns import find_turn_steps


def check_must_call(patterns: list[CallPattern], trace: Trace) -> Iterator[RuleViolation]:
    for pattern, required_count in _count_patterns(patterns):
        calls = list(islice(find_matching_calls(trace, [pattern]), required_count))
        if not calls:
            yield _report_missing_call(pattern, trace, f"{pattern} must be called")
        elif len(calls) < required_count:
            _require_completed_run(trace)
            yield RuleViolation(
                calls[-1][0],
                f"{pattern} must be called {required_count} times, but the run has {len(calls)}.",
                expected_tool=pattern.tool,
            )


def _count_patterns(patterns: list[CallPattern]) -> list[tuple[CallPattern, int]]:
    """Return each distinct one of `patterns` with the number of times that it is listed."""
    return [(pattern, patterns.count(pattern)) for pattern in {str(item): item for item in patterns}.values()]


def check_never_call(patterns: list[CallPattern], trace: Trace) -> Iterator[RuleViolation]:
    for pattern in patterns:
        if match := next(find_matching_calls(trace, [pattern]), None):
            yield RuleViolation(match[0], f"{pattern} must never be called.")
    require_known_names(patterns, trace)


def check_order(patterns: list[CallPattern], trace: Trace) -> Iterator[RuleViolation]:
    first_steps = [
        next((step_number for step_number, _ in find_matching_calls(trace, [pattern])), None)
        for pattern in patterns
    ]
    for (earlier, earlier_step), (later, later_step) in pairwise(zip(patterns, first_steps, strict=True)):
        if later_step and (not earlier_step or later_step < earlier_step):
            yield RuleViolation(
                later_step, f"{later} must not be called before {earlier}.", expected_tool=earlier.tool
            )
    require_known_names(patterns, trace)


def check_valid_calls(_: bool, trace: Trace) -> Iterator[RuleViolation]:
    tool_steps = [
        (step_number, step) for step_number, step in enumerate(trace.steps, 1) if step.kind == "tool"
    ]
    if not tool_steps:
        return
    if trace.tools is None:
        raise UncheckableError(
            "the trace does not list the offered tools", "Use `capture: proxy`, or set `tools` in the trace."
        )

    @cache
    def get_validator(agent: str | None, name: str) -> SchemaValidator:
        return SchemaValidator(check_schema((trace.get_offered_tools(agent) or {})[name]))

    schema_error = None
    for step_number, step in tool_steps:
        name, tools = step.name or "", trace.get_offered_tools(step.agent) or {}
        if name not in tools:
            yield RuleViolation(
                step_number,
                f"{name} is offered to another agent, and not to {step.agent}."
                if name in trace.tools
                else f"{name} is not among the offered tools. {suggest_name(name, tools)}".strip(),
            )
        elif tools[name] is not None:
            try:
                validator = get_validator(step.agent, name)
            except ValueError as error:
                schema_error = f"the schema of {name} cannot be used: {error}"
                continue
            if mismatch := validator.find_violation({} if step.arguments is None else step.arguments):
                yield RuleViolation(
                    step_number, f"The arguments do not fit the schema of {name}: {mismatch}."
                )
    if schema_error:
        raise UncheckableError(schema_error)


def check_must_finish(patterns: list[CallPattern], trace: Trace) -> Iterator[RuleViolation]:
    for pattern, required_count in _count_patterns(patterns):
        attempts = list(find_matching_calls(trace, [pattern]))
        success_count = sum(_is_successful(step_number, step) for step_number, step in attempts)
        if success_count >= required_count:
            continue
        _require_completed_run(trace)
        if not attempts:
            yield _report_missing_call(pattern, trace, f"{pattern} must succeed before the run ends")
            continue
        step_number, step = attempts[-1]
        if success_count:
            yield RuleViolation(
                step_number,
                f"{pattern} must succeed {required_count} times, but the run has {success_count}.",
                expected_tool=pattern.tool,
            )
            continue
        result = "has no result" if step.unanswered else f"failed with {quote_excerpt(step.content)}"
        yield RuleViolation(
            step_number,
            f"{pattern} must succeed before the run ends, and its last try {result}.",
            expected_tool=pattern.tool,
        )


def check_must_verify(verifications: list[RequiredVerification], trace: Trace) -> Iterator[RuleViolation]:
    for verification in verifications:
        successful_steps = [
            step_number
            for step_number, step in find_matching_calls(trace, [verification.after])
            if _is_successful(step_number, step)
        ]
        if successful_steps and not any(
            step_number > successful_steps[-1]
            for step_number, _ in find_matching_calls(trace, verification.call)
        ):
            _require_completed_run(trace)
            yield RuleViolation(
                successful_steps[-1],
                f"{verification.after} must be followed by {join_alternatives(verification.call)}, "
                "and is not.",
                expected_tool=next((pattern.tool for pattern in verification.call), None),
            )
    require_known_names([verification.after for verification in verifications], trace)


def _is_successful(step_number: int, step: Step) -> bool:
    return step.kind == "handoff" or classify_call(step_number, step).succeeded


def _require_completed_run(trace: Trace) -> None:
    if trace.crash:
        raise UncheckableError("the run ended early (`crash` is set)", "Fix the crash or timeout first.")


def _report_missing_call(pattern: CallPattern, trace: Trace, assertion: str) -> RuleViolation:
    """Report the missing `pattern` at a call of the same tool in its turn, or at the turn's last step."""
    _require_completed_run(trace)
    turn_steps = _find_requesting_turn(pattern, trace)
    same_tool_steps = [
        step_number
        for step_number, step in enumerate(trace.steps, 1)
        if matches_step_name(pattern.tool, step, trace)
    ]
    called_tools = list(dict.fromkeys(step.name for step in trace.steps if step.name))
    if same_tool_steps:
        detail = "the tool was only called with other arguments"
    elif called_tools:
        suffix = " and more" * (len(called_tools) > 10)
        detail = f"is never called. The run calls only {', '.join(called_tools[:10])}{suffix}"
    else:
        detail = "is never called. The run calls no tool"
    step_number = next((number for number in same_tool_steps if number in turn_steps), turn_steps.stop - 1)
    return RuleViolation(step_number, f"{assertion}, and {detail}.", expected_tool=pattern.tool)


def _find_requesting_turn(pattern: CallPattern, trace: Trace) -> range:
    """Return the steps of the last turn among those whose user message has most of the argument values.

    If the turns are unknown, return all steps.
    """
    values = [str(value).lower() for value in pattern.arguments.values() if isinstance(value, str | int)]
    patterns = [re.compile(rf"(?<!\w){re.escape(value)}(?!\w)") for value in values if value]
    scored_turns = [
        (sum(bool(regex.search(turn["say"].lower())) for regex in patterns), steps)
        for turn, steps in zip(trace.turns or (), find_turn_steps(trace), strict=False)
    ]
    if not scored_turns:
        return range(1, len(trace.steps) + 1)
    return max(reversed(scored_turns), key=lambda pair: pair[0])[1]
