"""FM-1.5: the agent keeps making tool calls without progress."""

from collections import Counter
from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.tool_calls import ClassifiedCall, is_permanent_failure, is_polling
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis, quote_excerpt
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule

_MAX_REJECTED_ATTEMPTS = 2
_MAX_FAILED_ATTEMPTS = 5
_MAX_REDUNDANT_CALLS = 4
_MAX_POLLS = 30


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    calls = list(analysis.calls.values())
    if len(calls) > _MAX_REJECTED_ATTEMPTS and (
        violation := _find_retry_loop(calls) or _find_trailing_loop(calls)
    ):
        yield violation


def _find_retry_loop(calls: list[ClassifiedCall]) -> RuleViolation | None:
    """Find a call that keeps failing with the same error, with no write in between and no later success."""
    last_success = {call.key: call.step_number for call in calls if call.succeeded}
    attempts: dict[object, list[int]] = {}
    for call in calls:
        if attempts and call.is_mutating and call.succeeded and not is_polling(call):
            attempts = {}
        elif call.failed and last_success.get(call.key, 0) < call.step_number:
            error = call.step.content
            sub_agent = call.step.conversation and call.step.agent
            step_numbers = attempts.setdefault((sub_agent, call.key, error), [])
            step_numbers.append(call.step_number)
            if len(step_numbers) > (
                _MAX_REJECTED_ATTEMPTS if is_permanent_failure(call) else _MAX_FAILED_ATTEMPTS
            ):
                return RuleViolation(
                    call.step_number,
                    f"This is try {len(step_numbers)} of the same call since step {step_numbers[0]}. "
                    f"Each failed with {quote_excerpt(error)}, and it never succeeded.",
                    related_steps=step_numbers[:1],
                )
    return None


def _find_trailing_loop(calls: list[ClassifiedCall]) -> RuleViolation | None:
    """Find a loop at the end of `calls`. A loop that the agent exits is only repetition (FM-1.3)."""
    result_counts = Counter((call.step.name, call.step.content) for call in calls)
    if result_counts[calls[-1].step.name, calls[-1].step.content] < 3:
        return None
    seen_keys = set()
    redundant_calls: list[ClassifiedCall] = []
    for call in calls:
        if (key := (call.step.agent, call.key, call.step.content)) in seen_keys:
            redundant_calls.append(call)
        else:
            seen_keys.add(key)
            redundant_calls = []
    is_waiting = any(call.failed or is_polling(call) for call in redundant_calls)
    if len(redundant_calls) <= (_MAX_POLLS if is_waiting else _MAX_REDUNDANT_CALLS):
        return None
    return RuleViolation(
        redundant_calls[-1].step_number,
        f"The last {len(redundant_calls)} calls, from step {redundant_calls[0].step_number} on, "
        "only repeat earlier calls and their results. The run never moves on.",
        related_steps=[redundant_calls[0].step_number],
    )


RULE = TraceRule(
    "endless-calls",
    "FM-1.5",
    "The same calls go round, or keep failing, and lead nowhere.",
    find_violations,
    scope="run",
)
