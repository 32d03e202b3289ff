"""Minimal gated results, for tests of `publish` and of baselines."""

from mast_ci.reports.report import build_report
from mast_ci.reports.writer import write_reports
from mast_ci.results.decision import Decision, RunTotals
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.store import write_results


def make_gated_results(verdict="fail", reason="One run failed.", **fields):
    failed = int(verdict == "fail")
    runs = fields.pop("runs", None) or [
        Run(scenario="refund", trial=1, outcome="failed" if failed else "passed")
    ]
    totals = RunTotals(
        runs=1, passed=1 - failed, failed=failed, errors=0, unknown=0, unjudged=0, pass_rate=1 - failed
    )
    decision = Decision(verdict=verdict, blocks=verdict != "pass", reason=reason, totals=totals)
    return Results.from_runs(runs, **fields).with_decision(decision)


def write_output_directory(directory, results):
    write_results(results, directory)
    write_reports(build_report(results, directory))
    return directory
