import json
import os

from langchain.agents import create_agent
from langchain_core.tools import ToolException, tool

from desk import MODEL, TASK, lookup_order, make_refund_tool

refund = tool(make_refund_tool(ToolException))
refund.handle_tool_error = True
graph = create_agent(f"openai:{MODEL}", [lookup_order, refund], name="desk")

state = graph.invoke({"messages": [{"role": "user", "content": TASK}]})
with open(os.environ["MAST_TRACE"], "w") as file:
    json.dump([message.model_dump() for message in state["messages"]], file)
