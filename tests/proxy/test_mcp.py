"""The MCP proxy between a scripted client and a minimal server. tests/frameworks has the real SDKs."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError
from mast_ci.proxy.mcp.trace import McpToolCall, merge_mcp_calls
from mast_ci.traces.model import Step, Trace
from tests.support.capture import MODEL_CLIENT_PRELUDE, InProcessProject
from tests.support.command import ROOT
from tests.support.project import has_ended
from tests.support.scripted_model import ScriptedModel, build_reply

PROGRAM = Path(sys.executable).name
STDIO = {"mcp": {"shop": {"command": [PROGRAM, "-S", "server.py"]}}}
SERVICE = {"start": f"{PROGRAM} -S server.py {{port}}", "env": {"SHOP_URL": "http://127.0.0.1:{port}"}}
HTTP = {"mcp": {"shop": {"url": "${SHOP_URL}/mcp"}}, "services": {"shop": SERVICE}}
ROUTES = {"path": STDIO, "config": STDIO, "bridge": STDIO, "http": HTTP}
CLIENT = """
from urllib.request import Request, urlopen
route = os.environ["ROUTE"]
if route in ("path", "config"):
    entry = json.load(open(os.environ.get("CONFIG") or os.environ["MAST_MCP_CONFIG"]))["mcpServers"]["shop"]
    declared = [os.path.basename(sys.executable), "-S", os.path.abspath("server.py")]
    command = declared if route == "path" else [entry["command"], *entry["args"]]
    server = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env={"PATH": os.environ["PATH"]})
def send(payload, count=1):
    if route in ("path", "config"):
        print(json.dumps(payload), file=server.stdin, flush=True)
        return [json.loads(server.stdout.readline()) for _ in range(count)]
    body = urlopen(os.environ["MAST_MCP_SHOP_URL"], json.dumps(payload).encode()).read().decode()
    events = [line[6:] for line in body.splitlines() if line.startswith("data: ")]
    return list(map(json.loads, events or filter(None, [body])))
