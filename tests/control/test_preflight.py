"""The preflight check in a run without a baseline, compared with the real control's status."""

import os
import subprocess
import sys

from tests.support.pull_request import AGENT_SCRIPT, PullRequest, run_git


def run_preflight(pull_request, **env):
    pull_request("run", **env)
    return pull_request.read_results()["forecast"]["control"]


def run_control_on_regression(pull_request, **env):
    pull_request.write_files({"rates.sh": "a=0"})
    pull_request.run_against_main("--max-extra-runs", 4, **env)
    return pull_request.read_results()["control"]["status"]


def test_forecast_appears_only_in_full_run_without_baseline(tmp_path):
    pull_request = PullRequest(tmp_path, trials=3)
    output = " ".join(pull_request("run", "--out", "mast-baseline").output.split())
    comment = (tmp_path / "mast-baseline/comment.md").read_text()
    for expected_text in ("for 9 runs", "for 409", "from 100% to 30%", "The control would be isolated"):
        assert expected_text in comment
    assert "for 9 runs" in output, "the five lines of a pass have only the typical cost"
    assert comment.index("<details>") < comment.index("for 9 runs")
    assert "will cost" not in pull_request("gate", "mast-baseline", "--baseline", "mast-baseline").output
    for arguments in (["--baseline", "mast-baseline"], ["--scenario", "a"], ["--shard", "1/2"]):
        pull_request("run", *arguments)
        assert not pull_request.read_results().get("forecast")


def test_preflight_runs_neither_setup_nor_agent(tmp_path):
    log = tmp_path / "log"
    agent = {"command": f"echo agent >> {log}; sh agent.sh"}
    pull_request = PullRequest(tmp_path / "repo", agent=agent, control={"setup": f"echo setup >> {log}"})
    assert run_preflight(pull_request)["status"] == "needs_setup"
    assert log.read_text().split() == ["agent"] * 6


def test_preflight_and_control_accept_untracked_files(tmp_path):
    pull_request = PullRequest(tmp_path, {".gitignore": ".env\nnode_modules\n"}, trials=1)
    pull_request.write_files({".env": "KEY=1", "node_modules/a.js": ""})
    assert run_preflight(pull_request)["status"] == run_control_on_regression(pull_request) == "sound"


def test_editable_install_requires_setup(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    pull_request = PullRequest(tmp_path / "repo", {"src/desk.py": ""}, trials=1)
    path = f"{tmp_path}/env/bin:{os.environ['PATH']}"
    assert run_preflight(pull_request, PATH=path)["status"] == "sound"
    (next(tmp_path.glob("env/lib/*/site-packages")) / "desk.pth").write_text(f"{pull_request.root}/src\n")
    assert "`control.setup`" in run_preflight(pull_request, PATH=path)["flaw"]["remedy"]
    assert run_control_on_regression(pull_request, PATH=path) == "doubtful"
    assert "The control would be" not in (pull_request.root / "mast-results/comment.md").read_text()


def test_variables_are_redirected_but_absolute_symlinks_and_commands_are_not(tmp_path):
    pull_request = PullRequest(tmp_path, {"lib/a.py": ""}, trials=1)
    variables = {"RATES": tmp_path / "rates.sh", "PYTHONPATH": tmp_path / "lib", "WORKSPACE": tmp_path}
    assert run_preflight(pull_request, **variables)["status"] == "sound"
    (tmp_path / "near").symlink_to("rates.sh")
    (tmp_path / "far").symlink_to(tmp_path / "rates.sh")
    pull_request.commit_all()
    assert "`far`" in run_preflight(pull_request)["flaw"]["cause"]
    pull_request.update_config(agent={"command": f"sh {tmp_path}/agent.sh"})
    assert "absolute path" in run_preflight(pull_request)["flaw"]["cause"]


def test_uncommitted_files_are_not_isolation_issues(tmp_path):
    pull_request = PullRequest(tmp_path, trials=1)
    pull_request.write_files({"new/agent.sh": AGENT_SCRIPT})
    pull_request.update_config(agent={"command": "sh new/agent.sh"})
    assert run_preflight(pull_request)["status"] == "sound"


def test_preflight_gives_hint_without_control_commit_or_repository(tmp_path):
    pull_request = PullRequest(tmp_path, trials=1, control=False)
    assert "Add `control: true`" in " ".join(pull_request("run").output.split())
    pull_request.update_config(control=True)
    run_git(tmp_path, "checkout", "-q", "--orphan", "empty")
    assert run_preflight(pull_request)["flaw"]["remedy"].startswith("Commit")
    (tmp_path / ".git").rename(tmp_path / "was-git")
    assert "clone" in run_preflight(pull_request, GIT_CEILING_DIRECTORIES=tmp_path.parent)["flaw"]["remedy"]
