"""Builds the job context of a gating command from its flags and environment, and reports the verdict."""

import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from mast_ci.ci.job import detect_ci_job
from mast_ci.cli.judge_options import JudgeFlags
from mast_ci.cli.options import GateFlags
from mast_ci.config.judge import JudgeSettings
from mast_ci.config.policy import Policy
from mast_ci.config.policy_file import load_policy, load_stored_policy
from mast_ci.config.suite import Suite
from mast_ci.errors import MastError
from mast_ci.evaluators.grader import Grader
from mast_ci.evaluators.rubric import build_missing_model_error
from mast_ci.git import try_run_git
from mast_ci.pipeline.baselines import (
    BaselineRegrader,
    apply_regraded_results,
    load_baseline,
    load_regraded_results,
)
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.output_directory import lock_output_directory
from mast_ci.reports.report import Report
from mast_ci.reports.spec.terminal import print_findings
from mast_ci.reports.terminal import print_summary
from mast_ci.results.job_results import Results
from mast_ci.results.spec import SpecResults
from mast_ci.results.store import RESULTS_FILE, get_results_path
from mast_ci.traces.redaction.redactor import Redactor


@contextmanager
def claim_output_directory(flags: GateFlags, inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Lock `--out` and delete stale reports. Enter it before reading any input, so an error leaves no old
    verdict.
    """
    if any(
        get_results_path(path).resolve() == (flags.out / RESULTS_FILE).resolve() for path in flags.baselines
    ):
        cause = "is the baseline, and these results would replace it"
        remedy = "Move the baseline to another directory, or use a different --out."
        raise MastError(cause, remedy, file=flags.out)
    with lock_output_directory(flags.out, inputs):
        yield


def create_job(flags: GateFlags, policy: Policy, grader: Grader) -> JobContext:
    ci = detect_ci_job(os.environ)
    return JobContext(
        output_directory=flags.out,
        policy=policy,
        baseline=load_baseline(flags.baselines),
        grader=grader,
        policy_flag=flags.policy,
        name=flags.name,
        template_directory=flags.templates,
        commit=ci.commit or try_run_git(Path(), "rev-parse", "--verify", "-q", "HEAD") or None,
        run_url=ci.run_url,
        workspace=ci.workspace or Path.cwd(),
    )


@contextmanager
def open_judging_job(suite: Suite, flags: GateFlags, judge_flags: JudgeFlags) -> Iterator[JobContext]:
    """Yield a job that grades new runs. While it is open, a signal cancels the job instead of the process."""
    policy, redactor = suite.load_policy(flags.policy), suite.create_redactor(os.environ)
    flags = replace(flags, templates=flags.templates or suite.get_template_directory())
    settings = judge_flags.override_settings(suite.config.judge)
    judge = judge_flags.create_judge(settings, policy, redactor, suite.directory)
    if not judge or (settings.is_auto and suite.config.agent.capture != "proxy"):
        reject_rubrics(suite)
    job = create_job(flags, policy, Grader(settings, judge, redactor))
    job = replace(job, judge_arguments=list(map(redactor.redact_text, judge_flags.command_line_arguments)))
    signals = [
        number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if _should_handle_signal(number)
    ]
    previous_handlers = {
        number: signal.signal(number, lambda *_: job.request_cancellation()) for number in signals
    }
    try:
        yield job
    except BaseException:
        job.request_cancellation()
        raise
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def open_user_client(suite: Suite, job: JobContext, judge_flags: JudgeFlags) -> Iterator[JobContext]:
    """Yield `job` with a client for simulated users. It shares the judge's, if there is one."""
    users = [(loaded, loaded.scenario.user.model) for loaded in suite.scenarios if loaded.scenario.user]
    if job.grader.llm_client or not users:
        yield replace(job, user_client=job.grader.llm_client)
        return
    if without_model := next((loaded for loaded, model in users if not model), None):
        cause = f"the simulated user of '{without_model.scenario.id}' needs a model"
        remedy = "Name one with judge.model, user.model or --model. Scripted `turns` need none."
        raise MastError(cause, remedy, file=without_model.file, line=without_model.line)
    client = judge_flags.create_client(users[0][1] or "", job.grader.settings, job.redactor, suite.directory)
    job.cancel_event.add_callback(client.stop)
    with closing(client):
        yield replace(job, user_client=client)


def reject_rubrics(suite: Suite) -> None:
    """Raise MastError if `suite` has a rubric, which cannot be graded without a model."""
    for loaded in suite.scenarios:
        if any(
            part and part.expect and part.expect.rubric
            for part in (loaded.scenario, loaded.fault_expectations)
        ):
            raise build_missing_model_error(loaded.file, loaded.line)


def _should_handle_signal(number: signal.Signals) -> bool:
    """Return False for SIGHUP under nohup, where it must stay ignored."""
    return number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN


def create_offline_job(flags: GateFlags, results: Results | SpecResults, files: Sequence[Path]) -> JobContext:
    """Return a job that gates the `results` stored in `files`, without an agent or a model."""
    policy = (
        load_policy(flags.policy, Path()) if flags.policy else load_stored_policy(results.policy, files[0])
    )
    job = create_job(flags, policy, Grader(JudgeSettings(), None, Redactor(os.environ)))
    if isinstance(results, Results):
        baseline, judge_fingerprint = job.baseline, results.judge.fingerprint
        regraded = [
            load_regraded_results(stored, [file.parent for file in files], judge_fingerprint)
            or (
                BaselineRegrader(stored, directory, job.grader).regrade_results([], [])
                if judge_fingerprint == job.grader.fingerprint
                else None
            )
            for stored, directory in zip(baseline.results, baseline.directories, strict=True)
        ]
        job = replace(job, baseline=apply_regraded_results(baseline, regraded))
    return job


def exit_with_summary(report: Report) -> NoReturn:
    sys.exit(report_verdict(report))


def report_verdict(report: Report) -> int:
    """Print the summary, report to the CI system, and return the exit code."""
    if report.results.spec:
        print_findings(report.results.spec)
    print_summary(report)
    detect_ci_job(os.environ).report_results(report)
    return report.decision.exit_code
