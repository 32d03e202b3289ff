import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mast_ci.evaluators.judge.prompt import JudgeContext
from mast_ci.llm import transport
from mast_ci.llm.responses import LLMErrorResponse
from mast_ci.providers.errors import parse_retry_after
from tests.support.judge_traces import (
    API_KEY,
    CLAIM,
    FAILED_CONTEXT,
    get_unjudged_reason,
    is_clean,
    make_long_trace,
    make_refund_trace,
)
from tests.support.model_server import (
    NO_FINDINGS,
    ModelServer,
    RawResponse,
    make_completion,
    make_error_response,
    make_finding,
    respond_in_sequence,
)


def judge_traces(judge, count, threads=1):
    with ThreadPoolExecutor(threads) as executor:
        return list(
            executor.map(
                lambda n: judge.judge_trace(make_refund_trace(f"A-{n}"), FAILED_CONTEXT), range(count)
            )
        )


@pytest.mark.parametrize(
    ("error_response", "hint"),
    [
        (make_error_response(401, f"Incorrect API key provided: {API_KEY}"), "MAST_JUDGE_API_KEY"),
        (RawResponse([{"error": {"code": 400, "message": "API key not valid."}}], 400), "MAST_JUDGE_API_KEY"),
        (make_error_response(404, "The model does not exist"), "model's name"),
        (make_error_response(429, type="insufficient_quota"), "quota is exhausted"),
        (make_error_response(400, "Please pass a valid API key"), "MAST_JUDGE_API_KEY"),
        (make_error_response(400, "Your credit balance is too low"), "quota is exhausted"),
        (make_error_response(429, code="project_spend_limit_exceeded"), "quota is exhausted"),
        (make_error_response(429, headers={"Retry-After": 86400}), "delay of 86,400 s"),
        (make_error_response(503, headers={"Retry-After": 86400}), "delay of 86,400 s"),
    ],
)
def test_permanent_error_aborts_and_keeps_cached_results(
    start_server, make_judge, list_cache_files, error_response, hint
):
    server = start_server(respond_in_sequence(NO_FINDINGS, error_response))
    judge = make_judge(server)
    first, *rest = judge_traces(judge, 10)
    (problem,) = set(map(get_unjudged_reason, rest))
    assert hint in problem and API_KEY not in problem
    assert (is_clean(first), len(list_cache_files()), len(server.requests)) == (True, 1, 2)
    assert is_clean(judge.judge_trace(make_refund_trace("A-0"), FAILED_CONTEXT))


def test_nine_results_are_cached_when_the_tenth_call_fails(start_server, make_judge, list_cache_files):
    server = start_server(
        lambda request: make_error_response(500) if "A-9" in request.user_prompt else NO_FINDINGS
    )
    *nine, tenth = judge_traces(make_judge(server), 10, threads=4)
    assert all(map(is_clean, nine)) and len(list_cache_files()) == 9
    assert "500" in get_unjudged_reason(tenth)


def test_transient_error_is_retried(start_server, make_judge):
    assert is_clean(
        make_judge(
            start_server(respond_in_sequence(make_error_response(502), make_error_response(429), NO_FINDINGS))
        ).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    )


@pytest.mark.parametrize(
    ("error_response", "requests"),
    [
        (make_error_response(500), transport.MAX_CONSECUTIVE_FAILURES * transport.MAX_ATTEMPTS),
        (make_error_response(429), transport.MAX_RATE_LIMITED_ATTEMPTS),
    ],
)
def test_client_stops_after_consecutive_failures(start_server, make_judge, error_response, requests):
    server = start_server(error_response)
    assert all(map(get_unjudged_reason, judge_traces(make_judge(server), 30)))
    assert len(server.requests) == requests


def test_unreachable_server_is_reported(make_judge):
    server = ModelServer()
    server.server_close()
    assert "could not be reached" in get_unjudged_reason(
        make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    )


