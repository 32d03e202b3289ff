"""Span structures that real frameworks and exporters produce."""

import json

import pytest

from tests.traces.chat_messages import (
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
    summarize_steps,
)
from tests.traces.format_samples import (
    ANSWER,
    CHAT,
    TASK,
    iter_activities,
    make_langfuse_trace,
    make_otlp_request,
    make_span_list,
    make_text_block,
)

PAY_CALL = make_call_message(("a", "pay", {"sum": 5}))
PAYMENT_SUMMARY = ["user: Pay", 'pay({"sum": 5}) → Sent', "assistant: Paid."]


def make_completion(message):
    return {"choices": [{"message": message}]}


def make_spans(*attributes, name="chat"):
    return [
        {"trace_id": "t", "span_id": str(n), "name": name, "start_time": n, "end_time": n, "attributes": item}
        for n, item in enumerate(attributes, 1)
    ]


@pytest.mark.parametrize(
    "output",
    [
        "Paid.",
        {"index": 0, "message": make_assistant_message("Paid.")},
        {"content": {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "Paid."}]}},
        [{"index": 0, "message": make_assistant_message("Paid.")}],
        {"type": "ai", "content": "Paid."},
        {"generations": [[{"text": "Paid."}]]},
        [make_assistant_message("Pa"), make_assistant_message("id"), make_assistant_message(".")],
    ],
)
@pytest.mark.parametrize(
    "span_input", ["Pay", make_user_message("Pay"), {"prompt": "Pay"}, "system: Be brief\nuser: Pay"]
)
def test_generation_input_and_output_variants_are_parsed(read_trace, span_input, output):
    trace = read_trace(make_langfuse_trace([("LLM", "chat", span_input, output)]))
    assert (trace.task, trace.final, trace.gaps) == ("Pay", "Paid.", [])


def test_trace_input_and_output_set_task_and_answer(read_trace):
    drafted = (
        "LLM",
        "chat",
        [make_user_message("Context: none. Question: Is it paid?")],
        make_assistant_message("It is."),
    )
    reviewed = "LLM", "chat", [make_user_message("Rate the draft")], make_assistant_message("Good")
    trace = read_trace(
        make_langfuse_trace([drafted, reviewed], input={"question": "Is it paid?"}, output="It is.")
    )
    assert (trace.task, trace.final) == ("Is it paid?", "It is.")
    assert (
        read_trace(
            make_langfuse_trace([("LLM", "chat", [make_user_message("Pay")], None)], output="Paid.")
        ).final
        == "Paid."
    )


@pytest.mark.parametrize(
    "wrap", [lambda v: {"input": v}, lambda v: {"input": str(v)}, lambda v: {"args": [], "kwargs": v}]
)
def test_wrapped_arguments_match_their_call(read_trace, wrap):
    model_span = (
        "LLM",
        "chat",
        [make_user_message("Pay")],
        make_call_message(("a", "pay", {"sum": 5}), ("b", "pay", {"sum": 6})),
    )
    trace = read_trace(
        make_langfuse_trace([model_span, *(("TOOL", "pay", wrap({"sum": n}), f"Sent {n}") for n in (6, 5))])
    )
    assert summarize_steps(trace)[1:] == ['pay({"sum": 5}) → Sent 5', 'pay({"sum": 6}) → Sent 6']


@pytest.mark.parametrize(
    ("call", "replay"),
    [
        (PAY_CALL, [PAY_CALL, {"role": "pay", "content": "Sent"}]),
        (
            make_assistant_message(json.dumps(PAY_CALL["tool_calls"])),
            [
                {"role": "tool", "content": json.dumps(PAY_CALL["tool_calls"])},
                {"role": "tool", "content": "Sent"},
            ],
        ),
    ],
)
@pytest.mark.parametrize("tool_spans", [[], [("SPAN", "pay", {"sum": 5}, "Sent")]])
def test_tool_name_roles_serialized_calls_and_generic_spans_are_parsed(read_trace, call, replay, tool_spans):
    turns = (
        ("LLM", "chat", [make_user_message("Pay")], [call]),
        ("LLM", "chat", [make_user_message("Pay"), *replay], make_assistant_message("Paid.")),
    )
    assert (
        summarize_steps(read_trace(make_langfuse_trace([turns[0], *tool_spans, turns[1]]))) == PAYMENT_SUMMARY
    )


