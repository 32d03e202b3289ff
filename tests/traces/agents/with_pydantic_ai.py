import os

from pydantic_ai import Agent, ModelRetry

from desk import MODEL, TASK, lookup_order, make_refund_tool

agent = Agent(f"openai:{MODEL}", name="desk", tools=[lookup_order, make_refund_tool(ModelRetry)])

result = agent.run_sync(TASK)
with open(os.environ["MAST_TRACE"], "wb") as file:
    file.write(result.all_messages_json())
