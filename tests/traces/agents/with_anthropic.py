import json
import os

from anthropic import Anthropic, beta_tool

from desk import TASK, lookup_order, make_refund_tool

messages = [{"role": "user", "content": TASK}]
tools = [beta_tool(lookup_order), beta_tool(make_refund_tool())]
runner = Anthropic().beta.messages.tool_runner(model="m", max_tokens=99, messages=list(messages), tools=tools)

for reply in runner:
    messages.append({"role": "assistant", "content": reply.content})
    if results := runner.generate_tool_call_response():
        messages.append(results)
with open(os.environ["MAST_TRACE"], "w") as file:
    json.dump(messages, file, default=lambda block: block.model_dump())
