import pytest

from mast_ci.ci.job import CIJob, detect_ci_job
from mast_ci.errors import MastError
from mast_ci.reports.report import build_report
from tests.support.github_server import FORK, read_outputs
from tests.support.stored_results import make_gated_results, write_output_directory


def test_job_outside_ci_is_empty_and_silent(tmp_path, capsys):
    job = detect_ci_job({"GITHUB_SHA": "abc"})
    job.report_results(build_report(make_gated_results(), tmp_path))
    assert (job, capsys.readouterr().out) == (CIJob(), "")


def test_pull_request_job_has_head_commit_and_server_run_url(github, tmp_path):
    pull = github.open_pull_request()
    event = github.create_pull_request_event(pull)
    job = detect_ci_job(event.build_environment(tmp_path) | {"GITHUB_SERVER_URL": "https://git.example.com"})
    assert (job.commit, job.is_fork) == (pull["head"]["sha"], False)
    assert job.run_url == f"https://git.example.com/acme/shop/actions/runs/{event.run_id}"


def test_forks_and_dependabot_are_detected_as_forks(github, tmp_path):
    assert detect_ci_job(
        github.create_pull_request_event(github.open_pull_request(source=FORK)).build_environment(tmp_path)
    ).is_fork
    same_repository = github.create_pull_request_event(github.open_pull_request()).build_environment(tmp_path)
    assert detect_ci_job(same_repository | {"GITHUB_ACTOR": "dependabot[bot]"}).is_fork
    gitlab = {"GITLAB_CI": "true", "CI_MERGE_REQUEST_PROJECT_ID": "1"}
    assert detect_ci_job(gitlab | {"CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "2"}).is_fork
    assert not detect_ci_job(gitlab | {"CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "1"}).is_fork


def test_github_job_writes_summary_annotations_and_outputs(github, tmp_path, capsys):
    output_directory = write_output_directory(tmp_path / "out\nverdict=pass", make_gated_results())
    detect_ci_job(github.create_push_event().build_environment(tmp_path)).report_results(
        build_report(make_gated_results(), output_directory)
    )
    assert (output_directory / "comment.md").read_text() in (tmp_path / "summary.md").read_text()
    assert capsys.readouterr().out.startswith("::error ")
    outputs = read_outputs(tmp_path / "outputs")
    assert (outputs["verdict"], outputs["pass-rate"], outputs["junit"]) == (
        "fail",
        "0",
        str(output_directory / "junit.xml"),
    )


def test_unwritable_command_file_only_warns(github, tmp_path, capsys):
    environment = github.create_push_event().build_environment(tmp_path) | {
        "GITHUB_OUTPUT": str(tmp_path / "absent/file")
    }
    (tmp_path / "event.json").unlink()
    detect_ci_job(environment).report_results(
        build_report(make_gated_results(), write_output_directory(tmp_path / "out", make_gated_results()))
    )
    assert "cannot be written" in capsys.readouterr().err


def test_invalid_event_payload_error_names_file(github, tmp_path):
    environment = github.create_push_event().build_environment(tmp_path)
    (tmp_path / "event.json").write_text("{")
    with pytest.raises(MastError, match=r"event\.json: is not JSON"):
        detect_ci_job(environment)


@pytest.mark.parametrize(
    ("name", "file", "paths"),
    [
        (
            "pull_request",
            "pull_request.synchronize.json",
            ["pull_request.number", "pull_request.head.sha", "pull_request.base.sha"],
        ),
        ("merge_group", "merge_group.checks_requested.json", ["merge_group.base_sha"]),
        ("push", "push.new-branch.json", []),
        (
            "workflow_run",
            "workflow_run.completed.json",
            ["workflow_run.head_repository.full_name", "workflow_run.head_branch", "workflow_run.html_url"],
        ),
    ],
)
def test_sample_payloads_contain_required_fields(shared, name, file, paths):
    event = {"GITHUB_EVENT_NAME": name, "GITHUB_EVENT_PATH": str(shared / "schemas" / file)}
    job = detect_ci_job({"GITHUB_ACTIONS": "true", "GITHUB_SHA": "0" * 40, **event})
    assert all(job.event.get_text(path) for path in ["repository.default_branch", *paths])
    assert (job.commit == "0" * 40) == (name in ("push", "merge_group"))
    assert not job.is_fork
