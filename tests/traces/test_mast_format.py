import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.traces.formats import mast
from mast_ci.traces.model import Step, Trace, TraceError
from mast_ci.traces.serialization import serialize_trace

names, indexes = st.text(min_size=1), st.none() | st.integers(0, 10**6)
values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(names, inner),
    max_leaves=4,
)
common_fields = {"content": st.text(), "agent": st.none() | names, "source": indexes}
steps = st.one_of(
    st.builds(
        Step,
        st.just("message"),
        role=st.sampled_from(["system", "user", "assistant", "reasoning"]),
        **common_fields,
    ),
    st.builds(Step, st.just("handoff"), to=names, **common_fields),
    st.builds(
        Step,
        st.just("tool"),
        **(
            common_fields
            | {"name": names, "arguments": values, "injected": st.none() | names, "result_source": indexes}
        ),
        **{"failed": st.booleans(), "unanswered": st.booleans()},
    ),
)
traces = st.builds(
    Trace,
    st.lists(steps, min_size=1, max_size=4),
    **dict.fromkeys(("task", "final", "crash", "id", "scenario"), st.none() | st.text()),
    **{"tokens": indexes, "trial": indexes, "format": names, "date": st.none() | st.dates().map(str)},
    tools=st.none() | st.dictionaries(names, st.none() | st.just({"type": "object"})),
)


@given(traces)
def test_serialization_round_trip_is_lossless(trace):
    assert mast.read(json.loads(serialize_trace(trace))) == [trace]


def make_tool_trace(**fields):
    return {"version": 1, "steps": [{"kind": "tool", "name": "pay", "content": "no"} | fields]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_tool_trace(faild=True), "step 1: unknown key 'faild'. Did you mean 'failed'?"),
        (make_tool_trace(failed="yes"), "'failed' must be true or false, got 'yes'"),
        (make_tool_trace(kind="tol"), "Did you mean 'tool'?"),
        (make_tool_trace(name=None), "'name' is missing"),
        (make_tool_trace(failed=True, Failed=False), "appears twice"),
        (
            {"steps": [{"kind": "message", "agent": "a", "content": "x", "failed": True}]},
            "unknown key 'failed'",
        ),
        ({"version": 1, "steps": [{"kind": "message", "role": "robot"}]}, "role is 'robot'"),
        ({"version": 1, "step": make_tool_trace()["steps"], "final": "Paid."}, "Did you mean 'steps'?"),
        (make_tool_trace() | {"version": 2, "new": 1}, "version 2 is newer than this mast-ci knows"),
        (make_tool_trace() | {"date": "01/02/2026"}, "Write it as YYYY-MM-DD"),
        ({"version": 1, "task": "Pay", "steps": []}, "contains no messages"),
    ],
)
def test_invalid_field_is_rejected_with_location(read_trace, data, message):
    with pytest.raises(TraceError) as caught:
        read_trace(data)
    assert message in str(caught.value)


def test_unambiguous_variants_are_accepted(read_trace):
    step = {"Kind": "Tool", "Name": "pay", "content": {"paid": False}, "FAILED": True, "metadata": {"ms": 3}}
    trace = read_trace({"Version": "1", "Steps": [step], "date": "3 March 2026", "tools": ["pay"]})
    assert trace.steps == [Step("tool", '{"paid": false}', name="pay", failed=True)]
    assert (trace.date, trace.tools) == ("2026-03-03", {"pay": None})


def test_failure_is_inferred_only_without_failed_flag(read_trace):
    assert read_trace(make_tool_trace(content="Error: x")).steps[0].failed
    assert not read_trace(make_tool_trace(content="Error: x", failed=False)).steps[0].failed
