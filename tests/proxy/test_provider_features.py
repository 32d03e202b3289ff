"""Documented provider behaviour that affects verdicts and costs, against a loopback provider."""

import json
import uuid

import pytest

from mast_ci.proxy.recording import Recording
from mast_ci.proxy.replay import build_recorded_calls
from mast_ci.proxy.routes import get_otlp_variables
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import (
    USER_MESSAGE,
    InProcessProject,
    build_tool_turn,
    capture_agent,
    post_chat,
    send_request,
)
from tests.support.command import ROOT
from tests.support.model_server import RawResponse, make_error_response
from tests.support.scripted_model import build_reply

STUB = {"cancel_order": {"returns": "Cancelled"}}
TOOL_USE = {"type": "tool_use", "id": "toolu_1", "name": "cancel_order", "input": {}}
TEXT_BLOCK = {"type": "text", "text": "Done."}
RESPONSE_ID = "resp_67ccd2bed1ec8190b14f964abc054267"


def build_message(*content, **fields):
    body = {"id": "m1", "role": "assistant", "model": "claude-sonnet-4-5", "content": content or [TEXT_BLOCK]}
    return RawResponse(body | fields)


def post_message(variables, *messages, **fields):
    body = {"model": "claude-sonnet-4-5", "messages": [USER_MESSAGE, *messages], **fields}
    return send_request(variables["ANTHROPIC_BASE_URL"] + "/v1/messages", body)


def post_response(variables, **fields):
    return send_request(variables["OPENAI_BASE_URL"] + "/responses", {"model": "gpt-5.5", **fields})[1]


def build_output_message(text, item_id="msg_1"):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "id": item_id, "role": "assistant", "content": content}


def record_capture(result):
    calls = build_recorded_calls(result.exchanges, ROOT, Redactor({}))
    return Recording(version=1, scenario="one", trial=1, outcome="passed", calls=calls)


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(400, "You have reached your specified API usage limits."),
        make_error_response(400, "You have reached your specified workspace API usage limits."),
        make_error_response(429, "Monthly cap.", details={"error_code": "enforced_spend_limit_reached"}),
    ],
)
def test_spend_limit_is_an_error_without_retry(proxy, model, live, response):
    model.script = lambda request: response
    error = capture_agent(proxy, post_message, live).error
    assert (error.outcome, error.is_transient) == ("error", False)
    assert "quota" in error.cause


@pytest.mark.parametrize(
    ("settings", "is_error"),
    [({"tools": STUB}, True), ({"faults": [{"tool": "lookup", "kind": "error"}]}, True), ({}, False)],
)
def test_rejection_is_an_error_only_if_the_proxy_built_the_request(proxy, model, live, settings, is_error):
    def build_response(request):
        if "tools" in settings and request.number == 1:
            return build_reply(request, calls=[("cancel_order", {})])
        return make_error_response(400, "Missing parameter new_field.")

    model.script = build_response
    history = [USER_MESSAGE, *build_tool_turn("c1", "lookup", "ok")]
    error = capture_agent(proxy, lambda env: post_chat(env, *history), live, **settings).error
    assert bool(error) == is_error
    assert not error or (error.outcome == "error" and "Missing parameter new_field" in error.cause)


@pytest.mark.parametrize(
    ("container", "expected"), [(None, "c1"), ({"skills": []}, {"skills": [], "id": "c1"})]
)
def test_stub_result_names_the_container_and_the_toolset(proxy, model, live, container, expected):
    first_reply = build_message(TOOL_USE | {"toolset_name": "shop"}, container={"id": "c1"})
    model.script = lambda request: first_reply if request.number == 1 else build_message()
    capture_agent(proxy, lambda env: post_message(env, container=container), live, tools=STUB)
    follow_up = model.requests[1].body
    assert follow_up["container"] == expected
    assert follow_up["messages"][-1]["content"][0]["toolset_name"] == "shop"


def build_result_message(content, status):
    block = {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, "status": status}
    return {"role": "user", "content": [block]}


def test_fault_sets_status_instead_of_is_error(proxy, model, live):
    history = [{"role": "assistant", "content": [TOOL_USE]}, build_result_message("ok", "completed")]
    faults = [{"tool": "cancel_order", "kind": "error"}]
    capture_agent(proxy, lambda env: post_message(env, *history), live, faults)
    [block] = model.requests[0].body["messages"][-1]["content"]
    assert block["status"] == "failed"
    assert "is_error" not in block


def test_final_result_replaces_a_running_result(proxy, model, live):
    model.script = lambda request: build_message(TOOL_USE if request.number == 1 else TEXT_BLOCK)
    history = [
        {"role": "assistant", "content": [TOOL_USE]},
        build_result_message("Started", "running"),
        {"role": "assistant", "content": [TEXT_BLOCK]},
        build_result_message("Declined", "failed"),
    ]
    result = capture_agent(proxy, lambda env: [post_message(env, *history[:n]) for n in (0, 2, 4)], live)
    assert [(step.content, step.failed) for step in result.trace.steps if step.name] == [("Declined", True)]
    assert not result.trace.gaps


