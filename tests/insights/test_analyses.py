"""Tests of trends, system comparison, failure signatures and the backlog."""

from datetime import date, timedelta
from random import Random

import pytest

from mast_ci.insights.analysis import compute_insights
from mast_ci.insights.trends import compute_trends
from mast_ci.reports.insights.summary import InsightSummary
from mast_ci.results.job_results import JudgeInfo, Results
from mast_ci.results.runs import ScenarioInfo
from tests.support.histories import (
    BENIGN_MODE,
    FATAL_MODE,
    NULL_GENERATORS,
    START_TIME,
    make_commit_hash,
    make_commit_results,
    make_history,
    make_run,
)


def analyze_results(*results, owners=None):
    return compute_insights(make_history(*results), owners or {})


def get_change_points(*results):
    run_history = make_history(*results)
    (trend,) = compute_trends(run_history.runs, run_history.systems)
    return [(entry.mode, step.at, step.before, step.after) for entry in trend.series for step in entry.steps]


def build_suite_runs(failing_count=0, modes=(), scenario_count=10, trials=3, **fields):
    return [
        make_run(n, trial, n < failing_count, modes, **fields)
        for n in range(scenario_count)
        for trial in range(trials)
    ]


def test_regression_and_fix_are_separate_change_points():
    commits = [make_commit_results(n, build_suite_runs(5 if 4 <= n < 7 else 0)) for n in range(12)]
    assert get_change_points(*commits) == [(None, 4, 1, 0.5), (None, 7, 0.5, 1)]


def test_noise_and_suite_changes_rarely_produce_change_points():
    samples = [
        NULL_GENERATORS[kind](Random(seed))
        for kind in ("steady commits", "changing suite")
        for seed in range(20)
    ]
    assert sum(bool(get_change_points(*results)) for results in samples) <= 0.05 * len(samples)


def test_correlated_trials_rarely_produce_change_points():
    def generate_commits(random):
        for number in range(10):
            failures = [random.random() < 0.5 for _ in range(10)]
            yield make_commit_results(
                number, [make_run(n, trial, failures[n]) for n in range(10) for trial in range(8)]
            )

    assert sum(bool(get_change_points(*generate_commits(Random(seed)))) for seed in range(20)) <= 1


def test_changed_scenario_or_judge_is_not_change_point():
    def build_scenarios(number):
        return [ScenarioInfo(id=str(n), fingerprint=str(number >= 4)) for n in range(10)]

    assert (
        get_change_points(
            *(
                make_commit_results(n, build_suite_runs(10 * (n >= 4)), scenarios=build_scenarios(n))
                for n in range(8)
            )
        )
        == []
    )
    runs = [build_suite_runs(modes=[FATAL_MODE] * (n >= 4)) for n in range(8)]
    assert get_change_points(*(make_commit_results(n, runs[n]) for n in range(8))) == [(FATAL_MODE, 4, 0, 1)]
    assert (
        get_change_points(
            *(make_commit_results(n, runs[n], judge=JudgeInfo(fingerprint=str(n >= 4))) for n in range(8))
        )
        == []
    )


def test_production_traces_are_grouped_by_day():
    first = date(2026, 5, 1)
    runs = [
        make_run(f"{day}-{n}", 1, None, [FATAL_MODE] * (day >= 6 and n < 12), date=first + timedelta(day))
        for day in range(10)
        for n in range(20)
    ]
    (line,) = InsightSummary(analyze_results(make_commit_results(0, runs))).trend_descriptions
    assert "rose from 0% to 60% at `2026-05-07`" in line


def test_change_between_nightly_runs_is_not_attributed_to_commit():
    nights = [
        Results.from_runs(
            build_suite_runs(8 * (n >= 3)), commit=make_commit_hash(0), created=START_TIME + timedelta(n)
        )
        for n in range(6)
    ]
    assert (
        "on 2026-03-04, with no new commit" in InsightSummary(analyze_results(*nights)).trend_descriptions[0]
    )


def test_comparison_uses_only_shared_scenarios():
    first = build_suite_runs(0, scenario_count=20, variant="a", tokens=100) + [
        make_run(f"own-{n}", 1, True, variant="a") for n in range(9)
    ]
    comparison = analyze_results(
        Results.from_runs(first + build_suite_runs(10, scenario_count=20, variant="b", tokens=300))
    ).comparison
    a, b = comparison.systems
    assert (comparison.scenarios, "9 scenarios" in comparison.notes[0]) == (20, True)
    assert (a.pass_rate.value, a.difference, a.tokens.value) == (1, None, 100)
    assert (b.difference.value, b.differs, b.pass_k[3], b.tokens.value) == (-0.5, True, 0.5, 300)


def test_single_differing_scenario_is_not_significant():
    runs = build_suite_runs(0, trials=50, variant="a") + build_suite_runs(1, trials=50, variant="b")
    assert not analyze_results(Results.from_runs(runs)).comparison.systems[1].differs


def test_comparison_uses_latest_commit_and_excludes_disjoint_system():
    comparison = analyze_results(
        Results.from_runs([make_run("elsewhere", 1, True)], system="other"),
        make_commit_results(0, build_suite_runs(10), system="a"),
        make_commit_results(1, build_suite_runs(0), system="a"),
        make_commit_results(1, build_suite_runs(5), system="b"),
    ).comparison
    assert [(entry.system, entry.pass_rate.value) for entry in comparison.systems] == [("a", 1), ("b", 0.5)]
    assert "`other`" in " ".join(comparison.notes)


def test_signature_reports_density_categories_and_order():
    runs = [make_run(n, 1, True, [FATAL_MODE, BENIGN_MODE] if n < 15 else []) for n in range(30)]
    (signature,) = analyze_results(
        Results.from_runs([*runs, make_run("passed", 1, False, ["FM-2.1"])])
    ).signatures
    assert (signature.failures, signature.unexplained, signature.density) == (30, 15, 1)
    assert signature.categories == {"FC1": 0.5, "FC2": 0, "FC3": 0.5}
    (pair,) = signature.pairs
    assert (pair.first, pair.together, pair.expected, pair.related, pair.ordered) == (
        FATAL_MODE,
        15,
        7.5,
        True,
        True,
    )


def test_pair_from_single_scenario_is_not_significant():
    runs = [make_run(n, trial, True, [FATAL_MODE, BENIGN_MODE] * n) for n in range(2) for trial in range(30)]
    (pair,) = analyze_results(Results.from_runs(runs)).signatures[0].pairs
    assert (pair.related, pair.ordered) == (False, False)


def test_backlog_is_ranked_by_weight_with_distinct_example_scenarios():
    runs = [make_run(f"minor-{n}", trial, True, [BENIGN_MODE]) for n in range(3) for trial in range(3)]
    runs.append(make_run("payment", 1, True, [FATAL_MODE]))
    owners = {"FC1": "design", "FC3": "evals", BENIGN_MODE: "ledger team"}
    assert [item.mode for item in analyze_results(Results.from_runs(runs)).backlog] == [
        BENIGN_MODE,
        FATAL_MODE,
    ]
    weighted = Results.from_runs(runs, scenarios=[ScenarioInfo(id="payment", weight=20)])
    first, second = analyze_results(weighted, owners=owners).backlog
    assert (first.mode, first.score, first.owner) == (FATAL_MODE, pytest.approx(2), "evals")
    assert (second.owner, len({example.scenario for example in second.examples})) == ("ledger team", 3)
