"""The `spec` command."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import click

from mast_ci.ci.job import detect_ci_job
from mast_ci.cli.job_setup import claim_output_directory, open_judging_job
from mast_ci.cli.judge_options import JudgeFlags, add_judge_options
from mast_ci.cli.options import PATH, GateFlags, add_review_options
from mast_ci.config.loader import load_settings
from mast_ci.pipeline import spec_review
from mast_ci.pipeline.output_directory import clear_previous_results
from mast_ci.reports.spec.terminal import print_review
from mast_ci.results.spec import SpecResults
from mast_ci.spec.definitions import DefinitionQuery, read_definitions


@click.command("spec")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Skip matching files and directories. Repeatable."
)
@click.option(
    "--changed", is_flag=True, help="Accept paths with no definition, such as a commit's changed files."
)
@click.option("--config", type=PATH, metavar="FILE", help="Use the settings in this mast.yml.")
@add_review_options
@add_judge_options
def command(
    paths: tuple[Path, ...],
    exclude: tuple[str, ...],
    changed: bool,
    config: Path | None,
    gate_flags: GateFlags,
    judge_flags: JudgeFlags,
) -> None:
    """Review the agent definitions in each PATH, and apply the policy. Nothing in them is run or imported."""
    with claim_output_directory(gate_flags, paths):
        clear_previous_results(gate_flags.out, keep_traces=True)
        definitions = read_definitions(DefinitionQuery(paths, exclude, changed))
        if not definitions.systems:
            click.echo("No agent definition has changed.")
            return
        with open_judging_job(load_settings(config), gate_flags, judge_flags) as job:
            results = spec_review.add_review_metadata(spec_review.review_definitions(definitions, job), job)
            results = spec_review.finalize_review(results, job)
    report_review_and_exit(results, job.output_directory)


def report_review_and_exit(results: SpecResults, output_directory: Path) -> NoReturn:
    print_review(results, output_directory)
    detect_ci_job(os.environ).report_spec_review(results, output_directory)
    sys.exit(results.exit_code)
