import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.ci import artifact_history
from mast_ci.ci.artifacts import build_artifact_name, build_gate_key, get_baseline_rejection_reason
from mast_ci.pipeline.baselines import load_baseline
from mast_ci.results.job_results import Shard
from mast_ci.results.runs import RecordedGrade, Run
from mast_ci.results.store import to_json
from tests.support.github_server import FORK, GitHubServer, build_zip_archive
from tests.support.platform_server import ServerResponse, build_error_response
from tests.support.stored_results import make_gated_results


def store_baseline(
    github, commit, *, name=None, event="push", results=None, files=None, expired=False, **run
):
    results = results or make_gated_results(commit=commit)
    archive = build_zip_archive(files or {"results.json": to_json(results), "traces/refund-1.json": "{}"})
    return github.add_artifact(
        github.add_run(event, commit, **run), build_artifact_name("baseline", name), archive, expired
    )


@pytest.fixture
def fetch_baseline(github, invoke_cli, tmp_path):
    """Run `mast-ci baseline`, and return the origin with the commit of the fetched results."""

    def fetch_baseline(*arguments, event=None, env=None):
        event = event or github.create_pull_request_event(github.open_pull_request())
        result = invoke_cli(
            "baseline", "--out", "base", *arguments, env=event.build_environment(tmp_path) | (env or {})
        )
        assert result.exit_code == 0, result.output
        origin = json.loads((tmp_path / "base/origin.json").read_text())
        assert origin["description"] in result.output
        results = tmp_path / "base/results.json"
        return origin | {
            "commit": json.loads(results.read_text()).get("commit") if results.exists() else None
        }

    return fetch_baseline


def test_failing_base_results_are_fetched_with_traces(github, fetch_baseline, tmp_path):
    store_baseline(github, github.main)
    store_baseline(github, github.advance_main())
    origin = fetch_baseline()
    assert (origin["status"], origin["commit"]) == ("found", github.main)
    assert origin["description"] == f"main at {github.main[:7]} (the base commit)"
    assert (tmp_path / "base/traces/refund-1.json").is_file()
    assert [request.headers["Authorization"] for request in github.find_requests("/storage/")] == [None]


def test_latest_artifact_is_selected_by_creation_time(github, fetch_baseline):
    store_baseline(github, github.main, results=make_gated_results(commit="later"))["created_at"] = (
        "2026-03-02T10:05:00Z"
    )
    store_baseline(github, github.main, results=make_gated_results(commit="earlier"))["created_at"] = (
        "2026-03-02T10:00:00Z"
    )
    assert fetch_baseline()["commit"] == "later"


def test_nearest_ancestor_is_selected_and_descendants_are_ignored(github, fetch_baseline):
    oldest, nearest = github.main, github.advance_main()
    store_baseline(github, nearest)
    github.advance_main(150)
    event = github.create_pull_request_event(github.open_pull_request())
    store_baseline(github, github.advance_main())
    store_baseline(github, oldest)
    origin = fetch_baseline(event=event)
    assert origin["commit"] == nearest
    assert "150 commits before the base commit" in origin["description"]


def test_merge_commit_parent_overrides_stale_payload(github, fetch_baseline):
    store_baseline(github, github.main)
    pull = github.open_pull_request()
    store_baseline(github, github.advance_main())
    assert fetch_baseline(event=github.create_pull_request_event(pull))["commit"] == github.main


def test_scheduled_run_replaces_commit_results(github, fetch_baseline):
    store_baseline(github, github.main)
    store_baseline(github, github.main, event="schedule", results=make_gated_results(commit="renewed"))
    assert fetch_baseline()["commit"] == "renewed"


@pytest.mark.parametrize(
    "artifact_options",
    [
        {"source": FORK},
        {"branch": "feature"},
        {"event": "pull_request"},
        {"event": "pull_request_target"},
        {"event": "workflow_run"},
        {"name": "another gate"},
        {"expired": True},
        {"results": make_gated_results("undecided")},
        {"results": make_gated_results(partial=True)},
        {"results": make_gated_results(incomplete=["interrupted"])},
        {"results": make_gated_results(shard=Shard(index=1, count=2, suite="s"))},
        {
            "results": make_gated_results(
                runs=[Run(scenario="a", trial=1, outcome="passed", recorded=RecordedGrade(outcome="passed"))]
            )
        },
    ],
)
def test_ineligible_artifact_is_skipped(github, fetch_baseline, artifact_options):
    earlier = github.main
    store_baseline(github, earlier)
    store_baseline(github, github.advance_main(), **artifact_options)
    assert fetch_baseline()["commit"] == earlier


