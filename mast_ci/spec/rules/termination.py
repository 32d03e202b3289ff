"""Rules for completion conditions and loop bounds."""

import re
from collections.abc import Iterator

from mast_ci.spec.rules.base import RuleTopic, SpecRule, SpecViolation
from mast_ci.spec.system import AgentLoop, AgentSystem, LoopBound
from mast_ci.wording import format_names

_OPINION = re.compile(
    r"(?i)\b(?:thinks?|feels?|believes?|decides?|says?|satisfied|happy|confident|seems?"
    r"|looks? (?:good|right|fine|ok)|good enough"
    r"|(?:is|are|it['’]s) (?:done|good|finished|complete|ready|perfect))\b"
)
_EVIDENCE = re.compile(
    r"(?i)\d|\b(?:exits?|pass(?:es)?|exists?|validates?|matches|contains?|returns?"
    r"|human|person|user)\b"
)


def is_concrete_condition(condition: str) -> bool:
    """Return whether `condition` describes observable evidence rather than an opinion."""
    return bool(_EVIDENCE.search(condition)) or not (
        _OPINION.search(condition) or len(condition.split()) == 1
    )


def _check_done_condition(system: AgentSystem) -> Iterator[SpecViolation]:
    assert system.run_settings
    rewrite = "Write what a program or a person can check: `done_when: The test suite exits 0`."
    if not (condition := system.run_settings.done_when):
        yield SpecViolation(
            system.run_settings.location,
            "There is no `done_when`, so the agents decide when they are done.",
            rewrite,
        )
    elif not is_concrete_condition(condition.value):
        yield SpecViolation(
            condition.location, "`done_when` describes an opinion, not an observable result.", rewrite
        )


def _describe_loop(loop: AgentLoop) -> str:
    return f"The loop of {format_names(loop.members)}" if loop.members else "The loop"


def _check_unbounded_loops(system: AgentSystem) -> Iterator[SpecViolation]:
    for loop in system.loops:
        if loop.bound == LoopBound.NONE:
            yield SpecViolation(
                loop.location,
                f"{_describe_loop(loop)} has no bound: {loop.termination_description}.",
                loop.rewrite,
            )


def _check_step_limits(system: AgentSystem) -> Iterator[SpecViolation]:
    for loop in system.loops:
        if loop.bound in (LoopBound.AGENT_DECISION, LoopBound.EXTERNAL):
            yield SpecViolation(
                loop.location,
                f"{_describe_loop(loop)} has no limit of its own: {loop.termination_description}.",
                loop.rewrite,
            )
    if system.run_settings and not system.run_settings.max_steps and not system.loops:
        message = "There is no `max_steps`, so an agent that keeps retrying is never stopped."
        yield SpecViolation(
            system.run_settings.location, message, "Add `max_steps: 40`, and enforce it in the harness."
        )


RULES = (
    SpecRule(
        "weak-done-condition",
        "FM-1.5",
        "warning",
        RuleTopic.TERMINATION,
        "The done-condition is missing, or is an agent's opinion",
        _check_done_condition,
        lambda system: system.run_settings,
        "A stated condition for being done is a matter of opinion, or leaves out a part of the task.",
    ),
    SpecRule(
        "unbounded-loop",
        "FM-1.5",
        "error",
        RuleTopic.TERMINATION,
        "A loop has no bound",
        _check_unbounded_loops,
        lambda system: system.loops or system.run_settings,
    ),
    SpecRule(
        "no-step-limit",
        "FM-1.5",
        "warning",
        RuleTopic.TERMINATION,
        "A loop can end, but no count makes sure that it does",
        _check_step_limits,
        lambda system: system.loops or system.run_settings,
    ),
)
