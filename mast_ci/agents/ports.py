"""Reserves loopback ports for the services of concurrent trials."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock

from mast_ci.agents.process import JobCancelled
from mast_ci.config.agent import PORT_PLACEHOLDER

PROBE_SECONDS = 2

_reserved_ports: set[int] = set()
"""The ports of running services. A port appears free until its service has bound it."""
_ports_lock = Lock()


@contextmanager
def reserve_port(cancelled: Event, fixed_port: int = 0) -> Iterator[int]:
    """Reserve a free port, or wait until no other trial uses `fixed_port` if that is nonzero."""
    while True:
        with _ports_lock:
            if (port := fixed_port or _find_free_port()) not in _reserved_ports:
                _reserved_ports.add(port)
                break
        if cancelled.wait(0.05):
            raise JobCancelled
    try:
        yield port
    finally:
        _reserved_ports.discard(port)


def substitute_port(text: str, port: int) -> str:
    return PORT_PLACEHOLDER.sub(str(port), text)


def substitute_command_port(command: str | list[str], port: int) -> str | list[str]:
    if isinstance(command, str):
        return substitute_port(command, port)
    return [substitute_port(argument, port) for argument in command]


def is_port_in_use(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), PROBE_SECONDS).close()
    except OSError:
        return False
    return True


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
