import gzip
import json
import subprocess
import sys
import zlib
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import brotli
import pytest

from mast_ci.config.agent import AgentSettings, UpstreamSettings
from mast_ci.proxy import server
from mast_ci.proxy.http_client import get_web_proxy
from mast_ci.proxy.routes import BEDROCK_URL_VARIABLE, build_routes
from tests.support.capture import (
    TASK,
    USER_MESSAGE,
    assert_chat_is_truncated,
    capture_agent,
    open_response,
    post_chat,
    send_request,
)
from tests.support.model_server import RawResponse, make_error_response
from tests.support.scripted_model import ScriptedModel, build_reply

STREAM_HEADERS = {"Content-Type": "text/event-stream"}
APIS = [
    ("OPENAI_BASE_URL", "/chat/completions", "messages"),
    ("OPENAI_API_BASE", "/responses", "input"),
    ("ANTHROPIC_BASE_URL", "/v1/messages?beta=true", "messages"),
    ("ANTHROPIC_API_URL", "/messages", "messages"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("variable", "path", "key"), APIS)
def test_each_api_is_forwarded_and_parsed(proxy, model, live, variable, path, key, stream):
    body, headers = {key: [USER_MESSAGE], "stream": stream}, {"Authorization": "Bearer the-key"}
    capture = capture_agent(proxy, lambda env: send_request(env[variable] + path, body, headers), live)
    [request] = model.requests
    request.body.pop("stream_options", None)
    assert (request.path, request.body) == ("/v1" + path.removeprefix("/v1"), body)
    assert request.headers["authorization"] == "Bearer the-key"
    assert [step.name or step.content for step in capture.trace.steps] == [TASK, "lookup_order"]
    assert capture.trace.tokens == 120
    assert "the-key" not in repr(capture)


def test_stream_is_relayed_without_buffering(proxy, model, live):
    first_event_received = Event()

    def generate_events():
        yield "data: first\n\n"
        yield "data: heard\n\n" if first_event_received.wait(30) else "data: held back\n\n"

    def run_agent(env):
        with open_response(
            env["OPENAI_BASE_URL"] + "/chat/completions", {"messages": [USER_MESSAGE]}
        ) as response:
            assert response.readline() == b"data: first\n"
            first_event_received.set()
            assert b"heard" in response.read()

    model.script = lambda request: RawResponse(generate_events(), headers=STREAM_HEADERS)
    capture_agent(proxy, run_agent, live)


def test_non_model_requests_are_forwarded_but_not_traced(proxy, model, live):
    model.script = lambda request: RawResponse({"data": request.path})

    def run_agent(env):
        assert send_request(env["OPENAI_BASE_URL"] + "/models?a=b", method="GET") == (
            200,
            {"data": "/v1/models?a=b"},
        )

    assert "only GET /models." in capture_agent(proxy, run_agent, live).missing_trace.message


def test_run_url_is_secret_and_expires_with_the_run(proxy, model, live):
    expired_environment = {}

    def run_agent(env):
        expired_environment.update(env)
        origin, secret, _, _ = env["OPENAI_BASE_URL"].rsplit("/", 3)
        assert origin.startswith("http://127.0.0.1:") and len(secret) == 32
        assert post_chat({"OPENAI_BASE_URL": env["OPENAI_BASE_URL"].replace(secret, "0" * 32)})[0] == 404
        assert send_request(env["OPENAI_BASE_URL"] + "/%2e%2e/admin", {})[0] == 404

    assert "No request reached the proxy" in capture_agent(proxy, run_agent, live).missing_trace.message
    assert post_chat(expired_environment)[0] == 404
    assert not model.requests


def test_concurrent_runs_have_separate_traces(proxy, model, live):
    barrier = Barrier(32, timeout=60)

    def echo_message(request):
        barrier.wait()
        return build_reply(request, "re: " + request.body["messages"][-1]["content"])

    def capture_trace(number):
        def run_agent(env):
            first = {"role": "user", "content": f"a{number}"}
            answer = post_chat(env, first)[1]["choices"][0]["message"]
            post_chat(env, first, answer, {"role": "user", "content": f"b{number}"}, stream=True)

        return [step.content for step in capture_agent(proxy, run_agent, live).trace.steps]

    model.script = echo_message
    with ThreadPoolExecutor(32) as pool:
        traces = list(pool.map(capture_trace, range(32)))
    assert traces == [[f"a{n}", f"re: a{n}", f"b{n}", f"re: b{n}"] for n in range(32)]


def test_proxy_stores_no_cookies_and_follows_no_redirects(proxy, model, live):
    model.script = lambda request: RawResponse(
        {}, 307, {"Set-Cookie": "a=b", "Location": model.url + "/elsewhere"}
    )
    for _ in range(2):
        capture_agent(proxy, post_chat, live)
    assert [("cookie" in request.headers, request.path) for request in model.requests] == [
        (False, "/v1/chat/completions")
    ] * 2


def test_gzip_is_decompressed_in_both_directions_within_size_limit(proxy, model, live, monkeypatch):
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 10_000)
    gzip_headers, statuses = {"Content-Encoding": "gzip"}, []
    model.script = lambda request: RawResponse(
        gzip.compress(json.dumps(build_reply(request, "hi").body).encode()), 200, gzip_headers
    )

    def create_agent(padding):
        body = gzip.compress(json.dumps({"messages": [USER_MESSAGE]}).encode() + b" " * padding)
        return lambda env: statuses.append(
            send_request(env["OPENAI_BASE_URL"] + "/chat/completions", body, gzip_headers)[0]
        )

    assert capture_agent(proxy, create_agent(0), live).trace.final == "hi"
    assert "larger than the limit" in capture_agent(proxy, create_agent(20_000), live).error.message
    assert statuses == [200, 413]


