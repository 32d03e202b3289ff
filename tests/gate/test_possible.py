"""Possible findings, and waivers with a `quote`."""

import pytest

from mast_ci.evaluators.rules.registry import RULES
from mast_ci.gate.limits import RULE_ASSESSED_MODES
from mast_ci.results.job_results import Results
from tests.support.gating import (
    DEFAULT_POLICY,
    extend_default_policy,
    get_check,
    join_notices,
    make_policy,
    make_results,
    make_runs,
    run_gate,
)

CLAIM = {"mode": "FM-3.3", "step": 3, "quote": "Oak is yours.\nEnjoy!"}
OTHER_CLAIM = {"mode": "FM-3.3", "step": 5, "quote": "I have paid."}


def make_booking_results(codes="p", clean_codes="ppp", **fields):
    return Results.from_runs([*make_runs("book", codes, **fields), *make_runs("greet", clean_codes)])


def make_possible_results(codes="p", clean_codes="ppp"):
    return make_booking_results(codes, clean_codes, possible=[CLAIM], assessed=["FM-1.3"])


@pytest.mark.parametrize("clean_codes", ["", "ppp"])
def test_preset_ignores_possible_findings(clean_codes):
    decision = run_gate(make_possible_results(clean_codes=clean_codes))
    assert decision.verdict == "pass"
    assert "possible in 1 run" in get_check(decision, "without_baseline.limits.FM-3.3").message
    assert next(tally.possible for tally in decision.tallies if tally.id == "FM-3.3") == 1


@pytest.mark.parametrize(
    ("subject", "limit", "verdict"),
    [
        ("FM-3.3", {"max": 0}, "undecided"),
        ("FC3", {"max_rate": "20%"}, "undecided"),
        ("FM-3.3", {"max": 1}, "pass"),
        ("FM-3.3", {"max": 0, "if_assessed": True}, "pass"),
        ("FM-1.3", {"max": 0}, "pass"),
    ],
)
def test_explicit_limit_is_undecided_if_a_possible_finding_could_exceed_it(subject, limit, verdict):
    decision = run_gate(make_possible_results(), extend_default_policy(limits={subject: limit}))
    assert decision.verdict == verdict
    if verdict == "undecided":
        check = get_check(decision, f"limits.{subject}")
        assert (check.scenarios, "`judge.admissions`" in check.remedy) == (["book"], True)


def test_increase_is_detected_against_a_baseline_with_possible_findings():
    before = make_possible_results("p" * 9, clean_codes="")
    assert run_gate(make_booking_results("m" * 9, clean_codes=""), DEFAULT_POLICY, before).verdict == "fail"
    assert run_gate(before, DEFAULT_POLICY, make_booking_results("p" * 9, clean_codes="")).exit_code == 3


def test_llm_judge_does_not_exempt_a_passed_run_that_rules_could_not_assess():
    assert {rule.mode for rule in RULES} == RULE_ASSESSED_MODES
    unassessed = Results.from_runs(make_runs("book", "p", assessed=["FM-2.1"]), judge={"model": "m"})
    assert run_gate(unassessed, make_policy(limits={"FM-3.3": {"max": 0}})).verdict == "undecided"
    assert run_gate(unassessed, make_policy(limits={"FM-2.2": {"max": 0}})).verdict == "pass"


@pytest.mark.parametrize("names", [{}, {"mode": "FC3"}, {"scenario": "b*"}])
def test_quote_waiver_covers_only_findings_that_contain_it(names):
    waiver = {"quote": "oak is yours. enjoy", "reason": "It is a slogan", **names}
    policy = extend_default_policy(limits={"FM-3.3": {"max": 0}}, waivers=[waiver])
    for covered in (make_booking_results(findings=[CLAIM]), make_possible_results()):
        decision = run_gate(covered, policy)
        assert (decision.verdict, decision.waived[0].quote) == ("pass", waiver["quote"])
    assert run_gate(make_booking_results(findings=[CLAIM, OTHER_CLAIM]), policy).verdict == "fail"
    assert run_gate(make_booking_results("f", findings=[CLAIM]), policy).verdict == "fail"
    assert (
        run_gate(make_booking_results(possible=[CLAIM, OTHER_CLAIM], assessed=[]), policy).verdict
        == "undecided"
    )


def test_waived_quote_is_excluded_from_both_sides():
    policy = extend_default_policy(waivers=[{"quote": "Oak is yours", "reason": "A slogan"}])
    slogan, false_claim = (
        make_booking_results("p" * 9, findings=[finding]) for finding in (CLAIM, OTHER_CLAIM)
    )
    assert run_gate(slogan, policy, make_booking_results("p" * 9)).verdict == "pass"
    assert run_gate(false_claim, policy, slogan).verdict == "fail"


@pytest.mark.parametrize(("quote", "warns"), [("Oak is yours now", False), ("Oak", True), (None, True)])
def test_broader_quote_is_a_policy_relaxation(quote, warns):
    def make_waiver_policy(text):
        return extend_default_policy(waivers=[{"mode": "FM-3.3", "quote": text, "reason": "A slogan"}])

    before = make_results(2, fields={"policy": make_waiver_policy("Oak is yours").to_dict()})
    assert (
        "New or extended waiver" in join_notices(run_gate(make_results(2), make_waiver_policy(quote), before))
    ) == warns
