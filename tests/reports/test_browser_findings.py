"""Finding links, fixes, search and filter history of report.html, in headless Chromium."""

import json

import pytest

from mast_ci.traces.model import Step, Trace
from tests.reports.pull_requests import BLAME, REASON
from tests.reports.samples import (
    CLAIM,
    make_assistant_step,
    make_comparison,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_refund_trace,
    make_run,
    make_scenario_change,
    store_trace,
    update_decision,
    write_results_reports,
)
from tests.support.browser import DESKTOP, PHONE

ROWS = "#heat-map tbody .name"
ERROR = 'Error: user "ana" not found'
TOOL_FIX = "read the result of issue_refund, and tell the user when it fails."
IS_FULLY_VISIBLE = """(node) => {
    const [box, viewport] = [node, node.closest(".steps, header")].map((one) => one.getBoundingClientRect());
    return box.top >= viewport.top && box.bottom <= Math.min(viewport.bottom, innerHeight) + 1;
}"""


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")

    def store_steps(name, *steps):
        return store_trace(directory, name, Trace(list(steps)))

    payload = json.dumps([{"flight": f"HAT{index}", "seats": index} for index in range(200)])
    search = Step("tool", payload, name="search", arguments={"query": "x " * 400})
    repeat = make_finding("FM-1.3", 2, '"flight": "HAT3"', reason="It repeats step 1. " * 40)
    runs = [
        *(
            make_failed_run(
                "card-closed",
                trial,
                trace=store_trace(directory, f"card-{trial}", make_refund_trace(answer)),
                findings=[make_finding(quote=answer, reason=REASON, related_steps=[3])],
            )
            for trial, answer in enumerate([CLAIM, "The refund is on its way."], 1)
        ),
        make_failed_run("long", trace=store_steps("long", search, search, search), findings=[repeat]),
        make_failed_run("lookup", trace=store_steps("exact", Step("tool", ERROR, name="find")), findings=[]),
        make_run("lookup", 2),
        make_run(
            "escaped", trace=store_steps("escaped", Step("tool", json.dumps({"text": ERROR}), name="find"))
        ),
        make_run(
            "scattered", trace=store_steps("words", make_assistant_step("No error: found Ana, not a user"))
        ),
        make_run("unclear", possible=[make_finding()]),
        make_run("wordy", possible=[make_finding("FM-1.3")]),
    ]
    comparison = make_comparison(newly_failing=[make_scenario_change("lookup", 3, 1)])
    results = update_decision(make_decided_results(runs, blame=[BLAME]), comparison=comparison)
    write_results_reports(results, directory)
    return directory / "report.html"


def list_rows(page):
    return sorted(page.locator(ROWS).all_inner_texts())


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_finding_link_shows_reason_and_fix(tab, report_path, size):
    page = tab.open_page(report_path, size=size)
    page.get_by_label("FM-1.3 Step repetition in 1 of 1 run").click()
    page = tab.open_page(report_path, page.evaluate("location.hash"), size=size)
    assert page.locator(".claim").evaluate(IS_FULLY_VISIBLE)
    assert "Fix: Have the refunds agent act on the first result of search" in page.inner_text(".claim")
    assert "HAT199" not in page.inner_text(".step.marked")
    page.locator(".step.marked .expand").last.click()
    assert "HAT199" in page.inner_text(".step.marked")


def test_blocked_scenario_shows_the_fix_of_the_comment(tab, report_path):
    page = tab.open_page(report_path, size=PHONE)
    page.locator(ROWS, has_text="card-closed").click()
    fix = page.locator(".fix")
    comment = report_path.with_name("comment.md").read_text().replace("`", "")
    for sentence in ("Undo or fix the change to prompts/refunds.md, line 12.", TOOL_FIX):
        assert sentence in fix.inner_text() and sentence in comment
    assert fix.evaluate(IS_FULLY_VISIBLE)
    page.keyboard.press("j")
    assert page.inner_text(".claim").endswith(TOOL_FIX), "a trial with another quote names the tool too"


def test_search_matches_error_message_with_or_without_quotes(tab, report_path):
    page = tab.open_page(report_path)
    for query in (ERROR, f'"{ERROR}"', f"“{ERROR}”", "error:  user ana not found"):
        page.fill("[name=text]", query)
        assert list_rows(page) == ["escaped", "lookup"], query
    page.fill("[name=text]", "ana error")
    assert list_rows(page) == ["escaped", "lookup", "scattered"]
    assert "No run contains the phrase" in page.inner_text("#matches")
    page.fill("[name=text]", '"ana error"')
    assert list_rows(page) == []


def test_next_run_from_sibling_trial_keeps_filter(tab, report_path):
    page = tab.open_page(report_path, "#text=not+found")
    page.locator(ROWS, has_text="lookup").click()
    page.click("#run-title .trial.passed")
    assert page.inner_text("#position") == "2 of 3"
    page.keyboard.press("j")
    assert page.inner_text("#run-title") == "escaped"
    assert page.is_disabled("#next")


def test_back_restores_previous_filter(tab, report_path):
    page = tab.open_page(report_path)
    page.select_option("[name=outcome]", "failed")
    page.locator("[name=text]").press_sequentially("card")
    assert list_rows(page) == ["card-closed"]
    page.go_back()
    assert list_rows(page) == ["card-closed", "long", "lookup"]
    page.go_back()
    assert len(list_rows(page)) == 7


def test_newly_failing_shortcut_replaces_other_filters(tab, report_path):
    page = tab.open_page(report_path, "#mode=FM-3.3&text=refund")
    page.get_by_role("button", name="Newly failing").click()
    assert (list_rows(page), page.inner_text("#matches")) == (["lookup"], "1 run of 1 scenario.")


def test_possible_findings_are_filtered_by_mode(tab, report_path):
    page = tab.open_page(report_path)
    page.select_option("[name=outcome]", label="with a possible finding")
    assert list_rows(page) == ["unclear", "wordy"]
    page.select_option("[name=mode]", label="Possible: FM-3.3 Incorrect verification")
    page.reload()
    assert list_rows(page) == ["unclear"]


def test_run_without_reference_says_why(tab, report_path):
    page = tab.open_page(report_path)
    for scenario, reason in (("card-closed", "no other passed run"), ("lookup", "has a stored trace")):
        page.locator(ROWS, has_text=scenario).click()
        assert reason in page.inner_text(".no-reference")
        page.click("#close")


def test_theme_survives_reload(tab, report_path):
    page = tab.open_page(report_path)
    page.click("#theme")
    page.reload()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(14, 17, 22)"
