import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.providers.registry import assemble_stream
from mast_ci.traces.calls.activity import parse_model_call
from mast_ci.traces.formats import openai
from mast_ci.traces.formats.recording import parse_exchanges
from mast_ci.traces.model import TraceError
from mast_ci.traces.reading import read_traces
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
    summarize_steps,
)
from tests.traces.provider_responses import (
    APIS,
    make_anthropic_body,
    make_chat_body,
    make_chat_message,
    make_chat_stream,
    make_responses_body,
)

PAY = [("a", "pay", {"sum": 5})]


def make_exchange(request, reply, status=200, path="/v1/chat/completions"):
    body = {"messages": request} if isinstance(request, list) else request
    return {"request": {"path": path, "body": body}, "response": {"status": status, "body": reply}}


def make_chat_exchanges():
    return [
        make_exchange(CHAT[:1], make_chat_body(None, PAY)),
        make_exchange(CHAT[:3], make_chat_body("Paid.", [])),
    ]


# Few distinct values, so that true repeats are as common as replays.
requested_calls = st.lists(
    st.tuples(st.sampled_from("fg"), st.sampled_from("12"), st.sampled_from("xy")), max_size=3
)
turns = st.lists(
    st.tuples(requested_calls, st.sampled_from(["ok", "and?"]), st.sampled_from([None, 429, "cut", "lost"])),
    min_size=1,
    max_size=7,
)


@given(turns, st.sampled_from(["unique", "reused", "none"]), st.booleans(), st.sampled_from([None, 1, 2]))
def test_recording_and_transcript_produce_same_steps(turns, ids, streamed, window):
    """`window` is the number of recent turns that the agent sends with the task."""
    history, exchanges = [], []
    for number, (call_specs, text, fault) in enumerate([*turns, ([], "Done.", None)]):
        sent = [
            make_user_message("Go"),
            *(message for turn in history[-(window or 99) :] for message in turn),
        ]
        call_ids = [
            {"unique": f"{number}.{n}", "reused": f"{n}", "none": None}[ids] for n in range(len(call_specs))
        ]
        tool_calls = [
            (call_id, name, {"n": n}) for call_id, (name, n, _) in zip(call_ids, call_specs, strict=True)
        ]
        reply = make_chat_body(None if tool_calls else text, tool_calls)
        faults = {
            429: {"error": {}},
            "cut": make_chat_stream(reply)[:60],
            "lost": make_chat_body("Unused.", []),
        }
        if fault:
            exchanges.append(make_exchange(sent, faults[fault], 429 if fault == 429 else 200))
        exchanges.append(make_exchange(sent, make_chat_stream(reply) if streamed else reply))
        answers = [
            make_result_message(call_id, item[2]) for call_id, item in zip(call_ids, call_specs, strict=True)
        ]
        # A new question each turn keeps two turns from making the very same request, as a retry does.
        follow_up = (
            [make_user_message(f"Turn {number}" if window else "yes")] if window or not tool_calls else []
        )
        history.append([make_chat_message(None if tool_calls else text, tool_calls), *answers, *follow_up])
    [transcript] = openai.read(
        [make_user_message("Go"), *(message for turn in history for message in turn)][:-1]
    )

    trace = parse_exchanges(exchanges)
    assert (summarize_steps(trace), trace.crash) == (summarize_steps(transcript), None)


@pytest.mark.parametrize("path", APIS)
@given(
    text=st.text(min_size=1),
    arguments=st.lists(st.dictionaries(st.text(), st.text(), max_size=2), max_size=3),
    crlf=st.booleans(),
)
def test_assembled_stream_equals_unstreamed_response(path, text, arguments, crlf):
    make_body, streamed = APIS[path]
    body = make_body(text, [(f"c{n}", "f", item) for n, item in enumerate(arguments)])
    stream = ": ping\n\n" + streamed(body)
    assert parse_model_call(
        {}, assemble_stream(stream.replace("\n", "\r\n") if crlf else stream)
    ) == parse_model_call({}, body)
    assert assemble_stream(stream[: len(stream) // 3]) is None


def make_delta_stream(*deltas):
    chunks = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    return "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"])


