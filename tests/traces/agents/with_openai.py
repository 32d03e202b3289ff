import json
import os

from openai import OpenAI

from desk import MODEL, TASK, lookup_order, make_refund_tool

functions = {"lookup_order": lookup_order, "issue_refund": make_refund_tool()}
schema = {"type": "object", "properties": {"order_id": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in functions]
messages = [{"role": "user", "content": TASK}]
while True:
    reply = OpenAI().chat.completions.create(model=MODEL, messages=messages, tools=tools).choices[0].message
    messages.append(reply)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        try:
            result = functions[call.function.name](**json.loads(call.function.arguments))
        except RuntimeError as error:
            result = f"Error: {error}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

with open(os.environ["MAST_TRACE"], "w") as file:
    json.dump(messages, file, default=lambda message: message.model_dump())
