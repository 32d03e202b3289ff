"""Parsing and validation of contracts in YAML."""

import re

import pytest

from mast_ci.config.contract import Contract
from mast_ci.errors import MastError
from mast_ci.parsing.validation import validate_model
from mast_ci.parsing.yaml_document import read_yaml
from tests.support.command import ROOT


@pytest.fixture
def parse_contract(tmp_path):
    def parse_contract(text):
        (tmp_path / "contract.yml").write_text(text)
        document = read_yaml(tmp_path / "contract.yml")
        return validate_model(Contract, document, document.data)

    return parse_contract


def test_scenario_overrides_inherits_or_disables_defaults(parse_contract):
    defaults = parse_contract("max_steps: 20\nnever_call: delete_*\nvalid_calls: true\nmust_ask: yes")
    merged = parse_contract("Max_Steps: 5\nvalid_calls: off\nmust_call: [lookup]").merge_defaults(defaults)
    assert merged.describe_assertions() == [
        "The agent must call lookup.",
        "The agent must never call delete_*.",
        "The agent must finish within 5 steps.",
        "The agent must ask the user a question.",
    ]


@pytest.mark.parametrize("key", Contract.model_fields)
@pytest.mark.parametrize("value", ["off", "false", "No", "null"])
def test_every_key_can_be_disabled(parse_contract, key, value):
    assert getattr(parse_contract(f"{key}: {value}"), key) is None


def test_arguments_keep_their_types(parse_contract):
    (call,) = parse_contract(
        "must_call: {tool: scale, arguments: {replicas: 3, force: false, zone: '01'}}"
    ).must_call
    assert call.arguments == {"replicas": 3, "force": False, "zone": "01"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_steps: 3\nmust_cal: x", ":2: unknown key 'must_cal'. Did you mean 'must_call'?"),
        ("never_call: drop, delete", "is not the name of one tool"),
        ("never_call: true", "is not a tool name"),
        ("must_call: [{arguments: {a: 1}}]", "'must_call[0].tool' is missing"),
        ("order: [build]", "at least 2 calls"),
        ("order: [test, edit, test]", "listed twice"),
        ("max_steps: 0", "greater than or equal to 1"),
        ("max_steps: many", "Write a whole number"),
        ("must_verify: {after: edit}", "call' is missing"),
        ("must_share: {fact: '', to: b}", "at least 1 character"),
    ],
)
def test_invalid_contract_reports_error(parse_contract, text, message):
    with pytest.raises(MastError, match=re.escape(message)):
        parse_contract(text)


def test_documented_examples_are_valid_and_cover_every_key(tmp_path):
    documented_keys = set()
    for block in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/contracts.md").read_text(), re.DOTALL):
        (tmp_path / "example.yml").write_text(block)
        document = read_yaml(tmp_path / "example.yml")
        for section in [document.data, *document.data.get("scenarios", [])]:
            documented_keys |= validate_model(
                Contract, document, section.get("contract", {})
            ).model_fields_set
    assert documented_keys == set(Contract.model_fields)
