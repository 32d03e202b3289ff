"""Agents that are HTTP services: already running (`agent.url`) or started for each trial (`agent.start`)."""

import asyncio
import json
import re
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import ClientConnectorError, ClientError, ClientSession

from mast_ci.agents.conversation import (
    TIMED_OUT,
    AgentResponse,
    ConversationError,
    ConversationTurn,
    build_conversation_trace,
    merge_traces,
)
from mast_ci.agents.diagnosis import (
    describe_exit,
    detect_provider_problem,
    diagnose_start_failure,
    extract_error_message,
)
from mast_ci.agents.ports import (
    PROBE_SECONDS,
    is_port_in_use,
    reserve_port,
    substitute_command_port,
    substitute_port,
)
from mast_ci.agents.process import (
    CANNOT_START_STATUS,
    BackgroundProcess,
    JobCancelled,
    ProcessLauncher,
    ProcessResult,
)
from mast_ci.agents.service_replies import ServiceReply, parse_service_reply
from mast_ci.config.agent import PORT_PLACEHOLDER, AgentSettings
from mast_ci.errors import MastError
from mast_ci.files import MIB
from mast_ci.json_values import JsonObject, get_nested, map_strings
from mast_ci.parsing.field_types import check_url
from mast_ci.proxy.http_client import (
    create_client_session,
    describe_connection_error,
    get_host,
    get_web_proxy,
)
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.model import Trace
from mast_ci.traces.reading import read_traces

_CHAT_PATH = "/chat/completions"
_DEFAULT_BODY = {"input": "{input}", "messages": "{messages}", "session": "{session}"}
_CHAT_BODY = {"model": "default", "messages": "{messages}"}
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\{(input|session)\}")

MAX_REPLY_BYTES = 64 * MIB
_POLL_SECONDS = 0.05
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)

_SERVICE_SUBJECT = "The service"
_STARTING_STATUSES = (502, 503)
_EXIT_WAIT_SECONDS = 0.5


@dataclass(frozen=True)
class ServiceRequest:
    url: str
    headers: dict[str, str]
    body: JsonObject


def build_service_request(
    agent: AgentSettings, messages: list[JsonObject], session_id: str, variables: Mapping[str, str]
) -> ServiceRequest:
    """Build the request for the last of `messages`. Raises `MastError` for an invalid setting."""
    turn_values = {"input": messages[-1]["content"], "session": session_id}

    def resolve_placeholder(match: re.Match[str]) -> str:
        if match[1] and not variables.get(match[1]):
            raise MastError(f"The agent's settings use ${{{match[1]}}}, which is not set", "Set it.")
        return str(variables[match[1]] if match[1] else turn_values[match[2]])

    def expand_placeholders(text: str) -> str:
        # A single pass, so that placeholders in the user's message are not expanded.
        return _PLACEHOLDER.sub(resolve_placeholder, text)

    try:
        address, separator, query = check_url(expand_placeholders(agent.url or "")).partition("?")
    except ValueError as error:
        raise MastError(f"agent.url: {error}") from error
    if address.rstrip("/").endswith("/v1"):
        address = address.rstrip("/") + _CHAT_PATH
    body = _CHAT_BODY | (agent.body or {}) if address.endswith(_CHAT_PATH) else agent.body or _DEFAULT_BODY
    headers = {name: expand_placeholders(value).strip() for name, value in agent.headers.items()}
    expanded_body = map_strings(
        body, lambda text: messages if text == "{messages}" else expand_placeholders(text)
    )
    return ServiceRequest(address + separator + query, headers, expanded_body)


