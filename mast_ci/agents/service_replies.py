"""Extraction of the answer from an HTTP agent's response: text, JSON, an SSE stream or JSON Lines."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mast_ci.errors import MastError
from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_list,
    to_text,
)
from mast_ci.providers.content import classify_block, extract_text, get_block_text
from mast_ci.providers.registry import assemble_stream
from mast_ci.providers.sse import SSE_CONTENT_TYPE, encode_sse_events
from mast_ci.providers.usage import get_total_tokens
from mast_ci.wording import format_names

WHOLE_BODY_PATH = "."

_ANSWER_KEYS = ("output", "answer", "reply", "response", "content", "text", "message")
_STATUS_KEY = "message"
"""The answer key that response envelopes also use for a status text, such as "success"."""
_METADATA_KEYS = ("trace", "usage", "error")
_MAX_SEARCH_DEPTH = 4
_JSON_LINES_TYPE = re.compile(r"ndjson|jsonl|json-?lines")
_WEB_PAGE = re.compile(r"(?i)\s{0,100}<(?:!doctype )?html\b")


@dataclass(frozen=True)
class ServiceReply:
    answer: str
    trace: Any = None
    """The trace in any supported format, if the service returned one."""
    tokens: int = 0
    error: str | None = None
    """The error that the body contains instead of a complete answer, regardless of the HTTP status."""


def parse_service_reply(text: str, content_type: str, answer_path: str | None) -> ServiceReply:
    """Parse the response body `text`. Raises `MastError` if its answer is missing or ambiguous."""
    text = text.removeprefix("\ufeff")
    if content_type == SSE_CONTENT_TYPE:
        return _parse_body(_assemble_model_stream(text), answer_path)
    if _WEB_PAGE.match(text):
        hint = "Check the agent's `url`, and whether it needs a login."
        raise MastError("The service responded with a web page", hint)
    if answer_path != WHOLE_BODY_PATH and (records := _parse_json_lines(text, content_type)):
        return _parse_records(records, answer_path)
    return _parse_body(decode_json(text), answer_path)


def _assemble_model_stream(stream: str) -> JsonObject:
    if (body := assemble_stream(stream)) is None:
        hint = "Make it respond with JSON, JSON Lines, text or a complete chat completion stream."
        raise MastError("The service's stream contains no complete answer", hint)
    return body


def _parse_body(body: Any, answer_path: str | None) -> ServiceReply:
    if (error := get_nested(body, "error")) and not _has_answer(body, answer_path):
        return ServiceReply("", error=to_text(error))
    answer = _extract_answer(body, answer_path or _locate_answer(body))
    return ServiceReply(answer, get_nested(body, "trace"), get_total_tokens(get_nested(body, "usage")))


def _has_answer(body: JsonObject, answer_path: str | None) -> bool:
    if not answer_path:
        return any(body.get(key) for key in ("choices", *_ANSWER_KEYS))
    return bool(_find_answer(body, answer_path))


def _locate_answer(body: Any) -> str:
    """Return the path of the answer in `body`. Raises `MastError` if it has several candidates."""
    if filter_objects(get_nested(body, "choices")):
        return "choices.0.message"
    if not isinstance(body, dict):
        return WHOLE_BODY_PATH
    keys = [key for key in _ANSWER_KEYS if key in body]
    paths_by_text: dict[str, str] = {}
    for key in keys:
        paths_by_text.setdefault(_extract_visible_text(body[key]), key)
    paths = [key for text, key in paths_by_text.items() if text]
    if not paths or (paths == [_STATUS_KEY] and isinstance(body[_STATUS_KEY], str)):
        nested_paths = list(_iter_nested_answer_paths(body))
        if nested_paths:
            raise _build_ambiguity_error([*nested_paths, *(paths or [WHOLE_BODY_PATH])])
    if len(paths) > 1:
        raise _build_ambiguity_error(paths)
    return next(iter(paths or keys), WHOLE_BODY_PATH)


def _iter_nested_answer_paths(container: JsonObject, prefix: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the paths of answer keys below the top level of `container`, and of conversations' ends."""
    for key, value in container.items():
        path = (*prefix, key)
        if key in _METADATA_KEYS or not value:
            continue
        if prefix and key in _ANSWER_KEYS:
            yield ".".join(path)
        elif key == "messages" and filter_objects(value):
            yield ".".join((*path, "-1", "content"))
        elif isinstance(value, dict) and len(path) < _MAX_SEARCH_DEPTH:
            yield from _iter_nested_answer_paths(value, path)


def _build_ambiguity_error(paths: list[str]) -> MastError:
    return MastError(
        f"The location of the answer in the service's reply is ambiguous: {format_names(paths)}",
        f"Set `agent.answer` to the answer's path, such as `{paths[0]}`.",
    )