def test_artifact_expired_after_listing_is_skipped(github, fetch_baseline):
    earlier = github.main
    store_baseline(github, earlier)
    del github.archives[store_baseline(github, github.advance_main())["id"]]
    assert fetch_baseline()["commit"] == earlier


def test_gates_have_separate_baselines(github, fetch_baseline):
    for name in ("agents/billing", "agents-billing"):
        store_baseline(github, github.main, name=name, results=make_gated_results(commit=name))
    assert fetch_baseline("--name", "agents/billing")["commit"] == "agents/billing"
    assert fetch_baseline("--name", "agents-billing")["commit"] == "agents-billing"
    assert fetch_baseline()["status"] == "none"


@given(st.text(min_size=1), st.text())
def test_gate_keys_are_unique_and_valid_artifact_names(first_name, second_name):
    assert (build_gate_key(first_name) == build_gate_key(second_name)) == (first_name == second_name)
    assert set(build_gate_key(first_name)) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-")
    assert build_gate_key("default") != build_gate_key(None)


def test_merge_queue_skips_preceding_entries(github, fetch_baseline):
    store_baseline(github, github.main)
    ahead = github.create_commit(github.main)
    assert fetch_baseline(event=github.create_merge_group_event(ahead))["commit"] == github.main


def test_rerun_push_is_compared_with_parent_commit(github, fetch_baseline):
    before = github.main
    store_baseline(github, before)
    store_baseline(github, github.advance_main())
    origin = fetch_baseline(event=github.create_push_event())
    assert (origin["commit"], origin["description"][-29:]) == (before, "(1 commit before this commit)")


def test_rerun_schedule_ignores_its_first_attempt(github, fetch_baseline):
    store_baseline(github, github.main, results=make_gated_results(commit="the push"))
    event = github.create_main_event("schedule")
    first_attempt = build_zip_archive({"results.json": to_json(make_gated_results(commit="its own"))})
    github.add_artifact(event.run_id, build_artifact_name("baseline", None), first_attempt)
    assert fetch_baseline(event=event)["commit"] == "the push"


def test_schedule_without_branch_in_payload_uses_own_commit(github, fetch_baseline):
    store_baseline(github, github.main)
    event = github.create_main_event("schedule")
    event.payload = {"schedule": "23 4 * * 1"}
    assert fetch_baseline(event=event)["commit"] == github.main


def test_outside_ci_uses_latest_or_explicit_commit(github, fetch_baseline):
    first = github.main
    store_baseline(github, first)
    store_baseline(github, github.advance_main())
    outside_ci = dict.fromkeys(["GITHUB_ACTIONS", "GITHUB_EVENT_NAME", "GITHUB_EVENT_PATH", "GITHUB_SHA"])
    assert fetch_baseline(env=outside_ci)["commit"] == github.main
    assert fetch_baseline("--commit", first, env=outside_ci)["commit"] == first


def test_enterprise_api_url_is_used(fetch_baseline):
    with GitHubServer("/api/v3") as enterprise:
        store_baseline(enterprise, enterprise.main)
        assert (
            fetch_baseline(event=enterprise.create_pull_request_event(enterprise.open_pull_request()))[
                "status"
            ]
            == "found"
        )


@pytest.mark.parametrize(
    ("pattern", "response", "message"),
    [
        (
            "artifacts$",
            build_error_response(403, "Resource not accessible by integration"),
            "`actions: read`",
        ),
        ("artifacts$", build_error_response(404, "Not Found"), "`actions: read`"),
        ("artifacts$", build_error_response(429, "Slow down", {"Retry-After": "3600"}), "rate-limiting"),
        ("artifacts$", ServerResponse(200, b"<html>"), "not the expected JSON"),
        (
            "/commits$",
            build_error_response(403, "Resource not accessible by integration"),
            "`contents: read`",
        ),
        ("/zip$", build_error_response(500, "Server error"), "again later"),
        ("/storage/", build_error_response(404, "No such blob"), "returned HTTP 404"),
        ("/storage/", ServerResponse(200, b"PK half"), "cannot be extracted"),
        (
            "/storage/",
            ServerResponse(200, build_zip_archive({"results.json": '{"version": 2, "runs": []}'})),
            "Upgrade mast-ci",
        ),
        (
            "/storage/",
            ServerResponse(200, build_zip_archive({"other.json": "{}"})),
            "results.json is not usable",
        ),
    ],
)
def test_fetch_error_is_reported_as_unavailable(github, fetch_baseline, tmp_path, pattern, response, message):
    store_baseline(github, github.main)
    assert fetch_baseline()["status"] == "found"
    github.inject_fault(pattern, response)
    origin = fetch_baseline()
    assert (origin["status"], message in origin["description"]) == ("unavailable", True)
    assert "signature" not in origin["description"]
    assert [file.name for file in (tmp_path / "base").iterdir()] == ["origin.json"]


