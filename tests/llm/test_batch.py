import json
import re

import pytest

from mast_ci.errors import MastError
from tests.support.judge_traces import (
    FABRICATED_QUOTE,
    FAILED_CONTEXT,
    FALSE_SUCCESS,
    get_finding_modes,
    get_unjudged_reason,
    is_clean,
    make_long_trace,
    make_refund_trace,
    report_claim_if_visible,
)
from tests.support.model_server import NO_FINDINGS, make_completion, make_error_response, process_batch


@pytest.fixture
def run_rounds(start_server, make_judge, tmp_path):
    """Return a function that processes batches until none is pending, and returns the results and batch
    sizes.
    """
    server = start_server(make_error_response(500))

    def run_batches(traces, answer):
        output_file, responses, batch_sizes = tmp_path / "out.jsonl", [], []
        for number in range(20):
            judge = make_judge(
                server,
                confirm=["FM-3.3"],
                key=None,
                routing={"batch_out": output_file, "batch_in": responses},
            )
            results = [judge.judge_trace(trace, FAILED_CONTEXT) for trace in traces]
            judge.close()
            responses = [tmp_path / f"replies-{number}.jsonl"]
            if not (requests := process_batch(output_file, responses[0], answer)):
                assert not server.requests
                return results, batch_sizes
            batch_sizes.append(requests)
        raise AssertionError(f"requests are still pending after 20 rounds: {batch_sizes}")

    return run_batches


def test_votes_require_second_batch(run_rounds):
    results, batch_sizes = run_rounds(
        [make_refund_trace("A-1"), make_refund_trace("A-2"), make_refund_trace("A-2")], FALSE_SUCCESS
    )
    assert ([get_finding_modes(result) for result in results], batch_sizes) == ([["FM-3.3"]] * 3, [2, 4])


def test_fabricated_quote_is_retried_in_next_batch(run_rounds):
    (result,), batch_sizes = run_rounds([make_refund_trace()], FABRICATED_QUOTE)
    assert (get_finding_modes(result), len(result.review.unproven), batch_sizes) == ([], 1, [1, 1])


def test_invalid_response_is_retried_in_next_batch(run_rounds):
    (result,), batch_sizes = run_rounds(
        [make_refund_trace()], lambda request: NO_FINDINGS if "earlier reply" in request.text else "Hmm"
    )
    assert is_clean(result) and batch_sizes == [1, 1]


@pytest.mark.parametrize(
    "invalid_response",
    ["Hmm", make_error_response(400), lambda request: make_completion(request, NO_FINDINGS, prompt_tokens=9)],
    ids=["prose", "400", "cut"],
)
def test_batches_terminate_when_responses_stay_invalid(
    run_rounds, start_server, make_judge, invalid_response
):
    def handle_request(request):
        if "A-2" in request.user_prompt and "Answer one question" not in request.user_prompt:
            return FALSE_SUCCESS
        return invalid_response(request) if callable(invalid_response) else invalid_response

    results, _ = run_rounds([make_refund_trace("A-1"), make_refund_trace("A-2")], handle_request)
    assert all(map(get_unjudged_reason, results))
    assert is_clean(make_judge(start_server()).judge_trace(make_refund_trace("A-1"), FAILED_CONTEXT))


def test_context_length_error_splits_trace_into_windows(run_rounds):
    def handle_request(request):
        return (
            make_error_response(400, "maximum context length is 16000")
            if request.tokens > 16_000
            else report_claim_if_visible(request)
        )

    (result,), _ = run_rounds([make_long_trace(80)], handle_request)
    assert (get_finding_modes(result), result.review.coverage) == (
        ["FM-3.3"],
        1,
    ) and result.review.windows > 1


@pytest.fixture
def requests_file(start_server, make_judge, tmp_path):
    output_file = tmp_path / "out.jsonl"
    judge = make_judge(start_server(), routing={"batch_out": output_file})
    for order in ("A-1", "A-2", "A-3"):
        assert "--batch-in" in get_unjudged_reason(
            judge.judge_trace(make_refund_trace(order), FAILED_CONTEXT)
        )
    judge.close()
    assert "Wrote 3 requests" in judge.notes[0]
    return output_file


def test_requests_file_uses_openai_batch_format(requests_file):
    for line in map(json.loads, requests_file.read_text().splitlines()):
        assert re.fullmatch(r"[0-9a-f]{32}-1", line["custom_id"])
        assert (line["method"], line["url"], line["body"]["model"]) == ("POST", "/v1/chat/completions", "any")
        assert "temperature" not in line["body"]


@pytest.mark.parametrize("key", [None, "a-key"])
def test_missing_responses_are_requested_live_only_with_key(
    start_server, make_judge, requests_file, tmp_path, key
):
    answers = {"A-1": NO_FINDINGS, "A-2": "Hmm", "A-3": make_error_response(500)}
    responses = tmp_path / "replies.jsonl"
    process_batch(
        requests_file, responses, lambda request: answers[re.search(r"A-\d", request.user_prompt)[0]]
    )
    unmatched_response = {"custom_id": "other", "response": None, "error": {"code": "batch_expired"}}
    responses.write_text(f"\ufeff{responses.read_text()}\r\n{json.dumps(unmatched_response)}\r\n")
    server = start_server()
    judge = make_judge(server, key=key, routing={"batch_in": [responses]})
    assert [is_clean(judge.judge_trace(make_refund_trace(order), FAILED_CONTEXT)) for order in answers] == [
        True,
        bool(key),
        bool(key),
    ]
    assert len(server.requests) == (2 if key else 0)
    assert judge.notes == [
        "Batch responses: 1 imported, 1 failed at the provider, 1 matching no request, 1 rejected."
    ]


def test_requests_file_is_rejected_as_batch_output(start_server, make_judge, requests_file):
    with pytest.raises(MastError, match=r"out\.jsonl:1: is not a batch response"):
        make_judge(start_server(), routing={"batch_in": [requests_file]})


def test_dry_run_estimates_usage_without_requests(start_server, make_judge):
    server = start_server()
    traces = [make_refund_trace(), make_refund_trace(), make_long_trace(100)]
    dry, real = (make_judge(server, context_tokens=16_000, routing={"dry_run": dry}) for dry in (True, False))
    assert all("dry run" in get_unjudged_reason(dry.judge_trace(trace, FAILED_CONTEXT)) for trace in traces)
    assert not server.requests
    for trace in traces:
        real.judge_trace(trace, FAILED_CONTEXT)
    requests, tokens = re.search(r"(\d+) requests of about ([\d,]+)", dry.notes[0]).groups()
    assert int(requests) == real.usage.requests
    assert int(tokens.replace(",", "")) == pytest.approx(real.usage.input_tokens, rel=0.05)
