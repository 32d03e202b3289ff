"""Builds a gate's comment and keeps one copy of it on a pull request or merge request.

The last line of a comment is always the gate's marker.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

from mast_ci.ci.api import PlatformUnavailableError, ResourceNotFoundError
from mast_ci.errors import MastError
from mast_ci.files import MIB, read_text
from mast_ci.reports.comment import build_comment_marker, render_comment
from mast_ci.reports.markdown import MARKER_PREFIX
from mast_ci.reports.report import build_report
from mast_ci.reports.spec.writer import render_spec_comment
from mast_ci.results.spec import SpecResults
from mast_ci.results.store import OUTDATED_FILE, get_results_path, read_results_or_review

MAX_LINK_LENGTH = 600
"""Small enough that the link and the other footers fit in the space that a comment reserves."""


def load_trusted_comment(results_path: Path, run_url: str | None) -> str:
    """Return the comment that this job wrote with the project's templates, or render it if missing."""
    comment_path = get_results_path(results_path).with_name("comment.md")
    if comment_path.with_name(OUTDATED_FILE).exists():
        cause = "contains the results of an earlier job, because the last one ended without a verdict"
        raise MastError(cause, "Fix the error of that job, and run it again.", file=results_path)
    if not comment_path.is_file():
        return _render_stored_results(results_path, run_url)
    body = read_text(comment_path, MIB).rstrip()
    if body.rpartition("\n")[2].startswith(MARKER_PREFIX):
        return body
    return f"{body}\n\n{build_comment_marker(read_results_or_review(results_path).name)}"


def render_untrusted_comment(results_path: Path, run_url: str | None) -> str:
    """Render the comment for an artifact that a fork may have written, from `results.json` alone."""
    note = "<sub>These results come from the pull request's own run, which its author controls.</sub>"
    return _insert_footer(_render_stored_results(results_path, run_url), note)


def append_report_link(body: str, url: str) -> str:
    encoded_url = quote(url, safe=":/?#@!$&*+,;=%")
    if not encoded_url.startswith(("https://", "http://")) or len(encoded_url) > MAX_LINK_LENGTH:
        hint = f"Use an http or https URL of at most {MAX_LINK_LENGTH} characters."
        raise MastError("--report-url cannot be used as a link", hint)
    return _insert_footer(body, f"[Full report and traces]({encoded_url})")


def _render_stored_results(path: Path, run_url: str | None) -> str:
    results = read_results_or_review(path)
    if isinstance(results, SpecResults):
        return render_spec_comment(results, run_url=run_url)
    if results.decision is None:
        raise MastError(
            "contains no decision", "Run `mast-ci gate` on it first.", file=get_results_path(path)
        )
    return render_comment(build_report(results), run_url=run_url)


def _insert_footer(body: str, footer: str) -> str:
    text, _, marker = body.rpartition("\n")
    return f"{text.rstrip()}\n\n{footer}\n\n{marker}"


@dataclass(frozen=True)
class ThreadComment:
    id: int
    author: str
    body: str


class CommentThread(Protocol):
    """The comments of a pull request or merge request."""

    @property
    def title(self) -> str:
        """The display name, such as `pull request 12`."""

    def get_head_commit(self) -> str:
        """Fetch the SHA of the current head commit."""

    def get_authenticated_user(self) -> str:
        """Return the author name of comments written with the token."""

    def iter_comments(self) -> Iterator[ThreadComment]: ...
    def create_comment(self, body: str) -> None: ...
    def update_comment(self, comment: ThreadComment, body: str) -> None: ...


def publish_comment(thread: CommentThread, body: str, commit: str | None) -> str:
    """Create or update the comment `body` if `commit` is still the head, and return a status message."""
    try:
        return _upsert_comment(thread, body, commit)
    except PlatformUnavailableError:
        # A POST without a response may have succeeded, so search again instead of resending it.
        return _upsert_comment(thread, body, commit)


def _upsert_comment(thread: CommentThread, body: str, commit: str | None) -> str:
    existing_comment = _find_existing_comment(thread, marker=body.splitlines()[-1])
    # The head is checked last, to minimize the race with a newer run.
    with suppress(ResourceNotFoundError):
        if commit and (head := thread.get_head_commit()) != commit:
            return f"No comment: the head of {thread.title} changed from {commit[:7]} to {head[:7]}."
    if existing_comment is None:
        thread.create_comment(body)
        return f"Posted the comment on {thread.title}."
    thread.update_comment(existing_comment, body)
    return f"Updated the comment on {thread.title}."


def _find_existing_comment(thread: CommentThread, marker: str) -> ThreadComment | None:
    """Return the token's own comment that ends with `marker`.

    The author and position matter, because anyone can paste the marker and another comment can quote it.
    """
    user_name = None
    for comment in thread.iter_comments():
        if comment.body.rstrip().endswith(marker):
            user_name = user_name or thread.get_authenticated_user()
            if comment.author == user_name:
                return comment
    return None
