"""The verdict from fresh pairs. Any control can detect a regression, but not every one can clear it."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.limits import format_mode_title, get_mode_fix
from mast_ci.gate.notices import create_warning
from mast_ci.gate.paired_runs import PairedRuns, count_extra_runs, format_budget_hint, get_max_extra_runs
from mast_ci.results.comparison import ExperimentResult, PairedComparison, PairedStatus, RunCount
from mast_ci.results.decision import CheckResult, Notice
from mast_ci.stats.exact_test import Stratum, compute_exact_p_value
from mast_ci.stats.sequential_test import (
    Metric,
    ScenarioCounts,
    ScenarioKey,
    compute_metric_e_values,
    find_regressed_metrics,
)
from mast_ci.stats.significance import compute_e_value
from mast_ci.stats.suspicions import MetricScreen
from mast_ci.wording import format_count, format_names, format_scenario_label, join_with_and, truncate_line

CONTROL_RULE = "regression.control"
_TARGET_BRANCH_RULE = "regression.target_branch"
_MIN_SCENARIO_E_VALUE = compute_e_value(2, 0)
"""The e-value that a scenario's own pairs need for the message to single it out."""
_CONTROL_DROP_ALPHA = 0.05
"""The level of the control's test against history. It is applied only after a drop of the candidate."""
_STATUS_ORDER = ("worse", "open", "broken_on_base", "same")

type Resolution = Literal[
    "not_isolated",
    "known_failure",
    "neither_passes",
    "provider_changed",
    "both_below_history",
    "no_usable_pairs",
    "budget_blocks",
    "budget_passes",
    "control_fails",
]
"""The row of the verdict's table that applies to a suspicion, if no regression is detected."""
_UNDECIDED_RESOLUTIONS: tuple[Resolution, ...] = (
    "not_isolated",
    "neither_passes",
    "no_usable_pairs",
    "budget_blocks",
    "control_fails",
)


class _ResolvedScenario(NamedTuple):
    resolution: Resolution
    key: ScenarioKey
    metric: Metric
    counts: ScenarioCounts


