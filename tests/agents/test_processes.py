import subprocess
import sys

import pytest

from tests.support.command import MAST_CI, build_clean_environment
from tests.support.project import Project, has_ended, wait_until

CHILDREN = """
    sleeper = ["/bin/sh", "-c", "trap '' TERM; exec sleep 600"]
    note(os.getpid())
    note(subprocess.Popen(sleeper).pid)
    note(subprocess.Popen(sleeper, start_new_session=True).pid)
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    note(subprocess.Popen(sleeper, start_new_session=True, **silent).pid)
"""


def test_timeout_kills_agent_and_descendants_that_ignore_sigterm(tmp_path):
    script = f"""{CHILDREN}
    note(subprocess.Popen(sleeper, start_new_session=True, env={{}}).pid)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)
    """
    project = Project(tmp_path, script, agent={"timeout": 3})
    (run,) = project.run_trials()
    assert run["outcome"] == "failed" and "timed out after 3 s" in run["problem"]
    assert len(project.notes) == 5
    wait_until(lambda: all(map(has_ended, project.notes)))


def test_children_that_inherit_stdout_do_not_block_the_trial(tmp_path):
    scenarios = [{"id": "one", "expect": {"output_equals": "done"}}]
    project = Project(tmp_path, f"{CHILDREN}\n    print('done')", scenarios, {"timeout": 500})
    assert [run["outcome"] for run in project.run_trials()] == ["passed"]
    wait_until(lambda: all(map(has_ended, project.notes)))


def test_a_trace_written_on_sigterm_is_judged(tmp_path):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: (refund(True, "The refund was issued."), sys.exit(0)))
        time.sleep(600)
    """
    (run,) = Project(tmp_path, script, agent={"timeout": 3}).run_trials()
    assert run["outcome"] == "failed"
    assert "issue_refund" in (tmp_path / "mast-results" / run["trace"]).read_text()


def test_large_unread_input_does_not_block(tmp_path):
    (run,) = Project(tmp_path, "print('ok')", [{"id": "one", "input": "word " * 100_000}]).run_trials()
    assert run["outcome"] == "passed"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_unbounded_output_does_not_exhaust_memory(tmp_path):
    project = Project(tmp_path, "", agent={"command": "yes >&2 & yes", "timeout": 3})
    capped = ["sh", "-c", 'ulimit -d 400000; exec "$@"', "sh", *MAST_CI, "run"]
    finished = subprocess.run(
        capped, cwd=tmp_path, env=build_clean_environment(), capture_output=True, timeout=120
    )
    assert finished.returncode == 1, finished.stderr
    assert "timed out" in project.read_results()["runs"][0]["problem"]


@pytest.mark.parametrize(
    ("caught", "expected_prefix"),
    [("KeyError", "The agent exited with 1"), ("EOFError", "The agent timed out")],
)
def test_chat_loop_that_reads_past_eof_gets_a_hint(tmp_path, caught, expected_prefix):
    script = f"""
    while True:
        try:
            input("You: ")
        except {caught} as error:
            print(error)
    """
    (run,) = Project(tmp_path, script, agent={"timeout": 3}).run_trials()
    assert run["outcome"] == "failed" and run["problem"].startswith(expected_prefix)
    assert run["problem"].endswith("`(cat; echo; echo exit) | COMMAND`")
