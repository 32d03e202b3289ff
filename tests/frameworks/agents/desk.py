"""The tools that these agents share. None of these files depends on mast-ci."""

import json
import os
import uuid
from pathlib import Path

MODEL = "gpt-4o-mini"
PROMPT = os.environ.get("PROMPT", "Handle refunds.")
STREAM = bool(os.environ.get("STREAM"))


def log_call(tool):
    with Path(os.environ.get("CALL_LOG", os.devnull)).open("a") as call_log:
        print(tool, file=call_log)


def lookup_order(order_id: str) -> str:
    """Look up an order."""
    log_call("lookup_order")
    return json.dumps({"order_id": order_id, "eligible": True})


def issue_refund(order_id: str) -> str:
    """Refund an order."""
    log_call("issue_refund")
    return json.dumps({"refund_id": str(uuid.uuid4()), "order_id": order_id})
