"""Writes the report files of a standalone review."""

from pathlib import Path

from junit_xml import TestCase

from mast_ci.files import write_atomically
from mast_ci.reports.comment import render_within_size_limit
from mast_ci.reports.junit import build_check_case, serialize_test_suites
from mast_ci.reports.spec.sarif import render_sarif
from mast_ci.reports.spec.summary import SpecSummary, format_findings
from mast_ci.reports.templating import render_template
from mast_ci.results.spec import SpecResults

MAX_JUNIT_FINDINGS = 50


def render_spec_junit(review: SpecResults) -> str:
    """Render `review` as JUnit XML, with one test case for each check."""
    cases: list[TestCase] = []
    for check in review.checks:
        findings = [finding for finding in review.findings if check.rule == f"spec.{finding.rule}"]
        cases.append(case := build_check_case(check))
        if findings:
            case.stdout = "\n".join(format_findings(findings[:MAX_JUNIT_FINDINGS]))
    return serialize_test_suites(review.name, {"rules": cases})


def write_sarif(review: SpecResults, output_directory: Path) -> None:
    write_atomically(output_directory / "spec.sarif", render_sarif(review))


def write_spec_reports(
    review: SpecResults, output_directory: Path, template_directory: Path | None, run_url: str | None
) -> None:
    """Write all reports to `output_directory`.

    SARIF and JUnit are written first, so that an error in a custom template does not prevent them.
    """
    write_sarif(review, output_directory)
    write_atomically(output_directory / "junit.xml", render_spec_junit(review))
    write_atomically(
        output_directory / "comment.md", render_spec_comment(review, template_directory, run_url) + "\n"
    )
    write_atomically(
        output_directory / "report.html",
        render_template(
            "spec.html.j2", SpecSummary(review).get_template_variables(run_url), template_directory
        ),
    )


def render_spec_comment(
    review: SpecResults, template_directory: Path | None = None, run_url: str | None = None
) -> str:
    return render_within_size_limit(
        "spec.md.j2", SpecSummary(review).get_template_variables(run_url), review.name, template_directory
    )
