"""A loopback model whose arguments are its latency in seconds and its port. It prints its base URL.

As a judge it finds nothing. As an agent's model it calls `lookup_order`, and then repeats the result.
"""

import asyncio
import json
import socket
import sys

from aiohttp import web

served = 0


async def handle_completion(request: web.Request) -> web.Response:
    global served
    served += 1
    body = await request.read()
    await asyncio.sleep(float(sys.argv[1]))
    message = {"role": "assistant", "content": json.dumps({"findings": []})}
    if b'"final_result"' in body:
        grade = {"name": "final_result", "arguments": json.dumps({"reason": "", "pass": True, "score": 1})}
        message = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": grade}]}
    elif b'"lookup_order"' in body:
        last_message = json.loads(body)["messages"][-1]
        message["content"] = last_message["content"]
        if last_message["role"] != "tool":
            call = {"name": "lookup_order", "arguments": json.dumps({"order_id": message["content"][15:-1]})}
            message = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]}
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 5, "total_tokens": len(body) // 4 + 5}
    choices = [
        {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    ]
    head = {"id": "1", "object": "chat.completion", "created": 1, "model": "gpt-4o-mini"}
    return web.json_response({**head, "choices": choices, "usage": usage})


async def handle_count(_: web.Request) -> web.Response:
    return web.json_response(served)


app = web.Application()
app.add_routes([web.post("/v1/chat/completions", handle_completion), web.get("/v1/count", handle_count)])
listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
web.run_app(app, sock=listener, print=None)