def test_late_tool_span_does_not_duplicate_call(read_trace):
    activities = list(iter_activities())
    spans = make_span_list([activities[0], activities[2], activities[1], *activities[3:]])
    spans[3]["attributes"]["gen_ai.tool.call.id"] = "a"
    assert summarize_steps(read_trace(spans)) == summarize_steps(read_trace(make_span_list()))


def make_failing_spans(tool, message, later_activities=()):
    model_span = (
        "LLM",
        "chat",
        {"messages": [make_user_message("Pay")]},
        make_completion(make_call_message(("a", tool, {}))),
    )
    spans = make_span_list([model_span, ("TOOL", tool, {}, None), *later_activities])
    for span in spans[0], spans[2]:
        span["status"] = {"code": "ERROR", "message": message}
    return spans


@pytest.mark.parametrize(
    "message", ["ParentCommand(Command(goto='till'))", "Command(graph='top', goto='till')"]
)
def test_handoff_exception_is_not_a_failure(read_trace, message):
    trace = read_trace(make_failing_spans("transfer_to_till", message))
    assert (summarize_steps(trace)[1], trace.crash, trace.gaps) == ("handoff to till", None, [])


@pytest.mark.parametrize("message", ["langgraph.errors.GraphInterrupt: ()", "(Interrupt(value='Sure?'),)"])
def test_interrupt_is_not_a_failure_and_leaves_call_unanswered(read_trace, message):
    trace = read_trace(make_failing_spans("pay", message))
    assert (summarize_steps(trace)[1], trace.crash) == ("pay({})?", None) and "paused" in trace.gaps[0]
    resumed = [
        ("TOOL", "pay", {}, "Sent"),
        ("LLM", "chat", {}, make_completion(make_assistant_message("Paid."))),
    ]
    trace = read_trace(make_failing_spans("pay", message, resumed))
    assert (summarize_steps(trace)[1:], trace.gaps) == (["pay({}) → Sent", "assistant: Paid."], [])


def test_any_other_exception_is_a_failure(read_trace):
    trace = read_trace(make_failing_spans("pay", "GraphRecursionError: too deep"))
    assert trace.steps[1].failed and trace.crash


def test_dropped_attributes_are_a_gap_unless_bodies_are_complete(read_trace):
    spans = [span | {"otlp": {"droppedAttributesCount": 9}} for span in make_span_list()]
    assert read_trace(make_otlp_request(spans)).gaps == []
    del spans[-1]["attributes"]["output.value"]
    assert any("dropped attributes" in gap for gap in read_trace(make_otlp_request(spans)).gaps)


def test_truncated_response_is_a_gap_and_empty_response_is_not(read_trace):
    spans = make_span_list()
    complete = spans[-1]["attributes"]["output.value"]
    spans[-1]["attributes"]["output.value"] = complete[:40]
    trace = read_trace(spans)
    assert trace.final is None and any("truncated the text" in gap for gap in trace.gaps)
    spans[-1]["attributes"]["output.value"] = json.dumps(make_completion(make_assistant_message("")))
    assert read_trace(spans).gaps == []


def test_conversation_is_read_from_root_run_state(read_trace):
    trace = read_trace(
        {
            "id": "r",
            "run_type": "chain",
            "inputs": {"messages": [["user", TASK]]},
            "outputs": {"messages": CHAT},
        }
    )
    assert (trace.task, trace.final, trace.detail, len(trace.steps)) == (TASK, ANSWER, "full", 4)


def test_langsmith_post_and_patch_are_merged(read_trace):
    _, _, span_input, output = next(iter_activities())
    payloads = {
        "post": [{"id": "r", "run_type": "llm", "inputs": span_input}],
        "patch": [{"id": "r", "outputs": output}],
    }
    assert summarize_steps(read_trace(payloads))[1] == 'find_bill({"month": "May"})?'


