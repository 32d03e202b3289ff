"""The `ResponseSource` protocol, and the source that forwards requests to the provider."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol, Self

lazy from aiohttp import ClientError, ClientResponse, ClientSession
lazy from yarl import URL

from mast_ci.errors import MastError
from mast_ci.json_values import JsonObject
from mast_ci.providers.registry import OPENAI_CHAT
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.proxy.http_client import describe_connection_error, get_host, get_web_proxy
from mast_ci.proxy.routes import ProxyRoute, UpstreamRequest, validate_route

_HOP_BY_HOP_HEADERS = frozenset(
    (
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
        *("proxy-authorization", "proxy-authenticate", "proxy-connection"),
        *("content-length", "content-encoding", "accept-encoding"),
    )
)


_SIGNED_REQUEST_CAUSE = "The agent's request is signed with AWS credentials, so the proxy cannot forward it"
_SIGNED_REQUEST_HINT = (
    "Set AWS_BEARER_TOKEN_BEDROCK to a Bedrock API key, or use `capture: otlp`. If the agent's model is not "
    "on Bedrock, set AWS_IGNORE_CONFIGURED_ENDPOINT_URLS=true to send these calls to AWS directly."
)


@dataclass(frozen=True)
class ProxyResponse:
    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]
    has_injected_usage: bool = False
    """Whether the source enabled usage reporting, which adds an event that the agent does not expect."""

    @classmethod
    def from_bytes(cls, status: int, body: bytes, headers: Mapping[str, str]) -> Self:
        async def iter_chunks() -> AsyncIterator[bytes]:
            yield body

        return cls(status, headers, iter_chunks())

    @classmethod
    def from_json(cls, status: int, body: JsonObject) -> Self:
        return cls.from_bytes(status, json.dumps(body).encode(), {"Content-Type": "application/json"})

    @classmethod
    def from_streamed_reply(
        cls, reply: JsonObject, exchange: ProxyExchange, upstream_request: UpstreamRequest
    ) -> Self:
        body, content_type = (exchange.provider or OPENAI_CHAT).write_stream(
            reply, upstream_request.target, exchange.request
        )
        return cls.from_bytes(200, body, {"Content-Type": content_type})

    @classmethod
    def from_error(cls, status: int, message: str, exchange: ProxyExchange) -> Self:
        provider = exchange.provider or OPENAI_CHAT
        headers = {"Content-Type": "application/json", "Retry-After-Ms": "50"}
        return cls.from_bytes(
            status, json.dumps(provider.build_error_body(status, message)).encode(), headers
        )


class UpstreamUnavailableError(Exception):
    """Raised when the provider does not respond, or closes the connection during a response."""


class RequestRejectedError(MastError):
    """Raised when the proxy cannot serve a request and a retry would not help."""


class ResponseSource(Protocol):
    """Supplies the proxy's responses: from the provider, a recording or the baseline."""

    def open_response(
        self, upstream_request: UpstreamRequest, exchange: ProxyExchange
    ) -> AbstractAsyncContextManager[ProxyResponse]:
        """Open the response to `exchange`.

        Raises `RequestRejectedError` or `UpstreamUnavailableError`; iterating the chunks may raise the
        latter.
        """


class LiveSource:
    def __init__(self, client: ClientSession, environment: Mapping[str, str]) -> None:
        self._client = client
        self._environment = environment
        self._routes_without_usage: set[ProxyRoute] = set()

    @asynccontextmanager
    async def open_response(
        self, upstream_request: UpstreamRequest, exchange: ProxyExchange
    ) -> AsyncIterator[ProxyResponse]:
        if upstream_request.headers.get("Authorization", "").startswith("AWS4-"):
            raise RequestRejectedError(_SIGNED_REQUEST_CAUSE, _SIGNED_REQUEST_HINT)
        usage_response = await self._send_with_usage(upstream_request, exchange)
        response = usage_response or await self._send_request(upstream_request, exchange.request_body)

        async def iter_chunks() -> AsyncIterator[bytes]:
            try:
                async for chunk in response.content.iter_any():
                    yield chunk
            except (ClientError, OSError) as error:
                raise UpstreamUnavailableError(
                    f"{get_host(upstream_request.route.upstream)} closed the connection during its response"
                ) from error

        async with response:
            yield ProxyResponse(
                response.status,
                filter_forwarded_headers(response.headers),
                iter_chunks(),
                usage_response is not None,
            )

    async def _send_with_usage(
        self, upstream_request: UpstreamRequest, exchange: ProxyExchange
    ) -> ClientResponse | None:
        """Send the request with usage reporting enabled; return None if that is unneeded or rejected."""
        if (
            not exchange.provider
            or not exchange.is_stream_requested
            or upstream_request.route in self._routes_without_usage
        ):
            return None
        if not (request := exchange.provider.enable_stream_usage(exchange.request)):
            return None
        response = await self._send_request(upstream_request, json.dumps(request).encode())
        if response.status not in (400, 422):
            return response
        response.close()
        self._routes_without_usage.add(upstream_request.route)
        return None

    async def _send_request(self, upstream_request: UpstreamRequest, body: bytes) -> ClientResponse:
        try:
            validate_route(upstream_request.route)
            url = upstream_request.route.build_upstream_url(upstream_request.target)
            return await self._client.request(
                upstream_request.method,
                URL(url),
                data=body or None,
                # A server that compresses a stream may buffer its events.
                headers=filter_forwarded_headers(upstream_request.headers) | {"Accept-Encoding": "identity"},
                skip_auto_headers=("Content-Type", "User-Agent"),
                proxy=get_web_proxy(url, self._environment),
                allow_redirects=False,
            )
        except MastError as error:
            raise RequestRejectedError(error.cause, error.remedy) from error
        except (ClientError, OSError, ValueError) as error:
            host = get_host(upstream_request.route.upstream)
            raise UpstreamUnavailableError(
                f"{host} did not respond ({describe_connection_error(error)})"
            ) from error


def filter_forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.title(): value for name, value in headers.items() if name.lower() not in _HOP_BY_HOP_HEADERS}
