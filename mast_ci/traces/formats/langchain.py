"""Reader for LangChain and LangGraph messages from `model_dump`, `dumpd` or `messages_to_dict`."""

from typing import Any

from mast_ci.json_values import get_nested
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import build_trace
from mast_ci.traces.framework_messages import convert_langchain_message, is_langchain_message
from mast_ci.traces.messages import parse_messages
from mast_ci.traces.model import Trace


def matches(data: Any) -> bool:
    return any(map(is_langchain_message, get_messages(data)[:8]))


def read(data: Any) -> list[Trace]:
    messages = [convert_langchain_message(message) for message in get_messages(data)]
    trace = build_trace(parse_messages(messages))
    trace.tokens = (
        sum(get_total_tokens(get_nested(message, "usage_metadata")) for message in messages) or None
    )
    return [apply_envelope_metadata(trace, data)]
