"""The `mcp` key of mast.yml, and the `mcpServers` file that it can name."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, model_validator

from mast_ci.config.agent import Command, EnvironmentVariables
from mast_ci.errors import MastError
from mast_ci.files import MIB, read_text
from mast_ci.json_values import JsonObject, map_strings, to_text
from mast_ci.parsing.field_types import Seconds, check_url
from mast_ci.parsing.validation import StrictModel, create_key_error, validate_model
from mast_ci.parsing.yaml_document import YamlDocument, parse_yaml

MAX_MCP_FILE_BYTES = MIB
SERVERS_KEY = "mcpServers"

_VARIABLE_REFERENCE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}|\$(MAST_\w+)")
_LOOPBACK_URL = re.compile(
    r"(?i)https?://(?:localhost|127(?:\.\d+){3}|0\.0\.0\.0|\[::1\]|host\.docker\.internal)(?:[:/?]|$)"
)


def _expand_references(text: str, environment: Mapping[str, str]) -> str:
    """Replace `${NAME}` and `${NAME:-default}` in `text`. Raises KeyError for an unset `${NAME}`."""

    def get_value(match: re.Match[str]) -> str:
        name, default = match[1] or match[3], match[2]
        return environment[name] if default is None else environment.get(name) or default

    return _VARIABLE_REFERENCE.sub(get_value, text)


def get_url_variable(server_name: str) -> str:
    """Return the name of the variable that holds the proxy's URL for `server_name`."""
    return f"MAST_MCP_{re.sub(r'[^A-Z0-9]', '_', server_name.upper())}_URL"


def _check_url_template(url: str) -> str:
    return url.strip() if _VARIABLE_REFERENCE.search(url) else check_url(url)


class McpServerSettings(StrictModel):
    command: Command | None = None
    """Starts a server that uses stdio. `${NAME}` is replaced by a variable, here and in the other keys."""
    env: EnvironmentVariables = {}
    """Extra variables for `command`."""
    cwd: str | None = None
    """The working directory of `command`, relative to mast.yml."""
    url: Annotated[str, AfterValidator(_check_url_template)] | None = None
    """The endpoint of a server that uses streamable HTTP."""
    headers: EnvironmentVariables = {}
    """Extra headers for `url`."""
    timeout: Seconds | None = None
    """The trial ends when a request has no response after this many seconds."""

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs exactly one of 'command' and 'url'. Write one of them.")
        for key, required_key in (("env", "command"), ("cwd", "command"), ("headers", "url")):
            if getattr(self, key) and not getattr(self, required_key):
                raise create_key_error(
                    key, f"'{key}' applies only to a server with '{required_key}'. Remove it."
                )
        return self

    def has_loopback_url(self, environment: Mapping[str, str]) -> bool:
        """Return whether `url` is on this machine. A variable outside `environment` gives False."""
        try:
            return bool(_LOOPBACK_URL.match(_expand_references(self.url or "", environment)))
        except KeyError:
            return False


def _check_server_names(servers: dict[str, McpServerSettings]) -> dict[str, McpServerSettings]:
    names_by_variable: dict[str, str] = {}
    for name in servers:
        variable = get_url_variable(name)
        if (other := names_by_variable.setdefault(variable, name)) != name:
            raise create_key_error(name, f"'{other}' and '{name}' would both set {variable}. Rename one.")
    return servers


class _ServerTable(StrictModel):
    mcpservers: Annotated[dict[str, McpServerSettings], AfterValidator(_check_server_names)]


def _parse_mcp_key(value: Any) -> Any:
    # Validating one member of the union keeps the other member out of the error's location.
    if isinstance(value, dict):
        return _check_server_names(TypeAdapter(dict[str, McpServerSettings]).validate_python(value))
    if not isinstance(value, str) or not value.strip():
        raise ValueError(
            "expected servers by name, or a file. Write `shop: {command: [...]}` or `.mcp.json`."
        )
    return value.strip()


