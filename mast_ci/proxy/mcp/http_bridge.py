"""Serves an MCP server that uses stdio over streamable HTTP."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_list
from mast_ci.providers.sse import SSE_CONTENT_TYPE
from mast_ci.proxy.mcp.session import (
    INTERNAL_ERROR_CODE,
    SUBSCRIPTION_METHOD,
    build_error_response,
    decode_payload,
    encode_payload,
    get_id_key,
    is_request,
)
from mast_ci.proxy.mcp.stdio import MessageReceiver, StdioServer

SESSION_HEADER = "Mcp-Session-Id"
JSON_CONTENT_TYPE = "application/json"

_SUBSCRIPTION_META_KEY = "io.modelcontextprotocol/subscriptionId"

type _Stream = asyncio.Queue[JsonObject]


@dataclass
class _OpenRequest:
    message: JsonObject
    """The request as the client sent it."""
    stream: _Stream
    server_id: Any
    """The id that the server sees. It differs if two clients without a session use one id at once."""


@dataclass
class _Channel:
    """Routes the messages of one server process to the HTTP responses that are open."""

    server: StdioServer = field(init=False)
    requests: dict[str, _OpenRequest] = field(default_factory=dict)
    standalone_stream: _Stream = field(default_factory=asyncio.Queue)
    """The messages for the session's GET request."""
    abandoned_keys: set[str] = field(default_factory=set)

    def open_request(self, message: JsonObject, stream: _Stream) -> _OpenRequest:
        key = get_id_key(message["id"])
        is_taken = key in self.requests or key in self.abandoned_keys
        request = _OpenRequest(message, stream, secrets.token_hex(8) if is_taken else message["id"])
        self.requests[get_id_key(request.server_id)] = request
        return request

    def route_payload(self, _: bytes, payload: Any) -> None:
        for message in filter_objects(to_list(payload)):
            if "method" in message:
                self._route_server_message(message)
            elif request := self.requests.pop(get_id_key(message.get("id")), None):
                request.stream.put_nowait({**message, "id": request.message["id"]})

    def fail_open_requests(self, _: object = None) -> None:
        for request in list(self.requests.values()):
            response = build_error_response(request.server_id, INTERNAL_ERROR_CODE, "the MCP server exited.")
            self.route_payload(b"", response)

    def _route_server_message(self, message: JsonObject) -> None:
        """Choose a stream for a notification or server request, since stdio does not name its request."""
        subscription_id = get_nested(message, "params", "_meta", _SUBSCRIPTION_META_KEY)
        if subscription := self.requests.get(get_id_key(subscription_id)):
            message["params"]["_meta"][_SUBSCRIPTION_META_KEY] = subscription.message["id"]
            subscription.stream.put_nowait(message)
            return
        token = get_nested(message, "params", "progressToken")
        streams = (
            request.stream
            for request in reversed(self.requests.values())
            if request.message["method"] != SUBSCRIPTION_METHOD
            and token in (None, get_nested(request.message, "params", "_meta", "progressToken"))
        )
        next(streams, self.standalone_stream).put_nowait(message)


class HttpBridge:
    """Starts one process for each session, and one for all requests without a session."""

    def __init__(self, start_server: Callable[[MessageReceiver], StdioServer]) -> None:
        self._start_server = start_server
        self._channels: dict[str | None, _Channel] = {}

    async def handle_request(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        session_id = request.headers.get(SESSION_HEADER)
        if session_id is not None and session_id not in self._channels:
            return web.Response(status=404, text=f"No session has this {SESSION_HEADER}.")
        if request.method == "POST":
            return await self._handle_post(request, body, session_id)
        if request.method == "GET" and session_id:
            response = await _open_event_stream(request, {})
            with suppress(ConnectionError):
                stream = self._channels[session_id].standalone_stream
                while True:
                    await _write_event(response, await stream.get())
            return response
        if request.method == "DELETE" and session_id:
            await self._channels.pop(session_id).server.stop()
            return web.Response()
        return web.Response(status=405, headers={"Allow": "POST"})

    async def _handle_post(
        self, request: web.BaseRequest, body: bytes, session_id: str | None
    ) -> web.StreamResponse:
        payload, headers = decode_payload(body), {}
        if not (messages := filter_objects(to_list(payload))):
            return web.Response(status=400, text="The request body is not a JSON-RPC message.")
        if not session_id and messages[0].get("method") == "initialize":
            session_id = headers[SESSION_HEADER] = secrets.token_hex(16)
            # A process that has only rejected the client's `server/discover` probe serves the new session.
            if (probed := self._channels.get(None)) and not (
                probed.server.session.has_result or probed.requests
            ):
                self._channels[session_id] = self._channels.pop(None)
        channel, stream = self._get_channel(session_id), asyncio.Queue[JsonObject]()
        opened: list[_OpenRequest] = []
        try:
            for message in messages:
                if is_request(message):
                    opened.append(channel.open_request(message, stream))
                server_id = {"id": opened[-1].server_id} if is_request(message) else {}
                await channel.server.send_data(encode_payload(message | server_id))
            if channel.server.finished.done():
                channel.fail_open_requests()
            if not opened:
                return web.Response(status=202)
            return await _stream_responses(request, stream, len(opened), headers, isinstance(payload, list))
        finally:
            for open_request in opened:
                await _cancel_request(channel, open_request, is_cancellation=not session_id)

    def _get_channel(self, session_id: str | None) -> _Channel:
        channel = self._channels.get(session_id)
        if not channel or (channel.server.finished.done() and not channel.server.session.has_result):
            channel = self._channels[session_id] = _Channel()
            channel.server = self._start_server(channel.route_payload)
            channel.server.finished.add_done_callback(channel.fail_open_requests)
        return channel


async def _cancel_request(channel: _Channel, request: _OpenRequest, is_cancellation: bool) -> None:
    """Drop `request` if it is still open. Without a session, closing its response stream cancels it."""
    key = get_id_key(request.server_id)
    if channel.requests.get(key) is request:
        del channel.requests[key]
        channel.abandoned_keys.add(key)
        if is_cancellation:
            notification = {"method": "notifications/cancelled", "params": {"requestId": request.server_id}}
            await channel.server.send_data(encode_payload({"jsonrpc": "2.0", **notification}))


async def _stream_responses(
    request: web.BaseRequest, stream: _Stream, response_count: int, headers: dict[str, str], is_batch: bool
) -> web.StreamResponse:
    message = await stream.get()
    if "method" not in message and not is_batch:
        return web.Response(body=encode_payload(message), content_type=JSON_CONTENT_TYPE, headers=headers)
    response = await _open_event_stream(request, headers)
    with suppress(ConnectionError):
        await _write_event(response, message)
        while response_count := response_count - ("method" not in message):
            await _write_event(response, message := await stream.get())
    return response


async def _open_event_stream(request: web.BaseRequest, headers: dict[str, str]) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": SSE_CONTENT_TYPE, "Cache-Control": "no-cache", **headers}
    )
    await response.prepare(request)
    return response


async def _write_event(response: web.StreamResponse, message: JsonObject) -> None:
    await response.write(b"event: message\ndata: " + encode_payload(message) + b"\n\n")
