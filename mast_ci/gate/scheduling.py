"""Selects the trials to run after the first pass. The phases run in this order:

1. `live_reruns`: repeat, without reuse, the failures that only replayed the baseline's responses.
2. `sequential_test`: screen suspected regressions, and test them in pairs with the control.
3. `cost_comparison`: measure the control's cost, if the policy limits it and there is no baseline.
4. `baseline_tests`: test new scenarios, and whatever has no control, with the candidate alone.

Only the sequential test is re-entered, since the pairs of a later phase can raise a suspicion.
Each phase requests about as many trials at once as the executor runs concurrently.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mast_ci.gate.alphas import count_cost_limits
from mast_ci.gate.check import compute_verdict
from mast_ci.gate.control import CONTROL_RULE
from mast_ci.gate.policy_checks import PolicyChecks
from mast_ci.gate.reuse import get_repeated_failures, is_affected_by_reuse
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.decision import CheckResult
from mast_ci.results.trials import ScheduleState, TrialPurpose, TrialRequest
from mast_ci.stats.sequential_test import find_regressed_metrics
from mast_ci.stats.suspicions import SampleRequest, SuspicionTracker
from mast_ci.wording import format_names, format_scenario_label

_RUNS_PER_PAIR = 2


@dataclass(frozen=True)
class SchedulingStep:
    """One iteration of the trial loop."""

    next_schedule: ScheduleState
    checks: Sequence[CheckResult] = ()
    """The checks that have pending trials."""
    pending_trials: Sequence[TrialRequest] = ()
    """The union of the checks' pending trials, in execution order."""


def plan_next_step(checks: PolicyChecks, schedule: ScheduleState) -> SchedulingStep | None:
    """Return the first step from `schedule.phase` onwards, or None if no further run is needed."""
    if checks.evidence.results.exhausted_budget:
        return None
    if schedule.requires_control:
        schedule = replace(schedule, requires_control=False)
    if schedule.phase == "live_reruns":
        if step := _plan_live_reruns(checks, schedule):
            return step
        schedule = replace(schedule, phase="sequential_test")
    control = checks.evidence.results.control
    if control and control.status != "unavailable" and checks.paired_runs:
        (tracker,) = checks.paired_runs.trackers
        if step := _ControlScheduler(checks, control, tracker).plan_step(schedule):
            return step
    if pending_checks := plan_baseline_tests(checks):
        requests = dict.fromkeys(request for check in pending_checks for request in check.pending_trials)
        if control and control.status == "unused" and any(r.target == "control" for r in requests):
            return SchedulingStep(replace(schedule, phase="baseline_tests", requires_control=True))
        return SchedulingStep(replace(schedule, phase="baseline_tests"), pending_checks, list(requests))
    return None


def _plan_live_reruns(checks: PolicyChecks, schedule: ScheduleState) -> SchedulingStep | None:
    """Request a live trial for each reused run whose repeated failure counts against a check."""
    evidence = checks.evidence
    reruns = {
        TrialRequest(classified.key, classified.run.trial, response_source="live"): classified.run
        for classified in evidence.all_runs
        if get_repeated_failures(classified.run)
    }
    pending_checks = [
        check.model_copy(update={"pending_trials": requests})
        for check in (checks.check_results if reruns else ())
        if check.status in ("violated", "undecided")
        if (requests := [r for r, run in reruns.items() if is_affected_by_reuse(check, run, evidence.modes)])
    ]
    if not (required := {request for check in pending_checks for request in check.pending_trials}):
        return None
    return SchedulingStep(schedule, pending_checks, [request for request in reruns if request in required])


def plan_baseline_tests(checks: PolicyChecks) -> list[CheckResult]:
    """Return the checks that request trials to compare with the baseline, new scenarios first."""
    # No trial can undo a `fail`, and a change that breaks every scenario must stay cheap.
    results = checks.evidence.results
    if results.incomplete or results.exhausted_budget or compute_verdict(checks.check_results) == "fail":
        return []
    pending_checks = (check for check in checks.check_results if check.pending_trials)
    return sorted(pending_checks, key=lambda check: check.kind != "new_scenarios")


class _ControlScheduler:
    """Plans the phases that use the control. It is prepared only when the first pair is due."""

    def __init__(self, checks: PolicyChecks, control: ControlInfo, tracker: SuspicionTracker) -> None:
        self._checks = checks
        self._tracker = tracker
        self._test = tracker.test
        self._is_prepared = control.status != "unused"
        self._max_runs = tracker.test.config.max_runs

    def plan_step(self, schedule: ScheduleState) -> SchedulingStep | None:
        if (step := self._plan_sequential_test(schedule)) or schedule.phase == "baseline_tests":
            return step
        return self._plan_cost_comparison(replace(schedule, phase="cost_comparison"))

    def _plan_sequential_test(self, schedule: ScheduleState) -> SchedulingStep | None:
        if not (samples := self._tracker.plan_next_runs(schedule.concurrency)):
            return None
        if not self._is_prepared and any(sample.is_paired for sample in samples):
            return SchedulingStep(replace(schedule, requires_control=True))
        return self._build_step(schedule, samples, "paired_test", "Suspected regression")

    def _plan_cost_comparison(self, schedule: ScheduleState) -> SchedulingStep | None:
        test = self._test
        pair_count = (self._max_runs - test.run_count) // _RUNS_PER_PAIR
        if (
            not count_cost_limits(self._checks.evidence.policy)
            or pair_count <= 0
            or find_regressed_metrics([test])
        ):
            return None
        keys = [key for key in self._checks.cost_check.list_unmeasured_keys() if key in test.counts[None]]
        if not keys:
            return None
        if not self._is_prepared:
            return SchedulingStep(replace(schedule, requires_control=True))
        samples = [SampleRequest(key, True) for key in keys[:pair_count]]
        next_schedule = replace(schedule, phase="baseline_tests")
        return self._build_step(next_schedule, samples, "cost_comparison", "Comparing costs")

    def _build_step(
        self,
        next_schedule: ScheduleState,
        samples: Sequence[SampleRequest],
        purpose: TrialPurpose,
        title: str,
    ) -> SchedulingStep:
        names = format_names(dict.fromkeys(format_scenario_label(*sample.key) for sample in samples))
        run_count = self._test.run_count
        check = CheckResult(
            rule=CONTROL_RULE,
            status="undecided",
            message=f"{title}: {names}; {run_count:,} of {self._max_runs:,} extra runs spent.",
            statistics={"run_count": run_count, "limit": self._max_runs},
            pending_trials=list(self._request_trials(samples, purpose)),
        )
        return SchedulingStep(next_schedule, [check], check.pending_trials)

    def _request_trials(
        self, samples: Sequence[SampleRequest], purpose: TrialPurpose
    ) -> Iterator[TrialRequest]:
        """Yield the trials of `samples`. The two trials of a pair are adjacent, in alternating order."""
        last_numbers = dict(self._checks.evidence.last_trial_numbers)
        for sample in samples:
            last_numbers[sample.key] += 1
            number = last_numbers[sample.key]
            if not sample.is_paired:
                yield TrialRequest(sample.key, number, "candidate", "screening")
                continue
            candidate = TrialRequest(sample.key, number, "candidate", purpose)
            control = TrialRequest(sample.key, number, "control", purpose)
            yield from (control, candidate) if number % 2 else (candidate, control)
