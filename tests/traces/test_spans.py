import base64
import json

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from mast_ci.traces.formats.otlp import decode_protobuf_request, parse_otlp_requests
from mast_ci.traces.model import TraceError
from mast_ci.traces.reading import read_traces
from mast_ci.traces.spans import runs
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
    summarize_steps,
)

EPOCH = 1767225600 * 10**9
DESK_SUMMARY = [CHAT_SUMMARY[0], *(f"[desk] {line}" for line in CHAT_SUMMARY[1:])]


def encode_attributes(attributes):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in attributes.items()}
    return [{"key": key, "value": {"stringValue": text}} for key, text in texts.items()]


def make_span(number, attributes, *, parent=1, end=None, trace=1, error=None, name="span"):
    """Build an OTLP span. `number` is both its id and its start time in seconds."""
    return {
        **{
            "traceId": f"{trace:032x}",
            "spanId": f"{number:016x}",
            "name": name,
            "attributes": encode_attributes(attributes),
        },
        "parentSpanId": f"{parent:016x}" if parent and parent != number else "",
        "startTimeUnixNano": str(EPOCH + number * 10**9),
        "endTimeUnixNano": str(EPOCH + (end or number) * 10**9 + 1000),
        "status": {} if error is None else {"code": 2, "message": error},
    }


def make_agent_span(number=1, name="desk", end=90, **options):
    return make_span(
        number, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}, end=end, **options
    )


def make_chat_span(number, sent, reply, **options):
    messages = {"gen_ai.input.messages": sent, "gen_ai.output.messages": [reply]}
    return make_span(
        number, {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 7} | messages, **options
    )


def make_tool_span(number, arguments, output=None, name="pay", **options):
    attributes = {"openinference.span.kind": "TOOL", "tool.name": name, "input.value": arguments}
    return make_span(number, attributes | ({} if output is None else {"output.value": output}), **options)


def make_request(*spans, scope="one"):
    return {"resourceSpans": [{"scopeSpans": [{"scope": {"name": scope}, "spans": list(spans)}]}]}


def make_run_spans(trace=1):
    return [
        make_agent_span(trace=trace),
        make_chat_span(10, CHAT[:1], CHAT[1], end=15, trace=trace),
        make_tool_span(20, {"sum": 5}, "Error: declined", end=25, trace=trace),
        make_chat_span(30, CHAT[:3], CHAT[3], end=35, trace=trace),
    ]


def encode_protobuf(data, message_type=ExportTraceServiceRequest):
    def encode_ids(record):
        return {
            key: base64.b64encode(bytes.fromhex(value)).decode() if key.endswith("Id") else value
            for key, value in record.items()
        }

    return ParseDict(json.loads(json.dumps(data), object_hook=encode_ids), message_type()).SerializeToString()


@pytest.mark.parametrize("encode", [lambda data: data, encode_protobuf, lambda data: (data, data)])
def test_json_protobuf_and_duplicate_batch_produce_same_trace(read_trace, encode):
    trace = read_trace(encode(make_request(*reversed(make_run_spans()))))
    assert (summarize_steps(trace), trace.tokens, trace.date, trace.id) == (
        DESK_SUMMARY,
        14,
        "2026-01-01",
        f"{1:032x}",
    )


def test_unknown_fields_and_null_defaults_are_accepted(read_trace):
    spans = make_run_spans()
    for item in spans:
        item["attributes"] = [pair | {"value": {"new": 1} | pair["value"]} for pair in item["attributes"]]
        item["attributes"] += [
            {"value": {"intValue": None}},
            {"key": "k", "value": {"arrayValue": {"values": None}}},
        ]
    spans[0]["endTimeUnixNano"] = None
    assert summarize_steps(read_trace(make_request(*spans))) == DESK_SUMMARY


def test_a_parents_input_is_parsed_once_and_not_for_each_child(read_trace, monkeypatch):
    parsed_ids, get_span_task = [], runs.get_span_task
    monkeypatch.setattr(runs, "get_span_task", lambda span: parsed_ids.append(span.id) or get_span_task(span))
    read_trace(make_request(*make_run_spans(), *(make_span(number, {}) for number in range(40, 50))))
    assert parsed_ids.count(f"{1:016x}") == 1


def test_truncated_protobuf_is_rejected(read_trace):
    with pytest.raises(TraceError, match="truncated"):
        read_trace(encode_protobuf(make_request(*make_run_spans()))[:-20])


