"""A loopback mirror from which the real uv downloads the interpreter that runs the tests."""

import json
import platform
import sys
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_EXCLUDED_NAMES = {"site-packages", "__pycache__", "test", "idlelib", "terminfo"}


@contextmanager
def serve_python_mirror(directory):
    """Serve a copy of this interpreter from `directory`, and yield the variables that point uv at it."""
    _write_python_archive(directory / "python.tar.gz")
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        (directory / "downloads.json").write_text(json.dumps(_build_catalog(f"{url}/python.tar.gz")))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"UV_PYTHON_DOWNLOADS_JSON_URL": f"{url}/downloads.json", "UV_PYTHON_DOWNLOADS": "manual"}
        finally:
            server.shutdown()


def _write_python_archive(archive_path):
    """Archive the installation in the layout of python-build-standalone. It must be relocatable."""
    prefix, name = Path(sys.base_prefix).resolve(), f"python3.{sys.version_info.minor}"
    paths = [prefix / "bin" / name, prefix / "lib" / name, *prefix.glob("lib/*.so*")]

    def filter_member(member):
        return None if Path(member.name).name in _EXCLUDED_NAMES or member.name.endswith(".a") else member

    with tarfile.open(archive_path, "w:gz", compresslevel=0) as archive:
        for path in paths:
            archive.add(path, "python" / path.relative_to(prefix), filter=filter_member)


def _build_catalog(archive_url):
    major, minor, patch = sys.version_info[:3]
    download = {
        "name": "cpython",
        "arch": {"family": platform.machine(), "variant": None},
        **{"os": "linux", "libc": "gnu", "major": major, "minor": minor, "patch": patch},
        **{"prerelease": "", "url": archive_url, "sha256": None, "variant": None},
    }
    return {f"cpython-{major}.{minor}.{patch}-linux-{platform.machine()}-gnu": download}
