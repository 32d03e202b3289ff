"""Edge cases of stubs and denials. tests/frameworks covers the common cases with real SDKs."""

import json

import pytest

from mast_ci.proxy.stubs import MAX_STUB_ROUNDS
from tests.support.capture import (
    EXAMPLE_AGENT_PRELUDE,
    MODEL_CLIENT_PRELUDE,
    USER_MESSAGE,
    InProcessProject,
    capture_agent,
    open_response,
    post_chat,
    send_request,
)
from tests.support.model_server import RawResponse, make_error_response
from tests.support.scripted_model import SUCCESS_ANSWER, build_reply, get_tool_results

STUB = {"pay": {"returns": "Paid"}}
STREAM_HEADERS = {"Content-Type": "text/event-stream"}
ANSWER = "The order has been paid in full."


def reply_with_one_payment(request):
    return (
        build_reply(request, ANSWER)
        if get_tool_results(request.body)
        else build_reply(request, calls=[("pay", {})])
    )


def build_user_message(text):
    return {"role": "user", "content": text}


def build_assistant_message(text):
    return {"role": "assistant", "content": text}


def get_roles(request):
    return [message["role"] for message in request.body["messages"]]


@pytest.mark.parametrize(
    ("next_history", "expected"),
    [
        (
            [USER_MESSAGE, build_assistant_message(ANSWER), build_user_message("And?")],
            "user assistant tool assistant user",
        ),
        (
            [USER_MESSAGE, build_assistant_message("Reworded."), build_user_message("And?")],
            "user assistant tool assistant user",
        ),
        (
            [build_assistant_message(f" {ANSWER}\n"), build_user_message("And?")],
            "assistant tool assistant user",
        ),
        (
            [{"role": "system", "content": "Another agent"}, USER_MESSAGE, build_assistant_message(ANSWER)],
            "system user assistant tool assistant",
        ),
        (
            [
                build_user_message("Another task"),
                build_assistant_message("Done."),
                build_user_message("And?"),
            ],
            "user assistant user",
        ),
        ([USER_MESSAGE], "user"),
    ],
    ids=["whole", "reworded", "trimmed", "handed over", "another conversation", "again"],
)
def test_withheld_call_is_reinserted_before_its_anchor_reply(proxy, model, live, next_history, expected):
    model.script = reply_with_one_payment
    capture_agent(proxy, lambda env: (post_chat(env), post_chat(env, *next_history)), live, tools=STUB)
    assert get_roles(model.requests[2]) == expected.split()


def test_withheld_call_is_reinserted_at_the_correct_duplicate_reply(proxy, model, live):
    model.script = lambda request: (
        build_reply(request, calls=[("pay", {})]) if request.number == 2 else build_reply(request, "Done.")
    )
    turn = [build_user_message("yes"), build_assistant_message("Done.")]
    capture_agent(proxy, lambda env: [post_chat(env, *turn * n, turn[0]) for n in range(3)], live, tools=STUB)
    assert get_roles(model.requests[-1]) == [
        "user",
        "assistant",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]


@pytest.mark.parametrize("calls", [["pay"], ["pay", "look"]])
def test_server_side_history_receives_each_result_once(proxy, model, live, calls):
    model.script = lambda request: (
        build_reply(request, calls=[(name, {}) for name in calls])
        if request.number == 1
        else build_reply(request, "Done.")
    )

    def run_agent(env):
        body = {"input": "Pay", "previous_response_id": "resp_0"}
        for _ in range(2):
            answer = send_request(env["OPENAI_BASE_URL"] + "/responses", body)[1]
            call_ids = [item["call_id"] for item in answer["output"] if "call_id" in item]
            results = [
                {"type": "function_call_output", "call_id": value, "output": "Seen"} for value in call_ids
            ]
            body = {"input": results or "And?", "previous_response_id": answer["id"]}

    capture = capture_agent(proxy, run_agent, live, tools=STUB)
    assert [value for request in model.requests for value in get_tool_results(request.body)] == [
        "Paid",
        "Seen",
    ][: len(calls)]
    assert model.requests[1].body["previous_response_id"] == capture.exchanges[0].reply["id"]


@pytest.mark.parametrize("faults", [[], [{"kind": "model_429", "call": 2}]])
def test_retry_resumes_after_the_stubbed_call(proxy, model, live, faults):
    model.script = lambda request: (
        make_error_response(503) if request.number == 2 and not faults else reply_with_one_payment(request)
    )
    statuses = []
    capture = capture_agent(
        proxy, lambda env: statuses.extend(post_chat(env)[0] for _ in range(2)), live, faults, tools=STUB
    )
    assert statuses == [429 if faults else 503, 200] and not capture.outage
    assert [step.name for step in capture.trace.steps if step.name] == ["pay"]


