"""`run --against`, in real repositories and with a random agent."""

import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.command import MAST_CI, build_clean_environment
from tests.support.project import has_ended, wait_until
from tests.support.pull_request import AGENT_SCRIPT, PullRequest, make_scenario, run_git

MUST_PASS_SCENARIO = make_scenario("b", input="B", must_pass=True)
CHECK_COMMAND_SCENARIO = make_scenario("c", input="C", expect={"check": "sh verify.sh"})


@pytest.fixture
def pull_request(tmp_path):
    return PullRequest(tmp_path / "repo")


def create_baseline(pull_request):
    assert pull_request("run", "--trials", 6, "--out", "base").exit_code == 0
    return "--baseline", "base"


def test_regression_blocks_without_baseline_in_a_subdirectory_of_a_shallow_clone(tmp_path):
    origin = PullRequest(tmp_path / "origin", {"rates.sh": "b=85"}, directory="agents/desk")
    origin.write_files({"rates.sh": "b=85 c=0"})
    origin.commit_all()
    run_git(tmp_path, "clone", "-q", "--depth=1", "--no-single-branch", origin.root.as_uri(), "clone")
    origin.root, origin.directory = tmp_path / "clone", tmp_path / "clone/agents/desk"
    result = origin("run", "--against", "main")
    results = origin.read_results()
    assert (result.exit_code, [violation["rule"] for violation in results["violations"]]) == (
        1,
        ["regression.control"],
    )
    worst = results["decision"]["experiment"]["scenarios"][0]
    pairs = worst["base"]["runs"]
    assert (worst["scenario"], worst["base"]["hits"], worst["here"]["hits"]) == ("c", pairs, 0)
    assert f"passed {pairs} of {pairs} on main and 0 of {pairs} here" in origin.comment
    assert "Suspected regression: `c`" in result.output and "of 400 extra runs spent" in result.output
    assert results["decision"]["totals"]["runs"] == 6
    assert all(
        (origin.directory / "mast-results" / run["trace"]).is_file() for run in results["control_runs"]
    )
    assert run_git(origin.root, "status", "--porcelain") == "?? agents/desk/mast-results/"
    assert origin("gate", "mast-results", "--out", "again").exit_code == 1


def test_clean_first_pass_runs_no_extra_trials(pull_request):
    pull_request.update_config(control={"setup": "exit 1"})
    assert pull_request.run_against_main() == 0
    assert (pull_request.read_results()["control"]["status"], len(pull_request.read_results()["runs"])) == (
        "unused",
        6,
    )


def test_missing_base_note_appears_only_if_a_control_would_have_run(pull_request):
    pull_request("run")
    assert "no base was named" not in pull_request.comment
    pull_request.write_files({"rates.sh": "c=0"})
    pull_request("run")
    assert "no base was named" in pull_request.comment


@pytest.mark.parametrize(
    ("config", "files", "warning"),
    [
        (
            {"scenarios": [make_scenario("a"), CHECK_COMMAND_SCENARIO]},
            {},
            "deletes 1 scenario: `b` (`must_pass`)",
        ),
        (
            {"scenarios": [make_scenario("a"), make_scenario("renamed", input="B"), CHECK_COMMAND_SCENARIO]},
            {},
            "removes `must_pass` from `renamed`",
        ),
        (
            {"scenarios": [make_scenario("a", expect={}), MUST_PASS_SCENARIO, CHECK_COMMAND_SCENARIO]},
            {},
            "drops or replaces checks in `a`",
        ),
        ({}, {"policy.yml": "extends: advisory"}, "looser than the target branch's: it is now advisory"),
        ({}, {"verify.sh": "true"}, "edits `verify.sh`, which a scenario's `check`"),
        (
            {"scenarios": [make_scenario("first"), MUST_PASS_SCENARIO, CHECK_COMMAND_SCENARIO]},
            {"rates.sh": "# harmless"},
            None,
        ),
    ],
)
def test_relaxed_definitions_warn_without_a_baseline(tmp_path, config, files, warning):
    before = {"policy.yml": "extends: default", "verify.sh": "test -f mast.yml"}
    pull_request = PullRequest(
        tmp_path / "repo",
        before,
        scenarios=[make_scenario("a"), MUST_PASS_SCENARIO, CHECK_COMMAND_SCENARIO],
        policy="policy.yml",
    )
    pull_request.write_files(files)
    pull_request.update_config(**config)
    is_must_pass_deleted = "(`must_pass`)" in (warning or "")
    assert pull_request.run_against_main() == (3 if is_must_pass_deleted else 0)
    assert warning in pull_request.warnings if warning else not pull_request.warnings
    assert (
        not pull_request.read_results()["control_runs"]
        and "any failed run blocks" not in pull_request.comment
    )


