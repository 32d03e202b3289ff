"""A fork server with the Agents SDK preloaded, which saves two seconds for each run.

`preloaded.py SOCKET` starts the server. `preloaded.py SOCKET SCRIPT` runs the script with the caller's
working directory, environment and streams.
"""

import json
import os
import runpy
import socket
import socketserver
import sys
from importlib import import_module


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        _, streams, _, _ = socket.recv_fds(self.request, 1, 3)
        directory, variables, script = json.loads(self.rfile.readline())
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.chdir(directory)
        os.environ.update(variables)
        sys.path[0] = directory
        runpy.run_path(script, run_name="__main__")
        sys.stdout.flush()
        self.wfile.write(b"done")


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


if len(sys.argv) == 2:
    for module in ("agents", "openai.resources"):
        import_module(module)
    Server(sys.argv[1], Handler).serve_forever()
with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"-"], [0, 1, 2])
    server.sendall(json.dumps([os.path.realpath("."), dict(os.environ), sys.argv[2]]).encode() + b"\n")
    sys.exit(not server.recv(4))
