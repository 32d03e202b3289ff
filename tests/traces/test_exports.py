"""Framework exports with features that the public samples lack."""

import pytest

from mast_ci.traces.reading import read_traces
from mast_ci.traces.redaction.redactor import Redactor
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
    summarize_steps,
)

PARALLEL_SUMMARY = ['f({"n": 1}) → one', 'f({"n": 2}) → no!']
PARALLEL_CALLS = make_call_message(("a", "f", {"n": 1}), ("b", "f", {"n": 2}))


def prefix_agent(agent, lines):
    return [f"[{agent}] {line}" for line in lines]


@pytest.mark.parametrize(
    "dump",
    [
        lambda kind, fields: {"type": kind.lower(), **fields},
        lambda kind, fields: {"type": kind.lower(), "data": fields},
        lambda kind, fields: {
            "lc": 1,
            "type": "constructor",
            "id": ["x", f"{kind}Message"],
            "kwargs": fields,
        },
    ],
)
def test_langchain_serializations_are_parsed(read_trace, dump):
    requested = [{"id": name, "name": "f", "args": {"n": number}} for number, name in enumerate("ab", 1)]
    blocks = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "tool_use", "id": "a", "name": "f", "input": {}},
    ]
    messages = [
        dump(
            "AI",
            {
                "content": blocks,
                "tool_calls": requested,
                "name": "desk",
                "usage_metadata": {"total_tokens": 4},
            },
        ),
        dump("Tool", {"content": "no", "tool_call_id": "b", "name": "f", "status": "error"}),
        dump("Tool", {"content": "one", "tool_call_id": "a", "name": "f", "status": "success"}),
    ]
    trace = read_trace({"messages": messages})
    assert (summarize_steps(trace), trace.tokens) == (
        prefix_agent("desk", ["reasoning: Hm.", *PARALLEL_SUMMARY]),
        4,
    )


def test_pydantic_ai_parts_are_parsed(read_trace):
    def make_part(kind, **fields):
        return {"part_kind": kind, **fields}

    def make_tool_part(kind, call_id, name="f", **fields):
        return make_part(kind, tool_name=name, tool_call_id=call_id, **fields)

    image = {"kind": "binary", "media_type": "image/png", "data": "AAAA"}
    turns = [
        [make_part("user-prompt", content=["See", image])],
        [
            make_part("thinking", content="Hm."),
            make_tool_part("tool-call", "a", args='{"n": 1}'),
            make_tool_part("tool-call", "b", args={"n": 2}),
        ],
        [
            make_tool_part("retry-prompt", "b", content="no"),
            make_tool_part("tool-return", "a", content="one"),
        ],
        [make_tool_part("tool-call", "c", "final_result", args={"paid": True})],
    ]
    trace = read_trace(
        [{"kind": ("request", "response")[number % 2], "parts": parts} for number, parts in enumerate(turns)]
    )
    assert summarize_steps(trace) == [
        "user: See\n[image]",
        "reasoning: Hm.",
        *PARALLEL_SUMMARY,
        'assistant: {"paid": true}',
    ]


def test_autogen_duplicate_handoffs_and_summaries_are_dropped(read_trace):
    def make_event(kind, content, **fields):
        return {"source": "desk", "type": kind, "content": content, **fields}

    def make_execution_events(name, text, failed):
        request = make_event("ToolCallRequestEvent", [{"id": name, "name": name, "arguments": "{}"}])
        return request, make_event(
            "ToolCallExecutionEvent", [{"call_id": name, "name": name, "content": text, "is_error": failed}]
        )

    messages = [
        make_event("MultiModalMessage", ["See", {"data": "AAAA"}], source="user"),
        make_event("ThoughtEvent", "Hm."),
        *make_execution_events("f", "no", True),
        make_event("ToolCallSummaryMessage", "no"),
        *make_execution_events("transfer_to_clerk", "Transferred", False),
        make_event("HandoffMessage", "Transferred", target="clerk"),
    ]
    expected = prefix_agent("desk", ["reasoning: Hm.", "f({}) → no!", "handoff to clerk"])
    assert summarize_steps(read_trace({"messages": messages})) == ["user: See\n[image]", *expected]


def test_ag2_duplicate_events_are_dropped(read_trace):
    def make_parts(text):
        return [{"__event__": "ag2.events.input_events.TextInput", "content": text}]

    requested = [{"id": name, "name": "f", "arguments": {"n": number}} for number, name in enumerate("ab", 1)]
    results = [
        {"parent_id": "a", "result": {"data": {"parts": make_parts("one")}}},
        {"parent_id": "b", "error": {"message": "no"}},
    ]
    events = [
        {"parts": make_parts("Go")},
        {"tool_calls": {"calls": requested}},
        {"calls": requested},
        *requested,
    ]
    assert summarize_steps(read_trace([*events, *results, {"results": results}])) == [
        "user: Go",
        *PARALLEL_SUMMARY,
    ]


