"""FM-2.1: an agent restarts the conversation after making progress."""

import re
from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule

_GREETING = re.compile(r"(?i)\W{0,4}(?:hello|hi|hey|welcome|greetings|good (?:morning|afternoon|evening))\b")
_OFFER = re.compile(r"(?i)\b(?:how (?:can|may) I (?:help|assist)|what can I (?:help|do)|what brings you)\b")
_MIN_PRIOR_TURNS = 2
"""The number of steps that an agent must have taken before a restart loses progress."""
_MIN_DISTINCTIVE_LENGTH = 200


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    history: dict[str | None, list[int]] = {}
    is_restart_requested = False
    for step_number, step in analysis.enumerate_steps():
        if step.role == "user":
            is_restart_requested = _is_restart_request(step.content)
        elif step.kind == "handoff":
            history.pop(step.to, None)
            history.pop(None, None)
        elif step.role == "assistant" or step.kind == "tool":
            agent_steps = history.setdefault(step.agent, [])
            if (
                step.role
                and len(agent_steps) >= _MIN_PRIOR_TURNS
                and not is_restart_requested
                and (reason := _describe_restart(analysis, step_number, agent_steps))
            ):
                yield RuleViolation(step_number, reason, related_steps=agent_steps[:1])
                return
            agent_steps.append(step_number)


def _is_restart_request(request: str) -> bool:
    opening = request[:200].lower()
    is_greeting = len(request) < 40 and _GREETING.match(request)
    return (
        bool(is_greeting) or "start over" in opening or "start again" in opening or "from scratch" in opening
    )


def _describe_restart(analysis: TraceAnalysis, step_number: int, agent_steps: list[int]) -> str | None:
    steps, first_step = analysis.trace.steps, agent_steps[0]
    text = steps[step_number - 1].content
    if len(text) < _MIN_DISTINCTIVE_LENGTH and _GREETING.match(text) and _OFFER.search(text):
        return (
            f"The agent greets as if the conversation were new, after working on it since step {first_step}."
        )
    opening, latest = steps[first_step - 1].content, steps[agent_steps[-1] - 1].content
    if len(text) >= _MIN_DISTINCTIVE_LENGTH and text == opening != latest:
        return (
            f"The agent is back at its opening message (step {first_step}), "
            f"after {len(agent_steps) - 1} further turns."
        )
    return None


RULE = TraceRule(
    "conversation-reset",
    "FM-2.1",
    "An agent greets anew, or returns to its opening message.",
    find_violations,
    requires_complete_trace=False,
    scope="conversation",
)
