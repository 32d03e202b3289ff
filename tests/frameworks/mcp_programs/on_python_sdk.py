import asyncio
import json
import os
import sys
from urllib.request import urlopen

from mcp import Client, MCPError, StdioServerParameters, types
from support import get_server_entry, log_event


async def answer_elicitation(context, params):
    return types.ElicitResult(action="accept", content={"answer": "confirmed"})


async def answer_sampling(context, params):
    return types.CreateMessageResult(
        role="assistant", model="m", content=types.TextContent(type="text", text="sampled")
    )


async def log_progress(progress, total, message):
    log_event("progress", f"{progress:g}/{total:g}")


async def call_tool(client, name, arguments):
    log_event("approved", name)
    try:
        result = await client.call_tool(name, json.loads(arguments), progress_callback=log_progress)
    except MCPError as error:
        log_event("handled", name)
        return str(error)
    if result.is_error:
        log_event("handled", name)
    return result.content[0].text


async def main():
    entry, messages = get_server_entry(), [{"role": "user", "content": sys.stdin.read()}]
    async with Client(
        entry.get("url") or StdioServerParameters(**entry),
        mode=os.environ["MODE"],
        elicitation_callback=answer_elicitation,
        sampling_callback=answer_sampling,
    ) as client:
        log_event("version", client.protocol_version)
        tools = [
            {"type": "function", "function": {"name": tool.name, "parameters": tool.input_schema}}
            for tool in (await client.list_tools()).tools
        ]
        while True:
            body = json.dumps({"model": "m", "messages": messages, "tools": tools}).encode()
            reply = json.load(urlopen(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body))
            messages.append(message := reply["choices"][0]["message"])
            if not message.get("tool_calls"):
                return print(message["content"])
            for call in message["tool_calls"]:
                content = await call_tool(client, **call["function"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})


asyncio.run(main())
