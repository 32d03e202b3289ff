"""Token usage, and the parsers of usage objects that several providers or frameworks share."""

from dataclasses import dataclass
from typing import Any

from mast_ci.json_values import get_first, get_nested, to_count


@dataclass(frozen=True)
class TokenUsage:
    """The token counts of one model call, or a sum of them."""

    input: int = 0
    """Input tokens that were not read from the provider's cache."""
    cached: int = 0
    """Input tokens that were read from the provider's cache."""
    output: int = 0
    """Output tokens, reasoning included."""

    @property
    def total_input(self) -> int:
        return self.input + self.cached

    @property
    def total(self) -> int:
        return self.total_input + self.output

    def __add__(self, other: TokenUsage) -> TokenUsage:
        return TokenUsage(self.input + other.input, self.cached + other.cached, self.output + other.output)


@dataclass(frozen=True)
class BilledUsage:
    """The tokens of one inference within a model call, with the details that determine their price."""

    tokens: TokenUsage
    model: str | None = None
    """The model that ran the inference, if it differs from the model of the call."""
    cache_write: int = 0
    """The part of `tokens.input` that was written to the provider's cache."""
    cache_write_1h: int = 0
    """The part of `cache_write` that is cached for one hour."""


def get_count(value: Any, *keys: str) -> int:
    """Return the non-negative integer at the path `keys` in `value`, or 0 if there is none."""
    return to_count(get_nested(value, *keys)) or 0


def parse_openai_usage(usage: Any) -> TokenUsage | None:
    """Parse the `usage` object of a chat completion or of the Responses API.

    Servers mix the key names of the two APIs, and some count reasoning tokens only in the total.
    """
    if not isinstance(usage, dict):
        return None
    total_input = get_count(get_first(usage, "prompt_tokens", "input_tokens"))
    details = get_first(usage, "prompt_tokens_details", "input_tokens_details")
    cache_hits = get_count(details, "cached_tokens") or get_count(
        get_first(usage, "prompt_cache_hit_tokens", "cache_read_input_tokens")
    )
    cached = min(total_input, cache_hits)
    output = get_count(get_first(usage, "completion_tokens", "output_tokens"))
    implied_output = get_count(usage, "total_tokens") - total_input if total_input else 0
    return TokenUsage(total_input - cached, cached, max(output, implied_output))


def get_cache_write_counts(usage: Any) -> tuple[int, int]:
    """Return the tokens that `usage` reports as written to the cache: in total, and for one hour."""
    if not isinstance(usage, dict):
        return 0, 0
    details = get_first(usage, "prompt_tokens_details", "input_tokens_details")
    total = get_count(details, "cache_write_tokens") or get_count(
        get_first(usage, "cache_creation_input_tokens", "cacheWriteInputTokens")
    )
    return total, get_count(usage, "cache_creation", "ephemeral_1h_input_tokens")


def get_total_tokens(usage: Any) -> int:
    """Return the total of a `usage` object that a framework logged without naming its provider, or 0."""
    if not isinstance(usage, dict):
        return 0
    if total := to_count(
        get_first(usage, "total_tokens", "totalTokens", "total_token_count", "totalTokenCount")
    ):
        return total
    counts = (
        get_first(usage, "input_tokens", "prompt_tokens", "request_tokens"),
        get_first(usage, "output_tokens", "completion_tokens", "response_tokens"),
        usage.get("cache_creation_input_tokens"),
        usage.get("cache_read_input_tokens"),
    )
    return sum(to_count(count) or 0 for count in counts)
