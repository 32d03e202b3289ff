"""Writes the report files into the output directory."""

from collections.abc import Iterator
from pathlib import Path

from mast_ci.files import write_atomically
from mast_ci.reports.comment import render_comment
from mast_ci.reports.junit import render_junit
from mast_ci.reports.page import render_page
from mast_ci.reports.report import Report
from mast_ci.reports.spec.writer import write_sarif


def write_reports(report: Report, template_directory: Path | None = None, run_url: str | None = None) -> None:
    """Write every report file into `report.output_directory`."""
    assert report.output_directory
    if report.results.spec:
        write_sarif(report.results.spec, report.output_directory)
    for filename, text in _render_files(report, template_directory, run_url):
        write_atomically(report.output_directory / filename, text)


def _render_files(
    report: Report, template_directory: Path | None, run_url: str | None
) -> Iterator[tuple[str, str]]:
    """Yield `(filename, text)` lazily, JUnit first, so that an error in a user's template cannot lose it."""
    yield "junit.xml", render_junit(report)
    yield "comment.md", render_comment(report, template_directory, run_url) + "\n"
    yield "report.html", render_page(report, template_directory, run_url)
