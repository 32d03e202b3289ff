import os
from pathlib import Path

import pytest
from hypothesis import settings

from action.host import HostRuntime
from tests.action.act import ActRunner, require_tool
from tests.support.command import ROOT, build_clean_environment

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The directory of public corpora and schemas, which is not part of the repository."""
    directory = Path(os.environ.get("MAST_CI_SHARED", ROOT.parent / "shared")).resolve()
    if not directory.is_dir():
        pytest.skip("needs the public corpora: put them in ../shared or set MAST_CI_SHARED")
    return directory


@pytest.fixture(scope="session")
def act_home(tmp_path_factory):
    """A home for `ActRunner` whose tool cache has the gate, installed once for all xdist workers."""
    require_tool("act")
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    tool_cache = shared_directory / "tool_cache"
    HostRuntime(build_clean_environment(RUNNER_TOOL_CACHE=tool_cache)).install_gate()
    home = ActRunner.install_actions(tmp_path_factory.mktemp("act"))
    (home / "act").mkdir()
    (home / "act/tool_cache").symlink_to(tool_cache)
    return home


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use one worker more than there are cores, since many tests wait for subprocesses and timeouts."""
    return os.process_cpu_count() + 1
