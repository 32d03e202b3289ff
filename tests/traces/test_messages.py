import pytest

from mast_ci.traces.tool_errors import is_error_result
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
    summarize_steps,
)


@pytest.mark.parametrize("data", [CHAT, tuple(CHAT), {"messages": CHAT}, {"traj": CHAT}])
def test_chat_is_read_from_list_json_lines_and_envelope(read_trace, data):
    trace = read_trace(data)
    assert (summarize_steps(trace), trace.task, trace.final, trace.format) == (
        CHAT_SUMMARY,
        "Pay",
        "Paid.",
        "openai",
    )


def test_envelope_sets_scenario_trial_and_tools(read_trace):
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {"type": "object"}}}]
    trace = read_trace({"task_id": 0, "trial": 0, "traj": CHAT, "tools": tools})
    assert (trace.scenario, trace.trial, trace.tools) == ("0", 0, {"pay": {"type": "object"}})


def test_step_records_source_indexes_of_call_and_result(read_trace):
    assert [(step.source, step.result_source) for step in read_trace(CHAT).steps] == [
        (0, None),
        (1, 2),
        (3, None),
    ]


def test_different_images_get_different_placeholders(read_trace):
    screenshots = [
        make_user_message([{"type": "image_url", "image_url": {"url": f"data:{data}"}}]) for data in "ABA"
    ]
    first, second, third = (step.content for step in read_trace(screenshots).steps)
    assert first == third != second


def test_parallel_results_match_calls_in_any_order(read_trace):
    trace = read_trace(
        [
            make_call_message(("a", "f", {"n": 1}), ("b", "f", {"n": 2}), ("c", "g", {})),
            make_result_message("b", "2"),
            make_result_message("a", "1"),
        ]
    )
    assert summarize_steps(trace) == ['f({"n": 1}) → 1', 'f({"n": 2}) → 2', "g({})?"]


@pytest.mark.parametrize("call_id", ["call_0", None])
def test_reused_or_missing_id_does_not_match_abandoned_call(read_trace, call_id):
    parallel_calls = make_call_message((call_id, "f", {}), (call_id, "g", {}))
    trace = read_trace(
        [
            parallel_calls,
            make_result_message(call_id, "1"),
            make_call_message((call_id, "h", {})),
            make_result_message(call_id, "2"),
        ]
    )
    assert summarize_steps(trace) == ["f({}) → 1", "g({})?", "h({}) → 2"]


def test_result_without_call_is_preserved(read_trace):
    assert summarize_steps(read_trace([make_result_message("x", "Error: no") | {"name": "pay"}])) == [
        "pay() → Error: no!"
    ]


def test_legacy_function_call_with_invalid_json_arguments_is_parsed(read_trace):
    call = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"a": '}}
    [step] = read_trace([call, {"role": "function", "name": "f", "content": "ok"}]).steps
    assert (step.arguments, step.content) == ('{"a": ', "ok")


def test_responses_items_with_reasoning_an_image_and_a_hosted_tool(read_trace):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    trace = read_trace(
        [
            make_user_message([{"type": "input_text", "text": "What is this?"}, image]),
            {
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": "Search."}],
                "encrypted_content": "x",
            },
            {"type": "web_search_call", "id": "w", "status": "failed", "action": {"query": "q"}},
            {"type": "function_call", "id": "fc", "call_id": "a", "name": "look", "arguments": ""},
            {"type": "function_call_output", "call_id": "a", "output": [image]},
        ]
    )
    assert summarize_steps(trace) == [
        "user: What is this?\n[image]",
        "reasoning: Search.",
        'web_search({"query": "q"}) → failed!',
        "look({}) → [image]",
    ]
    assert trace.final is None


@pytest.mark.parametrize("kind", ["item_reference", "mcp_list_tools", "compaction"])
def test_responses_metadata_item_produces_no_step(read_trace, kind):
    trace = read_trace([*CHAT, {"type": kind, "id": "x"}])
    assert (summarize_steps(trace), trace.final) == (CHAT_SUMMARY, "Paid.")


def test_genai_server_tool_parts_merge_into_one_step(read_trace):
    parts = [
        {"type": "server_tool_call", "id": "s", "name": "web_search", "server_tool_call": {"query": "q"}},
        {"type": "server_tool_call_response", "id": "s", "server_tool_call_response": {"hits": 3}},
    ]
    assert summarize_steps(read_trace([{"role": "assistant", "parts": parts}])) == [
        'web_search({"query": "q"}) → {"hits": 3}'
    ]


def test_anthropic_blocks_are_parsed(read_trace):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    tool_use_blocks = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "fg"]
    results = [
        {"type": "tool_result", "tool_use_id": "g", "content": "no", "is_error": True},
        {"type": "tool_result", "tool_use_id": "f", "content": [image]},
    ]
    thoughts = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}]
    trace = read_trace(
        {
            "system": "Be kind.",
            "messages": [make_assistant_message([*thoughts, *tool_use_blocks]), make_user_message(results)],
        }
    )
    assert summarize_steps(trace) == ["system: Be kind.", "reasoning: Hm.", "f({}) → [image]", "g({}) → no!"]
    assert trace.format == "anthropic"


