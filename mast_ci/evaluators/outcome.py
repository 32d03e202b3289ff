"""Derive a run's outcome and findings from the assessments of its attempt."""

from mast_ci.evaluators.protocol import EvaluatedAttempt
from mast_ci.results.findings import Assessment
from mast_ci.results.runs import ExternalCheckResult, Outcome, Run
from mast_ci.wording import format_names


def decide_outcome(evaluated: EvaluatedAttempt) -> tuple[Outcome, str | None]:
    """Return the outcome of `evaluated` and its message. The precedence is failed, error, passed."""
    attempt = evaluated.attempt
    if evaluated.denied:
        return "failed", f"The agent called {format_names(evaluated.denied)}, which `tools` denies"
    if attempt.ending == "untried":
        return "error", attempt.ending_cause
    if evaluated.failed_due_to_outage:
        return "error", attempt.outage
    if attempt.ending == "crashed":
        return "failed", attempt.ending_cause
    budget = attempt.budget or ExternalCheckResult(status="accepted")
    if budget.status == "rejected":
        return "failed", budget.message
    assessments = _get_outcome_assessments(evaluated)
    for assessment in assessments:
        is_waived = evaluated.expectations_waived and assessment is evaluated.expectations
        if assessment.failures and not is_waived:
            return "failed", "; ".join(assessment.failures) or None
    if unchecked := [message for assessment in assessments for message in assessment.unchecked]:
        return "error", " ".join(unchecked)
    if budget.status == "broken":
        return "error", budget.message
    return "unknown" if attempt.ending == "unseen" else "passed", None


def build_run(evaluated: EvaluatedAttempt) -> Run:
    """Return the attempt of `evaluated` with its outcome and the merged findings of its evaluators."""
    outcome, problem = decide_outcome(evaluated)
    grade: dict[str, object] = {
        "outcome": outcome,
        "problem": problem,
        "offered": evaluated.offered,
        "rubric": evaluated.rubric_scores if evaluated.rubric else None,
        "cause": evaluated.root_cause,
        "model": evaluated.judge_review,
    }
    for assessment in _get_outcome_assessments(evaluated):
        if assessment.failed_turn and problem == "; ".join(assessment.failures):
            grade["failed_turn"] = assessment.failed_turn
    unchecked = [assessment for assessment in _get_outcome_assessments(evaluated) if assessment.unchecked]
    if unchecked and outcome == "error" and not evaluated.failed_due_to_outage:
        grade["hint"] = unchecked[-1].hint
    offline_assessments = []
    if not evaluated.failed_due_to_outage:
        offline_assessments = [evaluated.contract, evaluated.rules if outcome != "error" else None]
        if evaluated.rules and _has_failed_check(evaluated):
            findings = evaluated.rules.findings_if_failed
            offline_assessments.append(
                Assessment(assessed=[finding.mode for finding in findings], findings=findings)
            )
        if evaluated.contract:
            grade["contracted"] = sorted(evaluated.contract.assessed)
        if evaluated.fault_tolerance:
            grade["notes"] = list(dict.fromkeys([*evaluated.attempt.notes, *evaluated.fault_tolerance.notes]))
    run = Run.model_validate(vars(evaluated.attempt) | grade)
    for assessment in filter(None, [*offline_assessments, evaluated.judge]):
        run = run.merge_assessment(assessment)
    return run


def _has_failed_check(evaluated: EvaluatedAttempt) -> bool:
    """Return whether the attempt's result was rejected. A crash or an exceeded budget is no such evidence."""
    is_rejected = any(assessment.failures for assessment in _get_outcome_assessments(evaluated))
    return is_rejected and decide_outcome(evaluated)[0] == "failed"


def _get_outcome_assessments(evaluated: EvaluatedAttempt) -> list[Assessment]:
    """Return the assessments that determine the outcome, in order of precedence."""
    assessments = (evaluated.expectations, evaluated.contract, evaluated.rubric, evaluated.fault_tolerance)
    return [assessment for assessment in assessments if assessment]
