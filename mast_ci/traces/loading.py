"""Loading of a trace file as reader input: parsed JSON, text or bytes."""

import gzip
import io
import json
import re
import zlib
from pathlib import Path
from typing import Any

from mast_ci.files import MIB, read_bytes
from mast_ci.json_values import DECODER
from mast_ci.traces.model import TraceError
lazy from mast_ci.traces.inspect_archive import read_inspect_archive

MAX_BYTES = 256 * MIB
"""Maximum size of a trace file, before and after decompression."""

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
# A log line may start with a bracket too: "[2025-03-31 …" or "[INFO] …".
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*[\[{"\]]|[\[{]\s*\Z)')
_WHITESPACE = re.compile(r"\s*")


def load_trace_data(path: Path, *, as_text: bool = False) -> Any:
    """Load and decompress `path`. Consecutive JSON values, such as JSON Lines, are returned as a list.

    `as_text` disables JSON parsing.
    """
    data = read_bytes(path, MAX_BYTES)
    if data.startswith(b"\x1f\x8b"):
        data = _decompress_gzip(data)
    if data.startswith(b"PK\x03\x04"):
        return read_inspect_archive(data, MAX_BYTES)
    name = path.name.lower().removesuffix(".gz")
    if not data.strip():
        raise TraceError("is empty", "Check that the agent wrote its trace before it ended.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data
    if name.endswith((".pb", ".binpb")) or "\0" in text[:200]:
        return data
    if as_text or not (name.endswith(_JSON_SUFFIXES) or _JSON_START.match(text)):
        return text
    return _parse_json_values(text, may_be_log=name.endswith((".txt", ".log")))


def _decompress_gzip(data: bytes) -> bytes:
    try:
        decompressed = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"is a truncated or corrupt gzip file: {error}", "Compress it again.") from error
    if len(decompressed) > MAX_BYTES:
        raise TraceError(
            f"exceeds the limit of {MAX_BYTES // MIB} MiB when decompressed", "Split it into smaller files."
        )
    return decompressed


def _parse_json_values(text: str, may_be_log: bool) -> Any:
    values = []
    position = _skip_whitespace(text, 0)
    try:
        while position < len(text):
            value, end = DECODER.raw_decode(text, position)
            values.append(value)
            position = _skip_whitespace(text, end)
    except json.JSONDecodeError as error:
        # A text log may start with a line of JSON. A truncated trace must not be parsed as a text log.
        if may_be_log and values and text[position] not in "{[":
            return text
        raise _make_json_error(error) from error
    return values[0] if len(values) == 1 else values


def _skip_whitespace(text: str, position: int) -> int:
    match = _WHITESPACE.match(text, position)
    return match.end() if match else position


def _make_json_error(error: json.JSONDecodeError) -> TraceError:
    if error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip():
        remedy = "Let the agent finish and close the file before it is read."
        return TraceError("is truncated: the JSON ends in the middle of a value", remedy, line=error.lineno)
    remedy = "Write it with a JSON library, as a single value or as JSON Lines."
    return TraceError(f"is not valid JSON: {error.msg.removesuffix(' at')}", remedy, line=error.lineno)
