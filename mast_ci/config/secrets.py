"""Finds the secret values of a project: in its environment, its `.env` files and its configuration."""

import codecs
import io
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

lazy from dotenv import dotenv_values

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes
from mast_ci.traces.redaction.name_detection import find_environment_secrets, is_secret_variable
from mast_ci.traces.redaction.redactor import Redactor

type Variable = tuple[str, str]
"""A name and a value. One name may have several values, such as one for each scenario or file."""

_ENV_FILE_NAME = re.compile(r"(?i)\.env(?:rc)?|\.env[._-].+|.+\.env|\.dev\.vars|\.flaskenv")
_TEMPLATE_FILE_NAME = re.compile(r"(?i)example|sample|template|\.dist$")
_SKIPPED_DIRECTORY_NAME = re.compile(r"\..*|node_modules|venv|vendor|site-packages|__pycache__")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MAX_DEPTH = 3
_MAX_DIRECTORIES = 2000
_VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)(?::-[^}]*)?\}")


def create_project_redactor(
    directory: Path, environment: Mapping[str, str], settings: Any = None, fixtures: Sequence[Path] = ()
) -> Redactor:
    """Return a redactor for `environment`, `settings` and the `.env` files around the directories."""
    file_variables = [variable for root in (*fixtures, directory) for variable in read_env_files(root)]
    secrets = [secret for name, value in file_variables for secret in find_environment_secrets({name: value})]
    secrets += find_configured_secrets(settings, [*file_variables, *environment.items()])
    return Redactor(environment, secrets)


def read_env_files(directory: Path) -> Iterator[Variable]:
    """Yield the variables of the `.env` files in `directory`, its ancestors and its subdirectories."""
    directory = directory.resolve()
    for parent in (*directory.parents, *islice(_list_subdirectories(directory), _MAX_DIRECTORIES)):
        for file in _list_env_files(parent):
            yield from read_env_file(file).items()


def read_env_file(file: Path) -> dict[str, str]:
    """Return the non-empty variables in `file`. It is the agent's file, so its errors are not reported."""
    if not os.path.isfile(file):  # noqa: PTH113 (it returns False for every OSError)
        return {}
    try:
        data = read_bytes(file, MIB)
    except MastError:
        return {}
    logging.getLogger("dotenv.main").setLevel(logging.ERROR)
    text = data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig", "replace")
    values = dotenv_values(stream=io.StringIO(text, newline=None))
    return {name: value for name, value in values.items() if value}


def _list_subdirectories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and its subdirectories in breadth-first order, without installed packages."""
    queue = [(directory, 0)]
    for parent, depth in queue:
        yield parent
        if depth < _MAX_DEPTH:
            queue += [
                (Path(entry), depth + 1)
                for entry in _scan_directory(parent)
                if entry.is_dir(follow_symlinks=False) and not _SKIPPED_DIRECTORY_NAME.fullmatch(entry.name)
            ]


def _list_env_files(directory: Path) -> list[Path]:
    return [
        Path(entry)
        for entry in _scan_directory(directory)
        if _ENV_FILE_NAME.fullmatch(entry.name) and not _TEMPLATE_FILE_NAME.search(entry.name)
    ]


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError:
        return []


def find_configured_secrets(settings: Any, variables: Iterable[Variable]) -> Iterator[Variable]:
    """Yield the secrets in the JSON `settings`, and those of `variables` that it references as `${NAME}`.

    A variable's own name need not suggest a secret, as in `x-api-key: ${DESK_ACCESS}`.
    """
    entries = list(_find_entries(settings))
    values_by_name: dict[str, set[str]] = {}
    for name, value in (*variables, *((name, text) for key, name, text in entries if key == "env")):
        values_by_name.setdefault(name, set()).add(value)
    for key, name, text in entries:
        if key in ("env", "headers") and not _VARIABLE_REFERENCE.search(text):
            yield from find_environment_secrets({name: text})
        for reference in _VARIABLE_REFERENCE.finditer(text):
            for value in sorted(values_by_name.get(reference[1], ())):
                expanded = text.replace(reference[0], value)
                if (
                    is_secret_variable(name, expanded)
                    # Any header may authenticate, so only a plain word is assumed to be public.
                    or (key == "headers" and is_secret_variable("KEY", value))
                    or value not in Redactor({}).redact_value({name: expanded}).get(name, "")
                ):
                    yield reference[1], value


def _find_entries(value: Any, parent_key: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield (parent key, key, text) for each `env` or `headers` entry, and each text with a reference."""
    if isinstance(value, list):
        for item in value:
            yield from _find_entries(item, parent_key)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(item, str):
                yield from _find_entries(item, str(key))
            elif parent_key in ("env", "headers") or "${" in item:
                yield parent_key, str(key), item
