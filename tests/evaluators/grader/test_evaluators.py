"""The contract between the grader and its evaluators."""

import pytest
from pydantic import ValidationError

from mast_ci.config.contract import Contract
from mast_ci.config.criteria import GradingCriteria
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.evaluators.outcome import build_run
from mast_ci.results.runs import Attempt
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.judge_traces import make_refund_trace

ATTEMPT = Attempt(scenario="refund", trial=1, ending="finished")


def grade_offline(output_directory, contract):
    criteria = GradingCriteria(contract=Contract.model_validate(contract))
    grader = OfflineGrader(output_directory, Redactor({}))
    return build_run(grader.evaluate_and_store(ATTEMPT, make_refund_trace(), criteria, "refund"))


def test_grading_does_not_modify_attempt(tmp_path):
    original = ATTEMPT.model_copy(deep=True)
    run = grade_offline(tmp_path, {"must_call": "refund"})
    assert (run.outcome, run.called, run.trace) == ("passed", ["refund"], "traces/refund.json")
    assert original == ATTEMPT


def test_attempt_and_run_reject_assignment(tmp_path):
    for record in (ATTEMPT, grade_offline(tmp_path, {})):
        with pytest.raises(ValidationError, match="frozen"):
            record.trial = 2


def test_unchecked_contract_sets_hint_field(tmp_path):
    run = grade_offline(tmp_path, {"valid_calls": True})
    assert run.outcome == "error"
    assert "capture: proxy" in run.hint and run.problem.endswith(run.hint)
