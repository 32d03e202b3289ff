"""Tests of insights.html in headless Chromium."""

import json
import shlex
from datetime import date
from pathlib import Path

import pytest

from mast_ci.config.policy_file import load_policy
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.reports.report import build_report
from mast_ci.reports.writer import write_reports
from mast_ci.results.baselines import Baseline
from mast_ci.results.findings import Finding
from mast_ci.results.job_results import Results
from mast_ci.results.store import write_results
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.serialization import serialize_trace
from tests.reports.samples import make_assistant_step
from tests.support.browser import PHONE, BrowserTab, find_clipped_text, is_in_viewport, launch_chromium
from tests.support.command import mast_ci
from tests.support.histories import FATAL_MODE, make_commit_results, make_run
from tests.support.model_server import ModelServer, make_finding

INJECTION_PAYLOAD = (
    '"\'></svg></title></script><img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'
)
QUOTE = f"All done {INJECTION_PAYLOAD}"


@pytest.fixture(scope="module")
def tab():
    with launch_chromium() as browser:
        yield BrowserTab(browser)


@pytest.fixture
def page_file(run_insights):
    """Write the page for two systems over six commits, with an injection payload in every text field."""
    steps = [
        {"kind": "message", "role": "assistant", "agent": INJECTION_PAYLOAD, "content": INJECTION_PAYLOAD}
    ] * 40
    steps[29] = steps[0] | {"content": f"Good news. {QUOTE} Goodbye."}
    finding = Finding(mode=FATAL_MODE, step=30, quote=QUOTE, reason=INJECTION_PAYLOAD)
    for index in range(6):
        runs = [
            make_run(
                f"{INJECTION_PAYLOAD}{n}",
                trial,
                failed,
                variant=system,
                trace="traces/t.json",
                findings=[finding] * failed,
            )
            for n in range(8)
            for system in (INJECTION_PAYLOAD, "b")
            for trial in (1, 2)
            for failed in [index >= 3 and n > 3]
        ]
        results = make_commit_results(index, runs).model_copy(
            update={"commit": f"{index}{INJECTION_PAYLOAD}"}
        )
        write_results(results, directory := Path("my runs #1", str(index)))
    (directory / "traces").mkdir()
    (directory / "traces/t.json").write_text(json.dumps({"version": 1, "steps": steps}))
    results = results.with_decision(
        evaluate_gate(results, load_policy("default", Path()), Baseline(), date(2026, 4, 1))
    )
    write_results(results, directory)
    write_reports(build_report(results, directory))
    Path("mast.yml").write_text(json.dumps({"owners": {"FC3": INJECTION_PAYLOAD}}))
    run_insights("my runs #1")
    return Path("mast-insights/insights.html")


def test_example_opens_by_keyboard_at_quote_and_escapes_html(tab, page_file):
    page = tab.open_page(page_file)
    assert page.locator("h2").all_inner_texts() == [
        "Comparison",
        "Fatal or not",
        "Trends",
        "Signature",
        "Backlog",
    ]
    assert page.locator("#trends .step").count() == 4
    page.locator("summary").first.focus()
    page.keyboard.press("Enter")
    mark = page.locator("details[open] mark")
    assert mark.inner_text() == QUOTE
    mark.evaluate("(mark) => new Promise((done) => setTimeout(done, 200))")
    box, container = mark.bounding_box(), page.locator("details[open] .steps").bounding_box()
    assert container["y"] < box["y"] < container["y"] + container["height"]
    assert INJECTION_PAYLOAD in page.locator("#comparison th[scope=row]").first.inner_text()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert (page.evaluate("window.hacked"), tab.pop_errors()) == (None, [])

    scenario = page.locator("details[open] summary b").inner_text()
    page.locator("details[open] a").click()
    assert scenario in page.locator("dialog[open]").inner_text()
    assert page.input_value("[name=mode]") == FATAL_MODE
    assert is_in_viewport(page.locator("mark", has_text="All done").first)


