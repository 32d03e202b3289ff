import os

import pytest
from click.testing import CliRunner

from mast_ci.cli import main
from tests.support.command import build_clean_environment
from tests.support.github_server import GitHubServer


@pytest.fixture
def github():
    with GitHubServer() as server:
        yield server


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    """Invoke the CLI in this process, which avoids a subprocess for each test case."""
    monkeypatch.chdir(tmp_path)

    def invoke_cli(*arguments, env):
        environment = dict.fromkeys(os.environ) | build_clean_environment() | {"GH_TOKEN": None} | env
        return CliRunner().invoke(main, list(map(str, arguments)), env=environment, catch_exceptions=False)

    return invoke_cli
