"""Runs an MCP server that uses stdio, and filters its messages."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mast_ci.files import MIB
from mast_ci.json_values import JsonObject, get_nested
from mast_ci.proxy.mcp.session import (
    McpServerMonitor,
    McpSession,
    decode_payload,
    encode_payload,
    get_id_key,
)
from mast_ci.proxy.mcp.tool_calls import McpToolInterceptor
from mast_ci.proxy.server import MAX_BODY_BYTES

_GRACE_SECONDS = 1.0
_MAX_LOG_BYTES = 64 * 1024
_QUOTED_LOG_LINES = 5

type MessageReceiver = Callable[[bytes, Any], None]
"""Takes one line for the client and its JSON value."""
type ProcessMarker = Callable[[], AbstractContextManager[None]]
"""Returns a context in which new processes, and their descendants, are marked for the trial's cleanup."""


@dataclass(frozen=True)
class ServerCommand:
    arguments: list[str]
    directory: Path
    environment: Mapping[str, str]


class StdioServer:
    """One server process. `deliver` receives its messages, and the proxy's own responses."""

    def __init__(
        self,
        command: ServerCommand,
        monitor: McpServerMonitor,
        interceptor: McpToolInterceptor,
        deliver: MessageReceiver,
        mark_processes: ProcessMarker,
    ) -> None:
        self.session = McpSession(monitor, interceptor)
        self._monitor = monitor
        self._deliver = deliver
        self._process: asyncio.subprocess.Process | None = None
        self._started = asyncio.Event()
        self._own_requests: dict[str, asyncio.Future[JsonObject]] = {}
        self._log = bytearray()
        self._is_stopping = False
        self.finished = asyncio.ensure_future(self._run_process(command, mark_processes))
        """Completes when the process has exited, or could not start."""

    async def send_data(self, data: bytes) -> None:
        """Process one message or batch from the client, which contains no line break."""
        forwarded, response = await self.session.filter_client_data(data, self._send_request)
        if response:
            self._deliver(encode_payload(response), response)
        if forwarded is not None:
            await self._write_line(forwarded)

    async def stop(self) -> None:
        """Close the server's stdin, then send SIGTERM and SIGKILL, each after a grace period."""
        self._is_stopping = True
        await self._started.wait()
        if self._process and self._process.stdin:
            self._process.stdin.close()
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            await asyncio.wait([self.finished], timeout=_GRACE_SECONDS)
            if not self.finished.done():
                self._signal_group(signal_number)
        # A detached descendant may keep the pipes open.
        await asyncio.wait([self.finished], timeout=_GRACE_SECONDS)
        self.finished.cancel()

    async def _write_line(self, data: bytes) -> None:
        await self._started.wait()
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            with suppress(ConnectionError):
                self._process.stdin.write(data + b"\n")
                await self._process.stdin.drain()

    async def _send_request(self, request: JsonObject) -> JsonObject:
        response = self._own_requests[get_id_key(request["id"])] = asyncio.Future[JsonObject]()
        await self._write_line(encode_payload(request))
        awaited: list[asyncio.Future[Any]] = [response, self.finished]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        return response.result() if response.done() else {}

    async def _run_process(self, command: ServerCommand, mark_processes: ProcessMarker) -> None:
        try:
            spawn = asyncio.create_subprocess_exec(
                *command.arguments,
                cwd=command.directory,
                env=command.environment,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                start_new_session=True,
                limit=MAX_BODY_BYTES,
            )
            # An eager task forks before it first suspends, so the marker's lock is not held across an await.
            with mark_processes():
                spawning = asyncio.create_task(spawn, eager_start=True)
            process = self._process = await spawning
        except (OSError, ValueError) as error:
            self._monitor.report_failure(f"could not start: {error}", "Install it, or fix its `command`.")
            return
        finally:
            self._started.set()
        assert process.stdout and process.stderr
        try:
            await asyncio.gather(
                self._read_messages(process.stdout),
                self._read_log(process.stderr),
                self._wait_for_exit(process),
            )
            self._report_exit(process.returncode or 0)
        finally:
            self.session.close()

    async def _wait_for_exit(self, process: asyncio.subprocess.Process) -> None:
        await process.wait()
        # A child of the server would otherwise keep the pipes open.
        self._signal_group(signal.SIGKILL)

    async def _read_messages(self, stdout: asyncio.StreamReader) -> None:
        while True:
            try:
                line = await stdout.readline()
            except ValueError:
                self._monitor.report_failure(f"sent a message above the limit of {MAX_BODY_BYTES // MIB} MiB")
                self._signal_group(signal.SIGKILL)
                continue
            if not line:
                return
            payload = decode_payload(line)
            own_request = get_id_key(get_nested(payload, "id"))
            if own_request in self._own_requests:
                self._own_requests.pop(own_request).set_result(payload)
            elif replacement := self.session.filter_server_payload(payload):
                self._deliver(encode_payload(replacement), replacement)
            else:
                self._deliver(line.removesuffix(b"\n"), payload)

    async def _read_log(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(_MAX_LOG_BYTES):
            self._log += chunk
            del self._log[:-_MAX_LOG_BYTES]

    def _report_exit(self, status: int) -> None:
        pending_request = self.session.describe_pending_request()
        is_starting = not self.session.has_result
        if self._is_stopping or not (status or pending_request):
            return
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        phase = " at startup" if is_starting else f" during {pending_request}" if pending_request else ""
        log = self._monitor.redactor.redact_text(self._log.decode(errors="replace"))
        quoted_log = " ".join(" ".join(log.strip().splitlines()[-_QUOTED_LOG_LINES:]).split())[-600:]
        self._monitor.report_failure(
            f"{ending}{phase}: {quoted_log or 'it wrote nothing to stderr'}", is_starting=is_starting
        )

    def _signal_group(self, signal_number: signal.Signals) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal_number)
