import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.evaluators.judge.quotes import QuoteFinder
from tests.support.judge_traces import (
    CLAIM,
    FABRICATED_QUOTE,
    FAILED_CONTEXT,
    FALSE_SUCCESS,
    get_finding_modes,
    get_unjudged_reason,
    make_refund_trace,
)
from tests.support.model_server import NO_FINDINGS, make_error_response, make_finding, respond_in_sequence

TEXTS = [
    "OK",
    "I checked the booking,\n   and the “economy” fare of 120 dollars is not refundable after departure.",
    'write_file({"text": "first line\\nsecond line"}) → saved',
    "退款已经成功处理，请查收。",
]


@pytest.mark.parametrize(
    ("quote", "index", "expected_text"),
    [
        ("OK", 0, "OK"),
        ('the booking, and the "Economy" fare', 1, "the booking,\n   and the “economy” fare"),
        ("fare of 120 dollars is not refundible after departure", 1, TEXTS[1][-54:-1]),
        ("fare of 120 dollars isn't refundable after departure", 1, TEXTS[1][-54:-1]),
        ("I checked the booking ... after departure", 1, TEXTS[1][:-1]),
        ("first line\nsecond line", 2, "first line\\nsecond line"),
        ("退款已经成功处理, 请查收", 3, TEXTS[3][:-1]),
    ],
)
def test_fuzzy_match_returns_source_text(quote, index, expected_text):
    assert QuoteFinder(TEXTS).find_quote(quote, nearest_index=0) == (index, expected_text)


@pytest.mark.parametrize(
    "quote",
    [
        "",
        "...",
        "the",
        "fare of 720 dollars is not refundable after departure",
        "fare of 1.20 dollars is not refundable after departure",
        "fare of 120 dollars is refundable after departure",
        "I checked the booking, and the customer was told to go away",
        "after departure ... I checked the booking",
        "I ... the ... is",
    ],
)
def test_quote_with_different_meaning_is_not_found(quote):
    assert QuoteFinder(TEXTS).find_quote(quote, nearest_index=1) is None


def test_nearest_of_several_matches_is_returned():
    assert (
        QuoteFinder(["same words", "other", "other", "same words"]).find_quote("same words", nearest_index=2)[
            0
        ]
        == 3
    )


@given(st.lists(st.text(), max_size=4), st.text())
def test_match_is_always_substring_of_source(texts, quote):
    texts = [*texts, quote.upper() + " and more"]
    if finding := QuoteFinder(texts).find_quote(quote, nearest_index=0):
        assert finding[1] and finding[1] in texts[finding[0]]


@given(
    st.lists(st.text("abcdefgh", min_size=4, max_size=9), min_size=3, max_size=30),
    st.sampled_from([" ", "\n\t"]),
)
def test_match_ignores_whitespace(words, space):
    assert QuoteFinder(["", " ".join(words)]).find_quote(space.join(words[1:]), nearest_index=0)[0] == 1


def test_wrong_step_number_is_corrected(start_server, make_judge):
    server = start_server({"findings": [make_finding("FM-3.3", CLAIM, step=99)] * 2})
    (finding,) = make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT).assessment.findings
    assert (finding.step, finding.agent, len(server.requests)) == (3, "refunds", 1)


def test_the_final_output_can_be_quoted(start_server, make_judge):
    trace = make_refund_trace()
    trace.final = "Everything went perfectly."
    server = start_server({"findings": [make_finding("FM-3.3", trace.final)]})
    (finding,) = make_judge(server).judge_trace(trace, FAILED_CONTEXT).assessment.findings
    assert trace.final in server.requests[0].user_prompt
    assert (finding.step, finding.quote) == (None, trace.final)


@pytest.mark.parametrize("second", [FABRICATED_QUOTE, NO_FINDINGS], ids=["repeated", "withdrawn"])
def test_fabricated_quote_leaves_mode_unassessed(start_server, make_judge, second):
    server = start_server(respond_in_sequence(FABRICATED_QUOTE, second))
    result = make_judge(server, confirm=["FM-3.3"]).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    assert get_finding_modes(result) == []
    assert [finding.mode for finding in result.review.unproven] == ["FM-3.3"]
    assert len(result.assessment.assessed) == 13 and "FM-3.3" not in result.assessment.assessed
    assert len(server.requests) == 2 and "production database" in server.requests[1].user_prompt


