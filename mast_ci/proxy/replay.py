"""`--record` and `--replay`: normalizes a run's calls for storage, and matches requests against them."""

import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import Any

from mast_ci.files import compute_fingerprint
from mast_ci.json_values import JsonObject, get_nested, map_strings, to_text
from mast_ci.providers.base import ProviderFormat
from mast_ci.providers.registry import OPENAI_CHAT, get_format_for_endpoint, is_credential_endpoint
from mast_ci.proxy.capture_result import drop_retried_exchanges
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.proxy.recording import RecordedCall, Recording, get_history
from mast_ci.proxy.routes import UpstreamRequest
from mast_ci.proxy.sources import ProxyResponse, RequestRejectedError
from mast_ci.proxy.volatile import VALUE_MASK, VolatileValueScanner, fill_masks, format_placeholder
from mast_ci.traces.redaction.redactor import Redactor

_PLACEHOLDER_TOKEN = {"access_token": "placeholder", "token_type": "Bearer", "expires_in": 3600}
_REDACTED_SECRET = re.compile(r"(\[REDACTED:[^\]\s]{1,200}\])")

_METADATA_KEYS = (
    "user",
    "metadata",
    "requestMetadata",
    "labels",
    "prompt_cache_key",
    "safety_identifier",
    "seed",
    "stream_options",
)
_MEDIA = re.compile(r"(?:data:[^,]{1,100},)?[A-Za-z\d+/=]{2000,}")
_DIFF_CONTEXT_LENGTH = 60
_MODEL_IN_ENDPOINT = re.compile(r"/(?:models?|deployments)/")

type ValueBinding = tuple[str, str]
"""A value in the recording, and the corresponding value in the current run."""
_OPAQUE_PLACEHOLDER = "c2VhbGVk"
"""Replaces opaque reasoning fields. It is valid Base64, because some clients decode it."""


@dataclass(frozen=True)
class RequestDifference:
    path: str
    recorded: Any
    sent: Any


def normalize_request(request: Any, provider: ProviderFormat) -> JsonObject:
    """Return `request` without metadata, opaque and empty fields, and with media replaced by digests."""
    fields = request if isinstance(request, dict) else {}
    normalized: JsonObject = _normalize_value(
        {key: value for key, value in fields.items() if key not in _METADATA_KEYS}, provider
    )
    return normalized


def _normalize_value(value: Any, provider: ProviderFormat) -> Any:
    if isinstance(value, dict):
        opaque_keys = provider.get_opaque_keys(value)
        items = (
            (key, _normalize_value(item, provider)) for key, item in value.items() if key not in opaque_keys
        )
        return {key: item for key, item in items if item not in (None, "", [], {})}
    if isinstance(value, list):
        return [_normalize_value(item, provider) for item in value]
    if isinstance(value, str) and _MEDIA.fullmatch(value):
        return f"[media x{compute_fingerprint(value)[:16]}]"
    return value


