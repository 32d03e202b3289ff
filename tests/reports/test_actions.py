"""The action that a report names for a failure without a finding, and the terminal's layout."""

import pytest

from mast_ci.reports.comment import render_comment
from mast_ci.reports.report import build_report
from mast_ci.reports.terminal import print_summary
from mast_ci.traces.model import Step, Trace
from tests.reports.pull_requests import make_regression
from tests.reports.samples import (
    make_assistant_step,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_run,
    make_tool_step,
    store_trace,
)
from tests.support.pull_request import PullRequest, make_scenario

LOOKUP, REFUND, DONE = make_tool_step("lookup"), make_tool_step("refund"), make_assistant_step("Done.")
FAILED_REFUND = Step("tool", "Timed out", name="refund", arguments={}, failed=True)
DENIED_DELETE = Step("tool", "Not allowed", name="delete", arguments={}, failed=True)


def build_failure_report(directory, steps, passed_steps=None, tools=None, **fields):
    trace = store_trace(directory, "failed", Trace(steps, tools=tools))
    runs = [make_failed_run(**{"findings": [], "problem": "The check failed.", "trace": trace} | fields)]
    if passed_steps:
        runs.append(make_run(trial=2, trace=store_trace(directory, "passed", Trace(passed_steps))))
    return build_report(make_decided_results(runs), directory)


@pytest.mark.parametrize(
    ("steps", "passed_steps", "fields", "expected"),
    [
        ([FAILED_REFUND, REFUND, DONE], [FAILED_REFUND, DONE], {}, "Remove the retry of `refund` at step 2"),
        ([LOOKUP, REFUND, DONE], [LOOKUP, DONE], {}, "Tell the agent when not to call `refund`"),
        ([LOOKUP, DONE], [LOOKUP, REFUND, DONE], {}, "Tell the agent that its task is incomplete at step 2"),
        ([LOOKUP, DONE], [REFUND, DONE], {}, "Tell the agent when to call `refund` instead of `lookup`"),
        ([LOOKUP, DONE], [LOOKUP, REFUND, DONE], {"tools": {"lookup": None}}, "Offer `refund` to the agent"),
        ([FAILED_REFUND, DONE], [REFUND, DONE], {}, "Fix `refund`: its call fails at step 1, and the same"),
        ([FAILED_REFUND, DONE], None, {}, "Tell the agent what to do when `refund` fails"),
        ([make_assistant_step("No.")], [DONE], {}, "the run that passed in trial 2 answers `Done.`."),
        ([Step("handoff", to="billing")], [DONE], {}, "instructions for handoffs, since it hands off to"),
        ([FAILED_REFUND], None, {"ending": "crashed"}, "Handle the error of `refund` at step 1"),
        ([LOOKUP], None, {"ending": "crashed", "hint": "Raise `timeout`."}, "Raise `timeout`."),
        ([DONE], None, {"budget": {"status": "rejected"}}, "raise the scenario's `budget`"),
        (
            [DENIED_DELETE, DENIED_DELETE, DONE],
            [REFUND, DONE],
            {"denied": ["delete"]},
            "Stop offering `delete` to the agent, or remove the instruction that leads to it: at that step "
            "the run that passed in trial 2 calls `refund`. Tell the agent not to retry a denied call.",
        ),
    ],
)
def test_action_follows_from_the_traces(tmp_path, steps, passed_steps, fields, expected):
    report = build_failure_report(tmp_path, steps, passed_steps, **fields)
    assert expected in report.opening.to_do
    assert "nexplained" not in render_comment(report)


def test_excerpt_includes_the_failed_call_that_was_retried(tmp_path):
    report = build_failure_report(tmp_path, [FAILED_REFUND, REFUND, DONE], [FAILED_REFUND, DONE])
    assert [row.label for row in report.failures[0].excerpt_rows] == ["step 1", "step 2", "in trial 2"]


def test_failure_with_no_stated_cause_is_unexplained(tmp_path):
    report = build_failure_report(tmp_path, [DONE], problem=None)
    assert "Unexplained: no failure mode was found in trial 1." in render_comment(report)


def test_mode_table_names_its_denominator(tmp_path):
    runs = [make_run(trial=trial, possible=[make_finding()], extra=trial > 3) for trial in range(1, 16)]
    comment = render_comment(build_report(make_decided_results(runs)))
    assert "| Failure mode | Of 3 first-pass runs |" in comment and "| 0, 3 possible |" in comment


def test_blocked_summary_fits_on_one_screen_and_repeats_no_count(tmp_path, capsys):
    print_summary(build_report(make_regression(tmp_path), tmp_path))
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 24 and output.count("9 of 9 on main") == 1


def test_passing_summary_counts_the_notes_that_do_not_fit(capsys):
    notes = [f"This is note {number}." for number in range(7)]
    print_summary(build_report(make_decided_results([make_run()], notes=notes)))
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [f"Note: {notes[0]}", f"Note: {notes[1]} And 5 more notes, in report.html."]
    assert len(lines) == 5


def test_action_names_the_changed_file_and_the_blame_command(tmp_path):
    pull_request = PullRequest(tmp_path, scenarios=[make_scenario("a"), make_scenario("b")])
    pull_request.write_files({"rates.sh": "a=0\n"})
    pull_request.update_config(scenarios=[make_scenario("a"), make_scenario("b", input="Reworded")])
    assert pull_request.run_against_main() == 1
    to_do = pull_request.comment.splitlines()[2]
    assert "Review `rates.sh`, the agent's only change since main." in to_do
    assert "run `mast-ci blame --against " in to_do and " --scenario a`." in to_do
    assert "This change edits the input or setup of `b`." in pull_request.comment


def test_scenario_that_asserts_nothing_gets_a_warning(tmp_path):
    scenarios = [
        {"id": "bare"},
        {"id": "described", "description": "It answers."},
        {"id": "budgeted", "budget": {"seconds": 600}},
        {"id": "checked", "expect": {"check": "true"}},
    ]
    result = PullRequest(tmp_path, scenarios=scenarios, trials=1, control=False)("run")
    assert result.exit_code == 0
    assert "Warning: Nothing is asserted in `bare` and `described`, so only a failure mode" in result.output
