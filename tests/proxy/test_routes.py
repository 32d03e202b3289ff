"""Where the proxy forwards the calls of Ollama's and Bedrock's clients."""

import json

import pytest

from mast_ci.config.agent import UpstreamSettings
from mast_ci.pipeline.agent_endpoint import detect_agent_endpoint
from mast_ci.proxy.routes import build_routes, find_env_file_upstreams, get_proxy_variables
from tests.support.capture import USER_MESSAGE, capture_agent, send_request
from tests.support.model_server import RawResponse
from tests.support.scripted_model import build_reply

CHAT_REQUEST = {"model": "m", "messages": [USER_MESSAGE]}
DENIAL = {"issue_refund": "deny"}


def get_upstream(variable, environment):
    """Return the upstream URL of `variable`. No request is sent."""
    return next(r.upstream for r in build_routes(UpstreamSettings(), environment) if r.variable == variable)


@pytest.fixture
def ollama_environment(model):
    return {"OLLAMA_HOST": model.url.removesuffix("/v1").removeprefix("http://")}


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("gpu.test:8000/ollama", "http://gpu.test:8000/ollama"),
        ("https://gpu.test", "https://gpu.test"),
        ("0.0.0.0:8000", "http://127.0.0.1:8000"),
        (":8000", "http://127.0.0.1:8000"),
        ("[::]:8000", "http://[::1]:8000"),
        ("gpu.test:port", "gpu.test:port"),
    ],
)
def test_ollama_host_is_expanded_to_a_url(host, expected):
    assert get_upstream("OLLAMA_HOST", {"OLLAMA_HOST": host}) == expected


def test_ollama_host_in_env_file_needs_no_key(tmp_path):
    (tmp_path / ".env").write_text("OLLAMA_HOST=gpu.test:8000\n")
    assert find_env_file_upstreams({}, tmp_path) == {"OLLAMA_HOST": "gpu.test:8000"}
    assert find_env_file_upstreams({"OLLAMA_HOST": "other.test:8000"}, tmp_path) == {}


def test_default_upstreams_are_redirected_and_node_options_are_kept():
    names = ("GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST")
    environment = dict.fromkeys(names, "http://gateway.test") | {"NODE_OPTIONS": "--no-warnings"}
    variables = get_proxy_variables(
        "http://proxy.test", build_routes(UpstreamSettings(), environment), environment
    )
    redirects = json.loads(variables["MAST_FETCH_REDIRECTS"])
    for name, path in zip(names, ("/v1beta/", "/"), strict=True):
        assert redirects[get_upstream(name, {}) + path] == variables[name] + path
    assert variables["NODE_OPTIONS"].endswith('.cjs" --no-warnings')


@pytest.mark.parametrize("name", ["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"])
def test_default_url_is_not_redirected_to_another_vendor(name):
    def is_redirected(environment):
        routes = build_routes(UpstreamSettings(), environment)
        return (
            get_upstream(name, {})
            in get_proxy_variables("http://proxy.test", routes, {})["MAST_FETCH_REDIRECTS"]
        )

    assert is_redirected({}) and not is_redirected({name: "http://vendor.test"})


@pytest.mark.parametrize(
    ("path", "is_forwarded"), [("/api/show", True), ("/api/embed", True), ("/api/generate", False)]
)
def test_denial_rejects_ollama_endpoints_that_may_call_tools(
    proxy, model, ollama_environment, path, is_forwarded
):
    model.script = lambda request: RawResponse({})
    result = capture_agent(
        proxy, lambda env: send_request(env["OLLAMA_HOST"] + path, {}), ollama_environment, tools=DENIAL
    )
    assert (bool(model.requests), result.error is None) == (is_forwarded, is_forwarded)


@pytest.mark.parametrize("ending", ["", '{"error": "the model process exited"}\n'])
def test_unfinished_ollama_stream_is_withheld_as_an_outage(proxy, model, ollama_environment, ending):
    def reply_without_last_line(request):
        lines = build_reply(request, calls=[("issue_refund", {})]).body.splitlines(keepends=True)
        return RawResponse("".join(lines[:-1]) + ending)

    model.script, responses = reply_without_last_line, []
    result = capture_agent(
        proxy,
        lambda env: responses.append(send_request(env["OLLAMA_HOST"] + "/api/chat", CHAT_REQUEST)),
        ollama_environment,
        tools=DENIAL,
    )
    [(status, body)] = responses
    assert (status, list(body), result.error.is_transient) == (502, ["error"], True)


def test_auto_judge_uses_the_openai_api_of_ollama(proxy, model, ollama_environment):
    model.script = lambda request: build_reply(request, "Hello.")
    result = capture_agent(
        proxy, lambda env: send_request(env["OLLAMA_HOST"] + "/api/chat", CHAT_REQUEST), ollama_environment
    )
    endpoint = detect_agent_endpoint(result.model_calls)
    assert (endpoint.base_url, endpoint.model) == (model.url, "m")
