"""In real repositories, no side runs a tool that a commit stubs or denies."""

import pytest

from tests.support.project import PYTHON
from tests.support.pull_request import PullRequest, make_scenario
from tests.support.scripted_model import ScriptedModel, build_reply, get_tool_results

AGENT_SCRIPT = """
import json, os, socket
_, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
tools = [{"type": "function", "function": {"name": name}} for name in open("tools.txt").read().split()]
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Go"}], "tools": tools})
connection = socket.create_connection(address.split(":"))
head = f"POST /{path}/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n"
connection.sendall((head + body).encode())
message = json.loads(connection.makefile().read().partition("\\n\\n")[2])["choices"][0]["message"]
for call in message.get("tool_calls") or []:
    print(call["function"]["name"], file=open(os.environ["CALL_LOG"], "a"))
print(open("answer.txt").read())
"""
STUB = {"returns": "Sent"}


def call_every_tool(request):
    if get_tool_results(request.body):
        return build_reply(request, "Done")
    return build_reply(request, calls=[(tool["function"]["name"], {}) for tool in request.body["tools"]])


@pytest.fixture
def create_pull_request(tmp_path):
    with ScriptedModel() as model:
        model.script = call_every_tool
        agent = {"command": [*PYTHON, "agent.py"], "capture": "proxy", "upstream": model.url}
        files = {
            "agent.py": AGENT_SCRIPT,
            "tools.txt": "lookup\nsend_email\nsend_sms\n",
            "answer.txt": "right",
        }
        yield lambda **config: PullRequest(
            tmp_path / "repo",
            files,
            **{"agent": agent, "trials": 1, "scenarios": [make_scenario("a")]} | config,
        )


@pytest.mark.parametrize(
    ("evidence", "pattern"), [("baseline", "send_*"), ("diff", "send_*"), ("diff", "send_email")]
)
def test_candidate_does_not_run_renamed_tool(tmp_path, create_pull_request, evidence, pattern):
    pull_request, call_log = create_pull_request(tools={pattern: STUB}), tmp_path / "calls"
    arguments = ["--against", "main"]
    if evidence == "baseline":
        assert pull_request("run", "--out", tmp_path / "base", CALL_LOG=str(call_log)).exit_code == 0
        arguments = ["--baseline", tmp_path / "base"]
    pull_request.write_files({"tools.txt": "lookup\nnotify_customer\nsend_sms\n"})
    pull_request.commit_all()
    pull_request("run", *arguments, CALL_LOG=str(call_log))
    run = pull_request.read_results()["runs"][0]
    assert run["outcome"] == "error" and "`send_" in run["problem"]
    assert not call_log.exists() or "notify_customer" not in call_log.read_text()


@pytest.mark.parametrize("stubbing_commit", ["base", "candidate"])
def test_control_and_blame_withhold_tool_of_other_commit(tmp_path, create_pull_request, stubbing_commit):
    is_base = stubbing_commit == "base"
    base_scenario = make_scenario("a", tools={"send_email": STUB} if is_base else {})
    pull_request = create_pull_request(scenarios=[base_scenario], control={"blame": True})
    pull_request.write_files({"tools.txt": "lookup\nnotify_customer\nsend_sms\n", "answer.txt": "wrong"})
    pull_request.update_config(
        scenarios=[make_scenario("a", tools={} if is_base else {"notify_customer": STUB})]
    )
    call_log = tmp_path / "calls"
    assert pull_request.run_against_main(CALL_LOG=str(call_log)) == 1
    results, calls = pull_request.read_results(), call_log.read_text().split()
    assert results["blame"][0]["file"] == "answer.txt"
    assert {run["outcome"] for run in results["control_runs"]} == {"passed"}
    assert "lookup" in calls and "send_email" not in calls
    # Only the candidate runs a tool whose stub it dropped.
    assert calls.count("notify_customer") == is_base * len(results["runs"])
    assert ("no longer a stub" in pull_request.warnings) is is_base


def test_blame_does_not_start_unasked_under_proxy(tmp_path, create_pull_request):
    pull_request = create_pull_request()
    pull_request.write_files({"answer.txt": "wrong"})
    assert pull_request.run_against_main(CALL_LOG=str(tmp_path / "calls")) == 1
    assert not pull_request.read_results()["blame"] and "mast-ci blame" in pull_request.comment
