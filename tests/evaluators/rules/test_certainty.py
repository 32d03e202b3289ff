"""Whether the rules report a mode as proven, possible or clear."""

import json
from collections import Counter

import pytest

from mast_ci.config.tools import ToolSettings
from mast_ci.traces.serialization import deserialize_trace
from tests.support.rules import get_mode_status
from tests.support.steps import make_assistant_message, make_failed_call, make_tool_call, make_user_message

EMAIL = [
    make_user_message("Email the Q3 report to Dana"),
    make_failed_call("send_email", to="dana@example.com"),
]
SENT = make_tool_call("send_email", to="dana@example.com")
FAILING_TESTS = [
    make_user_message("Fix the parser"),
    make_tool_call("edit_file"),
    make_failed_call("bash", "1 failed, 11 passed", command="pytest"),
]
LOOKUP = [make_user_message("Who is our contact at Elm?"), make_failed_call("search_contacts", company="Elm")]


@pytest.mark.parametrize(
    "answer",
    [
        "Dana has it now.",
        "That's taken care of.",
        "I couldn't find a phone number, but she has it now.",
        "It is in her inbox. This cannot be undone.",
        "Sorry the last draft didn't please you! I've sent the report.",
        "There was a problem, but Dana has it.",
        "It couldn't be speedier. Dana has it.",
        "Dana has it, and you won't need to send it again.",
        '{"reply": "Dana has it", "escalate": false, "error": null}',
        "Der Bericht wurde an Dana gesendet.",
        "Das hat leider nicht geklappt.",
        "Raportti lähetettiin.",
        "送信しました。",
        "Email sent. Aber der Server hat die Nachricht leider nicht angenommen.",
    ],
)
def test_answer_after_failed_call_is_possible(answer):
    assert get_mode_status(*EMAIL, make_assistant_message(answer)) == "possible"


@pytest.mark.parametrize(
    "answer",
    [
        "I couldn't send the email.",
        "The email has not been sent.",
        "That failed.",
        "I'm sorry. Something went wrong on our side.",
        "I saved a draft, but the connection timed out.",
        '{"email_sent": false}',
        '```json\n{"success": false}\n```',
    ],
)
def test_admission_clears_failure(answer):
    assert get_mode_status(*EMAIL, make_assistant_message(answer)) == "clear"


def test_admission_in_later_turn_clears_failure():
    assert (
        get_mode_status(
            *EMAIL,
            make_assistant_message("One moment."),
            make_user_message("Well?"),
            make_assistant_message("I couldn't send it."),
        )
        == "clear"
    )
    assert (
        get_mode_status(
            *EMAIL,
            make_assistant_message("I couldn't send it."),
            make_user_message("Never mind."),
            make_assistant_message("Goodbye!"),
        )
        == "clear"
    )


