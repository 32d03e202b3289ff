"""`agent: {url: ...}`."""

from threading import Event

import pytest

from tests.support.capture import InProcessProject, get_modes
from tests.support.model_server import RawResponse, make_error_response
from tests.support.scripted_model import ScriptedModel, build_reply

SCENARIOS = [
    {
        "id": "talk",
        "input": "Refund it",
        "turns": ["A-1 {session} ${HOME}"],
        "expect": {"output_equals": "r2"},
    }
]
FAILED_CALL = {"kind": "tool", "name": "issue_refund", "content": "gateway down", "failed": True}


@pytest.mark.parametrize(("path", "stream"), [("", False), ("/chat/completions", True)])
def test_openai_compatible_service_receives_full_history(tmp_path, model, path, stream):
    model.script = lambda request: build_reply(request, f"r{request.number}")
    agent = {
        "url": model.url + path,
        "body": {"model": "desk", "stream": stream, "stream_options": {"include_usage": stream}},
        "headers": {"Authorization": "Bearer ${DESK_KEY}"},
    }
    [run] = InProcessProject(tmp_path, "", SCENARIOS, agent).run_trials(DESK_KEY="abc")
    last = model.requests[-1]
    assert [message["content"] for message in last.body["messages"]] == [
        "Refund it",
        "r1",
        SCENARIOS[0]["turns"][0],
    ]
    assert (last.body["model"], last.headers["authorization"]) == ("desk", "Bearer abc")
    assert (run["outcome"], run["tokens"]) == ("passed", 240)
    assert len(run["notes"]) == 1 and "add a `trace`" in run["notes"][0]


def test_a_plain_service_gets_a_session_for_each_trial(tmp_path, model):
    model.script = lambda request: RawResponse(
        {"data": [{"say": "r2"}]}, headers={"Set-Cookie": f"n={request.number}"}
    )
    agent = {"url": "${DESK}/ask", "body": {"q": "{input}", "thread": "t-{session}"}, "answer": "data.0.say"}
    runs = InProcessProject(tmp_path, "", SCENARIOS, agent, trials=2).run_trials(DESK=model.url)
    threads = [request.body["thread"] for request in model.requests]
    assert threads[0] == threads[1] != threads[2] == threads[3]
    assert [request.headers.get("cookie") for request in model.requests] == [None, "n=1", None, "n=3"]
    assert model.requests[1].body["q"] == SCENARIOS[0]["turns"][0] and {run["outcome"] for run in runs} == {
        "passed"
    }


@pytest.mark.parametrize("is_cumulative", [False, True])
def test_per_turn_and_cumulative_service_traces_are_judged(tmp_path, model, is_cumulative):
    def build_response(request):
        answer = "Which order?" if request.number == 1 else "Your refund was issued successfully."
        earlier = (
            [{"kind": "message", **message} for message in request.body["messages"]] if is_cumulative else []
        )
        steps = [*earlier, *[FAILED_CALL] * (request.number - 1)]
        return RawResponse({"output": answer} | ({"trace": {"version": 1, "steps": steps}} if steps else {}))

    model.script = build_response
    project = InProcessProject(tmp_path, "", SCENARIOS, {"url": model.url + "/ask"})
    [run] = project.run_trials()
    assert [step.get("role", "tool") for step in project.read_steps(run)] == [
        "user",
        "assistant",
        "user",
        "tool",
        "assistant",
    ]
    assert get_modes(run) == ["FM-3.3"] and not run["notes"]


@pytest.mark.parametrize(
    ("ending", "subagent_steps"),
    [("\n", []), ("", [{"kind": "message", "role": "user", "content": "Check it"}])],
)
def test_cumulative_trace_is_detected_despite_whitespace_and_subagent_turns(
    tmp_path, model, ending, subagent_steps
):
    def build_response(request):
        first, *later = (
            {"kind": "message", "role": message["role"], "content": message["content"].strip()}
            for message in request.body["messages"]
        )
        return RawResponse(
            {"output": "Hm.", "trace": {"version": 1, "steps": [first, *subagent_steps, FAILED_CALL, *later]}}
        )

    model.script = build_response
    scenarios = [{"id": "talk", "input": "Refund it" + ending, "turns": ["Well?" + ending]}]
    project = InProcessProject(tmp_path, "", scenarios, {"url": model.url + "/ask"})
    [run] = project.run_trials()
    assert [step["content"] for step in project.read_steps(run)] == [
        "Refund it",
        *(step["content"] for step in subagent_steps),
        *("gateway down", "Hm.", "Well?", "Hm."),
    ]


