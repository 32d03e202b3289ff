"""Bayesian screening for suspected regressions. It allocates runs, and is not used as evidence."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import exp, lgamma, log
from typing import NamedTuple

_SCENARIO_DROPS = (0.5, 0.75, 0.98)
"""The relative drops in pass rate under the hypothesis that one scenario regressed."""
_MAX_HISTORY_WEIGHT = 40
"""The maximum effective sample size of history, which allows for between-job variance."""
_STALE_HISTORY_PROBABILITY = 0.02
"""The prior probability that neither its history nor the suite predicts a scenario's pass rate."""
_MIN_CONCENTRATION = 1.5
_MAX_CONCENTRATION = 8.0
_MAX_EXPONENT = 300


class BetaPrior(NamedTuple):
    passes: float
    failures: float


class ScenarioEstimate(NamedTuple):
    base_pass_rate: float
    """The posterior mean of the base's pass rate."""
    bayes_factor: float
    """The Bayes factor of a regression of this scenario against no change."""


class DropEstimate(NamedTuple):
    """A normal approximation to the candidate's excess of failures over a reference, summed over a suite."""

    excess_failures: float
    expected_passes: float
    variance: float

    def compute_bayes_factor(self, drops: Sequence[float]) -> float:
        """Return the Bayes factor of one of the relative `drops` in every scenario against no change."""
        # The added unit of variance keeps constant outcomes from being conclusive.
        shifts = (drop * self.expected_passes for drop in drops)
        exponents = (shift * (self.excess_failures - shift / 2) / (self.variance + 1) for shift in shifts)
        return sum(exp(min(exponent, _MAX_EXPONENT)) for exponent in exponents) / len(drops)


def fit_suite_prior(samples: Iterable[tuple[int, int]]) -> BetaPrior:
    """Fit a beta distribution to the scenarios' (passes, failures), by the method of moments.

    A small suite gets a wide prior with a high mean. Both parameters are rounded, so that they cache well.
    """
    counts = [(passes, passes + failures) for passes, failures in samples if passes + failures]
    mean = (sum(passes / runs for passes, runs in counts) + 2.7) / (len(counts) + 3)
    repeated = [(passes, runs) for passes, runs in counts if runs > 1]
    # Two runs of one scenario differ with probability 2 * mean * (1 - mean) * c / (c + 1).
    discordance = sum(passes * (runs - passes) / (runs * (runs - 1)) for passes, runs in repeated)
    ratio = (discordance + 0.1) / (len(repeated) * mean * (1 - mean) + 0.15)
    concentration = max(_MIN_CONCENTRATION, ratio / max(1 - ratio, 1 / _MAX_CONCENTRATION))
    concentration, mean = min(_MAX_CONCENTRATION, round(2 * concentration) / 2), round(40 * mean) / 40
    return BetaPrior(concentration * max(mean, 0.025), concentration * (1 - mean) + 0.1)


@lru_cache(maxsize=65536)
def estimate_scenario(
    prior: BetaPrior,
    history_passes: int,
    history_failures: int,
    control_passes: int,
    control_failures: int,
    passes: int,
    failures: int,
) -> ScenarioEstimate:
    """Weigh the candidate's `passes` and `failures` against `prior`, updated with history and control."""
    scale = min(1.0, _MAX_HISTORY_WEIGHT / (history_passes + history_failures or 1))
    informed = (prior.passes + history_passes * scale, prior.failures + history_failures * scale)
    components = [
        (
            log(probability)
            + _compute_log_beta(a + control_passes, b + control_failures)
            - _compute_log_beta(a, b),
            a + control_passes,
            b + control_failures,
        )
        for probability, (a, b) in (
            (1 - _STALE_HISTORY_PROBABILITY, informed),
            (_STALE_HISTORY_PROBABILITY, (0.6, 0.6)),
        )
    ]
    log_likelihoods = [
        _add_log_probabilities(
            *[
                weight
                + _compute_log_beta(a * (1 - drop) + passes, b + a * drop + failures)
                - _compute_log_beta(a * (1 - drop), b + a * drop)
                for weight, a, b in components
            ]
        )
        for drop in (0, *_SCENARIO_DROPS)
    ]
    total = _add_log_probabilities(components[0][0], components[1][0])
    base_pass_rate = sum([exp(weight - total) * a / (a + b) for weight, a, b in components])
    ratios = [exp(min(value - log_likelihoods[0], _MAX_EXPONENT)) for value in log_likelihoods[1:]]
    # Weight by the base's pass rate: if that is near zero, no sample size could rule out a drop.
    return ScenarioEstimate(base_pass_rate, base_pass_rate * sum(ratios) / len(ratios))


def _compute_log_beta(a: float, b: float) -> float:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def _add_log_probabilities(first: float, second: float) -> float:
    return max(first, second) + log(1 + exp(-abs(first - second)))
