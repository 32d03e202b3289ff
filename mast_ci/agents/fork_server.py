"""The client of `python_fork_server.py`, which forks each trial with its libraries already loaded."""

import json
import os
import re
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import IO, Self

from mast_ci.agents.process import JobCancelled, ProcessLauncher
from mast_ci.agents.process_scope import (
    RUN_ID_VARIABLE,
    create_run_id,
    kill_scope_processes,
    mark_process,
    mark_spawned_processes,
)
from mast_ci.json_values import JsonObject
from mast_ci.proxy.mcp.entry_points import CONFIG_VARIABLE, remove_launchers

_SERVER_SCRIPT = Path(__file__).with_name("python_fork_server.py")
_MAX_SERVERS = 4
_POLL_SECONDS = 0.1
_STARTUP_VARIABLE = re.compile(
    r"(?:PYTHON|LD_|LC_|MALLOC_|GLIBC_|OMP_|MKL_|OPENBLAS_|OPENSSL_|GRPC_|RUST_|CUDA_|COVERAGE_"
    r"|UV_|PYENV_|CONDA_|VIRTUAL_ENV)\w*|LANG|TZ|HOME|MAST_VARIANT"
)
"""Variables that take effect before or outside Python code. Each set of their values has its own server."""
_HASH_SEED = str(secrets.randbits(32))
"""A fork keeps its server's hash seed. Sharing one keeps the order of sets from differing between sides."""


class ForkedProcess:
    """A trial's process, with the part of `subprocess.Popen`'s interface that `BackgroundProcess` uses."""

    def __init__(self, connection: socket.socket, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self._connection = connection
        self._buffer = b""
        self._fields: JsonObject = {}
        self._is_disconnected = False
        self.stdin: IO[bytes] | None = stdin
        self.stdout: IO[bytes] | None = stdout

    @property
    def pid(self) -> int:
        return int(self._fields["pid"])

    def poll(self) -> int | None:
        self._receive_fields(0)
        status: int | None = self._fields.get("status", -signal.SIGKILL if self._is_disconnected else None)
        return status

    def wait_for_start(self, launcher: ProcessLauncher) -> bool:
        """Return whether the server forked the process within `launcher.timeout`. Raises `JobCancelled`."""
        deadline = time.monotonic() + launcher.timeout
        while "pid" not in self._fields and not self._is_disconnected and time.monotonic() < deadline:
            if launcher.cancelled.is_set():
                raise JobCancelled
            self._receive_fields(_POLL_SECONDS)
        return "pid" in self._fields

    def _receive_fields(self, timeout: float) -> None:
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if poller.poll(timeout * 1000):
            chunk = b""
            with suppress(OSError):
                chunk = self._connection.recv(4096)
            self._is_disconnected = not chunk
            *lines, self._buffer = (self._buffer + chunk).split(b"\n")
            for line in lines:
                self._fields |= json.loads(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for the process to exit, as `subprocess.Popen` does, and close its streams."""
        while "pid" in self._fields and self.poll() is None:
            self._receive_fields(_POLL_SECONDS)
        self._connection.close()
        for stream in filter(None, (self.stdin, self.stdout)):
            stream.close()


class _ForkServer:
    def __init__(
        self, interpreter: list[str], launcher: ProcessLauncher, trial_variables: set[str], run_id: str
    ) -> None:
        self._run_id = run_id
        environment = {"PYTHONHASHSEED": _HASH_SEED, **launcher.environment, RUN_ID_VARIABLE: run_id}
        settings = {
            "environment": environment,
            "directory": str(launcher.directory.absolute()),
            "trial_variables": sorted(trial_variables),
            "is_hash_seed_added": "PYTHONHASHSEED" not in launcher.environment,
        }
        self._requests, server_end = socket.socketpair()
        with server_end, mark_spawned_processes(run_id):
            self._process = subprocess.Popen(
                [*interpreter, str(_SERVER_SCRIPT)],
                cwd=launcher.directory,
                env=environment,
                stdin=server_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        with suppress(OSError):
            self._send_request(settings, [], launcher.timeout).close()

    def fork_process(self, arguments: list[str], launcher: ProcessLauncher) -> ForkedProcess | None:
        request = {
            "arguments": arguments,
            "environment": dict(launcher.environment),
            "directory": str(launcher.directory.absolute()),
        }
        (child_stdin, stdin), (stdout, child_stdout) = os.pipe(), os.pipe()
        streams = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        try:
            connection = self._send_request(request, [child_stdin, child_stdout], launcher.timeout)
        except OSError:
            for stream in streams:
                stream.close()
            return None
        finally:
            os.close(child_stdin)
            os.close(child_stdout)
        process, is_started = ForkedProcess(connection, *streams), False
        try:
            is_started = process.wait_for_start(launcher)
        finally:
            if not is_started:
                # A process that is forked later reads the end of its input, and exits.
                process.__exit__()
        if not is_started:
            return None
        # The host loads no code of the project before it is sent its first turn.
        mark_process(process.pid, launcher.run_id)
        return process

    def _send_request(self, request: JsonObject, descriptors: list[int], timeout: float) -> socket.socket:
        connection, server_end = socket.socketpair()
        try:
            with server_end:
                socket.send_fds(self._requests, [b"."], [server_end.fileno(), *descriptors])
            connection.settimeout(timeout)
            connection.sendall(json.dumps(request).encode() + b"\n")
        except OSError:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        self._requests.close()
        kill_scope_processes(self._run_id)
        self._process.kill()
        self._process.wait()


class ForkServerPool:
    """The fork servers of one side. Its methods may be called concurrently."""

    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._servers: dict[object, _ForkServer] = {}
        self._lock = Lock()

    def fork_process(
        self,
        interpreter: list[str],
        arguments: list[str],
        launcher: ProcessLauncher,
        shared_environment: Mapping[str, str],
    ) -> ForkedProcess | None:
        """Fork the host with `arguments`, or return None if this trial needs a fresh process.

        `shared_environment` has the variables that are common to all trials. Raises `JobCancelled`.
        """
        environment = launcher.environment
        # On macOS, system libraries are not safe to use after a fork.
        if sys.platform != "linux" or environment.get("PYTHONHASHSEED") == "random":
            return None
        # Blame's copies of one checkout share a server, unless the directory may select the packages.
        is_relocatable = (
            len(interpreter) == 1
            and ("/" not in interpreter[0] or interpreter[0].startswith("/"))
            and "PYTHONPATH" not in environment
        )
        # Each trial has its own MCP launchers, which execute the same interpreter.
        search_path = remove_launchers(environment.get("PATH", os.defpath), environment.get(CONFIG_VARIABLE))
        key = (
            is_relocatable or launcher.directory,
            shutil.which(interpreter[0], path=search_path),
            *interpreter,
            frozenset(item for item in environment.items() if _STARTUP_VARIABLE.fullmatch(item[0])),
        )
        with self._lock:
            if key not in self._servers and len(self._servers) < _MAX_SERVERS:
                trial_variables = {name for name, _ in environment.items() - shared_environment.items()}
                trial_variables.add("MAST_TURN")
                server_launcher = replace(launcher, environment={**environment, "PATH": search_path})
                self._servers[key] = _ForkServer(
                    interpreter, server_launcher, trial_variables, create_run_id(self._job_id)
                )
            server = self._servers.get(key)
        return server.fork_process(arguments, launcher) if server else None

    def close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()