McpSettings = Annotated[dict[str, McpServerSettings] | str, BeforeValidator(_parse_mcp_key)]
"""Servers by name, or the path of an `mcpServers` file."""


@dataclass(frozen=True)
class McpDeclaration:
    """The MCP servers of one checkout."""

    servers: Mapping[str, McpServerSettings]
    file: str | None = None
    """The `mcpServers` file as mast.yml names it."""
    document: JsonObject = field(default_factory=dict)
    """The content of `file`, including the keys and servers that the proxy does not use."""

    def expand_variables(self, environment: Mapping[str, str]) -> Self:
        """Return a copy with the variable references of each server replaced. Raises MastError."""
        servers = {name: _expand_settings(name, server, environment) for name, server in self.servers.items()}
        return replace(self, servers=servers)


def _expand_settings(
    name: str, settings: McpServerSettings, environment: Mapping[str, str]
) -> McpServerSettings:
    # The shell expands a command that is a string, without running a variable's value as code.
    values = settings.model_dump(exclude={"command"} if isinstance(settings.command, str) else None)
    try:
        expanded = settings.model_copy(
            update=map_strings(values, partial(_expand_references, environment=environment))
        )
        if expanded.url is not None:
            check_url(expanded.url)
    except KeyError as error:
        variable = error.args[0]
        cause = f"The MCP server `{name}` needs the variable {variable}, which is not set"
        raise MastError(cause, f"Set it, or write ${{{variable}:-default}}.") from None
    except ValueError:
        cause = f"The `url` of the MCP server `{name}` is not an HTTP URL after its variables are replaced"
        raise MastError(cause, "Check their values.") from None
    return expanded


def load_mcp_declaration(settings: Mapping[str, McpServerSettings] | str, directory: Path) -> McpDeclaration:
    """Return the servers of the `mcp` key `settings`, whose file is in `directory`. Raises MastError."""
    if not isinstance(settings, str):
        return McpDeclaration(settings)
    path = directory / settings
    text = read_text(path, MAX_MCP_FILE_BYTES)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON: {getattr(error, 'msg', 'it exceeds a limit of the parser')}"
        hint = "Remove comments and trailing commas."
        raise MastError(cause, hint, file=path, line=getattr(error, "lineno", None)) from None
    if not isinstance(data, dict) or not isinstance(entries := data.get(SERVERS_KEY), dict):
        hint = f'Write {{"{SERVERS_KEY}": {{"shop": {{"command": "shop-server"}}}}}}.'
        raise MastError(f"has no object '{SERVERS_KEY}'", hint, file=path, line=1)
    servers = {name: _convert_entry(entry) for name, entry in entries.items() if _is_proxied(entry)}
    try:
        table = _ServerTable.model_validate({SERVERS_KEY: servers})
    except ValueError:
        # Only an error needs line numbers. JSON without tabs is YAML.
        document = YamlDocument(path, data, parse_yaml(text.replace("\t", " ").encode(), path).root)
        table = validate_model(_ServerTable, document, {SERVERS_KEY: servers})
    return McpDeclaration(table.mcpservers, settings, data)


def _is_proxied(entry: Any) -> bool:
    """Return whether `entry` is enabled and does not use the deprecated HTTP+SSE transport or WebSocket."""
    return not isinstance(entry, dict) or not (
        entry.get("disabled") is True or to_text(entry.get("type")).lower() in ("sse", "ws")
    )


def _convert_entry(entry: Any) -> Any:
    """Convert an `entry` of an `mcpServers` file to the keys of `McpServerSettings`."""
    if not isinstance(entry, dict):
        return entry
    converted = {key: entry[key] for key in ("command", "env", "cwd", "url", "headers") if entry.get(key)}
    arguments = entry.get("args") or []
    if "command" in converted:
        converted["command"] = (
            [entry["command"], *map(to_text, arguments)] if isinstance(arguments, list) else []
        )
    for key in ("env", "headers"):
        if isinstance(converted.get(key), dict):
            converted[key] = {name: to_text(value) for name, value in converted[key].items()}
    return converted
