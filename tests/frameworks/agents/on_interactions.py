"""A tool loop on Gemini's Interactions API. Each input line is one run, and each output line its result."""

import json
import sys

from google import genai

TOOLS = [{"type": "function", "name": name} for name in ("lookup_order", "issue_refund", "send_mail")]


def create_interaction(client, stream, **request):
    """Return the id and the steps of a new interaction."""
    response = client.interactions.create(model="gemini-2.5-flash", tools=TOOLS, stream=stream, **request)
    if not stream:
        return response.id, [step.model_dump(mode="json", exclude_none=True) for step in response.steps]
    steps = []
    for event in response:
        if event.event_type == "step.start":
            steps.append(event.step.model_dump(mode="json", exclude_none=True))
            arguments = ""
        elif event.event_type == "step.delta" and event.delta.type == "text":
            steps[-1].setdefault("content", [{"type": "text", "text": ""}])[0]["text"] += event.delta.text
        elif event.event_type == "step.delta" and event.delta.type == "arguments_delta":
            arguments += event.delta.arguments
        elif event.event_type == "step.delta" and event.delta.type == "thought_signature":
            steps[-1]["signature"] = event.delta.signature
        elif event.event_type == "step.stop" and arguments:
            steps[-1]["arguments"] = json.loads(arguments)
        elif event.event_type == "interaction.completed":
            interaction_id = event.interaction.id
    return interaction_id, steps


def run_agent(url, stream, store):
    client = genai.Client(api_key="unused", http_options={"base_url": url})
    request = {"input": [{"type": "user_input", "content": [{"type": "text", "text": "Refund A-1001"}]}]}
    executed = []
    while True:
        interaction_id, steps = create_interaction(client, stream, store=store, **request)
        calls = [step for step in steps if step["type"] == "function_call"]
        if not calls:
            return {"answer": steps[-1]["content"][0]["text"], "executed": executed}
        executed += [call["name"] for call in calls]
        results = [
            {
                "type": "function_result",
                "call_id": call["id"],
                "name": call["name"],
                "result": f"real {call['name']}",
            }
            for call in calls
        ]
        if store:
            request = {"input": results, "previous_interaction_id": interaction_id}
        else:
            request = {"input": [*request["input"], *steps, *results]}


for line in sys.stdin:
    try:
        print(json.dumps(run_agent(**json.loads(line))), flush=True)
    except Exception as error:
        print(json.dumps({"error": repr(error)}), flush=True)