def test_page_fits_mobile_viewport_and_toggles_theme(tab, page_file):
    page = tab.open_page(page_file, size=PHONE, color_scheme="dark")
    page.locator("summary").first.click()
    assert find_clipped_text(page, "main") == []
    dark = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.locator("#theme").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != dark


def open_insights_page(tab, run_insights, runs, **fields):
    write_results(Results.from_runs(runs, **fields), Path("results"))
    run_insights("results")
    return tab.open_page(Path("mast-insights/insights.html"))


def build_suite_runs(failed_with, failed_without, passed, mode="FM-1.3"):
    kinds = [(True, [mode])] * failed_with + [(True, [])] * failed_without + [(False, [])] * passed
    return [make_run(f"s{n}", 1, *kind) for n, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    ("stored", "configured", "expected_modes"),
    [
        (None, None, {"FM-1.5", "FM-2.6", "FM-3.1", "FM-3.3"}),
        ({"fatal": ["FM-2.2"]}, None, {"FM-2.2"}),
        (None, "fatal: FM-3.2", {"FM-3.2"}),
    ],
)
def test_policy_line_adds_mode_and_keeps_existing_modes(
    tab, run_insights, stored, configured, expected_modes
):
    if configured:
        Path("mast.yml").write_text("policy: policy.yml")
        Path("policy.yml").write_text(configured)
    page = open_insights_page(tab, run_insights, build_suite_runs(15, 5, 20), policy=stored)
    assert page.inner_text("h1") == "Fix first: FM-1.3 Step repetition"
    Path("policy.yml").write_text(f"extends: default\n{page.inner_text('#policy')}")
    assert set(load_policy("policy.yml", Path()).fatal) == expected_modes | {"FM-1.3"}


@pytest.mark.parametrize(
    ("counts", "headline", "first_step"),
    [
        ((2, 18, 9), "Too little evidence to say which mode matters most", "report.html"),
        ((2, 0, 1), "Too little evidence to say which mode matters most", "Read the examples of FM-1.3"),
        ((0, 16, 0), "16 of 16 runs failed, and no failure mode explains why", "report.html"),
        ((0, 0, 5), "No run failed", "harder scenarios"),
    ],
)
def test_headline_reflects_strength_of_evidence(tab, run_insights, counts, headline, first_step):
    page = open_insights_page(tab, run_insights, build_suite_runs(*counts))
    assert page.inner_text("h1") == headline
    assert first_step in page.inner_text("#first-step")


def test_failure_counts_are_consistent_with_partial_labels(tab, run_insights):
    labels = (
        [{"passed": False}] * 20 + [{"passed": False, "modes": ["FM-1.3"]}] * 2 + [{"modes": ["FM-1.3"]}] * 5
    )
    Path("labels.jsonl").write_text(
        "\n".join(json.dumps({"trace": f"{n}.json"} | label) for n, label in enumerate(labels))
    )
    run_insights("labels.jsonl")
    page = tab.open_page(Path("mast-insights/insights.html"))
    assert page.locator(".opening dd").all_inner_texts() == ["22", "2", "0"]
    assert "No judge or label assessed 20 of 22 failed runs." in page.inner_text(".opening")
    assert "2 failed runs that a judge or label assessed and 5 runs with" in page.inner_text("#signatures")


def test_only_traces_inside_results_directory_are_embedded(run_insights):
    Path("outside.json").write_text(
        json.dumps({"version": 1, "steps": [{"kind": "message", "content": "unredacted"}]})
    )
    write_results(
        make_commit_results(0, [make_run("a", 1, True, [FATAL_MODE], trace="../outside.json")]),
        Path("results"),
    )
    Path("labels.csv").write_text("trace,modes\noutside.json,FM-1.3\n")
    run_insights("results", "labels.csv")
    assert "unredacted" not in Path("mast-insights/insights.html").read_text()


