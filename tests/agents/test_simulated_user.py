"""A scenario's `user`."""

import json

import pytest

from tests.support.capture import InProcessProject
from tests.support.model_server import make_error_response
from tests.support.scripted_model import ScriptedModel, build_reply

AGENT_SCRIPT = """
    from urllib.request import Request, urlopen
    body = json.dumps({"model": "desk", "messages": json.load(open(os.environ["MAST_MESSAGES"]))}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    asked = Request(url, body, {"Content-Type": "application/json"})
    print(json.load(urlopen(asked))["choices"][0]["message"]["content"])
"""
USER = {"goal": "Get a window seat", "knows": {"confirmation": "LL0234"}, "persona": "Terse"}
SCENARIO = {"id": "seat", "input": "My trip is a mess.", "user": USER, "expect": {"output_contains": "23A"}}


def reply_as_agent_or_user(request):
    last = request.body["messages"][-1]["content"]
    if request.body["model"] == "desk":
        return build_reply(request, "You have 23A." if "LL0234" in last else "Your confirmation?")
    turn = {"say": "", "done": True} if "23A" in last else {"say": f"LL0234 ({request.number})"}
    return build_reply(request, json.dumps(turn))


@pytest.fixture
def model():
    with ScriptedModel(reply_as_agent_or_user) as server:
        yield server


def create_project(directory, model, scenario=SCENARIO, judge="actor", **config):
    agent = {"capture": "proxy", "upstream": model.url}
    return InProcessProject(
        directory, AGENT_SCRIPT, [scenario], agent, judge={"model": judge, "base_url": model.url}, **config
    )


def get_user_requests(model):
    formats = ((request, request.body.get("response_format")) for request in model.requests)
    return [
        request.body
        for request, response_format in formats
        if response_format and response_format["json_schema"]["name"] == "user"
    ]


def test_simulated_user_runs_per_trial_and_outside_the_agent_trace(tmp_path, model):
    project = create_project(tmp_path, model, trials=2)
    runs = project.run_trials()
    first, second = ([step["content"] for step in project.read_steps(run)] for run in runs)
    assert first == ["My trip is a mess.", "Your confirmation?", "LL0234 (2)", "You have 23A."] != second
    assert [(run["outcome"], run["model_calls"], run["tokens"]) for run in runs] == [("passed", 2, 240)] * 2
    assert project.read_results()["judge"]["usage"]["requests"] == len(get_user_requests(model)) == 4
    assert all(fact in json.dumps(get_user_requests(model)[0]) for fact in ("window seat", "LL0234", "Terse"))


def test_replay_makes_no_simulated_user_requests(tmp_path, model):
    project = create_project(tmp_path, model, SCENARIO | {"user": USER | {"model": "other"}}, judge=None)
    assert project.run_trials("--record")[0]["outcome"] == "passed"
    assert {body["model"] for body in get_user_requests(model)} == {"other"}
    model.script = lambda request: pytest.fail("the model was called")
    (tmp_path / ".mast-cache").rename(tmp_path / "gone")
    request_count = len(model.requests)
    [run] = project.run_trials("--replay")
    assert (run["outcome"], len(project.read_steps(run)), len(model.requests)) == ("passed", 4, request_count)


def test_replay_is_an_error_after_the_user_goal_changes(tmp_path, model):
    create_project(tmp_path, model).run_trials("--record")
    project = create_project(tmp_path, model, SCENARIO | {"user": USER | {"goal": "Get a refund"}})
    flags = (["--replay"], ["--replay", "--record"], ["--replay"])
    assert [project.run_trials(*arguments)[0]["outcome"] for arguments in flags] == [
        "error",
        "passed",
        "passed",
    ]


def test_simulated_user_stops_at_max_turns_and_receives_no_secrets(tmp_path, model):
    model.script = lambda request: build_reply(request, '{"say": "Hm?", "done": false}')
    scenario = {"id": "chat", "user": {"goal": "Talk", "max_turns": 3}}
    script = "print('My key is', os.environ['DESK_API_KEY'])"
    project = InProcessProject(tmp_path, script, [scenario], judge={"model": "actor", "base_url": model.url})
    [run] = project.run_trials(DESK_API_KEY="hunter2-hunter2")
    assert [step["role"] for step in project.read_steps(run)] == ["user", "assistant"] * 3
    assert any("max_turns" in note for note in run["notes"])
    assert "My key is" in json.dumps(get_user_requests(model)) and "hunter2" not in json.dumps(
        get_user_requests(model)
    )


@pytest.mark.parametrize(
    "invalid_reply", [make_error_response(401), "{}", '{"say": "", "done": false}', "Sure!"]
)
def test_simulated_user_failure_is_an_error(tmp_path, model, invalid_reply):
    def reply_to_request(request):
        if request.body["model"] == "desk":
            return reply_as_agent_or_user(request)
        return build_reply(request, invalid_reply) if isinstance(invalid_reply, str) else invalid_reply

    model.script = reply_to_request
    [run] = create_project(tmp_path, model).run_trials()
    assert run["outcome"] == "error" and "The simulated user" in run["problem"]


def test_missing_user_model_is_a_configuration_error(tmp_path, model):
    result = create_project(tmp_path, model, judge=None)("run")
    assert result.returncode == 2 and "user.model" in result.stderr and not model.requests


def test_last_message_is_delivered_and_ends_the_conversation(tmp_path):
    def reply(request):
        if request.body["model"] == "desk":
            return reply_as_agent_or_user(request)
        return build_reply(request, json.dumps({"say": "Yes, LL0234", "done": True}))

    with ScriptedModel(reply) as server:
        [run] = create_project(tmp_path, server).run_trials()
        assert (run["outcome"], run["model_calls"], len(get_user_requests(server))) == ("passed", 2, 1)
