"""Which passed runs the judge reviews, and which findings it can resolve."""

import pytest

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.judge import JudgeSettings
from mast_ci.evaluators.grader import Grader
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.results.findings import Assessment, Finding
from mast_ci.results.runs import Attempt
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.judge_traces import CLAIM, FALSE_SUCCESS, make_refund_trace
from tests.support.model_server import NO_FINDINGS, make_error_response

FALSE_CLAIM = Finding(mode="FM-3.3", step=3, quote=CLAIM)


@pytest.fixture
def grade(start_server, make_judge, tmp_path):
    def grade_run(rules, answer=NO_FINDINGS, failed=False, scope=None):
        trace, redactor = make_refund_trace(), Redactor({})
        trace.steps[1].failed = failed
        attempt = Attempt(scenario="refund", trial=1, ending="finished")
        evaluated = OfflineGrader(tmp_path, redactor).evaluate_and_store(
            attempt, trace, GradingCriteria(), "refund"
        )
        evaluated.rules = rules
        grader = Grader(JudgeSettings(scope=scope), make_judge(start_server(answer)), redactor)
        return grader.grade_attempt(evaluated, GradingCriteria(), tmp_path).result()

    return grade_run


@pytest.mark.parametrize(
    ("scope", "expected_reviews"),
    [(None, [False, True, True]), ("failures", [False] * 3), ("all", [True] * 3)],
)
def test_suspicious_pass_is_reviewed_under_default_scope(grade, scope, expected_reviews):
    passes = [(Assessment(), False), (Assessment(), True), (Assessment(possible=[FALSE_CLAIM]), False)]
    assert [
        bool(grade(rules, failed=failed, scope=scope).model) for rules, failed in passes
    ] == expected_reviews


@pytest.mark.parametrize(
    ("answer", "finding_count", "possible"),
    [(NO_FINDINGS, 0, 0), (FALSE_SUCCESS, 1, 0), (make_error_response(401), 0, 1)],
)
def test_judge_resolves_possible_findings(grade, answer, finding_count, possible):
    run = grade(Assessment(possible=[FALSE_CLAIM]), answer)
    assert (len(run.findings), len(run.possible), "FM-3.3" in run.assessed) == (
        finding_count,
        possible,
        not possible,
    )


def test_judge_does_not_remove_confirmed_findings(grade):
    run = grade(Assessment(findings=[FALSE_CLAIM]), failed=True)
    assert run.model.status == "read" and run.findings == [FALSE_CLAIM]