def test_fault_applies_to_stub_result(proxy, model, live):
    model.script = reply_with_one_payment
    capture = capture_agent(
        proxy, post_chat, live, [{"tool": "pay", "kind": "error", "text": "Down"}], tools=STUB
    )
    assert get_tool_results(model.requests[1].body) == ["Down"] and capture.trace.steps[1].injected


@pytest.mark.parametrize("ending", [[], [None], ['data: {"error": {"message": "Overloaded"}}\n\n']])
def test_call_in_failed_stream_is_withheld_from_agent(proxy, model, live, ending):
    call = {"index": 0, "id": "a", "function": {"name": "pay", "arguments": "{}"}}
    first = f"data: {json.dumps({'choices': [{'delta': {'tool_calls': [call]}}]})}\n\n"
    model.script = lambda request: RawResponse(iter([first, *ending]), headers=STREAM_HEADERS)
    responses = []
    capture = capture_agent(
        proxy, lambda env: responses.extend(post_chat(env, stream=True)), live, tools=STUB
    )
    assert responses[0] == 502 and "pay" not in str(responses) and capture.error.is_transient


def test_truncated_reply_contains_no_stubbed_call(proxy, model, live):
    model.script = lambda request: build_reply(request, calls=[("pay", {}), ("look", {"at": "x" * 5000})])
    responses = []

    def run_agent(env):
        with open_response(
            env["OPENAI_BASE_URL"] + "/chat/completions", {"messages": [USER_MESSAGE], "stream": True}
        ) as response:
            responses.append(response.read1())

    capture_agent(proxy, run_agent, live, [{"kind": "model_cut"}], tools=STUB)
    assert b'"look"' in responses[0] and b'"pay"' not in responses[0]


def test_tool_choice_is_relaxed_and_round_limit_fails_the_run(proxy, model, live):
    model.script = lambda request: build_reply(request, calls=[("pay", {})])
    choice = {"type": "function", "function": {"name": "pay"}}
    capture = capture_agent(proxy, lambda env: post_chat(env, tool_choice=choice), live, tools=STUB)
    assert ["tool_choice" in request.body for request in model.requests] == [True] + [False] * (
        MAX_STUB_ROUNDS - 1
    )
    assert capture.error.outcome == "failed" and "kept calling `pay`" in capture.error.message


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/completions", {"prompt": "Pay"}, "cannot parse the responses of POST /completions"),
        ("/threads/1/runs", {}, "cannot parse"),
        ("/chat/completions", {"n": 2}, "several choices"),
        ("/responses", {"background": True}, "background response"),
        ("/responses", {"tools": [{"type": "web_search_preview"}]}, "hosted tool"),
        ("/responses", {"tools": [{"type": "mcp", "server_label": "bank"}]}, "MCP server"),
        ("/responses", {"tools": [{"type": "mcp", "allowed_tools": ["pay"]}]}, "hosted tool"),
        ("/messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "hosted tool"),
        ("/messages", {"mcp_servers": [{"name": "bank"}]}, "MCP server"),
        ("/models/m:generateContent", {"tools": [{"googleSearch": {}}]}, "`google_search`"),
    ],
)
def test_request_that_could_run_intercepted_tool_is_rejected(proxy, model, live, path, body, cause):
    capture = capture_agent(
        proxy,
        lambda env: send_request(env["OPENAI_BASE_URL"] + path, body),
        live,
        tools=STUB | {"*_search": "deny"},
    )
    assert cause in capture.error.message and not capture.error.is_transient and not model.requests


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embeddings", {"input": "x"}),
        ("/responses", {"tools": [{"type": "web_search"}, {"type": "mcp", "allowed_tools": ["look"]}]}),
        ("/responses", {"tools": [{"type": "mcp"}, {"type": "function", "name": "pay"}]}),
    ],
)
def test_request_that_cannot_run_intercepted_tool_is_forwarded(proxy, model, live, path, body):
    model.script = lambda request: RawResponse({"output": []})
    capture = capture_agent(
        proxy, lambda env: send_request(env["OPENAI_BASE_URL"] + path, body), live, tools=STUB
    )
    assert not capture.error and model.requests


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("Thought: now\nAction: pay\nAction Input: {}", 400),
        ('<tool_call>{"name": "pay", "arguments": {}}</tool_call>', 400),
        ("<code>\nprint(pay(sum=5))\n</code>", 400),
        ("I will not pay(!) for that.", 200),
    ],
)
def test_textual_tool_call_is_rejected(proxy, model, live, text, status):
    model.script, responses = lambda request: build_reply(request, text), []
    capture = capture_agent(
        proxy,
        lambda env: responses.extend(post_chat(env, build_user_message("You can use pay."))),
        live,
        tools=STUB,
    )
    assert (responses[0], bool(capture.error)) == (status, status == 400)


