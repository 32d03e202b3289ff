"""Runs subprocesses, relays their output to the job log, and forwards cancellation signals."""

import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from mast_ci.errors import MastError

_ERROR_PREFIXES = (b"error: ", b"Error: ")
_MAX_CHUNK_BYTES = 64 * 1024


@dataclass(frozen=True)
class ProcessCommand:
    arguments: Sequence[object]
    environment: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class CommandOutcome:
    exit_code: int
    error_message: str
    """The last error that mast-ci printed, including subsequent lines."""


def run_command(command: ProcessCommand) -> CommandOutcome:
    """Run a mast-ci `command`, copying its output to the log and capturing its last error."""
    with _start_process(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        error = b""
        while process.stdout and (line := process.stdout.readline(_MAX_CHUNK_BYTES)):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
            if line.startswith(_ERROR_PREFIXES):
                error = line.partition(b" ")[2]
            elif error and len(error) < _MAX_CHUNK_BYTES:
                error += line
    return CommandOutcome(process.returncode, error.decode(errors="replace").strip())


def run_in_log_group(title: str, command: ProcessCommand) -> int:
    """Run a third-party `command` in a collapsed log group with workflow commands disabled."""
    resume_token = uuid.uuid4().hex
    print(f"::group::{title}\n::stop-commands::{resume_token}", flush=True)
    try:
        # stdout is inherited: a background server started by the command would keep a pipe open.
        with _start_process(command, stdout=None, stderr=subprocess.STDOUT) as process:
            return process.wait()
    finally:
        print(f"\n::{resume_token}::\n::endgroup::", flush=True)


@contextmanager
def _start_process(
    command: ProcessCommand, stdout: int | None, stderr: int
) -> Iterator[subprocess.Popen[bytes]]:
    arguments = [str(argument) for argument in command.arguments]
    try:
        process = subprocess.Popen(
            arguments, env=command.environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
    except OSError as error:
        raise MastError(f"{arguments[0]} cannot be started: {error.strerror}") from error
    # The runner signals only the step's own process, and mast-ci needs the signal to keep finished runs.
    previous_handlers = {
        signal_number: signal.signal(
            signal_number, lambda received_signal, _: process.send_signal(received_signal)
        )
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with process:
            yield process
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
