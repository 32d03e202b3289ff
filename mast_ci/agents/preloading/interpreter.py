"""Reads the state of the project's interpreter: its libraries, variables and process resources."""

from __future__ import annotations

import importlib
import importlib.util
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

HOST_SCRIPT = Path(__file__).parents[1] / "python_host.py"
ALL_NAMES = ""
"""The pseudo-variable that a library reads by iterating over the names in `os.environ`."""
import_system: Any = sys.modules["_frozen_importlib"]
"""The module whose `_find_and_load` is replaced to observe imports."""
find_and_load = import_system._find_and_load
_package_directories = tuple(f"{path}/" for path in (*site.getsitepackages(), site.getusersitepackages()))
standard_directories = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib"))


def is_library_path(path: str) -> bool:
    return f"{path}/".startswith(_package_directories + standard_directories)


def is_library_module(name: str) -> bool:
    """Return whether the top-level package of `name` is installed or standard, without importing it."""
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return False
    if spec is None:
        return False
    paths = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return all(is_library_path(str(path)) for path in paths)


def is_installed_package(name: str) -> bool:
    return str(getattr(sys.modules.get(name), "__file__", "")).startswith(_package_directories)


def read_variable(environment: Any, name: str) -> Any:
    return sorted(environment) if name == ALL_NAMES else environment.get(name)


def list_process_resources() -> tuple[list[str], list[str]]:
    """Return the ids of this process's threads, native ones included, and its file descriptors."""
    return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")  # noqa: PTH208