class ControlCheck:
    """Compares the candidate with the control on `paired_runs`."""

    def __init__(self, evidence: GateEvidence, paired_runs: PairedRuns) -> None:
        results = evidence.results
        assert results.control
        self._evidence = evidence
        self._info = results.control
        self._control_name = truncate_line(self._info.name, 60)
        self._paired_runs = paired_runs
        self._shards = paired_runs.shards
        self._regressed_metrics = find_regressed_metrics(self._shards)
        screens = [screen for tracker in paired_runs.trackers for screen in tracker.screens]
        self._resolved = sorted(
            (item for screen in screens for item in self._resolve_suspicions(screen)),
            key=lambda item: item.counts.candidate_passes / item.counts.candidate_count,
        )
        lacks_pairs = self._shards[0].config.max_runs < 2 or any(
            item.resolution in ("budget_blocks", "budget_passes") for item in self._resolved
        )
        self._is_deciding = bool(results.control_runs) or (
            self._info.status != "unavailable" and (not lacks_pairs or bool(results.exhausted_budget))
        )
        """False if a suspicion needed pairs and none could run. The tests without a control then decide."""
        if not self._is_deciding:
            self._resolved = []
        self._comparisons = sorted(self._compare_scenarios(), key=_get_severity_key)
        self.resolved_keys: set[ScenarioKey] = set()
        """The scenarios for which this check replaces the tests without a control."""
        if self._is_deciding:
            self.resolved_keys = paired_runs.new_keys.union(*(shard.counts[None] for shard in self._shards))

    def evaluate(self) -> Iterator[CheckResult]:
        if self._regressed_metrics:
            yield self._build_violation()
        elif self._is_deciding and not self._evidence.results.incomplete:
            yield self._build_non_violation()
            if items := self._filter_by_resolution("both_below_history"):
                yield CheckResult(
                    rule=_TARGET_BRANCH_RULE,
                    status="undecided",
                    message=f"Both this change and {self._control_name} are worse than the baseline in "
                    f"{_format_keys(items)}, and the cause may be something that they share: "
                    f"{self._describe_scenario(items[0])}.",
                    hint="Run the job again. If that repeats, check the variables and services that both "
                    f"sides use, or run the gate on {self._control_name} for a fresh baseline.",
                    scenarios=_list_resolved_ids(items),
                )

    def get_notices(self) -> Iterator[Notice]:
        """Report what a pass leaves open."""
        name = self._control_name
        if issue := next(iter(self._info.flaws), None):
            effect = "cannot clear this change" if self._info.status == "doubtful" else "did not run"
            yield create_warning(f"The control on {name} {effect}: {issue.cause}. {issue.remedy}")
        if self._regressed_metrics or self._evidence.results.incomplete:
            return
        if items := self._filter_by_resolution("known_failure"):
            yield create_warning(
                f"Known failure: no run of {_format_keys(items)} passes here or on {name}, "
                "so the comparison cannot detect a regression there."
            )
        if items := self._filter_by_resolution("budget_passes"):
            yield create_warning(
                f"The extra runs are exhausted, and this change still looks worse in {_format_keys(items)}: "
                f"{self._describe_scenario(items[0])}. "
                f"{format_budget_hint(self._evidence.results, items[0].key[0])}"
            )
        if self._filter_by_resolution("provider_changed"):
            yield create_warning(
                "These runs are worse than the baseline, but the target branch got worse too, in fresh runs "
                f"of {name}. The same requests got other model responses, so the provider has changed."
            )

    def build_result(self) -> ExperimentResult:
        results = self._evidence.results
        return ExperimentResult(
            base=self._control_name,
            control=self._info.status,
            flaw=next(iter(self._info.flaws), None),
            runs=count_extra_runs(results),
            control_runs=len(results.control_runs),
            max_runs=get_max_extra_runs(results),
            scenarios=[comparison for comparison, _ in self._comparisons],
            known_failures=_list_resolved_ids(self._filter_by_resolution("known_failure")),
        )

    def _resolve_suspicions(self, screen: MetricScreen) -> Iterator[_ResolvedScenario]:
        """Apply the verdict's table to each scenario with a bad run. A plain pass yields nothing."""
        open_keys, is_suite_open = screen.find_suspected_scenarios(), screen.is_suite_suspected()
        is_suite_stalled = is_suite_open and next(screen.iterate_suite_keys(), None) is None
        suite_drop = screen.is_suite_below_history and self._resolve_shared_drop(screen, list(screen.counts))
        known_failures, metric = self._paired_runs.known_failures, screen.metric
        for key, counts in screen.counts.items():
            if not counts.candidate_failures:
                continue
            is_in_suite_drop = screen.is_suite_below_history and counts.is_worse_than_history
            # A mode in every run of both sides is a drop from any history that is mostly free of it.
            is_below_history = screen.is_below_history(key) or (
                bool(metric and counts.never_passed and counts.control_failures and not counts.control_passes)
                and counts.history_passes > counts.history_failures
            )
            has_dropped = is_in_suite_drop or is_below_history
            is_open = key in open_keys or (is_suite_open and counts.is_worse_than_history)
            neither_passes = counts.never_passed and not counts.control_passes and not metric
            resolution: Resolution
            if self._info.status == "doubtful":
                # The base may have fixed an older baseline's failure, which this control cannot show.
                is_known = (metric, key) in known_failures.on_base
                is_unexplained = not counts.history_count or (counts.never_passed and not is_known)
                if not (has_dropped or is_unexplained):
                    continue
                resolution = "not_isolated"
            elif neither_passes and key not in open_keys:
                is_known = key in known_failures.accepted or (None, key) in known_failures.on_base
                resolution = "known_failure" if is_known else "neither_passes"
            elif shared_drop := (is_in_suite_drop and suite_drop) or (
                is_below_history and self._resolve_shared_drop(screen, [key])
            ):
                # Drift explains the drop from history, but not a failure that only the candidate has.
                is_untested = is_open and counts.never_passed and shared_drop == "provider_changed"
                resolution = "budget_blocks" if is_untested else shared_drop
            elif is_suite_stalled or (key in open_keys and screen.is_stalled(key)):
                resolution = "no_usable_pairs"
            elif is_open:
                is_total = counts.never_passed and key in open_keys
                resolution = "budget_blocks" if has_dropped or is_total else "budget_passes"
            elif screen.is_control_failing(key) or (
                not metric and not counts.history_count and screen.is_control_unproven()
            ):
                resolution = "control_fails"
            else:
                continue
            yield _ResolvedScenario(resolution, key, metric, counts)

    def _resolve_shared_drop(self, screen: MetricScreen, keys: Sequence[ScenarioKey]) -> Resolution | None:
        """Return None unless the control's runs of `keys` are significantly below history."""
        strata = {
            key: Stratum(c.history_failures, c.history_count, c.control_failures, c.pair_count)
            for key in keys
            if (c := screen.counts[key]).history_count and c.pair_count
        }
        if compute_exact_p_value(strata.values()) > _CONTROL_DROP_ALPHA:
            return None
        divergences = {
            run.divergence
            for run in self._evidence.results.control_runs
            if (key := (run.scenario, run.variant)) in strata and screen.counts[key].history_passes
            if (screen.metric in run.modes if screen.metric else run.outcome == "failed")
        }
        return "provider_changed" if divergences == {"model_response"} else "both_below_history"

    def _compare_scenarios(self) -> Iterator[tuple[PairedComparison, ScenarioCounts]]:
        resolutions = {(item.metric, item.key): item.resolution for item in self._resolved}
        for metric in self._shards[0].counts:
            is_regressed = metric in self._regressed_metrics
            min_e_value = _MIN_SCENARIO_E_VALUE if is_regressed and self._has_dominant_scenario(metric) else 0
            for key, counts in (item for shard in self._shards for item in shard.counts[metric].items()):
                resolution = resolutions.get((metric, key))
                is_relevant = metric is None or counts.candidate_failures or counts.control_failures
                if not (is_relevant and (counts.pair_count or resolution == "no_usable_pairs")):
                    continue
                is_worse = counts.candidate_only_failures > counts.control_only_failures
                status: PairedStatus = "same"
                if is_regressed and is_worse and counts.e_value >= min_e_value:
                    status = "worse"
                elif is_worse and resolution in ("budget_blocks", "budget_passes"):
                    status = "open"
                elif resolution == "both_below_history":
                    status = "broken_on_base"
                yield _build_comparison(key, metric, counts, status), counts

    def _has_dominant_scenario(self, metric: Metric) -> bool:
        return any(
            counts.e_value >= _MIN_SCENARIO_E_VALUE
            for shard in self._shards
            for counts in shard.counts[metric].values()
        )

    def _build_violation(self) -> CheckResult:
        regressed = self._filter_by_status("worse")
        first = regressed[0]
        if self._has_dominant_scenario(first.mode):
            others = [item for item in regressed if _format_label(item) != _format_label(first)]
            detail = f"; {_format_labels(others)} got worse too" if others else ""
            message = f"{self._format_comparison(first)}{detail}."
        else:
            same_metric = [comparison for comparison, _ in self._comparisons if comparison.mode == first.mode]
            counts_text = self._format_counts(same_metric)
            message = f"The suite {counts_text}. It got worse most in {_format_labels(regressed)}."
        mode_fix = first.mode and get_mode_fix(self._evidence, first.mode)
        return CheckResult(
            rule=CONTROL_RULE,
            status="violated",
            message=message,
            hint=mode_fix or "Fix the agent, or accept the drop with a waiver that gives a reason.",
            scenarios=_list_scenario_ids(regressed),
            statistics=self._collect_statistics()
            | {"e_value": sum(compute_metric_e_values(self._shards).values())},
        )

    def _build_non_violation(self) -> CheckResult:
        for resolution in _UNDECIDED_RESOLUTIONS:
            if items := self._filter_by_resolution(resolution):
                message, hint = self._explain_undecided(resolution, items)
                return CheckResult(
                    rule=CONTROL_RULE,
                    status="undecided",
                    message=message,
                    hint=hint,
                    scenarios=_list_resolved_ids(items),
                    statistics=self._collect_statistics(),
                )
        pairs = format_count(len(self._evidence.results.control_runs), "fresh pair")
        return CheckResult(
            rule=CONTROL_RULE,
            status="holds",
            message=f"No regression is proven in {pairs} with {self._control_name}."
            if self._evidence.results.control_runs
            else f"No scenario needed a comparison with {self._control_name}.",
            statistics=self._collect_statistics(),
        )

    def _collect_statistics(self) -> dict[str, float]:
        return {"alpha": self._paired_runs.alpha, "pair_count": len(self._evidence.results.control_runs)}

    def _explain_undecided(
        self, resolution: Resolution, items: Sequence[_ResolvedScenario]
    ) -> tuple[str, str]:
        """Return the message and the hint."""
        name, names, detail = self._control_name, _format_keys(items), self._describe_scenario(items[0])
        baseline_hint = f"run the gate on {name} and pass its results as the `--baseline`"
        match resolution:
            case "not_isolated":
                issue = next(iter(self._info.flaws), None)
                return (
                    f"{detail}, but the control is not isolated, so it cannot clear {names}.",
                    issue.remedy if issue else f"Isolate the control, or {baseline_hint}.",
                )
            case "neither_passes":
                return (
                    f"No run of {names} passes here or on {name}, so nothing was checked there.",
                    f"Fix what both sides lack. If it is a known failure, waive it, or {baseline_hint}.",
                )
            case "no_usable_pairs":
                return (
                    f"{names} may have regressed, and most extra runs could not be tried or judged.",
                    "Fix the cause of the errors, and run the job again.",
                )
            case "control_fails":
                return (
                    f"The control passed no run of {names}, so it cannot show a difference: {detail}.",
                    "Make `control.setup` provide everything that the agent needs in a fresh checkout. "
                    f"If it fails on {name} anyway, {baseline_hint}.",
                )
            case _:
                return (
                    f"{detail}, and the extra runs ran out before a regression was proven or ruled out.",
                    format_budget_hint(self._evidence.results, items[0].key[0]),
                )

    def _describe_scenario(self, item: _ResolvedScenario) -> str:
        """Describe all runs of one scenario: the candidate's, the control's and the baseline's."""
        counts, mode = item.counts, item.metric
        verb = f"showed {format_mode_title(self._evidence, mode)} in" if mode else "passed"
        parts = [
            f"{failures if mode else passes:,} of {passes + failures:,} {source}"
            for passes, failures, source in (
                (counts.candidate_passes, counts.candidate_failures, "here"),
                (counts.control_passes, counts.control_failures, f"on {self._control_name}"),
                (counts.history_passes, counts.history_failures, "in the baseline"),
            )
            if passes + failures
        ]
        return f"{_format_keys([item])} {verb} {join_with_and(parts)}"

    def _filter_by_resolution(self, resolution: Resolution) -> list[_ResolvedScenario]:
        return [item for item in self._resolved if item.resolution == resolution]

    def _filter_by_status(self, status: PairedStatus) -> list[PairedComparison]:
        return [comparison for comparison, _ in self._comparisons if comparison.status == status]

    def _format_comparison(self, comparison: PairedComparison) -> str:
        return f"{_format_labels([comparison])} {self._format_counts([comparison])}"

    def _format_counts(self, comparisons: Sequence[PairedComparison]) -> str:
        """Describe the summed counts of `comparisons`, which all have the same mode."""
        mode = comparisons[0].mode
        verb = f"showed {format_mode_title(self._evidence, mode)} in" if mode else "passed"
        control_hits = sum(comparison.base.hits for comparison in comparisons)
        candidate_hits = sum(comparison.here.hits for comparison in comparisons)
        pair_count = sum(comparison.here.runs for comparison in comparisons)
        return (
            f"{verb} {control_hits:,} of {pair_count:,} on {self._control_name} "
            f"and {candidate_hits:,} of {pair_count:,} here"
        )


