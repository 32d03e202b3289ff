"""Exports that contain part of a run, or use a framework's internal representation."""

import json

import pytest

from mast_ci.traces.model import TraceError
from mast_ci.traces.reading import read_traces
from mast_ci.traces.tool_errors import is_error_result
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_user_message,
    summarize_steps,
)


def make_text_message(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def make_code_step(code, *results):
    call = {"id": "a", "type": "function", "function": {"name": "python_interpreter", "arguments": code}}
    return [
        make_text_message("assistant", "I will run it."),
        make_text_message("tool-call", f"Calling tools:\n{[call]}"),
        *(make_text_message("tool-response", result) for result in results),
    ]


def make_mlflow_export(*spans):
    records = [
        {
            "span_id": str(index),
            "parent_span_id": "0" if index else None,
            "name": name,
            "start_time_unix_nano": 1 + index,
            "end_time_unix_nano": 2 + index if index else 99,
            "attributes": {
                f"mlflow.span{key}": json.dumps(value)
                for key, value in {"Type": kind, "Inputs": span_input, "Outputs": output}.items()
            },
        }
        for index, (name, kind, span_input, output) in enumerate(spans)
    ]
    return {"info": {"trace_id": "t"}, "data": {"spans": records}}


TASK = make_text_message("user", "New task:\nPay")
AGENT = ("Agent.run", "AGENT", {"task": "Pay"}, {"_value": "Paid."})
TOOL = (
    "SimpleTool.__call__",
    "TOOL",
    {"sanitize_inputs_outputs": True, "kwargs": {"sum": 5}},
    {"_value": "ok"},
)


def test_smolagents_messages_set_final_answer(read_trace):
    unparsed = [
        make_text_message("assistant", "Hm"),
        make_text_message("tool-response", "Error:\nNo code was found."),
    ]
    failing = make_code_step("pay(0)", "Observation:\nTrying", "Call id: a\nError:\nToo little")
    answering = make_code_step("final_answer(pay(5))", "Observation:\nLast output from code snippet:\nPaid.")
    trace = read_trace({"intermediate_steps": [TASK, *failing, *unparsed, *answering]})
    assert (trace.task, trace.final, trace.gaps, trace.crash) == ("Pay", "Paid.", [], None)
    assert [step.failed for step in trace.steps if step.kind == "tool"] == [True, False]


def test_smolagents_max_steps_is_a_crash(read_trace):
    step = make_code_step(
        "pay(5)", "Observation:\nLast output from code snippet:\n5", "Error:\nReached max steps."
    )
    trace = read_trace([TASK, *step])
    assert (trace.final, trace.crash) == (None, "Reached max steps")
    assert not any(step.failed for step in trace.steps)


def test_class_named_tool_span_uses_name_from_model_call(read_trace):
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "pay", "arguments": '{"sum": 5}'}}]}
    trace = read_trace(
        make_mlflow_export(AGENT, ("Model", "LLM", {"messages": [make_user_message("Pay")]}, reply), TOOL)
    )
    assert (summarize_steps(trace), trace.gaps) == (["user: Pay", '[Agent] pay({"sum": 5}) → ok'], [])


def test_root_output_is_final_answer_without_last_model_span(read_trace):
    assert (
        read_trace(
            make_mlflow_export(AGENT, ("Model", "LLM", {"messages": [make_user_message("Pay")]}, CHAT[-3]))
        ).final
        == "Paid."
    )


def test_export_without_span_content_keeps_task_and_answer(read_trace):
    observations = [
        {"id": kind, "type": kind, "name": "pay", "startTime": f"2026-01-05T10:00:0{second}Z"}
        for second, kind in enumerate(("GENERATION", "TOOL"))
    ]
    trace_record = {
        "input": {"messages": [make_user_message("Pay")]},
        "output": {"messages": [make_assistant_message("Paid.")]},
    }
    trace = read_trace({"trace": trace_record, "observations": observations})
    assert (trace.task, trace.final) == ("Pay", "Paid.")
    assert [step.name for step in trace.steps] == ["pay"] and "contain no messages" in trace.gaps[0]
    observations[1] |= {"level": "ERROR", "statusMessage": "Declined"}
    assert read_trace({"trace": trace_record, "observations": observations}).detail == "input_output"


