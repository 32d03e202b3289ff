"""A small project on disk, whose agent is a Python script."""

import json
import sys
import textwrap
import time

import psutil
import yaml

from tests.support.command import mast_ci

PYTHON = [sys.executable, "-S"]
PRELUDE = """\
import json, os, pathlib, signal, subprocess, sys, time
scenario, trial = os.environ["MAST_SCENARIO"], int(os.environ["MAST_TRIAL"])
def trace(*steps, final=None):
    record = {"version": 1, "steps": steps, "final": final}
    pathlib.Path(os.environ["MAST_TRACE"]).write_text(json.dumps(record))
def refund(failed, answer):
    call = {"kind": "tool", "name": "issue_refund", "content": "down" if failed else "ok", "failed": failed}
    trace(call, {"kind": "message", "role": "assistant", "content": answer}, final=answer)
def note(text):
    with open("notes", "a") as notes:
        print(text, file=notes)
"""


class Project:
    def __init__(self, directory, script, scenarios=({"id": "one"},), agent=(), **config):
        self.directory = directory
        directory.mkdir(exist_ok=True)
        self.write_agent(script)
        agent = {"command": [*PYTHON, "agent.py"], **dict(agent)}
        config = {"version": 1, "agent": agent, "trials": 1, "scenarios": list(scenarios), **config}
        (directory / "mast.yml").write_text(yaml.safe_dump(config))

    def write_agent(self, script):
        (self.directory / "agent.py").write_text(PRELUDE + textwrap.dedent(script))

    def __call__(self, *arguments, **env):
        return mast_ci(*arguments, cwd=self.directory, env=env)

    def read_results(self, out="mast-results"):
        return json.loads((self.directory / out / "results.json").read_text())

    def run_trials(self, *arguments, **env):
        process = self("run", *arguments, **env)
        assert process.returncode in (0, 1, 3), process.stderr
        return self.read_results()["runs"]

    @property
    def notes(self):
        file = self.directory / "notes"
        return file.read_text().splitlines() if file.exists() else []


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"predicate was still false after {timeout} s"
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
