"""Prints a review as compiler-style diagnostics, and builds its GitHub annotations."""

from pathlib import Path

import click

from mast_ci.reports.annotations import MAX_ANNOTATIONS_PER_LEVEL, format_workflow_command
from mast_ci.reports.console import STATUS_COLORS, apply_style, format_line
from mast_ci.reports.sanitize import sanitize_log_text
from mast_ci.reports.spec.summary import SpecSummary, format_finding_label, format_findings
from mast_ci.results.spec import SpecResults
from mast_ci.wording import format_count

MAX_FINDINGS = 100


def build_review_annotations(review: SpecResults) -> list[str]:
    level = "error" if review.verdict == "undecided" and review.blocks else "warning"
    warnings = [
        format_workflow_command(level, text, title="mast-ci spec")
        for text in SpecSummary(review).warnings[:3]
    ]
    return build_finding_annotations(review) + warnings


def build_finding_annotations(review: SpecResults) -> list[str]:
    """Return a workflow command for each finding. Only blocking findings have the level `error`."""
    commands_by_level: dict[str, list[str]] = {"error": [], "warning": [], "notice": []}
    for finding in review.findings:
        level = "error" if finding.blocks else "notice" if finding.severity == "note" else "warning"
        message, title = (
            f"{finding.message}\nFix: {finding.rewrite}",
            f"mast-ci: {format_finding_label(finding)}",
        )
        commands_by_level[level].append(
            format_workflow_command(level, message, file=finding.file, line=finding.line, title=title)
        )
    return [
        command for commands in commands_by_level.values() for command in commands[:MAX_ANNOTATIONS_PER_LEVEL]
    ]


def print_findings(review: SpecResults) -> None:
    for finding in review.findings[:MAX_FINDINGS]:
        heading, *details = map(sanitize_log_text, format_findings([finding]))
        click.echo(
            "\n".join([apply_style(heading, STATUS_COLORS.get(finding.severity), bold=True), *details, ""])
        )
    if omitted_count := len(review.findings[MAX_FINDINGS:]):
        click.echo(f"And {format_count(omitted_count, 'more finding')}, in results.json.\n")
    _print_line(SpecSummary(review).counts)


def print_review(review: SpecResults, output_directory: Path) -> None:
    """Print the findings, notes and warnings of `review`, followed by its verdict."""
    summary = SpecSummary(review)
    print_findings(review)
    _print_line(summary.method)
    for note in review.notes:
        _print_line(f"Note: {note}")
    for index, warning in enumerate(summary.warnings[:MAX_FINDINGS]):
        if index < len(review.unreadable):
            click.echo(format_line(f"error: {warning}", 0, "red"), err=True)
        else:
            _print_line(f"Warning: {warning}", "yellow")
    _print_line(f"{summary.headline.upper()}: {review.reason}", STATUS_COLORS[review.verdict])
    _print_line(f"Reports are in {output_directory}")


def _print_line(text: str, color: str | None = None) -> None:
    click.echo(format_line(text, 0, color))