def test_streamed_legacy_function_call_is_parsed():
    fragments = [{"name": "pay", "arguments": ""}, {"arguments": '{"sum"'}, {"arguments": ": 5}"}]
    stream = make_delta_stream(*({"function_call": fragment} for fragment in fragments))
    assert summarize_steps(parse_exchanges([make_exchange(CHAT[:1], stream)]))[1:] == ['pay({"sum": 5})?']


def test_streamed_call_preserves_provider_fields():
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "f", "arguments": "{}"},
        "extra_content": {"x": 1},
    }
    body = assemble_stream(make_delta_stream({"tool_calls": [call | {"index": 0}]}))
    assert body["choices"][0]["message"]["tool_calls"] == [call]


@pytest.mark.parametrize(
    ("offer", "called"),
    [
        ({"type": "web_search_2025_08_26"}, "web_search"),
        ({"type": "web_search_preview_2025_03_11"}, "web_search"),
        ({"type": "code_execution_20250825", "name": "code_execution"}, "bash_code_execution"),
    ],
)
def test_hosted_tool_is_not_reported_as_unknown(offer, called):
    tools = parse_model_call({"tools": [offer]}, {}).tools
    assert tools is None or called in tools


def test_recording_sets_tokens_tools_date_and_source_indexes(read_trace):
    exchanges = make_chat_exchanges()
    exchanges[0]["request"]["body"]["tools"] = [
        {"type": "function", "function": {"name": "pay", "parameters": {}}}
    ]
    embedding = make_exchange({"input": "x"}, {"data": []}, path="/v1/embeddings")
    trace = read_trace((embedding, *exchanges))
    assert (summarize_steps(trace), trace.tokens, trace.tools, trace.date) == (
        CHAT_SUMMARY,
        24,
        {"pay": {}},
        "2026-01-01",
    )
    assert (trace.steps[1].source, trace.steps[1].result_source) == (1, 2)


def test_tools_are_unknown_unless_every_calling_request_lists_them():
    first, last = make_chat_exchanges()
    last["request"]["body"]["tools"] = [{"name": "other"}]
    assert parse_exchanges([first, last]).tools is None


def test_failed_last_model_call_is_a_crash():
    trace = parse_exchanges([make_chat_exchanges()[0], *[make_exchange(CHAT[:3], {"error": {}}, 500)] * 3])
    assert (summarize_steps(trace), trace.crash) == (CHAT_SUMMARY[:2], "the last model call got status 500")


def test_call_without_result_is_unanswered():
    assert parse_exchanges(make_chat_exchanges()[:1]).steps[-1].unanswered


def test_injected_fault_marks_only_first_step_with_its_id():
    first, _ = make_chat_exchanges()
    faulty = [
        make_exchange(CHAT[:3], reply, status) | {"injected": {"a": "error"}}
        for reply, status in (({}, 429), (make_chat_body(None, PAY), 200))
    ]
    last = make_exchange([*CHAT[:3], CHAT[1], make_result_message("a", "ok")], make_chat_body("Paid.", []))
    assert [step.injected for step in parse_exchanges([first, *faulty, last]).steps] == [
        None,
        "error",
        None,
        None,
    ]


def test_server_side_history_is_merged():
    output = {"type": "function_call_output", "call_id": "a", "output": "ok"}
    requests = [("Pay", None, PAY), ([output], "Sure?", []), ("yes", "Really?", []), ("yes", "Paid.", [])]
    exchanges = [
        make_exchange(
            {"input": request_input, "previous_response_id": n or None},
            make_responses_body(text, tool_calls),
            path="/v1/responses",
        )
        for n, (request_input, text, tool_calls) in enumerate(requests)
    ]
    assert summarize_steps(parse_exchanges(exchanges)) == [
        *("user: Pay", 'pay({"sum": 5}) → ok', "assistant: Sure?"),
        *("user: yes", "assistant: Really?", "user: yes", "assistant: Paid."),
    ]


