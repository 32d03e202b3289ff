"""Comparison with the baseline when a pull request changes the suite."""

import json

import pytest

from tests.support.refund_suite import make_scenario, make_scenarios

TWO_OF_THREE = r"s[1-9]\.[23]"


def remove_attempt_fields(project):
    """Rewrite the baseline in the oldest format, which has no attempt fields."""
    results = project.read_results("base")
    for record in (*results["runs"], *results["scenarios"]):
        for key in ("ending", "ending_cause", "check", "retries", "offered", "setup"):
            record.pop(key, None)
    (project.directory / "base/results.json").write_text(json.dumps(results))


@pytest.mark.parametrize("is_legacy_baseline", [False, True])
def test_edited_inputs_do_not_hide_regression(project, is_legacy_baseline):
    project.run_baseline(make_scenarios(6))
    if is_legacy_baseline:
        remove_attempt_fields(project)
    edited = [definition | {"input": definition["input"] + "."} for definition in make_scenarios(6)]
    assert project.run_candidate(edited, env={"WRONG": TWO_OF_THREE}) == 1
    assert project.violated_rules == ["regression.pass_rate"] and len(project.comparison["changed"]) == 6
    assert "Edited" in project.comment


def test_renamed_scenario_with_new_contract_keeps_known_failure(project):
    project.run_baseline(
        make_scenarios(3, expect={"output_contains": "issued", "check": "true"}), env={"WRONG": "s2"}
    )
    renamed = make_scenarios(3, expect={"output_contains": "issued", "check": "true"})
    renamed[2]["id"] = "s2-split"
    assert project.run_candidate(renamed, env={"WRONG": "s2"}, contract={"never_call": "drop_*"}) == 0
    comparison = project.comparison
    assert (comparison["renamed"], comparison["changed"], comparison["added"]) == ({"s2": "s2-split"}, [], [])
    assert project("gate", "mast-results", "--baseline", "base").returncode == 0


def test_relaxed_expectation_regrades_baseline(project):
    project.run_baseline(make_scenarios(2), env={"WRONG": "s1"})
    assert project.run_candidate(make_scenarios(2, expect={"output_matches": "."}), env={"WRONG": "s1"}) == 0
    assert project.comparison["before"] == {"hits": 6, "runs": 6}


def test_stricter_expectation_counts_as_edit(project):
    project.run_baseline(make_scenarios(2))
    assert (
        project.run_candidate([make_scenario(0), make_scenario(1, expect={"output_contains": "receipt"})])
        == 1
    )
    assert project.violated_rules == ["regression.scenarios"] and project.comparison["changed"] == ["s1"]
    assert project.comparison["before"] == {"hits": 6, "runs": 6}


def test_contract_on_redacted_value_counts_as_edit(project):
    project.run_baseline(make_scenarios(1))
    call = {"tool": "issue_refund", "arguments": {"password": "another-secret"}}
    assert project.run_candidate(make_scenarios(1, contract={"never_call": call})) == 0
    assert project.comparison["changed"] == ["s0"]


def test_renamed_variants_keep_their_baselines(project):
    def make_variants(first, second):
        return [{"name": first, "env": {"WRONG": "."}}, {"name": second, "env": {"WRONG": ""}}]

    project.run_baseline(make_scenarios(2), variants=make_variants("small", "large"))
    assert project.run_candidate(make_scenarios(2), variants=make_variants("mini", "big")[::-1]) == 0
    assert project.comparison["renamed"] == {"variant small": "mini", "variant large": "big"}


@pytest.mark.parametrize(
    ("baseline", "rule"), [(1, "without_baseline.max_failed"), (4, "regression.new_scenarios")]
)
def test_partial_baseline_does_not_hide_regression(project, baseline, rule):
    project.run_baseline(make_scenarios(10), "--scenario", f"s[0-{baseline - 1}]")
    assert project.run_candidate(make_scenarios(10), env={"WRONG": r"s[4-9]\.[23]"}) == 1
    assert project.violated_rules == [rule]


