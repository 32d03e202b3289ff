"""A minimal MCP server over stdio, or over HTTP with a port argument. It needs only the standard library.

It appends each message that it receives to $MAST_WORKDIR/received.jsonl.
"""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ORDER_SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}}
TOTAL_SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}
TOOLS = [
    *(
        {"name": name, "inputSchema": ORDER_SCHEMA}
        for name in ("lookup_order", "issue_refund", "delete_order")
    ),
    {"name": "get_total", "inputSchema": ORDER_SCHEMA, "outputSchema": TOTAL_SCHEMA},
]
PROGRESS = {
    "jsonrpc": "2.0",
    "method": "notifications/progress",
    "params": {"progressToken": 7, "progress": 1},
}


def call_tool(params):
    name, order_id = params["name"], params.get("arguments", {}).get("order_id")
    if order_id == "crash":
        print("KeyError: 'ledger'", os.environ.get("SHOP_TOKEN", ""), file=sys.stderr, flush=True)
        os._exit(3)
    if order_id == "hang":
        time.sleep(600)
    if order_id == "confirm" and "inputResponses" not in params:
        return {"resultType": "input_required", "requestState": "1"}
    if order_id == "task":
        return {"task": {"taskId": "t1", "status": "working"}}
    text = {"log": "Error: a line of the log", "cwd": str(Path.cwd())}.get(order_id, f"{name} {order_id}")
    if order_id == "daemon":
        child = subprocess.Popen(["sleep", "600"], start_new_session=True, stdin=-3, stdout=-3, stderr=-3)
        text = f"{os.getpid()} {child.pid}"
    return {"content": [{"type": "text", "text": text}], "isError": order_id == "missing"}


def handle_message(message):
    """Return the messages that answer `message`."""
    with Path(os.environ["MAST_WORKDIR"], "received.jsonl").open("a") as log:
        print(json.dumps(message), file=log)
    if "id" not in message or "method" not in message:
        return []
    method, params = message["method"], message.get("params", {})
    if method == "tools/list":
        result = {"tools": TOOLS[2:]} if "cursor" in params else {"tools": TOOLS[:2], "nextCursor": "2"}
    elif method == "tasks/result":
        result = {"content": [{"type": "text", "text": "task done"}]}
    else:
        result = call_tool(params) if method == "tools/call" else {"echo": params}
    notifications = [PROGRESS] if "progressToken" in params.get("_meta", {}) else []
    return [*notifications, {"jsonrpc": "2.0", "id": message["id"], "result": result}]


def handle_payload(payload):
    if isinstance(payload, list):
        return [[response for message in payload for response in handle_message(message)]]
    return handle_message(payload)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = handle_payload(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        is_authorized = self.headers.get("Authorization") == os.environ.get("SHOP_AUTHORIZATION")
        self.send_response(401 if not is_authorized else 200 if messages else 202)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for index, message in enumerate(messages if is_authorized else []):
            self.wfile.write(f"id: {index}\r\ndata: {json.dumps(message)}\r\n\r\n".encode())


if __name__ == "__main__":
    if sys.argv[1:]:
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
    for line in sys.stdin:
        for reply in handle_payload(json.loads(line)):
            print(json.dumps(reply), flush=True)
