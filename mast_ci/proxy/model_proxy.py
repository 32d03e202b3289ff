"""`capture: proxy`: forwards one run's model calls, and applies its stubs, faults and budget."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from threading import Event

from aiohttp import web

from mast_ci.config.agent import UpstreamSettings
from mast_ci.config.scenario import RunBudget, RunnableScenario
from mast_ci.parsing.patterns import PatternTimeoutError
from mast_ci.providers.base import ProviderFormat
from mast_ci.providers.content import parse_tool_definitions
from mast_ci.providers.errors import parse_retry_after
from mast_ci.providers.registry import is_credential_endpoint
from mast_ci.providers.sse import SSE_CONTENT_TYPE, SseEventSplitter, parse_sse_events
from mast_ci.proxy.capture_result import CaptureResult, analyze_exchanges
from mast_ci.proxy.exchange import ProxyExchange, compute_cost_usd
from mast_ci.proxy.faults import FaultSampler, ModelFaultInjector, ToolFaultInjector
from mast_ci.proxy.mcp.tool_calls import McpToolInterceptor
from mast_ci.proxy.mutation import PromptMutator
from mast_ci.proxy.routes import UpstreamRequest, build_routes, get_proxy_variables, reroute_azure_request
from mast_ci.proxy.server import SizeLimiter, SizeLimitError
from mast_ci.proxy.sources import (
    ProxyResponse,
    RequestRejectedError,
    ResponseSource,
    UpstreamUnavailableError,
)
from mast_ci.proxy.stubs import StubInterceptor
from mast_ci.results.problems import TrialProblem

_SUPPORTED_ENCODINGS = ("identity", "gzip", "deflate", "br", "zstd")
_KEEP_ALIVE_CHUNK = re.compile(rb'(?:\s|:[^\n]*+|event: ?ping|data: ?\{"type": ?"ping"\})*+')
_INJECTED_ERRORS = {
    "model_429": (429, "Rate limit reached (injected by mast-ci)."),
    "model_500": (500, "Internal server error (injected by mast-ci)."),
}


class RunBudgetTracker:
    """Enforces a run's `budget` while the run is in progress."""

    def __init__(self, budget: RunBudget, budget_exceeded: Event) -> None:
        """The tracker sets `budget_exceeded` to terminate the agent."""
        self._budget = budget
        self._budget_exceeded = budget_exceeded
        self._pending_calls: list[ProxyExchange] = []
        self._tokens = 0
        self._usd = 0.0
        self.overrun_message: str | None = None

    def admit_call(self, call: ProxyExchange) -> None:
        """Register `call`, or raise `RequestRejectedError` if the earlier calls exceeded the budget."""
        if not (call.provider and (self._budget.tokens or self._budget.usd)):
            return
        self._count_finished_calls()
        if self.overrun_message:
            # An agent that retries on every error would otherwise run until its timeout.
            self._budget_exceeded.set()
            raise RequestRejectedError(self.overrun_message)
        self._pending_calls.append(call)

    def _count_finished_calls(self) -> None:
        # An agent may send its next request before the previous stream has ended.
        for call in [call for call in self._pending_calls if call.seconds or call.usage]:
            if call.is_pending:
                continue
            self._pending_calls = [pending for pending in self._pending_calls if pending is not call]
            self._tokens += call.usage.total if call.usage else 0
            self._usd += (self._budget.usd and compute_cost_usd([call])) or 0
        self.overrun_message = self._budget.describe_overrun(self._tokens, self._usd)


