import re

import pytest

from mast_ci.errors import MastError
from mast_ci.reports.comment import MAX_COMMENT_BYTES, build_comment_marker, render_comment
from mast_ci.reports.report import build_report
from mast_ci.results.comparison import SuspectedRegression
from mast_ci.results.findings import JudgeReview, RootCause
from mast_ci.results.job_results import Results
from tests.reports.samples import (
    CLAIM,
    HOSTILE_TEXT,
    ParsedHtml,
    get_visible_lines,
    make_comparison,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_full_results,
    make_hostile_results,
    make_run,
    render_markdown,
    render_results_comment,
    update_decision,
)
from tests.support.gating import DEFAULT_POLICY, extend_default_policy, make_results, run_gate


def test_summary_has_title_evidence_and_action():
    assert render_results_comment(
        make_decided_results([make_failed_run(), make_run("other")], name="support")
    ).splitlines()[:3] == [
        "### ❌ mast-ci `support`: `refund` fails",
        "It failed 1 of 1 run. The agent reports a success that the run does not show "
        "(FM-3.3 Incorrect verification). The other scenario passes.",
        "**To do:** Have the `refunds` agent check its claim at step 4 against the results of its tools.",
    ]


def test_summary_includes_denied_call_and_failure_mode():
    denied = make_failed_run().model_copy(update={"denied": ["wire"], "problem": "The agent called `wire`"})
    evidence = render_results_comment(make_decided_results([denied])).splitlines()[1]
    assert "Why: The agent called `wire`. The agent reports a success" in evidence


def test_run_counts_include_passed_runs_with_findings():
    comment = render_results_comment(
        make_decided_results([make_failed_run().model_copy(update={"outcome": "passed"}), make_run("other")])
    )
    assert "2 passed. A failure mode shows in 1 that passed." in comment


@pytest.mark.parametrize(
    ("runs", "policy", "headline"),
    [
        ([make_failed_run()], {"advisory": True}, "`refund` fails (not blocking)"),
        (
            [make_run(outcome="error")],
            {"on_undecided": "warn"},
            "undecided, because `refund` could not be checked (not blocking)",
        ),
        ([make_run(outcome="error")], {}, "undecided, because `refund` could not be checked"),
    ],
)
def test_title_marks_non_blocking_verdict(runs, policy, headline):
    assert (
        render_results_comment(make_decided_results(runs, policy)).splitlines()[0]
        == f"### ⚠️ mast-ci: {headline}"
    )


def test_passing_comment_has_two_visible_lines():
    comment = render_results_comment(
        make_decided_results([make_run(f"s{n}", trial) for n in range(50) for trial in (1, 2, 3)])
    )
    assert len(get_visible_lines(comment)) == 2
    assert "|" not in comment


def test_tolerated_failures_are_collapsed():
    comment = render_results_comment(
        make_decided_results([make_failed_run(findings=[]), make_run(trial=2)], {"max_failed": 1})
    )
    assert "<summary>1 scenario with failures that the policy allows" in comment
    assert len(get_visible_lines(comment)) == 2


def test_full_comment_has_all_sections_in_order(tmp_path):
    comment = render_results_comment(make_full_results(tmp_path), run_url="https://example.invalid/runs/7")
    position = 0
    for part in [
        "#### `refund`\nNewly failing: it passed 3 of 3 on the baseline and 1 of 3 here.",
        "**Root cause** at step 3, agent `refunds`, trials 1, 2 (tool use). Never retried.",
        "**FM-3.3 Incorrect verification** at step 4",
        "gateway timed out",
        CLAIM,
        "```sh\nmast-ci run --scenario refund\n```",
        "<summary>1 more finding</summary>",
        "FM-1.3 Step repetition",
        "It is new. Its runs were replayed.",
        "trial 1 (replayed) (split vote)",
        "Failed in trial 1: The output lacks `exchanged`.",
        "**Warning:** This change loosens `min_pass_rate`.",
        "FM-2.6 counts on a split vote, 2 of 3",
        "FM-2.3 is unproven",
        "<summary>Compared with the baseline: 1 fixed, 1 added, 1 removed</summary>",
        "Pass rate 75% → 50%",
        "Fixed:** `lookup` passed 0 of 3 on the baseline and 3 of 3 here",
        "Added:** `voucher`",
        "Removed:** `legacy`",
        "| **FM-3.3** Incorrect verification | 2 | 0 of 12 → 3 of 12 | ❌ none allowed |",
        "<summary>Policy: 2 rules violated</summary>",
        "| `timeout` | 1 of 3 | 2: FM-1.3 ×2, FM-3.3 ×2 |",
        "| `empty` | – |  | ⚠️ 3 |",
        "**Waived until 2027-03-01:** FM-1.3 in `lookup`. No callback.",
        "Flaky: `refund`",
        "usually catch is 31 points",
        "1 replayed from recordings",
        "41,000 tokens in and 900 out",
        "(https://example.invalid/runs/7)",
    ]:
        assert part in comment[position:]
        position = comment.index(part, position)


