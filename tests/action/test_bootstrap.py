"""Tests how the Action obtains its Python 3.15 on a runner whose own interpreter is Python 3.9."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.action.act import ActRunner, build_workflow
from tests.support.command import ROOT, build_clean_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the Python mirror serves a Linux build")


@pytest.fixture
def runner_path(tmp_path):
    """A PATH with this machine's programs, except that the only Python is `python3`, at version 3.9."""
    oldest_python = os.environ.get("MAST_CI_OLDEST_PYTHON") or pytest.skip("needs MAST_CI_OLDEST_PYTHON")
    (bin_directory := tmp_path / "runner-bin").mkdir()
    programs = {
        program.name: program
        for directory in reversed(os.get_exec_path())
        for program in Path(directory).absolute().glob("*")
        if not program.name.startswith(("python", "pip"))
    }
    for name, program in (programs | {"python3": oldest_python}).items():
        (bin_directory / name).symlink_to(program)
    return bin_directory


def run_locate_step(tmp_path, **variables):
    environment = build_clean_environment(
        RUNNER_TEMP=tmp_path / "temp", RUNNER_TOOL_CACHE=tmp_path / "tools", **variables
    )
    return subprocess.run(
        ["bash", ROOT / "action/start.sh", "locate"], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("location", ["runner-bin/python3.15", "tools/Python/3.15.0/x64/bin/python3"])
def test_existing_interpreter_is_used_without_download(tmp_path, runner_path, location):
    (tmp_path / location).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / location).symlink_to(Path(sys.executable).resolve())
    process = run_locate_step(tmp_path, PATH=runner_path, UV_PYTHON_DOWNLOADS="never")
    assert (process.returncode, process.stderr) == (0, "")


def test_failed_download_is_annotated_with_hint(tmp_path, runner_path):
    empty_mirror = (tmp_path / "mirror").as_uri()
    process = run_locate_step(tmp_path, PATH=runner_path, UV_PYTHON_INSTALL_MIRROR=empty_mirror)
    assert process.returncode == 2 and "Traceback" not in process.stderr
    assert process.stdout.startswith("::error") and "UV_PYTHON_INSTALL_MIRROR" in process.stdout


def test_gate_downloads_python_once_and_agent_keeps_its_own(
    github, tmp_path, runner_path, python_mirror, monkeypatch
):
    # A separate tool cache keeps the downloaded interpreter out of other tests.
    act = ActRunner(ActRunner.install_actions(tmp_path / "act"), github, tmp_path)
    report_python = 'python3 -V; echo "$PATH"'
    (act.project / "mast.yml").write_text(
        f"trials: 1\nagent:\n  command: ({report_python}) | tee {tmp_path}/agent\n"
        "scenarios: [{id: probe}]\n"
    )
    workflow = build_workflow(
        {"run": f"({report_python}) > {tmp_path}/before"},
        {"uses": "YOUR-ORG/mast-ci@v1", "with": {"runner": "host"}},
        {"run": f"({report_python}) > {tmp_path}/after"},
    )
    monkeypatch.setenv("PATH", str(runner_path))
    event = github.create_pull_request_event(github.open_pull_request())
    result = act.run_workflow(workflow, event, env=python_mirror)
    assert result.passed and result.log.count("Installing Python 3.15 for mast-ci") == 1
    before, agent, after = ((tmp_path / name).read_text() for name in ("before", "agent", "after"))
    assert before.startswith("Python 3.9.") and before == agent == after
