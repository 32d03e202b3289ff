"""Pooling of several baselines, variance between jobs, and drift."""

import random
from datetime import UTC, datetime

from mast_ci.results.runs import ScenarioInfo
from tests.support.gating import DEFAULT_POLICY, get_check, join_notices, make_results, run_gate


def assign_dates(*jobs):
    """Assign dates and commits to `jobs`, oldest first, and return them in a different order."""
    for day, job in enumerate(jobs, 1):
        job.created, job.commit = datetime(2026, 3, day, tzinfo=UTC), f"c{day:02}"
    return [*jobs[1::2], *jobs[::2]]


def make_job_with_pass_rate(rate, size=100):
    codes = ["p"] * round(3 * size * rate) + ["f"] * round(3 * size * (1 - rate))
    random.Random(rate).shuffle(codes)
    return make_results(**{f"s{n}": "".join(codes[3 * n : 3 * n + 3]) for n in range(size)})


def test_only_a_drop_beyond_the_variance_between_jobs_fails():
    history = assign_dates(*map(make_job_with_pass_rate, (0.86, 0.93, 0.77, 0.9, 0.8, 0.88)))
    assert run_gate(make_job_with_pass_rate(0.78), DEFAULT_POLICY, *history).verdict == "pass"
    assert run_gate(make_job_with_pass_rate(0.5), DEFAULT_POLICY, *history).verdict == "fail"
    assert (
        run_gate(
            make_job_with_pass_rate(0.78),
            DEFAULT_POLICY,
            *assign_dates(*map(make_job_with_pass_rate, (0.85, 0.86, 0.87) * 2)),
        ).verdict
        == "fail"
    )


def test_merged_drop_does_not_block_the_next_change():
    history = assign_dates(*map(make_job_with_pass_rate, (0.9, 0.91, 0.89, 0.9, 0.92, 0.88, 0.9, 0.7)))
    decision = run_gate(make_job_with_pass_rate(0.69), DEFAULT_POLICY, *history)
    assert (decision.verdict, decision.comparison.before.runs) == ("pass", 300)


def test_scenario_is_pooled_since_its_change_point():
    history = assign_dates(*(make_results(30, x=codes) for codes in ["ppp"] * 8 + ["fff"]))
    decision = run_gate(make_results(30, x="fff"), DEFAULT_POLICY, *history)
    (change,) = decision.comparison.still_failing
    assert (change.before.runs, decision.comparison.suspects) == (3, [])


def test_scenario_is_pooled_since_its_last_edit():
    def make_job(fingerprint):
        return make_results(fields={"scenarios": [ScenarioInfo(id="x", fingerprint=fingerprint)]}, x="ppp")

    history = assign_dates(*map(make_job, "aabaa"))
    assert run_gate(make_job("a"), DEFAULT_POLICY, *history).comparison.before.runs == 6
    assert run_gate(make_job("c"), DEFAULT_POLICY, *history).comparison.before.runs == 6


def test_earlier_deletion_is_not_attributed_to_this_change():
    history = assign_dates(make_results(3, gone="ppp"), make_results(3, kept="ppp"))
    assert run_gate(make_results(3), DEFAULT_POLICY, *history).comparison.removed == ["kept"]


def test_slow_drift_warns_with_its_commits_and_never_blocks():
    history = assign_dates(*(make_job_with_pass_rate(0.92 - 0.015 * n) for n in range(10)))
    decision = run_gate(make_job_with_pass_rate(0.78), DEFAULT_POLICY, *history)
    assert "drifting" in join_notices(decision) and "`c01..c10`" in join_notices(decision)
    assert get_check(decision, "regression.pass_rate").status == "holds"
    assert "drifting" not in join_notices(
        run_gate(
            make_job_with_pass_rate(0.85),
            DEFAULT_POLICY,
            *assign_dates(*map(make_job_with_pass_rate, (0.88, 0.82) * 4)),
        )
    )


def test_relaxed_settings_warn():
    old = {"control": {"setup": "uv sync", "blame": True, "keep": []}, "max_extra_runs": 400}
    new = {"control": {"setup": None, "blame": False, "keep": ["prompts/*"]}, "max_extra_runs": 10}
    before, after = (make_results(3, fields={"settings": settings}) for settings in (old, new))
    warnings = join_notices(run_gate(after, DEFAULT_POLICY, before))
    assert all(key in warnings for key in ("control.setup", "control.blame", "control.keep", "400 to 10"))
    assert "looser" not in join_notices(run_gate(before, DEFAULT_POLICY, after))
