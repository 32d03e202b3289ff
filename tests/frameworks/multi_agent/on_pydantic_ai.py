"""A handoff by an output function and two concurrent delegates. Each result reports its agent's replies."""

import asyncio
import sys
from pathlib import Path

from pydantic_ai import Agent, RunContext, Tool, ToolOutput

MODEL = "openai-chat:scripted"


async def run_agent(agent, text, history=None):
    result = await agent.run(text, message_history=history)
    with Path("reported").open("a") as file:
        for message in (message for message in result.new_messages() if message.kind == "response"):
            for part in message.parts:
                file.write(
                    f"{agent.name}|{part.tool_name if part.part_kind == 'tool-call' else part.content}\n"
                )
    return result.output


def read_file(path: str) -> str:
    return "def add(a, b): return a + b"


def build_reviewer(name):
    agent = Agent(MODEL, name=name, instructions=f"You review {name}.", tools=[read_file])

    async def review_file(input: str) -> str:
        return await run_agent(agent, input)

    return Tool(review_file, name=name)


async def transfer_to_lead(context: RunContext) -> str:
    reviewers = [build_reviewer("style"), build_reviewer("logic")]
    lead = Agent(MODEL, name="lead", instructions="You lead the review.", tools=reviewers)
    return await run_agent(lead, None, context.messages[:-1])


async def main(task):
    await Agent(MODEL, instructions="You screen requests.").run(task)
    handoff = ToolOutput(transfer_to_lead, name="transfer_to_lead")
    print(
        await run_agent(
            Agent(MODEL, name="triage", instructions="You route requests.", output_type=handoff), task
        )
    )


asyncio.run(main(sys.stdin.read()))
