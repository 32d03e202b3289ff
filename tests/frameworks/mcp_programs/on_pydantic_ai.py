import asyncio
import sys

from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
from pydantic_ai.mcp import MCPToolset
from support import get_server_entry, log_event


async def handle_failure(context, call_tool, name, arguments):
    try:
        return await call_tool(name, arguments)
    except Exception as error:
        log_event("handled", name)
        return f"Failed: {error}"


async def main():
    entry = get_server_entry()
    transport = entry.get("url") or StdioTransport(**entry)
    toolset = MCPToolset(transport, process_tool_call=handle_failure, init_timeout=120)
    toolsets = [toolset.prefixed("store").approval_required()]
    async with Agent("openai:m", toolsets=toolsets, output_type=[str, DeferredToolRequests]) as agent:
        result = await agent.run(sys.stdin.read())
        while isinstance(result.output, DeferredToolRequests):
            for call in result.output.approvals:
                log_event("approved", call.tool_name.removeprefix("store_"))
            approvals = DeferredToolResults(
                approvals={call.tool_call_id: True for call in result.output.approvals}
            )
            result = await agent.run(message_history=result.all_messages(), deferred_tool_results=approvals)
    print(result.output)


asyncio.run(main())
