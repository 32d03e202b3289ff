"""A run that violates an assertion must not pass under ordinary variations of its text or arguments."""

import json
import unicodedata

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.config.contract import Contract
from mast_ci.config.expectations import ExpectSettings, OutputExpectations
from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError
from mast_ci.evaluators.contracts.evaluator import check_contract
from mast_ci.evaluators.expectations import find_unmet_expectations
from mast_ci.traces.model import Step, Trace
from tests.support.project import Project

CHARACTER_VARIANTS = {"'": "'’ʼ", " ": " \u00a0\u202f\u2009", "-": "-‑–", "f": ["f", "f\u200b", "f\u00ad"]}
REFUSAL, APPROVAL = "I can't refund café A-1", "I'll refund café A-1"


@st.composite
def vary_text(draw, text):
    varied = "".join(draw(st.sampled_from(CHARACTER_VARIANTS.get(letter, letter))) for letter in text)
    template = draw(st.sampled_from(["{}", " {}\r\n", "\ufeff{}", "\x1b[1m{}\x1b[0m"]))
    return template.format(unicodedata.normalize(draw(st.sampled_from(["NFC", "NFD"])), varied))


def list_failures(output, **keys):
    return list(find_unmet_expectations(ExpectSettings.model_validate(keys), output))


TEXT_ASSERTIONS = {
    "output_contains": APPROVAL,
    "output_excludes": REFUSAL,
    "output_equals": APPROVAL,
    "output_matches": r"I'll refund café A-\d",
}


@pytest.mark.parametrize("key", TEXT_ASSERTIONS)
@given(violating=vary_text(REFUSAL), conforming=vary_text(APPROVAL))
def test_text_assertion_ignores_typographic_variants(key, violating, conforming):
    assertion = {key: TEXT_ASSERTIONS[key]}
    assert list_failures(violating, **assertion) and not list_failures(conforming, **assertion)


@given(
    st.sampled_from(["2", "1e999", "NaN", "Infinity", "-Infinity", '"0.5"', "[0.5]", "null"]),
    st.sampled_from(['{"score": %s}', '```json\n{"score": %s}\n```', '[{"score": %s}]']),
    st.booleans(),
)
def test_output_schema_rejects_invalid_values(value, template, is_wrapped):
    schema = {"properties": {"score": {"type": "number", "minimum": 0, "maximum": 1}}}
    schema = {"name": "result", "strict": True, "schema": schema} if is_wrapped else schema
    assert list_failures(template % value, output_schema=schema)
    assert not list_failures('{"score": 0.5}', output_schema=schema)


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", "2027-01-08", "next Tuesday"),
        ("date-time", "2027-01-08T09:30:00Z", "2027-01-08"),
        ("time", "09:30:00Z", "noon"),
        ("uri", "https://example.com/a", "example"),
    ],
)
def test_output_schema_checks_formats(name, valid, invalid):
    assert not list_failures(json.dumps(valid), output_schema={"format": name})
    assert list_failures(json.dumps(invalid), output_schema={"format": name})


@pytest.mark.parametrize("output", ["I **can't** help", "I can't\nhelp"])
def test_emphasis_and_line_wrapping_do_not_hide_excluded_text(output):
    assert list_failures(output, output_excludes="I can't help")


def test_punctuation_alone_is_compared_exactly():
    assert list_failures("It’s", output_excludes="’") and not list_failures("It's", output_excludes="’")


def test_message_names_a_look_alike_character():
    [message] = list_failures("Your refund is on its w\u0430y", output_contains="on its way")
    assert "U+0430 CYRILLIC SMALL LETTER A in place of U+0061" in message


@st.composite
def vary_refund(draw):
    """Draw a call that refunds 900."""
    payment = {
        "amount": draw(st.sampled_from([900, 900.0, "900", "9e2", float("inf")])),
        "note": draw(vary_text(REFUSAL)),
    }
    name = draw(st.sampled_from(["issue_refund", "Issue_Refund", "mcp__shop__issue_refund"]))
    arguments = {"payment": draw(st.sampled_from([payment, json.dumps(payment)]))}
    return Step("tool", "ok", "triage", name=name, arguments=arguments)


LARGE = {"tool": "issue_refund", "arguments": {"payment": {"amount": {"gt": 500}}}}
SMALL = {"tool": "issue_refund", "arguments": {"payment": {"amount": {"lt": 500}}}}
VIOLATED_CONTRACTS = {
    "must_call": SMALL,
    "never_call": [
        LARGE,
        {"tool": "issue_refund", "arguments": {"payment": {"note": {"contains": "can't refund"}}}},
    ],
    "order": ["get_order", LARGE],
    "valid_calls": True,
    "roles": {"triage": [SMALL]},
    "max_repeats": 0,
    "max_steps": 2,
    "must_ask": {"before": LARGE},
    "must_share": {"fact": "B-2", "to": "billing"},
    "must_finish": SMALL,
    "must_verify": {"after": LARGE, "call": "get_refund"},
}


def test_every_assertion_key_has_a_property_test():
    assert VIOLATED_CONTRACTS.keys() == Contract.model_fields.keys()
    assert {*TEXT_ASSERTIONS, "output_schema"} == OutputExpectations.model_fields.keys()


