"""The same run in every format: a successful lookup, a failed payment and an answer."""

import json

from tests.traces.chat_messages import (
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
)

TASK, ANSWER = "Pay the bill", "It is paid."
LOOKUP_RESULT, PAYMENT_ERROR = "It is 5 euros", "Error: the card was declined"
CALLS = [("a", "find_bill", {"month": "May"}, LOOKUP_RESULT), ("b", "send_money", {"sum": 5}, PAYMENT_ERROR)]
START_TIME = 1_780_000_000

CHAT = [
    make_user_message(TASK),
    *(
        message
        for call_id, name, arguments, output in CALLS
        for message in (make_call_message((call_id, name, arguments)), make_result_message(call_id, output))
    ),
    make_assistant_message(ANSWER),
]


def make_text_block(text, kind="text"):
    return {"type": kind, "text": text}


def make_anthropic_messages():
    messages = [make_user_message(TASK)]
    for call_id, name, arguments, tool_output in CALLS:
        messages += [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": call_id, "content": tool_output}],
            },
        ]
    return [*messages, {"role": "assistant", "content": [make_text_block(ANSWER)]}]


def make_responses_history():
    records = [{"type": "message", "role": "user", "content": [make_text_block(TASK, "input_text")]}]
    for call_id, name, arguments, tool_output in CALLS:
        records += [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": call_id, "output": tool_output},
        ]
    return [
        *records,
        {"type": "message", "role": "assistant", "content": [make_text_block(ANSWER, "output_text")]},
    ]


def make_gemini_contents():
    records = [{"role": "user", "parts": [{"text": TASK}]}]
    for _, name, arguments, tool_output in CALLS:
        records += [
            {"role": "model", "parts": [{"functionCall": {"name": name, "args": arguments}}]},
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": name, "response": {"result": tool_output}}}],
            },
        ]
    return [*records, {"role": "model", "parts": [{"text": ANSWER}]}]


def make_langchain_messages():
    records = [{"type": "human", "content": TASK}]
    for call_id, name, arguments, tool_output in CALLS:
        records += [
            {"type": "ai", "content": "", "tool_calls": [{"id": call_id, "name": name, "args": arguments}]},
            {"type": "tool", "content": tool_output, "tool_call_id": call_id},
        ]
    return [*records, {"type": "ai", "content": ANSWER}]


def make_ai_sdk_messages():
    records = [make_user_message(TASK)]
    for call_id, name, arguments, tool_output in CALLS:
        identifiers = {"toolCallId": call_id, "toolName": name}
        output = {"type": "text" if tool_output == LOOKUP_RESULT else "error-text", "value": tool_output}
        records += [
            {"role": "assistant", "content": [{"type": "tool-call", **identifiers, "input": arguments}]},
            {"role": "tool", "content": [{"type": "tool-result", **identifiers, "output": output}]},
        ]
    return [*records, {"role": "assistant", "content": [make_text_block(ANSWER)]}]


def make_ai_sdk_ui_messages():
    ends = {
        "a": {"state": "output-available", "output": LOOKUP_RESULT},
        "b": {"state": "output-error", "errorText": PAYMENT_ERROR},
    }
    parts = [
        {"type": f"tool-{name}", "toolCallId": call_id, "input": arguments, **ends[call_id]}
        for call_id, name, arguments, _ in CALLS
    ]
    return [
        {"id": "1", "role": "user", "parts": [make_text_block(TASK)]},
        {"id": "2", "role": "assistant", "parts": [{"type": "step-start"}, *parts, make_text_block(ANSWER)]},
    ]


def make_pydantic_ai_messages():
    def make_message(kind, part_kind, **part):
        return {"kind": kind, "parts": [{"part_kind": part_kind, **part}]}

    messages = [make_message("request", "user-prompt", content=TASK)]
    for call_id, name, arguments, tool_output in CALLS:
        messages += [
            make_message("response", "tool-call", tool_name=name, args=arguments, tool_call_id=call_id),
            make_message("request", "tool-return", tool_name=name, content=tool_output, tool_call_id=call_id),
        ]
    return [*messages, make_message("response", "text", content=ANSWER)]


def make_autogen_messages():
    records = [{"type": "TextMessage", "source": "user", "content": TASK}]
    for call_id, name, arguments, tool_output in CALLS:
        records += [
            {
                "type": "ToolCallRequestEvent",
                "source": "desk",
                "content": [{"id": call_id, "name": name, "arguments": arguments}],
            },
            {
                "type": "ToolCallExecutionEvent",
                "source": "desk",
                "content": [{"call_id": call_id, "content": tool_output}],
            },
        ]
    return [*records, {"type": "TextMessage", "source": "desk", "content": ANSWER}]


def make_atif_trajectory():
    steps = [
        {
            "source": "agent",
            "tool_calls": [{"tool_call_id": call_id, "function_name": name, "arguments": arguments}],
            "observation": {"results": [{"source_call_id": call_id, "content": tool_output}]},
        }
        for call_id, name, arguments, tool_output in CALLS
    ]
    ends = {"source": "user", "message": TASK}, {"source": "agent", "message": ANSWER}
    return {"schema_version": "ATIF-v1.6", "steps": [ends[0], *steps, ends[1]]}


