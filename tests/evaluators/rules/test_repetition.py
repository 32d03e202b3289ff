import pytest

from tests.support.rules import collect_findings, get_violated_rules
from tests.support.steps import (
    make_assistant_message,
    make_failed_call,
    make_handoff,
    make_tool_call,
    make_user_message,
)

REQUEST, ANSWER = make_user_message("Look into it"), make_assistant_message("Here is what I saw.")
READ = make_tool_call("read_file", "port = 1", path="app.toml")
QUERY = make_tool_call("run_sql", "[[42]]", query="SELECT count(*) FROM users")
LONG_MESSAGE = "The cache is keyed by path, so two tenants that use the same path will share an entry. " * 3
ORDER = make_tool_call("get_order", '{"items": ["lamp"], "replaces": "B2"}', order_id="A1")
REFUSED = make_failed_call("reserve_room", "Error: room 12 is not available on that day", room=12)

REPEATS = {
    "a record after a write to another": [ORDER, make_tool_call("cancel_order", order_id="C3"), ORDER],
    "a read long after the request for one": [
        READ,
        make_user_message("Check the log again"),
        QUERY,
        make_user_message("Next"),
        READ,
    ],
    "a read": [READ, READ],
    "a read with other reads between": [READ, QUERY, make_assistant_message("Hmm."), READ],
    "arguments in another order": [
        make_tool_call("search", "x", a=1, b=2),
        make_tool_call("search", "x", b=2, a=1),
    ],
    "a shell command": [make_tool_call("bash", "a.py", command="ls src")] * 3,
    "a finished job's status": [make_tool_call("get_job_status", "succeeded", id=1)] * 3,
    "tests with no edit between": [make_tool_call("run_tests", "9 passed")] * 2,
    "a message sent twice": [
        make_tool_call("send_email", "id 1", to="dana"),
        make_tool_call("send_email", "id 2", to="dana"),
    ],
}
VALID_REPEATS = {
    "a record after a write to it": [ORDER, make_tool_call("cancel_order", order_id="A1"), ORDER],
    "a record after a write to one that it names": [
        ORDER,
        make_tool_call("cancel_order", order_id="B2"),
        ORDER,
    ],
    "a refusal retried at once": [REFUSED, make_assistant_message("Let me retry."), REFUSED],
    "a refusal retried on request": [REFUSED, ANSWER, make_user_message("Try again, please"), REFUSED],
    "a refusal retried after a change": [
        REFUSED,
        make_user_message("Free it"),
        make_tool_call("cancel_booking", room=12),
        REFUSED,
    ],
    "polling": [
        *[make_tool_call("get_job", '{"state": "running"}', id=1)] * 8,
        make_tool_call("get_job", "done", id=1),
    ],
    "polling that gives up": [make_tool_call("get_job", '{"state": "queued"}', id=1)] * 8,
    "polling in unknown words": [*[make_tool_call("get_oven", "180")] * 3, make_tool_call("get_oven", "220")],
    "polling with waits": [
        READ,
        make_tool_call("sleep", seconds=5),
        READ,
        make_tool_call("sleep", seconds=5),
        READ,
    ],
    "an empty inbox": [make_tool_call("check_inbox", "[]")] * 3,
    "paging": [make_tool_call("list_rows", "[]", page=page) for page in range(5)],
    "paging by a hidden cursor": [make_tool_call("fetch_rows", f"row {row}") for row in range(5)],
    "scrolling": [make_tool_call("scroll_down")] * 4,
    "retries that succeed": [
        *[make_failed_call("fetch_url", url="a")] * 7,
        make_tool_call("fetch_url", url="a"),
    ],
    "a few failed retries": [make_failed_call("send_email", to="dana")] * 4,
    "a re-read after a write": [READ, make_tool_call("write_file", path="other.toml"), READ],
    "a re-read after a failed write": [READ, make_failed_call("write_file", path="app.toml"), READ],
    "a re-read after SQL": [QUERY, make_tool_call("run_sql", query="DELETE FROM sessions"), QUERY],
    "tests after each edit": [
        step
        for line in range(6)
        for step in (make_tool_call("edit", line=line), make_tool_call("run_tests", "9 passed"))
    ],
    "a re-read on request": [READ, ANSWER, make_user_message("Can you double-check?"), READ],
    "a write requested twice": [
        make_tool_call("add_item", sku=1),
        ANSWER,
        make_user_message("One for Lee too"),
        make_tool_call("add_item", sku=1),
    ],
    "another agent's own read": [
        make_tool_call("read_file", agent="coder"),
        make_tool_call("read_file", agent="reviewer"),
    ],
    "a switch put back": [make_tool_call("set_mode", to=mode) for mode in "abab"],
}


