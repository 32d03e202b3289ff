"""Parse chat completions and classify provider errors, without trusting the response's structure."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from mast_ci.json_values import get_nested
from mast_ci.llm.request import CompletionError, CompletionRequest, ContextLengthError, JsonObject
from mast_ci.providers.errors import (
    INVALID_API_KEY,
    QUOTA_EXHAUSTED,
    extract_error_message,
    parse_retry_after,
)
from mast_ci.providers.registry import OPENAI_CHAT
from mast_ci.providers.sse import parse_sse_events
from mast_ci.providers.usage import TokenUsage

_CONTEXT_LENGTH_PATTERN = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long"
    r"|context (?:window|size|length)|input token count|maximum model length|string_above_max_length"
)
_CONTEXT_LIMIT_PATTERN = re.compile(
    r'(?:"n_ctx": |context length is |context size \(|model length of |tokens allowed \(|tokens > '
    r"|\(tpm\): limit )(\d{3,8})"
)
_CONTENT_FILTER_PATTERN = re.compile(
    r"content[_ ](?:filter|policy|management policy)|moderation|flagged|guardrail|prohibited_content"
)
_ACCOUNT_ERROR_PATTERN = re.compile(r"\bkey\b|api_key|permission|access|region|country")
_DAILY_LIMIT_PATTERN = re.compile(r'"quotaid": "\w*perday|free-models-per-day')
_RETRY_DELAY_PATTERN = re.compile(
    r'(?:"retrydelay": "|(?:retry|try again) (?:in|after) )((?:\d{1,9}(?:\.\d+)? ?[hms]+)+)'
)
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_API_KEY_HINT = "Check the key in MAST_JUDGE_API_KEY or OPENAI_API_KEY."
_PERMANENT_ERROR_HINTS = {
    401: _API_KEY_HINT,
    404: "Check the model's name, and the base URL, which usually ends in /v1.",
    405: "Check the base URL, which usually ends in /v1.",
}


class ContentFilterError(CompletionError):
    def __init__(self, provider_message: str) -> None:
        super().__init__(
            f"The provider's content filter rejected this run: {provider_message}.",
            "Review the run manually, or use a judge model without that filter.",
        )


@dataclass(frozen=True)
class LLMResponse:
    status: int
    headers: Mapping[str, str]
    body: Any
    """The parsed JSON, or the raw text if it is not JSON."""

    @classmethod
    def from_http(cls, status: int, headers: Mapping[str, str], body: Any) -> Self:
        """Build a response. If a gateway reports an error in a 200 `body`, derive the status from it."""
        if isinstance(body, str):
            body = _parse_json_or_text(body)
        if status >= 300 or not (error := _find_embedded_error(body)):
            return cls(status, headers, body)
        code = str(get_nested(error, "code"))
        if re.fullmatch(r"[45]\d\d", code):
            return cls(int(code), headers, {"error": error})
        text = json.dumps(error).lower()
        status = 429 if "rate_limit" in text else 400 if _CONTENT_FILTER_PATTERN.search(text) else 502
        return cls(400 if _CONTEXT_LENGTH_PATTERN.search(text) else status, headers, {"error": error})

    @property
    def error(self) -> LLMErrorResponse:
        return LLMErrorResponse(self.status, self.body, self.headers)


def _parse_json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text


def _find_embedded_error(body: Any) -> Any:
    """Return the error in `body`, in its first choice, or in one of its server-sent events."""
    parts = body if isinstance(body, list) else [body]
    if isinstance(body, str):
        parts = parse_sse_events(body.encode(errors="replace"))
    for part in parts:
        choice = get_nested(part, "choices", 0)
        if error := get_nested(part, "error") or get_nested(choice, "error"):
            return error
        if get_nested(choice, "finish_reason") == "error":
            return "The completion has finish_reason=error"
    return None


@dataclass(frozen=True)
class LLMErrorResponse:
    """Classifies an error response from any OpenAI-compatible provider."""

    status: int
    body: Any
    headers: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def search_text(self) -> str:
        """The whole body in lowercase, since providers use different fields for the error code."""
        return json.dumps(self.body).lower()

    @property
    def message(self) -> str:
        return extract_error_message(self.body)

    @property
    def is_bad_request(self) -> bool:
        return self.status in (400, 422)

    @property
    def is_content_filtered(self) -> bool:
        """True for a content filter error. It may quote the trace, so it overrides other classifications."""
        return self.status in (400, 403, 422, 451) and bool(_CONTENT_FILTER_PATTERN.search(self.search_text))

    @property
    def is_context_length_error(self) -> bool:
        if self.status == 429:
            # One request is larger than the account's tokens per minute, so waiting cannot help.
            return "request too large" in self.search_text
        is_too_long = (
            self.status in (400, 422, 500)
            and _CONTEXT_LENGTH_PATTERN.search(self.search_text)
            and not self.is_content_filtered
        )
        return self.status == 413 or bool(is_too_long)

    @property
    def context_limit(self) -> int | None:
        match = _CONTEXT_LIMIT_PATTERN.search(self.search_text)
        return int(match[1]) if match else None

    @property
    def is_rate_limit(self) -> bool:
        """True for status 429, and for OpenRouter's 402 when in-flight requests reserve all credit."""
        is_reserved = self.status == 402 and (
            "in_flight" in self.search_text or "retry-after" in self.headers
        )
        return self.status == 429 or is_reserved

    @property
    def is_transient(self) -> bool:
        return self.is_rate_limit or self.status in (408, 409) or self.status >= 500

    @property
    def is_output_quota_error(self) -> bool:
        """True if the output limit may exceed a quota: Azure's tokens per minute or OpenRouter's credit."""
        return self.status in (402, 429) and "token" in self.search_text

    @property
    def permanent_error_hint(self) -> str | None:
        """The hint for an error that every later request would also get, or None."""
        if self.is_content_filtered:
            return None
        if (self.status == 402 and not self.is_rate_limit) or QUOTA_EXHAUSTED.search(self.search_text):
            return "The account's quota is exhausted: add credit, or increase its limit."
        if self.status == 429 and _DAILY_LIMIT_PATTERN.search(self.search_text):
            return "The daily quota is exhausted: increase it, or run again tomorrow."
        if (self.status == 400 and INVALID_API_KEY.search(self.search_text)) or (
            self.status == 403 and _ACCOUNT_ERROR_PATTERN.search(self.search_text)
        ):
            return _API_KEY_HINT
        return _PERMANENT_ERROR_HINTS.get(self.status)

    @property
    def retry_delay(self) -> float | None:
        """The requested delay in seconds, from the headers or else from the body."""
        if (seconds := parse_retry_after(self.headers)) is not None or not (
            match := _RETRY_DELAY_PATTERN.search(self.search_text)
        ):
            return seconds
        parts = re.findall(r"([\d.]+) ?(ms|[hms])", match[1])
        return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)


