"""Tests for scenarios that are new or missing from the baseline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from math import ceil, log2

from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.limits import format_mode_title, get_mode_fix
from mast_ci.gate.notices import create_warning
from mast_ci.gate.pairing import BaselineCounts, BaselinePairing, ScenarioPair
from mast_ci.results.decision import CheckResult, Notice
from mast_ci.stats.exact_test import Stratum, compute_exact_p_value
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.stats.significance import AlphaAllocation
from mast_ci.wording import format_count, format_fraction, format_names, format_p_value, format_percent

_RULE = "regression.new_scenarios"
MIN_FAILING_TRIALS = 3
"""This many bad trials make a suspected regression, even in results that can get no extra trials."""
_FIX_SCENARIO_HINT = "Fix the agent or the scenario, or add a waiver for the scenario that gives a reason."


class NewScenarioCheck:
    """Fails a new scenario whose trials are all bad, or new scenarios that are worse than the baseline
    overall.
    """

    def __init__(
        self,
        evidence: GateEvidence,
        pairing: BaselinePairing,
        alphas: AlphaAllocation,
        resolved_keys: Set[ScenarioKey],
    ) -> None:
        self._evidence = evidence
        self._pairing = pairing
        self._alphas = alphas
        control = evidence.results.control
        self._unmatched_pairs = [
            pair
            for pair in pairing.unmatched_pairs
            if pair.scenario not in evidence.waived_scenarios and pair.key not in resolved_keys
        ]
        new_scenarios = set(control.new_scenarios if control else ()) - evidence.waived_scenarios
        new_pairs = [p for p in (*pairing.unmatched_pairs, *pairing.pairs) if p.scenario in new_scenarios]
        self._pairs = list({pair.key: pair for pair in (*self._unmatched_pairs, *new_pairs)}.values())
        self._always_bad_pairs = [pair for pair in self._pairs if _is_always_bad(pair)]
        self._required_count = ceil(
            log2(max(1, alphas.new_scenario_count, len(self._pairs)) / alphas.new_scenario_alpha)
        )
        """The number of bad trials that rejects a pass rate of 50%."""

    def evaluate(self) -> Iterator[CheckResult]:
        if self._pairs:
            pending_trials = self._evidence.request_extra_trials(self._count_next_trials())
            yield self._build_result().model_copy(update={"pending_trials": pending_trials})

    def _build_result(self) -> CheckResult:
        if proven := [pair for pair in self._always_bad_pairs if _count_trials(pair) >= self._required_count]:
            scenarios = _list_scenario_ids(proven)
            all_failed = all(pair.candidate.failed == pair.candidate.run_count for pair in proven)
            verb = "failed" if all_failed else "showed a fatal mode in"
            return CheckResult(
                rule=_RULE,
                status="violated",
                message=f"New, and {verb} every trial: {format_names(scenarios)}.",
                hint=_FIX_SCENARIO_HINT,
                scenarios=scenarios,
                statistics={"observed": min(map(_count_trials, proven)), "limit": self._required_count},
            )
        mode_violations = filter(None, map(self._test_fatal_mode, self._evidence.fatal_modes))
        if violation := self._test_pass_rate() or next(mode_violations, None):
            return self._evidence.downgrade_if_partial(violation)
        min_count = 1 if self._evidence.is_from_run_command else MIN_FAILING_TRIALS
        if scenarios := _list_scenario_ids(
            p for p in self._always_bad_pairs if _count_trials(p) >= min_count
        ):
            return CheckResult(
                rule=_RULE,
                status="undecided",
                message=self._describe_suspicion(scenarios),
                hint=_FIX_SCENARIO_HINT,
                scenarios=scenarios,
            )
        count_text = format_count(len(_list_scenario_ids(self._pairs)), "new scenario")
        return CheckResult(rule=_RULE, status="holds", message=f"No regression is proven in {count_text}.")

    def get_notices(self) -> Iterator[Notice]:
        if self._always_bad_pairs and self._build_result().status == "holds":
            yield create_warning(self._describe_suspicion(_list_scenario_ids(self._always_bad_pairs)))

    def _describe_suspicion(self, scenarios: list[str]) -> str:
        return (
            f"New, with no good trial yet: {format_names(scenarios)}. "
            f"It takes {self._required_count} trials to distinguish that from chance."
        )

    def _count_next_trials(self) -> dict[str, int]:
        """Spread one batch over the suspected scenarios. Those with the most bad trials come first."""
        # A batch at most doubles the trials, since one good trial makes the rest of it unnecessary.
        missing_counts = {
            pair.scenario: min(self._required_count - _count_trials(pair), _count_trials(pair))
            for pair in sorted(self._always_bad_pairs, key=_count_trials, reverse=True)
            if _count_trials(pair) < self._required_count and not pair.is_replayed
        }
        concurrency = self._evidence.concurrency
        selected = list(missing_counts.items())[:concurrency]
        return {scenario: min(count, concurrency // len(selected)) for scenario, count in selected}

    def _group_by_variant(
        self, pairs: list[ScenarioPair]
    ) -> Iterator[tuple[BaselineCounts, list[ScenarioPair]]]:
        """Group `pairs` by variant, and yield each group with that variant's baseline totals."""
        groups: defaultdict[int, list[ScenarioPair]] = defaultdict(list)
        for pair in pairs:
            groups[id(self._pairing.get_variant_totals(pair.variant))].append(pair)
        return ((self._pairing.get_variant_totals(group[0].variant), group) for group in groups.values())

    def _test_pass_rate(self) -> CheckResult | None:
        pairs = [pair for pair in self._unmatched_pairs if pair.candidate.outcome_count]
        strata = [
            Stratum(
                totals.failed,
                totals.outcome_count,
                sum(pair.candidate.failed for pair in group),
                sum(pair.candidate.outcome_count for pair in group),
            )
            for totals, group in self._group_by_variant(pairs)
            if totals.outcome_count
        ]
        scenarios = _list_scenario_ids(pair for pair in pairs if pair.candidate.failed)
        return _test_strata(strata, self._alphas.new_scenario_alpha, "failed", scenarios, _FIX_SCENARIO_HINT)

    def _test_fatal_mode(self, mode: str) -> CheckResult | None:
        pairs = [
            pair
            for pair in self._unmatched_pairs
            if mode not in pair.baseline.judged_counts
            and mode not in self._evidence.get_waived_modes(pair.scenario)
        ]
        strata = [
            Stratum(
                totals.found_modes.count(mode) + totals.unchecked_modes.count(mode),
                totals.judged_counts[mode],
                sum(pair.candidate.found_modes.count(mode) for pair in group),
                sum(pair.candidate.run_count for pair in group),
            )
            for totals, group in self._group_by_variant(pairs)
            if totals.judged_counts.get(mode)
        ]
        scenarios = _list_scenario_ids(pair for pair in pairs if mode in pair.candidate.found_modes)
        verb, hint = (
            f"showed {format_mode_title(self._evidence, mode)} in",
            get_mode_fix(self._evidence, mode),
        )
        return _test_strata(
            strata, self._alphas.new_scenario_alpha / len(self._evidence.fatal_modes), verb, scenarios, hint
        )


