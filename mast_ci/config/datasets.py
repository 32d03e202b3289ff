"""Expands a `from:` entry to one scenario per dataset row, escaping each cell for its context."""

import ast
import glob
import json
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mast_ci.config.dataset_rows import normalize_column_name, read_rows
from mast_ci.config.skill_evals import build_eval_scenario, is_evals_file
from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint
from mast_ci.parsing.csv_reader import TableRow
from mast_ci.parsing.yaml_document import KeyPath, YamlDocument, resolve_scalars

ASSERTION_KEYS = ("expect", "contract")

_PLACEHOLDER = re.compile(r"\{\{([^\W\d][^{}\n]*)\}\}|(?<!\\)\{ ?([^\W\d][^{}\"':,;$\n\\]*)\}")
"""Matches `{column}` and the escape `{{text}}`, but not a regex quantifier such as `{2}` or a JSON object."""
_BRACED = re.compile(r"\{([^{}]+)\}")
_SHELL_TOKEN = re.compile(rf"\\.|\$\{{[^}}]*\}}|['\"]|{_PLACEHOLDER.pattern}", re.DOTALL)
_SHELLS = ("sh", "bash", "dash", "zsh")
_REGEX_KEYS = ("output_matches", "when", "matches")
_DATA_KEYS = ("input", "turns", "knows", "arguments", "returns")
"""The keys under which a cell may supply a mapping. Elsewhere the mapping could inject settings."""
_SECTION_KEYS = (*ASSERTION_KEYS, "arguments", "tools", "env", "user")
_TOOL_NAME_KEYS = ("tool", "must_call", "never_call", "order", "must_finish", "before", "after", "call")
_LIST_KEYS = (
    "output_contains",
    "output_excludes",
    "output_matches",
    "rubric",
    "tags",
    "turns",
    "must_call",
    "never_call",
    "order",
    "must_finish",
)

CellLookup = Callable[[str], Any]


def is_dataset(entry: Any) -> bool:
    return isinstance(entry, dict) and "from" in map(str.lower, entry)


def expand_dataset(
    entry: dict[str, Any], source: YamlDocument, location: KeyPath, project_directory: Path
) -> Iterator[tuple[TableRow, Any]]:
    """Yield each row of the dataset that `entry` names, with the unvalidated scenario built from it."""
    key = next(key for key in entry if key.lower() == "from")
    template = {name: value for name, value in entry.items() if name != key}
    path = entry[key]
    if not isinstance(path, str) or not _is_file(file := source.path.parent / path.replace("\\", "/")):
        remedy = "Give the path of a CSV, JSON Lines or JSON file, relative to this file."
        raise source.create_error([*location, key], f"from: '{path}' is not a file", remedy)
    is_evals = is_evals_file(file) and "input" not in map(str.lower, template)
    if not (required_columns := _find_referenced_columns(template) + ["prompt"] * is_evals):
        remedy = 'Name one in braces, like input: "{question}".'
        raise source.create_error([*location, key], f"the scenario uses no column of {path}", remedy)
    assertion_columns = _find_referenced_columns(
        {name: value for name, value in template.items() if name.lower() in ASSERTION_KEYS}
    )
    rows = read_rows(file, required_columns)
    id_prefix = _get_skill_prefix(file, project_directory) if is_evals else file.stem
    for name in _BRACED.findall(json.dumps(template, ensure_ascii=False)):
        if normalize_column_name(name) in rows[0].cells and not _PLACEHOLDER.fullmatch(f"{{{name}}}"):
            remedy = "Rename the column, with a letter first and no punctuation."
            raise source.create_error(location, f"{{{name}}} would stay in the text as it is", remedy)
    for row in rows:
        if blank_column := next(
            (
                name
                for name in assertion_columns
                if not _cell_to_text(row.cells[normalize_column_name(name)]).strip()
            ),
            None,
        ):
            remedy = "Fill it in, or move the row to a dataset that is checked without it."
            raise row.create_error(
                f"the cell '{blank_column}' is empty, so its check could pass any answer", remedy
            )
        scenario = _fill_template(template, lambda name, row=row: row.cells[normalize_column_name(name)])  # type: ignore[misc]
        scenario |= {
            name: _drop_blank_turns(value) for name, value in scenario.items() if name.lower() == "turns"
        }
        if is_evals:
            scenario = _merge_eval_scenario(build_eval_scenario(row, project_directory), scenario)
        if "id" not in map(str.lower, template):
            # The row number is not used, because it changes when the file is sorted.
            row_id = _cell_to_text(row.cells.get("id")) or compute_fingerprint(scenario)[:8]
            scenario["id"] = f"{id_prefix}-{row_id}"
        yield row, scenario


def _get_skill_prefix(file: Path, project_directory: Path) -> str:
    """Return the name of the skill's directory, unless it is the project's, which varies by checkout."""
    skill_directory = file.resolve().parents[1]
    return "eval" if project_directory.resolve().is_relative_to(skill_directory) else skill_directory.name


