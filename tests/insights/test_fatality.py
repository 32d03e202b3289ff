from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.insights.analysis import compute_insights
from mast_ci.insights.estimates import (
    compute_increase_p_value,
    estimate_clustered_proportion,
    estimate_proportion,
    estimate_ratio,
)
from mast_ci.insights.fatality import classify_modes
from mast_ci.results.findings import JudgeReview
from mast_ci.results.job_results import JudgeInfo, Results
from mast_ci.results.runs import RecordedGrade
from mast_ci.stats.exact_test import Stratum, compute_exact_p_value
from mast_ci.stats.student_t import compute_t_critical_value
from tests.support.histories import (
    BENIGN_MODE,
    FATAL_MODE,
    NULL_GENERATORS,
    STEP_CHANGE_MODE,
    generate_known_effects,
    make_commit_hash,
    make_commit_results,
    make_history,
    make_run,
)

JUDGED_BY_MODEL = JudgeReview(status="read")


def get_fatality(*results, mode=FATAL_MODE):
    return next(item for item in classify_modes(make_history(*results).runs) if item.mode == mode)


def build_correlated_runs(scenarios=30, trials=(1,), **fields):
    """Return runs in which odd-numbered scenarios, and only those, fail and have the mode."""
    return [
        make_run(n, trial, n % 2 == 1, [FATAL_MODE] * (n % 2), **fields)
        for n in range(scenarios)
        for trial in trials
    ]


@pytest.mark.parametrize("trials", [3, 1])
def test_injected_fatal_mode_benign_mode_and_change_point_are_detected(trials):
    result = compute_insights(
        make_history(*generate_known_effects(Random(1), commits=16, step_at=7, trials=trials)), {}
    )
    verdicts = {item.mode: item.verdict for item in result.fatality}
    assert (result.policy_line, verdicts[BENIGN_MODE]) == ("fatal: [FM-3.3]", "benign")
    (trend,) = result.trends
    steps = [(item.mode, trend.points[step.at].commit) for item in trend.series for step in item.steps]
    assert steps == [(STEP_CHANGE_MODE, make_commit_hash(7))]
    assert result.backlog[0].mode == FATAL_MODE, "the more frequent benign mode must not rank first"


def test_noise_rarely_produces_fatal_mode():
    samples = [make_history(*draw(Random(seed))) for draw in NULL_GENERATORS.values() for seed in range(10)]
    false_positive_count = sum(
        any(item.verdict == "fatal" for item in classify_modes(run_history.runs)) for run_history in samples
    )
    assert false_positive_count <= 0.05 * len(samples)


def test_fatal_verdict_requires_many_scenarios_when_trials_are_identical():
    assert get_fatality(Results.from_runs(build_correlated_runs(4, range(50)))).verdict == "too little data"
    assert get_fatality(Results.from_runs(build_correlated_runs(30))).verdict == "fatal"


def test_single_scenario_with_varying_trials_is_significant():
    assert (
        get_fatality(
            Results.from_runs([make_run("only", n, n % 2 == 1, [FATAL_MODE] * (n % 2)) for n in range(30)])
        ).verdict
        == "fatal"
    )


@pytest.mark.parametrize("fields", [{"extra": True}, {"recorded": RecordedGrade(outcome="failed")}])
def test_extra_trials_and_replays_are_excluded(fields):
    result = get_fatality(
        Results.from_runs(build_correlated_runs(2) + build_correlated_runs(30, [2], **fields))
    )
    assert (result.verdict, result.in_failed.runs) == ("too little data", 1)


def test_benign_verdict_requires_sufficient_data():
    def build_uncorrelated_results(scenarios):
        return Results.from_runs(
            [make_run(n, 1, n % 2 == 1, [FATAL_MODE] * (n % 4 < 2)) for n in range(scenarios)]
        )

    assert [get_fatality(build_uncorrelated_results(size)).verdict for size in (12, 400)] == [
        "too little data",
        "benign",
    ]


def test_system_is_controlled_as_confounder():
    weak = [make_run(n, 1, n % 10 > 0, [FATAL_MODE]) for n in range(100)]
    strong = [make_run(n, 1, n % 10 == 0) for n in range(100)]
    result = get_fatality(Results.from_runs(weak, system="weak"), Results.from_runs(strong, system="strong"))
    assert (result.p_value, result.lift.value) == (1, pytest.approx(1))


def test_commit_is_controlled_as_confounder():
    before = [make_run(n, 1, n % 10 == 0) for n in range(100)]
    after = [make_run(n, 1, n % 10 > 0, [FATAL_MODE]) for n in range(100)]
    assert get_fatality(make_commit_results(0, before), make_commit_results(1, after)).p_value == 1


def test_mode_correlated_only_with_scenario_difficulty_is_not_fatal():
    hard = [make_run(f"hard-{n}", trial, trial > 1, [FATAL_MODE]) for n in range(30) for trial in range(8)]
    easy = [make_run(f"easy-{n}", trial, trial == 0) for n in range(30) for trial in range(8)]
    result = get_fatality(Results.from_runs(hard + easy))
    assert (result.verdict, "hard scenarios" in result.reason) == ("too little data", True)


