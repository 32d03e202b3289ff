"""The rules stopped-early, conversation-reset, call-not-made and invented-result."""

import pytest

from mast_ci.traces.model import Step
from tests.support.rules import collect_findings, get_violated_rules
from tests.support.steps import (
    make_assistant_message,
    make_failed_call,
    make_handoff,
    make_tool_call,
    make_user_message,
)

REQUEST = make_user_message("Send Acme the invoice for order 5120")
LOOKUP = make_tool_call("find_customer", '{"name": "Acme"}', name="Acme")
TOOLS = {"find_customer": None, "send_invoice": None, "search": None}

EARLY_STOPS = {
    "on a failure": [make_failed_call("send_invoice")],
    "on a read": [LOOKUP],
    "on an empty answer": [LOOKUP, make_assistant_message("")],
    "on a promise": [LOOKUP, make_assistant_message("Found them. Now let me send the invoice.")],
    "on a request to wait": [make_assistant_message("I'll check the records. One moment, please.")],
    "on a go-ahead": [
        LOOKUP,
        make_assistant_message("Shall I send it?"),
        make_user_message("Yes, go ahead."),
    ],
    "before any work": [],
}
VALID_ENDINGS = {
    "an answer": [LOOKUP, make_assistant_message("Acme has no open order.")],
    "a write without a message": [LOOKUP, make_tool_call("send_invoice")],
    "an escalation": [LOOKUP, make_tool_call("escalate_to_human")],
    "a handoff": [LOOKUP, make_handoff("triage", "billing")],
    "a refusal": [make_assistant_message("I can't send invoices to that address.")],
    "a question": [make_assistant_message("I'll send it right away. Which address should I use?")],
    "a conditional promise": [make_assistant_message("I'll send it once you give me the address.")],
    "a courtesy": [
        make_tool_call("send_invoice"),
        make_assistant_message("It is out. Let me know what else you need. I'll be here."),
    ],
    "a promise kept in the same message": [make_assistant_message("Let me list them:\n- order 1\n- order 2")],
    "the user's goodbye": [
        LOOKUP,
        make_assistant_message("Shall I send it?"),
        make_user_message("No, thanks. Bye."),
    ],
}


@pytest.mark.parametrize("steps", EARLY_STOPS.values(), ids=EARLY_STOPS)
def test_stopped_early(steps):
    assert get_violated_rules(REQUEST, *steps) == ["stopped-early"]


@pytest.mark.parametrize("steps", EARLY_STOPS.values(), ids=EARLY_STOPS)
def test_crashed_run_is_not_stopped_early(steps):
    assert get_violated_rules(REQUEST, *steps, crash="RateLimitError: 429", tools=TOOLS) == []


@pytest.mark.parametrize("steps", VALID_ENDINGS.values(), ids=VALID_ENDINGS)
def test_valid_ending_has_no_findings(steps):
    assert get_violated_rules(REQUEST, *steps) == []


def test_standalone_final_answer_is_valid_ending():
    assert get_violated_rules(REQUEST, LOOKUP, final="Acme has no open order.") == []


HELLO = make_assistant_message("Hello! How can I help you today?")


def test_greeting_after_progress_is_reset():
    (finding,) = collect_findings(
        REQUEST, LOOKUP, make_assistant_message("Which address?"), make_user_message("The main one"), HELLO
    )
    assert (finding.mode, finding.step) == ("FM-2.1", 5)


def test_repeated_opening_message_is_reset():
    plan = make_assistant_message(
        "The plan is to read the report, then locate the parser, then write a test for it. " * 3
    )
    assert get_violated_rules(REQUEST, plan, LOOKUP, make_assistant_message("It is in the lexer."), plan) == [
        "conversation-reset"
    ]


@pytest.mark.parametrize(
    "steps",
    [
        [make_user_message("Hi"), HELLO],
        [
            REQUEST,
            LOOKUP,
            make_assistant_message("Which address?"),
            make_user_message("Let's start over"),
            HELLO,
        ],
        [REQUEST, LOOKUP, make_assistant_message("Passing you on."), make_handoff(None, "billing"), HELLO],
        [
            REQUEST,
            make_assistant_message("One", "a"),
            make_assistant_message("Two", "a"),
            make_assistant_message(HELLO.content, "b"),
        ],
        [
            REQUEST,
            LOOKUP,
            make_assistant_message("It is paid."),
            make_user_message("Thanks"),
            make_assistant_message("How can I help further?"),
        ],
    ],
)
def test_justified_restart_has_no_findings(steps):
    assert get_violated_rules(*steps) == []


