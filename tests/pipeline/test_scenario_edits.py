"""Edits to scenarios, in real repositories: each side's own version, and evidence that an edit loses."""

import pytest

from tests.support.pull_request import PullRequest, make_scenario, run_git

REFUND_DEFINITION = "- {id: refund, input: Refund it, expect: {output_contains: right}}\n"
WAIVER_POLICY = "extends: default\nwaivers: [{scenario: refund, reason: Retired.}]"


def list_undecided_rules(pull_request):
    checks = pull_request.read_results()["decision"]["checks"]
    return [check["rule"] for check in checks if check["status"] == "undecided"]


def create_split_suite(root):
    files = {
        "scenarios/refund.yml": REFUND_DEFINITION,
        "scenarios/a.yml": "id: a",
        "policy.yml": "extends: default",
    }
    return PullRequest(root, files, scenarios=["scenarios/*.yml"], trials=1, policy="policy.yml")


def test_control_runs_the_base_version_of_a_renamed_and_reworded_expectation(tmp_path):
    files = {"agent.sh": '[ "$MAST_SCENARIO" = old ] && echo right'}
    pull_request = PullRequest(tmp_path, files, scenarios=[make_scenario("old")])
    pull_request.update_config(scenarios=[make_scenario("new", expect={"output_contains": "correct"})])
    assert pull_request.run_against_main() == 1
    results = pull_request.read_results()
    assert {(run["scenario"], run["outcome"]) for run in results["control_runs"]} == {("new", "passed")}
    assert results["control"]["only_scenarios_changed"] and not results["control"].get("new_scenarios")


@pytest.mark.parametrize(
    ("name", "is_scenario_only"), [("fixtures/orders.csv", True), ("prompts/a.txt", False)]
)
def test_file_that_before_names_belongs_to_the_scenario_unless_the_agent_uses_it(
    tmp_path, name, is_scenario_only
):
    agent = {"command": "sh agent.sh", "before": 'cp -r fixtures prompts "$MAST_WORKDIR"'}
    files = {"agent.sh": "cat prompts/*", "prompts/a.txt": "right", "fixtures/orders.csv": ""}
    pull_request = PullRequest(tmp_path, files, agent=agent, trials=1)
    pull_request.write_files({name: "right again"})
    assert pull_request.run_against_main() == 0
    control = pull_request.read_results()["control"]
    assert (control["edited_checks"], control["only_scenarios_changed"]) == ([name], is_scenario_only)
    assert name in pull_request.warnings


@pytest.mark.parametrize(
    ("destination", "flags"),
    [
        ("scenarios/billing/refund.yml", ["--against", "main"]),
        ("scenarios/refund.yml.off", ["--against", "main"]),
        ("scenarios/billing/refund.yml", ["--baseline", "../base"]),
    ],
)
def test_unloaded_definition_is_undecided_until_waived(tmp_path, destination, flags):
    pull_request = create_split_suite(tmp_path / "repo")
    if "--baseline" in flags:
        pull_request("run", "--out", "../base")
    (pull_request.root / "scenarios/billing").mkdir()
    run_git(pull_request.root, "mv", "scenarios/refund.yml", destination)
    assert pull_request("run", *flags).exit_code == 3
    assert pull_request.read_results()["unloaded_scenarios"] == {"refund": destination}
    pull_request.write_files({"policy.yml": WAIVER_POLICY})
    assert pull_request("run", *flags).exit_code == 0


def test_narrowed_glob_loses_a_scenario_but_deletion_and_selection_do_not(tmp_path):
    pull_request = create_split_suite(tmp_path)
    assert pull_request.run_against_main("--scenario", "a") == 0
    pull_request.update_config(scenarios=["scenarios/a.yml"])
    assert (pull_request.run_against_main(), list_undecided_rules(pull_request)) == (3, ["evidence.unloaded"])
    (tmp_path / "scenarios/refund.yml").unlink()
    assert pull_request.run_against_main() == 0
    assert "deletes 1 scenario" in pull_request.warnings


@pytest.mark.parametrize(
    ("before", "after", "exit_code"),
    [
        ("grep -q right", "grep -q right\necho done", 3),
        ("grep -q right", "grep -qi right", 0),
        ("! grep -q wrong", "! grep -qi wrong", 0),
    ],
)
def test_edited_check_must_still_reject_an_agent_that_does_nothing(tmp_path, before, after, exit_code):
    scenarios = [{"id": "a", "expect": {"check": "sh verify.sh"}}]
    pull_request = PullRequest(tmp_path, {"verify.sh": before}, scenarios=scenarios, trials=1)
    pull_request.write_files({"verify.sh": after})
    assert pull_request.run_against_main() == exit_code
    assert list_undecided_rules(pull_request) == ["evidence.checks"] * bool(exit_code)


def test_workspace_that_already_contains_the_solution_is_undecided(tmp_path):
    scenarios = [{"id": "a", "workspace": "shop", "expect": {"check": "grep -q fixed cart.txt"}}]
    agent = {"command": "echo fixed > cart.txt"}
    pull_request = PullRequest(
        tmp_path, {"shop/cart.txt": "broken"}, agent=agent, scenarios=scenarios, trials=1
    )
    pull_request.write_files({"shop/cart.txt": "fixed"})
    assert (pull_request.run_against_main(), list_undecided_rules(pull_request)) == (3, ["evidence.checks"])
    assert "edits `shop/cart.txt`" in pull_request.warnings
