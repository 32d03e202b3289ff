"""The errors of model providers, which agree on no field and no wording."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from mast_ci.json_values import get_nested

# Whole codes and phrases, since an error may also quote the name of a tool, such as `get_credit_balance`.
QUOTA_EXHAUSTED = re.compile(
    r"(?i)insufficient_quota|credit_balance_exhausted|credit balance is too low|spend_limit_exceeded"
    r"|billing_hard_limit|billing_not_active"
    r"|enforced_spend_limit_reached|reached your specified (?:workspace )?API usage limits"
)
INVALID_API_KEY = re.compile(r"(?i)API key not valid|API_KEY_INVALID|pass a valid API key")
"""Gemini answers a bad key with status 400."""


def extract_error_message(body: Any) -> str:
    body = body[0] if isinstance(body, list) and body else body
    candidates = (
        get_nested(body, "error", "message"),
        get_nested(body, "error"),
        get_nested(body, "message"),
        get_nested(body, "detail"),
    )
    return next((message for message in (*candidates, body) if isinstance(message, str)), "")


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from `retry-after-ms` or `retry-after` in `headers`."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
