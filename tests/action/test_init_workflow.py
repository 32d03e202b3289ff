"""Runs the unmodified workflows from `init` under act, in a project with a real dependency."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.action.act import ActRunner
from tests.support.command import build_clean_environment, mast_ci
from tests.support.pull_request import run_git

AGENT = """\
from tomli_w import dumps


def answer(question):
    return dumps({"refund": "issued"})
"""
SCENARIOS = """\
- {id: refund, input: Refund my order., expect: {output_contains: issued}}
- {id: known-bug, input: Cancel it., expect: {output_contains: cancelled}}
"""
PYPROJECT = (
    '[project]\nname = "desk"\nversion = "1"\nrequires-python = ">=3.15"\ndependencies = ["tomli-w"]\n'
)


def commit_all(project, github, *parents):
    """Commit all changes, register the commit with the fake GitHub server, and return its SHA."""
    run_git(project, "add", "-A")
    run_git(project, "commit", "-qm", "Change")
    github.parents[sha := run_git(project, "rev-parse", "HEAD")] = list(parents)
    return sha


def create_pull_request(project, github, number, agent):
    run_git(project, "checkout", "-qb", f"change-{number}", "main")
    (project / "agent.py").write_text(agent)
    pull = github.open_pull_request(number)
    pull["head"]["sha"] = commit_all(project, github, github.main)
    return github.create_pull_request_event(pull)


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_generated_workflow_stores_baseline_and_blocks_only_regression(act_home, github, tmp_path, tool):
    """The pip project has a local Action and an empty tool cache. The uv one starts from the weekly run."""
    home = ActRunner.install_actions(tmp_path / "act") if tool == "pip" else act_home
    act = ActRunner(home, github, tmp_path)
    project = act.project
    run_git(project, "init", "-q", "-b", "main")
    (project / "agent.py").write_text(AGENT)
    if tool == "pip":
        (project / "requirements.txt").write_text("tomli-w\n")
    else:
        uv = shutil.which("uv", path=Path(sys.executable).parent) or pytest.skip("needs uv beside pytest")
        (project / "pyproject.toml").write_text(PYPROJECT)
        subprocess.run(
            [uv, "lock"], cwd=project, env=build_clean_environment(UV_PYTHON_DOWNLOADS="never"), check=True
        )
    mast_ci("init", "--action", "local" if tool == "pip" else "YOUR-ORG/mast-ci@v1", cwd=project)
    (project / "scenarios/first.yml").write_text(SCENARIOS)
    github.main = commit_all(project, github)
    gate, weekly = (
        (project / f".github/workflows/mast-ci{name}.yml").read_text() for name in ("", "-weekly")
    )

    first = (
        act.run_workflow(gate, github.create_push_event())
        if tool == "pip"
        else act.run_workflow(weekly, github.create_main_event("schedule"))
    )
    assert not first.passed, "with no baseline yet, the known bug blocks"
    assert [artifact["name"] for artifact in github.artifacts] == ["mast-baseline-default"]

    if tool == "pip":
        shutil.rmtree(home / "act/tool_cache/mast-ci")
    harmless = act.run_workflow(gate, create_pull_request(project, github, 1, f"# Tidied.\n{AGENT}"))
    assert harmless.passed and "Create mast-ci's own environment" not in harmless.log
    assert not act.run_workflow(
        gate, create_pull_request(project, github, 2, AGENT.replace("issued", "lost"))
    ).passed
    passed, blocked = (comment["body"] for comment in github.comments)
    assert "✅" in passed.splitlines()[0] and f"main at {github.main[:7]} (the base commit)" in passed
    assert "`refund`" in blocked.splitlines()[0] and " on main and 0 of " in blocked
    assert "cannot clear" not in blocked, "the control must be isolated"
