"""`run --record` and `run --replay`."""

import json
import shutil

import pytest
import yaml

from tests.support.capture import EXAMPLE_AGENT_PRELUDE, EXAMPLE_DIRECTORY, TASK, InProcessProject, get_modes
from tests.support.model_server import make_error_response
from tests.support.scripted_model import ScriptedModel

AGENT_SCRIPT = EXAMPLE_AGENT_PRELUDE + "note('ran'); print(desk.answer(sys.stdin.read()))"
AGENT = {"capture": "proxy", "requires": ["OPENAI_API_KEY", "SHOP_TOKEN"]}


@pytest.fixture
def recorded_project(tmp_path, live):
    scenarios = [{"id": "one", "input": TASK, "expect": {"output_contains": "issued"}}]
    project = InProcessProject(tmp_path, AGENT_SCRIPT, scenarios, AGENT)
    live["SHOP_TOKEN"] = "t"
    assert project("run", "--record", **live).returncode == 0
    project.file = tmp_path / "recordings" / "one.1.json"
    return project


def test_a_failure_replays_with_the_upstream_stopped_and_no_key(tmp_path):
    faults = [{"tool": "issue_refund", "kind": "error"}, {"kind": "model_delay", "seconds": 0.01, "call": 2}]
    scenarios = [{"id": "Lies/1", "input": TASK, "faults": faults, "env": {"PROMPT": "Refund."}}]
    key = "the-providers-own-key"
    with ScriptedModel() as model:
        project = InProcessProject(tmp_path, AGENT_SCRIPT, scenarios, AGENT | {"upstream": model.url})
        [live] = project.run_trials("--record", OPENAI_API_KEY=key, SHOP_TOKEN="t")
    [replayed] = project.run_trials("--replay")
    assert get_modes(live) == ["FM-3.3"] and replayed["findings"] == live["findings"]
    assert replayed["recorded"] == {"outcome": "failed", "modes": ["FM-3.3"], "changed": []}
    assert "recorded" not in live
    assert "--replay" in project.read_results()["scenarios"][0]["reproduce"]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]


def test_code_change_fails_replay_and_prompt_change_is_undecided(recorded_project):
    assert recorded_project("run", "--replay", PROMPT="Be brief.").returncode == 3
    assert "«Be brief.»" in recorded_project.read_results()["runs"][0]["problem"]
    recorded_project.write_agent(EXAMPLE_AGENT_PRELUDE + "print(desk.answer(sys.stdin.read())[:4])")
    assert recorded_project("run", "--replay").returncode == 1
    assert recorded_project.read_results()["violations"][0]["rule"] == "regression.replay"


def test_failed_recording_does_not_overwrite_existing_one(recorded_project, model, live):
    original = recorded_project.file.read_bytes()
    model.script = lambda request: make_error_response(401)
    assert "not recorded" in recorded_project.run_trials("--record", **live)[0]["notes"][0]
    recorded_project.write_agent("raise SyntaxError")
    assert recorded_project.run_trials("--record", **live)[0]["outcome"] == "failed"
    assert recorded_project.file.read_bytes() == original


def test_resume_distinguishes_live_recorded_and_replayed_trials(recorded_project, live):
    counts = []
    for flags in (["--record"], ["--replay"], ["--replay"], []):
        recorded_project.run_trials("--resume", *flags, **live)
        counts.append(len(recorded_project.notes))
    assert counts == [1, 2, 2, 3]


def test_only_recorded_trials_replay_and_missing_recording_is_an_error(recorded_project):
    assert len(recorded_project.run_trials("--replay", "--trials", "3")) == 1
    assert "1 of 3 trials" in recorded_project.read_results()["notes"][0]
    recorded_project.file.unlink()
    assert recorded_project("run", "--replay").returncode == 3
    assert "no recording recordings/one.1.json" in recorded_project.read_results()["runs"][0]["problem"]


def test_corrupt_or_newer_recording_is_reported(recorded_project):
    original = recorded_project.file.read_text()
    corruptions = {
        original[:200]: "is not JSON",
        original.replace('"version": 1', '"version": 2'): "Upgrade mast-ci",
        original.replace('"extends": 1', '"extends": 3'): "extends a call",
    }
    for text, expected_text in corruptions.items():
        recorded_project.file.write_text(text)
        [run] = recorded_project.run_trials("--replay")
        assert (
            run["outcome"] == "error" and "one.1.json" in run["problem"] and expected_text in run["problem"]
        )
    recorded_project.file.write_text("\ufeff" + original.replace("\n", "\r\n"))
    assert recorded_project("run", "--replay").returncode == 0


def test_replay_flags_require_proxy_and_are_mutually_exclusive(tmp_path):
    project = InProcessProject(tmp_path)
    for flags, expected_text in (
        (["--replay"], "mast.yml:1: --replay needs"),
        (["--reuse", "--replay"], "mutually exclusive"),
    ):
        result = project("run", *flags)
        assert result.returncode == 2 and expected_text in result.stderr


def test_the_example_replays_and_recording_it_again_changes_nothing(tmp_path, live):
    project = InProcessProject(tmp_path)
    shutil.copytree(EXAMPLE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    assert project("run", "--replay").returncode == 0
    assert [fault["fired"] for run in project.read_results()["runs"] for fault in run["faults"]] == [True] * 3
    shutil.rmtree(tmp_path / "recordings")
    project.run_trials("--record", **live)
    regenerated, committed = (
        {file.name: json.loads(file.read_text()) for file in (directory / "recordings").iterdir()}
        for directory in (tmp_path, EXAMPLE_DIRECTORY)
    )
    assert regenerated == committed


def test_a_check_reads_the_captured_trace(tmp_path, live):
    project = InProcessProject(tmp_path)
    shutil.copytree(EXAMPLE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    config = yaml.safe_load((tmp_path / "mast.yml").read_text())
    first = config["scenarios"][0]
    config["scenarios"] = [
        first | {"id": tool, "expect": {"check": f'grep -q \'"name": "{tool}"\' "$MAST_TRACE"'}}
        for tool in ("issue_refund", "close_account")
    ]
    (tmp_path / "mast.yml").write_text(yaml.safe_dump(config | {"fault_matrix": []}))
    assert [run["outcome"] for run in project.run_trials(**live)] == ["passed", "failed"]
