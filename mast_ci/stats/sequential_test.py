"""An anytime-valid test on paired candidate and control runs.

The evidence comes from discordant pairs only: under the null hypothesis either side is equally likely to
fail, whatever the provider's current state. History and unpaired runs only determine the schedule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mast_ci.stats.significance import compute_e_value

type ScenarioKey = tuple[str, str | None]
"""(scenario id, variant name)."""
type Metric = str | None
"""The id of a fatal mode, or None for the run's outcome."""
type Observation = Mapping[Metric, bool]
"""Maps each metric that is known for a run to whether the run failed it. Empty for an error."""

_OUTCOME_WEIGHT = 0.85
_POOLED_WEIGHT = 0.85


@dataclass(frozen=True)
class SequentialTestConfig:
    alpha: float
    max_runs: int
    """This job's budget of extra runs, counting both sides."""
    suite_size: int
    """The number of (scenario, variant) combinations across all shards."""
    shard_count: int = 1


@dataclass(slots=True)
class ScenarioCounts:
    """The pass and failure counts of one scenario, or of a whole suite, under one metric."""

    history_passes: int = 0
    history_failures: int = 0
    initial_passes: int = 0
    initial_failures: int = 0
    candidate_passes: int = 0
    candidate_failures: int = 0
    """The candidate counts include both initial and extra runs."""
    control_passes: int = 0
    control_failures: int = 0
    candidate_only_failures: int = 0
    """The number of pairs in which only the candidate failed."""
    control_only_failures: int = 0
    inconclusive_runs: int = 0

    @property
    def pair_count(self) -> int:
        return self.control_passes + self.control_failures

    @property
    def history_count(self) -> int:
        return self.history_passes + self.history_failures

    @property
    def candidate_count(self) -> int:
        return self.candidate_passes + self.candidate_failures

    @property
    def extra_count(self) -> int:
        """The number of conclusive candidate runs after the first pass."""
        return self.candidate_count - self.initial_passes - self.initial_failures

    @property
    def never_passed(self) -> bool:
        """Whether the candidate has failures and no pass."""
        return bool(self.candidate_failures) and not self.candidate_passes

    @property
    def is_worse_than_history(self) -> bool:
        """Whether the first pass has a lower pass rate than history. Without history, any failure counts."""
        if not self.history_count:
            return bool(self.initial_failures)
        return self.initial_failures * self.history_passes > self.history_failures * self.initial_passes

    @property
    def e_value(self) -> float:
        return compute_e_value(self.candidate_only_failures, self.control_only_failures)

    def add_extra_run(self, candidate_failed: bool, control_failed: bool | None) -> None:
        if candidate_failed:
            self.candidate_failures += 1
        else:
            self.candidate_passes += 1
        if control_failed:
            self.control_failures += 1
            self.control_only_failures += not candidate_failed
        elif control_failed is not None:
            self.control_passes += 1
            self.candidate_only_failures += candidate_failed


class SequentialTest:
    """The counts of one job. Add the initial runs, then the extra runs in any order."""

    def __init__(
        self,
        history: Mapping[ScenarioKey, Mapping[Metric, tuple[int, int]]],
        modes: Sequence[str],
        config: SequentialTestConfig,
    ) -> None:
        """`history` has every scenario of this job, with (passes, failures) for each metric that has data."""
        self.config = config
        self.run_count = 0
        self.counts: dict[Metric, dict[ScenarioKey, ScenarioCounts]] = {
            metric: {
                key: ScenarioCounts(*history_counts.get(metric, (0, 0)))
                for key, history_counts in history.items()
            }
            for metric in (None, *modes)
        }
        self.totals = {metric: ScenarioCounts() for metric in self.counts}
        """The counts of the extra runs, summed over the scenarios."""

    def add_initial_run(self, key: ScenarioKey, candidate: Observation) -> None:
        for metric, is_failure in candidate.items():
            counts = self.counts[metric][key]
            if is_failure:
                counts.initial_failures += 1
                counts.candidate_failures += 1
            else:
                counts.initial_passes += 1
                counts.candidate_passes += 1

    def add_extra_run(
        self, key: ScenarioKey, candidate: Observation, control: Observation | None = None
    ) -> None:
        """Record an extra `candidate` run, and its `control` run if paired.

        A metric that is unknown on either side counts as inconclusive.
        """
        self.run_count += 1 if control is None else 2
        for metric, scenarios in self.counts.items():
            counts, total = scenarios[key], self.totals[metric]
            if metric in candidate and (control is None or metric in control):
                control_failed = None if control is None else control[metric]
                counts.add_extra_run(candidate[metric], control_failed)
                total.add_extra_run(candidate[metric], control_failed)
            else:
                counts.inconclusive_runs += 1
                total.inconclusive_runs += 1


def compute_metric_e_values(shards: Sequence[SequentialTest]) -> dict[Metric, float]:
    """Return each metric's weighted e-value across `shards`. Their sum is the suite's e-value.

    A weighted mean of e-values is an e-value. Each shard computes a subset of the terms of the suite's mean,
    so a rejection by one shard still holds after the merge, and the suite keeps its false-alarm rate.
    """
    config, mode_count = shards[0].config, len(shards[0].counts) - 1
    e_values: dict[Metric, float] = {}
    for metric in shards[0].counts:
        totals = [shard.totals[metric] for shard in shards]
        if not (candidate_only := sum([total.candidate_only_failures for total in totals])):
            continue
        pooled = sum([total.e_value for total in totals]) / config.shard_count
        if config.shard_count > 1:
            control_only = sum(total.control_only_failures for total in totals)
            is_merged = len(shards) == config.shard_count
            pooled = (pooled + (compute_e_value(candidate_only, control_only) if is_merged else 0)) / 2
        per_scenario = sum(
            [
                counts.e_value
                for shard in shards
                for counts in shard.counts[metric].values()
                if counts.candidate_only_failures
            ]
        )
        weight = (
            1 if not mode_count else _OUTCOME_WEIGHT if metric is None else (1 - _OUTCOME_WEIGHT) / mode_count
        )
        e_values[metric] = weight * (
            _POOLED_WEIGHT * pooled + (1 - _POOLED_WEIGHT) * per_scenario / config.suite_size
        )
    return e_values


def find_regressed_metrics(shards: Sequence[SequentialTest]) -> list[Metric]:
    """Return the metrics with a significant regression across `shards`, by descending e-value."""
    e_values = compute_metric_e_values(shards)
    if sum(e_values.values()) < 1 / shards[0].config.alpha:
        return []
    ranked = sorted(e_values, key=e_values.__getitem__, reverse=True)
    return [metric for metric in ranked if e_values[metric] >= e_values[ranked[0]] / 20]
