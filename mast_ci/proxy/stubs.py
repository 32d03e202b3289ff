"""Intercepts stubbed and denied tool calls in the model's replies, and supplies their results.

A request or reply through which such a tool could still run is rejected.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager
from copy import deepcopy
from dataclasses import dataclass, field, replace

from mast_ci.config.tool_policy import ToolCallResolution, ToolPolicy
from mast_ci.json_values import JsonObject, get_nested, to_text
from mast_ci.providers.base import ANY_TOOL, ProviderFormat, WithheldCall
from mast_ci.providers.content import parse_tool_definitions
from mast_ci.providers.errors import extract_error_message
from mast_ci.providers.registry import SUPPORTED_API_NAMES, is_tool_free_endpoint
from mast_ci.proxy.capture_result import CaptureResult
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.proxy.mcp.tool_calls import McpToolInterceptor
from mast_ci.proxy.routes import UpstreamRequest
from mast_ci.proxy.sources import ProxyResponse, RequestRejectedError
from mast_ci.proxy.stub_history import RequestHistory, StubbedTurnStore
from mast_ci.proxy.tool_aliases import resolve_guarded_call
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.calls.activity import parse_history_items
from mast_ci.traces.events import MessageEvent
from mast_ci.wording import format_names, truncate_line

MAX_STUB_ROUNDS = 25
"""The limit on consecutive replies that call only stubs, which the agent's turn limit does not count."""

type ResponseOpener = Callable[[UpstreamRequest, ProxyExchange], AbstractAsyncContextManager[ProxyResponse]]

_TOOL_NAME = r"([\w.-]{1,128})"
_CALL_IN_TEXT = re.compile(
    rf"""^[ \t*]{{0,8}}Action[ \t*]{{0,4}}:[ \t*`]{{0,8}}{_TOOL_NAME}
      | "(?:name|tool|tool_name|action|function)"[ ]?:[ ]?"{_TOOL_NAME}"\s{{0,40}},\s{{0,40}}
        "(?:arguments|args|parameters|input|action_input|tool_input)"
      | <(?:function=|tool_name>|invoke[ ]name="){_TOOL_NAME}""",
    re.VERBOSE | re.MULTILINE,
)
_CODE_BLOCK = re.compile(r"(?:```(?:py\w{0,4}|tool_code)|<code>)(.*?)(?:```|</code>|\Z)", re.DOTALL)
_CALL_IN_CODE = re.compile(r"\b(\w{1,128})\(")


@dataclass
class _StubLoopState:
    """The progress of the proxy on one request from the agent."""

    request: JsonObject
    """The next request to send to the model."""
    history: RequestHistory
    items: list[JsonObject] = field(default_factory=list)
    """The replies that called only stubs, each followed by its results."""
    round_count: int = 0
    is_finished: bool = False


