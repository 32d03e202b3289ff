import json
from pathlib import Path

import pytest

from mast_ci.config.expectations import ExpectSettings
from mast_ci.evaluators.expectations import find_unmet_expectations
from tests.support.project import PYTHON, Project

NODE_MISSING_MODULE_ERROR = (
    "Error: Cannot find module 'x'\nRequire stack:\n- /a.js\n    at load {\n}\nNode.js v22"
)


def test_agent_receives_input_variables_and_a_fresh_workdir(tmp_path):
    script = """
        work = os.environ["MAST_WORKDIR"]
        seen = [sys.stdin.read(), sys.argv[1], scenario, trial, work, os.listdir(work), os.getcwd()]
        note(json.dumps(seen))
        open(work + "/litter", "w").close()
    """
    scenarios = [{"id": "one", "input": "$(touch hacked) é"}]
    command = [*PYTHON, "agent.py", "{input}"]
    project = Project(tmp_path / "p", script, scenarios, {"command": command}, trials=2)
    assert project("run", "../p/mast.yml").returncode == 0
    first, second = map(json.loads, project.notes)
    assert first[:4] == ["$(touch hacked) é", "$(touch hacked) é", "one", 1]
    assert second[3] == 2
    assert first[4] != second[4] and second[5] == [] and not Path(first[4]).exists()
    assert first[6] == str(project.directory)
    assert not (project.directory / "hacked").exists()


def test_each_expectation_kind_can_pass_and_fail(tmp_path):
    expectations = {
        "output_contains": (["total", "7"], "Total"),
        "output_excludes": ("sorry", "total"),
        "output_equals": ('{"total": 7}', "7"),
        "output_matches": (r"\d+", r"^\d+$"),
        "output_schema": ({"required": ["total"]}, {"properties": {"total": {"maximum": 5}}}),
        "check": ("grep -q total", "echo the ledger is empty >&2; exit 1"),
    }
    scenarios = [
        {"id": f"{key} {outcome}", "expect": {key: value}}
        for key, values in expectations.items()
        for outcome, value in zip(("passed", "failed"), values, strict=True)
    ]
    runs = Project(tmp_path, "print('{\"total\": 7}')", scenarios).run_trials()
    assert [run["outcome"] for run in runs] == ["passed", "failed"] * len(expectations)
    assert "other letter case" in runs[1]["problem"] and '{"total": 7}' in runs[1]["problem"]
    assert "the ledger is empty" in runs[-1]["problem"]


def test_trace_final_answer_takes_precedence_over_stdout(tmp_path):
    scenarios = [{"id": "one", "expect": {"output_equals": "Refunded."}}]
    (run,) = Project(tmp_path, "print('debug'); refund(False, 'Refunded.')", scenarios).run_trials()
    assert run["outcome"] == "passed" and "FM-3.3" in run["assessed"]


def test_report_notes_a_missing_trace(tmp_path):
    project = Project(tmp_path, "print('hello')")
    (run,) = project.run_trials()
    assert not {"FM-1.3", "FM-3.3"} & set(run["assessed"])
    assert "wrote no trace" in (tmp_path / "mast-results/comment.md").read_text()


def test_before_runs_ahead_of_every_trial_and_its_failure_is_an_error(tmp_path):
    before = 'echo reset >> notes; test "$MAST_TRIAL" != 2'
    project = Project(tmp_path, "note('agent')", agent={"before": before}, trials=3)
    assert [run["outcome"] for run in project.run_trials()] == ["passed", "error", "passed"]
    assert project.notes == ["reset", "agent", "reset", "reset", "agent"]
    assert project.read_results()["verdict"] == "undecided"


@pytest.mark.parametrize(
    ("script", "outcome", "attempts", "expected_text"),
    [
        ("raise KeyError('order')", "failed", 1, "KeyError: 'order'"),
        ("print('RateLimitError, retrying', file=sys.stderr); 1 / 0", "failed", 1, "ZeroDivisionError"),
        ("sys.exit(75)", "error", 3, "exited with 75"),
        ("sys.exit('openai.RateLimitError: Error code: 429')", "error", 3, "provider was unavailable"),
        ("sys.exit('openai.InternalServerError: Error code: 500')", "error", 3, "provider was unavailable"),
        ("sys.exit('HTTP Error 500: malformed order id')", "failed", 1, "malformed order id"),
        ("sys.exit('orders.ServiceUnavailableError: status 503')", "failed", 1, "status 503"),
        ("sys.exit('openai.AuthenticationError: Error code: 401')", "error", 1, "rejected its API key"),
        ("os.environ['DESK_API_KEY']", "error", 1, "has no API key"),
        ("sys.exit('UserError: Set the `DESK_API_KEY` variable')", "error", 1, "has no API key"),
        ("sys.exit('DESK_API_KEY is not set')", "error", 1, "has no API key"),
        (f"sys.exit({NODE_MISSING_MODULE_ERROR!r})", "error", 1, "Cannot find module"),
        ("import absent_library", "error", 1, "install what it needs"),
        ("open(os.environ['MAST_TRACE'], 'w').write('[{\"role\": \"us')", "error", 1, "$MAST_TRACE"),
        ("open(os.environ['MAST_TRACE'], 'w').write('[{\"ro'); sys.exit(1)", "failed", 1, "exited with 1"),
        ("os.mkfifo(os.environ['MAST_TRACE'])", "error", 1, "not a regular file"),
    ],
)
def test_agent_crashes_fail_and_infrastructure_problems_are_errors(
    tmp_path, script, outcome, attempts, expected_text
):
    project = Project(tmp_path, f"note('ran')\n{script}")
    (run,) = project.run_trials()
    assert (run["outcome"], len(project.notes)) == (outcome, attempts)
    assert expected_text in run["problem"]
    assert run["findings"] == []


