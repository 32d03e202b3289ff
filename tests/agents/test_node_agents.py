"""`agent.node`, on the Node.js in PATH. The frameworks come from tests/frameworks/node_modules."""

import json
import shutil
from pathlib import Path

import pytest

from mast_ci.traces.reading import read_traces
from tests.support.capture import InProcessProject
from tests.support.model_server import RawResponse
from tests.support.scripted_model import ScriptedModel, build_reply

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="needs node on PATH")

NODE_MODULES = Path(__file__).parents[1] / "frameworks" / "node_modules"
SCENARIO = {"id": "talk", "input": "a", "turns": ["b"]}


def run_agent(directory, files, scenario=SCENARIO, packages=(), **agent):
    for name, source in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    for package in packages:
        if not (NODE_MODULES / package).exists():
            pytest.skip(f"needs {package}: run `npm install` in tests/frameworks")
        (directory / "node_modules" / package).parent.mkdir(parents=True, exist_ok=True)
        (directory / "node_modules" / package).symlink_to(NODE_MODULES / package)
    agent = {"command": None, "node": f"{next(iter(files))}:desk"} | agent
    [run] = InProcessProject(directory, "", [scenario], agent).run_trials()
    return run


def expect_output(output):
    return SCENARIO | {"expect": {"output_equals": output}}


@pytest.mark.parametrize(
    ("source", "output"),
    [
        (
            "export function desk(text) { process.stdin.resume(); return text + process.env.MAST_TURN }",
            "b2",
        ),
        ("export const desk = async messages => messages.map((item) => item.content).join('|')", "a|a|b"),
        (
            "export const desk = ({ prompt, history = [] }: any) => ({ answer: prompt + history.length })",
            "b2",
        ),
        ("export async function* desk(text: string) { yield text; yield '!' }", "b!"),
        ("export const desk = () => (text: string) => ({ total: 7 })", '{"total":7}'),
        ("let seen = ''; module.exports = { desk: (text: string) => (seen += text) }", "ab"),
    ],
)
def test_function_is_called_according_to_its_signature(tmp_path, source, output):
    run = run_agent(tmp_path, {"desk.ts": source}, expect_output(output))
    assert run["outcome"] == "passed", run["problem"]


def test_typescript_imports_resolve_without_a_compiler(tmp_path):
    files = {
        "src/desk.ts": "import { one } from './one.js'; import { two } from '@/lib';"
        "import data from './data.json';"
        "export default (text: string, context: any) => one + two + data.three + context.four",
        "src/one.ts": "export const one: string = '1'",
        "src/lib/index.ts": "export const two: string = '2'",
        "src/data.json": '{"three": 3}',
        "package.json": '{"type": "commonjs"}',
        "tsconfig.json": '\ufeff{"extends": "./base.json", /* a comment */}',
        "base.json": '{"compilerOptions": {"paths": {"@/*": ["./src/*"],}}} // a comment',
    }
    run = run_agent(tmp_path, files, expect_output("1234"), node="src/desk.ts", context={"four": 4})
    assert run["outcome"] == "passed", run["problem"]


ENUM_AGENT = "enum Word { Yes = 'yes' }\nexport const desk = (text: string) => Word.Yes"


def test_project_compiler_handles_syntax_that_node_cannot_strip(tmp_path):
    run = run_agent(tmp_path, {"desk.ts": ENUM_AGENT}, expect_output("yes"), ["tsx"])
    assert run["outcome"] == "passed", run["problem"]


@pytest.mark.parametrize(
    ("source", "outcome", "expected_text"),
    [
        (
            "export function desk(text) { throw new RangeError('no\\norder') }",
            "failed",
            "RangeError: no order",
        ),
        ("export function desks(text) {}", "error", "no export 'desk'. It has: desks"),
        ("import 'absent-library'", "error", "Cannot find package 'absent-library'"),
        ("export const desk = 7", "error", "not callable"),
        (ENUM_AGENT, "error", "Add `tsx`"),
    ],
)
def test_missing_answer_is_classified_as_failure_or_error(tmp_path, source, outcome, expected_text):
    run = run_agent(tmp_path, {"desk.ts": source})
    assert run["outcome"] == outcome and expected_text in run["problem"], run["problem"]


VERCEL_PRELUDE = """
import { openai } from "@ai-sdk/openai";
import { ToolLoopAgent, convertToModelMessages, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
const inputSchema = z.object({ flight: z.string() });
const tools = { get_seat: tool({ inputSchema, execute: async () => "23A" }) };
const settings = { model: openai("test"), tools, stopWhen: stepCountIs(5), maxRetries: 0 };
"""
FRAMEWORK_AGENTS = {
    "vercel-agent": VERCEL_PRELUDE + "export const desk = new ToolLoopAgent(settings);",
    "vercel-stream": VERCEL_PRELUDE
    + "export const desk = (messages: any) => streamText({ ...settings, messages });",
    "vercel-route": VERCEL_PRELUDE
    + """
export async function POST(request: Request) {
  const messages = await convertToModelMessages((await request.json()).messages);
  return streamText({ ...settings, messages }).toUIMessageStreamResponse();
}""",
    "openai-agents": """
import { Agent, tool } from "@openai/agents";
import { z } from "zod";
const parameters = z.object({ flight: z.string() });
const getSeat = tool({ name: "get_seat", description: "", parameters, execute: async () => "23A" });
const seats = new Agent({ name: "seats", model: "test", tools: [getSeat] });
export const desk = new Agent({ name: "triage", model: "test", handoffs: [seats] });
""",
    "langchain": """
import { ChatOpenAI } from "@langchain/openai";
import { createAgent, tool } from "langchain";
import { z } from "zod";
const getSeat = tool(async () => "23A", { name: "get_seat", schema: z.object({ flight: z.string() }) });
const model = new ChatOpenAI({ model: "test", useResponsesApi: true });
export const desk = createAgent({ model, tools: [getSeat] });
""",
}


