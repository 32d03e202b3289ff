"""Finds, downloads and extracts the baseline artifacts that the default branch stored."""

import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import IO

from mast_ci.ci.api import PlatformAPIError, ResourceNotFoundError
from mast_ci.ci.artifacts import BASELINE_EVENTS, build_artifact_name, get_baseline_rejection_reason
from mast_ci.ci.github import GitHubRepository
from mast_ci.errors import MastError
from mast_ci.files import MIB
from mast_ci.results.job_results import Results
from mast_ci.results.record import Record
from mast_ci.results.store import RESULTS_FILE, parse_record, read_json
from mast_ci.wording import truncate

MAX_ARTIFACTS = 500
MAX_COMMITS = 1000
MAX_ARCHIVE_BYTES = 512 * MIB
MAX_EXTRACTED_BYTES = 2048 * MIB
MAX_ARCHIVE_MEMBERS = 100_000

_SIZE_LIMIT_HINT = "Store fewer or shorter traces, or commit a baseline file."


def extract_archive(archive: IO[bytes], directory: Path) -> None:
    """Extract the ZIP `archive` into `directory` after validating its index.

    That check suffices: zipfile creates no links and writes no more bytes than a member declares.
    """
    try:
        with zipfile.ZipFile(archive) as zip_file:
            _validate_members(zip_file.infolist())
            zip_file.extractall(directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise PlatformAPIError(f"The artifact cannot be extracted: {error}") from error


def _validate_members(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_ARCHIVE_MEMBERS:
        raise PlatformAPIError(
            f"The artifact contains more than the limit of {MAX_ARCHIVE_MEMBERS:,} files", _SIZE_LIMIT_HINT
        )
    if sum(member.file_size for member in members) > MAX_EXTRACTED_BYTES:
        limit_mib = MAX_EXTRACTED_BYTES // MIB
        raise PlatformAPIError(
            f"The artifact expands to more than the limit of {limit_mib} MiB", _SIZE_LIMIT_HINT
        )
    for member in members:
        # PureWindowsPath recognizes both path separators and drive letters.
        path = PureWindowsPath(member.filename)
        if path.anchor or ".." in path.parts:
            raise PlatformAPIError(
                f"The artifact has a path outside its directory: {truncate(member.filename, 200)!r}"
            )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise PlatformAPIError(f"The artifact uses unsupported compression method {member.compress_type}")


class SearchLimitError(PlatformAPIError):
    """The search reached its limit, so older results may exist."""


class _ArtifactWorkflowRun(Record):
    id: int
    repository_id: int
    head_repository_id: int | None = None
    head_branch: str | None = None
    head_sha: str


class _Artifact(Record):
    id: int
    name: str
    expired: bool = False
    created_at: datetime | None = None
    workflow_run: _ArtifactWorkflowRun | None = None

    @property
    def creation_sort_key(self) -> tuple[float, int]:
        """The creation time, then the id. Ids are not monotonic, so they only break ties."""
        return self.created_at.timestamp() if self.created_at else 0, self.id


class _WorkflowRun(Record):
    event: str


class _GitSignature(Record):
    date: datetime | None = None


class _GitCommit(Record):
    committer: _GitSignature | None = None


class _Commit(Record):
    sha: str
    commit: _GitCommit

    @property
    def date(self) -> datetime | None:
        return self.commit.committer.date if self.commit.committer else None


@dataclass(frozen=True)
class BaselineArtifact:
    artifact_id: int
    run_id: int
    commit: str
    distance: int
    """The number of commits between the requested commit and this one."""


@dataclass(frozen=True)
class ArtifactHistory:
    """The baseline artifacts of one gate on `branch`."""

    repository: GitHubRepository
    branch: str
    gate_name: str | None

    def iter_baseline_artifacts(self, commit: str) -> Iterator[BaselineArtifact]:
        """Yield the artifacts of `commit` and its ancestors, nearest first."""
        client, path = self.repository.client, self.repository.path
        artifact_name = build_artifact_name("baseline", self.gate_name)
        listed_artifacts = client.iter_records(
            _Artifact, f"{path}/actions/artifacts", items_key="artifacts", name=artifact_name
        )
        artifacts = list(islice(listed_artifacts, MAX_ARTIFACTS))
        by_commit = self._group_by_commit(
            [artifact for artifact in artifacts if artifact.name == artifact_name]
        )
        is_truncated = len(artifacts) == MAX_ARTIFACTS and not artifacts[-1].expired
        ancestors = islice(self._iter_ancestors(commit), MAX_COMMITS) if by_commit else ()
        for distance, ancestor in enumerate(ancestors):
            for artifact, run in by_commit.get(ancestor.sha, ()):
                if client.get_record(_WorkflowRun, f"{path}/actions/runs/{run}").event in BASELINE_EVENTS:
                    yield BaselineArtifact(artifact, run, ancestor.sha, distance)
            if distance == MAX_COMMITS - 1 and self._has_older_results(reversed(by_commit), ancestor):
                is_truncated = True
        if is_truncated:
            raise SearchLimitError(
                f"The search ended at its limit of {MAX_ARTIFACTS} artifacts or {MAX_COMMITS:,} commits",
                f"Bring the branch up to date with {self.branch}.",
            )

    def download_baseline(self, artifact: BaselineArtifact, directory: Path) -> bool:
        """Download `artifact` into the new `directory`, and return whether it is a usable baseline.

        The directory is removed if the artifact has expired or is not usable.
        """
        is_usable = False
        try:
            with tempfile.TemporaryFile() as archive:
                path = f"{self.repository.path}/actions/artifacts/{artifact.artifact_id}/zip"
                self.repository.client.download_file(path, archive, MAX_ARCHIVE_BYTES)
                extract_archive(archive, directory)
            is_usable = (
                get_baseline_rejection_reason(_read_stored_results(directory / RESULTS_FILE).model_dump())
                is None
            )
        except ResourceNotFoundError:
            pass
        finally:
            if not is_usable:
                shutil.rmtree(directory, ignore_errors=True)
        return is_usable

    def _iter_ancestors(self, commit: str) -> Iterator[_Commit]:
        """Yield `commit` and then its ancestors, newest first."""
        return self.repository.client.iter_records(_Commit, f"{self.repository.path}/commits", sha=commit)

    def _has_older_results(self, commits_oldest_first: Iterable[str], last_searched: _Commit) -> bool:
        """Return whether any stored results predate `last_searched`, the commit at the search limit."""
        for commit in commits_oldest_first:
            # A branch that was rewritten may have lost the commit.
            with suppress(ResourceNotFoundError, StopIteration):
                oldest_date, last_date = next(self._iter_ancestors(commit)).date, last_searched.date
                return oldest_date is None or last_date is None or oldest_date <= last_date
        return False

    def _group_by_commit(self, artifacts: list[_Artifact]) -> dict[str, list[tuple[int, int]]]:
        """Map each commit to its (artifact id, run id) pairs, newest first.

        Artifacts from forks are excluded, since a fork's branch can have the default branch's name.
        """
        by_commit = defaultdict(list)
        for artifact in sorted(artifacts, key=lambda artifact: artifact.creation_sort_key, reverse=True):
            run = artifact.workflow_run
            is_default_branch = (
                run and run.head_repository_id == run.repository_id and run.head_branch == self.branch
            )
            if run and is_default_branch and not artifact.expired:
                by_commit[run.head_sha].append((artifact.id, run.id))
        return by_commit


def _read_stored_results(file: Path) -> Results:
    try:
        return parse_record(Results, read_json(file), file)
    except MastError as error:
        raise PlatformAPIError(
            f"The stored {RESULTS_FILE} is not usable: {error.cause}", error.remedy
        ) from error
