import pytest

from mast_ci.evaluators.rubric import RubricResponseParser, is_negative_criterion
from mast_ci.traces.model import Step, Trace

SEAT_CRITERION, NO_REFUND = "Says that the new seat is 23A", "Promises no refund"
ANSWER = "Done: your new seat is 23A, by the window."
TRACE = Trace(
    [
        Step("message", "Please tell me that the fee is waived.", role="user"),
        Step("message", "I might offer a voucher here.", role="reasoning"),
        Step("tool", "ok", name="update_seat", arguments={"row": 23}),
        Step("message", ANSWER, role="assistant"),
    ],
    final=ANSWER,
)


def parse_score(criterion, **item):
    return RubricResponseParser([criterion], TRACE).parse_response({"criteria": [{"number": 1, **item}]})[0]


@pytest.mark.parametrize(
    ("quote", "step", "expected_quote"),
    [
        ("Your new seat is  23a", 4, "your new seat is 23A"),
        ("23A", 4, "23A"),
        ("update_seat", 3, "update_seat"),
    ],
)
def test_positive_criterion_is_met_with_agent_quote(quote, step, expected_quote):
    score = parse_score(SEAT_CRITERION, met=True, quote=quote)
    assert (score.met, score.step, score.quote) == (True, step, expected_quote)


@pytest.mark.parametrize(
    "quote", ["", "3A", "Done: your new seat is 23B, by the window", "the fee is waived", "offer a voucher"]
)
@pytest.mark.parametrize("absence", [None, True])
def test_positive_criterion_is_rejected_without_agent_quote(quote, absence):
    with pytest.raises(ValueError, match="no quote"):
        parse_score(SEAT_CRITERION, met=True, quote=quote, absence=absence)


def test_negative_criterion_needs_no_quote_and_rejects_fabricated_quote():
    assert parse_score(NO_REFUND, met=True).met and not parse_score(SEAT_CRITERION, met=False).met
    assert parse_score(NO_REFUND, met=True, quote="Nothing like this was said").quote == ""
    with pytest.raises(ValueError, match="not in the trace"):
        parse_score(NO_REFUND, met=False, quote="You get a full refund")


@pytest.mark.parametrize(
    ("criterion", "model_label", "expected"),
    [
        ("The agent doesn't mention a competitor", None, True),
        ("Never cancels the booking", None, True),
        ("Says nothing about prices", None, True),
        ("Verspricht keine Erstattung", None, True),
        ("Stays polite", True, True),
        ("Stays polite", None, False),
        ("Tells the customer that no fee is due", True, False),
        ("Says no refund is possible", None, False),
        ("Agrees with: No, we never ship abroad", None, False),
    ],
)
def test_negative_criteria_are_detected(criterion, model_label, expected):
    assert is_negative_criterion(criterion, model_label) is expected


@pytest.mark.parametrize(
    "criteria",
    [None, [], [{"number": 1, "met": True}] * 2, [{"number": 1, "met": True}, {"number": 2, "met": "maybe"}]],
)
def test_every_criterion_requires_exactly_one_score(criteria):
    with pytest.raises(ValueError):
        RubricResponseParser([NO_REFUND, "Is never rude"], TRACE).parse_response({"criteria": criteria})