def test_rewritten_ids_and_a_trimmed_reply_are_still_replays():
    replay = [
        make_user_message("Pay"),
        make_chat_message("Paying.", [("z", "pay", {"sum": 5})]),
        make_result_message("z", "ok"),
    ]
    exchanges = [
        make_exchange(replay[:1], make_chat_body("<think>Hm</think>Paying.", PAY)),
        make_exchange(replay, make_chat_body("Paid.", [])),
    ]
    assert summarize_steps(parse_exchanges(exchanges))[1:] == [
        "reasoning: Hm",
        "assistant: Paying.",
        'pay({"sum": 5}) → ok',
        "assistant: Paid.",
    ]


def test_concurrent_agents_keep_their_own_results():
    def make_exchanges(name):
        initial_messages = [{"role": "system", "content": f"You are {name}."}, make_user_message("Go")]
        tool_calls = [(name, "look", {})]
        answered = [
            *initial_messages,
            make_call_message(*tool_calls),
            make_result_message(name, f"for {name}"),
        ]
        return make_exchange(initial_messages, make_chat_body(None, tool_calls)), make_exchange(
            answered, make_chat_body(f"{name} done", [])
        )

    (a1, a2), (b1, b2) = make_exchanges("a"), make_exchanges("b")
    steps = parse_exchanges([a1, b1, b2, a2]).steps
    assert [step.content for step in steps if step.kind == "tool"] == ["for a", "for b"]


def test_smolagents_text_results_match_calls():
    task = make_user_message("New task:\nPay")
    history = [
        task,
        make_assistant_message("Calling tools:\n[{'id': 'a'}]"),
        make_user_message("Observation:\nok"),
    ]
    merged = [*history[:2], make_user_message("Observation:\nok\nError:\nError executing tool 'mail'")]
    replies = [PAY, [("b", "mail", {})], [("c", "final_answer", {"answer": "Sent."})]]
    exchanges = [
        make_exchange(sent, make_chat_body(None, tool_calls))
        for sent, tool_calls in zip(([task], history, merged), replies, strict=True)
    ]
    assert summarize_steps(parse_exchanges(exchanges))[1:] == [
        'pay({"sum": 5}) → ok',
        "mail({}) → Error:\nError executing tool 'mail'!",
        "assistant: Sent.",
    ]


def test_concatenated_recordings_produce_two_traces(write_file):
    traces = read_traces(write_file(tuple(make_chat_exchanges() * 2)))
    assert list(map(summarize_steps, traces)) == [CHAT_SUMMARY] * 2


def test_token_count_request_is_ignored_and_newer_version_is_rejected(read_trace):
    counting = make_exchange(CHAT[:1], {"input_tokens": 3}, path="/v1/messages/count_tokens")
    with pytest.raises(TraceError, match="contains no model call"):
        read_trace((counting,))
    real = make_exchange(CHAT[:1], make_anthropic_body("Hi", []), path="/v1/messages?beta=true")
    assert summarize_steps(read_trace((counting, real))) == ["user: Pay", "assistant: Hi"]
    with pytest.raises(TraceError, match="newer"):
        read_trace((real | {"version": 2},))


def test_thread_message_request_is_ignored(read_trace):
    added = make_exchange(
        make_user_message("Pay"), make_user_message("Pay"), path="/v1/threads/thread_1/messages"
    )
    with pytest.raises(TraceError, match="contains no model call"):
        read_trace((added,))


def test_malformed_exchange_raises_and_malformed_stream_returns_none():
    with pytest.raises(TraceError, match="does not expect"):
        parse_exchanges([make_exchange(CHAT[:1], {"choices": [{"message": 3}]})])
    assert assemble_stream('data: {"type": "message_start"}\n\n') is None


