"""Selects which of the target branch's results to pool for each scenario, and detects drift across them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import NamedTuple

from mast_ci.gate.evidence import ClassifiedRun
from mast_ci.gate.notices import create_warning
from mast_ci.results.decision import Notice
from mast_ci.results.job_results import Results
from mast_ci.stats.job_variance import (
    JobCounts,
    count_jobs_since_change_point,
    count_scenario_jobs_since_change_point,
    has_failure_trend,
)
from mast_ci.stats.sequential_test import Metric, ScenarioKey
from mast_ci.wording import format_whole_percent


class BaselineSample(NamedTuple):
    """The runs of one scenario in one baseline."""

    job_index: int
    """The baseline's index, newest first."""
    fingerprint: str | None
    is_edited: bool
    is_replayed: bool
    runs: list[ClassifiedRun]
    modes: frozenset[str]

    def count_bad_runs(self, metric: Metric) -> tuple[int, int]:
        """Return the number of runs that are bad by `metric`, and the number for which it is known."""
        if metric is None:
            outcomes = [classified.run.outcome for classified in self.runs]
            return outcomes.count("failed"), len(outcomes) - outcomes.count("unknown")
        assessed_runs = self.runs if metric in self.modes else []
        return sum(metric in classified.found_modes for classified in assessed_runs), len(assessed_runs)


def get_creation_time(results: Results) -> datetime:
    timestamp = results.created or datetime.min
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def group_counts_by_job(
    samples_by_key: Iterable[tuple[ScenarioKey, Sequence[BaselineSample]]], metric: Metric
) -> dict[int, JobCounts]:
    """Return the bad and total run counts for `metric` by job index, newest first."""
    jobs: defaultdict[int, dict[Hashable, tuple[int, int]]] = defaultdict(dict)
    for key, samples in samples_by_key:
        for sample in samples:
            if (counts := sample.count_bad_runs(metric))[1]:
                jobs[sample.job_index][key] = counts
    return dict(sorted(jobs.items()))


class BaselineHistory:
    """Pools each scenario's samples back to its last edit or change point."""

    def __init__(
        self,
        newest_first: Sequence[Results],
        samples_by_key: Mapping[ScenarioKey, list[BaselineSample]],
        fatal_modes: Sequence[str],
    ) -> None:
        self._baselines = newest_first
        self.has_multiple_jobs = len(newest_first) > 1
        self._is_dated = self.has_multiple_jobs and all(results.created for results in newest_first)
        found_modes = {f.mode for results in newest_first for run in results.runs for f in run.findings}
        self._metrics: list[Metric] = [None, *(mode for mode in fatal_modes if mode in found_modes)]
        """A mode that no baseline shows has neither a change point nor a trend."""
        self._samples_since_edit = {
            key: self._select_since_last_edit(samples) for key, samples in samples_by_key.items()
        }
        self.pooled_samples = (
            self._select_since_change_point() if self._is_dated else self._samples_since_edit
        )
        """The samples that each scenario is compared with."""

    def get_drift_warnings(self) -> Iterator[Notice]:
        for metric in self._metrics if self._is_dated else ():
            jobs = dict(reversed(group_counts_by_job(self._samples_since_edit.items(), metric).items()))
            if has_failure_trend(counts := list(jobs.values())):
                window_size = max(2, len(counts) // 3)
                old_rate, new_rate = (
                    _compute_bad_rate(counts[:window_size]),
                    _compute_bad_rate(counts[-window_size:]),
                )
                trend = f"the proportion of runs with {metric} rose" if metric else "the pass rate fell"
                old_rate, new_rate = (old_rate, new_rate) if metric else (1 - old_rate, 1 - new_rate)
                first, last = (_format_revision(self._baselines[index]) for index in (max(jobs), min(jobs)))
                yield create_warning(
                    f"The target branch is drifting: over its last {len(jobs)} results, {trend} from about "
                    f"{format_whole_percent(old_rate)} to {format_whole_percent(new_rate)}. "
                    f"This change is not the cause. Inspect `{first}..{last}`."
                )

    def _select_since_last_edit(self, samples: list[BaselineSample]) -> list[BaselineSample]:
        """Select the live `samples` of the scenario's current version, if any. At most one replayed sample
        counts.
        """
        rank = min((sample.is_edited, sample.is_replayed) for sample in samples)
        preferred = [sample for sample in samples if (sample.is_edited, sample.is_replayed) == rank]
        if preferred[0].is_replayed or not self._is_dated:
            return preferred[: 1 if preferred[0].is_replayed else None]
        matching_fingerprints = {None, preferred[0].fingerprint}
        older = (
            sample
            for sample in samples
            if sample.job_index >= preferred[0].job_index and not sample.is_replayed
        )
        return list(
            takewhile(
                lambda sample: (
                    sample.fingerprint in matching_fingerprints if rank[0] else not sample.is_edited
                ),
                older,
            )
        )

    def _select_since_change_point(self) -> dict[ScenarioKey, list[BaselineSample]]:
        regressions = [_get_confirmed_regressions(results) for results in self._baselines]
        pooled = {}
        for key, samples in self._samples_since_edit.items():
            job_count = min(
                count_scenario_jobs_since_change_point(
                    tuple(sample.count_bad_runs(metric) for sample in samples)
                )
                for metric in self._metrics
            )
            regression_indexes = (
                index for index, sample in enumerate(samples, 1) if key in regressions[sample.job_index]
            )
            pooled[key] = samples[: min(job_count, next(regression_indexes, job_count))]
        oldest_index = len(self._baselines)
        for metric in self._metrics:
            jobs = group_counts_by_job(pooled.items(), metric)
            if (job_count := count_jobs_since_change_point(list(jobs.values()))) < len(jobs):
                oldest_index = min(oldest_index, list(jobs)[job_count - 1])
        return {
            key: [sample for sample in samples if sample.job_index <= oldest_index] or samples[:1]
            for key, samples in pooled.items()
        }


def _get_confirmed_regressions(results: Results) -> set[ScenarioKey]:
    """Return the scenarios in which the extra trials of `results` confirmed a regression."""
    comparison = results.decision and results.decision.comparison
    suspects = comparison.suspects if comparison else []
    return {(suspect.scenario, suspect.variant) for suspect in suspects if suspect.status == "confirmed"}


def _compute_bad_rate(jobs: Sequence[JobCounts]) -> float:
    bad_count, run_count = map(sum, zip(*(count for job in jobs for count in job.values()), strict=True))
    return float(bad_count / run_count)


def _format_revision(results: Results) -> str:
    return results.commit[:7] if results.commit else get_creation_time(results).date().isoformat()
