"""Supported formats inside the envelope of a store, an API or a script."""

import json

import pytest

from mast_ci.traces.model import TraceError
from mast_ci.traces.reading import read_traces
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_user_message,
    summarize_steps,
)

INPUT_ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.input.messages": json.dumps([make_user_message("Pay")]),
}
SPAN = {
    "name": "chat",
    "attributes": INPUT_ATTRIBUTES
    | {"gen_ai.output.messages": json.dumps([make_assistant_message("Paid.")])},
}


@pytest.mark.parametrize(
    "data",
    [
        {"run": CHAT, "seconds": 4, "expected": [make_assistant_message("It was declined.")]},
        {"state": {"messages": CHAT}},
        {"log": [{"direction": "in", "message": record} for record in CHAT]},
        {"object": "list", "data": CHAT},
        {"object": "list", "data": CHAT[::-1]},
        [{"type": "start"}, *({"type": "entry", "message": record} for record in CHAT)],
        [{"id": index, "parentId": index - 1, "message": record} for index, record in enumerate(CHAT)],
        [{"@timestamp": "2026-01-05 10:00", "@message": json.dumps(record)} for record in CHAT],
    ],
)
def test_messages_are_found_in_an_envelope(read_trace, data):
    trace = read_trace(data)
    assert (summarize_steps(trace), trace.gaps) == (CHAT_SUMMARY, [])


@pytest.mark.parametrize(
    ("data", "gap"),
    [
        ({"sent": CHAT[:1], "reply": "It is paid."}, "beside 'sent'"),
        ([{"sent": CHAT[0], "reply": "It is paid."}], "a message (the file's entry 1)"),
        ([{"entry": CHAT[0]}, {"tool": "pay", "args": {}}], "a tool call"),
        ([{"parentId": "first", "entry": record} for record in CHAT], "branches"),
        ([{"id": index, "message": record} for index, record in enumerate(CHAT)], "unknown 'id'"),
        ({"log": [{"hidden": record is CHAT[-1], "message": record} for record in CHAT]}, "unknown 'hidden'"),
        ({"object": "list", "data": CHAT, "has_more": True}, "one page"),
    ],
)
def test_unparsed_envelope_content_is_reported_as_gap(read_trace, data, gap):
    assert gap in " ".join(read_trace(data).gaps)


def test_envelope_with_two_conversations_is_rejected(read_trace):
    with pytest.raises(TraceError, match="no supported trace format"):
        read_trace({"before": CHAT, "after": CHAT})


def test_runs_keyed_by_id_are_read(write_file):
    traces = read_traces(write_file({"session-1": CHAT, "session-2": [SPAN]}))
    assert [(trace.format, trace.final) for trace in traces] == [("openai", "Paid."), ("span-list", "Paid.")]


def test_log_store_with_spans_and_log_records_is_read(read_trace):
    ids = {"traceId": "t", "spanId": "s"}
    bodies = [
        ("gen_ai.choice", {"message": make_assistant_message("Paid.")}),
        ("gen_ai.user.message", {"content": "Pay"}),
    ]
    logs = [ids | {"attributes": {"event.name": name}, "body": body} for name, body in bodies]
    span = ids | {"name": "chat", "startTimeUnixNano": 1, "attributes": {"gen_ai.operation.name": "chat"}}
    trace = read_trace([{"record": record} for record in (*logs, span)])
    assert (summarize_steps(trace), trace.gaps) == (["user: Pay", "assistant: Paid."], [])


def test_camel_case_calls_and_results_are_parsed(read_trace):
    call = {"type": "toolCall", "id": "a", "name": "pay", "arguments": {"sum": 5}}
    answer = {"role": "toolResult", "toolCallId": "a", "content": "No", "isError": True}
    assert summarize_steps(read_trace([{"role": "assistant", "content": [call]}, answer])) == [
        'pay({"sum": 5}) → No!'
    ]