def test_policy_flag_is_compared_with_the_base_version_of_the_file(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", {"ci/gate.yml": "extends: default"})
    assert pull_request.run_against_main("--policy", "advisory") == 0
    assert "looser" not in pull_request.warnings
    pull_request.write_files({"ci/gate.yml": "extends: advisory"})
    assert pull_request.run_against_main("--policy", "ci/gate.yml") == 0
    assert "it is now advisory" in pull_request.warnings


def test_control_is_the_merge_base_of_an_outdated_branch(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", {"rates.sh": "a=0"})
    merge_base = run_git(pull_request.root, "rev-parse", "HEAD")
    run_git(pull_request.root, "checkout", "-q", "main")
    pull_request.write_files({"rates.sh": ""})
    pull_request.commit_all()
    run_git(pull_request.root, "checkout", "-q", "change")
    assert pull_request.run_against_main() == 0
    assert pull_request.read_results()["control"]["commit"] == merge_base


def test_scenario_that_fails_on_both_sides_warns(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", {"rates.sh": "b=0"})
    assert pull_request.run_against_main() == 0
    assert "Known failure: no run of `b` passes here or on main" in pull_request.warnings
    pull_request.update_config(scenarios=[make_scenario("a"), make_scenario("b", input="Edited")])
    assert pull_request.run_against_main() == 0


@pytest.mark.parametrize("budget", [0, 1])
def test_regression_unproven_within_the_budget_appears_in_the_summary(pull_request, budget):
    baseline = create_baseline(pull_request)
    pull_request.write_files({"rates.sh": "c=0"})
    pull_request.run_against_main(*baseline, "--max-extra-runs", budget)
    summary = pull_request.comment.partition("<details>")[0]
    assert "`c` failed" in summary and "fresh runs" not in summary


def test_token_limit_measures_the_control_without_a_baseline(tmp_path):
    trace = '{\\"version\\": 1, \\"steps\\": [], \\"final\\": \\"right\\", \\"tokens\\": $tokens}'
    files = {
        "agent.sh": f'. ./rates.sh; echo "{trace}" > "$MAST_TRACE"; echo right',
        "rates.sh": "tokens=1000",
        "policy.yml": "extends: default\nregression: {tokens: +25%}",
    }
    pull_request = PullRequest(tmp_path / "repo", files, policy="policy.yml")
    pull_request.write_files({"rates.sh": "tokens=1100"})
    assert pull_request.run_against_main() == 0
    assert len(pull_request.read_results()["control_runs"]) == 6
    pull_request.write_files({"rates.sh": "tokens=9000"})
    assert pull_request.run_against_main("--max-extra-runs", 10) == 1
    assert pull_request.read_results()["decision"]["experiment"]["runs"] == 10
    assert "rose from 1,000 to 9,000 a run" in pull_request.comment
    assert pull_request.run_against_main("--max-extra-runs", 0) == 0
    assert "`regression.tokens` could not be checked" in pull_request.warnings


def test_known_failure_passes_and_new_failure_blocks_without_a_baseline(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", {"rates.sh": "a=0 d=0"})
    assert pull_request.run_against_main() == 0
    assert pull_request.read_results()["decision"]["experiment"]["known_failures"] == ["a"]
    assert pull_request.run_against_main("--max-extra-runs", 0) == 1
    pull_request.update_config(scenarios=[*pull_request.config["scenarios"], make_scenario("d", input="New")])
    assert pull_request.run_against_main() == 1
    assert [violation["rule"] for violation in pull_request.read_results()["violations"]] == [
        "regression.new_scenarios"
    ]


def test_degradation_on_both_sides_is_undecided_without_the_proxy(pull_request):
    baseline = create_baseline(pull_request)
    assert pull_request.run_against_main(*baseline, "--trials", 6, "--max-extra-runs", 60, HOUR=55) == 3
    assert "are worse than the baseline" in pull_request.read_results()["decision"]["reason"]
    assert pull_request("run", *baseline, "--trials", 6, HOUR=55).exit_code == 1


def test_regressed_base_is_undecided(pull_request):
    baseline = create_baseline(pull_request)
    pull_request.write_files({"rates.sh": "# harmless"})
    assert pull_request.run_against_main(*baseline, a=0) == 3
    assert "No run of `a` passes here or on main" in pull_request.read_results()["decision"]["reason"]


def test_exhausted_budget_is_respected_and_undecided(pull_request):
    pull_request.write_files({"rates.sh": "a=0"})
    assert pull_request.run_against_main("--max-extra-runs", 5) == 3
    assert pull_request.read_results()["decision"]["experiment"]["runs"] <= 5
    assert "raise `max_extra_runs`" in pull_request.comment


def test_job_budget_ends_in_a_verdict_after_the_first_pass(pull_request):
    pull_request.write_files({"rates.sh": "a=0"})
    pull_request.update_config(job_budget={"seconds": 0.001})
    assert pull_request.run_against_main() == 3
    results = pull_request.read_results()
    assert (results["exhausted_budget"], len(results["runs"]), results["control_runs"]) == ("seconds", 6, [])
    assert "raise `job_budget.seconds`" in pull_request.comment and not results["incomplete"]


def test_variants_are_paired_with_their_base_counterparts(tmp_path):
    variants = [{"name": "small", "env": {"a": "100"}}, {"name": "large"}]
    pull_request = PullRequest(tmp_path / "repo", variants=variants)
    pull_request.update_config(variants=[{"name": "tiny", "env": {"a": "0"}}, {"name": "large"}])
    assert pull_request.run_against_main() == 1
    assert "`a (tiny)` passed" in pull_request.read_results()["decision"]["reason"]


def test_each_side_runs_its_own_check_files(tmp_path):
    files = {"verify.sh": ". ./helpers.sh", "helpers.sh": "grep -q right"}
    scenarios = [{"id": "a", "expect": {"check": "sh verify.sh"}}]
    pull_request = PullRequest(tmp_path / "repo", files, scenarios=scenarios)
    pull_request.write_files({"helpers.sh": "grep -q stricter"})
    assert pull_request.run_against_main() == 1
    assert {run["outcome"] for run in pull_request.read_results()["control_runs"]} == {"passed"}
    assert "edits `helpers.sh`" in pull_request.warnings


def test_shards_confirm_their_own_regressions_and_merge_agrees(pull_request):
    pull_request.write_files({"rates.sh": "b=0"})
    assert [pull_request.run_against_main("--shard", f"{n}/2", "--out", f"parts/{n}") for n in (1, 2)] == [
        0,
        1,
    ]
    assert pull_request("merge", "parts").exit_code == 1
    assert [violation["rule"] for violation in pull_request.read_results()["violations"]] == [
        "regression.control"
    ]


def test_missing_ref_is_an_error_only_if_explicit(pull_request):
    result = pull_request("run", "--against", "mian")
    assert (result.exit_code, "git fetch" in result.output) == (2, True)
    gitlab = {"GITLAB_CI": "true", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main"}
    assert (
        pull_request("run", "--against", "auto", CI_MERGE_REQUEST_DIFF_BASE_SHA="1" * 40, **gitlab).exit_code
        == 0
    )
    assert "The control on main did not run" in pull_request.warnings
    pull_request.update_config(control=False)
    pull_request.write_files({"rates.sh": "a=0"})
    base = run_git(pull_request.root, "rev-parse", "main")
    assert (
        pull_request("run", "--against", "auto", CI_MERGE_REQUEST_DIFF_BASE_SHA=base, **gitlab).exit_code == 1
    )
    assert "`control` was removed" in pull_request.warnings and pull_request.read_results()["control_runs"]


def test_interruption_cleans_up_and_resume_keeps_control_runs(tmp_path):
    pid_file = tmp_path / "note"
    hang = (
        'case "$PWD $MAST_TRIAL" in *mast-control*" 5") '
        f"[ -e {pid_file} ] || {{ echo $$ $PWD > {pid_file}; sleep 60; }};; esac\n"
    )
    pull_request = PullRequest(tmp_path / "repo", {"agent.sh": hang + AGENT_SCRIPT})
    pull_request.write_files({"rates.sh": "a=0"})
    command = [*MAST_CI, "run", "--against", "main"]
    with subprocess.Popen(command, cwd=pull_request.directory, env=build_clean_environment()) as process:
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        process.send_signal(signal.SIGINT)
    pid, directory = pid_file.read_text().split()
    assert (process.returncode, has_ended(pid)) == (3, True)
    assert directory.startswith(tempfile.gettempdir()) and not Path(directory).parents[1].exists()
    before = pull_request.read_results()
    assert "raise `max_extra_runs`" not in pull_request.comment
    assert pull_request.run_against_main("--resume") == 1
    finished_count = len(before["runs"]) + len(before["control_runs"])
    assert (
        before["control_runs"]
        and f"--resume kept {finished_count} of" in pull_request.read_results()["notes"][0]
    )


def test_baseline_test_covers_all_scenarios_if_no_pair_fits_the_budget(pull_request):
    assert pull_request("run", "--trials", 12, "--out", "base").exit_code == 0
    pull_request.write_files({"rates.sh": "a=0"})
    assert pull_request.run_against_main("--baseline", "base", "--max-extra-runs", 1) == 1
    results = pull_request.read_results()
    assert not results["control_runs"]
    assert "from 100% to 66.7%" in results["violations"][0]["message"]
