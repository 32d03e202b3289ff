"""Derives the next action from a failed run's trace and from the files that the change edits."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from mast_ci.reports.divergence import TraceDivergence
from mast_ci.reports.formatting import quote_name
from mast_ci.results.comparison import MAX_CHANGED_FILES, ControlInfo
from mast_ci.results.runs import Run
from mast_ci.traces.model import Step
from mast_ci.wording import join_with_and

type _NumberedStep = tuple[int, Step]


@dataclass(frozen=True)
class ReferenceComparison:
    """How a failed run differs from a passed run of the same scenario."""

    label: str
    """Where the passed run was made, such as `on main` or `in trial 2`."""
    steps: Sequence[Step]
    divergence: TraceDivergence | None
    """The first one. None if the calls and the answers are equal."""


def build_denial_fix(run: Run, steps: Sequence[Step], reference: ReferenceComparison | None) -> str:
    """Return the fix for `run`, which called a denied tool. `steps` is its trace, or empty if not loaded."""
    name = run.denied[0]
    fix = f"Stop offering {quote_name(name)} to the agent, or remove the instruction that leads to it"
    divergence = reference.divergence if reference else None
    if reference and divergence and divergence.failed.step.name == name != divergence.passed.step.name:
        fix += f": at that step the run that passed {reference.label} {divergence.passed.action}"
    is_retried = sum(step.name == name for _, step in list_tool_calls(steps)) > 1
    return f"{fix}." + (" Tell the agent not to retry a denied call." if is_retried else "")


def build_crash_fix(run: Run, steps: Sequence[Step]) -> str:
    if run.hint:
        return run.hint
    if steps and steps[-1].kind == "tool" and steps[-1].failed:
        tool = quote_name(steps[-1].name or "")
        return f"Handle the error of {tool} at step {len(steps)} in the agent's code: the run ends there."
    return "Run the scenario locally, and fix this error in the agent's code."


def build_trace_fix(
    steps: Sequence[Step], offered_tools: Sequence[str], reference: ReferenceComparison | None, answer: str
) -> str:
    """Return the fix for a run with no finding. `answer` names the answer that failed."""
    divergence = reference.divergence if reference else None
    earlier_calls = list_tool_calls(steps[: divergence.failed.number - 1] if divergence else steps)
    if reference and (broken_call := _find_newly_failing_call(earlier_calls, reference.steps)):
        number, step = broken_call
        return (
            f"Fix {quote_name(step.name or '')}: its call fails at step {number}, "
            f"and the same call succeeds in the run that passed {reference.label}."
        )
    if reference and divergence and divergence.kind == "call":
        action = _build_divergent_call_action(divergence, earlier_calls, offered_tools)
        return f"{action}: the run that passed {reference.label} {divergence.passed.action} there."
    if reference and divergence:
        return (
            f"Change the agent's instructions for {answer}: after the same calls, "
            f"the run that passed {reference.label} {divergence.passed.action}."
        )
    if earlier_calls and (last_call := earlier_calls[-1])[1].failed:
        tool = quote_name(last_call[1].name or "")
        return f"Tell the agent what to do when {tool} fails, as it does at step {last_call[0]}."
    return f"Compare the agent's prompt and tool results with {answer}, in `report.html`."


def _build_divergent_call_action(
    divergence: TraceDivergence, earlier_calls: Sequence[_NumberedStep], offered_tools: Sequence[str]
) -> str:
    failed, passed = divergence.failed, divergence.passed
    tool, expected_tool = (quote_name(side.step.name or "") for side in (failed, passed))
    calls_tool, expects_tool = (side.is_call and side.step.kind == "tool" for side in (failed, passed))
    at_step = f"at step {failed.number}"
    if calls_tool and expects_tool and failed.step.name == passed.step.name:
        return f"Correct the tool's description or the prompt, since the agent {failed.action} {at_step}"
    if expects_tool and offered_tools and passed.step.name not in offered_tools:
        return f"Offer {expected_tool} to the agent, which lacks it {at_step}"
    same_tool_calls = [(number, step) for number, step in earlier_calls if step.name == failed.step.name]
    if calls_tool and same_tool_calls and same_tool_calls[-1][1].failed:
        return f"Remove the retry of {tool} {at_step}, or make it idempotent"
    if calls_tool and expects_tool:
        return f"Tell the agent when to call {expected_tool} instead of {tool}, which it calls {at_step}"
    if calls_tool and not passed.is_call:
        return f"Tell the agent when not to call {tool}, which it calls {at_step}"
    if not failed.is_call:
        return f"Tell the agent that its task is incomplete {at_step}, where it stops"
    return f"Correct the agent's instructions for handoffs, since it {failed.action} {at_step}"


def list_tool_calls(steps: Sequence[Step]) -> list[_NumberedStep]:
    return [(number, step) for number, step in enumerate(steps, 1) if step.kind == "tool"]


def _find_newly_failing_call(
    calls: Sequence[_NumberedStep], reference_steps: Sequence[Step]
) -> _NumberedStep | None:
    """Return the first of `calls` that fails, although the reference's equal call at its index succeeds."""
    for (number, step), (_, other) in zip(calls, list_tool_calls(reference_steps), strict=False):
        if step.failed and not (step.injected or other.failed) and step.call == other.call:
            return number, step
    return None


def describe_changed_files(control: ControlInfo | None) -> str:
    """Return a sentence that points to the files that differ from the base, if they are known."""
    if not (control and (files := control.changed_files)):
        return ""
    if len(files) == 1:
        return f"Review {quote_name(files[0])}, the agent's only change since {control.name}."
    if len(files) >= MAX_CHANGED_FILES:
        return ""
    return f"Review what changed since {control.name}: {join_with_and(map(quote_name, files))}."


def describe_blame_command(control: ControlInfo | None, scenario_id: str) -> str:
    """Return a sentence with the command that finds the hunk which broke `scenario_id`, if there is one."""
    if not (control and control.changed_files and control.blame_command) or control.status == "unavailable":
        return ""
    command = f"{control.blame_command} --scenario {shlex.quote(scenario_id)}"
    return f"To find the line, run {quote_name(command, 1000)}."