def sort_tool_results(value: Any, provider: ProviderFormat, scanner: VolatileValueScanner) -> Any:
    """Return `value` with adjacent tool results sorted, since parallel tools finish in any order."""
    if isinstance(value, dict):
        return {key: sort_tool_results(item, provider, scanner) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    ordered = []
    inner = (sort_tool_results(item, provider, scanner) for item in value)
    for are_results, items in groupby(
        inner, lambda item: isinstance(item, dict) and bool(provider.parse_tool_result(item))
    ):
        group = list(items)
        ordered += sorted(group, key=lambda item: serialize_masked(item, scanner)) if are_results else group
    return ordered


def serialize_masked(value: Any, scanner: VolatileValueScanner) -> str:
    return json.dumps(scanner.mask_values(value), sort_keys=True)


def compare_requests(
    recorded: Any, sent: Any, scanner: VolatileValueScanner, path: str = ""
) -> Iterator[ValueBinding | RequestDifference]:
    if isinstance(recorded, dict) and isinstance(sent, dict):
        for key in recorded | sent:
            yield from compare_requests(
                recorded.get(key), sent.get(key), scanner, f"{path}.{key}".lstrip(".")
            )
    elif isinstance(recorded, list) and isinstance(sent, list):
        for index, (recorded_item, sent_item) in enumerate(zip_longest(recorded, sent)):
            yield from compare_requests(recorded_item, sent_item, scanner, f"{path}[{index}]")
    elif isinstance(recorded, str) and isinstance(sent, str | int):
        bindings = _align_texts(recorded, str(sent), scanner)
        if bindings and _names_other_model(path, recorded, bindings):
            bindings = None
        yield from [RequestDifference(path, recorded, sent)] if bindings is None else bindings
    elif recorded != sent:
        yield RequestDifference(path, recorded, sent)


def _names_other_model(path: str, recorded: str, bindings: Sequence[ValueBinding]) -> bool:
    """Return whether the model's name at `path` differs in a part that looks volatile, such as its date.

    Recordings of earlier releases have a placeholder there, which matches any value.
    """
    is_model_name = path == "model" or (path == "endpoint" and _MODEL_IN_ENDPOINT.search(recorded))
    return bool(is_model_name) and any(
        old != new and not old.startswith(("<<mast:", "[REDACTED:")) for old, new in bindings
    )


def _align_texts(recorded: str, sent: str, scanner: VolatileValueScanner) -> list[ValueBinding] | None:
    """Return the bindings under which `sent` matches `recorded`, or None. A redaction matches any text."""
    text, sent_values = scanner.extract_values(sent)
    values, parts = iter(sent_values), _REDACTED_SECRET.split(recorded)
    bindings: list[ValueBinding] = []
    end = 0
    for index in range(0, len(parts), 2):
        segment, recorded_values = scanner.extract_values(parts[index])
        if index == 0:
            start = 0
        else:
            start = len(text) - len(segment) if index == len(parts) - 1 else text.find(segment, end + 1)
        if start < end or not text.startswith(segment, start):
            return None
        if index:
            secret = text[end:start]
            bindings.append(
                (parts[index - 1], fill_masks(secret, list(islice(values, secret.count(VALUE_MASK)))))
            )
        bindings += zip(recorded_values, values, strict=False)
        end = start + len(segment)
    return bindings if end == len(text) else None


def format_difference(difference: RequestDifference, scanner: VolatileValueScanner) -> str:
    """Describe `difference`, showing long values only around the first differing character."""
    values = (difference.recorded, difference.sent)
    recorded, sent = (scanner.extract_values(to_text(value))[0].replace(VALUE_MASK, "…") for value in values)
    if recorded == sent:
        recorded, sent = map(to_text, values)
    first_difference = next(
        (index for index, pair in enumerate(zip_longest(recorded, sent)) if pair[0] != pair[1]), 0
    )
    start = max(0, first_difference - _DIFF_CONTEXT_LENGTH // 2)

    def format_excerpt(text: str) -> str:
        end = first_difference + _DIFF_CONTEXT_LENGTH
        part = f"{'…' * bool(start)}{text[start:end]}{'…' * (len(text) > end)}"
        return f"«{part}»".replace("\n", "\\n") if text else "nothing"

    expected, actual = format_excerpt(recorded), format_excerpt(sent)
    return f"at {difference.path}, the recording has {expected} and the agent sent {actual}"


class ReplaySource:
    """Serves the requests of one run from its recording."""

    def __init__(self, recording: Recording, project_directory: Path, redactor: Redactor) -> None:
        self._volatile = VolatileValueScanner(project_directory)
        self._redactor = redactor
        self._unused_calls = [
            (call, self._build_comparable_request(call.endpoint, call.request)) for call in recording.calls
        ]
        self._substitutions: dict[str, str] = {}
        self._request_count = 0

    @asynccontextmanager
    async def open_response(
        self, upstream_request: UpstreamRequest, exchange: ProxyExchange
    ) -> AsyncIterator[ProxyResponse]:
        if is_credential_endpoint(exchange.endpoint):
            yield ProxyResponse.from_json(200, _PLACEHOLDER_TOKEN)
            return
        self._request_count += 1
        sent = self._build_comparable_request(exchange.endpoint, exchange.request)
        if not (call := self._pop_matching_call(sent)):
            hint = "If the change is intended, run with --record."
            raise RequestRejectedError(self._describe_mismatch(sent), hint)
        body = self._substitute_values(call.response)
        if exchange.provider and exchange.provider.is_complete_reply(body):
            body |= {
                key: get_nested(exchange.request, key) or default
                for key, default in exchange.provider.echoed_fields.items()
            }
        is_stream = exchange.is_stream_requested if call.streamed is None else call.streamed
        try:
            is_stream &= call.status == 200
            response = (
                ProxyResponse.from_streamed_reply(body, exchange, upstream_request)
                if is_stream
                else ProxyResponse.from_json(call.status, body)
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise RequestRejectedError(
                f"The recorded response to request {self._request_count} is corrupt", "Run with --record."
            ) from error
        yield response

    def _build_comparable_request(self, endpoint: str, request: Any) -> JsonObject:
        provider = get_format_for_endpoint(endpoint) or OPENAI_CHAT
        return {
            "endpoint": endpoint,
            **sort_tool_results(normalize_request(request, provider), provider, self._volatile),
        }

    def _pop_matching_call(self, sent: JsonObject) -> RecordedCall | None:
        """Remove and return the earliest of the matching calls that agree best on volatile values."""
        matches = {
            index: bindings
            for index, (_, recorded) in enumerate(self._unused_calls)
            if (bindings := self._match_request(recorded, sent)) is not None
        }
        if not matches:
            return None
        best = max(
            matches,
            key=lambda index: sum(self._substitutions.get(old, old) == new for old, new in matches[index]),
        )
        self._substitutions.update(matches[best])
        return self._unused_calls.pop(best)[0]

    def _match_request(self, recorded: JsonObject, sent: JsonObject) -> list[ValueBinding] | None:
        if len(get_history(recorded)[1]) != len(get_history(sent)[1]):
            return None
        bindings = []
        for comparison in compare_requests(recorded, sent, self._volatile):
            if isinstance(comparison, RequestDifference):
                return None
            bindings.append(comparison)
        return bindings

    def _substitute_values(self, response: JsonObject) -> JsonObject:
        """Replace the ids, paths and secrets that `response` echoes with those of the current run."""

        def get_current_value(value: str) -> str:
            return self._substitutions.get(value, value)

        body: JsonObject = map_strings(
            self._volatile.replace_values(response, get_current_value),
            lambda text: _REDACTED_SECRET.sub(lambda match: get_current_value(match[0]), text),
        )
        return body

    def _describe_mismatch(self, sent: JsonObject) -> str:
        # Redact before truncating, since redaction cannot detect a partial secret.
        sent = self._redactor.redact_value(sent)
        candidates = [
            [
                comparison
                for comparison in compare_requests(recorded, sent, self._volatile)
                if isinstance(comparison, RequestDifference)
            ]
            for _, recorded in self._unused_calls
        ]
        nearest = min(filter(None, candidates), key=len, default=None)
        cause = (
            format_difference(nearest[0], self._volatile)
            if nearest
            else "all recorded responses have been consumed"
        )
        return f"Request {self._request_count} has no recording: {cause}."


def build_recorded_calls(
    exchanges: Sequence[ProxyExchange], project_directory: Path, redactor: Redactor
) -> list[RecordedCall]:
    """Convert `exchanges` to calls that are safe to commit: redacted, with volatile values replaced."""
    scanner = VolatileValueScanner(project_directory)
    calls = [
        RecordedCall(
            endpoint=redactor.redact_text(exchange.endpoint),
            request=sort_tool_results(
                redactor.redact_value(normalize_request(exchange.request, provider)), provider, scanner
            ),
            status=exchange.status,
            streamed=exchange.is_stream
            if exchange.successful_reply and exchange.is_stream != exchange.is_stream_requested
            else None,
            response=redactor.redact_value(_normalize_reply(reply, provider)),
        )
        for exchange in drop_retried_exchanges(exchanges)
        if exchange.status
        and (reply := exchange.reply) is not None
        and (provider := exchange.provider or OPENAI_CHAT)
    ]
    shapes = [serialize_masked(call.request, scanner) for call in calls]
    shape_counts = Counter(shapes)
    aliases = _AliasTable(scanner)
    for call, shape in zip(calls, shapes, strict=True):
        # Requests that differ only in volatile values keep them, since nothing else distinguishes them.
        rename = aliases.keep_value if shape_counts[shape] > 1 else aliases.assign_placeholder
        provider = get_format_for_endpoint(call.endpoint) or OPENAI_CHAT
        model = get_nested(call.request, "model")
        if not _MODEL_IN_ENDPOINT.search(call.endpoint):
            call.endpoint = scanner.replace_values(call.endpoint, rename)
        if isinstance(model, str):
            call.request = scanner.replace_values(call.request | {"model": ""}, rename) | {"model": model}
        else:
            call.request = scanner.replace_values(call.request, rename)
        aliases.renumber_ids(call.response, provider)
        call.response = scanner.replace_values(call.response, aliases.keep_value)
    return calls


class _AliasTable:
    """Maps each volatile value to its alias in the recording, assigned at its first occurrence."""

    def __init__(self, scanner: VolatileValueScanner) -> None:
        self._volatile = scanner
        self._aliases: dict[str, str] = {}

    def assign_placeholder(self, value: str) -> str:
        return self._aliases.setdefault(value, format_placeholder(len(self._aliases) + 1))

    def keep_value(self, value: str) -> str:
        return self._aliases.setdefault(value, value)

    def renumber_ids(self, response: JsonObject, provider: ProviderFormat) -> None:
        """Number the ids in `response` sequentially, keeping the prefixes that some clients check."""
        for value in provider.iter_generated_ids(response):
            if isinstance(value, str) and self._volatile.is_volatile(value):
                prefix = re.match(
                    r"(?:[a-z]{1,12}[_-](?=.{12}))?", value[:13] if "-" in value[13:] else value
                )
                self._aliases.setdefault(value, f"{prefix[0] if prefix else ''}{len(self._aliases) + 1:012}")


def _normalize_reply(reply: JsonObject, provider: ProviderFormat) -> JsonObject:
    """Return `reply` with constant times, masked opaque fields and no fields echoed from the request."""
    fields = {
        key: provider.time_fields.get(key, value)
        for key, value in reply.items()
        if key not in provider.echoed_fields
    }
    normalized: JsonObject = _mask_opaque_fields(fields, provider)
    return normalized


def _mask_opaque_fields(value: Any, provider: ProviderFormat) -> Any:
    if isinstance(value, list):
        return [_mask_opaque_fields(item, provider) for item in value]
    if not isinstance(value, dict):
        return value
    opaque_keys = provider.get_opaque_keys(value)
    return {
        key: _OPAQUE_PLACEHOLDER if item and key in opaque_keys else _mask_opaque_fields(item, provider)
        for key, item in value.items()
    }
