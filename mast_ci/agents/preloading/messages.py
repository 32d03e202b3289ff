"""The JSON lines that the server exchanges with its client and with the first trial."""

from __future__ import annotations

import json
import os
import socket
from contextlib import suppress
from typing import Any


def send_message(channel: socket.socket, **fields: Any) -> None:
    with suppress(OSError):
        channel.sendall(json.dumps(fields).encode() + b"\n")


def receive_request(requests: socket.socket) -> tuple[socket.socket, Any, list[int]]:
    """Return the next request with its connection and file descriptors. Exit if the job has ended."""
    descriptors = socket.recv_fds(requests, 1, 3)[1]
    if not descriptors:
        os._exit(0)
    connection = socket.socket(fileno=descriptors[0])
    with connection.makefile("rb") as lines:
        line = lines.readline()
    return connection, json.loads(line) if line.endswith(b"\n") else None, descriptors[1:]
