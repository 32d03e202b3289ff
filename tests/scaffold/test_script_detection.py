"""Tests how `init` starts single-script agents and installs their dependencies."""

import subprocess

import pytest
import yaml
from click.testing import CliRunner

from mast_ci.cli import main
from mast_ci.config.loader import load_settings
from tests.support.pull_request import run_git

CHAT = """# A support agent.
while True:
    try:
        message = input("You: ")
        if message.lower() in {exit_commands}:
            break
        if message:
            print("Heard", message)
    except Exception as error:
        print(error)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    run_git(tmp_path, "init", "-q", "-b", "main")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_init():
    result = CliRunner().invoke(main, ["init"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(("exit_commands", "exit_command"), [('["exit", "quit"]', "exit"), ('("/q",)', "/q")])
def test_chat_loop_receives_exit_command(root, exit_commands, exit_command):
    (root / "main.py").write_text(CHAT.format(exit_commands=exit_commands))
    assert f"a chat loop that exits on `{exit_command}`" in run_init()
    command = load_settings(root).config.agent.command
    process = subprocess.run(command, shell=True, input="Hi", text=True, capture_output=True, timeout=20)
    assert (process.returncode, process.stdout.count("Heard"), "Heard Hi\n" in process.stdout) == (0, 1, True)


def test_single_prompt_script_receives_only_input(root):
    (root / "agent.py").write_text('print(input() == "exit")')
    run_init()
    assert load_settings(root).config.agent.command == "python3 agent.py"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_inline_script_dependencies_are_installed(root, newline):
    block = ["/// script", 'requires-python = "==3.9.*"', "dependencies = [", '  "anthropic",', "]", "///"]
    (root / "agent.py").write_text(newline.join([*(f"# {line}" for line in block), "print(input())"]))
    run_init()
    workflow = yaml.safe_load((root / ".github/workflows/mast-ci.yml").read_text())
    _, python, install, *_ = workflow["jobs"]["gate"]["steps"]
    assert python["with"]["python-version"] == "3.9"
    assert "uv pip install -r ./agent.py" in install["run"]
