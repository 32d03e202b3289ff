import asyncio
import sys

from agents import Agent, Runner
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
from support import get_server_entry, log_event


def handle_failure(context, error):
    log_event("handled", context.tool_name)
    return f"Failed: {error}"


async def main():
    entry = get_server_entry()
    server_class = MCPServerStreamableHttp if "url" in entry else MCPServerStdio
    options = {"require_approval": "always", "failure_error_function": handle_failure}
    async with server_class(entry, client_session_timeout_seconds=120, **options) as server:
        agent = Agent(name="desk", model="m", mcp_servers=[server])
        result = await Runner.run(agent, sys.stdin.read())
        while result.interruptions:
            state = result.to_state()
            for interruption in result.interruptions:
                log_event("approved", interruption.name)
                state.approve(interruption)
            result = await Runner.run(agent, state)
    print(result.final_output)


asyncio.run(main())