def is_baseline_too_small(pairing: BaselinePairing, alphas: AlphaAllocation) -> bool:
    """Return whether a drop from 100% to 33% in the scenarios that the baseline lacks could go undetected."""
    totals = pairing.baseline_totals
    has_outcomes = any(pair.candidate.outcome_count for pair in pairing.unmatched_pairs)
    baseline_count = totals.outcome_count if has_outcomes else max(totals.judged_counts.values(), default=0)
    # Use at least the baseline's sample size, so that a small candidate sample is not attributed to it.
    candidate_count = max(baseline_count, sum(pair.candidate.run_count for pair in pairing.unmatched_pairs))
    return (
        not baseline_count
        or compute_exact_p_value(
            [Stratum(0, baseline_count, candidate_count - candidate_count // 3, candidate_count)]
        )
        > alphas.new_scenario_alpha
    )


def _test_strata(
    strata: list[Stratum], alpha: float, verb: str, scenarios: list[str], hint: str | None
) -> CheckResult | None:
    baseline_bad_count, baseline_count, bad_count, run_count = map(
        sum, zip((0, 0, 0, 0), *strata, strict=True)
    )
    # A large baseline without failures would otherwise make one bad trial significant.
    if bad_count < 2 or (p_value := compute_exact_p_value(strata)) > alpha:
        return None
    message = (
        f"The scenarios that the baseline lacks {verb} {format_fraction(bad_count, run_count)}, against "
        f"{format_percent(baseline_bad_count / baseline_count)} in the baseline, more than chance explains "
        f"({format_p_value(p_value)}): {format_names(scenarios)}."
    )
    return CheckResult(
        rule=_RULE,
        status="violated",
        message=message,
        hint=hint,
        scenarios=scenarios,
        statistics={"p_value": p_value, "alpha": alpha},
    )


def _count_trials(pair: ScenarioPair) -> int:
    return pair.candidate.run_count + pair.extra.run_count


def _is_always_bad(pair: ScenarioPair) -> bool:
    """Return whether every trial failed, or showed a fatal mode for which there is no baseline."""
    bad_count = (
        pair.candidate.failed + pair.extra.failed
        if pair.baseline.judged_counts
        else pair.candidate.bad_count + pair.extra.bad_count
    )
    return bad_count == _count_trials(pair)


def _list_scenario_ids(pairs: Iterable[ScenarioPair]) -> list[str]:
    return sorted({pair.scenario for pair in pairs})
