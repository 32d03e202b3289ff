"""Follows docs/tutorial.md, after its install step, and compares what the commands print."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support.command import ROOT, build_clean_environment
from tests.support.frameworks import find_python_with

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


@pytest.fixture
def bin_directory():
    """A folder with the framework's `python`. Its path is short, as a socket's must be."""
    python, script = find_python_with("pydantic_ai"), ROOT / "tests/support/warm_python.py"
    with tempfile.TemporaryDirectory() as directory:
        address, shim = f"{directory}/socket", Path(directory, "python")
        ask = shlex.join([python, "-IS", str(script), "ask", address])
        shim.write_text(
            f'#!/bin/sh\ncase "$1" in -*) exec {shlex.quote(python)} "$@";; esac\nexec {ask} "$@"\n'
        )
        shim.chmod(0o755)
        serve = [python, "-I", script, "serve", address]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, start_new_session=True) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield directory
            finally:
                os.killpg(server.pid, signal.SIGKILL)


class TutorialRunner:
    def __init__(self, home, bin_directory):
        (home / "mast-tutorial").mkdir()
        (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
        path = os.pathsep.join([bin_directory, str(Path(sys.executable).parent), os.environ["PATH"]])
        self.environment = build_clean_environment(HOME=home, PATH=path)
        self.home, self.directory, self.exit_codes = home, ROOT, []

    def run_console_block(self, block):
        """In what a command should print, `...` stands for any text."""
        for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            script = f'{command} 2>&1\nstatus=$?\npwd > "$HOME/pwd"\nexit $status'
            process = subprocess.run(
                ["sh", "-c", script],
                cwd=self.directory,
                env=self.environment,
                stdout=subprocess.PIPE,
                text=True,
            )
            self.directory = Path((self.home / "pwd").read_text().strip())
            pattern = ".*?".join(map(re.escape, re.split(r"(?m)^\.\.\.\n|\.\.\.", expected)))
            assert re.match(pattern if expected else "$", process.stdout, re.DOTALL), (
                f"{command}\n{process.stdout}"
            )
            if process.returncode or command.startswith("mast-ci run"):
                self.exit_codes.append(process.returncode)

    def run_yaml_block(self, block):
        file = self.directory / block.splitlines()[0].removeprefix("# ")
        assert file.exists()
        file.write_text(block)

    def run_diff_block(self, block):
        file = self.directory / "prompt.md"
        for edit in block.split("\n\n"):
            old, new = (
                "".join(f"{row[1:]}\n" for row in edit.splitlines() if row[0] == sign) for sign in "-+"
            )
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))


def test_the_tutorial_passes_then_blocks_then_passes(tmp_path, bin_directory):
    runner = TutorialRunner(tmp_path, bin_directory)
    install, *steps = (token for token in MarkdownIt().parse(PAGE) if token.type == "fence")
    assert "pip install" in install.content
    for step in steps:
        getattr(runner, f"run_{step.info}_block")(step.content)
    assert runner.exit_codes == [0, 1, 0]
    assert (
        "6 runs of 2 scenarios: 6 passed. Judged"
        in (runner.directory / "mast-results/comment.md").read_text()
    )


def test_it_installs_the_version_that_is_tested():
    tutorial_pins, tested_pins = (
        set(re.sub(r"\[.*\]", "", (ROOT / directory / "requirements.txt").read_text()).split())
        for directory in ("examples/tutorial", "tests/frameworks")
    )
    assert tutorial_pins <= tested_pins
