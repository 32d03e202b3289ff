"""Each row of the verdict's table, the scheduling of its trials, and `job_budget`, through the trial loop."""

from collections import Counter

import pytest

from mast_ci.config.settings import JobBudget
from mast_ci.pipeline.job_budget import JobBudgetTracker
from mast_ci.pipeline.loop import run_trial_loop
from mast_ci.results.baselines import Baseline
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.job_results import Results
from mast_ci.results.runs import RecordedGrade, ScenarioInfo
from mast_ci.results.trials import ScheduleState, TrialRequest
from tests.support.gating import (
    DEFAULT_POLICY,
    TODAY,
    SimulatedExecutor,
    get_check,
    join_notices,
    make_results,
    make_runs,
    run_gate,
)

SCENARIO_IDS = [f"s{index}" for index in range(6)]
CLEAN_BASELINE = make_results(6, "ppp")


class SimulatedJob:
    """A job of six scenarios. `candidate` and `control` map a scenario to the cycle of its run codes."""

    def __init__(
        self,
        candidate,
        control=None,
        baseline=None,
        *,
        status="sound",
        divergence=None,
        max_extra_runs=400,
        jobs=1,
        budget=None,
        **control_fields,
    ):
        def get_code(request):
            codes = (control or {} if request.target == "control" else candidate).get(request.key[0], "p")
            return codes[(request.number - 1) % len(codes)]

        class Executor(SimulatedExecutor):
            def execute_trials(self, requests):
                for request, run in super().execute_trials(requests):
                    update = {
                        "tokens": 100,
                        "divergence": divergence if request.target == "control" else None,
                    }
                    yield request, run.model_copy(update=update)

        self.results = Results.from_runs(
            [],
            scenarios=[ScenarioInfo(id=name, fingerprint="new") for name in SCENARIO_IDS],
            settings={"max_extra_runs": max_extra_runs},
            control=status and ControlInfo(name="main", commit="base", **control_fields),
        )
        executor, baselines = Executor(get_code, self.results.control, status), [baseline] * bool(baseline)
        self.decision = run_trial_loop(
            self.results,
            [TrialRequest((name, None), number) for name in SCENARIO_IDS for number in (1, 2, 3)],
            executor,
            DEFAULT_POLICY,
            Baseline(baselines),
            TODAY,
            schedule=ScheduleState(concurrency=jobs),
            measure_budget=(budget or JobBudgetTracker(JobBudget())).measure_usage,
        )
        self.verdict = self.decision.verdict
        self.batches = executor.batches[1:]
        stored = Results.model_validate_json(self.results.model_dump_json())
        assert run_gate(stored, DEFAULT_POLICY, *baselines).model_dump() == self.decision.model_dump()


@pytest.mark.parametrize(
    ("baseline_commit", "base_code", "verdict"),
    [("older", "p", "fail"), ("older", "f", "pass"), ("base", "f", "pass")],
)
def test_scenario_without_a_pass_is_suspected_unless_the_base_commit_shows_the_same(
    baseline_commit, base_code, verdict
):
    baseline = make_results(6, fields={"commit": baseline_commit}, s0="fff")
    job = SimulatedJob({"s0": "f"}, {"s0": base_code}, baseline)
    assert (job.verdict, job.results.control.status == "unused") == (verdict, baseline_commit == "base")
    assert job.decision.experiment.known_failures == ["s0"] * (verdict == "pass")


@pytest.mark.parametrize(
    ("baseline", "only_scenarios_changed", "verdict"),
    [(None, False, "undecided"), (CLEAN_BASELINE, False, "undecided"), (None, True, "pass")],
)
def test_scenario_that_neither_side_passes(baseline, only_scenarios_changed, verdict):
    job = SimulatedJob({"s0": "f"}, {"s0": "f"}, baseline, only_scenarios_changed=only_scenarios_changed)
    assert (job.verdict, "Known failure" in join_notices(job.decision)) == (verdict, verdict == "pass")


@pytest.mark.parametrize("control_codes", ["f" * 27 + "p", "f" * 49 + "p"])
def test_rarely_passing_scenario_without_a_baseline_gets_pairs_until_both_sides_pass(control_codes):
    assert SimulatedJob({"s0": "f" * 27 + "p"}, {"s0": control_codes}).verdict == "pass"


@pytest.mark.parametrize("jobs", [1, 16])
def test_scenario_without_a_pass_gets_the_budget_before_weaker_suspicions(jobs):
    baseline = make_results(6, "ppppppppff", s0="pfffffffff")
    codes = dict.fromkeys(SCENARIO_IDS, "pf") | {"s0": "f" * 14 + "p"}
    job = SimulatedJob(codes, codes, baseline, max_extra_runs=30, jobs=jobs)
    assert (job.verdict, job.decision.experiment.runs >= 29) == ("pass", True)


@pytest.mark.parametrize("status", ["sound", None])
def test_job_in_which_every_run_fails_is_never_a_pass(status):
    codes = dict.fromkeys(SCENARIO_IDS, "f")
    job = SimulatedJob(codes, codes, make_results(6, "fff"), status=status)
    assert (job.verdict, get_check(job.decision, "runs.passed").status) == ("undecided", "undecided")


