import io
import time

import pytest

from mast_ci.ci.api import PermissionDeniedError, PlatformAPIError, PlatformUnavailableError, RestClient
from mast_ci.results.record import Record
from tests.support.github_server import REPOSITORY, TOKEN, GitHubServer
from tests.support.platform_server import ServerResponse, build_error_response

SETTINGS = f"/repos/{REPOSITORY}"


class Settings(Record):
    default_branch: str


@pytest.fixture
def delays():
    return []


@pytest.fixture
def api(github, delays):
    with RestClient(github.url, TOKEN, {"Authorization": f"Bearer {TOKEN}"}, sleep=delays.append) as api:
        yield api


@pytest.mark.parametrize(
    ("response", "seconds"),
    [
        (build_error_response(429, "Slow down", {"Retry-After": "7"}), 7),
        (build_error_response(403, "Slow down", {"Retry-After": "7", "X-RateLimit-Remaining": "0"}), 7),
        (build_error_response(403, "You have exceeded a secondary rate limit"), 60),
        (build_error_response(429, "Slow down"), 60),
    ],
)
def test_client_retries_after_rate_limit_delay(github, api, delays, response, seconds):
    github.inject_fault("GET", response, times=1)
    assert api.get_record(Settings, SETTINGS).default_branch == "main"
    assert delays == [seconds]


def test_client_waits_for_quota_reset(github, api, delays):
    headers = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": int(time.time()) + 100}
    github.inject_fault("GET", build_error_response(403, "API rate limit exceeded", headers), times=1)
    api.get_record(Settings, SETTINGS)
    assert len(delays) == 1
    assert 60 < delays[0] <= 100


def test_excessive_delay_fails_immediately_without_permission_error(github, api, delays):
    github.inject_fault("GET", build_error_response(403, "Slow down", {"Retry-After": "86400"}))
    with pytest.raises(PlatformAPIError, match="another 86400 s") as raised:
        api.get_record(Settings, SETTINGS)
    assert not isinstance(raised.value, PermissionDeniedError)
    assert delays == []


def test_delay_budget_is_shared_between_requests(github, api, delays):
    github.inject_fault("GET", build_error_response(429, "Slow down", {"Retry-After": "100"}), times=1)
    api.get_record(Settings, SETTINGS)
    github.inject_fault("GET", build_error_response(429, "Slow down", {"Retry-After": "100"}), times=1)
    with pytest.raises(PlatformAPIError, match="rate-limiting"):
        api.get_record(Settings, SETTINGS)
    assert delays == [100]


def test_persistent_rate_limit_fails_after_three_attempts(github, api):
    github.inject_fault("GET", build_error_response(429, "Slow down", {"Retry-After": "0"}))
    with pytest.raises(PlatformAPIError, match="rate-limiting"):
        api.get_record(Settings, SETTINGS)
    assert len(github.requests) == 3


def test_permission_error_is_not_retried(github, api, delays):
    github.inject_fault(
        "GET", build_error_response(403, "Resource not accessible", {"X-RateLimit-Remaining": "998"})
    )
    with pytest.raises(PermissionDeniedError):
        api.get_record(Settings, SETTINGS)
    assert delays == []


def test_server_error_retries_get_but_not_post(github, api):
    github.inject_fault("GET", build_error_response(502, "Bad gateway"), times=2)
    github.inject_fault("POST", build_error_response(502, "Bad gateway"))
    api.get_record(Settings, SETTINGS)
    with pytest.raises(PlatformUnavailableError):
        api.send_request(Record, "POST", f"{SETTINGS}/issues/7/comments", {"body": "text"})
    assert len(github.find_requests("POST")) == 1


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"", [], {"default_branch": None}])
def test_invalid_response_body_raises_error(github, api, body):
    github.inject_fault("GET", ServerResponse(200, body))
    with pytest.raises(PlatformAPIError, match="not the expected JSON"):
        api.get_record(Settings, SETTINGS)


def test_pagination_link_to_other_host_gets_no_token(github, api):
    for index in range(150):
        github.add_comment(f"comment {index}", "someone")
    with GitHubServer() as other:
        github.public_url = other.origin
        assert len(list(api.iter_records(Record, f"{SETTINGS}/issues/7/comments"))) == 150
        assert other.requests == []


def test_download_stops_at_size_limit(github, api):
    artifact = github.add_artifact(github.add_run("push", github.main), "big", b"x" * 5000)
    with pytest.raises(PlatformAPIError, match="larger than the limit"):
        api.download_file(f"{SETTINGS}/actions/artifacts/{artifact['id']}/zip", io.BytesIO(), max_bytes=4999)


def test_interrupted_download_is_retried(github, api):
    artifact = github.add_artifact(github.add_run("push", github.main), "results", b"whole")
    github.inject_fault("/storage/", ServerResponse(200, b"a part of it", {"Content-Length": 100}), times=1)
    api.download_file(
        f"{SETTINGS}/actions/artifacts/{artifact['id']}/zip", target := io.BytesIO(), max_bytes=100
    )
    assert target.getvalue() == b"whole"


def test_errors_redact_token(github, api):
    github.inject_fault("GET", build_error_response(401, f"The token {TOKEN} is not valid"))
    with pytest.raises(PlatformAPIError, match=r"401: The token \*\*\* is not valid"):
        api.get_record(Settings, SETTINGS)
    with pytest.raises(PlatformAPIError) as raised:
        RestClient(github.url, f"{TOKEN}\nmore", {})
    assert TOKEN not in str(raised.value)


def test_unreachable_server_raises_unavailable_error():
    with GitHubServer() as stopped_server:
        pass
    with (
        RestClient(stopped_server.url, TOKEN, {}, sleep=lambda _: None) as api,
        pytest.raises(PlatformUnavailableError, match="cannot be reached"),
    ):
        api.get_record(Settings, SETTINGS)
