"""The task and tools shared by the agents of all frameworks."""

import json

TASK = "Refund order A-1001 if it is eligible"
MODEL = "gpt-4o-mini"


def lookup_order(order_id: str) -> str:
    """Look up an order.

    Args:
        order_id: The order's id.
    """
    return json.dumps({"order_id": order_id, "status": "delivered"})


def make_refund_tool(error=RuntimeError):
    """Return a refund tool that raises `error`, the framework's exception type for model-visible errors."""

    def issue_refund(order_id: str) -> str:
        """Refund an order.

        Args:
            order_id: The order's id.
        """
        raise error("gateway timeout")

    return issue_refund
