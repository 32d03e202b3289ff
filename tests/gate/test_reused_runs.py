"""Reused runs, of which only discordant pairs are evidence."""

from datetime import UTC, datetime

from mast_ci.gate.evaluation import evaluate_gate, plan_additional_trials
from mast_ci.results.baselines import Baseline
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.runs import RecordedGrade
from mast_ci.results.trials import ScheduleState
from tests.support.gating import DEFAULT_POLICY, TODAY, make_results, run_gate


def mark_as_reused(results, baseline):
    results.runs = [
        run.model_copy(
            update={
                "reused_calls": 1,
                "reused_from": RecordedGrade(outcome=old.outcome, modes=sorted(old.modes)),
            }
        )
        for run, old in zip(results.runs, baseline.runs, strict=True)
    ]
    return results


def test_reused_failures_do_not_count_against_history():
    history = [*(make_results(20) for _ in range(30)), unlucky_baseline := make_results(20, "pff")]
    assert run_gate(make_results(20, "pff"), DEFAULT_POLICY, *history).verdict == "fail"
    assert (
        run_gate(mark_as_reused(make_results(20, "pff"), unlucky_baseline), DEFAULT_POLICY, *history).verdict
        == "pass"
    )


def test_reused_failure_requests_no_extra_trials():
    latest = make_results(3, one="fff")
    baseline = Baseline([latest, make_results(3, one="p" * 30)])
    assert plan_additional_trials(make_results(3, one="fff"), DEFAULT_POLICY, baseline, TODAY)
    assert not plan_additional_trials(
        mark_as_reused(make_results(3, one="fff"), latest), DEFAULT_POLICY, baseline, TODAY
    )
    for results, is_suspected in (
        (make_results(3, one="fff"), True),
        (mark_as_reused(make_results(3, one="fff"), latest), False),
    ):
        results.control = ControlInfo(name="main")
        assert (
            bool(evaluate_gate(results, DEFAULT_POLICY, baseline, TODAY, ScheduleState()).next_schedule)
            == is_suspected
        )


def test_discordant_pairs_block_unless_balanced():
    before = make_results(8, "ppf")
    assert run_gate(mark_as_reused(make_results(8, "pff"), before), DEFAULT_POLICY, before).verdict == "fail"
    assert run_gate(mark_as_reused(make_results(8, "pfp"), before), DEFAULT_POLICY, before).verdict == "pass"


def test_reused_runs_are_excluded_from_history():
    live, newer = (make_results(2, fields={"created": datetime(2026, 1, day, tzinfo=UTC)}) for day in (1, 2))
    assert (
        run_gate(make_results(2), DEFAULT_POLICY, live, mark_as_reused(newer, live)).comparison.before.runs
        == 6
    )