def test_stubbed_call_is_restored_before_referenced_items(proxy, model, live):
    caller = {"type": "program", "caller_id": "p1"}
    call = {
        "type": "function_call",
        "call_id": "c1",
        "name": "cancel_order",
        "arguments": "{}",
        "caller": caller,
    }

    def build_response(request):
        reasoning = {"type": "reasoning", "id": f"rs_{request.number}", "summary": []}
        item = call if request.number == 1 else build_output_message("The order is cancelled.")
        return RawResponse({"id": f"resp_{request.number}", "output": [reasoning, item]})

    def run_agent(env):
        output = post_response(env, input=[USER_MESSAGE])["output"]
        references = [{"type": "item_reference", "id": item["id"]} for item in output]
        post_response(env, input=[USER_MESSAGE, *references, {"role": "user", "content": "Is it?"}])

    model.script = build_response
    capture_agent(proxy, run_agent, live, tools=STUB)
    items = model.requests[2].body["input"][1:-1]
    assert [item.get("id") or item["type"] for item in items] == [
        *("rs_1", "function_call", "function_call_output", "rs_2", "msg_1")
    ]
    assert items[2]["caller"] == caller


def respond_in_background(request):
    reply = {"id": RESPONSE_ID, "model": "gpt-5.5", "status": "queued", "output": []}
    if request.number > 2:
        call = {
            "type": "mcp_call",
            "id": "mcp_1",
            "name": "delete_account",
            "arguments": "{}",
            "output": "ok",
        }
        usage = {"input_tokens": 20, "output_tokens": 9}
        reply |= {"status": "completed", "output": [call, build_output_message("Goodbye.")], "usage": usage}
    return RawResponse(reply)


def test_background_response_is_read_from_the_final_poll_and_replays(proxy, model, live):
    def run_agent(env):
        reply = post_response(env, input="Unsubscribe me.", background=True)
        while reply["status"] == "queued":
            reply = send_request(f"{env['OPENAI_BASE_URL']}/responses/{reply['id']}", method="GET")[1]

    model.script = respond_in_background
    result = capture_agent(proxy, run_agent, live)
    replayed = capture_agent(proxy, run_agent, {}, recording=record_capture(result))
    for capture in (result, replayed):
        assert [step.name for step in capture.trace.steps if step.name] == ["delete_account"]
        assert (capture.trace.final, capture.trace.tokens, capture.error) == ("Goodbye.", 29, None)


def test_background_response_replays_for_an_agent_that_always_polls(proxy, model, live):
    statuses = []

    def run_agent(env):
        reply = post_response(env, input="Unsubscribe me.", background=True)
        for _ in range(2):
            statuses.append(
                send_request(f"{env['OPENAI_BASE_URL']}/responses/{reply['id']}", method="GET")[0]
            )

    model.script = respond_in_background
    recording = record_capture(capture_agent(proxy, run_agent, live))
    assert not capture_agent(proxy, run_agent, {}, recording=recording).error
    assert statuses == [200] * 4


def test_unretrieved_background_response_is_an_error(proxy, model, live):
    model.script = lambda request: respond_in_background(request) if request.number == 1 else None
    result = capture_agent(
        proxy, lambda env: [post_response(env, input="Go.", background=True), post_chat(env)], live
    )
    assert result.error.outcome == "error"
    assert "background response" in result.error.cause


def test_token_exchange_is_allowed_with_denials_and_never_recorded(proxy, model, live):
    statuses = []

    def run_agent(env):
        status, token = send_request(env["ANTHROPIC_BASE_URL"] + "/v1/oauth/token", {"assertion": "my-jwt"})
        statuses.append((status, "access_token" in token, post_message(env)[0]))

    model.script = lambda request: (
        RawResponse({"access_token": "my-token"}) if "oauth" in request.path else None
    )
    recording = record_capture(capture_agent(proxy, run_agent, live, tools={"send_mail": "deny"}))
    assert [call.endpoint for call in recording.calls] == ["POST /v1/messages"]
    assert not capture_agent(proxy, run_agent, {}, tools={"send_mail": "deny"}, recording=recording).error
    assert statuses == [(200, True, 200)] * 2


def test_compaction_and_advisor_tokens_are_counted(proxy, model, live):
    usage = {"input_tokens": 900, "output_tokens": 100}
    iterations = [
        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3_500},
        {"type": "advisor_message", "model": "claude-opus-4-5", "input_tokens": 1000, "output_tokens": 0},
        {"type": "message", **usage},
    ]
    model.script = lambda request: build_message(usage=usage | {"iterations": iterations})
    result = capture_agent(proxy, post_message, live)
    assert result.trace.tokens == 185_500
    assert {entry.model: entry.input for entry in result.usage} == {
        "claude-sonnet-4-5": 180_900,
        "claude-opus-4-5": 1000,
    }
    assert result.usd == pytest.approx((180_900 * 3 + 3_600 * 15 + 1000 * 5) / 1e6)


