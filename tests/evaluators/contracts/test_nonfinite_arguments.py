"""Tests that `valid_calls` rejects a number that JSON cannot represent."""

import pytest

from mast_ci.evaluators.contracts.call_checks import check_valid_calls
from tests.support.steps import make_tool_call, make_trace

SCHEMA = {"type": "object", "properties": {"amount": {"type": "number", "minimum": 0}}}


@pytest.mark.parametrize(("amount", "is_valid"), [(1.5, True), (float("inf"), False), (float("nan"), False)])
def test_only_a_finite_argument_satisfies_a_bound(amount, is_valid):
    trace = make_trace(make_tool_call("pay", "ok", amount=amount), tools={"pay": SCHEMA})
    assert (not list(check_valid_calls(True, trace))) == is_valid
