"""Serves the tutorial's stand-in model as a chat completions API, so that the proxy sees its prompt."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from pydantic_ai.messages import ModelRequest, ToolCallPart, ToolReturnPart, UserPromptPart
from stand_in import respond


def complete_chat(messages):
    prompt = "\n".join(
        message["content"] for message in messages if message["role"] in ("system", "developer")
    )
    content = messages[-1]["content"]
    last_part = (
        ToolReturnPart("issue_refund", content) if messages[-1]["role"] == "tool" else UserPromptPart(content)
    )
    [part] = respond([ModelRequest([last_part])], SimpleNamespace(instructions=prompt)).parts
    if not isinstance(part, ToolCallPart):
        return {"message": {"role": "assistant", "content": part.content}, "finish_reason": "stop"}
    function = {"name": part.tool_name, "arguments": part.args_as_json_str()}
    call = {"id": part.tool_call_id, "type": "function", "function": function}
    return {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {"index": 0, **complete_chat(request["messages"])}
        reply = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "stand-in"}
        body = json.dumps(reply | {"choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), ChatHandler).serve_forever()
