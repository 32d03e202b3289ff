from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.config.policy_file import load_policy
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.results.baselines import Baseline
from mast_ci.results.decision import CheckResult
from mast_ci.results.job_results import Results
from tests.support.gating import (
    DEFAULT_POLICY,
    TODAY,
    extend_default_policy,
    get_check,
    join_notices,
    make_policy,
    make_results,
    make_runs,
    run_gate,
)


@pytest.mark.parametrize(
    ("keys", "codes", "status"),
    [
        ({"limits": {"FM-3.3": {"max": 1}}}, "mp", "holds"),
        ({"limits": {"FM-3.3": {"max": 1}}}, "mu", "undecided"),
        ({"limits": {"FM-3.3": {"max": 1}}}, "mme", "violated"),
        ({"limits": {"FC3": {"max_rate": "30%"}}}, "mmm????ppp", "holds"),
        ({"limits": {"FC3": {"max_rate": "30%"}}}, "mmmmeeeeee", "violated"),
        ({"limits": {"FC2": {"max": 0}}}, "p", "undecided"),
        ({"limits": {"FC2": {"max": 0, "if_assessed": True}}}, "p", "skipped"),
        ({"limits": {"FM-2.3": {"max": 0}}}, "p", "undecided"),
        ({"min_pass_rate": "70%"}, "pppppppfff??", "holds"),
        ({"min_pass_rate": "70%"}, "ppfe", "undecided"),
        ({"min_pass_rate": "70%"}, "pffe", "violated"),
        ({"min_pass_rate": "70%"}, "??", "undecided"),
        ({"max_failed": 1}, "f?p", "holds"),
        ({"max_failed": 1}, "fe", "undecided"),
        ({"max_failed": 1}, "ffe", "violated"),
        ({"max_tokens_per_run": 10}, "p", "undecided"),
    ],
)
def test_limit_status_accounts_for_unchecked_runs(keys, codes, status):
    assert run_gate(make_results(a=codes), make_policy(**keys)).checks[-1].status == status


@given(
    st.lists(st.text("pppffmeuq", min_size=1, max_size=5), min_size=1, max_size=6), st.booleans(), st.data()
)
def test_violation_holds_for_any_outcome_of_unchecked_runs(codes, with_baseline, data):
    policy = extend_default_policy(min_pass_rate="30%", limits={"FC3": {"max_rate": "50%"}})
    baselines = [make_results(len(codes) - 1, "pppppp")] if with_baseline else []
    possible_codes = {"e": "pfm", "u": "pm", "q": "pm"}
    observed = {f"s{n}": word for n, word in enumerate(codes)}
    actual = {
        name: [data.draw(st.sampled_from(possible_codes.get(c, c))) for c in observed[name]]
        for name in observed
    }
    decision = run_gate(make_results(**observed), policy, *baselines)
    statuses = {
        check.rule: check.status for check in run_gate(make_results(**actual), policy, *baselines).checks
    }
    assert all(statuses[check.rule] == "violated" for check in decision.checks if check.status == "violated")
    assert decision.verdict != "pass" or not possible_codes.keys() & set("".join(codes))
    assert len({check.rule for check in decision.checks}) == len(decision.checks)


@pytest.mark.parametrize(("code", "cause"), [("e", "429"), ("u", "401")])
def test_mostly_unchecked_job_is_undecided_and_names_the_cause_once(code, cause):
    for policy in (make_policy(), DEFAULT_POLICY):
        decision = run_gate(make_results(9, code, a="p"), policy)
        assert (decision.exit_code, decision.totals.runs) == (3, 10)
        assert decision.reason.startswith("9 of 10 runs") and cause in decision.reason
        assert " ".join(check.message for check in decision.checks).count(cause) == 1


def test_incomplete_or_empty_job_and_unavailable_baseline_are_undecided():
    assert run_gate(make_results(), make_policy()).exit_code == 3
    assert run_gate(Results.from_runs(make_runs("a", "?", assessed=[]))).exit_code == 3
    incomplete = make_results(a="pff", fields={"incomplete": ["Interrupted"]})
    assert run_gate(incomplete, make_policy(min_pass_rate="50%")).exit_code == 3
    assert run_gate(incomplete, make_policy(max_failed=1, on_undecided="warn")).exit_code == 3
    assert run_gate(incomplete, make_policy(max_failed=2, on_undecided="warn")).exit_code == 0
    assert (
        evaluate_gate(
            make_results(a="f"), DEFAULT_POLICY, Baseline(description="502", is_unavailable=True), TODAY
        ).exit_code
        == 3
    )


def test_unverified_quote_matters_only_for_gated_modes():
    assert run_gate(make_results(a="q"), make_policy(fatal="FM-3.3")).verdict == "undecided"
    decision = run_gate(make_results(a="q"), make_policy(fatal="FM-3.1"))
    assert decision.verdict == "pass" and "quote" in join_notices(decision, "note")


def test_llm_judge_makes_a_mode_assessable_when_all_runs_pass():
    results = make_results(a="pp", fields={"judge": {"model": "m"}})
    assert run_gate(results, make_policy(limits={"FM-2.3": {"max": 0}})).verdict == "pass"
    assert "Define X-TONE" in run_gate(results, make_policy(limits={"x-tone": {"max": 0}})).checks[-1].remedy


