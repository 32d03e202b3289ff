"""Send requests to a live provider with parameter fallbacks, shared backoff and a circuit breaker."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mast_ci.json_values import get_nested
from mast_ci.llm.budget import ESTIMATED_OUTPUT_TOKENS, RequestBudget
from mast_ci.llm.connection import LLMConnection
from mast_ci.llm.prompt_cache import mark_cached_prefix
from mast_ci.llm.request import CompletionError, CompletionRequest, ContextLengthError, JsonObject
from mast_ci.llm.responses import (
    ContentFilterError,
    LLMErrorResponse,
    LLMResponse,
    is_truncated,
    parse_completion_usage,
)
from mast_ci.providers.pricing import compute_list_price
from mast_ci.providers.usage import BilledUsage, TokenUsage

INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 15
MAX_RETRY_AFTER_SECONDS = 120
MAX_ATTEMPTS = 3
MAX_RATE_LIMITED_ATTEMPTS = 7
RATE_LIMIT_TIMEOUT_SECONDS = 120
"""A rate limit that lasts this long, and for `MAX_RATE_LIMITED_ATTEMPTS`, is treated as permanent."""
MAX_CONSECUTIVE_FAILURES = 8
"""The number of requests that exhaust their retries before the server is considered down."""
REDUCED_OUTPUT_TOKENS = 4096
_MIN_OUTPUT_TOKENS = 1024
_PARAMETER_PATTERNS = {
    "temperature": re.compile(r"temperature"),
    "limit": re.compile(r"max_(?:completion_|output_)?tokens"),
    "format": re.compile(r"response_?(?:format|schema)|json_schema|json_object|structured.output"),
    "cache": re.compile(r"prompt_cache|cache_control"),
}
_FALLBACK_COUNTS = {"temperature": 1, "limit": 2, "format": 2, "cache": 1}


@dataclass(frozen=True)
class RequestParameters:
    """The negotiated parameters of one request. They are not part of the cache key."""

    fallback_levels: dict[str, int]
    max_output_tokens: int

    def build_body(self, request: CompletionRequest[Any], model: str, is_azure: bool) -> JsonObject:
        body = request.build_body(model)
        del body["max_completion_tokens"]
        schema, limit = body.pop("response_format"), self.max_output_tokens
        fallbacks: dict[str, list[JsonObject]] = {
            # Votes 2 and later ask the same question, so at temperature 0 they would repeat each other.
            "temperature": [{"temperature": 0} if request.vote_number <= 2 else {}, {}],
            "limit": [{"max_completion_tokens": limit}, {"max_tokens": limit}, {}],
            "format": [{"response_format": schema}, {"response_format": {"type": "json_object"}}, {}],
            "cache": [mark_cached_prefix(body, is_deployment=is_azure), {}],
        }
        for parameter, level in self.fallback_levels.items():
            body |= fallbacks[parameter][level]
        return body


@dataclass
class ParameterNegotiator:
    """Tracks which parameters one model accepts. Thread-safe."""

    output_token_cap: int | None
    """The cap on the output limit, for providers that count the unused limit against a quota."""
    _min_output_tokens: int = _MIN_OUTPUT_TOKENS
    _fallback_levels: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_FALLBACK_COUNTS, 0))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def select_parameters(self, max_output_tokens: int) -> RequestParameters:
        output_token_cap = max(self.output_token_cap or max_output_tokens, self._min_output_tokens)
        return RequestParameters(dict(self._fallback_levels), min(max_output_tokens, output_token_cap))

    def apply_fallback(self, error_response: LLMErrorResponse, parameters: RequestParameters) -> bool:
        """Select the next fallback for a parameter named in `error_response`. Return whether one exists."""
        for parameter, pattern in _PARAMETER_PATTERNS.items():
            level = parameters.fallback_levels[parameter]
            if (
                error_response.is_bad_request
                and level < _FALLBACK_COUNTS[parameter]
                and pattern.search(error_response.search_text)
            ):
                with self._lock:
                    self._fallback_levels[parameter] = max(self._fallback_levels[parameter], level + 1)
                return True
        return False

    def reduce_output_limit(self, parameters: RequestParameters) -> bool:
        """Lower the output limit. Return whether it is now below the limit in `parameters`."""
        with self._lock:
            self.output_token_cap = min(
                self.output_token_cap or REDUCED_OUTPUT_TOKENS, parameters.max_output_tokens // 2
            )
            return max(self.output_token_cap, self._min_output_tokens) < parameters.max_output_tokens

    def increase_output_limit(self, parameters: RequestParameters) -> None:
        with self._lock:
            self._min_output_tokens = max(self._min_output_tokens, 2 * parameters.max_output_tokens)


class RetryingTransport:
    """Sends requests over `connection`, retrying transient errors with a backoff shared by all threads."""

    def __init__(
        self, model: str, connection: LLMConnection, budget: RequestBudget, redact: Callable[[str], str]
    ) -> None:
        self._model = model
        self._connection = connection
        self._budget = budget
        self._redact = redact
        self._lock = threading.Lock()
        self._negotiators: dict[str | None, ParameterNegotiator] = {}
        self._resume_time = 0.0
        self._success_count = 0
        self._consecutive_failures = 0
        self._abort_reason: Future[CompletionError] = Future()
        self._interrupted: Future[None] = Future()

    def request_completion(self, request: CompletionRequest[Any]) -> Any:
        """Return the unvalidated body of a successful response to `request`, or raise CompletionError."""
        output_token_cap = REDUCED_OUTPUT_TOKENS if self._connection.endpoint.is_azure else None
        negotiator = self._negotiators.setdefault(request.model, ParameterNegotiator(output_token_cap))
        failure_count, rate_limit_times, success_count = 0, list[float](), self._success_count
        while True:
            self._wait_for_backoff()
            parameters = negotiator.select_parameters(request.max_output_tokens)
            try:
                response = self._send_request(request, parameters)
            except ConnectionError as error:
                failure_count += 1
                cause = f"The judge's server could not be reached: {self._sanitize_message(str(error))}."
                hint = "Check judge.base_url, the network and judge.timeout."
                self._handle_failure(failure_count, CompletionError(cause, hint))
                continue
            if response.status < 300:
                with self._lock:
                    self._success_count += 1
                    self._consecutive_failures = 0
                if parameters.max_output_tokens == request.max_output_tokens or not is_truncated(
                    response.body
                ):
                    return response.body
                negotiator.increase_output_limit(parameters)
                continue
            error_response = response.error
            if self._adapt_parameters(error_response, negotiator, parameters):
                continue
            if error_response.is_rate_limit:
                # Reset the rate limit timeout while other requests succeed.
                if self._success_count > success_count:
                    rate_limit_times, success_count = [], self._success_count
                rate_limit_times.append(time.monotonic())
                if len(rate_limit_times) > MAX_ATTEMPTS:
                    negotiator.reduce_output_limit(parameters)
                self._handle_rate_limit(rate_limit_times, error_response)
            else:
                failure_count += 1
                failure = self._build_error(error_response, "Run again when the server is available.")
                self._handle_failure(failure_count, failure, error_response.retry_delay)

    def abort_requests(self, error: CompletionError) -> CompletionError:
        """Fail all later requests with `error`, unless already aborted. Return the error that applies."""
        with suppress(InvalidStateError):
            self._abort_reason.set_result(error)
        return self._copy_abort_reason()

    def _copy_abort_reason(self) -> CompletionError:
        """Return a new exception, since threads that raise the same one would share its traceback."""
        reason = self._abort_reason.result()
        return CompletionError(reason.cause, reason.hint)

    def stop(self) -> None:
        self.abort_requests(
            CompletionError("The judge was interrupted.", "Run again: completed responses are cached.")
        )
        with suppress(InvalidStateError):
            self._interrupted.set_result(None)

    def close(self) -> None:
        self._connection.close()

    def _wait_for_backoff(self) -> None:
        while not self._abort_reason.done():
            delay = self._resume_time - time.monotonic()
            if delay <= 0:
                return
            wait([self._abort_reason], delay)
        raise self._copy_abort_reason()

    def _send_request(self, request: CompletionRequest[Any], parameters: RequestParameters) -> LLMResponse:
        estimated_tokens = request.estimated_tokens
        self._budget.reserve_request(estimated_tokens)
        tokens, usd, is_estimate = TokenUsage(), None, False
        try:
            response = self._connection.post_request(
                parameters.build_body(request, self._model, self._connection.endpoint.is_azure),
                self._interrupted,
            )
            if response.status < 300:
                usage = parse_completion_usage(response.body)
                input_tokens = usage.input if usage.total_input else estimated_tokens
                tokens = TokenUsage(input_tokens, usage.cached, usage.output or ESTIMATED_OUTPUT_TOKENS)
                is_estimate = not (usage.total_input and usage.output)
                if usage.total_input:
                    # An Azure deployment's name is not that of its model.
                    model = str(get_nested(response.body, "model") or request.model or self._model)
                    usd = compute_list_price(BilledUsage(usage), model, self._connection.endpoint.url)
            return response
        finally:
            self._budget.finalize_reservation(estimated_tokens, tokens, usd, is_estimate)

    def _adapt_parameters(
        self, error_response: LLMErrorResponse, negotiator: ParameterNegotiator, parameters: RequestParameters
    ) -> bool:
        """Return True if a parameter changed, False if `error_response` is transient, or else raise."""
        if error_response.is_content_filtered:
            raise ContentFilterError(
                self._sanitize_message(error_response.message) or f"status {error_response.status}"
            )
        if (
            error_response.is_output_quota_error
            and negotiator.reduce_output_limit(parameters)
            and not error_response.is_rate_limit
        ):
            return True
        if hint := error_response.permanent_error_hint:
            raise self.abort_requests(self._build_error(error_response, hint))
        if error_response.is_context_length_error:
            raise ContextLengthError(error_response.context_limit)
        if error_response.is_transient:
            return False
        if negotiator.apply_fallback(error_response, parameters):
            return True
        if error_response.status == 403:
            # A firewall may block one trace without giving a reason.
            hint = "If every run is rejected, check the API key. Otherwise a firewall blocks this run."
            raise self._record_failure(self._build_error(error_response, hint))
        raise self._build_error(error_response, "Check judge.model and judge.base_url.")

    def _handle_rate_limit(self, rate_limit_times: list[float], error_response: LLMErrorResponse) -> None:
        if (
            len(rate_limit_times) >= MAX_RATE_LIMITED_ATTEMPTS
            and rate_limit_times[-1] - rate_limit_times[0] >= RATE_LIMIT_TIMEOUT_SECONDS
        ):
            raise self.abort_requests(
                self._build_error(error_response, "Increase the account's rate limit, or run again later.")
            )
        resume_time = time.monotonic() + self._compute_backoff(
            len(rate_limit_times), error_response.retry_delay
        )
        with self._lock:
            self._resume_time = max(self._resume_time, resume_time)

    def _handle_failure(
        self, attempt_count: int, error: CompletionError, retry_after: float | None = None
    ) -> None:
        if attempt_count < MAX_ATTEMPTS:
            wait([self._abort_reason], self._compute_backoff(attempt_count, retry_after))
            return
        raise self._record_failure(error)

    def _record_failure(self, error: CompletionError) -> CompletionError:
        with self._lock:
            self._consecutive_failures += 1
            is_down = self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES
        return self.abort_requests(error) if is_down else error

    def _compute_backoff(self, attempt_count: int, retry_after: float | None) -> float:
        if retry_after is not None and retry_after > MAX_RETRY_AFTER_SECONDS:
            raise self.abort_requests(
                CompletionError(
                    f"The judge's server requested a retry delay of {retry_after:,.0f} s.",
                    "Run again later: completed responses are cached.",
                )
            )
        backoff = min(INITIAL_BACKOFF_SECONDS * 2.0 ** min(attempt_count - 1, 20), MAX_BACKOFF_SECONDS)
        if not retry_after or retry_after < 0:
            return backoff
        # After many attempts, the exponential backoff overrides a shorter `retry_after`.
        return retry_after if attempt_count < MAX_RATE_LIMITED_ATTEMPTS else max(retry_after, backoff)

    def _build_error(self, error_response: LLMErrorResponse, hint: str) -> CompletionError:
        message = self._sanitize_message(error_response.message)
        cause = f"The judge's server answered {error_response.status}{': ' if message else ''}{message}."
        return CompletionError(cause, hint)

    def _sanitize_message(self, text: str) -> str:
        return " ".join(self._redact(text).split())[:200].rstrip(".")