_THINKING_START_PATTERN = re.compile(r"\s*<(?:think|thinking|reasoning)>")
_OBJECT_OR_THINKING_END_PATTERN = re.compile(r'\{\s*"|</(?:think|thinking|reasoning)>')
_MAX_DECODE_FAILURES = 200
_DENSE_TOKEN_PATTERN = re.compile(r"[A-Za-z]{1,6}|[\u00c0-\u2dff]{1,3}|\S")
"""Approximates the least efficient tokenizers, in which each digit and symbol is a token."""
_decoder = json.JSONDecoder(strict=False)


def parse_completion_usage(completion: Any) -> TokenUsage:
    """Return the usage that `completion` reports. A count that it omits is 0."""
    usage = OPENAI_CHAT.parse_usage(completion) if isinstance(completion, dict) else None
    return usage or TokenUsage()


def is_truncated(completion: Any) -> bool:
    return bool(get_nested(completion, "choices", 0, "finish_reason") == "length")


def extract_json_objects(completion: Any) -> list[JsonObject]:
    """Return the JSON objects in the final answer of `completion`. Raise ValueError if it is incomplete."""
    choice = get_nested(completion, "choices", 0)
    if is_truncated(completion):
        raise ValueError("it was truncated at the output limit (finish_reason=length)")
    if get_nested(choice, "finish_reason") == "content_filter":
        raise ContentFilterError("finish_reason=content_filter")
    if get_nested(choice, "message", "refusal"):
        raise ValueError("the model refused")
    content = get_nested(choice, "message", "content")
    if isinstance(content, list):
        content = "".join(
            str(get_nested(part, "text")) for part in content if get_nested(part, "type") == "text"
        )
    if not isinstance(content, str) or not content.strip():
        raise ValueError("its message content is empty")
    return _parse_objects_after_thinking(content)


