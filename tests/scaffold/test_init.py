import json
import subprocess

import jsonschema
import pytest
import yaml

from mast_ci.config.loader import load_suite
from mast_ci.evaluators.contracts.evaluator import check_contract
from mast_ci.scaffold.rendering import SCENARIO_PACKS
from mast_ci.traces.reading import read_traces
from tests.support.command import mast_ci


def test_generated_project_runs_and_matches_schemas(tmp_path):
    assert mast_ci("init", cwd=tmp_path).returncode == 0
    assert mast_ci("run", cwd=tmp_path).returncode == 0
    for name in ("mast.yml", "policy.yml", "scenarios/first.yml"):
        text = (tmp_path / name).read_text()
        schema = (tmp_path / name).parent / text.splitlines()[0].partition("$schema=")[2]
        jsonschema.validate(yaml.safe_load(text), json.loads(schema.read_text()))


@pytest.mark.parametrize(
    ("answer", "exit_code"), [("I handle refunds.", 0), ("An error occurred: Error code: 404", 1), ("", 1)]
)
def test_first_scenario_fails_agent_that_prints_error_and_exits_0(tmp_path, answer, exit_code):
    (tmp_path / "agent.py").write_text(f"import sys\nsys.stdin.read()\nprint({answer!r})")
    mast_ci("init", cwd=tmp_path)
    assert mast_ci("run", "--trials", "1", cwd=tmp_path).returncode == exit_code


@pytest.mark.parametrize(
    ("manifest", "edit"),
    [
        ("requirements.txt", ("# blame", "blame")),
        ("notes.txt", ("true               # or {blame: true}", "{blame: true} #")),
    ],
)
def test_commented_blame_setting_is_valid(tmp_path, manifest, edit):
    (tmp_path / manifest).touch()
    mast_ci("init", "--command", "cat", cwd=tmp_path)
    file = tmp_path / "mast.yml"
    assert load_suite(file).config.control.blame is None
    file.write_text(file.read_text().replace(*edit))
    assert load_suite(file).config.control.blame


def test_existing_files_are_preserved(tmp_path):
    (tmp_path / "policy.yml").write_text("extends: strict\n")
    (tmp_path / ".gitignore").write_text("build/")
    for _ in range(2):
        assert "kept " in mast_ci("init", "--command", "echo 'a: 42' # it", cwd=tmp_path).stdout
    assert (tmp_path / "policy.yml").read_text() == "extends: strict\n"
    assert (tmp_path / ".gitignore").read_text().split() == ["build/", "mast-results/", ".mast-cache/"]
    assert mast_ci("run", cwd=tmp_path).returncode == 0


def test_workflows_have_distinct_concurrency_groups_and_check_names(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for directory in (".", "agents/billing", "agents/support"):
        mast_ci("init", directory, cwd=tmp_path)
    files = [file for file in tmp_path.glob(".github/workflows/*") if "weekly" not in file.name]
    workflows = [yaml.safe_load(file.read_text()) for file in files]
    groups = {
        item["concurrency"]["group"].replace("${{ github.workflow }}", item["name"]) for item in workflows
    }
    assert len(groups) == len({item["jobs"]["gate"]["name"] for item in workflows}) == 3


@pytest.mark.parametrize(
    "command", ["true", "null", "... x", "./agent --flag=1", "echo 'é\x85\x7f😀'\nexit 0"]
)
def test_command_round_trips_through_yaml(tmp_path, command):
    mast_ci("init", "--command", command, cwd=tmp_path)
    assert yaml.safe_load((tmp_path / "mast.yml").read_text())["agent"]["command"] == command


def test_gitignore_is_appended_without_rewriting(tmp_path):
    original_content = b"caf\xe9/\r\nmast-results/\r\n"
    (tmp_path / ".gitignore").write_bytes(original_content)
    assert mast_ci("init", cwd=tmp_path).returncode == 0
    assert (tmp_path / ".gitignore").read_bytes() == original_content + b".mast-cache/\n"


def test_packs_load_with_faults_and_contracts_and_match_schema(tmp_path):
    packs = [part for name in SCENARIO_PACKS for part in ("--pack", name)]
    mast_ci("init", "--command", "python agent.py", *packs, cwd=tmp_path)
    scenarios = load_suite(tmp_path).scenarios
    schema = json.loads((tmp_path / ".mast/scenarios.schema.json").read_text())
    assert len(SCENARIO_PACKS) == 4
    for name in SCENARIO_PACKS:
        pack_scenarios = [item.scenario for item in scenarios if item.file.stem == name]
        assert any(item.faults for item in pack_scenarios) and all(
            item.contract.describe_assertions() for item in pack_scenarios
        )
        jsonschema.validate(yaml.safe_load(SCENARIO_PACKS[name].read_text()), schema)


def test_project_with_pack_and_sample_agent_runs(tmp_path):
    assert "not in the suite yet" in mast_ci("init", "--pack", "data-lookup", cwd=tmp_path).stdout
    assert mast_ci("run", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("has_proxy", [True, False])
def test_scenario_from_failed_trace_rejects_that_trace(tmp_path, has_proxy):
    lookup = {"kind": "tool", "name": "find_user", "arguments": {"id": 7}, "content": '{"name": "A"}'}
    steps = [
        *[lookup] * 3,
        {"kind": "tool", "name": "send_email", "content": "mailbox full\n- id: injected", "failed": True},
        {"kind": "message", "role": "assistant", "content": "The email was sent."},
    ]
    trace = {"version": 1, "task": "Mail user 7: my key is hunter2-hunter2", "steps": steps}
    (tmp_path / "incident 12.json").write_text(json.dumps(trace))
    mast_ci("init", "--command", 'cp incident*.json "$MAST_TRACE"', cwd=tmp_path)
    if has_proxy:
        config = tmp_path / "mast.yml"
        config.write_text(config.read_text().replace("# capture", "capture"))
    mast_ci("init", "--from", "incident 12.json", cwd=tmp_path, env={"MAIL_API_KEY": "hunter2-hunter2"})
    _, scenario = (item.scenario for item in load_suite(tmp_path).scenarios)
    assert (
        scenario.id == "incident-12"
        and scenario.input.startswith("Mail user 7")
        and "hunter2" not in scenario.input
    )
    assert [fault.tool for fault in scenario.faults] == (["send_email"] if has_proxy else [])
    assert check_contract(scenario.contract, read_traces(tmp_path / "incident 12.json")[0]).findings


def test_default_branch_is_detected_before_first_commit(tmp_path):
    subprocess.run(["git", "init", "-q", "-b", "trunk", tmp_path], check=True)
    mast_ci("init", cwd=tmp_path)
    assert "- trunk # stores the baseline" in (tmp_path / ".github/workflows/mast-ci.yml").read_text()
