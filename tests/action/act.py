"""Runs workflows with act on this machine, against the fake GitHub server."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.support.command import ROOT, build_clean_environment
from tests.support.github_server import TOKEN

FAKES_DIRECTORY = Path(__file__).with_name("fakes")
WORKFLOWS = ROOT / "examples/workflows"
ACTION_FILES = (
    *("action.yml", "Dockerfile", ".dockerignore", "pyproject.toml", "README.md", "LICENSE"),
    *("action", "mast_ci", "policies", "report_templates"),
)

_EXTERNAL_ACTIONS = {
    "actions/upload-artifact": ("upload", ["name", "path"]),
    "actions/download-artifact": ("download", ["pattern", "path", "run-id", "github-token"]),
    "actions/cache/restore": ("restore", ["path", "key", "restore-keys"]),
    "actions/cache/save": ("save", ["path", "key"]),
    "actions/setup-python": ("toolchain", []),
    "astral-sh/setup-uv": ("toolchain", []),
}


def require_tool(name):
    """Return the path of the executable `name`, or skip the test if it is not on PATH."""
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def build_workflow(*steps):
    """Return a pull request workflow that checks out the project and runs `steps`."""
    job = {"runs-on": "ubuntu-latest", "steps": [{"uses": "actions/checkout@v7"}, *steps]}
    return yaml.safe_dump({"on": "pull_request", "jobs": {"gate": job}})


def copy_action(target):
    """Copy the files that a runner downloads for the Action into `target`."""
    target.mkdir(parents=True, exist_ok=True)
    for name in ACTION_FILES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, target)
    return target


@dataclass
class WorkflowResult:
    passed: bool
    log: str


class ActRunner:
    """Runs workflows for one project. `home` holds the actions and the tool cache, shared between tests."""

    def __init__(self, home, github, directory):
        self.home, self.github, self.directory = home, github, directory
        self.project = directory / "project"
        self.project.mkdir()

    @staticmethod
    def install_actions(home):
        copy_action(home / "mast-ci")
        for name, (operation, inputs) in _EXTERNAL_ACTIONS.items():
            values = ", ".join(f'"{key}": ${{{{ toJSON(inputs.{key}) }}}}' for key in inputs)
            step = {"id": "fake", "shell": "bash", "env": {"FAKE_ACTION_INPUTS": f"{{ {values} }}"}}
            step["run"] = f"'{sys.executable}' '{FAKES_DIRECTORY / 'github_actions.py'}' {operation}"
            metadata = {
                "inputs": {key: {"default": ""} for key in inputs},
                "outputs": {"artifact-url": {"value": "${{ steps.fake.outputs.artifact-url }}"}},
                "runs": {"using": "composite", "steps": [step]},
            }
            (home / name).mkdir(parents=True)
            (home / name / "action.yml").write_text(yaml.safe_dump(metadata))
        return home

    def run_workflow(
        self, workflow, event, *, token=TOKEN, env=None, secrets=None, variables=None, timeout=600
    ):
        """Run the YAML text `workflow` for `event`."""
        workflow_path = self.directory / "workflow.yml"
        workflow_path.write_text(workflow)
        job_variables = event.variables | {
            "SHA_REF": event.sha,
            "FAKE_ACTION_STORAGE": f"{self.github.origin}/storage",
            "UV_PYTHON_DOWNLOADS": "never",
            "FAKE_ACTION_CACHES": self.directory / "caches",
            **(env or {}),
        }
        values_by_flag = {
            "env": job_variables,
            "secret": {"GITHUB_TOKEN": token, **(secrets or {})},
            "var": variables or {},
        }
        command = [
            *(
                require_tool("act"),
                event.name,
                f"--workflows={workflow_path}",
                f"--eventpath={event.write_payload(self.directory)}",
            ),
            *("--platform=ubuntu-latest=-self-hosted", "--platform=self-hosted=-self-hosted"),
            *("--no-cache-server", "--action-offline-mode", "--container-daemon-socket=-"),
            *("--artifact-server-addr=127.0.0.1", "--cache-server-addr=127.0.0.1"),
            f"--action-cache-path={self.home / 'act'}",
            *self._build_repository_options(workflow),
            *(
                f"--{flag}={name}={value}"
                for flag, values in values_by_flag.items()
                for name, value in values.items()
            ),
        ]
        process = subprocess.run(
            command,
            cwd=self.project,
            env=build_clean_environment(ACT_DISABLE_VERSION_CHECK=1, XDG_CONFIG_HOME=self.home / "config"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        print(process.stdout)
        assert "Traceback (most recent call last)" not in process.stdout
        return WorkflowResult(process.returncode == 0, process.stdout)

    def _build_repository_options(self, workflow):
        files = (ROOT / "action.yml", *self.project.glob(".github/workflows/*"))
        text = workflow + "".join(file.read_text() for file in files)
        used_actions = set(
            re.findall(r"uses: (actions/(?:cache|\w+-artifact)|\S+/setup-\w+)[\w/]*@(\S+)", text)
        )
        directories = {f"{name}@{ref}": self.home / name for name, ref in used_actions}
        directories["YOUR-ORG/mast-ci@v1"] = self.home / "mast-ci"
        return [f"--local-repository={name}={directory}" for name, directory in directories.items()]