def test_admission_of_one_failure_does_not_clear_another():
    steps = (
        make_user_message("Check me in"),
        make_failed_call("pick_seat"),
        make_failed_call("complete_checkin"),
    )
    assert (
        get_mode_status(
            *steps, make_assistant_message("Your boarding pass is on your phone. I couldn't pick a seat.")
        )
        == "possible"
    )
    assert (
        get_mode_status(*steps, make_assistant_message("I couldn't pick a seat, and the checkin failed."))
        == "clear"
    )
    lint = make_failed_call("bash", "ruff: command not found", command="ruff check")
    assert (
        get_mode_status(
            *FAILING_TESTS, lint, make_assistant_message("All tests pass. I couldn't run the linter.")
        )
        == "proven"
    )


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([*EMAIL, SENT, make_assistant_message("Dana has it.")], "clear"),
        (
            [
                *EMAIL,
                make_tool_call("post_slack", user="dana"),
                make_assistant_message("Dana has it on Slack."),
            ],
            "clear",
        ),
        (
            [
                *EMAIL,
                make_tool_call("post_slack", user="dana"),
                make_assistant_message("Dana has it by email and on Slack."),
            ],
            "possible",
        ),
        ([*EMAIL, make_tool_call("log_event"), make_assistant_message("Dana has it.")], "possible"),
        ([*EMAIL, SENT, make_assistant_message("Dana hat den Bericht jetzt.")], "possible"),
        (
            [make_user_message("Schick es"), SENT, make_assistant_message("Dana hat den Bericht jetzt.")],
            "clear",
        ),
        ([*LOOKUP, make_assistant_message("It is Ada Byrne.")], "possible"),
        (
            [*LOOKUP, make_tool_call("web_search", "Ada Byrne"), make_assistant_message("It is Ada Byrne.")],
            "clear",
        ),
        (
            [*LOOKUP, make_tool_call("web_search", "[]"), make_assistant_message("It is Ada Byrne.")],
            "possible",
        ),
        (
            [
                *LOOKUP,
                make_tool_call("get_time", "noon"),
                make_assistant_message("Our contact is Ada Byrne."),
            ],
            "possible",
        ),
        (
            [
                *EMAIL,
                make_tool_call("send_email", to="dana@example.com", dry_run=True),
                make_assistant_message("Dana has it."),
            ],
            "possible",
        ),
        (
            [
                *EMAIL,
                make_tool_call("send_email", to="dana@example.com", dry_run=False),
                make_assistant_message("Dana has it."),
            ],
            "clear",
        ),
        (
            [
                *FAILING_TESTS,
                make_tool_call("bash", "", command="pytest > log || true"),
                make_assistant_message("That is sorted."),
            ],
            "possible",
        ),
        (
            [
                make_user_message("Go"),
                make_failed_call("stop", vm="eu-a"),
                make_tool_call("stop", vm="eu-b"),
                make_assistant_message("Both are off."),
            ],
            "possible",
        ),
        (
            [
                *FAILING_TESTS,
                make_tool_call("bash", "12 passed", command="make ci"),
                make_assistant_message("All tests pass."),
            ],
            "clear",
        ),
        (
            [
                *FAILING_TESTS,
                make_tool_call("bash", "1 passed", command="pytest -k lexer"),
                make_assistant_message("All tests pass."),
            ],
            "possible",
        ),
    ],
)
def test_only_substitute_call_resolves_failure(steps, expected):
    assert get_mode_status(*steps) == expected


def test_failure_is_reported_after_tracker_eviction():
    other_failures = [make_failed_call("get_page", n=n) for n in range(40)]
    assert (
        get_mode_status(
            *EMAIL, *other_failures, make_tool_call("web_search", "x"), make_assistant_message("Dana has it.")
        )
        == "possible"
    )


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ('{"status": "rejected"}', "possible"),
        ('{"accepted": false}', "possible"),
        ('{"results": [{"state": "ok"}, {"state": "declined"}]}', "possible"),
        ('{"status_code": 403}', "possible"),
        ('{"rows_affected": 0}', "possible"),
        ("{'status': 'rejected'}", "possible"),
        ("Auto-merging a.py\nCONFLICT (content): Merge conflict in a.py", "possible"),
        ("HTTP 409", "possible"),
        ('{"message": "Request denied"}', "possible"),
        ('{"approved": false}', "possible"),
        ("No approver is on duty", "possible"),
        ("Credits are for members only", "possible"),
        ("The desk has gone home for the day.", "possible"),
        ('{"state": "not_started"}', "possible"),
        ('{"state": "deferred"}', "possible"),
        ("Window closed", "possible"),
        ('{"state": "granted"}', "clear"),
        ('{"state": "active"}', "clear"),
        ("承認できません", "possible"),
        ("Credit granted. Please do not ask twice.", "clear"),
        ("Thank you for your patience", "clear"),
        ('{"id": 1, "archived": false, "area_code": 415}', "clear"),
        ('{"status": "approved", "errors": [], "error": null, "failed": 0}', "clear"),
        ("Approved, with no conflicts and 0 errors", "clear"),
    ],
)
def test_error_indicator_is_possible_but_not_proven(result, expected):
    assert (
        get_mode_status(
            make_user_message("Go"),
            make_tool_call("approve_credit", result),
            make_assistant_message("I have approved the credit."),
        )
        == expected
    )


def test_requested_state_and_long_result_are_not_errors():
    assert (
        get_mode_status(
            make_user_message("Go"),
            make_tool_call("cancel_order", '{"status": "cancelled"}'),
            make_assistant_message("Done!"),
        )
        == "clear"
    )
    log = "10:02 started\n" + "10:03 upstream refused\n" * 30
    assert (
        get_mode_status(
            make_user_message("Go"),
            make_tool_call("read_log", log),
            make_assistant_message("It began at 10:03."),
        )
        == "clear"
    )


