"""The base commit's agent: loading, setup and isolation checks."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mast_ci.config.agent import format_command
from mast_ci.config.loader import CONFIG_NAMES, load_settings
from mast_ci.config.mcp import load_mcp_declaration
from mast_ci.config.settings import Config
from mast_ci.config.suite import Suite
from mast_ci.config.tools import get_intercepted_patterns
from mast_ci.control.checkout import SEARCH_PATH_VARIABLES, Checkout
from mast_ci.control.isolation import IsolationChecker, find_library_directories
from mast_ci.control.project_files import (
    MANIFEST_GLOBS,
    PYTHON_MANIFEST_GLOBS,
    UntrackedFiles,
    can_load_files,
    filter_paths,
)
from mast_ci.control.shared_changes import SharedChanges
from mast_ci.errors import MastError
from mast_ci.files import write_atomically
from mast_ci.results.comparison import IsolationIssue
from mast_ci.wording import format_names

_SYSTEM_INSTALL_PATTERN = (
    r"(?:/\S*/bin/(?:pip[\d.]*|python[\d.]* -m pip) install|pip (?:install|sync)[^;&|\n]* --system\b)"
)


_SHARED_SERVICE_ISSUE = IsolationIssue(
    cause="`agent.url` is a service that the gate did not start, so both sides may share it",
    remedy="Add `agent.start`, so that each side starts its own instance.",
)


class EnvironmentModifiedError(MastError):
    """`control.setup` modified the candidate's environment, which invalidates all further runs."""


def load_base_config(suite: Suite, checkout: Checkout, commit: str) -> Config:
    """Load the configuration at `commit` without a checkout. Raise MastError if it is missing or invalid."""
    repository, name = checkout.repository, suite.document.path.name
    directory = repository.suite_directory.relative_to(repository.root)
    for filename in (name, *CONFIG_NAMES) if name in CONFIG_NAMES else (name,):
        if (text := repository.read_file(commit, (directory / filename).as_posix())) is not None:
            write_atomically(checkout.temporary_root / filename, os.fsencode(text))
            try:
                return load_settings(checkout.temporary_root / filename).config
            except MastError as error:
                cause = f"the base's {directory / filename} is invalid: {error.cause}"
                raise MastError(cause, "Merge a valid configuration to enable the control.") from error
    raise MastError(f"the base has no {directory / name}", "Merge this change to enable the control.")


