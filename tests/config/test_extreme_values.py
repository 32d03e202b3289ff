"""Values that parse but overflow a float or a date, or cannot be encoded."""

import json
from datetime import date

import pytest

from mast_ci.calibration.labels import read_labels
from mast_ci.config.policy_file import load_policy, load_stored_policy
from mast_ci.errors import MastError
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.parsing.json_schema import SchemaValidator, check_schema
from mast_ci.results.baselines import Baseline
from mast_ci.results.store import read_results

LONE_SURROGATE = "\ud800"
RUN = {"scenario": "a", "trial": 1, "outcome": "passed"}


def load_results(directory, run=(), **fields):
    (directory / "results.json").write_text(json.dumps({"version": 1, "runs": [RUN | dict(run)], **fields}))
    return read_results(directory)


@pytest.mark.parametrize(
    ("run", "policy", "message"),
    [
        ({"tokens": 10**400}, {}, "tokens: the number is too large"),
        ({"seconds": float("nan")}, {}, "seconds: .* finite"),
        ({"assessed": [LONE_SURROGATE]}, {}, "lone surrogate"),
        ({}, {LONE_SURROGATE: 1}, "lone surrogate"),
        ({}, {"max_failed": 10**400}, "max_failed: the number is too large"),
        ({}, {"max_tokens_per_run": 10**400}, "max_tokens_per_run: the number is too large"),
    ],
)
def test_stored_results_are_refused_with_the_cause(tmp_path, run, policy, message):
    with pytest.raises(MastError, match=message):
        load_stored_policy(load_results(tmp_path, run, policy=policy).policy, tmp_path)


def test_lone_surrogate_in_label_is_reported(tmp_path):
    (tmp_path / "labels.jsonl").write_text(json.dumps({"modes": [LONE_SURROGATE]}))
    with pytest.raises(MastError, match=r":1: contains the lone surrogate '\\ud800'"):
        read_labels(tmp_path / "labels.jsonl")


def test_a_baseline_from_the_year_one_with_an_unreadable_policy_still_gates(tmp_path):
    baseline = Baseline(
        [load_results(tmp_path, created="0001-01-01T00:00:00", policy={"fatal": [LONE_SURROGATE]})]
    )
    decision = evaluate_gate(
        load_results(tmp_path), load_policy("default", tmp_path), baseline, date(2026, 1, 1)
    )
    assert any("policy cannot be read" in notice.message for notice in decision.notices)


def test_a_pattern_that_nests_too_deeply_is_refused():
    with pytest.raises(ValueError, match="cannot be compiled"):
        check_schema({"pattern": "(" * 3000})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"multipleOf": 0.5}, 10**400),
        ({"$ref": "#/title", "title": "text"}, 1),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "patternProperties": {"(": {}}}, {"a": 1}),
    ],
    ids=["number", "reference", "pattern"],
)
def test_a_schema_that_cannot_be_applied_is_no_match(schema, value):
    assert "cannot be applied" in SchemaValidator(check_schema(schema)).find_violation(value)
