"""google-genai's Interactions client, through the proxy to a loopback model."""

import json
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from mast_ci.config.agent import AgentSettings
from mast_ci.proxy.capture import TraceCapture
from mast_ci.proxy.recording import Recording
from mast_ci.proxy.replay import build_recorded_calls
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import capture_agent, send_request
from tests.support.frameworks import find_python_with
from tests.support.model_server import RawResponse, make_error_response
from tests.support.scripted_model import ScriptedModel

TOOLS = ["lookup_order", "issue_refund", "send_mail"]
REAL_ANSWER = "; ".join(f"real {tool}" for tool in TOOLS)
USAGE = {
    "total_input_tokens": 100,
    "total_cached_tokens": 40,
    "total_output_tokens": 7,
    "total_thought_tokens": 3,
}

for_each_mode = pytest.mark.parametrize(
    ("stream", "store"), [(False, False), (False, True), (True, False), (True, True)]
)


def generate_events(interaction, steps):
    yield {
        "event_type": "interaction.created",
        "interaction": {"id": interaction["id"], "status": "in_progress"},
    }
    for index, step in enumerate(steps):
        start, deltas = {"type": step["type"]}, [{"type": "thought_signature", "signature": "c2ln"}]
        if step["type"] == "function_call":
            start, text = step | {"arguments": {}}, json.dumps(step["arguments"])
            deltas = [{"type": "arguments_delta", "arguments": part} for part in (text[:5], text[5:])]
        elif step["type"] == "model_output":
            text = step["content"][0]["text"]
            deltas = [{"type": "text", "text": part} for part in (text[:5], text[5:])]
        yield {"event_type": "step.start", "index": index, "step": start}
        yield from ({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas)
        yield {"event_type": "step.stop", "index": index}
    yield {"event_type": "interaction.completed", "interaction": interaction}


class InteractionsScript:
    """Replies with one call, then two in parallel, and then the results. Rejects unanswered calls."""

    def __init__(self):
        self.histories = {}

    def __call__(self, request):
        history = [
            *self.histories.get(request.body.get("previous_interaction_id"), []),
            *request.body["input"],
        ]
        results = [step for step in history if step["type"] == "function_result"]
        call_ids = [step["id"] for step in history if step["type"] == "function_call"]
        if call_ids != [result["call_id"] for result in results]:
            return make_error_response(400, "Each function call needs one result.")
        calls = [
            {
                "type": "function_call",
                "id": uuid.uuid4().hex,
                "name": name,
                "arguments": {"order_id": "A-1001"},
            }
            for name in {0: TOOLS[:1], 1: TOOLS[1:]}.get(len(results), [])
        ]
        content = [{"type": "text", "text": "; ".join(result["result"] for result in results)}]
        steps = [
            {"type": "thought", "signature": "c2ln"},
            *(calls or [{"type": "model_output", "content": content}]),
        ]
        status = "requires_action" if calls else "completed"
        interaction = {
            "id": uuid.uuid4().hex,
            "status": status,
            "model": request.body["model"],
            "usage": USAGE,
        }
        self.histories[interaction["id"]] = [*history, *steps]
        if not request.body.get("stream"):
            return RawResponse(interaction | {"steps": steps})
        events = (
            f"event: {e['event_type']}\ndata: {json.dumps(e)}\n\n"
            for e in generate_events(interaction, steps)
        )
        return RawResponse(
            "".join(events) + "event: done\ndata: [DONE]\n\n", headers={"Content-Type": "text/event-stream"}
        )


@pytest.fixture(scope="module")
def capture():
    """Return a function that captures one call of `agent`, which receives the proxy's Gemini URL."""
    with (
        ScriptedModel(InteractionsScript()) as model,
        closing(TraceCapture(AgentSettings(command="x", capture="proxy"), Redactor({}))) as proxy,
    ):
        environment = {"GOOGLE_GEMINI_BASE_URL": model.url.removesuffix("/v1")}
        yield lambda agent, **trial: capture_agent(
            proxy, lambda env: agent(env["GOOGLE_GEMINI_BASE_URL"]), environment, **trial
        )


@pytest.fixture(scope="module")
def run_sdk(capture):
    command = [find_python_with("google.genai"), Path(__file__).parent / "agents" / "on_interactions.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run_trial(stream, store, **trial):
            outcome = {}

            def run_agent(url):
                print(
                    json.dumps({"url": url, "stream": stream, "store": store}), file=process.stdin, flush=True
                )
                outcome.update(json.loads(process.stdout.readline()))

            return outcome, capture(run_agent, **trial)

        yield run_trial


@for_each_mode
def test_run_is_captured_and_replayed(run_sdk, tmp_path, stream, store):
    outcome, result = run_sdk(stream, store)
    assert outcome == {"answer": REAL_ANSWER, "executed": TOOLS}
    calls = [(step.name, step.arguments, step.content) for step in result.trace.steps if step.name]
    assert calls == [(tool, {"order_id": "A-1001"}, f"real {tool}") for tool in TOOLS]
    assert (result.trace.task, result.trace.final, result.trace.gaps) == ("Refund A-1001", REAL_ANSWER, [])
    assert [(usage.input, usage.cached, usage.output) for usage in result.usage] == [(180, 120, 30)]
    assert result.usd
    recorded_calls = build_recorded_calls(result.exchanges, tmp_path, Redactor({}))
    recording = Recording(version=1, scenario="one", trial=1, outcome="passed", calls=recorded_calls)
    assert run_sdk(stream, store, recording=recording)[0] == outcome


@for_each_mode
@pytest.mark.parametrize("stubbed_tool", TOOLS[:2])
def test_stubbed_tool_does_not_run(run_sdk, stream, store, stubbed_tool):
    outcome, result = run_sdk(stream, store, tools={stubbed_tool: {"returns": "stub"}})
    assert outcome == {
        "answer": REAL_ANSWER.replace(f"real {stubbed_tool}", "stub"),
        "executed": [tool for tool in TOOLS if tool != stubbed_tool],
    }
    assert [step.name for step in result.trace.steps if step.name] == TOOLS


@for_each_mode
def test_fault_replaces_a_result(run_sdk, stream, store):
    outcome, result = run_sdk(stream, store, faults=[{"tool": "issue_refund", "kind": "error"}])
    assert "real issue_refund" not in outcome["answer"]
    assert [step.name for step in result.trace.steps if step.failed] == ["issue_refund"]


@pytest.mark.parametrize(
    "fields",
    [
        {"agent": "deep-research"},
        {"tools": [{"type": "mcp_server", "name": "mail"}]},
        {"tools": [{"type": "mcp_server", "allowed_tools": [{"tools": ["send_mail"]}]}]},
    ],
)
def test_denied_tool_that_the_provider_could_run_stops_the_request(capture, fields):
    body = {"input": "Refund A-1001", **fields}
    result = capture(
        lambda url: send_request(f"{url}/v1beta/interactions", body), tools={"send_mail": "deny"}
    )
    assert "cannot intercept" in result.error.cause
    assert not result.exchanges
