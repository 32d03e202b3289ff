"""Prints insights to the terminal, ending with the recommended action."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import click

from mast_ci.reports.console import STATUS_COLORS, apply_style, format_line, format_table
from mast_ci.reports.insights.summary import InsightSummary, InsightTable
from mast_ci.results.insights import InsightResults

MAX_DETAILED_ITEMS = 3


def print_insights(insights: InsightResults, output_directory: Path) -> None:
    summary = InsightSummary(insights)
    sections = {
        "": _render_overview(summary),
        "Fatal or not": _render_fatality(summary),
        "Signature": _render_signature(summary),
        "Comparison": _render_comparison(summary),
        "Trends": map(_indent_line, summary.trend_descriptions),
        "Backlog": _render_backlog(summary),
    }
    blocks = [
        "\n".join([format_line(heading, bold=True), *lines] if heading else lines)
        for heading, section in sections.items()
        if (lines := list(section))
    ]
    details = [
        summary.evidence,
        f"First step: {summary.first_step}",
        f"The page is {output_directory / 'insights.html'}",
    ]
    footer = [format_line(summary.headline, bold=True), *map(format_line, filter(None, details))]
    click.echo("\n\n".join([*blocks, "\n".join(footer)]))


def _indent_line(text: str) -> str:
    return format_line(text, 2)


def _render_table(table: InsightTable) -> Iterator[str]:
    header, *lines = format_table([table.header, *table.rows])
    yield f"  {header}"
    for line, verdict in zip_longest(lines, table.verdicts, fillvalue=""):
        yield "  " + apply_style(line, STATUS_COLORS.get(verdict))


def _render_overview(summary: InsightSummary) -> Iterator[str]:
    yield format_line(f"{summary.scope_text} {summary.date_range}")
    notes = filter(None, [*summary.insights.notes, summary.unassessed_modes_note])
    yield from (format_line(f"Note: {note}") for note in notes)


def _render_fatality(summary: InsightSummary) -> Iterator[str]:
    insights = summary.insights
    if insights.fatality:
        yield from _render_table(summary.fatality_table)
        yield _indent_line(summary.policy_advice)
    if insights.policy_line:
        yield format_line(insights.policy_line, 4)


def _render_signature(summary: InsightSummary) -> Iterator[str]:
    if signatures := summary.insights.signatures:
        yield from _render_table(summary.signature_table)
        yield _indent_line(summary.signature_scope_text)
        yield from (
            _indent_line(summary.describe_mode_pair(pair))
            for pair in signatures[0].pairs[:MAX_DETAILED_ITEMS]
        )


def _render_comparison(summary: InsightSummary) -> Iterator[str]:
    if comparison := summary.insights.comparison:
        yield from _render_table(summary.comparison_table)
        yield _indent_line(" ".join([f"Shared scenarios: {comparison.scenarios:,}.", *comparison.notes]))


def _render_backlog(summary: InsightSummary) -> Iterator[str]:
    if backlog := summary.insights.backlog:
        yield from _render_table(summary.backlog_table)
    for item in backlog[:MAX_DETAILED_ITEMS]:
        timing = f", {item.when_to_fix}" if item.when_to_fix else ""
        yield _indent_line(f"{item.mode}{timing}: {item.cure}")
        for example in item.examples:
            yield format_line(
                summary.format_show_command(example)
                or f"{example.scenario} in {summary.format_example_location(example)}",
                4,
            )
