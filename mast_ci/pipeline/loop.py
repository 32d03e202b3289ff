"""The trial loop. It performs no I/O of its own, so a simulated executor can drive it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from typing import Protocol

from mast_ci.config.policy import Policy
from mast_ci.gate.evaluation import IncrementalGate
from mast_ci.results.baselines import Baseline
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.costs import CostUnit
from mast_ci.results.decision import Decision
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import ScheduleState, TrialRequest

_SMALL_BATCH_FRACTION = 0.7
"""Past this fraction of `job_budget`, a batch is one trial for each worker, which limits the overshoot."""


class TrialExecutor(Protocol):
    """Turns trial requests into graded runs."""

    def execute_trials(self, requests: Sequence[TrialRequest]) -> Iterable[tuple[TrialRequest, Run]]:
        """Yield each request with its run, in request order.

        If the job is cancelled, yield the finished runs and then raise.
        """
        ...

    def prepare_control(self) -> ControlInfo:
        """Set up the control and return its record, whose status is no longer `unused`."""
        ...


def run_trial_loop(
    results: Results,
    first_pass: Sequence[TrialRequest],
    executor: TrialExecutor,
    policy: Policy,
    baseline: Baseline,
    today: date,
    *,
    schedule: ScheduleState | None,
    report_progress: Callable[[str], None] = lambda _: None,
    measure_budget: Callable[[Results], Mapping[CostUnit, float]] = lambda _: {},
    regrade_baseline: Callable[[], Baseline] | None = None,
) -> Decision:
    """Execute `first_pass` and then the gate's pending trials, until the gate's decision is final.

    Runs are added to `results` in place, so the finished ones survive an exception from `executor`.
    `schedule` is the initial scheduling state, or None to run only `first_pass`. `measure_budget` returns the
    used fraction of each limit of `job_budget`. The first pass always completes.
    `regrade_baseline` replaces `baseline` after the first pass, for a judge that is unknown before it.
    """
    requests, gate = first_pass, None
    reported_steps: set[object] = set()
    try:
        while True:
            _execute_batch(requests, executor, results)
            if regrade_baseline:
                baseline, regrade_baseline = regrade_baseline(), None
            if gate is None or not all(request.is_extra for request in requests):
                gate = IncrementalGate(results, policy, baseline, today)
            decision = gate.evaluate(schedule)
            if (schedule := decision.next_schedule) is None:
                return decision
            usage = measure_budget(results)
            if exhausted_unit := next((unit for unit in usage if usage[unit] >= 1), None):
                results.exhausted_budget = exhausted_unit
                return gate.evaluate(None)
            if schedule.requires_control:
                results.control = executor.prepare_control()
                assert results.control.status != "unused"
            for check in decision.checks:
                step_key = frozenset((request.key, request.purpose) for request in check.pending_trials)
                if check.kind == "control" and step_key not in reported_steps:
                    reported_steps.add(step_key)
                    report_progress(check.message)
            requests = decision.pending_trials
            if max(usage.values(), default=0) >= _SMALL_BATCH_FRACTION:
                requests = _truncate_batch(requests, schedule.concurrency)
    finally:
        _sort_runs(results)


def _truncate_batch(requests: Sequence[TrialRequest], trial_count: int) -> list[TrialRequest]:
    """Return the first `trial_count` of `requests`, and the other half of a pair that this would split."""
    selected = {(request.key, request.number) for request in requests[:trial_count]}
    return [request for request in requests if (request.key, request.number) in selected]


def _execute_batch(requests: Sequence[TrialRequest], executor: TrialExecutor, results: Results) -> None:
    """Add the runs of `requests` to `results`. A repeated first-pass trial replaces its earlier run."""
    if not requests:
        return
    if first_pass := {(request.key, request.number) for request in requests if not request.is_extra}:
        results.runs = [
            run for run in results.runs if ((run.scenario, run.variant), run.trial) not in first_pass
        ]
    for request, run in executor.execute_trials(requests):
        (results.control_runs if request.target == "control" else results.runs).append(run)
    # Extra runs stay in execution order until the loop ends, since the gate reads only the appended ones.
    if first_pass:
        _sort_runs(results)


def _sort_runs(results: Results) -> None:
    scenario_ids = [*(info.id for info in results.scenarios), *(run.scenario for run in results.runs)]
    indexes = {scenario_id: index for index, scenario_id in enumerate(dict.fromkeys(scenario_ids))}
    for runs in (results.runs, results.control_runs):
        runs.sort(key=lambda run: (indexes.get(run.scenario, 0), run.variant or "", run.trial))
