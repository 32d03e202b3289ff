import json
from pathlib import Path

import pytest

from mast_ci.config.policy_file import load_policy, load_stored_policy
from mast_ci.errors import MastError
from mast_ci.results.job_results import Results
from tests.support.gating import DEFAULT_POLICY, make_results, run_gate


@pytest.fixture
def load_policy_text(tmp_path):
    def write_and_load(text):
        (tmp_path / "policy.yml").write_bytes(text.encode())
        return load_policy("policy.yml", tmp_path)

    return write_and_load


def test_policy_parsing_ignores_case_whitespace_and_bom(load_policy_text, tmp_path):
    messy = load_policy_text(
        "\ufeffExtends: DEFAULT\r\n\r\nlimits:\r\n  fm-3.3: {Max_Rate: 20 %}\r\nOn_Undecided: WARN\r\n"
    )
    assert messy.to_dict() == load_policy("Policy.YML", tmp_path).to_dict()
    clean = load_policy_text(
        "version: 1\nextends: default\nlimits: {FM-3.3: {max_rate: 0.2}}\non_undecided: warn"
    )
    assert messy.to_dict() == clean.to_dict()


def test_policy_without_extends_inherits_nothing(load_policy_text):
    assert run_gate(make_results(a="fm"), load_policy_text("min_pass_rate: 50%")).verdict == "pass"


def test_extends_merges_sections_appends_waivers_and_resets_nulls(load_policy_text, tmp_path):
    (tmp_path / "org").mkdir()
    (tmp_path / "org/root.yml").write_text("extends: strict\nspec: {rules: {a: note}, block_on: warning}")
    (tmp_path / "org/team.yml").write_text("extends: root.yml\nwaivers: {scenario: a, reason: Old}")
    policy = load_policy_text(
        "extends: org/team.yml\nlimits: {fc1: null, FM-1.3: {max: 2}}\nregression: ~\n"
        "without_baseline: {max_failed: null}\nwaivers: [{mode: FM-1.3, reason: New}]\n"
        "spec: {rules: {B: off}}"
    )
    assert list(policy.active_limits) == ["FM-3.3", "FM-1.3"]
    assert (policy.regression, policy.without_baseline.max_failed) == (None, None)
    assert list(policy.without_baseline.active_limits) == ["FM-3.3"]
    assert [waiver.reason for waiver in policy.waivers] == ["Old", "New"]
    assert (policy.spec.block_on, policy.spec.rules) == ("warning", {"a": "note", "b": "off"})
    stored = Results.from_runs([], policy=json.loads(json.dumps(policy.to_dict())))
    assert load_stored_policy(stored.policy, Path("results.json")).to_dict() == policy.to_dict()


def test_empty_section_keeps_inherited_values(load_policy_text):
    assert list(load_policy_text("extends: strict\nlimits:\n  # FC2: {max: 1}\nwaivers:\n").limits) == [
        "FM-3.3",
        "FC1",
    ]


@pytest.mark.parametrize(
    ("text", "exit_code"), [("extends: strict", 0), ("extends: strict\nlimits: {FM-3.3: {max: 0}}", 3)]
)
def test_stored_policy_preserves_if_assessed(load_policy_text, text, exit_code):
    minimal = {"version": 1, "runs": [{"scenario": "a", "trial": 1, "outcome": "passed"}]}
    results = Results.model_validate(minimal | {"policy": load_policy_text(text).to_dict()})
    assert run_gate(results, load_stored_policy(results.policy, Path("results.json"))).exit_code == exit_code


@pytest.mark.parametrize(
    ("text", "line", "expected_text"),
    [
        ("version: 1\nmin_pas_rate: 90%", 2, "Did you mean 'min_pass_rate'"),
        ("version: 1\nregresion: null", 2, "Did you mean 'regression'"),
        ("version: 2", 1, "Upgrade"),
        ("min_pass_rate: 90", 1, "Write 90%"),
        ("extends: default\nregression:", 2, "has no value"),
        ("limits:\n  FM-3.3: 0", 2, "{max: 0}"),
        ("limits:\n  FM-9.9: {max: 0}", 2, "not a failure mode"),
        ("limits:\n  FM-3.3: {max: 0}\n  fm3.3: {max: 9}", 3, "two limits"),
        ("waivers:\n  - scenario: a", 2, "reason' is missing"),
        ("waivers:\n  - reason: All", 2, "has no selector"),
        ("waivers:\n  - {scenario: a, reason: r, expires: 01/02/2027}", 2, "YYYY-MM-DD"),
        ("regression: {false_alarm: 0}", 1, "greater than 0"),
        ("version: 1\nextends: defualt", 2, "Did you mean 'default'"),
        ("version: 1\nextends: ./policy.yml", 2, "cycle"),
        ("# nothing", None, "contains no policy"),
    ],
)
def test_invalid_policy_error_names_the_line(load_policy_text, text, line, expected_text):
    with pytest.raises(MastError) as error:
        load_policy_text(text)
    assert expected_text in str(error.value)
    assert error.value.line == line


def test_stored_policy_defaults_to_the_preset_and_cannot_extend_a_file():
    assert (
        load_stored_policy(Results.from_runs([]).policy, Path("results.json")).to_dict()
        == DEFAULT_POLICY.to_dict()
    )
    with pytest.raises(MastError, match="only a preset"):
        load_stored_policy(
            Results.from_runs([], policy={"extends": "other.yml"}).policy, Path("results.json")
        )
