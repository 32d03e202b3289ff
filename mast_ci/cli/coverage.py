import os
import shutil
from dataclasses import replace
from pathlib import Path

import click

from mast_ci.cli import progress
from mast_ci.cli.job_setup import open_judging_job, open_user_client
from mast_ci.cli.judge_options import JudgeFlags, add_judge_options
from mast_ci.cli.options import DEFAULT_OUTPUT_DIRECTORY, PATH, GateFlags, jobs_option, scenario_option
from mast_ci.config.agent import JobCount
from mast_ci.config.loader import load_suite
from mast_ci.files import write_atomically
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.pipeline.coverage_estimate import describe_coverage_cost
from mast_ci.pipeline.coverage_run import measure_coverage
from mast_ci.pipeline.output_directory import lock_output_directory
from mast_ci.pipeline.suite_run import RunOptions
from mast_ci.pipeline.tool_coverage import OfferedTools, compute_tool_coverage
from mast_ci.reports.console import format_line
from mast_ci.reports.coverage.writer import COVERAGE_FILES, print_coverage, write_coverage
from mast_ci.results.coverage import CoverageResults
from mast_ci.results.store import RESULTS_FILE, get_results_path, read_results

_RUNS_DIRECTORY = "coverage-runs"
"""The subdirectory of --out for traces, so that --out may be the directory of `mast-ci run`."""


@click.command("coverage")
@click.argument("config", type=PATH, default=".")
@scenario_option
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only scenarios with this tag. Repeatable.")
@jobs_option
@click.option("--against", metavar="REF", help="Test only the instructions that this commit's agent lacks.")
@click.option(
    "--allow-side-effects", is_flag=True, help="Run mutants although a tool that may write is not stubbed."
)
@click.option(
    "--results",
    "results_path",
    type=PATH,
    metavar="RESULTS",
    help="Run nothing, and report the tool coverage of these results.",
)
@click.option(
    "--out", type=PATH, default="mast-coverage", show_default=True, metavar="DIR", help="Where reports go."
)
@click.option("--policy", metavar="FILE|PRESET", help="The policy whose fatal modes and waivers apply.")
@click.option("--name", metavar="NAME", help="The gate's name, shown in the reports.")
@add_judge_options
def command(
    config: Path,
    scenarios: tuple[str, ...],
    tags: tuple[str, ...],
    jobs: JobCount | None,
    against: str | None,
    allow_side_effects: bool,
    results_path: Path | None,
    out: Path,
    policy: str | None,
    name: str | None,
    judge_flags: JudgeFlags,
) -> None:
    """Report the tools and instructions that the suite does not test.

    CONFIG is a mast.yml or its directory. The proxy removes instructions from the system prompt, and the
    report shows whether a scenario then fails. The exit code is 0 whatever it finds.
    With --dry-run nothing runs, and the cost is estimated from stored results.
    """
    if results_path and not judge_flags.dry_run:
        if scenarios or tags or against:
            raise click.UsageError("--results runs nothing, so it takes no --scenario, --tag or --against.")
        coverage = _read_tool_coverage(results_path, name)
        _create_output_directory(out)
        write_coverage(coverage, out)
        print_coverage(coverage, out)
        return
    suite = load_suite(config).select_scenarios(scenarios, tags).with_overrides(trials=None, jobs=jobs)
    if judge_flags.dry_run:
        file = (
            get_results_path(results_path) if results_path else Path(DEFAULT_OUTPUT_DIRECTORY, RESULTS_FILE)
        )
        results = read_results(file) if results_path or file.is_file() else None
        for line in describe_coverage_cost(suite, results, file.parent, allow_side_effects):
            click.echo(format_line(line))
        return
    flags = GateFlags(out / _RUNS_DIRECTORY, policy, (), name, None)
    _create_output_directory(out)
    with lock_output_directory(flags.out):
        _remove_previous_output(out)
        with (
            open_judging_job(suite, flags, judge_flags) as base_job,
            open_user_client(suite, base_job, judge_flags) as job,
            progress.show_progress("Running", every_run=True) as listener,
        ):
            options = RunOptions(os.environ, against=against)
            coverage = measure_coverage(suite, replace(job, progress=listener), options, allow_side_effects)
        write_coverage(coverage, out)
    print_coverage(coverage, out)


def _read_tool_coverage(results_path: Path, name: str | None) -> CoverageResults:
    results, directory = read_results(results_path), get_results_path(results_path).parent
    tools = compute_tool_coverage(results, directory, offered := OfferedTools(results.runs, directory))
    warnings = (
        []
        if offered.schemas
        else ["The results do not list the offered tools, so only the called ones are shown."]
    )
    return CoverageResults(
        version=FORMAT_VERSION,
        name=name or results.name,
        commit=results.commit,
        tools=tools,
        warnings=warnings,
    )


def _create_output_directory(output_directory: Path) -> None:
    """Hide a new directory from git, so that its files are no part of the next diff with a base."""
    if not output_directory.exists():
        write_atomically(output_directory / ".gitignore", "*\n")


def _remove_previous_output(output_directory: Path) -> None:
    for file_name in COVERAGE_FILES:
        (output_directory / file_name).unlink(missing_ok=True)
    for directory in (output_directory / _RUNS_DIRECTORY).glob("*/"):
        shutil.rmtree(directory, ignore_errors=True)
