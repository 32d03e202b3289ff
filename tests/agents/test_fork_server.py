"""The fork server of `agent.python`: only imported libraries are shared between trials."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.frameworks import find_python_with
from tests.support.project import Project, has_ended, wait_until
from tests.support.pull_request import PullRequest
from tests.support.scripted_model import ScriptedModel, build_reply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="trials are forked only on Linux")

TRIAL_COUNT = 4
ANSWER_SOURCE = """
def answer(text):
    note(json.dumps([observe(), "fork_server.py" in pathlib.Path("/proc/self/cmdline").read_text()]))
    return "ok"
"""
LIBRARIES = {
    "plain": "import os\nIMPORT_PID = os.getpid()\nITEMS = []\ndef get_name(): return 'original'",
    "reads_trial": "import os, plain\nVALUE = os.environ['MAST_TRIAL']",
    "reads_proxy": "import os\nVALUE = os.getenv('OPENAI_BASE_URL')",
    "reads_setting": "import os\nVALUE = os.getenv('SETTING')",
    "copies_variables": "import os\nVALUE = dict(os.environ)['MAST_TRIAL']",
    "reads_file": "with open('state.txt') as file: VALUE = file.read()",
    "starts_thread": "import threading\nTHREAD = threading.Timer(99, id)\nTHREAD.daemon = 1\nTHREAD.start()",
    "reads_directory": "import os\nVALUE = os.getcwd()",
    "seeds_global": "import random\nrandom.seed(7)",
    "owns_generator": "import random\nGENERATOR = random.Random()",
    "creates_id": "import uuid\nVALUE = str(uuid.uuid4())",
    "imports_project": "import settings\nVALUE = settings.TRIAL",
    "binds_function": "from plain import get_name",
    "patches_plain": "import plain\nplain.ITEMS.append('patched')",
}


@pytest.fixture(scope="module", params=["current", "oldest"])
def python(request, tmp_path_factory):
    """The interpreter of a virtual environment in which `LIBRARIES` are installed."""
    base = sys.executable if request.param == "current" else os.environ.get("MAST_CI_OLDEST_PYTHON")
    if not base:
        pytest.skip("set MAST_CI_OLDEST_PYTHON to the path of a Python 3.9 interpreter")
    directory = tmp_path_factory.mktemp("venv")
    subprocess.run([base, "-m", "venv", "--without-pip", directory], check=True)
    [packages] = directory.glob("lib/*/site-packages")
    for name, source in LIBRARIES.items():
        (packages / f"{name}.py").write_text(source)
    return str(directory / "bin/python")


current_python_only = pytest.mark.parametrize("python", ["current"], indirect=True)


def run_agent(
    directory, python, source, scenarios=({"id": "one"},), trials=TRIAL_COUNT, is_forked=True, **agent
):
    """Run `source`, whose `observe` returns JSON, and return its result for each trial."""
    source = textwrap.dedent(source) + ANSWER_SOURCE
    agent = {"command": None, "python": "agent:answer", "interpreter": [python]} | agent
    project = Project(directory, source, scenarios, agent, trials=trials)
    runs = project.run_trials()
    assert {run["outcome"] for run in runs} == {"passed"}, runs
    observations, are_forked = zip(*map(json.loads, project.notes), strict=True)
    assert are_forked[0] == is_forked
    return list(observations)


def test_library_is_imported_once_and_no_state_crosses_trials(tmp_path, python):
    (tmp_path / "settings.py").write_text("import os\nTRIAL = os.environ['MAST_TRIAL']")
    (tmp_path / "state.txt").write_text("0")
    source = """
        import random
        import reads_trial, plain, copies_variables, reads_file, starts_thread, owns_generator, creates_id
        import imports_project
        CALLS = []
        def observe():
            CALLS.append(trial), plain.ITEMS.append(trial)
            pathlib.Path("state.txt").write_text(str(trial))
            leaked = os.environ.get("LEAKED")
            os.environ["LEAKED"] = "yes"
            return {
                "state": [CALLS, plain.ITEMS, leaked, starts_thread.THREAD.is_alive(), reads_file.VALUE],
                "trial": [reads_trial.VALUE, copies_variables.VALUE, imports_project.VALUE],
                "random": [random.random(), owns_generator.GENERATOR.random(), creates_id.VALUE, os.getpid()],
                "import_pid": plain.IMPORT_PID,
            }
    """
    observations = run_agent(tmp_path, python, source)
    for trial, observation in enumerate(observations, 1):
        assert observation["state"] == [[trial], [trial], None, True, str(trial - 1)]
        assert observation["trial"] == [str(trial)] * 3
    assert len({value for observation in observations for value in observation["random"]}) == 4 * TRIAL_COUNT
    assert len({observation["import_pid"] for observation in observations[1:]}) == 1


def test_real_frameworks_are_preloaded(tmp_path):
    source = """
        NAMES = ["pydantic_ai.models.openai", "agents", "langchain.agents", "langchain_openai"]
        PRELOADED = [name in sys.modules for name in NAMES]
        import pydantic_ai.models.openai, agents, langchain.agents, langchain_openai
        def observe(): return PRELOADED
    """
    python = find_python_with("pydantic_ai", "agents", "langchain_openai")
    assert run_agent(tmp_path, python, source, trials=2) == [[False] * 4, [True] * 4]


@current_python_only
def test_seed_set_by_library_applies_in_every_trial(tmp_path, python):
    source = "import random, seeds_global\ndef observe(): return random.random()"
    assert run_agent(tmp_path, python, source) == [0.32383276483316237] * TRIAL_COUNT


@current_python_only
def test_each_trial_gets_its_own_proxy_address(tmp_path, python):
    source = """
        import reads_proxy, plain, urllib.request
        def observe():
            body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
            urllib.request.urlopen(f"{reads_proxy.VALUE}/chat/completions", body).read()
            return [reads_proxy.VALUE, os.environ["OPENAI_BASE_URL"], plain.IMPORT_PID]
    """
    with ScriptedModel(lambda request: build_reply(request, "ok")) as model:
        observations = run_agent(tmp_path, python, source, capture="proxy", upstream=model.url, jobs=3)
    imported_urls, current_urls, import_pids = zip(*observations, strict=True)
    assert imported_urls == current_urls and len(set(current_urls)) == TRIAL_COUNT
    assert len(set(import_pids)) == 2


@current_python_only
@pytest.mark.parametrize(
    ("source", "second_variables", "expected"),
    [
        ("import reads_setting\nVALUE = reads_setting.VALUE", {"SETTING": "b"}, [None, "b"]),
        (
            "if scenario == 'b': os.environ['SETTING'] = 'b'\nfrom reads_setting import VALUE",
            {},
            [None, "b"],
        ),
        (
            "import plain\nif scenario == 'a': import patches_plain\nVALUE = plain.ITEMS",
            {},
            [["patched"], []],
        ),
        (
            "import plain\nplain.get_name = lambda: 'mock'\nimport binds_function\n"
            "VALUE = binds_function.get_name()",
            {},
            ["mock", "mock"],
        ),
    ],
    ids=["scenario variable", "variable set by the project", "conditional import", "monkeypatch"],
)
def test_import_depends_on_trial_as_in_fresh_process(tmp_path, python, source, second_variables, expected):
    scenarios = [{"id": "a"}, {"id": "b", "env": second_variables}]
    assert run_agent(tmp_path, python, f"{source}\ndef observe(): return VALUE", scenarios, 1) == expected


@current_python_only
@pytest.mark.parametrize("kind", ["preload", "launcher"])
def test_every_trial_starts_an_interpreter_when_forking_is_off_or_unsafe(tmp_path, python, kind):
    launcher = ["sh", "-c", f'SETTING=$MAST_TRIAL exec {python} "$@"', "sh"]
    settings = {"preload": False} if kind == "preload" else {"interpreter": launcher}
    source = "import plain\ndef observe(): return plain.IMPORT_PID == os.getpid()"
    assert run_agent(tmp_path, python, source, trials=2, is_forked=False, **settings) == [True, True]


@current_python_only
def test_forked_trial_exits_like_an_interpreter_and_leaves_no_process(tmp_path, python):
    source = """
        import atexit, plain
        LOG = open(f"log{trial}", "w")
        atexit.register(LOG.write, " at exit")
        def observe():
            LOG.write("unflushed")
            if not (pid := os.fork()):
                os.setsid(), os.closerange(0, 99), time.sleep(60), os._exit(0)
            return [pid, os.getppid()]
    """
    observations = run_agent(tmp_path, python, source, trials=2)
    assert [(tmp_path / name).read_text() for name in ("log1", "log2")] == ["unflushed at exit"] * 2
    wait_until(lambda: all(has_ended(pid) for pids in observations for pid in pids), timeout=10)


@current_python_only
def test_exit_status_signal_and_timeout_of_forked_trial_are_reported(tmp_path, python):
    source = """
        def answer(text):
            [lambda: sys.exit(7), lambda: os.kill(os.getpid(), 9), lambda: time.sleep(60)][trial - 1]()
    """
    agent = {"command": None, "python": "agent:answer", "interpreter": [python], "timeout": 3}
    runs = Project(tmp_path, source, agent=agent, trials=3).run_trials()
    for run, text in zip(runs, ["exited with 7", "killed by signal 9", "timed out"], strict=True):
        assert run["outcome"] == "failed" and text in run["problem"]


@current_python_only
def test_forked_trial_loads_project_modules_and_runs_in_its_workspace(tmp_path, python):
    (tmp_path / "fixture").mkdir()
    (tmp_path / "fixture/state.txt").write_text("initial")
    source = """
        import reads_file, reads_directory
        def answer(text):
            pathlib.Path("state.txt").write_text("changed")
            return [reads_file.VALUE, os.path.samefile(reads_directory.VALUE, os.environ["MAST_WORKDIR"])]
    """
    agent = {"command": None, "python": "agent.py:answer", "interpreter": [python]}
    scenario = {"id": "one", "expect": {"output_equals": '["initial", true]'}}
    runs = Project(tmp_path, source, [scenario], agent, trials=2, workspace="fixture").run_trials()
    assert [run["outcome"] for run in runs] == ["passed"] * 2, runs


@current_python_only
def test_control_never_gets_candidate_modules(tmp_path, python):
    config = {
        "agent": {"python": "agent:answer", "interpreter": [python], "jobs": 4},
        "scenarios": [{"id": "one", "input": "hi", "expect": {"output_equals": "base"}}],
    }
    source = (
        "import plain, prompt\nplain.ITEMS.append(prompt.TEXT)\ndef answer(text): return ''.join(plain.ITEMS)"
    )
    files = {"agent.py": source, "prompt.py": "TEXT = 'base'"}
    pull_request = PullRequest(tmp_path / "repo", files, **config)
    pull_request.write_files({"prompt.py": "TEXT = 'edit'"})
    assert pull_request.run_against_main() == 1
    results = pull_request.read_results()
    assert {run["outcome"] for run in results["control_runs"]} == {"passed"}
    assert {run["outcome"] for run in results["runs"]} == {"failed"}
