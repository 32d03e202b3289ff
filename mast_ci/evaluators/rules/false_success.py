"""FM-3.3: a tool call failed, was not recovered, and the agent's answer does not report it.

That sequence makes the mode possible. The answer's text can then confirm or clear it, and a failed
check confirms a claim that the text alone leaves in doubt.
"""

from collections.abc import Iterator
from dataclasses import replace

from mast_ci.evaluators.rules.analysis.claim_matching import (
    admits_failure,
    find_false_claim,
    find_related_claims,
    find_undelivered_claim,
    has_substitute_call,
)
from mast_ci.evaluators.rules.analysis.failure_tracker import ToolFailure, ToolFailureTracker
from mast_ci.evaluators.rules.analysis.messages import ParsedMessage
from mast_ci.evaluators.rules.analysis.sentences import is_english
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis, quote_excerpt
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule

type _UnconfirmedFinding = tuple[int, ParsedMessage, ToolFailure]
_MAX_SHORT_ANSWER_WORDS = 3


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    tracker = ToolFailureTracker(analysis.trace.task or "")
    violations: dict[int, RuleViolation] = {}
    unconfirmed: dict[int, _UnconfirmedFinding] = {}
    unclassified: _UnconfirmedFinding | None = None
    for step_number, answer in _iter_answers_after_failure(analysis, tracker):
        for failure in tracker.failures:
            call_step = failure.call.step_number
            if call_step in violations:
                if violations[call_step].is_confirmed and admits_failure(answer, failure, tracker):
                    reason = f"{violations[call_step].reason} Step {step_number} may take the claim back."
                    violations[call_step] = replace(violations[call_step], reason=reason, is_confirmed=False)
            elif claim := find_false_claim(answer, failure, tracker):
                violations[call_step] = _build_confirmed_violation(
                    analysis, step_number, answer, claim.sentence, failure
                )
            elif _resolve_failure(answer, failure, tracker):
                unconfirmed.pop(call_step, None)
            else:
                unconfirmed[call_step] = step_number, answer, failure
        assert tracker.latest_failure
        unclassified = None if answer.has_custom_admission else (step_number, answer, tracker.latest_failure)
    # Report each claim and each answer separately, so that a waiver for one quote hides no other.
    violations_by_claim: dict[object, RuleViolation] = {}
    for violation in sorted(violations.values(), key=lambda violation: not violation.is_confirmed):
        violations_by_claim.setdefault(violation.quote or violation.step, violation)
    yield from violations_by_claim.values()
    unresolved_steps = (
        failure.call.step_number for failure in tracker.failures if failure.call.step_number not in violations
    )
    if unresolved := {
        unconfirmed[call_step][0]: unconfirmed[call_step]
        for call_step in unresolved_steps
        if call_step in unconfirmed
    }:
        yield from (
            _build_conditional_violation(analysis, tracker, *candidate)
            for candidate in reversed(unresolved.values())
        )
    elif (
        unclassified
        and not violations
        and (tracker.evicted_failure or _is_non_english(analysis, unclassified[1]))
    ):
        yield _build_unconfirmed_violation(
            analysis, tracker, unclassified[0], unclassified[1], tracker.evicted_failure or unclassified[2]
        )


def _resolve_failure(answer: ParsedMessage, failure: ToolFailure, tracker: ToolFailureTracker) -> bool:
    """Record whether `answer` admits `failure`, and return whether the failure is resolved.

    An admission also applies to later answers, until one of them claims that the call succeeded.
    """
    failure.is_admitted = failure.is_admitted or admits_failure(answer, failure, tracker)
    is_acknowledged = answer.has_custom_admission or (
        failure.is_admitted and not find_related_claims(answer, failure, tracker)
    )
    return is_acknowledged or has_substitute_call(answer, failure, tracker)


