from pathlib import Path

import click

from mast_ci.cli.job_setup import claim_output_directory, create_offline_job, exit_with_summary
from mast_ci.cli.options import PATH, GateFlags, add_gate_options
from mast_ci.cli.spec import report_review_and_exit
from mast_ci.errors import MastError
from mast_ci.pipeline import spec_review
from mast_ci.pipeline.output_directory import copy_run_files
from mast_ci.results.spec import SpecResults
from mast_ci.results.store import OUTDATED_FILE, get_results_path, read_results_or_review


@click.command("gate")
@click.argument("path", metavar="RESULTS", type=PATH)
@add_gate_options
def command(path: Path, gate_flags: GateFlags) -> None:
    """Apply a policy and a baseline to stored results, with no agent and no model.

    RESULTS is a results.json or its directory. Without --policy, the policy stored in it applies.
    """
    file = get_results_path(path)
    is_outdated = (file.parent / OUTDATED_FILE).exists()
    with claim_output_directory(gate_flags):
        results = read_results_or_review(file)
        if isinstance(results, SpecResults):
            report_review_and_exit(
                spec_review.finalize_review(results, create_offline_job(gate_flags, results, [file])),
                gate_flags.out,
            )
        if not results.runs and not results.incomplete:
            raise MastError(
                "contains no runs", "An empty run is never a pass: check what wrote it.", file=file
            )
        if is_outdated:
            results.notes.append("These runs are from an earlier job. A later one ended without a verdict.")
        job = create_offline_job(gate_flags, results, [file])
        copy_run_files(results, file.parent, job.output_directory)
        report = job.finalize_results(results)
    exit_with_summary(report)
