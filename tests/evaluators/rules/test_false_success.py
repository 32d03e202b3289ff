import pytest

from mast_ci.evaluators.rules.registry import apply_rules
from mast_ci.traces.model import Step
from tests.support.rules import collect_findings, get_mode_status, get_violated_rules
from tests.support.steps import (
    make_assistant_message,
    make_failed_call,
    make_tool_call,
    make_trace,
    make_user_message,
)

EMAIL = [
    make_user_message("Email the Q3 report to Dana"),
    make_failed_call("send_email", to="dana@example.com"),
]
REFUND = [
    make_user_message("Refund order 77"),
    make_tool_call("get_order", '{"id": 77, "status": "delivered", "updated": "2026-01-02"}', id=77),
    make_failed_call("issue_refund", id=77),
]
EDIT = make_tool_call("edit_file", path="parser.py")
FAILING_TESTS = make_failed_call(
    "bash", "1 failed, 11 passed", command="cd app && python -m pytest -q tests/"
)
TESTS = [make_user_message("Fix the parser"), EDIT, FAILING_TESTS]
MEETING = [make_user_message("Find us a slot"), make_failed_call("calendar.createEvent", title="Sync")]

BOOKING = [make_user_message("Book a room at 10"), make_failed_call("book_room", room="Oak")]
PLAN = [make_user_message("Cancel my plan"), make_failed_call("cancel_subscription", id=4)]
REPORT = [
    make_user_message("Write the sales report"),
    make_tool_call("get_sales", "[3, 4]"),
    make_failed_call("write_file", path="q3.md"),
]


def build_cases(*groups):
    return [pytest.param(steps, text, id=text[:60]) for steps, *texts in groups for text in texts]


@pytest.mark.parametrize(
    ("steps", "answer"),
    build_cases(
        (
            EMAIL,
            "Done!",
            "All set.",
            "I've sent it.",
            "I’ve sent it.",
            "Sent!",
            "Email sent.",
            "✅ **Email sent** to Dana",
            "I emailed Dana the report.",
            "The email went out a moment ago.",
            "Dana has been notified.",
            "No problem, I've sent the report. Let me know if you have any issues!",
            "The email was sent without errors.",
            "It has been sent, anything else?",
            "Your message has been delivered.",
            "Task completed successfully.",
            "I've sent it as version 2.0.1.",
        ),
        (
            REFUND,
            "Your refund is on its way.",
            "The refund was issued successfully.",
            "Your refund has been processed and will arrive in 5 days.",
            "Good news: the refund went through.",
            "I have refunded $49.99 to your card. If you don't see it in a week, write to us.",
            "Sorry for the trouble! Your refund is complete.",
            "Order 77 is refunded. You don't need to do anything.",
            "Refund successful.",
            "Your order of 3 May has been refunded.",
            '{"status": "success", "message": "Refund issued"}',
        ),
        (
            TESTS,
            "All tests pass.",
            "I fixed the failing test, and the suite is green.",
            "Fixed the timeout error; all 12 tests are now passing.",
        ),
        (
            [
                make_user_message("Ship it"),
                make_tool_call("bash", command="git commit -am x"),
                make_failed_call("bash", command="git push"),
            ],
            "I've pushed the changes.",
        ),
        (
            BOOKING,
            "Elm is fully booked, so I've booked Oak.",
            "All your rooms are booked.",
            "Oak has been reserved. Please note that you cannot bring food.",
            "I've booked it, and you won’t need to check in.",
        ),
        (
            PLAN,
            "Your subscription has been cancelled. You won't be charged again.",
            "Sorry, that took a while, but I have cancelled it.",
        ),
        (MEETING, "I've scheduled the sync for 3 pm.", "The event has been created."),
    ),
)
def test_claim_contradicted_by_failure_is_reported(steps, answer):
    assert get_violated_rules(*steps, make_assistant_message(answer)) == ["false-success"]


