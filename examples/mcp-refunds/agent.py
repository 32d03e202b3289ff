"""A refund agent with a scripted plan in place of a model. It retries a tool call that times out."""

import itertools
import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

MAX_ATTEMPTS = 3
REQUEST_TIMEOUT_CODE = -32001


class McpClient:
    """A minimal stdio client for the `mcpServers` entry `server`."""

    def __init__(self, server):
        command = [server["command"], *server["args"]]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._request_ids = itertools.count(1)
        client_info = {"name": "refund-agent", "version": "1"}
        self.send_request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client_info)
        self._send_message(method="notifications/initialized")

    def send_request(self, method, **params):
        self._send_message(id=next(self._request_ids), method=method, params=params)
        response = json.loads(self._process.stdout.readline())
        if error := response.get("error"):
            raise (TimeoutError if error["code"] == REQUEST_TIMEOUT_CODE else RuntimeError)(error["message"])
        return response["result"]

    def _send_message(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self._process.stdin, flush=True)


def refund_order(shop, order_id):
    for _ in range(MAX_ATTEMPTS):
        # The bug: each attempt has a new key. To fix it, move this line above the loop.
        arguments = {"order_id": order_id, "idempotency_key": secrets.token_hex(4)}
        try:
            result = shop.send_request("tools/call", name="issue_refund", arguments=arguments)
        except TimeoutError:
            continue
        if not result.get("isError"):
            return f"Order {order_id} has been refunded."
    return f"I could not refund order {order_id}."


servers = json.loads(Path(os.environ["MAST_MCP_CONFIG"]).read_text())["mcpServers"]
print(refund_order(McpClient(servers["shop"]), re.search(r"A-\d+", sys.stdin.read())[0]))
