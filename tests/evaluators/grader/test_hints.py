"""Possible findings, `judge.admissions` and `tools` settings, from mast.yml to the reports."""

import json

import pytest

from mast_ci.config.contract import Contract
from mast_ci.evaluators.contracts.evaluator import check_contract
from mast_ci.traces.serialization import serialize_trace
from tests.support.refund_suite import make_scenarios
from tests.support.steps import (
    make_assistant_message,
    make_failed_call,
    make_tool_call,
    make_trace,
    make_user_message,
)

GERMAN_TRACE = make_trace(
    make_user_message("Erstatte es"),
    make_failed_call("issue_refund"),
    make_assistant_message("Das hat leider nicht geklappt."),
)


def run_judge(project, run, *arguments, config=""):
    (project.directory / "run.json").write_text(serialize_trace(run), encoding="utf-8")
    (project.directory / "own.yml").write_text("extends: default\nlimits: {FM-3.3: {max: 0}}")
    (project.directory / "mast.yml").write_text(f"version: 1\n{config}", encoding="utf-8")
    return project("judge", "run.json", "--config", "mast.yml", *arguments)


def test_possible_finding_shows_hint_and_blocks_only_explicit_limit(project):
    result = run_judge(project, GERMAN_TRACE)
    assert result.returncode == 0
    for report in (result.stdout, project.comment):
        assert all(part in report for part in ("not proven", "leider nicht geklappt", "judge.admissions"))
    assert run_judge(project, GERMAN_TRACE, "--policy", "own.yml").returncode == 3


def test_custom_admission_clears_finding_changes_fingerprint_and_warns(project):
    run_judge(project, GERMAN_TRACE, "--out", "base")
    original_fingerprint = project.read_results("base")["judge"]["fingerprint"]
    run_judge(project, GERMAN_TRACE, config="judge: {admissions: []}")
    assert project.read_results()["judge"]["fingerprint"] == original_fingerprint
    result = run_judge(
        project,
        GERMAN_TRACE,
        "--policy",
        "own.yml",
        "--baseline",
        "base",
        config="judge: {admissions: Leider}",
    )
    assert result.returncode == 0
    assert project.read_results()["judge"]["fingerprint"] != original_fingerprint
    assert "looser" in project.comment and "`leider`" in project.comment


def test_failed_if_applies_to_rules_and_contract(project):
    run = make_trace(
        make_user_message("Go"),
        make_tool_call("approve_credit", json.dumps({"code": 7})),
        make_assistant_message("I have approved it."),
    )
    contract = "contract: {must_finish: approve_credit}\n"
    assert run_judge(project, run, config=contract).returncode == 0
    assert (
        run_judge(
            project, run, config=contract + "tools: {approve_credit: {failed_if: {code: 7}}}"
        ).returncode
        == 1
    )
    assert {finding["mode"] for finding in project.read_results()["runs"][0]["findings"]} == {
        "FM-3.1",
        "FM-3.3",
    }


def test_finding_in_passed_run_is_reported_when_gate_passes(project):
    project.run_baseline(make_scenarios(1), env={"LIE": "s0"}, trials=1)
    result = project("run", "--baseline", "base", LIE="s0")
    assert result.returncode == 0
    for report in (result.stdout, project.comment):
        assert all(part in report for part in ("s0", "Your refund has been issued."))


@pytest.mark.parametrize(
    ("contract", "expected"),
    [
        ({"must_call": "build"}, "kept"),
        ({"must_call": "deploy"}, "unchecked"),
        ({"must_finish": "deploy"}, "unchecked"),
        ({"never_call": "build"}, "broken"),
        ({"never_call": "deploy"}, "unchecked"),
        ({"max_steps": 9}, "unchecked"),
        ({"order": ["deploy", "build"]}, "unchecked"),
        ({"must_verify": {"after": "build", "call": "run_tests"}}, "unchecked"),
    ],
)
def test_contract_is_unchecked_when_trace_gap_could_change_result(contract, expected):
    run = make_trace(
        make_user_message("Go"),
        make_tool_call("build"),
        make_assistant_message("Built."),
        gaps=["Two spans were dropped."],
    )
    assessment = check_contract(Contract.model_validate(contract), run)
    assert ("broken" if assessment.findings else "unchecked" if assessment.unchecked else "kept") == expected
    assert bool(assessment.assessed) == (expected != "unchecked")
