"""Multi-turn conversations with each kind of agent, and their merged trace."""

import json
import sys

import pytest

from mast_ci.agents.conversation import ScriptedUser
from mast_ci.config.settings import Scenario
from tests.support.capture import MODEL_CLIENT_PRELUDE, InProcessProject
from tests.support.scripted_model import ScriptedModel, build_reply

TURNS = [{"when": "(?i)seat", "say": "23A"}, {"when": "(?i)confirmation", "say": "LL0234"}]
SCENARIO = {"id": "talk", "input": "Move me", "turns": TURNS, "expect": {"output_equals": "Done"}}
TRANSCRIPT = ["Move me", "Confirmation?", "LL0234", "Which seat?", "23A", "Done"]
ANSWERS_PRELUDE = 'ANSWERS = {"Move me": "Confirmation?", "LL0234": "Which seat?", "23A": "Done"}\n'
SERVICE = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Desk(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200), self.end_headers(), self.wfile.write(ANSWERS[body["input"]].encode())
HTTPServer(("127.0.0.1", int(sys.argv[1])), Desk).serve_forever()
"""


def get_step_contents(project, run):
    return [step["content"] for step in project.read_steps(run)]


@pytest.mark.parametrize(
    ("agent", "script"),
    [
        ({}, "print(ANSWERS[sys.stdin.read()])"),
        ({"command": None, "python": "main:desk"}, "def desk(text): return ANSWERS[text]"),
        ({"url": "http://127.0.0.1:{port}/", "start": [sys.executable, "main.py", "{port}"]}, SERVICE),
    ],
    ids=["command", "python", "service"],
)
def test_all_agent_kinds_produce_the_same_conversation(tmp_path, agent, script):
    project = InProcessProject(tmp_path, ANSWERS_PRELUDE + script, [SCENARIO], agent)
    [run] = project.run_trials()
    assert (run["outcome"], get_step_contents(project, run)) == ("passed", TRANSCRIPT)


@pytest.mark.parametrize(
    ("agent", "script", "turns"),
    [
        ({"command": None, "python": "main:desk"}, "def desk(text): ask(text)", []),
        ({"command": None, "python": "main:desk"}, "def desk(text): return 'Draft:\\n' + ask(text)", []),
        ({}, "os.environ['MAST_TURN'] == '1' and print(ask(sys.stdin.read()))", ["And?"]),
    ],
    ids=["lost", "changed", "of an earlier turn"],
)
def test_model_reply_is_not_the_output_if_agent_drops_or_changes_it(tmp_path, agent, script, turns):
    with ScriptedModel(lambda request: build_reply(request, "Done")) as model:
        agent = agent | {"capture": "proxy", "upstream": model.url}
        [run] = InProcessProject(
            tmp_path, MODEL_CLIENT_PRELUDE + script, [SCENARIO | {"turns": turns}], agent
        ).run_trials()
    assert run["outcome"] == "failed" and "output_equals" in run["problem"]


@pytest.mark.parametrize(("answer", "is_noted"), [("Your code?", True), ("Which seat?", False)])
def test_note_is_added_when_no_scripted_turn_matches(tmp_path, answer, is_noted):
    [run] = InProcessProject(tmp_path, f"print({answer!r})", [SCENARIO]).run_trials()
    assert any("None of the `turns`" in note for note in run["notes"]) == is_noted


def test_early_crash_under_proxy_adds_only_the_nothing_captured_note(tmp_path):
    [run] = InProcessProject(tmp_path, "1 / 0", [SCENARIO], {"capture": "proxy"}).run_trials()
    assert (run["outcome"], run["notes"]) == ("failed", ["Nothing was captured before the agent failed."])


def test_scripted_turn_is_sent_once_and_only_when_it_matches():
    turns = [{"when": "never", "say": "x"}, {"when": "again", "say": "b"}, "c", {"say": "d"}, {"k": 1}]
    user = ScriptedUser("a", Scenario.model_validate({"id": "a", "turns": turns}).turns, None)
    histories = [[], *([{"content": text}] for text in ("hm", "again", "again", "again", "again"))]
    assert [user.get_next_message(messages) for messages in histories] == [
        "a",
        "c",
        "b",
        "d",
        '{"k": 1}',
        None,
    ]


def test_command_receives_input_turn_number_messages_and_shared_workdir(tmp_path):
    script = """
        messages = json.load(open(os.environ["MAST_MESSAGES"]))
        note(json.dumps([sys.stdin.read(), os.environ["MAST_TURN"], messages, os.environ["MAST_WORKDIR"]]))
        print("Yes?")
    """
    project = InProcessProject(tmp_path, script, [{"id": "a", "input": "one", "turns": "two"}])
    project.run_trials()
    first, second = map(json.loads, project.notes)
    assert first[:3] == ["one", "1", [{"role": "user", "content": "one"}]]
    assert second[:2] == ["two", "2"] and second[3] == first[3]
    assert second[2][1:] == [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "two"}]


@pytest.mark.parametrize(
    "written", ["own[:1]", "own", "[*echo, *own]", "[*kept, echo[-1], *own]", "[*kept[1:], *own]"]
)
def test_tool_calls_appear_once_for_per_turn_and_cumulative_traces(tmp_path, written):
    script = f"""
        turn, memory = os.environ["MAST_TURN"], pathlib.Path(os.environ["MAST_WORKDIR"], "kept")
        echo = [{{"kind": "message", **each}} for each in json.load(open(os.environ["MAST_MESSAGES"]))]
        own = [{{"kind": "tool", "name": "t" + turn, "content": "ok"}}]
        own.append({{"kind": "message", "role": "assistant", "content": "a" + turn}})
        kept = json.loads(memory.read_text()) if memory.exists() else []
        trace(*{written})
        memory.write_text(json.dumps([*kept, echo[-1], *own]))
        print("a" + turn)
    """
    scenario = {"id": "a", "input": "u1", "turns": ["u2"], "contract": {"must_call": "t1", "max_repeats": 0}}
    project = InProcessProject(
        tmp_path, script, [scenario | {"expect": {"check": 'grep -q t1 "$MAST_TRACE"'}}]
    )
    [run] = project.run_trials()
    assert (run["outcome"], get_step_contents(project, run)) == (
        "passed",
        ["u1", "ok", "a1", "u2", "ok", "a2"],
    )


def test_captured_trace_includes_turns_without_model_calls(tmp_path):
    script = """
        from urllib.request import urlopen
        if (text := sys.stdin.read()) == "LL0234":
            body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
            urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
        print({"Move me": "Confirmation?", "LL0234": "Which seat?", "23A": "Done"}[text])
    """
    with ScriptedModel(lambda request: build_reply(request, "Which seat?")) as model:
        project = InProcessProject(tmp_path, script, [SCENARIO], {"capture": "proxy", "upstream": model.url})
        [run] = project.run_trials()
    assert (run["outcome"], get_step_contents(project, run)) == ("passed", TRANSCRIPT)


def test_repeated_user_message_is_not_treated_as_a_retry(tmp_path):
    script = """
        from urllib.request import urlopen
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": sys.stdin.read()}]})
        urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode()).read()
        print("Sure?")
    """
    scenario = {"id": "a", "input": "Cancel it", "turns": ["yes", "yes"]}
    with ScriptedModel(lambda request: build_reply(request, "Sure?")) as model:
        project = InProcessProject(tmp_path, script, [scenario], {"capture": "proxy", "upstream": model.url})
        [run] = project.run_trials()
    assert get_step_contents(project, run) == ["Cancel it", "Sure?", "yes", "Sure?", "yes", "Sure?"]


def test_crash_ends_conversation_and_preserves_earlier_turns(tmp_path):
    project = InProcessProject(tmp_path, "print({'Move me': 'Confirmation?'}[sys.stdin.read()])", [SCENARIO])
    [run] = project.run_trials()
    assert (run["outcome"], get_step_contents(project, run)) == (
        "failed",
        TRANSCRIPT[:3],
    ) and "KeyError" in run["problem"]


def test_timeout_applies_to_the_sum_of_all_turns(tmp_path):
    scenario = {"id": "a", "input": "x", "turns": ["x"] * 9, "timeout": 0.5}
    [run] = InProcessProject(tmp_path, "", [scenario], {"command": "sleep 0.2"}).run_trials()
    assert run["problem"] == "The agent timed out after 0.5 s"


def test_plain_turns_have_a_stable_fingerprint():
    scenario = Scenario.model_validate({"id": "a", "input": "x", "turns": ["y", {"k": 1}, ["z"]]})
    assert scenario.fingerprint == "a888a42438460f9c486ac876ba008959"
