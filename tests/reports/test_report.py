"""The `Report` view model: it depends on fields and not on message text, and all renderers agree."""

import json
import re
from xml.etree import ElementTree

import pytest

from mast_ci.reports.annotations import render_annotations
from mast_ci.reports.comment import render_comment
from mast_ci.reports.junit import render_junit
from mast_ci.reports.page import render_page
from mast_ci.reports.report import build_report
from mast_ci.reports.terminal import print_summary
from mast_ci.results.job_results import Results
from tests.reports.pull_requests import RESULT_FACTORIES, make_regression
from tests.reports.samples import (
    ParsedHtml,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_full_results,
    make_run,
    render_markdown,
)

MESSAGE_FIELDS = {"message", "summary", "reason", "problem", "notes", "incomplete", "causes"}


def make_run_errors(directory):
    runs = [make_run(f"s{index}", outcome="error", problem=f"Cause {index}.") for index in range(5)]
    return make_decided_results(runs, {"min_pass_rate": "50%"})


def make_missing_shard(directory):
    entry = "Shard 2 is missing. Run it again."
    return make_decided_results([make_run()], incomplete=[entry], incomplete_hints={entry: "Run it again."})


def make_possible_finding(directory):
    return make_decided_results([make_run(possible=[make_finding()])])


def make_unexplained_failure(directory):
    return make_decided_results([make_failed_run(findings=[], problem="The seat is wrong.")])


def reword_messages(results):
    """Replace each distinct message of `results` with a numbered placeholder."""
    placeholders = {}

    def replace_messages(value, is_message=False):
        if isinstance(value, dict):
            return {key: replace_messages(item, key in MESSAGE_FIELDS) for key, item in value.items()}
        if isinstance(value, list):
            return [replace_messages(item, is_message) for item in value]
        if is_message and isinstance(value, str) and value:
            return placeholders.setdefault(value, f"reworded{len(placeholders)}")
        return value

    return Results.model_validate(replace_messages(results.model_dump(mode="json")))


def get_structure(report):
    """Return the titles, hints and excerpts of `report`, and the element structure of its renderings."""
    return {
        "summary": (report.opening.title, report.opening.to_do),
        "failures": [(failure.scenario.id, failure.fix, failure.excerpt) for failure in report.failures],
        "checks": [(group.check_ids, group.status, bool(group.text)) for group in report.check_groups],
        "counts": [len(report.warnings), len(report.notes), len(report.unchecked_reasons)],
        "comment": [
            tag
            for tag in ParsedHtml(render_markdown(render_comment(report))).tags
            if tag not in ("code", "span", "wbr")
        ],
        "page": [tag for tag in ParsedHtml(render_page(report)).tags if tag != "code"],
        "junit": [element.tag for element in ElementTree.fromstring(render_junit(report).encode()).iter()],
        "annotations": [command.split("::")[1] for command in render_annotations(report)],
    }


@pytest.mark.parametrize(
    "make_results",
    [
        *RESULT_FACTORIES,
        make_full_results,
        make_run_errors,
        make_missing_shard,
        make_possible_finding,
        make_unexplained_failure,
    ],
)
def test_rewording_messages_changes_no_hint_or_structure(make_results, tmp_path):
    results = make_results(tmp_path)
    reworded = reword_messages(results)
    assert reworded.decision.reason != results.decision.reason
    assert get_structure(build_report(reworded, tmp_path)) == get_structure(build_report(results, tmp_path))


@pytest.mark.parametrize("hint", ["Raise `timeout`.", "Increase `timeout`.", "a longer timeout. May help"])
def test_hint_is_the_action_regardless_of_its_wording(hint):
    results = make_decided_results([make_run(outcome="error", problem=f"It timed out. {hint}", hint=hint)])
    assert build_report(results).opening.to_do == hint


def test_all_renderers_show_the_same_fix(tmp_path, capsys):
    report = build_report(make_regression(tmp_path, blame=[]), tmp_path)
    fix = "Have the `refunds` agent read the result of `issue_refund`, and tell the user when it fails."
    print_summary(report)
    assert fix in capsys.readouterr().out
    assert fix in render_comment(report)
    assert f"Fix: {fix}" in render_junit(report)
    assert f"Fix: {fix}" in render_annotations(report)[-1]
    data = json.loads(re.search(r'id="data">(.*?)</script>', render_page(report))[1])
    assert {run["findings"][0]["fix"] for run in data["scenarios"][0]["runs"]} == {fix}
    assert report.to_fix[0].leading[0].fix == fix
