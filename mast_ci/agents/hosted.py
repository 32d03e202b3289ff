"""A Python or JavaScript agent, hosted for one conversation in its own interpreter."""

import json
import re
import shlex
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mast_ci.agents.command import begin_turn, load_turn_trace
from mast_ci.agents.conversation import AgentResponse, merge_traces
from mast_ci.agents.process import (
    CANNOT_START_STATUS,
    BackgroundProcess,
    ChildProcess,
    ProcessLauncher,
    ProcessResult,
)
from mast_ci.config.agent import AgentSettings
from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes
from mast_ci.json_values import JsonObject
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.reading import read_traces

_HOST_SCRIPTS = {"python": "python_host.py", "node": "node_host.mjs"}
_MAX_RESPONSE_BYTES = 64 * MIB
_SHELL_SYNTAX = re.compile(r"[$`;&|<>(){}*?~=#\n]")

type ForkFunction = Callable[[list[str], list[str], ProcessLauncher], ChildProcess | None]
"""Takes the interpreter and the host's arguments, and returns None if the trial needs a fresh process."""


class HostedAgent:
    def __init__(self, agent: AgentSettings, fork_process: ForkFunction) -> None:
        self._fork_process = fork_process
        self._agent = agent
        self._language = "node" if agent.node else "python"
        self._process: BackgroundProcess | None = None
        self._is_busy = False

    def start(self, launcher: ProcessLauncher) -> None:
        """Fork a Python host if possible. Loading counts toward its first turn, as for a command."""
        interpreter = self._get_interpreter(launcher)
        if self._agent.node:
            return
        if not self._agent.preload or (isinstance(interpreter, str) and _SHELL_SYNTAX.search(interpreter)):
            return
        # `send_message` reports an interpreter that cannot be started.
        with suppress(OSError, ValueError):
            words = shlex.split(interpreter) if isinstance(interpreter, str) else interpreter
            if process := self._fork_process(
                words, self._build_arguments(launcher), _move_to_project(launcher)
            ):
                self._process = BackgroundProcess(launcher, words, process)

    def send_message(self, messages: list[JsonObject], launcher: ProcessLauncher) -> AgentResponse:
        begin_turn(messages, launcher)
        response_file = _get_response_file(launcher)
        response_file.unlink(missing_ok=True)
        try:
            self._process = self._process or BackgroundProcess(
                _move_to_project(launcher), self._build_command(launcher)
            )
        except (OSError, ValueError) as error:
            return AgentResponse(process_result=ProcessResult(CANNOT_START_STATUS, stderr=str(error)))
        self._is_busy = True
        self._process.send_newline()
        process_result = self._process.wait_until(response_file.exists, launcher.timeout)
        if process_result and not response_file.exists():
            response = AgentResponse(
                process_result=process_result,
                problem=TrialProblem("failed", "The agent exited without an answer"),
            )
            self.stop()
        else:
            self._is_busy = False
            response = _read_response(response_file, self._language)
        load_turn_trace(response, launcher, self._agent.trace_format)
        return response

    def stop(self) -> None:
        if self._process:
            self._process.stop(immediately=self._is_busy)
            self._process = None

    def _get_interpreter(self, launcher: ProcessLauncher) -> str | list[str]:
        if self._agent.node:
            return self._agent.interpreter or ["node"]
        has_python = shutil.which("python", path=launcher.environment.get("PATH"))
        return self._agent.interpreter or ["python" if has_python else "python3"]

    def _build_arguments(self, launcher: ProcessLauncher) -> list[str]:
        return [
            self._agent.node or self._agent.python or "",
            json.dumps(self._agent.context),
            str(_get_response_file(launcher)),
            str(launcher.directory.absolute()),
        ]

    def _build_command(self, launcher: ProcessLauncher) -> str | list[str]:
        interpreter = self._get_interpreter(launcher)
        arguments = [
            str(Path(__file__).with_name(_HOST_SCRIPTS[self._language])),
            *self._build_arguments(launcher),
        ]
        if isinstance(interpreter, str):
            return f"{interpreter.strip()} {shlex.join(arguments)}"
        return [*interpreter, *arguments]


def _move_to_project(launcher: ProcessLauncher) -> ProcessLauncher:
    """Return a launcher for the interpreter, which must find the project's environment and modules."""
    return replace(launcher, directory=Path(launcher.environment["MAST_PROJECT_DIR"]))


def _get_response_file(launcher: ProcessLauncher) -> Path:
    return Path(launcher.environment["MAST_MESSAGES"]).with_name("answer")


def _read_response(response_file: Path, language: str) -> AgentResponse:
    reply = json.loads(read_bytes(response_file, _MAX_RESPONSE_BYTES))
    if "invalid_agent" in reply:
        raise MastError(f"agent.{language}: {reply['invalid_agent']}")
    response = AgentResponse(reply["text"])
    if reply.get("trace"):
        response_file.write_text(json.dumps(reply["trace"]), "utf-8")
        try:
            response.trace, response.is_trace_derived = merge_traces(read_traces(response_file)), True
        except MastError as error:
            raise MastError(f"The agent's return value {error.cause}", error.remedy) from error
        response.trace.final = response.text
    return response
