"""Precision, recall, F1 and Cohen's kappa, with bootstrap intervals."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import NamedTuple

BOOTSTRAP_SAMPLE_COUNT = 2000


class ConfusionMatrix(NamedTuple):
    """A binary confusion matrix. Each metric is None when its denominator is zero."""

    true_positives: float = 0
    false_positives: float = 0
    false_negatives: float = 0
    true_negatives: float = 0

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[bool, bool]]) -> ConfusionMatrix:
        """Count `pairs` of (labelled, predicted) values."""
        counts = Counter(pairs)
        return cls(counts[True, True], counts[False, True], counts[True, False], counts[False, False])

    @classmethod
    def sum_matrices(cls, matrices: Iterable[Sequence[float]]) -> ConfusionMatrix:
        return cls(*map(sum, zip(*matrices, strict=True)))

    @property
    def actual_positives(self) -> float:
        return self.true_positives + self.false_negatives

    @property
    def predicted_positives(self) -> float:
        return self.true_positives + self.false_positives

    def compute_precision(self) -> float | None:
        return _divide_or_none(self.true_positives, self.predicted_positives)

    def compute_recall(self) -> float | None:
        return _divide_or_none(self.true_positives, self.actual_positives)

    def compute_f1(self) -> float | None:
        return _divide_or_none(2 * self.true_positives, self.actual_positives + self.predicted_positives)

    def compute_kappa(self) -> float | None:
        total = sum(self)
        expected_disagreement = self.actual_positives * (
            total - self.predicted_positives
        ) + self.predicted_positives * (total - self.actual_positives)
        return _divide_or_none(
            2 * (self.true_positives * self.true_negatives - self.false_positives * self.false_negatives),
            expected_disagreement,
        )


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


@dataclass(frozen=True)
class BootstrapEstimate:
    value: float
    low: float
    high: float
    """The upper bound of the 95% interval."""


class BayesianBootstrap:
    """A Bayesian bootstrap that resamples runs, because the modes of one run are not independent.

    The Jeffreys prior adds 0.5 to each cell, so a small perfect sample does not give a zero-width interval.
    """

    def __init__(self, runs: Iterable[ConfusionMatrix]) -> None:
        run_counts = Counter(runs)
        self.observed = ConfusionMatrix.sum_matrices(
            [count * cell for cell in matrix] for matrix, count in run_counts.items()
        )
        self._samples = _draw_samples(tuple(sorted(run_counts.items())), BOOTSTRAP_SAMPLE_COUNT)

    def estimate_metric(self, metric: Callable[[ConfusionMatrix], float | None]) -> BootstrapEstimate | None:
        value = metric(self.observed)
        if value is None:
            return None
        sampled_values = sorted(metric(sample) or 0.0 for sample in self._samples)
        tail_size = BOOTSTRAP_SAMPLE_COUNT // 40
        return BootstrapEstimate(
            value=value,
            low=min(value, sampled_values[tail_size]),
            high=max(value, sampled_values[-1 - tail_size]),
        )


@lru_cache(maxsize=8)
def _draw_samples(
    run_counts: tuple[tuple[ConfusionMatrix, int], ...], sample_count: int
) -> list[ConfusionMatrix]:
    """Draw `sample_count` reweighted confusion matrices.

    Runs with equal matrices share one weight, so the cost does not grow with the number of runs.
    """
    gamma = Random(0).gammavariate
    cells = [[gamma(0.5, 1) for _ in range(sample_count)] for _ in ConfusionMatrix._fields]
    for matrix, run_count in run_counts:
        weights = [gamma(run_count, 1) for _ in range(sample_count)]
        for index, cell_value in enumerate(matrix):
            if cell_value:
                cells[index] = [
                    subtotal + cell_value * weight
                    for subtotal, weight in zip(cells[index], weights, strict=True)
                ]
    return list(map(ConfusionMatrix, *cells, strict=True))


def estimate_proportion(hits: Iterable[bool]) -> BootstrapEstimate | None:
    """Estimate the proportion of true values in `hits`. Return None if it is empty."""
    return BayesianBootstrap(ConfusionMatrix.from_pairs([(True, hit)]) for hit in hits).estimate_metric(
        ConfusionMatrix.compute_recall
    )


def find_best_constant_prediction(
    matrices_by_mode: dict[str, ConfusionMatrix],
) -> tuple[list[str], float | None]:
    """Return the set of modes with the highest micro F1 when predicted for every run, and that F1."""
    labelled_modes = [mode for mode, counts in matrices_by_mode.items() if counts.actual_positives]
    modes_by_frequency = sorted(
        labelled_modes,
        key=lambda mode: -matrices_by_mode[mode].actual_positives / sum(matrices_by_mode[mode]),
    )
    label_count = sum(counts.actual_positives for counts in matrices_by_mode.values())

    def compute_f1(modes: list[str]) -> float:
        true_positives = sum(matrices_by_mode[mode].actual_positives for mode in modes)
        return 2 * true_positives / (label_count + sum(sum(matrices_by_mode[mode]) for mode in modes))

    best_modes = max(
        (modes_by_frequency[: end + 1] for end in range(len(modes_by_frequency))), key=compute_f1, default=[]
    )
    return sorted(best_modes), compute_f1(best_modes) if best_modes else None
