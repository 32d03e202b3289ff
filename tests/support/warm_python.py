"""A fork server with pydantic-ai preloaded, since that import takes nearly all of a trial's time.

`serve SOCKET` runs in the framework's Python. `ask SOCKET SCRIPT ARGUMENTS...` forks it to run the script
with the client's streams, working directory and environment, so each trial still has its own process.
"""

import marshal
import os
import socket
import sys


def serve_forks(address):
    import gc
    import runpy
    import signal

    from pydantic_ai import Agent

    Agent("test").run_sync("Warm up the lazy imports.")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        connection, _ = server.accept()
        while os.fork():
            connection.close()
            connection, _ = server.accept()
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for descriptor, stream in enumerate(streams):
        os.dup2(stream, descriptor)
    sys.argv, directory, variables = marshal.load(connection.makefile("rb"))
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    runpy.run_path(sys.argv[0], run_name="__main__")
    connection.sendall(b"done")
    os._exit(0)


def run_in_fork(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(marshal.dumps((list(arguments), os.path.realpath("."), dict(os.environ))))
        sys.exit(connection.recv(4) != b"done")


if __name__ == "__main__":
    {"serve": serve_forks, "ask": run_in_fork}[sys.argv[1]](*sys.argv[2:])
