"""The HTTP client for the judge and the CI platforms. It is the library that the OpenAI SDK depends on."""

from typing import Any

import httpx2

from mast_ci.errors import MastError


def create_http_client(**options: Any) -> httpx2.Client:
    """Return a client built with `options`. Raises MastError for invalid proxy or certificate settings."""
    try:
        return httpx2.Client(**options)
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        # The exception message can contain the proxy's password.
        raise MastError(
            f"The proxy or certificate settings cannot be used: {type(error).__name__}",
            "Check HTTPS_PROXY, ALL_PROXY, NO_PROXY and SSL_CERT_FILE. A SOCKS proxy is not supported.",
        ) from error
