"""`reuse`: serves the baseline's responses while a run's requests match, and calls the provider afterwards.

Requests are matched far more strictly than in a replay.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from mast_ci.files import compute_fingerprint
from mast_ci.json_values import JsonObject, map_strings
from mast_ci.providers.registry import is_credential_endpoint, is_stateless_endpoint
from mast_ci.proxy.capture_result import drop_retried_exchanges
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.proxy.recording import RecordedCall, Recording
from mast_ci.proxy.routes import UpstreamRequest
from mast_ci.proxy.sources import (
    ProxyResponse,
    RequestRejectedError,
    ResponseSource,
    filter_forwarded_headers,
)
from mast_ci.proxy.volatile import VALUE_MASK, VolatileValueScanner
from mast_ci.traces.redaction.redactor import Redactor

type ValueLocation = tuple[str, str]
"""The location of a volatile value: the key path of its string, and the text that precedes it."""
type ValuesByLocation = Mapping[ValueLocation, set[str]]

_CONTEXT_LENGTH = 30

_SECRET_NAME = re.compile(r"(?i)authorization|cookie|password|(?:key|token|secret|signature|\bsig|\bauth)$")
_RETRY_COUNT_HEADER = re.compile(r"(?i).*retry-count|amz-sdk-request")
_PROXY_PLACEHOLDER = "<<mast:proxy>>"


@dataclass(frozen=True)
class ReuseBaseline:
    """The baseline data for one trial. Without `recording`, the trial runs live and is only recorded."""

    recording: Recording | None = None
    trial_values: Sequence[ValuesByLocation] = field(default_factory=tuple)
    """The volatile values in each of the baseline's trials of this scenario."""


def collect_volatile_values(recording: Recording, scanner: VolatileValueScanner) -> ValuesByLocation:
    """Return the volatile values in `recording` that the agent generated, by location.

    A value that first appears in a model response is excluded, since a reused response repeats it exactly.
    """
    values: defaultdict[ValueLocation, set[str]] = defaultdict(set)
    agent_values: set[str] = set()
    model_values: set[str] = set()
    visited: set[tuple[str, str]] = set()
    for call in recording.calls:
        for key_path, text in set(_iter_texts(_get_full_request(call))) - visited:
            visited.add((key_path, text))
            for location, value in _locate_values(key_path, text, scanner):
                if value not in model_values:
                    values[location].add(value)
                    agent_values.add(value)
        model_values |= {
            value for _, text in _iter_texts(call.response) for value in scanner.extract_values(text)[1]
        } - agent_values
    return dict(values)


def _get_full_request(call: RecordedCall) -> dict[str, Any]:
    return {"endpoint": call.endpoint, "to": call.sent_to, "body": call.request}


