"""Mark a request's system prompt for the provider's prompt cache, where the provider requires that."""

import re

from mast_ci.llm.request import JsonObject

_GPT_VERSION_PATTERN = re.compile(r"gpt-(\d)(?:\.(\d+))?(?!\d)")
_FIRST_BREAKPOINT_VERSION = (5, 6)
"""Earlier GPT models cache any shared prefix, and reject the breakpoint."""


def mark_cached_prefix(body: JsonObject, *, is_deployment: bool = False) -> JsonObject:
    """Return the chat completion `body` with a cache breakpoint after its system prompt, or `body` itself.

    `is_deployment` means that `body["model"]` is an Azure deployment, whose name may not identify the model.
    """
    model, (system_message, *other_messages) = body["model"].lower(), body["messages"]
    version = _GPT_VERSION_PATTERN.search(model)
    options: JsonObject = {}
    if model.startswith("anthropic/"):
        marker = {"cache_control": {"type": "ephemeral"}}
    elif (int(version[1]), int(version[2] or 0)) >= _FIRST_BREAKPOINT_VERSION if version else is_deployment:
        # The implicit breakpoint would bill each whole trace as a cache write.
        marker = {"prompt_cache_breakpoint": {"mode": "explicit"}}
        options = {"prompt_cache_options": {"mode": "explicit"}}
    else:
        return body
    content = [{"type": "text", "text": system_message["content"], **marker}]
    return body | options | {"messages": [system_message | {"content": content}, *other_messages]}
