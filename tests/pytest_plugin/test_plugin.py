import json
import subprocess
import sys

import pytest

from tests.support.command import build_clean_environment

PASSING_TESTS = """
import pytest

def refund(result, answer):
    call = {"id": "1", "type": "function", "function": {"name": "issue_refund", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Refund my order"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
        {"role": "assistant", "content": answer},
    ]

def test_ordinary():
    assert 1 + 1 == 2

@pytest.mark.mast(id="refund", contract={"must_call": "issue_refund"})
@pytest.mark.parametrize("card", ["visa", "amex"])
def test_refund(mast, card):
    mast.record(refund("ok", f"The refund to {card} was issued."))
"""
FALSE_CLAIM_TEST = """
@pytest.mark.mast(trials=1)
def test_false_claim(mast):
    mast.record(refund("Error: gateway timeout", "The refund was issued successfully."))
"""
FAILING_TEST = """
@pytest.mark.mast(id="known", trials=1)
def test_fails():
    assert "receipt" in "no paper"
"""


def run_pytest(directory, source, *arguments):
    (directory / "test_agent.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *arguments]
    # With the default base directory, xdist would delete the files of earlier sessions, which is slow.
    command.append(f"--basetemp={directory}-temp")
    process = subprocess.run(
        command, cwd=directory, env=build_clean_environment(), capture_output=True, text=True
    )
    file = directory / "mast-results/results.json"
    return process, json.loads(file.read_text()) if file.exists() else None


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_marked_tests_become_scenarios_and_false_success_claim_blocks(tmp_path, workers):
    process, results = run_pytest(tmp_path, PASSING_TESTS + FALSE_CLAIM_TEST, *workers)
    assert process.returncode == 1 and "FM-3.3" in process.stdout, process.stdout
    assert [(run["scenario"], run["trial"]) for run in results["runs"]] == [
        *((f"refund[{card}]", trial) for card in ("amex", "visa") for trial in (1, 2, 3)),
        ("test_agent.py::test_false_claim", 1),
    ]
    assert results["runs"][0]["contracted"] == ["FM-1.1"]
    assert (results["scenarios"][0]["file"], results["scenarios"][0]["line"]) == ("test_agent.py", 16)
    assert "pytest test_agent.py::test_false_claim" in (tmp_path / "mast-results/comment.md").read_text()


def test_policy_waives_marked_tests_but_not_unmarked_failures(tmp_path):
    (tmp_path / "mast.yml").write_text("policy: policy.yml\ntrials: 1\n")
    (tmp_path / "policy.yml").write_text("extends: default\nwaivers: [{scenario: known, reason: Old bug}]\n")
    process, results = run_pytest(tmp_path, PASSING_TESTS + FAILING_TEST)
    assert (process.returncode, results["verdict"], len(results["runs"])) == (0, "pass", 3), process.stdout
    assert "receipt" in results["runs"][0]["problem"]
    assert (
        run_pytest(tmp_path, PASSING_TESTS + FAILING_TEST + "def test_other(): assert False")[0].returncode
        == 1
    )


def test_skip_fixture_error_and_provider_outage_are_undecided(tmp_path):
    source = """
import pytest
pytestmark = pytest.mark.mast(trials=1)
class RateLimitError(Exception): ...
@pytest.fixture
def database(): raise OSError("no database")
def test_set_up(database): ...
def test_outage(): raise RateLimitError("slow down")
@pytest.mark.skip(reason="no key")
def test_skipped(): ...
"""
    process, results = run_pytest(tmp_path, source)
    assert process.returncode == 3, process.stdout
    assert [run["outcome"] for run in results["runs"]] == ["error"] * 3


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_failed_subtest_fails_run(tmp_path, workers):
    source = """
import pytest, unittest
pytestmark = pytest.mark.mast(trials=1)
def test_a(subtests):
    for word in ("wrong", "right"):
        with subtests.test(word):
            assert word == "right"
def test_b(subtests):
    with subtests.test("fine"): ...
class TestOld(unittest.TestCase):
    def test_c(self):
        for word in ("wrong", "right"):
            with self.subTest(word):
                self.assertEqual(word, "right")
"""
    process, results = run_pytest(tmp_path, source, *workers)
    assert process.returncode == 1, process.stdout
    assert [run["outcome"] for run in results["runs"]] == ["failed", "failed", "passed"]
    assert all("wrong" in run["problem"] for run in results["runs"][:2])


def test_teardown_failure_and_replaced_trace_are_undecided(tmp_path):
    source = """
@pytest.fixture
def ledger():
    yield
    assert not "balanced"
@pytest.mark.mast(id="a")
def test_teardown(mast, ledger):
    mast.record(refund("ok", "The refund was issued."))
@pytest.mark.mast(id="b")
def test_two_runs(mast):
    mast.record(refund("Error: gateway timeout", "The refund was issued."))
    mast.record(refund("ok", "The refund was issued."))
@pytest.mark.mast(id="c")
def test_a_growing_conversation(mast):
    for length in (1, 2, 4):
        mast.record(refund("ok", "The refund was issued.")[:length])
"""
    process, results = run_pytest(tmp_path, PASSING_TESTS + source, "--mast-trials", "1")
    teardown, replaced, extended = results["runs"][:3]
    assert (process.returncode, results["verdict"], extended["outcome"]) == (3, "undecided", "passed")
    assert "teardown failed" in teardown["problem"] and "replaced another run" in replaced["problem"]


def test_unittest_method_records_trace_through_environment_variable(tmp_path):
    source = """
import json, os, pathlib, unittest
@pytest.mark.mast
class TestOld(unittest.TestCase):
    def test_false_claim(self):
        messages = refund("Error: gateway timeout", "The refund was issued.")
        pathlib.Path(os.environ["MAST_TRACE"]).write_text(json.dumps(messages))
"""
    process, _ = run_pytest(tmp_path, PASSING_TESTS + source, "-k", "TestOld")
    assert process.returncode == 1 and "1 passed" in process.stdout and "claims success" in process.stdout


def test_unknown_marker_key_is_rejected(tmp_path):
    process, _ = run_pytest(tmp_path, "import pytest\n@pytest.mark.mast(must_pas=True)\ndef test_it(): ...")
    assert process.returncode == 2 and "Did you mean 'must_pass'?" in process.stdout


@pytest.mark.parametrize(
    ("test", "status"),
    [("def test_it():", 2), ("class TestOld(unittest.TestCase):\n def test_it(self):", 3)],
)
def test_marked_test_does_not_run_when_tools_are_stubbed(tmp_path, test, status):
    (tmp_path / "mast.yml").write_text("tools:\n  look: {effect: read}\n  pay: {returns: Paid}")
    process, _ = run_pytest(tmp_path, f"import pytest, unittest\n@pytest.mark.mast\n{test} open('paid', 'w')")
    assert process.returncode == status and not (tmp_path / "paid").exists(), process.stdout
    assert "mast.yml:3: tools.pay is stubbed or denied" in process.stdout


def test_session_without_marked_tests_loads_only_plugin(tmp_path):
    source = """
import sys
def test_light():
    loaded = {name for name in sys.modules if name.startswith(("mast_ci.", "pydantic"))}
    assert loaded == {"mast_ci.pytest_plugin"}
"""
    process, results = run_pytest(tmp_path, source)
    assert (process.returncode, results) == (0, None), process.stdout