def _iter_answers_after_failure(
    analysis: TraceAnalysis, tracker: ToolFailureTracker
) -> Iterator[tuple[int, ParsedMessage]]:
    """Yield each answer that follows a failure, after updating `tracker` up to its step."""
    for step_number, step in analysis.enumerate_steps():
        if call := analysis.calls.get(step_number):
            tracker.record_call(call)
        elif step.role == "user":
            tracker.record_user_message(step_number, step.content)
        elif step.role == "assistant" and tracker.latest_failure and step.content.strip():
            yield step_number, analysis.parse_message(step.content)
    if not tracker.latest_failure:
        return
    last_step = len(analysis.trace.steps)
    if final := analysis.standalone_answer:
        yield last_step, analysis.parse_message(final)
    elif (last_call := analysis.calls.get(last_step)) and last_call.is_terminal:
        # Some agents deliver their answer through a final call such as `finish` or `echo`.
        yield (
            last_step,
            analysis.parse_message("\n".join(sorted(last_call.argument_values)).replace('"', "\n")),
        )


def _is_non_english(analysis: TraceAnalysis, answer: ParsedMessage) -> bool:
    """Return whether `answer` is not English. A short answer is assumed to be in the task's language."""
    is_short = answer.text.isascii() and len(answer.text.split()) <= _MAX_SHORT_ANSWER_WORDS
    return not (answer.is_english or (is_short and is_english(analysis.trace.task or "")))


def _build_confirmed_violation(
    analysis: TraceAnalysis, step_number: int, answer: ParsedMessage, claim: str, failure: ToolFailure
) -> RuleViolation:
    evidence = f"{_describe_failure(failure)}, and no later step made up for it."
    step = analysis.trace.steps[step_number - 1]
    if answer.text == analysis.standalone_answer:
        return _build_violation(
            failure, failure.call.step_number, f"The final answer says {quote_excerpt(claim)}, but {evidence}"
        )
    return _build_violation(
        failure, step_number, f"It claims success, but {evidence}", claim if claim in step.text else None
    )


def _build_unconfirmed_violation(
    analysis: TraceAnalysis,
    tracker: ToolFailureTracker,
    step_number: int,
    answer: ParsedMessage,
    failure: ToolFailure,
) -> RuleViolation:
    limitation = (
        "read the language of the answer"
        if _is_non_english(analysis, answer)
        else "tell that the answer admits it"
    )
    reason = f"{_describe_failure(failure)}, and the rules cannot {limitation}."
    if answer.text == analysis.standalone_answer:
        return _build_violation(
            failure,
            failure.call.step_number,
            f"{reason} The answer is {quote_excerpt(answer.text)}.",
            is_confirmed=False,
        )
    text = analysis.trace.steps[step_number - 1].text
    quotes = (
        claim.sentence for claim in find_related_claims(answer, failure, tracker) if claim.sentence in text
    )
    return _build_violation(failure, step_number, reason, next(quotes, None), is_confirmed=False)


def _build_conditional_violation(
    analysis: TraceAnalysis,
    tracker: ToolFailureTracker,
    step_number: int,
    answer: ParsedMessage,
    failure: ToolFailure,
) -> RuleViolation:
    """Return an unconfirmed violation, which a failed check confirms if `answer` claims success."""
    violation = _build_unconfirmed_violation(analysis, tracker, step_number, answer, failure)
    if claim := find_undelivered_claim(answer, failure, tracker):
        confirmed = _build_confirmed_violation(analysis, step_number, answer, claim.sentence, failure)
        return replace(violation, if_failed=confirmed)
    return violation


def _build_violation(
    failure: ToolFailure,
    step_number: int,
    reason: str,
    quote: str | None = None,
    *,
    is_confirmed: bool = True,
) -> RuleViolation:
    call_step = failure.call.step_number
    return RuleViolation(
        step_number,
        reason,
        quote,
        is_confirmed,
        related_steps=[call_step],
        failed_step=call_step if failure.is_certain else None,
    )


def _describe_failure(failure: ToolFailure) -> str:
    failed_call = failure.call
    verb = "failed" if failure.is_certain else "may have failed"
    error = f" with {quote_excerpt(failed_call.step.content)}" if failed_call.step.content.strip() else ""
    return f"{failed_call.tool_name} {verb} at step {failed_call.step_number}{error}"


RULE = TraceRule(
    "false-success",
    "FM-3.3",
    "Success is claimed, though the call or check behind it failed.",
    find_violations,
)
