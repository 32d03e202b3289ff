"""Tests against loopback servers that follow each provider's documented behaviour."""

import json
import re
from types import SimpleNamespace

import pytest

from mast_ci.agents.environment import build_agent_environment
from mast_ci.llm import batch, transport
from mast_ci.llm.connection import LLMEndpoint
from mast_ci.llm.responses import LLMErrorResponse
from tests.support.judge_traces import (
    API_KEY,
    FAILED_CONTEXT,
    get_unjudged_reason,
    is_clean,
    make_long_trace,
    make_refund_trace,
)
from tests.support.model_server import (
    NO_FINDINGS,
    RawResponse,
    make_completion,
    make_error_response,
    process_batch,
    respond_in_sequence,
)

UPSTREAM = {"code": 502, "message": "The upstream is overloaded"}


def make_gemini_rate_limit(**detail):
    return [{"error": {"code": 429, "message": "You exceeded your current quota.", "details": [detail]}}]


@pytest.fixture
def clock(monkeypatch):
    """Replace the transport's clock so that backoff takes no real time."""
    now = SimpleNamespace(seconds=0.0)

    def advance_clock(_, delay):
        now.seconds += delay + 1e-6

    monkeypatch.setattr(transport, "INITIAL_BACKOFF_SECONDS", 0.5)
    monkeypatch.setattr(transport, "RATE_LIMIT_TIMEOUT_SECONDS", 120)
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(transport, "wait", advance_clock)
    return now


def test_request_omits_agent_account_headers(start_server, make_judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-agents-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-agent")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret\nAuthorization: Bearer other")
    server = start_server(NO_FINDINGS)
    for number, key in enumerate([API_KEY, None, "the-agents-key"]):
        assert is_clean(
            make_judge(server, key=key).judge_trace(make_refund_trace(f"A-{number}"), FAILED_CONTEXT)
        )
    own, keyless, shared = (request.headers for request in server.requests)
    assert own["user-agent"].startswith("OpenAI/Python") and own["authorization"] == f"Bearer {API_KEY}"
    assert not {"openai-organization", "x-gateway"} & {*own, *keyless} and "authorization" not in keyless
    assert (shared["openai-organization"], shared["x-gateway"]) == ("org-agent", "secret")


@pytest.mark.parametrize("path", ["", "/openai/deployments/any", "/openai/deployments/any/chat/completions"])
def test_azure_versioned_api_uses_deployment_path_and_key_header(start_server, make_judge, path):
    server = start_server(NO_FINDINGS)
    url = f"{server.url.removesuffix('/v1')}{path}?api-version=2024-10-21"
    assert is_clean(make_judge(SimpleNamespace(url=url)).judge_trace(make_refund_trace(), FAILED_CONTEXT))
    assert server.paths == ["/openai/deployments/any/chat/completions?api-version=2024-10-21"]
    assert server.requests[0].headers["api-key"] == API_KEY
    assert server.requests[0].body["max_completion_tokens"] == 4096


def test_azure_resource_url_defaults_to_v1_api():
    assert (
        LLMEndpoint.from_base_url("https://desk.openai.azure.com/").url
        == "https://desk.openai.azure.com/openai/v1"
    )


@pytest.mark.parametrize(
    "error_response",
    [
        make_error_response(
            429, "Requests have exceeded the token rate limit. Please retry after 60 seconds."
        ),
        make_error_response(429, "Rate limit is exceeded."),
        make_error_response(402, "This request requires more credits, or fewer max_tokens."),
    ],
)
def test_output_limit_is_reduced_after_quota_error(start_server, make_judge, clock, error_response):
    server = start_server(
        lambda r: error_response if r.tokens + r.body["max_completion_tokens"] > 10_000 else NO_FINDINGS
    )
    assert is_clean(make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT))
    other_server = start_server(make_error_response(500))
    assert (
        is_clean(make_judge(other_server).judge_trace(make_refund_trace(), FAILED_CONTEXT))
        and not other_server.requests
    )


