import shutil

import pytest

from tests.action.act import ActRunner
from tests.action.python_mirror import serve_python_mirror
from tests.support.command import ROOT
from tests.support.github_server import GitHubServer


@pytest.fixture
def github():
    with GitHubServer() as server:
        yield server


@pytest.fixture(scope="session")
def python_mirror(tmp_path_factory):
    with serve_python_mirror(tmp_path_factory.mktemp("python-mirror")) as variables:
        yield variables


@pytest.fixture
def act(act_home, github, tmp_path):
    """An ActRunner whose project is a copy of the refund-desk example."""
    act = ActRunner(act_home, github, tmp_path)
    shutil.copytree(ROOT / "examples/refund-desk", act.project, dirs_exist_ok=True)
    return act
