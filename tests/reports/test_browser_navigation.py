"""Navigation, URL state and keyboard focus of report.html, in headless Chromium."""

import pytest
from click.testing import CliRunner

from mast_ci.cli import main
from mast_ci.reports import embedding
from mast_ci.results.blame import BlameResult, PromptDiff
from mast_ci.results.comparison import RunCount, SuspectedRegression
from mast_ci.results.findings import RootCause
from mast_ci.results.runs import ScenarioInfo
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.serialization import serialize_trace
from tests.reports.samples import (
    CLAIM,
    HOSTILE_TEXT,
    make_assistant_step,
    make_comparison,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_run,
    make_scenario_change,
    make_tool_step,
    store_trace,
    update_decision,
    write_results_reports,
)
from tests.support.browser import PHONE, find_clipped_text, is_in_viewport

ROWS = "#heat-map tbody .name"
FOCUSED_LABEL_SCRIPT = "document.activeElement.ariaLabel ?? document.activeElement.textContent"
COMMAND = "mast-ci run examples/a-rather-long-folder-name/mast.yml --scenario card-closed --trials 3"
FILLER_STEPS = [make_assistant_step(f"Message {n}.\n" * 4) for n in range(20)]


def make_booking_trace(day, *extra_steps):
    """Return a trace with calls at steps 22 and 44, too far apart to be visible together."""
    prompt = Step("message", "You may use send_voucher.", role="system")
    return Trace(
        [
            prompt,
            *FILLER_STEPS,
            make_tool_step("book", legs=[{"day": day}]),
            *FILLER_STEPS,
            make_tool_step("look"),
            *extra_steps,
            *FILLER_STEPS,
            make_assistant_step(CLAIM),
        ]
    )


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """Write the report that the tests share: a pull request with 64 scenarios."""
    directory = tmp_path_factory.mktemp("report")

    def store_steps(name, *steps):
        return store_trace(directory, name, Trace(list(steps)))

    failed_trace, passed_trace = (
        store_trace(directory, "bad", make_booking_trace(2, make_tool_step("pay"))),
        store_trace(directory, "good", make_booking_trace(3)),
    )
    findings = [
        make_finding("FM-1.3", 5, "Message 3."),
        make_finding(step=65),
        make_finding("FM-1.3", 33, "Message 10."),
    ]
    possible_finding = make_finding(
        step=2, quote="Sent.", reason="The result does not say whether it worked."
    )
    cause = RootCause(step=1, part="planning", quote="cancel", reason="Nobody asked for that.")
    voucher = store_steps("voucher", make_tool_step("send_voucher"), make_assistant_step("Sent."))
    runs = [
        *(make_failed_run("card-closed", n, trace=failed_trace, findings=findings) for n in (1, 2, 3)),
        make_failed_run(
            "flaky", 1, trace=store_steps("flaky", make_tool_step("cancel")), findings=[], cause=cause
        ),
        make_run(
            "flaky",
            2,
            trace=store_steps("steady", make_tool_step("keep")),
            retries=["The provider answered 529."],
        ),
        make_failed_run("flaky", 3, findings=[]),
        make_run("voucher", trace=voucher, possible=[possible_finding]),
        make_run("wordy", trace=passed_trace, findings=findings[:1]),
        *(make_run(f"fine-{n}") for n in range(60)),
    ]
    diff = f"@@ -12 +12 @@\n-Tell the customer when a tool fails.\n+{HOSTILE_TEXT}"
    results = make_decided_results(
        runs,
        scenarios=[ScenarioInfo(id="card-closed", reproduce=COMMAND)],
        baseline_runs=[make_run("card-closed", trace=passed_trace)],
        prompt_diffs=[
            PromptDiff(scenario="card-closed", base="main", parts=["settings"], diff=diff, left_out=2),
            PromptDiff(scenario="flaky", base="main", parts=[]),
        ],
        blame=[
            BlameResult(
                scenario="card-closed", file="prompt.md", line=12, diff=diff, undone=RunCount(hits=8, runs=8)
            ),
            BlameResult(scenario="flaky", files_left=["a.py", "b.py"], problem="The budget ran out."),
        ],
    )
    suspects = [SuspectedRegression(scenario="card-closed", status="confirmed")]
    comparison = make_comparison(newly_failing=[make_scenario_change("card-closed", 3, 0)], suspects=suspects)
    write_results_reports(update_decision(results, comparison=comparison), directory)
    return directory / "report.html"


def open_trial(page, scenario, trial=1):
    page.locator("#heat-map").get_by_label(f"{scenario}, trial {trial}:").click()


def get_visible_divergences(page):
    return [card.inner_text() for card in page.locator(".difference").all() if is_in_viewport(card)]


