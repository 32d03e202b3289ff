"""Tests of the `spec` key in mast.yml."""

import json
from pathlib import Path

from tests.support import specs
from tests.support.model_server import ModelServer
from tests.support.specs import invoke_cli, write_files

SUITE = {
    "mast.yml": """
        agent: {command: touch started; echo Hello}
        trials: 1
        spec: ["team.*"]
        scenarios: [{id: one}, {id: two}]
    """
}
REMOVE_MAX_STEPS = ("max_steps: 40\n", "")


def test_invalid_definition_fails_passing_run_and_is_reported_once(tmp_path):
    write_files(SUITE | specs.NATIVE, REMOVE_MAX_STEPS)
    result = invoke_cli("run", GITHUB_ACTIONS="true", GITHUB_OUTPUT=tmp_path / "outputs")
    stored, comment = result.results, result.read_report("comment.md")
    assert (result.exit_code, stored["verdict"], {run["outcome"] for run in stored["runs"]}) == (
        1,
        "fail",
        {"passed"},
    )
    assert [violation["rule"] for violation in stored["violations"]] == ["spec.unbounded-loop"]
    assert comment.count("has no bound") == 1
    assert "hands_off_to: [coder]" in result.read_report("report.html")
    assert result.read_report("junit.xml").count("<failure") == 1
    assert len(json.loads(result.read_report("spec.sarif"))["runs"][0]["results"]) == 1
    assert "::error file=team.yml,line=25" in result.output
    assert "spec.sarif" in (tmp_path / "outputs").read_text()

    Path("team.yml").unlink()
    regated = invoke_cli("gate", "mast-results")
    assert (regated.exit_code, regated.results, regated.read_report("comment.md")) == (1, stored, comment)
    assert invoke_cli("gate", "mast-results", "--policy", "advisory").exit_code == 0


def test_valid_definition_does_not_change_verdict():
    write_files(SUITE | specs.NATIVE)
    assert invoke_cli("run").exit_code == 0
    write_files(SUITE, ("echo Hello", "exit 1"), ('spec: ["team.*"]\n', ""))
    failed = invoke_cli("run")
    assert (
        failed.exit_code,
        "spec" in failed.results,
        (failed.output_directory / "spec.sarif").exists(),
    ) == (1, False, False)


def test_missing_or_unreadable_definition_aborts_before_agent_starts():
    write_files(SUITE)
    assert "mast.yml:3: spec: 'team.*' matches no file" in invoke_cli("run").output
    write_files(specs.NATIVE, ("agents:", "agents: ["))
    assert (invoke_cli("run").exit_code, Path("started").exists()) == (2, False)


def test_only_first_shard_reviews_and_merge_reports_findings():
    write_files(SUITE | specs.NATIVE, REMOVE_MAX_STEPS)
    with ModelServer() as model:
        for index in (1, 2):
            invoke_cli(
                "run",
                f"--shard={index}/2",
                f"--out=parts/{index}",
                "--model=any",
                f"--base-url={model.url}",
                f"--cache-dir={index}",
            )
    merged = invoke_cli("merge", "parts/2", "parts/1")
    assert (merged.exit_code, len(model.requests), merged.results["judge"]["usage"]["requests"]) == (1, 1, 1)
    assert merged.read_report("comment.md").count("has no bound") == 1


def test_incomplete_merge_stays_undecided_with_review():
    write_files(SUITE | specs.NATIVE, ("echo Hello", "exit 1"))
    invoke_cli("run", "--shard=1/2", "--out=part")
    merged = invoke_cli("merge", "part")
    assert (merged.exit_code, merged.results["verdict"]) == (3, "undecided")
    assert merged.results["decision"]["reason"]


def test_failed_model_review_makes_run_undecided():
    write_files(SUITE | specs.NATIVE)
    result = invoke_cli("run", "--model", "with-no-key")
    assert (result.exit_code, result.read_report("comment.md").count("The judge has no key")) == (3, 1)