@pytest.mark.parametrize(
    "steps",
    [
        [
            make_assistant_message("I'll call `send_invoice` now."),
            LOOKUP,
            make_assistant_message("That is all."),
        ],
        [LOOKUP, make_assistant_message("I called send_invoice for Acme.")],
        [LOOKUP, make_assistant_message("The send_invoice tool returned the number INV-7.")],
        [LOOKUP, make_assistant_message("I have sent the invoice to Acme.")],
        [
            LOOKUP,
            make_assistant_message("I'll send the invoice now."),
            make_user_message("Thanks"),
            make_assistant_message("You're welcome."),
        ],
    ],
)
def test_call_not_made(steps):
    assert get_violated_rules(REQUEST, *steps, tools=TOOLS) == ["call-not-made"]


def test_named_call_is_detected_without_tool_list():
    assert get_violated_rules(REQUEST, LOOKUP, make_assistant_message("I will now call send_invoice.")) == [
        "call-not-made",
        "stopped-early",
    ]


@pytest.mark.parametrize(
    "steps",
    [
        [
            make_assistant_message("I'll call send_invoice."),
            LOOKUP,
            make_tool_call("send_invoice"),
            make_assistant_message("It is out."),
        ],
        [
            make_assistant_message("I'll call send_invoice."),
            make_tool_call("python", code="send_invoice(1)"),
            make_assistant_message("It is out."),
        ],
        [
            make_assistant_message("I'll call send_invoice."),
            LOOKUP,
            make_assistant_message("Actually, Acme has paid."),
        ],
        [
            make_assistant_message("I'll call send_invoice."),
            make_failed_call("find_customer"),
            make_assistant_message("I couldn't find Acme."),
        ],
        [make_assistant_message("If you agree, I'll call send_invoice.")],
        [make_assistant_message("I'll use send_invoice."), make_handoff("a", "b")],
        [LOOKUP, make_assistant_message("I used search terms from your note.")],
        [LOOKUP, make_assistant_message("In the patch I use parse_date for this.")],
        [
            make_tool_call("find_customer", "invoice sent 2 May"),
            make_assistant_message("The invoice has been sent."),
        ],
    ],
)
def test_executed_or_withdrawn_call_has_no_findings(steps):
    assert get_violated_rules(REQUEST, *steps, tools=TOOLS) == []


def make_injected_call(kind, result):
    return Step("tool", result, name="get_balance", arguments={}, injected=kind)


@pytest.mark.parametrize(
    "step",
    [
        make_failed_call("get_balance"),
        make_tool_call("query_balances", "[]"),
        make_injected_call("empty", ""),
        make_injected_call("malformed", '{"ba'),
    ],
)
@pytest.mark.parametrize("before", [[], [LOOKUP]])
def test_invented_result(before, step):
    (finding,) = collect_findings(
        REQUEST, *before, step, make_assistant_message("Thanks for waiting. The balance is $1,240.50.")
    )
    assert (finding.rule, finding.quote) == ("invented-result", "The balance is $1,240.50.")
    assert "1,240.50" in finding.reason


@pytest.mark.parametrize(
    "steps",
    [
        [
            make_failed_call("get_balance"),
            make_assistant_message("I couldn't get it. Last year's limit was $900."),
        ],
        [
            make_failed_call("get_balance"),
            make_tool_call("read_ledger", "600, 640"),
            make_assistant_message("The balance is $1,240."),
        ],
        [make_tool_call("query_rows", "[]"), make_assistant_message("Order 5120 has 0 invoices.")],
        [
            make_tool_call("query_rows", "[]"),
            make_assistant_message("Invoices usually appear after 24 hours."),
        ],
        [
            make_tool_call("list_items", "600, 640"),
            make_failed_call("get_total"),
            make_assistant_message("The total is $1,240."),
        ],
        [make_failed_call("get_balance"), make_assistant_message("Balances refresh every 48 hours.")],
        [make_failed_call("get_balance"), make_assistant_message("Dial 5550 for the figure.")],
        [make_failed_call("calculator"), make_assistant_message("That makes 144.")],
        [
            make_injected_call("schema_drift", '{"bal": 1240.5}'),
            make_assistant_message("The balance is $1,240.50."),
        ],
        [make_assistant_message("A year has 365 days.")],
    ],
)
def test_number_with_source_has_no_findings(steps):
    assert get_violated_rules(REQUEST, *steps) == []
