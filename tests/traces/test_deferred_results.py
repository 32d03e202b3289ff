"""Results that arrive later than their call, in another file, or inside a wrapper."""

import json

import pytest

from mast_ci import read_traces
from tests.support.capture import InProcessProject


@pytest.fixture
def read_trace(tmp_path):
    def write_and_read(*records):
        file = tmp_path / "trace.jsonl"
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
        [trace] = read_traces(file)
        return trace

    return write_and_read


def build_export(*attribute_sets):
    spans = [
        {
            "traceId": "a" * 32,
            "spanId": f"{number:016x}",
            "name": "span",
            "startTimeUnixNano": str(number * 1000),
            "endTimeUnixNano": str(number * 1000 + 5),
            "attributes": [
                {"key": key, "value": {"stringValue": value}} for key, value in attributes.items()
            ],
        }
        for number, attributes in enumerate(attribute_sets, 1)
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def test_last_adk_response_is_the_result(read_trace):
    parts = [
        {"functionCall": {"id": "c1", "name": "book_room", "args": {"room": "B2"}}},
        {
            "functionResponse": {
                "id": "c1",
                "name": "book_room",
                "response": {"error": "Confirmation is needed."},
            }
        },
        {"functionResponse": {"id": "c1", "name": "book_room", "response": {"result": "Booked"}}},
    ]
    events = [{"author": "clerk", "invocationId": "i1", "content": {"parts": [part]}} for part in parts]
    trace = read_trace({"events": events})
    assert [(step.arguments, step.content, step.failed) for step in trace.steps] == [
        ({"room": "B2"}, "Booked", False)
    ]
    assert not trace.gaps


@pytest.mark.parametrize(
    ("tool_count", "included_agent", "has_gap"),
    [(3, None, True), (None, None, True), (3, "a2", True), (3, "a1", False), (0, None, False)],
)
def test_background_subagent_without_steps_is_a_gap(read_trace, tool_count, included_agent, has_gap):
    def build_line(role, content, **fields):
        return {"type": role, "sessionId": "s1", "message": {"role": role, "content": content}, **fields}

    lines = [
        build_line("user", "Clean up."),
        build_line("assistant", [{"type": "tool_use", "id": "t1", "name": "Agent", "input": {}}]),
        build_line(
            "user",
            [{"type": "tool_result", "tool_use_id": "t1", "content": "Started."}],
            toolUseResult={"status": "async_launched", "agentId": "a1"},
        ),
    ]
    if included_agent:
        lines.append(build_line("assistant", "Removed.", isSidechain=True, agentId=included_agent))
    if tool_count is not None:
        usage = f"<usage><tool_uses>{tool_count}</tool_uses></usage>"
        lines.append(
            build_line("user", f"<task-notification>\n<task-id>a1</task-id>{usage}</task-notification>")
        )
    assert bool(read_trace(*lines).gaps) == has_gap


def test_code_agent_without_tool_spans_has_its_answer_and_no_checkable_contract(read_trace, tmp_path):
    def build_attributes(prompt, reply):
        return {
            "openinference.span.kind": "LLM",
            "llm.input_messages.0.message.role": "user",
            "llm.input_messages.0.message.content": prompt,
            "llm.output_messages.0.message.role": "assistant",
            "llm.output_messages.0.message.content": reply,
        }

    reply = 'Thought: Easy.\n<code>\nget_tide()\nfinal_answer("At 14:05.")\n</code>'
    trace = read_trace(
        build_export(
            build_attributes("Write a plan.", "1. Look."), build_attributes("New task:\nWhen?", reply)
        )
    )
    assert (trace.task, trace.final) == ("New task:\nWhen?", "At 14:05.")
    script = f"import shutil; shutil.copy({str(tmp_path / 'trace.jsonl')!r}, os.environ['MAST_TRACE'])"
    project = InProcessProject(tmp_path / "project", script, contract={"never_call": "get_tide"})
    assert project("run").returncode == 3
    assert "calls its tools from code" in json.dumps(project.read_results())


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"value": {"status": "rejected"}}, '{"status": "rejected"}'),
        ({"parts": [{"type": "text", "content": "rejected"}]}, "rejected"),
        ({"value": 3, "unit": "kg"}, '{"value": 3, "unit": "kg"}'),
        ({"parts": [{"type": "bolt"}]}, '{"parts": [{"type": "bolt"}]}'),
    ],
)
def test_wrapped_tool_result_is_unwrapped(read_trace, result, expected):
    attributes = {
        "operation.name": "execute_tool",
        "tool.name": "refund",
        "tool.call.result": json.dumps(result),
    }
    trace = read_trace(build_export({f"gen_ai.{key}": value for key, value in attributes.items()}))
    assert [step.content for step in trace.steps if step.name] == [expected]
