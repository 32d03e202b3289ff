"""The gate's entry point."""

from datetime import date

from mast_ci.config.policy import Policy
from mast_ci.gate.check import compute_verdict, get_non_blocking_warnings
from mast_ci.gate.comparison import compare_with_baseline
from mast_ci.gate.policy_checks import PolicyChecks
from mast_ci.gate.scheduling import SchedulingStep, plan_baseline_tests, plan_next_step
from mast_ci.gate.summary import (
    compute_mode_tallies,
    compute_totals,
    find_primary_check,
    format_reason,
    list_applied_waivers,
)
from mast_ci.results.baselines import Baseline
from mast_ci.results.decision import Decision
from mast_ci.results.job_results import Results
from mast_ci.results.trials import ScheduleState, TrialRequest


def evaluate_gate(
    results: Results, policy: Policy, baseline: Baseline, today: date, schedule: ScheduleState | None = None
) -> Decision:
    """Apply `policy` to `results` and `baseline`. `today` determines which waivers have expired.

    With a `schedule`, the gate may request more runs. The decision is then interim: it is undecided, and has
    `pending_trials` and a `next_schedule` but no comparison or notices. Without one, it is always final.
    """
    return IncrementalGate(results, policy, baseline, today).evaluate(schedule)


class IncrementalGate:
    """Evaluates `results` after each batch of trials, without pooling the baseline each time.

    Between two calls of `evaluate`, extra runs may be appended and the control may be prepared. Any other
    change to `results` needs a new instance.
    """

    def __init__(self, results: Results, policy: Policy, baseline: Baseline, today: date) -> None:
        self._baseline = baseline
        self._checks = PolicyChecks(results, policy, baseline, today)
        self._totals = compute_totals(self._checks.evidence)

    def evaluate(self, schedule: ScheduleState | None) -> Decision:
        """Return what `evaluate_gate` would."""
        checks = self._checks
        checks.add_new_runs()
        if schedule:
            checks.evidence.concurrency = schedule.concurrency
            if schedule.requires_control:
                checks.update_control()
            if step := plan_next_step(checks, schedule):
                return self._build_interim_decision(step)
        return _build_final_decision(checks, self._baseline)

    def _build_interim_decision(self, step: SchedulingStep) -> Decision:
        extra_count = len(self._checks.evidence.all_runs) - self._totals.runs
        return Decision(
            verdict="undecided",
            blocks=True,
            reason="The gate needs more trials.",
            totals=self._totals.model_copy(update={"extra": extra_count}),
            checks=list(step.checks),
            pending_trials=list(step.pending_trials),
            next_schedule=step.next_schedule,
        )


def plan_additional_trials(
    results: Results, policy: Policy, baseline: Baseline, today: date
) -> list[TrialRequest]:
    """Return the trials that the tests against `baseline` still need, without building a decision."""
    pending_checks = plan_baseline_tests(PolicyChecks(results, policy, baseline, today))
    return list(dict.fromkeys(request for check in pending_checks for request in check.pending_trials))


def _build_final_decision(checks: PolicyChecks, baseline: Baseline) -> Decision:
    evidence, check_results = checks.evidence, checks.check_results
    # An incomplete job is always undecided, but its proven violations still block.
    verdict = "undecided" if evidence.results.incomplete else compute_verdict(check_results)
    blocks = any(result.blocks for result in check_results)
    totals = compute_totals(evidence)
    comparison = compare_with_baseline(evidence, checks.pairing, baseline)
    if comparison and checks.regression_check:
        comparison = checks.regression_check.add_statistics(comparison)
    return Decision(
        verdict=verdict,
        blocks=blocks,
        reason=format_reason(verdict, check_results, totals, comparison, bool(evidence.results.control_runs)),
        primary_check=find_primary_check(verdict, check_results),
        totals=totals,
        checks=check_results,
        tallies=list(compute_mode_tallies(evidence, check_results)),
        not_assessed=[mode for mode in evidence.modes if mode not in evidence.assessed_modes],
        waived=list(list_applied_waivers(evidence, checks.lost_evidence_check)),
        notices=[
            *(() if blocks else get_non_blocking_warnings(verdict, evidence.policy)),
            *checks.get_notices(),
        ],
        comparison=comparison,
        experiment=checks.control_check and checks.control_check.build_result(),
        cost=checks.cost_check.build_result(),
    )