def test_ai_sdk_attributes_are_parsed(read_trace):
    model_span = {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.prompt.messages": json.dumps([make_user_message([make_text_block("Pay")])]),
    }
    call = json.dumps([{"toolCallId": "a", "toolName": "pay", "input": '{"sum": 5}'}])
    tool_spans = {
        "ai.operationId": "ai.toolCall",
        "ai.toolCall.name": "pay",
        "ai.toolCall.id": "a",
        "ai.toolCall.result": "Sent",
    }
    assert (
        summarize_steps(
            read_trace(
                make_spans(
                    model_span | {"ai.response.toolCalls": call},
                    tool_spans,
                    model_span | {"ai.response.text": "Paid."},
                )
            )
        )
        == PAYMENT_SUMMARY
    )


def test_adk_attributes_are_parsed(read_trace):
    request = {"contents": [{"role": "user", "parts": [{"text": "Pay"}]}]}
    response = {"content": {"role": "model", "parts": [{"function_call": {"name": "pay", "args": {}}}]}}
    model_span = {"gen_ai.request.model": "m", "gcp.vertex.agent.llm_request": json.dumps(request)}
    tool_spans = {"gen_ai.tool.name": "pay", "gcp.vertex.agent.tool_response": '{"result": "Error: no"}'}
    trace = read_trace(
        make_spans(model_span | {"gcp.vertex.agent.llm_response": json.dumps(response)}, tool_spans)
    )
    assert summarize_steps(trace) == ["user: Pay", 'pay({}) → {"result": "Error: no"}!']


def test_phoenix_nested_attributes_and_status_are_parsed(read_trace):
    context = {"trace_id": "t", "span_id": "1"}
    attributes = {"tool": {"name": "pay"}, "input": {"value": '{"sum": 5}'}}
    span = {"context": context, "name": "x", "span_kind": "TOOL", "attributes": attributes}
    assert summarize_steps(read_trace([span | {"status_code": "ERROR", "status_message": "No"}])) == [
        'pay({"sum": 5}) → No!'
    ]


def test_outer_agent_sets_answer_without_model_spans(read_trace):
    kinds = [{"openinference.span.kind": kind} for kind in ("AGENT", "TOOL", "AGENT")]
    outer, tool, inner = make_spans(kinds[0] | {"input.value": "Pay", "output.value": "Paid."}, *kinds[1:])
    trace = read_trace([outer | {"end_time": 9}, tool | {"parent_id": "1"}, inner | {"parent_id": "2"}])
    assert (trace.task, trace.final) == ("Pay", "Paid.")


@pytest.mark.parametrize(
    ("content", "failed"),
    [
        ([make_text_block("Error executing tool pay: locked")], True),
        (make_text_block("Error executing tool pay: locked"), True),
        ({"content": [make_text_block('{"success": false}')]}, True),
        ({"result": {"content": [], "isError": True}}, True),
        ({"result": "SQL Error: no such table"}, True),
        ({"result": "Standard error: 0.5"}, False),
        ([make_text_block("No error was found")], False),
        ({"result": "Error rates are low"}, False),
        ([{"type": "build", "status": "failed"}], False),
    ],
)
def test_wrapped_error_result_is_detected(read_trace, content, failed):
    assert (
        read_trace([make_user_message("Pay"), PAY_CALL, make_result_message("a", json.dumps(content))])
        .steps[1]
        .failed
        is failed
    )


def test_logged_messages_are_read_without_their_span(read_trace):
    message = {"stringValue": json.dumps({"message": make_assistant_message(ANSWER)})}
    record = {"traceId": "t", "spanId": "lost", "eventName": "gen_ai.choice", "body": message}
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": [record | {"timeUnixNano": str(2 * 10**18)}]}]}]}
    assert read_trace((make_otlp_request(make_span_list()[:-1]), logs)).final == ANSWER


def test_langsmith_ui_export_is_parsed(read_trace):
    assert (
        read_trace({"inputs": {"messages": CHAT[:1]}, "outputs": {"messages": CHAT}, "langsmith": {}}).final
        == ANSWER
    )


