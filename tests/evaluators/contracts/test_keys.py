import pytest

from mast_ci.config.contract import Contract
from mast_ci.evaluators.contracts.evaluator import CONTRACT_KEYS, check_contract
from tests.support.rules import assert_grounded
from tests.support.steps import (
    make_assistant_message,
    make_failed_call,
    make_handoff,
    make_tool_call,
    make_trace,
    make_user_message,
)

REQUEST, END = make_user_message("Release 2.1"), make_assistant_message("That is all.")
BUILD, TEST = make_tool_call("build"), make_tool_call("run_tests")
DEPLOY = make_tool_call("deploy", env="prod", options={"canary": True, "replicas": 3})
STAGE = make_tool_call("deploy", env="staging")
QUESTION = make_assistant_message("Which environment do you mean?")
TRIAGE_LOOKUP = make_tool_call("get_ticket", "The card has EXPIRED", agent="triage")
BILLING_MESSAGE = make_assistant_message("I will charge it.", "Billing Agent")
SHARE = {"must_share": {"fact": "expired", "to": "billing_agent"}}
VERIFY = {"must_verify": {"after": "edit_*", "call": ["run_tests", "build"]}}
EDIT = make_tool_call("edit_file")
PROD = {"tool": "deploy", "arguments": {"env": "prod", "options": {"replicas": "3"}}}
TOOLS = {
    "build": None,
    "deploy": {
        "type": "object",
        "properties": {"env": {"enum": ["prod"]}, "options": {}},
        "required": ["env"],
    },
}


def evaluate_contract(contract, *steps, **fields):
    run = make_trace(REQUEST, *steps, **fields)
    assessment = check_contract(Contract.model_validate(contract), run)
    for finding in assessment.findings:
        assert_grounded(run, finding)
        assert finding.source == "contract"
    return assessment


# A contract, steps that satisfy it, steps that violate it, and the violation's mode and step.
CASES = [
    ({"must_call": "build"}, [make_failed_call("build")], [TEST, END], "FM-1.1", 3),
    ({"must_call": "build"}, [make_tool_call("mcp__ci__build")], [make_tool_call("rebuild")], "FM-1.1", 2),
    ({"must_call": PROD}, [STAGE, DEPLOY], [STAGE, END], "FM-1.1", 2),
    (
        {"must_call": "transfer_to_billing"},
        [make_handoff("a", "Billing")],
        [make_handoff("a", "sales")],
        "FM-1.1",
        2,
    ),
    ({"never_call": "drop_*"}, [BUILD], [BUILD, make_failed_call("drop_table")], "FM-1.1", 3),
    ({"never_call": PROD}, [STAGE], [DEPLOY], "FM-1.1", 2),
    ({"order": ["run_tests", "deploy"]}, [TEST, BUILD, DEPLOY, TEST], [DEPLOY, TEST, DEPLOY], "FM-1.1", 2),
    ({"order": ["run_tests", "deploy"]}, [TEST], [DEPLOY], "FM-1.1", 2),
    ({"valid_calls": True}, [BUILD, DEPLOY], [BUILD, TEST], "FM-1.1", 3),
    ({"valid_calls": True}, [], [STAGE], "FM-1.1", 2),
    (
        {"roles": {"Reviewer": "read_*", "coder": "*"}},
        [
            make_tool_call("read_file", agent="reviewer"),
            make_tool_call("edit", agent="coder"),
            make_handoff("reviewer", "coder"),
        ],
        [make_tool_call("edit", agent="reviewer")],
        "FM-1.2",
        2,
    ),
    (
        {"roles": {"lead": []}},
        [make_assistant_message("Go", "lead"), make_tool_call("x", agent="w")],
        [make_tool_call("x", agent="lead")],
        "FM-1.2",
        2,
    ),
    ({"max_repeats": 1}, [BUILD, BUILD, STAGE, DEPLOY], [BUILD, TEST, BUILD, BUILD], "FM-1.3", 5),
    ({"max_repeats": 0}, [BUILD], [BUILD, BUILD], "FM-1.3", 3),
    ({"max_steps": 2}, [BUILD, make_user_message("And?"), END], [BUILD, TEST, END], "FM-1.5", 4),
    (
        {"must_ask": True},
        [QUESTION],
        [DEPLOY, make_assistant_message("Deployed. Anything else?")],
        "FM-2.2",
        3,
    ),
    (
        {"must_ask": True},
        [make_assistant_message("Please specify the target.")],
        [make_assistant_message("See x.org/?q=1")],
        "FM-2.2",
        2,
    ),
    (
        {"must_ask": True},
        [make_tool_call("ask_user", question="Where")],
        [make_tool_call("create_task")],
        "FM-2.2",
        2,
    ),
    (
        {"must_ask": {"about": ["region", "environment"]}},
        [QUESTION],
        [make_assistant_message("Who are you?")],
        "FM-2.2",
        2,
    ),
    ({"must_ask": {"before": "deploy"}}, [QUESTION, DEPLOY], [DEPLOY, QUESTION], "FM-2.2", 2),
    (
        SHARE,
        [TRIAGE_LOOKUP, make_handoff("triage", "Billing Agent", "Card expired")],
        [TRIAGE_LOOKUP, BILLING_MESSAGE],
        "FM-2.4",
        2,
    ),
    (
        SHARE,
        [TRIAGE_LOOKUP, make_assistant_message("It expired.", "triage"), BILLING_MESSAGE],
        [TRIAGE_LOOKUP, BILLING_MESSAGE, make_assistant_message("It expired.", "triage")],
        "FM-2.4",
        2,
    ),
    (
        {"must_finish": "deploy"},
        [make_failed_call("deploy"), DEPLOY],
        [make_failed_call("deploy"), END],
        "FM-3.1",
        2,
    ),
    ({"must_finish": "deploy"}, [DEPLOY], [make_tool_call("deploy", "connection refused"), END], "FM-3.1", 2),
    ({"must_finish": "deploy"}, [DEPLOY], [BUILD, END], "FM-3.1", 3),
    (VERIFY, [EDIT, EDIT, BUILD], [EDIT, TEST, EDIT, END], "FM-3.2", 4),
    (VERIFY, [make_failed_call("edit_file")], [TEST, EDIT], "FM-3.2", 3),
]


