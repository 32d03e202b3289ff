"""REST client for GitHub and GitLab, with pagination, retries and rate limits."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, Self

import httpx2
from pydantic import ValidationError

from mast_ci import __version__
from mast_ci.errors import MastError
from mast_ci.files import MIB
from mast_ci.http_client import create_http_client
from mast_ci.results.record import Record
from mast_ci.wording import truncate_line

PAGE_SIZE = 100
MAX_PAGES = 100
MAX_ATTEMPTS = 3
MAX_WAIT_SECONDS = 130.0
"""The total rate-limit delay for all requests. It covers two of GitHub's 60-second delays."""
TIMEOUT_SECONDS = 30

_RETRY_HINT = "Run the job again later."


class PlatformAPIError(MastError):
    """A request to the GitHub or GitLab API failed."""


class PermissionDeniedError(PlatformAPIError):
    """The token lacks a permission."""


class ResourceNotFoundError(PlatformAPIError):
    """The resource does not exist, has expired, or is not visible to the token."""


class PlatformUnavailableError(PlatformAPIError):
    """A server or network error. A mutating request may still have taken effect."""


class RestClient:
    """A client that sends its token only to the API at `url`."""

    def __init__(
        self, url: str, token: str, headers: Mapping[str, str], sleep: Callable[[float], None] = time.sleep
    ) -> None:
        """Create a client. `headers` contain `token`, which is passed separately for redaction in errors."""
        if not (token.isascii() and token.isprintable()):
            raise PlatformAPIError("The token contains non-ASCII or control characters", "Set it again.")
        self.url = url.rstrip("/")
        self._token = token
        self._headers = headers
        self._sleep = sleep
        self._remaining_wait_seconds = MAX_WAIT_SECONDS
        try:
            self._client = create_http_client(
                timeout=TIMEOUT_SECONDS, headers={"User-Agent": f"mast-ci/{__version__}"}
            )
        except MastError as error:
            raise PlatformAPIError(error.cause, error.remedy) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def get_record[R: Record](self, record_type: type[R], path: str) -> R:
        return self.send_request(record_type, "GET", path)

    def send_request[R: Record](self, record_type: type[R], method: str, path: str, body: object = None) -> R:
        """Send a request and parse the response as `record_type`. `path` is API-relative or a full URL."""
        response = self._request_with_retries(method, path if "://" in path else self.url + path, body)
        return _validate_record(record_type, _parse_json(response), response)

    def iter_records[R: Record](
        self, record_type: type[R], path: str, *, items_key: str | None = None, **query: str
    ) -> Iterator[R]:
        """Yield the items of a paginated list lazily. `items_key` is the response key that holds them."""
        url = f"{self.url}{path}?{httpx2.QueryParams({**query, 'per_page': PAGE_SIZE})}"
        for _ in range(MAX_PAGES):
            response = self._request_with_retries("GET", url)
            page = _parse_json(response)
            items = page.get(items_key) if items_key and isinstance(page, dict) else page
            if not isinstance(items, list):
                raise _build_invalid_response_error(response)
            yield from (_validate_record(record_type, item, response) for item in items)
            if "next" not in response.links:
                return
            # Behind a proxy the link can name another host, which must not receive the token.
            url = f"{self.url}{path}?{response.links['next']['url'].partition('?')[2]}"
        raise PlatformAPIError(f"{path} lists more than {MAX_PAGES * PAGE_SIZE:,} items, which is the limit")

    def download_file(self, path: str, target: IO[bytes], max_bytes: int) -> None:
        """Download `path` to `target`, following its redirect to signed storage without the token."""
        try:
            self._download_once(path, target, max_bytes)
        except PlatformUnavailableError:
            target.seek(0)
            target.truncate()
            self._download_once(path, target, max_bytes)

    def _download_once(self, path: str, target: IO[bytes], max_bytes: int) -> None:
        redirect = self._request_with_retries("GET", self.url + path, allow_redirect=True)
        location = redirect.url.join(redirect.headers.get("location", ""))
        try:
            with self._client.stream("GET", location, follow_redirects=True) as response:
                if not response.is_success:
                    raise PlatformUnavailableError(
                        f"The storage server for {path} returned HTTP {response.status_code}", _RETRY_HINT
                    )
                for chunk in response.iter_bytes():
                    target.write(chunk)
                    if target.tell() > max_bytes:
                        raise PlatformAPIError(
                            f"The download is larger than the limit of {max_bytes // MIB} MiB"
                        )
        except httpx2.HTTPError as error:
            raise PlatformUnavailableError(
                f"The download of {path} was interrupted: {type(error).__name__}", _RETRY_HINT
            ) from error

    def _request_with_retries(
        self, method: str, url: str, body: object = None, allow_redirect: bool = False
    ) -> httpx2.Response:
        attempt = 0
        while True:
            attempt += 1
            try:
                response = self._request_once(method, url, body)
            except PlatformUnavailableError:
                if method == "POST" or attempt == MAX_ATTEMPTS:
                    raise
                self._sleep(attempt / 2)
                continue
            if response.is_success or (allow_redirect and response.has_redirect_location):
                return response
            delay = _get_rate_limit_delay(response)
            if delay is None:
                raise self._build_error(response)
            if delay > self._remaining_wait_seconds or attempt == MAX_ATTEMPTS:
                cause = f"{response.url.host} is rate-limiting requests for another {delay:.0f} s"
                raise PlatformAPIError(cause, _RETRY_HINT)
            self._remaining_wait_seconds -= delay
            self._sleep(delay)

    def _request_once(self, method: str, url: str, body: object) -> httpx2.Response:
        try:
            response = self._client.request(method, url, json=body, headers=self._headers)
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol) as error:
            raise PlatformAPIError(
                f"'{self.url}' is not a valid API URL", "Start it with https://."
            ) from error
        except httpx2.HTTPError as error:
            raise PlatformUnavailableError(
                f"{self.url} cannot be reached: {error or type(error).__name__}", _RETRY_HINT
            ) from error
        if response.is_server_error:
            raise self._build_error(response)
        return response

    def _build_error(self, response: httpx2.Response) -> PlatformAPIError:
        detail = response.reason_phrase
        with suppress(ValueError, KeyError, TypeError):
            detail = str(response.json()["message"])
        detail = truncate_line(detail.replace(self._token, "***"), 200)
        cause = (
            f"{response.request.method} {response.url.path} returned HTTP {response.status_code}: {detail}"
        )
        if response.is_server_error:
            return PlatformUnavailableError(cause, _RETRY_HINT)
        if response.status_code == 401:
            return PlatformAPIError(cause, "Check that the token is correct and has not expired.")
        if response.status_code in (404, 410):
            return ResourceNotFoundError(cause, "Check that it exists and that the token has access.")
        return PermissionDeniedError(cause) if response.status_code == 403 else PlatformAPIError(cause)


def _get_rate_limit_delay(response: httpx2.Response) -> float | None:
    """Return the seconds to wait, or None if `response` is not a rate limit, such as a permission error."""
    if response.status_code not in (403, 429):
        return None
    headers = response.headers
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(1.0, float(headers["x-ratelimit-reset"]) - time.time())
    return 60.0 if response.status_code == 429 or "rate limit" in response.text.lower() else None


def _parse_json(response: httpx2.Response) -> Any:
    try:
        return response.json()
    except (ValueError, RecursionError) as error:
        raise _build_invalid_response_error(response) from error


def _validate_record[R: Record](record_type: type[R], data: object, response: httpx2.Response) -> R:
    try:
        return record_type.model_validate(data)
    except ValidationError as error:
        raise _build_invalid_response_error(response) from error


def _build_invalid_response_error(response: httpx2.Response) -> PlatformAPIError:
    cause = f"{response.url.path} returned a response that is not the expected JSON"
    return PlatformAPIError(cause, "Check the API URL and the proxy settings.")
