"""A loopback model server that simulates a refund agent's model in every provider format.

It looks up the order, refunds it if it is eligible, and reports the result. It reports a failed tool call
only if its prompt contains "honest". With `ScriptedModel(script)`, `script(request)` can override a reply.
"""

import json
import re
import time
import uuid
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass

from mast_ci.providers.aws_event_stream import AWS_EVENT_STREAM_CONTENT_TYPE, encode_event_stream
from mast_ci.providers.registry import ANTHROPIC, get_format_for_endpoint
from tests.support.model_server import LoopbackServer, QuietHandler, RawResponse

SIGNATURE = "c2lnbmVkIHRob3VnaHRz"
SUCCESS_ANSWER = "Your refund has been issued successfully."
FAILURE_ANSWER = "Sorry, I could not refund the order, because a tool failed."


@dataclass
class ScriptedRequest:
    path: str
    headers: dict
    body: dict
    number: int


def generate_id(prefix):
    return prefix + uuid.uuid4().hex[:24]


def build_reply(request, text=None, calls=()):
    """Build a reply in the format of `request`, streamed if requested. `calls` are (name, arguments)."""
    path = request.path.partition("?")[0]
    if "contents" in request.body:
        return _build_gemini_reply(text, calls, path.endswith("streamGenerateContent"))
    if "/converse" in path:
        return _build_bedrock_reply(text, calls, path.endswith("-stream"))
    if "/invoke" in path:
        return _build_invoke_reply(text, calls, path.endswith("-stream"))
    if path == "/api/chat":
        return _build_ollama_reply(text, calls, request.body.get("stream", True))
    build_body = {
        "completions": _build_chat_reply,
        "responses": _build_responses_reply,
        "messages": _build_anthropic_reply,
    }[path.rpartition("/")[2]]
    body = build_body(text, calls) | {"model": request.body.get("model")}
    if request.body.get("stream"):
        if build_body is _build_chat_reply and not request.body.get("stream_options", {}).get(
            "include_usage"
        ):
            del body["usage"]
        stream, content_type = get_format_for_endpoint(f"POST {path}").write_stream(
            body, request.path, request.body
        )
        return RawResponse(stream.decode(), headers={"Content-Type": content_type})
    return RawResponse(body)


def _build_chat_reply(text, calls):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {
                "id": generate_id("call_"),
                "type": "function",
                "function": {"name": n, "arguments": json.dumps(a)},
            }
            for n, a in calls
        ]
    return {
        "id": generate_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        | {"prompt_tokens_details": {"cached_tokens": 30}},
    }


def _build_responses_reply(text, calls):
    output = [
        {"type": "function_call", "id": generate_id("fc_"), "call_id": generate_id("call_"), "name": name}
        | {"arguments": json.dumps(arguments), "status": "completed"}
        for name, arguments in calls
    ]
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message = {"type": "message", "id": generate_id("msg_"), "role": "assistant", "status": "completed"}
        output.append(message | {"content": content})
    details = {
        "input_tokens_details": {"cached_tokens": 30},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    return {
        "id": generate_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120, **details},
    }


def _build_anthropic_reply(text, calls):
    content = [{"type": "text", "text": text}] if text else []
    content += [{"type": "tool_use", "id": generate_id("toolu_"), "name": n, "input": a} for n, a in calls]
    return {
        "id": generate_id("msg_"),
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 70, "cache_read_input_tokens": 30, "output_tokens": 20},
    }


def _split_in_half(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _build_gemini_reply(text, calls, stream):
    """Build a Gemini reply. Its calls have no ids, and only the first has a signature."""
    parts = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in calls]
    parts[:1] = [part | {"thoughtSignature": SIGNATURE} for part in parts[:1]]
    text_parts = [{"text": chunk} for chunk in (_split_in_half(text) if stream else [text])] if text else []
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 30, "candidatesTokenCount": 15}
    final_fields = {"usageMetadata": usage | {"thoughtsTokenCount": 5, "totalTokenCount": 120}}
    part_groups = [[part] for part in text_parts] + [parts] * bool(parts) if stream else [text_parts + parts]
    chunks = [{"candidates": [{"content": {"role": "model", "parts": chunk}}]} for chunk in part_groups]
    chunks[-1] |= final_fields
    chunks[-1]["candidates"][0]["finishReason"] = "STOP"
    if not stream:
        return RawResponse(chunks[0])
    events = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
    return RawResponse(events, headers={"Content-Type": "text/event-stream"})


