"""Starts and stops the programs under `services`, which the agent and its `check` depend on."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from threading import Lock

from mast_ci.agents.conversation import ConversationError
from mast_ci.agents.diagnosis import describe_exit, describe_log, diagnose_start_failure
from mast_ci.agents.ports import is_port_in_use, reserve_port, substitute_command_port, substitute_port
from mast_ci.agents.process import (
    CANNOT_START_STATUS,
    BackgroundProcess,
    JobCancelled,
    ProcessLauncher,
    ProcessResult,
)
from mast_ci.agents.process_scope import (
    RUN_ID_VARIABLE,
    create_run_id,
    find_scope_processes,
    kill_scope_processes,
)
from mast_ci.config.environment import ServiceSettings
from mast_ci.results.problems import TrialProblem

_READY_POLL_SECONDS = 0.05


class SupportingService:
    """One instance of a service. Its processes have a scope of their own, which `stop` ends."""

    _process: BackgroundProcess

    def __init__(self, name: str, settings: ServiceSettings, job_id: str, in_container: bool) -> None:
        self._subject = f"The service `{name}`"
        self._settings = settings
        self._job_id = job_id
        self._run_id = create_run_id(job_id)
        self._in_container = in_container
        self._exit_stack = ExitStack()
        self.variables: dict[str, str] = {}
        """The service's `env`, with its port substituted."""

    @property
    def has_readiness_check(self) -> bool:
        return bool(self._settings.ready) or self._settings.uses_port

    def start(self, launcher: ProcessLauncher) -> None:
        """Start the service and wait until it is ready. Raises ConversationError or JobCancelled."""
        with ExitStack() as exit_stack:
            port = exit_stack.enter_context(reserve_port(launcher.cancelled))
            self.variables = {
                name: substitute_port(value, port) for name, value in self._settings.env.items()
            }
            variables = {"PYTHONUNBUFFERED": "1", **launcher.environment, "PORT": str(port), **self.variables}
            launcher = replace(launcher, environment=variables | {RUN_ID_VARIABLE: self._run_id})
            exit_stack.callback(kill_scope_processes, self._run_id)
            failure: ProcessResult | None
            try:
                self._process = BackgroundProcess(
                    launcher, substitute_command_port(self._settings.start, port)
                )
            except (OSError, ValueError) as error:
                failure = ProcessResult(CANNOT_START_STATUS, stderr=str(error))
            else:
                exit_stack.callback(self._process.stop, immediately=True)
                failure = self._wait_until_ready(launcher, port)
            if failure:
                raise ConversationError(
                    diagnose_start_failure(
                        self._subject,
                        failure,
                        launcher.timeout,
                        self._in_container,
                        bool(self._settings.ready),
                    )
                )
            self._exit_stack = exit_stack.pop_all()

    def stop(self) -> None:
        self._exit_stack.close()

    def describe_crash(self) -> str | None:
        """Return a message that quotes the log, if the service has exited with a nonzero status."""
        result = self._process.wait_until(lambda: False, 0)
        if not (result and result.status):
            return None
        return f"{describe_exit(self._subject, ProcessResult(result.status))}. {describe_log(result.stderr)}"

    def _wait_until_ready(self, launcher: ProcessLauncher, port: int) -> ProcessResult | None:
        deadline = time.monotonic() + launcher.timeout
        while failure := self._process.wait_until(
            lambda: self._is_ready(launcher, port, deadline), deadline - time.monotonic()
        ):
            # A command that daemonizes exits with 0, and leaves processes in its scope.
            if failure.timed_out or failure.status or not find_scope_processes(self._run_id):
                break
            if time.monotonic() >= deadline:
                return replace(failure, timed_out=True)
            if launcher.cancelled.is_set():
                raise JobCancelled
            time.sleep(_READY_POLL_SECONDS)
        return failure

    def _is_ready(self, launcher: ProcessLauncher, port: int, deadline: float) -> bool:
        if not self._settings.ready:
            return not self._settings.uses_port or is_port_in_use("localhost", port)
        variables = {**launcher.environment, RUN_ID_VARIABLE: create_run_id(self._job_id)}
        result = replace(launcher, environment=variables, timeout=deadline - time.monotonic()).run_command(
            substitute_command_port(self._settings.ready, port)
        )
        if result.status or result.timed_out:
            time.sleep(_READY_POLL_SECONDS)
            return False
        return True


class SideServices:
    """The services with `scope: side` of one checkout. They start when the first trial needs them."""

    def __init__(self, services: Mapping[str, ServiceSettings], job_id: str, in_container: bool) -> None:
        self._settings = {name: service for name, service in services.items() if service.scope == "side"}
        self._job_id = job_id
        self._in_container = in_container
        self._instances: list[SupportingService] = []
        self._start_problem: TrialProblem | None = None
        self._lock = Lock()

    def ensure_started(self, launcher: ProcessLauncher) -> list[SupportingService]:
        """Return the running instances. After a crash, all restart, since one may know another's port.

        Raises ConversationError, without another attempt if an earlier start failed permanently.
        """
        with self._lock:
            if self._start_problem:
                raise ConversationError(self._start_problem)
            if any(instance.describe_crash() for instance in self._instances):
                self.stop()
            variables = dict(launcher.environment)
            for index, (name, settings) in enumerate(self._settings.items()):
                if index == len(self._instances):
                    self._start_instance(name, settings, replace(launcher, environment=dict(variables)))
                variables |= self._instances[index].variables
            return list(self._instances)

    def stop(self) -> None:
        while self._instances:
            self._instances.pop().stop()
        self._start_problem = None

    def _start_instance(self, name: str, settings: ServiceSettings, launcher: ProcessLauncher) -> None:
        instance = SupportingService(name, settings, self._job_id, self._in_container)
        try:
            instance.start(launcher)
        except ConversationError as error:
            self._start_problem = None if error.problem.is_transient else error.problem
            raise
        self._instances.append(instance)
