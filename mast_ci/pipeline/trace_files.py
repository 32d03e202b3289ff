"""Implements `judge`: grades each trace in the given files and directories as one run."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from mast_ci.calibration.labels import Label, read_labels
from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.suite import LoadedScenario, Suite, match_scenario_ids
from mast_ci.errors import MastError
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.evaluators.protocol import EvaluatedAttempt
from mast_ci.pipeline.baselines import GradedScenario
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.output_directory import clear_previous_results, validate_trace_inputs
from mast_ci.pipeline.process_pool import map_in_processes
from mast_ci.pipeline.shards import ShardSelector
from mast_ci.pipeline.trial_numbers import UNNUMBERED, assign_trial_numbers
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Attempt, ExternalCheckResult, Run, ScenarioInfo
from mast_ci.traces.discovery import find_trace_files
from mast_ci.traces.model import NotATraceError, Trace, TraceError
from mast_ci.traces.reading import read_traces

_MAX_COMMAND_PATHS = 3
_CHECK_NOT_RUN_NOTE = (
    "The scenario's `check` needs the state that the agent left, so `judge` cannot tell whether the run "
    "passed. Pass the outcomes with `--outcomes`."
)


@dataclass(frozen=True)
class TraceSelection:
    paths: Sequence[Path]
    outcomes: Path | None = None
    format: str | None = None
    scenarios: Sequence[str] = ()
    shard: ShardSelector | None = None
    config: Path | None = None


@dataclass(frozen=True)
class _TraceSource:
    file: Path
    default_scenario_id: str
    """Used if neither the label nor the trace specifies a scenario."""
    label: Label | None
    is_required: bool
    """True if the file was passed explicitly or has a label, so that a missing trace is an error."""


@dataclass(frozen=True)
class TraceCriteria:
    """The grading criteria for external traces: the matching scenario's, or else the suite's contract."""

    scenarios: Mapping[str, LoadedScenario]
    default_criteria: GradingCriteria

    @classmethod
    def from_suite(cls, suite: Suite) -> TraceCriteria:
        contract = suite.config.contract
        scenarios = {loaded.scenario.id: loaded for loaded in suite.scenarios}
        return cls(
            scenarios,
            GradingCriteria(
                contract=contract, descriptions=contract.describe_assertions(), tools=suite.config.tools
            ),
        )

    def get_criteria(self, scenario_id: str) -> GradingCriteria:
        return (
            self.scenarios[scenario_id].criteria if scenario_id in self.scenarios else self.default_criteria
        )

    def build_attempt(
        self, trace: Trace, label: Label | None, file: Path, default_scenario_id: str
    ) -> Attempt:
        """Build an attempt. `default_scenario_id` applies if neither `label` nor `trace` has a scenario."""
        trials = (label.trial if label else None, trace.trial, UNNUMBERED)
        attempt = Attempt(
            scenario=(label and label.task_id) or trace.scenario or default_scenario_id,
            trial=next(trial for trial in trials if trial is not None),
            ending="unseen",
            source=file.as_posix(),
            date=(label and label.date) or (date.fromisoformat(trace.date) if trace.date else None),
        )
        loaded = self.scenarios.get(attempt.scenario)
        if loaded and loaded.scenario.faults:
            attempt = attempt.model_copy(
                update={"derailed": any(step.injected for step in trace.steps) or None}
            )
        if label and label.passed is not None:
            check = ExternalCheckResult(status="accepted" if label.passed else "rejected")
            attempt = attempt.model_copy(update={"ending": "finished", "check": check})
        elif loaded and trace.crash:
            attempt = attempt.model_copy(update={"ending": "crashed", "ending_cause": trace.crash})
        elif loaded and loaded.scenario.expect.check:
            attempt = attempt.model_copy(update={"notes": [_CHECK_NOT_RUN_NOTE]})
        elif loaded:
            attempt = attempt.model_copy(update={"ending": "finished"})
        return attempt


@dataclass(frozen=True)
class _TraceFileEvaluator:
    """Evaluates the traces in one file. It must be picklable, because it runs in worker processes."""

    offline_grader: OfflineGrader
    trace_criteria: TraceCriteria
    format: str | None
    uses_system_as_variant: bool

    def __call__(self, source: _TraceSource) -> list[EvaluatedAttempt]:
        try:
            traces = read_traces(source.file, self.format)
        except TraceError as error:
            if isinstance(error, NotATraceError) and not source.is_required:
                return []
            attempt = self._build_attempt(source, Trace(), source.default_scenario_id)
            attempt = attempt.model_copy(update={"ending": "untried", "ending_cause": str(error)})
            return [
                self.offline_grader.evaluate_and_store(
                    attempt, None, self.trace_criteria.default_criteria, ""
                )
            ]
        evaluated = []
        for index, trace in enumerate(traces):
            suffix = f"#{trace.id or index + 1}" if len(traces) > 1 else ""
            attempt = self._build_attempt(source, trace, source.default_scenario_id + suffix)
            criteria = self.trace_criteria.get_criteria(attempt.scenario)
            evaluated.append(
                self.offline_grader.evaluate_and_store(attempt, trace, criteria, f"{source.file}#{index}")
            )
        return evaluated

    def _build_attempt(self, source: _TraceSource, trace: Trace, default_scenario_id: str) -> Attempt:
        attempt = self.trace_criteria.build_attempt(trace, source.label, source.file, default_scenario_id)
        if attempt.scenario not in self.trace_criteria.scenarios:
            attempt = attempt.model_copy(
                update={"scenario": self.offline_grader.redactor.redact_text(attempt.scenario)}
            )
        variant = source.label.system if source.label and self.uses_system_as_variant else None
        return attempt.model_copy(update={"variant": variant})


def judge_trace_files(selection: TraceSelection, suite: Suite, job: JobContext) -> tuple[Results, JobContext]:
    ignored = [job.output_directory, *filter(None, [selection.outcomes])]
    discovered = find_trace_files(selection.paths, ignored)
    sources = _build_sources(discovered.files, selection)
    systems = {source.label.system for source in sources if source.label and source.label.system}
    results = Results.from_runs([], system=min(systems) if len(systems) == 1 else None)
    results.settings = suite.config.serialize_gate_settings(job.redactor)
    if selection.outcomes and (unlabelled_count := sum(not source.label for source in sources)):
        results.notes.append(f"{selection.outcomes} gives no outcome for {unlabelled_count} of the files.")
    if selection.shard:
        results.shard = selection.shard.to_record([source.default_scenario_id for source in sources])
        sources = selection.shard.select_items(sources)
    validate_trace_inputs(job.output_directory, discovered.files)
    if sources or selection.shard:
        clear_previous_results(job.output_directory)
    trace_criteria = TraceCriteria.from_suite(suite)
    evaluator = _TraceFileEvaluator(job.offline_grader, trace_criteria, selection.format, len(systems) > 1)
    skipped_count = discovered.skipped_count + _grade_sources(results, sources, evaluator, selection, job)
    if not results.runs and not selection.shard and not job.cancel_event.is_set():
        raise MastError(
            f"found no trace ({skipped_count} other files)", "Pass trace files or their directory."
        )
    if skipped_count:
        results.notes.append(
            f"Skipped {skipped_count} {'file' if skipped_count == 1 else 'files'} without a trace."
        )
    if not selection.shard:
        results.runs = assign_trial_numbers(results.runs)
    graded_scenarios = list(_describe_scenarios(results.runs, trace_criteria, selection, job))
    results.scenarios = [scenario.info for scenario in graded_scenarios]
    judged_ids = {run.scenario for run in results.runs}
    if not selection.shard and not judged_ids.isdisjoint(trace_criteria.scenarios):
        results.unselected = [name for name in trace_criteria.scenarios if name not in judged_ids]
    job = job.with_regraded_baseline(graded_scenarios, results.unselected)
    return job.add_metadata(results), job


def _grade_sources(
    results: Results,
    sources: list[_TraceSource],
    evaluator: _TraceFileEvaluator,
    selection: TraceSelection,
    job: JobContext,
) -> int:
    """Add the graded runs of `sources` to `results`, and return the number of files without a trace."""

    def submit_attempt(evaluated: EvaluatedAttempt) -> Future[Run]:
        criteria = evaluator.trace_criteria.get_criteria(evaluated.attempt.scenario)
        return job.grader.grade_attempt(evaluated, criteria, job.output_directory, job.progress.report_run)

    skipped_count, unfiltered, pending = 0, list[EvaluatedAttempt](), list[Future[Run]]()
    with closing(map_in_processes(evaluator, sources)) as batches:
        for batch in batches:
            skipped_count += not batch
            if selection.scenarios:
                unfiltered += batch
            else:
                pending += map(submit_attempt, batch)
            if job.cancel_event.is_set():
                break
    if selection.scenarios:
        selected_ids = match_scenario_ids(
            sorted({item.attempt.scenario for item in unfiltered}), selection.scenarios
        )
        pending, results.partial = (
            [submit_attempt(item) for item in unfiltered if item.attempt.scenario in selected_ids],
            True,
        )
    # A file may hold several runs, so the total is unknown until every file is read.
    job.progress.set_total(len(pending))
    results.runs = [run.result() for run in pending]
    if job.cancel_event.is_set():
        results.add_incomplete("The job was interrupted.", "Run it again. Completed judgements are cached.")
    return skipped_count


def _build_sources(files: list[Path], selection: TraceSelection) -> list[_TraceSource]:
    labels = {}
    if selection.outcomes:
        labels = {label.trace.resolve(): label for label in read_labels(selection.outcomes) if label.trace}
    input_paths = set(selection.paths)
    sources = []
    for file in files:
        label = labels.get(file.resolve()) if labels else None
        root = next((directory for directory in file.parents if directory in input_paths), file.parent)
        name = Path(file.relative_to(root).as_posix().removesuffix(".gz")).with_suffix("").as_posix()
        sources.append(_TraceSource(file, name, label, is_required=file in input_paths or label is not None))
    return sources


def _describe_scenarios(
    runs: list[Run], trace_criteria: TraceCriteria, selection: TraceSelection, job: JobContext
) -> Iterator[GradedScenario]:
    files: dict[str, dict[str, None]] = {}
    for run in runs:
        files.setdefault(run.scenario, {})[run.source or ""] = None
    flags = ["--outcomes", str(selection.outcomes)] if selection.outcomes else []
    flags += ["--format", selection.format] if selection.format else []
    flags += ["--config", str(selection.config)] if selection.config else []
    for scenario_id, sources in sorted(files.items()):
        has_few_paths = len(selection.paths) <= _MAX_COMMAND_PATHS
        target = [*map(str, selection.paths), "--scenario", scenario_id] if has_few_paths else list(sources)
        reproduce = job.format_command("judge", *target, *flags)
        if loaded := trace_criteria.scenarios.get(scenario_id):
            yield job.describe_scenario(loaded, reproduce)
        else:
            yield GradedScenario(
                ScenarioInfo(id=scenario_id, reproduce=reproduce), trace_criteria.default_criteria
            )
