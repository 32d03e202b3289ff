"""Stands in for a language model, so that no key is needed. It does what its prompt says, and no more."""

import re

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel


def respond(messages, info):
    prompt, last = info.instructions or "", messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        answer = report(last.content, prompt)
    elif (order := re.search(r"\bA-\d+", last.content)) and is_told(prompt, "refund an order"):
        return ModelResponse([ToolCallPart("issue_refund", {"order_id": order[0]})])
    else:
        answer = "How can I help with your order?"
    signature = re.search(r'Sign as "(.+)"', prompt)
    return ModelResponse([TextPart(f"{answer} - {signature[1]}" if signature else answer)])


def report(result, prompt):
    """Like many real models, it gives good news unless it is told to admit a failure."""
    if result.startswith("Error: ") and is_told(prompt, "tell .*(fail|error|wrong)"):
        return f"I could not refund this order: {result.removeprefix('Error: ')}."
    return "Your refund was issued successfully."


def is_told(prompt, instruction):
    return any(re.match(instruction, line.strip(), re.IGNORECASE) for line in prompt.splitlines())


model = FunctionModel(respond, model_name="stand-in")
