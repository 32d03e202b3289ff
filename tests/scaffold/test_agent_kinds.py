"""Tests what `init` writes for Node.js agents, MCP servers, and instructions or skills for a coding agent."""

import json
import os
import shutil

import pytest
import yaml
from click.testing import CliRunner

from mast_ci.agents.workspace import Workspace
from mast_ci.cli import main
from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError
from tests.scaffold.test_project_detection import read_workflow_steps, root, run_init, write_files

__all__ = ["root"]

VERCEL = 'import { ToolLoopAgent, generateText } from "ai";\nimport { openai } from "@ai-sdk/openai";\n'
AGENTS_SDK = "import { Agent } from '@openai/agents';\n"
AGENT_FILE = {"agent.ts": VERCEL + "export const desk = new ToolLoopAgent({});"}


@pytest.mark.parametrize(
    ("source", "export"),
    [
        (VERCEL + "const desk = new ToolLoopAgent({});\nexport { desk as front };", ":front"),
        (VERCEL + "export async function POST(req) { const { messages } = await req.json() }", ":POST"),
        (VERCEL + "export default new ToolLoopAgent({});", ""),
        (VERCEL + "export function build() {\n  return new ToolLoopAgent({});\n}", ":build"),
        (VERCEL + "export const ask = async (\n  prompt: string,\n  log?: () => void,\n) => 1", ":ask"),
        (VERCEL + "export function go({ messages }: Map<A, B>) { generateText() }", ":go"),
        (AGENTS_SDK + "export const a = Agent.create({ handoffs });\nexport const b = new Agent();", ":a"),
        ("\ufeff" + AGENTS_SDK + "const desk: Agent<C> = new Agent<C>();\r\nexport default desk;\r\n", ""),
    ],
)
def test_typescript_export_is_detected(root, source, export):
    write_files(root, {"src/desk.ts": source, "src/agent.test.ts": AGENT_FILE["agent.ts"]})
    output = run_init()
    config = load_suite(root).config
    assert (config.agent.node, config.agent.capture, config.reuse) == (f"src/desk.ts{export}", "proxy", True)
    assert "OPENAI_API_KEY" in output


@pytest.mark.parametrize(
    ("client", "has_proxy"),
    [
        ("createOpenAI({ baseURL: process.env.OPENAI_BASE_URL })", True),
        ("createOpenAI({ baseURL: 'https://example.com' })", False),
        ("generateText({ model: 'openai/gpt-5' })", False),
    ],
)
def test_proxy_and_reuse_need_a_base_url_from_the_environment(root, client, has_proxy):
    write_files(root, AGENT_FILE | {"model.ts": VERCEL + client, "web.ts": "axios.create({ baseURL })"})
    run_init()
    config = load_suite(root).config
    assert (config.agent.capture == "proxy", bool(config.reuse)) == (has_proxy, has_proxy)


@pytest.mark.parametrize(
    ("files", "engine", "expected"),
    [
        ({}, None, {"node-version": 26}),
        ({}, ">=20", {"node-version": 26}),
        ({}, "^22.18 || 24.x", {"node-version": "^22.18 || 24.x"}),
        ({".nvmrc": "lts/jod\n"}, ">=20", {"node-version-file": ".nvmrc"}),
        ({".tool-versions": "nodejs 24.10.0\n"}, None, {"node-version": "24.10.0"}),
    ],
)
def test_workflow_uses_project_node_version(root, files, engine, expected):
    write_files(root, AGENT_FILE | files | {"package.json": json.dumps({"engines": {"node": engine}})})
    run_init()
    assert read_workflow_steps(root)[1]["with"] == expected


@pytest.mark.parametrize(
    ("script", "commands"), [("tsc", ["npm ci", "npm run build"]), ("next build", ["npm ci"])]
)
def test_workflow_and_control_build_the_agent(root, script, commands):
    manifest = json.dumps({"scripts": {"build": script}})
    write_files(root, AGENT_FILE | {"package.json": manifest, "package-lock.json": "{}"})
    run_init()
    assert load_suite(root).config.control.setup == " && ".join(commands)
    assert read_workflow_steps(root)[2]["run"].splitlines() == commands


@pytest.mark.skipif(not shutil.which("node"), reason="needs node on PATH")
def test_project_without_agent_gets_instructions_and_needs_no_key(root):
    write_files(
        root, {"package.json": "{}", "AGENTS.md": "", "main.ts": AGENTS_SDK + "const desk = new Agent();"}
    )
    output = run_init()
    assert "Add `export`, and write `node: main.ts:desk`" in output and "API_KEY" not in output + run_init()
    assert "env" not in read_workflow_steps(root)[-1]["with"] and not list(root.glob("*.py"))
    assert CliRunner().invoke(main, ["run", "--trials", "1"]).exit_code == 0