def test_interrupt_is_detected_with_ok_status(read_trace):
    spans = make_span_list(list(iter_activities())[:2])
    del spans[2]["attributes"]["output.value"]
    spans[2]["events"] = [{"name": "exception", "attributes": {"exception.type": "GraphInterrupt"}}]
    assert read_trace(spans).steps[1].unanswered


@pytest.mark.parametrize("second_sum", [5, 6])
def test_late_tool_span_without_id_matches_by_arguments(read_trace, second_sum):
    history = [make_user_message("Pay"), PAY_CALL, make_result_message("a", "Sent")]
    activities = [
        ("LLM", "chat", history[:1], PAY_CALL),
        ("LLM", "chat", history, make_call_message(("b", "pay", {"sum": second_sum}))),
        *(("TOOL", "pay", {"sum": item}, "Sent") for item in (5, second_sum)),
    ]
    assert summarize_steps(read_trace(make_langfuse_trace(activities))) == [
        *PAYMENT_SUMMARY[:2],
        f'pay({{"sum": {second_sum}}}) → Sent',
    ]


def test_three_nested_model_spans_are_one_call(read_trace):
    call = {"gen_ai.operation.name": "chat", "input.value": "Pay", "output.value": "Paid."}
    layers = [
        span | {"parent_id": str(n), "end_time": 9 - n, "attributes": span_input}
        for n, (span, span_input) in enumerate(
            zip(make_spans({}, {}, {}), (call | {"input.value": "Pay now"}, call, call), strict=True)
        )
    ]
    assert summarize_steps(read_trace(layers)) == ["user: Pay now", "assistant: Paid."]


@pytest.mark.parametrize(
    "span_input",
    [
        {"attributes": {"input.value": "Pay the bill"}},
        {
            "events": [
                {"name": "gen_ai.user.message", "attributes": {"content": '[{"text": "Pay the bill"}]'}}
            ]
        },
    ],
)
def test_the_task_of_a_later_turn_is_its_own_prompt(read_trace, span_input):
    history = [make_user_message("Hello"), make_assistant_message("Yes?"), make_user_message("Pay the bill")]
    root, call = make_spans(
        {}, {"gen_ai.operation.name": "chat", "input.value": history, "output.value": "Paid."}
    )
    trace = read_trace([root | {"end_time": 3} | span_input, call | {"parent_id": "1"}])
    assert (trace.task, trace.final, len(trace.steps)) == ("Pay the bill", "Paid.", 4)


@pytest.mark.parametrize(
    ("system", "expected"), [("Be kind", ["Be brief", "Be kind"]), ("Be brief", ["Be brief"])]
)
def test_system_instructions_are_deduplicated(read_trace, system, expected):
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.system_instructions": "Be brief",
        "gen_ai.input.messages": [{"role": "system", "content": system}, make_user_message("Pay")],
        "gen_ai.output.messages": [make_assistant_message("Paid.")],
    }
    assert [step.content for step in read_trace(make_spans(call)).steps if step.role == "system"] == expected


def test_a_final_answer_may_be_passed_by_position(read_trace):
    answered = "TOOL", "final_answer", {"args": ["Paid."], "kwargs": {}}, "Paid."
    assert (
        read_trace(
            make_langfuse_trace(
                [("LLM", "chat", [make_user_message("Pay")], make_assistant_message("I will")), answered]
            )
        ).final
        == "Paid."
    )


ACTION = 'Thought: I pay\nAction: Pay bill\nAction Input: {"sum": 5}'
CREWAI_TOOL_ERROR = "I encountered an error while trying to use the tool. This was the error: declined"


