"""Blame: finds the hunk that causes a regression, by running trials with hunks reverted."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, count
from pathlib import PurePosixPath

from mast_ci.agents.process import JobCancelled
from mast_ci.config.suite import Suite
from mast_ci.control.hunks import ChangedFile, Hunk, format_hunk, load_changed_files
from mast_ci.control.project_files import MANIFEST_GLOBS, filter_paths
from mast_ci.errors import MastError
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.gate.paired_runs import count_extra_runs, get_max_extra_runs
from mast_ci.pipeline.blame_checkouts import BlameCheckouts
from mast_ci.pipeline.control_session import ControlSession
from mast_ci.pipeline.executor import ThreadedTrialExecutor
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.trial_runner import GradedTrialRunner
from mast_ci.results.blame import BlameResult
from mast_ci.results.comparison import PairedComparison, RunCount
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import TrialRequest
from mast_ci.stats.hunk_search import (
    HunkSearch,
    HunkSearchResult,
    PassFailCounts,
    ProbePlan,
    ProbeResults,
    RevertedHunks,
    SearchStatus,
)
from mast_ci.wording import (
    format_count,
    format_fraction,
    format_names,
    format_scenario_label,
    summarize_causes,
)

MAX_AUTOMATIC_SEARCHES = 3
"""The number of scenarios to search automatically. Simultaneous regressions usually share a cause."""
_BLAME_DIRECTORY = "blame"
_MAX_LISTED_FILES = 100
_VOLATILE_TOKEN_PATTERN = re.compile(r"\S*[/\d]\S*")

_OUTSIDE_DIFF_HINT = (
    "The cause may be a dependency, a file in `control.keep`, or an output of `control.setup`."
)
_STATUS_MESSAGES: dict[SearchStatus, str] = {
    "multiple_causes": "No single hunk fixes the scenario when it is reverted.",
    "outside_diff": f"The scenario still fails with every hunk reverted. {_OUTSIDE_DIFF_HINT}",
    "not_reproduced": "The regression does not reproduce in a fresh checkout. "
    "The cause may be an ignored file, or an output of `control.setup`.",
    "cannot_start": "The agent could not start with the suspected hunks reverted",
    "budget": "The run budget is exhausted. Raise `max_extra_runs`, or run `mast-ci blame` on this scenario.",
}


class BlameRunner:
    """Runs the hunk search in the control's checkout, which is unusable as a control afterwards."""

    def __init__(
        self, suite: Suite, job: JobContext, control: ControlSession, executor: ThreadedTrialExecutor
    ) -> None:
        assert control.agent and control.trial_runner and control.trial_runner.target
        self._suite = suite
        self._job = job
        self._control = control
        self._executor = executor
        assert control.base_suite
        self._base_agent = control.agent
        self._scenario_changes = control.base_suite.find_scenario_changes()
        self._control_target = control.trial_runner.target
        self._hunks: list[Hunk] = []
        self._pinned_paths: list[str] = []
        """Changed files that are never reverted."""
        self._last_blamed_index: int | None = None
        self._trial_numbers = count()
        self._startup_errors: list[str | None] = []
        self._run_count = 0
        self._token_counts: Counter[tuple[str, str | None]] = Counter()

    def blame_regressions(self, results: Results, is_requested: bool) -> list[BlameResult]:
        """Return a result for each regressed scenario. An error here never changes the verdict."""
        regressions = self._find_regressions(results)[: None if is_requested else MAX_AUTOMATIC_SEARCHES]
        if not regressions or not (is_requested or self._is_automatic_blame_enabled()):
            return []
        self._trial_numbers = count(max(run.trial for run in results.runs) + 1)
        blames: list[BlameResult] = []
        try:
            self._prepare_checkout()
            for comparison in regressions:
                remaining_runs = get_max_extra_runs(results) - count_extra_runs(results) - self._run_count
                blames.append(self._search_hunks(comparison, results, remaining_runs))
        except (JobCancelled, MastError, OSError) as error:
            reason = "it was interrupted" if isinstance(error, JobCancelled) else str(error).rstrip(".")
            problem = self._redact_text(f"The search was aborted: {reason}.")
            for comparison in regressions[len(blames) :]:
                run_count = self._run_count - sum(blame.runs for blame in blames)
                blames.append(
                    _build_blame(
                        comparison,
                        run_count,
                        problem=problem,
                        files_left=self._redact_paths(self._base_agent.list_changed_paths()),
                    )
                )
        finally:
            shutil.rmtree(self._job.output_directory / _BLAME_DIRECTORY, ignore_errors=True)
        for blame in blames:
            blame.tokens = self._token_counts[blame.scenario, blame.variant]
        return blames

    def _find_regressions(self, results: Results) -> list[PairedComparison]:
        job = self._job
        experiment = evaluate_gate(results, job.policy, job.baseline, job.start_time.date()).experiment
        regressions: dict[tuple[str, str | None], PairedComparison] = {}
        for comparison in experiment.scenarios if experiment else ():
            if comparison.status == "worse":
                regressions.setdefault((comparison.scenario, comparison.variant), comparison)
        return list(regressions.values())

    def _is_automatic_blame_enabled(self) -> bool:
        """Partial reverts are code that nobody reviewed, so they run only on request."""
        settings = self._suite.config.control or self._base_agent.config.control
        return bool(settings and settings.blame)

    def _prepare_checkout(self) -> None:
        checkout, changed_paths = self._base_agent.checkout, self._base_agent.list_changed_paths()
        files = load_changed_files(checkout.repository, self._base_agent.commit, changed_paths)
        for file in files:
            if self._is_pinned(file):
                self._pinned_paths.append(file.path)
            elif not self._is_test_only_change(file):
                self._hunks += file.hunks
        self._pinned_paths += [
            name
            for name in checkout.repository.list_submodules(self._base_agent.commit)
            if name in changed_paths
        ]
        self._checkouts = BlameCheckouts(self._control, files, self._suite.config, self._executor.concurrency)

    def _is_pinned(self, file: ChangedFile) -> bool:
        """Return whether `file` matches `control.keep`, or is a manifest (installed only once)."""
        repository = self._base_agent.checkout.repository
        configs = (self._suite.config.control, self._base_agent.config.control)
        globs = [_normalize_glob(glob) for settings in configs if settings for glob in settings.keep]
        suite_relative_paths = {
            os.path.relpath(repository.root / path, repository.suite_directory) for path in file.paths
        }
        return bool(
            filter_paths(file.paths, MANIFEST_GLOBS)
            or filter_paths(
                file.paths | suite_relative_paths, [*globs, *(f"{pattern}/*" for pattern in globs)]
            )
        )

    def _is_test_only_change(self, file: ChangedFile) -> bool:
        """Return whether `file` changes only scenarios or gate settings, which blame never reverts."""
        suite = self._suite
        if self._is_config_file(file):
            candidate_config, base_config = suite.config, self._base_agent.config
            agents = [config.agent.model_dump(exclude={"jobs"}) for config in (candidate_config, base_config)]
            return agents[0] == agents[1] and all(
                getattr(candidate_config, key) == getattr(base_config, key)
                for key in ("variants", "services", "mcp")
            )
        return file.path in self._scenario_changes

    def _is_config_file(self, file: ChangedFile) -> bool:
        return self._base_agent.checkout.repository.root / file.path == self._suite.document.path.resolve()

    def _search_hunks(self, comparison: PairedComparison, results: Results, max_runs: int) -> BlameResult:
        if not self._hunks:
            problem = f"This change has no hunk that can be reverted. {_OUTSIDE_DIFF_HINT}"
            return _build_blame(
                comparison, 0, problem=problem, files_left=self._redact_paths(self._pinned_paths)
            )
        name = format_names([format_scenario_label(comparison.scenario, comparison.variant)])
        self._job.progress.report_message(
            f"Searching {format_count(len(self._hunks), 'hunk')} for the one that broke {name}."
        )
        known_crashes = {
            _get_crash_signature(run)
            for run in (*results.runs, *results.control_runs)
            if (run.scenario, run.variant) == (comparison.scenario, comparison.variant)
        }
        self._startup_errors.clear()
        control_counts, candidate_counts = (
            _to_outcome_counts(counts, comparison.mode) for counts in (comparison.base, comparison.here)
        )
        files = [hunk.file for hunk in self._hunks]
        result = HunkSearch(
            files,
            partial(self._run_round, comparison, known_crashes),
            control_counts,
            candidate_counts,
            max_runs,
            self._executor.concurrency,
            self._checkouts.count,
        ).find_cause(self._last_blamed_index)
        if result.status != "found":
            suspect_paths = [self._hunks[index].file.path for index in result.suspect_indices]
            if result.status == "outside_diff":
                suspect_paths = self._pinned_paths or suspect_paths
            elif not result.run_count or result.status == "cannot_start":
                suspect_paths += self._pinned_paths
            return _build_blame(
                comparison,
                result.run_count,
                problem=self._describe_unresolved_search(result),
                files_left=self._redact_paths(suspect_paths),
            )
        (confirmed,) = result.confirmed_hunks
        self._last_blamed_index, hunk = confirmed.hunk_index, self._hunks[confirmed.hunk_index]
        return _build_blame(
            comparison,
            result.run_count,
            file=self._redact_text(hunk.file.path),
            line=hunk.line_number,
            change=hunk.file.change_kind,
            diff=format_hunk(hunk, self._redact_text),
            undone=RunCount(hits=confirmed.reverted_counts.passes, runs=confirmed.reverted_counts.run_count),
            kept=RunCount(hits=confirmed.candidate_counts.passes, runs=confirmed.candidate_counts.run_count),
        )

    def _run_round(
        self, comparison: PairedComparison, known_crashes: set[str], plan: ProbePlan
    ) -> ProbeResults:
        """Run the trials of `plan`, with one checkout for each set of hunks."""
        results: dict[RevertedHunks, list[bool | None]] = {reverted: [] for reverted in plan}
        key = comparison.scenario, comparison.variant
        for batch in batched(plan, self._checkouts.count, strict=False):
            self._run_count += sum(plan[reverted] for reverted in batch)
            trials = []
            for index, reverted in enumerate(batch):
                if runner := self._prepare_runner(index, reverted):
                    trials += [(reverted, runner)] * plan[reverted]
                else:
                    self._startup_errors.append("two files have conflicting paths")
                    results[reverted] += [None] * plan[reverted]
            requests = [
                TrialRequest(key, next(self._trial_numbers), "reverted_hunks", "blame") for _ in trials
            ]
            runners = [runner for _, runner in trials]
            runs = [run for _, run in self._executor.execute_trials(requests, runners)]
            # A service must not answer the next probe with the code of this one.
            for agent_runner in {runner.runner for runner in runners}:
                agent_runner.stop_side_processes()
            self._token_counts[key] += sum(run.tokens or 0 for run in runs)
            outcomes = self._classify_runs(runs, comparison, known_crashes)
            for (reverted, _), outcome in zip(trials, outcomes, strict=True):
                results[reverted].append(outcome)
        return results

    def _prepare_runner(self, checkout_index: int, reverted: RevertedHunks) -> GradedTrialRunner | None:
        hunks = {self._hunks[index] for index in reverted}
        uses_base_config = any(self._is_config_file(hunk.file) for hunk in hunks)
        if not (runner := self._checkouts.prepare_runner(checkout_index, hunks, uses_base_config)):
            return None
        assert runner.target
        # The directory is deleted afterwards, so --resume never restores these runs.
        return replace(
            runner, target=replace(runner.target, name=_BLAME_DIRECTORY, identity=sorted(reverted))
        )

    def _classify_runs(
        self, runs: Sequence[Run], comparison: PairedComparison, known_crashes: set[str]
    ) -> Iterator[bool | None]:
        """Yield each run's probe result. A crash that is not in `known_crashes` is inconclusive."""
        for run in runs:
            if run.outcome == "error" or (
                run.ending == "crashed" and _get_crash_signature(run) not in known_crashes
            ):
                self._startup_errors.append(run.problem)
                yield None
            elif not comparison.mode:
                yield None if run.outcome == "unknown" else run.outcome == "passed"
            elif comparison.mode in run.modes:
                yield False
            else:
                yield None if comparison.mode in run.possible_modes or run.ending == "crashed" else True

    def _describe_unresolved_search(self, result: HunkSearchResult) -> str:
        if result.status == "cannot_start":
            return self._redact_text(
                f"{_STATUS_MESSAGES['cannot_start']}: {summarize_causes(self._startup_errors[-1:])}."
            )
        if result.status != "interaction":
            return _STATUS_MESSAGES[result.status]
        hunks = [self._hunks[confirmed.hunk_index] for confirmed in result.confirmed_hunks]
        first, *others = (f"{format_names([hunk.file.path])}, line {hunk.line_number}" for hunk in hunks)
        counts = result.confirmed_hunks[0].reverted_counts
        return self._redact_text(
            f"The cause is {first} together with {others[0] if others else 'another change'}. "
            f"With the first reverted, {format_fraction(counts.passes, counts.run_count)} succeed."
        )

    def _redact_paths(self, paths: Sequence[str]) -> list[str]:
        return [self._redact_text(path) for path in list(dict.fromkeys(paths))[:_MAX_LISTED_FILES]]

    def _redact_text(self, text: str) -> str:
        """Apply both sides' redactors, because the base's mast.yml may define other secrets."""
        return self._control_target.redactor.redact_text(self._job.redactor.redact_text(text))


def _build_blame(comparison: PairedComparison, run_count: int, **fields: object) -> BlameResult:
    common_fields = {
        "scenario": comparison.scenario,
        "variant": comparison.variant,
        "mode": comparison.mode,
        "runs": run_count,
    }
    return BlameResult.model_validate(common_fields | fields)


def _to_outcome_counts(counts: RunCount, mode: str | None) -> PassFailCounts:
    misses = counts.runs - counts.hits
    return PassFailCounts(misses, counts.hits) if mode else PassFailCounts(counts.hits, misses)


def _get_crash_signature(run: Run) -> str:
    """Return the crash message without paths, ids and line numbers, which vary between runs."""
    return _VOLATILE_TOKEN_PATTERN.sub("", run.ending_cause or "")


def _normalize_glob(text: str) -> str:
    """Convert a `control.keep` pattern to the lower-case, unanchored form that `filter_paths` expects."""
    glob = PurePosixPath(text.strip().lower().replace("\\", "/")).as_posix().lstrip("/")
    return re.sub(r"\*\*/", "*", glob)
