"""The verdict summary and the failure detail of a scenario."""

import pytest

from mast_ci.reports.annotations import render_annotations
from mast_ci.reports.comment import render_comment
from mast_ci.reports.report import build_report
from mast_ci.results.blame import BlameResult, PromptDiff
from mast_ci.results.decision import Notice
from mast_ci.results.job_results import JudgeInfo
from mast_ci.results.runs import ScenarioInfo
from mast_ci.taxonomy import MODES, Mode
from mast_ci.traces.model import Step, Trace
from tests.reports.pull_requests import (
    BLAME,
    HONEST_ANSWER,
    SCENARIO_IDS,
    gate_against_baseline,
    make_cost_increase,
    make_passing_runs,
    make_regression,
)
from tests.reports.samples import (
    CLAIM,
    get_visible_lines,
    make_assistant_step,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_run,
    make_tool_step,
    render_results_comment,
    store_trace,
    update_decision,
)
from tests.support.gating import extend_default_policy, make_results, run_gate

MISSING_SHARD = "Shard 2 is missing. Run it again."


def render_visible_text(results, directory=None):
    return "\n".join(get_visible_lines(render_comment(build_report(results, directory))))


def test_failure_is_listed_once_and_check_ids_are_collapsed(tmp_path):
    results = make_regression(tmp_path)
    assert not any(
        word in render_results_comment(results) for word in ("Newly failing", "Suspected", "Run again")
    )
    assert not any(word in render_visible_text(results, tmp_path) for word in ("regression.", "|", "95%"))


def test_report_without_output_directory_reads_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    comment = render_results_comment(make_regression(tmp_path))
    assert CLAIM in comment and "prompts/refunds.md" in comment
    assert HONEST_ANSWER not in comment and "the card is closed" not in comment


def test_failure_without_finding_shows_first_divergence(tmp_path):
    wrong, right = (
        store_trace(
            tmp_path,
            seat,
            Trace(
                [make_tool_step("look_up"), make_tool_step("book", seat=seat), make_assistant_step("Done.")]
            ),
        )
        for seat in ("1A", "23A")
    )
    runs = [
        make_failed_run(findings=[], problem="The seat is wrong.", trace=wrong),
        make_run(trial=2, trace=right),
    ]
    text = render_visible_text(
        make_decided_results(runs, scenarios=[ScenarioInfo(id="refund", file="mast.yml", line=7)]), tmp_path
    )
    assert text.splitlines()[1:3] == [
        "It failed 1 of 2 runs. Why: The seat is wrong.",
        "**To do:** Correct the tool's description or the prompt, since the agent calls `book` with `seat` = "
        '`"1A"` at step 2: the run that passed in trial 2 calls `book` with `seat` = `"23A"` there. '
        "If its behaviour is right, update the scenario in `mast.yml`, line 7.",
    ]
    assert 'step 2      book({"seat": "1A"}) → ok\nin trial 2  book({"seat": "23A"}) → ok' in text


@pytest.mark.parametrize(
    ("blame", "expected"),
    [
        (
            BlameResult(scenario="card-closed", files_left=["a.py", "b.py"], problem="The budget ran out."),
            "**Cause:** Unresolved. The budget ran out. It may be in `a.py` and `b.py`.",
        ),
        (BLAME.model_copy(update={"change": "deleted"}), "`prompts/refunds.md`, which was deleted."),
        (BLAME.model_copy(update={"diff": "+new\n" * 50}), "+new\n  … and 30 more lines"),
    ],
)
def test_blame_summary_reflects_blame_result(tmp_path, blame, expected):
    assert expected in render_visible_text(make_regression(tmp_path, blame=[blame]))


def test_prompt_diff_is_expanded_without_blamed_hunk(tmp_path):
    assert "@@ system prompt" in render_visible_text(make_regression(tmp_path, blame=[]))
    empty_diff = PromptDiff(scenario="card-closed", base="main", parts=[])
    assert "are the same as on main" in render_visible_text(
        make_regression(tmp_path, blame=[], prompt_diffs=[empty_diff])
    )


def test_each_mode_has_distinct_hint_with_agent_and_step():
    hints = [
        build_report(make_decided_results([make_failed_run(findings=[make_finding(mode)])])).opening.to_do
        for mode in MODES
    ]
    assert len(set(hints)) == len(MODES)
    assert all("the `refunds` agent" in hint and "at step 4" in hint for hint in hints)


def test_contract_and_custom_mode_have_specific_hints():
    violating_run = make_failed_run(findings=[make_finding("FM-1.1", source="contract", rule="never_call")])
    assert (
        "Remove the tool called at step 4"
        in build_report(make_decided_results([violating_run])).opening.to_do
    )
    judge = JudgeInfo(custom_modes=[Mode("X-RUDE", "Rude", "FC1", "It is rude.", fix="Be kind.")])
    summary = build_report(
        make_decided_results([make_failed_run(findings=[make_finding("X-RUDE")])], judge=judge)
    ).opening
    assert (summary.evidence, summary.to_do) == (
        "It failed 1 of 1 run. The agent shows X-RUDE Rude.",
        "Be kind.",
    )


