"""A change breaks the control's isolation only if it can reach the agent."""

import os
from threading import Event

import pytest

from mast_ci.control.checkout import Checkout
from mast_ci.control.shared_changes import SharedChanges
from mast_ci.git import GitRepository
from tests.support.pull_request import PullRequest

WORKFLOW_PATH = ".github/workflows/ci.yml"
WORKFLOW = """\
name: CI
on: pull_request
jobs:
  lint:
    steps: [{run: ruff check}]
  gate:
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: acme/mast-ci@v1
        env: {MODEL: large, name: first}
"""


def list_causes(root, before, after, command="sh agent.sh", setup="", directory=".", **variables):
    pull_request = PullRequest(root, before, directory=directory)
    pull_request.write_files(after)
    environment = {"PATH": os.environ["PATH"], **variables}
    repository = GitRepository(pull_request.directory, environment)
    with Checkout(repository, environment, Event(), "job") as checkout:
        changes = SharedChanges(checkout, "main", repository.list_changed_paths("main"), command, setup)
        return [issue.cause for issue in changes.find_issues()]


@pytest.mark.parametrize(
    ("name", "options", "is_shared"),
    [
        ("website/package-lock.json", {}, False),
        ("website/package-lock.json", {"command": "node website/agent.js"}, True),
        ("website/package-lock.json", {"command": "cd website && npm start"}, True),
        ("../website/package-lock.json", {"directory": "agent"}, False),
        ("../uv.lock", {"directory": "agent"}, True),
        ("uv.lock", {"setup": "uv sync"}, False),
        (".nvmrc", {"setup": "npm ci"}, True),
        (".python-version", {"setup": "pip install ."}, True),
        (".python-version", {"setup": "uv sync"}, False),
        ("Dockerfile", {"setup": "true"}, False),
        ("Dockerfile", {"setup": "docker build -t desk .", "command": "docker run desk"}, True),
    ],
)
def test_manifest_is_shared_only_if_it_applies_to_the_agent(tmp_path, name, options, is_shared):
    before = {name: "1", "website/agent.js": ""}
    assert bool(list_causes(tmp_path, before, {name: "2"}, **options)) == is_shared


@pytest.mark.parametrize(
    ("old", "new", "is_shared"),
    [
        ("checkout@v6", "checkout@0123abc # v7", False),
        ("minutes: 30", "minutes: 45", False),
        ("ruff check", "mypy", False),
        ("\n", "\r\n", False),
        ("MODEL: large", "MODEL: small", True),
        ("name: first", "name: second", True),
        ("actions/checkout", "other/installer", True),
        ("jobs:", "jobs: [", True),
    ],
)
def test_workflow_is_shared_only_if_the_gate_job_environment_changes(tmp_path, old, new, is_shared):
    causes = list_causes(tmp_path, {WORKFLOW_PATH: WORKFLOW}, {WORKFLOW_PATH: WORKFLOW.replace(old, new)})
    assert bool(causes) == is_shared


@pytest.mark.parametrize(
    ("text", "variables", "is_shared"),
    [
        ("MODEL=small\nA=1", {"MODEL": "small"}, True),
        ('\ufeffexport MODEL="small" # cheaper\r\nA=1\r\n', {"MODEL": "small"}, True),
        ("A=1", {"A": "1"}, True),
        ("MODEL=small\nA=1", {}, False),
        ("# Comment\nMODEL=large\nA=1", {"MODEL": "large", "A": "1"}, False),
    ],
)
def test_tracked_variable_file_is_shared_only_if_the_job_exports_it(tmp_path, text, variables, is_shared):
    causes = list_causes(tmp_path, {"ci.env": "MODEL=large\nA=1"}, {"ci.env": text}, **variables)
    assert bool(causes) == is_shared


def test_control_gets_ignored_env_files_with_paths_in_its_own_checkout(tmp_path):
    files = {".gitignore": ".env*\n", "agent.sh": '. ./.env.local; cat "$ANSWER"', "answer.txt": "right"}
    pull_request = PullRequest(tmp_path / "repo", files, trials=1)
    pull_request.write_files({".env.local": f"ANSWER={pull_request.root}/answer.txt", "answer.txt": "wrong"})
    assert pull_request.run_against_main("--scenario", "a") == 1
    results = pull_request.read_results()
    assert results["control"]["status"] == "sound"
    assert {run["outcome"] for run in results["control_runs"]} == {"passed"}
