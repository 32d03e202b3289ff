"""Ranks failure modes by the failures attributable to them: prevalence × blast radius."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from mast_ci.insights.estimates import estimate_mode_rates, estimate_ratio
from mast_ci.insights.observations import ObservedRun, RunHistory, group_by
from mast_ci.results.insights import BacklogItem, ExampleRun, LiftEstimate, ModeFatality, RateEstimate
from mast_ci.taxonomy import CATEGORIES, Mode

MAX_EXAMPLES = 3


def build_backlog(
    history: RunHistory, fatality: Sequence[ModeFatality], owners: Mapping[str, str]
) -> list[BacklogItem]:
    """Return an item for each mode of `fatality`, by descending score."""
    modes = [row.mode for row in fatality]
    passed_runs = [run for run in history.runs if run.outcome == "passed"]
    rates = estimate_mode_rates(history.runs, modes)
    failed_rates = estimate_mode_rates([run for run in history.runs if run.outcome == "failed"], modes)
    passed_rates = estimate_mode_rates(passed_runs, modes, is_assessed_only=True)
    groups_with_pass = {(run.batch, run.system) for run in passed_runs}
    runs_by_mode = defaultdict(list)
    for run in history.runs:
        for mode in run.findings:
            runs_by_mode[mode].append(run)
    items = []
    for row in fatality:
        runs = runs_by_mode[row.mode]
        in_failed, in_passed = failed_rates.get(row.mode), passed_rates.get(row.mode)
        stratified = _compute_attributable_fraction(row.lift)
        pooled = _compute_attributable_fraction(
            estimate_ratio(in_failed, in_passed) if in_failed and in_passed else None
        )
        if row.lift and row.verdict == "too little data":
            # A few passed runs must not clear a mode that accompanies most failures.
            stratified = max(stratified, pooled)
        # The stratified lift says nothing about a group that has no passed run.
        fractions = [stratified if (run.batch, run.system) in groups_with_pass else pooled for run in runs]
        blast_radius = fmean(
            run.weight * _compute_run_impact(run, row.mode, fraction)
            for run, fraction in zip(runs, fractions, strict=True)
        )
        item = _build_item(history.modes[row.mode], rates[row.mode], blast_radius, runs, owners)
        items.append(item.model_copy(update={"in_failed": in_failed, "in_passed": in_passed}))
    return sorted(items, key=lambda item: (-item.score, -item.prevalence.value, item.mode))


def _build_item(
    mode: Mode,
    prevalence: RateEstimate,
    blast_radius: float,
    affected_runs: Sequence[ObservedRun],
    owners: Mapping[str, str],
) -> BacklogItem:
    category = CATEGORIES.get(mode.category)
    return BacklogItem(
        mode=mode.id,
        category=category.id if category else None,
        score=prevalence.value * blast_radius,
        prevalence=prevalence,
        contract_failures=sum(
            run.outcome == "failed" and mode.id in run.contract_modes for run in affected_runs
        ),
        blast_radius=blast_radius,
        scenarios=len({run.scenario for run in affected_runs}),
        owner=owners.get(mode.id) or owners.get(mode.category),
        when_to_fix=category.when_to_fix if category else None,
        cure=mode.fix,
        examples=[_build_example(run, mode.id) for run in _select_example_runs(affected_runs)],
    )


def _compute_attributable_fraction(lift: LiftEstimate | None) -> float:
    """Return the fraction of failures attributable to the mode: 1 - 1 / lift, or 1 if unknown."""
    if lift is None or lift.value is None:
        return 1.0
    return 1 - 1 / max(1.0, lift.value)


def _compute_run_impact(run: ObservedRun, mode: str, attributable_fraction: float) -> float:
    if run.outcome == "passed":
        return 0.0
    return 1.0 if mode in run.contract_modes or not run.has_outcome else attributable_fraction


def _select_example_runs(affected_runs: Sequence[ObservedRun]) -> list[ObservedRun]:
    """Select up to `MAX_EXAMPLES` runs, preferring failures, distinct scenarios, high weight and recency."""
    ranked = sorted(affected_runs, key=lambda run: (run.is_failure, bool(run.trace), run.weight))[::-1]
    scenarios = group_by(ranked, lambda run: run.scenario).values()
    candidates = [(rank, run) for runs in scenarios for rank, run in enumerate(runs[:MAX_EXAMPLES])]
    candidates.sort(key=lambda pair: (not pair[1].is_failure, pair[0]))
    return [run for _, run in candidates[:MAX_EXAMPLES]]


def _build_example(run: ObservedRun, mode: str) -> ExampleRun:
    finding = run.findings[mode]
    return ExampleRun(
        system=run.system,
        scenario=run.scenario,
        trial=run.trial,
        outcome=run.outcome,
        file=run.batch.file,
        line=run.line,
        commit=run.batch.commit,
        day=run.day,
        step=finding.step,
        quote=finding.quote,
        reason=finding.reason,
        trace=run.trace,
        report_run=run.report_run,
    )