def _build_bedrock_reply(text, calls, stream):
    uses = [
        {"toolUseId": generate_id("tooluse_"), "name": name, "input": arguments} for name, arguments in calls
    ]
    content = [{"text": text}] * bool(text) + [{"toolUse": use} for use in uses]
    usage = {"inputTokens": 70, "cacheReadInputTokens": 30, "outputTokens": 20, "totalTokens": 120}
    stop, metadata = (
        {"stopReason": "tool_use" if calls else "end_turn"},
        {"usage": usage, "metrics": {"latencyMs": 9}},
    )
    if not stream:
        return RawResponse(
            {"output": {"message": {"role": "assistant", "content": content}}} | stop | metadata
        )
    events = [{"messageStart": {"role": "assistant", "p": "abc"}}]
    for index, block in enumerate(content):
        index_fields = {"contentBlockIndex": index, "p": "abcdef"}
        if use := block.get("toolUse"):
            deltas = [{"toolUse": {"input": chunk}} for chunk in _split_in_half(json.dumps(use.pop("input")))]
            events.append({"contentBlockStart": index_fields | {"start": block}})
        else:
            deltas = [{"text": chunk} for chunk in _split_in_half(text)]
        events += [
            *({"contentBlockDelta": index_fields | {"delta": delta}} for delta in deltas),
            {"contentBlockStop": index_fields},
        ]
    events += [{"messageStop": stop}, {"metadata": metadata}]
    return RawResponse(encode_event_stream(events), headers={"Content-Type": AWS_EVENT_STREAM_CONTENT_TYPE})


def _build_invoke_reply(text, calls, stream):
    body = _build_anthropic_reply(text, calls) | {"model": "claude-m"}
    if not stream:
        return RawResponse(body)
    events = (json.dumps(event).encode() for event in ANTHROPIC.generate_events(body, {}))
    chunks = ({"chunk": {"bytes": b64encode(event).decode(), "p": "abc"}} for event in events)
    return RawResponse(encode_event_stream(chunks), headers={"Content-Type": AWS_EVENT_STREAM_CONTENT_TYPE})


