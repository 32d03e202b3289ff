"""Inspects the JSON-RPC messages of one MCP connection, independently of its transport.

Only `tools/call` requests and their responses are ever changed. The protocol revisions up to 2025-11-25, with
sessions and server requests, and 2026-07-28, with `input_required` results, share this code.
"""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_list, to_text
from mast_ci.proxy.mcp.tool_calls import ActiveCall, McpToolInterceptor
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.redaction.redactor import Redactor

INTERNAL_ERROR_CODE = -32603
SUBSCRIPTION_METHOD = "subscriptions/listen"
"""A request that stays open by design."""

_PARSE_ERROR_CODE = -32700
_DISCOVERY_METHOD = "server/discover"
"""A probe that a server of an earlier revision may ignore."""
_PROTOCOL_META_PREFIX = "io.modelcontextprotocol/"
_MAX_LIST_PAGES = 100

type RequestSender = Callable[[JsonObject], Awaitable[JsonObject]]
"""Sends a request of the proxy's own to the server, and returns the response."""


def decode_payload(data: bytes) -> Any:
    """Return the JSON value of `data`, or None if it is not JSON."""
    try:
        return json.loads(data.decode("utf-8-sig", errors="replace"))
    except ValueError, RecursionError:
        return None


def encode_payload(payload: Any) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()


def build_error_response(request_id: Any, code: int, message: str) -> JsonObject:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": f"mast-ci: {message}"}}


def get_id_key(message_id: Any) -> str:
    """Return a hashable key for the JSON-RPC id `message_id`, in which `1` differs from `"1"`."""
    return repr(message_id)


def is_request(message: JsonObject) -> bool:
    return "method" in message and "id" in message


@dataclass
class McpServerMonitor:
    """Collects the failures of one declared server during a trial."""

    name: str
    request_timeout: float | None
    trial_timeout: float
    terminate_agent: Event
    redactor: Redactor
    has_responded: bool = False
    failure: TrialProblem | None = None
    start_failure: TrialProblem | None = None
    """It counts unless a later connection succeeds, since clients restart a server that exits on a probe."""
    notes: list[str] = field(default_factory=list)

    @property
    def subject(self) -> str:
        return f"The MCP server `{self.name}`"

    @property
    def problem(self) -> TrialProblem | None:
        return self.failure or (None if self.has_responded else self.start_failure)

    def report_failure(self, description: str, hint: str = "", *, is_starting: bool = False) -> None:
        """Record that the server `description`, and end the trial unless the server `is_starting`."""
        problem = TrialProblem("error", f"{self.subject} {description}", hint=hint)
        if is_starting:
            self.start_failure = self.start_failure or problem
        else:
            self.failure = self.failure or problem
            self.terminate_agent.set()


@dataclass
class _PendingRequest:
    method: str
    call: ActiveCall | None
    start_time: float = field(default_factory=time.monotonic)
    timer: asyncio.TimerHandle | None = None

    @property
    def description(self) -> str:
        return f"the call of `{self.call.record.name}`" if self.call else f"`{self.method}`"


