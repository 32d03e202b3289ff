"""Summarizes each system's failures: modes per failure, category proportions and co-occurring modes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from math import comb, exp, fsum, log, sqrt

from mast_ci.insights.estimates import FAMILYWISE_ALPHA, compute_increase_p_value
from mast_ci.insights.observations import ObservedRun, group_by
from mast_ci.results.insights import FailureSignature, ModePair
from mast_ci.stats.exact_test import Stratum, compute_log_binomial
from mast_ci.taxonomy import CATEGORIES, Mode

MAX_PAIRS = 6
MAX_PAIRED_MODES = 30
"""Only the most frequent modes are paired, because the number of custom modes is unbounded."""


def compute_signatures(
    runs: Sequence[ObservedRun], systems: Sequence[str], modes: Mapping[str, Mode]
) -> list[FailureSignature]:
    failures = [run for run in runs if run.is_failure and run.assessed_modes]
    if not failures:
        return []
    by_system = group_by(failures, lambda run: run.system) if len(systems) > 1 else {}
    system_signatures = [
        _build_signature(name, by_system[name], modes) for name in systems if name in by_system
    ]
    return [_build_signature(None, failures, modes), *system_signatures]


def _build_signature(
    system: str | None, failures: Sequence[ObservedRun], modes: Mapping[str, Mode]
) -> FailureSignature:
    mode_counts = Counter(mode for run in failures for mode in run.findings)
    categories = {
        category: sum(count for mode, count in mode_counts.items() if modes[mode].category == category)
        for category in CATEGORIES
    }
    total = sum(categories.values())
    return FailureSignature(
        system=system,
        failures=len(failures),
        unexplained=sum(not run.findings for run in failures),
        density=mode_counts.total() / len(failures),
        categories={category: count / total for category, count in categories.items()} if total else {},
        modes=dict(sorted(mode_counts.items())),
        pairs=_find_mode_pairs(failures, mode_counts),
    )


def _find_mode_pairs(failures: Sequence[ObservedRun], mode_counts: Counter[str]) -> list[ModePair]:
    """Return the mode pairs that co-occur more than once, ranked by their excess over independence."""
    frequent_modes = {mode for mode, _ in mode_counts.most_common(MAX_PAIRED_MODES)}
    pair_counts = Counter(
        pair
        for run in failures
        for pair in combinations(sorted(frequent_modes.intersection(run.findings)), 2)
    )
    expected = {
        (first, second): mode_counts[first] * mode_counts[second] / len(failures)
        for first, second in pair_counts
    }
    candidates = [pair for pair, count in pair_counts.items() if count > 1 and count >= expected[pair]]
    candidates.sort(
        key=lambda pair: (
            (expected[pair] - pair_counts[pair]) / sqrt(expected[pair]),
            -pair_counts[pair],
            pair,
        )
    )
    alpha = FAMILYWISE_ALPHA / max(1, comb(len(frequent_modes), 2))
    return [_build_mode_pair(*pair, failures, expected[pair], alpha) for pair in candidates[:MAX_PAIRS]]


def _build_mode_pair(
    first: str, second: str, failures: Sequence[ObservedRun], expected: float, alpha: float
) -> ModePair:
    shared_failures = [run for run in failures if first in run.findings and second in run.findings]
    order_counts, net_orders = Counter[int](), Counter[str]()
    for run in shared_failures:
        first_step, second_step = run.findings[first].step, run.findings[second].step
        if first_step and second_step and first_step != second_step:
            order_counts[sign := 1 if first_step < second_step else -1] += 1
            net_orders[run.scenario] += sign
    direction = 1 if order_counts[1] >= order_counts[-1] else -1
    agreements = [net_order * direction > 0 for net_order in net_orders.values() if net_order]
    return ModePair(
        first=first if direction > 0 else second,
        second=second if direction > 0 else first,
        together=len(shared_failures),
        expected=expected,
        related=_compute_cooccurrence_p_value(first, second, failures) <= alpha,
        in_order=order_counts[direction],
        out_of_order=order_counts[-direction],
        ordered=2 * _compute_sign_test_p_value(sum(agreements), len(agreements))
        <= FAMILYWISE_ALPHA / MAX_PAIRS,
    )


def _compute_cooccurrence_p_value(first: str, second: str, failures: Sequence[ObservedRun]) -> float:
    """Test whether modes `first` and `second` co-occur more often than independent modes would.

    Uses the latest failure of each scenario that was assessed for both, stratified by system and judge.
    """
    latest = {
        run.scenario: run for run in failures if first in run.assessed_modes and second in run.assessed_modes
    }
    tables = []
    for runs in group_by(latest.values(), lambda run: (run.system, run.judge)).values():
        cell_counts = Counter((first in run.findings, second in run.findings) for run in runs)
        second_only, both = cell_counts[False, True], cell_counts[True, True]
        tables.append(
            Stratum(
                second_only, second_only + cell_counts[False, False], both, both + cell_counts[True, False]
            )
        )
    return compute_increase_p_value(tables)


def _compute_sign_test_p_value(success_count: int, scenario_count: int) -> float:
    """Return the one-sided sign-test p-value for `success_count` of `scenario_count` scenarios."""
    return fsum(
        exp(compute_log_binomial(scenario_count, k) - scenario_count * log(2))
        for k in range(success_count, scenario_count + 1)
    )
