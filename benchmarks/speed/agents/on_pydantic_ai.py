from desk import MODEL, PROMPT, lookup_order
from pydantic_ai import Agent

agent = Agent(f"openai-chat:{MODEL}", instructions=PROMPT, tools=[lookup_order])


async def run_agent(text: str) -> str:
    return (await agent.run(text)).output
