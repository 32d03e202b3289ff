from pathlib import Path

import click

from mast_ci.cli.job_setup import claim_output_directory, create_offline_job, exit_with_summary
from mast_ci.cli.options import PATH, GateFlags, add_gate_options
from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint
from mast_ci.gate.evaluation import plan_additional_trials
from mast_ci.pipeline.output_directory import copy_run_files
from mast_ci.pipeline.shards import find_shard_results, merge_results
from mast_ci.reports.report import Report
from mast_ci.results.store import OUTDATED_FILE, read_results
from mast_ci.wording import format_names


@click.command("merge")
@click.argument("paths", metavar="RESULTS...", nargs=-1, required=True, type=PATH)
@add_gate_options
def command(paths: tuple[Path, ...], gate_flags: GateFlags) -> None:
    """Merge the results of shards, and gate them as one job.

    Each RESULTS is a results.json, its directory, or a parent of such directories.
    """
    with claim_output_directory(gate_flags):
        report = _merge_and_gate(paths, gate_flags)
    exit_with_summary(report)


def _merge_and_gate(paths: tuple[Path, ...], gate_flags: GateFlags) -> Report:
    files = [file for path in paths for file in find_shard_results(path, gate_flags.out)]
    parts = [read_results(file) for file in files]
    if not gate_flags.policy and len({compute_fingerprint(part.policy) for part in parts if part.policy}) > 1:
        raise MastError("the shards were gated by different policies", "Choose one with --policy.")
    for part, file in zip(parts, files, strict=True):
        copy_run_files(part, file.parent, gate_flags.out)
    results = merge_results(parts)
    for file in files:
        if file.with_name(OUTDATED_FILE).exists():
            results.add_incomplete(
                f"{file.parent} has the results of an earlier job, because its last job reached no verdict.",
                "Run that shard again.",
            )
    if not results.runs and not results.incomplete:
        raise MastError(
            "the results contain no runs", "An empty job cannot pass. Check the job that wrote them."
        )
    job = create_offline_job(gate_flags, results, files)
    # An unsharded job would have run these trials. Runs that `judge` read from files cannot be repeated.
    if (
        (parts[0].shard or any(part.unselected for part in parts))
        and not any(run.source for run in results.runs)
        and (requests := plan_additional_trials(results, job.policy, job.baseline, job.start_time.date()))
    ):
        names = format_names(dict.fromkeys(request.key[0] for request in requests))
        results.add_incomplete(
            f"The shards ran no extra trials for the suspected regression in {names}.",
            "Give every shard the same baseline and policy as `merge`.",
        )
    return job.finalize_results(results)
