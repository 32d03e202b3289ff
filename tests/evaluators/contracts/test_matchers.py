"""Matchers on a call's arguments."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mast_ci.config.contract import Contract
from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError
from mast_ci.evaluators.contracts.evaluator import check_contract
from mast_ci.traces.model import Step, Trace


def check_argument(key, expected, actual):
    contract = Contract.model_validate({key: {"tool": "book", "arguments": {"x": expected}}})
    return check_contract(contract, Trace([Step("tool", "ok", name="book", arguments={"x": actual})]))


@pytest.mark.parametrize(
    ("expected", "matching", "non_matching"),
    [
        ({"matches": "^23"}, ["23A", 230, ["1", "23F"]], ["A23", None, {"a": "23"}]),
        ({"Contains": "fee"}, ["no fee", ["fee", "tax"]], ["Fee", ["fees"], None]),
        ({"contains": ["a", "b"]}, ["ba", ["b", "c", "a"]], ["a", ["a"]]),
        ({"contains": {"sku": {"matches": "^A"}}}, [[{"sku": "B"}, {"sku": "A1"}]], [[{"sku": "B"}], "A"]),
        ({"one_of": ["aisle", 7, {"gt": 90}]}, ["aisle", "7", 91], ["ais", 8]),
        ({"gt": 0, "lt": "100"}, [0.5, "99", "1e1"], [0, 100, "many", True, None, [5], "nan"]),
        ({"gte": 1, "lte": 2}, [1, "2.0"], [2.01]),
        ({"lt": "2030-01-01"}, ["2029-12-31", "2029-12-31T23:00:00Z"], ["2030-01-01", 5]),
        ({"seat": {"row": {"lt": 10}}}, [{"seat": {"row": 9, "side": "A"}}], [{"seat": {"row": 10}}, {}]),
        ([{"lt": 2}, "b"], [[1, "b"]], [[2, "b"], [1]]),
        ({"gt": 5}, [{"gt": 5}], [{"gt": 6}]),
        ({"equals": {"gt": 5}}, [{"gt": 5}], [6]),
        ("12.50", [12.5, "12.50"], ["12.5"]),
        ("007", ["007"], [7]),
    ],
)
def test_matcher_accepts_and_rejects_values(expected, matching, non_matching):
    for actual in matching:
        assert not check_argument("must_call", expected, actual).findings, actual
        assert check_argument("never_call", expected, actual).findings, actual
    for actual in non_matching:
        assert check_argument("must_call", expected, actual).findings, actual


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        ({"match": "^2"}, "23A", "Did you mean 'matches'"),
        ({"gt": 1, "below": 9}, 5, "'below' is not a matcher"),
        ({"gt": 100}, "$1,200", "amount"),
        ({"matches": "^sk-"}, "[REDACTED:key]", "stored redacted"),
    ],
)
def test_never_call_is_unchecked_when_matcher_cannot_apply(expected, actual, message):
    assessment = check_argument("never_call", expected, actual)
    assert not assessment.assessed and message in assessment.unchecked[0]


@pytest.mark.parametrize(
    ("matcher", "message"),
    [
        ("{matches: '('}", "not a regular expression"),
        ("{lt: cheap}", "Write a number"),
        ("{one_of: []}", "at least 1"),
        ("{one_of: a}", "a list"),
        ("{gt: }", "no value"),
        ("{a: [{oneof: [1]}]}", "Did you mean 'one_of'"),
    ],
)
def test_invalid_matcher_is_rejected_with_line_number(tmp_path, matcher, message):
    call = f"    contract:\n      must_call:\n        tool: a\n        arguments:\n          x: {matcher}\n"
    (tmp_path / "mast.yml").write_text(f"agent: {{command: x}}\nscenarios:\n  - id: a\n{call}")
    with pytest.raises(MastError) as caught:
        load_suite(tmp_path)
    assert caught.value.line == 8 and message in str(caught.value)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False), st.integers())
def test_lt_and_gte_are_complementary(actual, bound):
    below, at_or_above = (
        not check_argument("must_call", {name: bound}, actual).findings for name in ("lt", "gte")
    )
    assert below != at_or_above
