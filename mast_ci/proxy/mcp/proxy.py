"""The MCP proxy of one trial: its endpoints, the servers behind them, and what it recorded."""

import asyncio
import json
import os
import secrets
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from aiohttp import web

from mast_ci.config.mcp import McpDeclaration, McpServerSettings, get_url_variable
from mast_ci.proxy.capture_result import CaptureResult
from mast_ci.proxy.mcp.entry_points import (
    CONFIG_VARIABLE,
    LAUNCHER_DIRECTORY_NAME,
    InterceptedCommand,
    build_client_config,
    remove_launchers,
    replace_workspace_file,
    write_launchers,
)
from mast_ci.proxy.mcp.http_bridge import HttpBridge
from mast_ci.proxy.mcp.http_forwarder import HttpForwarder
from mast_ci.proxy.mcp.session import McpServerMonitor
from mast_ci.proxy.mcp.stdio import MessageReceiver, ProcessMarker, ServerCommand, StdioServer
from mast_ci.proxy.mcp.tool_calls import McpToolInterceptor
from mast_ci.proxy.server import LOOPBACK_HOST, MAX_BODY_BYTES, CaptureServer, SizeLimiter
from mast_ci.traces.redaction.redactor import Redactor

_RELAY_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("relay.py")))


@dataclass(frozen=True)
class McpSpec:
    """The inputs of one trial's MCP proxy."""

    declaration: McpDeclaration
    project_directory: Path
    workspace: Path | None
    private_directory: Path
    """A new directory for the proxy's files, which is deleted with the trial."""
    environment: Mapping[str, str]
    """The variables of the servers. Unlike the agent's, they do not route model calls into the trace."""
    mark_processes: ProcessMarker


@dataclass
class _DeclaredServer:
    settings: McpServerSettings
    monitor: McpServerMonitor
    is_connected: bool = False


