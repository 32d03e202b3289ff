"""All entry points grade an attempt identically."""

import json
import subprocess
import sys

from tests.support.command import build_clean_environment
from tests.support.refund_suite import make_scenario, make_scenarios

CONTRACT = {"never_call": "drop_*"}
AGENT_ENVIRONMENT = {"WRONG": r"s1\.2", "LIE": "s2"}
PYTEST_MODULE = """
import json, pathlib, pytest

@pytest.mark.mast(id="s", trials=2)
@pytest.mark.parametrize("number", range(3))
def test_refund(mast, number):
    file = pathlib.Path(f"base/traces/s{number}.{mast.number}.json")
    mast.record(file)
    assert "issued" in json.loads(file.read_text())["final"]
"""


def extract_grades(runs):
    return [(run["outcome"], run["assessed"], run["findings"]) for run in runs]


def test_all_entry_points_grade_attempts_identically(project):
    suite = [*make_scenarios(2), make_scenario(2)]
    project.run_baseline(suite, env=AGENT_ENVIRONMENT, trials=2, contract={"max_steps": 9})
    (project.directory / "base").rename(project.directory / "lenient")
    project.run_baseline(suite, env=AGENT_ENVIRONMENT, trials=2, contract=CONTRACT)
    trace_file = project.directory / "base/traces/s0.2.json"
    expected_grades = extract_grades(project.read_results("base")["runs"])
    assert [outcome for outcome, *_ in expected_grades].count("failed") == 1 and expected_grades[4][2][0][
        "mode"
    ] == "FM-3.3"

    project("judge", "base/traces", "--config", "mast.yml", "--out", "judged")
    assert extract_grades(project.read_results("judged")["runs"]) == expected_grades

    (project.directory / "test_agent.py").write_text(PYTEST_MODULE)
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", "--mast-out", "tested"]
    subprocess.run(command, cwd=project.directory, env=build_clean_environment(), capture_output=True)
    assert extract_grades(project.read_results("tested")["runs"]) == expected_grades

    project("run", "--baseline", "lenient", **AGENT_ENVIRONMENT)
    [regraded_baseline] = project.directory.glob("mast-results/baseline-*.json")
    assert extract_grades(json.loads(regraded_baseline.read_text())["runs"]) == expected_grades

    trace_file.write_text(trace_file.read_text().replace("issue_refund", "drop_table"))
    labels = [
        {"trace": f"base/{run['trace']}", "modes": [finding["mode"] for finding in run["findings"]]}
        for run in project.read_results("base")["runs"]
    ]
    (project.directory / "labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
    calibration = json.loads(project("calibrate", "labels.jsonl", "--config", "mast.yml", "--json").stdout)
    assert [
        (disagreement["run"], disagreement["missed"], disagreement["extra"])
        for disagreement in calibration["disagreements"]
    ] == [("base/traces/s0.2.json", [], ["FM-1.1"])]


def test_judge_applies_suite_contract_to_trace_without_scenario(project):
    project.write_config(make_scenarios(1), contract=CONTRACT)
    for name, tool in (("bad", "drop_table"), ("fine", "read_table")):
        steps = [{"kind": "tool", "name": tool, "content": "ok"}]
        (project.directory / f"{name}.json").write_text(json.dumps({"version": 1, "steps": steps}))
    assert project("judge", "bad.json", "fine.json", "--config", "mast.yml").returncode == 1
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["failed", "unknown"]


def test_judge_outcome_is_unknown_when_check_cannot_run(project):
    project.run_baseline([make_scenario(0, expect={"check": "true"})], trials=1)
    project("judge", "base/traces", "--config", "mast.yml")
    [run] = project.read_results()["runs"]
    assert run["outcome"] == "unknown" and "--outcomes" in run["notes"][0]


def test_contract_matches_secret_before_redaction(project):
    call = {"tool": "issue_refund", "arguments": {"password": "hunter2-4455"}}
    project.write_config(
        [make_scenario(0, contract={"never_call": call}), make_scenario(1, contract={"must_call": call})]
    )
    result = project("run", "--trials", "1")
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["failed", "passed"]
    stored = [file.read_text() for file in (project.directory / "mast-results").rglob("*") if file.is_file()]
    assert "hunter2" not in "".join([*stored, result.stdout, result.stderr])
    assert project("judge", "mast-results/traces", "--config", "mast.yml", "--out", "again").returncode == 3
    assert "stored redacted" in project.read_results("again")["runs"][0]["problem"]


def test_retries_appear_in_run_and_comment(project):
    command = 'if [ -e tried ]; then echo issued; else touch tried; echo "busy" >&2; exit 75; fi'
    project.write_config(make_scenarios(1), agent={"command": command}, trials=1)
    assert project("run").returncode == 0
    assert project.read_results()["runs"][0]["retries"] == ["The agent exited with 75: busy"]
    assert "only after a retry" in project.comment and "busy" in project.comment
