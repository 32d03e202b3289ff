"""Forwards streamable HTTP to an MCP server, and filters its messages."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import ClientError, ClientResponse, ClientSession, web

from mast_ci.files import MIB
from mast_ci.json_values import JsonObject, filter_objects, to_list
from mast_ci.providers.sse import SSE_CONTENT_TYPE, SseEventSplitter
from mast_ci.proxy.http_client import describe_connection_error, get_host, get_web_proxy
from mast_ci.proxy.mcp.http_bridge import JSON_CONTENT_TYPE, SESSION_HEADER
from mast_ci.proxy.mcp.session import (
    McpServerMonitor,
    McpSession,
    decode_payload,
    encode_payload,
    is_request,
)
from mast_ci.proxy.mcp.tool_calls import McpToolInterceptor
from mast_ci.proxy.server import MAX_BODY_BYTES, SizeLimitError
from mast_ci.proxy.sources import filter_forwarded_headers

_DATA_LINE = re.compile(rb"^data: ?(.*?)(?:\r\n|\r|\n)", re.MULTILINE)
_CALL_HEADER_PREFIXES = ("Mcp-Name", "Mcp-Param-", "Last-Event-Id")
"""Headers that describe one request, and must not be copied to another."""
_MAX_REDIRECTS = 5


class HttpForwarder:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        client: ClientSession,
        environment: Mapping[str, str],
        monitor: McpServerMonitor,
        interceptor: McpToolInterceptor,
    ) -> None:
        self._url = url
        self._headers = filter_forwarded_headers(headers) | {"Accept-Encoding": "identity"}
        self._client = client
        self._web_proxy = get_web_proxy(url, environment)
        self._monitor = monitor
        self._create_session = partial(McpSession, monitor, interceptor)
        self._sessions: dict[str, McpSession] = {}

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    async def handle_request(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        session_id, session = request.headers.get(SESSION_HEADER), self._create_session()
        if session_id:
            # A response may arrive on a later, resumed stream of the session.
            session = self._sessions.setdefault(session_id, session)
        headers = filter_forwarded_headers(request.headers) | self._headers
        try:
            forwarded, local_response = await session.filter_client_data(
                body, partial(self._send_request, headers)
            )
            if forwarded is None:
                return _build_json_response(local_response)
            async with await self._open_response(request.method, headers, forwarded) as upstream:
                if local_response:
                    return _build_json_response(local_response + await _collect_responses(upstream, session))
                if upstream.status >= 300:
                    self._report_status(request.method, upstream.status)
                return await _relay_response(upstream, session, request, body)
        except (ClientError, OSError, SizeLimitError) as error:
            self._report_connection_error(error, request.method, session)
            if request.transport:
                request.transport.close()
            return web.Response(status=502)
        finally:
            if not session_id:
                session.close()

    async def _open_response(self, method: str, headers: Mapping[str, str], body: bytes) -> ClientResponse:
        # The proxy follows redirects itself, since a client that did so would bypass it from then on.
        return await self._client.request(
            method,
            self._url,
            data=body or None,
            headers=headers,
            skip_auto_headers=("Content-Type", "User-Agent"),
            proxy=self._web_proxy,
            max_redirects=_MAX_REDIRECTS,
        )

    async def _send_request(self, headers: Mapping[str, str], request: JsonObject) -> JsonObject:
        headers = {
            name: request["method"] if name == "Mcp-Method" else value
            for name, value in headers.items()
            if not name.startswith(_CALL_HEADER_PREFIXES)
        }
        async with await self._open_response("POST", headers, encode_payload(request)) as upstream:
            async for _, payload in _iter_payloads(upstream):
                if isinstance(payload, dict) and payload.get("id") == request["id"]:
                    return payload
        return {}

    def _report_status(self, method: str, status: int) -> None:
        if method == "POST":
            self._monitor.report_failure(
                f"at {get_host(self._url)} responded with status {status}",
                "Check its `url` and `headers`.",
                is_starting=True,
            )

    def _report_connection_error(self, error: Exception, method: str, session: McpSession) -> None:
        # A server may drop an idle GET stream, and a DELETE may follow its shutdown.
        if method != "POST" or not (pending_request := session.describe_pending_request()):
            return
        reason = str(error) if isinstance(error, SizeLimitError) else describe_connection_error(error)
        self._monitor.report_failure(
            f"at {get_host(self._url)} failed during {pending_request} ({reason})",
            "Check that it is running, and read its log.",
        )


def _build_json_response(payload: Any) -> web.Response:
    if payload is None:
        return web.Response(status=202)
    return web.Response(body=encode_payload(payload), content_type=JSON_CONTENT_TYPE)


async def _iter_payloads(upstream: ClientResponse) -> AsyncIterator[tuple[bytes, Any]]:
    """Yield each event of `upstream`, or its whole body, with the JSON value that it carries."""
    is_stream, splitter, body = upstream.content_type == SSE_CONTENT_TYPE, SseEventSplitter(), bytearray()
    async for chunk in upstream.content.iter_any():
        if is_stream:
            for event in splitter.feed_chunk(chunk):
                yield event, decode_payload(b"\n".join(_DATA_LINE.findall(event)))
        else:
            body += chunk
        if len(body) + len(splitter.buffer) > MAX_BODY_BYTES:
            raise SizeLimitError(f"a message is above the limit of {MAX_BODY_BYTES // MIB} MiB")
    if remainder := bytes(body or splitter.buffer):
        yield remainder, decode_payload(remainder)


async def _collect_responses(upstream: ClientResponse, session: McpSession) -> list[JsonObject]:
    """Return the responses to the forwarded part of a batch."""
    return [
        message
        async for _, payload in _iter_payloads(upstream)
        for message in filter_objects(to_list(session.filter_server_payload(payload) or payload))
        if "method" not in message
    ]


async def _relay_response(
    upstream: ClientResponse, session: McpSession, request: web.BaseRequest, request_body: bytes
) -> web.StreamResponse:
    headers = filter_forwarded_headers(upstream.headers)
    if upstream.content_type != SSE_CONTENT_TYPE:
        status, body = upstream.status, b""
        async for data, payload in _iter_payloads(upstream):
            replacement = session.filter_server_payload(payload)
            status, body = (200, encode_payload(replacement)) if replacement else (status, data)
        if status >= 300:
            for message in filter(is_request, filter_objects(to_list(decode_payload(request_body)))):
                session.reject_request(message["id"], f"HTTP status {status}")
        return web.Response(status=status, body=body, headers=headers)
    response = web.StreamResponse(status=upstream.status, headers=headers)
    with suppress(ConnectionError):
        await response.prepare(request)
    async for event, payload in _iter_payloads(upstream):
        replacement = session.filter_server_payload(payload)
        data_line = b"data: " + encode_payload(replacement) + b"\n" if replacement else b""
        try:
            await response.write(data_line + _DATA_LINE.sub(b"", event) if replacement else event)
        except ConnectionError:
            break
    return response
