"""An MCP server over stdio that appends refunds to the CSV file in its argument.

It implements only what the example needs, so that nothing has to be installed. Use an MCP SDK for your own.
"""

import json
import sys
from pathlib import Path

LEDGER = Path(sys.argv[1])
PARAMETERS = {"order_id": {"type": "string"}, "idempotency_key": {"type": "string"}}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "shop", "version": "1"},
    },
    "tools/list": {
        "tools": [{"name": "issue_refund", "inputSchema": {"type": "object", "properties": PARAMETERS}}]
    },
}


def issue_refund(order_id, idempotency_key):
    """Refund `order_id`, unless a call with the same `idempotency_key` already did."""
    row, ledger = f"{order_id},{idempotency_key}\n", LEDGER.read_text()
    if row not in ledger:
        LEDGER.write_text(ledger + row)
    return {"content": [{"type": "text", "text": f"Refunded {order_id}"}]}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        is_call = request["method"] == "tools/call"
        result = (
            issue_refund(**request["params"]["arguments"]) if is_call else RESULTS.get(request["method"], {})
        )
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