def test_classic_ag2_derives_roles_from_speaker_names(read_trace):
    responses = {
        "role": "tool",
        "name": "user_proxy",
        "tool_responses": [make_result_message("a", "one"), make_result_message("b", "Error: no")],
    }
    trace = read_trace(
        [
            make_assistant_message("Go") | {"name": "user_proxy"},
            PARALLEL_CALLS,
            responses,
            make_user_message("Done.") | {"name": "desk"},
        ]
    )
    expected = prefix_agent("desk", [PARALLEL_SUMMARY[0], 'f({"n": 2}) → Error: no!', "assistant: Done."])
    assert (summarize_steps(trace), trace.task) == (["[user_proxy] user: Go", *expected], "Go")


def test_crewai_drops_replayed_messages_and_marks_tool_failures(read_trace):
    first = [
        PARALLEL_CALLS,
        make_result_message("a", "one") | {"name": "f"},
        make_result_message("b", "no") | {"name": "f"},
    ]
    failures = [{"tool_name": "f", "failure": {"message": "no"}}]
    tasks = [
        {"description": "Go", "agent": "desk\n", "messages": first, "tool_failures": failures},
        {"description": "Sum up", "agent": "desk", "messages": [*first, make_assistant_message("Done.")]},
    ]
    trace = read_trace({"raw": "Done.", "tasks_output": tasks})
    assert (summarize_steps(trace), trace.task) == (
        prefix_agent("desk", [*PARALLEL_SUMMARY, "assistant: Done."]),
        "Go",
    )
    assert (
        read_trace({"raw": "x", "tasks_output": [{"description": "Go", "raw": "x"}]}).detail == "input_output"
    )


def test_smolagents_assigns_results_and_errors_to_calls(read_trace):
    error = {"message": "Error executing tool 'f' with arguments {'n': 2}"}
    steps = [
        {"task": "Go"},
        {"plan": "First f."},
        {"step_number": 1, "tool_calls": PARALLEL_CALLS["tool_calls"], "observations": "one\ntwo"},
        {"step_number": 2, "tool_calls": [], "model_output_message": PARALLEL_CALLS, "error": error},
        {
            "step_number": 3,
            "tool_calls": [],
            "error": {"type": "AgentMaxStepsError", "message": "Max steps."},
        },
    ]
    trace = read_trace(steps)
    assert summarize_steps(trace)[:4] == [
        "user: Go",
        "reasoning: First f.",
        PARALLEL_SUMMARY[0],
        'f({"n": 2}) → two',
    ]
    assert [(step.unanswered, step.failed) for step in trace.steps[4:6]] == [(True, False), (False, True)]
    assert trace.crash == "Max steps."


def test_claude_code_splits_sessions_and_deduplicates_lines(write_file):
    def make_line(uuid, role, content, session="s1", **fields):
        message = {
            "role": role,
            "content": content,
            "id": "m",
            "usage": {"input_tokens": 3, "output_tokens": 1},
        }
        return {
            "type": role,
            "message": message,
            "uuid": uuid,
            "parentUuid": uuid - 1 or None,
            "sessionId": session,
        } | fields

    tool_use_lines = [
        make_line(
            number + 1,
            "assistant",
            [{"type": "tool_use", "id": str(number), "name": "f", "input": {"n": number}}],
        )
        for number in (1, 2)
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": "one"},
        {"type": "tool_result", "tool_use_id": "2", "content": "no", "is_error": True},
    ]
    lines = (
        *(
            {"type": "summary"},
            make_line(1, "user", "Caveat", isMeta=True),
            *tool_use_lines,
            tool_use_lines[1],
            make_line(4, "user", results),
        ),
        make_line(5, "assistant", "Looked.", isSidechain=True, agentId="scout"),
        *(
            make_line(1, "user", "Next", "s2"),
            {"type": "result", "is_error": True, "subtype": "error_max_turns", "session_id": "s2"},
        ),
    )
    first, second = read_traces(write_file(lines))
    assert (summarize_steps(first), first.tokens) == (
        ["system: Caveat", *PARALLEL_SUMMARY, "[scout] assistant: Looked."],
        4,
    )
    assert (second.id, second.task, second.crash) == ("s2", "Next", "error_max_turns")


def test_atif_matches_results_by_position(read_trace):
    step = {
        "source": "agent",
        "reasoning_content": "Hm.",
        "tool_calls": [
            {"tool_call_id": str(number), "function_name": "f", "arguments": {"n": number}}
            for number in (1, 2)
        ],
        "observation": {
            "results": [{"content": "one"}, {"content": "no", "extra": {"tool_result_is_error": True}}]
        },
    }
    trace = read_trace({"schema_version": "ATIF-v1.7", "agent": {"name": "desk"}, "steps": [step]})
    assert summarize_steps(trace) == prefix_agent("desk", ["reasoning: Hm.", *PARALLEL_SUMMARY])


