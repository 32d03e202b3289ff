"""Confidence intervals for proportions, and the pass^k estimator."""

from collections import Counter
from collections.abc import Iterable
from math import comb, fsum, sqrt
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(hits: float, runs: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval for `hits` in `runs`. Both may be effective, fractional counts."""
    centre = (hits + Z_95**2 / 2) / (runs + Z_95**2)
    half_width = Z_95 * sqrt(hits * (runs - hits) / runs + Z_95**2 / 4) / (runs + Z_95**2)
    return (centre - half_width if hits else 0.0, centre + half_width if hits < runs else 1.0)


def compute_pass_k(scenarios: Iterable[tuple[int, int]], max_k: int = 10) -> dict[int, float]:
    """Return the mean probability that k trials all pass, given each scenario's (passes, trials).

    k ranges from 1 to `max_k` or the smallest trial count, whichever is lower.
    """
    scenario_counts = Counter(scenarios)
    last_k = min(max_k, min((trials for _, trials in scenario_counts), default=0))
    return {
        k: fsum(
            count * comb(passes, k) / comb(trials, k) for (passes, trials), count in scenario_counts.items()
        )
        / scenario_counts.total()
        for k in range(1, last_k + 1)
    }
