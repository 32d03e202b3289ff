import asyncio
import os

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient

from desk import MODEL, TASK, lookup_order, make_refund_tool

agent = AssistantAgent(
    "desk", OpenAIChatCompletionClient(model=MODEL), tools=[lookup_order, make_refund_tool()]
)
team = RoundRobinGroupChat([agent], termination_condition=TextMentionTermination("successfully"))


async def main():
    result = await team.run(task=TASK)
    with open(os.environ["MAST_TRACE"], "w", encoding="utf-8") as file:
        file.write(result.model_dump_json())


asyncio.run(main())
