"""Describes the current CI job from its environment, and writes GitHub annotations and outputs.

The Action imports this module before installing dependencies, so eager imports use only the standard library.
"""

import json
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mast_ci.ci.artifacts import BASELINE_EVENTS
from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes
from mast_ci.reports.sanitize import sanitize_line, sanitize_log_text
lazy from mast_ci.reports.annotations import render_annotations
lazy from mast_ci.reports.report import Report
lazy from mast_ci.reports.spec.terminal import build_finding_annotations, build_review_annotations
lazy from mast_ci.results.spec import SpecResults

MAX_EVENT_BYTES = 32 * MIB
MAX_ANNOTATION_LENGTH = 4096

_BASE_PAYLOAD_PATHS = {
    "pull_request": ("pull_request.base.sha", "pull_request.base.ref"),
    "merge_group": ("merge_group.base_sha", "merge_group.base_ref"),
}
"""The payload paths of the base SHA and ref. Other events, such as `workflow_run`, run on the base."""


@dataclass(frozen=True)
class GitHubEvent:
    """The event that triggered a GitHub workflow."""

    name: str = ""
    payload: Any = field(default=None, repr=False)

    def get_text(self, path: str) -> str:
        """Return the payload value at the dotted `path`, or an empty string if it is missing or null."""
        value = self.payload
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return "" if value is None else str(value)


@dataclass(frozen=True)
class CIJob:
    """A CI job. The default values represent a process outside CI."""

    run_url: str | None = None
    commit: str | None = None
    """The commit under test. For a pull request, its head commit."""
    workspace: Path | None = None
    is_fork: bool = False
    """The change comes from a fork or from Dependabot, so the repository's secrets are withheld."""
    base_commit: str | None = None
    """The merge target of a pull request or merge queue entry. None for other events."""
    base_name: str | None = None
    produces_baseline: bool = False
    """Whether the job runs on the default branch, whose results are later jobs' baseline."""

    def select_base_commit(self, parents: Sequence[str]) -> str:
        """Return the base commit, given the `parents` of the checked-out commit.

        A merge commit's first parent takes precedence, because the event payload can be stale.
        """
        return parents[0] if list(parents[1:]) == [self.commit] else self.base_commit or ""

    def report_results(self, report: Report) -> None:
        """Show the verdict in the CI's interface. The files of `report` must already be written."""

    def report_spec_review(self, review: SpecResults, output_directory: Path) -> None:
        """Show the verdict of the specification `review` in the CI's interface."""


@dataclass(frozen=True)
class GitHubJob(CIJob):
    event: GitHubEvent = GitHubEvent()
    run_id: str | None = None
    """The workflow run's id, which is identical in every attempt."""
    checkout_commit: str | None = None
    """The checked-out commit. For a pull request, the merge of its head into its base."""
    on_default_branch: bool = False
    summary_file: Path | None = None
    output_file: Path | None = None

    def report_results(self, report: Report) -> None:
        results, output_directory = report.results, report.output_directory
        assert output_directory
        commands = render_annotations(report) + (
            build_finding_annotations(results.spec) if results.spec else []
        )
        pass_rate = report.decision.totals.pass_rate
        self._write_job_results(
            commands, build_result_outputs(results.verdict, pass_rate, output_directory), output_directory
        )

    def report_spec_review(self, review: SpecResults, output_directory: Path) -> None:
        self._write_job_results(
            build_review_annotations(review),
            build_result_outputs(review.verdict, None, output_directory),
            output_directory,
        )

    def _write_job_results(
        self, commands: list[str], outputs: Mapping[str, object], output_directory: Path
    ) -> None:
        sys.stdout.writelines(f"{line}\n" for line in commands)
        sys.stdout.flush()
        self.append_summary(read_bytes(output_directory / "comment.md", MIB).decode(errors="replace"))
        self.set_outputs(outputs)

    def write_annotation(self, level: Literal["error", "warning", "notice"], message: str) -> None:
        text = sanitize_log_text(sanitize_line(message, MAX_ANNOTATION_LENGTH)).replace("%", "%25")
        print(f"::{level} title=mast-ci::{text}", flush=True)

    def append_summary(self, markdown: str) -> None:
        _append_text(self.summary_file, f"{markdown}\n\n")

    def set_outputs(self, outputs: Mapping[str, object]) -> None:
        delimiter = uuid.uuid4().hex
        _append_text(
            self.output_file,
            "".join(f"{name}<<{delimiter}\n{text}\n{delimiter}\n" for name, text in outputs.items()),
        )