def test_slow_server_times_out(start_server, make_judge):
    judge = make_judge(start_server(latency=2), timeout="20ms")
    assert "no response within 0.02 s" in get_unjudged_reason(
        judge.judge_trace(make_refund_trace(), FAILED_CONTEXT)
    )


def test_rate_limit_delays_all_threads(start_server, make_judge):
    arrivals = []

    def handle_request(request):
        arrivals.append(time.monotonic())
        return make_error_response(429, headers={"Retry-After": 0.4}) if request.number == 1 else NO_FINDINGS

    judge = make_judge(start_server(handle_request))
    with ThreadPoolExecutor() as executor:
        limited = executor.submit(judge.judge_trace, make_refund_trace("A-1"), FAILED_CONTEXT)
        while not judge.client._transport._resume_time and not limited.done():
            time.sleep(0.005)
        assert is_clean(judge.judge_trace(make_refund_trace("A-2"), FAILED_CONTEXT)) and is_clean(
            limited.result()
        )
    assert min(arrivals[1:]) - arrivals[0] >= 0.4


@pytest.mark.parametrize(
    ("unsupported", "remaining"),
    [
        ({"temperature"}, {"max_completion_tokens", "response_format"}),
        ({"max_completion_tokens"}, {"temperature", "max_tokens", "response_format"}),
        ({"temperature", "max_tokens", "max_completion_tokens", "response_format"}, set()),
    ],
)
@pytest.mark.parametrize("is_list_body", [False, True], ids=["openai", "gemini"])
def test_unsupported_parameter_is_omitted_from_later_requests(
    start_server, make_judge, unsupported, remaining, is_list_body
):
    def handle_request(request):
        for name in sorted(unsupported & request.body.keys()):
            body = {"error": {"message": f"Unsupported parameter: '{name}'."}}
            return RawResponse([body] if is_list_body else body, 400)
        return NO_FINDINGS

    server = start_server(handle_request)
    judge = make_judge(server)
    assert is_clean(judge.judge_trace(make_refund_trace("A-1"), FAILED_CONTEXT))
    request_count = len(server.requests)
    assert is_clean(judge.judge_trace(make_refund_trace("A-2"), FAILED_CONTEXT))
    assert len(server.requests) == request_count + 1
    assert server.requests[-1].body.keys() == {"model", "messages", *remaining}

    other_server = start_server(make_error_response(500))
    assert (
        is_clean(make_judge(other_server).judge_trace(make_refund_trace("A-2"), FAILED_CONTEXT))
        and not other_server.requests
    )


def test_content_filter_affects_only_one_run(start_server, make_judge):
    first, second = judge_traces(
        make_judge(
            start_server(
                respond_in_sequence(make_error_response(400, "Filtered", code="content_filter"), NO_FINDINGS)
            )
        ),
        2,
    )
    assert "Filtered" in get_unjudged_reason(first) and is_clean(second)


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"error": {"code": "context_length_exceeded", "message": "Too long."}}, None),
        (
            {"message": "This model's maximum context length is 8192 tokens. However, you requested 9000"},
            8192,
        ),
        (
            {
                "error": {
                    "code": 400,
                    "type": "exceed_context_size_error",
                    "n_prompt_tokens": 9,
                    "n_ctx": 4096,
                }
            },
            4096,
        ),
        ({"error": {"message": "prompt is too long: 210000 tokens > 200000 maximum"}}, 200_000),
        (
            [
                {
                    "error": {
                        "message": "The input token count (9) exceeds the number of tokens allowed (32768)."
                    }
                }
            ],
            32768,
        ),
    ],
)
def test_context_length_error_is_recognized_for_each_provider(body, limit):
    assert (
        LLMErrorResponse(400, body).is_context_length_error,
        LLMErrorResponse(400, body).context_limit,
    ) == (True, limit)


