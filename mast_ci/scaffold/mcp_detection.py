"""Finds the MCP servers that an agent's source starts, or the `mcpServers` file that it reads."""

import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mast_ci.config.mcp import get_url_variable, load_mcp_declaration
from mast_ci.errors import MastError

type DetectedMcp = str | dict[str, list[str]]
"""The path of an `mcpServers` file, or each server's command by name."""

_STRING = r"""(?:"[^"\\\n{$]*"|'[^'\\\n{$]*')"""
_STDIO_SERVER = re.compile(
    rf"""(?:["']?(?P<name>[\w-]{{1,60}})["']?: *\{{[^{{}}]{{0,200}}?)?"""
    rf"""\bcommand["']? *[:=] *(?P<program>{_STRING}),(?:\s|#.*\n|//.*\n)*+"""
    rf"""["']?args["']? *[:=] *\[(?P<arguments>(?:\s*{_STRING}\s*,?)*+\s*)\]"""
    rf"""|\bfullCommand: *(?P<line>{_STRING})"""
)
_JSON_FILE_NAME = re.compile(r"""["'`/]([\w.-]+\.json)["'`]""")


def find_mcp_servers(directory: Path, sources: Iterable[tuple[Path, str]]) -> DetectedMcp:
    """Return the value of the `mcp` key for `sources`, which are pairs of a relative path and its text.

    A file that no source names, such as `.mcp.json`, configures the developer's editor and not the agent.
    """
    servers: dict[str, list[str]] = {}
    for path, text in sources:
        for name in _JSON_FILE_NAME.findall(text):
            for parent in [*path.parents, Path("config")]:
                if is_mcp_file(directory, file := Path(parent, name).as_posix()):
                    return file
        for name, command in _find_stdio_servers(text):
            if command not in servers.values():
                is_taken = get_url_variable(name) in map(get_url_variable, servers)
                servers[f"{name}-{len(servers) + 1}" if is_taken else name] = command
    return servers


def is_mcp_file(directory: Path, name: str) -> bool:
    with suppress(MastError):
        return (directory / name).is_file() and bool(load_mcp_declaration(name, directory).servers)
    return False


def _find_stdio_servers(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the name and command of each server whose command consists of string literals."""
    for match in _STDIO_SERVER.finditer(text):
        if match["line"]:
            command = match["line"][1:-1].split()
        else:
            command = [item[1:-1] for item in re.findall(_STRING, match["program"] + match["arguments"])]
        if command and command[0].strip() and shlex.join(command).isprintable():
            operands = [item for item in command[1:] if re.search(r"(?i)server|mcp|\.(?:py|\w?[jt]s)$", item)]
            default_name = re.sub(r"\W+", "-", Path((operands or command)[0]).stem).strip("-") or "server"
            yield match["name"] if match["name"] not in (None, "params") else default_name, command
