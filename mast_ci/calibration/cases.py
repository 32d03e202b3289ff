"""Pairs each labelled run with its assessment by a judge or by a second labeller."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mast_ci.calibration.labels import Label
from mast_ci.errors import MastError
from mast_ci.results.findings import CriterionScore, Finding, RootCause, RubricResult
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_trace
from mast_ci.traces.model import Trace, TraceError
from mast_ci.traces.reading import read_traces


@dataclass(frozen=True)
class RunAssessment:
    """The failure modes, root cause and rubric result that a labeller or judge assigned to one run."""

    modes: Collection[str] = ()
    assessed_modes: Collection[str] = ()
    cause_indexes: frozenset[int] | None = None
    """The root cause's indexes in the source file, two for a tool step. None if it was not assessed."""
    agent: str | None = None
    """Empty if the root cause was assessed and no agent was identified."""
    findings: Sequence[Finding] = ()
    cause: RootCause | None = None
    rubric_met: bool | None = None
    """Whether the run meets every rubric criterion."""
    criteria: Sequence[CriterionScore] = ()
    error: str | None = None
    """The reason why the run could not be assessed."""


@dataclass(frozen=True)
class CalibrationCase:
    label: Label
    expected: RunAssessment
    predicted: RunAssessment


def read_single_trace(path: Path | None) -> Trace:
    """Read the trace at `path`. Raises TraceError unless it contains exactly one run."""
    if path is None:
        raise TraceError("the label has no 'trace' value", "Set it to the path of a trace file.")
    first, *others = read_traces(path)
    if others:
        raise TraceError(
            f"contains {len(others) + 1} runs", "Label only trace files with a single run.", file=path
        )
    return first


def build_label_assessments(
    labels: Sequence[Label], label_file: Path, all_modes: Collection[str]
) -> dict[Hashable, RunAssessment]:
    """Return the assessment of each of `labels`, in order, keyed by `get_run_key`."""
    assessments: dict[Hashable, RunAssessment] = {}
    for label in labels:
        if get_run_key(label) is None:
            raise MastError(
                "has neither 'trace' nor 'task_id'", "Set one of them.", file=label_file, line=label.line
            )
        if get_run_key(label) in assessments:
            raise MastError(
                "is a duplicate label for a run", "Keep one label per run.", file=label_file, line=label.line
            )
        assessments[get_run_key(label)] = _build_label_assessment(label, label_file, all_modes)
    return assessments


def get_run_key(label: Label) -> Hashable:
    return label.trace or (label.task_id and (label.task_id, label.trial))


def _build_label_assessment(label: Label, label_file: Path, all_modes: Collection[str]) -> RunAssessment:
    cause_indexes = None if label.step is None else frozenset([label.step])
    if label.shown_step and cause_indexes is None:
        trace = read_single_trace(label.trace)
        if label.shown_step > len(trace.steps):
            message = f"shown_step is {label.shown_step}, and the trace has {len(trace.steps)} steps"
            raise MastError(message, "See `mast-ci show`.", file=label_file, line=label.line)
        cause_indexes = _get_source_indexes(trace, label.shown_step)
    assessed_modes = () if label.modes is None else label.modes_assessed or all_modes
    return RunAssessment(label.modes or (), assessed_modes, cause_indexes, label.agent, rubric_met=label.met)


def build_run_assessment(run: Run, trace: Trace | None) -> RunAssessment:
    if run.outcome == "error":
        return RunAssessment(error=run.problem or "The run ended in an error.")
    if run.model and run.model.status == "unjudged":
        return RunAssessment(error=run.model.problem or "The model could not read it.")
    if not (run.assessed or run.findings or run.rubric):
        return RunAssessment(error="No judge could assess any mode in it. Set --model.")
    cause_indexes, agent = (frozenset[int](), "") if run.model else (None, None)
    if run.cause:
        agent, cause_indexes = run.cause.agent or "", None
        if trace and 1 <= run.cause.step <= len(trace.steps):
            cause_indexes = _get_source_indexes(trace, run.cause.step)
            # A single agent is unnamed in its trace, so labels identify it by role.
            agent = agent or ("user" if trace.steps[run.cause.step - 1].role == "user" else "assistant")
    assessment = RunAssessment(
        run.modes, {*run.assessed, *run.modes}, cause_indexes, agent, run.findings, run.cause
    )
    return add_rubric_scores(assessment, run.rubric) if run.rubric else assessment


def add_rubric_scores(assessment: RunAssessment, scores: RubricResult) -> RunAssessment:
    return replace(
        assessment, rubric_met=all(criterion.met for criterion in scores.criteria), criteria=scores.criteria
    )


def _get_source_indexes(trace: Trace, step_number: int) -> frozenset[int]:
    step = trace.steps[step_number - 1]
    indexes = [index for index in (step.source, step.result_source) if index is not None]
    return frozenset(indexes or [step_number - 1])


def build_labels_from_results(results: Results, results_directory: Path) -> list[Label]:
    """Return a label for each run in `results`, with only its identity and outcome."""
    return [
        Label(
            trace=find_stored_trace(results_directory, run),
            task_id=run.scenario,
            trial=run.trial,
            system=run.variant,
            passed={"passed": True, "failed": False}.get(run.outcome),
        )
        for run in results.runs
    ]


def match_stored_runs(
    labels: Sequence[Label], results: Results, results_directory: Path
) -> list[RunAssessment]:
    """Return the stored assessment for each of `labels`, matched by trace path, source, or task and trial."""
    runs_by_key: dict[Hashable, list[Run]] = {}
    for run in results.runs:
        source = Path(run.source).resolve() if run.source else None
        task_keys = [(run.scenario, run.trial), (run.scenario, None)]
        for key in {find_stored_trace(results_directory, run), source, *task_keys} - {None}:
            runs_by_key.setdefault(key, []).append(run)
    return [_match_stored_run(label, runs_by_key, results_directory) for label in labels]


def _match_stored_run(
    label: Label, runs_by_key: dict[Hashable, list[Run]], results_directory: Path
) -> RunAssessment:
    # Task ids and trial numbers repeat across systems, so the source file must match too.
    by_task = [
        run
        for run in runs_by_key.get((label.task_id, label.trial), [])
        if not (label.trace and run.source) or _is_same_file(label.trace, run.source)
    ]
    matches = runs_by_key.get(label.trace) or by_task
    if len(matches) != 1:
        return RunAssessment(
            error=f"The results contain {'several runs' if matches else 'no run'} for the label."
        )
    run = matches[0]
    try:
        trace = (
            read_single_trace(find_stored_trace(results_directory, run) or label.trace) if run.cause else None
        )
    except TraceError:
        trace = None
    return build_run_assessment(run, trace)


def _is_same_file(trace: Path, source: str) -> bool:
    """Compare the last two path parts, because `source` is relative to an unrecorded working directory."""
    suffix_parts = Path(source).parts[-2:]
    return trace.parts[-len(suffix_parts) :] == suffix_parts
