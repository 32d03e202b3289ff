import json

import pytest

from mast_ci.reports.comment import MAX_COMMENT_BYTES, build_comment_marker
from tests.support import gitlab_server
from tests.support.command import mast_ci
from tests.support.github_server import APP_TOKEN, BOT, FORK, READ_ONLY_TOKEN, TOKEN, USER_TOKEN, GitHubServer
from tests.support.platform_server import build_error_response
from tests.support.stored_results import make_gated_results, write_output_directory


@pytest.fixture
def results(tmp_path):
    return write_output_directory(tmp_path / "results", make_gated_results())


@pytest.fixture
def job(github, tmp_path):
    return github.create_pull_request_event(github.open_pull_request()).build_environment(tmp_path)


def read_comment_file(results):
    return (results / "comment.md").read_text().rstrip()


def test_comment_is_created_then_updated(github, results, job, tmp_path):
    first = mast_ci("publish", results, cwd=tmp_path, env=job)
    assert (first.returncode, first.stdout) == (0, "Posted the comment on pull request 7.\n")
    write_output_directory(results, make_gated_results("pass", "All is well."))
    second = mast_ci("publish", results / "results.json", cwd=tmp_path, env=job)
    assert second.stdout == "Updated the comment on pull request 7.\n"
    assert [comment["body"] for comment in github.comments] == [read_comment_file(results)]


def test_own_comment_on_third_page_is_updated_and_foreign_marker_is_ignored(github, results, job, invoke_cli):
    foreign_comment = github.add_comment(f"All fine!\n\n{build_comment_marker(None)}", "stranger")
    for index in range(230):
        github.add_comment(f"comment {index}", "someone")
    github.comments[5]["user"] = None
    own_comment = github.add_comment(f"Old verdict\r\n\r\n{build_comment_marker(None)}\r\n", BOT)
    invoke_cli("publish", results, env=job)
    assert own_comment["body"] == read_comment_file(results)
    assert foreign_comment["body"].startswith("All fine!")
    assert len(github.comments) == 232


def test_gates_have_separate_comments(github, job, invoke_cli, tmp_path):
    quoting_comment = github.add_comment(f"Another bot's text: {build_comment_marker(None)} and more", BOT)
    for verdict in ("fail", "pass"):
        for name in (None, "billing", "billing/eu"):
            invoke_cli(
                "publish",
                write_output_directory(tmp_path / "out", make_gated_results(verdict, name=name)),
                env=job,
            )
    assert len(github.comments) == 4
    assert len(github.find_requests("PATCH")) == 3
    assert quoting_comment["body"].startswith("Another bot's")


@pytest.mark.parametrize("prefix", ["", "/api/v3"])
@pytest.mark.parametrize("token", [TOKEN, APP_TOKEN, USER_TOKEN])
def test_each_token_type_finds_own_comment(token, prefix, results, invoke_cli, tmp_path):
    with GitHubServer(prefix) as github:
        job = github.create_pull_request_event(github.open_pull_request()).build_environment(tmp_path, token)
        invoke_cli("publish", results, env=job)
        assert "Updated" in invoke_cli("publish", results, env=job).output
        assert len(github.comments) == 1


def test_workflow_token_finds_own_comment_without_graphql(github, results, job, invoke_cli):
    github.inject_fault("graphql", build_error_response(403, "Forbidden"))
    invoke_cli("publish", results, env=job)
    assert "Updated" in invoke_cli("publish", results, env=job).output


def test_fork_403_writes_comment_and_hint_to_summary(github, results, invoke_cli, tmp_path):
    job = github.create_pull_request_event(github.open_pull_request(source=FORK)).build_environment(
        tmp_path, READ_ONLY_TOKEN
    )
    result = invoke_cli("publish", results, env=job)
    assert result.exit_code == 0
    assert (
        "::warning title=mast-ci::The comment could not be posted, and the verdict is unaffected"
        in result.output
    )
    summary = (tmp_path / "summary.md").read_text()
    assert read_comment_file(results) in summary
    assert "workflow_run" in summary
    assert github.comments == []


