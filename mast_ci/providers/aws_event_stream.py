"""Amazon's binary event stream encoding. Each event is represented as `{event_type: payload}`."""

import json
import struct
from collections.abc import Iterable, Iterator
from zlib import crc32

from mast_ci.json_values import JsonObject, decode_json

AWS_EVENT_STREAM_CONTENT_TYPE = "application/vnd.amazon.eventstream"

_PRELUDE = struct.Struct(">III")
"""The message length, the headers length, and the CRC32 of both."""
_BYTES, _TEXT = 6, 7
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def decode_event_stream(stream: bytes) -> Iterator[JsonObject]:
    """Yield the events of `stream` up to the first truncated or corrupt message.

    An exception message is yielded under the key `error`.
    """
    start = 0
    while start + _PRELUDE.size <= len(stream):
        length, headers_length, _ = _PRELUDE.unpack_from(stream, start)
        message = stream[start : start + length]
        # The checksum alone would accept a message that is truncated right after its prelude.
        is_complete = _PRELUDE.size + headers_length + 4 <= length == len(message)
        if not is_complete or _append_checksum(message[:-4]) != message:
            return
        headers = dict(_parse_headers(message[_PRELUDE.size : _PRELUDE.size + headers_length]))
        payload = decode_json(message[_PRELUDE.size + headers_length : -4].decode(errors="replace"))
        if ":event-type" in headers:
            yield {headers[":event-type"]: payload}
        else:
            error = payload if isinstance(payload, dict) else {"message": headers.get(":error-message")}
            yield {"error": error | {"type": headers.get(":exception-type") or headers.get(":error-code")}}
        start += length


def _parse_headers(data: bytes) -> Iterator[tuple[str, str]]:
    offset = 0
    while (end := offset + 1 + int.from_bytes(data[offset : offset + 1])) < len(data):
        name, kind, offset = data[offset + 1 : end], data[end], end + 1
        if kind in (_BYTES, _TEXT):
            end = offset + 2 + int.from_bytes(data[offset : offset + 2])
            yield name.decode(errors="replace"), data[offset + 2 : end].decode(errors="replace")
            offset = end
        else:
            offset += _FIXED_SIZES.get(kind, len(data))


def encode_event_stream(events: Iterable[JsonObject]) -> bytes:
    return b"".join(_encode_message(kind, payload) for event in events for kind, payload in event.items())


def _encode_message(kind: str, payload: JsonObject) -> bytes:
    fields = {":message-type": "event", ":event-type": kind}
    if kind == "error":
        fields = {":message-type": "exception", ":exception-type": str(payload.get("type"))}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", _TEXT, len(value.encode())) + value.encode()
        for name, value in (fields | {":content-type": "application/json"}).items()
    )
    body = json.dumps(payload).encode()
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(body) + 4, len(headers))
    return _append_checksum(_append_checksum(lengths) + headers + body)


def _append_checksum(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(4)