def make_claude_code_lines(messages=None):
    return [
        {
            "type": item["role"],
            "uuid": f"u{index + 1}",
            "parentUuid": f"u{index}" if index else None,
            "sessionId": "s",
            "message": item,
        }
        for index, item in enumerate(messages or make_anthropic_messages())
    ]


def make_codex_lines(payloads=None):
    lines = [{"type": "response_item", "payload": item} for item in payloads or make_responses_history()]
    return [{"type": "session_meta", "payload": {"id": "s"}}, *lines]


def make_codex_exec_lines():
    completed_items = [
        {"id": call_id, "type": "mcp_tool_call", "tool": name, "arguments": arguments, "status": "completed"}
        | {"result": {"content": [make_text_block(tool_output)]}}
        for call_id, name, arguments, tool_output in CALLS
    ]
    completed_items.append({"id": "c", "type": "agent_message", "text": ANSWER})
    return [
        {"type": "thread.started", "thread_id": "s"},
        *({"type": "item.completed", "item": item} for item in completed_items),
    ]


def make_gemini_cli_session():
    tool_calls = [
        {"id": call_id, "name": name, "args": arguments, "status": "success"}
        | {
            "result": [
                {"functionResponse": {"id": call_id, "name": name, "response": {"output": tool_output}}}
            ]
        }
        for call_id, name, arguments, tool_output in CALLS
    ]
    messages = [
        {"id": "1", "type": "user", "content": TASK},
        {"id": "2", "type": "gemini", "content": "", "toolCalls": tool_calls},
        {"id": "3", "type": "gemini", "content": ANSWER},
    ]
    return {"sessionId": "s", "projectHash": "0", "messages": messages}


def make_gemini_cli_stream():
    lines = [{"type": "init", "session_id": "s"}, {"type": "message", **make_user_message(TASK)}]
    for call_id, name, arguments, tool_output in CALLS:
        lines += [
            {"type": "tool_use", "tool_id": call_id, "tool_name": name, "parameters": arguments},
            {"type": "tool_result", "tool_id": call_id, "status": "success", "output": tool_output},
        ]
    chunks = ANSWER[:5], ANSWER[5:]
    return [
        *lines,
        *({"type": "message", "role": "assistant", "content": item, "delta": True} for item in chunks),
    ]


def make_adk_session():
    events = [
        {"author": "desk" if index else "user", "invocationId": "i", "content": item}
        for index, item in enumerate(make_gemini_contents())
    ]
    return {"id": "s", "events": events}


def make_openhands_events():
    records = [{"id": 0, "source": "user", "action": "message", "args": {"content": TASK}}]
    for index, (call_id, name, arguments, tool_output) in enumerate(CALLS, 1):
        metadata = {"source": "agent", "tool_call_metadata": {"function_name": name, "tool_call_id": call_id}}
        records += [
            {"id": 2 * index, "action": "call_tool_mcp", "args": arguments, **metadata},
            {
                "id": 2 * index + 1,
                "cause": 2 * index,
                "observation": "mcp",
                "content": tool_output,
                "extras": {},
                **metadata,
            },
        ]
    return [*records, {"id": 9, "source": "agent", "action": "finish", "args": {"final_thought": ANSWER}}]


def make_openhands_sdk_events():
    records = [
        {
            "kind": "MessageEvent",
            "source": "user",
            "llm_message": {"role": "user", "content": [make_text_block(TASK)]},
        }
    ]
    for call_id, name, arguments, tool_output in [*CALLS, ("c", "finish", {"message": ANSWER}, "")]:
        identifiers = {"source": "agent", "tool_name": name, "tool_call_id": call_id}
        records += [
            {
                "kind": "ActionEvent",
                **identifiers,
                "tool_call": {"id": call_id, "name": name, "arguments": json.dumps(arguments)},
            },
            {
                "kind": "ObservationEvent",
                **identifiers,
                "observation": {"content": [make_text_block(tool_output)]},
            },
        ]
    return records


def make_tau2_results(messages=CHAT, ending="user_stop"):
    return {
        "simulations": [
            {"id": "s", "task_id": "7", "trial": 2, "termination_reason": ending, "messages": messages}
        ]
    }


def make_inspect_log():
    return {"eval": {}, "status": "success", "samples": [{"id": 7, "epoch": 1, "messages": CHAT}]}


def iter_activities():
    """Yield the kind, name, input and output of each child span, in order."""
    for turn, message_index in enumerate((1, 3, 5)):
        yield (
            "LLM",
            "chat",
            {"messages": CHAT[:message_index]},
            {"choices": [{"message": CHAT[message_index]}]},
        )
        if turn < len(CALLS):
            yield "TOOL", *CALLS[turn][1:]


def _make_attributes(kind, name, arguments, output):
    values = {
        "input.value": json.dumps(arguments),
        "output.value": output if kind == "TOOL" else json.dumps(output),
    }
    return {"openinference.span.kind": kind, **values}


