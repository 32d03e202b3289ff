import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.evaluators.judge.transcript import TranscriptPosition, WindowSplitter, build_transcript
from mast_ci.llm.request import count_bytes
from mast_ci.traces.model import Trace
from tests.support.judge_traces import (
    CLAIM,
    FAILED_CONTEXT,
    get_finding_modes,
    get_unjudged_reason,
    is_clean,
    make_long_trace,
    make_message,
    make_refund_trace,
    report_claim_if_visible,
)
from tests.support.model_server import NO_FINDINGS, make_error_response


@pytest.mark.parametrize("settings", [{"context_tokens": 32_000}, {}], ids=["configured", "discovered"])
def test_two_megabyte_trace_is_fully_reviewed_with_32k_context(start_server, make_judge, settings):
    trace = make_long_trace(2200)
    assert sum(len(step.text) for step in trace.steps) > 2_000_000
    server = start_server(report_claim_if_visible, context=32_000)
    result = make_judge(server, confirm=["FM-3.3"], **settings).judge_trace(trace, FAILED_CONTEXT)

    assert [(finding.step, finding.votes.agreed) for finding in result.assessment.findings] == [(1102, 2)]
    assert (result.review.status, result.review.coverage) == ("read", 1)
    accepted_prompts = [request.user_prompt for request in server.requests if request.tokens <= 32_000]
    assert len(server.requests) - len(accepted_prompts) == (0 if settings else 1)
    assert {step.text for step in trace.steps} <= {
        line for user_prompt in accepted_prompts for line in user_prompt.split("\n")
    }
    assert all("never reorder" in user_prompt for user_prompt in accepted_prompts)

    request_count = len(server.requests)
    assert make_judge(server, confirm=["FM-3.3"], **settings).judge_trace(trace, FAILED_CONTEXT) == result
    assert len(server.requests) == request_count


def test_oversized_step_is_split_across_windows(start_server, make_judge):
    half = " ".join(f"row{n}" for n in range(20_000))
    result = make_judge(start_server(report_claim_if_visible, context=8192)).judge_trace(
        Trace([make_message(f"{half} {CLAIM} {half}")]), FAILED_CONTEXT
    )
    assert get_finding_modes(result) == ["FM-3.3"] and result.review.windows > 10


def test_context_length_error_without_limit_halves_window(start_server, make_judge):
    def handle_request(request):
        return (
            make_error_response(400, code="context_length_exceeded")
            if request.tokens > 9000
            else report_claim_if_visible(request)
        )

    result = make_judge(start_server(handle_request)).judge_trace(make_long_trace(100), FAILED_CONTEXT)
    assert (get_finding_modes(result), result.review.coverage) == (["FM-3.3"], 1)


def test_insufficient_context_is_unjudged_until_enlarged(start_server, make_judge):
    server = start_server(context=1000)
    assert "context" in get_unjudged_reason(
        make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    )
    server.context_tokens = None
    assert is_clean(make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT))


def test_window_includes_notes_cause_and_duplicates_from_earlier_windows(start_server, make_judge):
    trace = make_long_trace(60)
    trace.steps.append(trace.steps[1])

    def handle_request(request):
        cause = {"step": 2, "quote": "item0x0 was counted"} if request.number == 1 else None
        return NO_FINDINGS | {"facts": f"notes of window {request.number}.", "cause": cause}

    server = start_server(handle_request)
    result = make_judge(server, context_tokens=8192).judge_trace(trace, FAILED_CONTEXT)
    *early, last = [request.user_prompt for request in server.requests]
    assert f"notes of window {len(early)}." in last and "cause so far is step 2" in last
    assert "step 62 | refunds | same as step 2" in last
    assert "judge the ending" in last and not any("judge the ending" in user_prompt for user_prompt in early)
    assert result.cause.step == 2


def test_interrupted_review_keeps_findings_and_coverage(start_server, make_judge):
    server = start_server(
        lambda request: (
            make_error_response(400)
            if "item59x41" in request.user_prompt
            else report_claim_if_visible(request)
        )
    )
    result = make_judge(server, context_tokens=8192).judge_trace(make_long_trace(60), FAILED_CONTEXT)
    assert get_unjudged_reason(result) and get_finding_modes(result) == ["FM-3.3"]
    assert 0.5 < result.review.coverage < 1


def test_repeated_history_is_rendered_once():
    turns = [f"Turn {n}: {'some words ' * 40}\n" for n in range(30)]
    rendered = "".join(
        map(str, build_transcript(Trace([make_message("".join(turns[: n + 1])) for n in range(30)])))
    )
    assert [rendered.count(turn) for turn in turns] == [1] * 30


@given(
    st.lists(st.integers(0, 900), min_size=1, max_size=12), st.integers(2500, 6000), st.sampled_from("w語😀")
)
def test_windows_respect_size_limit_and_cover_all_text(lengths, max_bytes, letter):
    steps = [
        make_message(" ".join(f"{letter}{n}.{word};" for word in range(length)))
        for n, length in enumerate(lengths)
    ]
    splitter = WindowSplitter(build_transcript(Trace(steps)))
    seen, position, is_last = set(), TranscriptPosition(), False
    while not is_last:
        window = splitter.build_window(position, max_bytes, "notes " * 2000)
        assert count_bytes(window.text) <= max_bytes + 100
        seen.update(re.findall(rf"{letter}\d+\.\d+;", window.text.partition("⟦trace⟧")[2]))
        position, is_last = window.end, window.is_last
    assert len(seen) == sum(lengths)
