"""Factories for model responses in each provider's format, streamed or not."""

import json

USAGE = {"input_tokens": 10, "output_tokens": 2}


def make_chat_message(text, calls):
    """Build an assistant message. `calls` is a list of `(id, name, arguments)`."""
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for call_id, name, arguments in calls
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": tool_calls} if calls else {})


def make_chat_body(text, calls):
    choice = {
        "index": 0,
        "message": make_chat_message(text, calls),
        "finish_reason": "tool_calls" if calls else "stop",
    }
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
    return {
        "id": "c",
        "object": "chat.completion",
        "created": 1767225600,
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def make_responses_items(text, calls):
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": [part]}
    items = [
        {
            "type": "function_call",
            "id": f"fc_{call_id}",
            "call_id": call_id,
            "name": name,
            "arguments": json.dumps(arguments),
        }
        for call_id, name, arguments in calls
    ]
    return [message, *items] if text else items


def make_responses_body(text, calls):
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {
        **{"id": "r", "object": "response", "created_at": 1767225600, "model": "m", "status": "completed"},
        **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
        **{"output": make_responses_items(text, calls), "usage": USAGE | details | {"total_tokens": 12}},
    }


def make_anthropic_body(text, calls):
    blocks = [{"type": "text", "text": text}] if text else []
    blocks += [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments in calls
    ]
    return {
        **{
            "id": f"msg_{calls[0][0] if calls else 'end'}",
            "type": "message",
            "role": "assistant",
            "model": "m",
        },
        **{"content": blocks, "stop_reason": "tool_use" if calls else "end_turn", "usage": USAGE},
    }


def _split_text(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def _encode_events(events):
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    return "".join(
        f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n"
        for name, event in zip(names, events, strict=True)
    )


def make_chat_stream(body, size=5):
    [choice] = body["choices"]
    deltas = [{"role": "assistant"}] + [
        {"content": substring} for substring in _split_text(choice["message"]["content"] or "", size)
    ]
    for index, call in enumerate(choice["message"].get("tool_calls", [])):
        first_fragment = call | {
            "index": index,
            "function": {"name": call["function"]["name"], "arguments": ""},
        }
        argument_fragments = [
            {"index": index, "function": {"arguments": substring}}
            for substring in _split_text(call["function"]["arguments"], size)
        ]
        deltas += [{"tool_calls": [fragment]} for fragment in (first_fragment, *argument_fragments)]
    choices = [[{"index": 0, "delta": delta}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])
    envelope = {"id": body["id"], "object": "chat.completion.chunk", "created": body["created"], "model": "m"}
    chunks = [envelope | {"choices": chunk_choices} for chunk_choices in choices]
    return _encode_events([*chunks, envelope | {"choices": [], "usage": body["usage"]}]) + "data: [DONE]\n\n"


def make_responses_stream(body):
    items = [{"type": "response.output_item.done", "item": item} for item in body["output"]]
    start = {"type": "response.created", "response": body | {"output": []}}
    return _encode_events([start, *items, {"type": "response.completed", "response": body}])


def make_anthropic_stream(body, size=5):
    events = [{"type": "message_start", "message": body | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(body["content"]):
        if block["type"] == "text":
            empty = {"text": ""}
            deltas = [{"type": "text_delta", "text": chunk} for chunk in _split_text(block["text"], size)]
        else:
            empty = {"input": {}}
            chunks = _split_text(json.dumps(block["input"]), size)
            deltas = [{"type": "input_json_delta", "partial_json": chunk} for chunk in chunks]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {
        "type": "message_delta",
        "delta": {"stop_reason": body["stop_reason"]},
        "usage": {"output_tokens": 2},
    }
    return _encode_events([*events, ending, {"type": "message_stop"}])


APIS = {
    "/v1/chat/completions": (make_chat_body, make_chat_stream),
    "/v1/responses": (make_responses_body, make_responses_stream),
    "/v1/messages": (make_anthropic_body, make_anthropic_stream),
}
