"""Reader for Vercel AI SDK model messages and UI messages. A UI message stores a result with its call."""

from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_first, get_nested, to_text
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import build_trace
from mast_ci.traces.messages import parse_messages
from mast_ci.traces.model import Trace

_DISPLAY_ONLY_TYPES = ("step-start", "source", "data-", "tool-approval-")
_FAILED_STATES = ("output-error", "output-denied")


def matches(data: Any) -> bool:
    for message in filter_objects(get_messages(data)):
        parts = message.get("parts") or message.get("content")
        if "toolInvocations" in message or (
            type(parts) is list and "role" in message and any(map(_is_ai_sdk_part, filter_objects(parts)))
        ):
            return True
    return False


def read(data: Any) -> list[Trace]:
    return [
        apply_envelope_metadata(build_trace(parse_messages(map(_to_model_message, get_messages(data)))), data)
    ]


def _is_ai_sdk_part(part: JsonObject) -> bool:
    return (
        "toolCallId" in part
        or "toolInvocation" in part
        or to_text(part.get("type")).startswith(_DISPLAY_ONLY_TYPES)
    )


def _to_model_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    # Version 4 repeats its parts under `content` and `toolInvocations`, and earlier ones have only those.
    parts = message.get("parts") or message.get("content") or []
    if not isinstance(parts, list):
        parts = [{"type": "text", "text": to_text(parts)}]
    if not message.get("parts"):
        parts = [
            *(
                {"toolInvocation": invocation}
                for invocation in filter_objects(message.get("toolInvocations"))
            ),
            *parts,
        ]
    other_fields = {
        key: value for key, value in message.items() if key not in ("parts", "toolInvocations", "reasoning")
    }
    return other_fields | {"content": [block for part in parts for block in _convert_part(part)] or ""}


def _convert_part(part: Any) -> list[Any]:
    kind = to_text(get_nested(part, "type"))
    if kind.startswith(_DISPLAY_ONLY_TYPES):
        return []
    if isinstance(get_nested(part, "toolInvocation"), dict):
        return _split_tool_part(part["toolInvocation"], None)
    if kind == "dynamic-tool":
        return _split_tool_part(part, None)
    if kind.startswith("tool-") and (
        "state" in part or kind not in ("tool-call", "tool-result", "tool-error")
    ):
        return _split_tool_part(part, kind.removeprefix("tool-"))
    return [part]


def _split_tool_part(part: JsonObject, name: str | None) -> list[JsonObject]:
    identifiers = {"toolCallId": part.get("toolCallId"), "toolName": name or part.get("toolName")}
    call = identifiers | {"type": "tool-call", "input": get_first(part, "input", "args", "rawInput")}
    failed = part.get("state") in _FAILED_STATES or bool(part.get("errorText"))
    result = (
        get_first(part, "errorText", "output", "result")
        if not failed
        else part.get("errorText") or get_nested(part, "approval", "reason")
    )
    if result is None and not failed and part.get("state") not in ("output-available", "result"):
        return [call]
    other_fields = {key: value for key, value in part.items() if key not in ("input", "args", "state")}
    return [call, other_fields | identifiers | {"type": "tool-result", "output": result, "isError": failed}]
