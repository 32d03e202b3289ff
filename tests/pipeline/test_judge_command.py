import json

import pytest

from tests.support.command import mast_ci
from tests.support.model_server import ModelServer

CHAT = [{"role": "user", "content": "Say hello"}, {"role": "assistant", "content": "Hello."}]


@pytest.fixture
def project_directory(tmp_path):
    (tmp_path / "logs").mkdir()
    for name in "abc":
        (tmp_path / f"logs/{name}.json").write_text(json.dumps(CHAT))
    return tmp_path


def run_judge(project_directory, *arguments):
    process = mast_ci("judge", *arguments, cwd=project_directory)
    assert process.returncode != 2, process.stderr
    return process, json.loads((project_directory / "mast-results/results.json").read_text())


def test_outcomes_are_joined_and_missing_or_duplicate_trials_renumbered(project_directory):
    labels = [
        {"trace": "logs/a.json", "task_id": "t", "trial": 1, "passed": True},
        {"trace": "logs/b.json", "task_id": "t", "trial": 1, "passed": False},
        {"trace": "logs/absent.json", "task_id": "t", "trial": 2, "passed": False},
    ]
    (project_directory / "labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
    process, results = run_judge(project_directory, "logs", "--outcomes", "labels.jsonl")
    runs = [(run["scenario"], run["trial"], run["outcome"]) for run in results["runs"]]
    assert runs == [("c", 1, "unknown"), ("t", 1, "passed"), ("t", 2, "failed")]
    assert process.returncode == 1
    _, reproduced = run_judge(project_directory, *results["scenarios"][1]["reproduce"].split()[2:])
    assert len(reproduced["runs"]) == 2


def test_non_trace_files_and_output_directory_are_skipped(project_directory):
    (project_directory / "logs/README.md").write_text("Traces")
    (project_directory / "logs/LICENSE").write_text("Terms")
    run_judge(project_directory, ".")
    process, results = run_judge(project_directory, ".")
    assert (process.returncode, len(results["runs"])) == (0, 3)
    assert "Skipped 2 files" in process.stdout


@pytest.mark.parametrize("content", ["", "[]", json.dumps(CHAT)[:-9]])
def test_unreadable_trace_is_reported_without_affecting_others(project_directory, content):
    (project_directory / "logs/b.json").write_text(content)
    process, results = run_judge(project_directory, "logs")
    assert process.returncode == 3 and "logs/b.json" in process.stdout
    assert [run["outcome"] for run in results["runs"]] == ["unknown", "error", "unknown"]


def test_multi_trace_file_yields_one_run_per_trace(project_directory):
    (project_directory / "many.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n" * 3)
    _, results = run_judge(project_directory, "many.jsonl")
    assert len({run["trace"] for run in results["runs"]}) == 3


def test_no_traces_is_an_error(tmp_path):
    (tmp_path / "README.md").write_text("Nothing here")
    assert mast_ci("judge", ".", cwd=tmp_path).returncode == 2


def test_previous_traces_are_deleted_and_user_files_kept(project_directory):
    run_judge(project_directory, "logs")
    (project_directory / "mast-results/traces/mine.json").write_text("{}")
    run_judge(project_directory, "logs/a.json")
    assert len(list((project_directory / "mast-results/traces").iterdir())) == 2


@pytest.mark.parametrize("path", ["mast-results", "mast-results/traces"])
def test_judging_output_directory_is_rejected_without_data_loss(project_directory, path):
    run_judge(project_directory, "logs")
    original_files = {file: file.read_bytes() for file in project_directory.rglob("*.json")}
    process = mast_ci("judge", path, cwd=project_directory)
    assert process.returncode == 2 and "another --out" in process.stderr
    assert {file: file.read_bytes() for file in project_directory.rglob("*.json")} == original_files


def test_worker_processes_preserve_run_order_and_errors(tmp_path):
    (tmp_path / "logs").mkdir()
    for number in range(200):
        (tmp_path / f"logs/{number:04}.json").write_text("{" if number == 7 else json.dumps(CHAT))
    _, results = run_judge(tmp_path, "logs")
    assert [run["scenario"] for run in results["runs"]] == [f"{number:04}" for number in range(200)]
    assert [run["scenario"] for run in results["runs"] if run["outcome"] == "error"] == ["0007"]


def test_corpus_is_judged_with_rules_and_with_model(tmp_path, shared):
    corpus = (shared / "corpus/tau-airline-gpt4o", "--outcomes", shared / "corpus/labels.jsonl")
    _, rule_results = run_judge(tmp_path, *corpus)
    with ModelServer() as server:
        _, model_results = run_judge(
            tmp_path, *corpus, "--model", "any", "--base-url", server.url, "--scope", "all"
        )
    assert len(rule_results["runs"]) == 120 and all(run["assessed"] for run in rule_results["runs"])
    assert [run["model"]["status"] for run in model_results["runs"]] == ["read"] * 120
