"""A fake GitLab REST API for one merge request."""

from tests.support.platform_server import PlatformServer, ServerResponse, build_error_response

TOKEN = "glpat-project-token-0123456789"
READ_ONLY_TOKEN = "glpat-read-token-0123456789"
BOT = "project_42_bot"

_MERGE_REQUEST_PATH = "API/projects/42/merge_requests/5"


class GitLabServer(PlatformServer):
    routes = (
        ("GET API/user", "_get_user"),
        (f"GET {_MERGE_REQUEST_PATH}", "_get_merge_request"),
        (f"GET {_MERGE_REQUEST_PATH}/notes", "_list_notes"),
        (f"POST {_MERGE_REQUEST_PATH}/notes", "_create_note"),
        (rf"PUT {_MERGE_REQUEST_PATH}/notes/(\d+)", "_update_note"),
    )

    def __init__(self):
        super().__init__("/api/v4")
        self.notes = []
        self.head = "a" * 40

    def build_environment(self, token=TOKEN):
        """Return the environment of a job in the merge request's pipeline."""
        return {
            "GITLAB_CI": "true",
            "CI_API_V4_URL": self.url,
            "CI_PIPELINE_SOURCE": "merge_request_event",
            "CI_PROJECT_ID": "42",
            "CI_MERGE_REQUEST_PROJECT_ID": "42",
            "CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "42",
            "CI_MERGE_REQUEST_IID": "5",
            "CI_COMMIT_SHA": self.head,
            "CI_JOB_URL": "https://gitlab.example.com/acme/shop/-/jobs/9",
            "GITLAB_TOKEN": token,
        }

    def add_note(self, body, author):
        self.notes.append({"id": len(self.notes), "body": body, "author": {"username": author}})
        return self.notes[-1]

    def check_authorization(self, request):
        token = request.headers.get("PRIVATE-TOKEN")
        if token not in (TOKEN, READ_ONLY_TOKEN):
            return build_error_response(401, "401 Unauthorized")
        return (
            build_error_response(403, "403 Forbidden")
            if token == READ_ONLY_TOKEN and request.method != "GET"
            else None
        )

    def _get_user(self, request):
        return ServerResponse(200, {"username": BOT})

    def _get_merge_request(self, request):
        return ServerResponse(200, {"iid": 5, "sha": self.head})

    def _list_notes(self, request):
        return self.paginate_items(
            request, self.notes if request.query.get("sort") == "asc" else self.notes[::-1]
        )

    def _create_note(self, request):
        return ServerResponse(201, self.add_note(request.json["body"], BOT))

    def _update_note(self, request, note):
        self.notes[int(note)]["body"] = request.json["body"]
        return ServerResponse(200, self.notes[int(note)])
