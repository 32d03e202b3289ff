"""A loopback server that returns scripted parallel tool calls, records the exchanges and receives OTLP."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mast_ci.providers.content import parse_tool_definitions
from tests.traces.provider_responses import APIS

ANSWER = "The refund was issued successfully."
TURNS = [
    [("lookup_order", "A-1001"), ("lookup_order", "B-2002")],
    [("lookup_order", "A-1001")],
    [("issue_refund", "A-1001"), ("lookup_order", "C-3003")],
]


def _get_scripted_turn(turn, offered_tools):
    if turn < len(TURNS):
        calls = [_make_call(name, order, offered_tools) for name, order in TURNS[turn]]
    elif "final_answer" in offered_tools:
        calls = [("final_answer", {"answer": ANSWER})]
    elif "bash" in offered_tools:
        calls = [("bash", {"command": f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && echo '{ANSWER}'"})]
    else:
        return ANSWER, []
    return None, [(f"call_{turn}_{index}", *call) for index, call in enumerate(calls)]


def _make_call(name, order, offered_tools):
    if "bash" in offered_tools:
        return "bash", {"command": f"./{name} {order}"}
    return next(tool_name for tool_name in offered_tools if tool_name.endswith(name)), {"order_id": order}


class _ScriptedModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        path, body = self.path.partition("?")[0], self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/v1/traces":
            self.server.otlp.append(body)
            return self._send_body("application/x-protobuf", "")
        if path not in APIS:
            return self.send_error(404)
        request, (make_body, make_stream) = json.loads(body), APIS[path]
        self.server.offered |= parse_tool_definitions(request.get("tools"))
        reply = make_body(*_get_scripted_turn(len(self.server.exchanges), self.server.offered))
        content_type, reply = (
            ("text/event-stream", make_stream(reply))
            if request.get("stream")
            else ("application/json", reply)
        )
        self.server.exchanges.append(
            {
                "request": {"method": "POST", "path": self.path, "headers": {}, "body": request},
                "response": {"status": 200, "content_type": content_type, "body": reply},
            }
        )
        return self._send_body(content_type, reply if isinstance(reply, str) else json.dumps(reply))

    def _send_body(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serve_scripted_model():
    with ThreadingHTTPServer(("127.0.0.1", 0), _ScriptedModelHandler) as server:
        server.exchanges, server.otlp, server.offered = [], [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