@pytest.mark.parametrize(
    ("env", "exit_code", "extra"),
    [({"LIE": "s10"}, 1, 7), ({"WRONG": "s10"}, 1, 7), ({"WRONG": r"s10\.1"}, 0, 1)],
)
def test_new_scenario_blocks_only_after_eight_trials(project, env, exit_code, extra):
    project.run_baseline(make_scenarios(10), trials=1)
    assert project.run_candidate(make_scenarios(11), env=env, trials=1) == exit_code
    assert project.read_results()["decision"]["totals"]["extra"] == extra


def test_comment_lists_all_coverage_reductions(project):
    contract_settings = {"contract": {"never_call": "close_account"}}
    project.run_baseline(
        [
            make_scenario(0, **contract_settings),
            make_scenario(1, must_pass=True),
            make_scenario(2, must_pass=True),
            make_scenario(3),
        ]
    )
    suite = [make_scenario(0, **contract_settings), make_scenario(1, id="one"), make_scenario(3, expect={})]
    assert project.run_candidate(suite, env={"SPARE": "end_membership"}) == 3
    for expected_text in (
        "deletes 1 scenario: `s2`",
        "`must_pass` from `one`",
        "names `close_account`",
        "replaces checks in `s3`",
    ):
        assert expected_text in project.comment


def test_merge_reports_scenarios_that_did_not_run(project):
    project.run_baseline(make_scenarios(3), trials=1)
    project.write_config(make_scenarios(3), trials=1, contract={"max_steps": 9})
    for name in ("s0", "s1"):
        project("run", "--scenario", name, "--baseline", "base", "--out", f"parts/{name}")
    assert project("merge", "parts", "--baseline", "base").returncode == 0
    assert "Nothing checked `s2`" in project.comment and project.comparison["changed"] == []
    project("run", "--scenario", "s2", "--out", "parts/s2")
    project("merge", "parts")
    assert "Nothing checked" not in project.comment and not project.read_results()["partial"]


@pytest.mark.parametrize(
    ("limit", "exit_code"), [("max: 0", 3), ("max: 3", 0), ("max: 0, if_assessed: true", 0)]
)
def test_limit_is_undecided_when_untraced_runs_could_violate_it(project, limit, exit_code):
    (project.directory / "policy.yml").write_text(f"limits: {{FM-3.3: {{{limit}}}}}")
    project.write_config(make_scenarios(2), policy="policy.yml")
    assert project("run", SILENT="s1").returncode == exit_code


def test_replaced_assertion_and_deleted_variant_are_reported(project):
    contract_settings = {"contract": {"never_call": "drop_db"}, "trials": 1}
    project.run_baseline(
        make_scenarios(1), variants=[{"name": "small"}, {"name": "big"}], **contract_settings
    )
    replaced = make_scenarios(1, contract={"never_call": "reboot"})
    assert project.run_candidate(replaced, variants=[{"name": "big"}], **contract_settings) == 0
    assert "never call drop_db" in project.comment and "1 variant: `small`" in project.comment


def test_unresolved_regression_in_shard_makes_merge_undecided(project):
    project.run_baseline(make_scenarios(4))
    project("run", "--scenario", "s[012]", "--out", "parts/a")
    project("run", "--scenario", "s3", "--out", "parts/b", WRONG="s3")
    assert project("merge", "parts", "--baseline", "base").returncode == 3


def test_judge_reports_missing_traces_and_missing_outcomes(project):
    project.run_baseline(make_scenarios(2), trials=1)
    project.write_config([make_scenario(0), make_scenario(1, id="other")])
    project("judge", "base/traces", "--config", "mast.yml", "--baseline", "base")
    assert "Nothing checked `other`" in project.comment and "outcomes for `s1`" in project.comment