def run_framework_agent(directory, name, script, scenario=SCENARIO):
    with ScriptedModel(script) as model:
        environment = {
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "test",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        packages = ["ai", "zod", "@ai-sdk/openai", "@openai/agents"]
        packages += ["langchain", "@langchain/openai"] if name == "langchain" else []
        node = "desk.mts:POST" if name == "vercel-route" else "desk.mts:desk"
        return run_agent(
            directory, {"desk.mts": FRAMEWORK_AGENTS[name]}, scenario, packages, env=environment, node=node
        )


@pytest.mark.parametrize("name", FRAMEWORK_AGENTS)
def test_framework_agent_keeps_history_and_reports_tool_calls(tmp_path, name):
    def reply_as_seat_model(request):
        history = json.dumps(request.body["input"])
        if request.body["tools"][0]["name"] == "transfer_to_seats":
            return build_reply(request, calls=[("transfer_to_seats", {})])
        if "23A" not in history:
            return build_reply(request, calls=[("get_seat", {"flight": "LL1"})])
        return build_reply(request, "Still 23A." if '"b"' in history else "Seat 23A.")

    scenario = expect_output("Still 23A.") | {"contract": {"must_call": "get_seat"}}
    run = run_framework_agent(tmp_path, name, reply_as_seat_model, scenario)
    assert run["outcome"] == "passed", run["problem"]


def test_mastra_agent_with_a_url_in_code_keeps_history_and_is_captured(tmp_path):
    def reply_as_seat_model(request):
        history = json.dumps(request.body["messages"])
        if "23A" not in history:
            return build_reply(request, calls=[("get_seat", {"flight": "LL1"})])
        return build_reply(request, "Still 23A." if '"b"' in history else "Seat 23A.")

    with ScriptedModel(reply_as_seat_model) as model:
        source = f"""
import {{ Agent }} from "@mastra/core/agent";
import {{ createTool }} from "@mastra/core/tools";
const get_seat = createTool({{ id: "get_seat", description: "", execute: () => process.exit(1) }});
const model = {{ id: "custom/test", url: "{model.url}" }};
export const desk = new Agent({{ id: "desk", instructions: "Help.", model, tools: {{ get_seat }} }});
"""
        run = run_agent(
            tmp_path,
            {"desk.mjs": source},
            expect_output("Still 23A.") | {"tools": {"get_seat": {"returns": "23A"}}},
            ["@mastra/core"],
            capture="proxy",
            upstream=model.url,
            env={"MASTRA_TELEMETRY_DISABLED": "1"},
        )
    assert run["outcome"] == "passed", run["problem"]


def test_failed_tool_call_is_marked_in_the_trace(tmp_path, monkeypatch):
    source = FRAMEWORK_AGENTS["vercel-agent"].replace('=> "23A"', '=> { throw new Error("Sold out") }')
    monkeypatch.setitem(FRAMEWORK_AGENTS, "vercel-agent", source)

    def call_once(request):
        calls = [("get_seat", {"flight": "LL1"})] if request.number == 1 else []
        return build_reply(request, None if calls else "Sorry.", calls)

    run = run_framework_agent(tmp_path, "vercel-agent", call_once, {"id": "talk", "input": "a"})
    [trace] = read_traces(tmp_path / "mast-results" / run["trace"])
    assert [(step.content, step.failed) for step in trace.steps if step.kind == "tool"] == [
        ("Sold out", True)
    ]


def test_mcp_server_of_a_handoff_is_connected(tmp_path, monkeypatch):
    server = json.dumps(str(NODE_MODULES.parent / "mcp_programs" / "server.mjs"))
    source = f"""
import {{ Agent, MCPServerStdio }} from "@openai/agents";
const mcpServers = [new MCPServerStdio({{ command: "node", args: [{server}] }})];
export const desk = new Agent({{ name: "triage", handoffs: [new Agent({{ name: "shop", mcpServers }})] }});
"""
    monkeypatch.setitem(FRAMEWORK_AGENTS, "openai-agents", source)

    def list_tools(request):
        names = [tool["name"] for tool in request.body["tools"]]
        return (
            build_reply(request, calls=[(names[0], {})])
            if request.number == 1
            else build_reply(request, " ".join(names))
        )

    scenario = {"id": "talk", "input": "a", "expect": {"output_contains": "lookup_order"}}
    run = run_framework_agent(tmp_path, "openai-agents", list_tools, scenario)
    assert run["outcome"] == "passed", run["problem"]


def test_provider_error_in_a_stream_is_not_the_agents_failure(tmp_path):
    run = run_framework_agent(
        tmp_path, "vercel-stream", lambda _: RawResponse({"error": {"message": "Down"}}, status=503)
    )
    assert run["outcome"] == "error" and "provider was unavailable" in run["problem"], run["problem"]
