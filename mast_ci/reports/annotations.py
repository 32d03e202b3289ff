"""Renders GitHub annotations for the verdict, each blamed line and each failing scenario's definition."""

from mast_ci.reports.blame import describe_revert_result
from mast_ci.reports.plain_text import format_scenario_details, format_scenario_status
from mast_ci.reports.report import Report
from mast_ci.reports.sanitize import sanitize_line, sanitize_log_text
from mast_ci.wording import format_names, format_scenario_label, truncate

MAX_ANNOTATIONS_PER_LEVEL = 10
_MAX_WARNINGS = 3
_MAX_MESSAGE_LENGTH = 4096
_MAX_PROPERTY_LENGTH = 255


def render_annotations(report: Report) -> list[str]:
    """Return one workflow command per annotation. What blocks is an error, and the rest are warnings."""
    gate_label = " ".join(filter(None, ["mast-ci", report.results.name]))
    commands: dict[str, list[str]] = {"error": [], "warning": []}

    def add_annotation(is_blocking: bool, message: str, **properties: str | int | None) -> None:
        level = "error" if is_blocking else "warning"
        if len(commands[level]) < MAX_ANNOTATIONS_PER_LEVEL:
            commands[level].append(format_workflow_command(level, message, **properties))

    if report.decision.verdict != "pass":
        message = "\n".join(filter(None, [report.opening.evidence, report.opening.to_do]))
        add_annotation(report.decision.blocks, message, title=f"{gate_label}: {report.opening.title}")
    for warning in report.warnings[:_MAX_WARNINGS]:
        add_annotation(False, warning, title=gate_label)
    for blame in [blame for blame in report.results.blame if blame.file][: MAX_ANNOTATIONS_PER_LEVEL // 2]:
        name = format_names([format_scenario_label(blame.scenario, blame.variant)])
        message = f"This change breaks {name}. {describe_revert_result(blame)}"
        title = f"{gate_label}: the cause"
        add_annotation(report.decision.blocks, message, file=blame.file, line=blame.line, title=title)
    failures = {failure.scenario.id: failure for failure in report.failures}
    for scenario in report.scenarios_to_annotate:
        if failure := failures.get(scenario.id):
            lines = [format_scenario_status(scenario), *format_scenario_details(scenario, failure)]
        else:
            lines = [check.message for check in scenario.rules]
        path, title = scenario.info.file, f"{gate_label}: {scenario.id}"
        line_number = scenario.info.line if path else None
        add_annotation(scenario.is_blocking, "\n".join(lines), file=path, line=line_number, title=title)
    return commands["error"] + commands["warning"]


def format_workflow_command(level: str, message: str, **properties: str | int | None) -> str:
    """Return the workflow command `::level key=value::message`, without the properties that are empty."""
    fields = ",".join(f"{key}={_escape_property(str(value))}" for key, value in properties.items() if value)
    return f"::{level} {fields}::{_escape_data(truncate(sanitize_log_text(message), _MAX_MESSAGE_LENGTH))}"


def _escape_data(text: str) -> str:
    return text.replace("%", "%25").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    escaped = _escape_data(sanitize_log_text(sanitize_line(text, _MAX_PROPERTY_LENGTH)))
    return escaped.replace(":", "%3A").replace(",", "%2C")
