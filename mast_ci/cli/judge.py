from dataclasses import replace
from pathlib import Path

import click

from mast_ci.cli import progress
from mast_ci.cli.job_setup import claim_output_directory, exit_with_summary, open_judging_job
from mast_ci.cli.judge_options import JudgeFlags, add_judge_options
from mast_ci.cli.options import PATH, GateFlags, add_gate_options, scenario_option, shard_option
from mast_ci.config.loader import load_criteria
from mast_ci.pipeline.shards import ShardSelector
from mast_ci.pipeline.trace_files import TraceSelection, judge_trace_files


@click.command("judge")
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option("--outcomes", type=PATH, metavar="FILE", help="A label file that says which traces passed.")
@click.option(
    "--format", "trace_format", metavar="NAME", help="The files' format. By default it is detected."
)
@click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    help="Use the settings in this mast.yml.",
)
@scenario_option
@shard_option
@add_gate_options
@add_judge_options
def command(
    paths: tuple[Path, ...],
    outcomes: Path | None,
    trace_format: str | None,
    config: Path | None,
    scenarios: tuple[str, ...],
    shard: ShardSelector | None,
    gate_flags: GateFlags,
    judge_flags: JudgeFlags,
) -> None:
    """Judge trace files or directories, and apply the policy. Each trace is one run."""
    selection = TraceSelection(paths, outcomes, trace_format, scenarios, shard, config)
    with claim_output_directory(gate_flags, paths):
        suite = load_criteria(config)
        with open_judging_job(suite, gate_flags, judge_flags) as job:
            with progress.show_progress("Judging", every_run=False) as listener:
                results, job = judge_trace_files(selection, suite, replace(job, progress=listener))
            report = job.finalize_results(results)
    exit_with_summary(report)