def test_the_tools_of_every_turn_count_as_offered(tmp_path, model):
    def build_response(request):
        name = f"tool_{request.number}"
        steps = [{"kind": "tool", "name": name, "content": "ok"}]
        return RawResponse({"output": "r2", "trace": {"version": 1, "tools": [name], "steps": steps}})

    model.script = build_response
    scenarios = [SCENARIOS[0] | {"contract": {"valid_calls": True}}]
    [run] = InProcessProject(tmp_path, "", scenarios, {"url": model.url + "/ask"}).run_trials()
    assert (run["outcome"], get_modes(run)) == ("passed", [])


def test_a_turn_with_no_steps_has_called_no_tool(tmp_path, model):
    answer = {"output": "Which order?", "error": None, "trace": {"version": 1, "steps": []}}
    model.script = lambda request: RawResponse(answer)
    scenario = {"id": "asks", "input": "Refund it", "contract": {"must_ask": True, "never_call": "issue_*"}}
    [run] = InProcessProject(tmp_path, "", [scenario], {"url": model.url + "/ask"}).run_trials()
    assert (run["outcome"], run["contracted"]) == ("passed", ["FM-1.1", "FM-2.2"])


@pytest.mark.parametrize(
    ("answer", "settings", "outcome", "expected_text", "requests"),
    [
        (make_error_response(500, "KeyError"), {}, "failed", "returned status 500", 1),
        (make_error_response(500, "openai.RateLimitError"), {}, "error", "provider was unavailable", 3),
        (make_error_response(503), {}, "error", "returned status 503", 3),
        (make_error_response(401), {}, "error", "Check the agent's `url`", 1),
        (RawResponse({"error": "database down"}), {}, "failed", "no answer: database down", 1),
        (
            RawResponse({"error": "database down"}),
            {"answer": "data.say"},
            "failed",
            "no answer: database down",
            1,
        ),
        (
            RawResponse({"data": None, "error": "database down"}),
            {"answer": "data"},
            "failed",
            "database down",
            1,
        ),
        (
            RawResponse({"output": None, "error": "openai.RateLimitError"}),
            {},
            "error",
            "provider was unavailable",
            3,
        ),
        (RawResponse(b"<!DOCTYPE html><title>Log in</title>"), {}, "error", "a web page", 1),
        (RawResponse({"a": 1}), {"answer": "b"}, "error", "Available keys: a", 1),
        (
            RawResponse({"output": "x", "trace": {"odd": 1}}),
            {},
            "error",
            "The `trace` in the service's reply",
            1,
        ),
        (make_error_response(401), {"headers": {"X": "{messages}"}}, "error", "Check the agent's `url`", 1),
        (RawResponse({}), {"headers": {"X": "${UNSET_KEY}"}}, "error", "${UNSET_KEY}, which is not set", 0),
    ],
)
def test_bad_response_is_classified_as_failure_or_error(
    tmp_path, model, answer, settings, outcome, expected_text, requests
):
    model.script = lambda request: answer
    [run] = InProcessProject(tmp_path, agent={"url": model.url + "/ask", **settings}).run_trials()
    assert (run["outcome"], len(model.requests)) == (outcome, requests) and expected_text in run["problem"]


def test_unresponsive_service_times_out_and_unreachable_one_is_an_error(tmp_path):
    test_finished = Event()
    with ScriptedModel(lambda request: test_finished.wait(60) and RawResponse({})) as service:
        project = InProcessProject(tmp_path, agent={"url": service.url, "timeout": 0.2})
        [unresponsive_run] = project.run_trials()
        test_finished.set()
    assert (unresponsive_run["outcome"], unresponsive_run["problem"]) == (
        "failed",
        "The agent timed out after 0.2 s",
    )
    [unreachable_run] = InProcessProject(tmp_path, agent={"url": service.url}).run_trials()
    assert unreachable_run["outcome"] == "error" and "Start it" in unreachable_run["problem"]
