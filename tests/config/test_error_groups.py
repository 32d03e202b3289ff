"""All the independent errors of a configuration are reported at once."""

import pytest

from mast_ci.config.loader import load_suite
from mast_ci.config.policy_file import load_policy
from mast_ci.errors import MAX_REPORTED_ERRORS, MastError
from tests.support.command import mast_ci

AGENT = "agent: {command: cat}\n"


def list_errors(directory, config):
    (directory / "mast.yml").write_text(config)
    with pytest.raises(MastError) as raised:
        load_suite(directory)
    return [(error.file.name, error.line, error.cause) for error in raised.value.errors]


def test_command_prints_each_error_with_its_line(tmp_path):
    (tmp_path / "mast.yml").write_text(
        "agnet:\n  comand: cat\n  jobs: []\ntrails: 3\njudge: {modle: auto}\n"
        "scenarios:\n  - id: a\n    inptu: x\n    expect:\n      output_contains:\n"
    )
    process = mast_ci("run", cwd=tmp_path)
    assert process.returncode == 2
    expected = {
        1: "'agent'?",
        2: "'command'?",
        3: "jobs",
        4: "'trials'?",
        5: "'model'?",
        8: "'input'?",
        10: "no value",
    }
    for line, (number, text) in zip(process.stderr.splitlines(), expected.items(), strict=True):
        assert line.startswith(f"error: mast.yml:{number}: ") and text in line


def test_errors_of_every_scenario_file_are_reported(tmp_path):
    (tmp_path / "a.yml").write_text("- {id: a, inptu: x, wieght: 2}\n- {id: b}\n- {id: b}\n")
    (tmp_path / "b.yml").write_text("- {id: c, must_pass: perhaps}\n")
    errors = list_errors(tmp_path, AGENT + "tools: {pay: deny}\nscenarios: [a.yml, none.yml, b.yml]\n")
    assert [error[:2] for error in errors] == [
        ("mast.yml", 2),
        ("mast.yml", 3),
        ("a.yml", 1),
        ("a.yml", 1),
        ("a.yml", 3),
        ("b.yml", 1),
    ]


@pytest.mark.parametrize(
    "config",
    [
        "agent: {program: cat}\nscenarios: [{id: a}]",
        AGENT + "scenarios: [{name: a}]",
        AGENT + "scenarios: [[]]",
    ],
)
def test_one_fault_is_one_error(tmp_path, config):
    assert len(list_errors(tmp_path, config)) == 1


def test_error_count_is_limited(tmp_path):
    scenarios = "".join(f"- {{id: s{number}, inptu: x}}\n" for number in range(100))
    assert len(list_errors(tmp_path, f"{AGENT}scenarios:\n{scenarios}")) == MAX_REPORTED_ERRORS


def test_policy_reports_both_typos(tmp_path):
    (tmp_path / "policy.yml").write_text("max_faild: 1\nadvisry: true\n")
    with pytest.raises(MastError) as raised:
        load_policy("policy.yml", tmp_path)
    assert [error.line for error in raised.value.errors] == [1, 2]
