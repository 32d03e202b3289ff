"""Formats a scenario's failures as plain lines, for the terminal, JUnit and annotations."""

from mast_ci.reports.failure_detail import FailureDetail
from mast_ci.reports.formatting import format_trials
from mast_ci.reports.run_groups import FindingGroup, MessageGroup
from mast_ci.reports.sanitize import sanitize_line
from mast_ci.reports.scenarios import ScenarioReport
from mast_ci.wording import MAX_LISTED_ITEMS, format_count, join_truncated

MAX_LINE_LENGTH = 500
_MAX_COMMAND_LENGTH = 2000
_MAX_CRITERIA = 20


def format_scenario_status(scenario: ScenarioReport) -> str:
    """Return the status of `scenario` followed by the titles of its leading findings."""
    titles = join_truncated([group.title for group in scenario.leading], MAX_LISTED_ITEMS)
    return sanitize_line(f"{scenario.status}: {titles}" if titles else scenario.status, MAX_LINE_LENGTH)


def format_scenario_details(
    scenario: ScenarioReport, failure: FailureDetail | None, cascade_limit: int = 0
) -> list[str]:
    """List the problems, cause, findings and fixes of `scenario`, whose detail is `failure` if it has one.

    The first `cascade_limit` findings of the cascade are given in full, and the others are counted.
    """
    lines = [*format_problems(scenario.problems), *format_rubric(scenario)]
    if root := scenario.root_cause:
        lines.append(f"Cause at {root.location}: {root.cause.reason}")
    if scenario.root_cause_quote:
        lines.append(f"> {scenario.root_cause_quote}")
    for group in scenario.leading + scenario.cascade[:cascade_limit]:
        lines += _format_finding(group)
    lines.append(format_omitted_findings(scenario.cascade[cascade_limit:]))
    if failure:
        lines.append(failure.unexplained_note)
        if not failure.primary_finding or failure.fix != failure.primary_finding.fix:
            lines.append(f"Fix: {failure.fix}")
    lines += format_review_notes(scenario)
    lines = [sanitize_line(line, MAX_LINE_LENGTH) for line in lines if line]
    if scenario.info.reproduce:
        lines.append(sanitize_line(f"Reproduce: {scenario.info.reproduce}", _MAX_COMMAND_LENGTH))
    return lines


def format_problems(problems: list[MessageGroup]) -> list[str]:
    return [
        f"Failed in {format_trials(group.runs)}: {group.message}" for group in problems[:MAX_LISTED_ITEMS]
    ]


def format_rubric(scenario: ScenarioReport) -> list[str]:
    return [f"Rubric: {line}" for line in scenario.rubric_lines[:_MAX_CRITERIA]]


def format_review_notes(scenario: ScenarioReport) -> list[str]:
    notes = scenario.review_notes[:MAX_LISTED_ITEMS]
    return [f"Needs review: {note.message} ({format_trials(note.runs)})." for note in notes]


def format_omitted_findings(groups: list[FindingGroup]) -> str:
    """Count `groups` and name their modes, or return an empty string if there are none."""
    mode_ids = join_truncated(list(dict.fromkeys(group.finding.mode for group in groups)), MAX_LISTED_ITEMS)
    return f"And {format_count(len(groups), 'more finding')}: {mode_ids}." if groups else ""


def _format_finding(group: FindingGroup) -> list[str]:
    finding = group.finding
    lines = [f"{group.title} at {group.place}{': ' if finding.reason else ''}{finding.reason}"]
    if finding.quote:
        lines.append(f"> {finding.quote}")
    return [*lines, f"Fix: {group.fix}"]
