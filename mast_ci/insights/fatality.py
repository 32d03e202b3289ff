"""Classifies each failure mode as fatal, benign or inconclusive, by its association with failed runs.

Runs are compared only within a group: one batch, system and judge kind. Pooling groups would attribute all
failures of a weak system to any mode that is common in that system.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import fsum, log
from typing import Literal

from mast_ci.insights.estimates import (
    FAMILYWISE_ALPHA,
    build_rate,
    compute_increase_p_value,
    estimate_clustered_proportion,
    estimate_proportion,
    estimate_ratio,
)
from mast_ci.insights.observations import ObservedRun, get_observed_modes, group_by
from mast_ci.results.insights import LiftEstimate, ModeFatality, RateEstimate
from mast_ci.stats.exact_test import Stratum
from mast_ci.wording import format_count, format_p_value

type ScenarioTables = dict[str, Stratum]
"""The 2×2 table of each scenario, with passed runs as "before" and failed runs as "after"."""

_POOLED_COMMIT_COUNT = 4
_EPSILON = 1e-9
FATAL_LIFT_THRESHOLD = 1.5
"""The minimum lift of a fatal mode."""
JUDGE_SCOPE_NOTE = (
    "The model skipped passed runs, so its findings in failed runs cannot be compared. "
    "Set `judge.scope: all` to learn which modes are fatal."
)
type _FatalityVerdict = Literal["fatal", "benign", "too little data"]
_VERDICT_ORDER = ("fatal", "too little data", "benign")


@dataclass(frozen=True)
class ModeAssociation:
    in_failed: RateEstimate
    in_passed: RateEstimate
    lift: LiftEstimate
    within_scenario_lift: LiftEstimate | None
    """The lift among trials of the same scenario. None if no scenario has both outcomes."""
    p_value: float


def compute_association(group_series: Iterable[Iterable[ScenarioTables]]) -> ModeAssociation | None:
    """Estimate a mode's association with failure, or return None if no group has both outcomes.

    Each element of `group_series` contains the groups of one system and judge kind, oldest first.
    """
    comparable_series = [
        [
            (group, total)
            for group in series
            if group and _has_both_outcomes(total := _sum_tables(group.values()))
        ]
        for series in group_series
    ]
    if not (comparable_groups := [pair for series in comparable_series for pair in series]):
        return None
    in_passed, in_failed = (
        _compute_weighted_rate(comparable_groups, 0),
        _compute_weighted_rate(comparable_groups, 2),
    )
    pooled_tables = [
        table for series in comparable_series for table in _pool_single_trials(group for group, _ in series)
    ]
    tables = Counter(chain(pooled_tables, *(group.values() for group, _ in comparable_groups)))
    within_tables = Counter(
        {table: table_count for table, table_count in tables.items() if _has_both_outcomes(table)}
    )
    tests = (within_tables, Counter(_build_between_scenario_tables(comparable_groups)))
    p_value = _combine_p_values(
        [compute_increase_p_value(test.elements()) for test in tests if any(map(_has_variance, test))]
    )
    if pooled_tables and p_value <= FAMILYWISE_ALPHA:
        # Trials were pooled across groups, so also require significance within the groups.
        p_value = max(p_value, compute_increase_p_value(total for _, total in comparable_groups))
    return ModeAssociation(
        in_failed,
        in_passed,
        estimate_ratio(in_failed, in_passed),
        _compute_stratified_lift(within_tables),
        p_value,
    )


def _pool_single_trials(series: Iterable[ScenarioTables]) -> Iterator[Stratum]:
    """Pool the tables of scenarios that run once per commit across adjacent commits of `series`."""
    single_trials = defaultdict(list)
    for group in series:
        for scenario, table in group.items():
            if table.runs_before + table.runs_after == 1:
                single_trials[scenario].append(table)
    for tables in single_trials.values():
        yield from (
            _sum_tables(tables[start : start + _POOLED_COMMIT_COUNT])
            for start in range(0, len(tables) - 1, _POOLED_COMMIT_COUNT)
        )


def _sum_tables(tables: Iterable[Stratum]) -> Stratum:
    return Stratum(*map(sum, zip(*tables, strict=True)))


def _has_both_outcomes(table: Stratum) -> bool:
    return table.runs_before > 0 and table.runs_after > 0


def _has_variance(table: Stratum) -> bool:
    return (
        _has_both_outcomes(table)
        and 0 < table.hits_before + table.hits_after < table.runs_before + table.runs_after
    )


def _compute_table_weight(table: Stratum) -> float:
    """Return the Mantel-Haenszel weight of `table`, which is the same for passed and failed runs."""
    return table.runs_before * table.runs_after / (table.runs_before + table.runs_after)


def _compute_weighted_rate(groups: Sequence[tuple[ScenarioTables, Stratum]], hits_index: int) -> RateEstimate:
    """Estimate the mode's rate in passed runs (`hits_index` 0) or failed runs (`hits_index` 2)."""
    hits: dict[str, float] = defaultdict(float)
    runs: dict[str, float] = defaultdict(float)
    for group, total in groups:
        weight = _compute_table_weight(total) / total[hits_index + 1]
        for scenario, table in group.items():
            if table[hits_index + 1]:
                hits[scenario] += weight * table[hits_index]
                runs[scenario] += weight * table[hits_index + 1]
    totals = Counter(total for _, total in groups)
    estimate = estimate_clustered_proportion(
        [(hits[name], runs[name]) for name in runs], _compute_effective_sample_size(totals, hits_index)
    )
    return build_rate(estimate, *_sum_tables(totals.elements())[hits_index : hits_index + 2])