class RequestMatcher:
    """Matches one run's requests to the baseline's, and tracks how their volatile values correspond."""

    def __init__(self, reusable: ReuseBaseline, scanner: VolatileValueScanner) -> None:
        self._trial_values = reusable.trial_values
        self._volatile = scanner
        self._recorded_values = (
            collect_volatile_values(reusable.recording, scanner) if reusable.recording else {}
        )
        self.substitutions: dict[str, str] = {}

    def match_request(self, recorded: RecordedCall, sent: RecordedCall) -> dict[str, str] | None:
        """Return the substitutions under which `sent` equals `recorded`, or None if they do not match."""
        substitutions: dict[str, str] = {}
        return (
            substitutions
            if self._match_values(_get_full_request(recorded), _get_full_request(sent), "", substitutions)
            else None
        )

    def _match_values(self, old: Any, new: Any, key_path: str, substitutions: dict[str, str]) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            return old.keys() == new.keys() and all(
                self._match_values(old[key], new[key], f"{key_path}.{key}", substitutions) for key in old
            )
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(
                self._match_values(old_item, new_item, key_path, substitutions)
                for old_item, new_item in zip(old, new, strict=True)
            )
        if type(old) is not type(new):
            return False
        if old == new:
            return True
        (old_masked, _), (new_item, values) = (
            self._volatile.extract_values(_to_text(old)),
            self._volatile.extract_values(_to_text(new)),
        )
        if old_masked != new_item:
            return False
        for (location, old_value), new_value in zip(
            _locate_values(key_path, _to_text(old), self._volatile), values, strict=True
        ):
            if old_value != new_value:
                if self.substitutions.get(old_value) != new_value and not self._varies_across_trials(
                    location, old_value
                ):
                    return False
                substitutions[old_value] = new_value
        return True

    def _varies_across_trials(self, location: ValueLocation, value: str) -> bool:
        """Return whether another baseline trial had a different value at `location`, not merely none."""
        recorded_values = self._recorded_values.get(location, set())
        other_trials = (trial.get(location, set()) for trial in self._trial_values)
        return value in recorded_values and any(
            value not in other_values and not other_values <= recorded_values for other_values in other_trials
        )


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _iter_texts(value: Any, key_path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_texts(item, f"{key_path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _iter_texts(item, key_path)
    else:
        yield key_path, _to_text(value)


def _locate_values(
    key_path: str, text: str, scanner: VolatileValueScanner
) -> Iterator[tuple[ValueLocation, str]]:
    masked, values = scanner.extract_values(text)
    for mask, value in zip(re.finditer(VALUE_MASK, masked), values, strict=True):
        yield (key_path, masked[max(0, mask.start() - _CONTEXT_LENGTH) : mask.start()]), value


class ReuseSource:
    """Serves one run from the baseline's recording, and records its calls for the next job."""

    def __init__(
        self,
        live_source: ResponseSource,
        reusable: ReuseBaseline,
        project_directory: Path,
        redactor: Redactor,
    ) -> None:
        self._live_source = live_source
        self._redactor = redactor
        self._volatile = VolatileValueScanner(project_directory)
        self._matcher = RequestMatcher(reusable, self._volatile)
        self._unused_calls = list(reusable.recording.calls) if reusable.recording else []
        self._requests: list[tuple[UpstreamRequest, ProxyExchange]] = []
        self._proxy_address: re.Pattern[str] | None = None

    def set_proxy_url(self, url: str) -> None:
        """Register the proxy's `url`, which differs in every run and is masked in requests."""
        host, secret = map(re.escape, url.split("/")[2:])
        self._proxy_address = re.compile(rf"(?:[\d.]{{7,15}}:\d{{1,5}}/)?{secret}|{host}(?!\d)")

    @asynccontextmanager
    async def open_response(
        self, upstream_request: UpstreamRequest, exchange: ProxyExchange
    ) -> AsyncIterator[ProxyResponse]:
        if exchange.provider or is_stateless_endpoint(exchange.endpoint):
            self._requests.append((upstream_request, exchange))
            if self._unused_calls and (response := self._reuse_response(upstream_request, exchange)):
                yield response
                return
            if self._has_stale_history(exchange):
                exchange.has_stale_history = True
                raise RequestRejectedError("The request continues a response that was stored for another run")
        elif upstream_request.method not in ("GET", "HEAD", "OPTIONS") and not is_credential_endpoint(
            exchange.endpoint
        ):
            # It creates server-side state, such as a conversation, that a reused call would not update.
            self._unused_calls = []
        async with self._live_source.open_response(upstream_request, exchange) as response:
            yield response

    def build_recorded_calls(self) -> list[RecordedCall]:
        """Return the finished run's calls, with the ids and signatures that the provider validates."""
        addresses = {id(exchange): upstream_request for upstream_request, exchange in self._requests}
        calls, waited_until = [], 0.0
        for exchange in drop_retried_exchanges([exchange for _, exchange in self._requests]):
            call = self._build_call(addresses[id(exchange)], exchange)
            reply = exchange.successful_reply if exchange.provider else exchange.reply
            if reply and exchange.status == 200 and self._redactor.redact_value(reply) == reply:
                call.response, call.streamed = reply, exchange.is_stream
            # Time in which calls overlap is counted once.
            end_time = exchange.start_time + exchange.seconds
            wait = max(0.0, end_time - max(exchange.start_time, waited_until))
            call.seconds, waited_until = (
                round(wait + (exchange.reused_seconds or 0), 3),
                max(waited_until, end_time),
            )
            calls.append(call)
        return calls

    def _has_stale_history(self, exchange: ProxyExchange) -> bool:
        """Return whether the provider would complete the request with the baseline's volatile values.

        Substitutions apply only to the responses that the agent receives, not to the provider's copies.
        """
        return bool(
            self._matcher.substitutions
            and exchange.provider
            and isinstance(exchange.request, dict)
            and exchange.provider.depends_on_stored_state(exchange.request)
            and any(earlier.reused_seconds is not None for _, earlier in self._requests)
        )

    def _reuse_response(
        self, upstream_request: UpstreamRequest, exchange: ProxyExchange
    ) -> ProxyResponse | None:
        if not (call := self._pop_matching_call(self._build_call(upstream_request, exchange))):
            self._unused_calls = []
            return None
        if not call.response:
            return None
        substitutions = self._matcher.substitutions
        body = (
            self._volatile.replace_values(call.response, lambda old: substitutions.get(old, old))
            if substitutions
            else call.response
        )
        with suppress(LookupError, TypeError, AttributeError):
            if not exchange.provider or exchange.provider.is_complete_reply(body):
                response = (
                    ProxyResponse.from_streamed_reply(body, exchange, upstream_request)
                    if call.streamed
                    else ProxyResponse.from_json(200, body)
                )
                exchange.reused_seconds = call.seconds or 0.0
                return response
        return None

    def _pop_matching_call(self, sent: RecordedCall) -> RecordedCall | None:
        """Remove and return the matching call that needs the fewest new substitutions, in any order."""
        matches: dict[int, dict[str, str]] = {}
        for index, call in enumerate(self._unused_calls):
            if (changes := self._matcher.match_request(call, sent)) is not None:
                matches[index] = changes
                if changes.items() <= self._matcher.substitutions.items():
                    break
        if not matches:
            return None
        best = min(
            matches, key=lambda index: len(matches[index].items() - self._matcher.substitutions.items())
        )
        self._matcher.substitutions |= matches[best]
        return self._unused_calls.pop(best)

    def _build_call(self, upstream_request: UpstreamRequest, exchange: ProxyExchange) -> RecordedCall:
        """Build the `RecordedCall` for the request of `exchange`, with an empty response."""
        body = exchange.request
        if not isinstance(body, dict):
            body = {"sha256": f"x{hashlib.sha256(exchange.request_body).hexdigest()}"}
        base, _, query = upstream_request.route.build_upstream_url(upstream_request.target).partition("?")
        path = exchange.endpoint.partition(" ")[2]
        sent_to: JsonObject = {
            "upstream": self._digest_fields([("url", base.removesuffix(path))]),
            "query": self._digest_fields(parse_qsl(query, keep_blank_values=True)),
            "headers": self._digest_fields(filter_forwarded_headers(upstream_request.headers).items()),
        }
        fields = {key: value for key, value in body.items() if value is not None}
        return RecordedCall.model_construct(
            endpoint=self._redactor.redact_text(exchange.endpoint),
            sent_to=sent_to,
            request=self._redactor.redact_value(map_strings(fields, self._mask_proxy_address)),
            status=exchange.status or 502,
            response={},
        )

    def _digest_fields(self, fields: Iterable[tuple[str, str]]) -> JsonObject:
        """Return digests of `fields`, which may contain secrets, with one for each volatile value."""
        digests: JsonObject = {}
        for name, raw_value in fields:
            # botocore lists its features in an order that changes with every process.
            value = " ".join(sorted(re.split(r"[ ,/]", raw_value))) if name == "User-Agent" else raw_value
            if not (_SECRET_NAME.search(name) or _RETRY_COUNT_HEADER.fullmatch(name)):
                masked, values = self._volatile.extract_values(
                    self._redactor.redact_text(self._mask_proxy_address(value))
                )
                key = f"{self._redactor.redact_text(name)} {compute_fingerprint(masked)[:16]}"
                digests.setdefault(key, []).append(
                    " ".join(compute_fingerprint(volatile_value)[:16] for volatile_value in values)
                )
        return digests

    def _mask_proxy_address(self, text: str) -> str:
        return self._proxy_address.sub(_PROXY_PLACEHOLDER, text) if self._proxy_address else text
