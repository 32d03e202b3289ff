"""The HTTP client for requests made on the agent's behalf, which honors the agent's proxy variables."""

import re
from collections.abc import Mapping
from urllib import request
from urllib.parse import urlsplit

import aiohttp

_LOOPBACK = re.compile(r"localhost|127(?:\.\d+){3}|::1|0\.0\.0\.0")
_CONNECT_TIMEOUT_SECONDS = 30
_KEEPALIVE_SECONDS = 4
"""Below the 5 s idle timeout of many servers, so that a request does not race with a close."""


def create_client_session(*, cookies: bool, keep_alive: bool = True) -> aiohttp.ClientSession:
    """Create a session without a total timeout. A session shared by runs needs `cookies=False`."""
    connector = (
        aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
        if keep_alive
        else aiohttp.TCPConnector(limit=0, force_close=True)
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.CookieJar(unsafe=True) if cookies else aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_SECONDS),
    )


def get_web_proxy(url: str, environment: Mapping[str, str]) -> str | None:
    """Return the web proxy that `environment` configures for `url`, if any."""

    def get_variable(name: str) -> str:
        return environment.get(name) or environment.get(name.upper(), "")

    parts = urlsplit(url)
    proxy = get_variable(f"{parts.scheme}_proxy") or get_variable("all_proxy")
    if not proxy or _LOOPBACK.fullmatch(parts.hostname or ""):
        return None
    if request.proxy_bypass_environment(get_host(url), {"no": get_variable("no_proxy")}):  # type: ignore[attr-defined]
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def get_host(url: str) -> str:
    """Return the host and port of `url`, without credentials, path or query."""
    return urlsplit(url).netloc.rpartition("@")[2]


def describe_connection_error(error: Exception) -> str:
    """Describe `error` without the URL, whose query may contain a secret."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(error.certificate_error)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the web proxy returned status {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"no connection to {error.host}:{error.port}"
    return type(error).__name__