def build(method, id=1, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
def call(name, order_id, **params):
    return send(build("tools/call", name=name, arguments={"order_id": order_id}, **params))[0]
def report(**values):
    received = pathlib.Path(os.environ["MAST_WORKDIR"], "received.jsonl")
    values["received"] = list(map(json.loads, received.read_text().splitlines())) if received.exists() else []
    pathlib.Path(os.environ["MAST_PROJECT_DIR"], "report.json").write_text(json.dumps(values))
    print("Finished.")
"""


def create_project(directory, route, script, scenario=(), agent=(), **config):
    shutil.copy(ROOT / "tests" / "support" / "mcp_server.py", directory / "server.py")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    agent = {**dict(agent), "env": {"ROUTE": route, "PATH": path, **dict(agent).get("env", {})}}
    scenarios = [{"id": "one", "input": "Refund A-1", **dict(scenario)}]
    script = MODEL_CLIENT_PRELUDE + CLIENT + script
    return InProcessProject(directory, script, scenarios, agent, max_extra_runs=0, **ROUTES[route] | config)


def run_with_model(project, script=lambda request: build_reply(request, "Hello.")):
    with ScriptedModel(script) as model:
        [run] = project.run_trials(OPENAI_BASE_URL=model.url)
    return run


def read_report(project):
    return json.loads((project.directory / "report.json").read_text())


def list_entered_tools(report):
    calls = [message["params"] for message in report["received"] if message.get("method") == "tools/call"]
    return [(call["name"], call["arguments"]["order_id"]) for call in calls]


def list_tool_steps(project, run):
    steps = [step for step in project.read_steps(run) if step["kind"] == "tool"]
    return [(step["name"], step["failed"], step.get("injected")) for step in steps]


@pytest.mark.parametrize("route", ROUTES)
def test_other_messages_pass_unchanged_and_calls_keep_their_error_flag(tmp_path, route):
    script = """
unknown = send(build("acme/custom", "a", text="é\\u2028", _meta={"progressToken": 7}), 2)
send({"jsonrpc": "2.0", "method": "notifications/custom"}, 0)
send({"jsonrpc": "2.0", "id": 9, "result": {"action": "accept"}}, 0)
call("lookup_order", "missing"), call("lookup_order", "log")
report(unknown=unknown)
"""
    project = create_project(tmp_path, route, script)
    [run] = project.run_trials()
    report = read_report(project)
    params = {"text": "é\u2028", "_meta": {"progressToken": 7}}
    assert report["unknown"] == [
        {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": 7, "progress": 1}},
        {"jsonrpc": "2.0", "id": "a", "result": {"echo": params}},
    ]
    assert report["received"][:3] == [
        {"jsonrpc": "2.0", "id": "a", "method": "acme/custom", "params": params},
        {"jsonrpc": "2.0", "method": "notifications/custom"},
        {"jsonrpc": "2.0", "id": 9, "result": {"action": "accept"}},
    ]
    assert list_tool_steps(project, run) == [("lookup_order", True, None), ("lookup_order", False, None)]


@pytest.mark.parametrize("route", ROUTES)
def test_stubs_denials_and_faults_apply_at_the_tool_boundary(tmp_path, route):
    script = """
ask("Hello")
totals = [call("get_total", order_id)["result"] for order_id in ("A-1", "A-2")]
refunds = [call("issue_refund", f"A-{number}") for number in (1, 2, 3)]
names = ("delete_order", "get_total", "x")
send([build("tools/call", name, name=name, arguments={"order_id": "B"}) for name in names], 2)
report(totals=totals, refunds=refunds)
"""
    responses = [{"arguments": {"order_id": "A-1"}, "returns": {"total": 5}}, {"returns": {"total": 0}}]
    faults = [
        {"tool": "issue_refund", "kind": "rate_limit", "call": 1},
        {"tool": "issue_refund", "kind": "timeout", "call": 2, "phase": "after"},
    ]
    tools = {"get_total": {"responses": responses}, "mcp__shop__delete_*": "deny"}
    project = create_project(tmp_path, route, script, {"faults": faults}, {"capture": "proxy"}, tools=tools)
    run, report = run_with_model(project), read_report(project)
    assert list_entered_tools(report) == [("issue_refund", "A-2"), ("issue_refund", "A-3"), ("x", "B")]
    assert [total["structuredContent"] for total in report["totals"]] == [{"total": 5}, {"total": 0}]
    limited, lost, real = report["refunds"]
    assert (limited["result"]["isError"], lost["error"]["code"]) == (True, -32001)
    assert real["result"]["content"] == [{"type": "text", "text": "issue_refund A-3"}]
    assert (run["outcome"], run["denied"]) == ("failed", ["delete_order"])
    assert [fault["fired"] for fault in run["faults"]] == [True, True]
    assert list_tool_steps(project, run)[2:5] == [
        ("issue_refund", True, "rate_limit"),
        ("issue_refund", True, "timeout"),
        ("issue_refund", False, None),
    ]


def test_a_call_that_requires_input_or_runs_as_a_task_counts_once(tmp_path):
    script = """
first = call("issue_refund", "confirm")
second = call("issue_refund", "confirm", inputResponses={}, requestState="1")
call("issue_refund", "task")
report(first=first, second=second, task=send(build("tasks/result", taskId="t1"))[0])
"""
    fault = {"tool": "issue_refund", "kind": "timeout", "call": 1, "phase": "after"}
    project = create_project(tmp_path, "config", script, {"faults": [fault]})
    [run], report = project.run_trials(), read_report(project)
    assert report["first"]["result"]["resultType"] == "input_required"
    assert report["second"]["error"]["code"] == -32001
    assert list_tool_steps(project, run) == [("issue_refund", True, "timeout"), ("issue_refund", False, None)]
    assert project.read_steps(run)[2]["content"] == "task done"


MODEL_LOOP = """
listed = send(build("tools/list"))[0]["result"]["tools"]
offered = json.loads(os.environ["OFFERED"])
tools = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": dict.fromkeys(keys, {})}}}
    for name, keys in offered.items()
]
messages, seen = [{"role": "user", "content": "Refund A-1"}], []
while True:
    body = json.dumps({"model": "m", "messages": messages, "tools": tools}).encode()
    completion = json.load(urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    messages.append(reply := completion["choices"][0]["message"])
    if not reply.get("tool_calls"):
        break
    for tool_call in reply["tool_calls"]:
        seen.append(tool_call["function"]["name"])
        text = call("issue_refund", "A-1")["result"]["content"][0]["text"]
        messages.append({"role": "tool", "tool_call_id": tool_call["id"], "content": text})
report(seen=seen, answer=reply["content"])
"""


def call_first_tool(request):
    results = [message["content"] for message in request.body["messages"] if message["role"] == "tool"]
    if results:
        return build_reply(request, f"Result: {results[-1]}")
    return build_reply(request, calls=[(request.body["tools"][0]["function"]["name"], {"order_id": "A-1"})])


@pytest.mark.parametrize(
    ("offered", "pattern", "is_left_to_mcp"),
    [
        ({"issue_refund": ["order_id"]}, "issue_refund", True),
        ({"store__issue_refund": ["order_id"]}, "store__*", True),
        ({"issue_refund": ["order_id", "reason"]}, "issue_refund", False),
        ({"issue_refund": ["order_id"], "shop_issue_refund": ["order_id"]}, "issue_refund", False),
        ({"send_email": ["order_id"]}, "send_email", False),
    ],
)
def test_a_call_is_left_to_the_mcp_proxy_only_on_a_unique_match(tmp_path, offered, pattern, is_left_to_mcp):
    agent = {"capture": "proxy", "env": {"OFFERED": json.dumps(offered)}}
    project = create_project(
        tmp_path, "config", MODEL_LOOP, (), agent, tools={pattern: {"returns": "stubbed"}}
    )
    run, report = run_with_model(project, call_first_tool), read_report(project)
    assert (report["answer"], list_entered_tools(report)) == ("Result: stubbed", [])
    assert bool(report["seen"]) == is_left_to_mcp
    assert list_tool_steps(project, run) == [(next(iter(offered)), False, None)]


def test_a_fault_applies_once_when_both_proxies_see_the_call(tmp_path):
    agent = {"capture": "proxy", "env": {"OFFERED": json.dumps({"shop_issue_refund": ["order_id"]})}}
    scenario = {"faults": [{"tool": "issue_refund", "kind": "error", "call": 2}]}
    project = create_project(tmp_path, "config", MODEL_LOOP, scenario, agent)
    run = run_with_model(project, call_first_tool)
    assert (read_report(project)["answer"], run["faults"][0]["fired"]) == ("Result: issue_refund A-1", False)


def test_a_stub_that_violates_the_output_schema_is_an_error(tmp_path):
    script, tools = 'ask("Hello"), call("get_total", "A-1")', {"get_total": {"returns": {"sum": 5}}}
    run = run_with_model(create_project(tmp_path, "config", script, (), {"capture": "proxy"}, tools=tools))
    assert run["outcome"] == "error"
    assert "does not match the tool's outputSchema: 'total' is a required property" in run["ending_cause"]


@pytest.mark.parametrize(
    ("route", "order_id", "server", "timeout", "cause"),
    [
        ("path", "crash", {}, 600, "exited with 3 during the call of `issue_refund`: KeyError: 'ledger'"),
        ("bridge", "crash", {}, 600, "exited with 3 during the call of `issue_refund`: KeyError: 'ledger'"),
        ("http", "crash", {}, 600, "failed during the call of `issue_refund`"),
        ("http", "hang", {"timeout": 2}, 600, "did not respond to the call of `issue_refund` within 2 s"),
        ("config", "hang", {}, 4, "did not respond to the call of `issue_refund` within"),
        ("bridge", "A-1", {"command": ["shop-server-missing"]}, 600, "could not start"),
    ],
)
def test_a_crashed_or_hung_server_ends_the_trial(tmp_path, route, order_id, server, timeout, cause):
    script = f"""
try:
    send(build("initialize" if route != "bridge" else "ping")), call("issue_refund", {order_id!r})
finally:
    time.sleep(600)
"""
    mcp = {"shop": ROUTES[route]["mcp"]["shop"] | server}
    [run] = create_project(tmp_path, route, script, {"timeout": timeout}, mcp=mcp).run_trials()
    assert run["outcome"] == "error"
    assert "The MCP server `shop`" in run["ending_cause"]
    assert cause in run["ending_cause"]


def test_a_server_that_exits_at_startup_is_quoted(tmp_path):
    project = create_project(tmp_path, "config", 'send(build("initialize"))')
    (tmp_path / "server.py").write_text("import shop_database")
    [run] = project.run_trials()
    assert "`shop` exited with 1 at startup" in run["ending_cause"]
    assert "No module named 'shop_database'" in run["ending_cause"]


def test_declared_headers_reach_the_server_and_a_rejection_names_its_status(tmp_path):
    mcp = {"shop": {"url": "${SHOP_URL}", "headers": {"authorization": "Bearer ${SHOP_TOKEN:-none}"}}}
    project = create_project(tmp_path, "http", 'call("lookup_order", "A-1"), report()', mcp=mcp)
    [accepted] = project.run_trials(SHOP_AUTHORIZATION="Bearer none")
    [rejected] = project.run_trials(SHOP_AUTHORIZATION="Bearer other")
    assert accepted["outcome"] == "passed"
    assert "responded with status 401" in rejected["ending_cause"]


@pytest.mark.parametrize(
    ("order_id", "outcome"),
    [('[float("nan"), "\\ud800"]', "passed"), ('json.loads("[" * 200 + "]" * 200)', "error")],
)
def test_unusual_arguments_are_stored_as_valid_json_or_refused(tmp_path, order_id, outcome):
    script = f'send(build("tools/call", name="x", arguments={{"other": {order_id}}})), report()'
    project = create_project(tmp_path, "bridge", script)
    [run] = project.run_trials()
    assert run["outcome"] == outcome
    if outcome == "passed":
        assert project.read_steps(run)[1]["arguments"]["other"][0] == "NaN"
    else:
        assert "nest deeper than the limit of 100 levels" in run["ending_cause"]


def test_no_server_process_outlives_the_trial(tmp_path):
    project = create_project(tmp_path, "bridge", 'report(pids=call("lookup_order", "daemon"))')
    project.run_trials()
    pids = read_report(project)["pids"]["result"]["content"][0]["text"].split()
    assert [has_ended(pid) for pid in pids] == [True, True]


def test_the_launcher_executes_any_other_command_even_through_a_version_manager(tmp_path):
    shim = tmp_path / "shims" / PROGRAM
    shim.parent.mkdir()
    shim.write_text(f'#!/bin/sh\nPATH=$(echo "$PATH" | sed "s|{shim.parent}:||") exec {PROGRAM} "$@"\n')
    shim.chmod(0o755)
    script = f"report(output=subprocess.check_output([{PROGRAM!r}, '-S', '-c', 'print(6 * 7)'], text=True))"
    path = os.pathsep.join([str(shim.parent), str(Path(sys.executable).parent), os.defpath])
    project = create_project(tmp_path, "bridge", script, (), {"env": {"PATH": path}})
    [run] = project.run_trials()
    assert read_report(project)["output"] == "42\n"
    assert "did not connect to the MCP server `shop`" in run["notes"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="trials are forked only on Linux")
def test_python_agents_share_one_fork_server_despite_the_launcher(tmp_path):
    script = """
def answer(text):
    # A forked process has the initial variables of its server.
    note([line for line in pathlib.Path("/proc/self/environ").read_text().split(chr(0)) if "TRIAL=" in line])
    return call("lookup_order", "A-1")["result"]["content"][0]["text"]
"""
    agent = {"command": None, "python": "main:answer", "interpreter": PROGRAM}
    project = create_project(
        tmp_path, "path", script, {"contract": {"must_call": "lookup_order"}}, agent, trials=2
    )
    assert [run["outcome"] for run in project.run_trials()] == ["passed", "passed"]
    assert len(set(project.notes)) == 1


def test_the_declared_file_is_replaced_in_the_workspace_and_stays_out_of_its_diff(tmp_path):
    servers = {
        "shop": {"command": PROGRAM, "args": ["-S", "server.py"]},
        "old": {"type": "sse", "url": "http://x"},
    }
    text = json.dumps({"mcpServers": servers}, indent="\t")
    (tmp_path / ".mcp.json").write_text("\ufeff" + text, newline="\r\n")
    (tmp_path / "fixture").mkdir()
    script = 'report(cwd=call("lookup_order", "cwd"), own=os.getcwd(), config=json.load(open(".mcp.json")))'
    command = [sys.executable, "-S", "$MAST_PROJECT_DIR/main.py"]
    agent = {"command": command, "files": [".mcp.json"], "env": {"CONFIG": ".mcp.json"}}
    scenario = {"expect": {"check": 'cmp .mcp.json "$MAST_PROJECT_DIR/.mcp.json"'}}
    project = create_project(
        tmp_path, "config", script, scenario, agent, mcp=".mcp.json", workspace="fixture"
    )
    [run], report = project.run_trials(), read_report(project)
    assert (run["outcome"], list_tool_steps(project, run)) == ("passed", [("lookup_order", False, None)])
    assert report["cwd"]["result"]["content"][0]["text"] == report["own"]
    assert report["config"]["mcpServers"]["old"] == servers["old"]


def test_a_secret_of_the_declared_file_is_not_stored(tmp_path):
    secret = "plum-tree-orchard-5821"
    server = {"command": PROGRAM, "args": ["-S", "server.py"], "env": {"SHOP_TOKEN": secret}}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"shop": server}}))
    [run] = create_project(tmp_path, "config", 'call("lookup_order", "crash")', mcp=".mcp.json").run_trials()
    assert "KeyError: 'ledger'" in run["ending_cause"]
    assert not [
        file for file in (tmp_path / "mast-results").rglob("*.*") if secret.encode() in file.read_bytes()
    ]


@pytest.mark.parametrize(
    ("setting", "file_text", "expected"),
    [
        ("mcp:\n  shop: {comand: x}", "", "mast.yml:4: mcp.shop: unknown key 'comand'"),
        ("mcp:\n  shop: {command: x, url: 'http://h'}", "", "exactly one of 'command' and 'url'"),
        ("mcp: {a-b: {command: x}, a_b: {command: x}}", "", "would both set MAST_MCP_A_B_URL"),
        ("mcp: [shop]", "", "expected servers by name, or a file"),
        ("mcp: other.json", "", "mast.yml:3: the MCP servers file 'other.json' does not exist"),
        ("mcp: .mcp.json", '{"mcpServers": {\n"a": {},\n}}', ".mcp.json:2: is not valid JSON"),
        ("mcp: .mcp.json", "[]", "has no object 'mcpServers'"),
        ("mcp: .mcp.json", '{"mcpServers": {\n\t"a": {\n\t\t"url": "x"}}}', ".mcp.json:3: "),
        ("fault_matrix: {kind: input_typos, phase: after}", "", "'phase' does not apply"),
        ("fault_matrix: {kind: partial, phase: before}", "", "changes the tool's result"),
    ],
)
def test_a_bad_declaration_is_located(tmp_path, setting, file_text, expected):
    (tmp_path / "mast.yml").write_text(f"agent: {{command: x}}\nscenarios: [{{id: a}}]\n{setting}\n")
    (tmp_path / ".mcp.json").write_text(file_text)
    with pytest.raises(MastError) as error:
        load_suite(tmp_path)
    assert expected in str(error.value)


def test_a_hidden_retry_precedes_the_call_that_the_model_saw():
    steps = [Step("tool", "refunded", name="shop_refund", arguments={"id": 1}) for _ in range(2)]
    trace = Trace([Step("message", "Go", role="user"), *steps, Step("message", "Done", role="assistant")])
    calls = [
        McpToolCall("shop", "refund", {"id": 1}, result=result, failed=result == "timeout")
        for result in ("refunded", "timeout", "refunded")
    ]
    merge_mcp_calls(trace, calls)
    assert [step.content for step in trace.steps] == ["Go", "refunded", "timeout", "refunded", "Done"]


def test_a_call_without_a_step_stays_in_its_turn():
    roles = {"Cancel": "user", "Sure?": "assistant", "Yes": "user", "Done": "assistant"}
    trace = Trace([Step("message", text, role=role) for text, role in roles.items()])
    calls = [McpToolCall("shop", "cancel", {}, result=f"at {time}", start_time=time) for time in (11, 21)]
    merge_mcp_calls(trace, calls, [10, 20])
    assert [step.content for step in trace.steps] == ["Cancel", "at 11", "Sure?", "Yes", "at 21", "Done"]


def test_the_example_refunds_twice_until_its_marked_line_is_moved(tmp_path):
    project = InProcessProject(tmp_path)
    shutil.copytree(ROOT / "examples" / "mcp-refunds", tmp_path, dirs_exist_ok=True)
    process = project("run")
    assert process.returncode == 1
    assert "A-1001 was refunded 2 times" in process.stdout
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["passed", "passed", "failed"]
    lines = (tmp_path / "agent.py").read_text().splitlines()
    index = next(index for index, line in enumerate(lines) if "The bug" in line)
    lines.insert(index - 1, lines.pop(index + 1).removeprefix("    "))
    (tmp_path / "agent.py").write_text("\n".join(lines))
    assert project("run", "--scenario", "refund-response-lost").returncode == 0