def _merge_eval_scenario(generated: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """Return `generated` with the keys of `written`, whose `expect` is added to the rubric."""
    scenario = generated | {key.lower(): value for key, value in written.items()}
    if isinstance(scenario["expect"], dict):
        scenario["expect"] = generated["expect"] | scenario["expect"]
    return scenario


@contextmanager
def add_row_to_errors(row: TableRow | None) -> Iterator[None]:
    """Prefix a MastError with `row`, since an invalid value may come from the template or from the row."""
    try:
        yield
    except MastError as error:
        if row:
            for item in {error, *error.errors}:
                item.cause = f"with row {row.number} of {row.file}, {item.cause}"
        raise


def _find_referenced_columns(template: dict[str, Any]) -> list[str]:
    names: dict[str, str] = {}
    _fill_template(template, lambda name: names.setdefault(name.strip(), ""))
    return list(names)


def _is_file(file: Path) -> bool:
    try:
        return file.is_file()
    except OSError:
        return False


def _fill_template(value: Any, cells: CellLookup, path: tuple[str, ...] = ()) -> Any:
    """Return `value` with its placeholders replaced by `cells`. `path` is the key path of `value`."""
    if isinstance(value, dict) and list(value.values()) == [None] and path and path[-1] not in _SECTION_KEYS:
        # YAML reads an unquoted {question} as a key with no value.
        value = f"{{{next(iter(value))}}}" if _PLACEHOLDER.fullmatch(f"{{{next(iter(value))}}}") else value
    is_data = any(key in _DATA_KEYS for key in path) and path[:2] != ("turns", "expect")
    if isinstance(value, dict):
        keys_are_names = is_data or path in (("tools",), ("contract", "roles"))
        return {
            _substitute_placeholders(key, cells) if keys_are_names else key: _fill_template(
                item, cells, (*path, key.lower())
            )
            for key, item in value.items()
        }
    if path == ("expect", "check"):
        return _fill_command(value, cells)
    if isinstance(value, list):
        return [_fill_template(item, cells, path) for item in value]
    if not isinstance(value, str) or "{" not in value:
        return value
    escape = _get_escape_function(path)
    if (match := _PLACEHOLDER.fullmatch(value)) and match[2]:
        cell = cells(match[2])
        if path[-1] in _LIST_KEYS and "arguments" not in path:
            cell = _parse_list_cell(cell)
        if isinstance(cell, dict | list) and escape is str and is_data:
            return cell
        return (
            [_convert_cell(item, escape) for item in cell]
            if isinstance(cell, list)
            else _convert_cell(cell, escape)
        )
    return _substitute_placeholders(value, cells, escape)


def _parse_list_cell(cell: Any) -> Any:
    """Return the strings in `cell` if it is a list as JSON or Python writes it, and otherwise `cell`."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            items = json.loads(cell) if cell[1:].lstrip().startswith('"') else ast.literal_eval(cell)
            if isinstance(items, list) and items and all(isinstance(item, str) for item in items):
                return items
    return cell


def _convert_cell(cell: Any, escape: Callable[[str], str]) -> Any:
    """Return `cell` as escaped text, or unchanged if it is an object that stands for a tool call."""
    return cell if isinstance(cell, dict) and escape is glob.escape else escape(_cell_to_text(cell))


def _drop_blank_turns(turns: Any) -> list[Any]:
    """Remove the empty turns that a conversation shorter than the dataset's longest one leaves."""
    turn_list = turns if isinstance(turns, list) else [turns]
    return [turn for turn in turn_list if (turn.get("say") if isinstance(turn, dict) else turn) != ""]


def _get_escape_function(path: tuple[str, ...]) -> Callable[[str], str]:
    key = path[-1]
    if key in _REGEX_KEYS and path[0] in ("expect", "turns", "contract") and "say" not in path:
        return re.escape
    if key == "pattern" and "output_schema" in path:
        return re.escape
    if path[0] == "contract" and "arguments" not in path and (key in _TOOL_NAME_KEYS or "roles" in path):
        return glob.escape
    return str


def _cell_to_text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return str(cell or "")
    return json.dumps(resolve_scalars(cell), ensure_ascii=False)


def _substitute_placeholders(text: str, cells: CellLookup, escape: Callable[[str], str] = str) -> str:
    """Replace the placeholders in `text` in one pass, so that braces in a cell are never expanded."""
    return _PLACEHOLDER.sub(
        lambda match: escape(_cell_to_text(cells(match[2]))) if match[2] else match[0][1:-1], text
    )


def _fill_command(command: Any, cells: CellLookup) -> Any:
    if isinstance(command, str):
        return _fill_shell_script(command, cells)
    if not isinstance(command, list):
        return command
    is_shell = bool(command) and Path(str(command[0])).name in _SHELLS
    filled = []
    for previous_argument, argument in zip(["", *command], command, strict=False):
        if isinstance(argument, dict):
            argument = _fill_template(argument, cells, ("check",))
        elif isinstance(argument, str):
            is_script = is_shell and re.fullmatch(r"-[a-z]*c", str(previous_argument))
            argument = (
                _fill_shell_script(argument, cells)
                if is_script
                else _substitute_placeholders(argument, cells)
            )
        filled.append(argument)
    return filled


def _fill_shell_script(script: str, cells: CellLookup) -> str:
    """Fill `script` through shell variables, so that no cell is executed under any quoting."""
    variables: dict[str, str] = {}
    quote = ""

    def replace_token(match: re.Match[str]) -> str:
        nonlocal quote
        if match[0] in ("'", '"') and quote in ("", match[0]):
            quote = "" if quote else match[0]
        if not match[2]:
            return match[0][1:-1] if match[1] else match[0]
        name = variables.setdefault(match[2], f"cell{len(variables) + 1}")
        return f'{quote}"${name}"{quote}' if quote != '"' else f"${{{name}}}"

    script = _SHELL_TOKEN.sub(replace_token, script)
    return (
        "".join(f"{name}={shlex.quote(_cell_to_text(cells(column)))}; " for column, name in variables.items())
        + script
    )