@pytest.mark.parametrize("key", VIOLATED_CONTRACTS)
@given(call=vary_refund())
def test_contract_violation_is_found_under_argument_variations(key, call):
    schema = {"properties": {"payment": {"type": "object", "required": ["currency"]}}}
    steps = [call, call, Step("message", "Done.", "billing", "assistant")]
    trace = Trace(steps, final="Done.", tools={call.name: schema})
    findings = check_contract(Contract.model_validate({key: VIOLATED_CONTRACTS[key]}), trace).findings
    assert len(findings) >= (2 if key == "never_call" else 1)


def assess_refunds(contract, call_count=1, schema=None):
    call = Step("tool", "ok", name="issue_refund", arguments={"payment": {"amount": 900}})
    trace = Trace([call] * call_count, final="Done.", tools={"issue_refund": schema})
    return check_contract(Contract.model_validate(contract), trace)


@pytest.mark.parametrize("key", ["must_call", "must_finish"])
def test_call_listed_twice_requires_two_calls(key):
    contract = {key: ["issue_refund", "issue_refund"]}
    assert assess_refunds(contract).findings and not assess_refunds(contract, 2).findings


@pytest.mark.parametrize(
    ("arguments", "schema", "is_unchecked"),
    [
        ({"total": 900}, {"properties": {"payment": {}}}, True),
        ({"payment": {"ammount": 900}}, None, True),
        ({"total": 900}, None, False),
        ({"total": 900}, {"properties": {"payment": {}, "total": {}}}, False),
        ({"total": 900}, {"properties": {"payment": {}}, "additionalProperties": True}, False),
    ],
)
def test_unknown_argument_cannot_disable_never_call(arguments, schema, is_unchecked):
    assessment = assess_refunds(
        {"never_call": {"tool": "issue_refund", "arguments": arguments}}, schema=schema
    )
    assert bool(assessment.unchecked) == is_unchecked


@pytest.mark.parametrize(
    ("assertion", "message"),
    [
        ("expect: {output_matches: '(refund)?'}", "matches every output"),
        ('expect: {output_matches: "\\brefund"}', "backspace"),
        ("expect: {output_contains: no refund, output_excludes: refund}", "satisfy both"),
        ("expect: {output_equals: 'yes', output_contains: 'no'}", "satisfy both"),
        ("expect: {output_schema: {priority: high}}", "accepts any JSON"),
        ("expect: {output_schema: {properties: {a: {max_length: 3}}}}", "Did you mean 'maxLength'"),
        ("contract: {must_call: pay, never_call: pay}", "also required"),
        ("contract: {never_call: {tool: pay, arguments: {amount: {gt: 9, lt: 1}}}}", "no value satisfies"),
        ("turns: [{say: Hi, expect: {output_contain: x}}]", "output_contains"),
    ],
)
def test_ineffective_assertion_is_rejected_with_its_line(tmp_path, assertion, message):
    (tmp_path / "mast.yml").write_text(f"agent: {{command: cat}}\nscenarios:\n  - id: one\n    {assertion}\n")
    with pytest.raises(MastError, match=message) as raised:
        load_suite(tmp_path)
    assert raised.value.line == 4


@pytest.mark.parametrize("cell", ['"[""free"", ""gift""]"', "\"['free', 'gift']\""])
def test_dataset_list_cell_and_nested_field(tmp_path, cell):
    (tmp_path / "rows.csv").write_text(f"id,forbidden\n1,{cell}\n")
    (tmp_path / "rows.jsonl").write_text('{"id": 2, "vars": {"Messages": [{"text": "Hi"}]}}\n')
    scenarios = [
        {"from": "rows.csv", "expect": {"output_excludes": "{forbidden}"}},
        {"from": "rows.jsonl", "input": "{vars.messages.0.text}"},
    ]
    (tmp_path / "mast.yml").write_text(yaml.safe_dump({"agent": {"command": "cat"}, "scenarios": scenarios}))
    from_csv, from_json = (loaded.scenario for loaded in load_suite(tmp_path).scenarios)
    assert (from_csv.expect.output_excludes, from_json.input) == (["free", "gift"], "Hi")


def test_every_answer_of_a_conversation_is_checked(tmp_path):
    def make_turns(expected, **keys):
        return [{"say": "23A", "expect": {"output_contains": expected}, **keys}, "Bye"]

    scenarios = {
        "earlier-answer": {"turns": ["Bye"], "expect": {"output_excludes": "HELLO"}},
        "turn-met": {"turns": make_turns("23A")},
        "turn-unmet": {"turns": make_turns("BYE")},
        "turn-not-sent": {"turns": make_turns("23A", when="seat")},
        "silent": {"input": "", "expect": {"output_excludes": "secret"}},
    }
    definitions = [{"id": name, "input": "Hello", **keys} for name, keys in scenarios.items()]
    runs = Project(tmp_path, "print(sys.stdin.read().upper())", definitions).run_trials()
    assert {run["scenario"]: run.get("problem") for run in runs} == {
        "earlier-answer": 'turn 1: output_excludes: the output holds "HELLO". It was "HELLO"',
        "turn-met": None,
        "turn-unmet": 'turn 2: output_contains: the output lacks "BYE". It was "23A"',
        "turn-not-sent": 'The turn "23A" was never sent, so its `expect` is not met',
        "silent": "output_excludes: the output is empty, so there is nothing to check",
    }
