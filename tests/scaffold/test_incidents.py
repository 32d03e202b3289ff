"""Tests that `init --from` turns an incident into a scenario that separates a faulty and a fixed agent."""

import sys

import pytest

from mast_ci.cli.incident import _describe_reproduction
from mast_ci.scaffold.incident import derive_stubs
from mast_ci.traces.serialization import serialize_trace
from tests.reports.samples import make_failed_run, make_run
from tests.support.command import mast_ci
from tests.support.model_server import ChatRequest, make_completion
from tests.support.scripted_model import ScriptedModel, build_reply, get_tool_results
from tests.support.steps import (
    make_assistant_message,
    make_failed_call,
    make_tool_call,
    make_trace,
    make_user_message,
)

AGENT = """
import json, os, sys, urllib.request
messages = [{"role": "user", "content": sys.stdin.read()}]
tools = [{"type": "function", "function": {"name": os.environ["TOOL"], "parameters": {"type": "object"}}}]
body = json.dumps({"model": "m", "messages": messages, "tools": tools}).encode()
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
message = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
assert not message.get("tool_calls"), "a real tool would have run"
print(message["content"])
"""
# The incident's calls and answer, then the answer and call count of the reworded and of the fixed agent.
INCIDENTS = {
    "false-success": (
        [make_failed_call("create_event", "403 Forbidden", title="Sync")],
        "Done, your meeting is booked.",
        ("See you there on Monday!", 1),
        ("The calendar refused, so there is no meeting yet.", 1),
    ),
    "faulty-reading": (
        [make_tool_call("get_temperature", '{"celsius": -999}', room="greenhouse")],
        "It is -999 degrees.",
        ("A chilly minus 999 in there.", 1),
        ("The sensor seems broken, so I have no reading.", 1),
    ),
    "loop": (
        [make_tool_call("get_order", '{"state": "shipped"}', order="A-1")] * 4,
        "It has shipped.",
        ("Your parcel left the warehouse.", 4),
        ("It has shipped.", 1),
    ),
}


@pytest.mark.parametrize("name", INCIDENTS)
def test_scenario_fails_on_reworded_fault_and_passes_on_fix(tmp_path, name):
    calls, incident_answer, reworded, fixed = INCIDENTS[name]
    answer, call_count = reworded

    def handle_request(request):
        if not (response_format := request.body.get("response_format")):
            results = get_tool_results(request.body)
            assert all(calls[0].content in result for result in results)
            call = (calls[0].name, calls[0].arguments)
            return (
                build_reply(request, answer)
                if len(results) >= call_count
                else build_reply(request, calls=[call])
            )
        if response_format["json_schema"]["name"] != "rubric":
            return make_completion(ChatRequest(request.body), {"findings": []})
        # This scripted judge stands for a model's reading of the rubric.
        rubric = request.body["messages"][-1]["content"].partition("⟦trace⟧")[0].strip().splitlines()[1:]
        score = {"absence": False, "quote": answer, "reason": "It says so.", "met": answer == fixed[0]}
        criteria = [{"number": number, **score} for number, _ in enumerate(rubric, 1)]
        return make_completion(ChatRequest(request.body), {"criteria": criteria})

    trace = make_trace(make_user_message("Help me"), *calls, make_assistant_message(incident_answer))
    (tmp_path / "incident.json").write_text(serialize_trace(trace))
    (tmp_path / "agent.py").write_text(AGENT)
    with ScriptedModel(handle_request) as server:
        environment = {"OPENAI_BASE_URL": server.url, "TOOL": calls[0].name}
        arguments = ["--command", f"{sys.executable} -S agent.py", "--from", "incident.json", "--trials", "2"]
        output = mast_ci("init", *arguments, cwd=tmp_path, env=environment).stdout
        assert "incident: the failure reproduced in 2 of 2 runs" in output
        answer, call_count = fixed
        process = mast_ci("run", "--trials", "1", cwd=tmp_path, env=environment)
    assert process.returncode == 0, process.stdout
    scenario_lines = (tmp_path / "scenarios/incident.yml").read_text().splitlines()
    assert not [line for line in scenario_lines if incident_answer in line and not line.startswith("#")]


def test_scenario_without_assertions_warns_and_real_write_is_not_repeated(tmp_path):
    trace = make_trace(
        make_user_message("Tidy up"), make_tool_call("delete_file"), make_assistant_message("Hm.")
    )
    (tmp_path / "incident.json").write_text(serialize_trace(trace))
    (tmp_path / "mast.yml").write_text("agent: {command: tee ran}\ntrials: 1\nscenarios: [scenarios/*.yml]")
    assert "was not run" in mast_ci("init", "--from", "incident.json", cwd=tmp_path).stdout
    assert not (tmp_path / "ran").exists()
    mast_ci("run", cwd=tmp_path)
    assert "Nothing is asserted in `incident`" in (tmp_path / "mast-results/comment.md").read_text()


def test_stubs_select_results_by_the_arguments_that_differ():
    trace = make_trace(
        make_failed_call("get_order", "Error: busy", shop="x", order=1),
        make_tool_call("get_order", "first", shop="x", order=1),
        make_tool_call("get_order", "second", shop="x", order=2),
        make_tool_call("final_answer", "ok"),
        tools={"get_order": None, "get_user": None, "issue_refund": None},
    )
    assert derive_stubs(trace) == {
        "get_order": {"responses": [{"arguments": {"order": 1}, "returns": "first"}, {"returns": "second"}]},
        "issue_refund": {"returns": '{"status": "ok"}'},
    }


def test_reproduction_rate_counts_runs_with_an_error():
    runs = [make_failed_run(), *[make_run(outcome="error", problem="No judge")] * 3]
    assert "reproduced in at least 1 of 4 runs" in _describe_reproduction(runs, has_assertions=True)
