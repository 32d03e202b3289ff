"""Access to a GitLab merge request and its notes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

from mast_ci.ci.api import PermissionDeniedError, RestClient
from mast_ci.ci.comments import ThreadComment
from mast_ci.results.record import Record


class _User(Record):
    username: str


class _Note(Record):
    id: int
    body: str
    author: _User


class _MergeRequestRecord(Record):
    sha: str


@dataclass(frozen=True)
class GitLabMergeRequest:
    client: RestClient
    project_id: str
    number: str

    @property
    def title(self) -> str:
        return f"merge request {self.number}"

    def get_head_commit(self) -> str:
        return self.client.get_record(_MergeRequestRecord, self._path).sha

    def get_authenticated_user(self) -> str:
        return self.client.get_record(_User, "/user").username

    def iter_comments(self) -> Iterator[ThreadComment]:
        for note in self.client.iter_records(_Note, f"{self._path}/notes", sort="asc"):
            yield ThreadComment(note.id, note.author.username, note.body)

    def create_comment(self, body: str) -> None:
        self.client.send_request(Record, "POST", f"{self._path}/notes", {"body": body})

    def update_comment(self, comment: ThreadComment, body: str) -> None:
        self.client.send_request(Record, "PUT", f"{self._path}/notes/{comment.id}", {"body": body})

    @property
    def _path(self) -> str:
        return f"/projects/{quote(self.project_id, safe='')}/merge_requests/{quote(self.number, safe='')}"


@contextmanager
def open_merge_request(environment: Mapping[str, str], number: str) -> Iterator[GitLabMergeRequest]:
    token = environment.get("GITLAB_TOKEN", "").strip()
    if not token:
        raise PermissionDeniedError("GITLAB_TOKEN is not set")
    # A fork's pipeline runs in the fork, while the merge request belongs to the target project.
    project_id = environment.get("CI_MERGE_REQUEST_PROJECT_ID") or environment.get("CI_PROJECT_ID", "")
    with RestClient(environment.get("CI_API_V4_URL", ""), token, {"PRIVATE-TOKEN": token}) as client:
        yield GitLabMergeRequest(client, project_id, number)