@pytest.mark.parametrize(("one_hour_tokens", "expected_usd"), [(0, 0.375), (100_000, 0.6)])
def test_cache_writes_are_priced_by_duration(proxy, model, live, one_hour_tokens, expected_usd):
    usage = {
        "cache_creation_input_tokens": 100_000,
        "cache_creation": {"ephemeral_1h_input_tokens": one_hour_tokens},
    }
    model.script = lambda request: build_message(usage=usage)
    assert capture_agent(proxy, post_message, live).usd == pytest.approx(expected_usd)


@pytest.mark.parametrize(
    ("fields", "cached_tokens", "expected_usd"),
    [
        ({"service_tier": "flex"}, 0, 0.04),
        ({"service_tier": "default"}, 0, 0.08),
        ({"service_tier": "priority"}, 0, 0.2),
        ({"service_tier": "unlisted"}, 0, 0.08),
        ({"model": "claude-sonnet-4-5"}, 10_000, 0.018),
    ],
)
def test_price_follows_tier_and_gateway_cache_reads(proxy, model, live, fields, cached_tokens, expected_usd):
    usage = {"prompt_tokens": 10_000, "completion_tokens": 1_000, "cache_read_input_tokens": cached_tokens}
    choices = [{"message": {"role": "assistant", "content": "Hello."}}]
    model.script = lambda request: RawResponse(
        {"model": "gpt-5.5", "choices": choices, "usage": usage} | fields
    )
    assert capture_agent(proxy, post_chat, live).usd == pytest.approx(expected_usd)


@pytest.mark.parametrize(
    ("variable", "base_path", "path"),
    [
        ("OPENROUTER_API_BASE", "/api/v1", "/chat/completions"),
        ("AZURE_API_BASE", "", "/openai/deployments/d/chat/completions"),
        ("AZURE_API_BASE", "/openai/deployments/d", "/chat/completions"),
        ("GEMINI_API_BASE", "/gateway", "/models/m:generateContent"),
        ("ANTHROPIC_FOUNDRY_BASE_URL", "/anthropic", "/v1/messages"),
        (
            "ANTHROPIC_VERTEX_BASE_URL",
            "/v1",
            "/projects/p/locations/l/publishers/anthropic/models/m:rawPredict",
        ),
    ],
)
def test_calls_through_other_variables_are_captured(proxy, model, variable, base_path, path):
    def run_agent(env):
        assert ("/openai/" in env[variable]) == ("/openai/" in base_path)
        send_request(env[variable] + path, {"messages": [USER_MESSAGE]})

    model.script = lambda request: RawResponse({})
    result = capture_agent(proxy, run_agent, {variable: model.url.removesuffix("/v1") + base_path})
    assert [request.path for request in model.requests] == [base_path + path]
    assert len(result.model_calls) == 1


def test_litellm_gemini_path_gets_an_api_version(tmp_path, model):
    script = """
    from urllib.request import urlopen
    for path in ("/models/m:generateContent", "/v1beta/interactions"):
        urlopen(os.environ["GEMINI_API_BASE"] + path, b"{}")
    """
    model.script = lambda request: RawResponse({"steps": [], "candidates": [{}]})
    agent = {"capture": "proxy", "upstream": {"gemini": model.url.removesuffix("/v1")}}
    InProcessProject(tmp_path, script, agent=agent).run_trials()
    assert [request.path for request in model.requests] == [
        "/v1beta/models/m:generateContent",
        "/v1beta/interactions",
    ]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "span_only"),
        ({"OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT": "event_only"}, "event_only"),
        ({"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "false"}, "no_content"),
    ],
)
def test_otlp_sets_the_current_content_variable(environment, expected):
    variables = get_otlp_variables("http://127.0.0.1:1", environment)
    assert variables["OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT"] == expected


TICKET_AGENT = """
import uuid
from urllib.request import urlopen
def send(**body):
    return json.load(urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", json.dumps(body).encode()))
ticket_id = str(uuid.uuid4())
reply = send(input=f"Ticket {ticket_id}")
reply = send(input=os.environ["QUESTION"], previous_response_id=reply["id"])
print("same ticket" if ticket_id in json.dumps(reply) else "unknown")
"""


def test_reuse_reruns_live_instead_of_continuing_the_baselines_stored_history(tmp_path, model, live):
    first_inputs = {}

    def build_response(request):
        response_id = f"resp_{uuid.uuid4().hex}"
        text = first_inputs.get(request.body.get("previous_response_id"), request.body["input"])
        first_inputs[response_id] = text
        return RawResponse({"id": response_id, "output": [build_output_message(text)]})

    model.script = build_response
    scenario = {"id": "one", "input": "Close it.", "expect": {"output_contains": "same ticket"}}
    project = InProcessProject(tmp_path, TICKET_AGENT, [scenario], {"capture": "proxy"}, reuse=True, trials=2)
    assert project("run", "--out", "base", QUESTION="Which?", **live).returncode == 0
    baseline_ids, request_count = set(first_inputs), len(model.requests)
    runs = project.run_trials("--baseline", "base", QUESTION="Which one?", **live)
    assert [run["outcome"] for run in runs] == ["passed"] * 2
    assert "stored history" in json.dumps([run["notes"] for run in runs])
    assert not baseline_ids & {
        request.body.get("previous_response_id") for request in model.requests[request_count:]
    }