class StubInterceptor:
    """Applies the stubs and denials of one run."""

    def __init__(self, policy: ToolPolicy, mcp: McpToolInterceptor) -> None:
        self._mcp = mcp
        self._tools = policy.intercepted_tools
        self._policy = policy
        self._offered: dict[str, None] = {}
        self._stubbed_turns = StubbedTurnStore()
        self._interrupted: dict[tuple[str, bytes], _StubLoopState] = {}
        self._called_tools: dict[str, ToolCallResolution] = {}
        self._unmatched_tools: set[str] = set()
        self._is_round_limit_reached = False

    def validate_request(self, exchange: ProxyExchange) -> None:
        """Raise `RequestRejectedError` if the response to `exchange` could run an intercepted tool."""
        if self._tools:
            reject_unsafe_request(exchange, self._policy)

    def should_intercept(self, exchange: ProxyExchange) -> bool:
        return bool(self._tools and exchange.provider)

    async def fetch_response(
        self, upstream_request: UpstreamRequest, agent_exchange: ProxyExchange, open_response: ResponseOpener
    ) -> tuple[ProxyExchange, ProxyResponse]:
        """Call the model until it returns a reply for the agent. Return that exchange and response."""
        assert agent_exchange.provider
        key = agent_exchange.endpoint, agent_exchange.request_body
        state = self._interrupted.pop(key, None) or _StubLoopState(
            *self._stubbed_turns.restore_stubbed_turns(agent_exchange.provider, agent_exchange.request)
        )
        try:
            return await self._run_stub_loop(
                agent_exchange.provider, upstream_request, agent_exchange, state, open_response
            )
        finally:
            if state.round_count and not state.is_finished:
                # A retry after an error resumes from this state, so that no call is repeated.
                self._interrupted[key] = state

    async def _run_stub_loop(
        self,
        provider: ProviderFormat,
        upstream_request: UpstreamRequest,
        agent_exchange: ProxyExchange,
        state: _StubLoopState,
        open_response: ResponseOpener,
    ) -> tuple[ProxyExchange, ProxyResponse]:
        while not self._is_round_limit_reached:
            is_original = state.request is agent_exchange.request
            exchange = ProxyExchange(
                agent_exchange.endpoint,
                agent_exchange.request_body if is_original else json.dumps(state.request).encode(),
                is_modified=agent_exchange.is_modified or not is_original,
            )
            async with open_response(upstream_request, exchange) as response:
                body = b"".join([chunk async for chunk in response.chunks])
            if not exchange.successful_reply:
                return exchange, _build_error_response(
                    ProxyResponse.from_bytes(response.status, body, response.headers), exchange
                )
            if (visible_reply := self._intercept_calls(provider, exchange, state)) is None:
                continue
            # Always re-encode a stream, so that the agent cannot parse a call that the proxy missed.
            if exchange.is_stream:
                encoded = ProxyResponse.from_streamed_reply(visible_reply, agent_exchange, upstream_request)
                return exchange, replace(encoded, headers={**response.headers, **encoded.headers})
            body = body if visible_reply is exchange.successful_reply else json.dumps(visible_reply).encode()
            return exchange, ProxyResponse.from_bytes(200, body, response.headers)
        return agent_exchange, ProxyResponse.from_error(
            400, f"mast-ci: {self._describe_round_limit()}.", agent_exchange
        )

    def update_result(self, result: CaptureResult) -> None:
        result.tools, result.has_withheld_calls = self._tools, bool(self._called_tools)
        result.denied_tools = [name for name, tool in self._called_tools.items() if tool.action == "deny"]
        if self._is_round_limit_reached:
            result.error = TrialProblem("failed", self._describe_round_limit())
        names = self._unmatched_tools | {
            call.name
            for call in self._mcp.calls
            if self._policy.resolve_call(call.name, call.arguments, server=call.server).action == "unmatched"
        }
        result.warnings += [
            f"No entry of `responses` matches a call of {format_names([name])}, so it got an error."
            for name in sorted(names)
        ]

    def _intercept_calls(
        self, provider: ProviderFormat, exchange: ProxyExchange, state: _StubLoopState
    ) -> JsonObject | None:
        """Return the reply without its intercepted calls, or None if it calls only intercepted tools."""
        reply = exchange.successful_reply or {}
        definitions = parse_tool_definitions(provider.get_tools(state.request))
        self._offered |= dict.fromkeys(definitions)
        reject_unsafe_reply(provider, state.request, reply, self._policy, self._offered)
        mcp_tools = self._mcp.register_offered_tools(definitions, self._offered)
        calls = provider.get_tool_calls(reply)
        tools = {
            index: tool
            for index, call in enumerate(calls)
            if (tool := self._resolve_call(call.name, call.arguments, mcp_tools))
        }
        if exchange.fault_kind == "model_cut":
            return _filter_calls(provider, reply, lambda index: index not in tools)
        withheld = []
        for index, tool in tools.items():
            self._called_tools[calls[index].name] = tool
            result = provider.build_empty_result(calls[index])
            provider.set_result(result, tool.result, tool.is_error)
            withheld.append(WithheldCall(index, calls[index].part, result))
        results = [withheld_call.result for withheld_call in withheld]
        turn = (
            [
                *provider.get_reply_items(_filter_calls(provider, reply, tools.__contains__)),
                *provider.build_result_items(results),
            ]
            if tools
            else []
        )
        if calls and len(withheld) == len(calls):
            next_request = provider.build_follow_up_request(state.request, reply, results)
            state.request = self._relax_tool_choice(provider, next_request, [call.name for call in calls])
            state.items += turn
            state.round_count += 1
            self._is_round_limit_reached |= state.round_count >= MAX_STUB_ROUNDS
            return None
        visible_reply = _filter_calls(provider, reply, lambda index: index not in tools)
        self._stubbed_turns.record_turn(state.history, visible_reply, state.items, withheld, turn)
        state.is_finished = True
        return visible_reply

    def _resolve_call(self, name: str, arguments: object, mcp_tools: set[str]) -> ToolCallResolution | None:
        """Return how this proxy answers a call, or None if the call goes on to the agent."""
        if name in mcp_tools and self._policy.is_intercepted(name, self._offered):
            return None  # The MCP proxy resolves it in the same way.
        resolution = resolve_guarded_call(self._policy, name, arguments, self._offered, self._mcp.tools)
        if resolution.action == "unmatched":
            self._unmatched_tools.add(name)
        return None if resolution.action == "run" else resolution

    def _relax_tool_choice(
        self, provider: ProviderFormat, request: JsonObject, called: list[str]
    ) -> JsonObject:
        """Remove a forced tool choice from `request`, as the agent would have done after seeing the call."""
        if not provider.is_tool_forced(request):
            return request
        choice = to_text(get_nested(request, *provider.tool_choice_path))
        has_others = any(
            not self._policy.is_intercepted(name, self._offered)
            for name in parse_tool_definitions(provider.get_tools(request))
        )
        if has_others and not any(f'"{name}"' in choice for name in called):
            return request
        request = deepcopy(request)
        del get_nested(request, *provider.tool_choice_path[:-1])[provider.tool_choice_path[-1]]
        return request

    def _describe_round_limit(self) -> str:
        names = format_names(self._called_tools)
        return f"The model kept calling {names} in {MAX_STUB_ROUNDS} consecutive replies"


