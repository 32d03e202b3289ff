"""The server's loop: preloads what the first trial reports, and forks a process for each request."""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import importlib.util
import io
import json
import os
import re
import select
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from .import_monitor import ImportMonitor, PreloadedImport
from .interpreter import HOST_SCRIPT, is_installed_package, is_library_path, list_process_resources
from .messages import receive_request, send_message
from .schemas import build_schemas
from .trial_imports import ImportReporter, PreloadValidator

_RUN_ID_VARIABLE = "MAST_RUN_ID"
_IDLE_SECONDS = 0.3
_PR_SET_CHILD_SUBREAPER = 36
_LAUNCHER_VARIABLE = re.compile(
    r"PATH|_|(?:OLD)?PWD|SHLVL|LC_CTYPE|VIRTUAL_ENV\w*|(?:UV|PYENV|ASDF|MISE|POETRY|PDM|HATCH|CONDA|PIXI)\w*"
)
"""The variables that a shell, `uv run` or a version manager sets when it starts the interpreter."""
_libc = ctypes.CDLL(None)


class ForkServer:
    def __init__(self, requests: socket.socket, settings: dict[str, Any]) -> None:
        self._requests = requests
        self._settings = settings
        self._host_code = compile(HOST_SCRIPT.read_text("utf-8"), str(HOST_SCRIPT), "exec")
        self._launcher_changes = dict(os.environ.items() - settings["environment"].items())
        self._environment: dict[str, str] = {}
        self._initial_path = sys.path[:]
        self._imports: list[PreloadedImport] = []
        self._monitor = ImportMonitor()
        self._reports, self._report_writer = socket.socketpair()
        self._is_first_trial = True
        self._is_ready = True
        self._is_first_trial_loaded = False
        self._is_disabled = not self._can_fork()

    def _can_fork(self) -> bool:
        """Return False if the interpreter's startup may have depended on the first trial."""
        customizations = [sys.modules.get(name) for name in ("sitecustomize", "usercustomize")]
        return (
            len(list_process_resources()[0]) == 1
            and self._settings["environment"].keys() <= os.environ.keys()
            and all(map(_LAUNCHER_VARIABLE.fullmatch, self._launcher_changes))
            and Path.cwd().samefile(self._settings["directory"])
            and all(
                Path(str(module.__file__)).parent == Path(os.__file__).parent
                for module in customizations
                if module
            )
        )

    def serve_requests(self) -> Callable[[], None]:
        """Exit when stdin closes. In the process of a trial, return the function that runs it."""
        buffer = b""
        while True:
            sources: list[Any] = [self._reports, *[self._requests] * self._is_ready]
            timeout = _IDLE_SECONDS if self._is_first_trial_loaded and not self._is_ready else None
            readable = select.select(sources, [], [], timeout)[0]
            if self._reports in readable:
                *lines, buffer = (buffer + self._reports.recv(1 << 16)).split(b"\n")
                for line in lines:
                    self._handle_report(json.loads(line))
            elif not readable:
                self._is_ready = True
            elif run_trial := self._handle_request():
                return run_trial

    def _handle_report(self, report: dict[str, Any]) -> None:
        if report["event"] == "import":
            sys.path[:] = report["path"]
            variables = {*self._settings["trial_variables"], *report["variables"]}
            for package in self._preload_module(report["name"], report["is_required"], variables):
                self._preload_module(package, False, variables)
        elif report["event"] == "loaded":
            self._is_first_trial_loaded = True
            # The host serializes the messages of every pydantic-ai agent.
            build_schemas([("pydantic_ai.messages", "ModelMessagesTypeAdapter")])
        elif report["event"] == "caches":
            build_schemas(report["schemas"])
            for pattern, flags in report["patterns"]:
                with suppress(Exception):
                    re.compile(pattern, flags)
        else:
            self._is_ready = True
            self._is_disabled |= report["event"] == "mismatch"

    def _preload_module(self, name: str, is_required: bool, trial_variables: set[str]) -> list[str]:
        """Import `name` if that is safe. Otherwise return its dependencies, which may be."""
        if name in sys.modules or name in self._monitor.unsafe_modules or self._is_disabled:
            return []
        reader, writer = socket.socketpair()
        with reader, writer:
            if not (process_id := os.fork()):
                preloaded = PreloadedImport(name, is_required)
                is_safe = self._monitor.import_module(preloaded, trial_variables)
                unsafe_modules = sorted(self._monitor.unsafe_modules)
                installed = list(filter(is_installed_package, preloaded.packages))
                send_message(writer, is_safe=is_safe, unsafe=unsafe_modules, loaded=installed)
                if not is_safe:
                    os._exit(0)
                self._imports.append(preloaded)
                return []
            writer.close()
            with reader.makefile("rb") as lines:
                outcome = json.loads(lines.readline() or "{}")
        if outcome.get("is_safe"):
            os._exit(0)
        os.waitpid(process_id, 0)
        self._monitor.unsafe_modules.update([name], outcome.get("unsafe", ()))
        return sorted(outcome.get("loaded", ()))

    def _handle_request(self) -> Callable[[], None] | None:
        """Fork a trial, or close the connection if it needs a fresh process."""
        connection, request, descriptors = receive_request(self._requests)
        with connection:
            if request and self._accepts_request(request):
                gc.freeze()
                if not os.fork():
                    self._requests.close()
                    self._reports.close()
                    if process_id := os.fork():
                        self._supervise_trial(process_id, connection, descriptors)
                    self._enter_trial(request, descriptors)
                    send_message(connection, pid=os.getpid())
                    return lambda: self._run_host(request["arguments"])
                self._is_ready, self._is_first_trial = not self._is_first_trial, False
            for descriptor in descriptors:
                os.close(descriptor)
        return None

    def _accepts_request(self, request: dict[str, Any]) -> bool:
        environment, initial = request["environment"], self._settings["environment"]
        # The launcher's value may be derived from the value that it was given.
        if any(
            environment.get(name) != initial.get(name) for name in self._launcher_changes.keys() - {"PWD"}
        ):
            return False
        environment.update(self._launcher_changes)
        if request["directory"] != self._settings["directory"] and any(
            "PWD" in item.variables for item in self._imports
        ):
            return False
        return not self._is_disabled and all(item.matches_environment(environment) for item in self._imports)

    def _supervise_trial(
        self, process_id: int, connection: socket.socket, descriptors: list[int]
    ) -> NoReturn:
        for descriptor in descriptors:
            os.close(descriptor)
        send_message(connection, status=os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))
        if self._is_first_trial:
            send_message(self._report_writer, event="ready")
        os._exit(0)

    def _enter_trial(self, request: dict[str, Any], descriptors: list[int]) -> None:
        os.setsid()
        for source, target in zip((*descriptors, descriptors[1]), (0, 1, 2)):
            os.dup2(source, target)
        for descriptor in descriptors:
            os.close(descriptor)
        os.chdir(request["directory"])
        # /proc/PID/environ, by which leftover processes are found, shows the memory that `exec` filled.
        _libc.getenv.restype = ctypes.c_void_p
        run_id = os.fsencode(request["environment"][_RUN_ID_VARIABLE])[: len(os.environ[_RUN_ID_VARIABLE])]
        ctypes.memmove(_libc.getenv(_RUN_ID_VARIABLE.encode()), run_id + b"\0", len(run_id) + 1)
        replace_environment(request["environment"])
        self._environment = request["environment"]
        sys.path[:] = self._initial_path
        for path in [path for path in sys.path_importer_cache if not is_library_path(path)]:
            del sys.path_importer_cache[path]
        gc.enable()

    def _run_host(self, arguments: list[str]) -> None:
        directory, requests = Path.cwd(), os.dup(0)

        def restart_process() -> NoReturn:
            send_message(self._report_writer, event="mismatch")
            os.dup2(requests, 0)
            os.chdir(directory)
            command = [sys.executable, *self._settings["flags"], str(HOST_SCRIPT), *arguments, "pending"]
            os.execve(sys.executable, command, self._environment)

        host = sys.modules["__main__"] = ModuleType("__main__")
        host.__file__ = str(HOST_SCRIPT)
        vars(host)["__name__"] = "python_host"
        exec(self._host_code, vars(host))
        vars(host)["__name__"] = "__main__"
        sys.argv[:] = [str(HOST_SCRIPT), *arguments]
        preloaded_modules = set(sys.modules)
        observer = (
            ImportReporter(self._report_writer, re.split(r"[.:/]", arguments[0])[0])
            if self._is_first_trial
            else PreloadValidator(self._imports, restart_process)
        )
        host.main(observer.finish_loading)
        exit_trial(preloaded_modules)


def replace_environment(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})


def exit_trial(preloaded_modules: set[str]) -> NoReturn:
    """Exit as the interpreter does, but skip freeing the preloaded modules, which copies all their memory."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    streams = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    for name in sys.modules.keys() - preloaded_modules:
        del sys.modules[name]
    gc.collect()
    for stream in (*streams, sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    _libc.fflush(None)
    os._exit(0)


def main() -> None:
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    connection, settings, _ = receive_request(requests)
    connection.close()
    # Each preloaded import replaces the server's process, so this one adopts and reaps them.
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if os.fork():
        requests.close()
        with suppress(ChildProcessError):
            while True:
                os.wait()
        os._exit(0)
    gc.disable()
    for name in ("asyncio", "traceback", "uuid"):
        importlib.import_module(name)
    settings["flags"] = sys.modules["subprocess"]._args_from_interpreter_flags()
    server = ForkServer(requests, settings)
    if settings["is_hash_seed_added"]:
        del os.environ["PYTHONHASHSEED"]
    server.serve_requests()()
