"""Effect sizes and power analysis for pass rates. In every `Stratum` here, a hit is a passed run."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import exp, log, sqrt
from statistics import NormalDist

from mast_ci.stats.exact_test import Stratum, compute_log_binomial
from mast_ci.stats.proportions import Z_95
from mast_ci.stats.screening import estimate_scenario, fit_suite_prior
from mast_ci.stats.sequential_test import (
    SequentialTest,
    SequentialTestConfig,
    find_regressed_metrics,
)
from mast_ci.stats.suspicions import DISMISSAL_BAYES_FACTOR, MAX_SCREENING_RUNS

TARGET_POWER = 0.8
"""The probability with which an effect must be detected to count as detectable."""

_SEARCH_STEP_COUNT = 1000


_PASS_RATE_GRID = [step / 10 for step in range(9, 0, -1)]
_PAIRED_BUDGET_FRACTION = 0.7
"""The fraction of the remaining runs that goes to the regressed scenario's pairs."""
_HALVING_FLAKY_COUNT = 8
_HALVING_SUITE_SIZE = 100
"""This suite size, or the flaky count above at three trials, halves that fraction. Fitted to simulations."""
_MAX_TRIALS = 30
_MAX_PAIRS = 1000
"""Caps the computation, as does `_MAX_TRIALS`. Larger values would increase the power only slightly."""


def _compute_stratum_weight(stratum: Stratum) -> float:
    return stratum.runs_before * stratum.runs_after / (stratum.runs_before + stratum.runs_after)


def _estimate_pooled_variance(stratum: Stratum) -> float:
    """Return the unbiased variance of one run's outcome, pooled over both sides of `stratum`."""
    hits, runs = stratum.hits_before + stratum.hits_after, stratum.runs_before + stratum.runs_after
    return hits * (runs - hits) / (runs * (runs - 1))


def compute_difference_interval(strata: Iterable[Stratum]) -> tuple[float, float]:
    """Return the 95% interval of the Mantel-Haenszel difference. Each stratum needs runs on both sides."""
    # The initial variance equals one discordant pair, so constant outcomes give no zero-width interval.
    total_weight, difference, variance = 0.0, 0.0, 0.5
    for stratum, count in Counter(strata).items():
        weight = count * _compute_stratum_weight(stratum)
        total_weight += weight
        difference += weight * (
            stratum.hits_after / stratum.runs_after - stratum.hits_before / stratum.runs_before
        )
        variance += weight * _estimate_pooled_variance(stratum)
    half_width = Z_95 * sqrt(variance)
    return max(-1.0, (difference - half_width) / total_weight), min(
        1.0, (difference + half_width) / total_weight
    )


def compute_detectable_drop(strata: Iterable[Stratum], alpha: float) -> float | None:
    """Return the smallest uniform drop in pass rate that the exact test detects at `alpha`.

    Uses a normal approximation. Returns None if even a drop to zero has less than `TARGET_POWER`.
    """
    stratum_counts = Counter(strata)
    z_alpha, z_power = NormalDist().inv_cdf(1 - alpha), NormalDist().inv_cdf(TARGET_POWER)

    def is_detectable(step: int) -> bool:
        shift, null_variance, variance = 0.0, 0.0, 0.0
        for stratum, count in stratum_counts.items():
            moments = _compute_moments(stratum, step / _SEARCH_STEP_COUNT)
            shift += count * moments[0]
            null_variance += count * moments[1]
            variance += count * moments[2]
        return shift - 0.5 >= z_alpha * sqrt(null_variance) + z_power * sqrt(variance)

    step = bisect_left(range(_SEARCH_STEP_COUNT + 1), True, key=is_detectable)
    if step > _SEARCH_STEP_COUNT:
        return None
    passes = sum(count * stratum.hits_before for stratum, count in stratum_counts.items())
    return (
        step
        / _SEARCH_STEP_COUNT
        * passes
        / sum(count * stratum.runs_before for stratum, count in stratum_counts.items())
    )


