"""Writes the insights files: JSON, CSV, Markdown, and HTML with embedded example traces.

In the CSV files, rates range from 0 to 1 and unknown values are empty cells.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mast_ci.errors import MastError
from mast_ci.files import write_atomically
from mast_ci.insights.fatality import FATAL_LIFT_THRESHOLD
from mast_ci.reports.csv_writer import CsvCell, write_csv
from mast_ci.reports.excerpts import MAX_QUOTE_LENGTH, iter_excerpts
from mast_ci.reports.insights import charts
from mast_ci.reports.insights.summary import InsightSummary
from mast_ci.reports.templating import render_template
from mast_ci.results.findings import RootCause
from mast_ci.results.insights import ExampleRun, InsightResults, LiftEstimate, MetricEstimate
from mast_ci.results.runs import Run
from mast_ci.results.store import to_json
from mast_ci.taxonomy import CATEGORIES
from mast_ci.traces.reading import read_traces

MAX_EMBEDDED_TRACE_LENGTH = 30_000
"""The maximum JSON length of one embedded trace, in characters."""
_PASS_K = range(1, 11)
_TEMPLATED_FILES = ("insights.md", "insights.html")


@dataclass(frozen=True)
class EmbeddedStep:
    number: int
    speaker: str
    failed: bool
    segments: tuple[str, str, str]
    """The text before the quote, the quote, and the text after it."""


def build_report_link(example: ExampleRun, mode: str | None = None, *, output_directory: Path) -> str | None:
    """Return a link, relative to `output_directory`, that opens `example` at its first finding of `mode`."""
    if not example.report_run:
        return None
    report = Path(
        os.path.relpath(Path(example.file).resolve().with_name("report.html"), output_directory.resolve())
    )
    link = f"./{quote(os.fsencode(report.as_posix()))}#run-{example.report_run}"
    return f"{link}&mode={quote(mode)}" if mode else link


def load_example_steps(example: ExampleRun) -> list[EmbeddedStep]:
    """Return the steps of `example` if its trace is stored. Traces from labels are unredacted and skipped."""
    if not example.trace or example.line:
        return []

    cause = RootCause(step=example.step, quote=example.quote) if example.step else None
    run = Run(scenario=example.scenario, trial=0, outcome="unknown", cause=cause)
    with suppress(MastError):
        for excerpt in iter_excerpts(read_traces(Path(example.trace), "mast")[0], run):
            if len(json.dumps(excerpt["steps"], ensure_ascii=False)) <= MAX_EMBEDDED_TRACE_LENGTH:
                return [_build_embedded_step(step, example) for step in excerpt["steps"]]
    return []


def _build_embedded_step(step: dict[str, Any], example: ExampleRun) -> EmbeddedStep:
    text = " → ".join(filter(None, (step.get("call"), step.get("content"))))
    kind = f"handoff to {step.get('to')}" if step["kind"] == "handoff" else step.get("role", step["kind"])
    speaker = " · ".join(dict.fromkeys(filter(None, (step.get("agent"), kind))))
    words = (
        example.quote[:MAX_QUOTE_LENGTH].partition("…")[0].split() if step["number"] == example.step else []
    )
    match = re.search(r"\s+".join(map(re.escape, words)), text)
    start, end = match.span() if match else (0, 0)
    return EmbeddedStep(
        step["number"], speaker, "failed" in step, (text[:start], text[start:end], text[end:])
    )


def _get_interval_columns(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]


def _get_interval_cells(estimate: MetricEstimate | LiftEstimate | None) -> list[CsvCell]:
    return [estimate.value, estimate.low, estimate.high] if estimate else [None] * 3


def _build_mode_rows(insights: InsightResults) -> Iterator[list[CsvCell]]:
    fatality = {row.mode: row for row in insights.fatality}
    for rank, item in enumerate(insights.backlog, 1):
        row = fatality[item.mode]
        yield [
            *(rank, item.mode, insights.mode_names[item.mode], item.category, item.score),
            *(*_get_interval_cells(item.prevalence), item.blast_radius, row.verdict),
            *(side.value if side else None for side in (row.in_failed, row.in_passed)),
            *(*_get_interval_cells(row.lift), row.p_value, item.owner, item.when_to_fix, item.cure),
            "; ".join(example.scenario for example in item.examples),
        ]


def _build_system_rows(insights: InsightResults) -> Iterator[list[CsvCell]]:
    for metrics in insights.comparison.systems if insights.comparison else ():
        yield [
            *(
                metrics.system,
                metrics.pass_rate.runs,
                *_get_interval_cells(metrics.pass_rate),
                *_get_interval_cells(metrics.difference),
            ),
            *(
                metrics.differs,
                *_get_interval_cells(metrics.tokens),
                *_get_interval_cells(metrics.seconds),
                *map(metrics.pass_k.get, _PASS_K),
            ),
        ]


def _build_trend_rows(insights: InsightResults) -> Iterator[list[CsvCell]]:
    for trend in insights.trends:
        for series in trend.series:
            change_indexes = {change_point.at for change_point in series.steps}
            for index, (point, (hits, runs)) in enumerate(zip(trend.points, series.counts, strict=True)):
                yield [
                    *(trend.system, series.mode or "pass_rate", point.label, point.commit),
                    *(point.day.isoformat() if point.day else None, hits, runs),
                    *(hits / runs if runs else None, index in change_indexes),
                ]


_CSV_REPORTS = {
    "insights.csv": (
        [
            *(
                "rank",
                "mode",
                "name",
                "category",
                "score",
                *_get_interval_columns("prevalence"),
                "blast_radius",
            ),
            *("verdict", "in_failed", "in_passed", *_get_interval_columns("lift"), "p_value"),
            *("owner", "when_to_fix", "cure", "examples"),
        ],
        _build_mode_rows,
    ),
    "comparison.csv": (
        [
            *(
                "system",
                "runs",
                *_get_interval_columns("pass_rate"),
                *_get_interval_columns("difference"),
                "differs",
            ),
            *(
                *_get_interval_columns("tokens"),
                *_get_interval_columns("seconds"),
                *(f"pass_{k}" for k in _PASS_K),
            ),
        ],
        _build_system_rows,
    ),
    "trends.csv": (
        ["system", "series", "point", "commit", "day", "hits", "runs", "rate", "step"],
        _build_trend_rows,
    ),
}


def _write_csv_reports(insights: InsightResults, output_directory: Path) -> None:
    """Write every CSV file, even an empty one, so that no stale file remains in `output_directory`."""
    for name, (header, rows) in _CSV_REPORTS.items():
        write_csv(output_directory / name, header, rows(insights))


INSIGHT_FILES = ("insights.json", *_CSV_REPORTS, *_TEMPLATED_FILES)


def write_insights(
    insights: InsightResults, output_directory: Path, template_directory: Path | None = None
) -> None:
    """Write all files to `output_directory`, data first so that a template error does not prevent them."""
    write_atomically(output_directory / "insights.json", to_json(insights, indent=1) + "\n")
    _write_csv_reports(insights, output_directory)
    variables = {
        "insights": insights,
        "summary": InsightSummary(insights),
        "categories": CATEGORIES,
        "published_proportions": {category.id: category.share for category in CATEGORIES.values()},
        "fatal_lift_threshold": FATAL_LIFT_THRESHOLD,
        "charts": charts.TEMPLATE_FUNCTIONS,
        "load_example_steps": load_example_steps,
        "build_report_link": partial(build_report_link, output_directory=output_directory),
    }
    for name in _TEMPLATED_FILES:
        write_atomically(
            output_directory / name, render_template(f"{name}.j2", variables, template_directory)
        )
