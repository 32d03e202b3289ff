import random
from functools import cache

import pytest

from mast_ci.results.job_results import Results
from tests.support.gating import (
    DEFAULT_POLICY,
    extend_default_policy,
    get_check,
    join_notices,
    make_policy,
    make_results,
    make_runs,
    run_extra_trials,
    run_gate,
)


def test_known_failures_pass_and_a_drop_or_fatal_mode_increase_blocks():
    assert run_gate(make_results(20, "pfm"), DEFAULT_POLICY, make_results(20, "mpf")).exit_code == 0
    drop = run_gate(make_results(20, "ppf"), DEFAULT_POLICY, make_results(20))
    assert drop.exit_code == 1 and drop.reason.startswith("The pass rate fell from 100% to 66.7%")
    rise = run_gate(make_results(20, "ppm"), DEFAULT_POLICY, make_results(20))
    assert [item.rule for item in rise.checks if item.blocks] == ["regression.fatal.FM-3.3"]
    assert (
        run_gate(
            make_results(20, "ppm"),
            extend_default_policy(waivers={"mode": "3.3", "reason": "r"}),
            make_results(20),
        ).exit_code
        == 0
    )


def test_false_positive_rate_is_within_false_alarm():
    rng = random.Random(7)

    def sample_code(_=None):
        return "p" if rng.random() < 0.7 else "f"

    @cache
    def make_cached_runs(name, codes):
        return make_runs(name, codes)

    def sample_results():
        return Results.from_runs(
            [
                run
                for name in "abcdefghij"
                for run in make_cached_runs(name, sample_code() + sample_code() + sample_code())
            ]
        )

    blocked = 0
    for _ in range(1000):
        before, after = sample_results(), sample_results()
        run_extra_trials(after, before, sample_code)
        blocked += run_gate(after, DEFAULT_POLICY, before).blocks
    assert 0 < blocked <= 50


@pytest.mark.parametrize(("code", "mode", "extra"), [("f", None, 15), ("m", "FM-3.3", 27)])
def test_suspected_regression_blocks_only_after_confirmation(code, mode, extra):
    results, baseline = make_results(20, s0=code * 3), make_results(20)
    stored = run_gate(results, DEFAULT_POLICY, baseline)
    [suspect] = stored.comparison.suspects
    assert (stored.exit_code, suspect.status, suspect.mode) == (0, "open", mode)
    assert run_extra_trials(results, baseline, lambda _: code)[0] == {"s0": 1}
    confirmed = run_gate(results, DEFAULT_POLICY, baseline)
    assert (confirmed.exit_code, get_check(confirmed, "regression.scenarios").scenarios) == (1, ["s0"])
    assert confirmed.totals.extra == suspect.trials_needed <= extra
    assert (confirmed.totals.pass_rate, confirmed.tallies) == (stored.totals.pass_rate, stored.tallies)
    assert confirmed.comparison.p_value == stored.comparison.p_value
    assert run_gate(make_results(20), DEFAULT_POLICY, results).comparison.before == stored.comparison.after


@pytest.mark.parametrize(("code", "verdict"), [("p", "pass"), ("e", "undecided"), ("?", "pass")])
def test_good_or_unchecked_extra_trial_stops_further_trials(code, verdict):
    results = make_results(20, s0="fff")
    assert run_extra_trials(results, make_results(20), lambda _: code) == [{"s0": 1}]
    assert run_gate(results, DEFAULT_POLICY, make_results(20)).verdict == verdict


def test_total_regression_needs_few_extra_trials():
    assert run_extra_trials(make_results(50, "fff"), make_results(50), lambda _: "f") == []
    shard = make_results(50, "fff", fields={"shard": {"index": 1, "count": 2, "suite": "x"}})
    run_extra_trials(shard, make_results(100), lambda _: "f")
    decision = run_gate(shard, DEFAULT_POLICY, make_results(100))
    assert decision.verdict == "fail" and decision.totals.extra <= 250


def test_shard_requests_the_same_trials_as_the_full_suite():
    infos, baseline = [{"id": f"s{n}"} for n in range(21)], make_results(20)
    fields = {"scenarios": infos, "shard": {"index": 1, "count": 9, "suite": "x"}}
    shard, full_suite = make_results(s0="fff", s1="ppp", fields=fields), make_results(20, s0="fff")
    full_suite.scenarios = shard.scenarios
    assert (
        run_extra_trials(shard, baseline, lambda _: "f")
        == run_extra_trials(full_suite, baseline, lambda _: "f")
        != []
    )
    only_new = run_gate(make_results(s20="pf", fields=fields), DEFAULT_POLICY, baseline)
    assert (only_new.verdict, only_new.comparison.removed) == ("pass", [])