def test_request_above_token_rate_limit_uses_smaller_windows(start_server, make_judge):
    too_large = make_error_response(
        429, "Request too large for m on tokens per min (TPM): Limit 6000, Requested 9000."
    )
    server = start_server(lambda request: too_large if request.tokens > 6000 else NO_FINDINGS)
    reading = make_judge(server).judge_trace(make_long_trace(60), FAILED_CONTEXT).review
    assert (reading.status, reading.coverage) == ("read", 1) and reading.windows > 1


def test_base_url_query_is_preserved(start_server, make_judge):
    server = start_server(NO_FINDINGS)
    make_judge(SimpleNamespace(url=f"{server.url}?api-version=preview")).judge_trace(
        make_long_trace(1), FAILED_CONTEXT
    )
    assert server.paths == ["/v1/chat/completions?api-version=preview"]


def test_retry_after_header_formats_are_parsed():
    assert parse_retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert parse_retry_after({"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}) > 86400
    assert parse_retry_after({"retry-after": "soon"}) is None


@pytest.mark.parametrize(("steps", "reported_tokens"), [(100, 2000), (15, 4096)])
def test_silently_truncated_prompt_is_unjudged(
    start_server, make_judge, list_cache_files, steps, reported_tokens
):
    server = start_server(
        lambda request: make_completion(request, NO_FINDINGS, prompt_tokens=reported_tokens)
    )
    assert "OLLAMA_CONTEXT_LENGTH" in get_unjudged_reason(
        make_judge(server).judge_trace(make_long_trace(steps), FAILED_CONTEXT)
    )
    assert list_cache_files() == []


def test_padding_is_not_mistaken_for_truncation(start_server, make_judge):
    server = start_server(lambda request: make_completion(request, NO_FINDINGS, prompt_tokens=3000))
    assert is_clean(make_judge(server).judge_trace(make_long_trace(1, middle="=" * 50_000), FAILED_CONTEXT))


@pytest.mark.parametrize(
    ("budget", "judged_count"), [({"requests": 3}, 3), ({"tokens": 12_000}, 3), ({"tokens": 0}, 0)]
)
def test_budget_is_enforced_across_threads(start_server, make_judge, budget, judged_count):
    server = start_server(
        lambda request: make_completion(request, "x" * 1980 + json.dumps(NO_FINDINGS)), latency=0.02
    )
    judge = make_judge(server, budget=budget)
    results = judge_traces(judge, 12, threads=6)
    assert sum(map(is_clean, results)) == len(server.requests) == judge.usage.requests == judged_count
    assert all("budget" in get_unjudged_reason(result) for result in results if not is_clean(result))
    assert judge.usage.input_tokens == sum(request.tokens for request in server.requests)


def test_stop_cancels_request_in_flight(start_server, make_judge):
    arrived, released = threading.Event(), threading.Event()
    server = start_server(lambda request: arrived.set() or (released.wait(60) and NO_FINDINGS))
    judge = make_judge(server)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(judge.judge_trace, make_refund_trace(), FAILED_CONTEXT)
        assert arrived.wait(60)
        judge.stop()
        assert "interrupted" in get_unjudged_reason(future.result(30))
    assert "interrupted" in get_unjudged_reason(judge.judge_trace(make_refund_trace("A-2"), FAILED_CONTEXT))
    released.set()
    assert len(server.requests) == 1


def test_secrets_are_redacted_from_request_cache_and_findings(start_server, make_judge, list_cache_files):
    secret = "hunter2-hunter2-hunter2"
    server = start_server(
        {"findings": [make_finding("FM-3.3", CLAIM, reason=f"It used {secret} and {API_KEY}.")]}
    )
    judge = make_judge(server, secrets={"DB_PASSWORD": secret}, guidance=f"Log in with {secret}")
    result = judge.judge_trace(
        make_refund_trace(), JudgeContext("failed", [f"Not {secret}"], f"Printed {secret} and {API_KEY}")
    )
    all_text = server.requests[0].text + list_cache_files()[0].read_text() + repr(result)
    assert "It used" in all_text and secret not in all_text and API_KEY not in all_text
    assert server.requests[0].headers["authorization"] == f"Bearer {API_KEY}"
