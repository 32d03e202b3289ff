"""Implements `runner: host`: the agent uses the job's toolchain, and mast-ci a separate environment."""

import fcntl
import hashlib
import platform
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from action.inputs import filter_job_environment
from action.processes import ProcessCommand, run_command, run_in_log_group
from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint

ACTION_ROOT = Path(__file__).parents[1]
_CONSTRAINTS_FILE = ACTION_ROOT / "action" / "constraints.txt"
_PACKAGED_DIRECTORIES = ("mast_ci", "policies", "report_templates", "action/image")
_INSTALL_FAILURE_HINT = "See pip's output above. If a package has no wheel for this platform, install gcc."


@cache
def compute_source_digest() -> str:
    """Return the SHA-256 digest of all files that determine an installation."""
    packaged_files = (
        file for directory in _PACKAGED_DIRECTORIES for file in sorted((ACTION_ROOT / directory).rglob("*"))
    )
    digest = hashlib.sha256()
    for file in (
        ACTION_ROOT / "pyproject.toml",
        ACTION_ROOT / "Dockerfile",
        _CONSTRAINTS_FILE,
        *packaged_files,
    ):
        if file.is_file() and file.suffix != ".pyc":
            digest.update(bytes(file.relative_to(ACTION_ROOT)) + file.read_bytes())
    return digest.hexdigest()


class HostRuntime:
    """Runs mast-ci from a virtual environment that is never added to PATH."""

    setup_hint = "See its output above. If it needs git or a compiler, install it in an earlier step."

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._job_environment = filter_job_environment(environment)
        self._tool_directory = Path(
            environment.get("RUNNER_TOOL_CACHE") or environment["RUNNER_TEMP"], "mast-ci"
        )

    def get_cache_path(self) -> Path | None:
        """Return the directory to restore from the cache, or None if it already exists on the runner."""
        return None if self._venv_directory.exists() else self._venv_directory

    def install_gate(self) -> bool:
        """Install mast-ci if necessary, and return whether it was installed.

        The lock protects against concurrent jobs that share the tool cache.
        """
        self._tool_directory.mkdir(parents=True, exist_ok=True)
        completion_marker = self._venv_directory / "complete"
        with self._venv_directory.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if completion_marker.exists() and self._can_start_gate():
                return False
            venv_command = [sys.executable, "-I", "-m", "venv", "--clear", self._venv_directory]
            if run_in_log_group(
                "Create mast-ci's own environment", ProcessCommand(venv_command, self._job_environment)
            ):
                hint = "See the output above, and check that the runner's tool cache is writable."
                raise MastError(f"{sys.executable} cannot create a virtual environment", hint)
            pip_command = [
                *self._module_command,
                "pip",
                "install",
                "--no-compile",
                "--constraint",
                _CONSTRAINTS_FILE,
                ACTION_ROOT,
            ]
            if run_in_log_group("Install mast-ci", ProcessCommand(pip_command, self._job_environment)):
                raise MastError("mast-ci could not be installed", _INSTALL_FAILURE_HINT)
            completion_marker.touch()
        return True

    def build_gate_command(self, arguments: Sequence[object], variables: Mapping[str, str]) -> ProcessCommand:
        return ProcessCommand(
            [*self._module_command, "mast_ci", *arguments], {**self._job_environment, **variables}
        )

    def build_setup_command(self, script: str, variables: Mapping[str, str]) -> ProcessCommand:
        return ProcessCommand(
            ["bash", "-eo", "pipefail", "-c", script], {**self._job_environment, **variables}
        )

    def _can_start_gate(self) -> bool:
        """Check the environment. A persistent runner can remove or upgrade its base interpreter."""
        return (self._venv_directory / "bin" / "python").exists() and not run_command(
            self.build_gate_command(["--version"], {})
        ).exit_code

    @property
    def _module_command(self) -> list[object]:
        return [self._venv_directory / "bin" / "python", "-I", "-u", "-m"]

    @property
    def _venv_directory(self) -> Path:
        """The environment's path, keyed by the source, the interpreter and the platform."""
        platform_identity = [
            str(Path(sys.executable).resolve()),
            sys.version,
            platform.machine(),
            platform.libc_ver(),
        ]
        return self._tool_directory / compute_fingerprint([compute_source_digest(), platform_identity])[:16]
