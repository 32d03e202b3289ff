"""The prompt and the tool that the benchmark's agents share."""

MODEL = "gpt-4o-mini"
PROMPT = "You answer questions about orders. Look the order up first."


def lookup_order(order_id: str) -> str:
    """Look up an order.

    Args:
        order_id: The id of the order.
    """
    return f"Order {order_id} has shipped."
