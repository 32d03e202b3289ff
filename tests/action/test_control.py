"""Tests the Action's `against` input in a shallow clone of a pull request's merge commit."""

import base64
import http.server
import threading

import pytest

from action.base_fetch import fetch_base_commit
from action.inputs import ActionInputs
from action.plan import build_plan
from mast_ci.ci.job import load_github_job
from tests.action.act import ActRunner, build_workflow
from tests.support.command import build_clean_environment
from tests.support.github_server import TOKEN
from tests.support.pull_request import PullRequest, run_git


def create_shallow_clone(tmp_path, github, target, **config):
    """Clone into `target`, and return an event whose base SHA is stale, and the actual base SHA."""
    origin = PullRequest(tmp_path / "origin", **config)
    pull = github.open_pull_request()
    origin.write_files({"rates.sh": "b=0"})
    pull["head"]["sha"] = origin.commit_all()
    run_git(origin.root, "checkout", "-qb", "merge", "main")
    run_git(origin.root, "merge", "-q", "--no-ff", "-m", "Merge", "change")
    run_git(tmp_path, "clone", "-q", "--depth=1", origin.root.as_uri(), str(target))
    return github.create_pull_request_event(pull), run_git(origin.root, "rev-parse", "main")


def test_control_blocks_regression_under_act_and_setup_gets_no_token(act_home, github, tmp_path):
    act, environment_dump = ActRunner(act_home, github, tmp_path), tmp_path / "seen"
    setup = f"env > {environment_dump}; cat $MAST_WORKING_TREE/.git/config >> {environment_dump}"
    event, base = create_shallow_clone(tmp_path, github, act.project, control={"setup": setup})
    step = {"uses": "YOUR-ORG/mast-ci@v1", "with": {"runner": "host", "api-key": "sk-judge-0123456789"}}
    assert not act.run_workflow(build_workflow(step), event).passed
    (comment,) = github.comments
    assert " on main and 0 of " in comment["body"] and "cannot clear" not in comment["body"]
    assert "[remote" in environment_dump.read_text()
    assert not any(secret in environment_dump.read_text() for secret in (TOKEN, "sk-judge", "extraheader"))
    assert base not in event.write_payload(tmp_path).read_text()


@pytest.mark.parametrize("against", ["auto", "main", "origin/main"])
def test_base_commit_is_fetched_into_shallow_clone(tmp_path, github, against):
    event, base = create_shallow_clone(tmp_path, github, tmp_path / "clone")
    environment = build_clean_environment(**event.build_environment(tmp_path))
    fetch_base_commit(
        load_github_job(environment), against, str(tmp_path / "clone/mast.yml"), environment, TOKEN
    )
    assert (
        run_git(tmp_path / "clone", "rev-parse", f"{base if against == 'auto' else 'origin/main'}^0") == base
    )


def test_fetch_sends_one_authorization_header_and_tolerates_rejection(tmp_path, github, capsys):
    headers = []

    class NotFoundHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            headers.append(self.headers.get_all("Authorization"))
            self.send_error(404)

    event, _ = create_shallow_clone(tmp_path, github, clone := tmp_path / "clone")
    with http.server.HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        run_git(clone, "remote", "set-url", "origin", f"{url}/acme/shop")
        run_git(clone, "config", f"http.{url}/.extraheader", "Authorization: Basic stored")
        environment = build_clean_environment(
            **event.build_environment(tmp_path), GITHUB_SERVER_URL=url, no_proxy="*"
        )
        fetch_base_commit(load_github_job(environment), "auto", str(clone), environment, TOKEN)
        server.shutdown()
    assert headers == [["Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()]]
    assert "could not be fetched" in capsys.readouterr().out


def test_against_auto_applies_only_to_pull_request_and_merge_queue(tmp_path, github):
    pull = github.open_pull_request()
    events = {
        github.create_pull_request_event(pull): "auto",
        github.create_merge_group_event(github.main): "auto",
        github.create_push_event(): "",
        github.create_main_event("pull_request_target", {"pull_request": pull}): "",
        github.create_workflow_run_event(github.create_pull_request_event(pull)): "",
    }
    for event, expected in events.items():
        has_base = bool(load_github_job(event.build_environment(tmp_path)).base_commit)
        for value, against in (("", expected), ("Auto", expected), ("None", ""), ("v1", "v1")):
            plan = build_plan(ActionInputs({"MAST_INPUT_AGAINST": value}), "/temp", has_base)
            assert plan.options["against"] == against
