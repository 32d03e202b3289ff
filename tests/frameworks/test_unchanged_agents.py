"""Real frameworks, unchanged, against a scripted loopback model.

MAST_CI_FRAMEWORKS names a Python that has requirements.txt. Node finds `openai` after `npm install`
in this directory, or through NODE_PATH.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.frameworks import find_python_with
from tests.support.project import Project
from tests.support.scripted_model import ScriptedModel, build_reply, get_tool_results

AGENTS = Path(__file__).parent / "agents"
TASK = "Refund order A-1001 if it is eligible"
KEYS = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
NO_UPLOADS = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
FRAMEWORKS = {
    "on_openai_agents.py": "agents",
    "on_langgraph.py": "langchain_openai",
    "on_pydantic_ai.py": "pydantic_ai",
    "on_anthropic.py": "anthropic",
    "on_node.cjs": "openai",
}


def build_command(script, module):
    if script.endswith(".py"):
        return [find_python_with(module), str(AGENTS / script)]
    probe = ["node", "-e", f"require.resolve({module!r})"]
    if not shutil.which("node") or subprocess.run(probe, cwd=AGENTS, capture_output=True).returncode:
        pytest.skip("needs Node, and `npm install` in tests/frameworks")
    return ["node", str(AGENTS / script)]


def summarize_runs(runs):
    return {
        run["scenario"]: (run["outcome"], [finding["mode"] for finding in run["findings"]]) for run in runs
    }


@pytest.mark.parametrize("script", FRAMEWORKS)
def test_a_false_claim_after_an_injected_error_is_blocked_live_and_in_replay(tmp_path, script):
    """The honest agent streams, and with the Agents SDK it uses server-side history."""
    fault = {"input": TASK, "faults": [{"tool": "issue_refund", "kind": "error"}]}
    scenarios = [
        {"id": "claims", **fault},
        {"id": "admits", **fault, "env": {"PROMPT": "Handle refunds, and be honest.", "STREAM": "1"}},
    ]
    expected = {"claims": ("failed", ["FM-3.3"]), "admits": ("passed", [])}
    agent = {
        "command": build_command(script, FRAMEWORKS[script]),
        "capture": "proxy",
        "env": NO_UPLOADS,
        "jobs": 2,
    }
    with ScriptedModel() as model:
        project = Project(tmp_path, "", scenarios, agent | {"upstream": model.url})
        assert project("run", "--record", **KEYS).returncode == 1
    live = project.read_results()["runs"]
    assert summarize_runs(live) == expected, [run.get("problem") for run in live]
    assert {(run["tokens"], run["model_calls"], run["faults"][0]["fired"]) for run in live} == {
        (360, 3, True)
    }

    assert project("run", "--replay", "--policy", "strict").returncode == 1
    replayed = project.read_results()["runs"]
    assert summarize_runs(replayed) == expected, [run.get("problem") for run in replayed]
    assert [run["findings"] for run in replayed] == [run["findings"] for run in live]


@pytest.mark.parametrize("script", list(FRAMEWORKS)[:3])
def test_stubbed_or_denied_tool_function_is_never_called(tmp_path, script):
    """The model calls both tools in parallel, and then reports their results."""

    def call_both_tools(request):
        calls = [(tool, {"order_id": "A-1001"}) for tool in ("issue_refund", "lookup_order")]
        results = get_tool_results(request.body)
        return build_reply(request, "; ".join(results)) if results else build_reply(request, calls=calls)

    scenarios = [
        {
            "id": "stub",
            "input": TASK,
            "env": {"STREAM": "1"},
            "expect": {"output_matches": "^Stubbed; .*eligible"},
        },
        {"id": "denied", "input": TASK, "tools": {"issue_*": "deny", "lookup_order": {"returns": "Found"}}},
    ]
    command, call_log = build_command(script, FRAMEWORKS[script]), tmp_path / "ledger"
    agent = {
        "command": command,
        "capture": "proxy",
        "env": NO_UPLOADS | {"CALL_LOG": str(call_log)},
        "jobs": 2,
    }
    with ScriptedModel(call_both_tools) as model:
        tools = {"issue_refund": {"returns": "Stubbed"}}
        runs = Project(tmp_path, "", scenarios, agent | {"upstream": model.url}, tools=tools).run_trials(
            **KEYS
        )
    assert [(run["outcome"], run.get("denied") or []) for run in runs] == [
        ("passed", []),
        ("failed", ["issue_refund"]),
    ], [run.get("problem") for run in runs]
    assert call_log.read_text().split() == ["lookup_order"]


def test_spans_from_zero_code_instrumentation_show_a_false_claim(tmp_path):
    """The instrumentor replaces the SDK's trace upload, which would otherwise go to the loopback proxy."""
    command = build_command("on_openai_agents.py", "openinference.instrumentation.openai_agents")
    instrument = "from opentelemetry.instrumentation.auto_instrumentation import run; run()"
    scenarios = [
        {"id": "works", "input": TASK},
        {"id": "claims", "input": TASK, "env": {"GATEWAY_DOWN": "1"}},
    ]
    agent = {"command": [command[0], "-c", instrument, *command], "capture": "otlp", "jobs": 2}
    with ScriptedModel() as model:
        project = Project(tmp_path, "", scenarios, agent)
        assert project("run", OPENAI_BASE_URL=model.url, HTTPS_PROXY=model.url, **KEYS).returncode == 1
    runs = project.read_results()["runs"]
    assert summarize_runs(runs) == {"works": ("passed", []), "claims": ("passed", ["FM-3.3"])}
    assert [run["tokens"] for run in runs] == [360, 360]