class ServiceAgent:
    """Sends one POST request for each turn to a running service."""

    def __init__(self, agent: AgentSettings, name: str = "") -> None:
        """`name` replaces the address in messages, so that trials on different ports report one cause."""
        self._agent = agent
        self._name = name
        self._session_id = uuid.uuid4().hex
        self._loop = asyncio.Runner()
        self._client: ClientSession | None = None

    def start(self, launcher: ProcessLauncher) -> None:
        pass

    def send_message(self, messages: list[JsonObject], launcher: ProcessLauncher) -> AgentResponse:
        request = build_service_request(self._agent, messages, self._session_id, launcher.environment)
        reply = self._loop.run(self._post_with_timeout(request, launcher))
        if reply is None:
            return AgentResponse(process_result=TIMED_OUT)
        response = AgentResponse(reply.answer, tokens=reply.tokens)
        if reply.trace:
            response.trace = self._read_trace(reply.trace, launcher)
        if response.trace and len(messages) == 1:
            # Unlike a command's trace, a service's is always enclosed by the user message and the answer.
            return replace(
                response,
                trace=build_conversation_trace([ConversationTurn(messages[0]["content"], response)]),
            )
        return response

    def stop(self) -> None:
        if self._client:
            self._loop.run(self._client.close())
        self._loop.close()

    async def _post_with_timeout(
        self, request: ServiceRequest, launcher: ProcessLauncher
    ) -> ServiceReply | None:
        # The event loop is idle between turns, so a kept-alive connection could be closed unnoticed.
        self._client = self._client or create_client_session(cookies=True, keep_alive=False)
        deadline = time.monotonic() + launcher.timeout
        post_task = asyncio.ensure_future(self._post_request(self._client, request, launcher))
        while not (await asyncio.wait([post_task], timeout=_POLL_SECONDS))[0]:
            if (
                launcher.cancelled.is_set()
                or launcher.budget_exceeded.is_set()
                or time.monotonic() > deadline
            ):
                post_task.cancel()
                if launcher.cancelled.is_set():
                    raise JobCancelled
                return None
        return post_task.result()

    async def _post_request(
        self, client: ClientSession, request: ServiceRequest, launcher: ProcessLauncher
    ) -> ServiceReply:
        proxy, body = get_web_proxy(request.url, launcher.environment), bytearray()
        service = self._name or f"The service at {get_host(request.url)}"
        try:
            async with client.post(
                request.url, json=request.body, headers=request.headers, proxy=proxy, allow_redirects=False
            ) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise MastError(
                            f"{service} sent more than {MAX_REPLY_BYTES // MIB} MiB",
                            "Reduce its response size.",
                        )
        except ValueError as error:
            raise MastError(
                f"{service} has an invalid URL or header", "Check `url` and `headers`."
            ) from error
        except (ClientError, OSError) as error:
            is_unreachable = isinstance(error, ClientConnectorError)
            hint = "Start it with `agent.start`, or before the run." if is_unreachable else ""
            cause = f"{service} did not respond ({describe_connection_error(error)})."
            raise ConversationError(TrialProblem("error", cause, is_transient=True, hint=hint)) from error
        text = body.decode(errors="replace")
        if response.status >= 300:
            raise ConversationError(_diagnose_http_error(service, response.status, text))
        reply = parse_service_reply(text, response.content_type, self._agent.answer)
        if reply.error:
            cause = f"{service} returned an error and no answer: {extract_error_message(reply.error)}"
            raise ConversationError(
                detect_provider_problem(ProcessResult(1, stderr=reply.error)) or TrialProblem("failed", cause)
            )
        return reply

    def _read_trace(self, data: object, launcher: ProcessLauncher) -> Trace:
        if get_nested(data, "steps") == []:
            # A turn that only asks a question has no steps.
            return Trace()
        file = Path(launcher.environment["MAST_TRACE"])
        file.write_text(data if isinstance(data, str) else json.dumps(data), "utf-8", "replace")
        try:
            return merge_traces(read_traces(file, self._agent.trace_format))
        except MastError as error:
            raise MastError(f"The `trace` in the service's reply {error.cause}", error.remedy) from error


