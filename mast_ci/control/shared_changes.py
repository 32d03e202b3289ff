"""Finds the changes that apply to the whole CI job, and so reach the control despite its own checkout."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from mast_ci.control.checkout import Checkout
from mast_ci.control.isolation import SETUP_HINT, read_text_or_empty
from mast_ci.control.project_files import (
    CONTAINER_GLOBS,
    MANIFEST_GLOBS,
    RUNTIME_GLOBS,
    filter_paths,
    find_named_paths,
)
from mast_ci.files import MIB
from mast_ci.results.comparison import IsolationIssue
from mast_ci.wording import format_names

_WORKFLOW_GLOBS = (
    *(".github/workflows/*", ".github/actions/*", "*.gitlab-ci.y*ml", ".gitlab/*.y*ml", ".circleci/*"),
    *("jenkinsfile*", "azure-pipelines*.y*ml", "bitbucket-pipelines.yml", ".buildkite/*"),
)
_GATE_INVOCATION_PATTERN = re.compile(r"mast[-_]ci|mast\.ya?ml", re.IGNORECASE)
_SCHEDULING_KEYS = {"name", "run-name", "on", "if", "permissions", "concurrency", "timeout-minutes"}
"""Workflow keys that determine when a job runs, and not the environment that the agent gets."""
_VARIABLE_SECTIONS = ("env", "with", "variables", "environment", "matrix")
_ASSIGNMENT_PATTERN = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([A-Za-z_]\w*)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|(.*?))[ \t]*(?: #.*)?$""",
    re.MULTILINE,
)
_VARIABLE_FILE_GLOBS = (".env*", "*.env", "*.env.*", "*env*.sh", "*.vars", "*.properties", "*mise.toml")
_BASELINE_HINT = "Provide a baseline, against which such a change is checked."


