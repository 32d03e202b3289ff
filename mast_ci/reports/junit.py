"""Renders `junit.xml`, with one test case for each scenario and for each check."""

from collections import Counter
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite

from mast_ci.reports.failure_detail import FailureDetail
from mast_ci.reports.formatting import format_trials
from mast_ci.reports.plain_text import format_scenario_details, format_scenario_status
from mast_ci.reports.report import Report
from mast_ci.reports.run_groups import get_unchecked_reason, group_by_message
from mast_ci.reports.sanitize import sanitize_line, strip_unprintable
from mast_ci.reports.scenarios import ScenarioReport
from mast_ci.results.decision import CheckResult
from mast_ci.wording import join_truncated

_MAX_NAME_LENGTH = 250
_MAX_MESSAGE_LENGTH = 2000
_MAX_ITEMS = 10


def render_junit(report: Report) -> str:
    failures = {failure.scenario.id: failure for failure in report.failures}
    cases_by_suite = {
        "scenarios": [
            _build_scenario_case(scenario, failures.get(scenario.id)) for scenario in report.scenarios
        ],
        "policy": [build_check_case(check) for check in report.decision.checks],
    }
    return serialize_test_suites(report.results.name, cases_by_suite)


def serialize_test_suites(gate_name: str | None, cases_by_suite: dict[str, list[TestCase]]) -> str:
    """Return a JUnit document whose suites are named `mast-ci.<gate_name>.<key>`."""
    prefix = sanitize_line(".".join(filter(None, ["mast-ci", gate_name])), _MAX_NAME_LENGTH)
    root = ElementTree.Element("testsuites", name=prefix)
    root.extend(_build_suite_element(f"{prefix}.{name}", cases) for name, cases in cases_by_suite.items())
    for attribute in ("tests", "failures", "errors"):
        root.set(attribute, str(sum(int(suite.attrib[attribute]) for suite in root)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _build_suite_element(name: str, cases: list[TestCase]) -> ElementTree.Element:
    _deduplicate_names(cases)
    suite: ElementTree.Element = TestSuite(name, cases).build_xml_doc()
    # junit-10.xsd has no `disabled` attribute and allows three decimals. Some parsers require `time`.
    del suite.attrib["disabled"]
    for element in (suite, *suite):
        element.set("time", f"{float(element.get('time', 0)):.3f}")
    for element in suite:
        element.set("classname", name)
    return suite


def _deduplicate_names(cases: list[TestCase]) -> None:
    """Sanitize the names of `cases` and number those that collide, since GitLab drops duplicates."""
    used_names: set[str] = set()
    collision_counts: Counter[str] = Counter()
    for case in cases:
        case.name = name = sanitize_line(case.name, _MAX_NAME_LENGTH) or "unnamed"
        while case.name in used_names:
            collision_counts[name] += 1
            case.name = f"{name} ({collision_counts[name] + 1})"
        used_names.add(case.name)


def _build_scenario_case(scenario: ScenarioReport, failure: FailureDetail | None) -> TestCase:
    seconds = sum(run.seconds for run in scenario.runs if run.seconds and 0 < run.seconds < 1e9)
    case = TestCase(scenario.id, elapsed_sec=seconds)
    details = format_scenario_details(scenario, failure, _MAX_ITEMS)
    unchecked_lines = [
        sanitize_line(f"Could not check {format_trials(group.runs)}: {group.message}", _MAX_MESSAGE_LENGTH)
        for group in group_by_message((get_unchecked_reason(run), run) for run in scenario.runs)[:_MAX_ITEMS]
    ]
    if unchecked_lines:
        add_result = (
            case.add_skipped_info if scenario.is_waived and not scenario.rules else case.add_error_info
        )
        add_result(unchecked_lines[0], "\n".join(unchecked_lines + (details if scenario.is_failing else [])))
    elif scenario.rules or scenario.failed_runs:
        add_result = case.add_failure_info if scenario.needs_fix else case.add_skipped_info
        add_result(format_scenario_status(scenario), "\n".join(details) or scenario.status)
    else:
        if all(run.outcome == "unknown" for run in scenario.runs):
            case.add_skipped_info("No outcome is known.")
        if any(run.rubric or run.findings for run in scenario.runs):
            case.stdout = "\n".join(details)
    return case


def build_check_case(check: CheckResult) -> TestCase:
    """Return the test case of `check`. It is a failure or an error only if the check blocks."""
    case = TestCase(check.rule)
    # junit-xml writes a failure with an empty message as a pass.
    message = sanitize_line(check.message, _MAX_MESSAGE_LENGTH) or check.status
    scenario_line = f"Scenarios: {join_truncated(check.scenarios, 50)}" if check.scenarios else None
    body = strip_unprintable("\n".join(filter(None, [message, check.remedy, scenario_line])))
    if check.blocks:
        (case.add_failure_info if check.status == "violated" else case.add_error_info)(message, body)
    elif check.status == "holds":
        case.stdout = message
    else:
        prefix = "" if check.status == "skipped" else f"{check.status.capitalize()}, but not blocking: "
        case.add_skipped_info(prefix + message, body)
    return case
