"""Where a failed control run first differs from a passing baseline run."""

import json

import pytest

from mast_ci.pipeline.divergence import DivergenceClassifier
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.serialization import serialize_trace


def store_run(directory, outcome, prompt="Help.", task="Refund it", text="Sure.", result="ok", **fields):
    """The run's prompt has its directory, and its tool result a timestamp, which differ between sides."""
    hour = 10 if outcome == "passed" else 11
    steps = [
        Step("message", task, role="user"),
        Step("message", text, role="assistant"),
        Step("tool", f"{result} at 2027-01-08T{hour}:00:00Z", name="refund", arguments={"order": 7}),
    ]
    snapshot = {"model": "m", "answered_by": f"m-{hour}", "system": f"{prompt} Files: {directory}"}
    directory.mkdir()
    (directory / "trace.json").write_text(serialize_trace(Trace(steps)))
    (directory / "prompts.json").write_text(json.dumps([snapshot]))
    files = {"trace": "trace.json", "briefing": "prompts.json"}
    return Run(scenario="a", trial=1, outcome=outcome, **files | fields)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"text": "No."}, "model_response"),
        ({"text": "No.", "prompt": "Refuse."}, "request"),
        ({"text": "No.", "task": ""}, "request"),
        ({"result": "index not found"}, "tool_result"),
        ({"text": "Certainly.", "result": "index not found"}, "tool_result"),
        ({"text": "No.", "ending": "crashed"}, "crash"),
        ({"text": "No.", "briefing": None}, None),
        ({}, None),
    ],
)
def test_first_difference_is_classified(tmp_path, changes, expected):
    passed = Results.from_runs([store_run(tmp_path / "base", "passed")])
    baseline = Baseline([passed], directories=[tmp_path / "base"])
    classifier = DivergenceClassifier(baseline, passed, tmp_path / "out", tmp_path)
    assert classifier.classify_run(store_run(tmp_path / "out", "failed", **changes)).divergence == expected
