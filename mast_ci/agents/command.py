"""An agent that is a command, executed once for each turn."""

import json
from dataclasses import replace
from pathlib import Path

from mast_ci.agents.conversation import AgentResponse, merge_traces
from mast_ci.agents.process import ProcessLauncher
from mast_ci.errors import MastError
from mast_ci.files import write_atomically
from mast_ci.json_values import JsonObject
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.reading import read_traces


class CommandAgent:
    def __init__(self, command: str | list[str], trace_format: str | None) -> None:
        self._command = command
        self._trace_format = trace_format

    def start(self, launcher: ProcessLauncher) -> None:
        pass

    def send_message(self, messages: list[JsonObject], launcher: ProcessLauncher) -> AgentResponse:
        command, text = self._command, messages[-1]["content"]
        if isinstance(command, list):
            command = [part.replace("{input}", text) for part in command]
        turn_number = begin_turn(messages, launcher)
        process_result = replace(
            launcher, environment={**launcher.environment, "MAST_TURN": str(turn_number)}
        ).run_command(command, text)
        response = AgentResponse(
            "" if process_result.is_stdout_truncated else process_result.stdout.strip(),
            process_result=process_result,
        )
        load_turn_trace(response, launcher, self._trace_format)
        if (trace := response.trace) and trace.final is not None:
            # A trace that ends before this turn's answer still has the previous answer as `final`.
            is_stale = turn_number > 1 and trace.final == messages[-2]["content"] and trace.steps[-1:]
            if not (is_stale and trace.steps[-1].role != "assistant"):
                response.text = trace.final
        return response

    def stop(self) -> None:
        pass


def begin_turn(messages: list[JsonObject], launcher: ProcessLauncher) -> int:
    """Write `messages` to $MAST_MESSAGES, delete the previous $MAST_TRACE, and return the turn number."""
    write_atomically(Path(launcher.environment["MAST_MESSAGES"]), json.dumps(messages, ensure_ascii=False))
    turn_number = len(messages) // 2 + 1
    if turn_number > 1:
        Path(launcher.environment["MAST_TRACE"]).unlink(missing_ok=True)
    return turn_number


def load_turn_trace(response: AgentResponse, launcher: ProcessLauncher, trace_format: str | None) -> None:
    """Set `response.trace` from $MAST_TRACE if the file exists, or `response.problem` if it is invalid."""
    file = Path(launcher.environment["MAST_TRACE"])
    try:
        if file.is_file():
            response.trace = merge_traces(read_traces(file, trace_format))
        elif file.exists():
            raise MastError("is not a regular file", "Write the trace to that path.")
    except MastError as error:
        response.problem = TrialProblem.from_error(error, subject="$MAST_TRACE")
