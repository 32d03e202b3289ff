"""Reads and writes `results.json`."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes, write_atomically
from mast_ci.parsing.validation import describe_validation_error, reject_surrogates
from mast_ci.results.job_results import Results
from mast_ci.results.record import Record
from mast_ci.results.runs import Attempt
from mast_ci.results.spec import SpecResults

RESULTS_FILE = "results.json"
OUTDATED_FILE = ".outdated"
"""A marker beside results that a later job started to replace but did not finish."""
TRACES_DIRECTORY = "traces"
DIFFS_DIRECTORY = "diffs"
MAX_BYTES = 256 * MIB


def get_results_path(path: Path) -> Path:
    """Return the results file for `path`, which is the file or its directory."""
    return path / RESULTS_FILE if path.is_dir() else path


def find_results(path: Path) -> list[Path]:
    """Return the results file at `path`, or else all results files below it. Raises MastError."""
    if not path.is_dir() or (path / RESULTS_FILE).exists():
        return [get_results_path(path)]
    if files := sorted(path.rglob(RESULTS_FILE)):
        return files
    raise MastError(f"contains no {RESULTS_FILE}", "Pass a directory that --out wrote.", file=path)


def find_stored_trace(directory: Path, run: Attempt) -> Path | None:
    return find_stored_file(directory, run.trace)


def find_stored_file(directory: Path, name: str | None) -> Path | None:
    """Return the file `name` in `directory`, or None if it is missing.

    Results can be untrusted, so a path that resolves outside `directory` also gives None.
    """
    if not name:
        return None
    try:
        # Path.resolve costs several times as much, which shows in a report on hundreds of runs.
        prefix = os.path.join(os.path.realpath(directory), "")  # noqa: PTH118
        file = os.path.realpath(os.path.join(prefix, name))  # noqa: PTH118
        return Path(file) if file.startswith(prefix) and os.path.isfile(file) else None  # noqa: PTH113
    except OSError, ValueError:
        return None


def read_json(file: Path) -> Any:
    remedy = "Pass a results.json that mast-ci wrote, or its directory."
    try:
        return json.loads(read_bytes(file, MAX_BYTES))
    except json.JSONDecodeError as error:
        raise MastError(f"is not JSON: {error.msg}", remedy, file=file, line=error.lineno) from error
    except (ValueError, RecursionError) as error:
        raise MastError(f"cannot be read as JSON: {error}", remedy, file=file) from error


def parse_record[R: Record](record_class: type[R], data: Any, file: Path) -> R:
    try:
        with reject_surrogates(file):
            return record_class.model_validate(data)
    except ValidationError as error:
        detail = error.errors()[0]
        raise MastError(*describe_validation_error(detail, detail["loc"]), file=file) from error


def read_results(path: Path) -> Results:
    file = get_results_path(path)
    return parse_record(Results, read_json(file), file)


def read_results_or_review(path: Path) -> Results | SpecResults:
    file = get_results_path(path)
    data = read_json(file)
    if isinstance(data, dict) and "runs" not in data and data.keys() >= {"agents", "findings"}:
        return parse_record(SpecResults, data, file)
    return parse_record(Results, data, file)


def to_json(record: Record, indent: int | None = None) -> str:
    return _encode_json(record.model_dump(exclude_none=True), indent)


def _encode_json(data: object, indent: int | None = None) -> str:
    # pydantic's own encoder rejects a lone surrogate, which an agent's text can contain.
    return json.dumps(data, ensure_ascii=False, indent=indent, default=lambda day: day.isoformat())


def write_results(results: Record, directory: Path) -> None:
    """Write `results` to `directory` with one line per run, which diffs well and is faster than indenting."""
    fields = []
    for key, value in results.model_dump(exclude_none=True).items():
        is_rows = isinstance(value, list) and value
        text = "[\n" + ",\n".join(map(_encode_json, value)) + "\n]" if is_rows else _encode_json(value)
        fields.append(f'"{key}": {text}')
    write_atomically(directory / RESULTS_FILE, "{\n" + ",\n".join(fields) + "\n}\n")
    (directory / OUTDATED_FILE).unlink(missing_ok=True)
