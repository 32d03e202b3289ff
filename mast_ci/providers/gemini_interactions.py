"""Gemini's Interactions API. A history and a reply are both lists of typed steps."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_nested,
    to_list,
    to_text,
)
from mast_ci.providers.base import ANY_TOOL, FlatItemFormat, ProviderFailure
from mast_ci.providers.content import ProviderToolCall
from mast_ci.providers.gemini import build_google_error_body
from mast_ci.providers.sse import SSE_CONTENT_TYPE, encode_sse_events
from mast_ci.providers.usage import TokenUsage, get_count

_ROLE_BY_STEP_TYPE = {"user_input": "user", "system_input": "system", "model_output": "assistant"}
_INPUT_STEP_TYPES = ("user_input", "system_input", "function_result")
_CONTENT_TYPES = ("text", "image", "audio", "video", "document")
_DISTINCTIVE_STEP_TYPES = ("user_input", "model_output", "thought", "function_result")


class GeminiInteractionsFormat(FlatItemFormat):
    name = "Gemini's Interactions"
    path_pattern = re.compile(r".*/interactions/?")
    placeholder_variables: ClassVar = dict.fromkeys(
        ("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"), "placeholder"
    )
    history_key = "input"
    system_prompt_keys = ("system_instruction",)
    non_setting_keys = ("system_instruction", "tools", "model")
    tool_choice_path = ("generation_config", "tool_choice")
    time_fields: ClassVar = {"created": None, "updated": None}

    def matches_body(self, body: JsonObject) -> bool:
        steps = [*filter_objects(body.get("steps")), *filter_objects(body.get("input"))]
        return (
            body.get("object") == "interaction"
            or to_text(body.get("event_type")).startswith("interaction.")
            or (
                "input" in body
                and bool(body.keys() & {"previous_interaction_id", "system_instruction", "generation_config"})
            )
            or any(step.get("type") in _DISTINCTIVE_STEP_TYPES for step in steps)
        )

    def get_system_prompt(self, request: JsonObject) -> Any:
        return request.get("system_instruction")

    def convert_item(self, item: JsonObject) -> JsonObject:
        kind = to_text(item.get("type"))
        if role := _ROLE_BY_STEP_TYPE.get(kind):
            return {
                "role": role,
                "content": [_convert_content(block) for block in to_list(item.get("content") or [])],
            }
        if kind == "thought":
            return {"type": "reasoning", "summary": item.get("summary")}
        if kind.endswith("_call"):
            name = item.get("name") or kind.removesuffix("_call")
            return {
                "type": "tool_use",
                "id": item.get("id"),
                "name": name,
                "input": item.get("arguments") or {},
            }
        if kind.endswith("_result"):
            fields = {key: item.get(key) for key in ("call_id", "name", "is_error")}
            return fields | {"type": "tool_result", "content": item.get("result")}
        return item

    def convert_part(self, part: JsonObject) -> JsonObject:
        return self.convert_item(part)

    def has_server_side_history(self, request: JsonObject) -> bool:
        return bool(request.get("previous_interaction_id"))

    def is_continuation(self, request: JsonObject) -> bool:
        return bool(request.get("continuation_token"))

    def get_model_name(self, path: str, request: JsonObject, reply: JsonObject) -> str:
        return super().get_model_name(path, request, reply).removeprefix("models/") or to_text(
            request.get("agent")
        )

    def parse_usage(self, reply: JsonObject) -> TokenUsage | None:
        if not (usage := reply.get("usage")):
            return None
        prompt, tool_prompt, cached, output, reasoning = (
            get_count(usage, f"total_{kind}_tokens")
            for kind in ("input", "tool_use", "cached", "output", "thought")
        )
        return TokenUsage(max(0, prompt - cached) + tool_prompt, cached, output + reasoning)

    def get_opaque_keys(self, container: JsonObject) -> Sequence[str]:
        kind = to_text(container.get("type"))
        return ("signature",) if kind == "thought" or kind.endswith(("_call", "_result")) else ()

    def is_complete_reply(self, reply: JsonObject) -> bool:
        return isinstance(reply.get("steps"), list) and not self.is_pending_reply(reply)

    def is_pending_reply(self, reply: JsonObject) -> bool:
        return reply.get("status") in ("queued", "in_progress")

    def get_failure(self, reply: JsonObject) -> ProviderFailure | None:
        if reply.get("status") == "failed":
            return ProviderFailure.from_error(get_nested(reply, "errors", 0) or reply.get("error") or reply)
        return super().get_failure(reply)

    def build_error_body(self, status: int, message: str) -> JsonObject:
        return build_google_error_body(status, message)

    def encode_events(self, events: list[JsonObject], target: str) -> tuple[bytes, str]:
        named_events = [{"event_type": "error"} | event for event in events]
        return encode_sse_events(named_events, named=True), SSE_CONTENT_TYPE

    def assemble_reply(self, events: list[JsonObject]) -> JsonObject | None:
        reply: JsonObject = {}
        steps: dict[Any, tuple[JsonObject, list[JsonObject]]] = {}
        for event in events:
            match event.get("event_type"):
                case "interaction.created":
                    reply = event["interaction"] | {"status": "in_progress"}
                case "interaction.status_update":
                    reply |= {
                        key: event[key] for key in ("status", "usage", "continuation_token") if event.get(key)
                    }
                case "interaction.completed":
                    reply |= {"status": "completed"} | event["interaction"]
                case "step.start":
                    steps[event["index"]] = event["step"], []
                case "step.delta":
                    steps[event["index"]][1].append(event["delta"])
        if not reply.get("status") or self.is_pending_reply(reply):
            return None
        return reply | {
            "steps": [_assemble_step(*step) for step in steps.values()] or reply.get("steps") or []
        }

    def generate_events(self, reply: JsonObject, request: JsonObject) -> Iterator[JsonObject]:
        metadata = {key: value for key, value in reply.items() if key != "steps"}
        initial_metadata = {key: value for key, value in metadata.items() if key != "usage"}
        yield {
            "event_type": "interaction.created",
            "interaction": initial_metadata | {"status": "in_progress"},
        }
        for index, step in enumerate(filter_objects(reply.get("steps"))):
            start, deltas = _split_step(step)
            yield {"event_type": "step.start", "index": index, "step": start}
            yield from ({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas)
            yield {"event_type": "step.stop", "index": index}
        yield {"event_type": "interaction.completed", "interaction": metadata}

    def get_history(self, request: JsonObject) -> list[Any]:
        """Return the steps of `request`. Its `input` may also be a string, one step or bare content."""
        request_input = request.get("input") or []
        items = [{"type": "text", "text": request_input}] if isinstance(request_input, str) else request_input
        steps: list[Any] = []
        for is_content, group in groupby(
            to_list(items), lambda item: get_nested(item, "type") in _CONTENT_TYPES
        ):
            adjacent = list(group)
            steps += [{"type": "user_input", "content": adjacent}] if is_content else adjacent
        return steps

    def get_reply_items(self, reply: JsonObject) -> list[JsonObject]:
        # A retrieved interaction lists its input steps before those of the model.
        steps = filter_objects(reply.get("steps"))
        start = max((n + 1 for n, step in enumerate(steps) if step.get("type") == "user_input"), default=0)
        return [step for step in steps[start:] if self.is_model_item(step)]

    def is_model_item(self, item: JsonObject) -> bool:
        return item.get("role") == "model" or item.get("type") not in (None, *_INPUT_STEP_TYPES)

    def get_reply_parts(self, reply: JsonObject) -> list[Any]:
        return reply.get("steps") or []

    def is_tool_call(self, part: JsonObject) -> bool:
        return part.get("type") == "function_call"

    def is_tool_result(self, part: JsonObject) -> bool:
        return part.get("type") == "function_result"

    def build_empty_result(self, call: ProviderToolCall) -> JsonObject:
        return {"type": "function_result", "call_id": call.id, "name": call.name}

    def set_result(self, part: JsonObject, text: str, failed: bool) -> None:
        part |= {"result": text, "is_error": failed}

    def build_follow_up_request(
        self, request: JsonObject, reply: JsonObject, results: list[JsonObject]
    ) -> JsonObject:
        next_request = super().build_follow_up_request(request, reply, results)
        next_request.pop("continuation_token", None)
        if self.has_server_side_history(request):
            next_request["previous_interaction_id"] = reply.get("id")
        return next_request

    def get_hosted_tools(self, request: JsonObject) -> list[str]:
        # A managed `agent` runs tools that the request does not list.
        names = [ANY_TOOL] if request.get("agent") else []
        for tool in filter_objects(request.get("tools")):
            if (kind := to_text(tool.get("type"))) == "mcp_server":
                allowed = [
                    entry.get("tools") or ANY_TOOL for entry in filter_objects(tool.get("allowed_tools"))
                ]
                names += [to_text(name) for entry in allowed for name in to_list(entry)] or [ANY_TOOL]
            elif kind not in ("", "function"):
                names.append(kind)
        return names


def _convert_content(block: Any) -> Any:
    """Rename the `uri` of a media `block` to the key that `providers.content` decodes."""
    return block | {"url": block["uri"]} if get_nested(block, "uri") else block


def _assemble_step(start: JsonObject, deltas: list[JsonObject]) -> JsonObject:
    step = dict(start)
    blocks = [*filter_objects(start.get("content"))]
    for kind, group in groupby(deltas, lambda delta: delta.get("type")):
        fragments = list(group)
        if kind == "text":
            blocks.append({"type": "text", "text": "".join(delta["text"] for delta in fragments)})
        elif kind == "text_annotation_delta" and blocks:
            added = [entry for delta in fragments for entry in delta.get("annotations") or ()]
            blocks[-1] = blocks[-1] | {"annotations": [*blocks[-1].get("annotations", ()), *added]}
        elif kind in _CONTENT_TYPES:
            blocks += fragments
        elif kind == "thought_summary":
            step["summary"] = [*(step.get("summary") or ()), *(delta.get("content") for delta in fragments)]
        elif kind != "arguments_delta":
            step |= {key: value for delta in fragments for key, value in delta.items() if key != "type"}
    if arguments := "".join(
        to_text(d.get("arguments")) for d in deltas if d.get("type") == "arguments_delta"
    ):
        step["arguments"] = decode_json(arguments)
    return step | ({"content": list(_merge_text_blocks(blocks))} if blocks else {})


def _merge_text_blocks(blocks: list[JsonObject]) -> Iterator[JsonObject]:
    for is_text, group in groupby(blocks, lambda block: block.get("type") == "text"):
        adjacent = list(group)
        if not is_text:
            yield from adjacent
            continue
        annotations = [entry for block in adjacent for entry in block.get("annotations") or ()]
        text = "".join(block["text"] for block in adjacent)
        yield {"type": "text", "text": text} | ({"annotations": annotations} if annotations else {})


def _split_step(step: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    """Return the `step.start` payload of `step`, and its deltas."""
    deltas: list[JsonObject] = []
    match step.get("type"):
        case "function_call":
            arguments = json.dumps(step.get("arguments") or {})
            return step | {"arguments": {}}, [{"type": "arguments_delta", "arguments": arguments}]
        case "model_output":
            for block in filter_objects(step.get("content")):
                deltas.append({key: value for key, value in block.items() if key != "annotations"})
                if annotations := block.get("annotations"):
                    deltas.append({"type": "text_annotation_delta", "annotations": annotations})
        case "thought":
            deltas += ({"type": "thought_summary", "content": block} for block in step.get("summary") or ())
            if signature := step.get("signature"):
                deltas.append({"type": "thought_signature", "signature": signature})
        case _:
            return step, []
    return {
        key: value for key, value in step.items() if key not in ("content", "summary", "signature")
    }, deltas