def make_span_list(records=None):
    root = {
        "trace_id": "t",
        "span_id": "r",
        "name": "desk",
        "start_time": START_TIME,
        "end_time": START_TIME + 99,
        "attributes": {},
    }
    spans = [
        {
            "trace_id": "t",
            "span_id": f"s{index}",
            "parent_span_id": "r",
            "name": item[1],
            "attributes": _make_attributes(*item),
        }
        | {"start_time": START_TIME + index, "end_time": START_TIME + index + 0.5}
        for index, item in enumerate(records or iter_activities(), 1)
    ]
    return [root, *spans]


def make_otlp_request(spans=None, resources="resourceSpans", scopes="scopeSpans"):
    otlp_spans = [
        {
            "traceId": "t",
            "spanId": item["span_id"],
            "parentSpanId": item.get("parent_span_id"),
            "name": item["name"],
        }
        | {f"{end}TimeUnixNano": str(int(item[f"{end}_time"] * 10**9)) for end in ("start", "end")}
        | {
            "attributes": [
                {"key": key, "value": {"stringValue": value}} for key, value in item["attributes"].items()
            ]
        }
        | item.get("otlp", {})
        for item in spans or make_span_list()
    ]
    return {resources: [{scopes: [{"spans": otlp_spans}]}]}


def make_jaeger_trace():
    spans = [
        {"traceID": "t", "spanID": item["span_id"], "operationName": item["name"], "duration": 500_000}
        | {"startTime": item["start_time"] * 10**6, "references": [{"refType": "CHILD_OF", "spanID": "r"}]}
        | {"tags": [{"key": key, "value": value} for key, value in item["attributes"].items()]}
        for item in make_span_list()[1:]
    ]
    return {"data": [{"traceID": "t", "spans": spans}]}


def make_mlflow_trace():
    keys = ("mlflow.spanType", "mlflow.spanInputs", "mlflow.spanOutputs")
    spans = [
        {
            "trace_id": "t",
            "span_id": f"s{index}",
            "name": name,
            "start_time_unix_nano": (START_TIME + index) * 10**9,
        }
        | {"attributes": dict(zip(keys, map(json.dumps, (kind, arguments, output)), strict=True))}
        for index, (kind, name, arguments, output) in enumerate(iter_activities())
    ]
    return {"info": {"trace_id": "tr-1"}, "data": {"spans": spans}}


def make_langsmith_run():
    children = [
        {
            "id": f"s{index}",
            "name": name,
            "run_type": kind.lower(),
            "start_time": f"2026-03-02T10:00:0{index}",
            "inputs": arguments,
        }
        | {"outputs": {"output": output} if kind == "TOOL" else output}
        for index, (kind, name, arguments, output) in enumerate(iter_activities(), 1)
    ]
    return {
        "id": "r",
        "name": "desk",
        "run_type": "chain",
        "start_time": "2026-03-02T10:00:00",
        "child_runs": children,
    }


def make_langfuse_trace(records=None, **trace_fields):
    observations = [
        {"id": f"s{index}", "traceId": "t", "type": {"LLM": "GENERATION"}.get(kind, kind), "name": name}
        | {"startTime": f"2026-03-02T10:00:0{index}Z", "input": arguments, "output": output}
        for index, (kind, name, arguments, output) in enumerate(records or iter_activities())
    ]
    return {"trace": {"id": "t", **trace_fields}, "observations": observations}


def make_recording():
    return [
        {
            "request": {"path": "/v1/chat/completions", "body": arguments},
            "response": {"status": 200, "body": output},
        }
        for kind, _, arguments, output in iter_activities()
        if kind == "LLM"
    ]


SAMPLES_BY_FAMILY = {
    "messages": [
        *(
            ("openai", CHAT),
            ("openai", make_responses_history()),
            ("openai", make_gemini_contents()),
            ("anthropic", make_anthropic_messages()),
        ),
        *(
            ("langchain", make_langchain_messages()),
            ("ai-sdk", make_ai_sdk_messages()),
            ("ai-sdk", make_ai_sdk_ui_messages()),
        ),
    ],
    "frameworks": [
        *(
            ("pydantic-ai", make_pydantic_ai_messages()),
            ("autogen", make_autogen_messages()),
            ("adk-session", make_adk_session()),
        ),
        *(("atif", make_atif_trajectory()), ("tau2", make_tau2_results()), ("inspect", make_inspect_log())),
    ],
    "sessions": [
        *(
            ("claude-code", make_claude_code_lines()),
            ("codex", make_codex_lines()),
            ("codex-exec", make_codex_exec_lines()),
        ),
        *(("gemini-cli", make_gemini_cli_session()), ("gemini-cli", make_gemini_cli_stream())),
        *(("openhands", make_openhands_events()), ("openhands", make_openhands_sdk_events())),
    ],
    "spans": [
        *(
            ("otlp", make_otlp_request()),
            ("otlp", make_otlp_request(None, "batches", "instrumentationLibrarySpans")),
        ),
        *(("span-list", make_span_list()), ("jaeger", make_jaeger_trace()), ("mlflow", make_mlflow_trace())),
        *(("langsmith", make_langsmith_run()), ("langfuse", make_langfuse_trace())),
    ],
    "recordings": [("recording", make_recording())],
}