def _compute_moments(stratum: Stratum, drop_fraction: float) -> tuple[float, float, float]:
    """Return the statistic's mean, null variance and true variance if `drop_fraction` of passes fail."""
    before, after, weight = stratum.runs_before, stratum.runs_after, _compute_stratum_weight(stratum)
    rate = stratum.hits_before / before
    # One baseline trial gives no variance estimate, so use the pooled variance.
    old_variance = (
        rate * (1 - rate) * before / (before - 1) if before > 1 else _estimate_pooled_variance(stratum)
    )
    rate_squared = max(0.0, rate - old_variance)
    new_variance = (1 - drop_fraction) * (old_variance + drop_fraction * rate_squared)
    pooled = (before * old_variance + after * new_variance) / (before + after)
    shift_variance = weight * drop_fraction**2 * rate_squared / (before + after - 1)
    return (
        weight * drop_fraction * rate,
        weight * (pooled + shift_variance),
        weight**2 * (old_variance / before + new_variance / after),
    )


def compute_detectable_pass_rate(
    trials: int, modes: Sequence[str], config: SequentialTestConfig, flaky_count: int
) -> float | None:
    """Return the highest pass rate, in tenths, that the sequential test detects as a drop from 100%.

    Detection needs a failure in the initial trials, survival of screening, and enough pairs within the
    budget. Each step is bounded conservatively, which is much faster than simulation. `flaky_count` is the
    number of other flaky scenarios. Returns None if the budget is too small even for a drop to zero.
    """
    required_pairs = _count_required_pairs(modes, config, is_noisy=flaky_count > 0)
    pairs = min(int((config.max_runs - MAX_SCREENING_RUNS) * _PAIRED_BUDGET_FRACTION) // 2, _MAX_PAIRS)
    if pairs < required_pairs:
        return None
    # A total failure is scheduled first. A partial regression shares the budget with other suspects.
    trials = min(trials, _MAX_TRIALS)
    competing_load = (
        flaky_count / _HALVING_FLAKY_COUNT / max(1, trials / 3) + config.suite_size / _HALVING_SUITE_SIZE
    )
    pairs = int(pairs / (1 + competing_load))
    detectable_rates = (
        rate
        for rate in _PASS_RATE_GRID
        if _compute_screening_power(rate, trials) * _compute_binomial_tail(required_pairs, pairs, 1 - rate)
        >= TARGET_POWER
    )
    return next(detectable_rates, 0.0)


def _count_required_pairs(modes: Sequence[str], config: SequentialTestConfig, is_noisy: bool) -> int:
    """Count the discordant pairs that reject the null hypothesis for one scenario.

    If `is_noisy`, flaky scenarios are assumed to cancel the pooled e-value, which leaves the scenario's own.
    """
    regressed_key, flaky_key = ("broken", None), ("flaky", None)
    test = SequentialTest({regressed_key: {}, flaky_key: {}}, modes, config)
    for _ in range(MAX_SCREENING_RUNS if is_noisy else 0):
        test.add_extra_run(flaky_key, {None: False}, {None: True})
    pairs = 0
    while not find_regressed_metrics([test]) and pairs <= _MAX_PAIRS:
        test.add_extra_run(regressed_key, {None: True}, {None: False})
        pairs += 1
    return pairs


def _compute_screening_power(rate: float, trials: int) -> float:
    """Return the probability that a scenario with pass `rate` fails initially and stays suspected."""
    prior = fit_suite_prior([(trials, 0), (trials - trials // 3, trials // 3)] * 10)
    distribution = {
        failures: _compute_binomial_pmf(failures, trials, 1 - rate) for failures in range(1, trials + 1)
    }
    for runs in range(trials, trials + MAX_SCREENING_RUNS):
        next_distribution: defaultdict[int, float] = defaultdict(float)
        for failures, probability in distribution.items():
            estimate = estimate_scenario(prior, trials, 0, 0, 0, runs - failures, failures)
            if estimate.bayes_factor >= DISMISSAL_BAYES_FACTOR:
                next_distribution[failures] += probability * rate
                next_distribution[failures + 1] += probability * (1 - rate)
        distribution = next_distribution
    return sum(distribution.values())


def _compute_binomial_pmf(hits: int, trials: int, probability: float) -> float:
    return exp(
        compute_log_binomial(trials, hits) + hits * log(probability) + (trials - hits) * log(1 - probability)
    )


def _compute_binomial_tail(hits: int, trials: int, probability: float) -> float:
    return 1 - sum(
        _compute_binomial_pmf(count, trials, probability) for count in range(min(hits, trials + 1))
    )
