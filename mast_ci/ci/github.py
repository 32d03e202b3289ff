"""Access to a repository and its pull requests on github.com or GitHub Enterprise Server."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mast_ci.ci.api import PermissionDeniedError, PlatformAPIError, ResourceNotFoundError, RestClient
from mast_ci.ci.comments import ThreadComment
from mast_ci.ci.job import GitHubJob
from mast_ci.errors import MastError
from mast_ci.results.record import Record

ACTIONS_BOT = "github-actions[bot]"


@dataclass(frozen=True)
class GitHubRepository:
    client: RestClient
    path: str
    """The API path, `/repos/OWNER/NAME`."""


def get_repository_name(environment: Mapping[str, str]) -> str:
    name = environment.get("GITHUB_REPOSITORY", "").strip()
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        cause = f"GITHUB_REPOSITORY is '{name}'" if name else "GITHUB_REPOSITORY is not set"
        raise MastError(cause, "Outside GitHub Actions, set it to OWNER/NAME.")
    return name


@contextmanager
def open_repository(environment: Mapping[str, str]) -> Iterator[GitHubRepository]:
    path = f"/repos/{get_repository_name(environment)}"
    token = (environment.get("GITHUB_TOKEN") or environment.get("GH_TOKEN") or "").strip()
    if not token:
        raise PlatformAPIError(
            "GITHUB_TOKEN is not set", "Give the step `env: {GITHUB_TOKEN: ${{ github.token }}}`."
        )
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/vnd.github+json"}
    with RestClient(environment.get("GITHUB_API_URL") or "https://api.github.com", token, headers) as client:
        yield GitHubRepository(client, path)


class _User(Record):
    login: str


class _Comment(Record):
    id: int
    body: str | None = None
    user: _User | None = None


class _RepositoryRef(Record):
    full_name: str


class _PullRequestHead(Record):
    sha: str
    repo: _RepositoryRef | None = None


class _PullRequestRecord(Record):
    number: int
    head: _PullRequestHead


class _Viewer(Record):
    viewer: _User


class _ViewerResponse(Record):
    data: _Viewer | None = None


@dataclass(frozen=True)
class GitHubPullRequest:
    repository: GitHubRepository
    number: int

    @property
    def title(self) -> str:
        return f"pull request {self.number}"

    def get_head_commit(self) -> str:
        return self.repository.client.get_record(
            _PullRequestRecord, f"{self.repository.path}/pulls/{self.number}"
        ).head.sha

    def get_authenticated_user(self) -> str:
        client = self.repository.client
        with suppress(PermissionDeniedError, ResourceNotFoundError):
            return client.get_record(_User, "/user").login
        # /user rejects app tokens, including the workflow's. GraphQL returns their login.
        with suppress(PlatformAPIError):
            query = {"query": "{ viewer { login } }"}
            if data := client.send_request(
                _ViewerResponse, "POST", f"{client.url.removesuffix('/v3')}/graphql", query
            ).data:
                return data.viewer.login.removesuffix("[bot]") + "[bot]"
        return ACTIONS_BOT

    def iter_comments(self) -> Iterator[ThreadComment]:
        for comment in self.repository.client.iter_records(_Comment, self._comments_path):
            yield ThreadComment(comment.id, comment.user.login if comment.user else "", comment.body or "")

    def create_comment(self, body: str) -> None:
        self.repository.client.send_request(Record, "POST", self._comments_path, {"body": body})

    def update_comment(self, comment: ThreadComment, body: str) -> None:
        path = f"{self.repository.path}/issues/comments/{comment.id}"
        self.repository.client.send_request(Record, "PATCH", path, {"body": body})

    @property
    def _comments_path(self) -> str:
        return f"{self.repository.path}/issues/{self.number}/comments"


def find_pull_requests(repository: GitHubRepository, job: GitHubJob) -> list[GitHubPullRequest]:
    """Return the pull requests that `job` tested, based on GitHub's data and never on the results."""
    event = job.event
    if (number := event.get_text("pull_request.number") or event.get_text("number")).isdecimal():
        return [GitHubPullRequest(repository, int(number))]
    pulls_path = f"{repository.path}/pulls"
    if event.name == "workflow_run":
        source_repository = event.get_text("workflow_run.head_repository.full_name")
        branch = f"{source_repository.partition('/')[0]}:{event.get_text('workflow_run.head_branch')}"
        open_pulls = repository.client.iter_records(_PullRequestRecord, pulls_path, state="open", head=branch)
        candidates = [
            pull for pull in open_pulls if pull.head.repo and pull.head.repo.full_name == source_repository
        ]
    elif event.name == "push" and not job.on_default_branch:
        # A maintainer runs a fork's commit with the secrets by pushing it to a branch here.
        candidates = list(repository.client.iter_records(_PullRequestRecord, pulls_path, state="open"))
    else:
        return []
    return [GitHubPullRequest(repository, pull.number) for pull in candidates if pull.head.sha == job.commit]
