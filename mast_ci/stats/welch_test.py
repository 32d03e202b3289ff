"""Welch's t-test for an increase in a mean, such as token usage, beyond an allowed fraction."""

from collections.abc import Sequence
from math import fsum, sqrt
from statistics import fmean, variance

from mast_ci.stats.student_t import compute_t_tail

type ScenarioSamples = tuple[Sequence[float], Sequence[float]]
"""One scenario's (baseline values, candidate values)."""

_MIN_DEGREES_OF_FREEDOM = 4
"""With fewer degrees of freedom, the variance could be severely underestimated."""
_PRIOR_RELATIVE_DEVIATION = 0.25
"""The prior coefficient of variation of one run. Its weight decreases with the sample size."""
_MAX_DEGREES_OF_FREEDOM = 200


def compute_mean_increase_p_value(
    scenarios: Sequence[ScenarioSamples], allowed_increase: float, job_levels: Sequence[float] = ()
) -> float:
    """Return the p-value that the sum of the scenario means rose by more than `allowed_increase`.

    `job_levels` are the relative means of previous jobs, and estimate the between-job variance.
    """
    bound = 1 + allowed_increase
    excess = [fmean(after) - bound * fmean(before) for before, after in scenarios]
    components: list[tuple[float, int]] = []
    singleton_differences = []
    for (before, after), difference in zip(scenarios, excess, strict=True):
        samples = [values for values in ([bound * value for value in before], after) if len(values) > 1]
        # A sample of size 1 is assumed to have the other sample's variance.
        components += [
            (variance(sample) * (1 / len(sample) + (len(samples) == 1)), len(sample) - 1)
            for sample in samples
        ]
        if not samples:
            singleton_differences.append(difference)
    if singleton_differences:
        components.append(
            (len(singleton_differences) * variance(singleton_differences), len(singleton_differences) - 1)
            if singleton_differences[1:]
            else (singleton_differences[0] ** 2, 1)
        )
    if (degrees_of_freedom := sum(degrees for _, degrees in components)) < _MIN_DEGREES_OF_FREEDOM or fsum(
        excess
    ) <= 0:
        return 1.0
    total = fsum(fmean(before) for before, _ in scenarios)
    run_count = sum(len(before) + len(after) for before, after in scenarios)
    components.append(
        ((_PRIOR_RELATIVE_DEVIATION * total / len(scenarios)) ** 2 / run_count, degrees_of_freedom)
    )
    if len(job_levels) > 2:
        components.append((variance(job_levels) * (bound * total) ** 2, len(job_levels) - 1))
    if not (total_variance := fsum(component for component, _ in components)):
        return 0.0
    effective_degrees = 1 / fsum(
        (component / total_variance) ** 2 / degrees for component, degrees in components
    )
    return compute_t_tail(
        fsum(excess) / sqrt(total_variance), min(_MAX_DEGREES_OF_FREEDOM, max(1, round(effective_degrees)))
    )
