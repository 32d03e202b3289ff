"""Compares systems on the scenarios that they have in common."""

from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean

from mast_ci.insights.estimates import (
    FAMILYWISE_ALPHA,
    build_rate,
    estimate_clustered_proportion,
    estimate_mean,
    estimate_mode_rates,
)
from mast_ci.insights.observations import ObservedRun, get_observed_modes, group_by
from mast_ci.results.insights import MetricEstimate, SystemComparison, SystemMetrics
from mast_ci.stats.exact_test import Stratum
from mast_ci.stats.power import compute_difference_interval
from mast_ci.stats.proportions import Z_95, compute_pass_k
from mast_ci.wording import format_count, format_names

type _RunsByScenario = dict[str, list[ObservedRun]]
"""The runs of one system, keyed by scenario."""


def compare_systems(runs: Sequence[ObservedRun], systems: Sequence[str]) -> SystemComparison | None:
    """Compare each of `systems` with the first. Return None if fewer than two share a scenario."""
    all_runs_by_system = group_by((run for run in runs if run.has_outcome), lambda run: run.system)
    runs_by_system = {
        name: _select_latest_runs(all_runs_by_system[name]) for name in systems if name in all_runs_by_system
    }
    names, shared_scenarios = _select_comparable_systems(runs_by_system)
    if len(names) < 2:
        return None
    selected_runs = {
        name: [runs_by_system[name][scenario] for scenario in shared_scenarios] for name in names
    }
    compared_runs = [run for scenarios in selected_runs.values() for trials in scenarios for run in trials]
    modes, reference = get_observed_modes(compared_runs), selected_runs[names[0]]
    correction_factor = NormalDist().inv_cdf(1 - FAMILYWISE_ALPHA / 2 / (len(names) - 1)) / Z_95
    return SystemComparison(
        scenarios=len(shared_scenarios),
        notes=_build_notes(runs_by_system, names, shared_scenarios, compared_runs, all_runs_by_system),
        systems=[
            _compute_system_metrics(name, selected_runs[name], reference, modes, correction_factor)
            for name in names
        ],
    )


def _select_latest_runs(runs: Sequence[ObservedRun]) -> _RunsByScenario:
    """Return each scenario's runs at the latest commit and fingerprint at which it ran."""
    return {
        scenario: [
            run
            for run in trials
            if (run.batch.commit, run.scenario_fingerprint)
            == (trials[-1].batch.commit, trials[-1].scenario_fingerprint)
        ]
        for scenario, trials in group_by(runs, lambda run: run.scenario).items()
    }


def _select_comparable_systems(runs_by_system: dict[str, _RunsByScenario]) -> tuple[list[str], list[str]]:
    """Return the systems to compare and their shared scenarios.

    All systems are selected if they share a scenario. Otherwise the subset with the most comparisons is.
    """
    candidates = []
    for reference_name in runs_by_system:
        names, shared_scenarios = _intersect_scenarios(reference_name, runs_by_system)
        if len(names) == len(runs_by_system):
            return names, shared_scenarios
        candidates.append((names, shared_scenarios))
    return max(
        candidates, key=lambda candidate: (len(candidate[0]) - 1) * len(candidate[1]), default=([], [])
    )


def _intersect_scenarios(
    reference_name: str, runs_by_system: dict[str, _RunsByScenario]
) -> tuple[list[str], list[str]]:
    names, fingerprints = (
        [reference_name],
        {
            scenario: trials[0].scenario_fingerprint
            for scenario, trials in runs_by_system[reference_name].items()
        },
    )
    for name, other_runs in runs_by_system.items():
        common = {
            scenario: fingerprints[scenario] or other_runs[scenario][0].scenario_fingerprint
            for scenario in fingerprints.keys() & other_runs.keys()
            if not fingerprints[scenario]
            or other_runs[scenario][0].scenario_fingerprint in (None, fingerprints[scenario])
        }
        if common and name != reference_name:
            names, fingerprints = [*names, name], common
    return names, sorted(fingerprints)


