"""A temporary checkout of one commit, with its own environment variables and virtual environment."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from threading import Event

from mast_ci.agents import diagnosis
from mast_ci.agents.environment import build_agent_environment
from mast_ci.agents.process import ProcessLauncher
from mast_ci.agents.process_scope import INSTANCE_ID, RUN_ID_VARIABLE, create_run_id, kill_marked_processes
from mast_ci.control.project_files import ENV_FILE_GLOBS, filter_paths
from mast_ci.errors import MastError
from mast_ci.git import GitRepository

SETUP_TIMEOUT_SECONDS = 1800
SEARCH_PATH_VARIABLES = ("PATH", "PYTHONPATH", "NODE_PATH")

INSTALL_TARGET_VARIABLES = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONHOME", "PYTHONUSERBASE"),
    *("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_PYTHON"),
    *("UV_SYSTEM_PYTHON", "UV_PROJECT_ENVIRONMENT", "npm_config_prefix"),
)
"""Variables that would make `control.setup` install into the candidate's environment."""
_TOOL_DIRECTORY_VARIABLES = {
    **{"NPM_CONFIG_PREFIX": "", "CARGO_INSTALL_ROOT": "", "UV_TOOL_DIR": "uv", "PIPX_HOME": "pipx"},
    **dict.fromkeys(("GOBIN", "UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"), "bin"),
}
_CHECKOUT_VARIABLE = "MAST_CHECKOUT"
"""Identifies every process started in a checkout, including services that `before` leaves running."""
_ABSOLUTE_PATH_PATTERN = re.compile(r"/[^\s:;,\"'=]+")


