"""The comparison of tokens, cost and duration with the base."""

import random

import pytest
from pydantic import ValidationError
from scipy.stats import t

from mast_ci.config.policy import Policy
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.job_results import Results
from mast_ci.results.runs import ModelUsage, Run
from mast_ci.stats.welch_test import compute_mean_increase_p_value, compute_t_tail
from tests.support.gating import DEFAULT_POLICY, extend_default_policy, get_check, join_notices, run_gate

TOKEN_LIMIT_POLICY = extend_default_policy(regression={"tokens": "+25%"})


def make_cost_results(scenarios=3, trials=3, **fields):
    keys = [(f"s{n}", trial) for n in range(scenarios) for trial in range(1, trials + 1)]
    return Results.from_runs([Run(scenario=name, trial=n, outcome="passed", **fields) for name, n in keys])


def test_large_increase_warns_by_default_and_blocks_under_a_limit():
    before, after = make_cost_results(tokens=1000), make_cost_results(tokens=100_000)
    decision = run_gate(after, DEFAULT_POLICY, before)
    assert decision.verdict == "pass" and "from 1,000 to 100,000" in join_notices(decision)
    assert [(change.before, change.after) for change in decision.cost.per_run[:2]] == [
        (1000, 100_000),
        (None, None),
    ]
    assert get_check(run_gate(after, TOKEN_LIMIT_POLICY, before), "regression.tokens").status == "violated"
    assert run_gate(make_cost_results(tokens=1250), TOKEN_LIMIT_POLICY, before).verdict == "pass"


@pytest.mark.parametrize(("scenarios", "trials", "verdict"), [(1, 3, "fail"), (6, 1, "fail"), (1, 1, "pass")])
def test_increase_blocks_only_with_enough_runs(scenarios, trials, verdict):
    before, after = (make_cost_results(scenarios, trials, tokens=tokens) for tokens in (1000, 2000))
    decision = run_gate(after, TOKEN_LIMIT_POLICY, before)
    assert decision.verdict == verdict and ("could be chance" in join_notices(decision)) == (
        verdict == "pass"
    )


def test_unmeasured_control_is_reported():
    after = make_cost_results(tokens=100_000)
    assert not join_notices(run_gate(after, TOKEN_LIMIT_POLICY))
    after.control = ControlInfo(name="main")
    assert "`regression.tokens` could not be checked" in join_notices(run_gate(after, TOKEN_LIMIT_POLICY))
    assert "were not compared with main" in join_notices(run_gate(after), "note") and not join_notices(
        run_gate(after)
    )
    assert "main" not in join_notices(
        run_gate(after, DEFAULT_POLICY, make_cost_results(tokens=100_000)), "note"
    )


@pytest.mark.parametrize(("status", "unchanged"), [("sound", "holds"), ("doubtful", "skipped")])
def test_non_isolated_control_detects_an_increase_but_cannot_rule_one_out(status, unchanged):
    def gate_with_control(tokens):
        control = {"control": ControlInfo(name="main", status=status)}
        after = make_cost_results(tokens=tokens).model_copy(update=control)
        after.control_runs = make_cost_results(tokens=1000).runs
        return run_gate(after, TOKEN_LIMIT_POLICY)

    assert get_check(gate_with_control(1000), "regression.tokens").status == unchanged
    assert ("could not be checked" in join_notices(gate_with_control(1000))) == (status == "doubtful")
    assert get_check(gate_with_control(9000), "regression.tokens").status == "violated"
    assert "could not be checked" not in join_notices(gate_with_control(9000))


def test_expensive_new_scenario_is_not_an_increase():
    after = make_cost_results(tokens=1000)
    after.runs += [Run(scenario="new", trial=n, outcome="passed", tokens=90_000) for n in (1, 2, 3)]
    assert run_gate(after, TOKEN_LIMIT_POLICY, make_cost_results(tokens=1000)).verdict == "pass"


def test_unknown_cost_is_undecided_in_the_candidate_and_warns_in_the_baseline():
    policy, priced, unpriced = (
        extend_default_policy(regression={"usd": "25%"}),
        make_cost_results(usd=0.01),
        make_cost_results(tokens=5),
    )
    assert run_gate(unpriced, policy, priced).verdict == "undecided"
    decision = run_gate(priced, policy, unpriced)
    assert decision.verdict == "pass" and "`regression.usd` was not checked" in join_notices(decision)
    assert run_gate(make_cost_results(usd=0.02), policy, priced).verdict == "fail"


def test_duration_limit_ignores_provider_latency():
    def make_timed_results(agent_seconds, model_seconds, model="m", **fields):
        usage = [ModelUsage(model=model)]
        return make_cost_results(
            seconds=agent_seconds + model_seconds,
            model_seconds=model_seconds,
            model_calls=2,
            tokens=9,
            usage=usage,
            **fields,
        )

    def get_verdict(after):
        return run_gate(
            after, extend_default_policy(regression={"seconds": "+50%"}), make_timed_results(1, 4)
        ).verdict

    assert get_verdict(make_timed_results(1, 12)) == "pass"
    assert get_verdict(make_timed_results(9, 4)) == get_verdict(make_timed_results(1, 12, "slower")) == "fail"
    assert get_verdict(make_timed_results(6, 0, reused_seconds=4)) == "fail"


def test_cost_limit_is_parsed_round_trips_and_warns_when_raised():
    assert {
        extend_default_policy(regression={"usd": text}).regression.usd for text in ("+25%", "25 %", 0.25)
    } == {0.25}
    for invalid in (25, "-5%", "much", True):
        with pytest.raises(ValidationError):
            extend_default_policy(regression={"usd": invalid})
    relaxed = extend_default_policy(regression={"tokens": "+150%"})
    assert Policy.model_validate(relaxed.to_dict()).regression.tokens == 1.5
    before = make_cost_results(tokens=5).model_copy(update={"policy": TOKEN_LIMIT_POLICY.to_dict()})
    assert "`regression.tokens` went from +25% to +150%" in join_notices(
        run_gate(make_cost_results(tokens=5), relaxed, before)
    )


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 4, 7, 30, 200])
def test_t_distribution_matches_scipy(degrees_of_freedom):
    for value in (0.1, 1, 2.5, 9):
        assert compute_t_tail(value, degrees_of_freedom) == pytest.approx(
            t.sf(value, degrees_of_freedom), abs=1e-12
        )


@pytest.mark.parametrize(("scenarios", "trials"), [(1, 2), (1, 3), (3, 3), (5, 1), (20, 3)])
def test_false_positive_rate_is_bounded_for_variable_token_counts(scenarios, trials):
    rng = random.Random(scenarios)
    for sample_tokens in (lambda: rng.lognormvariate(7, 1), lambda: rng.choice((1000, 5000))):
        suites = (
            [[[sample_tokens() for _ in range(trials)] for _ in "ab"] for _ in range(scenarios)]
            for _ in range(150)
        )
        assert sum(compute_mean_increase_p_value(suite, 0.25) <= 0.01 for suite in suites) <= 6


def test_variance_between_jobs_raises_the_p_value():
    suite = [([10, 10, 10], [17, 17, 17])] * 10
    assert (
        compute_mean_increase_p_value(suite, 0.5)
        < 0.01
        < compute_mean_increase_p_value(suite, 0.5, [0.6, 1, 1.4])
    )
