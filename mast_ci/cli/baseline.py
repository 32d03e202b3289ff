"""The `mast-ci baseline` command."""

import os
from pathlib import Path

import click

from mast_ci.ci import baseline_search, github
from mast_ci.ci.api import PermissionDeniedError, PlatformAPIError, ResourceNotFoundError
from mast_ci.ci.job import load_github_job
from mast_ci.reports.sanitize import sanitize_log_text
from mast_ci.results.baselines import BaselineOrigin

_STATUS_HEADINGS = {
    "found": "Found",
    "none": "No baseline",
    "unavailable": "The baseline could not be fetched",
}


@click.command()
@click.option("--name", metavar="NAME", help="The gate's name, if you have several.")
@click.option(
    "--out",
    "output_directory",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    default="mast-baseline",
    show_default=True,
    help="The directory to download into.",
)
@click.option("--commit", metavar="SHA", help="Search back from this commit instead of the base commit.")
@click.option(
    "--history",
    "history_length",
    type=click.IntRange(1, 500),
    metavar="N",
    help="Fetch the last N stored results, one subdirectory each.",
)
@click.option(
    "--pool",
    "pool_size",
    type=click.IntRange(1, 100),
    default=1,
    metavar="N",
    help="Fetch up to N results, which the gate combines into one history.",
)
def command(
    name: str | None, output_directory: Path, commit: str | None, history_length: int | None, pool_size: int
) -> None:
    """Fetch the results that the default branch stored for the base commit, or the nearest earlier one.

    It needs GITHUB_TOKEN. Always pass the directory to --baseline, because its origin.json tells the gate
    whether the results were found, do not exist, or could not be fetched.
    """
    github.get_repository_name(os.environ)
    baseline_search.clear_baseline_directory(output_directory)
    try:
        origin = _fetch_results(name, output_directory, commit, history_length, pool_size)
    except (PermissionDeniedError, ResourceNotFoundError) as error:
        hint = "Give the job the permissions `actions: read` and `contents: read`."
        origin = baseline_search.build_origin("unavailable", str(PlatformAPIError(error.cause, hint)))
    except PlatformAPIError as error:
        origin = baseline_search.build_origin("unavailable", str(error))
    baseline_search.write_origin(origin, output_directory)
    click.echo(sanitize_log_text(f"{_STATUS_HEADINGS[origin.status]}: {origin.description}"))


def _fetch_results(
    name: str | None, output_directory: Path, commit: str | None, history_length: int | None, pool_size: int
) -> BaselineOrigin:
    job = load_github_job(os.environ)
    with github.open_repository(os.environ) as repository:
        history = baseline_search.build_artifact_history(repository, job, name)
        if history_length:
            return baseline_search.fetch_history(
                history, commit or history.branch, history_length, output_directory
            )
        return baseline_search.fetch_baseline(history, job, commit, output_directory, pool_size)
