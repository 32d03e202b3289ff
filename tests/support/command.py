"""Runs the real command in a subprocess."""

import os
import subprocess
import sys
from functools import cache
from itertools import cycle
from pathlib import Path

from tests.support.cli_fork_server import CliForkServer

ROOT = Path(__file__).parents[2]
MAST_CI = [sys.executable, "-m", "mast_ci"]
_EXCLUDED_PREFIXES = (
    "PYTEST_ADDOPTS",
    "GITHUB_",
    "GITLAB_",
    "CI",
    "OPENAI_",
    "ANTHROPIC_",
    "MAST_",
    "OTEL_",
    "PYTHONDONTWRITEBYTECODE",
)
_INITIAL_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(_EXCLUDED_PREFIXES)
}
_server_indexes = cycle(range(2))
"""Forks share their server's hash seed. Alternating exposes output that depends on the order of a set."""


def build_clean_environment(**extra):
    """Return the environment plus `extra`, without CI and provider variables, and with bytecode caching."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_EXCLUDED_PREFIXES)}
    return inherited | {name: str(value) for name, value in extra.items()}


@cache
def _get_fork_server(_index):
    return CliForkServer(_INITIAL_ENVIRONMENT)


def mast_ci(*arguments, cwd, env=None, timeout=180):
    """Run a command in a preloaded fork, or in a new interpreter if `env` affects Python's startup."""
    arguments, environment = list(map(str, arguments)), build_clean_environment(**(env or {}))
    server = _get_fork_server(next(_server_indexes))
    if server.accepts_environment(environment):
        result = server.run_command(arguments, cwd, environment, timeout)
    else:
        result = subprocess.run(
            [*MAST_CI, *arguments],
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    assert "Traceback (most recent call last)" not in result.stderr, result.stderr
    return result
