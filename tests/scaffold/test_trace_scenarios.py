"""Tests `init --from` with directories, multi-turn traces and name collisions."""

import json
from contextlib import chdir

from click.testing import CliRunner

from mast_ci.cli import main
from mast_ci.config.loader import load_suite


def write_trace(file, *user_messages):
    file.parent.mkdir(parents=True, exist_ok=True)
    turns = [
        ({"role": "user", "content": text}, {"role": "assistant", "content": "Hm."}) for text in user_messages
    ]
    file.write_text(json.dumps([message for turn in turns for message in turn]))


def run_init(directory, *arguments):
    with chdir(directory):
        return CliRunner().invoke(main, ["init", *arguments], catch_exceptions=False)


def load_scenario_inputs(directory):
    return {
        loaded.scenario.id: [loaded.scenario.input, *loaded.scenario.turns]
        for loaded in load_suite(directory).scenarios
    }


def test_trace_directory_generates_unique_scenarios_idempotently(tmp_path):
    run_init(tmp_path, "--command", "cat")
    (tmp_path / "scenarios/mine.yml").write_text("- {id: chat, input: Mine}\n")
    initial_inputs = load_scenario_inputs(tmp_path)
    write_trace(tmp_path / "logs/a/chat.json", "Refund it", "Order #12", '{"when": "a", "say": "b"}')
    write_trace(tmp_path / "logs/b/chat.json", "no")
    write_trace(tmp_path / "logs/mine.json", "Hello")
    (tmp_path / "logs/broken.json").write_text('[{"ro')
    for _ in range(2):
        assert "skipped logs/broken.json" in run_init(tmp_path, "--from", "logs").output
        assert load_scenario_inputs(tmp_path) == initial_inputs | {
            "chat-2": ["Refund it", "Order #12", '{"when": "a", "say": "b"}'],
            "chat-3": ["no"],
            "mine-2": ["Hello"],
        }


def test_unloadable_scenario_is_removed(tmp_path):
    run_init(tmp_path, "--command", "cat")
    initial_inputs = load_scenario_inputs(tmp_path)
    write_trace(tmp_path / "logs/long.json", "Hello")
    (tmp_path / "mast.yml").write_text(
        "agent: {command: cat}\nfault_matrix: {kind: input_noise}\n"
        "scenarios: [{id: long+input_noise, faults: {kind: input_typos}}, scenarios/*.yml]"
    )
    assert "removed a scenario" in run_init(tmp_path, "--from", "logs").output
    assert (
        "long" not in load_scenario_inputs(tmp_path)
        and initial_inputs.keys() <= load_scenario_inputs(tmp_path).keys()
    )


def test_directory_without_traces_writes_nothing(tmp_path):
    (tmp_path / "logs").mkdir()
    assert run_init(tmp_path, "--from", "logs").exit_code == 2 and not (tmp_path / "mast.yml").exists()
