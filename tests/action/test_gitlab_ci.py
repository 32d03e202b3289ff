"""Runs the scripts of the example .gitlab-ci.yml, each in a separate shell as GitLab's runner does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from tests.action.act import WORKFLOWS
from tests.support.command import ROOT, build_clean_environment
from tests.support.gitlab_server import GitLabServer

JOB = yaml.safe_load((WORKFLOWS / ".gitlab-ci.yml").read_text())["mast-ci"]


def run_job(project, variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = build_clean_environment(PATH=path, CI_PROJECT_DIR=project, **variables)
    return [
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", "\n".join(JOB[section])], cwd=project, env=environment
        ).returncode
        for section in ("script", "after_script")
    ]


def test_job_writes_junit_updates_note_and_uses_committed_baseline(tmp_path):
    project = shutil.copytree(ROOT / "examples/refund-desk", tmp_path / "project")
    with GitLabServer() as gitlab:
        assert run_job(project, gitlab.build_environment()) == [0, 0]
        assert (project / JOB["artifacts"]["reports"]["junit"]).is_file()
        (project / "mast-results").rename(project / "baseline")
        assert run_job(project, gitlab.build_environment() | {"REFUND_DESK_BUG": 1}) == [1, 0]
    (note,) = gitlab.notes
    assert all(text in note["body"] for text in ("FM-3.3", "Newly failing", "/jobs/9/artifacts/browse/"))


def test_job_stops_before_timeout_and_posts_undecided_note(tmp_path):
    (tmp_path / "mast.yml").write_text("agent: {command: sleep 100}\nscenarios: [{id: slow}]\n")
    with GitLabServer() as gitlab:
        assert run_job(tmp_path, gitlab.build_environment() | {"CI_JOB_TIMEOUT": 2}) == [3, 0]
    assert "undecided" in gitlab.notes[0]["body"]