def test_transient_error_is_retried_and_passes(tmp_path):
    project = Project(tmp_path, "first = not os.path.exists('notes'); note('ran'); sys.exit(75 * first)")
    assert [run["outcome"] for run in project.run_trials()] == ["passed"]


@pytest.mark.parametrize("command", ["no-such-agent --help", ["no-such-agent"]])
def test_missing_dependency_in_container_suggests_setup_and_host_runner(tmp_path, command):
    (run,) = Project(tmp_path, "", agent={"command": command}).run_trials(MAST_CI_CONTAINER=1)
    assert run["outcome"] == "error"
    assert "`setup`" in run["problem"] and "`runner: host`" in run["problem"]


def test_hint_is_stored_separately_and_ends_the_problem(tmp_path):
    (run,) = Project(tmp_path, "import absent_library").run_trials()
    assert "install" in run["hint"] and run["problem"].endswith(f". {run['hint']}")


def test_unrunnable_check_is_an_error(tmp_path):
    (run,) = Project(
        tmp_path, "print('hi')", [{"id": "one", "expect": {"check": "./absent.sh"}}]
    ).run_trials()
    assert run["outcome"] == "error"


def test_jobs_run_trials_concurrently(tmp_path):
    script = """
        note(trial)
        while len(open("notes").readlines()) < 3:
            time.sleep(0.01)
    """
    runs = Project(tmp_path, script, trials=3, agent={"timeout": 30}).run_trials("--jobs", 3)
    assert [(run["trial"], run["outcome"]) for run in runs] == [(1, "passed"), (2, "passed"), (3, "passed")]


def test_selection_by_id_glob_and_tag(tmp_path):
    scenarios = [{"id": "pay-1"}, {"id": "pay-2"}, {"id": "mail", "tags": ["Smoke"]}, {"id": "other"}]
    project = Project(tmp_path, "print('ok')", scenarios)
    runs = project.run_trials("--scenario", "pay-*", "--tag", "smoke")
    assert [run["scenario"] for run in runs] == ["pay-1", "pay-2", "mail"]
    assert project.read_results()["partial"]
    misspelt = project("run", "--scenario", "mial")
    assert misspelt.returncode == 2 and "Did you mean 'mail'?" in misspelt.stderr


def test_every_scenario_runs_under_every_variant(tmp_path):
    variants = [{"name": "small", "env": {"SIZE": 1}}, {"name": "other", "command": "echo size 2"}]
    scenarios = [{"id": "one", "expect": {"output_equals": "size 2"}}]
    project = Project(tmp_path, "print('size', os.environ['SIZE'])", scenarios, variants=variants)
    assert "Variant small: 1 run, 0 passed, 1 failed" in project("run").stdout
    runs = project.read_results()["runs"]
    assert {run["variant"]: run["outcome"] for run in runs} == {"small": "failed", "other": "passed"}
    assert len({run["trace"] for run in runs}) == 2


def test_a_required_variable_that_is_missing_is_undecided_before_anything_runs(tmp_path):
    project = Project(tmp_path, "note('ran')", agent={"requires": ["PROVIDER_KEY"]})
    finished = project("run", PROVIDER_KEY="")
    assert finished.returncode == 3 and "PROVIDER_KEY" in finished.stdout
    assert project.notes == []
    assert project("run", PROVIDER_KEY="set").returncode == 0


@pytest.mark.parametrize(("expected", "output"), [("Caf\u00e9", "Cafe\u0301"), ("Cafe\u0301", "Caf\u00e9")])
def test_expectations_ignore_unicode_normalization_form(expected, output):
    assert not list(
        find_unmet_expectations(ExpectSettings(output_contains=expected, output_equals=expected), output)
    )
    assert list(find_unmet_expectations(ExpectSettings(output_excludes=expected), output))
