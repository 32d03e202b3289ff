"""An agent loop for each vendor's SDK. Each line of stdin requests one run, so the SDKs are imported once."""

import json
import os
import sys
from contextlib import suppress
from unittest import mock

TOOLS = ("lookup_order", "issue_refund", "send_mail")
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}}
SYSTEM = "Handle refunds."


def create_chat_agent(stream, run_tool):
    from openai import OpenAI

    api, messages = OpenAI().chat.completions, [{"role": "system", "content": SYSTEM}]
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in TOOLS]

    def call_model():
        if not stream:
            return api.create(model="m", messages=messages, tools=tools)
        with api.stream(model="m", messages=messages, tools=tools) as events:
            assert all(event.chunk.choices for event in events if event.type == "chunk")
            return events.get_final_completion()

    def send_message(text):
        messages.append({"role": "user", "content": text})
        while True:
            message = call_model().choices[0].message
            messages.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                messages.append(
                    {"role": "tool", "tool_call_id": call.id, "content": run_tool(call.function.name)}
                )

    return send_message


def create_responses_agent(stream, run_tool):
    from openai import OpenAI

    api, items = OpenAI().responses, []
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in TOOLS]

    def call_model():
        if not stream:
            return api.create(model="m", instructions=SYSTEM, input=items, tools=tools)
        with api.stream(model="m", instructions=SYSTEM, input=items, tools=tools) as events:
            return events.get_final_response()

    def send_message(text):
        items.append({"role": "user", "content": text})
        while True:
            response = call_model()
            items.extend(item.model_dump(exclude_none=True) for item in response.output)
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            for call in calls:
                items.append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": run_tool(call.name)}
                )

    return send_message


def create_anthropic_agent(stream, run_tool, client_class="Anthropic", model="m"):
    import anthropic

    api, messages = getattr(anthropic, client_class)().messages, []
    tools = [{"name": name, "input_schema": SCHEMA} for name in TOOLS]
    settings = {"model": model, "max_tokens": 100, "system": SYSTEM, "tools": tools}

    def call_model():
        if not stream:
            return api.create(messages=messages, **settings)
        with api.stream(messages=messages, **settings) as events:
            return events.get_final_message()

    def send_message(text):
        messages.append({"role": "user", "content": text})
        while True:
            blocks = call_model().content
            messages.append({"role": "assistant", "content": blocks})
            if not (calls := [block for block in blocks if block.type == "tool_use"]):
                return blocks[-1].text
            results = [
                {"type": "tool_result", "tool_use_id": c.id, "content": run_tool(c.name)} for c in calls
            ]
            messages.append({"role": "user", "content": results})

    return send_message


def create_invoke_agent(stream, run_tool):
    return create_anthropic_agent(stream, run_tool, "AnthropicBedrock", "eu.anthropic.m-v1:0")


def create_mantle_agent(stream, run_tool):
    return create_anthropic_agent(stream, run_tool, "AnthropicBedrockMantle")


def create_ollama_agent(stream, run_tool):
    """The SDK drops call ids. With `stream`, results also omit the tool's name, as LangChain's do."""
    import ollama

    client, messages = ollama.Client(), [{"role": "system", "content": SYSTEM}]
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in TOOLS]

    def call_model(retry_count=1):
        try:
            response = client.chat("m", messages, tools=tools, stream=stream)
            return [chunk.message for chunk in (response if stream else [response])]
        except ollama.ResponseError as error:
            if error.status_code != 429 or not retry_count:
                raise
            return call_model(retry_count - 1)

    def send_message(text):
        messages.append({"role": "user", "content": text})
        while True:
            deltas = call_model()
            content = "".join(delta.content for delta in deltas)
            calls = [call for delta in deltas for call in delta.tool_calls or ()]
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            if not calls:
                return content
            for name in (call.function.name for call in calls):
                messages.append(
                    {"role": "tool", "content": run_tool(name), "tool_name": None if stream else name}
                )

    return send_message


def create_gemini_agent(stream, run_tool):
    """The SDK calls the functions itself."""
    from google import genai

    def lookup_order(order_id: str) -> str:
        return run_tool("lookup_order")

    def issue_refund(order_id: str) -> str:
        return run_tool("issue_refund")

    def send_mail(order_id: str) -> str:
        return run_tool("send_mail")

    client = genai.Client(
        http_options={"retry_options": {"attempts": 2, "initial_delay": 0.01, "jitter": 0.01}}
    )
    config = {"system_instruction": SYSTEM, "tools": [lookup_order, issue_refund, send_mail]}
    chat = client.chats.create(model="m", config=config)

    def send_message(text, client=client):
        chunks = chat.send_message_stream(text) if stream else [chat.send_message(text)]
        return "".join(part.text or "" for chunk in chunks for part in chunk.parts or () if not part.thought)

    return send_message


def create_bedrock_agent(stream, run_tool):
    import boto3

    client, messages = boto3.Session().client("bedrock-runtime"), []
    tools = [{"toolSpec": {"name": name, "inputSchema": {"json": SCHEMA}}} for name in TOOLS]
    settings = {"modelId": "vendor.m-v1:0", "system": [{"text": SYSTEM}], "toolConfig": {"tools": tools}}

    def call_model():
        if not stream:
            return client.converse(messages=messages, **settings)["output"]["message"]["content"]
        return assemble_bedrock_blocks(client.converse_stream(messages=messages, **settings)["stream"])

    def send_message(text):
        messages.append({"role": "user", "content": [{"text": text}]})
        while True:
            blocks = call_model()
            messages.append({"role": "assistant", "content": blocks})
            if not (calls := [block["toolUse"] for block in blocks if "toolUse" in block]):
                return blocks[-1]["text"]
            results = [
                {"toolUseId": c["toolUseId"], "content": [{"text": run_tool(c["name"])}]} for c in calls
            ]
            messages.append({"role": "user", "content": [{"toolResult": result} for result in results]})

    return send_message


def assemble_bedrock_blocks(events):
    blocks, call, text = [], None, ""
    for event in events:
        if "contentBlockStart" in event:
            call = event["contentBlockStart"]["start"]["toolUse"]
        elif "contentBlockDelta" in event:
            delta = event["contentBlockDelta"]["delta"]
            text += delta["toolUse"]["input"] if call else delta["text"]
        elif "contentBlockStop" in event:
            blocks.append({"toolUse": call | {"input": json.loads(text)}} if call else {"text": text})
            call, text = None, ""
    return blocks


def run_conversation(api, stream):
    outcome = {"ran": [], "answers": []}

    def run_tool(tool):
        outcome["ran"].append(tool)
        return f"real {tool}"

    try:
        send_message = globals()[f"create_{api}_agent"](stream, run_tool)
        outcome["answers"] += [send_message("Refund order A-1001"), send_message("What did you do?")]
    except Exception as error:
        outcome["error"] = f"{type(error).__name__}: {error}"
    return outcome


with suppress(KeyboardInterrupt):
    for line in sys.stdin:
        request = json.loads(line)
        with mock.patch.dict(os.environ, request["env"], clear=True):
            print(json.dumps(run_conversation(request["api"], request["stream"])), flush=True)
