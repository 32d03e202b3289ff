"""Grades labelled traces for `calibrate`. Only a label's `passed` value is disclosed to the model."""

import tempfile
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from pathlib import Path

from mast_ci.calibration.cases import (
    RunAssessment,
    add_rubric_scores,
    build_run_assessment,
    read_single_trace,
)
from mast_ci.calibration.labels import Label
from mast_ci.config.suite import Suite
from mast_ci.evaluators.grader import Grader
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.evaluators.protocol import EvaluatedAttempt
from mast_ci.evaluators.rubric import get_pending_criteria
from mast_ci.pipeline.trace_files import TraceCriteria
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_trace
from mast_ci.traces.model import TraceError


def judge_labelled_traces(labels: Sequence[Label], suite: Suite, grader: Grader) -> Generator[RunAssessment]:
    """Yield the judge's assessment of each of `labels`, in order."""
    standards = TraceCriteria.from_suite(suite)
    with tempfile.TemporaryDirectory(prefix="mast-") as temporary_directory:
        assessor = OfflineGrader(Path(temporary_directory), grader.redactor, grader.settings.admissions)
        try:
            pending = [
                _submit_trace(label, index, standards, assessor, grader) for index, label in enumerate(labels)
            ]
            for item in pending:
                yield (
                    item
                    if isinstance(item, RunAssessment)
                    else _build_assessment(item.result(), assessor.output_directory)
                )
        finally:
            # On an interrupt, the grader would otherwise wait for every in-flight request.
            grader.stop()


def _submit_trace(
    label: Label, index: int, standards: TraceCriteria, assessor: OfflineGrader, grader: Grader
) -> Future[Run] | Future[EvaluatedAttempt] | RunAssessment:
    try:
        trace = read_single_trace(label.trace)
    except TraceError as error:
        return RunAssessment(
            error=grader.redactor.redact_text(f"Its trace file: {error.cause}. {error.remedy}")
        )
    assert label.trace
    attempt = standards.build_attempt(trace, label, label.trace, label.trace.stem)
    criteria = standards.get_criteria(attempt.scenario)
    assessed = assessor.evaluate_and_store(attempt, trace, criteria, str(index))
    has_diagnosis_labels = any(
        field is not None for field in (label.modes, label.step, label.shown_step, label.agent)
    )
    if get_pending_criteria(assessed, criteria) and not has_diagnosis_labels:
        # The label has no modes or root cause to compare with, so skip that model request.
        return grader.score_rubric(assessed, criteria, assessor.output_directory)
    return grader.grade_attempt(assessed, criteria, assessor.output_directory)


def _build_assessment(run: Run | EvaluatedAttempt, results_directory: Path) -> RunAssessment:
    if isinstance(run, EvaluatedAttempt):
        assert run.rubric
        return (
            add_rubric_scores(RunAssessment(), run.rubric_scores)
            if run.rubric_scores
            else RunAssessment(error=" ".join(run.rubric.unchecked))
        )
    return build_run_assessment(
        run, read_single_trace(find_stored_trace(results_directory, run)) if run.cause else None
    )
