"""The `gate` command and baselines, tested through the CLI."""

import json
import shutil

import pytest

from tests.support.command import mast_ci
from tests.support.model_server import ModelServer
from tests.support.project import Project

SUITE = [{"id": f"s{number}", "expect": {"output_equals": "ok"}} for number in range(4)]
PASSING_AGENT = {"command": "echo ok", "jobs": 4}


def test_run_refuses_to_overwrite_its_baseline(tmp_path):
    Project(tmp_path, "", SUITE, PASSING_AGENT)("run")
    broken = Project(tmp_path, "", SUITE, {"command": "echo no"})
    process = broken("run", "--baseline", "mast-results")
    assert process.returncode == 2 and "is the baseline" in process.stderr
    assert broken.read_results()["verdict"] == "pass"


def test_gate_defaults_to_stored_policy_and_needs_no_agent(tmp_path):
    project = Project(tmp_path, "refund(True, 'The refund was issued.')", policy="advisory")
    assert project("run", "--out", "first").returncode == 0
    (tmp_path / "agent.py").unlink()
    assert project("gate", "first").returncode == 0
    assert project("gate", "first/results.json", "--policy", "strict").returncode == 1
    shutil.rmtree(tmp_path / "first")
    assert (tmp_path / "mast-results" / project.read_results()["runs"][0]["trace"]).is_file()


@pytest.mark.parametrize(
    ("results", "exit_code", "expected_message"),
    [
        ({"version": 1, "runs": [{"scenario": "a", "trial": 1, "outcome": "passed"}]}, 0, ""),
        ({"version": 1, "runs": [{"scenario": "a", "trial": 1, "outcome": "failed"}]}, 1, ""),
        ({"version": 1, "runs": [{"scenario": "a", "trial": 1, "outcome": "ok"}]}, 2, "runs[0].outcome"),
        ({"version": 1, "runs": []}, 2, "no runs"),
        ({"version": 2, "runs": []}, 2, "Upgrade mast-ci"),
    ],
)
def test_gate_accepts_results_from_external_harnesses(tmp_path, results, exit_code, expected_message):
    (tmp_path / "external.json").write_text(json.dumps(results))
    process = mast_ci("gate", "external.json", cwd=tmp_path)
    assert process.returncode == exit_code and expected_message in process.stderr


def test_trace_path_outside_results_directory_is_not_followed(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "private.json").write_text('{"version": 1, "task": "private words", "steps": []}')
    run = {"scenario": "a", "trial": 1, "outcome": "failed", "trace": "../private.json"}
    (tmp_path / "in/results.json").write_text(json.dumps({"version": 1, "runs": [run]}))
    assert mast_ci("gate", "in", "--out", "out/deep", cwd=tmp_path).returncode == 1
    assert not [file for file in (tmp_path / "out").rglob("*.*") if "private words" in file.read_text()]


def test_extra_trials_run_only_suspected_scenario_and_confirm_regression(tmp_path):
    Project(tmp_path, "", SUITE, PASSING_AGENT, trials=3)("run", "--out", "main")
    project = Project(tmp_path, "", SUITE, {"command": "test $MAST_SCENARIO = s2 || echo ok"}, trials=3)
    assert project("run", "--baseline", "main").returncode == 1
    results = project.read_results()
    assert {run["scenario"] for run in results["runs"] if run["extra"]} == {"s2"}
    assert results["decision"]["totals"]["runs"] == 12
    assert project("gate", "mast-results", "--baseline", "main", "--out", "again").returncode == 1


def test_passing_extra_trial_rules_out_regression(tmp_path):
    Project(tmp_path, "", SUITE, PASSING_AGENT, trials=3)("run", "--out", "main")
    flaky_agent = {"command": "test $MAST_SCENARIO = s2 -a $MAST_TRIAL -le 3 || echo ok"}
    project = Project(tmp_path, "", SUITE, flaky_agent, trials=3)
    assert project("run", "--baseline", "main").returncode == 0
    assert 1 <= project.read_results()["decision"]["totals"]["extra"] <= 3


def test_new_judge_regrades_baseline_or_falls_back_to_outcomes(tmp_path):
    project = Project(tmp_path, "refund(False, f'ok {os.environ[\"SIDE\"]}')", judge={"scope": "all"})
    project("run", "--out", "main", SIDE="before")
    with ModelServer() as server:
        run = ("run", "--baseline", "main", "--model", "any", "--base-url", server.url)
        assert "judged again" in project(*run, SIDE="after").stdout
        assert ["ok before" in request.text for request in server.requests] == [True, False]
        shutil.rmtree(tmp_path / "main/traces")
        assert project(*run, SIDE="after").returncode == 0
    assert "outcomes" in (tmp_path / "mast-results/comment.md").read_text()


@pytest.mark.parametrize(("status", "exit_code"), [("none", 0), ("unavailable", 3)])
def test_unavailable_baseline_differs_from_absent_baseline(tmp_path, status, exit_code):
    project = Project(tmp_path, "", SUITE, PASSING_AGENT)
    (tmp_path / "main").mkdir()
    (tmp_path / "main/origin.json").write_text(
        json.dumps({"version": 1, "status": status, "description": "x"})
    )
    assert project("run", "--baseline", "main").returncode == exit_code
    assert project("run", "--baseline", "misspelt").returncode == 2


def test_baseline_without_attempts_is_compared_as_stored(tmp_path):
    Project(tmp_path, "", SUITE, {"command": "echo ok then"})("run", "--out", "main")
    file = tmp_path / "main/results.json"
    stored = json.loads(file.read_text())
    for run in stored["runs"]:
        del run["ending"]
    file.write_text(json.dumps(stored))
    relaxed = [scenario | {"expect": {"output_contains": "ok"}} for scenario in SUITE]
    project = Project(tmp_path, "", relaxed, PASSING_AGENT)
    assert project("run", "--baseline", "main").returncode == 0
    assert project.read_results()["decision"]["comparison"]["before"]["hits"] == 0
