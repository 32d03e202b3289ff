"""Student's t distribution, for any positive number of degrees of freedom."""

from functools import lru_cache
from math import exp, lgamma, log, log1p

_TOLERANCE = 1e-14
_MAX_ITERATIONS = 1000


def compute_t_tail(t_statistic: float, degrees_of_freedom: float) -> float:
    """Return the upper tail probability P(T > `t_statistic`)."""
    ratio = t_statistic * t_statistic / degrees_of_freedom
    tail = _compute_incomplete_beta(1 / (1 + ratio), degrees_of_freedom / 2, 0.5) / 2
    return tail if t_statistic >= 0 else 1 - tail


@lru_cache(maxsize=1024)
def compute_t_critical_value(degrees_of_freedom: float) -> float:
    """Return the critical value of a two-sided 95% interval, found by bisection."""
    low, high = 0.0, 2.0
    while compute_t_tail(high, degrees_of_freedom) > 0.025:
        low, high = high, 2 * high
    while high - low > _TOLERANCE * high:
        middle = (low + high) / 2
        low, high = (middle, high) if compute_t_tail(middle, degrees_of_freedom) > 0.025 else (low, middle)
    return high


def _compute_incomplete_beta(x: float, a: float, b: float) -> float:
    """Return the regularized incomplete beta function I_x(a, b), by Lentz's continued fraction method."""
    if x <= 0 or x >= 1:
        return float(x >= 1)
    if x > (a + 1) / (a + b + 2):
        # The continued fraction converges slowly above this point, so use the symmetry relation.
        return 1 - _compute_incomplete_beta(1 - x, b, a)
    numerator_ratio, denominator_ratio = 1.0, 1 / (1 - (a + b) * x / (a + 1))
    fraction = denominator_ratio
    for m in range(1, _MAX_ITERATIONS):
        even_term = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd_term = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even_term, odd_term):
            numerator_ratio = 1 + term / numerator_ratio
            denominator_ratio = 1 / (1 + term * denominator_ratio)
            fraction *= numerator_ratio * denominator_ratio
        if abs(numerator_ratio * denominator_ratio - 1) < _TOLERANCE:
            break
    return exp(lgamma(a + b) - lgamma(a) - lgamma(b) + a * log(x) + b * log1p(-x)) * fraction / a