def _compute_effective_sample_size(tables: Counter[Stratum], hits_index: int) -> float:
    """Return the number of unweighted runs that gives the same precision as the weighted `tables`."""
    total_weight = fsum(table_count * _compute_table_weight(table) for table, table_count in tables.items())
    return total_weight**2 / fsum(
        table_count * _compute_table_weight(table) ** 2 / table[hits_index + 1]
        for table, table_count in tables.items()
    )


def _compute_stratified_lift(tables: Counter[Stratum]) -> LiftEstimate | None:
    if not tables:
        return None
    weights = {table: table_count * _compute_table_weight(table) for table, table_count in tables.items()}
    in_failed, in_passed = (
        estimate_proportion(
            fsum(weight * (table[hits_index] / table[hits_index + 1]) for table, weight in weights.items())
            / fsum(weights.values()),
            _compute_effective_sample_size(tables, hits_index),
        )
        for hits_index in (2, 0)
    )
    return estimate_ratio(in_failed, in_passed)


def _build_between_scenario_tables(groups: Sequence[tuple[ScenarioTables, Stratum]]) -> list[Stratum]:
    """Cross-tabulate scenarios by excess failures and excess mode hits, counting each scenario once."""
    excess_failures: dict[str, float] = defaultdict(float)
    excess_hits: dict[str, float] = defaultdict(float)
    trials, group_indexes = Counter[str](), defaultdict(list)
    for index, (group, total) in enumerate(groups):
        run_count = total.runs_before + total.runs_after
        fail_rate, mode_rate = (
            total.runs_after / run_count,
            (total.hits_before + total.hits_after) / run_count,
        )
        for scenario, (passed_hits, passed, failed_hits, failed) in group.items():
            excess_failures[scenario] += failed - fail_rate * (passed + failed)
            excess_hits[scenario] += passed_hits + failed_hits - mode_rate * (passed + failed)
            trials[scenario] += passed + failed
            group_indexes[scenario].append(index)
    # Scenarios are exchangeable only if they ran in the same groups with similar trial counts.
    strata: dict[Hashable, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    for scenario, trial_count in trials.items():
        table = strata[tuple(group_indexes[scenario]), trial_count.bit_length()]
        hits_index = 2 if excess_failures[scenario] > _EPSILON else 0
        table[hits_index] += excess_hits[scenario] > _EPSILON
        table[hits_index + 1] += 1
    return [Stratum(*table) for table in strata.values()]


def _combine_p_values(p_values: Sequence[float]) -> float:
    """Combine up to two `p_values` by Fisher's method.

    They are independent, because the within-scenario test conditions on the totals that the other test uses.
    """
    if len(p_values) < 2:
        return min(p_values, default=1.0)
    product = p_values[0] * p_values[1]
    return product * (1 - log(product)) if product else 0.0


@dataclass(frozen=True)
class _AssessmentGroup:
    """The runs of one group that were assessed for the same modes."""

    assessed_modes: frozenset[str]
    zero_hit_tables: ScenarioTables
    """The scenario tables for a mode that occurs in none of the runs."""
    runs_by_mode: dict[str, list[ObservedRun]]


def classify_modes(runs: Sequence[ObservedRun]) -> list[ModeFatality]:
    """Return a verdict for each mode observed in `runs`, with fatal modes first."""
    eligible_runs = (run for run in runs if run.has_outcome and run.batch.declares_assessed_modes)
    group_series = [
        [_group_by_assessed_modes(group) for group in group_by(series, lambda run: run.batch).values()]
        for series in group_by(eligible_runs, lambda run: (run.system, run.judge)).values()
    ]
    associations = {
        mode: compute_association(
            [[_build_mode_tables(subgroups, mode) for subgroups in series] for series in group_series]
        )
        for mode in get_observed_modes(runs)
    }
    tested = {
        mode: association
        for mode, association in associations.items()
        if association and association.in_failed.hits + association.in_passed.hits
    }
    p_values = _apply_holm_correction({mode: association.p_value for mode, association in tested.items()})
    contract_counts = Counter(mode for run in runs for mode in run.contract_modes)
    unmatched_modes = get_observed_modes(_find_unmatched_failures(runs))
    rows = [
        _build_fatality(mode, tested[mode], p_values[mode], contract_counts[mode], mode in unmatched_modes)
        if mode in tested
        else ModeFatality(
            mode=mode,
            verdict="too little data",
            reason=_explain_untested_mode(contract_counts[mode], mode in unmatched_modes),
        )
        for mode in associations
    ]
    return sorted(rows, key=lambda row: (_VERDICT_ORDER.index(row.verdict), not row.lift, row.p_value or 0))


def format_policy_line(fatal_modes: set[str], policy_modes: set[str]) -> str | None:
    """Return a policy's `fatal:` line, or None if `fatal_modes` is empty.

    The line includes `policy_modes`, because it replaces the list of an extended policy.
    """
    return f"fatal: [{', '.join(sorted(fatal_modes | policy_modes))}]" if fatal_modes else None


def get_scope_note(runs: Sequence[ObservedRun]) -> str | None:
    return JUDGE_SCOPE_NOTE if _find_unmatched_failures(runs) else None


def _find_unmatched_failures(runs: Sequence[ObservedRun]) -> list[ObservedRun]:
    """Return the failed runs that an LLM judged in batches where it skipped passed runs.

    The passed runs that it did judge there had unconfirmed findings, so they are a biased sample.
    """
    batches = {run.batch for run in runs if run.outcome == "passed" and run.judge == "rules"}
    return [run for run in runs if run.judge == "model" and run.outcome == "failed" and run.batch in batches]


def _group_by_assessed_modes(group: Sequence[ObservedRun]) -> list[_AssessmentGroup]:
    return [
        _build_assessment_group(assessed_modes, runs)
        for assessed_modes, runs in group_by(group, lambda run: run.assessed_modes).items()
    ]


def _build_assessment_group(assessed_modes: frozenset[str], runs: Sequence[ObservedRun]) -> _AssessmentGroup:
    trials = Counter(run.scenario for run in runs)
    failed = Counter(run.scenario for run in runs if run.outcome == "failed")
    runs_by_mode: dict[str, list[ObservedRun]] = {}
    for run in runs:
        for mode in run.findings:
            runs_by_mode.setdefault(mode, []).append(run)
    tables = {
        name: Stratum(0, trial_count - failed[name], 0, failed[name]) for name, trial_count in trials.items()
    }
    return _AssessmentGroup(assessed_modes, tables, runs_by_mode)


def _build_mode_tables(subgroups: Sequence[_AssessmentGroup], mode: str) -> ScenarioTables:
    """Build the scenario tables for `mode`, excluding runs that a contract failed for that mode."""
    tables: ScenarioTables = {}
    for subgroup in subgroups:
        if mode not in subgroup.assessed_modes:
            continue
        shared = {
            name: _add_tables(tables[name], subgroup.zero_hit_tables[name])
            for name in tables.keys() & subgroup.zero_hit_tables.keys()
        }
        tables |= subgroup.zero_hit_tables | shared
        for run in subgroup.runs_by_mode.get(mode, ()):
            hits, dropped = (0, 1) if mode in run.contract_modes else (1, 0)
            passed_hits, passed, failed_hits, failed = tables[run.scenario]
            tables[run.scenario] = (
                Stratum(passed_hits, passed, failed_hits + hits, failed - dropped)
                if run.outcome == "failed"
                else Stratum(passed_hits + hits, passed - dropped, failed_hits, failed)
            )
    return tables


def _add_tables(first: Stratum, second: Stratum) -> Stratum:
    return Stratum(*map(sum, zip(first, second, strict=True)))


def _apply_holm_correction(p_values: Mapping[str, float]) -> dict[str, float]:
    """Return `p_values` adjusted for multiple comparisons by Holm's method."""
    adjusted, highest = {}, 0.0
    for rank, mode in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[mode] = highest = min(1.0, max(highest, (len(p_values) - rank) * p_values[mode]))
    return adjusted


def _explain_untested_mode(contract_count: int, has_unmatched_failures: bool) -> str:
    if has_unmatched_failures:
        return "The model did not read every passed run: set `judge.scope: all`."
    if contract_count:
        return "A contract's finding fails its run by definition, so it is no evidence."
    return "No file with this mode has both failed and passed runs that the same judge assessed for it."


def _build_fatality(
    mode: str, association: ModeAssociation, p_value: float, contract_count: int, has_unmatched_failures: bool
) -> ModeFatality:
    verdict, reason = _classify_association(association, p_value)
    if verdict == "benign" and (contract_count or has_unmatched_failures):
        verdict, reason = "too little data", "No large lift, but not all of its runs could be compared."
    if contract_count:
        reason += f" Excluded: {format_count(contract_count, 'run')} in which a contract found it."
    return ModeFatality(
        mode=mode,
        verdict=verdict,
        reason=reason,
        in_failed=association.in_failed,
        in_passed=association.in_passed,
        lift=association.lift,
        p_value=p_value,
    )


def _classify_association(association: ModeAssociation, p_value: float) -> tuple[_FatalityVerdict, str]:
    if _is_below_threshold(association.lift):
        return "benign", f"A lift of {FATAL_LIFT_THRESHOLD}× or more is ruled out."
    if association.lift.value is not None and association.lift.value < FATAL_LIFT_THRESHOLD:
        return (
            "too little data",
            f"The estimated lift is small, but {FATAL_LIFT_THRESHOLD}× is not ruled out.",
        )
    if p_value > FAMILYWISE_ALPHA:
        return "too little data", f"The lift is not statistically significant ({format_p_value(p_value)})."
    if association.lift.low <= 1:
        return "too little data", "The 95% interval of the lift includes 1×, which is no effect."
    if association.within_scenario_lift and _is_below_threshold(association.within_scenario_lift):
        return (
            "too little data",
            "It occurs in hard scenarios, about as often in passed trials as in failed ones.",
        )
    return "fatal", f"Significantly more frequent in failed runs ({format_p_value(p_value)})."


def _is_below_threshold(lift: LiftEstimate) -> bool:
    return lift.high is not None and lift.high < FATAL_LIFT_THRESHOLD
