"""The comment and the terminal show the failing turn, the deciding statistic and comparable figures."""

import pytest

from mast_ci.cli.progress import show_progress
from mast_ci.evaluators.contracts.evaluator import CONTRACT_KEYS
from mast_ci.reports.comment import render_comment
from mast_ci.reports.hints import CitedToolCall, build_hint
from mast_ci.reports.report import build_report
from mast_ci.reports.tables import FaultRow
from mast_ci.reports.terminal import print_summary
from mast_ci.results.comparison import ModeChange, RunCount
from mast_ci.results.findings import JudgeReview
from mast_ci.results.store import read_results
from tests.reports.pull_requests import gate_against_baseline, make_passing_runs, make_regression
from tests.reports.samples import (
    make_comparison,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_run,
    render_results_comment,
    update_decision,
)
from tests.support.project import Project

STOCK_AGENT = """
say = sys.stdin.read().strip()
item = say.split()[-1].rstrip("?")
is_wrong = item == "nuts" and trial == 2
answer = "Probably ten." if is_wrong else f"There are 4 {item}."
call = {"kind": "tool", "name": "get_stock", "arguments": {"item": item}, "content": "4"}
calls = [] if is_wrong else [call]
user, assistant = ({"kind": "message", "role": role} for role in ("user", "assistant"))
trace(user | {"content": say}, *calls, assistant | {"content": answer}, final=answer)
"""


def test_evidence_is_the_failing_middle_turn(tmp_path):
    scenarios = [
        {
            "id": "by-contract",
            "input": "Any bolts?",
            "turns": ["And nuts?", "And screws?"],
            "contract": {"must_call": {"tool": "get_stock", "arguments": {"item": "nuts"}}},
        },
        {
            "id": "by-expect",
            "input": "Any bolts?",
            "turns": [{"say": "And nuts?", "expect": {"output_contains": "4"}}, "And screws?"],
        },
    ]
    runs = Project(tmp_path, STOCK_AGENT, scenarios, trials=2).run_trials()
    assert [run.get("failed_turn") for run in runs] == [
        None,
        {"number": 2, "say": "And nuts?", "answer": "Probably ten.", "steps": [4, 5]},
    ] * 2
    comment = (tmp_path / "mast-results/comment.md").read_text()
    comment_without_traces = render_results_comment(read_results(tmp_path / "mast-results"))
    for text in (comment, comment_without_traces):
        assert text.count('user: "And nuts?"') == 2
        assert "Probably ten." in text and "4 bolts" not in text and "4 screws" not in text
    assert "is offered `get_stock`" in comment


def test_each_contract_key_has_its_own_fix():
    fixes = {
        key.name: build_hint(
            make_finding(key.mode, source="contract", rule=key.name, expected_tool="look_up"),
            "",
            CitedToolCall("pay", False),
        ).fix
        for key in CONTRACT_KEYS
    }
    assert len(set(fixes.values())) == len(CONTRACT_KEYS)
    assert not [fix for name, fix in fixes.items() if f"`{name}`" in fix or "at step 4" in fix]
    assert fixes["must_verify"].startswith("Call `look_up` in code after `pay`")


@pytest.mark.parametrize(
    ("compared_count", "expected"), [(30, "| 3 (10%) | 3.3% → 10% |"), (9, "| 3 | 1 of 9 → 3 of 9 |")]
)
def test_mode_row_has_percentages_only_with_a_shared_denominator(compared_count, expected):
    runs = [(make_failed_run if index < 3 else make_run)(f"s{index}") for index in range(30)]
    before, after = (RunCount(hits=hits, runs=compared_count) for hits in (1, 3))
    comparison = make_comparison(modes=[ModeChange(mode="FM-3.3", before=before, after=after)])
    assert expected in render_results_comment(
        update_decision(make_decided_results(runs), comparison=comparison)
    )


def test_blocking_comment_shows_only_the_deciding_statistic(tmp_path):
    results = make_regression(tmp_path)
    (check,) = (check for check in results.decision.checks if check.status == "violated")
    assert check.statistics["e_value"] >= 1 / check.statistics["alpha"]
    comparison = results.decision.comparison.model_copy(update={"p_value": 0.28})
    comment = render_results_comment(update_decision(results, comparison=comparison))
    assert f"an e-value of {check.statistics['e_value']:,.1f} from 9 pairs" in comment
    assert "p = 0.28" not in comment


def test_not_assessed_lists_only_modes_that_the_policy_depends_on():
    def list_mode_ids(results):
        return [title.split()[0] for title in build_report(results).not_assessed]

    assert list_mode_ids(make_decided_results([make_run()], {"fatal": ["FM-2.6"]})) == []
    assert list_mode_ids(make_decided_results([make_run()], {"limits": {"FM-2.2": {"max": 0}}})) == ["FM-2.2"]
    assert list_mode_ids(gate_against_baseline(make_passing_runs())) == ["FM-1.5", "FM-2.6", "FM-3.1"]


def test_pass_with_findings_fits_in_five_lines(tmp_path, capsys):
    finding = make_finding("FM-1.3")
    runs = [
        make_failed_run("flaky", findings=[]),
        make_run("wordy", findings=[finding], notes=["The trace is partial.", "A span is missing."]),
        make_run("unclear", possible=[finding], model=JudgeReview(status="read", outvoted=[finding])),
    ]
    report = build_report(make_decided_results(runs, {"max_failed": 1}), tmp_path)
    assert report.decision.verdict == "pass"
    print_summary(report)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5 and lines[0].endswith("And 1 more note, in report.html.")
    assert "1 scenario with allowed failures, 1 finding in passed runs" in lines[3]
    comment = render_comment(report)
    assert comment.splitlines()[3].startswith("<details><summary>Details: ⚠️ 1 scenario")
    assert comment.endswith("</details>\n\n</details>\n\n<!-- mast-ci -->")


def test_progress_keeps_one_total_and_omits_repeated_extra_runs(capsys):
    with show_progress("Running", every_run=True) as progress:
        progress.set_total(2)
        progress.report_run(make_run())
        progress.report_run(make_run(trial=2, extra=True), "main")
        progress.report_run(make_run("other"))
        progress.report_run(make_run(trial=2, extra=True))
        for trial in range(3, 27):
            progress.report_run(make_run(trial=trial, extra=True))
        progress.report_run(make_failed_run(trial=27, extra=True))
    counters = [line.partition("]")[0] for line in capsys.readouterr().err.splitlines()]
    assert counters == ["[1/2", "[extra 1", "[2/2", "[extra 2", "[extra 25", "[extra 27"]


def test_fault_row_counts_only_graded_runs():
    assert FaultRow("fault", passed=0, failed=2, unknown=1).pass_fraction == "0 of 2 (1 not graded)"
