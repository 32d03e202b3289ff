"""Implements `runner: container`: each step runs in a new container as the workspace's owner."""

import os
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

from action.host import ACTION_ROOT, compute_source_digest
from action.inputs import expand_globs, filter_job_environment
from action.plan import ActionPlan
from action.processes import ProcessCommand, run_command, run_in_log_group
from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint

_MAST_CI_PATH = "/opt/mast-ci/bin/mast-ci"
_AS_PROJECT_PATH = "/opt/mast-ci/bin/as-project"

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_BUILD_VARIABLES = (*_PROXY_VARIABLES, "UV_PYTHON_INSTALL_MIRROR")
_JOB_VARIABLES = (
    "CI",
    "GITHUB_ACTIONS",
    "GITHUB_ACTOR",
    "GITHUB_API_URL",
    "GITHUB_EVENT_NAME",
    "GITHUB_EVENT_PATH",
    "GITHUB_REF",
    "GITHUB_REPOSITORY",
    "GITHUB_RUN_ID",
    "GITHUB_SERVER_URL",
    "GITHUB_SHA",
    "GITHUB_WORKFLOW_REF",
    "GITHUB_WORKSPACE",
)
_DOCKER_CLIENT_VARIABLE = re.compile(
    "HOME|PATH|"
    "DOCKER_(API_VERSION|CERT_PATH|CONFIG|CONTENT_TRUST|CONTEXT|DEFAULT_PLATFORM|HOST|TLS|TLS_VERIFY)"
)
_HOST_RUNNER_HINT = "or use the job's own toolchain with `runner: host`."


def get_image_archive_path(environment: Mapping[str, str]) -> Path:
    """Return the cache path of the default image. It changes monthly, to pick up base image updates."""
    name = compute_fingerprint([compute_source_digest(), platform.machine(), f"{date.today():%Y-%m}"])[:16]
    return Path(environment["RUNNER_TEMP"], f"mast-ci-image-{name}.tar")