def test_inspect_returns_one_trace_per_sample_and_epoch(write_file):
    samples = [{"id": "pay", "epoch": epoch, "messages": CHAT} for epoch in (1, 2)]
    samples[1]["limit"] = {"type": "message"}
    traces = read_traces(write_file({"version": 2, "status": "success", "eval": {}, "samples": samples}))
    assert [(item.scenario, item.trial, summarize_steps(item), item.crash) for item in traces] == [
        ("pay", 1, CHAT_SUMMARY, None),
        ("pay", 2, CHAT_SUMMARY, "the message limit was reached"),
    ]


def test_swe_agent_without_function_calling(read_trace):
    history = [
        make_user_message("Demo") | {"is_demo": True},
        make_user_message("Fix"),
        make_assistant_message("Look.\nls") | {"thought": "Look.", "action": "ls\n"},
        make_user_message("a.py"),
    ]
    trace = read_trace(
        {"trajectory": [], "history": history, "info": {"exit_status": "submitted (exit_cost)"}}
    )
    assert summarize_steps(trace) == ["user: Fix", "assistant: Look.", 'bash({"command": "ls"}) → a.py']
    assert trace.crash == "submitted (exit_cost)"


def test_mini_swe_agent_without_function_calling(read_trace):
    messages = [
        make_assistant_message("Run.") | {"extra": {"actions": [{"command": "x"}]}},
        make_user_message("not found") | {"extra": {"returncode": 127}},
    ]
    trace = read_trace(
        {
            "trajectory_format": "mini-swe-agent-1.1",
            "info": {"exit_status": "LimitsExceeded"},
            "messages": messages,
        }
    )
    assert (summarize_steps(trace), trace.crash) == (
        ["assistant: Run.", 'bash({"command": "x"}) → not found!'],
        "LimitsExceeded",
    )


@pytest.mark.parametrize(
    "data",
    [
        {"schema_version": "ATIF-v1", "steps": [{"source": "agent", "tool_calls": [{"function_name": 7}]}]},
        [{"type": "HandoffMessage", "source": 7, "target": 7, "content": "Yours"}],
        [{"kind": "response", "parts": [{"part_kind": "tool-call", "tool_name": 7}]}],
        {
            "trajectory": [],
            "info": {},
            "history": [make_assistant_message("Hi") | {"agent": 7, "action": "ls", "thought": "Hm"}],
        },
        [{"parts": [{"__event__": "TextInput"}]}, {"parent_id": "a", "name": 7, "result": None}],
        [{"type": "ToolCallExecutionEvent", "source": "a", "content": [{"content": "ok", "name": 7}]}],
    ],
)
def test_numeric_names_are_converted_to_strings(read_trace, data):
    [step, *_] = Redactor({}).redact_trace(read_trace(data)).steps
    assert "7" in (step.name, step.agent)


def test_pydantic_ai_instructions_are_deduplicated(read_trace):
    def make_request(instructions):
        parts = [
            {"part_kind": "system-prompt", "content": "You pay"},
            {"part_kind": "user-prompt", "content": "Go"},
        ]
        return {"kind": "request", "instructions": instructions, "parts": parts}

    trace = read_trace(
        [
            make_request(instructions_text)
            for instructions_text in ("Be brief", "Be brief", "Be kind", None, "Be brief")
        ]
    )
    system_messages = [step.content for step in trace.steps if step.role == "system"]
    assert (system_messages, len(trace.steps)) == (["Be brief", "You pay", "Be kind"], 8)


def test_autogen_agent_and_team_states_are_parsed(read_trace):
    context = [
        {"type": "UserMessage", "source": "user", "content": "Pay"},
        {
            "type": "AssistantMessage",
            "source": "till",
            "content": [{"id": "a", "name": "pay", "arguments": ""}],
        },
        {
            "type": "FunctionExecutionResultMessage",
            "content": [{"call_id": "a", "content": "no", "is_error": True}],
        },
        {"type": "AssistantMessage", "source": "till", "content": "Paid."},
    ]
    agent = {"type": "AssistantAgentState", "llm_context": {"messages": context}}
    assert summarize_steps(read_trace(agent)) == [
        "user: Pay",
        "[till] pay({}) → no!",
        "[till] assistant: Paid.",
    ]
    thread = [item | {"type": "TextMessage"} for item in (context[0], context[3])]
    team = {"agent_states": {"till": {"agent_state": agent}, "manager": {"message_thread": thread}}}
    assert summarize_steps(read_trace(team)) == ["user: Pay", "[till] assistant: Paid."]


def test_smolagents_legacy_step_key_is_supported(read_trace):
    call = {"id": "a", "function": {"name": "pay", "arguments": {}}}
    step = {"step": 1, "tool_calls": [call], "observations": "Sent", "action_output": "Paid."}
    trace = read_trace([{"task": "Pay"}, step])
    assert (summarize_steps(trace), trace.final) == (["user: Pay", "pay({}) → Sent"], "Paid.")
