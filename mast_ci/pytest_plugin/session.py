"""Grades the attempts of the marked tests, and runs the gate on them."""

import io
import json
import os
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from mast_ci.cli.job_setup import claim_output_directory, open_judging_job, report_verdict
from mast_ci.cli.judge_options import JudgeFlags
from mast_ci.cli.options import GateFlags
from mast_ci.config.contract import Contract
from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.expectations import ExpectSettings
from mast_ci.config.tools import ToolSettingsByPattern
from mast_ci.errors import MastError
from mast_ci.pipeline.baselines import GradedScenario
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.output_directory import clear_previous_results
from mast_ci.pytest_plugin import MARKER_NAME
from mast_ci.pytest_plugin.attempts import AttemptReport
from mast_ci.pytest_plugin.marker import get_suite
from mast_ci.reports.sanitize import sanitize_log_text
from mast_ci.results.decision import ERROR_EXIT_CODE
from mast_ci.results.job_results import Results


def gate_session(session: pytest.Session, attempts: list[str]) -> tuple[int, str]:
    """Run the gate on the serialized `attempts`, and return (exit code, terminal summary)."""
    option = session.config.option
    baselines = tuple(map(Path, option.mast_baseline))
    flags = GateFlags(
        Path(option.mast_out or "mast-results"), option.mast_policy, baselines, option.mast_name, None
    )
    cache_dir = Path(option.mast_cache_dir) if option.mast_cache_dir else None
    judge_flags = JudgeFlags(model=option.mast_model, base_url=option.mast_base_url, cache_dir=cache_dir)
    try:
        suite = get_suite(session.config)
        with claim_output_directory(flags), open_judging_job(suite, flags, judge_flags) as job:
            results, job = _grade_attempts(
                [AttemptReport.model_validate(json.loads(text)) for text in attempts], job, suite.config.tools
            )
            results.settings = suite.config.serialize_gate_settings(job.redactor)
            results.partial = _is_partial_session(session.config)
            if session.shouldfail or session.shouldstop or session.exitstatus == pytest.ExitCode.INTERRUPTED:
                results.add_incomplete("pytest stopped before every test had run.", "Run it without -x.")
            report = job.finalize_results(job.add_metadata(results))
    except MastError as error:
        return ERROR_EXIT_CODE, f"error: {sanitize_log_text(str(error))}{os.linesep}"
    with redirect_stdout(io.StringIO()) as output:
        exit_code = report_verdict(report)
    return exit_code, output.getvalue()


def _grade_attempts(
    reports: list[AttemptReport], job: JobContext, tools: ToolSettingsByPattern
) -> tuple[Results, JobContext]:
    reports.sort(key=lambda report: (report.scenario.id, report.evaluated.attempt.trial))
    _reject_duplicate_ids(reports)
    clear_previous_results(job.output_directory)
    scenarios, pending = dict[str, GradedScenario](), []
    for report in reports:
        info = report.scenario
        info.file = job.format_path(Path(info.file or ""))
        criteria = GradingCriteria(
            ExpectSettings(rubric=report.rubric),
            Contract.model_validate(report.contract),
            descriptions=info.expected,
            tools=tools,
        )
        scenarios[info.id] = GradedScenario(info, criteria)
        evaluated = report.evaluated
        if report.trace:
            evaluated = job.offline_grader.store_trace(
                report.evaluated, report.trace, f"{info.id}.{report.evaluated.attempt.trial}"
            )
        pending.append(job.grader.grade_attempt(evaluated, criteria, job.output_directory))
    job = job.with_regraded_baseline(list(scenarios.values()))
    return Results.from_runs(
        [run.result() for run in pending], scenarios=[report.info for report in scenarios.values()]
    ), job


def _reject_duplicate_ids(reports: list[AttemptReport]) -> None:
    tests: dict[str, str] = {}
    for report in reports:
        if (first := tests.setdefault(report.scenario.id, report.test)) != report.test:
            raise MastError(f"{first} and {report.test} share the id '{report.scenario.id}'", "Rename one.")


def _is_partial_session(config: pytest.Config) -> bool:
    filtered = (
        config.option.keyword
        or config.option.markexpr not in ("", MARKER_NAME)
        or config.getoption("lf", False)
    )
    return bool(filtered) or any("::" in argument for argument in config.args)