class McpProxy:
    """Its handlers run on the loop of `server`, and its public methods on the trial's thread."""

    def __init__(
        self,
        spec: McpSpec,
        server: CaptureServer,
        interceptor: McpToolInterceptor,
        timeout: float,
        terminate_agent: Event,
        redactor: Redactor,
    ) -> None:
        self._spec = spec
        self._server = server
        self._interceptor = interceptor
        self._servers = [
            _DeclaredServer(
                settings,
                McpServerMonitor(name, settings.timeout, timeout, terminate_agent, redactor),
            )
            for name, settings in spec.declaration.servers.items()
        ]
        self._endpoints = {
            str(index): self._create_endpoint(entry) for index, entry in enumerate(self._servers)
        }
        self._processes: list[StdioServer] = []
        self._relay_tasks: set[asyncio.Task[Any]] = set()
        self._relay_secret = secrets.token_hex(16)
        self._config_file = spec.private_directory / "mcp.json"

    @contextmanager
    def serve_agent(self, agent_environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
        """Yield the variables that route the agent through the proxy. On exit, stop every server process."""
        with ExitStack() as stack:
            (directory := self._spec.private_directory).mkdir()
            listener = self._server.run_coroutine(
                asyncio.start_server(self._handle_relay, LOOPBACK_HOST, 0, limit=MAX_BODY_BYTES)
            )
            stack.callback(lambda: self._server.run_coroutine(self._stop_servers(listener)))
            run_url = stack.enter_context(self._server.serve_run(self._handle_request))
            urls = {entry.monitor.name: f"{run_url}/{index}" for index, entry in enumerate(self._servers)}
            relay_prefix = [*_RELAY_COMMAND, str(listener.sockets[0].getsockname()[1]), self._relay_secret]
            relay_commands, intercepted = {}, []
            for index, entry in enumerate(self._servers):
                if command := entry.settings.command:
                    relay_commands[entry.monitor.name] = [*relay_prefix, str(index), "config"]
                    intercepted.append(
                        InterceptedCommand(_split_command(command), [*relay_prefix, str(index), "path"])
                    )
            launcher_directory = directory / LAUNCHER_DIRECTORY_NAME
            write_launchers(launcher_directory, intercepted, self._spec.project_directory)
            config = build_client_config(self._spec.declaration, urls, relay_commands)
            self._config_file.write_text(config)
            if self._spec.workspace and (file := self._spec.declaration.file):
                stack.enter_context(
                    replace_workspace_file(self._spec.workspace, file, config, directory / "original")
                )
            yield {
                **{get_url_variable(name): url for name, url in urls.items()},
                CONFIG_VARIABLE: str(self._config_file),
                "PATH": os.pathsep.join([str(launcher_directory), agent_environment.get("PATH", os.defpath)]),
            }

    def update_result(self, result: CaptureResult) -> None:
        """Add the recorded calls and the servers' failures to `result`."""
        interceptor = self._interceptor
        result.mcp_calls = interceptor.calls
        result.mcp_tools = {name: tool.get("inputSchema") for (_, name), tool in interceptor.tools.items()}
        result.mcp_handled_names = interceptor.list_handled_names()
        denied_tools = [(call.aliases or [call.name])[0] for call in interceptor.calls if call.is_denied]
        result.denied_tools = list(dict.fromkeys([*result.denied_tools, *denied_tools]))
        problems = [*(entry.monitor.problem for entry in self._servers), interceptor.problem]
        if problem := next(filter(None, problems), None):
            result.error, result.outage = problem, None
        for entry in self._servers:
            result.notes += [] if problem else dict.fromkeys(entry.monitor.notes)
            if not (entry.is_connected or result.error):
                result.notes.append(
                    f"The agent did not connect to the MCP server `{entry.monitor.name}` through the proxy. "
                    f"Make it use ${get_url_variable(entry.monitor.name)}, ${CONFIG_VARIABLE} "
                    "or exactly the declared command."
                )

    def _create_endpoint(self, entry: _DeclaredServer) -> HttpBridge | HttpForwarder:
        if url := entry.settings.url:
            return HttpForwarder(
                url,
                entry.settings.headers,
                self._server.client,
                self._spec.environment,
                entry.monitor,
                self._interceptor,
            )
        return HttpBridge(partial(self._start_process, entry, self._build_command(entry.settings)))

    async def _handle_request(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        index = path.partition("?")[0].rstrip("/")
        if index not in self._endpoints:
            return web.Response(
                status=404, text="No MCP server has this URL. Use the variable's value unchanged."
            )
        self._servers[int(index)].is_connected = True
        return await self._endpoints[index].handle_request(request, await SizeLimiter().read_body(request))

    def _handle_relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.ensure_future(self._relay_messages(reader, writer))
        self._relay_tasks.add(task)
        task.add_done_callback(lambda _: writer.close())

    async def _relay_messages(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Connect one relay process to a new server process, until either exits."""
        secret = self._relay_secret.encode()
        if not secrets.compare_digest(await reader.readexactly(len(secret)), secret):
            return
        handshake = json.loads(await reader.readline())
        entry = self._servers[handshake["server"]]
        entry.is_connected = True
        command = self._build_command(entry.settings, handshake if handshake["source"] == "path" else None)

        def deliver_line(line: bytes, _: Any) -> None:
            if not writer.is_closing():
                writer.write(line + b"\n")

        process = self._start_process(entry, command, deliver_line)
        process.finished.add_done_callback(lambda _: writer.close())
        with suppress(ConnectionError, ValueError):
            while line := await reader.readline():
                await process.send_data(line.removesuffix(b"\n"))
        await process.stop()

    def _build_command(
        self, settings: McpServerSettings, client: Mapping[str, Any] | None = None
    ) -> ServerCommand:
        """Return a server's command. An intercepted one keeps its `client`'s directory and variables."""
        spec, command = self._spec, settings.command or []
        # A client starts the servers of an `mcpServers` file in its own directory.
        directory = (spec.declaration.file and spec.workspace) or spec.project_directory
        server = ServerCommand([], directory, {**spec.environment, **settings.env})
        if client:
            trial_variables = {
                name: value for name, value in spec.environment.items() if name.startswith("MAST_")
            }
            environment = {**settings.env, **client["environment"], **trial_variables}
            environment["PATH"] = remove_launchers(
                environment.get("PATH", os.defpath), str(self._config_file)
            )
            server = ServerCommand([], Path(client["directory"]), environment)
        if settings.cwd:
            server = replace(server, directory=spec.project_directory / settings.cwd)
        if isinstance(command, str):
            return replace(server, arguments=["/bin/sh", "-c", command])
        arguments = [
            _locate_project_file(argument, server.directory, spec.project_directory) for argument in command
        ]
        return replace(server, arguments=arguments)

    def _start_process(
        self, entry: _DeclaredServer, command: ServerCommand, deliver: MessageReceiver
    ) -> StdioServer:
        self._processes.append(
            process := StdioServer(
                command, entry.monitor, self._interceptor, deliver, self._spec.mark_processes
            )
        )
        return process

    async def _stop_servers(self, listener: asyncio.Server) -> None:
        listener.close()
        for task in self._relay_tasks:
            task.cancel()
        await asyncio.gather(*self._relay_tasks, return_exceptions=True)
        await asyncio.gather(*(process.stop() for process in self._processes))
        for endpoint in self._endpoints.values():
            if isinstance(endpoint, HttpForwarder):
                endpoint.close()


def _split_command(command: str | list[str]) -> list[str]:
    if isinstance(command, list):
        return command
    try:
        return shlex.split(command) or ["/bin/sh"]
    except ValueError:
        return ["/bin/sh", "-c", command]


def _locate_project_file(argument: str, directory: Path, project_directory: Path) -> str:
    """Return the absolute path of `argument` if it is a file of the project that `directory` lacks."""
    file = project_directory / argument
    # Path.is_file raises on a name that is too long.
    is_elsewhere = os.path.isfile(file) and not os.path.exists(directory / argument)  # noqa: PTH110, PTH113
    return str(file) if is_elsewhere else argument