def test_each_trace_id_with_calls_is_one_run(write_file):
    startup = make_span(5, {"gen_ai.operation.name": "create_agent"}, trace=3, parent=None)
    assert (
        list(
            map(
                summarize_steps,
                read_traces(write_file(make_request(startup, *make_run_spans(1), *make_run_spans(2)))),
            )
        )
        == [DESK_SUMMARY] * 2
    )


def test_calls_with_a_trace_id_each_are_joined_into_runs(write_file):
    exchanges = [(CHAT[:1], CHAT[1]), (CHAT[:3], CHAT[3])] * 2
    spans = [make_chat_span(n, *item, trace=n, parent=None) for n, item in enumerate(exchanges, 1)]
    assert list(map(summarize_steps, read_traces(write_file(make_request(*spans))))) == [CHAT_SUMMARY] * 2


@pytest.mark.parametrize("nested", [True, False])
def test_duplicate_spans_are_merged_with_error_flag(read_trace, nested):
    spans = make_run_spans()
    spans[2] = make_tool_span(20, {"sum": 5}, "declined", end=25)
    duplicates = [
        make_chat_span(11, CHAT[:1], CHAT[1], parent=10 if nested else 1),
        make_tool_span(21, {"sum": 5}, error="boom", parent=20 if nested else 1),
        make_chat_span(31, CHAT[:3], CHAT[3], **({"parent": 30} if nested else {"parent": None, "trace": 9})),
    ]
    trace = read_trace((make_request(*spans), make_request(*duplicates, scope="two")))
    assert (summarize_steps(trace), trace.tokens) == (
        [line.replace("Error: ", "") for line in DESK_SUMMARY],
        14,
    )


def test_duplicates_are_detected_by_span_name_without_scope(read_trace):
    duplicate = make_chat_span(11, CHAT[:1], CHAT[1], parent=None, trace=9, name="ChatCompletion")
    assert summarize_steps(read_trace(make_request(*make_run_spans(), duplicate, scope=""))) == DESK_SUMMARY


def test_parallel_tools_without_ids_are_matched_by_their_arguments(read_trace):
    tool_calls = make_call_message(("a", "pay", {"n": 1}), ("b", "pay", {"n": 2}), ("c", "pay", {"n": 2}))
    tools = [
        make_tool_span(20, {"n": 2}, "two", end=25),
        make_tool_span(21, {"n": 2}, "again", end=25),
        make_tool_span(22, {"n": 1}, error="no"),
    ]
    trace = read_trace(make_request(make_agent_span(), make_chat_span(10, CHAT[:1], tool_calls), *tools))
    assert [(step.content, step.failed) for step in trace.steps[1:]] == [
        ("no", True),
        ("two", False),
        ("again", False),
    ]


def test_a_tool_span_without_output_gets_it_from_the_next_request(read_trace):
    spans = make_run_spans()
    spans[2] = make_tool_span(20, {"sum": 5})
    assert summarize_steps(read_trace(make_request(*spans))) == DESK_SUMMARY


def test_error_status_in_langchain_output_marks_failure(read_trace):
    output = {"type": "tool", "data": {"content": "no", "tool_call_id": "a", "status": "error"}}
    assert (
        summarize_steps(read_trace(make_request(*make_run_spans()[:2], make_tool_span(20, "5", output))))[1]
        == '[desk] pay({"sum": 5}) → no!'
    )


def test_nested_agent_and_handoff_are_parsed(read_trace):
    handoff = make_span(40, {"gen_ai.operation.name": "agent_handoff", "gen_ai.handoff.to_agent": "billing"})
    inner = [
        make_agent_span(21, "clerk", end=24, parent=20),
        make_chat_span(22, [make_user_message("Check")], make_assistant_message("Fine."), parent=21),
    ]
    trace = read_trace(make_request(*make_run_spans(), *inner, handoff))
    assert summarize_steps(trace) == [
        *DESK_SUMMARY[:2],
        "user: Check",
        "[clerk] assistant: Fine.",
        DESK_SUMMARY[2],
        "[desk] handoff to billing",
    ]


def test_a_failed_model_call_is_retried_and_a_failed_root_is_a_crash(read_trace):
    failed = make_chat_span(9, CHAT[:1], make_assistant_message(""), error="429")
    trace = read_trace(make_request(make_agent_span(error="boom"), failed, *make_run_spans()[1:3]))
    assert (summarize_steps(trace), trace.crash, trace.final) == (DESK_SUMMARY[:2], "boom", None)


