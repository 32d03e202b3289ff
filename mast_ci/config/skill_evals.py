"""Converts the rows of a skill's `evals/evals.json` to scenarios."""

import os
from pathlib import Path
from typing import Any

from mast_ci.parsing.csv_reader import TableRow

EVALS_FILE = Path("evals/evals.json")
SKILL_FILE = "SKILL.md"

_CRITERIA_COLUMNS = ("expectations", "assertions", "expected_output")
"""The sources of the rubric, in order of precedence."""
_CRITERION_KEYS = ("text", "description", "assertion", "check", "name")


def is_evals_file(file: Path) -> bool:
    return file.parts[-2:] == EVALS_FILE.parts


def build_eval_scenario(row: TableRow, project_directory: Path) -> dict[str, Any]:
    """Return the `input`, the `expect` and any `workspace` for `row`. Raises MastError."""
    prompt = row.cells["prompt"]
    if not isinstance(prompt, str) or not prompt.strip():
        raise row.create_error("'prompt' is not a text", "Write the task for the agent.")
    criteria = next(filter(None, (_list_criteria(row, column) for column in _CRITERIA_COLUMNS)), None)
    if not criteria:
        raise row.create_error("it could pass any answer", "Add `expectations` or `expected_output`.")
    scenario: dict[str, Any] = {"input": prompt, "expect": {"rubric": criteria}}
    if input_files := _list_input_files(row):
        workspace = Path(os.path.commonpath([file.parent for file in input_files]))
        if workspace == row.file.parent.resolve():
            raise row.create_error(
                "its workspace would include evals.json, with the expected results",
                "Move its `files` into one directory, such as evals/files.",
            )
        names = ", ".join(file.relative_to(workspace).as_posix() for file in input_files)
        scenario["input"] += f"\n\nInput files, in the current directory: {names}"
        scenario["workspace"] = os.path.relpath(workspace, project_directory.resolve())
    return scenario


def _list_items(row: TableRow, column: str) -> list[Any]:
    value = row.cells.get(column) or []
    return value if isinstance(value, list) else [value]


def _list_criteria(row: TableRow, column: str) -> list[str]:
    criteria = [
        next(filter(None, map(item.get, _CRITERION_KEYS)), None) if isinstance(item, dict) else item
        for item in _list_items(row, column)
    ]
    if not all(isinstance(criterion, str) for criterion in criteria):
        raise row.create_error(f"an item of '{column}' has no text", "Write each item as a sentence.")
    return [str(criterion) for criterion in criteria if str(criterion).strip()]


def _list_input_files(row: TableRow) -> list[Path]:
    """Return those `files` of `row` that are under `evals`. Any other file is a part of the skill."""
    evals_directory = row.file.parent.resolve()
    input_files = []
    for name in _list_items(row, "files"):
        candidates = (root / str(name) for root in (evals_directory.parent, evals_directory))
        if not (file := next(filter(os.path.exists, candidates), None)):
            raise row.create_error(
                f"the file {str(name)[:200]!r} does not exist", f"Write a path relative to {SKILL_FILE}."
            )
        if (file := Path(os.path.normpath(file))).is_relative_to(evals_directory):
            input_files.append(file)
    return input_files
