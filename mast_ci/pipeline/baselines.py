"""Loads baselines, and regrades their attempts when the expectations, the contract or the judge changed."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from mast_ci.config.criteria import GradingCriteria
from mast_ci.errors import MastError
from mast_ci.evaluators.grader import Grader
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.evaluators.outcome import decide_outcome
from mast_ci.evaluators.protocol import EvaluatedAttempt
from mast_ci.files import compute_fingerprint
from mast_ci.gate.renames import match_renamed_scenarios
from mast_ci.results.baselines import (
    HISTORY_DIRECTORY,
    ORIGIN_FILE,
    REGRADED_FILE_TEMPLATE,
    Baseline,
    BaselineOrigin,
)
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run, ScenarioInfo
from mast_ci.results.store import (
    RESULTS_FILE,
    find_stored_trace,
    get_results_path,
    parse_record,
    read_json,
    read_results,
    to_json,
)
from mast_ci.traces.model import Trace
from mast_ci.traces.reading import read_traces


def load_baseline(paths: Sequence[Path]) -> Baseline:
    files: list[Path] = []
    descriptions: list[str] = []
    for path in {get_results_path(path).resolve(): path for path in paths}.values():
        origin = _read_origin(path)
        if origin and origin.status == "unavailable":
            return Baseline(description=origin.description, is_unavailable=True)
        if not origin or origin.status == "found":
            files += _list_results_files(path)
        descriptions.append(origin.description if origin else str(path))
    directories = [file.parent for file in files]
    return Baseline([read_results(file) for file in files], ", ".join(descriptions), directories=directories)


def _list_results_files(path: Path) -> list[Path]:
    """Return the results file at `path` and its fetched history, or else those in its subdirectories."""
    file, pattern = get_results_path(path), f"*/{RESULTS_FILE}"
    if file.exists():
        return [file, *sorted((path / HISTORY_DIRECTORY).glob(pattern), reverse=True)]
    return sorted(path.glob(pattern), reverse=True) or [file]


def apply_regraded_results(baseline: Baseline, regraded: Sequence[Results | None]) -> Baseline:
    """Replace `baseline.results` with the parallel list `regraded`, where None keeps the stored item."""
    changed = [(old, new) for old, new in zip(baseline.results, regraded, strict=True) if new]
    if not changed:
        return baseline
    return replace(
        baseline,
        results=[new or old for old, new in zip(baseline.results, regraded, strict=True)],
        description=f"{baseline.description} ({_describe_regrading(changed)})",
        regraded_results={_format_regraded_filename(old): new for old, new in changed},
    )


def _describe_regrading(changed: Sequence[tuple[Results, Results]]) -> str:
    """Return why each stored item of `changed` was replaced by the regraded one beside it."""
    judges = [
        (old.judge, new.judge) for old, new in changed if old.judge.fingerprint != new.judge.fingerprint
    ]
    if not judges:
        return "graded again, since scenarios have changed"
    if all(old.auto and new.auto and old.model and not new.model for old, new in judges):
        return "graded by the rules alone, like this job"
    if all(old.auto and new.auto and new.model and not old.model for old, new in judges):
        return "judged again, since only the rules had judged it"
    return "judged again, since the judge has changed"


def load_regraded_results(
    results: Results, directories: Sequence[Path], judge_fingerprint: str | None
) -> Results | None:
    """Combine the regraded copies of `results` in `directories`, for commands that call no model.

    Each shard regraded only its own scenarios. Returns None if there is no usable copy.
    """
    filename = _format_regraded_filename(results)
    copies = (
        read_results(directory / filename) for directory in directories if (directory / filename).is_file()
    )
    usable_copies = [
        copy for copy in copies if copy.judge.fingerprint in (judge_fingerprint, results.judge.fingerprint)
    ]
    if not usable_copies:
        return None
    copy_by_scenario = {info.id: copy for copy in usable_copies for info in copy.scenarios if info.graded_as}
    infos = [
        info
        for copy in usable_copies
        for info in copy.scenarios
        if copy_by_scenario.get(info.id, usable_copies[0]) is copy
    ]
    runs = [
        run
        for copy in usable_copies
        for run in copy.runs
        if copy_by_scenario.get(run.scenario, usable_copies[0]) is copy
    ]
    return usable_copies[0].model_copy(update={"scenarios": infos, "runs": runs})


def _read_origin(path: Path) -> BaselineOrigin | None:
    file = path / ORIGIN_FILE
    return parse_record(BaselineOrigin, read_json(file), file) if file.is_file() else None


def _format_regraded_filename(results: Results) -> str:
    return REGRADED_FILE_TEMPLATE.format(compute_fingerprint(to_json(results)))


@dataclass(frozen=True)
class GradedScenario:
    info: ScenarioInfo
    criteria: GradingCriteria


def regrade_baseline(
    baseline: Baseline, scenarios: Sequence[GradedScenario], unselected: Sequence[str], grader: Grader
) -> Baseline:
    sources = zip(baseline.results, baseline.directories, strict=True)
    return apply_regraded_results(
        baseline,
        [
            # With an LLM judge, regrade only the newest results, to limit the cost.
            None
            if grader.model_fingerprint and directory.parent.name == HISTORY_DIRECTORY
            else BaselineRegrader(results, directory, grader).regrade_results(scenarios, unselected)
            for results, directory in sources
        ],
    )


class BaselineRegrader:
    """Regrades one stored job with the current scenarios and judge."""

    def __init__(self, results: Results, directory: Path, grader: Grader) -> None:
        self._results = results
        self._directory = directory
        self._grader = grader
        self._offline_grader = OfflineGrader(directory, grader.redactor, grader.settings.admissions)
        self._is_judge_changed = results.judge.fingerprint not in (None, grader.fingerprint)
        self._scenario_infos = {info.id: info.model_copy() for info in results.scenarios}
        self._runs_by_scenario: defaultdict[str, list[Run]] = defaultdict(list)
        for run in results.runs:
            if run.outcome != "error" and not run.extra:
                self._runs_by_scenario[run.scenario].append(run)

    def regrade_results(
        self, scenarios: Sequence[GradedScenario], unselected: Sequence[str]
    ) -> Results | None:
        """Return the regraded results, or None if no scenario was regraded."""
        current_scenarios = {scenario.info.id: scenario for scenario in scenarios}
        renames = match_renamed_scenarios(
            self._scenario_infos.values(), (scenario.info for scenario in scenarios), unselected
        )
        pending: dict[int, Future[Run]] = {}
        fallback_count = self._grader.fallback_count
        is_fully_rejudged = self._is_judge_changed
        matched_scenarios = {
            scenario_id: current_scenarios.get(renames.get(scenario_id, scenario_id))
            for scenario_id in self._runs_by_scenario
        }
        # Submit all rubric requests before waiting for any of them.
        evaluations = {
            scenario_id: self._reevaluate_scenario(scenario_id, scenario)
            for scenario_id, scenario in matched_scenarios.items()
        }
        for scenario_id, runs in self._runs_by_scenario.items():
            try:
                futures = self._regrade_scenario(
                    scenario_id,
                    matched_scenarios[scenario_id],
                    [future.result() for future in evaluations[scenario_id]],
                )
            except MastError:
                futures, is_fully_rejudged = [], False
            pending |= zip(map(id, runs), futures, strict=False)
        regraded_runs = {key: future.result() for key, future in pending.items()}
        is_fully_rejudged &= self._grader.fallback_count == fallback_count and not any(
            run.model and run.model.status == "unjudged" for run in regraded_runs.values()
        )
        if not is_fully_rejudged and not any(info.graded_as for info in self._scenario_infos.values()):
            return None
        # With the old judge's fingerprint, the gate compares only outcomes.
        judge = self._grader.judge_info if is_fully_rejudged else self._results.judge
        runs = [regraded_runs.get(id(run), run) for run in self._results.runs]
        return self._results.model_copy(
            update={"runs": runs, "judge": judge, "scenarios": list(self._scenario_infos.values())}
        )

    def _reevaluate_scenario(
        self, scenario_id: str, scenario: GradedScenario | None
    ) -> list[Future[EvaluatedAttempt]]:
        """Evaluate the stored attempts under `scenario`. Return [] if that is impossible or unnecessary."""
        info, runs = self._scenario_infos.get(scenario_id), self._runs_by_scenario[scenario_id]
        if not (scenario and info and info.setup and info.setup == scenario.info.setup):
            return []
        if not all(run.ending for run in runs):
            # Runs that were stored without an attempt are compared as stored.
            return []
        if info.fingerprint == scenario.info.fingerprint and not self._is_judge_changed:
            return []
        try:
            evaluated = [self._reevaluate_run(run, scenario.criteria) for run in runs]
        except MastError:
            return []
        if any(map(_is_incomparable, runs, evaluated, strict=True)):
            return []
        return [
            self._grader.score_rubric(attempt, scenario.criteria, self._directory) for attempt in evaluated
        ]

    def _regrade_scenario(
        self, scenario_id: str, scenario: GradedScenario | None, evaluated: list[EvaluatedAttempt]
    ) -> list[Future[Run]]:
        """Return the regraded runs, or [] to keep the stored ones. Raise MastError if a trace is missing."""
        info, runs = (
            self._scenario_infos.get(scenario_id) or ScenarioInfo(id=scenario_id),
            self._runs_by_scenario[scenario_id],
        )
        if scenario and evaluated and not any(map(_is_incomparable, runs, evaluated, strict=True)):
            info.graded_as = (
                scenario.info.fingerprint if info.fingerprint != scenario.info.fingerprint else None
            )
            return [
                self._grader.grade_attempt(attempt, scenario.criteria, self._directory)
                for attempt in evaluated
            ]
        if not self._is_judge_changed:
            return []
        criteria = GradingCriteria(
            descriptions=info.expected, tools=scenario.criteria.tools if scenario else {}
        )
        evaluated = [self._offline_grader.reapply_rules(run, self._load_trace(run), criteria) for run in runs]
        return [self._grader.grade_attempt(attempt, criteria, self._directory) for attempt in evaluated]

    def _reevaluate_run(self, run: Run, criteria: GradingCriteria) -> EvaluatedAttempt:
        evaluated = self._offline_grader.evaluate_stored_attempt(
            run.to_attempt(), self._load_trace(run), criteria
        )
        # Under `auto`, the key of the scores does not identify the model.
        is_other_model = self._grader.judge_info.model not in (None, self._results.judge.model)
        return evaluated.model_copy(update={"rubric_scores": None if is_other_model else run.rubric})

    def _load_trace(self, run: Run) -> Trace | None:
        if not run.trace:
            return None
        if not (file := find_stored_trace(self._directory, run)):
            raise MastError(f"the baseline's trace {run.trace} is missing")
        return read_traces(file, "mast")[0]


def _is_incomparable(run: Run, evaluated: EvaluatedAttempt) -> bool:
    """Return whether the new criteria fail a passed run, or cannot check it (a redacted value)."""
    outcome, _ = decide_outcome(evaluated.model_copy(update={"fault_tolerance": None}))
    is_stricter = outcome == "failed" and run.outcome == "passed"
    return is_stricter or outcome == "error" or bool(evaluated.contract and evaluated.contract.unchecked)
