"""FM-1.3: a call that was rejected as invalid is repeated unchanged in a later turn."""

from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.tool_calls import (
    ClassifiedCall,
    is_permanent_failure,
    is_retry_request,
)
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis, quote_excerpt
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    if sum(call.failed for call in analysis.calls.values()) < 2:
        return
    successful_keys = {call.key for call in analysis.calls.values() if call.succeeded}
    rejected_calls: dict[object, ClassifiedCall] = {}
    last_user_step = 0
    for step_number, step in analysis.enumerate_steps():
        if step.role == "user" and not step.conversation:
            last_user_step = step_number
            if is_retry_request(step.content):
                rejected_calls = {}
        elif (
            (call := analysis.calls.get(step_number))
            and call.is_mutating
            and call.succeeded
            and not call.is_auxiliary
        ):
            rejected_calls = {}
        elif call and call.key not in successful_keys and is_permanent_failure(call):
            first_call = rejected_calls.setdefault(
                (step.agent, step.conversation, call.key, step.content), call
            )
            # A repeat within one turn is a retry. Only a repeat after a new user message is reported.
            if first_call.step_number < last_user_step:
                yield RuleViolation(
                    step_number,
                    f"The very same call was refused at step {first_call.step_number} "
                    f"with {quote_excerpt(step.content)}. "
                    "The conversation had moved on, and nothing was changed that could make it work.",
                    related_steps=[first_call.step_number],
                )
                return


RULE = TraceRule(
    "refused-again",
    "FM-1.3",
    "A call that was refused as invalid is later sent again unchanged.",
    find_violations,
    scope="run",
)