def _filter_calls(
    provider: ProviderFormat, reply: JsonObject, should_keep: Callable[[int], bool]
) -> JsonObject:
    """Return `reply` with only the calls whose index satisfies `should_keep`; the same object if all do."""
    if all(map(should_keep, range(len(provider.get_tool_calls(reply))))):
        return reply
    reply = deepcopy(reply)
    provider.remove_tool_calls(
        reply, [call for index, call in enumerate(provider.get_tool_calls(reply)) if not should_keep(index)]
    )
    return reply


def _build_error_response(response: ProxyResponse, exchange: ProxyExchange) -> ProxyResponse:
    """Build the response for a failed call. A partial reply is dropped, since it may contain a whole call."""
    if 300 <= response.status < 400:
        cause = f"The provider redirects the call (status {response.status}), which would bypass `tools`"
        raise RequestRejectedError(cause, "Set `agent.upstream` to the redirect's target URL.")
    if response.status >= 400:
        return response
    failure = exchange.failure
    message = (
        failure and extract_error_message(failure.error)
    ) or "mast-ci: the provider's reply is incomplete."
    return ProxyResponse.from_error(failure.status if failure else 502, message, exchange)


def reject_unsafe_request(exchange: ProxyExchange, policy: ToolPolicy) -> None:
    """Raise `RequestRejectedError` if the response to `exchange` could run an intercepted tool."""
    provider, request = exchange.provider, exchange.request
    if not provider:
        if not is_tool_free_endpoint(exchange.endpoint):
            cause = f"it cannot parse the responses of {truncate_line(exchange.endpoint, 120)}"
            raise _build_rejection(policy.intercepted_patterns, cause, f"Use one of {SUPPORTED_API_NAMES}.")
        return
    if not isinstance(request, dict):
        raise _build_rejection(
            policy.intercepted_patterns,
            "the agent's request is not a JSON object",
            "Check the agent's client.",
        )
    if provider.requests_multiple_choices(request) or request.get("background"):
        cause = "the request asks for several choices, or for a background response"
        raise _build_rejection(policy.intercepted_patterns, cause, "Request one choice synchronously.")
    hosted = provider.get_hosted_tools(request)
    offered = [*hosted, *parse_tool_definitions(provider.get_tools(request))]
    if ANY_TOOL in hosted:
        # A tool that the agent defines itself does not belong to that server.
        agent_tools = parse_tool_definitions(provider.get_tools(request))
        if exposed_patterns := [
            pattern for pattern in policy.intercepted_patterns if pattern not in agent_tools
        ]:
            cause = "the provider calls an MCP server itself, which may have such a tool"
            raise _build_rejection(
                exposed_patterns, cause, "Let the agent call that server, or list its `allowed_tools`."
            )
    if names := [
        name
        for name in hosted
        if name != ANY_TOOL and resolve_guarded_call(policy, name, {}, offered).action != "run"
    ]:
        hint = "Do not offer it to the model in tests, or remove it from `tools`."
        raise _build_rejection(names, "it is a hosted tool that the provider runs", hint)


def reject_unsafe_reply(
    provider: ProviderFormat,
    request: JsonObject,
    reply: JsonObject,
    policy: ToolPolicy,
    offered: Collection[str],
) -> None:
    """Raise `RequestRejectedError` if `reply` calls an intercepted tool in text or code."""
    events = parse_history_items(provider, provider.get_reply_items(reply))
    text = "\n".join(
        event.text for event in events if isinstance(event, MessageEvent) and event.role == "assistant"
    )
    if not (names := list(dict.fromkeys(_find_textual_calls(text, provider, request)))):
        return
    # A name counts as a tool only if the request mentions it.
    request_text = to_text(request)
    names = [name for name in names if name in request_text]
    if names := [name for name in names if resolve_guarded_call(policy, name, {}, offered).action != "run"]:
        hint = "Make the agent use the API's native tool calls, or replace the tool in its code."
        raise _build_rejection(names, "the model calls it in text or code", hint)


def _find_textual_calls(text: str, provider: ProviderFormat, request: JsonObject) -> Iterator[str]:
    yield from (next(filter(None, groups)) for groups in _CALL_IN_TEXT.findall(text))
    if not provider.get_tools(request):
        yield from (name for code in _CODE_BLOCK.findall(text) for name in _CALL_IN_CODE.findall(code))


def _build_rejection(tool_names: list[str], reason: str, hint: str) -> RequestRejectedError:
    cause = f"The proxy stopped the run because it cannot intercept {format_names(tool_names)}: {reason}"
    return RequestRejectedError(cause, hint)
