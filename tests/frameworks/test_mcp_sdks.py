"""The official MCP SDKs, as clients and as servers, and two agent frameworks, through the MCP proxy.

By default a few combinations run, which cover each client, server and route. MAST_CI_MCP_MATRIX=1 runs all.
"""

import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.capture import InProcessProject
from tests.support.frameworks import find_python_with
from tests.support.scripted_model import ScriptedModel, build_reply, get_tool_results

PROGRAMS = Path(__file__).parent / "mcp_programs"
CLIENTS = {
    "python": ("on_python_sdk.py", "mcp", "auto"),
    "python-legacy": ("on_python_sdk.py", "mcp", "legacy"),
    "typescript": ("on_typescript_sdk.mjs", "mcp", "auto"),
    "typescript-legacy": ("on_typescript_sdk.mjs", "mcp", "legacy"),
    "openai-agents": ("on_openai_agents.py", "agents", ""),
    "pydantic-ai": ("on_pydantic_ai.py", "fastmcp", ""),
}
"""The script, the Python module that it needs, and the SDK's mode of version negotiation."""
SERVERS = {"python": "server.py", "typescript": "server.mjs"}
ROUTES = ("path", "config", "bridge", "http")
"""The first two use stdio on both sides, `bridge` is HTTP to stdio, and `http` is HTTP on both sides."""
REPRESENTATIVE_COMBINATIONS = [
    ("python", "typescript", "bridge"),
    ("typescript-legacy", "python", "http"),
    ("openai-agents", "typescript", "path"),
    ("pydantic-ai", "typescript", "config"),
]
TOOLS = {
    "cancel_order": {"returns": {"status": "stubbed"}},
    "notify_customer": {"responses": [{"arguments": {"order_id": "A-1"}, "returns": "queued"}]},
    "delete_order": "deny",
}
FAULTS = [
    {"tool": "issue_refund", "kind": "timeout", "phase": "after"},
    {"tool": "charge_fee", "kind": "error"},
]
EXPECTED_STEPS = {
    "lookup_order": ("eligible", False),
    "cancel_order": ("stubbed", False),
    "notify_customer": ("queued", False),
    "issue_refund": ("timed out", True),
    "charge_fee": ("internal error", True),
    "delete_order": ("not allowed", True),
}
"""The text in the result of each call, and its error flag."""


def find_interpreter(script, module="mcp"):
    if script.endswith(".py"):
        return find_python_with(module)
    probe = ["node", "-e", "require.resolve('@modelcontextprotocol/client')"]
    if not shutil.which("node") or subprocess.run(probe, cwd=PROGRAMS, capture_output=True).returncode:
        pytest.skip("needs Node, and `npm install` in tests/frameworks")
    return shutil.which("node")


@pytest.mark.parametrize(
    ("client", "server", "route"),
    list(itertools.product(CLIENTS, SERVERS, ROUTES))
    if os.environ.get("MAST_CI_MCP_MATRIX")
    else REPRESENTATIVE_COMBINATIONS,
)
def test_approval_and_error_handling_run_while_stubbed_tools_do_not(tmp_path, client, server, route):
    script, module, mode = CLIENTS[client]
    interpreter, server_file = Path(find_interpreter(SERVERS[server])), str(PROGRAMS / SERVERS[server])
    environment = {
        "ROUTE": route,
        "MODE": mode,
        "SERVER_ENTRY": json.dumps({"command": interpreter.name, "args": [server_file]}),
        "PATH": os.pathsep.join([str(interpreter.parent), os.defpath]),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    config = {"mcp": {"shop": {"command": [interpreter.name, server_file]}}}
    if route == "http":
        service = {
            "start": [str(interpreter), server_file, "{port}"],
            "env": {"URL": "http://127.0.0.1:{port}"},
        }
        config = {"mcp": {"shop": {"url": "${URL}/mcp"}}, "services": {"shop": service}}
    agent = {"command": [find_interpreter(script, module), str(PROGRAMS / script)], "capture": "proxy"}
    scenario = {"id": "one", "input": "Handle order A-1", "faults": FAULTS, "timeout": 300}
    project = InProcessProject(
        tmp_path, "", [scenario], agent | {"env": environment}, tools=TOOLS, max_extra_runs=0, **config
    )
    expected = EXPECTED_STEPS | ({"confirm_order": ("confirmed sampled", False)} if mode else {})
    prefix = "store_" if client == "pydantic-ai" else ""

    def call_next_tool(request):
        names = list(expected)[len(get_tool_results(request.body)) :][:1]
        calls = [(prefix + name, {"order_id": "A-1"}) for name in names]
        return build_reply(request, None if calls else "I could not complete this.", calls)

    with ScriptedModel(call_next_tool) as model:
        [run] = project.run_trials(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="unused")

    def read_events(kind):
        return (tmp_path / kind).read_text().splitlines()

    assert (run["ending"], run.get("ending_cause")) == ("finished", None)
    assert (run["outcome"], run["denied"]) == ("failed", [f"{prefix}delete_order"])
    assert read_events("entered") == ["lookup_order", "issue_refund"]
    assert read_events("approved") == list(expected)
    # The Agents SDK gives a result with `isError` to the model, and only a JSON-RPC error to its handler.
    assert (
        read_events("handled")
        == ["issue_refund", "charge_fee", "delete_order"][: 1 if module == "agents" else 3]
    )
    steps = [step for step in project.read_steps(run) if step["kind"] == "tool"]
    for step, (name, (text, is_failed)) in zip(steps, expected.items(), strict=True):
        assert (step["name"], step["failed"]) == (prefix + name, is_failed)
        assert text in step["content"]
    if mode:
        assert read_events("version") == ["2026-07-28" if mode == "auto" else "2025-11-25"]
    if mode and (client.startswith("python") or server == "typescript"):
        assert read_events("progress") == ["1/2"]
