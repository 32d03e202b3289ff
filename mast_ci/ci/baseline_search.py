"""Selects the stored results that a GitHub job is compared with, and downloads them."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from mast_ci.ci.api import PlatformAPIError, ResourceNotFoundError
from mast_ci.ci.artifact_history import ArtifactHistory, BaselineArtifact, SearchLimitError
from mast_ci.ci.github import GitHubRepository
from mast_ci.ci.job import GitHubJob
from mast_ci.errors import MastError
from mast_ci.files import write_atomically
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.results.baselines import HISTORY_DIRECTORY, ORIGIN_FILE, BaselineOrigin
from mast_ci.results.record import Record
from mast_ci.results.store import parse_record, read_json, to_json
from mast_ci.wording import format_count


class _ParentCommit(Record):
    sha: str


class _Commit(Record):
    parents: list[_ParentCommit]


class _RepositorySettings(Record):
    default_branch: str


def build_origin(status: Literal["found", "none", "unavailable"], description: str) -> BaselineOrigin:
    return BaselineOrigin(version=FORMAT_VERSION, status=status, description=description)


def write_origin(origin: BaselineOrigin, directory: Path) -> None:
    write_atomically(directory / ORIGIN_FILE, to_json(origin, indent=1) + "\n")


def clear_baseline_directory(directory: Path) -> None:
    """Delete a previously fetched baseline in `directory`. Raise MastError if it holds other files."""
    hint = "Set --out to a new or empty directory."
    try:
        if (file := directory / ORIGIN_FILE).is_file():
            parse_record(BaselineOrigin, read_json(file), file)
            shutil.rmtree(directory)
        elif directory.exists() and any(directory.iterdir()):
            raise MastError("contains files that are not a fetched baseline", hint, file=directory)
    except OSError as error:
        raise MastError(
            f"cannot be used as the baseline directory: {error.strerror}", hint, file=directory
        ) from error


def build_artifact_history(
    repository: GitHubRepository, job: GitHubJob, gate_name: str | None
) -> ArtifactHistory:
    branch = job.event.get_text("repository.default_branch")
    return ArtifactHistory(
        repository,
        branch or repository.client.get_record(_RepositorySettings, repository.path).default_branch,
        gate_name,
    )


def resolve_base_commit(repository: GitHubRepository, job: GitHubJob) -> str | None:
    """Return the base commit of a pull request or merge queue entry, or None for other events."""
    event = job.event
    if not (base := event.get_text("pull_request.base.sha")):
        return event.get_text("merge_group.base_sha") or None
    # The payload can lag behind the merge commit that is really tested, whose first parent is the base.
    with suppress(ResourceNotFoundError):
        parents = repository.client.get_record(
            _Commit, f"{repository.path}/git/commits/{job.checkout_commit}"
        ).parents
        if [parent.sha for parent in parents[1:]] == [job.commit]:
            return parents[0].sha
    return base


def fetch_baseline(
    history: ArtifactHistory, job: GitHubJob, commit: str | None, directory: Path, pool_size: int = 1
) -> BaselineOrigin:
    """Download the nearest baseline into `directory`, with earlier results up to `pool_size` in total."""
    base = commit or resolve_base_commit(history.repository, job)
    start_commit = base or job.commit or history.branch
    artifacts = history.iter_baseline_artifacts(start_commit)
    for artifact in artifacts:
        # A re-run must not be compared with its first attempt, nor a push with its own commit.
        is_own_run = str(artifact.run_id) == job.run_id or (
            artifact.distance == 0 and job.event.name == "push"
        )
        if (base or not is_own_run) and history.download_baseline(artifact, directory):
            description = _describe_artifact(history, artifact, "the base commit" if base else "this commit")
            earlier_count = _fetch_earlier_results(
                history, artifacts, pool_size - 1, directory / HISTORY_DIRECTORY
            )
            return build_origin(
                "found",
                description
                + (f" and {format_count(earlier_count, 'earlier result')}" if earlier_count else ""),
            )
    return _build_missing_origin(history)


def _fetch_earlier_results(
    history: ArtifactHistory, artifacts: Iterator[BaselineArtifact], count: int, directory: Path
) -> int:
    """Download up to `count` earlier results, and return their number. An API error only shortens the
    history.
    """
    fetched_count = 0
    with suppress(PlatformAPIError):
        while fetched_count < count and (artifact := next(artifacts, None)):
            fetched_count += history.download_baseline(
                artifact, directory / f"{count - fetched_count:03}-{artifact.commit[:7]}"
            )
    return fetched_count


def fetch_history(history: ArtifactHistory, commit: str, count: int, directory: Path) -> BaselineOrigin:
    """Download the last `count` results into subdirectories whose names sort from oldest to newest."""
    fetched_count = 0
    with suppress(SearchLimitError):
        for artifact in history.iter_baseline_artifacts(commit):
            result_directory = directory / f"{count - fetched_count:03}-{artifact.commit[:7]}"
            if history.download_baseline(artifact, result_directory):
                write_origin(
                    build_origin("found", f"{history.branch} at {artifact.commit[:7]}"), result_directory
                )
                fetched_count += 1
            if fetched_count == count:
                break
    return (
        build_origin("found", f"the last {fetched_count} of {history.branch}'s stored results")
        if fetched_count
        else _build_missing_origin(history)
    )


def _describe_artifact(history: ArtifactHistory, artifact: BaselineArtifact, start_description: str) -> str:
    distance_text = "1 commit" if artifact.distance == 1 else f"{artifact.distance} commits"
    relation = f"{distance_text} before {start_description}" if artifact.distance else start_description
    return f"{history.branch} at {artifact.commit[:7]} ({relation})"


def _build_missing_origin(history: ArtifactHistory) -> BaselineOrigin:
    cause = f"{history.branch} has no unexpired results at or before the base commit"
    return build_origin("none", f"{cause}; its next push stores some")
