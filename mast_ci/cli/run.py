import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import Timer

import click

from mast_ci.ci.job import detect_ci_job
from mast_ci.cli import progress
from mast_ci.cli.job_setup import (
    claim_output_directory,
    exit_with_summary,
    open_judging_job,
    open_user_client,
)
from mast_ci.cli.judge_options import JudgeFlags, add_judge_options
from mast_ci.cli.options import PATH, GateFlags, add_gate_options, jobs_option, scenario_option, shard_option
from mast_ci.config.agent import JobCount
from mast_ci.config.loader import load_suite
from mast_ci.config.settings import MAX_BUDGET, MAX_TRIALS
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.shards import ShardSelector
from mast_ci.pipeline.spec_review import review_suite_definitions
from mast_ci.pipeline.suite_run import RunOptions, run_suite


@click.command("run")
@click.argument("config", type=PATH, default=".")
@scenario_option
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only scenarios with this tag. Repeatable.")
@click.option(
    "--trials", type=click.IntRange(1, MAX_TRIALS), metavar="N", help="The number of trials of each scenario."
)
@jobs_option
@click.option(
    "--against",
    metavar="REF",
    help="Check a suspected regression against this commit's agent. In CI, `auto` finds the base.",
)
@click.option(
    "--max-extra-runs",
    type=click.IntRange(0, MAX_BUDGET),
    metavar="N",
    help="The maximum number of extra runs for checking suspected regressions.",
)
@shard_option
@click.option("--resume", is_flag=True, help="Keep the runs that an earlier job finished in --out.")
@click.option(
    "--time-limit",
    type=click.IntRange(0, 7 * 24 * 3600),
    metavar="SECONDS",
    help="Stop after this long, and report the finished runs as undecided.",
)
@click.option("--record", is_flag=True, help="Store the model's responses in recordings/, beside mast.yml.")
@click.option(
    "--replay",
    is_flag=True,
    help="Serve responses from recordings/, with no key. With --record, renew those that no longer match.",
)
@click.option(
    "--reuse/--no-reuse",
    default=None,
    help="Store model calls, and reuse the baseline's responses until a request differs.",
)
@click.option(
    "--live", is_flag=True, help="With `reuse`, store model calls but reuse none, to make a new baseline."
)
@add_gate_options
@add_judge_options
def command(
    config: Path,
    scenarios: tuple[str, ...],
    tags: tuple[str, ...],
    trials: int | None,
    jobs: JobCount | None,
    against: str | None,
    max_extra_runs: int | None,
    shard: ShardSelector | None,
    resume: bool,
    time_limit: int | None,
    record: bool,
    replay: bool,
    reuse: bool | None,
    live: bool,
    gate_flags: GateFlags,
    judge_flags: JudgeFlags,
) -> None:
    """Run the scenarios, judge them, and apply the policy.

    CONFIG is a mast.yml or its directory.
    """
    if replay and (reuse or live):
        raise click.UsageError(
            f"--replay and {'--reuse' if reuse else '--live'} are mutually exclusive. Remove one."
        )
    with claim_output_directory(gate_flags):
        suite = (
            load_suite(config)
            .select_scenarios(scenarios, tags)
            .with_overrides(trials=trials, jobs=jobs, max_extra_runs=max_extra_runs)
        )
        if record or replay:
            suite.require_proxy("--record" if record else "--replay")
        if is_reuse_enabled := not replay and (suite.config.reuse if reuse is None else reuse):
            suite.require_proxy("--reuse" if reuse else "`reuse`")
        ci = detect_ci_job(os.environ)
        options = RunOptions(
            os.environ,
            shard,
            resume,
            ci.is_fork,
            record,
            replay,
            against,
            max_extra_runs is not None,
            reuse=is_reuse_enabled,
            live=live or record or ci.produces_baseline,
        )
        with (
            open_judging_job(suite, gate_flags, judge_flags) as base_job,
            nullcontext(base_job)
            if options.is_offline
            else open_user_client(suite, base_job, judge_flags) as job,
            _cancel_after_timeout(job, time_limit),
        ):
            review = review_suite_definitions(suite, job, shard) if suite.config.spec else None
            with progress.show_progress("Running", every_run=True) as listener:
                results, job = run_suite(suite, replace(job, progress=listener), options)
            report = job.finalize_results(results.model_copy(update={"spec": review}))
    exit_with_summary(report)


@contextmanager
def _cancel_after_timeout(job: JobContext, seconds: int | None) -> Iterator[None]:
    """Cancel `job` after `seconds`. With 0, no trial starts and --resume only reports the journaled runs."""
    timer = Timer(seconds or 0, job.request_cancellation)
    if seconds:
        timer.start()
    elif seconds == 0:
        job.request_cancellation()
    try:
        yield
    finally:
        timer.cancel()
