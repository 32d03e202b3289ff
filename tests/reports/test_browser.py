"""report.html in headless Chromium."""

import pytest

from mast_ci.results.findings import RootCause
from mast_ci.traces.model import Step, Trace
from tests.reports.samples import (
    CLAIM,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_full_results,
    make_hostile_results,
    make_refund_trace,
    make_run,
    store_trace,
    write_results_reports,
)

ROWS = "#heat-map tbody th > :first-child"


@pytest.fixture
def open_report(tab, tmp_path):
    def write_and_open(results, **options):
        write_results_reports(results, tmp_path)
        return tab.open_page(tmp_path / "report.html", **options)

    return write_and_open


def test_filtered_run_shows_quotes_next_to_reference_run(open_report, tmp_path):
    page = open_report(make_full_results(tmp_path))
    assert page.inner_text("h1") == "Failed"
    assert page.locator(ROWS).count() == 4
    page.select_option("[name=mode]", "FM-3.3")
    assert page.locator(ROWS).all_inner_texts() == ["refund"]
    page.get_by_label("FM-3.3 Incorrect verification in 2 of 2 runs").click()
    failed_pane, passed_pane = page.locator(".pane").all()
    assert failed_pane.locator("mark").all_inner_texts() == ["handoff to refunds", "gateway timed out", CLAIM]
    assert failed_pane.locator(".lane > span").all_inner_texts() == ["user", "triage", "refunds"]
    assert "injected: timeout" in failed_pane.inner_text()
    assert "Refunded 20 euros." in passed_pane.inner_text()


def test_each_filter_restricts_heat_map_rows(open_report, tmp_path):
    page = open_report(make_full_results(tmp_path))
    page.fill("[name=text]", "GATEWAY timed")
    assert page.locator(ROWS).all_inner_texts() == ["refund", "voucher"]
    page.fill("[name=text]", "")
    page.select_option("[name=outcome]", "unclassified")
    assert page.locator(ROWS).all_inner_texts() == ["exchange"]
    page.get_by_role("button", name="Fixed: 1").click()
    assert page.locator(ROWS).all_inner_texts() == ["lookup"]
    page.select_option("[name=outcome]", "unclassified")
    assert page.inner_text("#matches") == "No run matches."
    page.get_by_role("button", name="Clear").click()
    page.get_by_text("8 runs of 4 scenarios.", exact=True).wait_for()


def test_trials_are_grouped_by_variant(open_report):
    runs = [make_run("refund", n, variant=name) for name in ("big", "small") for n in (1, 2)]
    page = open_report(make_decided_results(runs))
    assert page.locator(".trials .variant").all_inner_texts() == ["big", "small"]
    assert [line.locator(".trial").count() for line in page.locator(".trials").all()] == [2, 2]


@pytest.mark.parametrize("filler_length", [10, 5_000])
def test_long_trace_opens_at_root_cause(open_report, tmp_path, filler_length):
    steps = [Step("message", f"{n} {'x ' * filler_length}", role="assistant") for n in range(120)]
    steps[80] = Step("tool", "all\n  done", name="pay", arguments={"id": 2**60 + 1, "sum": 20.0, "to": ["é"]})
    quote = 'pay({"id": 1152921504606846977, "sum": 20.0, "to": ["é"]}) → all done'
    runs = [
        make_failed_run(
            trace=store_trace(tmp_path, "long", Trace(steps)),
            findings=[],
            cause=RootCause(step=81, quote=quote),
        )
    ]
    page = open_report(make_decided_results(runs))
    page.click("button.trial")
    assert page.locator("mark").all_text_contents() == [quote.split(" → ")[0], "all\n  done"]
    mark, pane = page.locator("mark").first.bounding_box(), page.locator(".steps").bounding_box()
    assert pane["y"] < mark["y"] < pane["y"] + pane["height"]


def test_run_without_readable_trace_shows_quotes(open_report, tmp_path):
    (tmp_path / "odd.json").write_text('{"version": 1, "steps": [null]}')
    out_of_range_fields = {
        "trace": store_trace(tmp_path, "any", make_refund_trace("Other words")),
        "findings": [make_finding(step=99)],
    }
    page = open_report(
        make_decided_results(
            [
                make_failed_run(trace="gone.json"),
                make_failed_run(trial=2, trace="odd.json"),
                make_failed_run(trial=3, **out_of_range_fields),
            ]
        )
    )
    page.click("button.trial >> nth=0")
    for _ in range(3):
        assert page.inner_text("mark") == CLAIM
        page.keyboard.press("j")


def test_untrusted_html_is_rendered_as_text(open_report, tmp_path):
    page = open_report(make_hostile_results(tmp_path))
    page.click("button.trial >> nth=0")
    page.keyboard.press("j")
    assert "<script>document.title='ran'</script>" in page.inner_text(".step >> nth=0")
    assert "{{ 7*7 }}" in page.inner_text(".reason")
    assert page.locator("img, a").count() == 0
    assert page.title() != "ran"


def test_ten_thousand_runs_are_paginated(open_report):
    runs = [make_run(f"s{n // 4}", n % 4) for n in range(9_000)] + [
        make_failed_run("wide", n) for n in range(1_000)
    ]
    page = open_report(make_decided_results(runs))
    assert page.locator("body *").count() < 1_500
    page.click("#more")
    assert page.locator(ROWS).count() == 100
    page.fill("[name=text]", "s2249")
    assert page.locator(ROWS).all_inner_texts() == ["s2249"]


def test_page_fits_phone_viewport_and_toggles_theme(open_report, tmp_path):
    page = open_report(make_full_results(tmp_path), size={"width": 360, "height": 740}, color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate(background) == "rgb(14, 17, 22)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(244, 245, 247)"
