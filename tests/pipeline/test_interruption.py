import signal
import subprocess

import psutil
import pytest

from tests.support.command import MAST_CI, build_clean_environment
from tests.support.model_server import ModelServer
from tests.support.project import Project, has_ended, wait_until

THIRD_TRIAL_HANGS_SCRIPT = """
    note(f"{trial} {os.getpid()}")
    if trial == 3 and len(open("notes").readlines()) == 3:
        time.sleep(600)
    refund(False, f"Answer {trial}")
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_resume_repeats_no_finished_run_or_judge_request(tmp_path, signal_number):
    project = Project(tmp_path, THIRD_TRIAL_HANGS_SCRIPT, trials=4, judge={"scope": "all"})
    with ModelServer() as server:
        arguments = ["run", "--model", "any", "--base-url", server.url]
        with subprocess.Popen([*MAST_CI, *arguments], cwd=tmp_path, env=build_clean_environment()) as job:
            glob_cache = (tmp_path / ".mast-cache").rglob
            wait_until(lambda: len(project.notes) == 3 and len(list(glob_cache("*.json"))) == 2)
            job.send_signal(signal_number)
            job.wait(60)
        hung_pid = project.notes[2].split()[1]
        if signal_number == signal.SIGKILL:
            assert not (tmp_path / "mast-results/results.json").exists()
        else:
            assert job.returncode == 3 and has_ended(hung_pid)
            assert [run["trial"] for run in project.read_results()["runs"]] == [1, 2]
        assert project(*arguments, "--resume").returncode == 0
    assert [line[0] for line in project.notes] == list("12334")
    assert len(server.requests) == len(project.read_results()["runs"]) == 4
    assert has_ended(hung_pid)


def test_resume_tolerates_truncated_journal_and_reruns_edited_scenario(tmp_path):
    Project(tmp_path, "note(scenario)", [{"id": "same"}, {"id": "edited"}])("run")
    with (tmp_path / "mast-results/.journal.jsonl").open("a") as journal:
        journal.write('\n{"version": 1, "key": "cut sh')
    project = Project(tmp_path, "note(scenario)", [{"id": "same"}, {"id": "edited", "input": "new"}])
    for resumed_count in (1, 2):
        process = project("run", "--resume")
        assert process.returncode == 0 and f"kept {resumed_count} of 2 runs" in process.stdout
    assert project.notes == ["same", "edited", "edited"]


def test_full_disk_reports_error_and_leaves_no_stale_or_partial_files(tmp_path):
    project = Project(tmp_path, "", agent={"command": "seq 1 20000"})
    assert project("run").returncode == 0
    size_limited_command = ["sh", "-c", 'ulimit -f 16; exec "$@"', "sh", *MAST_CI, "run"]
    process = subprocess.run(
        size_limited_command, cwd=tmp_path, env=build_clean_environment(), capture_output=True, text=True
    )
    assert process.returncode == 2 and "cannot be written" in process.stderr
    assert [file.name for file in (tmp_path / "mast-results").rglob("*") if file.is_file()] == [
        ".journal.jsonl"
    ]


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="no worker processes start on a single core")
def test_workers_exit_when_judge_process_is_killed(tmp_path):
    for number in range(3000):
        (tmp_path / f"{number}.json").write_text('[{"role": "assistant", "content": "Hello."}]')
    with subprocess.Popen([*MAST_CI, "judge", "."], cwd=tmp_path, env=build_clean_environment()) as job:
        wait_until(lambda: any(tmp_path.glob("mast-results/traces/*.json")))
        workers = psutil.Process(job.pid).children()
        job.kill()
    assert len(workers) >= 2
    wait_until(lambda: all(has_ended(worker.pid) for worker in workers))
