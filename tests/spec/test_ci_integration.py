"""Tests of the PR comment on a fake GitHub, the deploy workflow under act, and the pre-commit hook."""

import subprocess
from pathlib import Path

import pytest

from tests.action.act import WORKFLOWS, ActRunner, copy_action, require_tool
from tests.support import specs
from tests.support.command import ROOT, build_clean_environment
from tests.support.github_server import GitHubServer
from tests.support.specs import invoke_cli, run_review, write_files

REMOVE_MAX_STEPS = ("max_steps: 40\n", "")


@pytest.fixture
def github():
    with GitHubServer() as server:
        yield server


def test_publish_posts_review_and_rerenders_fork_comment(github, tmp_path):
    event = github.create_pull_request_event(github.open_pull_request())
    expected_comment = run_review(specs.NATIVE, REMOVE_MAX_STEPS).read_report("comment.md")
    assert invoke_cli("publish", "mast-results", **event.build_environment(tmp_path)).exit_code == 0
    (comment,) = github.comments
    assert comment["body"] == expected_comment.rstrip()

    Path("mast-results/comment.md").write_text("Forged")
    assert (
        invoke_cli(
            "publish", "mast-results", **github.create_workflow_run_event(event).build_environment(tmp_path)
        ).exit_code
        == 0
    )
    assert github.comments == [comment]
    assert all(text in comment["body"] for text in ("has no bound", "```mermaid", "its author controls"))


def test_deploy_workflow_requires_passing_review(act_home, github, tmp_path, monkeypatch):
    act = ActRunner(act_home, github, tmp_path)
    monkeypatch.chdir(act.project)
    workflow, deployed = (WORKFLOWS / "spec-before-deploy.yml").read_text(), tmp_path / "deployed"
    files = {"agents/team.yml": specs.NATIVE["team.yml"], "deploy.sh": f"touch '{deployed}'"}

    write_files(files, REMOVE_MAX_STEPS)
    assert not act.run_workflow(workflow, github.create_pull_request_event(github.open_pull_request())).passed
    (comment,) = github.comments
    assert "agents/team.yml:25" in comment["body"]
    assert (act.run_workflow(workflow, github.create_push_event()).passed, deployed.exists()) == (
        False,
        False,
    )

    write_files(files)
    assert (act.run_workflow(workflow, github.create_push_event()).passed, deployed.exists()) == (True, True)


def test_pre_commit_hook_rejects_only_invalid_definitions(tmp_path):
    pre_commit = require_tool("pre-commit")
    environment = build_clean_environment(PRE_COMMIT_HOME=tmp_path / "home", PIP_COMPILE="false")

    def run_command(*command, cwd="."):
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    hooks = copy_action(tmp_path / "hooks")
    (hooks / ".pre-commit-hooks.yaml").write_bytes((ROOT / ".pre-commit-hooks.yaml").read_bytes())
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "-m", "Hooks"]):
        run_command(*git, *command, cwd=hooks).check_returncode()
    revision = run_command("git", "rev-parse", "HEAD", cwd=hooks).stdout.strip()
    config = f"repos: [{{repo: '{hooks}', rev: '{revision}', hooks: [{{id: mast-ci-spec}}]}}]"
    write_files({".pre-commit-config.yaml": config, "README.md": "# Bot", **specs.ADK, **specs.CREW})
    run_command("git", "init").check_returncode()

    for files in (["README.md"], ["app/parts/critic.yaml", "news/config/agents.yaml", "README.md"]):
        result = run_command(pre_commit, "run", "--files", *files)
        assert (result.returncode, "Passed" in result.stdout) == (0, True), result.stdout
    write_files(specs.ADK, ("max_iterations: 3\n", ""))
    result = run_command(pre_commit, "run", "--files", "app/polish.yaml", "README.md")
    assert (result.returncode, "app/polish.yaml:2: error:" in result.stdout) == (1, True), result.stdout
