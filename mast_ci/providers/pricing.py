"""List prices, from the table bundled with genai-prices, which is never downloaded."""

from contextlib import suppress

lazy from genai_prices import Usage, calc_price

from mast_ci.providers.usage import BilledUsage


def compute_list_price(
    inference: BilledUsage,
    default_model: str,
    api_url: str | None,
    provider_id: str | None = None,
    context: dict[str, str] | None = None,
) -> float | None:
    """Return the price in US dollars of `inference` at `api_url`, or None if it is unknown.

    `context` is the provider's price context, such as the service tier.
    """
    tokens, model = inference.tokens, inference.model or default_model
    cache_write = min(inference.cache_write, tokens.input)
    usage = Usage(
        input_tokens=tokens.total_input,
        cache_read_tokens=tokens.cached,
        cache_write_tokens=cache_write,
        cache_write_1h_tokens=min(inference.cache_write_1h, cache_write),
        output_tokens=tokens.output,
    )
    # The table lists some models with a price of 0, which means unknown.
    with suppress(LookupError, ValueError):
        price = calc_price(usage, model, provider_api_url=api_url, price_context=context)
        return float(price.total_price) or None
    # Behind a gateway, only the model name identifies the provider.
    with suppress(LookupError, ValueError):
        price = calc_price(usage, model, provider_id=provider_id, price_context=context)
        return float(price.total_price) or None
    return None
