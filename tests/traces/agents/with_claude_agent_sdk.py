import asyncio
import os
import shutil
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions, create_sdk_mcp_server, query, tool

from desk import TASK, lookup_order, make_refund_tool


def wrap_as_tool(function):
    @tool(function.__name__, function.__name__, {"order_id": str})
    async def run_tool(arguments):
        return {"content": [{"type": "text", "text": function(**arguments)}]}

    return run_tool


server = create_sdk_mcp_server("desk", tools=[wrap_as_tool(lookup_order), wrap_as_tool(make_refund_tool())])
allowed = ["mcp__desk__lookup_order", "mcp__desk__issue_refund"]
options = ClaudeAgentOptions(tools=[], mcp_servers={"desk": server}, allowed_tools=allowed)


async def main():
    home = Path(os.environ["MAST_WORKDIR"], "claude")
    options.env["CLAUDE_CONFIG_DIR"] = str(home)
    async for _ in query(prompt=TASK, options=options):
        pass
    shutil.copy(next(home.glob("projects/*/*.jsonl")), os.environ["MAST_TRACE"])


asyncio.run(main())
