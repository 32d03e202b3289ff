"""The test for single scenarios that passed in the baseline and now fail consecutively."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.notices import create_note, create_warning
from mast_ci.gate.paired_runs import count_extra_runs, format_budget_hint, get_max_extra_runs
from mast_ci.gate.pairing import OutcomeCounts, ScenarioPair
from mast_ci.gate.reuse import get_repeated_failures, is_reused_pass
from mast_ci.results.comparison import SuspectedRegression, SuspicionStatus
from mast_ci.results.decision import CheckResult, Notice
from mast_ci.stats.exact_test import count_required_consecutive_failures
from mast_ci.stats.sequential_test import Metric
from mast_ci.stats.significance import AlphaAllocation
from mast_ci.wording import format_count, format_fraction, format_names, format_scenario_label, join_with_and

MAX_EXTRA_TRIALS_PER_SCENARIO = 50
_EXTRA_TRIALS_PER_BASELINE_FAILURE = 4
"""Raises that limit for a scenario that rarely passes, in which a long streak occurs by chance."""
_MAX_EXTRA_TRIALS_PER_JOB = 150
"""The limit grows by one trial for each scenario of the baseline."""
_BATCH_SIZE = 4
"""The maximum number of scenarios in one batch, and of trials for each, unless more run concurrently."""
_MIN_MODE_FREE_RATE = 0.75
"""A streak of a fatal mode counts only if at least this proportion of the baseline's runs is free of it."""


@dataclass(frozen=True)
class FailureStreak:
    """A scenario with good baseline trials whose first-pass trials all failed, or all showed `mode`."""

    pair: ScenarioPair
    mode: str | None
    baseline_good_count: int
    baseline_run_count: int
    bad_count: int
    required_count: int
    status: SuspicionStatus
    inconclusive_count: int
    """Trials that were neither good nor bad. Any of them prevents confirmation."""

    @property
    def max_trial_count(self) -> int:
        """The length at which the streak gets no more extra trials."""
        baseline_bad_count = self.baseline_run_count - self.baseline_good_count
        return self.pair.candidate.run_count + max(
            MAX_EXTRA_TRIALS_PER_SCENARIO, _EXTRA_TRIALS_PER_BASELINE_FAILURE * baseline_bad_count
        )

    @property
    def is_provable(self) -> bool:
        return self.required_count <= self.max_trial_count

    @property
    def is_blocked_by_errors(self) -> bool:
        error_count = self.pair.candidate.error_count + self.pair.extra.error_count
        return bool(self.inconclusive_count if self.mode else error_count)

    @property
    def missing_count(self) -> int:
        """The number of further bad trials that confirm the regression, or that end the extra trials."""
        return min(self.required_count, self.max_trial_count) - self.bad_count

    def to_record(self) -> SuspectedRegression:
        return SuspectedRegression(
            scenario=self.pair.scenario,
            variant=self.pair.variant,
            mode=self.mode,
            status=self.status,
            trials_needed=max(1, self.missing_count) if self.status == "open" and self.is_provable else None,
        )

    def __str__(self) -> str:
        verb, past_verb = (
            (f"showed {self.mode} in", "was free of it in") if self.mode else ("failed", "passed")
        )
        name = format_names([format_scenario_label(*self.pair.key)])
        return (
            f"{name} {verb} {format_count(self.bad_count, 'trial')} in a row, "
            f"and {past_verb} {self.baseline_good_count:,} of {self.baseline_run_count:,} before"
        )