def test_finding_shared_by_trials_is_shown_once():
    comment = render_results_comment(
        make_decided_results([make_failed_run(trial=trial) for trial in (1, 2, 3)])
    )
    assert comment.count(CLAIM) == 1
    assert "trials 1, 2, 3" in comment


def test_finding_at_root_cause_comes_first():
    findings = [
        make_finding("FM-1.3", 1, "early"),
        make_finding("FM-2.3", 2, "doomed"),
        make_finding("FM-2.5", 3, "late"),
    ]
    comment = render_results_comment(
        make_decided_results([make_failed_run(findings=findings, cause=RootCause(step=2, quote="doomed"))])
    )
    assert comment.count("doomed") == 1
    assert comment.index("doomed") < comment.index("2 more findings") < comment.index("early")


def test_passed_run_that_violates_limit_is_shown():
    comment = render_results_comment(make_decided_results([make_run(findings=[make_finding()])]))
    assert "the agent shows a failure mode in `refund`\nIt has findings in 1 of 1 run." in comment
    assert CLAIM in comment


def test_extra_trials_and_variants_are_marked():
    comment = render_results_comment(
        make_decided_results(
            [make_failed_run(variant="Small"), make_failed_run(trial=2, extra=True), make_run(variant="big")]
        )
    )
    assert "It failed 1 of 2 runs. It then failed 1 of 1 extra run." in comment
    assert "trials 1 (Small), 2 (extra)" in comment
    assert "| `big` | 1 | 1 | 0 |" in comment


def test_shared_error_is_listed_once_and_totals_count_all_runs():
    unjudged = JudgeReview(status="unjudged", problem="The judge answered 401. Set the key.")
    runs = [make_run(f"s{n}", outcome="error", problem="No such\ncommand") for n in range(5)]
    comment = render_results_comment(
        make_decided_results([*runs, *(make_run(f"t{n}", model=unjudged) for n in range(4)), make_run()])
    )
    assert [comment.count(cause) for cause in ("No such command", "answered 401", "Set the key")] == [1, 1, 1]
    assert "10 runs of 10 scenarios" in comment


def test_errors_omitted_from_check_message_are_listed():
    comment = render_results_comment(
        make_decided_results([make_run(f"s{n}", outcome="error", problem=f"cause {n}") for n in range(5)])
    )
    assert "**1 run could not be checked**, in `s4`: cause 4" in comment


@pytest.mark.parametrize(
    ("suspect", "expected"),
    [
        ({"status": "confirmed", "mode": "FM-3.1"}, "shows FM-3.1 significantly more often"),
        ({"status": "cleared", "variant": "small"}, "`refund (small)` was cleared"),
        ({"status": "open"}, "the baseline has too few trials"),
    ],
)
def test_suspected_regression_shows_its_status(suspect, expected):
    comparison = make_comparison(suspects=[SuspectedRegression(scenario="refund", **suspect)])
    assert expected in render_results_comment(
        update_decision(make_decided_results([make_run()]), comparison=comparison)
    )


@pytest.mark.parametrize("reads_traces", [False, True])
def test_hostile_text_injects_no_markup(tmp_path, reads_traces):
    results = make_hostile_results(tmp_path)
    comment = render_comment(build_report(results, tmp_path if reads_traces else None), None, HOSTILE_TEXT)
    page, benign_page = (
        ParsedHtml(render_markdown(comment)),
        ParsedHtml(render_markdown(render_results_comment(make_hostile_results(tmp_path, "word")))),
    )
    assert set(page.tags) <= {*benign_page.tags, "span", "wbr"}
    assert not re.search(r"@|#\d|GH-\d|://|www\.|49", " ".join(page.prose))
    assert render_markdown(comment).count("</details>") == page.tags.count("details")
    assert comment.count("<!-- mast-ci") == 1
    assert comment.endswith(build_comment_marker(results.name))
    assert len(comment.encode()) <= MAX_COMMENT_BYTES


@pytest.mark.parametrize(("failures", "quote"), [(500, "短" * 2000), (10_000, "x")])
def test_many_failures_fit_size_limit_with_omitted_count(failures, quote):
    findings = [make_finding(quote=f"{n}{quote}", reason=quote) for n in range(3)]
    comment = render_results_comment(
        make_decided_results([make_failed_run(f"s{n}", findings=findings) for n in range(failures)])
    )
    assert len(comment.encode()) <= MAX_COMMENT_BYTES
    assert comment.startswith(f"### ❌ mast-ci: {failures:,} scenarios fail")
    assert comment.endswith(build_comment_marker(None))
    assert f"{failures - comment.count('It failed 1 of 1 run'):,} more failing scenarios left out" in comment


