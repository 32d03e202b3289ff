"""One request through the proxy with its response, and the cost of model calls.

Headers are never written to a file, since they contain API keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mast_ci.json_values import JsonObject, decode_json, to_text
from mast_ci.providers.base import ProviderFailure, ProviderFormat
from mast_ci.providers.errors import INVALID_API_KEY, QUOTA_EXHAUSTED, extract_error_message
from mast_ci.providers.pricing import compute_list_price
from mast_ci.providers.registry import get_format_for_endpoint
from mast_ci.providers.usage import BilledUsage, TokenUsage
from mast_ci.proxy.routes import UpstreamRequest
from mast_ci.traces.redaction.scope import redact_in_scope

_MAX_ERROR_WORDS = 60


@dataclass
class ProxyExchange:
    endpoint: str
    """The method and the path, without the query."""
    request_body: bytes
    """The body sent to the provider, including stub results and injected faults."""
    injected_faults: Mapping[str, str | None] = field(default_factory=dict)
    """The kind of fault in each tool result, keyed by `build_result_key`."""
    fault_kind: str | None = None
    """The kind of model fault injected into this call."""
    status: int | None = None
    """The HTTP status, or None until the source responds."""
    chunks: list[bytes] = field(default_factory=list)
    is_finished: bool = False
    connection_error: str | None = None
    """The reason that the connection to the provider failed or was closed."""
    seconds: float = 0
    """The time spent waiting for the provider."""
    start_time: float = 0
    last_chunk_time: float = 0
    """The monotonic time of the response's latest chunk of data, or 0."""
    retry_time: float = 0
    """The monotonic time at which the response's `Retry-After` ends, or 0."""
    upstream: str | None = None
    upstream_request: UpstreamRequest | None = field(default=None, repr=False)
    """The destination and headers, from which `judge.model: auto` takes the key."""
    reused_seconds: float | None = None
    """The baseline's latency for this response, or None if it was not reused."""
    is_modified: bool = False
    """Whether the proxy built `request_body`, by adding stub results or injecting a fault."""
    has_stale_history: bool = False
    """Whether the request continues a reused response that the provider stored with another run's values."""
    polled_reply: JsonObject | None = None
    """The finished form of a background response, which the agent retrieved with a later request."""
    _parse_cache: tuple[int, JsonObject | None, bool] = field(default=(0, None, False), repr=False)

    @cached_property
    def provider(self) -> ProviderFormat | None:
        """The provider format, or None if the request is not a model call."""
        return get_format_for_endpoint(self.endpoint)

    @cached_property
    def request(self) -> Any:
        return decode_json(self.request_body.decode(errors="replace"))

    @property
    def is_stream_requested(self) -> bool:
        request = self.request if isinstance(self.request, dict) else {}
        return bool(self.provider and self.provider.is_stream_request(self.endpoint, request))

    @property
    def response_text(self) -> str:
        return b"".join(self.chunks).decode("utf-8-sig", errors="replace")

    @property
    def reply(self) -> JsonObject | None:
        """The response body, assembled if streamed. None if it is incomplete or not a JSON object."""
        return self.polled_reply or self._parse_response()[0]

    @property
    def is_pending(self) -> bool:
        """Whether the reply is a background response whose finished form the agent has not retrieved."""
        return bool(self.provider and self.reply and self.provider.is_pending_reply(self.reply))

    def resolve_pending_reply(self, poll: ProxyExchange) -> None:
        """Set `polled_reply` if `poll` retrieved the finished form of this exchange's background response."""
        reply_id = (self.reply or {}).get("id")
        if self.provider and self.is_pending and poll.status == 200 and reply_id in poll.endpoint.split("/"):
            reply = poll.reply or self.provider.read_stream(b"".join(poll.chunks))
            if reply and reply.get("status") and not self.provider.is_pending_reply(reply):
                self.polled_reply = reply

    @property
    def is_stream(self) -> bool:
        """Whether the body is a stream. The content type is ignored, since servers mislabel it."""
        return self._parse_response()[1]

    @property
    def failure(self) -> ProviderFailure | None:
        """The error that the provider reported in the HTTP status or in a body with status 200."""
        if self.status and self.status >= 300:
            return ProviderFailure(self.status, decode_json(self.response_text))
        return self.provider.get_failure(self.reply) if self.provider and self.reply else None

    @property
    def successful_reply(self) -> JsonObject | None:
        """The reply, if it is complete model output and not an error."""
        reply = self.reply
        return (
            reply
            if self.provider and reply and not self.failure and self.provider.is_complete_reply(reply)
            else None
        )

    @property
    def usage(self) -> TokenUsage | None:
        """The token usage, or None if the provider reported none."""
        tokens = self.provider.parse_usage(self.reply) if self.provider and self.reply else None
        return tokens if tokens and tokens.total else None

    @property
    def billed_usage(self) -> list[BilledUsage]:
        """`usage`, split into separately priced inferences."""
        return (
            self.provider.parse_billed_usage(self.reply)
            if self.provider and self.reply and self.usage
            else []
        )

    @property
    def model(self) -> str:
        request = self.request if isinstance(self.request, dict) else {}
        return (
            self.provider and self.provider.get_model_name(self.endpoint, request, self.reply or {})
        ) or "unknown"

    @property
    def auth_error(self) -> str | None:
        """The provider's error message, if it rejected the API key or the quota is exhausted."""
        if not (failure := self.failure):
            return None
        error_text = to_text(failure.error)
        is_account_error = failure.status in (400, 429) and (
            QUOTA_EXHAUSTED.search(error_text) or INVALID_API_KEY.search(error_text)
        )
        return (
            self._format_failure(failure) if is_account_error or failure.status in (401, 402, 403) else None
        )

    @property
    def outage(self) -> str | None:
        """A description of the provider's failure, if it is transient."""
        if self.connection_error or not self.status:
            return self.connection_error
        if failure := self.failure:
            # Bedrock returns 424 when its model fails.
            return (
                self._format_failure(failure)
                if failure.status in (408, 424, 429) or failure.status >= 500
                else None
            )
        is_incomplete = self.provider and self.is_finished and not self.successful_reply
        return f"status {self.status} without a complete reply" if is_incomplete else None

    @property
    def validation_error(self) -> str | None:
        """The provider's error message, if it rejected the content of the request."""
        failure = self.failure
        is_invalid = failure and failure.status in (400, 413, 422) and not self.auth_error
        return self._format_failure(failure) if failure and is_invalid else None

    def _format_failure(self, failure: ProviderFailure) -> str:
        status = f"status {self.status}" + " without a complete reply" * (failure.status != self.status)
        message = " ".join(redact_in_scope(extract_error_message(failure.error)).split()[:_MAX_ERROR_WORDS])
        return f"{status}: {message}".removesuffix(": ")

    def _parse_response(self) -> tuple[JsonObject | None, bool]:
        if self._parse_cache[0] != len(self.chunks):
            body = decode_json(self.response_text)
            is_stream = bool(self.provider and self.status == 200) and not isinstance(body, dict)
            if self.provider and is_stream:
                body = self.provider.read_stream(b"".join(self.chunks))
            self._parse_cache = len(self.chunks), body if isinstance(body, dict) else None, is_stream
        return self._parse_cache[1:]


def compute_cost_usd(calls: Sequence[ProxyExchange]) -> float | None:
    """Return the list price of `calls`, or None if a successful call has no known price.

    Each call is priced separately, since the rate can depend on the prompt length.
    """
    total = None
    for call in calls:
        if call.successful_reply or call.usage:
            if (price := _compute_call_cost(call)) is None:
                return None
            total = (total or 0) + price
    return total and round(total, 10)


def _compute_call_cost(call: ProxyExchange) -> float | None:
    if not call.provider:
        return None
    context = call.provider.get_price_context(call.reply or {})
    prices = [
        compute_list_price(inference, call.model, call.upstream, call.provider.pricing_provider_id, context)
        for inference in call.billed_usage
        if inference.tokens.total
    ]
    return sum(filter(None, prices)) if prices and all(prices) else None