@pytest.mark.parametrize(
    ("response", "cause", "transient"),
    [
        (make_error_response(429, "slow down"), "status 429: slow down", True),
        (make_error_response(503), "status 503", True),
        (RawResponse("<html>", headers={"Content-Type": "text/html"}), "without a complete reply", True),
        (
            RawResponse('data: {"error": {"message": "overloaded"}}\n\n', headers=STREAM_HEADERS),
            "without a complete",
            True,
        ),
        (
            RawResponse({"choices": [{"finish_reason": "error", "error": {"message": "Gone"}}]}),
            "reply: Gone",
            True,
        ),
        (RawResponse({"choices": None}), "without a complete reply", True),
        (
            RawResponse({"error": {"code": 402, "message": "No credit"}}),
            "rejected its API key or quota",
            False,
        ),
        (make_error_response(401, "bad key"), "rejected its API key", False),
        (make_error_response(429, code="insufficient_quota"), "rejected its API key or quota", False),
        (make_error_response(429, code="credit_balance_exhausted"), "rejected its API key or quota", False),
        (make_error_response(400, "Your credit balance is too low."), "rejected its API key or quota", False),
        (
            RawResponse('[{"error": {"message": "Please pass a valid API key"}}]', 400),
            "400: Please pass",
            False,
        ),
        (RawResponse({"error": "model is loading"}, 503), "status 503: model is loading", True),
    ],
)
def test_provider_failure_is_an_error(proxy, model, live, response, cause, transient):
    model.script = lambda request: response
    problem = capture_agent(proxy, post_chat, live).error
    assert cause in problem.message and problem.is_transient == transient


def test_truncated_upstream_stream_is_truncated_for_the_agent(proxy, model, live):
    model.script = lambda request: RawResponse(iter(["data: {}\n\n", None]), headers=STREAM_HEADERS)
    capture = capture_agent(proxy, assert_chat_is_truncated, live)
    assert "closed the connection" in capture.error.message


def test_retried_outage_and_bad_request_are_not_provider_errors(proxy, model, live):
    model.script = lambda request: {1: make_error_response(500), 3: make_error_response(400)}.get(
        request.number
    )
    capture = capture_agent(proxy, lambda env: [post_chat(env) for _ in range(3)], live)
    assert (capture.error, capture.outage) == (None, None)


@pytest.mark.parametrize("tool", ["get_credit_balance", "set_spend_limit"])
def test_bad_request_naming_a_billing_tool_is_not_a_quota_error(proxy, model, live, tool):
    model.script = lambda request: make_error_response(400, f"Invalid schema for function '{tool}'.")
    capture = capture_agent(proxy, post_chat, live)
    assert (capture.error, capture.outage) == (None, None)


@pytest.mark.parametrize(
    "outage", [lambda: make_error_response(500), lambda: 1 / 0], ids=["status", "no answer"]
)
def test_real_outage_does_not_shift_fault_call_number(proxy, model, live, outage):
    model.script = lambda request: request.number == 1 and outage()
    faults = [{"kind": "model_429", "call": 2}]
    capture = capture_agent(proxy, lambda env: [post_chat(env) for _ in range(3)], live, faults)
    assert [call.fault_kind for call in capture.model_calls] == [None, None, "model_429"]


def test_connection_error_omits_url_secrets(proxy):
    with ScriptedModel() as stopped_model:
        url = stopped_model.url + "?key=hunter2"
    problem = capture_agent(proxy, post_chat, {"OPENAI_BASE_URL": url}).error
    assert "no connection to 127.0.0.1" in problem.message and "hunter2" not in problem.message
    assert (
        "not an HTTP URL" in capture_agent(proxy, post_chat, {"OPENAI_BASE_URL": "localhost"}).error.message
    )


def test_unresponsive_provider_is_an_outage(proxy, model, live):
    request_received, test_finished = Event(), Event()
    model.script = lambda request: request_received.set() or (test_finished.wait(60) and RawResponse({}))
    with ThreadPoolExecutor(1) as pool:
        capture = capture_agent(
            proxy, lambda env: pool.submit(post_chat, env) and request_received.wait(60), live, timeout=1e-6
        )
        test_finished.set()
    assert "had no response" in capture.error.message


