"""A support agent on pydantic-ai. It knows nothing of mast-ci."""

from pathlib import Path

from pydantic_ai import Agent
from stand_in import model

agent = Agent(model, instructions=Path(__file__).with_name("prompt.md").read_text(encoding="utf-8"))


@agent.tool_plain
def issue_refund(order_id: str) -> str:
    """Pays an order back to the card that bought it."""
    if order_id == "A-1003":
        return "Error: the card is closed"
    return f"Refunded 25.00 EUR for {order_id}"
