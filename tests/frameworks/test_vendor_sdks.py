"""Each vendor's unmodified SDK, through the proxy to a loopback model."""

import json
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from mast_ci.config.agent import AgentSettings
from mast_ci.proxy.capture import TraceCapture
from mast_ci.proxy.recording import Recording, load_recording, save_recording
from mast_ci.proxy.replay import build_recorded_calls
from mast_ci.proxy.reuse import ReuseBaseline, collect_volatile_values
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import capture_agent
from tests.support.frameworks import find_python_with
from tests.support.scripted_model import ScriptedModel, build_reply, get_tool_results

ORDER = {"order_id": "A-1001"}
TOOLS = ["lookup_order", "issue_refund", "send_mail"]
REAL_RESULTS = [f"real {tool}" for tool in TOOLS]
KEYS = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused")
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": "/dev/null", "AWS_MAX_ATTEMPTS": "2"}
LIVE = {"GEMINI_API_KEY": "unused", "AWS_BEARER_TOKEN_BEDROCK": "unused", "AWS_DEFAULT_REGION": "eu-west-1"}

for_each_format = pytest.mark.parametrize(
    ("api", "stream"),
    [
        (api, stream)
        for api in ("chat", "responses", "anthropic", "gemini", "bedrock", "invoke", "ollama")
        for stream in (False, True)
    ],
)


def reply_in_three_steps(request):
    """Reply with one tool call, then two in parallel, and then a summary of the tool results."""
    results = get_tool_results(request.body)
    if len(results) < len(TOOLS):
        return build_reply(request, calls=[(tool, ORDER) for tool in (TOOLS[1:] if results else TOOLS[:1])])
    return build_reply(request, "; ".join(results))


