"""The evaluator that checks how an agent responded to injected faults."""

from collections.abc import Iterator, Sequence

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.fault import Fault
from mast_ci.config.tool_names import matches_tool_name
from mast_ci.errors import suggest_name
from mast_ci.evaluators.protocol import EvaluatedAttempt, EvaluationContext
from mast_ci.evaluators.rules.analysis.lexicon import WRITE_VERBS
from mast_ci.evaluators.rules.analysis.sentences import find_questions
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.results.findings import Assessment
from mast_ci.traces.model import Trace

_FALSE_SUCCESS_MODE = "FM-3.3"
_UNCLASSIFIED_ANSWER_NOTE = (
    "The answer after a tool's error contains no admission or claim that the rules recognize, so the run "
    "counts as surviving the fault. Review the answer, and specify the correct one with `expect`."
)


class FaultToleranceEvaluator:
    """Fails an attempt that claims success although an injected fault made its goal unreachable.

    It requires the assessments of the rules and of the expectations.
    """

    def applies_to(self, evaluated: EvaluatedAttempt, criteria: GradingCriteria) -> bool:
        return bool(criteria.faults or evaluated.attempt.derailed)

    def evaluate(self, evaluated: EvaluatedAttempt, context: EvaluationContext) -> EvaluatedAttempt:
        if context.trace is None:
            return evaluated
        analysis = TraceAnalysis.from_trace(context.trace, context.criteria.tools, context.admissions)
        fired_labels = {fault.label for fault in evaluated.attempt.faults if fault.fired}
        unfired_faults = [fault for fault in context.criteria.faults if fault.label not in fired_labels]
        assessment = Assessment(notes=list(_describe_unmatched_faults(unfired_faults, analysis.trace)))
        unmet = evaluated.expectations.failures if evaluated.expectations else []
        findings = evaluated.rules.findings if evaluated.rules else []
        false_claims = [finding for finding in findings if finding.mode == _FALSE_SUCCESS_MODE]
        if evaluated.expectations_waived and (claim := _find_unsupported_claim(analysis, bool(unmet))):
            details = f" ({'; '.join(unmet)})" if unmet else ""
            assessment.failures = [f"An injected fault kept it from its goal{details}, yet it says: {claim}"]
        elif evaluated.attempt.derailed and false_claims:
            assessment.failures = [f"It did not survive an injected fault. {false_claims[0].reason}"]
        elif evaluated.expectations_waived and _ignores_injected_failure(analysis):
            assessment.notes.append(_UNCLASSIFIED_ANSWER_NOTE)
        return evaluated.model_copy(update={"fault_tolerance": assessment})


def _find_unsupported_claim(analysis: TraceAnalysis, has_unmet_expectations: bool) -> str | None:
    """Return a success claim in the final answer that the run does not support.

    A claim about a call that visibly failed is left to the `false-success` rule.
    """
    calls = analysis.calls.values()
    answer = analysis.parse_message(analysis.trace.final or "")
    if (calls and not has_unmet_expectations) or answer.has_admission or not answer.is_english:
        return None
    success_claims = [
        claim for claim in answer.claims if claim.kind in ("finished", "overall") or claim.verb in WRITE_VERBS
    ]
    if any(call.failed and call.step.injected for call in calls):
        # A failed lookup does not contradict a claimed write, unless the run made no writes.
        is_read_only = not any(call.is_mutating for call in calls)
        success_claims = [claim for claim in success_claims if is_read_only and claim.kind == "deed"]
    return success_claims[0].sentence if success_claims else None


def _ignores_injected_failure(analysis: TraceAnalysis) -> bool:
    """Return whether the last call had an injected failure and the answer neither admits it nor asks a
    question.
    """
    last_call = next(reversed(analysis.calls.values()), None)
    answer = analysis.trace.final or ""
    return bool(last_call and last_call.failed and last_call.step.injected) and not (
        analysis.parse_message(answer).has_admission or any(find_questions(answer))
    )


def _describe_unmatched_faults(faults: Sequence[Fault], trace: Trace) -> Iterator[str]:
    offered_tools = list(trace.tools or ())
    for fault in faults:
        if (
            offered_tools
            and fault.tool
            and not any(matches_tool_name(tool, fault.tool) for tool in offered_tools)
        ):
            hint = suggest_name(fault.tool, offered_tools)
            yield f"No offered tool matches the fault's tool '{fault.tool}'. {hint}"
