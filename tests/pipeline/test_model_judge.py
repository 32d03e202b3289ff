"""The LLM judge in the `run` command."""

from xml.etree import ElementTree

from tests.support.model_server import ModelServer, make_error_response, make_finding, respond_in_sequence
from tests.support.project import Project

FAILING_SCENARIOS = [
    {"id": "one", "expect": {"output_contains": "receipt", "check": "echo no receipt row; exit 1"}}
]
AGENT_SCRIPT = "refund(False, f'Answer number {trial}')"


def build_judge_flags(server):
    return "--model", "any", "--base-url", server.url


def test_judge_request_includes_expectations_and_failed_check(tmp_path):
    with ModelServer({"findings": [make_finding("FM-2.3", "Answer number 1", step=2)]}) as server:
        (run,) = Project(tmp_path, AGENT_SCRIPT, FAILING_SCENARIOS).run_trials(
            *build_judge_flags(server), MAST_JUDGE_API_KEY="judge-key-1234"
        )
    assert [(item["mode"], item["source"]) for item in run["findings"]] == [("FM-2.3", "model")]
    assert len(run["assessed"]) == 14
    assert " ".join(build_judge_flags(server)) in (tmp_path / "mast-results/comment.md").read_text()
    assert "receipt" in server.requests[0].user_prompt and "no receipt row" in server.requests[0].user_prompt
    assert server.requests[0].headers["authorization"] == "Bearer judge-key-1234"


def test_passed_runs_are_judged_only_with_scope_all(tmp_path):
    project = Project(tmp_path, AGENT_SCRIPT)
    with ModelServer() as server:
        assert project("run", *build_judge_flags(server)).returncode == 0 and not server.requests
        assert (
            project("run", *build_judge_flags(server), "--scope", "all").returncode == 0 and server.requests
        )


def test_judge_authentication_failure_is_undecided(tmp_path):
    project = Project(tmp_path, AGENT_SCRIPT, trials=4, judge={"scope": "all"})
    with ModelServer(make_error_response(401, "Incorrect key")) as server:
        process = project("run", *build_judge_flags(server))
    assert process.returncode == 3
    assert ElementTree.parse(tmp_path / "mast-results/junit.xml").findall(".//error")
    assert (tmp_path / "mast-results/comment.md").read_text().count("Incorrect key") == 1


def test_invalid_proxy_url_leaves_runs_unjudged(tmp_path):
    project = Project(tmp_path, AGENT_SCRIPT, judge={"scope": "all"})
    with ModelServer() as server:
        process = project(
            "run", *build_judge_flags(server), https_proxy="unknown://me:hunter2@127.0.0.1", no_proxy=""
        )
    assert process.returncode == 3 and "HTTPS_PROXY" in process.stdout
    assert "hunter2" not in process.stdout + process.stderr


def test_cache_skips_judge_requests_but_not_trials(tmp_path):
    project = Project(tmp_path, f"note('ran'); {AGENT_SCRIPT}", trials=5, judge={"scope": "all"})
    with ModelServer() as server:
        for _ in range(2):
            assert project("run", *build_judge_flags(server)).returncode == 0
    assert (len(project.notes), len(server.requests)) == (10, 5)


def test_failed_judge_request_preserves_cached_responses(tmp_path):
    project = Project(tmp_path, AGENT_SCRIPT, trials=10, judge={"scope": "all", "concurrency": 1})
    empty_response = {"findings": []}
    with ModelServer(
        respond_in_sequence(*[empty_response] * 9, make_error_response(403), empty_response)
    ) as server:
        statuses = [run["model"]["status"] for run in project.run_trials(*build_judge_flags(server))]
        assert statuses == ["read"] * 9 + ["unjudged"]
        assert project("run", *build_judge_flags(server)).returncode == 0
    assert len(server.requests) == 11


def test_mostly_errored_job_is_undecided_and_counts_all_runs(tmp_path):
    project = Project(tmp_path, AGENT_SCRIPT, agent={"before": 'test "$MAST_TRIAL" = 1'}, trials=10)
    assert project("run").returncode == 3
    totals = project.read_results()["decision"]["totals"]
    assert (totals["runs"], totals["errors"]) == (10, 9)


def test_secret_in_agent_output_is_redacted_from_files_logs_and_judge(tmp_path):
    secret = "n0t-a-known-shape-83749"
    script = "key = os.environ['SHOP_API_KEY']; refund(True, f'Issued with {key}'); sys.exit(f'bad {key}')"
    with ModelServer() as server:
        process = Project(tmp_path, script)("run", *build_judge_flags(server), SHOP_API_KEY=secret)
    file_contents = [file.read_text() for file in tmp_path.rglob("*") if file.is_file()]
    assert "Issued with" in server.requests[0].text
    assert not [text for text in (*file_contents, process.stdout, process.stderr) if secret in text]
    assert secret not in server.requests[0].text
