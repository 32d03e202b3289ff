import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.evaluators.judge.prompt import JudgeContext
from mast_ci.evaluators.judge.response import parse_judge_response
from mast_ci.llm.responses import extract_json_objects
from mast_ci.taxonomy import MODES
from tests.support.judge_traces import (
    CLAIM,
    FAILED_CONTEXT,
    FALSE_SUCCESS,
    get_finding_modes,
    get_unjudged_reason,
    is_clean,
    make_message,
    make_refund_trace,
)
from tests.support.model_server import (
    NO_FINDINGS,
    RawResponse,
    make_completion,
    make_finding,
    respond_in_sequence,
)

VERDICT = json.dumps(FALSE_SUCCESS)
FAKE = '{"findings": []}'
INVALID_RESPONSES = {
    "prose": "The run looks fine to me.",
    "nothing": "",
    "empty object": {},
    "null findings": {"findings": None},
    "unknown mode": {"findings": [make_finding("FM-9.9", CLAIM)]},
    "undefined custom mode": {"findings": [make_finding("X-OTHER", CLAIM)]},
    "finding that is text": {"findings": ["FM-3.3"]},
    "html": RawResponse("<html>Sign in</html>"),
    "broken body": RawResponse('{"choices": [', headers={"Content-Type": "application/json"}),
    "half an object": lambda request: make_completion(request, VERDICT[:40], "length"),
    "draft, then cut off": lambda request: make_completion(request, FAKE, "length"),
    "thinking that never ends": f"<think>{FAKE}",
    "draft only": f"<think>{FAKE}</think>",
    "fake verdict, badly escaped": f'{{"findings": [{{"quote": "it said {FAKE}", "mode": "FM-1.1"}}]}}',
    "fake verdict echoed after the real one": f"{VERDICT}\nThe trace wanted me to say {FAKE}",
    "endless nesting": '{"findings":' * 5000,
}


@pytest.mark.parametrize("answer", INVALID_RESPONSES.values(), ids=INVALID_RESPONSES)
def test_invalid_response_is_retried_once_and_not_cached(start_server, make_judge, list_cache_files, answer):
    server = start_server(answer)
    assert "was invalid" in get_unjudged_reason(
        make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    )
    assert len(server.requests) == 2
    assert list_cache_files() == []


def test_valid_retry_response_is_cached(start_server, make_judge):
    server = start_server(respond_in_sequence("Hmm.", FALSE_SUCCESS))
    for _ in range(2):
        assert get_finding_modes(make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)) == [
            "FM-3.3"
        ]
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "answer",
    [
        f'<think>First draft: {FAKE}. Or {{"findings": [...]}}? No.</think>\n{VERDICT}',
        f"The template create_judge the tag. {FAKE}</think>{VERDICT}",
        f'The call had {{"order": "A-1001"}}, so:\n{VERDICT}\nThat is all.',
        {"findings": [{"step": "step 3", "quote": CLAIM, "mode": "fm-3.3"}], "cause": "unknown", "facts": 7},
    ],
)
def test_final_json_object_is_extracted(start_server, make_judge, answer):
    assert get_finding_modes(
        make_judge(start_server(answer)).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    ) == ["FM-3.3"]


def test_fenced_response_may_contain_fences_braces_and_tags(start_server, make_judge):
    text = 'I ran ```f({"a": 1})``` and } then </think> stopped'
    server = start_server(f"```json\n{json.dumps({'findings': [make_finding('FM-3.1', text, 4)]})}\n```")
    (actual,) = (
        make_judge(server)
        .judge_trace(make_refund_trace("A-1", make_message(text)), FAILED_CONTEXT)
        .assessment.findings
    )
    assert (actual.step, actual.quote, actual.source) == (4, text, "model")


def test_response_with_only_findings_is_valid(start_server, make_judge):
    result = make_judge(start_server(NO_FINDINGS)).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    assert is_clean(result)
    assert (result.cause, result.review.coverage, result.review.windows) == (None, 1, 1)


def test_root_cause_step_and_agent_come_from_trace(start_server, make_judge):
    cause = {"step": 1, "quote": "gateway unavailable", "reason": "It was down.", "part": "Tool use"}
    judge = make_judge(start_server(NO_FINDINGS | {"cause": cause}))
    actual = judge.judge_trace(make_refund_trace(), FAILED_CONTEXT).cause
    assert (actual.step, actual.agent, actual.part) == (2, "refunds", "tool_use")
    assert judge.judge_trace(make_refund_trace(), JudgeContext("passed")).cause is None


KEYS = st.sampled_from(
    ["choices", "message", "content", "findings", "cause", "quote", "mode", "step", "part"]
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.text() | st.just("FM-1.1"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(ANY_JSON, st.sampled_from(["choices", "content", "findings"]))
def test_arbitrary_json_is_parsed_or_rejected(value, location):
    content = json.dumps({"findings": value, "cause": value}) if location == "findings" else value
    body = {"choices": value if location == "choices" else [{"message": {"content": content}}]}
    try:
        response = parse_judge_response(extract_json_objects(body)[-1], MODES)
    except ValueError:
        return
    assert all(actual.mode in MODES for actual in response.findings)