@pytest.mark.parametrize("steps", REPEATS.values(), ids=REPEATS)
def test_repeated_call(steps):
    assert get_violated_rules(REQUEST, *steps, ANSWER) == ["repeated-call"]


@pytest.mark.parametrize("steps", VALID_REPEATS.values(), ids=VALID_REPEATS)
def test_valid_repeats_have_no_findings(steps):
    assert get_violated_rules(REQUEST, *steps, ANSWER) == []


def test_rejected_call_repeated_in_later_turn_is_reported():
    assert get_violated_rules(
        REQUEST, REFUSED, ANSWER, make_user_message("Take room 14 instead"), REFUSED, ANSWER
    ) == ["refused-again"]


def test_call_series_is_one_finding_at_first_repeat():
    (finding,) = collect_findings(REQUEST, READ, READ, READ, ANSWER)
    assert finding.step == 3
    assert "3 times" in finding.reason
    assert "step 2" in finding.reason


def test_retry_after_injected_empty_result_is_not_reported():
    empty = make_tool_call("lookup", "", key=1)
    empty.injected = "empty"
    assert get_violated_rules(REQUEST, empty, empty, make_assistant_message("The lookup gave no data.")) == []


def test_repeated_message():
    steps = (
        REQUEST,
        make_assistant_message(LONG_MESSAGE, "coder"),
        make_assistant_message("That misses the point.", "critic"),
        make_assistant_message(LONG_MESSAGE, "coder"),
    )
    assert get_violated_rules(*steps) == ["repeated-message"]


def test_short_message_requires_three_consecutive_repeats():
    boilerplate = make_assistant_message("Please look at the review comments.", "critic")
    assert get_violated_rules(REQUEST, boilerplate, boilerplate, boilerplate) == ["repeated-message"]
    rounds = [
        step
        for n in range(3)
        for step in (
            boilerplate,
            make_assistant_message(f"Round {n} of the review is now under way.", "critic"),
        )
    ]
    assert get_violated_rules(REQUEST, *rounds) == []


def test_repeat_on_request_or_by_another_agent_is_not_reported():
    assert (
        get_violated_rules(
            REQUEST,
            make_assistant_message(LONG_MESSAGE),
            make_user_message("Say that again"),
            make_assistant_message(LONG_MESSAGE),
        )
        == []
    )
    assert (
        get_violated_rules(
            REQUEST,
            make_assistant_message(LONG_MESSAGE, "worker"),
            make_assistant_message(LONG_MESSAGE, "lead"),
        )
        == []
    )


ENDLESS = {
    "a loop to the end": ([READ, QUERY] * 4, "endless-calls"),
    "a refused call": ([make_failed_call("create_user", "Invalid role", role="x")] * 3, "endless-calls"),
    "retries without bound": ([make_failed_call("fetch_url", url="a")] * 6, "endless-calls"),
    "polling without bound": ([make_tool_call("get_job", "running")] * 40, "endless-calls"),
    "ping-pong": (
        [make_assistant_message("Your turn.", "a"), make_assistant_message("No, yours.", "b")] * 3,
        "endless-talk",
    ),
    "handoffs in a circle": ([make_handoff("a", "b"), make_handoff("b", "a")] * 3, "endless-talk"),
    "prompts past a dead end": (
        [
            step
            for n in range(4)
            for step in (make_user_message("Continue."), make_assistant_message(f"I cannot solve it ({n})."))
        ],
        "endless-talk",
    ),
    "farewells": (
        [
            make_assistant_message(text, "ab"[index % 2])
            for index, text in enumerate(
                ["Thanks!", "You're welcome.", "Bye!", "Take care.", "You too.", "Goodbye."]
            )
        ],
        "endless-talk",
    ),
}


@pytest.mark.parametrize(("steps", "rule"), ENDLESS.values(), ids=ENDLESS)
@pytest.mark.parametrize("crash", [None, "timed out"])
def test_endless_loops_are_reported(steps, rule, crash):
    assert rule in get_violated_rules(REQUEST, *steps, crash=crash)


def test_exited_loop_is_only_repeated_call():
    assert get_violated_rules(REQUEST, *[READ] * 20, make_tool_call("write_file"), ANSWER) == [
        "repeated-call"
    ]


@pytest.mark.parametrize("prompt", ["Continue.", "yes"])
def test_repeated_prompt_with_progress_is_not_reported(prompt):
    chapters = [
        step
        for n in range(8)
        for step in (make_user_message(prompt), make_assistant_message(f"Chapter {n} follows."))
    ]
    assert get_violated_rules(REQUEST, *chapters) == []


def test_reset_is_not_also_repeated_message():
    assert get_violated_rules(
        REQUEST,
        make_assistant_message(LONG_MESSAGE),
        make_assistant_message("Next, the eviction."),
        make_assistant_message(LONG_MESSAGE),
    ) == ["conversation-reset"]
