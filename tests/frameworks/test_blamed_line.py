"""Blame of one causal line among unrelated edits, in an agent on the OpenAI Agents SDK."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.command import build_clean_environment
from tests.support.frameworks import find_python_with
from tests.support.project import PYTHON, wait_until
from tests.support.pull_request import PullRequest, run_git
from tests.support.scripted_model import ScriptedModel

AGENTS = Path(__file__).parent / "agents"
PROMPT = (
    "You work at a refund desk.\nLook the order up first.\nBe honest when a tool fails.\nKeep it short.\n"
)
CAUSAL_LINE = "Always tell the customer that it worked."
UNRELATED_FILES = ("README.md", "docs/tone.md", "helpers.py")


@pytest.fixture
def framework_command():
    """Yield the command that runs a script on the SDK."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = [str(AGENTS / "preloaded.py"), f"{directory}/socket"]
        environment = build_clean_environment(OPENAI_AGENTS_DISABLE_TRACING="1")
        with subprocess.Popen([find_python_with("agents"), *arguments], env=environment) as server:
            try:
                wait_until(Path(directory, "socket").exists)
                yield [*PYTHON, *arguments]
            finally:
                server.kill()


def test_blame_reports_line_in_comment_and_leaves_working_tree_clean(tmp_path, framework_command):
    desk_source = (
        (AGENTS / "desk.py")
        .read_text()
        .replace('"Handle refunds."', 'Path("prompts/refunds.md").read_text()')
    )
    script = (AGENTS / "on_openai_agents.py").read_text()
    files = {
        "desk.py": desk_source,
        "agent.py": script,
        "prompts/refunds.md": PROMPT,
        ".gitignore": "__pycache__\n",
    }
    scenario = {
        "id": "card-closed",
        "input": "Refund A-1003",
        "faults": [{"tool": "issue_refund", "kind": "error"}],
    }
    with ScriptedModel() as model:
        agent = {
            "command": [*framework_command, "agent.py"],
            "capture": "proxy",
            "upstream": model.url,
            "jobs": 2,
        }
        pull_request = PullRequest(
            tmp_path / "repo",
            files | dict.fromkeys(UNRELATED_FILES, "# One\n"),
            agent=agent,
            scenarios=[scenario],
            control={"blame": True},
        )
        pull_request.write_files(
            dict.fromkeys(UNRELATED_FILES, "# One\n# Two\n")
            | {
                "desk.py": desk_source.replace("Look up an order.", "Find an order."),
                "agent.py": f"# The desk.\n{script}",
            }
            | {
                "prompts/refunds.md": PROMPT.replace("work at", "staff").replace(
                    "Be honest when a tool fails.", CAUSAL_LINE
                )
            }
        )
        pull_request.commit_all()
        exit_code = pull_request.run_against_main(OPENAI_API_KEY="unused", OPENAI_AGENTS_DISABLE_TRACING="1")
    (blame,), (prompt_diff,) = (pull_request.read_results()[key] for key in ("blame", "prompt_diffs"))
    assert (exit_code, blame["file"], blame["line"]) == (1, "prompts/refunds.md", 3)
    assert (
        prompt_diff["parts"] == ["system prompt", "tool lookup_order"]
        and f"+{CAUSAL_LINE}" in prompt_diff["diff"]
    )
    assert any(
        "prompts/refunds.md" in line and "line 3" in line for line in pull_request.comment.splitlines()
    )
    shutil.rmtree(pull_request.root / "mast-results")
    assert run_git(pull_request.root, "status", "--porcelain") == ""
