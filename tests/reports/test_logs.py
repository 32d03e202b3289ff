"""The terminal summary and the annotations, which a CI runner scans for workflow commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mast_ci.reports.annotations import render_annotations
from mast_ci.reports.report import build_report
from mast_ci.reports.terminal import print_summary
from mast_ci.results.runs import ScenarioInfo
from mast_ci.results.store import write_results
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
)
from tests.support.command import build_clean_environment

PRINT_SUMMARY_SCRIPT = (
    "import pathlib, sys; from mast_ci.results.store import read_results;"
    "from mast_ci.reports.report import build_report;"
    "from mast_ci.reports.terminal import print_summary;"
    "path = pathlib.Path(sys.argv[1]); print_summary(build_report(read_results(path), path))"
)


def test_summary_includes_mode_quote_fix_and_output_directory(tmp_path, capsys):
    print_summary(build_report(make_full_results(tmp_path), Path("mast-results")))
    output = capsys.readouterr().out
    for part in ("FM-3.3 Incorrect verification at step 4", CLAIM, "To do: Start with", "Fixed: lookup"):
        assert part in output
    assert "\nFAILED: " in output
    assert output.endswith("Reports are in mast-results\n")
    assert "\x1b" not in output


def test_summary_truncates_long_failure_list(capsys):
    print_summary(
        build_report(make_decided_results([make_failed_run(f"s{n}") for n in range(500)]), Path("out"))
    )
    output = capsys.readouterr().out
    assert len(output.splitlines()) < 40
    assert "And 495 more failing scenarios" in output


@pytest.mark.parametrize("text", [None, "::error::boom", "\x1b[0m::error::boom ##\0[error]"])
def test_summary_contains_no_workflow_command(tmp_path, capsys, text):
    print_summary(
        build_report(
            make_hostile_results(tmp_path, text) if text else make_hostile_results(tmp_path), Path("##[out")
        )
    )
    assert not re.search(r"(?m)^\s*::|##\[|[\0\r\x1b]", capsys.readouterr().out)


def test_summary_is_colored_on_tty(tmp_path):
    pty = pytest.importorskip("pty")
    write_results(make_decided_results([make_failed_run()]), tmp_path)
    reader, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", PRINT_SUMMARY_SCRIPT, tmp_path], stdout=terminal, check=True, timeout=60
    )
    assert b"\x1b[31m\x1b[1mFAILED" in os.read(reader, 65536)
    os.close(reader)
    os.close(terminal)


@pytest.mark.parametrize(
    "arguments",
    [("gate", "."), ("insights", "results.json"), ("show", "traces/t.json"), ("spec", "prompt.md")],
)
def test_non_utf8_stdout_replaces_unencodable_characters(tmp_path, arguments):
    write_results(make_decided_results([make_failed_run("短 one")]), tmp_path)
    store_trace(tmp_path, "t", make_refund_trace("短 one"))
    (tmp_path / "prompt.md").write_text("短 one. Never ask for clarification.", encoding="utf-8")
    command, environment = (
        [sys.executable, "-m", "mast_ci"],
        build_clean_environment(PYTHONIOENCODING="cp1252"),
    )
    process = subprocess.run(
        [*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, timeout=60
    )
    assert (b"? one" in process.stdout, process.stderr) == (True, b"")


def test_annotation_points_to_scenario_definition():
    info = ScenarioInfo(id="refund", file="evals/a,b:c.yml", line=12)
    verdict, scenario = render_annotations(
        build_report(
            make_decided_results([make_failed_run(findings=[make_finding(quote="100%")])], scenarios=[info])
        )
    )
    assert verdict.startswith("::error title=mast-ci%3A `refund` fails::It failed 1 of 1 run.")
    assert scenario.startswith("::error file=evals/a%2Cb%3Ac.yml,line=12,title=mast-ci%3A refund::")
    assert "%0A> 100%25%0AFix: " in scenario


def test_only_blocking_annotations_are_errors():
    assert render_annotations(build_report(make_decided_results([make_run()]))) == []
    assert {
        line.split()[0]
        for line in render_annotations(
            build_report(make_decided_results([make_failed_run()], {"advisory": True}))
        )
    } == {"::warning"}


def test_annotations_respect_github_limits():
    findings = [
        make_finding(mode, quote="q" * 900, reason="r" * 900) for mode in ("FM-1.1", "FM-1.2", "FM-1.3")
    ]
    runs = [
        make_failed_run(f"s{n}", trial, findings=findings, problem=f"{trial}" * 900)
        for n in range(30)
        for trial in (1, 2, 3)
    ]
    lines = render_annotations(build_report(make_decided_results(runs, {"limits": {"FC1": {"max": 0}}})))
    assert len(lines) == 10
    assert max(len(line.split("::", 2)[2].replace("%0A", "\n")) for line in lines) == 4096


def test_hostile_text_is_escaped_in_annotations(tmp_path):
    lines = render_annotations(build_report(make_hostile_results(tmp_path)))
    assert len(lines) > 2
    for line in lines:
        assert re.fullmatch(r"::(error|warning) (file=[^,:]*,line=1,)?title=[^,:]*::[^\r\n\0\x1b]*", line)
        assert "##[" not in line