class ContainerRuntime:
    """Runs mast-ci and the `setup` input in Docker containers on the host's network."""

    setup_hint = (
        "`setup` does not run as root, and the default image has no compiler. If it needs gcc or git, "
        f"set `image: python:3.15`, which has both. "
        f"Install other system packages in your own `image`, {_HOST_RUNNER_HINT}"
    )

    def __init__(self, environment: Mapping[str, str], plan: ActionPlan) -> None:
        self._job_environment = filter_job_environment(environment)
        self._plan = plan
        self._workspace = Path.cwd()
        self._workspace_stat = self._workspace.stat()
        self._home = plan.shared_directory / "home"
        self._image_tag = f"mast-ci:{compute_fingerprint([compute_source_digest(), plan.image])[:16]}"

    def install_gate(self) -> bool:
        """Load or build the image, and return whether there is a new archive to cache.

        An image built on the `image` input is not cached, because that base can change.
        """
        if not shutil.which("docker"):
            raise MastError(
                "`docker` is not on the runner's PATH", f"Use a Linux runner that has it, {_HOST_RUNNER_HINT}"
            )
        self._home.mkdir(parents=True)
        archive_path = get_image_archive_path(self._job_environment)
        if (
            not self._plan.image
            and archive_path.is_file()
            and self._run_docker("load", f"--input={archive_path}")
            and self._can_start_gate()
        ):
            return False
        self._build_image()
        return not self._plan.image and self._run_docker("save", f"--output={archive_path}", self._image_tag)

    def _run_docker(self, subcommand: str, *arguments: str) -> bool:
        return not run_in_log_group(
            f"docker {subcommand}", ProcessCommand(["docker", subcommand, *arguments], self._job_environment)
        )

    def _can_start_gate(self) -> bool:
        return not run_command(self.build_gate_command(["--version"], {})).exit_code

    def _build_image(self) -> None:
        build_arguments = [name for name in _BUILD_VARIABLES if name in self._job_environment]
        build_arguments += [f"BASE={self._plan.image}"] if self._plan.image else []
        build_command = ["docker", "build", "--network=host", f"--tag={self._image_tag}"]
        build_command += [*(f"--build-arg={argument}" for argument in build_arguments), str(ACTION_ROOT)]
        if run_in_log_group("Build the mast-ci image", ProcessCommand(build_command, self._job_environment)):
            raise self._build_image_error("could not be built")
        if not self._can_start_gate():
            raise self._build_image_error("does not start mast-ci as the workspace's user")

    def build_gate_command(self, arguments: Sequence[object], variables: Mapping[str, str]) -> ProcessCommand:
        # Programs installed by `setup` are on PATH only for commands that do not receive the token.
        launcher = (
            [_MAST_CI_PATH] if "GITHUB_TOKEN" in variables else [_AS_PROJECT_PATH, "run", _MAST_CI_PATH]
        )
        return self._build_run_command([*launcher, *arguments], variables)

    def build_setup_command(self, script: str, variables: Mapping[str, str]) -> ProcessCommand:
        return self._build_run_command([_AS_PROJECT_PATH, "setup", script], variables)

    def _build_run_command(self, arguments: Sequence[object], variables: Mapping[str, str]) -> ProcessCommand:
        self._chown_shared_directory()
        job_variables = {
            name: self._job_environment[name]
            for name in (*_JOB_VARIABLES, *_PROXY_VARIABLES)
            if name in self._job_environment
        }
        container_environment = {"HOME": str(self._home), "USER": "runner", **job_variables, **variables}
        # Values are passed in docker's environment to keep secrets off the command line. The exceptions
        # are variables that would configure the docker client itself.
        inherited_names = {
            name for name in container_environment if not _DOCKER_CLIENT_VARIABLE.fullmatch(name)
        }
        docker_command = [
            *("docker", "run", "--rm", "--init", "--network=host"),
            f"--user={self._workspace_stat.st_uid}:{self._workspace_stat.st_gid}",
            f"--workdir={self._workspace}",
            *(f"--volume={volume}" for volume in self._prepare_volumes()),
            *(
                f"--env={name}" if name in inherited_names else f"--env={name}={container_environment[name]}"
                for name in container_environment
            ),
        ]
        return ProcessCommand(
            [*docker_command, self._image_tag, *arguments],
            self._job_environment | {name: container_environment[name] for name in inherited_names},
        )

    def _prepare_volumes(self) -> list[str]:
        """Return the volume specifications. Each path is identical on the host and in the container."""
        plan = self._plan
        input_paths = expand_globs([*plan.paths, *plan.baselines])
        input_paths += [plan.options["policy"], self._job_environment.get("GITHUB_EVENT_PATH", "")]
        readable = {Path(name) for name in input_paths if Path(name).is_absolute() and Path(name).exists()}
        writable = [self._workspace, plan.shared_directory]
        if not (output_directory := Path(plan.output_directory).resolve()).is_relative_to(self._workspace):
            output_directory.mkdir(parents=True, exist_ok=True)
            writable.append(output_directory)
        read_only = sorted(path for path in readable if not any(map(path.is_relative_to, writable)))
        return [f"{path}:{path}" for path in writable] + [f"{path}:{path}:ro" for path in read_only]

    def _chown_shared_directory(self) -> None:
        """Transfer the shared directory to the workspace's owner when the runner is root."""
        if os.getuid() == 0 and self._workspace_stat.st_uid != 0:
            for path in (self._plan.shared_directory, *self._plan.shared_directory.rglob("*")):
                os.lchown(path, self._workspace_stat.st_uid, self._workspace_stat.st_gid)

    def _build_image_error(self, failure: str) -> MastError:
        if not self._plan.image:
            return MastError(
                f"The image {failure}; see the output above",
                f"Check the runner's Docker, {_HOST_RUNNER_HINT}",
            )
        return MastError(
            f"The image based on {self._plan.image} {failure}; see the output above",
            "`image` needs a shell, and Python 3.9 or later or apt or apk to install it. "
            "Unless it has a Python 3.15 that any user can run, the build must be able to download one, "
            "from the internet or UV_PYTHON_INSTALL_MIRROR. "
            f"Choose such an image, {_HOST_RUNNER_HINT}",
        )