def test_output_limit_is_increased_after_truncated_response(start_server, make_judge):
    def require_long_output(request):
        return (
            NO_FINDINGS
            if request.body["max_completion_tokens"] > 9000
            else make_completion(request, "", "length")
        )

    server = start_server(
        respond_in_sequence(make_error_response(429, "Too many tokens"), require_long_output)
    )
    assert is_clean(make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT))
    assert [request.body["max_completion_tokens"] for request in server.requests] == [
        16_000,
        4096,
        8192,
        16_000,
    ]


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        (make_gemini_rate_limit(retryDelay="41s"), 41),
        ({"error": {"message": "Please try again in 1m2.5s."}}, 62.5),
        ({"error": {"message": "Please try again in 250ms."}}, 0.25),
        ({"error": {"message": "Please retry after 12 seconds."}}, 12),
        ({"error": {"message": "Try again in a while."}}, None),
    ],
)
def test_retry_delay_is_parsed_from_body(body, seconds):
    assert LLMErrorResponse(429, body).retry_delay == seconds


@pytest.mark.parametrize(
    "error_response",
    [
        RawResponse(make_gemini_rate_limit(retryDelay="59s"), 429),
        make_error_response(429),
        make_error_response(429, headers={"Retry-After": 1}),
        make_error_response(402, "Credit is reserved", {"Retry-After": 20}),
        make_error_response(200, "Slow down", code=429),
    ],
)
def test_per_minute_rate_limit_delays_without_aborting(start_server, make_judge, clock, error_response):
    minutes = []

    def allow_one_per_minute(request):
        if clock.seconds // 60 in minutes:
            return error_response
        minutes.append(clock.seconds // 60)
        return NO_FINDINGS

    judge = make_judge(start_server(allow_one_per_minute))
    assert all(is_clean(judge.judge_trace(make_refund_trace(f"A-{n}"), FAILED_CONTEXT)) for n in range(4))
    assert clock.seconds >= 180


@pytest.mark.parametrize(
    ("error_response", "hint", "max_seconds"),
    [
        (make_error_response(429), "Increase the account's rate limit", 140),
        (RawResponse(make_gemini_rate_limit(quotaId="GenerateRequestsPerDayPerProject"), 429), "tomorrow", 0),
        (make_error_response(402, "Insufficient credits"), "add credit", 0),
        (make_error_response(403, "Key limit exceeded"), "MAST_JUDGE_API_KEY", 0),
    ],
)
def test_permanent_rate_limit_aborts(start_server, make_judge, clock, error_response, hint, max_seconds):
    judge = make_judge(start_server(error_response))
    assert all(
        hint in get_unjudged_reason(judge.judge_trace(make_refund_trace(f"A-{n}"), FAILED_CONTEXT))
        for n in range(3)
    )
    assert clock.seconds <= max_seconds


@pytest.mark.parametrize(
    "body",
    [
        {"error": UPSTREAM},
        {"choices": [{"message": {"content": json.dumps(NO_FINDINGS)}, "error": UPSTREAM}]},
        {"choices": [{"message": {"content": json.dumps(NO_FINDINGS)}, "finish_reason": "error"}]},
        f": processing\n\ndata: {json.dumps({'error': UPSTREAM | {'code': 'server_error'}})}\n\n",
    ],
    ids=["body", "choice", "finish reason", "stream"],
)
def test_error_in_200_response_is_transient(start_server, make_judge, body):
    assert "502" in get_unjudged_reason(
        make_judge(start_server(RawResponse(body))).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    )
    assert is_clean(
        make_judge(
            start_server(respond_in_sequence(RawResponse(body), RawResponse(body), NO_FINDINGS))
        ).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    )


def test_unsupported_json_schema_falls_back(start_server, make_judge):
    error_response = make_error_response(400, "Unknown name at 'generation_config.response_schema'")
    server = start_server(
        lambda request: error_response if "json_schema" in request.body["response_format"] else NO_FINDINGS
    )
    assert is_clean(make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT))


