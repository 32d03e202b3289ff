"""The directories, variables, services and processes that exist for the duration of one trial."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Self

from mast_ci.agents.process import ProcessLauncher
from mast_ci.agents.process_scope import INSTANCE_ID, RUN_ID_VARIABLE, create_run_id, kill_scope_processes
from mast_ci.agents.supporting_services import SupportingService
from mast_ci.agents.trial import TrialSpec
from mast_ci.agents.workspace import Workspace
from mast_ci.config.agent import AgentFile
from mast_ci.config.environment import ServiceSettings


class TrialEnvironment:
    """A context manager that releases everything on exit: `exit_stack`, then processes, then files."""

    def __init__(self, trial: TrialSpec, side_launcher: ProcessLauncher, job_id: str) -> None:
        """`side_launcher` has the project directory, variables and timeout of the trial's side."""
        self._side_launcher = replace(side_launcher, timeout=trial.scenario.timeout or side_launcher.timeout)
        self._job_id = job_id
        self._budget_exceeded = Event()
        self._agent_run_id = create_run_id(job_id)
        self._run_ids = [self._agent_run_id]
        self._directory = tempfile.TemporaryDirectory(
            prefix=f"mast-{INSTANCE_ID}-", ignore_cleanup_errors=True
        )
        self.project_directory = side_launcher.directory
        self.temporary_directory = Path(self._directory.name)
        """Holds the trial's private files, outside the workspace."""
        work_directory = self.temporary_directory / "work"
        work_directory.mkdir()
        self.workspace = Workspace(trial.fixture.directory, work_directory) if trial.fixture else None
        self.services: list[SupportingService] = []
        self.exit_stack = ExitStack()
        """Closed when the trial ends, after `agent.after`."""
        self.variables = {**side_launcher.environment, **trial.scenario.env}
        """The environment variables of every launcher that is created later."""
        if trial.variant:
            self.variables |= trial.variant.env | {"MAST_VARIANT": trial.variant.name}
        self.variables |= {
            "MAST_SCENARIO": trial.scenario.id,
            "MAST_TRIAL": str(trial.number),
            "MAST_WORKDIR": str(work_directory),
            "MAST_TRACE": str(self.temporary_directory / "trace"),
            "MAST_MESSAGES": str(self.temporary_directory / "messages.json"),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._directory:
            try:
                self.exit_stack.close()
            finally:
                kill_scope_processes(*self._run_ids)

    def create_agent_launcher(self) -> ProcessLauncher:
        """Return the launcher of the agent and its `check`, which start in the workspace if there is one."""
        variables = self.variables | {RUN_ID_VARIABLE: self._agent_run_id}
        directory = self.workspace.directory if self.workspace else self.project_directory
        if self.workspace:
            # Some programs trust this variable instead of calling getcwd.
            variables["PWD"] = str(directory)
        return replace(
            self._side_launcher,
            directory=directory,
            environment=variables,
            budget_exceeded=self._budget_exceeded,
        )

    def create_project_launcher(self, run_id: str | None = None) -> ProcessLauncher:
        """Return a launcher in the project directory, whose processes survive a timeout of the agent.

        They are killed when the trial ends, unless the caller passes a `run_id` of its own.
        """
        if not run_id:
            self._run_ids.append(run_id := create_run_id(self._job_id))
        return replace(self._side_launcher, environment=self.variables | {RUN_ID_VARIABLE: run_id})

    def prepare_workspace(self, agent_files: list[AgentFile]) -> None:
        if self.workspace:
            self.workspace.copy_fixture(self.create_project_launcher())
            self.workspace.copy_agent_files(self.project_directory, agent_files)

    def attach_services(self, services: Iterable[SupportingService]) -> None:
        """Make running `services` known to the trial's processes."""
        for service in services:
            self.services.append(service)
            self.variables |= service.variables

    def start_services(self, services: Mapping[str, ServiceSettings], in_container: bool) -> None:
        """Start those `services` that have `scope: trial`, in order. Raises ConversationError."""
        for name, settings in services.items():
            if settings.scope == "trial":
                service = SupportingService(name, settings, self._job_id, in_container)
                service.start(self.create_project_launcher())
                self.exit_stack.callback(service.stop)
                self.attach_services([service])

    def kill_agent_processes(self) -> None:
        kill_scope_processes(self._agent_run_id)