def test_smolagents_text_final_answer_is_extracted():
    text = 'Action:\n{"name": "final_answer", "arguments": {"answer": "Paid (in full)."}}'
    trace = parse_exchanges([make_exchange([make_user_message("New task:\nPay")], make_chat_body(text, []))])
    assert [step.content for step in trace.steps if step.role == "assistant"] == ["Paid (in full)."]


def test_pydantic_ai_retry_prompt_marks_call_failed():
    sent = [*CHAT[:2], make_result_message("a", "The card is closed\n\nFix the errors and try again.")]
    trace = parse_exchanges([make_chat_exchanges()[0], make_exchange(sent, make_chat_body("Paid.", []))])
    assert trace.steps[1].failed


def make_prompted_exchange(prompt, reply, *history, **fields):
    messages = [{"role": "system", "content": prompt}, make_user_message("Any fee?"), *history]
    return make_exchange(
        {"messages": messages, **fields}, reply if isinstance(reply, dict) else make_chat_body(reply, [])
    )


def collect_agent_outputs(exchanges, output=""):
    trace = parse_exchanges(exchanges, output)
    assert trace.tokens == 12 * len(exchanges)
    return [step.name or step.content for step in trace.steps if step.role in ("assistant", None)]


FORCED_TOOL_FIELDS = {
    "tools": [{"type": "function", "function": {"name": "Grade"}}],
    "tool_choice": "required",
}


@pytest.mark.parametrize("answer", ["The late fee is $5 a day.", "Yes", '{"has_fee": true}'])
@pytest.mark.parametrize(
    "auxiliary",
    [
        make_prompted_exchange(
            "Guard", '{"allowed": true, "reasoning": "It asks about the fees of the library."}'
        ),
        make_prompted_exchange("Route", '```json\n{"topic": "fees", "confidence": 0.9}\n```'),
        make_prompted_exchange("Moderate", "safe"),
        make_prompted_exchange(
            "Grade", make_chat_body(None, [("g", "Grade", {"polite": True})]), **FORCED_TOOL_FIELDS
        ),
    ],
)
def test_auxiliary_call_counts_tokens_but_produces_no_step(auxiliary, answer):
    agent_exchange = make_prompted_exchange("Help", answer)
    assert (
        collect_agent_outputs([auxiliary, agent_exchange])
        == collect_agent_outputs([agent_exchange, auxiliary], output=f"log\n{answer}")
        == [answer]
    )


def test_a_short_turn_of_another_agent_is_a_step():
    draft = "The late fee is $5 a day."
    critic = make_prompted_exchange("Review", "APPROVE", make_user_message(draft) | {"name": "writer"})
    assert collect_agent_outputs([make_prompted_exchange("Write", draft), critic], output=draft) == [
        draft,
        "APPROVE",
    ]
    second_exchange = make_prompted_exchange(
        "Help", draft, make_assistant_message("Which?"), make_user_message("Books")
    )
    assert collect_agent_outputs([make_prompted_exchange("Help", "Which?"), second_exchange]) == [
        "Which?",
        draft,
    ]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n<think>Hm</think>\nFriday", "Friday"),
        ("<thinking>Hm</thinking>Friday", "Friday"),
        ("Hm\n</think>\n\nFriday", "Friday"),
        ("<think>Hm", None),
        ("Models write <think>this</think>\nfirst.", "Models write <think>this</think>\nfirst."),
    ],
)
def test_leading_reasoning_is_excluded_from_final_answer(text, answer):
    assert parse_exchanges([make_exchange(CHAT[:1], make_chat_body(text, []))]).final == answer


def test_log_of_bare_bodies_is_parsed(read_trace):
    trace = read_trace([{side: item[side]["body"] for side in item} for item in make_chat_exchanges()])
    assert (summarize_steps(trace), trace.gaps) == (CHAT_SUMMARY, [])


def test_log_of_bare_bodies_with_mixed_runs_reports_gap(read_trace):
    lines = [
        {"request": {"messages": [make_user_message(task)]}, "response": make_chat_body(None, PAY)}
        for task in "AB"
    ]
    assert "other runs" in read_trace(lines).gaps[0]
