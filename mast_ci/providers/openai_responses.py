"""OpenAI's Responses API."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from mast_ci.json_values import JsonObject, filter_objects, get_first, get_nested, to_optional_text, to_text
from mast_ci.providers.base import FlatItemFormat, ProviderFailure
from mast_ci.providers.content import ProviderToolCall
from mast_ci.providers.usage import TokenUsage, parse_openai_usage

_CALL_TYPES = ("function_call", "custom_tool_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
_TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


class OpenAIResponsesFormat(FlatItemFormat):
    name = "Responses"
    path_pattern = re.compile(r".*/responses/?")
    history_key = "input"
    system_prompt_keys = ("instructions",)
    echoed_fields: ClassVar = {"instructions": None, "tools": []}
    time_fields: ClassVar = {"created_at": 0, "completed_at": 0}

    def matches_body(self, body: JsonObject) -> bool:
        has_responses_keys = (
            "input" in body or "output" in body or to_text(body.get("type")).startswith("response.")
        )
        return has_responses_keys and "messages" not in body and "choices" not in body

    def get_system_prompt(self, request: JsonObject) -> Any:
        return request.get("instructions")

    def has_server_side_history(self, request: JsonObject) -> bool:
        return bool(get_first(request, "previous_response_id", "conversation"))

    def get_referenced_id(self, item: Any) -> str | None:
        return to_optional_text(item.get("id")) if get_nested(item, "type") == "item_reference" else None

    def parse_usage(self, reply: JsonObject) -> TokenUsage | None:
        return parse_openai_usage(reply.get("usage"))

    def is_complete_reply(self, reply: JsonObject) -> bool:
        return isinstance(reply.get("output"), list) and not self.is_pending_reply(reply)

    def is_pending_reply(self, reply: JsonObject) -> bool:
        return reply.get("status") in ("queued", "in_progress")

    def get_failure(self, reply: JsonObject) -> ProviderFailure | None:
        is_failed = reply.get("status") == "failed" or reply.get("type") == "error"
        return super().get_failure(reply) or (ProviderFailure.from_error(reply) if is_failed else None)

    def write_stream(self, reply: JsonObject, target: str, request: JsonObject) -> tuple[bytes, str]:
        events = self.generate_events(reply, request) if self.is_complete_reply(reply) else [reply]
        return self.encode_events([event | {"sequence_number": n} for n, event in enumerate(events)], target)

    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None:
        terminal_events = [event for event in events if event.get("type") in _TERMINAL_EVENT_TYPES]
        if not terminal_events:
            return None
        items = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        reply: JsonObject = terminal_events[-1]["response"]
        status = terminal_events[-1]["type"].removeprefix("response.")
        final_status = {"status": status} if status == "failed" or self.is_pending_reply(reply) else {}
        return reply | {"output": reply.get("output") or items} | final_status

    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]:
        initial_response: JsonObject = reply | {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
        }
        yield {"type": "response.created", "response": initial_response}
        yield {"type": "response.in_progress", "response": initial_response}
        for index, item in enumerate(filter_objects(reply["output"])):
            empty_fields = {"content": [], "arguments": "", "summary": []}
            empty = item | {key: empty_fields[key] for key in empty_fields if item.get(key)}
            yield {"type": "response.output_item.added", "output_index": index, "item": empty}
            for event in _generate_item_events(item):
                index_fields = {"item_id": item.get("id"), "output_index": index}
                yield event | {"type": f"response.{event['type']}"} | index_fields
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        final_type = f"response.{reply.get('status')}"
        yield {
            "type": final_type if final_type in _TERMINAL_EVENT_TYPES else _TERMINAL_EVENT_TYPES[0],
            "response": reply,
        }

    def get_history(self, request: JsonObject) -> list[Any]:
        request_input = request.get("input")
        return (
            [{"role": "user", "content": request_input}]
            if isinstance(request_input, str)
            else super().get_history(request)
        )

    def get_reply_items(self, reply: JsonObject) -> list[JsonObject]:
        items = filter_objects(reply.get("output"))
        if reply.get("store") is not False:
            return items
        # With `store: false`, the provider cannot resolve item ids.
        usable_items = [
            item for item in items if item.get("type") != "reasoning" or item.get("encrypted_content")
        ]
        return (
            usable_items
            if usable_items == items
            else [{k: v for k, v in item.items() if k != "id"} for item in usable_items]
        )

    def is_model_item(self, item: JsonObject) -> bool:
        kind = to_text(item.get("type"))
        return (
            super().is_model_item(item) or kind in ("reasoning", "item_reference") or kind.endswith("_call")
        )

    def get_reply_parts(self, reply: JsonObject) -> list[Any]:
        return reply.get("output") or []

    def get_tool_calls(self, reply: JsonObject) -> list[ProviderToolCall]:
        return [call for call in map(self.parse_tool_call, filter_objects(reply.get("output"))) if call]

    def is_tool_call(self, part: JsonObject) -> bool:
        return part.get("type") in _CALL_TYPES

    def is_tool_result(self, part: JsonObject) -> bool:
        return part.get("type") in _RESULT_TYPES

    def build_empty_result(self, call: ProviderToolCall) -> JsonObject:
        return {"type": f"{call.part['type']}_output", "call_id": call.id} | (
            {"caller": caller} if (caller := call.part.get("caller")) else {}
        )

    def set_result(self, part: JsonObject, text: str, failed: bool) -> None:
        part["output"] = text

    def build_follow_up_request(
        self, request: JsonObject, reply: JsonObject, results: list[JsonObject]
    ) -> JsonObject:
        link = {"previous_response_id": reply.get("id")} if request.get("previous_response_id") else {}
        return super().build_follow_up_request(request, reply, results) | link


def _generate_item_events(item: JsonObject) -> Iterator[JsonObject]:
    if item.get("type") == "function_call":
        arguments = item.get("arguments", "")
        yield {"type": "function_call_arguments.delta", "delta": arguments}
        yield {"type": "function_call_arguments.done", "name": item.get("name"), "arguments": arguments}
    for index, part in enumerate(filter_objects(item.get("summary"))):
        yield from _generate_text_events(
            part, "reasoning_summary_part", "reasoning_summary_text", {"summary_index": index}
        )
    for index, part in enumerate(filter_objects(item.get("content"))):
        yield from _generate_text_events(
            part, "content_part", part["type"], {"content_index": index, "logprobs": []}
        )


def _generate_text_events(
    part: JsonObject, part_event_type: str, kind: str, index_fields: JsonObject
) -> Iterator[JsonObject]:
    key = "refusal" if kind == "refusal" else "text"
    yield index_fields | {"type": f"{part_event_type}.added", "part": part | {key: ""}}
    yield index_fields | {"type": f"{kind}.delta", "delta": part.get(key, "")}
    yield index_fields | {"type": f"{kind}.done", key: part.get(key, "")}
    yield index_fields | {"type": f"{part_event_type}.done", "part": part}