def test_contract_findings_are_excluded_from_lift_but_kept_in_backlog():
    result = compute_insights(
        make_history(Results.from_runs(build_correlated_runs(60, source="contract"))), {}
    )
    assert (result.policy_line, result.fatality[0].verdict) == (None, "too little data")
    assert "by definition" in result.fatality[0].reason
    assert result.backlog[0].score == 0.5


def test_failures_only_judge_scope_adds_note():
    runs = [
        run.model_copy(update={"model": JUDGED_BY_MODEL if run.outcome == "failed" else None})
        for run in build_correlated_runs(60, source="model")
    ]
    result = compute_insights(make_history(Results.from_runs(runs, judge=JudgeInfo(model="m"))), {})
    assert (result.policy_line, result.fatality[0].lift) == (None, None)
    assert "`judge.scope: all`" in result.notes[0]

    all_judged = Results.from_runs(
        build_correlated_runs(60, source="model", model=JUDGED_BY_MODEL),
        judge=JudgeInfo(model="m", scope="all"),
    )
    result = compute_insights(make_history(all_judged), {})
    assert (result.policy_line, result.notes) == ("fatal: [FM-3.3]", [])


def test_unassessed_and_unjudged_runs_are_not_negatives():
    runs = [make_run(n, 1, True, [FATAL_MODE], model=JUDGED_BY_MODEL) for n in range(30)]
    runs += [make_run(n, 2, False, assessed=[BENIGN_MODE], model=JUDGED_BY_MODEL) for n in range(30)]
    runs += [make_run(n, 3, False, model=JudgeReview(status="unjudged")) for n in range(30)]
    assert get_fatality(Results.from_runs(runs, judge=JudgeInfo(model="m", scope="all"))).lift is None


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 10, 100])
def test_t_quantile_matches_scipy(freedom):
    stats = pytest.importorskip("scipy.stats")
    assert compute_t_critical_value(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=0.003)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=20))
def test_clustered_interval_contains_independent_interval(pairs):
    scenarios = [(min(hits, runs), runs) for hits, runs in pairs]
    size = sum(runs for _, runs in scenarios)
    result = estimate_clustered_proportion(scenarios, size)
    independent = estimate_proportion(result.value, size)
    assert 0 <= result.low <= independent.low + 1e-12 <= independent.high <= result.high + 1e-12 <= 1 + 1e-12


@pytest.mark.parametrize("hits", [450, 500, 525, 550, 600, 800])
def test_normal_approximation_matches_exact_test(hits):
    tables = [Stratum(500, 1000, hits, 1000), Stratum(30, 100, 30, 100)]
    assert compute_increase_p_value(tables) == pytest.approx(
        compute_exact_p_value(tables), rel=0.01, abs=1e-12
    )


@given(*[st.integers(0, 20)] * 2)
def test_lift_is_within_its_interval(numerator, denominator):
    lift = estimate_ratio(estimate_proportion(numerator / 20, 20), estimate_proportion(denominator / 20, 20))
    assert (lift.value is None, lift.high is None) == (denominator == 0, denominator == 0)
    assert not denominator or lift.low <= lift.value <= lift.high


ANY_RUN = st.builds(
    make_run,
    st.integers(0, 3),
    st.just(1),
    st.sampled_from([True, False, None]),
    st.lists(st.sampled_from([FATAL_MODE, BENIGN_MODE]), max_size=3),
    st.sampled_from(["rule", "contract", "model"]),
    assessed=st.sampled_from([[], [FATAL_MODE], [FATAL_MODE, BENIGN_MODE]]),
    variant=st.sampled_from([None, "b"]),
    model=st.sampled_from([None, JUDGED_BY_MODEL, JudgeReview(status="unjudged")]),
)


@given(st.lists(st.lists(ANY_RUN, min_size=1, max_size=10), min_size=1, max_size=4))
def test_backlog_includes_every_observed_mode(batches):
    result = compute_insights(
        make_history(*(make_commit_results(n, runs) for n, runs in enumerate(batches))), {}
    )
    observed_modes = {mode for runs in batches for item in runs for mode in item.modes}
    assert {item.mode for item in result.backlog} == observed_modes
    assert all(0 <= item.score <= item.prevalence.value <= 1 for item in result.backlog)


def test_mode_is_not_fatal_while_its_interval_includes_no_effect():
    """Three scenarios with many trials give a small p-value, but a wide interval across scenarios."""
    runs = [
        make_run(scenario, trial, trial % 2 == 1, [FATAL_MODE] * (scenario == 0 and trial % 2 == 1))
        for scenario in range(3)
        for trial in range(40)
    ]
    result = get_fatality(Results.from_runs(runs))
    assert result.p_value < 0.05 and result.lift.low <= 1
    assert result.verdict == "too little data"
