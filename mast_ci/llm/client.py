"""Resolve completion requests from the cache, a batch file or the provider."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from mast_ci.config.judge import JudgeSettings
from mast_ci.errors import MastError
from mast_ci.files import MIB, compute_fingerprint, read_bytes, write_atomically
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.llm.batch import BatchResponses, write_batch_requests
from mast_ci.llm.budget import ESTIMATED_OUTPUT_TOKENS, RequestBudget
from mast_ci.llm.connection import AgentEndpoint, LLMConnection, LLMEndpoint
from mast_ci.llm.prompt_cache import mark_cached_prefix
from mast_ci.llm.request import (
    CompletionError,
    CompletionRequest,
    ContextLengthError,
    InvalidResponseError,
    JsonObject,
)
from mast_ci.llm.responses import (
    ContentFilterError,
    LLMResponse,
    check_prompt_truncation,
    extract_json_objects,
    parse_completion_usage,
)
from mast_ci.llm.transport import RetryingTransport
from mast_ci.results.findings import JudgeUsage
from mast_ci.traces.redaction.redactor import Redactor


class CompletionCache:
    """One JSON file for each request, with a `reply`, an `overflow` limit or a `rejected` count."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory / "judge"
        self.write_error: str | None = None
        """The message of the last failed write. Responses are still used if they cannot be cached."""

    def get_entry(self, key: str) -> JsonObject:
        """Return the entry for `key`, or an empty dict if it is missing, corrupt or of another version."""
        with suppress(MastError, ValueError, RecursionError):
            entry = json.loads(read_bytes(self._get_path(key), 16 * MIB))
            if isinstance(entry, dict) and entry.get("version") == FORMAT_VERSION and entry.get("key") == key:
                return entry
        return {}

    def put_entry(self, key: str, **content: object) -> None:
        try:
            write_atomically(
                self._get_path(key), json.dumps({"version": FORMAT_VERSION, "key": key, **content})
            )
        except MastError as error:
            self.write_error = f"The judge's cache in {self._directory} {error.cause}. {error.remedy}"

    def remove_entry(self, key: str) -> None:
        with suppress(OSError):
            self._get_path(key).unlink()

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}.json"


@dataclass(frozen=True)
class RequestRouting:
    """The destination of requests that miss the cache. The default is the live provider."""

    dry_run: bool = False
    batch_out: Path | None = None
    batch_in: Sequence[Path] = ()