class ModelProxy:
    """Handles the HTTP requests of one run, and records each as a `ProxyExchange`."""

    def __init__(
        self,
        source: ResponseSource,
        upstream: UpstreamSettings,
        scenario: RunnableScenario,
        sampler: FaultSampler,
        environment: Mapping[str, str],
        timeout: float,
        budget_exceeded: Event,
        mcp: McpToolInterceptor,
        mutator: PromptMutator | None = None,
    ) -> None:
        self._mutator = mutator
        self._mcp = mcp
        self._source = source
        self._environment = environment
        self._routes = build_routes(upstream, environment)
        self._timeout = min(timeout, scenario.budget.seconds or timeout)
        self._budget_tracker = RunBudgetTracker(scenario.budget, budget_exceeded)
        self._stubs = StubInterceptor(scenario.tool_policy, mcp)
        self._tool_faults = ToolFaultInjector(mcp.fault_selector, mcp.claim_result)
        self._model_faults = ModelFaultInjector(scenario.faults, sampler)
        self._size_limiter = SizeLimiter()
        self._exchanges: list[ProxyExchange] = []
        self._rejection: TrialProblem | None = None

    def get_variables(self, url: str) -> dict[str, str]:
        return get_proxy_variables(url, self._routes, self._environment)

    def build_result(self, output: str, agent_names: Mapping[str, str] | None = None) -> CaptureResult:
        result = analyze_exchanges(self._exchanges, self._timeout, output, agent_names)
        result.fired_faults = set(self._model_faults.fired_faults)
        if cause := self._size_limiter.error_message:
            result.error = TrialProblem("error", cause)
        elif self._rejection:
            result.error = self._rejection
        if self._budget_tracker.overrun_message:
            result.error, result.outage = TrialProblem("failed", self._budget_tracker.overrun_message), None
        self._stubs.update_result(result)
        return result

    async def handle_request(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        route = next((route for route in self._routes if path.startswith(f"{route.prefix}/")), None)
        if not route:
            return web.Response(status=404, text="Add the API's path to the base URL.")
        route, target = reroute_azure_request(route, path.removeprefix(route.prefix), self._routes)
        upstream_request = UpstreamRequest(route, request.method, target, request.headers)
        endpoint = f"{request.method} {upstream_request.target.partition('?')[0]}"
        exchange = ProxyExchange(endpoint, await self._size_limiter.read_body(request))
        try:
            _check_encoding(request)
            if self._mutator:
                exchange = self._mutator.mutate_request(exchange)
            self._stubs.validate_request(exchange)
            if self._mcp.tools and exchange.provider and isinstance(exchange.request, dict):
                self._mcp.register_offered_tools(
                    parse_tool_definitions(exchange.provider.get_tools(exchange.request))
                )
            if self._stubs.should_intercept(exchange):
                exchange, proxy_response = await self._stubs.fetch_response(
                    upstream_request, exchange, self._open_response
                )
                return await _relay_response(proxy_response, exchange, request)
            async with self._open_response(upstream_request, exchange) as proxy_response:
                return await _relay_response(proxy_response, exchange, request)
        except (RequestRejectedError, PatternTimeoutError) as error:
            self._rejection = self._rejection or TrialProblem.from_error(error)
            return await _relay_response(
                ProxyResponse.from_error(400, f"mast-ci: {error}", exchange), exchange, request
            )
        except (UpstreamUnavailableError, SizeLimitError) as error:
            return await _relay_response(
                ProxyResponse.from_error(502, f"mast-ci: {error}", exchange), exchange, request
            )

    @asynccontextmanager
    async def _open_response(
        self, upstream_request: UpstreamRequest, exchange: ProxyExchange
    ) -> AsyncIterator[ProxyResponse]:
        """Make one call with its faults applied. `exchange` records the response as it is read."""
        self._budget_tracker.admit_call(exchange)
        if not is_credential_endpoint(exchange.endpoint):
            self._exchanges.append(exchange)
        if self._tool_faults.inject_faults(exchange):
            exchange.request_body = json.dumps(exchange.request).encode()
            exchange.is_modified = True
        if exchange.provider and (fault := self._model_faults.select_next_fault()):
            exchange.fault_kind = fault.kind
            if fault.kind in _INJECTED_ERRORS:
                yield ProxyResponse.from_error(*_INJECTED_ERRORS[fault.kind], exchange)
                return
            await asyncio.sleep(fault.seconds if fault.kind == "model_delay" else 0)
        exchange.start_time, exchange.upstream = time.monotonic(), upstream_request.route.upstream
        exchange.upstream_request = upstream_request
        try:
            async with AsyncExitStack() as stack:
                try:
                    proxy_response = await stack.enter_async_context(
                        self._source.open_response(upstream_request, exchange)
                    )
                except UpstreamUnavailableError as error:
                    exchange.connection_error = str(error)
                    raise
                exchange.status = proxy_response.status
                headers = {name.lower(): value for name, value in proxy_response.headers.items()}
                if exchange.status >= 400 and (delay := parse_retry_after(headers)):
                    exchange.retry_time = time.monotonic() + delay
                yield replace(proxy_response, chunks=self._record_chunks(proxy_response, exchange))
        finally:
            exchange.seconds = time.monotonic() - exchange.start_time
            self._model_faults.finish_call(exchange)
            for call in () if exchange.provider else self._exchanges:
                call.resolve_pending_reply(exchange)

    async def _record_chunks(
        self, proxy_response: ProxyResponse, exchange: ProxyExchange
    ) -> AsyncIterator[bytes]:
        size = 0
        try:
            async for chunk in proxy_response.chunks:
                self._size_limiter.count_chunk(chunk, size)
                size += len(chunk)
                exchange.chunks.append(chunk)
                if _has_stream_data(chunk):
                    exchange.last_chunk_time = time.monotonic()
                yield chunk
        except (UpstreamUnavailableError, SizeLimitError) as error:
            exchange.connection_error = str(error)
            raise
        exchange.is_finished = True


def _has_stream_data(chunk: bytes) -> bool:
    """Return False for the comments and pings with which a provider keeps a stalled stream open."""
    return not _KEEP_ALIVE_CHUNK.fullmatch(chunk)


def _check_encoding(request: web.BaseRequest) -> None:
    encoding = request.headers.get("Content-Encoding") or "identity"
    if encoding.lower() not in _SUPPORTED_ENCODINGS:
        cause = f"The agent's request has Content-Encoding '{encoding[:40]}', which the proxy cannot decode"
        raise RequestRejectedError(cause, "Use gzip, deflate, br, zstd or no compression.")


async def _relay_response(
    proxy_response: ProxyResponse, exchange: ProxyExchange, request: web.BaseRequest
) -> web.StreamResponse:
    response = web.StreamResponse(status=proxy_response.status, headers=proxy_response.headers)
    chunks = proxy_response.chunks
    if (
        exchange.provider
        and proxy_response.has_injected_usage
        and proxy_response.headers.get("Content-Type", "").startswith(SSE_CONTENT_TYPE)
    ):
        chunks = _strip_usage_events(chunks, exchange.provider)
    # An agent may disconnect as soon as it has received the last event that it needs.
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            if exchange.fault_kind == "model_cut":
                body = b"".join([chunk async for chunk in chunks])
                await response.write(body[: len(body) // 2])
                _close_connection(request)
            async for chunk in chunks:
                await response.write(chunk)
        except UpstreamUnavailableError, SizeLimitError:
            _close_connection(request)
    return response


async def _strip_usage_events(chunks: AsyncIterator[bytes], provider: ProviderFormat) -> AsyncIterator[bytes]:
    splitter = SseEventSplitter()
    async for chunk in chunks:
        events = splitter.feed_chunk(chunk)
        yield b"".join(
            event
            for event in events
            if b"_tokens" not in event
            or not all(map(provider.is_usage_only_event, parse_sse_events(event) or [{}]))
        )
    yield bytes(splitter.buffer)


def _close_connection(request: web.BaseRequest) -> None:
    """Close the connection without the terminating chunk, so the client sees an incomplete response."""
    if request.transport:
        request.transport.close()
