"""Apply the rules to a trace, and assert the invariants of every finding."""

import re

from mast_ci.evaluators.rules.registry import apply_rules
from tests.support.steps import make_trace


def assert_grounded(run, finding):
    step = run.steps[finding.step - 1]
    assert finding.step >= 1
    assert finding.quote in step.text
    assert len(finding.quote) <= 300
    assert finding.agent == step.agent
    assert finding.reason
    reason_without_quotes = re.sub(r'".*"', "", finding.reason)
    cited_steps = {int(number) for number in re.findall(r"\bstep (\d+)", reason_without_quotes)}
    assert cited_steps <= set(finding.related_steps)


def collect_findings(*steps, **fields):
    run = make_trace(*steps, **fields)
    assessment = apply_rules(run)
    for finding in assessment.findings:
        assert_grounded(run, finding)
        assert finding.mode in assessment.assessed
    return assessment.findings


def get_violated_rules(*steps, **fields):
    """Return the sorted ids of the rules that report a finding for `steps`."""
    return sorted({finding.rule for finding in collect_findings(*steps, **fields)})


def get_mode_status(*steps, mode="FM-3.3", tools=None, admissions=(), **fields):
    """Return `proven`, `possible`, `clear` or `unassessed` for `mode`."""
    run = make_trace(*steps, **fields)
    assessment = apply_rules(run, tools, admissions)
    for finding in assessment.findings + assessment.possible:
        assert_grounded(run, finding)
    if any(finding.mode == mode for finding in assessment.possible):
        assert mode not in assessment.assessed
        return "possible"
    if any(finding.mode == mode for finding in assessment.findings):
        return "proven"
    return "clear" if mode in assessment.assessed else "unassessed"