def test_untyped_gemini_parts_are_parsed_as_calls(read_trace):
    call = {"role": "model", "parts": [{"text": "Wait."}, {"functionCall": {"name": "f", "args": {"n": 1}}}]}
    answer = {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"error": "no"}}}]}
    assert summarize_steps(read_trace([call, answer])) == ["assistant: Wait.", 'f({"n": 1}) → no!']


@pytest.mark.parametrize(
    ("name", "arguments", "answer", "target"),
    [
        ("transfer_to_billing_agent", {}, '{"assistant": "Billing Agent"}', "Billing Agent"),
        ("transfer_to_billing", {"reason": "x"}, '{"assistant": "billing"}', "billing"),
        ("transfer_to_agent", {"agent_name": "billing"}, "", "billing"),
        ("transfer_to_savings", {"amount": 5}, "done", None),
        ("transfer_to_human_agents", {}, "Transfer successful", None),
        ("transfer_to_billing", {}, "Error: no such agent", None),
    ],
)
def test_handoff_is_distinguished_from_transfer_tool(read_trace, name, arguments, answer, target):
    [step] = read_trace([make_call_message(("a", name, arguments)), make_result_message("a", answer)]).steps
    assert (step.kind, step.to) == ("handoff" if target else "tool", target)


@pytest.mark.parametrize(
    "text",
    [
        *("Error: x", "ERROR: x", "Error executing tool: x", "An error occurred while running the tool."),
        *("ValueError: x", "requests.exceptions.HTTPError: 500", "Traceback (most recent call last):\n"),
        *(
            '{"error": "x"}',
            '{"success": false}',
            '{"status": "error"}',
            '{\n "returncode": 2}',
            "Exit code 1",
        ),
        *('{"status": "Failed"}', '{"type": "web_search_tool_result_error", "error_code": "unavailable"}'),
        *("KeyError: 0", "KeyError: None", "Error: none of the seats are free", "Error: null pointer"),
    ],
)
def test_error_text_is_detected_as_failure(text):
    assert is_error_result(text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "No errors found", "Errors: 0", "Failed: 0, passed: 9", "Error handling guide", "Exit code 0"),
        *("Error: none", "Error: None\nOutput: 3", "error: false result: 3", "Failed: 0 of 9"),
        *('{"error": null}', '{"error": ""}', '{"error": 0.02}', '{"returncode": 0}', '{"log": "Error: x"}'),
    ],
)
def test_text_mentioning_errors_is_not_a_failure(text):
    assert not is_error_result(text)


@pytest.mark.parametrize("sent", [CHAT[:-1], CHAT])
def test_stored_completion_reply_is_appended_once(read_trace, sent):
    reply = {"choices": [{"message": CHAT[-1]}]}
    for data in {"messages": sent, **reply}, {"messages": sent, "response": reply}:
        assert summarize_steps(read_trace(data)) == CHAT_SUMMARY


@pytest.mark.parametrize(
    ("text", "failed"),
    [
        ("[Errno 13] Permission denied: 'a.txt'", True),
        ("Invalid `path` parameter: a.txt is relative", True),
        ("2 tests ran\n[Command finished with exit code 1]", True),
        ("2 tests ran\n[Command finished with exit code 0]", False),
        ("The log mentions [Errno 13]", False),
    ],
)
def test_coding_agent_errors_are_detected_in_plain_messages(text, failed):
    assert is_error_result(text) is failed


@pytest.mark.parametrize(
    "content",
    [
        '<tool_call>{"name": "pay", "arguments": {}}</tool_call>',
        "<function=pay>\n</function>",
        "{'tool_calls': [{'name': 'pay'}]}",
        {"event": {"name": "pay", "input": {"sum": 5}}},
    ],
)
def test_call_embedded_in_reply_is_reported_as_gap(read_trace, content):
    assert "a tool call" in read_trace([make_user_message("Pay"), make_assistant_message(content)]).gaps[0]


@pytest.mark.parametrize(
    ("text", "expected"), [("Observation:\nSent", "Sent"), ("Call id: a\nError:\nNo", "Error:\nNo!")]
)
def test_smolagents_text_calls_and_results_are_parsed(read_trace, text, expected):
    tool_calls = [{"id": "a", "function": {"name": "pay", "arguments": {"sum": 5}}}]
    call = {"role": "tool-call", "content": f"Calling tools:\n{tool_calls}"}
    trace = read_trace([call, {"role": "tool-response", "content": text}])
    assert (summarize_steps(trace), trace.gaps) == ([f'pay({{"sum": 5}}) → {expected}'], [])
