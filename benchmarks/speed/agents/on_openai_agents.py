from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from desk import MODEL, PROMPT, lookup_order
from openai import AsyncOpenAI

set_tracing_disabled(True)
model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI())
agent = Agent(name="desk", instructions=PROMPT, model=model, tools=[function_tool(lookup_order)])


async def run_agent(text: str) -> str:
    return (await Runner.run(agent, text)).final_output
