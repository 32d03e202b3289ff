"""The trial loop, driven by a simulated executor."""

import pytest

from mast_ci.results.comparison import ControlInfo
from mast_ci.results.job_results import Results
from mast_ci.results.runs import RecordedGrade
from mast_ci.results.trials import TrialRequest
from tests.support.gating import (
    DEFAULT_POLICY,
    SimulatedExecutor,
    get_check,
    make_policy,
    make_results,
    run_gate,
    run_simulated_loop,
)

BASELINE = make_results(3, "pppppp")
FIRST_PASS = [TrialRequest((f"s{index}", None), number) for index in range(3) for number in (1, 2)]


def run_loop(get_code, *baselines, control_status="sound"):
    results = Results.from_runs([], control=ControlInfo(name="main") if control_status else None)
    executor = SimulatedExecutor(get_code, results.control, control_status)
    decision = run_simulated_loop(results, executor, DEFAULT_POLICY, *baselines, first_pass=FIRST_PASS)
    return decision, results, [request for batch in executor.batches[1:] for request in batch]


def fail_first_scenario(request):
    return "f" if request.key[0] == "s0" and request.target == "candidate" else "p"


def test_clean_first_pass_requests_no_trial_and_no_control():
    decision, results, extra_requests = run_loop(lambda _: "p", BASELINE)
    assert (decision.verdict, results.control.status, extra_requests) == ("pass", "unused", [])


def test_regression_is_confirmed_by_pairs_in_alternating_order():
    decision, results, requests = run_loop(fail_first_scenario)
    assert get_check(decision, "regression.control").status == "violated"
    assert [(request.target, request.number) for request in requests[:4]] == [
        ("control", 3),
        ("candidate", 3),
        ("candidate", 4),
        ("control", 4),
    ]
    assert decision.model_dump() == run_gate(results).model_dump()


@pytest.mark.parametrize("control_status", [None, "unavailable"])
def test_baseline_tests_decide_without_a_usable_control(control_status):
    decision, results, requests = run_loop(fail_first_scenario, BASELINE, control_status=control_status)
    assert (decision.verdict, results.control_runs) == ("fail", [])
    assert {request.target for request in requests} <= {"candidate"}


def test_screening_clears_a_chance_failure_without_the_control():
    decision, results, requests = run_loop(
        lambda request: "f" if (request.key[0], request.number) == ("s0", 1) else "p",
        make_results(3, "ppf" * 10, s0="p" * 29 + "f"),
    )
    assert (decision.verdict, results.control.status) == ("pass", "unused")
    assert {(request.key[0], request.target) for request in requests} == {("s0", "candidate")}


def test_live_rerun_replaces_a_failure_that_was_only_reused():
    results = make_results(a="pfp")
    results.runs[1] = results.runs[1].model_copy(update={"reused_from": RecordedGrade(outcome="failed")})
    executor = SimulatedExecutor(lambda _: "p")
    decision = run_simulated_loop(results, executor, make_policy(max_failed=0))
    assert executor.batches == [[TrialRequest(("a", None), 2, response_source="live")]]
    assert (decision.verdict, [run.trial for run in results.runs]) == ("pass", [1, 2, 3])


def test_finished_runs_survive_an_executor_error():
    def get_code(request):
        if request.key[0] == "s1":
            raise InterruptedError
        return "p"

    results = Results.from_runs([])
    with pytest.raises(InterruptedError):
        run_simulated_loop(results, SimulatedExecutor(get_code), first_pass=FIRST_PASS)
    assert [run.scenario for run in results.runs] == ["s0", "s0"]


def test_scheduling_fields_are_not_stored():
    stored = run_gate(make_results(20, s0="fff"), DEFAULT_POLICY, make_results(20)).model_dump_json()
    assert "pending_trials" not in stored and "next_schedule" not in stored
