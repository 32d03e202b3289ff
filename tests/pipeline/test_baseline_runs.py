"""The output directory contains a passing baseline run for each regressed scenario."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from mast_ci.cli import main
from mast_ci.results.blame import BlameResult
from mast_ci.results.job_results import Results
from mast_ci.results.runs import ScenarioInfo
from mast_ci.results.store import read_results, write_results
from mast_ci.traces.reading import read_traces
from tests.reports.samples import make_failed_run, make_refund_trace, make_run, store_trace


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_outcomes(directory, outcomes, **fields):
    """Write results to `directory`. `outcomes` has one code per trial: P passed, F failed."""
    runs = [
        (make_run if code == "P" else make_failed_run)(
            name,
            trial,
            trace=store_trace(
                Path(directory), f"{name}{trial}", make_refund_trace(f"{directory} {name} {trial}")
            ),
        )
        for name, codes in outcomes.items()
        for trial, code in enumerate(codes, 1)
    ]
    write_results(Results.from_runs(runs, **fields), Path(directory))


def read_attached_runs(*arguments, output_directory="out"):
    """Run the command, and return the last step of each attached baseline run by scenario."""
    result = CliRunner().invoke(main, [*arguments, "--out", output_directory], catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    runs = read_results(Path(output_directory)).baseline_runs
    assert len(list(Path(output_directory).glob("baseline-traces/*"))) == len(runs)
    return {
        baseline_run.scenario: read_traces(Path(output_directory, baseline_run.trace))[0].steps[-1].content
        for baseline_run in runs
    }


def test_only_regressed_scenarios_get_a_baseline_run():
    write_outcomes("main", {"broke": "PPP", "fell": "FPP", "same": "PFF", "fine": "PPP", "never": "FFF"})
    write_outcomes(
        "pr", {"broke": "FFF", "fell": "FFP", "same": "FPF", "fine": "PPP", "never": "FFF", "new": "F"}
    )
    assert read_attached_runs("gate", "pr", "--baseline", "main") == {
        "broke": "main broke 1",
        "fell": "main fell 2",
    }


def test_renamed_scenario_gets_the_run_of_its_old_id():
    write_outcomes("main", {"old": "PPP"}, scenarios=[ScenarioInfo(id="old", fingerprint="a")])
    write_outcomes("pr", {"new": "FFF"}, scenarios=[ScenarioInfo(id="new", fingerprint="a")])
    assert read_attached_runs("gate", "pr", "--baseline", "main") == {"new": "main old 1"}


def test_gate_and_merge_retain_baseline_runs_and_blame():
    write_outcomes("main", {"a": "PPP", "b": "PPP"})
    for name in "ab":
        write_outcomes(name, {name: "FFF"}, blame=[BlameResult(scenario=name, file="prompt.md", line=3)])
        read_attached_runs("gate", name, "--baseline", "main", output_directory=f"parts/{name}")
    shutil.rmtree("main")
    assert read_attached_runs("merge", "parts", output_directory="merged") == {
        "a": "main a 1",
        "b": "main b 1",
    }
    shutil.rmtree("parts")
    assert read_attached_runs("gate", "merged") == {"a": "main a 1", "b": "main b 1"}
    assert [blame.scenario for blame in read_results(Path("out")).blame] == ["a", "b"]


def test_baseline_run_is_dropped_if_another_baseline_shows_no_change():
    write_outcomes("main", {"a": "PPP"})
    write_outcomes("other", {"a": "PFF"})
    write_outcomes("pr", {"a": "FFP"})
    assert read_attached_runs("gate", "pr", "--baseline", "main")
    assert read_attached_runs("gate", "out", "--baseline", "other") == {}


def test_baseline_without_traces_attaches_no_run():
    write_outcomes("main", {"a": "PPP"})
    write_outcomes("pr", {"a": "FFF"})
    shutil.rmtree("main/traces")
    assert read_attached_runs("gate", "pr", "--baseline", "main") == {}
