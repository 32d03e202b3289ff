"""Runs subprocesses with a timeout and bounded output buffers, and terminates their descendants."""

import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread
from typing import IO, Any, Protocol, Self

import psutil

from mast_ci.agents.process_scope import RUN_ID_VARIABLE, kill_scope_processes, mark_spawned_processes
from mast_ci.files import MIB

MAX_STDOUT_BYTES = 8 * MIB
MAX_STDERR_BYTES = 64 * 1024

_POLL_SECONDS = 0.05
_QUICK_POLL_SECONDS = 0.01
_GRACE_SECONDS = 2.0
_MAX_SECRET_LENGTH = 4096
CANNOT_START_STATUS = 127


class JobCancelled(Exception):
    """Raised when the job is interrupted. The current run has no result."""


@dataclass(frozen=True)
class ProcessResult:
    status: int
    """The exit status, or the negated signal number."""
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    is_stdout_truncated: bool = False
    """Whether stdout exceeded `MAX_STDOUT_BYTES`, in which case only its end is kept."""
    seconds: float = 0


class ChildProcess(Protocol):
    """A process that leads its own session: a `subprocess.Popen`, or a child of a fork server."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, error_type: Any, error: Any, traceback: Any, /) -> None: ...


class _TailBuffer:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total_bytes = 0
        self._data = bytearray()

    def append_chunk(self, chunk: bytes) -> None:
        self.total_bytes += len(chunk)
        self._data += chunk
        del self._data[: -self.limit]

    def get_text(self) -> str:
        text = self._data.decode(errors="replace")
        if self.total_bytes <= self.limit:
            return text
        # The cut may have split a secret, whose remainder could not be redacted.
        return text[text.find("\n", 0, _MAX_SECRET_LENGTH) + 1 or _MAX_SECRET_LENGTH :]


@dataclass(frozen=True)
class ProcessLauncher:
    """The working directory, environment and timeout for the commands of one trial."""

    directory: Path
    environment: Mapping[str, str]
    timeout: float
    cancelled: Event
    budget_exceeded: Event = field(default_factory=Event)
    """Set when the trial exceeds its budget, which terminates it like a timeout."""

    @property
    def run_id(self) -> str:
        return self.environment[RUN_ID_VARIABLE]

    def run_command(
        self, command: str | list[str], stdin: str = "", *, may_leave_services: bool = False
    ) -> ProcessResult:
        start_time = time.monotonic()
        try:
            process = self._spawn_with_input(command, stdin)
        except (OSError, ValueError) as error:
            return ProcessResult(CANNOT_START_STATUS, stderr=str(error))
        stdout, stderr = _TailBuffer(MAX_STDOUT_BYTES), _TailBuffer(MAX_STDERR_BYTES)
        with process, selectors.DefaultSelector() as pipes:
            assert process.stdout and process.stderr
            pipes.register(process.stdout, selectors.EVENT_READ, stdout)
            pipes.register(process.stderr, selectors.EVENT_READ, stderr)
            exited = _collect_output(process, pipes, start_time + self.timeout, self)
            seconds = time.monotonic() - start_time
            if not exited:
                self.terminate_tree(process, pipes)
            elif not may_leave_services:
                _signal_group(process.pid, signal.SIGKILL)
                if pipes.get_map():
                    kill_scope_processes(self.run_id)
        if not exited and self.cancelled.is_set():
            raise JobCancelled
        is_stdout_truncated = stdout.total_bytes > MAX_STDOUT_BYTES
        return ProcessResult(
            process.returncode, stdout.get_text(), stderr.get_text(), not exited, is_stdout_truncated, seconds
        )

    def _spawn_with_input(self, command: str | list[str], stdin: str) -> subprocess.Popen[bytes]:
        # Unlike a pipe, a file cannot block the writer if the command never reads its input.
        with tempfile.TemporaryFile() as source:
            source.write(stdin.encode(errors="replace"))
            source.seek(0)
            return self.spawn_process(command, source, subprocess.PIPE)

    def spawn_process(
        self, command: str | list[str], stdin: IO[bytes] | int, stderr: int
    ) -> subprocess.Popen[bytes]:
        with mark_spawned_processes(self.run_id):
            return subprocess.Popen(
                command,
                shell=isinstance(command, str),
                cwd=self.directory,
                env=self.environment,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )

    def terminate_tree(self, process: ChildProcess, pipes: selectors.BaseSelector) -> None:
        """Terminate `process` and its descendants. SIGTERM comes first, so the agent can write its trace."""
        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
        _signal_group(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        # A shell exits immediately, while the agent that it started may still be writing.
        while pipes.get_map() and time.monotonic() < deadline:
            _read_pipes(pipes, _POLL_SECONDS)
        _signal_group(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        kill_scope_processes(self.run_id)


class BackgroundProcess:
    """A process that runs for a whole conversation, with stdout and stderr merged into one log."""

    def __init__(
        self, launcher: ProcessLauncher, command: str | list[str], process: ChildProcess | None = None
    ) -> None:
        """Start `command` unless `process` already runs it. Raises `OSError` or `ValueError` on failure."""
        self._shell = launcher
        self._process = process or launcher.spawn_process(command, subprocess.PIPE, subprocess.STDOUT)
        self._log = _TailBuffer(MAX_STDERR_BYTES)
        self._pipes = selectors.DefaultSelector()
        assert self._process.stdout
        self._pipes.register(self._process.stdout, selectors.EVENT_READ, self._log)
        self._stopping = Event()
        self._reader = Thread(target=self._read_log, daemon=True)
        self._reader.start()

    @property
    def log(self) -> str:
        return self._log.get_text()

    def send_newline(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            os.write(self._process.stdin.fileno(), b"\n")

    def wait_until(self, predicate: Callable[[], bool], timeout: float) -> ProcessResult | None:
        """Poll `predicate` and return None once it is true, or a result on exit or after `timeout` seconds.

        Raises `JobCancelled` if the job is interrupted.
        """
        start_time = time.monotonic()
        deadline = start_time + timeout
        while not predicate():
            if (status := self._process.poll()) is not None:
                self._reader.join(4 * _POLL_SECONDS)
                return ProcessResult(status, stderr=self.log)
            if time.monotonic() >= deadline or self._shell.budget_exceeded.is_set():
                return ProcessResult(0, stderr=self.log, timed_out=True)
            # Polling often costs CPU time in every worker, so the interval grows with the time waited.
            interval = min(_POLL_SECONDS, _QUICK_POLL_SECONDS + (time.monotonic() - start_time) / 100)
            if self._shell.cancelled.wait(interval):
                raise JobCancelled
        return None

    def stop(self, *, immediately: bool) -> None:
        """Close stdin and terminate the process, after a grace period unless `immediately` is set."""
        with self._process as process, self._pipes:
            assert process.stdin
            process.stdin.close()
            self._reader.join(0 if immediately else _GRACE_SECONDS)
            self._stopping.set()
            self._reader.join()
            if self._pipes.get_map() or process.poll() is None:
                self._shell.terminate_tree(process, self._pipes)
            _signal_group(process.pid, signal.SIGKILL)

    def _read_log(self) -> None:
        while self._pipes.get_map() and not self._stopping.is_set():
            _read_pipes(self._pipes, _POLL_SECONDS)


def _read_pipes(pipes: selectors.BaseSelector, timeout: float) -> bool:
    ready = pipes.select(timeout)
    for key, _ in ready:
        if chunk := os.read(key.fd, 64 * 1024):
            key.data.append_chunk(chunk)
        else:
            pipes.unregister(key.fileobj)
    return bool(ready)


def _collect_output(
    process: subprocess.Popen[bytes],
    pipes: selectors.BaseSelector,
    deadline: float,
    launcher: ProcessLauncher,
) -> bool:
    """Read `pipes` until `process` exits, and return whether it did so before `deadline`.

    It does not wait for a descendant that keeps the pipes open.
    """
    while process.poll() is None:
        if launcher.cancelled.is_set() or launcher.budget_exceeded.is_set() or time.monotonic() >= deadline:
            return False
        if pipes.get_map():
            _read_pipes(pipes, _POLL_SECONDS)
        else:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
    drain_deadline = time.monotonic() + _GRACE_SECONDS
    while pipes.get_map() and time.monotonic() < drain_deadline and _read_pipes(pipes, _POLL_SECONDS):
        pass
    return True


def _signal_group(group_id: int, signal_number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal_number)