class StreakCheck:
    """Tests each live scenario for consecutive failures, and requests the trials that decide it."""

    def __init__(
        self, evidence: GateEvidence, pairs: Sequence[ScenarioPair], alphas: AlphaAllocation, suite_size: int
    ) -> None:
        self._evidence = evidence
        self._pairs = [pair for pair in pairs if not pair.is_replayed]
        self._alphas = alphas
        self._suite_size = suite_size
        self.streaks = list(self._find_streaks())

    def evaluate(self) -> Iterator[CheckResult]:
        build_result = partial(
            CheckResult,
            rule="regression.scenarios",
            pending_trials=self._evidence.request_extra_trials(self._count_next_trials()),
        )
        open_streaks = [streak for streak in self.streaks if streak.status == "open"]
        if confirmed := [streak for streak in self.streaks if streak.status == "confirmed"]:
            first, scenarios = confirmed[0], _list_scenario_ids(confirmed)
            others = [scenario for scenario in scenarios if scenario != first.pair.scenario]
            yield build_result(
                status="violated",
                message=f"{first}; {format_names(others)} regressed too." if others else f"{first}.",
                hint="Fix the scenario, or accept the regression with a waiver that gives a reason.",
                scenarios=scenarios,
                statistics={"observed": first.bad_count, "limit": first.required_count},
            )
        elif blocked := _list_scenario_ids(
            [streak for streak in open_streaks if streak.is_blocked_by_errors]
        ):
            message = (
                f"{format_names(blocked)} may have regressed, and unchecked trials leave that undecided."
            )
            yield build_result(status="undecided", message=message, scenarios=blocked)
        elif open_streaks and self._evidence.is_from_run_command:
            first = open_streaks[0]
            yield build_result(
                status="undecided",
                message=f"{first}, which is too few trials to prove a regression or to rule it out.",
                hint=format_budget_hint(self._evidence.results, first.pair.scenario)
                if first.is_provable
                else "Fix the scenario or waive it. A control or a larger baseline could decide it.",
                scenarios=_list_scenario_ids(open_streaks),
            )
        elif suspected := _list_scenario_ids(open_streaks):
            message = (
                f"{format_names(suspected)} may have regressed, but there are too few trials to prove it."
            )
            yield build_result(status="holds", message=message)
        else:
            cleared = _list_scenario_ids(self.streaks)
            detail = f"; extra trials cleared {format_names(cleared)}" if cleared else ""
            yield build_result(status="holds", message=f"No single scenario regressed{detail}.")

    def get_open_streak_warnings(self) -> Iterator[Notice]:
        """Warn of unconfirmed streaks, which the report of a pass would otherwise collapse."""
        if streaks := [s for s in self.streaks if s.status == "open" and s.is_provable and s.bad_count > 1]:
            others = [name for name in _list_scenario_ids(streaks) if name != streaks[0].pair.scenario]
            detail = f" The same applies to {format_names(others)}." if others else ""
            yield create_warning(
                f"{streaks[0]}, which is too few trials to prove a regression.{detail} "
                "`mast-ci run` adds the missing trials if `max_extra_runs` is high enough."
            )

    def get_power_notices(self) -> Iterator[Notice]:
        """Report scenarios whose baseline has too few trials to prove a regression, even if all passed."""
        evidence = self._evidence
        exempt = evidence.waived_scenarios | {
            info.id for info in evidence.results.scenarios if info.must_pass
        }
        pairs = [pair for pair in self._pairs if pair.scenario not in exempt]
        if underpowered_count := sum(
            not self._has_power(pair.baseline.outcome_count, pair.candidate.run_count, False)
            for pair in pairs
            if pair.baseline.outcome_count
        ):
            yield create_warning(
                "The baseline has too few trials to prove that one scenario regressed, for "
                f"{format_fraction(underpowered_count, len(pairs), 'scenario')}. "
                f"Raise `trials` to {self._find_min_trials(False)} or more, "
                "or set `must_pass` on those that must never fail."
            )
        elif modes := [
            mode
            for mode in evidence.fatal_modes
            if any(
                not self._has_power(pair.baseline.judged_counts[mode], pair.candidate.run_count, True)
                for pair in pairs
                if mode in pair.baseline.judged_counts
            )
        ]:
            yield create_note(
                "The baseline has too few trials to prove that one scenario began to show "
                f"{join_with_and(modes, len(modes))} while it still passes. "
                f"Raise `trials` to {self._find_min_trials(True)} or more."
            )

    def _has_power(self, baseline_trials: int, candidate_trials: int, is_mode: bool) -> bool:
        alpha = self._alphas.get_scenario_alpha(is_mode)
        required_count = count_required_consecutive_failures(baseline_trials, baseline_trials, alpha)
        return required_count - candidate_trials <= MAX_EXTRA_TRIALS_PER_SCENARIO

    def _find_min_trials(self, is_mode: bool) -> int:
        return next(trials for trials in count(2) if self._has_power(trials, trials, is_mode))

    def _find_streaks(self) -> Iterator[FailureStreak]:
        for pair in self._pairs:
            if not (pair.candidate.failed or pair.candidate.found_modes):
                continue
            waived_modes = self._evidence.get_waived_modes(pair.scenario)
            metrics = [None, *(mode for mode in self._evidence.fatal_modes if mode not in waived_modes)]
            streaks = [streak for metric in metrics if (streak := _find_streak(pair, metric, self._alphas))]
            yield from [streak for streak in streaks if streak.status == "confirmed"] or streaks

    def _count_next_trials(self) -> dict[str, int]:
        """Return the next batch's trial count by scenario. It starts at one, since most streaks end there."""
        streaks = [s for s in self.streaks if s.status == "open" and not s.inconclusive_count]
        if not streaks:
            return {}
        results = self._evidence.results
        unpaired_count = sum(run.extra for run in results.runs) - len(results.control_runs)
        # Each trial runs under every variant.
        budget = (get_max_extra_runs(results) - count_extra_runs(results)) // max(1, len(results.variants))
        budget = min(_MAX_EXTRA_TRIALS_PER_JOB + self._suite_size - unpaired_count, budget)
        trial_counts: dict[str, int] = {}
        concurrency = self._evidence.concurrency
        for streak in sorted(streaks, key=lambda streak: streak.missing_count):
            # A batch at most doubles the streak, since one good trial makes the rest of it unnecessary.
            parallel_count = min(concurrency // len(streaks), streak.bad_count)
            step = max(1, parallel_count, min(_BATCH_SIZE, streak.pair.extra.run_count // 2))
            trial_count = min(step, streak.missing_count, budget)
            if (
                trial_count > 0
                and streak.pair.scenario not in trial_counts
                and len(trial_counts) < max(_BATCH_SIZE, concurrency)
            ):
                trial_counts[streak.pair.scenario] = trial_count
                budget -= trial_count
        return trial_counts


def _find_streak(pair: ScenarioPair, mode: Metric, alphas: AlphaAllocation) -> FailureStreak | None:
    good_count, bad_count = _count_good_and_bad(pair.candidate, mode)
    repeated_count = sum(mode in get_repeated_failures(classified.run) for classified in pair.reused_runs)
    reused_pass_count = 0 if mode else sum(is_reused_pass(classified.run) for classified in pair.reused_runs)
    if good_count > reused_pass_count or (bad_count := bad_count - repeated_count) <= 0:
        return None
    baseline = pair.baseline
    if mode:
        baseline_count = baseline.judged_counts.get(mode, 0)
        baseline_good_count = (
            baseline_count - baseline.found_modes.count(mode) - baseline.unchecked_modes.count(mode)
        )
    else:
        baseline_count, baseline_good_count = baseline.outcome_count, baseline.passed
    if baseline_good_count <= 0 or (mode and baseline_good_count < _MIN_MODE_FREE_RATE * baseline_count):
        return None
    alpha = alphas.get_scenario_alpha(bool(mode))
    required_count = count_required_consecutive_failures(baseline_good_count, baseline_count, alpha)
    good_count, extra_bad_count = _count_good_and_bad(pair.extra, mode)
    bad_count += extra_bad_count
    inconclusive_count = (
        pair.candidate.run_count
        + pair.extra.run_count
        - good_count
        - bad_count
        - repeated_count
        - reused_pass_count
    )
    is_confirmed = bad_count >= required_count and not inconclusive_count
    status: SuspicionStatus = "cleared" if good_count else "confirmed" if is_confirmed else "open"
    return FailureStreak(
        pair, mode, baseline_good_count, baseline_count, bad_count, required_count, status, inconclusive_count
    )


def _count_good_and_bad(counts: OutcomeCounts, mode: Metric) -> tuple[int, int]:
    if mode is None:
        return counts.passed, counts.failed
    bad_count = counts.found_modes.count(mode)
    return counts.run_count - bad_count - counts.unchecked_modes.count(mode), bad_count


def _list_scenario_ids(streaks: Sequence[FailureStreak]) -> list[str]:
    return sorted({streak.pair.scenario for streak in streaks})
