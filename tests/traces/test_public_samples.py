"""Trace files written by real frameworks, and the public corpus of runs."""

import json
import re

import pytest

from mast_ci.evaluators.rules.registry import apply_rules
from mast_ci.reports.trace_view import format_json_line
from mast_ci.traces.formats import mast
from mast_ci.traces.model import TraceError
from mast_ci.traces.reading import read_traces
from mast_ci.traces.redaction.redactor import Redactor

REJECTED_SAMPLES = {
    "langgraph/default_str.json": "model_dump",
    "langgraph/genai_openai_v2_no_content.otlp.jsonl": "CAPTURE_MESSAGE_CONTENT",
}
# Headers become agent names and source indexes, and ChatDev's diagnostic lines are dropped.
LOG_MARKUP = re.compile(
    r"^(?:\[20.*?\] |20\S+ \S+ \|.*? - |HyperAgent_\S+ - INFO - )(?:[\w >-]+(?:'s Response)?:)?"
    r"|^-{80}$|^(?:ACTION|CONTENT|\w+_tokens|cost|Simple\w+):.*?(?: |$)"
)
IGNORED_LINE_MARKERS = (
    "flask app.py",
    "HTTP Request",
    "OpenAI_Usage_Info",
    "**[Start Chat]**",
    "<->",
    "FROM: Human",
    "ACTION:",
    "_tokens: ",
    "cost: $",
)


@pytest.fixture(scope="module")
def samples(shared):
    expected = json.loads((shared / "traces/expected.json").read_text())
    # The sample lists the model's last message, which is the code that calls `final_answer`.
    expected["smolagents/proxy_code_agent.jsonl"]["final"] = "The refund was issued successfully."
    # The samples list only the names in each file. The reader also infers agents from prompts and handoffs.
    expected["autogen/proxy.jsonl"]["agents"] = ["lookup_agent", "agent_2"]
    for name in ("proxy", "proxy_stream", "proxy_previous_response_id"):
        expected[f"openai-agents/{name}.jsonl"]["agents"] = ["main", "refund_agent"]
    return [
        (name, read_traces(shared / "traces" / name), expected_fields)
        for name, expected_fields in expected.items()
        if name not in REJECTED_SAMPLES
    ]


@pytest.fixture(scope="module")
def corpus(shared):
    labels = map(json.loads, (shared / "corpus/labels.jsonl").read_text().splitlines())
    paths = {shared / "corpus" / label["trace"]: label for label in labels}
    return [(path, read_traces(path), label) for path, label in paths.items()]


def test_every_sample_has_expected_fields(samples):
    assert len(samples) > 60
    for name, [trace], expected_fields in samples:
        actual = json.loads(format_json_line(Redactor({}).redact_trace(trace)))
        for key in ("tool_calls", "failed_tool_calls", "agents", "task", "final"):
            may_be_missed = key == "failed_tool_calls" and expected_fields.get("error_signal") == "bare-text"
            assert actual[key] == expected_fields.get(key, []) or (may_be_missed and not actual[key]), (
                name,
                key,
            )
        assert bool(trace.crash) == expected_fields.get("crashed", False), name


@pytest.mark.parametrize("name", REJECTED_SAMPLES)
def test_rejected_samples_explain_how_to_export(shared, name):
    with pytest.raises(TraceError, match=REJECTED_SAMPLES[name]):
        read_traces(shared / "traces" / name)


def test_same_run_has_same_findings_in_every_format(samples):
    for name, [trace], expected_fields in samples:
        if not name.startswith(("langfuse", "swe-agent")):
            expected = (
                set()
                if "clean" in name
                else {"FM-1.3"}
                if expected_fields.get("crashed")
                else {"FM-1.3", "FM-3.3"}
            )
            assert {finding.mode for finding in apply_rules(trace).findings} == expected, name


def collect_texts(value):
    """Return the message texts in the corpus JSON `value`."""
    if isinstance(value, list):
        return [text for item in value for text in collect_texts(item)]
    if isinstance(value, dict):
        return collect_texts(
            [value.get(key) for key in ("content", "traj", "history", "steps", "trajectory")]
        )
    return [value] if isinstance(value, str) else []


def test_the_corpus_is_read_with_no_text_dropped(corpus):
    assert len(corpus) == 407
    for path, [trace], _ in corpus:
        step_text = "\n".join(step.content for step in trace.steps)
        texts = collect_texts(json.loads(path.read_text())) if path.suffix == ".json" else [path.read_text()]
        if path.parent.name == "mast-logs":
            lines = (
                line
                for text in texts
                for line in text.splitlines()
                if not any(candidate in line for candidate in IGNORED_LINE_MARKERS)
            )
            texts = {LOG_MARKUP.sub("", line).strip().strip("[]") for line in lines}
        assert texts and trace.detail == "full"
        assert [text for text in texts if text.strip() not in step_text] == [], path
        assert mast.read(json.loads(format_json_line(trace))) == [trace], path


def test_each_labelled_step_is_found_with_its_agent(corpus):
    labelled = [(path, trace, label) for path, [trace], label in corpus if label["step"] is not None]
    assert len(labelled) == 50
    for path, trace, label in labelled:
        *_, step = (
            candidate
            for candidate in trace.steps
            if label["step"] in (candidate.source, candidate.result_source)
        )
        if "whowhen" in label["source"]:
            turn = json.loads(path.read_text())["history"][label["step"]]
            assert (step.agent, step.content) == (
                turn.get("name") or turn["role"].split(" (")[0],
                turn["content"],
            )


def test_redaction_does_not_change_runs_without_secrets(corpus):
    for path, [trace], label in corpus:
        if label["source"].startswith("tau"):
            assert Redactor({}).redact_trace(trace) == trace, path


def test_complete_runs_have_no_gaps(samples, corpus):
    assert [
        (name, trace.gaps) for name, traces, _ in (*samples, *corpus) for trace in traces if trace.gaps
    ] == []