def _diagnose_http_error(service: str, status: int, text: str) -> TrialProblem:
    cause = f"{service} returned status {status}: {extract_error_message(text)}".removesuffix(": ")
    if status in _TRANSIENT_STATUSES:
        return TrialProblem("error", cause, is_transient=True)
    if status < 500:
        return TrialProblem("error", cause, hint="Check the agent's `url`, `headers` and `body`.")
    return detect_provider_problem(ProcessResult(1, stderr=text)) or TrialProblem("failed", cause)


class ManagedServiceAgent:
    """Starts the service for one trial on a reserved port, and stops it afterwards."""

    _process: BackgroundProcess
    _service: ServiceAgent

    def __init__(self, agent: AgentSettings, in_container: bool) -> None:
        self._agent = agent
        self._in_container = in_container
        self._exit_stack = ExitStack()

    def start(self, launcher: ProcessLauncher) -> None:
        url, command = self._agent.url or "", self._agent.start or ""
        fixed_port = 0 if PORT_PLACEHOLDER.search(url) else urlsplit(url).port or 80
        port = self._exit_stack.enter_context(reserve_port(launcher.cancelled, fixed_port))
        url = substitute_port(url, port)
        host = urlsplit(url).hostname or ""
        if is_port_in_use(host, port):
            hint = "Stop it, or write {port} in `url` and `start`."
            raise MastError(f"Port {port} is already in use by another program", hint)
        variables = {name: substitute_port(launcher.environment[name], port) for name in self._agent.env} | {
            "PORT": str(port)
        }
        launcher = replace(
            launcher, environment={"PYTHONUNBUFFERED": "1", **launcher.environment, **variables}
        )
        try:
            self._process = BackgroundProcess(launcher, substitute_command_port(command, port))
        except (OSError, ValueError) as error:
            raise ConversationError(
                self._diagnose_start_failure(ProcessResult(CANNOT_START_STATUS, stderr=str(error)), launcher)
            ) from error
        self._exit_stack.callback(self._process.stop, immediately=True)
        if process_result := self._process.wait_until(
            lambda: _is_service_ready(host, port), launcher.timeout
        ):
            raise ConversationError(self._diagnose_start_failure(process_result, launcher))
        self._service = ServiceAgent(self._agent.model_copy(update={"url": url}), _SERVICE_SUBJECT)
        self._exit_stack.callback(self._service.stop)

    def send_message(self, messages: list[JsonObject], launcher: ProcessLauncher) -> AgentResponse:
        try:
            return self._service.send_message(messages, launcher)
        except ConversationError as error:
            exit_result = self._process.wait_until(lambda: False, _EXIT_WAIT_SECONDS)
            if exit_result and not exit_result.timed_out:
                return AgentResponse(
                    process_result=exit_result,
                    problem=TrialProblem("failed", describe_exit(_SERVICE_SUBJECT, exit_result)),
                )
            if error.problem.outcome == "error" or "Traceback" not in self._process.log:
                raise
            # A web framework returns "Internal Server Error" and writes the cause only to its log.
            log_result = ProcessResult(1, stderr=self._process.log)
            cause = f"{error.problem.cause.rstrip('.')}. Log: {extract_error_message(log_result.stderr)}"
            raise ConversationError(
                detect_provider_problem(log_result) or TrialProblem("failed", cause)
            ) from error

    def stop(self) -> None:
        self._exit_stack.close()

    def _diagnose_start_failure(
        self, process_result: ProcessResult, launcher: ProcessLauncher
    ) -> TrialProblem:
        return diagnose_start_failure(_SERVICE_SUBJECT, process_result, launcher.timeout, self._in_container)


def _is_service_ready(host: str, port: int) -> bool:
    """Return whether the service responds to HTTP. A container's port is open before its service is."""
    with closing(HTTPConnection(host, port, timeout=PROBE_SECONDS)) as connection:
        try:
            connection.request("GET", "/")
            return connection.getresponse().status not in _STARTING_STATUSES
        except OSError, HTTPException:
            return False
