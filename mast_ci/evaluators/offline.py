"""Redact an attempt, apply the offline evaluators to it, and store its trace.

This is the only stage of grading that receives unredacted values, and it makes no model requests.
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.tools import resolve_tool_settings
from mast_ci.evaluators.contracts.evaluator import ContractEvaluator
from mast_ci.evaluators.expectations import ExpectationsEvaluator
from mast_ci.evaluators.fault_tolerance import FaultToleranceEvaluator
from mast_ci.evaluators.protocol import EvaluatedAttempt, EvaluationContext, Evaluator, run_evaluators
from mast_ci.evaluators.rules.registry import RulesEvaluator
from mast_ci.files import compute_fingerprint, write_atomically
from mast_ci.results.findings import Assessment
from mast_ci.results.runs import Attempt, Run
from mast_ci.results.store import TRACES_DIRECTORY
from mast_ci.traces.model import Trace
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.serialization import serialize_trace

_EVALUATORS: tuple[Evaluator, ...] = (
    RulesEvaluator(),
    ExpectationsEvaluator(),
    ContractEvaluator(),
    FaultToleranceEvaluator(),
)
_DETAIL_NOTES = {
    "input_output": (
        "The agent wrote no trace, so only its input and output were judged, which shows no repetition "
        "and no tool evidence. Write $MAST_TRACE, or set `capture: proxy`."
    ),
    "plain_text": "The log is in no known format and was read as plain steps, without speakers or tools.",
}


@dataclass(frozen=True)
class OfflineGrader:
    """Evaluates attempts without a model. It is picklable, so it can run in worker processes."""

    output_directory: Path
    redactor: Redactor
    admissions: Sequence[str] = ()
    """The phrases of `judge.admissions`."""

    def evaluate_and_store(
        self, attempt: Attempt, trace: Trace | None, criteria: GradingCriteria, name: str
    ) -> EvaluatedAttempt:
        """Evaluate a new `attempt`, and store its redacted `trace` under the unique `name`."""
        evaluated, redacted_trace = self.evaluate_attempt(attempt, trace, criteria)
        return (
            self.store_trace(evaluated, serialize_trace(redacted_trace), name)
            if redacted_trace
            else evaluated
        )

    def evaluate_attempt(
        self, attempt: Attempt, trace: Trace | None, criteria: GradingCriteria
    ) -> tuple[EvaluatedAttempt, Trace | None]:
        """Evaluate a new `attempt`, and return the result with the redacted `trace`."""
        attempt = self._redact_attempt(attempt)
        if trace is None:
            return self._run_evaluators(attempt, None, None, criteria), None
        redacted_trace = self.redactor.redact_trace(trace)
        if not attempt.source:
            redacted_trace = copy.replace(
                redacted_trace, scenario=self.redactor.redact_text(attempt.scenario), trial=attempt.trial
            )
        notes = [*attempt.notes, *(f"The trace is incomplete. {gap}" for gap in redacted_trace.gaps)]
        notes += [f"{gap} Name it in `agent.names`." for gap in (redacted_trace.identity_gaps or {}).values()]
        # The runner's own note about a missing trace has a more specific hint.
        has_runner_note = trace.detail == "input_output" and attempt.notes
        if (note := _DETAIL_NOTES.get(trace.detail)) and not has_runner_note:
            notes.insert(0, note)
        called_tools = sorted({step.name for step in redacted_trace.steps if step.name})
        attempt = attempt.model_copy(update={"tokens": trace.tokens, "called": called_tools, "notes": notes})
        return self._run_evaluators(attempt, trace, redacted_trace, criteria), redacted_trace

    def store_trace(self, evaluated: EvaluatedAttempt, trace_json: str, name: str) -> EvaluatedAttempt:
        """Write `trace_json` under the unique `name`, and return a copy of `evaluated` with its path."""
        relative_path = f"{TRACES_DIRECTORY}/{_build_file_name(name)}.json"
        write_atomically(self.output_directory / relative_path, trace_json)
        return evaluated.model_copy(
            update={"attempt": evaluated.attempt.model_copy(update={"trace": relative_path})}
        )

    def evaluate_stored_attempt(
        self, attempt: Attempt, stored_trace: Trace | None, criteria: GradingCriteria
    ) -> EvaluatedAttempt:
        """Evaluate an already redacted `attempt` against new `criteria`."""
        return self._run_evaluators(attempt, stored_trace, stored_trace, criteria)

    def reapply_rules(
        self, run: Run, stored_trace: Trace | None, criteria: GradingCriteria
    ) -> EvaluatedAttempt:
        """Apply only the rules to a stored `run`, keeping its outcome and contract findings."""
        contract_findings = [finding for finding in run.findings if finding.source == "contract"]
        evaluated = EvaluatedAttempt(
            attempt=run.to_attempt(ending="unseen" if run.outcome == "unknown" else "finished", outage=None),
            expectations=Assessment(failures=[run.problem or ""] if run.outcome == "failed" else []),
            contract=Assessment(assessed=run.contracted, findings=contract_findings),
            rubric=Assessment(),
            rubric_scores=run.rubric,
            offered=run.offered,
        )
        context = EvaluationContext(criteria, self.redactor, stored_trace, admissions=self.admissions)
        return run_evaluators([RulesEvaluator()], evaluated, context)

    def _run_evaluators(
        self,
        attempt: Attempt,
        raw_trace: Trace | None,
        redacted_trace: Trace | None,
        criteria: GradingCriteria,
    ) -> EvaluatedAttempt:
        if attempt.ending == "untried":
            return EvaluatedAttempt(attempt=attempt, denied=attempt.denied)
        denied = attempt.denied or _find_denied_tools(redacted_trace, criteria)
        context = EvaluationContext(criteria, self.redactor, redacted_trace, raw_trace, self.admissions)
        return run_evaluators(_EVALUATORS, EvaluatedAttempt(attempt=attempt, denied=denied), context)

    def _redact_attempt(self, attempt: Attempt) -> Attempt:
        redact = self.redactor.redact_text
        check = attempt.check and attempt.check.model_copy(update={"message": redact(attempt.check.message)})
        return attempt.model_copy(
            update={
                "ending_cause": attempt.ending_cause and redact(attempt.ending_cause),
                "outage": attempt.outage and redact(attempt.outage),
                "hint": attempt.hint and redact(attempt.hint),
                "check": check,
                "retries": [redact(cause) for cause in attempt.retries],
                "usage": [usage.model_copy(update={"model": redact(usage.model)}) for usage in attempt.usage],
                "denied": [redact(name) for name in attempt.denied],
                "notes": [redact(note) for note in attempt.notes],
                "warnings": [redact(warning) for warning in attempt.warnings],
            }
        )


def _find_denied_tools(trace: Trace | None, criteria: GradingCriteria) -> list[str]:
    if not (trace and criteria.tools):
        return []
    names = {step.name for step in trace.steps if step.name}
    return sorted(
        name for name in names if resolve_tool_settings(criteria.tools, name, trace.tools or ()).deny
    )


def _build_file_name(name: str) -> str:
    """Return a file name that is unique for `name`, even on a case-insensitive file system."""
    slug = re.sub(r"[^a-z0-9_.-]+", "-", name.lower())[-80:].strip(".-")
    return slug if slug == name else f"{slug}-{compute_fingerprint(name)[:10]}"
