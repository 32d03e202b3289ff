"""Merging the assessments of several evaluators into one run."""

from mast_ci.results.findings import Assessment, Finding
from mast_ci.results.runs import Run

CLAIM = Finding(mode="FM-3.3", step=3, quote="It is done.")
CLEAR = Assessment(assessed=["FM-3.3"])
UNCONFIRMED = Assessment(assessed=["FM-1.3"], possible=[CLAIM])
CONFIRMED = Assessment(assessed=["FM-3.3"], findings=[CLAIM])


def merge_assessments(*assessments: Assessment) -> tuple[list[Finding], list[Finding], list[str]]:
    run = Run(scenario="refund", trial=1, outcome="passed")
    for assessment in assessments:
        run = run.merge_assessment(assessment)
    return run.findings, run.possible, run.assessed


def test_earlier_assessment_does_not_clear_possible_finding():
    assert merge_assessments(CLEAR, UNCONFIRMED) == ([], [CLAIM], ["FM-1.3"])


def test_later_assessment_resolves_only_its_assessed_modes():
    assert merge_assessments(UNCONFIRMED, CLEAR) == ([], [], ["FM-1.3", "FM-3.3"])
    assert merge_assessments(UNCONFIRMED, Assessment(assessed=["FM-2.2"])) == (
        [],
        [CLAIM],
        ["FM-1.3", "FM-2.2"],
    )


def test_confirmed_finding_replaces_possible_finding_permanently():
    assert (
        merge_assessments(UNCONFIRMED, CONFIRMED)
        == merge_assessments(CONFIRMED, UNCONFIRMED, CLEAR)
        == ([CLAIM], [], ["FM-1.3", "FM-3.3"])
    )
