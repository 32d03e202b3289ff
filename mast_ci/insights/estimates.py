"""Confidence intervals that account for correlated trials of a scenario, and a shared significance test."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from math import erfc, fsum, sqrt
from statistics import fmean, stdev

from mast_ci.insights.observations import ObservedRun
from mast_ci.results.insights import LiftEstimate, MetricEstimate, RateEstimate
from mast_ci.stats.exact_test import Stratum, compute_exact_p_value
from mast_ci.stats.proportions import Z_95, compute_wilson_interval
from mast_ci.stats.student_t import compute_t_critical_value

FAMILYWISE_ALPHA = 0.05
"""The probability that one analysis reports any effect when there is none."""

_NORMAL_APPROXIMATION_MIN_VARIANCE = 100


def estimate_proportion(value: float, sample_size: float) -> MetricEstimate:
    """Return `value` with its Wilson interval for `sample_size` runs, which may be fractional."""
    low, high = compute_wilson_interval(value * sample_size, sample_size)
    return MetricEstimate(value=value, low=max(0.0, min(value, low)), high=min(1.0, max(value, high)))


def estimate_clustered_proportion(
    scenarios: Collection[tuple[float, float]], sample_size: float
) -> MetricEstimate:
    """Estimate a proportion from the weighted `(hits, runs)` of `scenarios`, treating each as a cluster.

    `sample_size` is the effective number of runs if all were independent.
    """
    total = fsum(runs for _, runs in scenarios)
    value, scenario_count = min(1.0, fsum(hits for hits, _ in scenarios) / total), len(scenarios)
    if scenario_count == 1:
        return estimate_proportion(value, sample_size)
    variance = (
        fsum((hits - value * runs) ** 2 for hits, runs in scenarios)
        / total**2
        * scenario_count
        / (scenario_count - 1)
    )
    variance *= (compute_t_critical_value(scenario_count - 1) / Z_95) ** 2
    observed_variance = max(1 / sample_size, variance / (value * (1 - value)) if 0 < value < 1 else 0)
    # With few informative scenarios the correlation is unknown, so assume nearly identical trials.
    informative_count = min(
        sum(hits > 0 for hits, _ in scenarios), sum(hits < runs for hits, runs in scenarios)
    )
    worst_case_variance = fsum(runs**2 for _, runs in scenarios) / total**2
    return estimate_proportion(
        value,
        max(
            1.0,
            1
            / (
                observed_variance
                + max(0.0, worst_case_variance - observed_variance) * 0.25**informative_count
            ),
        ),
    )


def build_rate(estimate: MetricEstimate, hits: int, runs: int) -> RateEstimate:
    return RateEstimate(**estimate.model_dump(), hits=hits, runs=runs)


def estimate_mode_rates(
    runs: Sequence[ObservedRun], modes: Iterable[str], *, is_assessed_only: bool = False
) -> dict[str, RateEstimate]:
    """Estimate the rate of each of `modes`, omitting modes for which none of `runs` is counted.

    With `is_assessed_only`, a run that the LLM judge skipped does not count as free of a mode.
    """
    run_counts = Counter(
        (run.assessed_modes if is_assessed_only else run.counted_modes, run.scenario) for run in runs
    )
    hits = Counter((mode, run.scenario) for run in runs for mode in run.findings)
    rates = {}
    for mode in modes:
        trials = Counter[str]()
        for (counted_modes, scenario), run_count in run_counts.items():
            if mode in counted_modes:
                trials[scenario] += run_count
        if sample_size := trials.total():
            scenarios = [(hits[mode, scenario], run_count) for scenario, run_count in trials.items()]
            rates[mode] = build_rate(
                estimate_clustered_proportion(scenarios, sample_size),
                sum(hit_count for hit_count, _ in scenarios),
                sample_size,
            )
    return rates


def compute_increase_p_value(tables: Iterable[Stratum]) -> float:
    """Return the one-sided p-value for a rate increase across the stratified `tables`.

    Uses the gate's exact test, or the faster normal approximation for a large sample whose result is far from
    any significance threshold.
    """
    table_counts = Counter(table for table in tables if table.runs_before and table.runs_after)
    excess = variance = 0.0
    for (hits_before, runs_before, hits_after, runs_after), table_count in table_counts.items():
        runs = runs_before + runs_after
        rate = (hits_before + hits_after) / runs
        excess += table_count * (hits_after - rate * runs_after)
        variance += table_count * rate * (1 - rate) * runs_before * runs_after / (runs - 1)
    if (
        variance > _NORMAL_APPROXIMATION_MIN_VARIANCE
        and not 1.5 < (z_score := (excess - 0.5) / sqrt(variance)) < 8
    ):
        return erfc(z_score / sqrt(2)) / 2
    return compute_exact_p_value(table_counts.elements())


def estimate_mean(values: Sequence[float]) -> MetricEstimate:
    """Return the mean of `values` with its t interval, which has zero width for a single value."""
    mean, sample_size = fmean(values), len(values)
    margin = (
        compute_t_critical_value(sample_size - 1) * stdev(values) / sqrt(sample_size)
        if sample_size > 1
        else 0.0
    )
    return MetricEstimate(value=mean, low=mean - margin, high=mean + margin)


def estimate_ratio(numerator: MetricEstimate, denominator: MetricEstimate) -> LiftEstimate:
    """Estimate `numerator / denominator`, with an interval by Donner and Zou's MOVER method."""
    high_inverse = _compute_ratio_lower_bound(denominator, numerator)
    return LiftEstimate(
        value=numerator.value / denominator.value if denominator.value else None,
        low=_compute_ratio_lower_bound(numerator, denominator),
        high=1 / high_inverse if high_inverse else None,
    )


def _compute_ratio_lower_bound(numerator: MetricEstimate, denominator: MetricEstimate) -> float:
    product = numerator.value * denominator.value
    constant, quadratic = (
        numerator.low * (2 * numerator.value - numerator.low),
        denominator.high * (2 * denominator.value - denominator.high),
    )
    return constant / (product + sqrt(max(0.0, product**2 - constant * quadratic))) if constant else 0.0