def test_unresolved_tool_name_is_reported_as_gap(read_trace):
    trace = read_trace(make_mlflow_export(AGENT, TOOL))
    assert trace.final == "Paid." and "the name of a tool" in trace.gaps[0]


def test_pydantic_ai_messages_in_span_are_parsed(read_trace):
    request = {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Pay"}]}
    reply = {"kind": "response", "parts": [{"part_kind": "text", "content": "Paid."}]}
    trace = read_trace(make_mlflow_export(("Model.request", "LLM", {"messages": [request]}, reply)))
    assert (summarize_steps(trace), trace.gaps) == (["user: Pay", "assistant: Paid."], [])


def test_unknown_message_structure_in_span_is_reported_as_gap(read_trace):
    trace = read_trace(
        make_mlflow_export(
            ("Model", "LLM", {"messages": [{"line": "Pay it"}]}, make_assistant_message("Paid."))
        )
    )
    assert "model input messages" in trace.gaps[0]


def test_a_langfuse_list_of_traces_is_read_with_a_gap(write_file):
    trace = {"timestamp": "2026-01-05T10:00:00Z", "input": "Pay", "output": "Paid.", "observations": ["o"]}
    traces = read_traces(write_file({"data": [trace | {"id": "a"}, trace | {"id": "b"}]}))
    assert [(item.id, item.task, item.final) for item in traces] == [(name, "Pay", "Paid.") for name in "ab"]
    assert all("none of its observations" in item.gaps[0] for item in traces)


@pytest.mark.parametrize(("children", "has_gap"), [(["model"], False), (["model", "tool"], True)])
def test_langsmith_child_runs_that_are_missing_are_a_gap(read_trace, children, has_gap):
    model = {
        "id": "model",
        "parent_run_id": "root",
        "run_type": "llm",
        "outputs": make_assistant_message("Paid."),
    }
    root = {"id": "root", "run_type": "chain", "child_run_ids": children}
    assert (
        bool(read_trace([root, model | {"inputs": {"messages": [make_user_message("Pay")]}}]).gaps) == has_gap
    )


def test_codex_incomplete_turn_is_reported_as_gap(read_trace):
    message_event = {"type": "item.completed", "item": {"type": "agent_message", "text": "I will start."}}
    assert read_trace([{"type": "turn.started"}, message_event]).gaps == [
        "The file ends before the turn does."
    ]
    assert not read_trace([{"type": "turn.started"}, message_event, {"type": "turn.completed"}]).gaps


def test_tau2_simulation_is_read_and_voice_simulation_is_rejected(read_trace):
    run = {"task_id": "1", "termination_reason": "user_stop", "messages": CHAT}
    trace = read_trace({"task": {"actions": [{"name": "pay", "arguments": {}}]}, "run": run})
    assert (summarize_steps(trace), trace.gaps) == (CHAT_SUMMARY, [])
    with pytest.raises(TraceError, match="voice"):
        read_trace(run | {"ticks": [{"tick_id": 0}]})


def test_result_without_role_is_parsed(read_trace):
    messages = [{key: value for key, value in item.items() if value != "tool"} for item in CHAT]
    assert summarize_steps(read_trace(messages)) == CHAT_SUMMARY


@pytest.mark.parametrize(
    ("text", "failed"),
    [
        ("Error fetching the page: 403", True),
        ("Error Handling in Go: a guide", False),
        ("Error rates", False),
    ],
)
def test_error_prefix_with_gerund_is_detected(text, failed):
    assert is_error_result(text) == failed
