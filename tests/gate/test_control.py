"""The sequential test on paired runs, and the resulting verdicts."""

import random

import pytest
from scipy.stats import binom

from mast_ci.gate.policy_checks import PolicyChecks
from mast_ci.results.baselines import Baseline
from mast_ci.results.comparison import ControlInfo, IsolationIssue
from mast_ci.results.job_results import Results
from mast_ci.results.runs import ScenarioInfo
from mast_ci.stats.sequential_test import SequentialTest, SequentialTestConfig, find_regressed_metrics
from mast_ci.stats.significance import compute_e_value
from mast_ci.stats.suspicions import SuspicionTracker
from tests.support.gating import (
    DEFAULT_POLICY,
    TODAY,
    SimulatedExecutor,
    get_check,
    join_notices,
    make_results,
    make_runs,
    run_gate,
    run_simulated_loop,
)

BASELINE = make_results(4, "pppppp", x="pppppp")


def make_paired_results(first_pass_codes, candidate_codes, control_codes, status="sound", budget=400):
    """Build results in which the scenario `x` has extra pairs, and four other scenarios pass."""
    issues = [IsolationIssue(cause="it is shared", remedy="Set it up.")] * (status != "sound")
    fields = {"control": ControlInfo(name="main", status=status, flaws=issues)}
    results = make_results(4, "pp", fields | {"settings": {"max_extra_runs": budget}}, x=first_pass_codes)
    for side, codes in ((results.runs, candidate_codes), (results.control_runs, control_codes)):
        side += make_runs("x", "p" * len(first_pass_codes) + codes, extra=True)[len(first_pass_codes) :]
    return results


@pytest.mark.parametrize("count", [1, 7, 40])
@pytest.mark.parametrize("probability", [0.5, 0.3])
def test_expected_e_value_is_at_most_one_under_the_null(count, probability):
    mean = sum(
        binom.pmf(failure_count, count, probability) * compute_e_value(failure_count, count - failure_count)
        for failure_count in range(count + 1)
    )
    assert mean == pytest.approx(1) if probability == 0.5 else mean < 1


@pytest.mark.parametrize("shards", [1, 3])
def test_misleading_history_keeps_the_false_positive_rate(shards):
    """Both sides have the same pass rate, and the test is evaluated after every batch."""
    rng, false_positive_count = random.Random(shards), 0
    for _ in range(100):
        config = SequentialTestConfig(0.2, 120 // shards, 3, shards)
        tests = [
            SequentialTest({k: {None: (30, 0)} for k in range(n, 3, shards)}, [], config)
            for n in range(shards)
        ]
        for test in tests:
            for key in test.counts[None]:
                test.add_initial_run(key, {None: True})
            tracker = SuspicionTracker(test, 0.001, 0.001)
            while requests := tracker.plan_next_runs():
                for key, is_paired in requests:
                    candidate, control = ({None: rng.random() < 0.5} for _ in range(2))
                    test.add_extra_run(key, candidate, control if is_paired else None)
            assert test.run_count <= config.max_runs
        assert find_regressed_metrics(tests) or not any(find_regressed_metrics([test]) for test in tests)
        false_positive_count += bool(find_regressed_metrics(tests))
    assert 0 < false_positive_count <= 20


@pytest.mark.parametrize("status", ["sound", "doubtful"])
def test_regression_is_detected_with_any_control_status(status):
    decision = run_gate(make_paired_results("ff", "f" * 9, "p" * 9, status), DEFAULT_POLICY, BASELINE)
    assert get_check(decision, "regression.control").message == "`x` passed 9 of 9 on main and 0 of 9 here."
    assert (decision.verdict, decision.totals.runs, decision.experiment.runs) == ("fail", 10, 18)


def test_confirmed_regression_gets_no_hint_about_old_failures():
    results = make_paired_results("ff", "f" * 9, "p" * 9, "doubtful")
    assert get_check(run_gate(results), "regression.control").status == "violated"
    assert "If these failures are old" not in join_notices(run_gate(results))


def test_fatal_mode_regression_is_detected_with_unchanged_outcomes():
    decision = run_gate(make_paired_results("mm", "m" * 12, "p" * 12), DEFAULT_POLICY, BASELINE)
    assert "FM-3.3 (Incorrect verification) in 0 of 12 on main and 12 of 12 here" in decision.reason


def test_control_not_assessed_for_a_mode_detects_no_regression():
    results = make_paired_results("mm", "m" * 12, "p" * 12)
    results.control_runs = [run.model_copy(update={"assessed": []}) for run in results.control_runs]
    for baselines in ([], [BASELINE]):
        assert (
            get_check(run_gate(results, DEFAULT_POLICY, *baselines), "regression.control").status
            == "undecided"
        )


@pytest.mark.parametrize(("status", "verdict"), [("sound", "pass"), ("doubtful", "undecided")])
def test_only_an_isolated_control_rules_out_a_regression(status, verdict):
    decision = run_gate(make_paired_results("fp", "fp" * 10, "fp" * 10, status))
    assert (decision.verdict, "Set it up." in join_notices(decision)) == (verdict, status == "doubtful")


@pytest.mark.parametrize("codes", ["p" + "f" * 29, "m" * 20])
def test_regressed_control_is_undecided(codes):
    decision = run_gate(make_paired_results(codes[-2:], codes, codes), DEFAULT_POLICY, BASELINE)
    assert (decision.verdict, get_check(decision, "regression.target_branch").scenarios) == (
        "undecided",
        ["x"],
    )


def test_unresolved_suspicion_passes_with_a_budget_hint():
    decision = run_gate(make_paired_results("fp", "fpfpf", "ppppp", budget=10), DEFAULT_POLICY, BASELINE)
    assert decision.verdict == "pass" and "raise `max_extra_runs`" in join_notices(decision)


def test_error_voids_its_pair_and_rules_out_nothing():
    assert run_gate(make_paired_results("ff", "f" * 12, "e" * 12)).verdict == "undecided"
    assert (
        run_gate(make_paired_results("ff", "e" * 12, "p" * 12), DEFAULT_POLICY, BASELINE).verdict
        == "undecided"
    )
    assert run_gate(make_paired_results("fp", "p" * 12, "e" * 12)).verdict == "undecided"
    decision = run_gate(make_paired_results("fp", "pepp", "ppep"))
    side = decision.experiment.scenarios[0]
    assert (decision.verdict, side.here.runs, side.voided) == ("pass", 2, 2)


def test_control_does_not_override_must_pass():
    results = make_paired_results("ff", "ffff", "ffff")
    results.scenarios = [ScenarioInfo(id="x", must_pass=True)]
    assert get_check(run_gate(results), "must_pass").status == "violated"


def test_trial_loop_and_stored_results_reach_the_same_verdict():
    rng = random.Random(3)
    verdicts = set()
    for rate in (0.0, 0.3, 0.6, 0.9) * 3:
        results = make_paired_results("fp", "", "", budget=40)

        def get_code(request, rate=rate):
            return "p" if request.target == "control" or request.key[0] != "x" or rng.random() < rate else "f"

        verdict = run_simulated_loop(results, SimulatedExecutor(get_code), DEFAULT_POLICY, BASELINE).verdict
        stored = Results.model_validate_json(results.model_dump_json())
        (test,) = PolicyChecks(stored, DEFAULT_POLICY, Baseline([BASELINE]), TODAY).paired_runs.shards
        assert (verdict == "fail") == bool(find_regressed_metrics([test]))
        assert verdict == run_gate(stored, DEFAULT_POLICY, BASELINE).verdict
        verdicts.add(verdict)
    assert verdicts >= {"pass", "fail"}