@pytest.fixture(scope="module")
def sdks():
    python = find_python_with("boto3", "google.genai", "openai", "anthropic", "ollama")
    script = Path(__file__).parent / "agents" / "on_sdks.py"
    with subprocess.Popen(
        [python, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


@pytest.fixture(scope="module")
def model():
    with ScriptedModel(reply_in_three_steps) as server:
        yield server


@pytest.fixture(scope="module")
def run(sdks, model):
    """Return a function that runs the agent and returns its outcome and the capture result."""

    def run_agent(api, stream, variables=LIVE, **trial):
        outcome = {}

        def run_agent(env):
            print(json.dumps({"api": api, "stream": stream, "env": env}), file=sdks.stdin, flush=True)
            outcome.update(json.loads(sdks.stdout.readline()))

        return outcome, capture_agent(proxy, run_agent, KEYS | OFFLINE | upstreams | variables, **trial)

    # `upstream` does not apply to these variables.
    upstreams = dict.fromkeys(
        ("OLLAMA_HOST", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL"), model.url.removesuffix("/v1")
    )
    settings = AgentSettings(command="x", capture="proxy", upstream=model.url)
    with closing(TraceCapture(settings, Redactor({}))) as proxy:
        yield run_agent


def build_expected_outcome(results, ran):
    return {"ran": ran, "answers": ["; ".join(results)] * 2}


def get_tool_steps(capture):
    return [(step.name, step.arguments, step.content) for step in capture.trace.steps if step.kind == "tool"]


@for_each_format
def test_capture_records_steps_tools_and_usage(run, api, stream):
    outcome, capture = run(api, stream)
    assert outcome == build_expected_outcome(REAL_RESULTS, TOOLS)
    assert get_tool_steps(capture) == list(zip(TOOLS, [ORDER] * 3, REAL_RESULTS, strict=True))
    assert [step.role for step in capture.trace.steps if step.role not in (None, "reasoning")] == [
        *("system", "user", "assistant", "user", "assistant")
    ]
    assert (capture.trace.final, list(capture.trace.tools)) == (outcome["answers"][-1], TOOLS)
    [usage] = capture.usage
    assert usage.model in ("m", "vendor.m-v1:0", "eu.anthropic.m-v1:0")
    assert (usage.input, usage.cached, usage.output, capture.trace.tokens) == (280, 120, 80, 480)
    assert (capture.error, capture.notes) == (None, [])


@for_each_format
def test_tool_and_model_faults_are_injected(run, api, stream):
    faults = [{"tool": "send_mail", "kind": "error", "text": "Down"}, {"kind": "model_429", "call": 2}]
    outcome, capture = run(api, stream, faults=faults)
    assert outcome == build_expected_outcome([*REAL_RESULTS[:2], "Down"], TOOLS)
    assert len(capture.fired_faults) == 2
    assert [(step.name, step.failed) for step in capture.trace.steps if step.injected] == [
        ("send_mail", True)
    ]


@for_each_format
@pytest.mark.parametrize("stubbed", [TOOLS[:2], TOOLS[2:], TOOLS], ids=["alone and first", "last", "all"])
def test_stubs_apply_to_parallel_calls_and_later_requests(run, api, stream, stubbed):
    outcome, capture = run(api, stream, tools={tool: {"returns": f"stub {tool}"} for tool in stubbed})
    results = [f"{'stub' if tool in stubbed else 'real'} {tool}" for tool in TOOLS]
    assert outcome == build_expected_outcome(results, [tool for tool in TOOLS if tool not in stubbed])
    assert get_tool_steps(capture) == list(zip(TOOLS, [ORDER] * 3, results, strict=True))
    assert (capture.error, capture.denied_tools, len(capture.model_calls)) == (None, [], 4)


@for_each_format
def test_denied_tool_is_not_run(run, api, stream):
    outcome, capture = run(api, stream, tools={"send_*": "deny"})
    assert outcome["ran"] == TOOLS[:2] and "not allowed" in outcome["answers"][0]
    assert capture.denied_tools == ["send_mail"]
    assert [step.name for step in capture.trace.steps if step.failed] == ["send_mail"]


@for_each_format
def test_record_and_replay_with_a_stub_and_no_key(run, model, tmp_path, api, stream):
    tools = {"issue_refund": {"returns": "Refunded"}}
    live, capture = run(api, stream, tools=tools)
    calls = build_recorded_calls(capture.exchanges, tmp_path, Redactor({}))
    saved_recording = Recording(version=1, scenario="one", trial=1, outcome="passed", calls=calls)
    save_recording(saved_recording, tmp_path / "r.json")
    request_count = len(model.requests)
    replayed, second_capture = run(
        api, stream, {}, tools=tools, recording=load_recording(tmp_path / "r.json")
    )
    assert (
        replayed
        == live
        == build_expected_outcome([REAL_RESULTS[0], "Refunded", REAL_RESULTS[2]], [TOOLS[0], TOOLS[2]])
    )
    assert (second_capture.trace.steps, second_capture.usage, len(model.requests)) == (
        capture.trace.steps,
        capture.usage,
        request_count,
    )


@for_each_format
def test_reuse_switches_to_live_at_first_difference(run, model, tmp_path, api, stream):
    tools = {"issue_refund": {"returns": "Refunded"}}
    values = []
    for _ in range(2):
        live, capture = run(api, stream, tools=tools, reusable=ReuseBaseline())
        saved_recording = Recording(
            version=1, scenario="one", trial=1, outcome="passed", calls=capture.reusable_calls
        )
        values.append(collect_volatile_values(saved_recording, VolatileValueScanner(tmp_path)))
    save_recording(saved_recording, tmp_path / "r.json")
    reusable, request_count = (
        ReuseBaseline(load_recording(tmp_path / "r.json"), values),
        len(model.requests),
    )
    reused, second_capture = run(api, stream, tools=tools, reusable=reusable)
    assert (reused, second_capture.usage, len(model.requests)) == (live, capture.usage, request_count)
    changed, _ = run(api, stream, tools={"issue_refund": {"returns": "Closed"}}, reusable=reusable)
    assert changed == build_expected_outcome(
        [REAL_RESULTS[0], "Closed", REAL_RESULTS[2]], [TOOLS[0], TOOLS[2]]
    )
    assert len(model.requests) == request_count + 2


def test_denied_tool_is_not_run_through_bedrock_mantle(run):
    outcome, capture = run("mantle", False, tools={"send_*": "deny"})
    assert (outcome["ran"], capture.denied_tools) == (TOOLS[:2], ["send_mail"])


def test_fault_targets_the_first_of_parallel_results_without_id_or_name(run):
    outcome, capture = run("ollama", True, faults=[{"tool": "issue_refund", "kind": "error", "text": "Down"}])
    assert outcome == build_expected_outcome([REAL_RESULTS[0], "Down", REAL_RESULTS[2]], TOOLS)
    assert [step.name for step in capture.trace.steps if step.injected] == ["issue_refund"]


@pytest.mark.parametrize(
    ("api", "error_type"), [("bedrock", "ValidationException"), ("invoke", "BadRequestError")]
)
def test_aws_signed_request_is_rejected_with_a_hint(run, model, api, error_type):
    signing = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "eu-west-1",
    }
    request_count = len(model.requests)
    outcome, capture = run(api, False, signing)
    assert outcome["error"].startswith(error_type) and len(model.requests) == request_count
    assert "signed with AWS credentials" in capture.error.message
    assert "AWS_BEARER_TOKEN_BEDROCK" in capture.error.message and not capture.error.is_transient