def test_worst_case_escaping_fits_size_limit(tmp_path):
    comment = render_results_comment(make_hostile_results(tmp_path, "@ " * 5000))
    assert len(comment.encode()) <= MAX_COMMENT_BYTES
    assert comment.splitlines()[0].endswith(" fails")


def test_marker_is_unique_per_name_and_valid_html_comment():
    names = [None, "a", "A", "a b", "a/b", "a-->b", "a--b", "a---b", "x" * 999, "x" * 998, HOSTILE_TEXT]
    markers = [build_comment_marker(name) for name in names]
    assert len(set(markers)) == len(names)
    assert all(re.fullmatch(r"<!-- mast-ci(: (?!.*--.*-->)\S{1,200})? -->", line) for line in markers)


def test_results_without_decision_raise_error():
    with pytest.raises(MastError, match="mast-ci gate"):
        render_results_comment(Results.from_runs([make_run()]))


def test_proven_regression_omits_open_suspects():
    results = make_results(10, "fff")
    comment = render_results_comment(
        results.with_decision(run_gate(results, DEFAULT_POLICY, make_results(10)))
    )
    assert "regression.pass_rate" in comment
    assert "would resolve" not in comment


def test_pass_rate_change_notes_excluded_waived_scenarios():
    results, policy = (
        make_results(4, old="fff"),
        extend_default_policy(waivers={"scenario": "old", "reason": "r"}),
    )
    comment = render_results_comment(
        results.with_decision(run_gate(results, policy, make_results(4, old="fff")))
    )
    assert "Change in pass rate of unwaived scenarios:" in comment


def test_checks_undecided_by_unchecked_runs_are_grouped():
    policy = {"min_pass_rate": "50%", "limits": {"FM-3.3": {"max": 0}, "FM-2.3": {"max": 0}}}
    comment = render_results_comment(
        make_decided_results([make_run(), *(make_run(f"s{n}", outcome="error") for n in range(3))], policy)
    )
    assert "`min_pass_rate`, `max_failed`: The unchecked runs could hide a violation." in comment
    assert comment.count("could hide") == 1


@pytest.mark.parametrize(
    ("crash_count", "other_count", "is_shown"), [(3, 2, True), (3, 3, False), (2, 0, False)]
)
def test_summary_includes_crash_shared_by_most_failures(crash_count, other_count, is_shown):
    runs = [make_failed_run(f"c{n}", problem="The agent exited with 1: boom") for n in range(crash_count)]
    runs += [make_failed_run(f"o{n}", problem=f"Wrong answer {n}") for n in range(other_count)]
    evidence = render_results_comment(make_decided_results(runs)).splitlines()[1]
    assert ("3 of them fail with the same error: The agent exited with 1: boom" in evidence) == is_shown


def test_many_extra_trials_are_counted_and_not_listed():
    comment = render_results_comment(
        make_decided_results([make_failed_run(trial=n, extra=n > 3) for n in range(1, 15)])
    )
    assert "trials 1, 2, 3, plus 11 extra" in comment


@pytest.mark.parametrize(
    ("waiver", "waived_run"),
    [
        ({}, make_failed_run("known")),
        ({"mode": "FC3"}, make_run("known", outcome="unknown", findings=[make_finding()])),
    ],
)
def test_waived_scenario_is_not_listed_as_failure(waiver, waived_run):
    policy = {"waivers": [{"scenario": "known", "reason": "Old."} | waiver]}
    comment = render_results_comment(make_decided_results([waived_run, make_failed_run("new")], policy))
    to_fix, _, waivers = comment.partition("**Waived")
    assert ("new" in to_fix, "known" in to_fix, "`known`. Old." in waivers) == (True, False, True)
    assert CLAIM not in render_results_comment(
        make_decided_results([waived_run, make_run("lost", outcome="error")], policy)
    )


def test_waived_mode_is_not_primary_finding():
    runs = [
        make_failed_run(findings=[make_finding(step=1), make_finding("FM-1.3", 2, "again")]),
        make_failed_run("other"),
    ]
    policy = {"waivers": [{"mode": "FM-3.3", "scenario": "refund", "reason": "Old."}]}
    section = render_results_comment(make_decided_results(runs, policy)).partition("#### `refund`")[2]
    assert section.index("FM-1.3") < section.index("1 more finding") < section.index("FM-3.3")
