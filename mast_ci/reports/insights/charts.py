"""Computes chart coordinates as percentages, so that text keeps its size at any viewport width."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import log
from statistics import median

from mast_ci.results.insights import TrendSeries
from mast_ci.stats.proportions import compute_wilson_interval

_LIFT_RANGE = (1 / 8, 32)
_AXIS_MAXIMA = (0.04, 0.1, 0.2, 0.4, 0.6, 1.0)


@dataclass(frozen=True)
class ChartPoint:
    index: int
    x: float
    y: float


@dataclass(frozen=True)
class ChartLine:
    axis_max: float
    points: list[ChartPoint]
    band: str = ""
    """The polygon vertices of the confidence band."""

    @property
    def polyline(self) -> str:
        return " ".join(f"{point.x},{point.y}" for point in self.points)


def compute_lift_x(lift: float | None) -> float:
    """Return the x coordinate of `lift` on a logarithmic axis. None, for unbounded, maps to the right end."""
    low, high = _LIFT_RANGE
    return round(100 * log(min(max(high if lift is None else lift, low), high) / low) / log(high / low), 1)


def choose_axis_max(max_value: float) -> float:
    return next((candidate for candidate in _AXIS_MAXIMA if max_value <= candidate), 1.0)


def compute_x(index: float, point_count: int) -> float:
    """Return the x coordinate of the centre of column `index`, out of `point_count` columns."""
    return round(100 * (index + 0.5) / point_count, 2)


def compute_y(value: float, axis_max: float) -> float:
    return round(100 * (1 - min(1.0, value / axis_max)), 1)


def build_trend_line(series: TrendSeries) -> ChartLine:
    samples = [(index, hits, runs) for index, (hits, runs) in enumerate(series.counts) if runs]
    point_count = len(series.counts)
    bounds = [
        (compute_x(index, point_count), *compute_wilson_interval(hits, runs)) for index, hits, runs in samples
    ]
    max_value = max(median(high for *_, high in bounds) * 1.5, *(hits / runs for _, hits, runs in samples))
    axis_max = choose_axis_max(max_value) if series.mode else 1.0
    vertices = [(x, high) for x, _, high in bounds] + [(x, low) for x, low, _ in reversed(bounds)]
    return ChartLine(
        axis_max,
        [
            ChartPoint(index, compute_x(index, point_count), compute_y(hits / runs, axis_max))
            for index, hits, runs in samples
        ],
        " ".join(f"{x},{compute_y(value, axis_max)}" for x, value in vertices),
    )


def build_pass_k_line(probabilities: Mapping[int, float], point_count: int) -> ChartLine:
    return ChartLine(
        1.0,
        [
            ChartPoint(k, compute_x(k - 1, point_count), compute_y(probability, 1.0))
            for k, probability in probabilities.items()
        ],
    )


TEMPLATE_FUNCTIONS = {
    function.__name__: function
    for function in (
        compute_lift_x,
        choose_axis_max,
        compute_x,
        compute_y,
        build_trend_line,
        build_pass_k_line,
    )
}
"""Passed to templates instead of this module, whose imports a custom template could otherwise access."""
