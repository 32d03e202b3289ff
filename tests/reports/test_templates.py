import shutil

import pytest

from mast_ci.errors import MastError
from mast_ci.files import get_resource_directory
from mast_ci.reports.comment import MAX_COMMENT_BYTES, build_comment_marker
from tests.reports.samples import (
    get_visible_lines,
    make_decided_results,
    make_failed_run,
    make_full_results,
    make_run,
    render_results_comment,
    write_results_reports,
)

BLOCKS = "verdict scenarios warnings spec_review tolerated passed_runs possible doubts changes modes rules"
BLOCKS += " faults variants details footer"
RESULTS = make_decided_results([make_failed_run("@team <b> {{ 7*7 }}")])


def render_custom_comment(directory, template):
    (directory / "comment.md.j2").write_bytes(template if isinstance(template, bytes) else template.encode())
    return render_results_comment(RESULTS, directory)


def test_custom_template_escapes_values_and_keeps_marker(tmp_path):
    assert render_custom_comment(tmp_path, "**{{ results.runs[0].scenario }}**") == (
        f"**<code>&#64;team</code> &lt;b&gt; {{{{ 7&#42;7 }}}}**\n\n{build_comment_marker(None)}"
    )


def test_custom_template_overrides_single_block(tmp_path):
    template = '{% extends "builtin/comment.md.j2" %}{% block footer %}Ask us.\n{{ super() }}{% endblock %}'
    assert render_custom_comment(tmp_path, template) == render_results_comment(RESULTS).replace(
        "<sub>", "Ask us.\n<sub>"
    )


@pytest.mark.parametrize("block", BLOCKS.split())
def test_each_documented_block_can_be_replaced_under_any_verdict(tmp_path, block):
    prefix = '{% extends "builtin/comment.md.j2" %}{% block ' + block + " %}"
    (tmp_path / "comment.md.j2").write_text(
        prefix + "\n\nCUSTOM {{ names(['a']) }}\n\n{{ super() }}{% endblock %}"
    )
    for results in (
        make_full_results(tmp_path),
        make_decided_results([make_run()]),
        make_decided_results([make_run(outcome="error")]),
    ):
        assert get_visible_lines(render_results_comment(results, tmp_path)).count("CUSTOM `a`") == 1


def test_documented_variables_are_available(tmp_path):
    (tmp_path / "comment.md.j2").write_text(
        "{{ report.headline }} {{ report.run_counts }} {{ report.spending }} {{ report.warnings | some(1) }} "
        "{{ (report.notes + report.statistics + report.not_assessed) | length }} {{ spec }} {{ run_url }} "
        "{{ (report.modes + report.faults + report.variants + report.scenarios + report.failing) | length }}"
        "{% for s in report.to_fix[:limit] %} {{ s.id }} {{ s.status }} {{ s.label }} {{ s.info.reproduce }}"
        "{% for e in s.leading + s.cascade %} {{ e.title }} {{ e.place }} {{ e.fix }} {{ e.finding.quote }}"
        "{% endfor %}{% endfor %} {{ report.opening.title }} {{ report.opening.to_do }}"
    )
    comment = render_results_comment(make_full_results(tmp_path), tmp_path)
    assert comment.startswith("failed 8 runs of 4 scenarios")
    assert "refund 2 of 3 trials failed, newly failing FM-3.3 Incorrect verification mast-ci run" in comment


def test_missing_overrides_fall_back_to_builtin_templates(tmp_path):
    (tmp_path / "report.css").write_text("h1 { color: rebeccapurple }")
    write_results_reports(RESULTS, tmp_path / "out", tmp_path)
    assert "rebeccapurple" in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "out/comment.md").read_text() == render_results_comment(RESULTS) + "\n"


def test_templates_with_bom_and_crlf_render_identically(tmp_path):
    directory = shutil.copytree(get_resource_directory("report_templates"), tmp_path / "templates")
    for path in directory.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    write_results_reports(RESULTS, tmp_path / "custom", directory)
    write_results_reports(RESULTS, tmp_path / "builtin")
    for name in ("comment.md", "report.html"):
        assert (tmp_path / "custom" / name).read_bytes() == (tmp_path / "builtin" / name).read_bytes()


def test_oversized_output_is_truncated(tmp_path):
    comment = render_custom_comment(
        tmp_path, "Verdict\n{% for n in range(2000) %}{{ 'é' * 30 }}\n{% endfor %}"
    )
    assert len(comment.encode()) <= MAX_COMMENT_BYTES
    assert comment.startswith("Verdict\n")
    assert "cut to fit" in comment
    assert comment.endswith(build_comment_marker(None))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ decision.verdikt }}", "verdikt"),
        ("{{ 1 | nonsense }}", "nonsense"),
        ("{{ 1 / 0 }}", "division by zero"),
        ('{% include "../secret" %}', "no template"),
        ("{{ results.__class__.__mro__ }}", "unsafe"),
        ("{{ results.parse_file('results.json') }}", "unsafe"),
        ("{{ results.runs.clear() }}", "unsafe"),
    ],
)
def test_template_error_reports_file_and_line(tmp_path, line, cause):
    with pytest.raises(MastError, match=cause) as raised:
        render_custom_comment(tmp_path, f"First line\n{line}\n")
    assert str(raised.value).startswith(f"{tmp_path / 'comment.md.j2'}:2:")


def test_non_utf8_template_error_names_file(tmp_path):
    with pytest.raises(MastError, match=r"comment\.md\.j2: is not UTF-8"):
        render_custom_comment(tmp_path, "Prüfung".encode("utf-16"))


def test_empty_template_raises_error(tmp_path):
    with pytest.raises(MastError, match="empty comment"):
        render_custom_comment(tmp_path, "\n")


def test_missing_directory_or_misnamed_file_raises_error(tmp_path):
    with pytest.raises(MastError, match="is not a directory"):
        render_results_comment(RESULTS, tmp_path / "nowhere")
    (tmp_path / "comment.md").write_text("Mine")
    with pytest.raises(MastError, match=r"Did you mean 'comment\.md\.j2'"):
        render_results_comment(RESULTS, tmp_path)


def test_junit_file_is_written_despite_template_error(tmp_path):
    (tmp_path / "comment.md.j2").write_text("{% if %}")
    with pytest.raises(MastError):
        write_results_reports(RESULTS, tmp_path / "out", tmp_path)
    assert (tmp_path / "out/junit.xml").exists()
