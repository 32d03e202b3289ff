"""Reader for OpenAI chat messages and Responses API items, as a list or inside an envelope."""

from typing import Any

from mast_ci.json_values import JsonObject, get_nested
from mast_ci.providers.registry import OPENAI_CHAT
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import build_trace
from mast_ci.traces.messages import parse_messages
from mast_ci.traces.model import Trace

_INITIAL_ROLES = ("system", "developer", "user")


def matches(data: Any) -> bool:
    return any(isinstance(item, dict) and ("role" in item or "call_id" in item) for item in _get_items(data))


def read(data: Any) -> list[Trace]:
    messages = _get_items(data)
    # A stored completion has the reply beside the messages that were sent.
    reply = OPENAI_CHAT.get_reply_message(data) or OPENAI_CHAT.get_reply_message(get_nested(data, "response"))
    if isinstance(reply, dict) and not _is_same_message(reply, messages[-1]):
        messages = [*messages, {"role": "assistant"} | reply]
    trace = apply_envelope_metadata(build_trace(parse_messages(messages)), data)
    if get_nested(data, "has_more"):
        trace.gaps.append("The file contains only one page of the conversation's items.")
    return [trace]


def _get_items(data: Any) -> list[Any]:
    if get_nested(data, "object") != "list":
        return get_messages(data)
    # The API lists the newest item first, unless it is asked not to.
    items = get_messages(data.get("data"))
    is_reversed = (
        items
        and get_nested(items[-1], "role") in _INITIAL_ROLES
        and get_nested(items[0], "role") not in _INITIAL_ROLES
    )
    return items[::-1] if is_reversed else items


def _is_same_message(reply: JsonObject, last_message: Any) -> bool:
    return all(
        (reply.get(key) or None) == (get_nested(last_message, key) or None)
        for key in ("content", "tool_calls")
    )