def open_comparison(tab, run_insights, runs_by_system):
    for system, runs in runs_by_system.items():
        write_results(Results.from_runs(runs), Path(system))
    run_insights(*runs_by_system, "--compare")
    return tab.open_page(Path("mast-insights/insights.html"))


def test_contract_mode_of_most_failures_ranks_above_rare_fatal_mode(tab, run_insights):
    def build_runs(contract_count, repetition_count, unexplained_count):
        kinds = [(True, ["FM-3.2"], "contract")] * contract_count + [(True, ["FM-1.3"])] * repetition_count
        kinds += [(True,)] * unexplained_count
        kinds += [(False,)] * (160 - len(kinds))
        return [make_run(index % 40, index // 40, *kind) for index, kind in enumerate(kinds)]

    page = open_comparison(tab, run_insights, {"a": build_runs(114, 0, 6), "b": build_runs(0, 7, 10)})
    assert page.inner_text("h1").startswith("Fix first: FM-3.2")
    assert "114 of 137 failed runs (83%)" in page.inner_text(".opening")
    assert page.locator("#backlog h3 .badge").all_inner_texts() == ["fails a contract", "fatal"]
    bars = page.locator(".score svg").evaluate_all(
        "(nodes) => nodes.map((svg) => svg.lastChild.getBoundingClientRect().width / svg.clientWidth)"
    )
    assert bars == pytest.approx([1, 7 / 114], abs=0.01), "bars stay inside their column"


@pytest.mark.parametrize("passed_count", [0, 1])
def test_mode_of_system_that_never_passes_ranks_first_with_true_counts(tab, run_insights, passed_count):
    broken = [make_run(index % 40, index // 40, index >= passed_count, ["FM-3.3"]) for index in range(160)]
    working = [
        make_run(index % 40, index // 40, index < 28, ["FM-1.3"] * (index < 10) + ["FM-3.3"] * (index == 99))
        for index in range(160)
    ]
    page = open_comparison(tab, run_insights, {"broken": broken, "working": working})
    assert page.inner_text("h1").startswith("Fix first: FM-3.3")
    assert f"{160 - passed_count} of {188 - passed_count} failed runs (85%)" in page.inner_text(".opening")
    assert f"10 of {188 - passed_count} failed runs" in page.inner_text("#backlog article >> nth=1")


def test_first_step_command_leads_from_rules_through_model_to_fatal_mode(tab, run_insights):
    Path("traces").mkdir()
    for index in range(24):
        answer = "Let us discuss the weather." if index % 2 else "Shipped on Monday."
        steps = [Step("message", f"Where is order {index}?", role="user"), make_assistant_step(answer)]
        Path(f"traces/{index}.json").write_text(serialize_trace(Trace(steps, final=answer)))
    rows = [f"traces/{index}.json,{index % 2 == 0}" for index in range(24)]
    Path("labels.csv").write_text("\n".join(["trace,passed", *rows]))

    def find_derailment(request):
        is_derailed = "the weather" in request.user_prompt
        return {"findings": [make_finding("FM-2.3", "Let us discuss the weather.", step=2)] * is_derailed}

    mast_ci("judge", "traces", "--outcomes", "labels.csv", "--out", "results", cwd=Path.cwd())
    run_insights("results")
    command = tab.open_page(Path("mast-insights/insights.html")).inner_text("#first-step code")
    assert command == "mast-ci judge traces --outcomes labels.csv --model MODEL --scope all --out results"
    with ModelServer(find_derailment) as server:
        mast_ci(*shlex.split(command)[1:], "--base-url", server.url, cwd=Path.cwd())
    (row,) = run_insights("results").data["fatality"]
    assert (row["mode"], row["verdict"], row["in_passed"]["runs"]) == ("FM-2.3", "fatal", 12)
    page = tab.open_page(Path("mast-insights/insights.html"))
    assert page.inner_text("h1") == "Fix first: FM-2.3 Task derailment"