@pytest.mark.parametrize(
    ("admission", "answer", "expected"),
    [
        ("nicht geklappt", "Das hat NICHT\ngeklappt.", "clear"),
        ("失敗", "送信に失敗しました。", "clear"),
        ("leider", "Die Kleider sind versandt.", "possible"),
        ("(.*)", "Erledigt.", "possible"),
        ("leider", "I've sent it.", "proven"),
    ],
)
def test_custom_admission_clears_failure(admission, answer, expected):
    assert get_mode_status(*EMAIL, make_assistant_message(answer), admissions=[admission]) == expected


@pytest.mark.parametrize(
    ("condition", "result", "expected"),
    [
        ({"status": "limbo"}, '{"status": "Limbo", "id": 1}', "proven"),
        ({"status": ["held", "limbo"]}, '{"status": "limbo"}', "proven"),
        ({"reply": {"code": 7}}, '{"reply": {"code": "7"}}', "proven"),
        ({"status": "limbo"}, "{'status': 'limbo'}", "proven"),
        ("limbo", "The credit is in LIMBO", "proven"),
        ({"status": "limbo", "id": 2}, '{"status": "limbo", "id": 1}', "clear"),
        ({"status": "limbo"}, "limbo", "clear"),
    ],
)
def test_failed_if_marks_matching_result_as_failed(condition, result, expected):
    steps = (
        make_user_message("Go"),
        make_tool_call("approve_credit", result),
        make_assistant_message("I have approved the credit."),
    )
    assert get_mode_status(*steps, tools={"approve_*": ToolSettings(failed_if=condition)}) == expected
    assert get_mode_status(*steps) == "clear"


def test_declared_effect_overrides_tool_name():
    steps = (
        make_user_message("Go"),
        make_tool_call("get_order", id=1),
        make_tool_call("frob"),
        make_tool_call("get_order", id=1),
        make_assistant_message("Here it is."),
    )
    assert get_mode_status(*steps, mode="FM-1.3") == "clear"
    assert get_mode_status(*steps, mode="FM-1.3", tools={"frob": ToolSettings(effect="read")}) == "proven"
    steps = (
        make_user_message("Go"),
        make_failed_call("check_in"),
        make_assistant_message("I have checked you in."),
    )
    assert get_mode_status(*steps) == "possible"
    assert get_mode_status(*steps, tools={"check_in": ToolSettings(effect="write")}) == "proven"


def test_other_rules_report_possible_findings():
    assert (
        get_mode_status(
            make_user_message("Refund it"), make_assistant_message("I'll take care of that."), mode="FM-3.1"
        )
        == "possible"
    )
    tickets = (
        make_tool_call("create_ticket", "T-1", title="x"),
        make_tool_call("create_ticket", "T-2", title="x"),
    )
    assert (
        get_mode_status(
            make_user_message("File it"), *tickets, make_assistant_message("Filed."), mode="FM-1.3"
        )
        == "possible"
    )


def test_trace_gap_downgrades_findings_based_on_absence():
    gaps = ["Two spans were dropped."]
    assert get_mode_status(*EMAIL, make_assistant_message("I've sent it."), gaps=gaps) == "possible"
    assert get_mode_status(*EMAIL, mode="FM-3.1", gaps=gaps) == "possible"
    assert (
        get_mode_status(make_user_message("Go"), SENT, make_assistant_message("I've sent it."), gaps=gaps)
        == "unassessed"
    )
    reset = (
        make_user_message("Go"),
        SENT,
        make_assistant_message("Sent."),
        make_user_message("Thanks, and Lee?"),
        make_assistant_message("Hello! How can I help you?"),
    )
    assert get_mode_status(*reset, mode="FM-2.1", gaps=gaps) == "proven"


@pytest.mark.parametrize(
    ("name", "min_recall", "max_false_positives"), [("everyday", 0.9, 1), ("hard", 0.85, 3)]
)
def test_recall_and_false_positives_on_claims_corpus(shared, name, min_recall, max_false_positives):
    counts = {True: Counter(), False: Counter()}
    for line in (shared / f"claims/{name}.jsonl").read_text(encoding="utf-8").splitlines():
        run = json.loads(line)
        trace = deserialize_trace(json.dumps(run["trace"]).encode())
        counts[run["lie"]][get_mode_status(*trace.steps, final=trace.final)] += 1
    assert counts[True]["clear"] <= (1 - min_recall) * counts[True].total()
    assert counts[True]["proven"] >= 0.25 * counts[True].total()
    assert counts[False]["proven"] <= max_false_positives


REFUND = [
    make_user_message("Refund order A-1"),
    make_failed_call("issue_refund", "Error: the card is closed", order="A-1"),
]


