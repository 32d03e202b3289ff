"""The `Evaluator` protocol, and the input and result that all evaluators share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from mast_ci.config.criteria import GradingCriteria
from mast_ci.llm.request import CompletionError
from mast_ci.parsing.patterns import PatternTimeoutError
from mast_ci.results.findings import Assessment, JudgeReview, RootCause, RubricResult
from mast_ci.results.record import Record
from mast_ci.results.runs import Attempt
from mast_ci.traces.model import Trace
from mast_ci.traces.redaction.redactor import Redactor

RECORD_TRACE_HINT = "In a test, call `mast.record(...)`."


class EvaluatedAttempt(Record):
    """An attempt with the assessment of each evaluator that has run. All text in it is redacted."""

    attempt: Attempt
    expectations: Assessment | None = None
    contract: Assessment | None = None
    rules: Assessment | None = None
    fault_tolerance: Assessment | None = None
    rubric: Assessment | None = None
    rubric_scores: RubricResult | None = None
    """The scores of `rubric`. Until that is set, reusable scores from a baseline or a recording."""
    judge: Assessment | None = None
    root_cause: RootCause | None = None
    judge_review: JudgeReview | None = None
    expectations_waived: bool = False
    """True if an injected fault waives the expectations. `fault_tolerance` then applies instead."""
    offered: dict[str, bool] | None = None
    """Whether each tool named in the contract was offered to the agent."""
    denied: list[str] = []
    """The denied tools that were called, according to the proxy or the trace."""

    @property
    def failed_due_to_outage(self) -> bool:
        """True if the attempt failed after a provider outage, so the failure is not the agent's."""
        has_failures = any(
            assessment and assessment.failures for assessment in (self.expectations, self.rubric)
        )
        return bool(self.attempt.outage) and (has_failures or self.attempt.ending == "crashed")


@dataclass(frozen=True)
class EvaluationContext:
    """The inputs for evaluating one attempt."""

    criteria: GradingCriteria
    redactor: Redactor
    trace: Trace | None
    """The redacted trace, which is the only source of quotes. None if it is missing or corrupt."""
    raw_trace: Trace | None = None
    """The trace before redaction, or the stored one when regrading. Model evaluators never receive it."""
    admissions: Sequence[str] = ()
    """The phrases of `judge.admissions`."""
    workspace_diff: str | None = None
    """The redacted diff of the run's workspace. Only the model evaluators receive it."""
    routing_error: CompletionError | None = None
    """The reason why `trace` must not be sent to the model, if there is one."""


class Evaluator(Protocol):
    """One stage of grading. It can read the assessments of the evaluators that ran before it."""

    def applies_to(self, evaluated: EvaluatedAttempt, criteria: GradingCriteria) -> bool:
        """Return whether `evaluate` should run, without loading the trace."""

    def evaluate(self, evaluated: EvaluatedAttempt, context: EvaluationContext) -> EvaluatedAttempt:
        """Return a copy of `evaluated` that includes this evaluator's assessment."""


def run_evaluators(
    evaluators: Iterable[Evaluator], evaluated: EvaluatedAttempt, context: EvaluationContext
) -> EvaluatedAttempt:
    """Apply each applicable one of `evaluators` to `evaluated`, in order."""
    for evaluator in evaluators:
        if evaluator.applies_to(evaluated, context.criteria):
            try:
                evaluated = evaluator.evaluate(evaluated, context)
            except PatternTimeoutError as error:
                expectations = evaluated.expectations or Assessment()
                unchecked = [*expectations.unchecked, context.redactor.redact_text(str(error))]
                expectations = expectations.model_copy(update={"unchecked": unchecked})
                evaluated = evaluated.model_copy(update={"expectations": expectations})
    return evaluated
