"""A fake GitHub REST API for one repository, with the events and environment variables of its jobs."""

import hashlib
import io
import json
import zipfile
from datetime import UTC, datetime
from itertools import count

from tests.support.platform_server import PlatformServer, ServerResponse, build_error_response

REPOSITORY = "acme/shop"
FORK = "visitor/shop"
BOT = "github-actions[bot]"
TOKEN = "ghs_workflow-token-0123456789"
READ_ONLY_TOKEN = "ghs_read-only-token-0123456789"
APP_TOKEN = "ghs_app-token-0123456789"
USER_TOKEN = "ghp_user-token-0123456789"

_LOGINS = {TOKEN: BOT, READ_ONLY_TOKEN: BOT, APP_TOKEN: "gatekeeper[bot]", USER_TOKEN: "release-account"}
_REPOSITORY_IDS = {REPOSITORY: 1, FORK: 2}
_REPO = f"API/repos/{REPOSITORY}"
_NO_ACCESS = "Resource not accessible by integration"


def build_zip_archive(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, content in files.items():
            zip_file.writestr(name, content)
    return archive.getvalue()


class GitHubServer(PlatformServer):
    routes = (
        ("GET API/user", "_get_user"),
        ("POST (?:/api)?/graphql", "_get_viewer"),
        (f"GET {_REPO}", "_get_settings"),
        (rf"GET {_REPO}/issues/(\d+)/comments", "_list_comments"),
        (rf"POST {_REPO}/issues/(\d+)/comments", "_create_comment"),
        (rf"PATCH {_REPO}/issues/comments/(\d+)", "_update_comment"),
        (f"GET {_REPO}/pulls", "_list_pulls"),
        (rf"GET {_REPO}/pulls/(\d+)", "_get_pull"),
        (f"GET {_REPO}/commits", "_list_commits"),
        (rf"GET {_REPO}/git/commits/(\w+)", "_get_commit"),
        (f"GET {_REPO}/actions/artifacts", "_list_artifacts"),
        (rf"GET {_REPO}/actions/artifacts/(\d+)/zip", "_redirect_to_storage"),
        (rf"GET {_REPO}/actions/runs/(\d+)", "_get_run"),
        # The artifact storage, which the fake artifact actions also use.
        (r"GET /storage/(\d+)", "_get_archive"),
        (r"GET /storage/runs/(\d+)", "_list_run_artifacts"),
        (r"PUT /storage/runs/(\d+)/(.+)", "_upload_artifact"),
    )

    def __init__(self, prefix=""):
        super().__init__(prefix)
        self.comments, self.artifacts = [], []
        self.pulls, self.parents, self.runs, self.archives = {}, {}, {}, {}
        self._ids = count(1000)
        self.main = self.create_commit()

    def create_commit(self, *parents):
        sha = hashlib.sha1(str(next(self._ids)).encode()).hexdigest()
        self.parents[sha] = list(parents)
        return sha

    def advance_main(self, commits=1):
        for _ in range(commits):
            self.main = self.create_commit(self.main)
        return self.main

    def open_pull_request(self, number=7, source=REPOSITORY, branch="feature"):
        """Open pull request `number`, or push a new commit to it if it exists."""
        self.pulls[number] = {
            "number": number,
            "head": {"sha": self.create_commit(self.main), "ref": branch, "repo": {"full_name": source}},
            "base": {"sha": self.main, "ref": "main", "repo": {"full_name": REPOSITORY}},
        }
        return self.pulls[number]

    def add_comment(self, body, author, number=7):
        self.comments.append({"id": next(self._ids), "body": body, "user": {"login": author}, "pull": number})
        return self.comments[-1]

    def add_run(self, event, sha, branch="main", source=REPOSITORY):
        run = next(self._ids)
        self.runs[run] = {
            "id": run,
            "event": event,
            "head_sha": sha,
            "head_branch": branch,
            "head_repository": {"full_name": source},
            "html_url": f"https://github.com/{REPOSITORY}/actions/runs/{run}",
            "pull_requests": [],
        }
        return run

    def add_artifact(self, run, name, archive, expired=False):
        source = {key: self.runs[run][key] for key in ("id", "head_sha", "head_branch")}
        source |= {
            "repository_id": 1,
            "head_repository_id": _REPOSITORY_IDS[self.runs[run]["head_repository"]["full_name"]],
        }
        self.artifacts.append(
            {"id": next(self._ids), "name": name, "expired": expired, "workflow_run": source}
        )
        self.archives[self.artifacts[-1]["id"]] = archive
        return self.artifacts[-1]

    def create_pull_request_event(self, pull):
        head = pull["head"]
        run = self.add_run("pull_request", head["sha"], head["ref"], head["repo"]["full_name"])
        payload = {"number": pull["number"], "pull_request": pull}
        merge = self.create_commit(self.main, head["sha"])
        return WorkflowEvent(self, "pull_request", payload, merge, f"refs/pull/{pull['number']}/merge", run)

    def create_push_event(self, sha=None, branch="main"):
        sha, ref = sha or self.main, f"refs/heads/{branch}"
        payload = {"ref": ref, "after": sha, "deleted": False}
        return WorkflowEvent(self, "push", payload, sha, ref, self.add_run("push", sha, branch))

    def create_main_event(self, name, payload=None):
        return WorkflowEvent(
            self, name, payload or {}, self.main, "refs/heads/main", self.add_run(name, self.main)
        )

    def create_merge_group_event(self, base):
        sha, branch = self.create_commit(base), "gh-readonly-queue/main/pr-7"
        payload = {"merge_group": {"base_sha": base, "base_ref": "refs/heads/main", "head_sha": sha}}
        run = self.add_run("merge_group", sha, branch)
        return WorkflowEvent(self, "merge_group", payload, sha, f"refs/heads/{branch}", run)

    def create_workflow_run_event(self, trigger):
        return self.create_main_event("workflow_run", {"workflow_run": self.runs[trigger.run_id]})

    def check_authorization(self, request):
        if request.path.startswith("/storage/"):
            return (
                build_error_response(400, "Signed addresses take no token")
                if "Authorization" in request.headers
                else None
            )
        if _get_token(request) not in _LOGINS:
            return build_error_response(401, "Bad credentials")
        is_write = request.method != "GET" and not request.path.endswith("/graphql")
        return (
            build_error_response(403, _NO_ACCESS)
            if is_write and _get_token(request) == READ_ONLY_TOKEN
            else None
        )

    def _get_user(self, request):
        return (
            ServerResponse(200, {"login": _get_login(request)})
            if _get_token(request) == USER_TOKEN
            else build_error_response(403, _NO_ACCESS)
        )

    def _get_viewer(self, request):
        return ServerResponse(200, {"data": {"viewer": {"login": _get_login(request)}}})

    def _get_settings(self, request):
        return ServerResponse(200, {"default_branch": "main"})

    def _list_comments(self, request, number):
        return self.paginate_items(
            request, [comment for comment in self.comments if comment["pull"] == int(number)]
        )

    def _create_comment(self, request, number):
        body = request.json["body"]
        return _check_body_length(body) or ServerResponse(
            201, self.add_comment(body, _get_login(request), int(number))
        )

    def _update_comment(self, request, comment_id):
        comment = next(comment for comment in self.comments if comment["id"] == int(comment_id))
        if error_response := _check_body_length(request.json["body"]):
            return error_response
        comment["body"] = request.json["body"]
        return ServerResponse(200, comment)

    def _list_pulls(self, request):
        def format_head_label(head):
            return f"{head['repo']['full_name'].partition('/')[0]}:{head['ref']}"

        requested_head = request.query.get("head")
        return self.paginate_items(
            request,
            [
                pull
                for pull in self.pulls.values()
                if requested_head in (None, format_head_label(pull["head"]))
            ],
        )

    def _get_pull(self, request, number):
        return (
            ServerResponse(200, self.pulls[int(number)])
            if int(number) in self.pulls
            else build_error_response(404, "Not Found")
        )

    def _list_commits(self, request):
        start = self.main if request.query["sha"] == "main" else request.query["sha"]
        if start not in self.parents:
            return build_error_response(404, "Not Found")
        reachable, commits = {start}, []
        for minute, sha in reversed(list(enumerate(self.parents))):
            if sha in reachable:
                reachable.update(self.parents[sha])
                date = datetime.fromtimestamp(minute * 60, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
                commits.append({"sha": sha, "commit": {"committer": {"date": date}}})
        return self.paginate_items(request, commits)

    def _get_commit(self, request, sha):
        if sha not in self.parents:
            return build_error_response(404, "Not Found")
        return ServerResponse(200, {"sha": sha, "parents": [{"sha": parent} for parent in self.parents[sha]]})

    def _list_artifacts(self, request):
        matching_artifacts = [
            item for item in reversed(self.artifacts) if request.query.get("name") in (None, item["name"])
        ]
        return self.paginate_items(request, matching_artifacts, items_key="artifacts")

    def _redirect_to_storage(self, request, artifact):
        if int(artifact) not in self.archives:
            return build_error_response(410, "Artifact has expired")
        return ServerResponse(302, b"", {"Location": f"{self.origin}/storage/{artifact}?signature=secret"})

    def _get_run(self, request, run):
        return ServerResponse(200, self.runs[int(run)])

    def _get_archive(self, request, artifact):
        return ServerResponse(200, self.archives[int(artifact)])

    def _list_run_artifacts(self, request, run):
        return ServerResponse(
            200, [item for item in self.artifacts if item["workflow_run"]["id"] == int(run)]
        )

    def _upload_artifact(self, request, run, name):
        return ServerResponse(201, self.add_artifact(int(run), name, request.body))


class WorkflowEvent:
    def __init__(self, server, name, payload, sha, ref, run):
        self.name, self.sha, self.run_id = name, sha, run
        self.payload = {"repository": {"full_name": REPOSITORY, "default_branch": "main"}, **payload}
        self.variables = {
            "GITHUB_API_URL": server.url,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ID": str(run),
            "GITHUB_SHA": sha,
            "GITHUB_REF": ref,
        }

    def write_payload(self, directory):
        file = directory / "event.json"
        file.write_text(json.dumps(self.payload))
        return file

    def build_environment(self, directory, token=TOKEN):
        """Return the environment of a step that receives `token`. Its files are in `directory`."""
        return self.variables | {
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_NAME": self.name,
            "GITHUB_EVENT_PATH": str(self.write_payload(directory)),
            "GITHUB_STEP_SUMMARY": str(directory / "summary.md"),
            "GITHUB_OUTPUT": str(directory / "outputs"),
            "GITHUB_TOKEN": token,
        }


def read_outputs(file):
    """Parse a `GITHUB_OUTPUT` file as the runner does."""
    lines, outputs = iter(file.read_text().splitlines()), {}
    for line in lines:
        name, delimiter = line.split("<<")
        outputs[name] = "\n".join(iter(lines.__next__, delimiter))
    return outputs


def _get_token(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _get_login(request):
    return _LOGINS[_get_token(request)]


def _check_body_length(body):
    return (
        build_error_response(422, "Body is too long (maximum is 65536 characters)")
        if len(body.encode()) > 65_536
        else None
    )