class SharedChanges:
    """Checks `changed_paths` for causes that can reach the agent which `agent_references` start."""

    def __init__(
        self, checkout: Checkout, commit: str, changed_paths: Sequence[str], agent_references: str, setup: str
    ) -> None:
        """`agent_references` has the agent's commands and variables. `setup` is `control.setup`, or ""."""
        self._repository = checkout.repository
        self._environment = checkout.candidate_environment
        self._commit = commit
        self._changed_paths = changed_paths
        self._agent_references = agent_references
        self._setup = setup

    def find_issues(self) -> Iterator[IsolationIssue]:
        manifests = self.list_manifests(MANIFEST_GLOBS)
        runtimes = [name for name in manifests if self._is_shared_runtime(name)]
        if runtimes:
            cause = f"this change edits {format_names(runtimes)}, and both sides run on the job's runtime"
            yield IsolationIssue(cause=cause, remedy=_BASELINE_HINT)
        if not self._setup and (packages := [name for name in manifests if name not in runtimes]):
            cause = f"this change edits {format_names(packages)}, and both sides share its dependencies"
            yield IsolationIssue(cause=cause, remedy=SETUP_HINT)
        if files := [
            *filter(self._changes_gate_job, filter_paths(self._changed_paths, _WORKFLOW_GLOBS)),
            *filter(self._changes_job_variables, filter_paths(self._changed_paths, _VARIABLE_FILE_GLOBS)),
        ]:
            cause = f"this change edits {format_names(files)}, whose variables apply to both sides"
            yield IsolationIssue(cause=cause, remedy="Set the agent's variables in `agent.env`.")

    def list_manifests(self, globs: Sequence[str]) -> list[str]:
        """Return the changed paths that match `globs`, in a directory that contains part of the agent."""
        return [name for name in filter_paths(self._changed_paths, globs) if self._applies_to_agent(name)]

    def _applies_to_agent(self, manifest: str) -> bool:
        directory = self._repository.root / PurePosixPath(manifest).parent
        if directory.name.lower() in ("requirements", "docker"):
            directory = directory.parent
        return any(path.is_relative_to(directory) for path in self._agent_paths)

    @cached_property
    def _agent_text(self) -> str:
        """The agent's commands and variables, and the content of the scripts that they name."""
        paths = find_named_paths(self._agent_references, self._repository.suite_directory)
        scripts = (
            path
            for path in paths
            if path.is_relative_to(self._repository.root) and os.path.isfile(path)  # noqa: PTH113
            if path.stat().st_size <= MIB
        )
        return "\n".join([self._agent_references, *map(read_text_or_empty, scripts)])

    @cached_property
    def _agent_paths(self) -> set[Path]:
        """The suite's directory, and the paths that the agent's commands or `control.setup` name."""
        directories = {self._repository.suite_directory, self._repository.root}
        text = f"{self._agent_text}\n{self._setup}"
        paths = {path for directory in directories for path in find_named_paths(text, directory)}
        return {self._repository.suite_directory, *filter(os.path.lexists, paths)}

    def _is_shared_runtime(self, manifest: str) -> bool:
        """Return whether `manifest` selects a runtime or an image that `control.setup` cannot replace."""
        if filter_paths([manifest], CONTAINER_GLOBS):
            return bool(re.search(r"\b(?:docker|podman)\b", self._agent_text))
        if PurePosixPath(manifest).name == ".python-version":
            return not re.search(r"\buv (?:sync|venv)\b", self._setup)
        return bool(filter_paths([manifest], RUNTIME_GLOBS))

    def _read_versions(self, name: str) -> tuple[str, str]:
        """Return the base's and the candidate's text of the file `name`."""
        texts = (
            self._repository.read_file(self._commit, name),
            read_text_or_empty(self._repository.root / name),
        )
        base, candidate = ((text or "").removeprefix("\ufeff").replace("\r\n", "\n") for text in texts)
        return base, candidate

    def _changes_gate_job(self, workflow: str) -> bool:
        """Return whether `workflow` runs the gate, and its edit can alter the agent's environment."""
        texts = self._read_versions(workflow)
        current_workflow = (
            self._environment.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]
        )
        is_current = workflow in (current_workflow, self._environment.get("CI_CONFIG_PATH"))
        if not (is_current or any(map(_GATE_INVOCATION_PATTERN.search, texts))):
            return False
        try:
            base, candidate = (_normalize_workflow(text) for text in texts)
        except yaml.YAMLError, RecursionError:
            return True
        return bool(base != candidate)

    def _changes_job_variables(self, name: str) -> bool:
        """Return whether the job exported the candidate's version of the variables in the file `name`."""
        base, candidate = map(_parse_assignments, self._read_versions(name))
        exported = {key for key, value in candidate.items() if self._environment.get(key) == value}
        if any(base.get(key) != candidate[key] for key in exported):
            return True
        removed = base.keys() - candidate.keys() - self._environment.keys()
        return bool(removed and exported and exported == candidate.keys())


def _parse_assignments(text: str) -> Mapping[str, str]:
    return {name: "".join(values) for name, *values in _ASSIGNMENT_PATTERN.findall(text)}


def _normalize_workflow(text: str) -> Any:
    """Parse a workflow without comments, action versions, scheduling keys and jobs unrelated to the gate."""
    workflow = yaml.load(text, yaml.BaseLoader)
    if isinstance(workflow, dict) and isinstance(jobs := workflow.get("jobs"), dict):
        gate_jobs = [job for job in jobs.values() if _GATE_INVOCATION_PATTERN.search(str(job))]
        # A job that the gate needs may produce its variables or its artifacts.
        if gate_jobs and not any("needs" in job for job in gate_jobs):
            workflow["jobs"] = gate_jobs
    return _remove_scheduling_keys(workflow)


def _remove_scheduling_keys(value: Any, key: str = "") -> Any:
    if key in _VARIABLE_SECTIONS:
        return value
    if isinstance(value, list):
        return [_remove_scheduling_keys(item) for item in value]
    if isinstance(value, dict):
        # The condition of a step selects what the job installs or exports.
        ignored_keys = _SCHEDULING_KEYS - ({"if"} if value.keys() & {"run", "uses"} else set())
        return {
            name: _remove_scheduling_keys(item, name)
            for name, item in value.items()
            if name not in ignored_keys
        }
    return value.partition("@")[0] if key == "uses" else value
