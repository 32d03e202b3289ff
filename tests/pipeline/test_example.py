import json
import shutil

import pytest

from tests.support.command import ROOT, mast_ci

REPORTS = {"results.json", "junit.xml", "comment.md", "report.html", "traces"}


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(ROOT / "examples/refund-desk", tmp_path / "desk").name


def test_example_passes_without_api_key_and_writes_all_reports(tmp_path, example):
    process = mast_ci("run", example, cwd=tmp_path)
    assert process.returncode == 0, process.stdout
    assert {file.name for file in (tmp_path / "mast-results").iterdir()} >= REPORTS
    runs = json.loads((tmp_path / "mast-results/results.json").read_text())["runs"]
    assert [(run["outcome"], run["findings"]) for run in runs] == [("passed", [])] * 15


def test_broken_example_fails_and_comment_has_reproduction_command(tmp_path, example):
    bug_environment = {"REFUND_DESK_BUG": 1}
    process = mast_ci("run", example, "--trials", 1, cwd=tmp_path, env=bug_environment)
    comment = (tmp_path / "mast-results/comment.md").read_text()
    assert process.returncode == 1
    for report in (process.stdout, comment):
        assert "FM-3.3" in report and "Your refund for order A-1003 was issued successfully" in report
    command = "mast-ci run desk --scenario card-closed"
    assert command in comment
    assert mast_ci(*command.split()[1:], cwd=tmp_path, env=bug_environment).returncode == 1


def test_airline_example_passes_and_fails_after_agent_regression(tmp_path):
    directory = shutil.copytree(ROOT / "examples/airline-desk", tmp_path / "airline")
    assert "All 5 runs passed" in mast_ci("run", "--trials", 1, cwd=directory).stdout
    agent = directory / "airline.py"
    agent.write_text(agent.read_text().replace('"seat": seat[0]', '"seat": "1A"'))
    assert mast_ci("run", "--scenario", "change-seat", cwd=directory).returncode == 1