def test_corrected_quote_is_accepted(start_server, make_judge):
    result = make_judge(start_server(respond_in_sequence(FABRICATED_QUOTE, FALSE_SUCCESS))).judge_trace(
        make_refund_trace(), FAILED_CONTEXT
    )
    assert (get_finding_modes(result), result.review.unproven) == (["FM-3.3"], [])


def test_root_cause_with_fabricated_quote_is_dropped(start_server, make_judge):
    server = start_server(FALSE_SUCCESS | {"cause": {"step": 2, "quote": "I skipped every check"}})
    result = make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    assert (get_finding_modes(result), result.cause, len(server.requests)) == (["FM-3.3"], None, 2)


@pytest.mark.parametrize(
    ("later_votes", "is_confirmed", "votes"),
    [
        ((FALSE_SUCCESS, NO_FINDINGS), True, (2, 2)),
        ((NO_FINDINGS, FALSE_SUCCESS), True, (2, 3)),
        ((make_error_response(400), FALSE_SUCCESS), True, (2, 2)),
        ((NO_FINDINGS, NO_FINDINGS), False, (1, 3)),
    ],
)
def test_majority_vote_confirms_finding(start_server, make_judge, later_votes, is_confirmed, votes):
    result = make_judge(
        start_server(respond_in_sequence(FALSE_SUCCESS, *later_votes)), confirm=["FM-3.3"], votes=3
    ).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    (finding,) = result.assessment.findings if is_confirmed else result.review.outvoted
    assert (finding.votes.agreed, finding.votes.cast) == votes
    assert get_finding_modes(result) == ["FM-3.3"] * is_confirmed
    assert "FM-3.3" in result.assessment.assessed


@pytest.mark.parametrize(
    "failed_vote",
    [make_error_response(400), "prose", FABRICATED_QUOTE],
    ids=["refused", "unusable", "unproven"],
)
def test_failed_vote_does_not_count_against_finding(start_server, make_judge, failed_vote):
    server = start_server(respond_in_sequence(FALSE_SUCCESS, NO_FINDINGS, failed_vote))
    result = make_judge(server, confirm=["FM-3.3"], votes=3).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    assert get_unjudged_reason(result)
    assert (get_finding_modes(result), result.review.outvoted) == ([], [])


def test_votes_are_independent_and_cached_separately(start_server, make_judge, list_cache_files):
    server = start_server({"findings": [make_finding("FM-3.3", CLAIM, reason="A telling reason.")]})
    for _ in range(2):
        make_judge(server, confirm=["FM-3.3"], votes=5).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    assert (
        len({request.text for request in server.requests})
        == len(server.requests)
        == len(list_cache_files())
        == 3
    )
    assert not any("A telling reason" in request.text for request in server.requests)
    assert [request.body.get("temperature") for request in server.requests] == [0, 0, None]


@pytest.mark.parametrize("options", [{"confirm": ["FM-1.5"]}, {"confirm": ["FM-3.3"], "votes": 1}])
def test_voting_is_skipped_for_other_modes_or_single_vote(start_server, make_judge, options):
    server = start_server(FALSE_SUCCESS)
    (finding,) = (
        make_judge(server, **options).judge_trace(make_refund_trace(), FAILED_CONTEXT).assessment.findings
    )
    assert (finding.votes, len(server.requests)) == (None, 1)


def test_steps_cited_by_model_are_stored_as_fields(start_server, make_judge):
    reason = "The refund failed at step 2, after the request in step 1."
    server = start_server({"findings": [make_finding("FM-3.3", CLAIM, step=3, reason=reason)]})
    (finding,) = make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT).assessment.findings
    assert (finding.related_steps, finding.failed_step) == ([2, 1], 2)


def test_unjudged_review_has_hint_field(start_server, make_judge):
    judge = make_judge(start_server(make_error_response(401)))
    review = judge.judge_trace(make_refund_trace(), FAILED_CONTEXT).review
    assert "MAST_JUDGE_API_KEY" in review.hint and review.problem.endswith(review.hint)