def _build_comparison(
    key: ScenarioKey, mode: Metric, counts: ScenarioCounts, status: PairedStatus
) -> PairedComparison:
    paired_candidate_failures = (
        counts.control_failures + counts.candidate_only_failures - counts.control_only_failures
    )
    control, candidate = (
        RunCount(hits=failures if mode else counts.pair_count - failures, runs=counts.pair_count)
        for failures in (counts.control_failures, paired_candidate_failures)
    )
    scenario, variant = key
    return PairedComparison(
        scenario=scenario,
        variant=variant,
        mode=mode,
        base=control,
        here=candidate,
        voided=counts.inconclusive_runs,
        status=status,
    )


def _format_keys(items: Sequence[_ResolvedScenario]) -> str:
    return format_names(dict.fromkeys(format_scenario_label(*item.key) for item in items))


def _list_resolved_ids(items: Sequence[_ResolvedScenario]) -> list[str]:
    return list(dict.fromkeys(item.key[0] for item in items))


def _get_severity_key(item: tuple[PairedComparison, ScenarioCounts]) -> tuple[int, int]:
    comparison, counts = item
    return _STATUS_ORDER.index(
        comparison.status
    ), counts.control_only_failures - counts.candidate_only_failures


def _format_label(comparison: PairedComparison) -> str:
    return format_scenario_label(comparison.scenario, comparison.variant)


def _format_labels(comparisons: Sequence[PairedComparison]) -> str:
    return format_names(dict.fromkeys(map(_format_label, comparisons)))


def _list_scenario_ids(comparisons: Sequence[PairedComparison]) -> list[str]:
    return list(dict.fromkeys(comparison.scenario for comparison in comparisons))
