"""Exact tests: a stratified one-sided test for an increased rate, and a test for consecutive failures."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from math import exp, fsum, lgamma, log
from operator import mul
from typing import NamedTuple

_MIN_PROBABILITY = 1e-30
"""Smaller probabilities are dropped, so a distribution's length scales with its standard deviation."""


_MAX_CONSECUTIVE_FAILURES = 10**9


class Stratum(NamedTuple):
    """One 2x2 table: the hit and run counts before and after a change."""

    hits_before: int
    runs_before: int
    hits_after: int
    runs_after: int


class _DiscreteDistribution(NamedTuple):
    min_value: int
    probabilities: list[float]


def compute_exact_p_value(strata: Iterable[Stratum]) -> float:
    """Return the one-sided p-value of `hits_after`, conditional on the margins of each stratum.

    With one stratum this is Fisher's exact test. A result below 1e-20 is not accurate beyond that bound.
    """
    observed, margins = 0, Counter[tuple[int, int, int]]()
    for hits_before, runs_before, hits_after, runs_after in strata:
        observed += hits_after
        margins[hits_before + hits_after, runs_before, runs_after] += 1
    distributions = [
        _compute_convolution_power(_build_hypergeometric(*margin), count)
        for margin, count in sorted(margins.items())
    ]
    while len(distributions) > 1:
        distributions = [
            *map(_convolve_distributions, distributions[::2], distributions[1::2], strict=False),
            *distributions[len(distributions) // 2 * 2 :],
        ]
    if not distributions or observed <= distributions[0].min_value:
        return 1.0
    return min(1.0, fsum(distributions[0].probabilities[observed - distributions[0].min_value :]))


def compute_log_binomial(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _build_hypergeometric(hits: int, runs_before: int, runs_after: int) -> _DiscreteDistribution:
    support = range(max(0, hits - runs_before), min(hits, runs_after) + 1)
    log_total = compute_log_binomial(runs_before + runs_after, hits)
    probabilities = [
        exp(compute_log_binomial(runs_after, k) + compute_log_binomial(runs_before, hits - k) - log_total)
        for k in support
    ]
    return _trim_tails(support.start, probabilities)


def _trim_tails(min_value: int, probabilities: list[float]) -> _DiscreteDistribution:
    indices = [index for index, probability in enumerate(probabilities) if probability > _MIN_PROBABILITY]
    return _DiscreteDistribution(min_value + indices[0], probabilities[indices[0] : indices[-1] + 1])


def _convolve_distributions(
    first: _DiscreteDistribution, second: _DiscreteDistribution
) -> _DiscreteDistribution:
    short, long = sorted((first.probabilities, second.probabilities), key=len)
    padding = [0.0] * (len(short) - 1)
    padded, reversed_short = padding + long + padding, short[::-1]
    probabilities = [
        sum(map(mul, reversed_short, padded[start : start + len(short)], strict=True))
        for start in range(len(long) + len(padding))
    ]
    return _trim_tails(first.min_value + second.min_value, probabilities)


def _compute_convolution_power(distribution: _DiscreteDistribution, exponent: int) -> _DiscreteDistribution:
    if exponent == 1:
        return distribution
    half = _compute_convolution_power(distribution, exponent // 2)
    doubled = _convolve_distributions(half, half)
    return _convolve_distributions(doubled, distribution) if exponent % 2 else doubled


def compute_consecutive_failure_probability(passes: int, trials: int, consecutive_failures: int) -> float:
    """Bound the null probability of `passes` in `trials`, followed by `consecutive_failures`.

    The bound is the maximum over p of C(trials, passes) p^passes (1-p)^failures. It covers the baseline
    sample and the failures jointly, so selecting a scenario by its first trials introduces no bias.
    """
    failures = trials - passes + consecutive_failures
    return exp(
        compute_log_binomial(trials, passes)
        + sum(n * log(n / (passes + failures)) for n in (passes, failures) if n)
    )


@cache
def count_required_consecutive_failures(passes: int, trials: int, alpha: float) -> int:
    """Return how many consecutive failures are significant at `alpha`, given `passes` in `trials`."""
    # Every value of `passes` can give a false positive, so alpha is split among them: 3/4, 3/16, 3/64, …
    allocated_alpha = alpha * 0.75 * 0.25 ** (trials - passes)
    return bisect_left(
        range(_MAX_CONSECUTIVE_FAILURES),
        True,
        key=lambda consecutive_failures: (
            compute_consecutive_failure_probability(passes, trials, consecutive_failures) <= allocated_alpha
        ),
    )


@lru_cache(maxsize=4096)
def compute_fisher_p_value(stratum: Stratum) -> float:
    """Return `compute_exact_p_value` of one `stratum`."""
    return compute_exact_p_value([stratum])
