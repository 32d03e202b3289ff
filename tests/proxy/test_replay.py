import json
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.proxy.recording import RecordedCall, Recording, load_recording, save_recording
from mast_ci.proxy.replay import RequestDifference, build_recorded_calls, compare_requests
from mast_ci.proxy.volatile import VolatileValueScanner, format_placeholder
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import USER_MESSAGE, build_tool_turn, capture_agent, post_chat, send_request
from tests.support.model_server import RawResponse, make_error_response
from tests.support.scripted_model import build_reply

SECRET = "correct-horse-battery"


def build_recording(calls):
    return Recording(version=1, scenario="one", trial=1, outcome="passed", calls=calls)


@pytest.fixture
def record(proxy, live, tmp_path):
    def record_agent(run_agent):
        capture = capture_agent(proxy, run_agent, live)
        calls = build_recorded_calls(capture.exchanges, Path("/ci/shop"), Redactor({"DB_PASSWORD": SECRET}))
        save_recording(build_recording(calls), tmp_path / "r.json")
        return (tmp_path / "r.json").read_text()

    return record_agent


@pytest.fixture
def replay(proxy, model, live, tmp_path):
    def replay_agent(run_agent):
        request_count = len(model.requests)
        capture = capture_agent(
            proxy,
            run_agent,
            live,
            directory=Path("/home/me/shop"),
            recording=load_recording(tmp_path / "r.json"),
        )
        assert len(model.requests) == request_count
        return capture

    return replay_agent


def create_agent(*texts, **fields):
    return lambda env: [post_chat(env, {"role": "user", "content": text}, **fields) for text in texts]


def echo_message(request):
    return build_reply(request, "Got " + request.body["messages"][-1]["content"])