@pytest.mark.parametrize(("observed", "mark"), [("Sent", ""), (CREWAI_TOOL_ERROR, "!")])
@pytest.mark.parametrize(
    "replay",
    [
        lambda observation: [
            make_user_message("Pay"),
            make_assistant_message(f"{ACTION}\nObservation: {observation}"),
        ],
        lambda observation: [
            make_user_message("Pay"),
            make_assistant_message(ACTION),
            make_user_message(f"Observation: {observation}"),
        ],
        lambda observation: [make_user_message(f"Pay\n{ACTION}\nObservation: {observation}")],
    ],
)
def test_react_call_and_observation_are_parsed(read_trace, replay, observed, mark):
    activities = [
        ("LLM", "chat", [make_user_message("Pay")], make_assistant_message(ACTION)),
        ("LLM", "chat", replay(observed), make_assistant_message("Done")),
    ]
    trace = read_trace(make_langfuse_trace(activities))
    assert [line for line in summarize_steps(trace) if "→" in line] == [
        f'Pay bill({{"sum": 5}}) → {observed}{mark}'
    ]
    assert trace.gaps == []
    activities.insert(1, ("TOOL", "pay_bill", {"sum": 5}, observed))
    assert [step.name for step in read_trace(make_langfuse_trace(activities)).steps if step.name] == [
        "pay_bill"
    ]


def test_unparsed_text_call_is_reported_as_gap(read_trace):
    for data in (
        [make_user_message("Pay"), make_assistant_message(ACTION)],
        make_langfuse_trace([("LLM", "chat", [make_user_message("Pay")], make_assistant_message(ACTION))]),
    ):
        assert "a tool call that is written as text" in read_trace(data).gaps[0]


@pytest.mark.parametrize("blocks", [[], [{"type": "tool_use", "id": "a", "name": "pay", "input": {}}]])
def test_call_in_blocks_and_tool_calls_is_deduplicated(read_trace, blocks):
    output = PAY_CALL | {"content": [make_text_block("I pay"), *blocks]}
    trace = read_trace(make_langfuse_trace([("LLM", "chat", [make_user_message("Pay")], output)]))
    assert summarize_steps(trace) == ["user: Pay", "assistant: I pay", 'pay({"sum": 5})?']


def test_openllmetry_json_encoded_content_is_parsed(read_trace):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    agent, call = make_spans(
        {"traceloop.span.kind": "agent"},
        {
            "llm.request.type": "chat",
            "gen_ai.prompt.0.role": "user",
            "gen_ai.prompt.0.content": json.dumps([make_text_block("Pay"), image]),
            "gen_ai.completion.0.content": '""',
            "gen_ai.completion.0.tool_calls.0.name": "pay",
        },
        name="Till\n.agent",
    )
    assert summarize_steps(read_trace([agent, call | {"parent_id": "1"}])) == [
        "user: Pay\n[image]",
        "[Till] pay()?",
    ]


def test_graph_input_pair_of_role_and_text_is_parsed(read_trace):
    root, call = make_spans(
        {"input.value": {"messages": ["user", "Pay"]}},
        {
            "llm.request.type": "chat",
            "input.value": [make_user_message("Hi"), make_user_message("Pay")],
            "output.value": "Paid.",
        },
    )
    assert read_trace([root, call | {"parent_id": "1"}]).task == "Pay"


def test_spans_may_be_grouped_by_their_trace(read_trace):
    [unrelated_span] = make_spans({"http.method": "GET"})
    grouped = {"traces": [{"spans": [unrelated_span | {"trace_id": "other"}]}, {"spans": make_span_list()}]}
    assert summarize_steps(read_trace(grouped)) == summarize_steps(read_trace(make_span_list()))


def test_reply_truncated_in_replay_is_deduplicated(read_trace):
    premature_answer = (
        "LLM",
        "chat",
        [make_user_message("Pay")],
        make_assistant_message(f"{ACTION}\nFinal Answer: Paid"),
    )
    replay = (
        "LLM",
        "chat",
        [make_user_message("Pay"), make_assistant_message(f"{ACTION}\nObservation: Sent")],
        make_assistant_message("Done"),
    )
    steps = read_trace(make_langfuse_trace([premature_answer, replay])).steps
    assert [step.role or step.content for step in steps] == ["user", "assistant", "Sent", "assistant"]


def test_tool_input_and_output_attribute_aliases_are_parsed(read_trace):
    trace = read_trace(make_spans({"tool.name": "pay", "tool.input": '{"sum": 5}', "tool.output": "Sent"}))
    assert summarize_steps(trace) == PAYMENT_SUMMARY[1:2]


