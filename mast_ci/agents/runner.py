"""Runs one trial in its environment: `before`, the agent, the scenario's `check`, and `after`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

from mast_ci.agents.command import CommandAgent
from mast_ci.agents.conversation import Agent, Conversation, ConversationError, ScriptedUser, run_conversation
from mast_ci.agents.diagnosis import INSTALLATION_HINTS, describe_exit, detect_setup_problem
from mast_ci.agents.environment import build_agent_environment
from mast_ci.agents.fork_server import ForkServerPool
from mast_ci.agents.hosted import HostedAgent
from mast_ci.agents.input_faults import apply_input_faults
from mast_ci.agents.process import JobCancelled, ProcessLauncher, ProcessResult
from mast_ci.agents.process_scope import (
    create_run_id,
    find_scope_processes,
    kill_scope_processes,
    mark_spawned_processes,
)
from mast_ci.agents.supporting_services import SideServices
from mast_ci.agents.trial import TrialResult, TrialSpec, build_trial_result, get_last_answer
from mast_ci.agents.trial_environment import TrialEnvironment
from mast_ci.config.agent import format_command
from mast_ci.config.mcp import load_mcp_declaration
from mast_ci.config.settings import Config
from mast_ci.errors import MastError
from mast_ci.files import write_atomically
from mast_ci.proxy.capture_result import CaptureResult
from mast_ci.results.comparison import IsolationIssue
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.model import Trace
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.serialization import serialize_trace
lazy from mast_ci.agents.service import ManagedServiceAgent, ServiceAgent
lazy from mast_ci.proxy.capture import CaptureSpec, TraceCapture
lazy from mast_ci.proxy.mcp.proxy import McpSpec

_NO_TRACE_NOTE = (
    "The service returned no trace, so only the turns and its answers were judged, without tool "
    "calls. Make it add a `trace` to its JSON, or use `start` with `capture: proxy`."
)
_NO_TURN_NOTE = "None of the `turns` was sent because no `when` matches the agent's first answer."
_PROJECT_DIRECTORY_VARIABLE = "MAST_PROJECT_DIR"
_PROJECT_DIRECTORY_REFERENCE = re.compile(r"^([\w-]*=)?\$(?:MAST_PROJECT_DIR\b|\{MAST_PROJECT_DIR\})")


class TrialRunner:
    """Runs the trials of one agent in one directory. `run_trial` may be called concurrently."""

    def __init__(
        self,
        config: Config,
        directory: Path,
        environment: Mapping[str, str],
        cancelled: Event,
        job_id: str,
    ) -> None:
        self._config = config
        self._agent = config.agent
        self._directory = directory
        self._environment = build_agent_environment(environment) | config.agent.env
        self._environment[_PROJECT_DIRECTORY_VARIABLE] = str(directory.absolute())
        self._in_container = bool(environment.get("MAST_CI_CONTAINER"))
        self._cancelled = cancelled
        self._job_id = job_id
        self._capture: TraceCapture | None = None
        self.fork_servers = ForkServerPool(job_id)
        self._side_services = SideServices(config.services, job_id, self._in_container)
        self._before_run_ids: list[str] = []
        """The scopes of those `before` commands that left processes running."""

    def set_default_variables(self, variables: Mapping[str, str]) -> None:
        """Set those `variables` that are unset or blank in the agent's environment."""
        self._environment |= {
            name: value for name, value in variables.items() if not self._environment.get(name, "").strip()
        }

    def get_missing_variables(self) -> list[str]:
        return [name for name in self._agent.requires if not self._environment.get(name, "").strip()]

    def find_shared_processes(self) -> Iterator[IsolationIssue]:
        """Yield an issue for each kind of process that outlives trials at an address that both sides know."""
        if find_scope_processes(*self._before_run_ids):
            yield IsolationIssue(
                cause="`agent.before` leaves a process running, so one side may use the other's",
                remedy="Start it under `services`, which gives each side its own instance.",
            )
        for name, service in self._config.services.items():
            if service.scope == "side" and not service.uses_port:
                yield IsolationIssue(
                    cause=f"the service `{name}` has no {{port}}, so one side may use the other's instance",
                    remedy="Make it listen on {port}, or set `scope: trial`.",
                )

    def stop_side_processes(self) -> None:
        """Stop everything that outlives a trial, while none is running. The next trial starts it again."""
        self._side_services.stop()
        kill_scope_processes(*self._before_run_ids)
        self._before_run_ids.clear()

    @contextmanager
    def open_side(self, redactor: Redactor) -> Iterator[None]:
        """Run the capture server, if the side needs it. On exit, stop it and the side's processes."""
        with ExitStack() as exit_stack:
            if self._agent.capture or self._config.mcp:
                self._capture = exit_stack.enter_context(closing(TraceCapture(self._agent, redactor)))
            exit_stack.callback(self.stop_side_processes)
            exit_stack.callback(self.fork_servers.close)
            yield

    def run_trial(self, trial: TrialSpec) -> TrialResult:
        """Run `trial` in a new environment. Raises `JobCancelled` if the job is interrupted."""
        if self._cancelled.is_set():
            raise JobCancelled
        if self._agent.capture != "proxy" and (patterns := trial.scenario.tool_policy.intercepted_patterns):
            cause = f"The agent was not started because only the proxy can stub or deny `{patterns[0]}`"
            return TrialResult(TrialProblem("error", cause, hint="Set `capture: proxy` under `agent`."))
        side_launcher = ProcessLauncher(
            self._directory, self._environment, self._agent.timeout, self._cancelled
        )
        try:
            with TrialEnvironment(trial, side_launcher, self._job_id) as environment:
                try:
                    result = self._run_in_environment(trial, environment, side_launcher)
                finally:
                    environment.kill_agent_processes()
                    after_problem = self._run_after_command(environment)
                if after_problem:
                    _add_environment_problem(result, after_problem)
                return result
        except OSError as error:
            cause = f"The trial could not be set up: {error.strerror or error}."
            return TrialResult(TrialProblem("error", cause))

    def _run_in_environment(
        self, trial: TrialSpec, environment: TrialEnvironment, side_launcher: ProcessLauncher
    ) -> TrialResult:
        try:
            self._prepare_environment(trial, environment, side_launcher)
            mcp = self._prepare_mcp_servers(environment) if self._config.mcp else None
        except ConversationError as error:
            return TrialResult(error.problem)
        except MastError as error:
            return TrialResult(TrialProblem.from_error(error))
        if environment.workspace:
            environment.workspace.record_initial_state()
        result = self._run_agent(trial, environment, mcp)
        for service in environment.services:
            if not (crash := service.describe_crash()):
                continue
            # A service that was once ready may have crashed because of the agent, whose outcome then counts.
            if service.has_readiness_check:
                result.capture.warnings.append(crash)
            else:
                result.problem = TrialProblem("error", crash)
        return result

    def _prepare_environment(
        self, trial: TrialSpec, environment: TrialEnvironment, side_launcher: ProcessLauncher
    ) -> None:
        """Do everything that precedes the agent. Raises ConversationError or MastError."""
        environment.prepare_workspace(self._agent.files)
        environment.attach_services(self._side_services.ensure_started(side_launcher))
        environment.start_services(self._config.services, self._in_container)
        if problem := self._run_before_command(environment):
            raise ConversationError(problem)

    def _prepare_mcp_servers(self, environment: TrialEnvironment) -> McpSpec:
        """Resolve this side's `mcp` key. The servers start when the agent connects. Raises MastError."""
        launcher = environment.create_project_launcher()
        return McpSpec(
            load_mcp_declaration(self._config.mcp, self._directory).expand_variables(launcher.environment),
            self._directory.absolute(),
            environment.workspace.directory if environment.workspace else None,
            environment.temporary_directory / "mcp",
            launcher.environment,
            partial(mark_spawned_processes, launcher.run_id),
        )

    def _run_before_command(self, environment: TrialEnvironment) -> TrialProblem | None:
        if not self._agent.before:
            return None
        # The scope is not the trial's, so that a database that the command starts serves later trials too.
        launcher = environment.create_project_launcher(create_run_id(self._job_id))
        process_result = launcher.run_command(self._agent.before, may_leave_services=True)
        if find_scope_processes(launcher.run_id):
            self._before_run_ids.append(launcher.run_id)
        return self._diagnose_hook("The `before` command", process_result)

    def _run_after_command(self, environment: TrialEnvironment) -> TrialProblem | None:
        if not self._agent.after:
            return None
        # The command also runs in a job that was interrupted.
        launcher = replace(environment.create_project_launcher(), cancelled=Event())
        return self._diagnose_hook("The `after` command", launcher.run_command(self._agent.after))

    def _diagnose_hook(self, subject: str, process_result: ProcessResult) -> TrialProblem | None:
        if not process_result.status and not process_result.timed_out:
            return None
        setup_problem = detect_setup_problem(subject, process_result, self._in_container)
        return setup_problem or TrialProblem("error", describe_exit(subject, process_result))

    def _run_agent(self, trial: TrialSpec, environment: TrialEnvironment, mcp: McpSpec | None) -> TrialResult:
        launcher = environment.create_agent_launcher()
        scenario, fired_faults = apply_input_faults(trial.scenario, trial.fault_sampler)
        command = (trial.variant and trial.variant.command) or self._agent.command
        conversation, capture = self._capture_conversation(
            replace(trial, scenario=scenario), command, launcher, mcp
        )
        if overrun := scenario.budget.describe_overrun(None, None, conversation.seconds):
            capture.error = capture.error or TrialProblem("failed", overrun)
        result = build_trial_result(conversation, capture, launcher.timeout, self._in_container)
        if environment.workspace:
            result.workspace_changes = environment.workspace.collect_changes()
            result.problem = result.problem and _add_workspace_hint(result.problem)
        if self._agent.url and not command and result.trace and result.trace.detail == "input_output":
            capture.notes.append(_NO_TRACE_NOTE)
        if (
            scenario.turns
            and not result.problem
            and [turn.user_message for turn in conversation.turns] == [scenario.input]
        ):
            capture.notes.append(_NO_TURN_NOTE)
        capture.fired_faults |= fired_faults
        if capture.denied_tools:
            # A denied call fails the run, so it must not be retried.
            capture.outage, result.problem = (
                None,
                result.problem and replace(result.problem, is_transient=False),
            )
            return result
        expect = (
            trial.fault_expectations if result.is_derailed and trial.fault_expectations else scenario.expect
        )
        if expect.check and result.trace and not result.problem:
            trace_file = Path(launcher.environment["MAST_TRACE"])
            if (
                not command
                or len(conversation.turns) > 1
                or capture.tools
                or capture.mcp_calls
                or (capture.trace and not trace_file.exists())
            ):
                write_atomically(trace_file, serialize_trace(result.trace))
            result.is_checked, result.check_problem = (
                True,
                self._run_check(expect.check, result.trace, launcher),
            )
            if environment.workspace and result.check_problem:
                result.check_problem = _add_workspace_hint(result.check_problem)
        return result

    def _capture_conversation(
        self,
        trial: TrialSpec,
        command: str | list[str] | None,
        launcher: ProcessLauncher,
        mcp: McpSpec | None,
    ) -> tuple[Conversation, CaptureResult]:
        scenario = trial.scenario
        agent, user = self._create_agent(command), ScriptedUser(scenario.input, scenario.turns, trial.user)

        def run_with_environment(environment: Mapping[str, str]) -> Conversation:
            agent_launcher = replace(launcher, environment=environment)
            return run_conversation(agent, user, agent_launcher, scenario.budget.seconds)

        if not self._capture:
            return run_with_environment(launcher.environment), CaptureResult()
        spec = CaptureSpec(
            scenario,
            trial.fault_sampler,
            self._directory,
            launcher.environment,
            launcher.timeout,
            launcher.budget_exceeded,
            trial.recording,
            trial.reusable,
            mcp,
            mutation=trial.mutation,
        )
        return self._capture.capture_run(spec, run_with_environment, get_last_answer)

    def _create_agent(self, command: str | list[str] | None) -> Agent:
        if command:
            return CommandAgent(self._expand_project_directory(command), self._agent.trace_format)
        if self._agent.python or self._agent.node:
            return HostedAgent(
                self._agent, partial(self.fork_servers.fork_process, shared_environment=self._environment)
            )

        if self._agent.start:
            agent = self._agent.model_copy(
                update={"start": self._expand_project_directory(self._agent.start)}
            )
            return ManagedServiceAgent(agent, self._in_container)
        return ServiceAgent(self._agent)

    def _expand_project_directory(self, command: str | list[str]) -> str | list[str]:
        """Expand $MAST_PROJECT_DIR at the start of a list's arguments, which no shell will see."""
        if isinstance(command, str):
            return command
        directory = self._environment[_PROJECT_DIRECTORY_VARIABLE]
        return [
            _PROJECT_DIRECTORY_REFERENCE.sub(lambda match: (match[1] or "") + directory, argument)
            for argument in command
        ]

    def _run_check(
        self, check: str | list[str], trace: Trace, launcher: ProcessLauncher
    ) -> TrialProblem | None:
        process_result, subject = (
            launcher.run_command(self._expand_project_directory(check), trace.final or ""),
            f"The check `{format_command(check)}`",
        )
        if process_result.timed_out:
            return TrialProblem("error", describe_exit(subject, process_result))
        if not process_result.status:
            return None
        setup_problem = detect_setup_problem(subject, process_result, self._in_container)
        return setup_problem or TrialProblem("failed", describe_exit(subject, process_result))


def _add_workspace_hint(problem: TrialProblem) -> TrialProblem:
    """Extend the hint for a missing program or module, which may be a path relative to the project."""
    if problem.hint not in INSTALLATION_HINTS:
        return problem
    hint = "It starts in the workspace, so write the project's files as $MAST_PROJECT_DIR/NAME."
    return replace(problem, hint=f"{hint} {problem.hint}")


def _add_environment_problem(result: TrialResult, problem: TrialProblem) -> None:
    """Make `result` an error, unless that would hide an earlier problem."""
    if result.problem or result.check_problem or result.capture.denied_tools:
        result.capture.warnings.append(problem.cause)
    else:
        result.problem = problem
