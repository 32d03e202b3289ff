"""Between-job variance. The trials of one job share the provider's current state, so they are correlated."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from math import log, sqrt
from statistics import NormalDist, fmean, linear_regression
from typing import NamedTuple

from mast_ci.stats.exact_test import Stratum, compute_exact_p_value
from mast_ci.stats.student_t import compute_t_tail

type JobCounts = Mapping[Hashable, tuple[int, int]]
"""Maps each scenario to its (failure count, run count)."""

_CHANGE_POINT_ALPHA = 0.01
"""The one-sided alpha for a change point at the latest job. It is divided by n for one n jobs back."""
_DRIFT_ALPHA = 0.025
_MIN_DEGREES_OF_FREEDOM = 3
_NORMAL = NormalDist()


class _LogOddsResidual(NamedTuple):
    """A job's log odds of failure, minus the log odds that its scenarios' history predicts."""

    value: float
    variance: float
    """The sampling variance of `value` if trials were independent."""


def adjust_p_value_for_job_variance(
    p_value: float, history: Sequence[JobCounts], current_job: JobCounts
) -> float:
    """Correct `p_value`, which assumes independent trials, for the between-job variance in `history`."""
    if len(history) < 2 or p_value >= 0.5:
        return p_value
    *residuals, (increase, _) = _compute_residuals(history, [*history, current_job])
    values, prediction_factor = [residual.value for residual in residuals], 1 + 1 / len(residuals)
    observed_variance = _sum_squared_deviations(values) / (len(values) - 1)
    between_variance = observed_variance - fmean(residual.variance for residual in residuals)
    if between_variance <= 0 or increase <= 0:
        return p_value
    total_variance = (
        increase / _NORMAL.inv_cdf(max(p_value, 1e-20))
    ) ** 2 + between_variance * prediction_factor
    return max(
        p_value,
        _compute_p_value(increase, total_variance, observed_variance * prediction_factor, len(residuals) - 1),
    )


def count_jobs_since_change_point(newest_first: Sequence[JobCounts]) -> int:
    """Count the jobs since the suite's failure rate last changed by more than the between-job variance."""
    job_count = len(newest_first)
    if job_count < 4:
        return job_count
    residuals = _compute_residuals(newest_first, newest_first)
    values, min_variance = (
        [residual.value for residual in residuals],
        fmean(residual.variance for residual in residuals),
    )
    p_values = {}
    for recent_count in range(1, job_count):
        new, old, variance_factor = (
            values[:recent_count],
            values[recent_count:],
            1 / recent_count + 1 / (job_count - recent_count),
        )
        pooled_variance = (_sum_squared_deviations(new) + _sum_squared_deviations(old)) / (job_count - 2)
        difference = abs(fmean(new) - fmean(old))
        p_values[recent_count] = recent_count * _compute_p_value(
            difference,
            max(pooled_variance, min_variance) * variance_factor,
            pooled_variance * variance_factor,
            job_count - 2,
        )
    change_point = min(p_values, key=p_values.__getitem__)
    return change_point if p_values[change_point] <= _CHANGE_POINT_ALPHA else job_count


@lru_cache(maxsize=4096)
def count_scenario_jobs_since_change_point(newest_first: tuple[tuple[int, int], ...]) -> int:
    """Count the jobs since one scenario's last change point, given its (failures, runs) in each job."""
    total_failures, total_runs = map(sum, zip(*newest_first, strict=True))
    p_values, failures, runs = {len(newest_first): _CHANGE_POINT_ALPHA}, 0, 0
    for recent_count, job in enumerate(newest_first[:-1] if 0 < total_failures < total_runs else (), 1):
        failures, runs = failures + job[0], runs + job[1]
        old_failures, old_runs = total_failures - failures, total_runs - runs
        # A smaller difference counts as between-job variance, although a large job makes it significant.
        if runs and old_runs and abs(failures / runs - old_failures / old_runs) >= 0.5:
            strata = (
                Stratum(old_failures, old_runs, failures, runs),
                Stratum(failures, runs, old_failures, old_runs),
            )
            p_values[recent_count] = recent_count * min(
                compute_exact_p_value([stratum]) for stratum in strata
            )
    change_point = min(p_values, key=p_values.__getitem__)
    is_stationary = change_point == len(newest_first)
    return (
        change_point if is_stationary else count_scenario_jobs_since_change_point(newest_first[:change_point])
    )


def has_failure_trend(oldest_first: Sequence[JobCounts]) -> bool:
    """Return whether the failure rate has a significant upward linear trend across the jobs."""
    job_count = len(oldest_first)
    if job_count < 4:
        return False
    residuals = _compute_residuals(oldest_first, oldest_first)
    slope, _ = linear_regression(range(job_count), [residual.value for residual in residuals])
    residual_variance = _sum_squared_deviations(
        [residual.value - slope * index for index, residual in enumerate(residuals)]
    ) / (job_count - 2)
    min_variance, index_sum_of_squares = (
        fmean(residual.variance for residual in residuals),
        _sum_squared_deviations(range(job_count)),
    )
    return (
        slope > 0
        and _compute_p_value(
            slope,
            max(residual_variance, min_variance) / index_sum_of_squares,
            residual_variance / index_sum_of_squares,
            job_count - 2,
        )
        <= _DRIFT_ALPHA
    )


def _compute_residuals(history: Sequence[JobCounts], jobs: Sequence[JobCounts]) -> list[_LogOddsResidual]:
    total_failures, total_runs = Counter[Hashable](), Counter[Hashable]()
    for job in history:
        for key, (failures, runs) in job.items():
            total_failures[key] += failures
            total_runs[key] += runs
    rates = {key: total_failures[key] / runs for key, runs in total_runs.items() if runs}
    residuals = []
    for job in jobs:
        # A continuity correction of 0.5 keeps the log odds finite for a job with no failures.
        observed, expected, size, variance = 0.5, 0.5, 1, 0.5
        for key, (failures, runs) in job.items():
            if (rate := rates.get(key)) is not None:
                observed, expected, size = observed + failures, expected + runs * rate, size + runs
                variance += runs * rate * (1 - rate)
        value = log(observed / (size - observed)) - log(expected / (size - expected))
        residuals.append(_LogOddsResidual(value, variance / (expected * (1 - expected / size)) ** 2))
    return residuals


def _sum_squared_deviations(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


def _compute_p_value(
    difference: float, variance: float, estimated_variance: float, degrees_of_freedom: int
) -> float:
    """Return the one-sided t-test p-value of `difference`, with Satterthwaite's degrees of freedom.

    `estimated_variance` is the part of `variance` that was estimated with `degrees_of_freedom`.
    """
    effective_degrees = max(
        _MIN_DEGREES_OF_FREEDOM,
        degrees_of_freedom * max(1.0, variance / max(estimated_variance, variance / 100)) ** 2,
    )
    return compute_t_tail(difference / sqrt(variance), effective_degrees)