def _parse_objects_after_thinking(text: str) -> list[JsonObject]:
    objects: list[JsonObject] = []
    is_thinking, has_invalid_json = bool(_THINKING_START_PATTERN.match(text)), False
    position = failure_count = 0
    while match := _OBJECT_OR_THINKING_END_PATTERN.search(text, position):
        position = match.end()
        if match[0].startswith("<"):
            objects, is_thinking, has_invalid_json = [], False, False
            continue
        try:
            decoded_object, position = _decoder.raw_decode(text, match.start())
            objects.append(decoded_object)
        except ValueError, RecursionError:
            # A later valid object may be trace content quoted inside the invalid one.
            has_invalid_json, failure_count = True, failure_count + 1
            if failure_count > _MAX_DECODE_FAILURES or not text[: match.start()].strip():
                break
    if has_invalid_json:
        raise ValueError("it contains invalid JSON")
    if is_thinking or not objects:
        raise ValueError("it contains no JSON object")
    return objects


def check_prompt_truncation(completion: Any, request: CompletionRequest[Any], context_tokens: int) -> None:
    """Raise CompletionError if the token count of `completion` shows that the prompt was truncated."""
    reported_tokens = parse_completion_usage(completion).total_input
    # A prompt this short fits any context, so a low count is only a gateway's estimate.
    if not reported_tokens or request.estimated_tokens < 1024:
        return
    text = request.system_prompt + request.user_prompt
    if _is_truncated_by_ollama(reported_tokens, text, context_tokens):
        raise ContextLengthError(2 * (reported_tokens - 2))
    if _is_token_count_too_low(reported_tokens, text):
        raise CompletionError(
            "The server truncated the prompt: its `prompt_tokens` is far below the size of the request.",
            "Increase its context (OLLAMA_CONTEXT_LENGTH for Ollama), and set judge.context_tokens to match.",
        )


def _is_truncated_by_ollama(tokens: int, text: str, context_tokens: int) -> bool:
    """Return whether `tokens` is what Ollama keeps of an oversized prompt: about half the context."""
    has_ollama_signature = tokens == context_tokens - (context_tokens - 4) // 2 or (
        tokens > 2 and tokens % 2048 == 2
    )
    return has_ollama_signature and len(_DENSE_TOKEN_PATTERN.findall(text)) > 1.5 * tokens


def _is_token_count_too_low(tokens: int, text: str) -> bool:
    """Return whether `tokens` is too low for `text`.

    Text has 3 to 4.5 characters per token. The threshold is stricter if `tokens` is near a power of two,
    which is a typical context length.
    """
    if tokens >= 2047 and 1 in (tokens.bit_count(), (tokens + 1).bit_count()):
        return tokens * 5 < len(text)
    # Padding has many more characters per token, but each word takes at least one token.
    return tokens * 7 < len(text) and tokens < len(re.findall(r"\w+|[^\w\s]+", text))