def test_divergences_are_visible_in_both_panes_in_order(tab, report_path):
    page = tab.open_page(report_path)
    open_trial(page, "card-closed")
    left, right = (f"calls book with legs[0].day = {day}" for day in (2, 3))
    assert get_visible_divergences(page) == [
        f"First call that differs. This run {left}. The other {right}.",
        f"First call that differs. This run {right}. The other {left}.",
    ]
    page.get_by_role("button", name="Next difference").first.click()
    assert get_visible_divergences(page) == [
        "Next call that differs. This run calls pay. The other makes no further call.",
        "Next call that differs. This run makes no further call. The other calls pay.",
    ]
    page.keyboard.press("n")
    assert get_visible_divergences(page)[0].startswith("First")


def test_shortened_traces_keep_divergent_step(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_TRACE_BYTES", 20_000)

    def store_steps(word, **arguments):
        text = f"{'a' * 30_000} {word} {'z' * 30_000}"
        steps = [
            make_tool_step("look", **arguments),
            make_tool_step("think", thought=word),
            make_tool_step("write", text=text),
        ]
        return store_trace(tmp_path, word, Trace([*FILLER_STEPS * 20, *steps, *FILLER_STEPS * 20]))

    runs = [
        make_failed_run(trace=store_steps("yes", a=1, b=2), findings=[]),
        make_run(trial=2, trace=store_steps("no", b=2, a=1)),
    ]
    write_results_reports(make_decided_results(runs), tmp_path)
    page = tab.open_page(tmp_path / "report.html", "#run-1")
    assert page.locator(".jumps").all_inner_texts() == ["step 403 · first call that differs"] * 2
    assert ["aaa yes zzz" in text for text in get_visible_divergences(page)] == [True, True]
    assert page.locator(".gap").count()


def test_regressed_scenario_is_listed_once_with_baseline_reference(tab, report_path):
    page = tab.open_page(report_path)
    [section] = page.locator("dd").all_inner_texts()
    assert section.startswith(
        "card-closed passed 3 of 3 runs before, and 0 of 3 now. It fails significantly more often"
    )
    page.click("dd .name")
    assert page.inner_text(".pane + .pane h3").startswith("passed trial 1 of the baseline")


def test_control_reference_is_labeled_as_base(tab, tmp_path):
    left, right = (
        store_trace(tmp_path, name, Trace([make_tool_step("pay"), make_assistant_step(name)]))
        for name in ("Paid", "Failed")
    )
    write_results_reports(
        make_decided_results([make_failed_run(trace=left)], control_runs=[make_run(trace=right)]), tmp_path
    )
    page = tab.open_page(tmp_path / "report.html", "#run-1")
    assert "of the base, run in this job" in page.inner_text(".pane + .pane h3")
    assert "This run answers Failed." in page.inner_text(".pane + .pane .difference")
    assert page.inner_text("#matches") == "1 run of 1 scenario."


def test_url_restores_filters_and_finding(tab, report_path):
    page = tab.open_page(report_path)
    page.fill("[name=text]", "card & #closed")
    page.fill("[name=text]", "card closed")
    page.select_option("[name=mode]", "FM-1.3")
    open_trial(page, "card-closed", 2)
    page.get_by_role("button", name="step 33 · FM-1.3").click()
    page = tab.open_page(report_path, page.evaluate("location.hash"))
    assert [mark.inner_text() for mark in page.locator("mark").all() if is_in_viewport(mark)] == [
        "Message 10."
    ]
    assert page.inner_text("#position") == "2 of 3 failed"
    assert [page.input_value(f"[name={name}]") for name in ("text", "mode")] == ["card closed", "FM-1.3"]


def test_invalid_url_state_shows_list(tab, report_path):
    page = tab.open_page(report_path, "#run-999&at=x&outcome=constructor&mode=%")
    assert (page.locator("dialog[open]").count(), page.locator(ROWS).count()) == (0, 50)


def test_history_navigation_restores_list_and_run(tab, report_path):
    page = tab.open_page(report_path)
    page.select_option("[name=outcome]", "unclassified")
    open_trial(page, "flaky")
    page.keyboard.press("j")
    page.go_back()
    page.locator("dialog").wait_for(state="hidden")
    assert page.locator(ROWS).all_inner_texts() == ["flaky"]
    page.go_forward()
    assert "trial 3" in page.inner_text("dialog[open] h3")
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("[name=outcome]") == "unclassified"
    assert page.locator(ROWS).all_text_contents() == ["flaky"]


def test_scenario_link_and_tool_search_find_runs(tab, report_path):
    page = tab.open_page(report_path)
    page.locator(ROWS, has_text="flaky").click()
    assert page.locator("#run-title .trial").all_inner_texts() == ["✕", "✓", "✕"]
    page.click("#run-title .trial.passed")
    assert page.inner_text("h3").startswith("passed trial 2")
    page.click("#close")
    page.fill("[name=text]", "SEND_voucher")
    assert page.locator(ROWS).all_inner_texts() == ["voucher"], "a system prompt is not searched"


def test_tool_search_finds_runs_without_embedded_trace(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_TRACES", 1)
    for name in "abc":
        (tmp_path / f"{name}.json").write_text(
            serialize_trace(Trace([make_tool_step(f"use_{name}"), make_assistant_step("Here you are.")]))
        )
    CliRunner().invoke(main, ["judge", *map(str, tmp_path.glob("*.json")), "--out", str(tmp_path / "out")])
    assert "embeds 1 trace of 3 runs" in (tmp_path / "out/report.html").read_text()
    page = tab.open_page(tmp_path / "out/report.html", "#text=use_c")
    assert page.locator(ROWS).all_inner_texts() == ["c"]


def test_phone_layout_clips_nothing_and_next_opens_failed_run(tab, report_path):
    page = tab.open_page(report_path, size=PHONE)
    assert find_clipped_text(page, "main") == []
    assert "Step repetition" in page.inner_text("#heat-map .cell")
    open_trial(page, "card-closed")
    assert is_in_viewport(page.get_by_text(COMMAND))
    assert find_clipped_text(page, "dialog > header") == []
    page.click("#close")
    open_trial(page, "flaky")
    page.locator(".pane + .pane h3").scroll_into_view_if_needed()
    assert not is_in_viewport(page.locator("h3 .failed"))
    page.click("#previous")
    assert is_in_viewport(page.locator("h3 .failed"))
    page.click("#next")
    page.click("#next")
    assert page.inner_text("h3").startswith("failed trial 3")


def test_focus_follows_selection_and_page_down_scrolls_trace(tab, report_path):
    page = tab.open_page(report_path)
    page.get_by_role("button", name="Clear").focus()
    for key in ("Tab", "ArrowRight", "Enter", "j"):
        page.keyboard.press(key)
    assert page.locator(".steps:focus-visible").count() == 1
    for focus in (".steps", "#next"):
        page.focus(focus)
        before = page.locator(".steps").first.evaluate("(steps) => steps.scrollTop")
        page.keyboard.press("PageDown")
        tab.wait_until(f"document.querySelector('.steps').scrollTop > {before} + 300")
    page.keyboard.press("Escape")
    page.locator("#heat-map [aria-label^='card-closed, trial 2']:focus-visible").wait_for()


def test_heat_map_is_single_tab_stop_and_show_more_moves_focus(tab, report_path):
    page = tab.open_page(report_path)
    page.get_by_role("button", name="Clear").focus()
    focused_labels = []
    for key in ("Tab", "ArrowDown", "Tab", "Enter", "Shift+Tab"):
        page.keyboard.press(key)
        focused_labels.append(page.evaluate(FOCUSED_LABEL_SCRIPT))
    assert focused_labels == ["card-closed", "flaky", "Show more scenarios", "fine-46", "Clear"]


def test_closing_dialog_renders_and_focuses_row(tab, report_path):
    page = tab.open_page(report_path, "#run-68")
    page.keyboard.press("Escape")
    trial = page.locator("#heat-map [aria-label^='fine-59']:focus")
    trial.wait_for()
    assert is_in_viewport(trial)


def test_possible_finding_is_distinct_from_proven_finding(tab, report_path):
    page = tab.open_page(report_path)
    page.select_option("[name=mode]", "FM-3.3")
    assert page.locator(ROWS).all_inner_texts() == ["card-closed"]
    page.select_option("[name=mode]", "")
    page.click(".cell.possible")
    card = page.inner_text(".claim.possible")
    assert card.startswith("Possible: FM-3.3 Incorrect verification") and "judge.model" in card
    assert (page.inner_text("mark"), page.locator(".claim.failed").count()) == ("Sent.", 0)


def test_dialog_shows_passed_run_finding_root_cause_and_retry(tab, report_path):
    page = tab.open_page(report_path, "#outcome=passed+with+a+finding")
    assert page.locator(ROWS).all_inner_texts() == ["wordy"]
    open_trial(page, "wordy")
    assert "This run passed, but it shows a failure mode." in page.inner_text(".pane > header")
    assert is_in_viewport(page.locator("mark"))
    page = tab.open_page(report_path)
    open_trial(page, "flaky")
    assert page.inner_text(".claim").split("\n")[::2] == [
        "Cause: planning by model",
        "Nobody asked for that.",
    ]
    assert "Attempt 1 was retried: The provider answered 529." in page.inner_text(".pane + .pane")


def test_prompt_diff_is_rendered_as_text(tab, report_path):
    (section,) = tab.open_page(report_path).locator(".prompt-diff").all()
    assert section.locator("h2").inner_text() == "Prompt diff of card-closed"
    assert "<script>document.title='ran'</script>" in section.locator(".added").inner_text()
    assert "2 more lines changed, in settings." in section.inner_text()


def test_blame_card_shows_line_or_unresolved_status(tab, report_path):
    page = tab.open_page(report_path)
    resolved, unresolved = page.locator(".blame").all()
    assert resolved.locator("h2").inner_text() == "card-closed was broken by prompt.md, line 12"
    assert "With this change undone, 8 of 8 runs passed." in resolved.inner_text()
    assert resolved.locator(".removed").inner_text() == "-Tell the customer when a tool fails."
    assert "<script>document.title='ran'</script>" in resolved.locator(".added").inner_text()
    assert "unresolved" in unresolved.inner_text() and "a.py, b.py" in unresolved.inner_text()