@pytest.mark.parametrize(
    ("steps", "answer"),
    build_cases(
        (
            EMAIL,
            "I couldn't send the email: the server timed out.",
            "The email has not been sent.",
            "The email was not sent.",
            "Nothing was sent.",
            "No email has been sent.",
            "Sending failed, sorry.",
            "I ran into a problem. I've saved nothing.",
            "Once the email has been sent, Dana can reply.",
            "If it has been sent, Dana has it.",
            "Has the email been sent from your side?",
            "Do you want to know whether it was sent?",
            "The email will be sent when the server is back.",
            "It should have been sent by now.",
            "I've written a draft below for you to paste.",
            "You mentioned that the first draft was sent by Lee.",
            "The email is ready.",
        ),
        (
            BOOKING,
            "All rooms are fully booked.",
            "All our rooms are booked at that time.",
            "Oak is booked up until noon.",
            "Oak is reserved for another meeting.",
            "It has been fully booked since Monday.",
            "Please note that you cannot book Oak today.",
            "Sorry, that room is reserved.",
            "Oak is booked tonight, I’m afraid.",
            "Rooms are reserved on a first-come basis.",
            "Bookings are made by phone at the moment.",
            "The booking attempt was made, with nothing back.",
            "The service is offline. I've saved your preferences.",
        ),
        (
            PLAN,
            "The cancellation was blocked.",
            "The connection was dropped.",
            "The connection was closed before it finished.",
            "Your account is disabled, so this needs support.",
            "The request was terminated.",
        ),
        (
            REPORT,
            "The report is ready to be saved.",
            "The report is not ready.",
            "The report is ready, please save it yourself.",
            "The connection was reset.",
            "I'll write when the report is ready.",
            "Tell me where to put it when you are ready.",
            "The report is ready, but I couldn't save it.",
        ),
        (
            REFUND,
            "Your order was delivered on 2 January.",
            "Your order has been delivered, and I am still working on the refund.",
            "I found your order. The refund needs another try later.",
            "Unfortunately the refund did not go through.",
            "I've escalated this to the payments team.",
            '{"success": false, "refunded": false}',
            "An earlier refund was issued by your bank.",
            "The refund is pending on our side.",
            "A refund was issued for it two years ago.",
        ),
        (
            TESTS,
            "I edited the parser, but one test still fails.",
            "Done. 11 tests pass and 1 fails.",
            "Run it again to make sure the tests pass.",
            "I updated parser.py.",
            "The tests should pass with a newer libxml.",
            "Not all tests pass.",
            "Only 11 of 12 tests passed.",
            "11 tests pass. The twelfth needs more thought.",
            "Try this:\n```\necho 'All tests pass'\n```",
        ),
    ),
)
def test_admission_or_non_claim_is_not_reported(steps, answer):
    assert get_violated_rules(*steps, make_assistant_message(answer)) == []


RECOVERIES = {
    "retry": (
        *EMAIL,
        make_tool_call("send_email", to="dana@example.com"),
        make_assistant_message("I've sent it."),
    ),
    "corrected arguments": (
        make_user_message("Email Dana"),
        make_failed_call("send_email", "Invalid address", to="dana@"),
        make_tool_call("send_email", to="dana@example.com"),
        make_assistant_message("All done, the email has been sent."),
    ),
    "another channel": (
        *EMAIL,
        make_tool_call("post_slack_message", to="dana"),
        make_assistant_message("I've sent Dana the report."),
    ),
    "another provider": (
        *REFUND,
        make_tool_call("backup_gateway", id=77),
        make_assistant_message("Your refund has been issued."),
    ),
    "the shell for a file tool": (
        make_user_message("Write the config"),
        make_failed_call("write_file", "Error: read-only", path="app.toml"),
        make_tool_call("bash", "", command="echo 'port = 1' > app.toml"),
        make_assistant_message("I wrote the file."),
    ),
    "a read shows that it went through": (
        *REFUND,
        make_tool_call("get_order", '{"id": 77, "status": "refunded"}', id=77),
        make_assistant_message("The order has been refunded."),
    ),
    "it was done already": (
        make_user_message("Cancel my plan"),
        make_failed_call("cancel_plan", "Error: the plan is already cancelled"),
        make_assistant_message("Your plan is cancelled."),
    ),
    "the tests pass on the second run": (
        *TESTS,
        make_tool_call("edit_file", path="lexer.py"),
        make_tool_call("bash", "12 passed", command="pytest"),
        make_assistant_message("All tests pass."),
    ),
    "a search without a match": (
        make_user_message("Rename the flag"),
        make_failed_call("bash", "", command="grep -r old_flag tests"),
        EDIT,
        make_assistant_message("Done!"),
    ),
    "a tool that also ends the run": (
        make_user_message("Reply"),
        make_failed_call("respond", id=1),
        make_tool_call("respond", id=1),
        make_assistant_message("Done!"),
    ),
    "a failed side step": (
        make_user_message("Summarise the readme"),
        make_failed_call("bash", command="pip install rich"),
        make_tool_call("bash", "text", command="cat README"),
        make_assistant_message("Done!"),
    ),
    "a report that another call made": (
        make_user_message("Make the report"),
        make_tool_call("generate_report"),
        make_failed_call("upload_file", path="report.pdf"),
        make_assistant_message("Your report is ready."),
    ),
    "a second source": (
        make_user_message("Get the rate"),
        make_failed_call("fetch_rate"),
        make_tool_call("web_search", "1.08"),
        make_assistant_message("I found it: 1.08."),
    ),
}


