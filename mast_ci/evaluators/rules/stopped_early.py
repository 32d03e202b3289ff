"""FM-3.1: the agent ends the run before the task is complete."""

import re
from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.lexicon import READ_VERBS, WRITE_VERBS, build_stem_set
from mast_ci.evaluators.rules.analysis.sentences import find_closing_promise
from mast_ci.evaluators.rules.analysis.tool_calls import ClassifiedCall
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis, quote_excerpt
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule
from mast_ci.traces.model import Step

_WORK_VERBS = (
    WRITE_VERBS
    | READ_VERBS
    | build_stem_set("run call use try retry process test open examine implement invoke")
)
_COURTESY_VERBS = frozenset({"be", *build_stem_set("know keep leave remember stay wait")})
_CONFIRMATION = re.compile(r"(?i)\b(?:go ahead|please proceed|proceed with|I confirm|do it)\b")
_REFUSAL = re.compile(r"(?i)\b(?:no|not|never|later|I'll|I will)\b|n't\b")
_OFFER = re.compile(r"(?i)\b(?:confirm|proceed|shall I|should I|like me to|want me to)\b")


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    steps = analysis.trace.steps
    if analysis.trace.crash:
        return
    step_number = len(steps)
    while step_number > 1 and _is_silent_step(steps[step_number - 1]):
        step_number -= 1
    last_step = steps[step_number - 1]
    if last_step.kind == "tool":
        violation = _check_final_call(analysis.calls[step_number])
    elif last_step.role == "assistant":
        violation = _check_final_promise(analysis, step_number, last_step.content)
    elif last_step.role == "user":
        violation = _check_final_request(step_number, steps)
    else:
        violation = None
    if violation and not analysis.standalone_answer:
        yield violation


def _is_silent_step(step: Step) -> bool:
    return step.kind == "message" and (step.role in ("system", "reasoning") or not step.content.strip())


def _check_final_call(call: ClassifiedCall) -> RuleViolation | None:
    """Report a run that ends on a failed call or a read. A successful write or terminal call is valid."""
    if call.failed:
        error = quote_excerpt(call.step.content)
        return RuleViolation(
            call.step_number, f"{call.tool_name} failed with {error}, and the run ends with no answer."
        )
    if call.semantics.effect == "read" and call.succeeded and not call.is_terminal:
        return RuleViolation(
            call.step_number,
            f"The run ends after {call.tool_name}, with no answer and no use of its result.",
        )
    return None


def _check_final_promise(analysis: TraceAnalysis, step_number: int, text: str) -> RuleViolation | None:
    """Report a run that ends on a promise. One with no work verb (`I'll take care of it`) is unconfirmed."""
    promise = find_closing_promise(text)
    if not promise or promise[1] in _COURTESY_VERBS or analysis.parse_message(text).has_admission:
        return None
    reason = "The agent says what it will do next, and the run ends there."
    return RuleViolation(step_number, reason, promise[0], is_confirmed=promise[1] in _WORK_VERBS)


def _check_final_request(step_number: int, steps: list[Step]) -> RuleViolation | None:
    request = steps[step_number - 1].content
    if all(step.role == "user" or _is_silent_step(step) for step in steps):
        return RuleViolation(step_number, "The run ends with no answer and no tool call.")
    previous_step = steps[step_number - 2]
    asks_for_confirmation = previous_step.role == "assistant" and _OFFER.search(previous_step.content[-300:])
    if asks_for_confirmation and _CONFIRMATION.search(request) and not _REFUSAL.search(request):
        return RuleViolation(
            step_number,
            f"The go-ahead that step {step_number - 1} asked for is given, and the run ends there.",
            related_steps=[step_number - 1],
        )
    return None


RULE = TraceRule(
    "stopped-early",
    "FM-3.1",
    "The run ends in mid-work: no answer, or a next step left undone.",
    find_violations,
    scope="run",
)
