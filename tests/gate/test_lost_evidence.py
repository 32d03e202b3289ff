"""Lost evidence is undecided until it is waived."""

import random

import pytest

from mast_ci.results.comparison import ControlInfo
from mast_ci.results.job_results import Results
from mast_ci.results.runs import ScenarioInfo
from tests.support.gating import (
    DEFAULT_POLICY,
    SimulatedExecutor,
    extend_default_policy,
    get_check,
    join_notices,
    make_results,
    make_runs,
    run_gate,
    run_simulated_loop,
)

CLAIM = {"mode": "FM-3.3", "step": 3, "quote": "It is booked."}
POSSIBLE = {"possible": [CLAIM], "assessed": ["FM-1.3"]}


def make_waiver_policy(**selector):
    return extend_default_policy(waivers=[{"reason": "Intended.", **selector}])


class PossibleFindingExecutor(SimulatedExecutor):
    def __init__(self, is_possible, control=None):
        super().__init__(lambda request: "p", control)
        self._is_possible = is_possible

    def execute_trials(self, requests):
        for request, run in super().execute_trials(requests):
            (claimed,) = make_runs(run.scenario, "p", extra=run.extra, **POSSIBLE)
            yield (
                request,
                claimed.model_copy(update={"trial": run.trial}) if self._is_possible(request) else run,
            )


def test_deleted_must_pass_scenario_is_undecided_unless_waived_renamed_or_unselected():
    def describe_suite(*names):
        return {
            "scenarios": [
                ScenarioInfo(id=name, fingerprint=name[0], must_pass=name[0] == "r") for name in names
            ]
        }

    baseline = make_results(fields=describe_suite("greet", "refund"), greet="ppp", refund="ppp")
    deleted = make_results(fields=describe_suite("greet"), greet="ppp")
    decision = run_gate(deleted, DEFAULT_POLICY, baseline)
    assert (decision.exit_code, get_check(decision, "evidence.must_pass").scenarios) == (3, ["refund"])
    decision = run_gate(deleted, make_waiver_policy(scenario="ref*"), baseline)
    assert (decision.verdict, decision.waived[0].scenarios) == ("pass", ["refund"])
    assert "matches no scenario" not in join_notices(decision, "note")
    for results in (
        make_results(fields=describe_suite("greet", "repay"), greet="ppp", repay="ppp"),
        make_results(fields=describe_suite("refund"), refund="ppp"),
        deleted.model_copy(update={"partial": True, "unselected": ["refund"]}),
        # The base commit has deleted it since the baseline.
        deleted.model_copy(update={"control": ControlInfo(name="main", policy={})}),
    ):
        assert run_gate(results, DEFAULT_POLICY, baseline).verdict == "pass"


def test_mode_that_one_scenario_can_no_longer_assess_is_undecided_unless_waived():
    baseline = make_results(book="ppp", greet="ppp")
    results = Results.from_runs([*make_runs("book", "ppp", assessed=[]), *make_runs("greet", "ppp")])
    decision = run_gate(results, DEFAULT_POLICY, baseline)
    assert (decision.exit_code, get_check(decision, "evidence.modes").scenarios) == (3, ["book"])
    decision = run_gate(results, make_waiver_policy(mode="FC3"), baseline)
    assert (decision.verdict, decision.waived[0].scenarios) == ("pass", ["book"])
    assert run_gate(baseline, DEFAULT_POLICY, results).verdict == "pass"


def test_mode_that_only_the_llm_judge_assessed_is_not_lost():
    baseline = Results.from_runs(make_runs("book", "fff", model={"status": "read"}))
    results = Results.from_runs(make_runs("book", "ppp", assessed=[]))
    assert run_gate(results, DEFAULT_POLICY, baseline).verdict == "pass"


@pytest.mark.parametrize(
    ("may_write_traces", "verdict", "run_count"), [(True, "undecided", 1), (False, "pass", 0)]
)
def test_one_control_run_reveals_a_lost_trace_without_a_baseline(may_write_traces, verdict, run_count):
    control = ControlInfo(name="main", may_write_traces=may_write_traces)
    results = Results.from_runs(make_runs("book", "ppp", assessed=[]), control=control)

    class TraceLosingExecutor(SimulatedExecutor):
        def execute_trials(self, requests):
            for request, run in super().execute_trials(requests):
                yield request, run if request.target == "control" else run.model_copy(update={"assessed": []})

    decision = run_simulated_loop(results, TraceLosingExecutor(lambda request: "p", control))
    assert (decision.verdict, len(results.control_runs)) == (verdict, run_count)


@pytest.mark.parametrize(("has_baseline", "has_control"), [(True, False), (True, True), (False, True)])
def test_increase_of_possible_findings_is_confirmed_with_extra_trials(has_baseline, has_control):
    control = ControlInfo(name="main") if has_control else None
    results = Results.from_runs(make_runs("book", "ppp", **POSSIBLE), control=control)
    baselines = [make_results(book="ppp")] * has_baseline
    executor = PossibleFindingExecutor(lambda request: request.target == "candidate", control)
    decision = run_simulated_loop(results, executor, DEFAULT_POLICY, *baselines)
    check = get_check(decision, "evidence.possible.FM-3.3")
    assert (decision.exit_code, check.kind, check.mode) == (3, "lost_evidence", "FM-3.3")
    assert f"({decision.totals.extra} of them extra trials)" in check.message
    for selector in ({"quote": "is booked"}, {"mode": "FM-3.3"}, {"scenario": "book"}):
        assert run_gate(results, make_waiver_policy(**selector), *baselines).verdict == "pass"


def test_possible_findings_that_the_control_shares_cost_two_pairs():
    control = ControlInfo(name="main")
    results = Results.from_runs(make_runs("book", "ppp", **POSSIBLE), control=control)
    decision = run_simulated_loop(results, PossibleFindingExecutor(lambda request: True, control))
    assert (decision.verdict, len(results.control_runs)) == ("pass", 2)


def test_unchanged_rate_of_possible_findings_rarely_blocks():
    generator = random.Random(24)

    def draw_results():
        runs = [run for index in range(6) for run in make_runs(f"s{index}", "ppp")]
        (claimed,) = make_runs("", "p", **POSSIBLE)
        update = {"possible": claimed.possible, "assessed": claimed.assessed}
        return Results.from_runs(
            [run.model_copy(update=update) if generator.random() < 0.5 else run for run in runs]
        )

    executor = PossibleFindingExecutor(lambda request: generator.random() < 0.5)
    verdicts = [
        run_simulated_loop(draw_results(), executor, DEFAULT_POLICY, draw_results()).verdict
        for _ in range(100)
    ]
    assert verdicts.count("pass") >= 99
