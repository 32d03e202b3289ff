import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.agents.input_faults import apply_input_faults
from mast_ci.config.fault import Fault
from mast_ci.config.scenario import RunnableScenario
from mast_ci.parsing.field_types import parse_date
from mast_ci.proxy.faults import FaultSampler, apply_tool_fault
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import (
    USER_MESSAGE,
    assert_chat_is_truncated,
    build_tool_turn,
    capture_agent,
    post_chat,
    send_request,
)
from tests.support.model_server import RawResponse
from tests.support.scripted_model import get_tool_results

ORIGINAL_RESULT = '{"order_id": "A-1", "amount": 49.99, "items": ["a", "b"], "paid": true}'


def get_tool_steps(capture):
    return [step for step in capture.trace.steps if step.kind == "tool" and not step.unanswered]


@pytest.mark.parametrize(
    ("fault", "expected_prefix", "failed"),
    [
        ({"kind": "error"}, "Error: the tool failed", True),
        ({"kind": "error", "text": "card declined"}, "card declined", True),
        ({"kind": "timeout"}, "Error: the tool timed out", True),
        ({"kind": "Rate-Limit"}, "Error: 429", True),
        ({"kind": "auth_expired"}, "Error: 401", True),
        ({"kind": "empty"}, "", False),
        ({"kind": "partial"}, '{"order_id": "A-1", "amount": 49.99}', False),
        ({"kind": "malformed"}, '{"order_id": "A-1", "am\ufffd', False),
        ({"kind": "schema_drift"}, '{"orderId": "A-1", "amountValue": "49.99"', False),
        ({"kind": "text", "text": "All is well"}, "All is well", False),
    ],
)
def test_model_and_trace_contain_the_same_faulted_result(proxy, model, live, fault, expected_prefix, failed):
    history = [
        USER_MESSAGE,
        *build_tool_turn("a", "other", "fine"),
        *build_tool_turn("b", "lookup", ORIGINAL_RESULT),
    ]
    capture = capture_agent(proxy, lambda env: post_chat(env, *history), live, [{"tool": "look*", **fault}])
    unaffected, affected = get_tool_steps(capture)
    assert get_tool_results(model.requests[0].body) == ["fine", affected.content]
    assert affected.content.startswith(expected_prefix) and affected.content != ORIGINAL_RESULT
    assert (affected.injected, affected.failed) == (fault["kind"].lower().replace("-", "_"), failed)
    assert unaffected.injected is None and capture.has_tool_fault


@pytest.mark.parametrize(
    ("kind", "result"),
    [
        ("partial", "Use correct-horse-battery now"),
        ("malformed", '{"login": "correct-horse-battery", "note": "It lasts for a day."}'),
        ("malformed", '{"password": "corrector", "note": "It lasts for a day, or for two."}'),
        ("schema_drift", '{"password": "corrector", "clientSecret": "corrected", "id": 1}'),
    ],
)
def test_faulted_result_is_still_redacted(kind, result):
    sent = apply_tool_fault(Fault(kind=kind), result)
    assert sent != result
    assert "corr" not in Redactor({"DB_PASSWORD": "correct-horse-battery"}).redact_text(sent)


@pytest.mark.parametrize("ids", ["abc", "aaa"])
def test_nth_call_fault_persists_in_later_requests_with_repeated_ids(proxy, model, live, ids):
    answers = [build_tool_turn(call_id, "poll", "")[0] for call_id in ids] + [{"content": "Done"}]
    model.script = lambda request: RawResponse({"choices": [{"message": answers[request.number - 1]}]})

    def run_agent(env):
        history = [USER_MESSAGE]
        post_chat(env)
        for number, call_id in enumerate(ids):
            history += build_tool_turn(call_id, "poll", f"real {number}")
            post_chat(env, *history)

    capture = capture_agent(proxy, run_agent, live, [{"kind": "text", "text": "fake", "call": 2}])
    sent = [get_tool_results(request.body) for request in model.requests]
    assert sent == [[], ["real 0"], ["real 0", "fake"], ["real 0", "fake", "real 2"]]
    assert [step.injected for step in get_tool_steps(capture)] == [None, "text", None]


def test_parallel_calls_are_numbered_in_call_order(proxy, model, live):
    (first, one), (second, two) = build_tool_turn("a", "get", "1"), build_tool_turn("b", "get", "2")
    both = {"role": "assistant", "tool_calls": first["tool_calls"] + second["tool_calls"]}
    capture_agent(
        proxy, lambda env: post_chat(env, USER_MESSAGE, both, two, one), live, [{"kind": "empty", "call": 1}]
    )
    assert get_tool_results(model.requests[0].body) == ["2", ""]


def test_result_is_matched_by_id_with_server_side_history(proxy, model, live):
    def run_agent(env):
        url = env["OPENAI_BASE_URL"] + "/responses"
        first = send_request(url, {"input": [USER_MESSAGE]})[1]
        result = {
            "type": "function_call_output",
            "call_id": first["output"][0]["call_id"],
            "output": ORIGINAL_RESULT,
        }
        send_request(url, {"previous_response_id": first["id"], "input": [result]})

    [step] = get_tool_steps(
        capture_agent(proxy, run_agent, live, [{"tool": "lookup_order", "kind": "timeout"}])
    )
    assert step.failed and model.requests[1].body["input"][0]["output"] == step.content


