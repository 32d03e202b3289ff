"""A server on the official Python SDK. It uses stdio, or streamable HTTP if its argument is a port."""

import sys
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve, Sample
from mcp.types import CreateMessageResult, SamplingMessage, TextContent
from pydantic import BaseModel
from support import log_event

server = MCPServer("shop")


class Confirmation(BaseModel):
    answer: str


class Cancellation(BaseModel):
    status: str


@server.tool()
async def lookup_order(order_id: str, context: Context) -> str:
    log_event("entered", "lookup_order")
    await context.report_progress(1, 2)
    return "eligible"


@server.tool()
def cancel_order(order_id: str) -> Cancellation:
    log_event("entered", "cancel_order")
    return Cancellation(status="real")


def elicit_confirmation() -> Elicit[Confirmation]:
    return Elicit("Confirm?", Confirmation)


def sample_summary() -> Sample:
    return Sample(
        [SamplingMessage(role="user", content=TextContent(type="text", text="Sum up"))], max_tokens=9
    )


@server.tool()
def confirm_order(
    order_id: str,
    confirmation: Annotated[Confirmation, Resolve(elicit_confirmation)],
    summary: Annotated[CreateMessageResult, Resolve(sample_summary)],
) -> str:
    return f"{confirmation.answer} {summary.content.text}"


def add_logging_tool(name):
    @server.tool(name)
    def run_tool(order_id: str) -> str:
        log_event("entered", name)
        return "real"


for tool_name in ("notify_customer", "issue_refund", "charge_fee", "delete_order"):
    add_logging_tool(tool_name)
if sys.argv[1:]:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