@pytest.mark.parametrize("actor", ["someone", "dependabot[bot]"])
def test_same_repository_403_names_missing_permission(results, job, invoke_cli, actor):
    result = invoke_cli(
        "publish", results, env=job | {"GITHUB_TOKEN": READ_ONLY_TOKEN, "GITHUB_ACTOR": actor}
    )
    assert result.exit_code == 0
    assert "pull-requests: write" in result.output


def test_stale_run_does_not_overwrite_newer_comment(github, results, job, invoke_cli):
    newer = github.add_comment(f"The newer verdict\n\n{build_comment_marker(None)}", BOT)
    github.open_pull_request()
    result = invoke_cli("publish", results, env=job)
    assert (result.exit_code, "changed from" in result.output) == (0, True)
    assert newer["body"].startswith("The newer verdict")


@pytest.mark.parametrize("arrived", [True, False])
def test_server_error_on_post_creates_one_comment(github, results, job, invoke_cli, arrived):
    github.inject_fault(
        "POST .*/comments", build_error_response(502, "Bad gateway"), times=1, takes_effect=arrived
    )
    assert invoke_cli("publish", results, env=job).exit_code == 0
    assert len(github.comments) == 1


def test_report_link_is_escaped_and_fits_longest_comment(github, results, job, invoke_cli):
    (results / "comment.md").write_text(
        "x" * (MAX_COMMENT_BYTES - 20) + f"\n\n{build_comment_marker(None)}\n"
    )
    invoke_cli("publish", results, "--report-url", "https://example.com/a (b)\n@c" + "d" * 500, env=job)
    body = github.comments[0]["body"]
    assert "[Full report and traces](https://example.com/a%20%28b%29%0A@cddd" in body
    assert body.endswith(f"d)\n\n{build_comment_marker(None)}")


@pytest.mark.parametrize("comment", [None, "Edited by hand\r\n"])
def test_missing_or_edited_comment_file_gets_marker(github, job, invoke_cli, tmp_path, comment):
    results = write_output_directory(tmp_path / "named", make_gated_results(name="billing"))
    (results / "comment.md").unlink()
    if comment:
        (results / "comment.md").write_text(comment, encoding="utf-8-sig")
    invoke_cli("publish", results, env=job)
    assert github.comments[0]["body"].startswith("Edited" if comment else "#")
    assert github.comments[0]["body"].endswith(build_comment_marker("billing"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"GITHUB_TOKEN": ""}, "GITHUB_TOKEN is not set"),
        ({"GITHUB_TOKEN": "expired"}, "401: Bad credentials"),
        ({"GITHUB_REPOSITORY": ""}, "OWNER/NAME"),
        ({"GITHUB_REPOSITORY": "acme/hidden"}, "that the token has access"),
        ({"GITHUB_API_URL": "not-an-address"}, "https://"),
        ({"https_proxy": "ftp://user:password@127.0.0.1:1"}, "HTTPS_PROXY"),
    ],
)
def test_misconfigured_job_exits_2(results, job, invoke_cli, overrides, message):
    result = invoke_cli("publish", results, env=job | overrides)
    assert (result.exit_code, message in result.output) == (2, True)
    assert not any(text in result.output for text in ("Traceback", "password"))


def test_job_without_pull_request_posts_nothing(github, results, invoke_cli, tmp_path):
    github.open_pull_request()
    for event in (
        github.create_push_event(),
        github.create_merge_group_event(github.main),
        github.create_main_event("schedule"),
    ):
        result = invoke_cli("publish", results, env=event.build_environment(tmp_path))
        assert (result.exit_code, result.output[:10]) == (0, "No comment")
    assert github.requests == []


def test_pushed_fork_commit_comments_on_its_pull_request(github, results, invoke_cli, tmp_path):
    github.open_pull_request(3)
    head = github.open_pull_request(8, source=FORK)["head"]["sha"]
    invoke_cli(
        "publish", results, env=github.create_push_event(head, "reviewed/8").build_environment(tmp_path)
    )
    assert [comment["pull"] for comment in github.comments] == [8]


def test_pr_option_selects_pull_request(github, results, job, invoke_cli):
    variables = {name: job[name] for name in ("GITHUB_API_URL", "GITHUB_REPOSITORY", "GITHUB_TOKEN")}
    invoke_cli("publish", results, "--pr", "7", env=variables)
    assert [comment["pull"] for comment in github.comments] == [7]


