"""The `mast-ci publish` command."""

import os
from pathlib import Path

import click

from mast_ci.ci import github, gitlab
from mast_ci.ci.api import PermissionDeniedError
from mast_ci.ci.comments import (
    append_report_link,
    load_trusted_comment,
    publish_comment,
    render_untrusted_comment,
)
from mast_ci.ci.job import CIJob, GitHubJob, detect_ci_job, load_github_job
from mast_ci.reports.sanitize import sanitize_log_text

_FORK_HINT = (
    "A pull request from a fork gets a read-only token. "
    "To comment on those, add the workflow_run workflow that mast-ci's docs/ci.md gives."
)
_PERMISSION_HINT = (
    "Give the job `permissions: pull-requests: write`. "
    "For pull requests from forks, add the workflow_run workflow that mast-ci's docs/ci.md gives."
)
_GITLAB_HINT = (
    "Put an access token with the `api` scope in the CI/CD variable GITLAB_TOKEN: "
    "a project token, which needs Premium on gitlab.com, or a personal one. "
    'Clear "Protect variable", or it is empty in merge requests. '
    "CI_JOB_TOKEN cannot write notes, and a fork's pipeline does not get the variable."
)


@click.command()
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.option("--report-url", metavar="URL", help="Add a link to the uploaded results.")
@click.option(
    "--pr",
    type=click.IntRange(min=1),
    metavar="N",
    help="The pull request's number, if the CI job does not give it.",
)
def command(results: Path, report_url: str | None, pr: int | None) -> None:
    """Post the comment for RESULTS on the pull request or merge request, or update it.

    The token is GITHUB_TOKEN, or GITLAB_TOKEN on GitLab. The command exits 0 for any verdict, even if the
    token may not comment.
    """
    job = detect_ci_job(os.environ) if os.environ.get("GITLAB_CI") == "true" else load_github_job(os.environ)
    if isinstance(job, GitHubJob) and job.event.name == "workflow_run":
        body = render_untrusted_comment(results, job.event.get_text("workflow_run.html_url") or None)
    else:
        body = load_trusted_comment(results, job.run_url)
    if report_url:
        body = append_report_link(body, report_url)
    message = (
        _publish_to_github(job, body, pr) if isinstance(job, GitHubJob) else _publish_to_gitlab(job, body, pr)
    )
    click.echo(sanitize_log_text(message))


def _publish_to_github(job: GitHubJob, body: str, request_number: int | None) -> str:
    try:
        with github.open_repository(os.environ) as repository:
            if request_number:
                return publish_comment(
                    github.GitHubPullRequest(repository, request_number), body, commit=None
                )
            messages = [
                publish_comment(pull, body, job.commit) for pull in github.find_pull_requests(repository, job)
            ]
    except PermissionDeniedError as error:
        # Dependabot lacks the secrets as a fork does, but its runs honour `permissions`.
        is_fork = job.is_fork and os.environ.get("GITHUB_ACTOR") != "dependabot[bot]"
        warning = _format_permission_warning(_FORK_HINT if is_fork else _PERMISSION_HINT)
        job.append_summary(f"> [!NOTE]\n> {warning}\n\n{body}")
        job.write_annotation("warning", warning)
        return f"{error.cause}."
    return "\n".join(messages) or "No comment: no open pull request has this run's commit as its head."


def _publish_to_gitlab(job: CIJob, body: str, request_number: int | None) -> str:
    iid = str(request_number or os.environ.get("CI_MERGE_REQUEST_IID", ""))
    if not iid:
        return "No comment: this is not a merge request pipeline."
    try:
        with gitlab.open_merge_request(os.environ, iid) as request:
            return publish_comment(request, body, None if request_number else job.commit)
    except PermissionDeniedError as error:
        return f"{error.cause}. {_format_permission_warning(_GITLAB_HINT)}"


def _format_permission_warning(hint: str) -> str:
    return f"The comment could not be posted, and the verdict is unaffected. {hint}"