class McpSession:
    """Tracks the requests of one connection, whose ids are unique within it."""

    def __init__(self, monitor: McpServerMonitor, interceptor: McpToolInterceptor) -> None:
        self.has_result = False
        """Whether the server has answered a request successfully."""
        self._monitor = monitor
        self._interceptor = interceptor
        self._pending: dict[str, _PendingRequest] = {}
        self._server_requests: set[str] = set()

    def describe_pending_request(self) -> str | None:
        requests = sorted(self._pending.values(), key=lambda request: not request.call)
        return requests[0].description if requests else None

    async def filter_client_data(self, data: bytes, send_request: RequestSender) -> tuple[bytes | None, Any]:
        """Return the part of `data` to forward, if any, and the proxy's response to the rest, if any."""
        payload = decode_payload(data)
        if payload is None and b"tools" in data:
            # The server's parser may accept a call that could not be checked.
            return None, build_error_response(None, _PARSE_ERROR_CODE, "the request is not valid JSON.")
        forwarded, responses = [], []
        for message in to_list(payload):
            member = (
                await self._inspect_client_message(message, send_request)
                if isinstance(message, dict)
                else None
            )
            if member is None:
                forwarded.append(message)
            elif "id" in message:
                responses.append({"jsonrpc": "2.0", "id": message["id"], **member})
        if len(forwarded) == len(to_list(payload)):
            return data, None
        response = (responses if isinstance(payload, list) else responses[0]) if responses else None
        return encode_payload(forwarded) if forwarded else None, response

    def filter_server_payload(self, payload: Any) -> Any:
        """Return the replacement of the message or batch `payload`, or None if it is forwarded unchanged."""
        messages = filter_objects(to_list(payload))
        replacements = [self._inspect_server_message(message) for message in messages]
        if not any(replacements):
            return None
        messages = [new or old for new, old in zip(replacements, messages, strict=True)]
        return messages if isinstance(payload, list) else messages[0]

    def abandon_request(self, request_id: Any) -> None:
        """Stop waiting for a response to `request_id`, because the client cancelled it or disconnected."""
        if request := self._pop_request(get_id_key(request_id)):
            self._report_unanswered(request)

    def reject_request(self, request_id: Any, reason: str) -> None:
        """Record that the transport failed `request_id` for `reason`, with no JSON-RPC response."""
        if (request := self._pop_request(get_id_key(request_id))) and request.call:
            request.call.record.result, request.call.record.failed = f"Error: {reason}", True

    def close(self) -> None:
        for key in list(self._pending):
            if request := self._pop_request(key):
                self._report_unanswered(request)

    async def _inspect_client_message(
        self, message: JsonObject, send_request: RequestSender
    ) -> JsonObject | None:
        """Return the `result` or `error` member of the proxy's response, or None to forward `message`."""
        method, params, call = to_text(message.get("method")), message.get("params"), None
        if not method:
            self._server_requests.discard(get_id_key(message.get("id")))
        elif method == "notifications/cancelled":
            self.abandon_request(get_nested(params, "requestId"))
        elif method == "tools/call" and isinstance(params, dict):
            call = self._interceptor.start_call(self._monitor.name, params)
            if call.may_replace_result:
                await self._load_tool_definition(call.record.name, params, send_request)
            if member := self._interceptor.build_local_response(call):
                return member
        elif method in ("tasks/get", "tasks/result"):
            call = self._interceptor.task_calls.get(
                (self._monitor.name, to_text(get_nested(params, "taskId")))
            )
        if is_request(message) and method != SUBSCRIPTION_METHOD:
            self._add_request(get_id_key(message["id"]), _PendingRequest(method, call))
        return None

    async def _load_tool_definition(self, name: str, params: JsonObject, send_request: RequestSender) -> None:
        """List the server's tools if the client has not, since it validates a result after receiving it."""
        meta = params.get("_meta")
        protocol_meta = {
            key: value
            for key, value in (meta if isinstance(meta, dict) else {}).items()
            if key.startswith(_PROTOCOL_META_PREFIX)
        }
        list_params: JsonObject = {"_meta": protocol_meta} if protocol_meta else {}
        for _ in range(_MAX_LIST_PAGES):
            if (self._monitor.name, name) in self._interceptor.tools:
                return
            request_id = f"mast-ci-{secrets.token_hex(8)}"
            self._add_request(get_id_key(request_id), _PendingRequest("tools/list", None))
            response = await send_request(
                {"jsonrpc": "2.0", "id": request_id, "method": "tools/list", "params": list_params}
            )
            self._inspect_server_message({**response, "id": request_id})
            if not (cursor := get_nested(response, "result", "nextCursor")):
                return
            list_params = {**list_params, "cursor": cursor}

    def _inspect_server_message(self, message: JsonObject) -> JsonObject | None:
        key, result = get_id_key(message.get("id")), message.get("result")
        if is_request(message):
            self._server_requests.add(key)
        if "method" in message or not (request := self._pop_request(key)):
            return None
        if "result" in message:
            self.has_result = self._monitor.has_responded = True
        if request.method == "tools/list":
            self._interceptor.register_tools(self._monitor.name, result)
        if not (call := request.call):
            return None
        if request.method == "tasks/get":
            return self._inspect_task_status(call, message)
        if get_nested(result, "resultType") == "input_required":
            self._interceptor.suspend_call(call)
        elif task_id := get_nested(result, "task", "taskId") or get_nested(result, "taskId"):
            self._interceptor.task_calls[self._monitor.name, to_text(task_id)] = call
        elif member := self._interceptor.finish_call(call, message):
            return {"jsonrpc": "2.0", "id": message.get("id"), **member}
        return None

    def _inspect_task_status(self, call: ActiveCall, message: JsonObject) -> JsonObject | None:
        """Finish `call` if the `tasks/get` response `message` embeds the task's result or error."""
        task = message.get("result")
        if not isinstance(task, dict) or not task.keys() & {"result", "error"}:
            return None
        if not (member := self._interceptor.finish_call(call, task)):
            return None
        status = {key: value for key, value in task.items() if key not in ("result", "error")}
        return {
            **message,
            "result": status | member | {"status": "failed" if "error" in member else "completed"},
        }

    def _add_request(self, key: str, request: _PendingRequest) -> None:
        self._pop_request(key)
        self._pending[key] = request
        if (timeout := self._monitor.request_timeout) and request.method != _DISCOVERY_METHOD:
            request.timer = asyncio.get_running_loop().call_later(
                timeout, self._report_hang, request, timeout
            )

    def _pop_request(self, key: str) -> _PendingRequest | None:
        request = self._pending.pop(key, None)
        if request and request.timer:
            request.timer.cancel()
        return request

    def _report_unanswered(self, request: _PendingRequest) -> None:
        seconds = time.monotonic() - request.start_time
        if seconds > self._monitor.trial_timeout / 2:
            self._report_hang(request, round(seconds, 1))
        elif request.call:
            self._monitor.notes.append(f"{self._monitor.subject} did not respond to {request.description}.")

    def _report_hang(self, request: _PendingRequest, seconds: float) -> None:
        # A server that waits for the client's sampling or elicitation response is not at fault.
        if not self._server_requests:
            self._monitor.report_failure(
                f"did not respond to {request.description} within {seconds:g} s",
                "Fix the server, stub the tool, or raise `timeout`.",
                is_starting=request.method == _DISCOVERY_METHOD,
            )
