"""Anthropic's Messages through Amazon Bedrock's InvokeModel, as `AnthropicBedrock` sends them."""

import json
import re
from base64 import b64decode, b64encode
from typing import ClassVar

from mast_ci.json_values import JsonObject, decode_json, filter_objects, get_nested
from mast_ci.providers.anthropic import AnthropicFormat
from mast_ci.providers.aws_event_stream import (
    AWS_EVENT_STREAM_CONTENT_TYPE,
    decode_event_stream,
    encode_event_stream,
)
from mast_ci.providers.bedrock import BedrockFormat, build_bedrock_error, parse_model_id


class BedrockInvokeFormat(AnthropicFormat):
    name = "Bedrock's InvokeModel for Claude"
    pricing_provider_id = BedrockFormat.pricing_provider_id
    # The body has the format of the model's vendor, which only the model id reveals.
    path_pattern = re.compile(r".*/model/(?P<model>(?=.*anthropic\.).+)/invoke(?:-with-response-stream)?")
    placeholder_variables: ClassVar = BedrockFormat.placeholder_variables

    def matches_body(self, body: JsonObject) -> bool:
        return False  # Without its endpoint, the body is one of `AnthropicFormat`.

    def get_model_name(self, path: str, request: JsonObject, reply: JsonObject) -> str:
        return parse_model_id(self.path_pattern.fullmatch(path))

    def build_error_body(self, status: int, message: str) -> JsonObject:
        return build_bedrock_error(status, message)

    def is_stream_request(self, path: str, request: JsonObject) -> bool:
        return path.endswith("-stream")

    def decode_events(self, data: bytes) -> list[JsonObject]:
        return filter_objects([_unwrap_chunk(event) for event in decode_event_stream(data)])

    def encode_events(self, events: list[JsonObject], target: str) -> tuple[bytes, str]:
        chunks = ({"chunk": {"bytes": b64encode(json.dumps(event).encode()).decode()}} for event in events)
        return encode_event_stream(chunks), AWS_EVENT_STREAM_CONTENT_TYPE


def _unwrap_chunk(event: JsonObject) -> object:
    """Return the Messages event that `event` contains in Base64. An exception is returned unchanged."""
    try:
        return decode_json(b64decode(get_nested(event, "chunk", "bytes")).decode(errors="replace"))
    except TypeError, ValueError:
        return event
