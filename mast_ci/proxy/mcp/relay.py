"""The process that an MCP client starts in place of a server. It relays stdio to the MCP proxy.

Usage: relay.py PORT SECRET SERVER_INDEX SOURCE. It runs with `python -I -S` to start fast.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from threading import Thread

_CHUNK_BYTES = 64 * 1024


def _forward_stdin(connection: socket.socket) -> None:
    with suppress(OSError):
        while chunk := os.read(0, _CHUNK_BYTES):
            connection.sendall(chunk)
        connection.shutdown(socket.SHUT_WR)


def main() -> None:
    port, secret, server_index, source = sys.argv[1:]
    with socket.socket() as connection, suppress(BrokenPipeError, ConnectionResetError, KeyboardInterrupt):
        connection.connect(("127.0.0.1", int(port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        context = {"directory": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
        handshake = {"server": int(server_index), "source": source, **context}
        connection.sendall(f"{secret}{json.dumps(handshake)}\n".encode())
        Thread(target=_forward_stdin, args=[connection], daemon=True).start()
        while chunk := connection.recv(_CHUNK_BYTES):
            while chunk:
                chunk = chunk[os.write(1, chunk) :]


if __name__ == "__main__":
    main()
