"""Snapshots of the comment and the terminal summary. Set MAST_CI_RENEW=1 to update them."""

import os
from pathlib import Path

import pytest

from mast_ci.reports.comment import render_comment
from mast_ci.reports.report import build_report
from mast_ci.reports.terminal import print_summary
from tests.reports.pull_requests import RESULT_FACTORIES

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")


@pytest.mark.parametrize("make_results", RESULT_FACTORIES)
def test_comment_and_terminal_summary_match_snapshots(make_results, tmp_path, capsys):
    report = build_report(make_results(tmp_path), tmp_path)
    print_summary(report)
    text_by_suffix = {
        "md": render_comment(report) + "\n",
        "txt": capsys.readouterr().out.replace(str(tmp_path), "mast-results"),
    }
    for suffix, text in text_by_suffix.items():
        path = SNAPSHOT_DIRECTORY / f"{make_results.__name__.removeprefix('make_')}.{suffix}"
        if os.environ.get("MAST_CI_RENEW"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")