@pytest.mark.parametrize(
    ("divergence", "verdict"),
    [("model_response", "pass"), ("request", "undecided"), ("crash", "undecided"), (None, "undecided")],
)
def test_drop_on_both_sides_passes_only_if_the_provider_changed(divergence, verdict):
    codes = dict.fromkeys(SCENARIO_IDS, "ffp")
    job = SimulatedJob(codes, codes, CLEAN_BASELINE, divergence=divergence)
    assert (job.verdict, "provider has changed" in join_notices(job.decision)) == (verdict, verdict == "pass")


@pytest.mark.parametrize(
    ("baseline", "verdict"),
    [(None, "undecided"), (CLEAN_BASELINE, "undecided"), (make_results(6, "fpf"), "pass")],
)
def test_control_that_is_not_isolated_needs_a_baseline_without_a_drop(baseline, verdict):
    codes = dict.fromkeys(SCENARIO_IDS, "ffp")
    assert SimulatedJob(codes, codes, baseline, status="doubtful").verdict == verdict


@pytest.mark.parametrize("broken_ids", [["s0"], SCENARIO_IDS])
def test_control_that_passes_nothing_clears_nothing(broken_ids):
    job = SimulatedJob({"s0": "ffp"}, dict.fromkeys(broken_ids, "f"))
    assert (job.verdict, "control.setup" in get_check(job.decision, "regression.control").hint) == (
        "undecided",
        True,
    )


@pytest.mark.parametrize("codes", ["ffp", "m"])
def test_drop_in_every_scenario_is_detected_without_a_baseline(codes):
    assert SimulatedJob(dict.fromkeys(SCENARIO_IDS, codes)).verdict == "fail"


@pytest.mark.parametrize("max_extra_runs", [0, 1, 2, 9])
def test_total_regression_never_passes_for_lack_of_budget(max_extra_runs):
    job = SimulatedJob({"s0": "f"}, None, CLEAN_BASELINE, max_extra_runs=max_extra_runs)
    assert (job.verdict, job.decision.experiment.runs <= max_extra_runs) == ("undecided", True)


def test_edited_scenario_with_three_bad_trials_is_only_suspected():
    baseline = make_results(6, fields={"scenarios": [{"id": "s0", "fingerprint": "old"}]})
    for status in ("sound", None):
        assert SimulatedJob({"s0": "fff" + "p" * 99}, None, baseline, status=status).verdict == "pass"


@pytest.mark.parametrize(("codes", "verdict", "trial_count"), [("fm", "fail", 8), ("fffffp", "pass", 6)])
def test_new_scenario_blocks_once_it_rejects_a_pass_rate_of_half(codes, verdict, trial_count):
    job = SimulatedJob({"s0": codes}, new_scenarios=["s0"])
    assert (job.verdict, job.results.control.status) == (verdict, "unused")
    assert sum(run.scenario == "s0" for run in job.results.runs) == trial_count


@pytest.mark.parametrize(
    ("baseline_codes", "verdict", "extra_count"),
    [("pfp", "undecided", 50), ("p" + "f" * 20, "undecided", 80), ("fff", "pass", 0)],
)
def test_scenario_that_stops_passing_without_a_control(baseline_codes, verdict, extra_count):
    job = SimulatedJob({"s0": "f"}, None, make_results(6, s0=baseline_codes), status=None)
    assert (job.verdict, job.decision.totals.extra) == (verdict, extra_count)


@pytest.mark.parametrize("control", [ControlInfo(name="main"), None])
def test_reused_passes_do_not_clear_a_live_failure(control):
    results = make_results(6, fields={"control": control, "settings": {"max_extra_runs": 0}}, s0="ppf")
    assert run_gate(results, DEFAULT_POLICY, CLEAN_BASELINE).verdict == "pass"
    fields = {"reused_from": RecordedGrade(outcome="passed"), "reused_calls": 1, "model_calls": 1}
    results.runs[:2] = make_runs("s0", "pp", **fields)
    assert run_gate(results, DEFAULT_POLICY, CLEAN_BASELINE).verdict == "undecided"


@pytest.mark.parametrize("status", ["sound", None])
def test_concurrency_shortens_the_proof_with_few_more_runs(status):
    serial, parallel = (
        SimulatedJob({"s0": "f"}, None, CLEAN_BASELINE, status=status, jobs=jobs) for jobs in (1, 16)
    )
    assert serial.verdict == parallel.verdict == "fail"
    assert len(parallel.batches) < len(serial.batches)
    assert sum(map(len, parallel.batches)) <= sum(map(len, serial.batches)) + 16


def test_token_budget_ends_in_a_verdict_with_whole_pairs():
    job = SimulatedJob({"s0": "f"}, budget=JobBudgetTracker(JobBudget(tokens=2300)))
    assert (job.verdict, job.results.exhausted_budget, job.results.incomplete) == ("undecided", "tokens", [])
    assert "`job_budget.tokens`" in get_check(job.decision, "regression.control").hint
    assert Counter(request.target for batch in job.batches for request in batch) == {
        "candidate": 3,
        "control": 3,
    }


@pytest.mark.parametrize(("codes", "verdict"), [("f", "undecided"), ("pfp", "pass")])
def test_time_budget_lets_the_first_pass_complete(codes, verdict):
    budget = JobBudgetTracker(JobBudget(seconds=60), clock=iter([0, 61]).__next__)
    job = SimulatedJob({"s0": codes}, None, CLEAN_BASELINE, budget=budget)
    assert (job.verdict, len(job.results.runs), job.results.control.status) == (verdict, 18, "unused")
    assert ("`job_budget.seconds`" in join_notices(job.decision)) == (verdict == "pass")