def test_small_baseline_warns_that_it_cannot_prove_a_regression():
    results, baseline = make_results(20, "p", s0="f"), make_results(20, "p")
    decision = run_gate(results, DEFAULT_POLICY, baseline)
    assert "`trials`" in join_notices(decision) and "`must_pass`" in join_notices(decision)
    assert decision.comparison.suspects[0].trials_needed is None
    assert join_notices(run_gate(results, DEFAULT_POLICY, baseline, baseline, baseline)) == ""


def test_duplicate_baseline_counts_once():
    baseline = make_results(2, fields={"created": "2027-01-01T00:00:00Z"})
    assert run_gate(make_results(2), DEFAULT_POLICY, baseline, baseline).comparison.before.runs == 6


def test_comparison_classifies_scenario_changes():
    def make_scenario_fields(value):
        return {"scenarios": [{"id": "edited", "fingerprint": value}]}

    before = make_results(
        worse="pp", better="pf", same="ff", gone="pp", edited="ff", fields=make_scenario_fields("1")
    )
    after = make_results(
        worse="pf", better="pp", same="fp", fresh="pf", edited="fff", fields=make_scenario_fields("2")
    )
    decision = run_gate(after, DEFAULT_POLICY, before)
    comparison = decision.comparison
    changes = (comparison.newly_failing, comparison.fixed, comparison.still_failing)
    assert [[item.scenario for item in kind] for kind in changes] == [
        ["worse"],
        ["better"],
        ["same", "edited"],
    ]
    assert (comparison.added, comparison.changed, comparison.removed) == (["fresh"], ["edited"], ["gone"])
    assert decision.verdict == "pass"
    assert (
        run_gate(after.model_copy(update={"partial": True}), DEFAULT_POLICY, before).comparison.removed == []
    )


@pytest.mark.parametrize("baseline", [make_results(other="pp"), make_results(a="ee")])
def test_without_baseline_applies_when_nothing_can_be_compared(baseline):
    decision = run_gate(make_results(a="pf"), DEFAULT_POLICY, baseline)
    assert get_check(decision, "without_baseline.max_failed").blocks and "too few runs" in join_notices(
        decision
    )


def test_modes_are_compared_only_under_the_same_judge():
    after = make_results(20, "mmp", fields={"judge": {"fingerprint": "new"}})
    decision = run_gate(after, DEFAULT_POLICY, make_results(20, fields={"judge": {"fingerprint": "old"}}))
    assert (decision.verdict, decision.comparison.modes) == ("pass", []) and "outcomes" in join_notices(
        decision
    )
    unassessed = Results.from_runs([run for n in range(20) for run in make_runs(f"s{n}", "ppp", assessed=[])])
    assert run_gate(after, DEFAULT_POLICY, unassessed).verdict == "pass"
    assert get_check(run_gate(unassessed, DEFAULT_POLICY, after), "evidence.modes").status == "undecided"
    assert run_gate(after, DEFAULT_POLICY, make_results(20)).verdict == "fail"


def test_unchecked_runs_on_either_side_prove_no_regression():
    assert run_gate(make_results(20, "ppe"), DEFAULT_POLICY, make_results(20)).verdict == "undecided"
    assert run_gate(make_results(20, "ppm"), DEFAULT_POLICY, make_results(20, "ppu")).verdict == "undecided"
    assert run_gate(make_results(1, a="fff"), DEFAULT_POLICY, make_results(1, a="eee")).comparison.added == [
        "a"
    ]
    decision = run_gate(make_results(20), DEFAULT_POLICY, make_results(20, "ppe"))
    assert (decision.verdict, decision.comparison.fixed) == ("pass", []) and "gaps" in join_notices(decision)


def test_each_variant_is_compared_with_its_own_baseline():
    before = Results.from_runs(make_runs("a", "p" * 9, variant="x") + make_runs("a", "f" * 9, variant="y"))
    after = Results.from_runs(make_runs("a", "f" * 9, variant="x") + make_runs("a", "p" * 9, variant="y"))
    decision = run_gate(after, DEFAULT_POLICY, before)
    assert decision.verdict == "fail" and "`a (x)`" in decision.reason


@pytest.mark.parametrize(
    ("code", "recorded", "verdict"),
    [
        ("f", {"outcome": "passed"}, "fail"),
        ("m", {"outcome": "passed"}, "fail"),
        ("f", {"outcome": "failed"}, "pass"),
        ("m", {"outcome": "passed", "modes": ["FM-3.3"]}, "pass"),
        ("e", {"outcome": "passed"}, "undecided"),
    ],
)
def test_replay_is_compared_with_its_recording(code, recorded, verdict):
    results = Results.from_runs(make_runs("s0", code * 3, recorded=recorded))
    assert run_extra_trials(results, make_results(1), lambda _: "f") == []
    decision = run_gate(results, DEFAULT_POLICY, make_results(1, "fmp"))
    assert (decision.verdict, decision.totals.interval) == (verdict, None)