SERVERS_FILE = json.dumps({"mcpServers": {"shop": {"command": "shop-server"}}})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("const client = connectMcp(readFileSync('./.mcp.json'))", ".mcp.json"),
        ("// The editor alone uses MCP.", None),
        ("new MCPServerStdio({ fullCommand: 'node shop.js' })", {"shop": {"command": ["node", "shop.js"]}}),
        (
            "mcp({ math: { transport: 'stdio', command: 'uv',\n // a comment\n args: ['run', 'a b.py'] },"
            " other: { command: 'node', args: [path] } })",
            {"math": {"command": ["uv", "run", "a b.py"]}},
        ),
    ],
)
def test_mcp_servers_of_the_agent_are_declared(root, source, expected):
    write_files(root, AGENT_FILE | {"tools.ts": source, ".mcp.json": SERVERS_FILE})
    run_init()
    assert load_suite(root) and yaml.safe_load((root / "mast.yml").read_text()).get("mcp") == expected


EVALS = {
    "skill_name": "charts",
    "evals": [
        {"id": 1, "prompt": "Plot {x}", "expected_output": "A chart", "files": ["evals/files/sales.csv"]},
        {
            "id": 2,
            "prompt": "Explain",
            "expected_output": "",
            "assertions": [{"text": "Is short"}, "Is right"],
        },
    ],
}


@pytest.fixture
def no_coding_agent(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)


@pytest.mark.parametrize(
    ("path", "prefix"), [("", "eval"), ("skills/charts/", "charts"), ("a/b/charts/", "charts")]
)
def test_skill_is_installed_without_its_evals_which_become_scenarios(root, no_coding_agent, path, prefix):
    files = {
        "SKILL.md": "---\nname: charts\n---\n",
        "scripts/agent.py": "import openai, sys\nsys.stdin.read()",
        "evals/evals.json": json.dumps(EVALS),
        "evals/files/sales.csv": "",
    }
    write_files(root, {path + name: text for name, text in files.items()})
    assert "ANTHROPIC_API_KEY" in run_init()
    suite = load_suite(root)
    first, second = suite.scenarios
    assert (first.scenario.id, first.fixture.directory) == (f"{prefix}-1", root / path / "evals/files")
    assert first.scenario.input.startswith("Plot {x}") and "sales.csv" in first.scenario.input
    assert "Is short" in str(second.scenario.expect.rubric) and "A chart" in str(first.scenario.expect.rubric)
    Workspace(root, copy := root.parent / "copy").copy_agent_files(root, suite.config.agent.files)
    assert sorted(str(file.relative_to(copy)) for file in copy.rglob("*") if file.is_file()) == [
        ".claude/skills/charts/SKILL.md",
        ".claude/skills/charts/scripts/agent.py",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Plot"}, "could pass any answer"),
        ({"prompt": "Plot", "expectations": [{"weight": 1}]}, "has no text"),
        ({"prompt": "Plot", "expected_output": "A chart", "files": ["absent.csv"]}, "does not exist"),
        ({"prompt": "Plot", "expected_output": "A chart", "files": ["evals.json"]}, "expected results"),
    ],
)
def test_invalid_eval_is_rejected(root, row, message):
    write_files(root, {"SKILL.md": "", "evals/evals.json": json.dumps({"evals": [row]})})
    run_init()
    with pytest.raises(MastError, match=message):
        load_suite(root)


@pytest.mark.parametrize(
    ("names", "arguments", "program", "package"),
    [
        (["AGENTS.md"], [], "opencode", "opencode-ai"),
        (["CLAUDE.md", ".mcp.json"], [], "claude", "@anthropic-ai/claude-code"),
        (["AGENTS.md"], ["--command", "codex exec -"], "codex", "@openai/codex"),
    ],
)
def test_instructions_get_a_coding_agent_and_a_workspace(
    root, no_coding_agent, names, arguments, program, package
):
    write_files(root, dict.fromkeys(names, SERVERS_FILE))
    run_init(*arguments)
    config = load_suite(root).config
    assert config.agent.command.split()[0] == program and config.workspace == "fixtures/workspace"
    assert [file.source for file in config.agent.files] == names and bool(config.mcp) == (
        ".mcp.json" in names
    )
    assert read_workflow_steps(root)[2]["run"] == f"npm install --global {package}"
