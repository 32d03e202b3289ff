"""The data that the page embeds. test_browser.py covers its rendering."""

import json
import re

import pytest

from mast_ci.reports import embedding
from mast_ci.reports.page import render_page
from mast_ci.reports.report import build_report
from mast_ci.traces.model import Step
from tests.reports.samples import (
    CLAIM,
    make_decided_results,
    make_failed_run,
    make_finding,
    make_refund_trace,
    make_run,
    store_trace,
)


def render_and_parse_page(runs, directory):
    """Return the HTML of the page for `runs`, its serialized runs and its embedded traces."""
    html = render_page(build_report(make_decided_results(runs), directory))
    data, *traces = map(json.loads, re.findall(r'<script type="application/json"[^>]*>(.*?)</script>', html))
    return html, [entry for scenario in data["scenarios"] for entry in scenario["runs"]], traces


@pytest.mark.parametrize(("failures", "embedded_failures"), [(10, 10), (190, 190), (300, 160)])
def test_at_most_200_traces_are_embedded_and_failures_come_first(tmp_path, failures, embedded_failures):
    trace = store_trace(tmp_path, "any", make_refund_trace())
    runs = [make_run(f"s{n}", 1, trace=trace) for n in range(400)]
    html, page_runs, traces = render_and_parse_page(
        runs + [make_failed_run(f"s{399 - n}", 2, trace=trace) for n in range(failures)], tmp_path
    )
    assert len(traces) == 200
    assert sum("trace" in entry and entry["outcome"] == "failed" for entry in page_runs) == embedded_failures
    assert "trace" in page_runs[0] and "trace" in page_runs[1], "the first failure keeps its passing trial"
    assert f"embeds 200 traces of {400 + failures} runs: at most 200, failures first" in html


def test_trace_limit_is_shared_between_scenarios(tmp_path):
    trace = store_trace(tmp_path, "any", make_refund_trace())
    runs = [make_failed_run("big", trial, trace=trace) for trial in range(300)]
    _, page_runs, _ = render_and_parse_page([*runs, make_failed_run("small", trace=trace)], tmp_path)
    assert "trace" in page_runs[-1]


@pytest.mark.parametrize("content", [None, b"", b"{", b"\xff\xfe", b"[1]", b'{"token": "x"}', b"[" * 100_000])
def test_missing_or_corrupt_trace_keeps_findings(tmp_path, content):
    if content is not None:
        (tmp_path / "trace.json").write_bytes(content)
    html, page_runs, traces = render_and_parse_page([make_failed_run(trace="trace.json")], tmp_path)
    assert traces == []
    assert page_runs[0]["findings"][0]["quote"] == CLAIM
    assert "embeds no trace" in html


def test_traces_outside_output_directory_are_not_read(tmp_path):
    secret = tmp_path / store_trace(tmp_path, "secret", make_refund_trace("the secret"))
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "link.json").symlink_to(secret)
    (output_directory / "linked").symlink_to(secret.parent)
    (output_directory / "loop").symlink_to(output_directory / "loop")
    paths = [
        "../traces/secret.json",
        str(secret),
        "link.json",
        "linked/secret.json",
        "loop",
        ".",
        "\0",
        "x" * 999,
    ]
    html, _, traces = render_and_parse_page(
        [make_failed_run(trial=n, trace=path) for n, path in enumerate(paths)], output_directory
    )
    assert traces == []
    assert "the secret" not in html


def test_large_traces_are_truncated_around_quotes(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_TOTAL_BYTES", 100_000)
    trace = make_refund_trace()
    trace.steps = [Step("message", "<filler> " * 20, role="assistant")] * 3000
    trace.steps[1500] = Step("tool", f"{'a' * 99_000} the\nfault {'z' * 99_000}", name="look", arguments={})
    trace.steps[700] = Step("tool", "Error", name="pay", injected="error")
    fields = {
        "trace": store_trace(tmp_path, "big", trace),
        "findings": [make_finding(step=1501, quote="the fault")],
    }
    _, _, traces = render_and_parse_page(
        [make_failed_run(trial=trial, **fields) for trial in range(4)], tmp_path
    )
    assert sum(len(embedding.dump_script_json(entry)) for entry in traces) <= 100_000
    steps = {step["number"]: step for step in traces[3]["steps"]}
    assert {1, 701, 1500, 1501, 1502, 3000} <= steps.keys()
    assert "aaa the\nfault zzz" in steps[1501]["content"]
    assert traces[3]["length"] == 3000
