"""Alignment of a failed trace with a passed one, and selection of the reference run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.reports.divergence import DivergenceFinder, compare_traces
from mast_ci.results.job_results import Results
from mast_ci.traces.model import Step, Trace
from tests.reports.samples import (
    make_assistant_step,
    make_failed_run,
    make_refund_trace,
    make_run,
    make_tool_step,
    store_trace,
)


def list_divergences(left, right):
    divergences = compare_traces(Trace(left), Trace(right))
    return [
        (
            divergence.failed.number,
            divergence.failed.action,
            divergence.passed.number,
            divergence.passed.action,
        )
        for divergence in divergences
    ]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([make_tool_step("pay", a=1, b={"x": 1, "y": 2})], [make_tool_step("pay", b={"y": 2, "x": 1}, a=1)]),
        ([make_tool_step("pay", sum=20)], [make_tool_step("pay", sum=20.0)]),
        ([Step("tool", name="list")], [make_tool_step("list")]),
        (
            [make_tool_step("think", thought="Hm."), make_tool_step("pay")],
            [make_tool_step("think", thought="Well."), make_tool_step("pay")],
        ),
        (
            [make_tool_step("mcp__notes__think", thought="Hm."), make_tool_step("pay")],
            [make_tool_step("pay")],
        ),
        (
            [make_assistant_step("One moment."), make_tool_step("pay"), make_assistant_step("Done.")],
            [make_tool_step("pay"), make_assistant_step(" Done.\n")],
        ),
        ([], [make_tool_step("pay")]),
    ],
)
def test_equivalent_traces_have_no_divergence(left, right):
    assert list_divergences(left, right) == []


@pytest.mark.parametrize(
    ("left", "right", "actions"),
    [
        (make_tool_step("pay"), make_tool_step("cancel"), ("calls `pay`", "calls `cancel`")),
        (
            make_tool_step("pay", n=1),
            make_tool_step("pay", n=True),
            ("calls `pay` with `n` = `1`", "calls `pay` with `n` = `true`"),
        ),
        (
            make_tool_step("pay"),
            make_tool_step("pay", n=None),
            ("calls `pay` without `n`", "calls `pay` with `n` = `null`"),
        ),
        (
            make_tool_step("book", legs=[{"day": 1}, {"day": 2}]),
            make_tool_step("book", legs=[{"day": 1}, {"day": 3}]),
            ("calls `book` with `legs[1].day` = `2`", "calls `book` with `legs[1].day` = `3`"),
        ),
        (Step("handoff", to="a"), Step("handoff", to="b"), ("hands off to `a`", "hands off to `b`")),
        (
            make_tool_step("rethink_plan"),
            make_assistant_step("Done."),
            ("calls `rethink_plan`", "makes no further call"),
        ),
        (
            make_assistant_step("Paid."),
            make_assistant_step("I could not pay."),
            ("answers `Paid.`", "answers `I could not pay.`"),
        ),
    ],
)
def test_divergence_describes_both_sides(left, right, actions):
    assert list_divergences([make_tool_step("look"), left], [make_tool_step("look"), right]) == [
        (2, actions[0], 2, actions[1])
    ]


def test_long_value_is_excerpted_at_difference():
    left, right = (
        [make_tool_step("write", text=f"{'a' * 50_000} {word} {'z' * 500}")] for word in ("yes", "no")
    )
    [(_, left_action, _, right_action)] = list_divergences(left, right)
    assert "aaa yes zzz" in left_action and "aaa no zzz" in right_action and len(left_action) < 150


def test_alignment_resumes_after_inserted_call():
    left = [make_tool_step(name) for name in "axybcz"]
    assert [(a, b) for a, _, b, _ in list_divergences(left, [make_tool_step(name) for name in "abcd"])] == [
        (2, 2),
        (6, 4),
    ]


def test_inserted_call_in_long_trace_is_one_divergence():
    calls = [make_tool_step("step", n=n) for n in range(1000)]
    assert len(list_divergences([*calls[:500], make_tool_step("extra"), *calls[500:]], calls)) == 1


@given(st.text("abc", max_size=8), st.text("abc", max_size=8))
def test_first_divergence_follows_common_prefix(left, right):
    divergences = list_divergences(
        *([*map(make_tool_step, names), make_assistant_step("Done.")] for names in (left, right))
    )
    assert bool(divergences) == (left != right)
    if divergences:
        index = divergences[0][0] - 1
        assert (
            divergences[0][2] - 1 == index
            and left[:index] == right[:index]
            and left[index : index + 1] != right[index : index + 1]
        )


def test_reference_prefers_control_then_baseline_then_job(tmp_path):
    trace, failed_run = store_trace(tmp_path, "any", make_refund_trace()), make_failed_run(variant="a")

    def get_origin(control, baseline):
        runs = [failed_run, make_run(trial=2, variant="a", trace=trace)]
        results = Results.from_runs(runs, control_runs=[control], baseline_runs=[baseline])
        return DivergenceFinder(results, tmp_path).find_reference(failed_run).origin

    passed_run = make_run(variant="a", trace=trace)
    assert get_origin(passed_run, passed_run) == "control"
    assert get_origin(make_failed_run(variant="a", trace=trace), passed_run) == "baseline"
    assert get_origin(make_run(variant="b", trace=trace), make_run(variant="a", trace="gone.json")) == "job"
