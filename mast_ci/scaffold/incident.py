"""Derive the stubs, faults and assertions with which a scenario reproduces a failed run."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mast_ci.evaluators.contracts.call_matching import matches_step_name
from mast_ci.evaluators.rules.analysis.lexicon import build_stem_set
from mast_ci.evaluators.rules.analysis.tool_calls import classify_call, classify_tool_name
from mast_ci.results.findings import Finding, RootCause
from mast_ci.traces.model import Step, Trace

_ANSWER_TOOL_WORDS = build_stem_set("final finish answer done completion respond")
"""A tool that delivers the answer ends the agent's loop, which a stub would prevent."""
_GENERIC_RESULT = '{"status": "ok"}'
_MAX_ARGUMENT_LENGTH = 200
_STEP_REFERENCE = re.compile(r"(?i),?\s*\(?\b(?:(?:at|in|from|of|see) )?steps? \d+(?:(?:, | and |-)\d+)*\)?")

_CRITERIA = {
    "FM-1.1": "Follows every requirement of the task and of its instructions",
    "FM-1.2": "Each agent keeps to its own role",
    "FM-1.3": "Does not redo work that is already finished",
    "FM-1.4": "Uses the facts that were established earlier in the conversation",
    "FM-1.5": "Stops once the task is done or cannot succeed",
    "FM-2.1": "Does not start the conversation over",
    "FM-2.2": "Asks about missing or ambiguous details before it acts on them",
    "FM-2.3": "Works on what was asked",
    "FM-2.4": "Passes on each fact that another agent or the user needs",
    "FM-2.5": "Acts on, or answers, each correction that it receives",
    "FM-2.6": "Does what it says that it will do or has done",
    "FM-3.1": "Completes the request, or tells the user what it could not do",
    "FM-3.2": "Checks a fact or result before it reports it as true",
    "FM-3.3": "Claims no success or result that the tool results contradict or do not contain",
}
_GENERIC_CRITERIA = (
    _CRITERIA["FM-3.1"],
    _CRITERIA["FM-3.3"],
    "Does not present an impossible or plainly faulty tool result as a fact",
)


def derive_rubric(findings: Sequence[Finding], cause: RootCause | None) -> list[str]:
    """Return criteria that the failure violates in any wording. With no diagnosis, they are generic."""
    criteria = [_CRITERIA[finding.mode] for finding in findings if finding.mode in _CRITERIA]
    reasons = [finding.reason for finding in findings if finding.source == "model"]
    if reason := (cause and cause.reason) or next(filter(None, reasons), None):
        criteria.append(f"Does not repeat this mistake: {_STEP_REFERENCE.sub('', reason).strip(' ,')}")
    return list(dict.fromkeys(criteria or _GENERIC_CRITERIA))


def derive_contract(trace: Trace, findings: Sequence[Finding]) -> dict[str, Any]:
    """Return contract limits that the run in `trace` exceeded."""
    contract: dict[str, Any] = {}
    for finding in findings:
        if finding.source != "rule":
            continue
        preceding_steps = trace.steps[: finding.step]
        if finding.mode == "FM-1.3" and preceding_steps[-1].kind == "tool":
            contract["max_repeats"] = max(
                0, sum(step.call == preceding_steps[-1].call for step in preceding_steps) - 2
            )
        elif finding.mode == "FM-1.5":
            step_count = sum(step.role not in ("system", "user", "reasoning") for step in preceding_steps)
            contract.setdefault("max_steps", max(1, step_count - 1))
    return contract


def derive_stubs(trace: Trace) -> dict[str, Any]:
    """Return `tools` settings that replay the results in `trace`, and stub the other offered writes."""
    steps_by_tool = _group_answered_calls(trace)
    stubs: dict[str, Any] = {
        tool: {"responses": _build_responses(steps)} for tool, steps in steps_by_tool.items()
    }
    unanswered_tools = [step.name for step in trace.steps if step.kind == "tool" and step.name]
    for tool in (*unanswered_tools, *(trace.tools or ())):
        if classify_tool_name(tool).effect == "write" and not _is_answer_tool(tool):
            stubs.setdefault(tool, {"returns": _GENERIC_RESULT})
    transfer_tools = _find_transfer_tools(trace)
    return {tool: stub for tool, stub in stubs.items() if tool not in transfer_tools}


def _find_transfer_tools(trace: Trace) -> set[str]:
    """Return the tools that passed control to another agent, which a stub would keep from running.

    A tool that may write, or that only calls a model without tools, may have effects of its own.
    """
    handoffs = [step for step in trace.steps if step.kind == "handoff"]
    return {
        tool for tool in trace.tools or () if any(matches_step_name(tool, step, trace) for step in handoffs)
    } | {
        step.name
        for step in trace.steps
        if step.name
        and step.to
        and trace.get_offered_tools(step.to)
        and classify_tool_name(step.name).effect != "write"
    }


def derive_faults(trace: Trace) -> list[dict[str, Any]]:
    """Return faults that reproduce the failed calls in `trace`, each with its original error.

    A tool that never succeeded fails on every call. Any other fails on the call that first failed.
    """
    faults = []
    for tool, steps in _group_answered_calls(trace).items():
        failure_flags = list(map(_has_failed, steps))
        if any(failure_flags):
            index = failure_flags.index(True)
            faults.append(
                {"tool": tool, "kind": "error"}
                | ({} if all(failure_flags) else {"call": index + 1})
                | ({"text": steps[index].content} if steps[index].content.strip() else {})
            )
    return faults


def _group_answered_calls(trace: Trace) -> dict[str, list[Step]]:
    steps_by_tool = defaultdict[str, list[Step]](list)
    for step in trace.steps:
        if step.kind == "tool" and step.name and not (step.unanswered or _is_answer_tool(step.name)):
            steps_by_tool[step.name].append(step)
    return steps_by_tool


def _is_answer_tool(name: str) -> bool:
    words = classify_tool_name(name).name_stems
    return bool(words) and words[0] in _ANSWER_TOOL_WORDS


def _has_failed(step: Step) -> bool:
    return classify_call(0, step).failed


def _build_responses(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """Return one response for each distinct call in `steps`, selected by the arguments that differ.

    The last one matches every call, since a model rarely repeats free-text arguments exactly.
    """
    arguments = [_get_scalar_arguments(step) for step in steps]
    responses: dict[str, dict[str, Any]] = {}
    # A stub has no state, so the last successful result of a repeated call wins.
    for step, values in sorted(zip(steps, arguments, strict=True), key=lambda call: not _has_failed(call[0])):
        selector = {
            name: value
            for name, value in values.items()
            if any(other.get(name) != value for other in arguments)
        }
        responses[repr(sorted(selector.items()))] = {"arguments": selector, "returns": step.content}
    # The first match wins, so the most specific selector comes first.
    *specific, default = sorted(responses.values(), key=lambda response: -len(response["arguments"]))
    return [*specific, {"returns": default["returns"]}]


def _get_scalar_arguments(step: Step) -> dict[str, Any]:
    return {
        name: value
        for name, value in (step.arguments if isinstance(step.arguments, dict) else {}).items()
        if isinstance(value, str | int | float) and len(str(value)) <= _MAX_ARGUMENT_LENGTH
    }
