import os
import sys
from dataclasses import replace
from pathlib import Path

import click

from mast_ci.cli import progress
from mast_ci.cli.job_setup import claim_output_directory, open_judging_job, open_user_client
from mast_ci.cli.judge_options import JudgeFlags, add_judge_options
from mast_ci.cli.options import PATH, GateFlags, add_gate_options, jobs_option
from mast_ci.config.agent import JobCount
from mast_ci.config.loader import load_suite
from mast_ci.config.policy import RegressionPolicy
from mast_ci.config.settings import MAX_BUDGET
from mast_ci.errors import MastError
from mast_ci.pipeline.suite_run import RunOptions, run_suite
from mast_ci.reports.blame import is_blame_resolved, print_blame
from mast_ci.results.decision import get_exit_code

_MIN_TRIALS = 5
"""The user has already observed a failure, so a single passing trial must not end the search."""


@click.command("blame")
@click.argument("config", type=PATH, default=".")
@click.option("--against", required=True, metavar="REF", help="A commit on which the scenario works.")
@click.option(
    "--scenario",
    "scenarios",
    required=True,
    multiple=True,
    metavar="ID",
    help="The broken scenario. Repeatable; may be a glob.",
)
@jobs_option
@click.option(
    "--max-extra-runs",
    type=click.IntRange(0, MAX_BUDGET),
    metavar="N",
    help="The run budget for confirming the regression and finding its cause.",
)
@add_gate_options
@add_judge_options
def command(
    config: Path,
    against: str,
    scenarios: tuple[str, ...],
    jobs: JobCount | None,
    max_extra_runs: int | None,
    gate_flags: GateFlags,
    judge_flags: JudgeFlags,
) -> None:
    """Find the change that broke a scenario, by reverting hunks of the diff and running it again.

    CONFIG is a mast.yml or its directory. The agent runs in a temporary checkout, with its real tools
    unless `tools` stubs them. Exit code 3 means that the cause was not identified.
    """
    if against.strip().lower() in ("", "none"):
        raise click.UsageError("--against needs a commit to compare with, such as main.")
    with claim_output_directory(gate_flags):
        suite = load_suite(config).select_scenarios(scenarios, ())
        trials = max(suite.config.trials, _MIN_TRIALS)
        suite = suite.with_overrides(trials=trials, jobs=jobs, max_extra_runs=max_extra_runs)
        options = RunOptions(
            os.environ, against=against, has_budget_flag=max_extra_runs is not None, blame=True
        )
        with (
            open_judging_job(suite, gate_flags, judge_flags) as base_job,
            open_user_client(suite, base_job, judge_flags) as job,
        ):
            policy = job.policy.model_copy(update={"regression": job.policy.regression or RegressionPolicy()})
            with progress.show_progress("Running", every_run=True) as listener:
                results, job = run_suite(suite, replace(job, policy=policy, progress=listener), options)
            if not results.control:
                raise MastError("--against auto found no base", "Pass a commit, such as --against main.")
            results = job.finalize_results(results).results
    print_blame(results, job.output_directory)
    sys.exit(get_exit_code("pass" if is_blame_resolved(results) else "undecided"))