def _build_notes(
    runs_by_system: dict[str, _RunsByScenario],
    names: Sequence[str],
    shared_scenarios: Sequence[str],
    compared_runs: Sequence[ObservedRun],
    all_runs_by_system: dict[str, list[ObservedRun]],
) -> list[str]:
    notes = []
    if excluded_count := len({scenario for name in names for scenario in runs_by_system[name]}) - len(
        shared_scenarios
    ):
        notes.append(f"Excluded: {format_count(excluded_count, 'scenario')} not common to all systems.")
    if excluded_systems := [name for name in runs_by_system if name not in names]:
        notes.append(f"Excluded because they share no scenario: {format_names(excluded_systems)}.")
    if any(len({run.batch.commit for run in all_runs_by_system[name]}) > 1 for name in names):
        notes.append("Each system is compared at its latest commit.")
    if len({run.batch.judge_key for run in compared_runs}) > 1:
        notes.append("The systems had different judges, so compare their outcomes and not their modes.")
    return notes


def _compute_system_metrics(
    name: str,
    scenarios: Sequence[list[ObservedRun]],
    reference: Sequence[list[ObservedRun]],
    modes: Sequence[str],
    correction_factor: float,
) -> SystemMetrics:
    """Compute one system's metrics. `correction_factor` widens intervals for multiple comparisons."""
    counts = [_count_passes(trials) for trials in scenarios]
    runs = [run for trials in scenarios for run in trials]
    effective_sample_size = len(counts) ** 2 / sum(1 / trials for _, trials in counts)
    rate = estimate_clustered_proportion(
        [(passes / trials, 1) for passes, trials in counts], effective_sample_size
    )
    difference = (
        None
        if scenarios is reference
        else _estimate_difference([_count_passes(trials) for trials in reference], counts)
    )
    return SystemMetrics(
        system=name,
        pass_rate=build_rate(rate, sum(passes for passes, _ in counts), len(runs)),
        difference=difference,
        differs=difference is not None and _is_significant(difference, correction_factor),
        pass_k=compute_pass_k(counts),
        tokens=_estimate_cost(scenarios, lambda run: run.tokens),
        seconds=_estimate_cost(scenarios, lambda run: run.seconds),
        modes=estimate_mode_rates(runs, modes),
    )


def _count_passes(trials: Sequence[ObservedRun]) -> tuple[int, int]:
    return sum(run.outcome == "passed" for run in trials), len(trials)


def _estimate_difference(
    reference_counts: Sequence[tuple[int, int]], system_counts: Sequence[tuple[int, int]]
) -> MetricEstimate:
    """Estimate the pass-rate difference, paired by scenario, and at least as wide as trial noise implies."""
    tables = [
        Stratum(*reference, *system)
        for reference, system in zip(reference_counts, system_counts, strict=True)
    ]
    paired = estimate_mean(
        [table.hits_after / table.runs_after - table.hits_before / table.runs_before for table in tables]
    )
    low, high = compute_difference_interval(tables)
    return MetricEstimate(
        value=paired.value, low=max(-1, min(low, paired.low)), high=min(1, max(high, paired.high))
    )


def _is_significant(estimate: MetricEstimate, correction_factor: float) -> bool:
    inner_bound = estimate.low if estimate.value > 0 else estimate.high
    return abs(estimate.value) > correction_factor * abs(estimate.value - inner_bound)


def _estimate_cost(
    scenarios: Sequence[list[ObservedRun]], get_cost: Callable[[ObservedRun], float | None]
) -> MetricEstimate | None:
    costs_by_scenario = (
        [cost for run in trials if (cost := get_cost(run)) is not None] for trials in scenarios
    )
    if not (means := [fmean(costs) for costs in costs_by_scenario if costs]):
        return None
    estimate = estimate_mean(means)
    return estimate.model_copy(update={"low": max(0.0, estimate.low)})
