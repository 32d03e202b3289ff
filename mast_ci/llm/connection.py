"""Send cancellable HTTP requests to an OpenAI-compatible endpoint through the OpenAI SDK."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

lazy import openai

from mast_ci.errors import MastError
from mast_ci.llm.request import CompletionError, JsonObject
from mast_ci.llm.responses import LLMResponse
lazy from mast_ci.http_client import create_http_client

OPENAI_URL = "https://api.openai.com/v1"

_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")


@dataclass(frozen=True)
class LLMEndpoint:
    """The URL and API variant derived from a base URL."""

    url: str
    query: dict[str, str]
    api_version: str | None
    """Set for Azure's versioned API, which has its own paths and API key header."""
    is_azure: bool

    @classmethod
    def from_base_url(cls, base_url: str | None) -> Self:
        parts = urlsplit(base_url or OPENAI_URL)
        query = dict(parse_qsl(parts.query, keep_blank_values=True))
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        is_versioned_path = path in ("", "/openai") or "/openai/deployments/" in path
        version = query.get("api-version") if is_versioned_path else None
        is_azure = bool(version) or (parts.hostname or "").endswith(_AZURE_HOSTS)
        if is_azure and path in ("", "/openai"):
            path = "/openai" if version else "/openai/v1"
        return cls(f"{parts.scheme}://{parts.netloc}{path}", query, version, is_azure)


@dataclass(frozen=True)
class AgentEndpoint:
    """The model, OpenAI-compatible URL and credentials of an agent's model call. It is never stored."""

    model: str
    base_url: str = field(repr=False)
    api_key: str | None = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    """The headers that identify the account to the provider or to a gateway."""

    @property
    def origin(self) -> tuple[str, str]:
        return urlsplit(self.base_url)[:2]


class LLMConnection:
    """A connection to `endpoint`. The SDK is slow to import, so the first request loads it."""

    def __init__(
        self,
        endpoint: LLMEndpoint,
        api_key: str | None,
        timeout: float,
        agent_headers: Mapping[str, str] | None = None,
    ) -> None:
        """`agent_headers` is set for the agent's own credentials, which must not follow a redirect."""
        self._agent_headers = agent_headers
        self.endpoint = endpoint
        self._api_key = api_key
        self._timeout = timeout
        self._lock = threading.Lock()
        self._client: openai.OpenAI | None = None
        self._extra_headers: dict[str, Any] = {}

    def post_request(self, body: JsonObject, cancellation: Future[Any]) -> LLMResponse:
        """Send `body`. Raise ConnectionError on a network error, a timeout or `cancellation`."""
        try:
            with self._lock:
                client = self._client = self._client or self._create_client()
        except MastError as error:
            raise CompletionError(str(error)) from error
        future: Future[LLMResponse] = Future()
        # A blocked socket cannot be interrupted, so the request runs in a daemon thread.
        threading.Thread(target=self._send_request, args=(client, body, future), daemon=True).start()
        wait([future, cancellation], self._timeout, FIRST_COMPLETED)
        if not future.done():
            raise ConnectionError(f"no response within {self._timeout:g} s")
        return future.result()

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _create_client(self) -> openai.OpenAI:
        endpoint, key = self.endpoint, self._api_key or "none"
        self._extra_headers = dict.fromkeys(_get_omitted_headers(self._api_key), openai.omit)
        if self._agent_headers is not None:
            # None of the SDK's environment-derived headers was part of the agent's request.
            names = _get_omitted_headers(None) - ({"Authorization"} if self._api_key else set())
            sent_names = {name.lower() for name in self._agent_headers}
            self._extra_headers = {name: openai.omit for name in names if name.lower() not in sent_names}
            self._extra_headers |= self._agent_headers
        options: dict[str, Any] = {
            "base_url": endpoint.url,
            "default_query": endpoint.query,
            "timeout": openai.Timeout(self._timeout + 1, connect=10),
            # The budget must count every attempt, and all threads must back off together.
            "max_retries": 0,
            "http_client": create_http_client(
                limits=openai.DEFAULT_CONNECTION_LIMITS, follow_redirects=self._agent_headers is None
            ),
        }
        if not endpoint.api_version:
            return openai.OpenAI(api_key=key, default_headers={"Authorization": f"Bearer {key}"}, **options)
        # An Entra ID token is a JSON web token, and uses a different header than an API key.
        options["azure_ad_token" if key.startswith("eyJ") else "api_key"] = key
        return openai.AzureOpenAI(api_version=endpoint.api_version, **options)

    def _send_request(self, client: openai.OpenAI, body: JsonObject, future: Future[LLMResponse]) -> None:
        """Send `body` and resolve `future` with the raw response, since the SDK accepts an invalid 200."""
        try:
            try:
                create = client.chat.completions.with_raw_response.create
                # `extra_body` skips the SDK's slow type transformation of the schema.
                raw_response = create(
                    model=body["model"], messages=[], extra_body=body, extra_headers=self._extra_headers
                )
                response = raw_response.http_response
            except openai.APIStatusError as status_error:
                response = status_error.response
            future.set_result(LLMResponse.from_http(response.status_code, response.headers, response.text))
        except Exception as error:
            cause = error.__cause__ or error
            future.set_exception(ConnectionError(str(cause) or type(cause).__name__))


def _get_omitted_headers(api_key: str | None) -> set[str]:
    """Return the SDK's environment-derived headers to omit unless `api_key` is OPENAI_API_KEY.

    Those headers belong to that key, which may be intended only for the agent.
    """
    if api_key and api_key == os.environ.get("OPENAI_API_KEY", "").strip():
        return set()
    custom_headers = (
        line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    )
    names = {name for name in custom_headers if name and name.lower() not in ("authorization", "api-key")}
    return {"OpenAI-Organization", "OpenAI-Project", *names, *(() if api_key else ("Authorization",))}
