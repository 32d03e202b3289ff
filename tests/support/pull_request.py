"""A real git repository with an agent on `main`, and a pull request in its working tree."""

import json
import subprocess
from contextlib import chdir

import pytest
import yaml
from click.testing import CliRunner

from mast_ci.cli import main
from tests.support.command import build_clean_environment

AGENT_SCRIPT = """\
. ./rates.sh
eval "rate=\\${$MAST_SCENARIO:-100}"
draw=$(echo "$MAST_SCENARIO $MAST_TRIAL $SEED" "$(pwd | grep -c mast-control)" | cksum | cut -d' ' -f1)
[ $((draw % 10000)) -lt $((rate * ${HOUR:-100})) ] && echo right || echo wrong
"""
"""Passes each scenario at its percentage in rates.sh, scaled by $HOUR. The two sides draw independently."""


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=directory, text=True).strip()


def make_scenario(scenario_id, **fields):
    return {"id": scenario_id, "expect": {"output_contains": "right"}, **fields}


class PullRequest:
    def __init__(self, root, files=(), *, directory=".", **config):
        self.root, self.directory = root, root / directory
        self.config = {
            "agent": {"command": "sh agent.sh"},
            "trials": 2,
            "control": True,
            "scenarios": [make_scenario(name) for name in "abc"],
        }
        self.write_files({"agent.sh": AGENT_SCRIPT, "rates.sh": "", **dict(files)})
        self.update_config(**config)
        run_git(root, "init", "-q", "-b", "main")
        self.commit_all()
        run_git(root, "checkout", "-q", "-b", "change")

    def write_files(self, files):
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(text)

    def update_config(self, **config):
        self.config |= config
        self.write_files({"mast.yml": yaml.safe_dump(self.config)})

    def commit_all(self):
        run_git(self.root, "add", "-A")
        run_git(self.root, "commit", "-qm", "Change")
        return run_git(self.root, "rev-parse", "HEAD")

    def __call__(self, *arguments, **env):
        """Run the CLI in this process to avoid the import time. Agents and git are real subprocesses."""
        with pytest.MonkeyPatch.context() as patch, chdir(self.directory):
            patch.setattr("os.environ", build_clean_environment(**env))
            result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        print(result.output)
        return result

    def run_against_main(self, *arguments, **env):
        return self("run", "--against", "main", *arguments, **env).exit_code

    def read_results(self, out="mast-results"):
        return json.loads((self.directory / out / "results.json").read_text())

    @property
    def comment(self):
        return (self.directory / "mast-results/comment.md").read_text()

    @property
    def warnings(self):
        return " ".join(
            notice["message"]
            for notice in self.read_results()["decision"]["notices"]
            if notice["level"] == "warning"
        )