def _extract_answer(body: Any, path: str) -> str:
    if path == WHOLE_BODY_PATH:
        # Omit the trace, since text that the user never sees must not satisfy an expectation.
        return to_text({key: body[key] for key in body if key != "trace"} if isinstance(body, dict) else body)
    value = parent = body
    for key in path.split("."):
        try:
            parent, value = value, value[int(key)] if isinstance(value, list) else value[key]
        except LookupError, TypeError, ValueError:
            available_keys = (
                f" Available keys: {', '.join(list(value)[:10])}." if isinstance(value, dict) else ""
            )
            raise MastError(
                f"The service's reply has no key '{key}'", f"Check `agent.answer`.{available_keys}"
            ) from None
    if path == "choices.0.message":
        value = get_nested(value, "content") or get_nested(value, "refusal")
    return _extract_visible_text(value) or to_text(get_nested(parent, "refusal"))


def _find_answer(body: Any, path: str) -> str | None:
    """Return the text at `path` in `body`, or None if the path does not exist."""
    with suppress(MastError):
        return _extract_answer(body, path)
    return None


def _extract_visible_text(value: Any) -> str:
    """Convert `value` to text. Messages and content blocks lose their reasoning and tool calls."""
    if isinstance(value, dict) and "role" in value and ("content" in value or "refusal" in value):
        return _extract_visible_text(value.get("content") or value.get("refusal"))
    blocks = filter_objects(value)
    if not any(block.get("type") == "message" or get_block_text(block) is not None for block in blocks):
        return extract_text(value)
    return "\n".join(
        _extract_visible_text(block)
        for block in to_list(value)
        if not isinstance(block, dict) or classify_block(block) == "other"
    )


def _parse_json_lines(text: str, content_type: str) -> list[JsonObject]:
    """Return the records of `text` if it is JSON Lines. Servers often label those as JSON or plain text."""
    is_declared = _JSON_LINES_TYPE.search(content_type)
    if not is_declared and (not text.lstrip().startswith("{") or isinstance(decode_json(text), dict)):
        return []
    lines = [decode_json(line) for line in text.split("\n") if line.strip()]
    records = filter_objects(lines)
    if records and len(records) == len(lines):
        return records
    if is_declared:
        hint = "Make it send one complete JSON object on each line."
        raise MastError("The service's JSON Lines stream is empty, truncated or malformed", hint)
    return []


def _parse_records(records: list[JsonObject], answer_path: str | None) -> ServiceReply:
    """Join the answer's fragments in the streamed `records`."""
    for record in records:
        if record.get("error") or _get_record_type(record) == "error":
            return ServiceReply("", error=to_text(record.get("error") or record))
    if any(get_nested(record, "choices", 0, "delta") is not None for record in records):
        return _parse_body(_assemble_model_stream(encode_sse_events(records).decode()), answer_path)
    if records[-1].get("done") is False:
        raise MastError("The service's JSON Lines stream ended before its `done` record", "Check its log.")
    path = answer_path or _locate_streamed_answer(records)
    answers = [(record, text) for record in records if (text := _find_answer(record, path)) is not None]
    if not answers:
        raise MastError(f"No line of the service's reply has the path '{path}'", "Check `agent.answer`.")
    last_values = {key: record[key] for record in records for key in _METADATA_KEYS if record.get(key)}
    # Ollama reports its usage in the last record.
    ollama_usage = {
        "input_tokens": records[-1].get("prompt_eval_count"),
        "output_tokens": records[-1].get("eval_count"),
    }
    return ServiceReply(
        _join_fragments([(record, text) for record, text in answers if text], path),
        last_values.get("trace"),
        get_total_tokens(last_values.get("usage") or ollama_usage),
    )


def _get_record_type(record: JsonObject) -> str:
    return to_text(
        get_first(record, "type", "event") or get_nested(record, "message", "role") or record.get("role")
    )


def _locate_streamed_answer(records: list[JsonObject]) -> str:
    paths = [path for path in dict.fromkeys(map(_locate_answer, records)) if path != WHOLE_BODY_PATH]
    if not paths:
        hint = "Set `agent.answer` to the path of the text in each line."
        raise MastError("The service's JSON Lines have no known answer key", hint)
    if len(paths) > 1:
        raise _build_ambiguity_error(paths)
    return paths[0]


def _join_fragments(fragments: list[tuple[JsonObject, str]], path: str) -> str:
    """Join `fragments`, each a record with its text, unless the last one repeats all the earlier text."""
    texts = [text for _, text in fragments]
    record_types = list(dict.fromkeys(_get_record_type(record) for record, _ in fragments))
    if len(texts) > 1:
        is_summary = texts[-1] == "".join(texts[:-1]) and (len(texts) > 2 or len(record_types) > 1)
        is_cumulative = all(new != old and new.startswith(old) for old, new in pairwise(texts))
        # Ollama's records, which have `done`, are always deltas.
        if (is_summary or is_cumulative) and "done" not in fragments[0][0]:
            return texts[-1]
    if len(named_types := [name for name in record_types if name]) > 1:
        raise MastError(
            f"The location of the answer in the service's reply is ambiguous: lines of the types "
            f"{format_names(named_types)} all have '{path}'",
            "Set `agent.answer` to a path that only the answer's lines have.",
        )
    return "".join(texts)