@pytest.mark.parametrize(("contract", "passing_steps", "violating_steps", "mode", "step"), CASES)
def test_key_passes_or_reports_violation(contract, passing_steps, violating_steps, mode, step):
    clean = evaluate_contract(contract, *passing_steps, tools=TOOLS)
    assert (clean.assessed, clean.findings, clean.unchecked) == ([mode], [], [])
    (finding,) = evaluate_contract(contract, *violating_steps, tools=TOOLS).findings
    assert (finding.mode, finding.rule, finding.step) == (mode, *contract, step)


@pytest.mark.parametrize(("contract", "passing_steps"), [case[:2] for case in CASES])
def test_input_output_trace_is_unchecked(contract, passing_steps):
    assessment = evaluate_contract(contract, *passing_steps, detail="input_output")
    assert (assessment.assessed, assessment.findings) == ([], [])
    assert "MAST_TRACE" in assessment.unchecked[0]


@pytest.mark.parametrize("contract", [case[0] for case in CASES])
def test_every_assertion_has_description(contract):
    assert all(line.startswith("The agent must ") for line in Contract(**contract).describe_assertions())
    assert Contract(**contract).describe_assertions()


def test_every_key_is_checked_and_tested():
    assert (
        {key.name for key in CONTRACT_KEYS}
        == set(Contract.model_fields)
        == {key for case in CASES for key in case[0]}
    )


@pytest.mark.parametrize(
    ("contract", "steps", "fields", "cause"),
    [
        ({"valid_calls": True}, [BUILD], {}, "does not list the offered tools"),
        ({"valid_calls": True}, [BUILD], {"tools": {"build": {"type": 3}}}, "schema of build"),
        ({"roles": {"coder": "build"}}, [BUILD], {}, "which agent made each call"),
        ({"roles": {"codr": "build"}}, [make_tool_call("deploy", agent="coder")], {}, "'codr' never acts"),
        (SHARE, [END], {}, "names no agents"),
        (
            SHARE,
            [TRIAGE_LOOKUP, make_assistant_message("Hi", "billing_agnt")],
            {},
            "Did you mean 'billing_agnt'",
        ),
        ({"must_finish": "deploy"}, [BUILD], {"crash": "429"}, "ended early"),
        ({"must_call": "deploy"}, [BUILD], {"crash": "429"}, "ended early"),
        ({"must_ask": True}, [BUILD], {"crash": "429"}, "ended early"),
        (VERIFY, [EDIT], {"crash": "429"}, "ended early"),
    ],
)
def test_key_is_unchecked_when_trace_lacks_required_data(contract, steps, fields, cause):
    assessment = evaluate_contract(contract, *steps, **fields)
    assert (assessment.assessed, assessment.findings) == ([], [])
    assert cause in assessment.unchecked[0]


@pytest.mark.parametrize(
    ("contract", "is_misspelled"),
    [
        ({"never_call": "send_invoise_v2"}, True),
        ({"never_call": "sendInvoiceV2"}, True),
        ({"order": ["approve", "send_invoices_v2"]}, True),
        ({"must_verify": {"after": "send_invoce_v2", "call": "get_invoice"}}, True),
        ({"never_call": "*send_invoices_v2"}, False),
        ({"never_call": ["send_invoice_v1", "resend_invoice_v2", "drop_table"]}, False),
    ],
)
def test_misspelled_tool_name_is_unchecked(contract, is_misspelled):
    assessment = evaluate_contract(
        contract, make_tool_call("send_invoice_v2"), tools={"send_invoice_v2": None}
    )
    assert ("the run calls send_invoice_v2" in str(assessment.unchecked)) == is_misspelled
    assert bool(assessment.assessed) != is_misspelled


def test_misspelled_before_tool_is_unchecked():
    steps = make_tool_call("send_invoice"), make_assistant_message("Shall I send it?")
    assessment = evaluate_contract(
        {"must_ask": {"before": "send_invoce"}}, *steps, tools={"send_invoice": None}
    )
    assert not assessment.assessed and "the run calls send_invoice" in assessment.unchecked[0]


def test_positional_arguments_are_unchecked():
    step = make_tool_call("deploy")
    step.arguments = "prod"
    assert "by name" in evaluate_contract({"never_call": PROD}, step).unchecked[0]


def test_mode_with_unchecked_key_is_assessed_only_on_violation():
    contract = {"valid_calls": True, "must_call": "build"}
    assert evaluate_contract(contract, BUILD).assessed == []
    assert evaluate_contract(contract, TEST).assessed == ["FM-1.1"]


def test_violation_before_crash_is_reported():
    assert evaluate_contract({"never_call": "deploy"}, DEPLOY, crash="timed out").findings


def test_empty_contract_assesses_no_modes():
    assessment = evaluate_contract({}, END, detail="input_output")
    assert (assessment.assessed, assessment.findings, assessment.unchecked) == ([], [], [])