def test_observations_without_trace_id_are_parsed(read_trace):
    observation = {"id": "o", "type": "GENERATION", "startTime": 1, "input": "Pay", "output": "Paid."}
    assert summarize_steps(read_trace({"observations": [observation]})) == [
        PAYMENT_SUMMARY[0],
        PAYMENT_SUMMARY[2],
    ]


def make_model_attributes(span_input, output):
    return {"openinference.span.kind": "LLM", "input.value": span_input, "output.value": output}


def test_wrapper_labelled_as_model_keeps_nested_call(read_trace):
    outer, inner = make_spans(
        make_model_attributes({"state": 1}, {"done": True}),
        make_model_attributes([make_user_message("Pay")], make_completion(PAY_CALL)),
    )
    trace = read_trace([outer | {"end_time": 9}, inner | {"parent_id": "1"}])
    assert summarize_steps(trace) == ["user: Pay", 'pay({"sum": 5})?']


def test_empty_duplicate_span_is_merged(read_trace):
    complete, empty = make_spans(
        make_model_attributes([make_user_message("Pay")], make_completion(make_assistant_message("Paid."))),
        {"gen_ai.operation.name": "chat"},
    )
    assert read_trace([complete | {"name": "ChatModel", "end_time": 9}, empty]).gaps == []


def test_task_comes_from_first_agent_at_any_position(read_trace):
    agent = {"openinference.span.kind": "AGENT", "input.value": {"task": "Pay"}}
    assert (
        read_trace(
            make_spans(
                {}, {}, {}, {}, agent, make_model_attributes([make_user_message("Make a plan")], "First pay.")
            )
        ).task
        == "Pay"
    )


def test_generations_may_be_one_flat_list(read_trace):
    message = {"type": "ai", "content": "", "tool_calls": [{"name": "pay", "args": {"sum": 5}, "id": "a"}]}
    trace = read_trace(
        make_spans(
            make_model_attributes(
                [make_user_message("Pay")], {"generations": [{"text": "", "message": message}]}
            )
        )
    )
    assert summarize_steps(trace) == ["user: Pay", 'pay({"sum": 5})?']


def test_aws_log_record_supplies_span_input_and_output(read_trace):
    [span] = make_spans({"openinference.span.kind": "TOOL"}, name="pay")
    body = {
        "input": {"messages": [make_user_message('{"sum": 5}')]},
        "output": {"messages": [make_assistant_message("Sent")]},
    }
    log = {"span_id": "1", "attributes": {"event.name": "openinference.instrumentation.any"}, "body": body}
    assert summarize_steps(read_trace([span, log])) == PAYMENT_SUMMARY[1:2]


def test_a_system_prompt_in_the_log_record_of_aws_is_not_the_input(read_trace):
    [span] = make_spans({"gen_ai.operation.name": "chat"})
    span_input = [
        {"role": "system", "content": "Be brief"},
        make_user_message(json.dumps([make_user_message("Pay")])),
    ]
    body = {"input": {"messages": span_input}, "output": {"messages": [make_assistant_message("Paid.")]}}
    log = {"span_id": "1", "attributes": {"event.name": "opentelemetry.instrumentation.any"}, "body": body}
    assert summarize_steps(read_trace([span, log])) == [
        "system: Be brief",
        PAYMENT_SUMMARY[0],
        PAYMENT_SUMMARY[2],
    ]


def test_tool_span_is_classified_by_name(read_trace):
    model_span, tool_spans = make_spans(make_model_attributes([make_user_message("Pay")], "Paid."), {})
    assert summarize_steps(read_trace([model_span, tool_spans | {"name": "execute_tool pay"}]))[
        -1
    ].startswith("pay(")


def test_graph_state_final_answer_overrides_messages(read_trace):
    plan = '{"next": "stop", "tell": "Paid."}'
    state = {"messages": [make_assistant_message(plan)], "final_answer": "Paid. Bye."}
    assert (
        read_trace(
            make_langfuse_trace(
                [("LLM", "chat", [make_user_message("Pay")], make_assistant_message(plan))], output=state
            )
        ).final
        == "Paid. Bye."
    )
