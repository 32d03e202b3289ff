import json
import os

from agents import Agent, Runner, function_tool

from desk import MODEL, TASK, lookup_order, make_refund_tool

tools = [function_tool(lookup_order), function_tool(make_refund_tool())]
agent = Agent(name="desk", instructions="Handle refunds.", model=MODEL, tools=tools)

result = Runner.run_sync(agent, TASK)
with open(os.environ["MAST_TRACE"], "w") as file:
    json.dump(result.to_input_list(), file)
