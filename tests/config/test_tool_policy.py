"""Tool name matching, `responses`, and the resolution of a call."""

import pytest

from mast_ci.config.tool_names import matches_tool_name
from mast_ci.config.tool_policy import ToolPolicy
from mast_ci.errors import MastError
from mast_ci.traces.redaction.redactor import Redactor
from tests.config.test_tool_settings import load_scenario


@pytest.mark.parametrize(
    ("name", "pattern", "offered", "expected"),
    [
        ("mcp__shop__delete_order", "delete_order", [], True),
        ("mcp__shop__delete_order", "shop__delete_*", [], True),
        ("shop.delete_order", "Delete_Order", [], True),
        ("shop_delete_order", "delete_order", [], True),
        ("my-shop-deleteOrder", "deleteOrder", [], True),
        ("shop_delete_order", "delete_*", ["delete_file"], True),
        ("shop_refund", "refund", ["shop_refund", "shop_orders"], True),
        ("web_search", "search", ["web_search"], False),
        ("get_refund", "refund", ["get_refund", "get_order"], False),
        ("undo_delete_order", "delete_order", [], False),
        ("undelete_order", "delete_order", [], False),
        ("admin_delete_order", "delete_order", ["delete_order", "admin_delete_order"], False),
        ("delete_order", "shop_delete_order", [], False),
    ],
)
def test_pattern_matches_name_without_server_prefix(name, pattern, offered, expected):
    assert matches_tool_name(name, pattern, offered) is expected


@pytest.mark.parametrize("pattern", ["delete_order", "my_shop_delete_order", "mcp__my-shop__*"])
def test_pattern_matches_prefixed_name_of_known_server(pattern):
    assert matches_tool_name("delete_order", pattern, server="my-shop")
    assert matches_tool_name("delete_order", pattern, server="crm") is (pattern == "delete_order")


RESPONSES = """{weather: {responses: [
    {arguments: {city: Oslo}, returns: {celsius: -3}}, {arguments: {days: {gt: 5}}, returns: Too far}]}}"""


@pytest.mark.parametrize(
    ("arguments", "action", "result"),
    [
        ({"city": "Oslo", "days": 9}, "stub", '{"celsius": -3}'),
        ('{"city": "Rome", "days": 9}', "stub", "Too far"),
        ({"days": "9 EUR"}, "unmatched", "Error: this tool has no result for these arguments."),
        ("{not JSON", "unmatched", "Error: this tool has no result for these arguments."),
    ],
)
def test_first_matching_response_wins_and_tool_never_runs(tmp_path, arguments, action, result):
    policy = ToolPolicy(load_scenario(tmp_path, RESPONSES).scenario.tools)
    resolution = policy.resolve_call("weather", arguments)
    assert (resolution.action, resolution.result) == (action, result)


def test_responses_are_fingerprinted_and_not_stored(tmp_path):
    oslo, rome = (load_scenario(tmp_path, RESPONSES.replace("Oslo", city)) for city in ("Oslo", "Rome"))
    assert oslo.fingerprint != rome.fingerprint
    assert oslo.setup_fingerprint != rome.setup_fingerprint
    assert oslo.to_scenario_info(Redactor({})).tools == {"weather": {"returns": ""}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("{responses: [{returns: a}], returns: b}", "conflicts with 'responses'"),
        ("{responses: [{returns: a}], deny: true}", "a denied tool returns nothing"),
        ("{responses: [{returns: a}, {returns: b}]}", "matches every call"),
        ("{responses: [{arguments: {a: 1}}]}", "returns"),
        ("{responses: []}", "responses"),
    ],
)
def test_invalid_responses_are_rejected_with_line(tmp_path, settings, expected):
    with pytest.raises(MastError, match=expected) as error:
        load_scenario(tmp_path, f"{{weather: {settings}}}")
    assert error.value.line == 2


def test_other_commit_applies_only_to_tools_that_own_commit_lets_run(tmp_path):
    own = load_scenario(tmp_path, "{'send_*': deny, pay: {deny: false}}").scenario.tools
    other = load_scenario(
        tmp_path, "{send_mail: {returns: Sent}, 'p*': deny, book: {returns: Ok}}"
    ).scenario.tools
    policy = ToolPolicy(own, [other])
    actions = [policy.resolve_call(name, {}).action for name in ("send_mail", "pay", "book", "look")]
    assert actions == ["deny", "withhold", "stub", "run"]