def test_missing_usage_is_noted(proxy, model, live):
    model.script = lambda request: RawResponse(build_reply(request, "hi").body | {"usage": None})
    capture = capture_agent(proxy, post_chat, live)
    assert capture.trace.tokens is None and "reported no usage" in capture.notes[0]


def test_routes_keep_original_urls_unless_upstream_is_set():
    def get_upstreams(upstream, **environment):
        return {route.variable: route.upstream for route in build_routes(upstream, environment)}

    both = get_upstreams(
        UpstreamSettings(),
        OPENAI_BASE_URL="http://a/v1",
        OPENAI_API_BASE="http://b/v1",
        ANTHROPIC_BASE_URL="",
    )
    assert (both["OPENAI_BASE_URL"], both["OPENAI_API_BASE"]) == ("http://a/v1", "http://b/v1")
    assert both["ANTHROPIC_BASE_URL"] == "https://api.anthropic.com" and "AZURE_OPENAI_ENDPOINT" not in both
    assert (
        get_upstreams(UpstreamSettings(), OPENAI_API_BASE="http://b/v1")["OPENAI_BASE_URL"] == "http://b/v1"
    )
    named = AgentSettings.model_validate(
        {"command": "x", "capture": "proxy", "upstream": "http://c/v1/"}
    ).upstream
    upstreams = get_upstreams(named, OPENAI_BASE_URL="http://a/v1")
    assert upstreams.pop("OPENROUTER_API_BASE") == "https://openrouter.ai/api/v1"
    defaults = get_upstreams(UpstreamSettings())
    for name in ("OLLAMA_HOST", "OLLAMA_API_BASE", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL"):
        assert upstreams.pop(name) == defaults[name]
    assert set(upstreams.values()) == {"http://c/v1/", "http://c"}


def test_web_proxy_is_used_for_upstream_but_not_for_loopback(proxy, model):
    """The scripted model acts as the web proxy, so the provider's host name is never resolved."""
    environment = {
        "OPENAI_BASE_URL": "http://provider.invalid/v1",
        "HTTP_PROXY": model.url.removesuffix("/v1"),
        "NO_PROXY": "intranet",
    }

    def run_agent(env):
        assert env["no_proxy"] == env["NO_PROXY"] == "intranet,127.0.0.1"
        post_chat(env)

    assert capture_agent(proxy, run_agent, environment).trace
    assert model.requests[0].path == "http://provider.invalid/v1/chat/completions"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://a.test", "http://p:1"),
        ("http://a.test", None),
        ("https://x.corp", None),
        ("https://localhost", None),
    ],
)
def test_web_proxy_selection_honors_scheme_and_no_proxy(url, expected):
    assert get_web_proxy(url, {"HTTPS_PROXY": "p:1", "no_proxy": "other, .corp"}) == expected


def test_aiohttp_is_not_loaded_until_capture_is_on():
    check = "import sys, mast_ci.cli.run; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("is_refused", [False, True])
def test_stream_usage_is_enabled_unless_server_rejects_it(proxy, model, live, is_refused):
    model.script = lambda request: (
        is_refused and "stream_options" in request.body and make_error_response(422)
    )
    responses = []
    capture = capture_agent(
        proxy, lambda env: responses.extend(post_chat(env, stream=True) for _ in range(2)), live
    )
    assert all(status == 200 and "usage" not in text and "[DONE]" in text for status, text in responses)
    assert (capture.trace.tokens, len(model.requests)) == ((None, 3) if is_refused else (240, 2))


@pytest.mark.parametrize(
    ("encoding", "compress"), [("zstd", zstd.compress), ("br", brotli.compress), ("deflate", zlib.compress)]
)
def test_compressed_request_is_decoded_and_unknown_encoding_is_reported(proxy, live, encoding, compress):
    def create_agent(name):
        body = compress(json.dumps({"messages": [USER_MESSAGE]}).encode())
        return lambda env: send_request(
            env["OPENAI_BASE_URL"] + "/chat/completions", body, {"Content-Encoding": name}
        )

    assert capture_agent(proxy, create_agent(encoding), live).trace.task == TASK
    assert "'lz4'" in capture_agent(proxy, create_agent("lz4"), live).error.message


def test_bedrock_url_is_derived_from_region(proxy):
    [route] = [
        candidate
        for candidate in build_routes(UpstreamSettings(), {"AWS_REGION": "eu-west-1"})
        if candidate.variable == BEDROCK_URL_VARIABLE
    ]
    assert route.upstream == "https://bedrock-runtime.eu-west-1.amazonaws.com"
    capture = capture_agent(
        proxy, lambda env: send_request(env[BEDROCK_URL_VARIABLE] + "/model/m/converse", {"messages": []}), {}
    )
    assert "Set AWS_REGION" in capture.error.message
