"""Writes `coverage.json`, `coverage.html` and `coverage.md`, and prints the terminal report."""

from collections.abc import Iterator
from pathlib import Path

import click

from mast_ci.files import write_atomically
from mast_ci.reports.console import format_diff_lines, format_line, format_table
from mast_ci.reports.coverage.summary import CoverageSummary
from mast_ci.reports.templating import render_template
from mast_ci.results.coverage import CoverageResults
from mast_ci.results.store import to_json
from mast_ci.wording import format_names, truncate_line

COVERAGE_FILES = ("coverage.json", "coverage.html", "coverage.md")
_MAX_LISTED_INSTRUCTIONS = 20
_MAX_TEXT_LENGTH = 160
_STATUS_COLORS = {"undetected": "red", "no_effect": "yellow", "detected": "green"}


def write_coverage(coverage: CoverageResults, output_directory: Path) -> None:
    json_file, *report_files = COVERAGE_FILES
    write_atomically(output_directory / json_file, to_json(coverage, indent=1) + "\n")
    variables = {
        "coverage": coverage,
        "summary": CoverageSummary(coverage),
        "limit": _MAX_LISTED_INSTRUCTIONS,
    }
    for name in report_files:
        write_atomically(output_directory / name, render_template(f"{name}.j2", variables))


def print_coverage(coverage: CoverageResults, output_directory: Path) -> None:
    summary = CoverageSummary(coverage)
    lines = [*_iter_tool_lines(summary), *_iter_instruction_lines(summary)]
    lines += [format_line(f"Warning: {warning}", color="yellow") for warning in summary.warnings]
    lines += [format_line(f"{summary.headline}.", bold=True), format_line(summary.scope_text)]
    click.echo("\n".join([*lines, format_line(f"Report: {output_directory / 'coverage.html'}")]))


def _iter_tool_lines(summary: CoverageSummary) -> Iterator[str]:
    if summary.tool_rows:
        yield from format_table([("Tool", "Called", "Asserted"), *summary.tool_rows])
        yield ""


def _iter_instruction_lines(summary: CoverageSummary) -> Iterator[str]:
    for status, description, instructions in summary.groups:
        yield format_line(
            f"{status} ({len(instructions)}): {description}", color=_STATUS_COLORS.get(status), bold=True
        )
        for instruction in instructions[:_MAX_LISTED_INSTRUCTIONS]:
            scenarios = f" ({format_names(instruction.scenarios)})" if instruction.scenarios else ""
            yield format_line(truncate_line(instruction.text, _MAX_TEXT_LENGTH) + scenarios, 2)
            if instruction.change and status != "detected":
                yield format_line(instruction.change, 4)
                yield format_line(summary.describe_fix(instruction), 4)
                yield from format_diff_lines(instruction.contract.yaml if instruction.contract else "", 6)
        if len(instructions) > _MAX_LISTED_INSTRUCTIONS:
            yield format_line(f"and {len(instructions) - _MAX_LISTED_INSTRUCTIONS} more", 2)
        yield ""
