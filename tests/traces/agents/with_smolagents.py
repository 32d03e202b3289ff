import json
import os

from smolagents import OpenAIModel, ToolCallingAgent, tool

from desk import MODEL, TASK, lookup_order, make_refund_tool

agent = ToolCallingAgent([tool(lookup_order), tool(make_refund_tool())], OpenAIModel(MODEL), name="desk")

agent.run(TASK)
with open(os.environ["MAST_TRACE"], "w") as file:
    json.dump(agent.memory.get_succinct_steps(), file, default=str)
