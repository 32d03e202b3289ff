import asyncio
import os
import sys

from agents import Agent, Runner, function_tool
from desk import MODEL, PROMPT, STREAM, issue_refund, lookup_order


async def main():
    tools = [function_tool(lookup_order), function_tool(issue_refund)]
    agent = Agent(name="desk", instructions=PROMPT, model=MODEL, tools=tools)
    if os.environ.get("GATEWAY_DOWN"):
        agent.tools[1] = function_tool(
            lambda order_id: 1 / 0, name_override="issue_refund", strict_mode=False
        )
    if STREAM:
        result = Runner.run_streamed(agent, sys.stdin.read(), auto_previous_response_id=True)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, sys.stdin.read())
    print(result.final_output)


asyncio.run(main())
