from xml.etree import ElementTree

import pytest

from mast_ci.reports.junit import render_junit
from mast_ci.reports.report import build_report
from mast_ci.results.decision import CheckResult
from mast_ci.results.findings import JudgeReview
from tests.reports.samples import (
    CLAIM,
    make_decided_results,
    make_failed_run,
    make_full_results,
    make_hostile_results,
    make_run,
    update_decision,
)

UNJUDGED = JudgeReview(status="unjudged", problem="The judge answered 401.")


def parse_junit(results):
    return ElementTree.fromstring(render_junit(build_report(results)).encode())


def get_case_results(suite):
    return {case.get("name"): [child.tag for child in case if child.tag != "system-out"] for case in suite}


def test_each_scenario_has_test_case_with_its_result():
    runs = [
        make_run("good"),
        *(make_run("flaky"), make_failed_run("flaky", 2)),
        *(make_failed_run("broken"), make_run("broken", 2, "error")),
        make_run("unjudged", model=UNJUDGED),
        make_run("unknown", outcome="unknown"),
        make_failed_run("waived"),
        make_run("waived too", outcome="error"),
    ]
    root = parse_junit(
        make_decided_results(
            runs, {"waivers": [{"scenario": "waived*", "reason": "Known", "expires": "2027-06-01"}]}
        )
    )
    assert get_case_results(root[0]) == {
        "good": [],
        "flaky": ["failure"],
        "broken": ["error"],
        "unjudged": ["error"],
        "unknown": ["skipped"],
        "waived": ["skipped"],
        "waived too": ["skipped"],
    }
    failure = root.find(".//testcase[@name='flaky']/failure")
    assert "FM-3.3" in failure.get("message")
    assert CLAIM in failure.text
    assert "401" in root.find(".//testcase[@name='unjudged']/error").get("message")
    assert [root.get(total) for total in ("tests", "failures", "errors")] == [
        str(len(root.findall(f".//{tag}"))) for tag in ("testcase", "failure", "error")
    ]


@pytest.mark.parametrize("policy", [{}, {"advisory": True}, {"on_undecided": "warn"}])
def test_policy_suite_fails_exactly_the_blocking_checks(policy):
    results = make_decided_results([make_failed_run(), make_run("other", model=UNJUDGED)], policy)
    cases = get_case_results(parse_junit(results)[1])
    tags = {"violated": ["failure"], "undecided": ["error"]}
    assert list(cases) == [check.rule for check in results.decision.checks]
    assert {name: child_tags for name, child_tags in cases.items() if child_tags in tags.values()} == {
        check.rule: tags[check.status] for check in results.decision.checks if check.blocks
    }


def test_violation_with_empty_message_is_failure():
    check = CheckResult(rule="quiet", status="violated", blocks=True, message="\0")
    assert get_case_results(
        parse_junit(update_decision(make_decided_results([make_run()]), checks=[check]))[1]
    ) == {"quiet": ["failure"]}


def test_case_names_are_unique_and_cases_have_time():
    names = ["a", "a\0", "a\x1b", "a (2)", "", "\ufffe", "\ud800", "x" * 300, "x" * 301]
    suite = parse_junit(make_decided_results([make_run(name, seconds=0.1) for name in names]))[0]
    assert len(get_case_results(suite)) == len(names)
    assert {case.get("time") for case in suite} == {"0.100"}
    assert suite.get("time") == "0.900"


def test_hostile_text_produces_valid_xml(tmp_path):
    assert "</details></script>" in parse_junit(make_hostile_results(tmp_path)).find(".//failure").text


@pytest.mark.parametrize(
    "sample", [make_full_results, make_hostile_results, lambda _: make_decided_results([])]
)
def test_output_validates_against_junit_schema(sample, shared, tmp_path):
    xmlschema = pytest.importorskip("xmlschema")
    xmlschema.XMLSchema(shared / "schemas/junit-10.xsd").validate(parse_junit(sample(tmp_path)))
