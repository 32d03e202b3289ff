import signal
import socket
import subprocess
import sys

import pytest

from tests.support.command import MAST_CI, build_clean_environment
from tests.support.project import has_ended, wait_until
from tests.support.pull_request import PullRequest

SERVER = """\
import os, socket, sys
price = open("price.txt").read()
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
with open(os.environ["PROCESS_LOG"], "a") as log:
    print(os.getpid(), sys.argv[1], file=log)
while True:
    with listener.accept()[0] as connection:
        connection.send(price.encode())
"""
CLIENT = """\
import os, socket
print(socket.create_connection(("127.0.0.1", int(os.environ["PRICE_PORT"]))).recv(64).decode())
"""
PYTHON = f"{sys.executable} -IS"
SERVICE = {"start": f"{PYTHON} server.py {{port}}", "env": {"PRICE_PORT": "{port}"}}
DAEMON = """setsid env -i /bin/sh -c 'echo $$ >> "$0"; trap "" TERM; exec sleep 600' \\
    "$PROCESS_LOG" >/dev/null 2>&1 &"""
"""Starts a process that has left the session, has no environment and ignores SIGTERM."""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs setsid and Linux's process marker")


@pytest.fixture
def process_log(tmp_path, monkeypatch):
    """A file with a line for each started process: its pid, and the port of a server."""
    file = tmp_path / "processes"
    file.touch()
    monkeypatch.setenv("PROCESS_LOG", str(file))
    return file


def create_project(tmp_path, agent=(), **config):
    files = {"server.py": SERVER, "client.py": CLIENT, "price.txt": "40", "fixture/file": ""}
    agent = {"command": f'{PYTHON} "$MAST_PROJECT_DIR/client.py"', **dict(agent)}
    config = {"scenarios": [{"id": "price", "expect": {"output_equals": "40"}}], **config}
    return PullRequest(tmp_path / "project", files, agent=agent, **config)


def read_entries(process_log):
    return [line.split() for line in process_log.read_text().splitlines()]


def assert_processes_and_ports_are_released(process_log):
    for pid, *ports in read_entries(process_log):
        assert has_ended(pid)
        for port in ports:
            socket.create_server(("127.0.0.1", int(port))).close()


@pytest.mark.parametrize(("scope", "expected_count"), [("trial", 3), ("side", 1)])
def test_scope_sets_the_number_of_instances(tmp_path, process_log, scope, expected_count):
    scenarios = [{"id": "price", "expect": {"output_equals": "40", "check": f"{PYTHON} client.py | grep 40"}}]
    services = {"prices": SERVICE | {"scope": scope}}
    project = create_project(tmp_path, {"jobs": 3}, services=services, trials=3, scenarios=scenarios)
    project("run")
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["passed"] * 3
    assert len(read_entries(process_log)) == expected_count
    assert_processes_and_ports_are_released(process_log)


def test_control_and_blame_start_the_service_from_their_own_checkout(tmp_path, process_log):
    project = create_project(
        tmp_path, services={"prices": SERVICE | {"scope": "side"}}, control={"blame": True}
    )
    project.write_files({"price.txt": "4000", "a.txt": "unrelated", "z.txt": "unrelated"})
    assert project.run_against_main() == 1
    assert project.read_results()["blame"][0]["file"] == "price.txt"
    assert_processes_and_ports_are_released(process_log)


@pytest.mark.parametrize(
    ("service", "expected_text"),
    [
        ({"start": "echo no database; exit 2 # {port}"}, "exited with 2 before it was ready"),
        ({"start": "echo no database; sleep 60 # {port}", "scope": "side"}, "did not respond on its port"),
        ({"start": "echo no database; sleep 60", "ready": "false"}, "did not pass `ready`"),
        ({"start": "echo no database; exit 2"}, "exited with 2"),
    ],
)
def test_service_that_does_not_start_is_an_error_with_its_log(tmp_path, service, expected_text):
    project = create_project(
        tmp_path, {"command": "sleep 0.3", "timeout": 1}, services={"prices": service}, trials=1
    )
    assert project("run").exit_code == 3
    (run,) = project.read_results()["runs"]
    assert run["outcome"] == "error"
    assert all(text in run["problem"] for text in ("`prices`", expected_text, "no database"))


@linux_only
def test_service_may_daemonize_and_later_services_get_its_variables(tmp_path, process_log):
    services = {
        "a": SERVICE | {"start": f"setsid {SERVICE['start']} >/dev/null 2>&1 &"},
        "b": {
            "start": f'{PYTHON} client.py > "$MAST_WORKDIR/seen"; sleep 60',
            "ready": 'test -s "$MAST_WORKDIR/seen"',
        },
    }
    project = create_project(tmp_path, {"command": 'cat "$MAST_WORKDIR/seen"'}, services=services, trials=1)
    assert project("run").exit_code == 0
    assert_processes_and_ports_are_released(process_log)