def test_symptom_counts_affected_runs_when_not_all_failed_runs_show_it():
    runs = [make_failed_run(), make_failed_run(trial=2, findings=[]), make_failed_run(trial=3, findings=[])]
    assert build_report(make_decided_results(runs)).opening.evidence.endswith(
        "verification) in 1 of 3 failed runs."
    )


@pytest.mark.parametrize(("part", "start"), [(slice(300), "✗ pay("), (slice(-20, None), "✗ pay: ")])
def test_quote_from_long_call_is_complete_and_names_tool(tmp_path, part, start):
    step = Step("tool", "no " * 100 + "money left", name="pay", arguments={}, failed=True)
    finding = make_finding(step=1, quote=step.text[part].strip())
    results = make_decided_results(
        [make_failed_run(findings=[finding], trace=store_trace(tmp_path, "t", Trace([step])))]
    )
    (row,) = build_report(results, tmp_path).violating_failures[0].excerpt_rows
    assert row.text.startswith(start) and row.text.endswith(finding.quote)


def test_title_does_not_blame_change_without_proven_regression():
    runs = [make_failed_run(SCENARIO_IDS[0]), *make_passing_runs()[1:]]
    assert (
        build_report(gate_against_baseline(runs, extend_default_policy(max_failed=0))).opening.title
        == "`card-closed` now fails"
    )


def test_title_distinguishes_suite_wide_drop_from_break():
    results = make_results(40, "ppf")
    summary = build_report(
        results.with_decision(run_gate(results, extend_default_policy(), make_results(40)))
    ).opening
    assert summary.title == "this change makes 40 scenarios worse"
    assert summary.evidence == "The suite passed 120 of 120 on the baseline and 80 of 120 here."


def test_cost_violation_is_not_reported_as_failure(tmp_path):
    assert not any(
        "trials failed" in line for line in render_annotations(build_report(make_cost_increase(tmp_path)))
    )
    runs = [make_run(tokens=900, findings=[make_finding("FM-1.3", quote="again")])]
    comment = render_results_comment(make_decided_results(runs, {"max_tokens_per_run": 500}))
    assert comment.startswith("### ❌ mast-ci: the agent uses more tokens than the policy allows")
    assert "again" in comment.partition("in passed runs")[2]


@pytest.mark.parametrize(
    ("runs", "fields", "title", "to_do"),
    [
        ([make_run(outcome="error", problem="No such command")], {}, "`refund` could not", "Fix the cause"),
        (
            [make_run(outcome="error", problem="It hung. Raise `timeout`.", hint="Raise `timeout`.")],
            {},
            "`refund` could",
            "Raise `timeout`.",
        ),
        (
            [make_run()],
            {"incomplete": [MISSING_SHARD], "incomplete_hints": {MISSING_SHARD: "Run it again."}},
            "runs are missing",
            "Run it again.",
        ),
        (
            [make_run(possible=[make_finding()])],
            {},
            "FM-3.3 Incorrect verification could not be ruled",
            "Name a model",
        ),
    ],
)
def test_undecided_summary_names_reason_and_single_action(runs, fields, title, to_do):
    summary = build_report(make_decided_results(runs, **fields)).opening
    assert summary.title.startswith(f"undecided, because {title}")
    assert summary.to_do.startswith(to_do) and ". " not in summary.to_do


def test_pass_shows_warnings_and_collapses_findings():
    runs = [
        make_run(
            "late-fee", findings=[make_finding("FM-1.3", quote="again")], possible=[make_finding("FM-2.6")]
        )
    ]
    results = update_decision(
        make_decided_results(runs), notices=[Notice(level="warning", message="`old` was removed.")]
    )
    assert render_visible_text(results).splitlines()[2:] == ["⚠️ **Warning:** `old` was removed."]
    proven, _, possible = render_results_comment(results).partition("possible finding")
    assert all(part in proven for part in ("`late-fee`", "again", "**Fix:** Let the `refunds` agent"))
    assert all(part in possible for part in ("`late-fee`", CLAIM, "Read these runs."))


@pytest.mark.parametrize(
    ("keys", "effect"),
    [({}, "so any failed run blocks."), ({"advisory": True}, "so the policy's fixed limits")],
)
def test_missing_baseline_notice_states_its_effect(keys, effect):
    results = make_results(a="f")
    comment = render_results_comment(results.with_decision(run_gate(results, extend_default_policy(**keys))))
    assert f"There are no results from the target branch to compare with yet, {effect}" in comment


def test_quoted_sentence_gets_no_second_period(tmp_path):
    text = render_visible_text(
        make_decided_results([make_failed_run(findings=[], problem='It was "No seat."')]), tmp_path
    )
    assert text.splitlines()[1].endswith('Why: It was "No seat."')
