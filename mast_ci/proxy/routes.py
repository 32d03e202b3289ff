"""The environment variables that route an agent's SDK clients and OTLP exporters to the capture server."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

from mast_ci.config.agent import UpstreamSettings
from mast_ci.config.secrets import read_env_file, read_env_files
from mast_ci.errors import MastError
from mast_ci.parsing.field_types import check_url

BEDROCK_URL_VARIABLE = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
BEDROCK_KEY_VARIABLE = "AWS_BEARER_TOKEN_BEDROCK"

_OPENAI_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
_ANTHROPIC_VARIABLES = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE")
_OPENAI_URL = "https://api.openai.com/v1"
_AZURE_VARIABLE = "AZURE_OPENAI_ENDPOINT"
_AZURE_TARGET = re.compile(r"^(?:/openai)?/deployments/|[?&]api-version=")
_GEMINI_VARIABLE = "GOOGLE_GEMINI_BASE_URL"
_GEMINI_URL = "https://generativelanguage.googleapis.com"
_LITELLM_GEMINI_VARIABLE = "GEMINI_API_BASE"
_LITELLM_AZURE_VARIABLE = "AZURE_API_BASE"
_ANTHROPIC_BEDROCK_VARIABLE = "ANTHROPIC_BEDROCK_BASE_URL"
_MANTLE_VARIABLE = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL"
_OLLAMA_VARIABLE = "OLLAMA_HOST"
_LITELLM_OLLAMA_VARIABLE = "OLLAMA_API_BASE"
_OLLAMA_PORT = 11434
_OLLAMA_URL = f"http://127.0.0.1:{_OLLAMA_PORT}"
_VARIABLES_WITHOUT_DEFAULT = (
    *(_AZURE_VARIABLE, _LITELLM_AZURE_VARIABLE, "GOOGLE_VERTEX_BASE_URL"),
    *("ANTHROPIC_VERTEX_BASE_URL", "ANTHROPIC_FOUNDRY_BASE_URL"),
)
"""These URLs are account-specific, so they are routed only if they are set."""

_URL_VARIABLES_BY_KEY = {
    "OPENAI_API_KEY": _OPENAI_VARIABLES,
    "ANTHROPIC_API_KEY": _ANTHROPIC_VARIABLES,
    "ANTHROPIC_AUTH_TOKEN": _ANTHROPIC_VARIABLES,
    "GEMINI_API_KEY": (_GEMINI_VARIABLE, _LITELLM_GEMINI_VARIABLE),
    "GOOGLE_API_KEY": (_GEMINI_VARIABLE,),
    "AZURE_OPENAI_API_KEY": (_AZURE_VARIABLE,),
    "AZURE_API_KEY": (_LITELLM_AZURE_VARIABLE,),
    BEDROCK_KEY_VARIABLE: (_ANTHROPIC_BEDROCK_VARIABLE, _MANTLE_VARIABLE),
}
_KEYLESS_VARIABLES = (_OLLAMA_VARIABLE, _LITELLM_OLLAMA_VARIABLE)

_FETCH_REDIRECT_SCRIPT = Path(__file__).with_name("redirect_fetch.cjs")
_FETCH_PREFIXES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    _GEMINI_VARIABLE: ((_GEMINI_URL,), ("/v1beta/",)),
    _OLLAMA_VARIABLE: ((_OLLAMA_URL, f"http://localhost:{_OLLAMA_PORT}"), ("/",)),
    # These variables often name another vendor, which must not get the key of a call to the default URL.
    _OPENAI_VARIABLES[0]: ((), ("/chat/completions", "/responses")),
    _ANTHROPIC_VARIABLES[0]: ((), ("/v1/messages",)),
}
"""For Node.js clients that read no variable: the base URLs besides the upstream, and the path prefixes."""

_API_VERSION = re.compile(r"/v\d\w*/")

_OTEL_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT"
_OTEL_CONTENT = {
    "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
}
_OTEL_DEFAULTS = {
    "OTEL_METRICS_EXPORTER": "none",
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "100000",
    # Soon, so that a run which is killed at its time limit still shows what it did.
    "OTEL_BSP_SCHEDULE_DELAY": "200",
    "OTEL_BLRP_SCHEDULE_DELAY": "200",
}


@dataclass(frozen=True)
class ProxyRoute:
    """The upstream URL of one base URL variable. Two variables may point to different servers."""

    variable: str
    upstream: str
    default_version: str = ""
    """The path segment that is added to a request path that has no API version, such as `/v1beta`."""
    exported_suffix: str = ""
    """The end of the original URL that stays in the variable, because the client inspects it."""

    @property
    def prefix(self) -> str:
        return self.variable.lower() + ("/v1" if self.variable in _OPENAI_VARIABLES else "")

    def build_upstream_url(self, path: str) -> str:
        base, _, fixed_query = self.upstream.partition("?")
        base = base.rstrip("/")
        if (
            self.variable in _ANTHROPIC_VARIABLES
            and path.startswith("/messages")
            and not base.endswith("/v1")
        ):
            # Some clients assume that this variable ends in /v1.
            base += "/v1"
        if not _API_VERSION.search(f"{base}/{path}"):
            base += self.default_version
        return base + path + (f"{'&' if '?' in path else '?'}{fixed_query}" if fixed_query else "")


@dataclass(frozen=True)
class UpstreamRequest:
    """The destination and headers of a request. It contains API keys, so it is never stored."""

    route: ProxyRoute
    method: str
    target: str
    """The path with its query."""
    headers: Mapping[str, str]


def build_routes(upstream: UpstreamSettings, environment: Mapping[str, str]) -> list[ProxyRoute]:
    bedrock_url = _build_regional_url("https://bedrock-runtime.{}.amazonaws.com", environment)
    mantle_url = _build_regional_url("https://bedrock-mantle.{}.api.aws/anthropic", environment)
    families = (
        (_OPENAI_VARIABLES, upstream.openai, _OPENAI_URL),
        (_ANTHROPIC_VARIABLES, upstream.anthropic, "https://api.anthropic.com"),
        ((_GEMINI_VARIABLE,), upstream.gemini, _GEMINI_URL),
        ((_LITELLM_GEMINI_VARIABLE,), upstream.gemini, _GEMINI_URL),
        (("OPENROUTER_API_BASE",), None, "https://openrouter.ai/api/v1"),
        (
            (BEDROCK_URL_VARIABLE,),
            upstream.bedrock,
            environment.get("AWS_ENDPOINT_URL", "").strip() or bedrock_url,
        ),
        ((_ANTHROPIC_BEDROCK_VARIABLE,), upstream.bedrock, bedrock_url),
        ((_MANTLE_VARIABLE,), None, mantle_url),
        ((_OLLAMA_VARIABLE,), None, _OLLAMA_URL),
        ((_LITELLM_OLLAMA_VARIABLE,), None, _OLLAMA_URL),
        *(((name,), None, None) for name in _VARIABLES_WITHOUT_DEFAULT),
    )
    routes = []
    for names, configured, default in families:
        current_urls = {
            name: environment[name].strip() for name in names if environment.get(name, "").strip()
        }
        for name in names:
            if (
                url := configured or current_urls.get(name) or next(iter(current_urls.values()), default)
            ) is not None:
                routes.append(_build_route(name, url, is_user_value=url == current_urls.get(name)))
    return routes


def _build_route(variable: str, url: str, is_user_value: bool) -> ProxyRoute:
    """Build the route of `variable`. `is_user_value` is true if `url` is the variable's original value."""
    if variable == _LITELLM_GEMINI_VARIABLE and not is_user_value:
        # LiteLLM omits the version from some paths whenever this variable is set.
        return ProxyRoute(variable, url, default_version="/v1beta")
    if variable == _LITELLM_AZURE_VARIABLE and (match := re.search(r"(?<!/)/openai(?:/|$)", url)):
        # LiteLLM appends the deployment's path only if the variable lacks it.
        return ProxyRoute(variable, url[: match.start()], exported_suffix=url[match.start() :])
    return ProxyRoute(variable, _expand_ollama_host(url) if variable == _OLLAMA_VARIABLE else url)


