import asyncio
import json
import os

from ag2 import Agent
from ag2.config import OpenAIConfig

from desk import MODEL, TASK, lookup_order, make_refund_tool

agent = Agent("desk", config=OpenAIConfig(model=MODEL), tools=[lookup_order, make_refund_tool()])


async def main():
    reply = await agent.ask(TASK)
    events = await reply.history.get_events()
    with open(os.environ["MAST_TRACE"], "w") as file:
        json.dump([event.to_dict() for event in events], file)


asyncio.run(main())