def test_crashed_side_service_is_reported_and_restarted(tmp_path, process_log):
    command = f"""{PYTHON} client.py
        if [ $MAST_TRIAL = 1 ]; then kill $(cut -d' ' -f1 "$PROCESS_LOG"); sleep 0.3; fi"""
    project = create_project(tmp_path, {"command": command}, services={"prices": SERVICE | {"scope": "side"}})
    project("run")
    first_run, second_run = project.read_results()["runs"]
    assert first_run["outcome"] == second_run["outcome"] == "passed"
    assert "The service `prices`" in first_run["warnings"][0] and not second_run.get("warnings")


@pytest.mark.parametrize(
    ("agent", "expected_outcome"),
    [({"command": "echo 40"}, "error"), ({"command": "false"}, "failed"), ({"before": "false"}, "error")],
)
def test_after_always_runs_and_its_failure_hides_no_other(tmp_path, agent, expected_outcome):
    project = create_project(tmp_path, agent | {"after": "touch cleaned; echo disk full; exit 4"}, trials=1)
    project("run")
    (run,) = project.read_results()["runs"]
    assert run["outcome"] == expected_outcome and (project.directory / "cleaned").exists()
    assert "The `after` command exited with 4: disk full" in f"{run['problem']} {run.get('warnings')}"


@linux_only
def test_detached_process_ends_with_its_trial(tmp_path, process_log):
    command = f"""for pid in $(cat "$PROCESS_LOG"); do grep -qs sleep /proc/$pid/cmdline && exit 1; done
        {DAEMON}
        until [ $(wc -l < "$PROCESS_LOG") = $MAST_TRIAL ]; do sleep 0.01; done; sleep 0.05; echo 40"""
    project = create_project(tmp_path, {"command": command})
    project("run")
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["passed", "passed"]


@linux_only
def test_detached_child_of_a_forked_python_agent_ends_with_its_trial(tmp_path, process_log):
    agent_source = """
import os, pathlib, time
def answer(text):
    log = pathlib.Path(os.environ["PROCESS_LOG"])
    statuses = [pathlib.Path(f"/proc/{pid}/status") for pid in log.read_text().split()]
    assert all(not status.exists() or "zombie" in status.read_text() for status in statuses)
    if not (pid := os.fork()):
        os.setsid()
        os.closerange(0, 256)
        time.sleep(600)
    with log.open("a") as stream:
        print(pid, file=stream)
    return "40"
"""
    project = create_project(tmp_path, {"command": None, "python": "desk:answer"}, trials=3)
    project.write_files({"desk.py": agent_source})
    project("run")
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["passed"] * 3
    assert_processes_and_ports_are_released(process_log)


@pytest.mark.parametrize("candidate_has_before", [True, False])
def test_process_from_before_makes_the_control_not_isolated(tmp_path, process_log, candidate_has_before):
    before = 'sleep 600 >/dev/null 2>&1 & echo $! >> "$PROCESS_LOG"'
    project = create_project(tmp_path, {"command": "cat price.txt", "before": before})
    project.write_files({"price.txt": "4000"})
    if not candidate_has_before:
        project.update_config(agent={"command": "cat price.txt"})
    project.run_against_main()
    assert project.read_results()["control"]["status"] == "doubtful"
    assert "`services`" in project.comment
    assert_processes_and_ports_are_released(process_log)


def test_side_service_without_a_port_makes_the_control_not_isolated(tmp_path):
    services = {"queue": {"start": "sleep 600", "scope": "side"}}
    project = create_project(tmp_path, {"command": "cat price.txt"}, services=services)
    project.write_files({"price.txt": "4000"})
    project.run_against_main()
    assert project.read_results()["control"]["status"] == "doubtful" and "`queue`" in project.comment


@linux_only
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL", "timeout", "agent crash"])
def test_no_process_port_or_workspace_remains(tmp_path, process_log, ending):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    command = f"""{DAEMON}
        echo $$ >> "$PROCESS_LOG"; mkdir -p locked/inner; chmod 500 locked
        until [ $(wc -l < "$PROCESS_LOG") -ge 5 ]; do sleep 0.02; done; touch "$MAST_PROJECT_DIR/started"
        {"kill -SEGV $$" if ending == "agent crash" else "sleep 600"}"""
    agent = {"command": command, "before": DAEMON, "after": "touch cleaned"}
    scenarios = [{"id": "price", "timeout": 3 if ending == "timeout" else 120}]
    services = {"a": SERVICE | {"scope": "side"}, "b": SERVICE}
    project = create_project(
        tmp_path, agent, services=services, workspace="fixture", trials=1, scenarios=scenarios
    )
    environment = build_clean_environment(TMPDIR=temporary_directory)
    arguments = ["run", "--against", "main", "--max-extra-runs", "0"]
    with subprocess.Popen([*MAST_CI, *arguments], cwd=project.directory, env=environment) as gate:
        wait_until((project.directory / "started").exists)
        if ending.startswith("SIG"):
            assert any(temporary_directory.glob("mast-*/work/file"))
            gate.send_signal(signal.Signals[ending])
    if ending == "SIGKILL":
        wait_until(lambda: not any(temporary_directory.iterdir()))
    assert len(read_entries(process_log)) == 5
    assert_processes_and_ports_are_released(process_log)
    assert not list(temporary_directory.iterdir())
    assert (project.directory / "cleaned").exists() == (ending != "SIGKILL")
