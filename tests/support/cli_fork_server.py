"""Runs `python -m mast_ci` in a fork of a process that has already imported it.

Imports take most of a short command's time. Each command still has its own process, streams, environment
and working directory, and exits through the interpreter. Run as a script, this file is the server.
"""

import atexit
import gc
import importlib
import os
import pickle
import pkgutil
import re
import runpy
import secrets
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_STARTUP_VARIABLE = re.compile(r"(?:PYTHON|LC_|LD_|SSL_|AIOHTTP_|PYDANTIC_|COVERAGE_)\w*|LANG|TZ|TMPDIR")
"""The variables that the interpreter or a library reads only once."""
_LAZY_LIBRARIES = (
    *("aiohttp.web", "dotenv", "genai_prices.data", "jsonschema", "rich.progress", "trustme"),
    *("openai.resources.chat", "opentelemetry.proto.collector.trace.v1.trace_service_pb2"),
)
_UNIMPORTED_MODULES = re.compile(r"__main__|pytest_plugin|python_host|preloading")


def _select_startup_variables(environment):
    return {name: value for name, value in environment.items() if _STARTUP_VARIABLE.fullmatch(name)}


class CliForkServer:
    """The client of one server process, which exits with this process."""

    def __init__(self, environment):
        self._startup_variables = _select_startup_variables(environment)
        self._requests, server_end = socket.socketpair()
        with server_end:
            # Python sets up its streams at startup, so they must be pipes here as in a command.
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__], env=environment, stdin=server_end, **streams
            )
        assert self._process.stdout.readline() == b"ready\n", self._process.stderr.read().decode()
        atexit.register(self._process.communicate)
        atexit.register(self._requests.close)

    def accepts_environment(self, environment):
        return _select_startup_variables(environment) == self._startup_variables

    def run_command(self, arguments, cwd, environment, timeout):
        """Return what `subprocess.run` would, with captured text output and an empty stdin."""
        connection, server_end = socket.socketpair()
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self._requests, [b"."], [server_end.fileno(), *writers])
        server_end.close()
        for writer in writers:
            os.close(writer)
        with connection, connection.makefile("rb") as replies, ThreadPoolExecutor() as pool:
            connection.sendall(pickle.dumps((arguments, os.path.realpath(cwd), environment)))
            process_id = pickle.load(replies)
            outputs = [pool.submit(_read_stream, reader) for reader in readers]
            try:
                connection.settimeout(timeout)
                exit_code = pickle.load(replies)
            except BaseException:
                os.kill(process_id, signal.SIGKILL)
                raise
        return subprocess.CompletedProcess(arguments, exit_code, *(output.result() for output in outputs))


def _read_stream(descriptor):
    with os.fdopen(descriptor) as stream:
        return stream.read()


def _preload_modules():
    package = importlib.import_module("mast_ci")
    names = [module.name for module in pkgutil.walk_packages(package.__path__, "mast_ci.")]
    for name in (*_LAZY_LIBRARIES, *names):
        if not _UNIMPORTED_MODULES.search(name):
            importlib.import_module(name)


def _compile_templates():
    templating = sys.modules["mast_ci.reports.templating"]
    for file in templating.get_resource_directory("report_templates").glob("*.j2"):
        templating._get_environment(None, file.name.endswith(".html.j2")).get_template(file.name)


def _build_model_schemas():
    models = sys.modules["pydantic"].BaseModel.__subclasses__()
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("mast_ci."):
            model.model_rebuild(raise_errors=False)


def _reap_supervisors(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_commands(requests):
    """Exit when `requests` closes. Return only in the process of a command, with its request."""
    signal.signal(signal.SIGCHLD, _reap_supervisors)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _supervise_command(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _supervise_command(connection_descriptor, stdout, stderr):
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(source, target)
        os.close(source)
    with socket.socket(fileno=connection_descriptor) as connection, connection.makefile("rb") as stream:
        request = pickle.load(stream)
        if not (process_id := os.fork()):
            return request
        connection.sendall(pickle.dumps(process_id))
        connection.sendall(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])))
    os._exit(0)


def _renew_instance_id():
    """Give this process its own `INSTANCE_ID`, without which it would kill another command's agents."""
    instance_id = f"{secrets.randbits(32) | 1 << 31:08x}"
    for name, module in sys.modules.items():
        if name.startswith("mast_ci.") and "INSTANCE_ID" in vars(module):
            module.INSTANCE_ID = instance_id


def main():
    gc.disable()
    _preload_modules()
    _compile_templates()
    _build_model_schemas()
    gc.freeze()
    gc.enable()
    print("ready", flush=True)
    with socket.socket(fileno=os.dup(0)) as requests:
        sys.argv[1:], directory, environment = _fork_commands(requests)
    os.chdir(directory)
    sys.path.insert(0, directory)
    os.environ.clear()
    os.environ.update(environment)
    _renew_instance_id()
    runpy.run_module("mast_ci", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