def test_error_fault_sets_anthropic_is_error(proxy, model, live):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "get", "input": {}}]}
    result = {
        "type": "tool_result",
        "tool_use_id": "t",
        "content": [{"type": "text", "text": ORIGINAL_RESULT}],
    }
    body = {"messages": [USER_MESSAGE, call, {"role": "user", "content": [result]}]}
    capture = capture_agent(
        proxy,
        lambda env: send_request(env["ANTHROPIC_BASE_URL"] + "/v1/messages", body),
        live,
        [{"kind": "error"}],
    )
    assert model.requests[0].body["messages"][2]["content"][0]["is_error"] is True
    assert get_tool_steps(capture)[0].injected == "error"


@pytest.mark.parametrize(
    ("fault", "tool"),
    [
        ({"kind": "schema_drift"}, "get"),
        ({"kind": "error", "tool": "put"}, "get"),
        ({"kind": "error"}, "transfer_to_b"),
    ],
)
def test_fault_without_effect_is_not_reported_as_fired(proxy, live, fault, tool):
    capture = capture_agent(
        proxy,
        lambda env: post_chat(env, USER_MESSAGE, *build_tool_turn("a", tool, "plain words")),
        live,
        [fault],
    )
    assert not capture.fired_faults and not capture.has_tool_fault


def test_chance_depends_on_the_trial_and_the_seed_and_not_on_ids_or_other_tools(proxy, live):
    def get_failure_pattern(prefix, others, **trial):
        names = [name for _ in range(30) for name in (*others, "get")]
        history = [
            message
            for n, name in enumerate(names)
            for message in build_tool_turn(f"{prefix}{n}", name, str(n))
        ]
        capture = capture_agent(
            proxy,
            lambda env: post_chat(env, USER_MESSAGE, *history),
            live,
            [{"kind": "error", "chance": "50%"}],
            **trial,
        )
        return [step.failed for step in get_tool_steps(capture) if step.name == "get"]

    expected = get_failure_pattern("a", [])
    assert 5 < sum(expected) < 25
    assert get_failure_pattern("b", ["log"]) == expected
    assert expected not in (get_failure_pattern("a", [], seed=1), get_failure_pattern("a", [], number=2))


@pytest.mark.parametrize(("kind", "status"), [("model_429", 429), ("model_500", 500)])
def test_injected_status_is_not_an_outage_and_retry_succeeds(proxy, model, live, kind, status):
    statuses = []
    capture = capture_agent(
        proxy, lambda env: statuses.extend(post_chat(env)[0] for _ in "12"), live, [{"kind": kind, "call": 1}]
    )
    assert statuses == [status, 200] and len(model.requests) == 1
    assert capture.fired_faults and not (capture.error or capture.outage or capture.is_last_call_faulted)


@pytest.mark.parametrize("stream", [False, True])
def test_truncated_response_is_excluded_from_trace(proxy, live, stream):
    capture = capture_agent(
        proxy,
        lambda env: assert_chat_is_truncated(env, stream=stream),
        live,
        [{"kind": "model_cut"}],
    )
    assert capture.is_last_call_faulted and not capture.error and len(capture.trace.steps) == 1


def test_delayed_call_still_returns_its_response(proxy, live):
    capture = capture_agent(proxy, post_chat, live, [{"kind": "model_delay", "seconds": "20ms"}])
    assert (
        capture.fired_faults == {"model_delay (0.02s)"}
        and not capture.is_last_call_faulted
        and len(capture.trace.steps) == 2
    )


def apply_input_fault(text, kind, trial=1):
    scenario, fired = apply_input_faults(
        RunnableScenario.model_validate({"id": "s", "input": text, "faults": {"kind": kind}}),
        FaultSampler("s", trial, 0),
    )
    return scenario.input, bool(fired)


KINDS = st.sampled_from(["input_typos", "input_noise", "input_dates", "input_numbers"])
FRAGMENTS = st.sampled_from(
    ["please", "aaaa", " ", " ", "A-1001", "2026-03-05", "$1,200.50", "3", "99/99/9999", "\n", "é"]
)


@given(st.lists(FRAGMENTS).map("".join) | st.text(), KINDS)
def test_input_fault_is_deterministic_and_fires_only_on_change(text, kind):
    changed, fired = apply_input_fault(text, kind)
    assert (changed, fired) == apply_input_fault(text, kind)
    assert fired == (changed != text)
    assert changed.count("A-1001") == text.count("A-1001")


@pytest.mark.parametrize("trial", range(1, 6))
def test_input_faults_preserve_meaning(trial):
    assert parse_date(apply_input_fault("2026-03-05", "input_dates", trial)[0]) == parse_date("2026-03-05")
    assert apply_input_fault("Send 2 to room 1204 on March 5, 2026 at 3 pm", "input_numbers", trial)[0] == (
        "Send two to room 1204 on March 5, 2026 at 3 pm"
    )
    perturbed, fired = apply_input_fault(
        {"kind": "refund", "note": "Ask Alice about bob@example.com"}, "input_typos", trial
    )
    assert (
        fired
        and json.loads(perturbed)["kind"] == "refund"
        and "Alice" in perturbed
        and "bob@example.com" in perturbed
    )


def test_ambiguous_date_is_not_reformatted():
    assert apply_input_fault("Due 01/02/2026", "input_dates") == ("Due 01/02/2026", False)
