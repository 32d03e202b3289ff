"""Derive the judge's model, endpoint and key from the agent's model calls, for `judge.model: auto`."""

import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import parse_qsl, urlencode, urlsplit

from mast_ci.evaluators.judge.auto_judge import AutoJudge
from mast_ci.llm.connection import AgentEndpoint
from mast_ci.llm.request import CompletionError
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.results.runs import Attempt

_OPENAI_PATH = re.compile(r"(.*)/(?:chat/completions|responses|messages)")
_GEMINI_PATH = re.compile(r"(.*)/v1(?:alpha|beta)?/models/([^/:]+):\w+")
_OLLAMA_PATH = "/api/chat"
_KEY_HEADERS = ("api-key", "x-api-key", "x-goog-api-key")
_REQUEST_SPECIFIC_HEADER = re.compile(
    r"accept.*|content-.*|user-agent|host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect"
    r"|proxy-.*|authorization|x-stainless-.*|anthropic-beta|.*idempotency.*|traceparent|tracestate"
)


def share_agent_endpoint(judge: AutoJudge, attempt: Attempt, calls: Sequence[ProxyExchange]) -> None:
    """Tell `judge` which endpoint the `calls` of the candidate's `attempt` used."""
    try:
        if endpoint := detect_agent_endpoint(calls):
            judge.observe_endpoint(attempt, endpoint)
    except CompletionError as error:
        judge.record_unavailable(error.cause, attempt)


def detect_agent_endpoint(calls: Sequence[ProxyExchange]) -> AgentEndpoint | None:
    """Return the endpoint of the main agent's model in `calls`, or None if no call succeeded.

    Raise CompletionError if that provider's API has no OpenAI-compatible counterpart at the same host.
    """
    answered_calls = [call for call in calls if call.upstream_request and call.successful_reply]
    # Guardrails and title generators offer no tools, and send little text.
    agent_calls = [call for call in answered_calls if _offers_tools(call)] or answered_calls
    sent_bytes = Counter[tuple[str | None, str]]()
    for call in agent_calls:
        sent_bytes[call.upstream, call.model] += len(call.request_body)
    main_call = max(agent_calls, key=lambda call: sent_bytes[call.upstream, call.model], default=None)
    return _build_endpoint(main_call) if main_call else None


def _offers_tools(call: ProxyExchange) -> bool:
    return isinstance(call.request, dict) and bool(call.request.get("tools"))


def _build_endpoint(call: ProxyExchange) -> AgentEndpoint:
    request = call.upstream_request
    assert request
    url = urlsplit(request.route.build_upstream_url(request.target))
    query = dict(parse_qsl(url.query))
    headers = {name.lower(): value for name, value in request.headers.items()}
    keys = (
        *(headers.get(name) for name in _KEY_HEADERS),
        headers.get("authorization", "").partition(" ")[2],
        query.pop("key", None),
    )
    if match := _GEMINI_PATH.fullmatch(url.path):
        path, model = f"{match[1]}/v1beta/openai", match[2]
    elif url.path.endswith(_OLLAMA_PATH):
        path, model = f"{url.path.removesuffix(_OLLAMA_PATH)}/v1", call.model
    elif match := _OPENAI_PATH.fullmatch(url.path):
        # The response may name a dated snapshot, which a gateway or an Azure deployment would reject.
        path, model = match[1], (isinstance(call.request, dict) and call.request.get("model")) or call.model
    else:
        raise CompletionError(
            f"The agent's model API at {url.hostname} has no OpenAI-compatible counterpart."
        )
    query_text = urlencode({name: value for name, value in query.items() if name not in ("alt", "beta")})
    return AgentEndpoint(
        model=str(model),
        base_url=url._replace(path=path, query=query_text).geturl(),
        api_key=next(filter(None, keys), None),
        headers={
            name: value for name, value in headers.items() if not _REQUEST_SPECIFIC_HEADER.fullmatch(name)
        }
        | ({"Authorization": headers["authorization"]} if "authorization" in headers else {}),
    )