class LLMClient:
    """A thread-safe completion client that returns and caches only validated responses."""

    def __init__(
        self,
        settings: JudgeSettings,
        *,
        api_key: str | None,
        cache_dir: Path,
        redactor: Redactor,
        routing: RequestRouting,
    ) -> None:
        self._model = settings.model or ""
        self._context_tokens = settings.context_tokens
        self._timeout = settings.timeout
        self._api_key = api_key
        self._redactor = redactor
        self._routing = routing
        self._cache = CompletionCache(cache_dir)
        self._budget = RequestBudget(settings.budget)
        connection = LLMConnection(LLMEndpoint.from_base_url(settings.base_url), api_key, settings.timeout)
        self._transport = RetryingTransport(self._model, connection, self._budget, self.redact_text)
        if not api_key and not settings.base_url:
            self._transport.abort_requests(
                CompletionError(
                    "The judge has no key.",
                    "Set MAST_JUDGE_API_KEY or OPENAI_API_KEY, or set judge.base_url to a local server. "
                    "A pull request from a fork gets no secrets.",
                )
            )
        self._offline = bool(routing.dry_run or routing.batch_out or (routing.batch_in and not api_key))
        self._batch_responses = BatchResponses(routing.batch_in)
        self._pending_requests: dict[str, CompletionRequest[Any]] = {}
        self._unwritten_count = 0
        self._is_stopped = False
        self._lock = threading.Lock()
        self._request_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def connect_agent_endpoint(self, endpoint: AgentEndpoint) -> None:
        """Use the model, URL and key of `endpoint`. Call it before the first request."""
        connection = LLMConnection(
            LLMEndpoint.from_base_url(endpoint.base_url), endpoint.api_key, self._timeout, endpoint.headers
        )
        self._model, self._api_key = endpoint.model, endpoint.api_key
        self._transport = RetryingTransport(self._model, connection, self._budget, self.redact_text)
        if self._is_stopped:
            self._transport.stop()

    def complete_request[T](self, request: CompletionRequest[T]) -> T:
        """Return the parsed response to `request`.

        Raise CompletionError, or its subclass ContextLengthError if a shorter request may succeed.
        """
        key = self._compute_cache_key(request)
        with self._lock:
            request_lock = self._request_locks.setdefault(key, threading.Lock())
        # Concurrent identical requests wait on this lock, and then hit the cache.
        with request_lock:
            try:
                return self._resolve_request(key, request)
            finally:
                for attempt in (1, 2):
                    self._batch_responses.record_status(f"{key}-{attempt}", "already known")

    def evict_request(self, request: CompletionRequest[Any]) -> None:
        """Remove the cache entry for `request`, so that it is retried once the context is enlarged."""
        self._cache.remove_entry(self._compute_cache_key(request))

    def redact_text(self, text: str) -> str:
        return self._redactor.redact_text(self._redact_api_key(text))

    @property
    def usage(self) -> JudgeUsage:
        return self._budget.usage

    @property
    def notes(self) -> list[str]:
        batch_summary = self._routing.batch_in and self._batch_responses.summary
        return [
            note
            for note in (batch_summary, self._describe_pending_requests(), self._cache.write_error)
            if note
        ]

    def stop(self) -> None:
        self._is_stopped = True
        self._transport.stop()

    def close(self) -> None:
        self._transport.close()
        if self._routing.batch_out and not self._routing.dry_run:
            bodies = {
                custom_id: mark_cached_prefix(request.build_body(self._model))
                for custom_id, request in self._pending_requests.items()
            }
            self._unwritten_count = write_batch_requests(self._routing.batch_out, bodies)

    def _compute_cache_key(self, request: CompletionRequest[Any]) -> str:
        """Return the cache key of `request`. Messages are hashed directly, which is faster than JSON."""
        body = request.build_body(self._model)
        content_hashes = [sha256(message["content"].encode()).hexdigest() for message in body["messages"]]
        return compute_fingerprint(body | {"messages": content_hashes})

    def _resolve_request[T](self, key: str, request: CompletionRequest[T]) -> T:
        entry = self._cache.get_entry(key)
        if isinstance(entry.get("reply"), dict):
            with suppress(ValueError):
                result = request.parse_response(entry["reply"])
                self._budget.record_cache_hit()
                return result
        if isinstance(context_limit := entry.get("overflow"), int):
            raise ContextLengthError(context_limit or None)
        # A batch retry happens in a later command, so the cache records the number of rejected attempts.
        rejected_attempts = entry.get("rejected") if self._offline else 0
        try:
            return self._request_with_retry(
                key, request, rejected_attempts if isinstance(rejected_attempts, int) else 0
            )
        except ContextLengthError as error:
            self._cache.put_entry(key, overflow=error.context_limit or 0)
            raise

    def _request_with_retry[T](self, key: str, request: CompletionRequest[T], rejected_attempts: int) -> T:
        used_attempts = max(rejected_attempts, 1 if self._batch_responses.get_response(f"{key}-2") else 0)
        rejection_reason = "it was rejected in an earlier batch, and only a live request retries it"
        for attempt in (1, 2):
            custom_id = f"{key}-{attempt}"
            attempt_request = request if attempt == 1 else request.retry_request
            batch_response = self._get_batch_response(custom_id)
            if attempt <= used_attempts and not batch_response:
                continue
            try:
                completion = (
                    self._unwrap_batch_response(batch_response)
                    if batch_response
                    else self._send_request(custom_id, attempt_request)
                )
                response_data = self._validate_completion(completion, attempt_request)
            except (ValueError, CompletionError) as error:
                if batch_response:
                    self._batch_responses.record_status(custom_id, "rejected")
                    self._cache.put_entry(
                        key, rejected=max(attempt, used_attempts) if isinstance(error, ValueError) else 2
                    )
                if isinstance(error, CompletionError):
                    raise
                rejection_reason = str(error)
            else:
                self._batch_responses.record_status(custom_id, "imported")
                self._cache.put_entry(key, reply=response_data)
                return request.parse_response(response_data)
        raise CompletionError(
            f"The judge's response was invalid in both attempts: {rejection_reason}.",
            "Name a model that supports JSON Schema output in judge.model, and check any judge.base_url.",
        )

    def _send_request(self, custom_id: str, request: CompletionRequest[Any]) -> Any:
        if not self._offline:
            return self._transport.request_completion(request)
        if self._routing.dry_run:
            self._pending_requests[custom_id] = request
            raise CompletionError("This was a dry run.", "Run without --dry-run to judge.")
        if self._routing.batch_out:
            if custom_id not in self._pending_requests:
                self._budget.reserve_request(request.estimated_tokens)
                self._pending_requests[custom_id] = request
            raise CompletionError(
                "A request is pending in the --batch-out file.", "Pass the batch's output to --batch-in."
            )
        raise CompletionError(
            "The --batch-in files have no response to a request.",
            "Add --batch-out to write the pending requests.",
        )

    def _get_batch_response(self, custom_id: str) -> LLMResponse | None:
        """Return the imported response for `custom_id`, or None if it is missing or still pending."""
        response = self._batch_responses.get_response(custom_id)
        if response and response.status >= 300:
            provider_error = response.error
            if (
                provider_error.is_transient or provider_error.permanent_error_hint
            ) and not provider_error.is_context_length_error:
                self._batch_responses.record_status(custom_id, "failed at the provider")
                return None
        return response

    def _unwrap_batch_response(self, response: LLMResponse) -> Any:
        provider_error = response.error
        if provider_error.is_content_filtered:
            raise ContentFilterError(f"{self.redact_text(provider_error.message):.200}".rstrip("."))
        if provider_error.is_context_length_error:
            raise ContextLengthError(provider_error.context_limit)
        if response.status >= 300:
            raise ValueError(
                f"the provider answered {response.status}: {self.redact_text(provider_error.message):.200}"
            )
        self._budget.record_usage(parse_completion_usage(response.body), usd=None)
        return response.body

    def _validate_completion(self, completion: Any, request: CompletionRequest[Any]) -> JsonObject:
        """Return the single valid, redacted JSON object in `completion`, or raise ValueError."""
        check_prompt_truncation(completion, request, self._context_tokens)
        valid_responses: dict[str, JsonObject] = {}
        rejection_reason = "it does not match the schema"
        for candidate in extract_json_objects(completion):
            try:
                text = self._redact_api_key(json.dumps(self._redactor.redact_value(candidate)))
                request.parse_response(response_data := json.loads(text))
                valid_responses[text] = response_data
            except (ValueError, RecursionError) as error:
                rejection_reason = str(error) if isinstance(error, InvalidResponseError) else rejection_reason
        # With two valid objects, either could be copied from the trace, so the response is ambiguous.
        if len(valid_responses) != 1:
            raise ValueError(
                "it contains several valid JSON objects" if valid_responses else rejection_reason
            )
        return valid_responses.popitem()[1]

    def _redact_api_key(self, text: str) -> str:
        # A short key is a local server's placeholder, and may be an ordinary word.
        return (
            text.replace(self._api_key, "[redacted]") if self._api_key and len(self._api_key) >= 12 else text
        )

    def _describe_pending_requests(self) -> str | None:
        requests = len(self._pending_requests)
        tokens = sum(request.estimated_tokens for request in self._pending_requests.values())
        pending = (
            f"{requests:,} request{'' if requests == 1 else 's'} of about {tokens:,} input tokens in all"
        )
        if self._routing.dry_run:
            return (
                f"Dry run: the judge would send {pending}, and get about "
                f"{requests * ESTIMATED_OUTPUT_TOKENS:,} output tokens. "
                f"Cached responses: {self.usage.cached:,}. This excludes votes and reasoning tokens."
            )
        if not self._routing.batch_out:
            return None
        if not requests:
            return f"No request is pending, so {self._routing.batch_out} is empty."
        if self._unwritten_count:
            return (
                f"Wrote {requests - self._unwritten_count:,} of {pending} to {self._routing.batch_out}, "
                "which is the batch limit. Pass its output to --batch-in, with --batch-out for the rest."
            )
        return f"Wrote {pending} to {self._routing.batch_out}. Pass the batch's output to --batch-in."
