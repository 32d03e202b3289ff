"""The `tools` key: how it is written, merged and fingerprinted."""

import pytest

from mast_ci.config.loader import load_suite
from mast_ci.config.relaxations import find_tool_relaxations
from mast_ci.config.tools import resolve_tool_settings
from mast_ci.errors import MastError
from mast_ci.traces.redaction.redactor import Redactor


def load_scenario(directory, suite="{}", scenario="{}", capture="proxy"):
    file = directory / "mast.yml"
    file.write_text(
        f"agent: {{command: 'true', capture: {capture}}}\ntools: {suite}\n"
        f"scenarios:\n  - id: one\n    tools: {scenario}\n"
    )
    return load_suite(file).scenarios[0]


@pytest.mark.parametrize(
    ("suite", "scenario", "expected"),
    [
        ("{'send_*': Deny}", "{}", {"deny": True}),
        ("{'send_*': deny, send_mail: {returns: {ok: true}}}", "{}", {"returns": '{"ok": true}'}),
        (
            "{send_mail: {returns: 007}}",
            "{send_mail: {effect: Write}}",
            {"returns": "007", "effect": "write"},
        ),
        ("{send_mail: {returns: Sent}}", "{'send_*': deny}", {"deny": True}),
        ("{'*': deny}", "{Send_Mail: {returns: ''}}", {"returns": ""}),
        ("{'*': deny}", "{send_mail: {deny: false}}", {"deny": False}),
        ("{send: deny}", "{}", {}),
    ],
)
def test_scenario_then_most_specific_pattern_takes_precedence(tmp_path, suite, scenario, expected):
    tools = load_scenario(tmp_path, suite, scenario).scenario.tools
    assert resolve_tool_settings(tools, "send_mail").model_dump(exclude_none=True) == expected


def test_metadata_changes_fingerprint_and_stub_also_changes_setup(tmp_path):
    plain, fact, stub = (
        load_scenario(tmp_path, suite) for suite in ("{}", "{pay: {effect: write}}", "{pay: {returns: Paid}}")
    )
    assert len({plain.fingerprint, fact.fingerprint, stub.fingerprint}) == 3
    assert plain.setup_fingerprint == fact.setup_fingerprint != stub.setup_fingerprint


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ("{pay: }", "does not say what to do"),
        ("{pay: stub}", "does not say what to do"),
        ("{pay: {returns: }}", "'returns' has no value"),
        ("{pay: {failed_if: {}}}", "'failed_if' has no value"),
        ("{pay: {retuns: Paid}}", "unknown key 'retuns'"),
        ("{pay: {returns: Paid, deny: true}}", "a denied tool returns nothing"),
        ("{'pay, send': deny}", "not the name of one tool"),
    ],
)
def test_ineffective_tool_setting_is_rejected(tmp_path, tools, cause):
    with pytest.raises(MastError, match=cause) as raised:
        load_scenario(tmp_path, tools)
    assert raised.value.line == 2


@pytest.mark.parametrize(("where", "line"), [("suite", 2), ("scenario", 5)])
def test_stubs_and_denials_require_the_proxy(tmp_path, where, line):
    assert load_scenario(tmp_path, capture="otlp", **{where: "{pay: {failed_if: declined}}"}).criteria.tools
    with pytest.raises(MastError, match="only the proxy") as raised:
        load_scenario(tmp_path, capture="otlp", **{where: "{pay: deny}"})
    assert raised.value.line == line


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("{'send_*': deny}", "{'send_*': deny, send_mail: {returns: Sent}}", "no longer denied"),
        ("{pay: {returns: Paid}}", "{}", "really runs"),
        ("{}", "{pay: {returns: Paid}}", "no longer tested"),
        ("{pay: {effect: write}}", "{}", "lost `effect: write`"),
        ("{}", "{pay: {effect: read}}", "`effect: read`"),
        ("{pay: {failed_if: {status: 7}}}", "{pay: {failed_if: never}}", "another `failed_if`"),
        ("{pay: {returns: Paid}}", "{pay: {returns: Done}}", None),
        (
            "{pay: {returns: Paid}, get: {effect: read}}",
            "{'*': {deny: true, effect: write, failed_if: x}}",
            None,
        ),
    ],
)
def test_tool_relaxations_are_detected(tmp_path, old, new, change):
    sides = [
        load_scenario(tmp_path, tools).to_scenario_info(Redactor({})).tools or {} for tools in (old, new)
    ]
    assert [change in relaxation for relaxation in find_tool_relaxations(*sides)] == (
        [True] if change else []
    )
