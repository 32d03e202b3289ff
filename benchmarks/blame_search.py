"""Measures the accuracy and run count of the hunk search: python -m benchmarks.blame_search

Runs the real search against a simulated agent with seeded randomness.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from math import ceil
from statistics import median, quantiles

from mast_ci.results.comparison import MAX_EXTRA_RUNS
from mast_ci.stats.hunk_search import HunkSearch, PassFailCounts, ProbePlan, ProbeResults, RevertedHunks
from mast_ci.stats.significance import compute_e_value

SEARCH_COUNT = 500


@dataclass(frozen=True)
class SimulatedRegression:
    name: str
    cause_count: int = 1
    is_triggered: Callable[[list[bool]], bool] = all
    """Given whether each causal hunk is applied, returns whether the regression occurs."""
    base_pass_rate: float = 0.95
    regressed_pass_rate: float = 0.10
    dependent_pair_count: int = 0
    """The number of pairs of unrelated hunks that are runnable only together."""


REGRESSIONS = (
    SimulatedRegression("One hunk, 95% to 10%"),
    SimulatedRegression("One hunk, 100% to 0%", base_pass_rate=1, regressed_pass_rate=0),
    SimulatedRegression("One hunk, 90% to 50%", base_pass_rate=0.9, regressed_pass_rate=0.5),
    SimulatedRegression("One hunk, and two pairs that only start together", dependent_pair_count=2),
    SimulatedRegression("Two hunks that break it together", cause_count=2),
    SimulatedRegression("Two hunks that each break it", cause_count=2, is_triggered=any),
)


@dataclass(frozen=True)
class SearchMetrics:
    correct_rate: float
    incorrect_rate: float
    """The fraction of searches that blamed an unrelated hunk."""
    coverage_rate: float
    """The fraction of searches that blamed or listed the file of every causal hunk."""
    run_counts: list[int]
    round_counts: list[int]


def measure_search(
    regression: SimulatedRegression, search_count: int = SEARCH_COUNT, jobs: int = 1, checkout_count: int = 1
) -> SearchMetrics:
    correct, incorrect, covered, run_counts, round_counts = zip(
        *(_simulate_search(regression, seed, jobs, checkout_count) for seed in range(search_count)),
        strict=True,
    )
    return SearchMetrics(
        sum(correct) / search_count,
        sum(incorrect) / search_count,
        sum(covered) / search_count,
        list(run_counts),
        list(round_counts),
    )


def _simulate_search(
    regression: SimulatedRegression, seed: int, jobs: int, checkout_count: int
) -> tuple[bool, bool, bool, int, int]:
    rng = random.Random(f"{regression.name} {seed}")
    hunk_count = rng.randint(5, 50)
    files = sorted(rng.randrange(max(2, hunk_count // 3)) for _ in range(hunk_count))
    sampled_hunks = rng.sample(
        range(hunk_count), regression.cause_count + 2 * regression.dependent_pair_count
    )
    causes, dependent_hunks = sampled_hunks[: regression.cause_count], sampled_hunks[regression.cause_count :]

    def run_trials(reverted: RevertedHunks, count: int) -> Sequence[bool | None]:
        if any(
            (first in reverted) != (second in reverted)
            for first, second in zip(dependent_hunks[::2], dependent_hunks[1::2], strict=True)
        ):
            return [None] * count
        rate = (
            regression.regressed_pass_rate
            if regression.is_triggered([hunk not in reverted for hunk in causes])
            else regression.base_pass_rate
        )
        return [rng.random() < rate for _ in range(count)]

    round_counts = []

    def run_round(plan: ProbePlan) -> ProbeResults:
        batches = batched(plan.values(), checkout_count, strict=False)
        round_counts.extend(ceil(sum(batch) / jobs) for batch in batches)
        return {reverted: run_trials(reverted, count) for reverted, count in plan.items()}

    control_counts, candidate_counts = _simulate_detection(regression, rng)
    result = HunkSearch(
        files,
        run_round,
        control_counts,
        candidate_counts,
        MAX_EXTRA_RUNS - control_counts.run_count - candidate_counts.run_count,
        jobs,
        checkout_count,
    ).find_cause()
    blamed = {confirmed.hunk_index for confirmed in result.confirmed_hunks}
    covered = {files[hunk] for hunk in causes} <= {files[hunk] for hunk in result.suspect_indices}
    return (
        bool(blamed) and blamed <= set(causes),
        not blamed <= set(causes),
        covered,
        result.run_count,
        sum(round_counts),
    )


def _simulate_detection(
    regression: SimulatedRegression, rng: random.Random
) -> tuple[PassFailCounts, PassFailCounts]:
    """Simulate the pairs that detect the regression, which give the search its initial counts."""
    control_counts, candidate_counts, candidate_only, control_only = PassFailCounts(), PassFailCounts(), 0, 0
    while compute_e_value(candidate_only, control_only) < 20:
        control_passed, candidate_passed = (
            rng.random() < regression.base_pass_rate,
            rng.random() < regression.regressed_pass_rate,
        )
        control_counts, candidate_counts = (
            control_counts + PassFailCounts(control_passed, not control_passed),
            candidate_counts + PassFailCounts(candidate_passed, not candidate_passed),
        )
        candidate_only, control_only = (
            candidate_only + (control_passed > candidate_passed),
            control_only + (control_passed < candidate_passed),
        )
    return control_counts, candidate_counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--checkouts", type=int, default=1)
    parser.add_argument("--searches", type=int, default=SEARCH_COUNT)
    arguments = parser.parse_args()
    print("| The break | Right | Wrong | Files listed | Median runs | 90th percentile | Median rounds |")
    print("|---|---|---|---|---|---|---|")
    for regression in REGRESSIONS:
        metrics = measure_search(regression, arguments.searches, arguments.jobs, arguments.checkouts)
        rates = f"{metrics.correct_rate:.1%} | {metrics.incorrect_rate:.1%} | {metrics.coverage_rate:.1%}"
        run_counts = f"{median(metrics.run_counts):.0f} | {quantiles(metrics.run_counts, n=10)[-1]:.0f}"
        print(f"| {regression.name} | {rates} | {run_counts} | {median(metrics.round_counts):.0f} |")


if __name__ == "__main__":
    main()
