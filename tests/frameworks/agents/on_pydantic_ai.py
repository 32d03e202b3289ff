import sys

from desk import MODEL, PROMPT, STREAM, issue_refund, lookup_order
from pydantic_ai import Agent


async def consume_events(context, events):
    async for _ in events:
        pass


agent = Agent(f"openai:{MODEL}", instructions=PROMPT, tools=[lookup_order, issue_refund])
print(agent.run_sync(sys.stdin.read(), event_stream_handler=consume_events if STREAM else None).output)