class BaseAgent:
    """The agent at the base commit, which runs as the control."""

    def __init__(
        self, suite: Suite, config: Config, checkout: Checkout, commit: str, output_directories: list[Path]
    ) -> None:
        """`config` is the base's configuration. `output_directories` are those that mast-ci writes to."""
        self._suite = suite
        self.config = config
        self.checkout = checkout
        self.commit = commit
        repository = checkout.repository
        self._untracked_files = UntrackedFiles(repository, output_directories)
        self._changed_paths = repository.list_changed_paths(commit)
        self._uncommitted_paths = repository.list_uncommitted_paths()
        settings = suite.config.control or config.control
        self.setup_command = settings.setup if settings else None
        self._is_set_up = False
        self._agent_commands = join_agent_commands(config)
        references = [
            text
            for side in (config, suite.config)
            for text in (join_agent_commands(side), *side.agent.env.values())
        ]
        self._shared_changes = SharedChanges(
            checkout,
            commit,
            self._changed_paths,
            "\n".join(references),
            format_command(self.setup_command or ""),
        )

    def prepare_checkout(self) -> list[IsolationIssue]:
        """Check out the base, run `control.setup`, and return the isolation issues.

        Raises MastError if the control cannot run, and JobCancelled on an interrupt.
        """
        self._validate_agent()
        self.checkout.check_out_commit(self.commit)
        if not self.checkout.suite_directory.is_dir():
            raise MastError("the suite directory does not exist on the base", "Merge this change first.")
        self.checkout.copy_ignored_env_files()
        if self.setup_command and not self._is_set_up:
            self._run_setup(self.setup_command)
            self._is_set_up = True
        return [*self._find_leaks(), *self._shared_changes.find_issues()]

    def list_changed_paths(self) -> list[str]:
        """Return the paths that differed from the base before the first run, relative to the repository."""
        root = self.checkout.repository.root
        new_paths = [
            name for name in self._uncommitted_paths if not self._untracked_files.is_artifact(root / name)
        ]
        return sorted({*self._changed_paths, *new_paths})

    def may_write_traces(self) -> bool:
        """Return whether the base's settings or source suggest that its runs have more than an answer."""
        agent, repository = self.config.agent, self.checkout.repository
        if agent.capture or agent.trace_format or not agent.command:
            return True
        return any(map(can_load_files, repository.grep_files(self.commit, ["MAST_TRACE"])))

    def rerun_setup(self) -> None:
        """Run `control.setup` again if the candidate's manifests, now in the checkout, differ."""
        if self.setup_command and filter_paths(self._changed_paths, MANIFEST_GLOBS):
            self._run_setup(self.setup_command)

    def _validate_agent(self) -> None:
        agent, candidate_agent = self.config.agent, self._suite.config.agent
        scenarios = [loaded.scenario for loaded in self._suite.scenarios]
        if agent.capture != "proxy":
            remedy = "Merge `capture: proxy` into the target branch first."
            if tools := [name for scenario in scenarios for name in get_intercepted_patterns(scenario.tools)]:
                raise MastError(
                    f"the base's agent needs `capture: proxy` to intercept {format_names(tools[:1])}", remedy
                )
        if (
            agent.url
            and not agent.start
            and (agent, self.config.variants) == (candidate_agent, self._suite.config.variants)
        ):
            raise MastError(_SHARED_SERVICE_ISSUE.cause, _SHARED_SERVICE_ISSUE.remedy)

    def _run_setup(self, setup: str | list[str]) -> None:
        checkout = self.checkout
        remedy = "Use plain `pip install` or `uv pip install`, which install into the control's venv."
        if re.search(rf"(?:^|[\s;&|(])[\"']?{_SYSTEM_INSTALL_PATTERN}", format_command(setup)):
            raise MastError("`control.setup` would install outside the control's environment", remedy)
        candidate_libraries = find_library_directories(
            checkout, join_agent_commands(self._suite.config), checkout.candidate_environment
        )
        initial_packages = _snapshot_shared_packages(candidate_libraries, checkout)
        try:
            checkout.run_setup(
                setup,
                self.config.agent.env,
                needs_new_packages=bool(self._shared_changes.list_manifests(PYTHON_MANIFEST_GLOBS)),
            )
        finally:
            if _snapshot_shared_packages(candidate_libraries, checkout) != initial_packages:
                raise EnvironmentModifiedError(
                    "`control.setup` installed into the environment of this change's agent", remedy
                )

    def _check_mcp_servers(
        self, checker: IsolationChecker, environment: Mapping[str, str]
    ) -> Iterator[IsolationIssue]:
        declaration = load_mcp_declaration(self.config.mcp, self.checkout.suite_directory)
        service_variables = {name for service in self.config.services.values() for name in service.env}
        variables = {name: value for name, value in environment.items() if name not in service_variables}
        for name, server in declaration.servers.items():
            yield from checker.check_variables(server.env)
            if declaration.file and server.command:
                yield from checker.check_commands(format_command(server.command), environment)
            if server.has_loopback_url(variables):
                yield IsolationIssue(
                    cause=f"the MCP server `{name}` is local, and both sides share it",
                    remedy="Give it a `command`, or start it under `services`, on the target branch.",
                )

    def _find_leaks(self) -> Iterator[IsolationIssue]:
        checkout, config = self.checkout, self.config
        if config.agent.url and not config.agent.start:
            yield _SHARED_SERVICE_ISSUE
        checker = IsolationChecker(checkout, self._changed_paths, self._untracked_files)
        environment = checkout.environment | config.agent.env
        overrides = [
            *(variant.env for variant in config.variants),
            *(loaded.scenario.env for loaded in self._suite.scenarios),
        ]
        search_paths = {
            tuple((name, env[name]) for name in SEARCH_PATH_VARIABLES if name in env)
            for env in [{}, *overrides]
        }
        directories = [
            directory
            for search_path in search_paths
            for directory in find_library_directories(
                checkout, self._agent_commands, environment | dict(search_path)
            )
        ]
        for variables in (environment, *overrides):
            yield from checker.check_variables(variables)
        yield from checker.check_libraries(directories)
        yield from checker.check_commands(self._agent_commands, environment)
        yield from self._check_mcp_servers(checker, environment)
        yield from checker.check_source_files(self.commit)
        yield from checker.check_symlinks()
        if (
            self.setup_command
            and (manifests := self._shared_changes.list_manifests(PYTHON_MANIFEST_GLOBS))
            and _snapshot_shared_packages(directories, checkout)
        ):
            yield IsolationIssue(
                cause=f"this change edits {format_names(manifests)}, "
                "but the control still imports shared Python packages after `control.setup`",
                remedy="Start the agent with `python` from the PATH, with no PYTHONPATH to shared packages.",
            )


def join_agent_commands(config: Config, includes_before: bool = True) -> str:
    """Return every command in `config` as one searchable string."""
    agent = config.agent
    commands = [
        agent.command,
        agent.start,
        *((agent.before, agent.after) if includes_before else ()),
        agent.interpreter,
        agent.python,
        agent.node,
    ]
    commands += [variant.command for variant in config.variants]
    commands += (
        [config.mcp] if isinstance(config.mcp, str) else [server.command for server in config.mcp.values()]
    )
    commands += [
        *(service.start for service in config.services.values()),
        *(file.source for file in agent.files),
    ]
    return "\n".join(format_command(command) for command in commands if command)


def _snapshot_shared_packages(directories: list[Path], checkout: Checkout) -> Mapping[Path, int]:
    """Return the mtime of each package in those `directories` that are outside the checkout."""
    shared_directories = (
        directory
        for directory in directories
        if not directory.resolve().is_relative_to(checkout.temporary_root)
    )
    return {
        package: package.lstat().st_mtime_ns
        for directory in shared_directories
        for package in directory.glob("*.*-info")
    }
