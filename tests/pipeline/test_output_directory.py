"""Locking of the output directory, and removal of stale results."""

import subprocess

import pytest
from click.testing import CliRunner

from mast_ci.cli import main
from tests.support.command import MAST_CI, build_clean_environment
from tests.support.project import Project, wait_until

REPORTS = ("comment.md", "junit.xml", "report.html")


def list_reports(directory):
    return [name for name in REPORTS if (directory / name).exists()]


@pytest.mark.parametrize("in_git", [False, True])
def test_resume_detects_edits_and_ignores_agent_artifacts(tmp_path, in_git):
    project = Project(tmp_path, "note('started'); print(open('prompt.txt').read())")
    (tmp_path / "prompt.txt").write_text("Be kind.")
    (tmp_path / "notes").touch()
    if in_git:
        commit = (
            "git init -q && git add agent.py && git -c user.name=a -c user.email=a@example.com commit -qm a"
        )
        subprocess.run(commit, shell=True, cwd=tmp_path, check=True)
    project("run")
    project("run", "--resume")
    assert len(project.notes) == 1
    (tmp_path / "prompt.txt").write_text("Be brief.")
    assert "prompt.txt" in project("run", "--resume").stdout and len(project.notes) == 2
    project.write_agent("sys.exit(1)")
    assert project("run", "--resume").returncode == 1


def test_concurrent_job_is_rejected_without_affecting_first(tmp_path):
    project = Project(tmp_path, "note('started')\nwhile not os.path.exists('go'): time.sleep(0.02)")
    with subprocess.Popen([*MAST_CI, "run"], cwd=tmp_path, env=build_clean_environment()) as first:
        wait_until(lambda: project.notes)
        second = project("run", "--resume")
        (tmp_path / "go").touch()
    assert second.returncode == 2 and "another mast-ci job" in second.stderr
    assert first.returncode == 0 and list_reports(tmp_path / "mast-results") == list(REPORTS)


def test_usage_error_removes_stale_reports_and_keeps_resumable_results(tmp_path):
    project = Project(tmp_path, "note('started')")
    project("run")
    assert project("run", "--baseline", "mast-results").returncode == 2
    assert list_reports(tmp_path / "mast-results") == list(REPORTS)
    for command in (["run", "--scenario", "nothing"], ["gate", "mast-results", "--policy", "nothing"]):
        assert project(*command).returncode == 2
        assert list_reports(tmp_path / "mast-results") == [] and project.read_results()["runs"]
        assert "an earlier job" in project("publish", "mast-results", GITLAB_CI="true").stderr
        assert project("run", "--resume").returncode == 0 and len(project.notes) == 1
    assert project("run", "missing.yml", "--out", "new/folder").returncode == 2
    assert not (tmp_path / "new").exists()


def test_outdated_shard_makes_merge_undecided(tmp_path):
    project = Project(tmp_path, "")
    project("run", "--shard", "1/1", "--out", "shards/1")
    assert project("run", "--shard", "1/1", "--out", "shards/1", "--policy", "nothing").returncode == 2
    merged = project("merge", "shards")
    assert merged.returncode == 3 and "an earlier job" in merged.stdout


def test_resume_restarts_after_a_changed_variable_but_not_a_secret_or_session_variable(tmp_path):
    project = Project(tmp_path, "note('started'); print('done')")
    project("run", MODEL="large", DESK_API_KEY="first", SHLVL="1")
    project("run", "--resume", MODEL="large", DESK_API_KEY="second", SHLVL="2")
    assert len(project.notes) == 1
    assert "$MODEL" in project("run", "--resume", MODEL="small").stdout and len(project.notes) == 2


@pytest.mark.parametrize(
    ("arguments", "is_deleted"),
    [
        (["run", "--trials", "0", "--out", "out"], True),
        (["run", "--unknown", "--out=out"], True),
        (["run", "--replay", "--live", "--out", "out"], True),
        (["gate", "--out", "out"], True),
        (["run", "--trials", "0", "--out", "out", "--baseline", "out"], False),
        (["run", "--trials", "0"], False),
    ],
)
def test_usage_error_deletes_the_previous_reports(tmp_path, monkeypatch, arguments, is_deleted):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    for name in REPORTS:
        (tmp_path / "out" / name).write_text("passed")
    assert CliRunner().invoke(main, arguments).exit_code == 2
    assert list_reports(tmp_path / "out") == ([] if is_deleted else list(REPORTS))
