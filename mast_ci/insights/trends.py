"""Computes each system's pass rate and mode rates over commits or days, and detects change points.

A scenario is compared only with itself, so adding or removing one does not create a change point.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from math import erfc, fsum, sqrt

from mast_ci.insights.estimates import FAMILYWISE_ALPHA, compute_increase_p_value
from mast_ci.insights.observations import ObservedRun, get_observed_modes, group_by
from mast_ci.results.insights import ChangePoint, SystemTrend, TrendPoint, TrendSeries
from mast_ci.stats.exact_test import Stratum

type ScenarioCounts = dict[int, tuple[int, int]]
"""The `(hits, runs)` at one point, keyed by stratum id."""

_CONFIDENCE_SET_MARGIN = 7.35
"""Splits this close to the maximum statistic form a 95% confidence set (Siegmund, 1988)."""
type _Timeline = list[tuple[TrendPoint, list[ObservedRun]]]
_MAX_JOB_DAYS = 2
"""A job can run past midnight. A batch that spans more days is treated as a production log."""


def find_change_points(
    points: Sequence[ScenarioCounts], test_count: int, offset: int = 0
) -> Iterator[ChangePoint]:
    """Yield the change points of `points` in order, by binary segmentation.

    P-values are Bonferroni-corrected by `test_count`, the number of candidate splits in all series. `offset`
    is added to every reported index.
    """
    totals = _sum_counts(points)
    statistics = list(_compute_split_statistics(points, totals))
    if (
        not statistics
        or _compute_chi_square_p_value(max_statistic := max(statistics)) * test_count > FAMILYWISE_ALPHA
    ):
        return
    split_index = statistics.index(max_statistic) + 1
    before, after = _sum_counts(points[:split_index]), _sum_counts(points[split_index:])
    tables = [Stratum(*before[key], *after[key]) for key in before if key in after]
    rate_before, rate_after = _compute_weighted_rates(tables)
    exact_p_value = 2 * compute_increase_p_value(
        tables if rate_after > rate_before else (Stratum(*table[2:], *table[:2]) for table in tables)
    )
    dispersion = _estimate_dispersion([(points[:split_index], before), (points[split_index:], after)])
    p_value = max(exact_p_value, _compute_chi_square_p_value(max_statistic / dispersion)) * test_count
    if p_value > FAMILYWISE_ALPHA:
        return
    plausible_indexes = [
        index
        for index, statistic in enumerate(statistics, 1)
        if statistic >= max_statistic - _CONFIDENCE_SET_MARGIN * dispersion
    ]
    yield from find_change_points(points[:split_index], test_count, offset)
    yield ChangePoint(
        at=offset + split_index,
        earliest=offset + plausible_indexes[0],
        latest=offset + plausible_indexes[-1],
        before=rate_before,
        after=rate_after,
        p_value=p_value,
    )
    yield from find_change_points(points[split_index:], test_count, offset + split_index)


def _recompute_segment_rates(
    points: Sequence[ScenarioCounts], change_points: Sequence[ChangePoint]
) -> list[ChangePoint]:
    """Return `change_points` with rates computed only over the two segments adjacent to each."""
    boundaries = [0, *(change_point.at for change_point in change_points), len(points)]
    totals = [_sum_counts(points[start:end]) for start, end in pairwise(boundaries)]
    updated = []
    for change_point, before, after in zip(change_points, totals, totals[1:], strict=False):
        tables = [Stratum(*before[key], *after[key]) for key in before if key in after]
        rate_before, rate_after = (
            _compute_weighted_rates(tables) if tables else (change_point.before, change_point.after)
        )
        updated.append(change_point.model_copy(update={"before": rate_before, "after": rate_after}))
    return updated


def _compute_chi_square_p_value(statistic: float) -> float:
    return erfc(sqrt(statistic / 2))


def _sum_counts(points: Sequence[ScenarioCounts]) -> ScenarioCounts:
    hits: dict[int, int] = defaultdict(int)
    runs: dict[int, int] = defaultdict(int)
    for counts in points:
        for key, (point_hits, point_runs) in counts.items():
            hits[key] += point_hits
            runs[key] += point_runs
    return {key: (hits[key], runs[key]) for key in runs}


def _compute_split_statistics(points: Sequence[ScenarioCounts], totals: ScenarioCounts) -> Iterator[float]:
    """Yield the Cochran-Mantel-Haenszel statistic for a split after each point except the last."""
    varying = {
        key: (hits / runs, hits * (runs - hits) / (runs**2 * (runs - 1)), runs)
        for key, (hits, runs) in totals.items()
        if 0 < hits < runs
    }
    cumulative_runs = dict.fromkeys(varying, 0)
    excess = variance = 0.0
    for counts in points[:-1]:
        for key, (hits, runs) in counts.items():
            if key in varying:
                rate, unit_variance, total = varying[key]
                excess += hits - rate * runs
                variance += unit_variance * runs * (total - 2 * cumulative_runs[key] - runs)
                cumulative_runs[key] += runs
        yield excess**2 / variance if variance > 1e-6 else 0.0


def _compute_weighted_rates(tables: Sequence[Stratum]) -> tuple[float, float]:
    """Return the rates before and after a split, with the same Mantel-Haenszel weights for both."""
    weights = [
        table.runs_before * table.runs_after / (table.runs_before + table.runs_after) for table in tables
    ]
    before = fsum(
        weight * (table.hits_before / table.runs_before)
        for weight, table in zip(weights, tables, strict=True)
    )
    after = fsum(
        weight * (table.hits_after / table.runs_after) for weight, table in zip(weights, tables, strict=True)
    )
    return before / fsum(weights), after / fsum(weights)


def _estimate_dispersion(segments: Sequence[tuple[Sequence[ScenarioCounts], ScenarioCounts]]) -> float:
    """Return the ratio of observed to binomial variance within `segments`, with a minimum of 1."""
    observed = expected = 0.0
    for points, totals in segments:
        for counts in points:
            for key, (hits, runs) in counts.items():
                total_hits, total_runs = totals[key]
                if runs < total_runs:
                    rate = total_hits / total_runs
                    observed += (hits - rate * runs) ** 2
                    expected += runs * rate * (1 - rate) * (total_runs - runs) / (total_runs - 1)
    return max(1.0, observed / expected) if expected else 1.0


def compute_trends(runs: Sequence[ObservedRun], systems: Sequence[str]) -> list[SystemTrend]:
    by_system = group_by(runs, lambda run: run.system)
    timelines = {name: timeline for name in systems if len(timeline := _build_timeline(by_system[name])) > 1}
    test_count = sum(
        (len(points) - 1) * (1 + len(get_observed_modes(by_system[name])))
        for name, points in timelines.items()
    )
    return [_build_trend(name, timeline, test_count) for name, timeline in timelines.items()]


def _build_timeline(runs: Sequence[ObservedRun]) -> _Timeline:
    batches = group_by(runs, lambda run: run.batch)
    day_counts = (len({run.day for run in batch_runs}) for batch_runs in batches.values())
    if len(batches) == 1 or max(day_counts) > _MAX_JOB_DAYS or any(run.judge == "labels" for run in runs):
        days = group_by(runs, lambda run: run.day)
        return [(TrendPoint(label=str(day), day=day), days[day]) for day in sorted(filter(None, days))]
    timeline: _Timeline = []
    by_commit = len({batch.commit for batch in batches}) > 1
    for _, point_batches in groupby(batches, lambda batch: (batch.commit or batch.file, batch.day)):
        first, *others = point_batches
        label = first.commit[:7] if first.commit and by_commit else str(first.day or first.file)
        point = TrendPoint(label=label, commit=first.commit, day=first.day)
        timeline.append((point, [run for batch in (first, *others) for run in batches[batch]]))
    return timeline


def _build_trend(system: str, timeline: _Timeline, test_count: int) -> SystemTrend:
    runs = [run for _, point_runs in timeline for run in point_runs]
    get_scenario_key = _create_scenario_key_function(runs)
    # Stratify mode rates by judge too, so that a change of judge is not reported as a change point.
    pass_strata, mode_strata = (
        _assign_stratum_ids(runs, get_scenario_key),
        _assign_stratum_ids(runs, lambda run: (get_scenario_key(run), run.batch.judge_key)),
    )
    modes = get_observed_modes(runs)
    by_mode = [_count_modes(point_runs, mode_strata, modes) for _, point_runs in timeline]
    counts: dict[str | None, list[ScenarioCounts]] = {
        None: [_count_passes(point_runs, pass_strata) for _, point_runs in timeline]
    }
    counts |= {mode: [point[mode] for point in by_mode] for mode in modes}
    return SystemTrend(
        system=system,
        points=[point for point, _ in timeline],
        series=[_build_series(mode, points, test_count) for mode, points in counts.items() if any(points)],
    )


def _create_scenario_key_function(runs: Sequence[ObservedRun]) -> Callable[[ObservedRun], Hashable]:
    """Return a function that maps a run to its stratum key.

    If most scenarios in `runs` occur only once, as production traces do, those share one stratum.
    """
    trials = Counter(run.scenario for run in runs)
    single_run_scenarios = {
        run.scenario for run in runs if trials[run.scenario] == 1 and not run.scenario_fingerprint
    }
    pooled_scenarios = single_run_scenarios if 2 * len(single_run_scenarios) > len(runs) else set()
    return lambda run: None if run.scenario in pooled_scenarios else (run.scenario, run.scenario_fingerprint)


def _assign_stratum_ids(
    runs: Sequence[ObservedRun], key: Callable[[ObservedRun], Hashable]
) -> dict[ObservedRun, int]:
    stratum_ids: dict[Hashable, int] = {}
    return {run: stratum_ids.setdefault(key(run), len(stratum_ids)) for run in runs}


def _count_passes(runs: Sequence[ObservedRun], stratum_ids: dict[ObservedRun, int]) -> ScenarioCounts:
    trials = Counter(stratum_ids[run] for run in runs if run.has_outcome)
    passes = Counter(stratum_ids[run] for run in runs if run.outcome == "passed")
    return {key: (passes[key], run_count) for key, run_count in trials.items()}


def _count_modes(
    runs: Sequence[ObservedRun], stratum_ids: dict[ObservedRun, int], modes: Sequence[str]
) -> dict[str, ScenarioCounts]:
    trials = {mode: Counter[int]() for mode in modes}
    for counted_modes, group in group_by(runs, lambda run: run.counted_modes).items():
        run_counts = Counter(stratum_ids[run] for run in group)
        for mode in counted_modes.intersection(modes):
            trials[mode].update(run_counts)
    counts = {mode: {key: (0, run_count) for key, run_count in trials[mode].items()} for mode in modes}
    for (mode, key), hits in Counter(
        (mode, stratum_ids[run]) for run in runs for mode in run.findings
    ).items():
        counts[mode][key] = hits, trials[mode][key]
    return counts


def _build_series(mode: str | None, points: Sequence[ScenarioCounts], test_count: int) -> TrendSeries:
    change_points = list(find_change_points(points, test_count))
    return TrendSeries(
        mode=mode,
        counts=[
            (sum(hits for hits, _ in point.values()), sum(runs for _, runs in point.values()))
            for point in points
        ],
        steps=_recompute_segment_rates(points, change_points) if len(change_points) > 1 else change_points,
    )
