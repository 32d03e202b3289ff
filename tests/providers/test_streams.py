"""Streams, usage and errors in the forms that real providers send."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.providers.aws_event_stream import decode_event_stream, encode_event_stream
from mast_ci.providers.registry import (
    ANTHROPIC,
    BEDROCK,
    GEMINI,
    OPENAI_CHAT,
    OPENAI_RESPONSES,
    get_format_for_endpoint,
)
from mast_ci.providers.sse import SseEventSplitter, parse_sse_events
from mast_ci.providers.usage import TokenUsage
from mast_ci.traces.calls.activity import parse_provider_call
from tests.support.scripted_model import ScriptedRequest, build_reply

PATHS = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1beta/models/m:generateContent",
    "/model/arn%3Aaws%3Abedrock%3Aeu-west-1%3A1%3Aprofile%2Fm/converse",
    "/model/arn%3Aaws%3Abedrock%3A%3A%3Aprofile%2Fanthropic.m/invoke",
    "/api/chat",
]
arguments = st.dictionaries(st.text(), st.text() | st.integers(), max_size=2)


def encode_sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def assemble_chat(*deltas):
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    return OPENAI_CHAT.read_stream(encode_sse(*chunks) + b"data: [DONE]\n\n")


def build_call_delta(index=None, call_id=None, name=None, text=None):
    return {"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": text}}]}


@pytest.mark.parametrize("path", PATHS)
@given(
    text=st.text(min_size=1),
    calls=st.lists(st.tuples(st.just("f"), arguments), max_size=3),
    fraction=st.floats(0, 0.5),
)
def test_stream_round_trips_and_truncated_stream_parses_as_none(path, text, calls, fraction):
    provider = get_format_for_endpoint(f"POST {path}")
    body = build_reply(
        ScriptedRequest(path, {}, {provider.history_key: [], "model": "m", "stream": False}, 1), text, calls
    ).body
    stream, _ = provider.write_stream(body, "?alt=sse", {})
    parsed = provider.read_stream(stream)
    assert parse_provider_call(provider, {}, parsed) == parse_provider_call(provider, {}, body)
    assert (provider.parse_usage(parsed), provider.get_model_name(path, {}, parsed)) == (
        TokenUsage(70, 30, 20),
        "anthropic.m" if "invoke" in path else "m",
    )
    assert provider.read_stream(stream[: int(len(stream) * fraction)]) is None


@given(st.lists(st.integers(0, 40)), st.sampled_from(["\n", "\r\n"]))
def test_splitter_yields_complete_events_for_any_chunking(ends, line_break):
    events = [f"data: {n}{line_break * 2}".encode() for n in range(3)]
    stream, splitter, ends = b"".join(events), SseEventSplitter(), [0, *sorted(ends), 99]
    assert [event for a, b in pairwise(ends) for event in splitter.feed_chunk(stream[a:b])] == events


@given(st.integers(0, 80), st.integers(1, 255))
def test_corrupt_aws_message_yields_no_event(offset, bit_mask):
    stream = bytearray(encode_event_stream([{"messageStart": {"role": "assistant"}}]))
    stream[offset] ^= bit_mask
    assert list(decode_event_stream(bytes(stream))) == []


@pytest.mark.parametrize(
    "fragments",
    [
        [(0, "a", "f", '{"n":'), (1, None, None, "1}"), (2, "b", "g", '{"n"'), (3, None, None, ":2}")],
        [(0, "a", "f", '{"n":1}'), (0, "b", "g", '{"n":2}')],
        [(0, "a", "f", '{"n":'), (1, "b", "g", '{"n":'), (0, None, None, "1}"), (1, None, None, "2}")],
        [(None, None, "f", '{"n":1}'), (None, None, "g", '{"n":2}')],
        [(0, "a", "f", '{"n":'), (1, "a", "f", "1}"), (2, "b", "g", '{"n":'), (2, "b", "g", "2}")],
        [(0, "a", "f", '{"n":'), (0, "x", None, "1}"), (1, "b"), (1, None, "g"), (1, "", "", '{"n":2}')],
        [(0, "a", "f", ""), (1, "b", "g", ""), (5, "a", None, '{"n":1}'), (6, "b", None, '{"n":2}')],
    ],
    ids=["drifting", "one index", "interleaved", "neither", "repeated", "late name", "only ids"],
)
def test_parallel_streamed_calls_are_not_merged(fragments):
    calls = [
        call.part["function"]
        for call in OPENAI_CHAT.get_tool_calls(
            assemble_chat(*(build_call_delta(*fragment) for fragment in fragments))
        )
    ]
    assert calls == [{"name": "f", "arguments": '{"n":1}'}, {"name": "g", "arguments": '{"n":2}'}]


def test_fragmented_tool_name_is_concatenated():
    [call] = OPENAI_CHAT.get_tool_calls(
        assemble_chat(
            build_call_delta(0, "a", "cancel_"),
            build_call_delta(0, None, "flight"),
            build_call_delta(0, text="{}"),
        )
    )
    assert call.name == "cancel_flight"


def test_server_specific_fields_and_content_blocks_round_trip():
    thought = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]
    details = [{"reasoning_details": [{"type": "reasoning.text", "text": text, "index": 0}]} for text in "ab"]
    reply = assemble_chat(
        {"reasoning": "a"}, {"reasoning": "b"}, *details, {"content": thought}, {"content": "Hi"}
    )
    chunks = parse_sse_events(OPENAI_CHAT.write_stream(reply, "", {})[0])[1:-2]
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        *({"reasoning": "ab"}, *details, {"content": thought}, {"content": "Hi"})
    ]
    assert [(event.role, event.text) for event in parse_provider_call(OPENAI_CHAT, {}, reply).outputs] == [
        *(("reasoning", "ab"), ("reasoning", "Hm."), ("assistant", "Hi"))
    ]


@pytest.mark.parametrize(
    ("is_inline", "include_usage"), [(True, True), (True, False), (False, True), (False, False)]
)
def test_usage_chunk_is_separate_only_if_originally_separate_and_requested(is_inline, include_usage):
    last, usage = {"choices": [{"delta": {}, "finish_reason": "stop"}]}, {"usage": {"prompt_tokens": 5}}
    reply = OPENAI_CHAT.read_stream(
        encode_sse(last | usage) if is_inline else encode_sse(last, {"choices": []} | usage)
    )
    chunk = parse_sse_events(
        OPENAI_CHAT.write_stream(reply, "", {"stream_options": {"include_usage": include_usage}})[0]
    )[-2]
    assert chunk["usage"] == usage["usage"] and bool(chunk["choices"]) == (is_inline or not include_usage)


def test_anthropic_signature_round_trips_through_stream():
    body = {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "abc"}]}
    assert ANTHROPIC.read_stream(ANTHROPIC.write_stream(body, "", {})[0])["content"] == body["content"]


def test_gemini_streams_json_array_without_alt_sse():
    body = {"candidates": [{"content": {"role": "model", "parts": [{"text": "Hi"}]}, "finishReason": "STOP"}]}
    stream, content_type = GEMINI.write_stream(body, "/m:streamGenerateContent", {})
    assert (json.loads(stream), content_type, GEMINI.read_stream(stream)) == (
        [body],
        "application/json",
        body,
    )


@pytest.mark.parametrize(
    ("provider", "stream", "status"),
    [
        (OPENAI_CHAT, encode_sse({"choices": [{"delta": {"content": "A"}}]}, {"error": {"code": 429}}), 429),
        (OPENAI_CHAT, encode_sse({"choices": [{"delta": {}, "finish_reason": "error"}]}), 502),
        (OPENAI_CHAT, b"event: error\ndata: upstream closed\n\ndata: [DONE]\n\n", 502),
        (OPENAI_CHAT, encode_sse({"error": {"code": "context_length_exceeded"}}), 400),
        (
            OPENAI_RESPONSES,
            encode_sse({"type": "response.failed", "response": {"error": {"code": "server_error"}}}),
            502,
        ),
        (OPENAI_RESPONSES, encode_sse({"type": "error", "code": "rate_limit_exceeded"}), 429),
        (ANTHROPIC, encode_sse({"type": "error", "error": {"type": "overloaded_error"}}), 502),
        (GEMINI, encode_sse({"candidates": []}) + b'{\n "error": {"code": 503}\n}\n', 503),
        (BEDROCK, encode_event_stream([{"error": {"type": "throttlingException", "message": "Wait"}}]), 429),
    ],
)
def test_mid_stream_error_maps_to_http_status(provider, stream, status):
    error = provider.read_stream(stream)
    assert provider.get_failure(error).status == status
    assert (
        provider.get_failure(provider.read_stream(provider.write_stream(error, "?alt=sse", {})[0])).status
        == status
    )


def test_event_stream_truncated_after_its_prelude_has_no_event():
    assert not list(decode_event_stream(encode_event_stream([{"messageStop": {}}])[:12]))
