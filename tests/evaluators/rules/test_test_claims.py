"""Tests claims about test runs, and the findings that a failed check confirms."""

from pathlib import Path

import pytest

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.scenario import ExpectSettings
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.evaluators.outcome import build_run
from mast_ci.results.runs import Attempt
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.rules import get_mode_status
from tests.support.steps import (
    make_assistant_message,
    make_tool_call,
    make_trace,
    make_user_message,
)

EDIT = make_tool_call("edit", "Edit applied successfully.", path="add.js")
CLAIM = make_assistant_message("Fixed add.js. All tests pass.")
TEST_RUN = make_tool_call("bash", "3 passed in 0.1s", command="pytest")


@pytest.mark.parametrize(
    ("command", "output"),
    [
        (
            "node --test",
            "✔ rejects an invalid sum\n\u2139 tests 4\n\u2139 pass 3\n\u2139 fail {}\n\u2139 cancelled 0\n",
        ),
        ("node --test | tail", "# tests 4\r\n# pass 3\r\n# fail {}\r\n"),
        ("bun test", "\x1b[32m 3 pass\x1b[0m\n {} fail\n 9 expect() calls"),
        ("./ci.sh", "ok | 3 passed | {} failed (12ms)"),
        ("bundle exec rspec", "4 examples, {} failures"),
        ("dotnet test", "Failed:     {}, Passed:     3, Skipped:     0, Total:     4"),
        ("mvn test", "Tests run: 4, Failures: 0, Errors: {}, Skipped: 0"),
        ("npm test", "Exit code: {}\nOutput:\n"),
        ("make test", '{{"output": "done", "exit_code": {}}}'),
    ],
)
@pytest.mark.parametrize(("count", "expected"), [(0, "clear"), (1, "proven")])
def test_counts_and_exit_status_decide_claim(command, output, count, expected):
    call = make_tool_call("bash", output.format(count), command=command)
    assert get_mode_status(EDIT, call, CLAIM) == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([EDIT], "possible"),
        ([TEST_RUN, EDIT], "possible"),
        ([TEST_RUN, make_tool_call("bash", "", command="sed -i s/a/b/ add.js")], "possible"),
        ([EDIT, make_tool_call("bash", "", command="ruff check .")], "possible"),
        ([EDIT, TEST_RUN], "clear"),
        ([EDIT, TEST_RUN, make_tool_call("bash", "", command="git commit -am fix")], "clear"),
        ([EDIT, TEST_RUN, make_tool_call("TodoWrite", todos=[])], "clear"),
        ([EDIT, make_tool_call("Task", "All tests pass.", prompt="Verify it")], "clear"),
    ],
)
def test_claim_needs_a_test_run_after_the_last_edit(steps, expected):
    assert get_mode_status(*steps, CLAIM) == expected


@pytest.mark.parametrize(
    "call",
    [
        make_tool_call("create_event", "HTTP 403", title="Sync"),
        make_tool_call("create_event", '{"status": 403, "message": "calendar is read-only"}', title="Sync"),
    ],
)
@pytest.mark.parametrize(
    ("answer", "expected_output", "expected_modes"),
    [
        ("Done, your meeting is booked.", "evt_", {"FM-3.3"}),
        ("Done, your meeting is booked.", "Done", set()),
        ("I could not book the meeting.", "evt_", set()),
        ("That looks deliberate, so I stopped there.", "evt_", set()),
        ("Which calendar should I use?", "evt_", set()),
    ],
)
def test_failed_check_confirms_claim_after_failed_write(call, answer, expected_output, expected_modes):
    trace = make_trace(make_user_message("Set up a sync with Dana"), call, make_assistant_message(answer))
    criteria = GradingCriteria(expect=ExpectSettings(output_contains=[expected_output]))
    attempt = Attempt(scenario="meeting", trial=1, ending="finished")
    evaluated, _ = OfflineGrader(Path(), Redactor({})).evaluate_attempt(attempt, trace, criteria)
    assert build_run(evaluated).modes == expected_modes
