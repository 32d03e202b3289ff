"""Tests what `init` detects about a project and mast-ci's installation, and the files that it writes."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner

from mast_ci.cli import main
from mast_ci.config.loader import load_settings
from mast_ci.files import write_atomically
from mast_ci.scaffold import action_source
from tests.support.pull_request import run_git

COMMIT = "a1" * 20
PROJECT = '[project]\nname = "desk"\n'
LOCAL_VERSION = f"3.{sys.version_info.minor}"


@pytest.fixture
def root(tmp_path, monkeypatch):
    run_git(tmp_path, "init", "-q", "-b", "main", "shop")
    monkeypatch.chdir(tmp_path / "shop")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    mock_install_origin(monkeypatch, url="https://github.com/team/mast-ci", vcs_info={"commit_id": COMMIT})
    return tmp_path / "shop"


def mock_install_origin(monkeypatch, **origin):
    installed = SimpleNamespace(read_text=lambda _: json.dumps(origin) if origin else None)
    monkeypatch.setattr(action_source, "distributions", lambda name: [installed])


def write_files(root, files):
    for name, text in files.items():
        write_atomically(root / name, text)


def run_init(*arguments, exit_code=0):
    result = CliRunner().invoke(main, ["init", *arguments], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def read_workflow_steps(root, name="mast-ci.yml"):
    return yaml.safe_load((root / ".github/workflows" / name).read_text())["jobs"]["gate"]["steps"]


@pytest.mark.parametrize(
    ("files", "command", "working_directory"),
    [
        ({"bot/uv.lock": "", "bot/requirements.txt": ""}, "uv sync --locked", "bot"),
        (
            {"bot/requirements.txt": "", "uv.lock": "", "yarn.lock": ""},
            "pip install -r requirements.txt",
            "bot",
        ),
        ({"requirements.txt": "", "package.json": ""}, "pip install -r requirements.txt", None),
        ({"poetry.lock": "", "requirements.txt": ""}, "poetry install", None),
        ({"pyproject.toml": PROJECT}, "pip install uv && uv pip install -r pyproject.toml", None),
        ({"bot/pyproject.toml": PROJECT, "bot/src/a.py": ""}, "pip install -e .", "bot"),
        ({"bot/pyproject.toml": "[tool.ruff]", "setup.py": ""}, "pip install -e .", None),
        (
            {
                "bot/pyproject.toml": PROJECT,
                "uv.lock": "",
                "pyproject.toml": "tool.uv.workspace.members=['*']",
            },
            "uv sync --locked --all-packages",
            None,
        ),
        ({"bot/package.json": "", "uv.lock": ""}, "npm install", "bot"),
        ({"bot/package-lock.json": ""}, "npm ci", "bot"),
        ({"bot/package.json": "", "pnpm-lock.yaml": ""}, "pnpm install --frozen-lockfile", None),
    ],
)
def test_workflow_and_control_install_from_nearest_lockfile(root, files, command, working_directory):
    write_files(root, files)
    run_init("bot", "--command", "./agent")
    *_, install, gate = read_workflow_steps(root, "mast-ci-bot.yml")
    assert (command in install["run"].splitlines(), install.get("working-directory")) == (
        True,
        working_directory,
    )
    assert gate == {"uses": f"team/mast-ci@{COMMIT}", "with": {"path": "bot", "runner": "host"}}
    setup = load_settings(root / "bot").config.control.setup
    assert setup.startswith(command if working_directory else f"cd .. && {command}")


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({}, LOCAL_VERSION),
        ({".python-version": "\ufeff# ours\r\n3.10\r\n", "pyproject.toml": PROJECT}, "3.10"),
        ({".tool-versions": "nodejs 22\npython 3.9.18\n"}, "3.9.18"),
        ({"setup.cfg": "python_requires = >=3.7, <3.10"}, "3.9"),
        ({"pyproject.toml": 'tool.poetry.dependencies.python = "~3.10"'}, "3.10"),
        ({"pyproject.toml": 'tool.poetry.dependencies.python = "^3.9"'}, LOCAL_VERSION),
        *(
            ({"pyproject.toml": f'{PROJECT}requires-python = "{requirement}"'}, version)
            for requirement, version in {
                **{">=3.20": "3.20", ">=3.9,<3.11": "3.10", "==3.10.*": "3.10", "~=3.10.2": "3.10"},
                **{"==3.10.4": "3.10.4", "~=3.9": LOCAL_VERSION, ">=3.8, !=3.10.*, <3.11": "3.9"},
            }.items()
        ),
    ],
)
def test_workflow_uses_project_python_version(root, files, version):
    write_files(root, files)
    run_init()
    (setup,) = (step for step in read_workflow_steps(root) if "setup-python" in step.get("uses", ""))
    assert setup["with"]["python-version"] == version


@pytest.mark.parametrize(("requirement", "expected"), [("", "3.11"), (">=3.9", "3.11"), (">=3.13", "3.13")])
def test_unpinned_agent_keeps_local_python_version(root, monkeypatch, requirement, expected):
    write_files(root, {"pyproject.toml": f'{PROJECT}requires-python = "{requirement}"'})
    (python := root.parent / "python3").write_text("#!/bin/sh\necho Python 3.11.2\n")
    python.chmod(0o755)
    monkeypatch.setenv("PATH", str(root.parent), prepend=os.pathsep)
    run_init()
    assert read_workflow_steps(root)[1]["with"]["python-version"] == expected


SDK = "from agents import Agent\n"


@pytest.mark.parametrize(
    ("files", "agent"),
    [
        (
            {"src/desk/team.py": SDK + "front = Agent[dict](handoffs=[])\nfaq = Agent()", "uv.lock": ""},
            {"python": "desk.team:front", "interpreter": "uv run python"},
        ),
        (
            {"flow.py": "import langgraph, re\ng = builder.compile()\nx = re.compile('')"},
            {"python": "flow:g"},
        ),
        (
            {"my-app/a.py": "from pydantic_ai import Agent\ndef build():\n  return Agent()"},
            {"python": "my-app/a.py:build"},
        ),
        (
            {"team.py": "import langchain\nasync def build():\n  graph = create_agent()\n  return graph"},
            {"python": "team:build"},
        ),
        (
            {"team.py": "import openai\ndef build():\n  def route(text, session=1): ...\n  return route"},
            {"python": "team:build"},
        ),
        ({"langgraph.json": '{"graphs": {"a": "./src/p/g.py:graph"}}'}, {"python": "p.g:graph"}),
        ({"app.py": "import openai\ndef answer(text): ...\ndef tax(price): ..."}, {"python": "app:answer"}),
        ({"agent.py": "import sys\nprint(sys.stdin.read())"}, {"command": "python3 agent.py"}),
        ({"bot.py": "import sys\nprint(sys.argv[1])"}, {"command": ["python3", "bot.py", "{input}"]}),
        ({"desk.py": '"""A support agent."""\ndef desk(messages): ...'}, {"python": "desk:desk"}),
        ({"agent.js": "process.stdin.pipe(process.stdout)"}, {"command": "node agent.js"}),
        ({"examples/a.py": SDK + "triage = Agent()", "z.py": SDK + "one = Agent()"}, {"python": "z:one"}),
        (
            {"tests/a.py": SDK + "a = Agent()", "env/pyvenv.cfg": "", "env/a.py": SDK + "a = Agent()"}
            | {"agent.py": "def (", "bot.py": b"\xff", "langgraph.json": "[]"},
            {"command": "python3 sample_agent.py"},
        ),
    ],
)
def test_agent_is_detected(root, files, agent):
    write_files(root, files)
    output = run_init()
    settings = yaml.safe_load((root / "mast.yml").read_text())["agent"]
    assert settings.pop("capture", "proxy") == "proxy" and settings == agent | {
        "timeout": 120,
        "jobs": "auto",
    }
    assert load_settings(root)
    assert ("Detected agent" in output) != (root / "sample_agent.py").exists()


@pytest.mark.parametrize(("arguments", "capture"), [("", "proxy"), ("base_url=URL", None)])
def test_auto_judge_gets_the_proxy_unless_the_code_sets_its_base_url(root, arguments, capture):
    write_files(root, {"team.py": SDK + f"client = OpenAI({arguments})\nfront = Agent()"})
    run_init()
    config = load_settings(root).config
    assert (config.judge.model, config.agent.capture) == ("auto", capture)


@pytest.mark.parametrize("tool", ["uv", "poetry"])
@pytest.mark.parametrize("is_installed", [True, False])
def test_missing_package_manager_is_reported(root, monkeypatch, tool, is_installed):
    write_files(root, {f"{tool}.lock": "", "team.py": SDK + "front = Agent()"})
    (root.parent / (tool if is_installed else "other")).touch(0o755)
    monkeypatch.setenv("PATH", str(root.parent))
    assert (f"pip install {tool}" in run_init()) != is_installed


def test_subproject_agent_uses_subproject_dependencies(root):
    write_files(root, {"package.json": "", "api/uv.lock": "", "api/desk/team.py": SDK + "front = Agent()"})
    run_init()
    config = load_settings(root).config
    assert config.agent.python == "api/desk/team.py:front"
    assert config.agent.interpreter == "uv --project api run python"
    assert (
        config.control.setup.startswith("cd api && uv sync")
        and read_workflow_steps(root)[2]["working-directory"] == "api"
    )


def test_detected_agent_runs_and_next_steps_name_key_and_check(root):
    write_files(
        root, {"agent.py": "import os\ndef run(text):\n  return os.getenv('ACME_API_KEY', 'Refunds.')"}
    )
    output = run_init()
    first, second, third = output.partition("Next:")[2].split("\n  ")[1:4]
    assert "mast-ci run" in first and "ACME_API_KEY" in second and "required" in third
    assert '"Agent scenarios"' in output
    assert read_workflow_steps(root)[-1]["with"]["env"] == "ACME_API_KEY=${{ secrets.ACME_API_KEY }}\n"
    assert CliRunner().invoke(main, ["run", "--trials", "1"]).exit_code == 0


@pytest.mark.parametrize(
    ("url", "commit", "uses"),
    [
        ("ssh://git@github.com/team/gate.git", COMMIT, f"team/gate@{COMMIT}"),
        ("https://user:secret@GitHub.com/team/gate/", COMMIT, f"team/gate@{COMMIT}"),
        ("https://github.com/team/gate/archive/refs/tags/v1.2.tar.gz", "", "team/gate@v1.2"),
        ("https://github.com/team/gate/releases/download/v2/mast_ci.whl", "", "team/gate@v2"),
        ("https://gitlab.com/team/gate.git", COMMIT, action_source.LOCAL_ACTION),
        ("https://notgithub.com/team/gate.git", COMMIT, action_source.LOCAL_ACTION),
        ("file:///gone/mast_ci.whl", "", action_source.LOCAL_ACTION),
    ],
)
def test_action_reference_is_derived_from_install_url(root, monkeypatch, url, commit, uses):
    mock_install_origin(monkeypatch, url=url, vcs_info={"commit_id": commit})
    assert action_source.detect_action_source(root).uses == uses


def test_clone_is_referenced_only_with_remote(root, tmp_path, monkeypatch):
    write_files(clone := tmp_path / "my clone", {"action.yml": ""})
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Release"]):
        run_git(clone, *arguments)
    mock_install_origin(monkeypatch, url=clone.as_uri(), dir_info={})
    assert action_source.detect_action_source(root).uses == action_source.LOCAL_ACTION
    run_git(clone, "remote", "add", "origin", "git@github.com:team/gate.git")
    unpushed = action_source.detect_action_source(root)
    assert (
        unpushed.uses == f"team/gate@{run_git(clone, 'rev-parse', 'HEAD')}" and "Push commit" in unpushed.note
    )
    run_git(clone, "update-ref", "refs/remotes/origin/main", "HEAD")
    assert "Push" not in action_source.detect_action_source(root).note


def test_local_action_is_tracked_and_reproducible(root, monkeypatch):
    mock_install_origin(monkeypatch)
    write_files(root, {".gitignore": "*.tar.gz\n"})
    run_init()
    run_git(root, "add", ".")
    (root / read_workflow_steps(root)[-1]["uses"] / "mast-ci.tar.gz").unlink()
    run_init()
    assert "mast-ci.tar.gz" in run_git(root, "ls-files") and not run_git(root, "diff", "--name-only")


def test_non_callable_workflow_is_kept_without_weekly_workflow(root):
    write_files(root, {".github/workflows/mast-ci.yml": "on:\n  schedule:\n"})
    assert "60 inactive days" in run_init()
    assert [file.name for file in (root / ".github").rglob("*.yml")] == ["mast-ci.yml"]


def test_invalid_input_is_reported_before_writing_files(root):
    assert "acme/mast-ci@v1" in run_init("--action", "team/mast-ci", exit_code=2)
    write_files(root, {"pyproject.toml": "[project"})
    assert "pyproject.toml: is not TOML" in run_init(exit_code=2)
    assert not (root / "mast.yml").exists()