def test_missing_token_is_reported_as_unavailable(fetch_baseline):
    assert fetch_baseline(env={"GITHUB_TOKEN": ""})["status"] == "unavailable"


@pytest.mark.parametrize("limit", ["MAX_COMMITS", "MAX_ARTIFACTS"])
def test_search_limit_is_reported_as_unavailable(github, fetch_baseline, monkeypatch, limit):
    monkeypatch.setattr(artifact_history, limit, 3)
    store_baseline(github, github.main)
    for _ in range(3):
        store_baseline(github, github.advance_main(), source=FORK)
    assert fetch_baseline()["status"] == "unavailable"


@pytest.mark.parametrize("case", ["an older base", "the first push again", "a rewritten branch"])
def test_commit_limit_is_ignored_when_all_results_are_newer(github, fetch_baseline, monkeypatch, case):
    monkeypatch.setattr(artifact_history, "MAX_COMMITS", 3)
    base = github.advance_main(5)
    older = github.create_pull_request_event(github.open_pull_request())
    store_baseline(github, github.advance_main())
    if case == "a rewritten branch":
        del github.parents[github.main]
        github.main = github.create_commit(base)
    assert (
        fetch_baseline(event=older if case == "an older base" else github.create_push_event())["status"]
        == "none"
    )


def test_expired_artifacts_do_not_trigger_search_limit(github, fetch_baseline, monkeypatch):
    monkeypatch.setattr(artifact_history, "MAX_ARTIFACTS", 3)
    for _ in range(4):
        store_baseline(github, github.advance_main(), expired=True)
    assert fetch_baseline()["status"] == "none"


@pytest.mark.parametrize("member", ["../escaped", "traces/../../escaped", "..\\escaped", "{tmp}/escaped"])
def test_archive_path_traversal_is_rejected(github, fetch_baseline, tmp_path, member):
    store_baseline(
        github,
        github.main,
        files={"results.json": to_json(make_gated_results()), member.format(tmp=tmp_path): "x"},
    )
    assert "outside its directory" in fetch_baseline()["description"]
    assert not list(tmp_path.rglob("*escaped"))


@pytest.mark.parametrize(("limit", "value"), [("MAX_EXTRACTED_BYTES", 100_000), ("MAX_ARCHIVE_MEMBERS", 1)])
def test_oversized_archive_is_rejected(github, fetch_baseline, monkeypatch, limit, value):
    monkeypatch.setattr(artifact_history, limit, value)
    store_baseline(
        github, github.main, files={"results.json": to_json(make_gated_results()), "zeros": bytes(100_000)}
    )
    origin = fetch_baseline()
    assert (origin["status"], "more than the limit" in origin["description"]) == ("unavailable", True)


def test_history_is_ordered_oldest_to_newest(github, fetch_baseline, tmp_path):
    commits = [github.advance_main() for _ in range(5)]
    for commit in commits:
        store_baseline(
            github, commit, results=make_gated_results("undecided") if commit == commits[3] else None
        )
    assert fetch_baseline("--history", 3)["description"] == "the last 3 of main's stored results"
    files = sorted(tmp_path.glob("base/*/results.json"))
    assert [json.loads(file.read_text())["commit"] for file in files] == [commits[1], commits[2], commits[4]]
    assert "the last 4" in fetch_baseline("--history", 30)["description"]


@pytest.mark.parametrize("name", ["notes.txt", "origin.json"])
def test_unrelated_output_directory_is_not_modified(github, invoke_cli, tmp_path, name):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / name).write_text('{"mine": true}')
    assert (
        invoke_cli(
            "baseline", "--out", "base", env=github.create_push_event().build_environment(tmp_path)
        ).exit_code
        == 2
    )
    assert (tmp_path / "base" / name).read_text() == '{"mine": true}'


def test_pool_fetches_earlier_results(github, fetch_baseline, tmp_path):
    commits = [github.advance_main() for _ in range(4)]
    for commit in commits:
        store_baseline(github, commit)
    assert fetch_baseline("--pool", "3")["description"].endswith("(the base commit) and 2 earlier results")
    assert [results.commit for results in load_baseline([tmp_path / "base"]).results] == commits[:0:-1]


@pytest.mark.parametrize(
    ("rules", "is_accepted"),
    [(["regression.target_branch"], True), (["regression.control", "runs.tried"], False), ([], False)],
)
def test_results_undecided_only_by_control_are_accepted(rules, is_accepted):
    checks = [{"rule": rule, "status": "undecided"} for rule in rules]
    stored = {"verdict": "undecided", "runs": [{}], "decision": {"checks": checks}}
    assert (get_baseline_rejection_reason(stored) is None) == is_accepted
