"""Marks processes with the run id of their scope, so that detached descendants can be found and killed.

The run id is stored in two places that descendants inherit. The variable MAST_RUN_ID works on every system,
but `env -i` removes it, servers such as Redis overwrite it with their title, and it is slow to search. On
Linux, its number is also stored as the soft RLIMIT_LOCKS, which the kernel inherits and no longer enforces.
"""

import itertools
import os
import resource
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mast_ci.spawn_lock import SPAWN_LOCK

RUN_ID_VARIABLE = "MAST_RUN_ID"
INSTANCE_ID = f"{secrets.randbits(32) | 1 << 31:08x}"
"""Identifies this mast-ci process in run ids and in the names of temporary directories."""

_RLIMIT_LOCKS = 10
_COUNTER_DIGITS = 7
_KILL_TIMEOUT_SECONDS = 5.0
_KILL_POLL_SECONDS = 0.002
_SUPPORTS_MARKERS = sys.platform == "linux" and resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY

_scope_counter = itertools.count(1)


def create_run_id(job_id: str) -> str:
    """Return the value of MAST_RUN_ID for a new scope of the job `job_id`."""
    return f"{job_id}-{INSTANCE_ID}{next(_scope_counter):0{_COUNTER_DIGITS}x}"


@contextmanager
def mark_spawned_processes(run_id: str) -> Iterator[None]:
    """Make the processes that are spawned in the context, with a session of their own, belong to `run_id`."""
    if not (marker := _get_marker(run_id)):
        yield
        return
    # Setting the limit in the child would need `preexec_fn`, which is slow and unsafe with threads.
    with SPAWN_LOCK:
        limits = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (marker, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(_RLIMIT_LOCKS, limits)


def mark_process(pid: int, run_id: str) -> None:
    """Move the running process `pid` and its future descendants to the scope `run_id`."""
    if marker := _get_marker(run_id):
        with suppress(ProcessLookupError):
            resource.prlimit(pid, _RLIMIT_LOCKS, (marker, resource.RLIM_INFINITY))


def find_scope_processes(*run_ids: str) -> list[psutil.Process]:
    """Return the running processes that belong to one of `run_ids`."""
    markers = set(map(_get_marker, run_ids))
    if None in markers:
        return _find_by_variable(RUN_ID_VARIABLE, lambda value: value in run_ids)
    return _find_by_marker(markers.__contains__) if markers else []


def kill_scope_processes(*run_ids: str) -> None:
    """Kill the processes that belong to one of `run_ids`, and wait until they have exited."""
    _kill_processes(lambda: find_scope_processes(*run_ids))


def kill_marked_processes(prefix: str, variable: str = RUN_ID_VARIABLE) -> None:
    """Kill the processes whose environment variable `variable` starts with `prefix`."""
    _kill_processes(lambda: _find_by_variable(variable, lambda value: value.startswith(prefix)))


@contextmanager
def supervise_job(job_id: str) -> Iterator[None]:
    """Kill the processes of all scopes when the context exits.

    If this process is killed first, a watchdog does so, and also deletes the temporary directories.
    """
    script = "import sys; from mast_ci.agents.process_scope import clean_up_job; clean_up_job(*sys.argv[1:])"
    # `read` fails at end of file, which it reaches only if this process dies without writing a line.
    command = [
        "/bin/sh",
        "-c",
        'read -r line || exec "$@"',
        "mast-ci-watchdog",
        sys.executable,
        "-Pc",
        script,
    ]
    with subprocess.Popen(
        [*command, job_id, INSTANCE_ID],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            _kill_instance_processes(job_id, INSTANCE_ID)
            watchdog.communicate(b"\n")


def clean_up_job(job_id: str, instance_id: str) -> None:
    """Kill the processes and delete the temporary directories that the dead process `instance_id` left."""
    _kill_instance_processes(job_id, instance_id)
    for directory in Path(tempfile.gettempdir()).glob(f"mast-*{instance_id}-*"):
        # An agent can leave read-only directories, such as Go's module cache.
        subprocess.run(["chmod", "-R", "u+rwX", directory], check=False)
        shutil.rmtree(directory, ignore_errors=True)


def _kill_instance_processes(job_id: str, instance_id: str) -> None:
    if _SUPPORTS_MARKERS:
        instance_number = int(instance_id, 16)
        _kill_processes(
            lambda: _find_by_marker(lambda marker: marker >> 4 * _COUNTER_DIGITS == instance_number)
        )
    kill_marked_processes(f"{job_id}-{instance_id}")


def _get_marker(run_id: str) -> int | None:
    """Return the number in `run_id`, or None if it is not from `create_run_id` or cannot be stored."""
    number = run_id.rpartition("-")[2]
    return int(number, 16) if _SUPPORTS_MARKERS and number.startswith(INSTANCE_ID) else None


def _find_by_marker(matches: Callable[[int], bool]) -> list[psutil.Process]:
    processes, own_session = [], os.getsid(0)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            # This process, and a child that another thread spawns meanwhile, briefly have the marker too.
            if matches(resource.prlimit(pid, _RLIMIT_LOCKS)[0]) and os.getsid(pid) != own_session:
                process = psutil.Process(pid)
                # The main thread can exit before the others, which still hold the open ports.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    processes.append(process)
    return processes


def _find_by_variable(variable: str, matches: Callable[[str], bool]) -> list[psutil.Process]:
    processes = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if matches(process.environ().get(variable, "")):
                processes.append(process)
    return processes


def _kill_processes(find_processes: Callable[[], list[psutil.Process]]) -> None:
    """Kill the result of `find_processes` until it is empty, since a process can fork during the search."""
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while (processes := find_processes()) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_KILL_POLL_SECONDS)