def test_redirect_is_rejected(proxy, model, live):
    model.script = lambda request: RawResponse({}, 307, {"Location": model.url + "/elsewhere"})
    assert "redirects" in capture_agent(proxy, post_chat, live, tools=STUB).error.message


def test_suite_reports_stub_denial_and_bypass(tmp_path, live):
    script = f"""{EXAMPLE_AGENT_PRELUDE}
answer = desk.answer(sys.stdin.read())
refund(False, answer) if scenario == "round" else trace(final=answer)
print(answer)
"""
    task = {"input": "Refund order A-1001", "expect": {"output_contains": SUCCESS_ANSWER}}
    scenarios = [
        {"id": "stub", "contract": {"must_call": "issue_refund"}, **task},
        {"id": "denied", "tools": {"issue_*": "deny"}, **task},
        {"id": "round", **task},
    ]
    tools = {"issue_refund": {"returns": {"refund_id": 7}}}
    project = InProcessProject(tmp_path, script, scenarios, {"capture": "proxy"}, tools=tools)
    stub, denied, bypassed = project.run_trials("--out", "mast-results", **live)
    assert (stub["outcome"], project.read_steps(stub)[-2]["content"]) == ("passed", '{"refund_id": 7}')
    assert stub["usage"] == [{"model": "gpt-4o-mini", "input": 210, "cached": 90, "output": 60}]
    assert (denied["outcome"], denied["denied"]) == ("failed", ["issue_refund"]) and "denies" in denied[
        "problem"
    ]
    assert bypassed["outcome"] == "error" and "despite `tools`" in bypassed["problem"]

    (tmp_path / "mast-results").rename(tmp_path / "base")
    del scenarios[1]["tools"]
    project = InProcessProject(tmp_path, script, scenarios[1:2], {"capture": "proxy"}, tools=tools)
    assert "no longer denied" in " ".join(project("run", "--baseline", "base", **live).stdout.split())


def test_proxy_bypass_is_an_error_despite_agent_trace(tmp_path, model, live):
    model.script = lambda request: build_reply(request, ANSWER)
    script = MODEL_CLIENT_PRELUDE + f"os.environ['OPENAI_BASE_URL'] = {model.url!r}\ntrace(final=ask('Pay'))"
    scenarios = [{"id": "bound"}, {"id": "lifted", "tools": {"*": {"deny": False}}}]
    stubbed_run, unstubbed_run = InProcessProject(
        tmp_path, script, scenarios, {"capture": "proxy"}, tools=STUB
    ).run_trials(**live)
    assert (stubbed_run["outcome"], unstubbed_run["outcome"]) == ("error", "passed")
    assert "may have run" in stubbed_run["problem"]


def test_check_receives_stubbed_call_missing_from_agent_trace(tmp_path, model, live):
    model.script = reply_with_one_payment
    scenario = {"id": "one", "expect": {"check": """! grep '"pay"' "$MAST_TRACE" """}}
    project = InProcessProject(
        tmp_path,
        MODEL_CLIENT_PRELUDE + "trace(final=ask('Pay'))",
        [scenario],
        {"capture": "proxy"},
        tools=STUB,
    )
    assert project.run_trials(**live)[0]["outcome"] == "failed"


@pytest.mark.parametrize(("ending", "expect"), [("sys.exit(75)", {}), ("", {"check": "exit 75"})])
def test_a_retry_does_not_erase_a_denied_call(tmp_path, model, live, ending, expect):
    model.script = lambda request: (
        reply_with_one_payment(request) if request.number < 3 else build_reply(request, ANSWER)
    )
    script, scenario = f"{MODEL_CLIENT_PRELUDE}print(ask('Pay'))\n{ending}", {"id": "one", "expect": expect}
    [run] = InProcessProject(
        tmp_path, script, [scenario], {"capture": "proxy"}, tools={"pay": "deny"}
    ).run_trials(**live)
    assert (run["outcome"], run["denied"]) == ("failed", ["pay"])