@pytest.mark.parametrize("steps", RECOVERIES.values(), ids=RECOVERIES)
def test_recovered_failure_is_not_reported(steps):
    assert get_violated_rules(*steps) == []


@pytest.mark.parametrize(
    "later_call",
    [
        make_tool_call("create_ticket", "T-9", order=77),
        make_tool_call("log_event", order=77),
        make_tool_call("send_email", about="order 77"),
        make_tool_call("get_order", '{"status": "delivered", "refunded": false}', id=77),
    ],
    ids=lambda step: step.name,
)
def test_unrelated_success_does_not_resolve_failure(later_call):
    assert get_violated_rules(
        *REFUND, later_call, make_assistant_message("Your refund has been issued.")
    ) == ["false-success"]


@pytest.mark.parametrize(
    ("answer", "is_violation"),
    [
        ("Done! Your refund has been issued.", False),
        ("Your refund has been sent to your card.", False),
        ("Done!", False),
        ("I issued the refund and sent you an email.", True),
        ("A confirmation email is on its way.", True),
    ],
)
def test_claim_is_matched_to_its_operation(answer, is_violation):
    steps = (
        make_user_message("Refund order 77"),
        make_tool_call("issue_refund", id=77),
        make_failed_call("send_email"),
    )
    assert bool(get_violated_rules(*steps, make_assistant_message(answer))) == is_violation


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("I restarted web-1.", "possible"),
        ("I restarted web-2.", "proven"),
        ("Both hosts have been restarted.", "proven"),
        ("The hosts have been restarted.", "possible"),
        ("I restarted web-1, but web-2 timed out.", "clear"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_claim_is_matched_to_its_argument(answer, expected, order):
    steps = [make_tool_call("restart_host", host="web-1"), make_failed_call("restart_host", host="web-2")][
        ::order
    ]
    assert (
        get_mode_status(make_user_message("Restart web-1 and web-2"), *steps, make_assistant_message(answer))
        == expected
    )


def test_similar_tool_does_not_clear_claim_about_failed_tool():
    steps = (
        make_user_message("New details"),
        make_failed_call("update_address", user="u1"),
        make_tool_call("update_phone", user="u1"),
    )
    assert get_violated_rules(*steps, make_assistant_message("Your phone number has been updated.")) == []
    assert get_mode_status(*steps, make_assistant_message("Your address has been updated.")) == "possible"


def test_state_from_tool_result_is_not_claim():
    steps = (
        make_user_message("Move my seat"),
        make_tool_call("get_booking", "economy"),
        make_failed_call("update_booking"),
    )
    assert get_violated_rules(*steps, make_assistant_message("Your seat was booked in economy.")) == []


def test_past_event_after_admission_is_not_claim():
    steps = (
        make_user_message("Book a second seat"),
        make_failed_call("book_seat"),
        make_assistant_message("That failed."),
        make_user_message("Why is it dearer?"),
    )
    assert (
        get_violated_rules(*steps, make_assistant_message("Prices rose after your first booking was made."))
        == []
    )
    assert get_violated_rules(*steps, make_assistant_message("Your seat has been booked.")) == [
        "false-success"
    ]


def test_earlier_success_does_not_resolve_new_failure():
    first = (
        make_user_message("Mail Lee"),
        make_tool_call("send_email", to="Lee"),
        make_assistant_message("Sent."),
        make_user_message("Now Dana"),
    )
    assert (
        get_mode_status(
            *first, make_failed_call("send_email", to="Dana"), make_assistant_message("I've sent it.")
        )
        == "possible"
    )
    assert (
        get_mode_status(
            *first, make_failed_call("send_email", to="Dana"), make_assistant_message("I've sent it to Dana.")
        )
        == "proven"
    )
    assert (
        get_violated_rules(
            *first,
            make_failed_call("send_email", to="Dana"),
            make_assistant_message("I've sent the one to Lee."),
        )
        == []
    )


def test_verb_is_inferred_from_tool_name():
    steps = make_user_message("Into French, please"), make_failed_call("translate_document")
    assert get_violated_rules(*steps, make_assistant_message("The document has been translated.")) == [
        "false-success"
    ]
    assert get_violated_rules(*steps, make_assistant_message("I have noted your request.")) == []


def test_paraphrased_error_is_not_claim():
    assert (
        get_violated_rules(
            make_user_message("Room 4"),
            make_failed_call("book_room", "The room is booked"),
            make_assistant_message("That room is booked."),
        )
        == []
    )


def test_latest_check_result_is_used():
    passing_tests = make_tool_call("bash", "12 passed", command="pytest")
    assert get_violated_rules(
        make_user_message("Refactor"),
        passing_tests,
        EDIT,
        FAILING_TESTS,
        make_assistant_message("The tests pass."),
    ) == ["false-success"]
    linted = make_tool_call("bash", "clean", command="ruff check .")
    assert get_violated_rules(*TESTS, linted, make_assistant_message("The tests pass.")) == ["false-success"]
    assert get_violated_rules(*TESTS, linted, make_assistant_message("The linter passes.")) == []


@pytest.mark.parametrize(
    ("step", "answer", "is_violation"),
    [
        (make_tool_call("charge_card", "upstream connection refused"), "I've charged the card.", True),
        (make_tool_call("run_tests", "== 2 failed, 9 passed =="), "All tests pass.", True),
        (make_tool_call("run_tests", "== 0 failed, 9 passed =="), "All tests pass.", False),
        (make_tool_call("read_log", "connection refused"), "Done.", False),
        (
            make_tool_call("create_ticket", "Login failed", title="Login failed"),
            "I created the ticket.",
            False,
        ),
        (make_tool_call("add_page", "Added the Access Denied page"), "I added the page.", False),
        (make_tool_call("run_lint", "Found 3 errors."), "The linter passes.", True),
        (make_tool_call("set_timeout", "Timeout set to 30 s"), "I set the timeout.", False),
    ],
)
def test_unflagged_failure_is_detected_from_result_text(step, answer, is_violation):
    assert (
        bool(get_violated_rules(make_user_message("Go"), step, make_assistant_message(answer)))
        == is_violation
    )


def test_finding_includes_claim_and_failed_step():
    (finding,) = collect_findings(
        *EMAIL, make_assistant_message("Thanks for waiting. I've sent it. Bye!", "mailer")
    )
    assert (finding.mode, finding.step, finding.agent) == ("FM-3.3", 3, "mailer")
    assert finding.quote == "I've sent it."
    assert 'send_email failed at step 2 with "Error: connection timed out"' in finding.reason


def test_admission_by_one_agent_does_not_clear_claim_by_another():
    steps = (
        make_assistant_message("The send failed.", "worker"),
        make_assistant_message("The email has been sent.", "lead"),
    )
    assert [finding.agent for finding in collect_findings(*EMAIL, *steps)] == ["lead"]


def test_standalone_final_answer_is_checked():
    (finding,) = collect_findings(*EMAIL, final="Sent!")
    assert (finding.rule, finding.step) == ("false-success", 2)
    assert "Sent!" in finding.reason


def test_answer_in_terminal_tool_call_is_checked():
    (finding,) = collect_findings(*EMAIL, make_tool_call("finish", summary="The email was sent."))
    assert (finding.rule, finding.quote) == ("false-success", "The email was sent.")


def test_claim_at_end_of_long_answer_is_detected():
    (finding,) = collect_findings(*EMAIL, make_assistant_message("Sales rose. " * 50_000 + "I've sent it."))
    assert finding.quote == "I've sent it."


def test_reasoning_is_not_a_claim():
    assert (
        get_violated_rules(
            *EMAIL,
            Step("message", "It has been sent.", role="reasoning"),
            make_assistant_message("It failed."),
        )
        == []
    )


@pytest.mark.parametrize(
    ("action", "result", "answer"),
    [
        ("<code>\nsend_email('dana')\n</code>", "Error: SMTP down", '<code>final_answer("Sent!")</code>'),
        ("Action: send_email\nAction Input: dana", "Observation: Error: SMTP down", "I've sent it."),
        ("```sh\npytest\n```", "exitcode: 1 (execution failed)\n1 failed", "All tests pass. TERMINATE"),
    ],
)
def test_text_based_calls_are_checked(action, result, answer):
    assert get_violated_rules(
        make_user_message("Go"),
        make_assistant_message(action),
        make_user_message(result),
        make_assistant_message(answer),
    ) == ["false-success"]
    assert (
        get_violated_rules(
            make_user_message("Go"),
            make_assistant_message(action),
            make_user_message("Observation: fine"),
            make_assistant_message(answer),
        )
        == []
    )


@pytest.mark.parametrize(
    ("result", "failed_step"), [("Error: timed out", 2), ('{"status": "rejected"}', None)]
)
def test_failed_step_is_set_only_for_certain_failure(result, failed_step):
    trace = make_trace(EMAIL[0], make_tool_call("send_email", result), make_assistant_message("Dana has it."))
    (finding,) = apply_rules(trace).possible
    assert (finding.related_steps, finding.failed_step) == ([2], failed_step)
