"""Locates the interpreters in which the real agent frameworks are installed."""

import os
import subprocess
from functools import cache

import pytest


@cache
def find_python_with(*modules):
    probe = f"import importlib.util as u; assert all(map(u.find_spec, {modules!r}))"
    for python in filter(None, os.environ.get("MAST_CI_FRAMEWORKS", "").split(os.pathsep)):
        if not subprocess.run([python, "-I", "-c", probe], capture_output=True).returncode:
            return python
    return pytest.skip(f"needs {', '.join(modules)}: set MAST_CI_FRAMEWORKS to a Python with these modules")