class Checkout:
    """A context manager for a temporary checkout, which is empty until `check_out_commit` is called."""

    def __init__(
        self, repository: GitRepository, environment: Mapping[str, str], cancel_event: Event, job_id: str
    ) -> None:
        self.repository = repository
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix=f"{_format_directory_prefix(job_id)}{INSTANCE_ID}-", ignore_cleanup_errors=True
        )
        self.temporary_root = Path(self._temporary_directory.name).resolve()
        """Contains the checked-out files, the venv and the installed tools."""
        self.root = self.temporary_root / "files" / repository.root.name
        self.suite_directory = self.root / repository.suite_directory.relative_to(repository.root)
        self.candidate_environment = build_agent_environment(environment)
        """The environment variables of the candidate's agent."""
        self.environment = self.candidate_environment | {_CHECKOUT_VARIABLE: str(self.temporary_root)}
        self._stop_event = cancel_event
        self._job_id = job_id
        self._commit: str | None = None

    def __enter__(self) -> Checkout:
        return self

    def __exit__(self, *_: object) -> None:
        if self.root.exists():
            kill_marked_processes(str(self.temporary_root), _CHECKOUT_VARIABLE)
        self._temporary_directory.cleanup()

    def check_out_commit(self, commit: str) -> None:
        """Check out `commit`, unless it is already checked out."""
        if commit != self._commit:
            self.repository.check_out_commit(commit, self.root)
            self.redirect_environment()
            self._commit = commit

    def copy_ignored_env_files(self) -> None:
        """Copy the working tree's ignored `.env` files, with their paths redirected to the checkout."""
        for name in filter_paths(self.repository.list_ignored_paths(), ENV_FILE_GLOBS):
            source, target = self.repository.root / name, self.root / name
            is_inside = target.parent.is_dir() and target.parent.resolve().is_relative_to(self.root)
            if source.is_file() and is_inside and not os.path.lexists(target):
                text = os.fsdecode(source.read_bytes())
                target.write_bytes(
                    os.fsencode(_ABSOLUTE_PATH_PATTERN.sub(lambda match: self._redirect_path(match[0]), text))
                )

    def redirect_environment(self) -> None:
        self.environment = self._redirect_variables(self.environment)

    def run_setup(
        self, command: str | list[str], agent_variables: Mapping[str, str], needs_new_packages: bool
    ) -> None:
        """Run `command` in a new venv. Raise MastError on failure, and JobCancelled on an interrupt.

        The agent then uses that venv if `command` installed into it, or if `needs_new_packages` is true.
        """
        venv, tools_directory = self.temporary_root / "venv", self.temporary_root / "tools"
        environment = {
            name: value for name, value in self.environment.items() if name not in INSTALL_TARGET_VARIABLES
        }
        for name in environment.keys() & SEARCH_PATH_VARIABLES:
            environment[name] = os.pathsep.join(
                self._redirect_path(entry, True) for entry in environment[name].split(os.pathsep)
            )
        environment["PATH"] = os.pathsep.join(
            [str(tools_directory / "bin"), environment.get("PATH", os.defpath)]
        )
        if "UV_PROJECT_ENVIRONMENT" in self.candidate_environment:
            environment["UV_PROJECT_ENVIRONMENT"] = str(venv)
        if python := find_default_python(self.candidate_environment):
            # If interrupted, venv would leave pip's wheels in the user's temporary directory.
            venv_environment = environment | {"TMPDIR": str(self.temporary_root)}
            self._run_command(
                "Creating a Python environment", [python, "-I", "-m", "venv", str(venv)], venv_environment
            )
        initial_entries = _list_venv_entries(venv)
        setup_environment = _activate_venv(environment, venv) | {
            name: str(tools_directory / subdirectory)
            for name, subdirectory in _TOOL_DIRECTORY_VARIABLES.items()
        }
        setup_environment |= {
            name: value
            for name, value in agent_variables.items()
            if name not in (*INSTALL_TARGET_VARIABLES, *_TOOL_DIRECTORY_VARIABLES, *SEARCH_PATH_VARIABLES)
        }
        self._run_command(
            "`control.setup`",
            command,
            setup_environment | {"MAST_WORKING_TREE": str(self.repository.suite_directory)},
        )
        project_venvs = [
            parent / name for parent in (self.suite_directory, self.root) for name in (".venv", "venv")
        ]
        project_venvs = [path for path in project_venvs if (path / "pyvenv.cfg").is_file()]
        is_venv_used = _list_venv_entries(venv) != initial_entries
        if is_venv_used or project_venvs or needs_new_packages:
            environment = _activate_venv(
                environment, project_venvs[0] if project_venvs and not is_venv_used else venv
            )
        else:
            environment = self.environment | {
                "PATH": os.pathsep.join(
                    [str(tools_directory / "bin"), self.environment.get("PATH", os.defpath)]
                )
            }
        self.environment = self._redirect_variables(environment)

    def create_shell(self, variables: Mapping[str, str], timeout: float) -> ProcessLauncher:
        marker = {RUN_ID_VARIABLE: create_run_id(self._job_id)}
        return ProcessLauncher(self.suite_directory, {**variables, **marker}, timeout, self._stop_event)

    def resolve_in_working_tree(self, path: str | Path) -> Path | None:
        """Return the real path of `path` if it is inside the candidate's working tree, else None."""
        real_path = Path(os.path.realpath(self.suite_directory / path))
        return (
            real_path
            if real_path.is_relative_to(self.repository.root)
            and not real_path.is_relative_to(self.temporary_root)
            else None
        )

    def find_working_tree_paths(self, text: str) -> list[Path]:
        """Return the existing working tree paths that `text` references by absolute path."""
        entries = [entry for entry in text.split(os.pathsep) if entry.startswith("/")]
        paths = map(
            self.resolve_in_working_tree,
            [*entries, *_ABSOLUTE_PATH_PATTERN.findall(text)] if "\0" not in text else [],
        )
        return [path for path in dict.fromkeys(paths) if path and os.path.lexists(path)]

    def _redirect_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Rewrite working tree paths in `variables`, such as $GITHUB_WORKSPACE, to paths in the checkout."""

        def redirect_entry(entry: str) -> str:
            redirected = self._redirect_path(entry)
            return (
                redirected
                if redirected != entry
                else _ABSOLUTE_PATH_PATTERN.sub(lambda match: self._redirect_path(match[0]), entry)
            )

        return {
            name: os.pathsep.join(map(redirect_entry, value.split(os.pathsep)))
            for name, value in variables.items()
        }

    def _redirect_path(self, text: str, allow_missing: bool = False) -> str:
        if not (text.startswith("/") and (source := self.resolve_in_working_tree(text))):
            return text
        target = self.root / source.relative_to(self.repository.root)
        if not (allow_missing or os.path.lexists(target)):
            return text
        slash_count = len(text) - len(text.lstrip("/"))
        return f"{'/' * (slash_count - 1)}{target}{'/' * text.endswith('/')}"

    def _run_command(self, description: str, command: str | list[str], variables: Mapping[str, str]) -> None:
        result = self.create_shell(variables, SETUP_TIMEOUT_SECONDS).run_command(
            command, may_leave_services=True
        )
        if result.status or result.timed_out:
            remedy = "Make `control.setup` work in a fresh checkout of the target branch."
            raise MastError(diagnosis.describe_exit(description, result).rstrip("."), remedy)


def remove_stale_checkouts(job_id: str) -> None:
    """Delete the checkouts that a killed job with `job_id` left, and kill their processes.

    The caller holds the lock on the same output directory, so that job is no longer running.
    """
    for directory in Path(tempfile.gettempdir()).glob(f"{_format_directory_prefix(job_id)}*"):
        kill_marked_processes(str(directory.resolve()), _CHECKOUT_VARIABLE)
        shutil.rmtree(directory, ignore_errors=True)


def _format_directory_prefix(job_id: str) -> str:
    return f"mast-control-{job_id[:16]}-"


def find_default_python(variables: Mapping[str, str]) -> str | None:
    path = variables.get("PATH")
    return shutil.which("python", path=path) or shutil.which("python3", path=path)


def _activate_venv(variables: Mapping[str, str], venv: Path) -> dict[str, str]:
    if not venv.is_dir():
        return dict(variables)
    path = os.pathsep.join([str(venv / "bin"), variables["PATH"]])
    return {**variables, "VIRTUAL_ENV": str(venv), "PATH": path}


def _list_venv_entries(venv: Path) -> set[Path]:
    return {*venv.glob("lib/*/site-packages/*"), *venv.glob("bin/*")}