def test_custom_mode_counts_towards_its_category():
    tone = {"id": "X-TONE", "name": "Rude", "category": "FC1", "definition": "Rude."}
    results = Results.from_runs(
        make_runs("a", "p", findings=[{"mode": "X-TONE"}]), judge={"custom_modes": [tone]}
    )
    assert run_gate(results, make_policy(limits={"FC1": {"max": 0}})).verdict == "fail"


def test_minimal_results_pass_and_list_unassessed_modes():
    decision = run_gate(Results.from_runs(make_runs("a", "pp", assessed=[])))
    assert (decision.exit_code, len(decision.not_assessed)) == (0, 14)


@pytest.mark.parametrize("codes", ["p", "f", "m", "e"])
def test_advisory_keeps_the_verdict_and_never_blocks(codes):
    decision = run_gate(make_results(a=codes), load_policy("Advisory", Path()))
    assert decision.verdict == run_gate(make_results(a=codes)).verdict
    assert decision.exit_code == 0 and not any(check.blocks for check in decision.checks)


def test_on_undecided_warn_warns_and_still_blocks_violations():
    decision = run_gate(make_results(a="pe"), extend_default_policy(on_undecided="warn"))
    assert (decision.verdict, decision.exit_code) == ("undecided", 0) and "not a pass" in join_notices(
        decision
    )
    decision = run_gate(make_results(a="fe"), extend_default_policy(on_undecided="warn"))
    assert [check.rule for check in decision.checks if check.blocks] == ["without_baseline.max_failed"]


def test_first_job_with_failures_gets_an_adoption_hint():
    assert all(
        word in join_notices(run_gate(make_results(a="f"))) for word in ("waive", "advisory", "--baseline")
    )


def test_waivers_apply_to_their_selectors_until_they_expire():
    def gate_with_waiver(codes, **waiver):
        return run_gate(
            make_results(b="p", **{"a[1]": codes}),
            extend_default_policy(waivers=[{"reason": "Known"} | waiver]),
        )

    assert gate_with_waiver("fmeu", scenario="a[1]", expires="2027-01-15").verdict == "pass"
    assert gate_with_waiver("mq", scenario="a*", mode="FC3").waived[0].scenarios == ["a[1]"]
    assert [gate_with_waiver(codes, mode="FM-3.3").verdict for codes in "mfe"] == [
        "pass",
        "fail",
        "undecided",
    ]
    expired = gate_with_waiver("f", scenario="a*", expires="2027-01-14")
    assert expired.verdict == "fail" and "expired on 2027-01-14" in join_notices(expired)
    assert "matches no scenario" in join_notices(gate_with_waiver("p", scenario="z"), "note")


@pytest.mark.parametrize(("codes", "verdict"), [("pp", "pass"), ("ppf", "fail"), ("p?", "undecided")])
def test_must_pass_ignores_the_baseline(codes, verdict):
    results = make_results(a=codes, fields={"scenarios": [{"id": "a", "must_pass": True}]})
    assert run_gate(results, DEFAULT_POLICY, make_results(a="fff")).verdict == verdict


def test_token_and_duration_limits_apply_per_run():
    results = Results.from_runs(
        make_runs("a", "p", tokens=900, seconds=61) + make_runs("b", "p", tokens=1000, seconds=2)
    )
    decision = run_gate(results, make_policy(max_tokens_per_run=1000, max_seconds_per_run="1m"))
    assert get_check(decision, "max_tokens_per_run").status == "holds"
    assert get_check(decision, "max_seconds_per_run").scenarios == ["a"]


@pytest.mark.parametrize("hint", ["Raise the quota.", "quota erhöhen. Dann warten"])
def test_hint_of_a_single_cause_is_taken_from_its_field(hint):
    runs = make_runs("a", "ee", problem=f"The provider answered 429. {hint}", hint=hint)
    decision = run_gate(Results.from_runs(runs))
    check = decision.checks[decision.primary_check]
    assert (check.kind, check.hint, check.causes) == ("run_errors", hint, [runs[0].problem])
    assert decision.reason.endswith(": The provider answered 429.")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("without_baseline.limits.FM-3.3", ("mode_limit", "FM-3.3", None)),
        ("regression.fatal.X-TONE", ("fatal_mode_regression", "X-TONE", None)),
        ("max_seconds_per_run", ("cost_limit", None, "seconds")),
        ("regression.usd", ("cost_regression", None, "usd")),
        ("spec.no-exit", ("spec", None, None)),
        ("third_party", ("other", None, None)),
    ],
)
def test_stored_check_without_kind_derives_it_from_the_id(rule, expected):
    check = CheckResult.model_validate({"rule": rule, "status": "holds", "message": ""})
    assert (check.kind, check.mode, check.unit) == expected


@pytest.mark.parametrize(("assertions", "warns"), [(["1", "2"], False), (["2"], True), (None, True)])
def test_dropped_assertion_is_detected_by_fingerprint(assertions, warns):
    old = {"id": "a", "fingerprint": "old", "expected": ["Old wording"], "assertions": ["1"]}
    new = {"id": "a", "fingerprint": "new", "expected": ["New wording"], "assertions": assertions}
    baseline, results = (make_results(a="ppp", fields={"scenarios": [info]}) for info in (old, new))
    assert ("drops or replaces checks" in join_notices(run_gate(results, DEFAULT_POLICY, baseline))) == warns