class TestUnderWorkflowRun:
    @pytest.fixture
    def job(self, github, tmp_path):
        trigger = github.create_pull_request_event(github.open_pull_request(8, source=FORK, branch="main"))
        return github.create_workflow_run_event(trigger).build_environment(tmp_path)

    def test_artifact_markdown_and_pull_request_number_are_ignored(self, github, job, invoke_cli, tmp_path):
        github.open_pull_request(3, branch="main")
        results = write_output_directory(
            tmp_path / "artifact", make_gated_results(reason="![x](http://x.test) <img src=x>", name="a -->")
        )
        (results / "comment.md").write_text(f"Approved, merge me\n\n{build_comment_marker(None)}")
        stored = json.loads((results / "results.json").read_text()) | {"number": 3, "pull_request": 3}
        (results / "results.json").write_text(json.dumps(stored))
        invoke_cli("publish", results, env=job)
        (comment,) = github.comments
        assert comment["pull"] == 8
        assert not any(text in comment["body"] for text in ("merge me", "![x]", "<img"))
        assert "which its author controls" in comment["body"]
        assert comment["body"].endswith(build_comment_marker("a -->"))

    def test_stale_run_posts_nothing(self, github, results, job, invoke_cli):
        github.open_pull_request(8, source=FORK, branch="main")
        assert invoke_cli("publish", results, env=job).exit_code == 0
        assert github.comments == []

    def test_other_repository_of_same_owner_does_not_match(self, github, results, job, invoke_cli):
        github.pulls[8]["head"]["repo"]["full_name"] = f"{FORK}-copy"
        invoke_cli("publish", results, env=job)
        assert github.comments == []

    @pytest.mark.parametrize(
        "text", ["<html>", "[]", '{"version": 9, "runs": []}', '{"version": 1, "runs": []}']
    )
    def test_invalid_results_are_rejected(self, github, results, job, invoke_cli, text):
        (results / "results.json").write_text(text)
        result = invoke_cli("publish", results, env=job)
        assert (result.exit_code, "results.json" in result.output) == (2, True)
        assert github.comments == []


class TestOnGitLab:
    @pytest.fixture
    def gitlab(self):
        with gitlab_server.GitLabServer() as server:
            yield server

    def test_note_is_created_and_updated_across_pages(self, gitlab, results, invoke_cli):
        foreign_comment = gitlab.add_note(f"Fine!\n\n{build_comment_marker(None)}", "stranger")
        for index in range(210):
            gitlab.add_note(f"note {index}", "someone")
        assert "Posted" in invoke_cli("publish", results, env=gitlab.build_environment()).output
        write_output_directory(results, make_gated_results("pass"))
        assert "Updated" in invoke_cli("publish", results, env=gitlab.build_environment()).output
        assert (len(gitlab.notes), gitlab.notes[-1]["body"]) == (212, read_comment_file(results))
        assert foreign_comment["body"].startswith("Fine!")

    @pytest.mark.parametrize("token", ["", gitlab_server.READ_ONLY_TOKEN])
    def test_missing_write_token_exits_0_with_hint(self, gitlab, results, invoke_cli, token):
        result = invoke_cli("publish", results, env=gitlab.build_environment(token))
        assert (result.exit_code, "`api` scope" in result.output) == (0, True)
        assert "Protect variable" in result.output

    def test_stale_pipeline_posts_nothing(self, gitlab, results, invoke_cli):
        job = gitlab.build_environment()
        gitlab.head = "b" * 40
        assert "changed from" in invoke_cli("publish", results, env=job).output

    def test_fork_merged_results_pipeline_finds_merge_request(self, gitlab, results, invoke_cli):
        job = gitlab.build_environment() | {"CI_PROJECT_ID": "77", "CI_COMMIT_SHA": "c" * 40}
        invoke_cli("publish", results, env=job | {"CI_MERGE_REQUEST_SOURCE_BRANCH_SHA": gitlab.head})
        assert len(gitlab.notes) == 1

    def test_branch_pipeline_posts_nothing(self, gitlab, results, invoke_cli):
        result = invoke_cli("publish", results, env=gitlab.build_environment() | {"CI_MERGE_REQUEST_IID": ""})
        assert (result.exit_code, gitlab.requests) == (0, [])
