"""Print the path of a Python 3.15 for the gate, and install one if the machine has none.

Usage: python3 bootstrap.py INSTALL_DIRECTORY

This script starts on the runner's or the base image's own interpreter, so it must run on Python 3.9 with the
standard library alone. It does not modify PATH, and it installs nothing outside INSTALL_DIRECTORY.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PYTHON_VERSION = "3.15"
UV_REQUIREMENT = "uv==0.14.1"
"""Each uv release fixes the patch version and the checksum of the Python build that it downloads."""

# Free-threaded builds lack wheels for some dependencies, and Debian ships ensurepip in a separate package.
_PROBE_SCRIPT = f"""
import ensurepip, ssl, sys
if sys.implementation.cache_tag == "cpython-{PYTHON_VERSION.replace(".", "")}" and "t" not in sys.abiflags:
    print(sys.executable)
"""


def find_python(install_directory: Path) -> str | None:
    """Return the executable of the first usable interpreter, or None if there is none."""
    for candidate in _iter_candidates(install_directory):
        try:
            probe = subprocess.run([candidate, "-I", "-S", "-c", _PROBE_SCRIPT], capture_output=True)
        except OSError:
            continue
        if probe.returncode == 0 and probe.stdout:
            return os.fsdecode(probe.stdout.strip())
    return None


def install_python(install_directory: Path) -> None:
    """Download a standalone Python into `install_directory` with a temporary copy of uv.

    actions/setup-python is not an alternative: it cannot run in an image build, it has no builds for most
    Linux distributions, and on a self-hosted runner its interpreter needs LD_LIBRARY_PATH, which the agent
    would inherit.
    """
    with tempfile.TemporaryDirectory() as temp_directory:
        uv_directory = Path(temp_directory, "uv")
        pip_options = ["--quiet", "--no-cache-dir", "--only-binary=:all:", f"--target={uv_directory}"]
        _run_command(*_prepare_pip(Path(temp_directory, "venv")), "install", *pip_options, UV_REQUIREMENT)
        _run_command(
            *(uv_directory / "bin" / "uv", "python", "install", PYTHON_VERSION),
            *(f"--install-dir={install_directory}", "--no-bin", "--compile-bytecode"),
            *("--no-config", "--no-cache", "--no-progress", "--system-certs"),
        )


def _iter_candidates(install_directory: Path) -> Iterator[str | Path]:
    yield from sorted(install_directory.glob(f"cpython-{PYTHON_VERSION}.*/bin/python{PYTHON_VERSION}"))
    yield from (sys.executable, f"python{PYTHON_VERSION}")
    if tool_cache := os.environ.get("RUNNER_TOOL_CACHE"):
        yield from sorted(Path(tool_cache).glob(f"Python/{PYTHON_VERSION}.*/*/bin/python3"))


def _prepare_pip(venv_directory: Path) -> list[str | Path]:
    """Return the pip command of a new virtual environment, or of this interpreter if ensurepip is missing."""
    create_venv = subprocess.run([sys.executable, "-I", "-m", "venv", venv_directory], capture_output=True)
    python = venv_directory / "bin" / "python" if create_venv.returncode == 0 else sys.executable
    return [python, "-I", "-m", "pip"]


def _run_command(*arguments: str | Path) -> None:
    """Run an installer without the Action's inputs, which can hold secrets. Its output goes to stderr."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAST_INPUT_")}
    subprocess.run(arguments, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)


def main() -> None:
    install_directory = Path(sys.argv[1])
    python = find_python(install_directory)
    if python is None:
        print(f"Installing Python {PYTHON_VERSION} for mast-ci in {install_directory}", file=sys.stderr)
        try:
            install_python(install_directory)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: Python {PYTHON_VERSION} could not be installed: {error}")
        python = find_python(install_directory)
    if python is None:
        sys.exit(f"error: the Python {PYTHON_VERSION} in {install_directory} does not start on this machine.")
    print(python)


if __name__ == "__main__":
    main()