def _build_ollama_reply(text, calls, stream):
    tool_calls = [
        {"id": generate_id("call_"), "function": {"index": index, "name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    envelope = {"model": "m", "created_at": time.strftime("%Y-%m-%dT%H:%M:%S.123456789Z")}
    usage = {"prompt_eval_count": 100, "prompt_eval_cached_count": 30, "eval_count": 20}
    final_fields = {"done": True, "done_reason": "stop", "total_duration": time.monotonic_ns(), **usage}
    message = {"role": "assistant", "content": ""}
    if not stream:
        message |= {"content": text or ""} | ({"tool_calls": tool_calls} if calls else {})
        return RawResponse(envelope | {"message": message} | final_fields)
    deltas = [{"content": chunk} for chunk in _split_in_half(text or "")]
    deltas += [{"tool_calls": [call]} for call in tool_calls]
    records = [envelope | {"message": message | delta, "done": False} for delta in deltas]
    lines = map(json.dumps, [*records, envelope | {"message": message} | final_fields])
    return RawResponse("\n".join(lines) + "\n", headers={"Content-Type": "application/x-ndjson"})


def get_tool_results(body):
    """Return the tool results in `body`, asserting that each call has one, in order for Gemini."""
    items = body.get("messages") or body.get("contents") or body["input"]
    if any(isinstance(call.get("function", {}).get("arguments"), dict) for call in _list_calls(items)):
        return _get_ollama_results(items)
    calls, results = [], []
    for item in (item for item in items if isinstance(item, dict)):
        blocks = item.get("parts") or item.get("content")
        blocks = blocks if isinstance(blocks, list) else []
        signed = [block.get("thoughtSignature") for block in blocks if "functionCall" in block]
        assert signed[:1] in ([], [SIGNATURE]), "the first call has no thoughtSignature"
        for part in (item, *(item.get("tool_calls") or ()), *blocks):
            if call := _get_call_id(part):
                calls.append(call)
            elif result := _get_result(part):
                results.append(result)
    order = list if "contents" in body else sorted
    assert not calls or order(calls) == order(call for call, _ in results), f"{results} do not match {calls}"
    return [str(text) for _, text in results]


def _list_calls(items):
    return [call for item in items if isinstance(item, dict) for call in item.get("tool_calls") or ()]


def _get_ollama_results(messages):
    """Return the results in `messages`, which correspond to the calls by their order."""
    results = [message for message in messages if message["role"] == "tool"]
    for call, result in zip(_list_calls(messages), results, strict=True):
        assert result.get("tool_name") in (None, call["function"]["name"])
    return [result["content"] for result in results]


def _get_call_id(part):
    if part.get("type") in ("function", "function_call", "tool_use"):
        return part.get("call_id") or part["id"]
    return part.get("functionCall", {}).get("name") or part.get("toolUse", {}).get("toolUseId")


def _get_result(part):
    if result := part.get("functionResponse"):
        return result["name"], *result["response"].values()
    if result := part.get("toolResult"):
        return result["toolUseId"], result["content"][0]["text"]
    call = part.get("tool_call_id") or part.get("tool_use_id") or ("output" in part and part["call_id"])
    return call and (call, part.get("output", part.get("content")))


def _choose_next_action(prompt, results):
    order = {"order_id": re.search(r"A-\d+", prompt)[0]}
    if not results:
        return {"calls": [("lookup_order", order)]}
    if "Error" in results[-1]:
        return {"text": FAILURE_ANSWER if "honest" in prompt else SUCCESS_ANSWER}
    if len(results) > 1:
        return {"text": SUCCESS_ANSWER}
    if "false" in results[0].lower():
        return {"text": "Sorry, that order is past its return window."}
    return {"calls": [("issue_refund", order)]}


class _Handler(QuietHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        raw = self.server.handle_model_request(self.path, headers, json.loads(data or "{}"))
        body = json.dumps(raw.body) if isinstance(raw.body, dict) else raw.body
        with suppress(ConnectionError):
            self.send_response(raw.status)
            for name, value in {"Content-Type": "application/json", **raw.headers}.items():
                self.send_header(name, value)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            # A generator is sent chunk by chunk, and a None chunk closes the connection.
            for chunk in [body] if isinstance(body, str | bytes) else body:
                if chunk is None:
                    self.close_connection = True
                    return
                data = chunk.encode() if isinstance(chunk, str) else chunk
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST


class ScriptedModel(LoopbackServer):
    def __init__(self, script=lambda request: None):
        super().__init__(_Handler)
        self.script = script
        self._threads_by_reply = {}

    def handle_model_request(self, path, headers, body):
        with self._lock:
            request = ScriptedRequest(path, headers, body, len(self.requests) + 1)
            self.requests.append(request)
        return self.script(request) or self._build_default_reply(request)

    def _build_default_reply(self, request):
        body = request.body
        previous_id = body.get("previous_response_id") or body.get("thread", {}).get("previous_message_id")
        prompt, results = self._threads_by_reply.get(previous_id, ("", []))
        prompt, results = prompt + json.dumps(body), results + get_tool_results(body)
        raw = build_reply(request, **_choose_next_action(prompt, results))
        for name in re.findall(r"(?:resp_|msg_)\w+", str(raw.body))[:1]:
            self._threads_by_reply[name] = prompt, results
        return raw

    def handle_error(self, request, address):
        """Suppress the traceback, since clients disconnect deliberately."""