@pytest.mark.parametrize(
    ("recorded_value", "current_value"),
    [
        (str(uuid.UUID(int=7 << 100)), str(uuid.UUID(int=9 << 90))),
        ("re_3NxAb12Cd34Ef56Gh", "re_ZZxAbqqCdrrEfssGh"),
        ("12345678", "deadbeef"),
        ("2026-03-05T10:00:00.123456+00:00", "2027-11-30T23:59:01Z"),
        ("Friday, March 6, 2026", "Monday, November 30, 2026"),
        ("1772700000.25", "1798000000.123456"),
        ("/tmp/mast-ab_1/work/a.txt", "/var/folders/zz/x_y0/T/mast-9q/work/a.txt"),
        ("/ci/shop/data.csv", "/home/me/shop/data.csv"),
        ("http://127.0.0.1:40001/x", "http://127.0.0.1:51234/x"),
        (SECRET, "placeholder"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_volatile_values_match_and_are_substituted_in_responses(
    model, record, replay, recorded_value, current_value, stream
):
    model.script = echo_message
    assert recorded_value not in record(create_agent(f"use {recorded_value} now", stream=stream))
    capture = replay(create_agent(f"use {current_value} now", stream=stream))
    assert not capture.error and capture.trace.final == f"Got use {current_value} now"


@pytest.mark.parametrize("changed", ["Refund A-1002 for 49.99", "Refund A-1001 for 4.99", "Refund A-1001"])
def test_changed_request_reports_the_first_difference(record, replay, changed):
    record(create_agent("Refund A-1001 for 49.99"))
    problem = replay(create_agent(changed)).error
    assert not problem.is_transient
    assert "at messages[0].content, the recording has «Refund A-1001 for 49.99»" in problem.message
    assert f"the agent sent «{changed}»" in problem.message


def test_changed_setting_or_extra_call_has_no_recording(record, replay):
    record(post_chat)
    assert "at temperature" in replay(lambda env: post_chat(env, temperature=0)).error.message
    assert "have been consumed" in replay(lambda env: [post_chat(env), post_chat(env)]).error.message


def test_parallel_requests_match_in_any_order(model, record, replay):
    texts = ["north", "south", "on 2026-01-01", "on 2026-01-02"]
    model.script = lambda request: build_reply(request, f"answer {request.number}")
    record(create_agent(*texts))
    responses = replay(create_agent(*reversed(texts))).model_calls
    assert [call.reply["choices"][0]["message"]["content"][-1] for call in responses] == ["4", "3", "2", "1"]


def test_parallel_tools_may_finish_in_any_order(record, replay):
    (first, one), (second, two) = build_tool_turn("a", "get", "1"), build_tool_turn("b", "get", "2")
    both = {"role": "assistant", "tool_calls": first["tool_calls"] + second["tool_calls"]}
    record(lambda env: post_chat(env, USER_MESSAGE, both, one, two))
    assert not replay(lambda env: post_chat(env, USER_MESSAGE, both, two, one)).error


def test_secret_split_across_stream_chunks_is_redacted(model, record):
    deltas = [{"choices": [{"delta": {"content": fragment}}]} for fragment in (SECRET[:9], SECRET[9:])]
    stream = "".join(f"data: {json.dumps(delta)}\n\n" for delta in deltas) + "data: [DONE]\n\n"
    model.script = lambda request: RawResponse(stream, headers={"Content-Type": "text/event-stream"})
    stored = record(create_agent("hi", stream=True))
    assert "[REDACTED:DB_PASSWORD]" in stored and SECRET[:9] not in stored


def test_embeddings_and_client_errors_replay_but_retried_outages_do_not(model, record, replay):
    model.script = lambda request: [
        RawResponse({"data": [0.5]}),
        make_error_response(500),
        make_error_response(400, "too long"),
    ][request.number - 1]
    responses = []

    def run_agent(env):
        responses.append(send_request(env["OPENAI_BASE_URL"] + "/embeddings", {"input": "x"}))
        while (answer := post_chat(env))[0] == 500:
            pass
        responses.append(answer)

    assert len(json.loads(record(run_agent))["calls"]) == 2
    assert not replay(run_agent).error and responses[:2] == responses[2:]


def test_repeated_history_is_stored_once(record):
    turns = [message for n in range(30) for message in build_tool_turn(f"c{n}", "get", f"result {n}!")]
    stored = record(
        lambda env: [
            post_chat(env, USER_MESSAGE, *turns[: 2 * n], tools=[{"name": "unique"}]) for n in range(31)
        ]
    )
    assert stored.count("result 0!") == stored.count("unique") == 1


MESSAGES = st.lists(st.sampled_from([{"a": 1}, {"b": 2}]), min_size=1, max_size=4)
REQUESTS = st.fixed_dictionaries({}, optional={"messages": MESSAGES, "model": st.sampled_from("xy")})


@given(st.lists(REQUESTS, max_size=12))
def test_delta_encoded_requests_round_trip(tmp_path_factory, requests):
    file = tmp_path_factory.getbasetemp() / "round-trip.json"
    original = build_recording(
        [RecordedCall(endpoint="POST /x", request=request, status=200, response={}) for request in requests]
    )
    save_recording(original, file)
    assert load_recording(file) == original


FRAGMENTS = [
    "2026-03-05",
    "10:00:00",
    "T",
    " ",
    "deadbeef",
    "call_",
    "/tmp/",
    "x",
    "\\n",
    "\0",
    "-",
    "<<mast:1>>",
    "7",
]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_a_text_always_matches_its_own_recording(text):
    scanner = VolatileValueScanner(Path("/p"))
    recorded = scanner.replace_values(text, lambda value: format_placeholder(1))
    assert not any(
        isinstance(comparison, RequestDifference) for comparison in compare_requests(recorded, text, scanner)
    )


def test_unstreamed_response_to_stream_request_replays_unstreamed(model, record, replay):
    model.script = lambda request: RawResponse(
        {"choices": [{"message": {"role": "assistant", "content": "Hi"}}]}
    )
    responses = []
    record(lambda env: responses.append(post_chat(env, stream=True)))
    replay(lambda env: responses.append(post_chat(env, stream=True)))
    assert responses[0] == responses[1] and isinstance(responses[1][1], dict)


@pytest.mark.parametrize("template", ["gpt-4o-2024-08-{}", "claude-sonnet-4-202505{}"])
def test_recording_matches_only_its_own_model_snapshot(record, replay, model, template):
    model.script = echo_message
    record(create_agent("Hi", model=template.format(14)))
    assert not replay(create_agent("Hi", model=template.format(14))).error
    assert template.format(15) in replay(create_agent("Hi", model=template.format(15))).error.message