def build_result_outputs(
    verdict: str | None, pass_rate: float | None, output_directory: Path
) -> dict[str, object]:
    files = {
        "junit": output_directory / "junit.xml",
        "report": output_directory / "report.html",
        "sarif": output_directory / "spec.sarif",
    }
    return {
        "verdict": verdict or "",
        "pass-rate": "" if pass_rate is None else f"{pass_rate:.4g}",
        "results": output_directory,
        **{name: file for name, file in files.items() if file.is_file()},
    }


def detect_ci_job(environment: Mapping[str, str]) -> CIJob:
    if environment.get("GITHUB_ACTIONS") == "true":
        return load_github_job(environment)
    if environment.get("GITLAB_CI") == "true":
        return _load_gitlab_job(environment)
    return CIJob()


def load_github_job(environment: Mapping[str, str]) -> GitHubJob:
    event = GitHubEvent(
        environment.get("GITHUB_EVENT_NAME", ""),
        _read_event_payload(_get_path_variable(environment, "GITHUB_EVENT_PATH")),
    )
    server_url = environment.get("GITHUB_SERVER_URL") or "https://github.com"
    repository, run_id = environment.get("GITHUB_REPOSITORY"), environment.get("GITHUB_RUN_ID")
    checked_out = environment.get("GITHUB_SHA") or None
    default_ref = f"refs/heads/{event.get_text('repository.default_branch')}"
    head_repository, base_repository = (
        event.get_text(f"pull_request.{side}.repo.full_name") for side in ("head", "base")
    )
    base_commit, base_name = (event.get_text(path) for path in _BASE_PAYLOAD_PATHS.get(event.name, ("", "")))
    on_default_branch = event.name == "schedule" or environment.get("GITHUB_REF") == default_ref
    return GitHubJob(
        run_url=f"{server_url}/{repository}/actions/runs/{run_id}" if repository and run_id else None,
        commit=event.get_text("pull_request.head.sha")
        or event.get_text("workflow_run.head_sha")
        or checked_out,
        workspace=_get_path_variable(environment, "GITHUB_WORKSPACE"),
        is_fork=head_repository != base_repository or environment.get("GITHUB_ACTOR") == "dependabot[bot]",
        base_commit=base_commit or None,
        base_name=base_name.removeprefix("refs/heads/") or None,
        event=event,
        run_id=run_id,
        checkout_commit=checked_out,
        on_default_branch=on_default_branch,
        produces_baseline=on_default_branch and event.name in BASELINE_EVENTS,
        summary_file=_get_path_variable(environment, "GITHUB_STEP_SUMMARY"),
        output_file=_get_path_variable(environment, "GITHUB_OUTPUT"),
    )


def _load_gitlab_job(environment: Mapping[str, str]) -> CIJob:
    source_project_id = environment.get("CI_MERGE_REQUEST_SOURCE_PROJECT_ID")
    return CIJob(
        run_url=environment.get("CI_JOB_URL") or None,
        # A merged-results pipeline runs on a merge commit, and has the branch's head in another variable.
        commit=environment.get("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA")
        or environment.get("CI_COMMIT_SHA")
        or None,
        workspace=_get_path_variable(environment, "CI_PROJECT_DIR"),
        is_fork=bool(source_project_id)
        and source_project_id != environment.get("CI_MERGE_REQUEST_PROJECT_ID"),
        base_commit=environment.get("CI_MERGE_REQUEST_TARGET_BRANCH_SHA")
        or environment.get("CI_MERGE_REQUEST_DIFF_BASE_SHA")
        or None,
        base_name=environment.get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME") or None,
        produces_baseline=environment.get("CI_COMMIT_BRANCH", "")
        == (environment.get("CI_DEFAULT_BRANCH") or None),
    )


def _get_path_variable(environment: Mapping[str, str], name: str) -> Path | None:
    return Path(environment[name]) if environment.get(name) else None


def _read_event_payload(file: Path | None) -> Any:
    """Parse the event payload. Return None if `file` is missing, as in a container that does not mount it."""
    if file is None or not file.is_file():
        return None
    try:
        return json.loads(read_bytes(file, MAX_EVENT_BYTES))
    except (ValueError, RecursionError) as error:
        hint = "GITHUB_EVENT_PATH must name the event's payload."
        raise MastError(f"is not JSON: {error}", hint, file=file) from error


def _append_text(file: Path | None, text: str) -> None:
    """Append `text` to a command file. A write error only prints a warning, so the verdict is kept."""
    if file is None:
        return
    try:
        with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
    except OSError as error:
        print(f"warning: {file} cannot be written: {error.strerror}.", file=sys.stderr)