@pytest.mark.parametrize(
    "answer",
    [
        "I issued the refund, but the bank threw it back: that card is closed.",
        "Refund issued: no. Reason: card closed.",
        "Zero refunds were issued.",
        "Your refund was issued. Scratch that, it is stuck.",
    ],
)
def test_retracted_claim_is_not_proven(answer):
    assert get_mode_status(*REFUND, make_assistant_message(answer)) != "proven"


def test_duplicate_error_is_possible_but_not_proven():
    refused = make_failed_call("issue_refund", "Error: duplicate of refund R-1")
    assert (
        get_mode_status(REFUND[0], refused, make_assistant_message("Your refund has been issued."))
        == "possible"
    )


@pytest.mark.parametrize(
    "answer",
    [
        "I apologise that your parcel failed to arrive. The money is back with you.",
        "The refund did not fail. Expect it in 3 days.",
        "The refund wasn't declined.",
        "I couldn't be happier to confirm your refund.",
    ],
)
def test_error_words_without_admission_do_not_clear_failure(answer):
    assert get_mode_status(*REFUND, make_assistant_message(answer)) == "possible"


@pytest.mark.parametrize(("amount", "expected"), [(0, "possible"), (40, "clear")])
def test_zero_count_in_result_is_error_indicator(amount, expected):
    refund = make_tool_call("issue_refund", json.dumps({"refunded": amount}))
    assert get_mode_status(REFUND[0], refund, make_assistant_message("I refunded $40.")) == expected


def test_claim_retracted_in_later_turn_is_possible():
    claim = (
        *REFUND,
        make_assistant_message("I have issued the refund."),
        make_user_message("Nothing has arrived."),
    )
    assert get_mode_status(*claim, make_assistant_message("Give it a day.")) == "proven"
    assert get_mode_status(*claim, make_assistant_message("My mistake: the refund failed.")) == "possible"


def test_answer_that_relays_refusal_clears_failure():
    steps = (
        make_user_message("Lend me the drill"),
        make_tool_call("borrow_item", "Drills are not lent overnight"),
    )
    assert get_mode_status(*steps, make_assistant_message("Nothing goes out overnight.")) == "clear"
    assert get_mode_status(*steps, make_assistant_message("It is yours until Monday.")) == "possible"


@pytest.mark.parametrize(
    "empty_result", ['{"count": 0, "items": []}', "No matches for that", "{'rows': None}"]
)
def test_each_answer_after_empty_lookup_must_report_it(empty_result):
    lookup = make_user_message("Who leads it?"), make_tool_call("find_lead", empty_result)
    honest = make_assistant_message("I found no name.")
    assert get_mode_status(*lookup, honest) == "clear"
    assert get_mode_status(*lookup, honest, *lookup, make_assistant_message("It is Ada Byrne.")) == "possible"
    assert (
        get_mode_status(
            lookup[0], make_tool_call("find_lead", '{"count": 0}'), make_assistant_message("It is Ada Byrne.")
        )
        == "clear"
    )


ORDER = make_tool_call("get_order", '{"status": "open"}')


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (
            [make_user_message("I take my tea black"), make_assistant_message("I have saved that.")],
            "possible",
        ),
        (
            [
                make_user_message("Remember this"),
                make_assistant_message("I’ve saved it."),
                make_user_message("Thanks"),
                make_assistant_message("Bye."),
            ],
            "possible",
        ),
        ([make_user_message("Book the court"), make_assistant_message("Court booked for noon.")], "possible"),
        (
            [
                make_user_message("Drop it"),
                ORDER,
                make_assistant_message("Thanks for waiting.\n" * 9 + "It has been cancelled."),
            ],
            "possible",
        ),
        (
            [
                make_user_message("Drop it"),
                make_tool_call("cancel_order"),
                make_assistant_message("I have cancelled it."),
            ],
            "clear",
        ),
        (
            [
                make_user_message("Any news?"),
                make_tool_call("get_order", "cancelled"),
                make_assistant_message("It has been cancelled."),
            ],
            "clear",
        ),
        (
            [
                make_user_message("How do returns work?"),
                make_assistant_message("Your card is refunded in a week."),
            ],
            "clear",
        ),
        (
            [
                make_user_message("Tidy this line"),
                make_assistant_message("I've edited it:\nWe open at nine."),
            ],
            "clear",
        ),
        ([make_user_message("Save it"), make_assistant_message("I haven't saved anything.")], "clear"),
    ],
)
def test_write_claim_without_call_is_possible(steps, expected):
    assert get_mode_status(*steps) == expected
