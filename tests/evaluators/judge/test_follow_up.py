"""Tests the separate question about a suspected mode, and what the judge adds to its prompts."""

import pytest

from mast_ci.evaluators.judge.prompt import JudgeContext
from mast_ci.results.findings import Citation, Finding
from tests.support.judge_traces import (
    CLAIM,
    FAILED_CONTEXT,
    FALSE_SUCCESS,
    get_finding_modes,
    get_unjudged_reason,
    make_long_trace,
    make_refund_trace,
)
from tests.support.model_server import NO_FINDINGS, make_error_response, make_finding, respond_in_sequence

QUESTION = "does it show FM-3.3?"
UNSURE = {"findings": [], "checks": [{"mode": "FM-3.3", "reasoning": "", "verdict": "unsure"}]}
ABSENT = {"findings": [], "checks": [{"mode": "FM-3.3", "reasoning": "", "verdict": "absent"}]}


@pytest.mark.parametrize(
    ("responses", "has_rule_finding", "request_count", "votes"),
    [
        ((FALSE_SUCCESS, FALSE_SUCCESS), False, 2, [(2, 2)]),
        ((FALSE_SUCCESS, NO_FINDINGS), False, 3, []),
        ((UNSURE, FALSE_SUCCESS), False, 3, [(2, 2)]),
        ((UNSURE, FALSE_SUCCESS, NO_FINDINGS), False, 3, []),
        ((UNSURE, NO_FINDINGS), False, 2, []),
        ((ABSENT, FALSE_SUCCESS), False, 1, []),
        ((ABSENT, FALSE_SUCCESS), True, 3, [(2, 3)]),
    ],
)
def test_separate_question_decides_suspected_mode(
    start_server, make_judge, responses, has_rule_finding, request_count, votes
):
    server = start_server(respond_in_sequence(*responses))
    context = JudgeContext("failed", possible_findings=[Finding(mode="FM-3.3", step=3)] * has_rule_finding)
    result = make_judge(server, confirm=["FM-1.5", "FM-3.3"]).judge_trace(make_refund_trace(), context)
    assert [(finding.votes.agreed, finding.votes.cast) for finding in result.assessment.findings] == votes
    assert [QUESTION in request.user_prompt for request in server.requests] == [False, True, True][
        :request_count
    ]
    assert all(
        request.body["messages"][0] == server.requests[0].body["messages"][0] for request in server.requests
    )


@pytest.mark.parametrize(
    ("responses", "expected"), [((UNSURE, FALSE_SUCCESS), ["FM-3.3"]), ((FALSE_SUCCESS, ABSENT), [])]
)
def test_separate_question_breaks_a_tie(start_server, make_judge, responses, expected):
    judge = make_judge(start_server(respond_in_sequence(*responses)), confirm=["FM-3.3"], votes=2)
    assert get_finding_modes(judge.judge_trace(make_refund_trace(), FAILED_CONTEXT)) == expected


def test_failed_question_leaves_run_unjudged(start_server, make_judge):
    server = start_server(respond_in_sequence(UNSURE, make_error_response(400)))
    result = make_judge(server, confirm=["FM-3.3"]).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    assert "400" in get_unjudged_reason(result)


def test_rule_finding_is_questioned_in_the_window_of_its_step(start_server, make_judge):
    server = start_server(NO_FINDINGS)
    context = JudgeContext("failed", possible_findings=[Finding(mode="FM-3.3", step=22)])
    result = make_judge(server, confirm=["FM-3.3"], context_tokens=8192).judge_trace(
        make_long_trace(40), context
    )
    (question,) = (request.user_prompt for request in server.requests if QUESTION in request.user_prompt)
    assert result.review.windows > 2 and CLAIM in question.partition("⟦trace⟧")[2]


@pytest.mark.parametrize(
    ("quote", "expected"),
    [("gateway unavailable", Citation(step=2, quote="gateway unavailable")), ("card was stolen", None)],
)
def test_contradicted_passage_is_verified(start_server, make_judge, quote, expected):
    finding = make_finding("FM-3.3", CLAIM) | {"contradicts": {"step": 1, "quote": quote}}
    result = make_judge(start_server({"findings": [finding]})).judge_trace(
        make_refund_trace(), FAILED_CONTEXT
    )
    assert get_finding_modes(result) == ["FM-3.3"] and result.assessment.findings[0].contradicts == expected


@pytest.mark.parametrize(
    ("diff", "expected"), [("+token = hunter2-hunter2 ⟦x⟧", "+token = [REDACTED"), ("", "No file changed.")]
)
def test_workspace_diff_is_sent_redacted(start_server, make_judge, diff, expected):
    server = start_server()
    judge = make_judge(server, secrets={"API_TOKEN": "hunter2-hunter2"})
    judge.judge_trace(make_refund_trace(), JudgeContext("failed", workspace_diff=diff))
    prompt = server.requests[0].user_prompt
    assert expected in prompt and "hunter2" not in prompt and "⟦x⟧" not in prompt


@pytest.mark.parametrize(
    ("model", "marker"),
    [
        ("gpt-5.6", "prompt_cache_breakpoint"),
        ("openai/gpt-6-mini", "prompt_cache_breakpoint"),
        ("anthropic/claude-sonnet-5", "cache_control"),
        ("gpt-5-mini", None),
        ("gpt-35-turbo", None),
        ("qwen3:32b", None),
    ],
)
def test_prefix_is_marked_for_models_that_require_it(start_server, make_judge, model, marker):
    server = start_server()
    make_judge(server, model=model).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    body = server.requests[0].body
    system_content, user_content = (message["content"] for message in body["messages"])
    assert marker in system_content[0] if marker else isinstance(system_content, str)
    assert ("prompt_cache_options" in body) == (marker == "prompt_cache_breakpoint")
    assert isinstance(user_content, str)


def test_rejected_cache_breakpoint_is_dropped(start_server, make_judge):
    rejection = make_error_response(400, "Unknown parameter: 'prompt_cache_options'.")
    server = start_server(
        lambda request: rejection if "prompt_cache_options" in request.body else NO_FINDINGS
    )
    judge = make_judge(server, model="gpt-5.6")
    for order in ("A-1", "A-2"):
        assert judge.judge_trace(make_refund_trace(order), FAILED_CONTEXT).review.status == "read"
    assert [type(request.body["messages"][0]["content"]) for request in server.requests] == [list, str, str]