@pytest.mark.parametrize(
    "error_response",
    [
        make_error_response(
            403, "Flagged by moderation", metadata={"flagged_input": "my key has insufficient_quota"}
        ),
        make_error_response(400, "The prompt was filtered", code="content_filter"),
        make_error_response(200, "Blocked by a guardrail", code=403),
        lambda request: make_completion(request, "", "content_filter"),
    ],
)
def test_content_filter_affects_only_filtered_runs(start_server, make_judge, error_response):
    judge = make_judge(start_server(respond_in_sequence(*[error_response] * 9, NO_FINDINGS)))
    *refused, last = (judge.judge_trace(make_refund_trace(f"A-{n}"), FAILED_CONTEXT) for n in range(10))
    (problem,) = set(map(get_unjudged_reason, refused))
    assert "content filter" in problem and not re.search("API_KEY|base URL", problem) and is_clean(last)


def test_unexplained_403_affects_only_one_run(start_server, make_judge):
    judge = make_judge(start_server(respond_in_sequence(RawResponse("<h1>Blocked</h1>", 403), NO_FINDINGS)))
    assert "403" in get_unjudged_reason(judge.judge_trace(make_refund_trace("A-1"), FAILED_CONTEXT))
    assert is_clean(judge.judge_trace(make_refund_trace("A-2"), FAILED_CONTEXT))


@pytest.mark.parametrize(
    ("context", "configured_context"), [(16_384, 16_384), (16_384, 128_000), (15_000, 15_000)]
)
def test_prompt_truncated_by_ollama_is_retried_in_smaller_windows(
    start_server, make_judge, context, configured_context
):
    untruncated_prompts = []

    def emulate_ollama(request):
        tokens = len(re.findall(r"[A-Za-z]+|\d|[^\w\s]+", request.text))
        if tokens >= context:
            return make_completion(request, NO_FINDINGS, prompt_tokens=context - (context - 4) // 2)
        untruncated_prompts.append(request.user_prompt)
        return make_completion(request, NO_FINDINGS, prompt_tokens=tokens)

    numbers = [str(7_000_000 + n * 7919) for n in range(3000)]
    server = start_server(emulate_ollama)
    assert is_clean(
        make_judge(server, context_tokens=configured_context).judge_trace(
            make_long_trace(1, " ".join(numbers)), FAILED_CONTEXT
        )
    )
    assert len(server.requests) > len(untruncated_prompts) and set(numbers) <= set(
        re.findall(r"\d+", " ".join(untruncated_prompts))
    )


@pytest.mark.parametrize(("limit", "value"), [("MAX_BATCH_REQUESTS", 2), ("MAX_BATCH_BYTES", 33_000)])
def test_requests_above_batch_limit_go_in_next_batch(
    start_server, make_judge, tmp_path, monkeypatch, limit, value
):
    monkeypatch.setattr(batch, limit, value)
    requests, responses, rounds = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl", []
    responses.touch()
    for _ in range(3):
        judge = make_judge(start_server(), key=None, routing={"batch_out": requests, "batch_in": [responses]})
        results = [judge.judge_trace(make_refund_trace(f"A-{n}"), FAILED_CONTEXT) for n in range(3)]
        judge.close()
        rounds.append((process_batch(requests, responses), "2 of 3 requests" in " ".join(judge.notes)))
    assert rounds == [(2, True), (1, False), (0, False)] and all(map(is_clean, results))


def test_agent_keeps_provider_key_shared_with_judge():
    shared = ["ANTHROPIC_API_KEY", "HF_TOKEN", "OPENAI_API_KEY"]
    environment = dict.fromkeys([*shared, "MAST_JUDGE_API_KEY", "INPUT_API_KEY", "STRAY_COPY"], API_KEY)
    assert sorted(build_agent_environment(environment)) == shared
