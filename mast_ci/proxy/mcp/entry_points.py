"""The files through which an agent reaches the MCP proxy: launchers on its PATH, and an `mcpServers` file."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mast_ci.config.mcp import SERVERS_KEY, McpDeclaration
from mast_ci.json_values import JsonObject

CONFIG_VARIABLE = "MAST_MCP_CONFIG"
LAUNCHER_DIRECTORY_NAME = "launchers"
"""The directory of the launchers, which is beside the file that `CONFIG_VARIABLE` names."""

# A version manager's shim may look up the program on PATH again, which leads back here in the same process.
# MAST_LAUNCHER_TRIED lists the directories already tried, so that the search continues and does not loop.
_FALLBACK_SCRIPT = """\
set -f
IFS=:
case $MAST_LAUNCHER_TRIED in "$$:$#:$mast_program:"*) ;; *) MAST_LAUNCHER_TRIED="$$:$#:$mast_program:" ;; esac
for mast_directory in $PATH; do
  mast_file="${mast_directory:-.}/$mast_program"
  case $MAST_LAUNCHER_TRIED in *":$mast_directory:"*) continue ;; esac
  if [ -f "$mast_file" ] && [ -x "$mast_file" ] && ! [ "$mast_file" -ef "$0" ]; then
    export MAST_LAUNCHER_TRIED="$MAST_LAUNCHER_TRIED$mast_directory:"
    exec "$mast_file" "$@"
  fi
done
echo "$mast_program: not found" >&2
exit 127
"""


@dataclass(frozen=True)
class InterceptedCommand:
    arguments: list[str]
    """The declared command, starting with its program."""
    relay_command: list[str]


def remove_launchers(search_path: str, config_file: str | None) -> str:
    """Return the PATH value `search_path` without the launchers of the trial that has `config_file`."""
    launchers = config_file and str(Path(config_file).with_name(LAUNCHER_DIRECTORY_NAME))
    return os.pathsep.join(path for path in search_path.split(os.pathsep) if path != launchers)


def write_launchers(directory: Path, commands: Sequence[InterceptedCommand], project_directory: Path) -> None:
    """Write a launcher to `directory` for each program of `commands` that is looked up on PATH."""
    directory.mkdir()
    for program in {command.arguments[0] for command in commands if os.sep not in command.arguments[0]}:
        lines = ["#!/bin/sh"]
        for command in commands:
            if command.arguments[0] == program:
                condition = _build_match_condition(command.arguments[1:], project_directory)
                lines.append(f"if {condition}; then exec {shlex.join(command.relay_command)}; fi")
        launcher = directory / program
        launcher.write_text(
            "\n".join([*lines, f"mast_program={shlex.quote(program)}", _FALLBACK_SCRIPT]),
            errors="surrogateescape",
        )
        launcher.chmod(0o755)


def _build_match_condition(arguments: list[str], project_directory: Path) -> str:
    """Return a shell condition for `arguments`. A file of the project matches under any path."""
    conditions = [f"[ $# -eq {len(arguments)} ]"]
    for number, argument in enumerate(arguments, 1):
        tests = [f'[ "${{{number}}}" = {shlex.quote(argument)} ]']
        if os.path.isfile(file := project_directory / argument):  # noqa: PTH113 (Path.is_file raises on a long name)
            tests.append(f'[ "${{{number}}}" -ef {shlex.quote(str(file))} ]')
        conditions.append(f"{{ {' || '.join(tests)}; }}")
    return " && ".join(conditions)


def build_client_config(
    declaration: McpDeclaration, urls: Mapping[str, str], relay_commands: Mapping[str, list[str]]
) -> str:
    """Return the declared `mcpServers` file with each server routed through the proxy."""
    entries: JsonObject = dict(declaration.document.get(SERVERS_KEY, {}))
    for name in declaration.servers:
        # The proxy applies these keys itself.
        entry = {
            key: value for key, value in entries.get(name, {}).items() if key not in ("cwd", "env", "headers")
        }
        if relay_command := relay_commands.get(name):
            entries[name] = entry | {"command": relay_command[0], "args": relay_command[1:]}
        else:
            entries[name] = (entry or {"type": "http"}) | {"url": urls[name]}
    return json.dumps(declaration.document | {SERVERS_KEY: entries}, indent=2)


@contextmanager
def replace_workspace_file(workspace: Path, relative_path: str, text: str, backup: Path) -> Iterator[None]:
    """Replace a file of `workspace` with `text`, and restore it so that no diff shows the change."""
    path = workspace / relative_path
    if not path.parent.resolve().is_relative_to(workspace.resolve()):
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_present := path.exists(follow_symlinks=False):
        path.move(backup)
    path.write_text(text)
    try:
        yield
    finally:
        # A file that the agent edited or deleted stays as the agent left it.
        with suppress(OSError):
            if path.read_bytes() == text.encode():
                path.unlink()
                if is_present:
                    backup.move(path)
