import runpy

import pytest

from mast_ci.evaluators.mode_coverage import get_mode_coverage
from mast_ci.evaluators.rules.registry import RULES
from mast_ci.taxonomy import MODES, parse_mode
from tests.support.command import ROOT, mast_ci


@pytest.mark.parametrize("words", [["fm-3.1"], ["Premature", "termination"]])
def test_explain_prints_mode_details(tmp_path, words):
    result = mast_ci("explain", *words, cwd=tmp_path)
    mode, output = MODES["FM-3.1"], " ".join(result.stdout.split())
    assert result.returncode == 0
    for part in (mode.definition, mode.border, mode.example, mode.fix, "stopped-early", "must_finish"):
        assert part in output


def test_explain_lists_all_modes_or_one_category(tmp_path):
    listing = mast_ci("explain", cwd=tmp_path).stdout
    assert all(mode.name in listing for mode in MODES.values())
    category = mast_ci("explain", "fc3", cwd=tmp_path).stdout
    assert [mode for mode in MODES if mode in category] == ["FM-3.1", "FM-3.2", "FM-3.3"]


@pytest.mark.parametrize(("name", "hint"), [("step repitition", "Step repetition"), ("X-TONE", "mast.yml")])
def test_unknown_mode_is_usage_error(tmp_path, name, hint):
    result = mast_ci("explain", name, cwd=tmp_path)
    assert result.returncode == 2
    assert hint in result.stderr


def test_eleven_modes_are_detectable_offline():
    assert sum(get_mode_coverage(mode).is_detectable_offline for mode in MODES) >= 11


def test_failure_modes_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/write_failure_modes.py"))
    assert script["PAGE_PATH"].read_text(encoding="utf-8") == script["render_page"](), (
        "run scripts/write_failure_modes.py"
    )


def test_every_rule_is_documented():
    page = (ROOT / "docs/rules.md").read_text(encoding="utf-8")
    assert [rule.id for rule in RULES if f"### `{rule.id}` ({rule.mode})" not in page] == []


@pytest.mark.parametrize(
    ("name", "exit_code", "words"),
    [
        ("spec.unbounded-loop", 0, ["A loop has no bound", "FM-1.5 Unaware"]),
        ("False-Success", 0, ["A rule for traces", "FM-3.3 Incorrect"]),
        ("without_baseline.limits.FM-3.3", 0, ["FM-3.3 Incorrect"]),
        ("regression.pass_rate", 2, ["docs/regressions.md"]),
        ("unbound-loop", 2, ["Did you mean 'unbounded-loop'"]),
    ],
)
def test_explain_accepts_ids_printed_in_reports(tmp_path, name, exit_code, words):
    result = mast_ci("explain", name, cwd=tmp_path)
    assert result.returncode == exit_code
    assert all(part in result.stdout + result.stderr for part in words)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("3.3 Weak Verification", "FM-3.2"),
        ("3.3 No or Incorrect Verification", "FM-3.2"),
        ("action-reasoning mismatch", "FM-2.6"),
        ("3.3", "FM-3.3"),
    ],
)
def test_names_from_the_mast_repository_are_accepted(name, expected):
    assert parse_mode(name) == expected