def _expand_ollama_host(host: str) -> str:
    """Return the URL of `host`, in which Ollama lets the scheme, the hostname and the port be omitted."""
    if "://" in host:
        return host
    try:
        parts = urlsplit(f"//{host}")
        hostname, port = parts.hostname or "127.0.0.1", parts.port or _OLLAMA_PORT
    except ValueError:
        return host  # `validate_route` reports it.
    # The server reads the same variable, so it is often a wildcard address.
    hostname = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(hostname, hostname)
    return f"http://{f'[{hostname}]' if ':' in hostname else hostname}:{port}{parts.path}"


def _build_regional_url(template: str, environment: Mapping[str, str]) -> str:
    """Return `template` with the AWS region in `environment`, or an empty string if no region is set."""
    region = (environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION", "")).strip()
    return template.format(region) if re.fullmatch(r"[a-z\d-]+", region) else ""


def validate_route(route: ProxyRoute) -> None:
    if not route.upstream and route.variable == _AZURE_VARIABLE:
        hint = f"Set {_AZURE_VARIABLE} in the environment or in `agent.env`."
        raise MastError("The proxy does not know the endpoint of the agent's call to Azure", hint)
    if not route.upstream:
        hint = f"Set AWS_REGION, or set {route.variable} to the URL."
        raise MastError("The proxy does not know the region of the agent's call to Bedrock", hint)
    try:
        check_url(route.upstream)
    except ValueError as error:
        raise MastError(f"{route.variable}: {error}") from error


def get_proxy_variables(url: str, routes: list[ProxyRoute], environment: Mapping[str, str]) -> dict[str, str]:
    variables = {route.variable: f"{url}/{route.prefix}{route.exported_suffix}" for route in routes}
    return variables | _get_node_variables(url, routes, environment) | _get_no_proxy_variables(environment)


def _get_node_variables(url: str, routes: list[ProxyRoute], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make Node.js send its `fetch` calls to `_FETCH_PREFIXES` through `url`."""
    redirects = {}
    for route in routes:
        default_urls, paths = _FETCH_PREFIXES.get(route.variable, ((), ()))
        for base_url, path in product((*default_urls, route.upstream.rstrip("/")), paths):
            redirects[base_url + path] = f"{url}/{route.prefix}{path}"
    option = f"--require {json.dumps(str(_FETCH_REDIRECT_SCRIPT), ensure_ascii=False)}"
    return {
        "NODE_OPTIONS": f"{option} {environment.get('NODE_OPTIONS', '')}".strip(),
        "MAST_FETCH_REDIRECTS": json.dumps(redirects),
    }


def find_env_file_upstreams(environment: Mapping[str, str], directory: Path) -> dict[str, str]:
    """Return the base URL variables that the `.env` of `directory` sets with their API key, if they need one.

    The proxy's variable hides the file's, so that key would otherwise go to the default upstream.
    """
    files = (parent / ".env" for parent in (directory, *directory.resolve().parents))
    variables = next(filter(None, map(read_env_file, files)), {}) | read_env_file(directory / ".env.local")
    return {
        name: variables[name]
        for key, names in _URL_VARIABLES_BY_KEY.items()
        if key in variables
        and environment.get(key, "") in ("", variables[key])
        and not any(environment.get(name, "").strip() for name in names)
        for name in names
        if name in variables
    } | {
        name: variables[name]
        for name in _KEYLESS_VARIABLES
        if name in variables and not environment.get(name)
    }


def list_azure_conflicts(environment: Mapping[str, str], directory: Path) -> list[str]:
    """Return the OpenAI variables that must stay unset, because the agent in `directory` uses only Azure.

    Node's Azure client prefers OPENAI_BASE_URL to its endpoint, and LangChain's rejects OPENAI_API_BASE.
    """
    if (
        not environment.get(_AZURE_VARIABLE, "").strip()
        or environment.get("OPENAI_API_KEY", "").strip()
        or "OPENAI_API_KEY" in dict(read_env_files(directory))
    ):
        return []
    return [name for name in _OPENAI_VARIABLES if not environment.get(name, "").strip()]


def reroute_azure_request(route: ProxyRoute, target: str, routes: list[ProxyRoute]) -> tuple[ProxyRoute, str]:
    """Return the route and target of a request, such that an Azure client's key never reaches OpenAI."""
    if route.upstream != _OPENAI_URL or not _AZURE_TARGET.search(target):
        return route, target
    # An empty upstream makes `validate_route` reject the request.
    azure_route = next((r for r in routes if r.variable == _AZURE_VARIABLE), ProxyRoute(_AZURE_VARIABLE, ""))
    return azure_route, "/openai" + target.removeprefix("/openai")


def get_otlp_variables(url: str, environment: Mapping[str, str]) -> dict[str, str]:
    # The valid values of the two variables depend on each other, so either both are set or neither.
    content = {} if "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT" in environment else _OTEL_CONTENT
    variables = {name: environment.get(name, value) for name, value in _OTEL_DEFAULTS.items()} | content
    # The name since version 0.1.0 of the GenAI conventions. Instrumentors read one name or the other.
    default_content = environment.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").lower()
    variables[_OTEL_CONTENT_VARIABLE] = environment.get(
        _OTEL_CONTENT_VARIABLE, "no_content" if default_content in ("false", "no_content") else "span_only"
    )
    variables |= {
        "OTEL_SDK_DISABLED": "false",
        "OTEL_TRACES_SAMPLER": "always_on",
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    }
    for signal in ("TRACES", "LOGS"):
        variables[f"OTEL_{signal}_EXPORTER"] = "otlp"
        variables[f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"] = f"{url}/v1/{signal.lower()}"
        variables[f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL"] = "http/protobuf"
    return variables | _get_no_proxy_variables(environment)


def _get_no_proxy_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return NO_PROXY with 127.0.0.1 added, so that calls to the capture server bypass a web proxy."""
    current_hosts = (environment.get("no_proxy") or environment.get("NO_PROXY", "")).strip()
    hosts = current_hosts if current_hosts == "*" else f"{current_hosts},127.0.0.1".lstrip(",")
    return {"NO_PROXY": hosts, "no_proxy": hosts}