@pytest.mark.parametrize(
    "baseline", [make_results(1), Results.from_runs(make_runs("s0", "ppp", recorded={"outcome": "passed"}))]
)
@pytest.mark.parametrize(("code", "outcome"), [("f", "failed"), ("m", "passed")])
def test_rerecording_does_not_hide_a_regression_from_the_baseline(baseline, code, outcome):
    results = Results.from_runs(make_runs("s0", code * 3, recorded={"outcome": outcome, "modes": ["FM-3.3"]}))
    assert get_check(run_gate(results, DEFAULT_POLICY, baseline), "regression.replay").blocks


@pytest.mark.parametrize(("code", "changed"), [("m", "rules"), ("f", "scenario")])
def test_changed_grader_is_not_a_replay_regression(code, changed):
    results = Results.from_runs(make_runs("s0", code, recorded={"outcome": "passed", "changed": [changed]}))
    assert get_check(run_gate(results), "regression.replay").status == "holds"


def test_single_failed_trial_of_a_new_scenario_never_blocks():
    assert run_gate(make_results(300, new="ppf"), DEFAULT_POLICY, make_results(300)).exit_code == 0
    assert (
        run_gate(make_results(10, a="mmp", b="mmp", c="mmp"), DEFAULT_POLICY, make_results(10)).exit_code == 1
    )


def test_replayed_failure_fails_without_a_baseline():
    assert run_gate(Results.from_runs(make_runs("s0", "f", recorded={"outcome": "failed"}))).verdict == "fail"


def test_relaxed_policy_warns_and_stricter_policy_does_not():
    strict = extend_default_policy(min_pass_rate="90%", limits={"FC1": {"max_rate": "10%"}})
    relaxed = extend_default_policy(
        min_pass_rate="80%", fatal="FM-3.3", waivers={"scenario": "s0", "reason": "Known bug"}
    )
    warnings = join_notices(
        run_gate(make_results(2), relaxed, make_results(2, fields={"policy": strict.to_dict()}))
    )
    for expected_text in (
        "from 90% to 80%",
        "`limits.FC1` was removed",
        "no longer includes FM-1.5",
        "`s0` (Known bug)",
    ):
        assert expected_text in warnings
    for old, new in ((relaxed, strict), (relaxed, relaxed), (make_policy(), DEFAULT_POLICY)):
        assert (
            join_notices(run_gate(make_results(2), new, make_results(2, fields={"policy": old.to_dict()})))
            == ""
        )


def test_regating_without_the_previous_baseline_warns():
    results = make_results(4, "ppf")
    stored = results.with_decision(run_gate(results, DEFAULT_POLICY, make_results(4, "ppf")))
    warnings = join_notices(run_gate(stored))
    assert "compared with a baseline before" in warnings and "start anyway" not in warnings
    assert "baseline before" not in join_notices(run_gate(results.with_decision(run_gate(results))))


def test_messages_state_when_waived_scenarios_are_excluded():
    policy = extend_default_policy(waivers={"scenario": "old", "reason": "r"})
    drop = run_gate(make_results(20, "ppf", old="fff"), policy, make_results(20, old="fff"))
    assert drop.reason.startswith("The pass rate of unwaived scenarios fell from 100% to 66.7%")
    assert run_gate(make_results(2, "e", old="e"), policy).reason.startswith(
        "2 of 2 unwaived runs could not be tried"
    )


def test_incomplete_job_reports_its_first_cause_and_hint():
    results = make_results(2)
    results.add_incomplete("Shard 1/3 is there 2 times.", "Give it once.")
    results.add_incomplete("Shard 3/3 is missing.", "Run it.")
    decision = run_gate(results)
    assert decision.reason == "Shard 1/3 is there 2 times."
    check = get_check(decision, "runs.complete")
    assert check.message == "Shard 1/3 is there 2 times. Shard 3/3 is missing."
    assert (check.hint, check.remedy) == ("Give it once.", "Give it once. Run it.")


def test_pass_without_any_passed_run_warns():
    assert "No run passes" in join_notices(
        run_gate(make_results(2, "fff"), DEFAULT_POLICY, make_results(2, "fff"))
    )
    assert "No run passes" not in join_notices(
        run_gate(make_results(2, "pff"), DEFAULT_POLICY, make_results(2, "fff"))
    )


def test_run_warnings_are_deduplicated():
    results = make_results(2, "ppp")
    results.runs = [run.model_copy(update={"warnings": ["`pay` really runs."]}) for run in results.runs]
    notices = [
        item
        for item in run_gate(results, DEFAULT_POLICY, make_results(2, "ppp")).notices
        if "`pay`" in item.message
    ]
    assert [item.level for item in notices] == ["warning"]
