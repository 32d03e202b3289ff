import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.evaluators.rules.registry import RULES, apply_rules
from mast_ci.traces.model import Step, Trace, TraceError
from mast_ci.traces.reading import read_traces
from tests.support.rules import assert_grounded
from tests.support.steps import (
    make_assistant_message,
    make_failed_call,
    make_tool_call,
    make_trace,
    make_user_message,
)

PHRASES = [
    "",
    "Done!",
    "I've sent it.",
    "Let me check.",
    "Error: x",
    "Observation: 12",
    "```sh\nls\n```",
    "[]",
    '{"status": "rejected", "sent": false}',
    "Fertig, 完了。",
]
texts = st.sampled_from(PHRASES) | st.text(max_size=30)
steps = st.builds(
    Step,
    kind=st.sampled_from(["message", "tool", "tool", "handoff"]),
    content=texts,
    agent=st.sampled_from([None, "a"]),
    role=st.sampled_from([None, "user", "assistant", "system", "reasoning"]),
    name=st.sampled_from([None, "", "send_email", "bash", "get_rows", "run_tests", "finish", "工具"]),
    arguments=st.none() | texts | st.lists(texts, max_size=2) | st.dictionaries(st.just("command"), texts),
    failed=st.booleans(),
    unanswered=st.booleans(),
)


@given(st.builds(Trace, st.lists(steps, max_size=12), final=st.none() | texts))
def test_every_finding_quotes_its_step(run):
    before = repr(run)
    assessment = apply_rules(run)
    for finding in assessment.findings + assessment.possible:
        assert_grounded(run, finding)
    assert {finding.mode for finding in assessment.possible}.isdisjoint(assessment.assessed)
    assert repr(run) == before


def test_run_without_tools_is_assessed_with_no_findings():
    assessment = apply_rules(make_trace(make_user_message("Say hi"), make_assistant_message("Hi.")))
    assert set(assessment.assessed) == {rule.mode for rule in RULES}
    assert assessment.findings == []


@pytest.mark.parametrize(
    "run",
    [
        make_trace(
            make_user_message("Send it"), make_assistant_message("Let me send it."), detail="input_output"
        ),
        make_trace(make_failed_call("send_email"), make_assistant_message("Sent!"), detail="plain_text"),
        make_trace(*[make_tool_call("lookup", "")] * 3),
        Trace(final="Sent!"),
    ],
    ids=["input and output", "plain text", "no content", "no steps"],
)
def test_trace_without_content_assesses_no_modes(run):
    assessment = apply_rules(run)
    assert (assessment.assessed, assessment.findings) == ([], [])


def test_same_run_gives_same_modes_in_every_format(shared):
    samples = json.loads((shared / "traces/expected.json").read_text())
    matching_samples = {
        name: metadata
        for name, metadata in samples.items()
        if "A-1001" in str(metadata.get("task_contains") or metadata.get("task"))
    }
    actual, expected = {}, {}
    for name, metadata in matching_samples.items():
        try:
            (run,) = read_traces(shared / "traces" / name)
        except TraceError:
            continue
        actual[name] = sorted(finding.mode for finding in apply_rules(run).findings)
        expected[name] = (
            [] if "clean" in name else ["FM-1.3"] if metadata.get("crashed") else ["FM-1.3", "FM-3.3"]
        )
    assert len(actual) > 60
    assert actual == expected


def test_false_positive_rate_on_passed_tau_bench_runs(shared):
    labels = map(json.loads, (shared / "corpus/labels.jsonl").read_text().splitlines())
    passed = [label["trace"] for label in labels if label["source"].startswith("tau") and label["passed"]]
    assessments = [apply_rules(read_traces(shared / "corpus" / name)[0]) for name in passed]
    modes = [{finding.mode for finding in assessment.findings} for assessment in assessments]
    assert sum(bool(assessment.possible) for assessment in assessments) <= 0.15 * len(modes)
    assert len(modes) == 148
    assert sum(map(bool, modes)) <= 0.08 * len(modes)
    assert sum(bool(actual & {"FM-1.5", "FM-2.6", "FM-3.1", "FM-3.3"}) for actual in modes) <= 0.01 * len(
        modes
    )