@pytest.mark.parametrize(
    ("sent", "reply", "call"),
    [
        (
            "llm.input_messages.0.message.",
            "llm.output_messages.0.message.",
            "tool_calls.0.tool_call.function.",
        ),
        ("gen_ai.prompt.0.", "gen_ai.completion.0.", "tool_calls.0."),
    ],
)
def test_flattened_messages_are_parsed(read_trace, sent, reply, call):
    attributes = {"llm.request.type": "chat", f"{sent}role": "user", f"{sent}content": "Pay"}
    attributes |= {f"{reply}{call}name": "pay", f"{reply}{call}arguments": "{}"}
    assert summarize_steps(read_trace(make_request(make_span(1, attributes)))) == ["user: Pay", "pay({})?"]


def test_receiver_reads_content_from_log_records():
    bare = make_span(1, {"gen_ai.operation.name": "chat"})
    bodies = {
        "gen_ai.user.message": {"content": "Pay"},
        "gen_ai.choice": {"message": make_assistant_message("Paid.")},
    }
    records = [
        {
            "traceId": bare["traceId"],
            "spanId": bare["spanId"],
            "timeUnixNano": "1",
            "eventName": name,
            "body": {"kvlistValue": {"values": encode_attributes(body)}},
        }
        for name, body in bodies.items()
    ]
    logs = encode_protobuf(
        {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}, ExportLogsServiceRequest
    )
    requests = [
        decode_protobuf_request(logs, logs=True),
        make_request(bare),
        decode_protobuf_request(logs, logs=True),
    ]
    assert summarize_steps(parse_otlp_requests(requests)) == ["user: Pay", "assistant: Paid."]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([make_span(1, {"gen_ai.operation.name": "chat"})], "CAPTURE_MESSAGE_CONTENT"),
        ([make_tool_span(1, "__REDACTED__", "__REDACTED__")], "OPENINFERENCE_HIDE"),
        ([make_span(1, {"gen_ai.operation.name": "execute_tool"}, error="boom")], "CAPTURE_MESSAGE_CONTENT"),
        ([make_span(1, {"http.method": "GET"})], "no agent, model or tool span"),
    ],
)
def test_spans_without_content_are_rejected(read_trace, spans, message):
    with pytest.raises(TraceError, match=message):
        read_trace(make_request(*spans))


def test_parent_cycle_terminates(read_trace):
    assert (
        len(
            read_trace(
                make_request(
                    make_tool_span(1, {}, "x", parent=2), make_tool_span(2, {}, "y", name="b", parent=1)
                )
            ).steps
        )
        == 2
    )


def test_console_spans_are_extracted_from_mixed_output(read_trace):
    attributes = {
        "openinference.span.kind": "TOOL",
        "tool.name": "pay",
        "input.value": "5",
        "output.value": "no",
    }
    printed = {"name": "pay", "context": {"trace_id": "0x01", "span_id": "0x02"}, "attributes": attributes}
    text = json.dumps(printed | {"status": {"status_code": "ERROR"}}, indent=4)
    assert (
        summarize_steps(read_trace(text))
        == summarize_steps(read_trace(f"Starting\n{text}\nBye\n"))
        == ['pay("5") → no!']
    )
    assert read_trace(printed | {"attributes": attributes | {"error.type": "timeout"}}).steps[0].failed
    with pytest.raises(TraceError, match="truncated"):
        read_trace(f"Starting\n{text}\n{text[:-9]}")


def test_langfuse_observations_are_parsed(read_trace):
    def make_observation(number, kind, span_input, output, **fields):
        times = {"startTime": f"2026-01-01T00:00:0{number}Z", "endTime": f"2026-01-01T00:00:0{number}.5Z"}
        return (
            {
                "id": str(number),
                "traceId": "t",
                "type": kind,
                "input": json.dumps(span_input),
                "output": output,
            }
            | times
            | fields
        )

    definition = {"role": "tool", "content": {"type": "function", "function": {"name": "pay"}}}
    observations = [
        make_observation(3, "GENERATION", [*CHAT[:2], make_result_message("a", "no"), definition], CHAT[3]),
        make_observation(
            2, "TOOL", {"sum": 5}, None, name="pay", level="ERROR", statusMessage="Error: declined"
        ),
        make_observation(1, "GENERATION", [CHAT[0], definition], CHAT[1], usageDetails={"total": 9}),
    ]
    trace = read_trace({"trace": {"id": "t"}, "observations": observations})
    assert (summarize_steps(trace), trace.tools, trace.tokens) == (CHAT_SUMMARY, {"pay": None}, 9)
