"""Manages the output directory: locking, removing a previous job's files, and copying run files."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.files import write_atomically
from mast_ci.proxy.recording import RECORDINGS_DIRECTORY, REUSE_SUFFIX
from mast_ci.results.baselines import REGRADED_FILE_TEMPLATE
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.store import (
    DIFFS_DIRECTORY,
    OUTDATED_FILE,
    RESULTS_FILE,
    TRACES_DIRECTORY,
    find_stored_file,
    read_json,
)

CONTROL_DIRECTORY = "control"
_REPORT_FILES = ("junit.xml", "comment.md", "report.html", "spec.sarif")


@contextmanager
def lock_output_directory(output_directory: Path, input_paths: Iterable[Path] = ()) -> Iterator[None]:
    """Lock `output_directory` exclusively and delete stale reports, except those in `input_paths`."""
    new_directories = [
        directory
        for directory in (output_directory, *output_directory.parents)
        if not os.path.lexists(directory)
    ]
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output_directory, os.O_RDONLY)
    except OSError as error:
        raise _build_write_error(output_directory, error) from error
    try:
        _acquire_lock(descriptor, output_directory)
        protected_paths = {path.resolve() for path in input_paths}
        _remove_files(
            output_directory,
            [
                output_directory / name
                for name in _REPORT_FILES
                if (output_directory / name).resolve() not in protected_paths
            ],
        )
        if (output_directory / RESULTS_FILE).exists():
            write_atomically(output_directory / OUTDATED_FILE, "")
        yield
    finally:
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()
        os.close(descriptor)


def _acquire_lock(descriptor: int, output_directory: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        remedy = "Wait for that job to finish, or choose another --out."
        raise MastError("is in use by another mast-ci job", remedy, file=output_directory) from error
    except OSError:
        # Some network file systems cannot lock a directory. Continue without the lock.
        return


def _remove_files(output_directory: Path, files: Iterable[Path]) -> None:
    try:
        for file in files:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise _build_write_error(output_directory, error) from error


def _build_write_error(output_directory: Path, error: OSError) -> MastError:
    return MastError(f"cannot be written: {error.strerror}", "Choose another --out.", file=output_directory)


def clear_previous_results(output_directory: Path, *, keep_traces: bool = False) -> None:
    """Delete the previous results, so that a killed job leaves no stale verdict."""
    stale = [] if keep_traces else _list_stored_traces(output_directory)
    stale += [] if keep_traces else output_directory.glob(f"{RECORDINGS_DIRECTORY}/*{REUSE_SUFFIX}")
    stale += [] if keep_traces else output_directory.glob(f"{DIFFS_DIRECTORY}/{'?' * 32}.diff")
    stale += output_directory.glob(REGRADED_FILE_TEMPLATE.format("?" * 32))
    _remove_files(
        output_directory, [output_directory / RESULTS_FILE, output_directory / OUTDATED_FILE, *stale]
    )


def validate_trace_inputs(output_directory: Path, input_paths: Iterable[Path]) -> None:
    """Raise MastError if any of `input_paths` is in the traces directory, where it would be duplicated."""
    directories = {directory.resolve() for directory in {file.parent for file in input_paths}}
    if (output_directory / TRACES_DIRECTORY).resolve() in directories:
        remedy = "Choose another --out. To apply a policy to stored results, use `mast-ci gate`."
        raise MastError(
            "is both an input directory and the destination of the stored traces",
            remedy,
            file=output_directory / TRACES_DIRECTORY,
        )


def _list_stored_traces(output_directory: Path) -> list[Path]:
    files: list[Path] = []
    with suppress(MastError, KeyError, TypeError, AttributeError):
        stored = read_json(output_directory / RESULTS_FILE)
        trace_paths = {run.get("trace") for run in (*stored["runs"], *stored.get("control_runs", ()))}
        for directory in (TRACES_DIRECTORY, f"{CONTROL_DIRECTORY}/{TRACES_DIRECTORY}"):
            files += (
                file
                for file in (output_directory / directory).glob("*")
                if f"{directory}/{file.name}" in trace_paths
            )
    return files


def copy_run_files(results: Results, source: Path, output_directory: Path) -> None:
    """Copy the stored files of the runs in `results` from `source` to `output_directory`.

    The runs in `results` are replaced by copies with the new paths. The path of a missing file becomes None.
    """
    if source.resolve() == output_directory.resolve():
        return

    def copy_files(run: Run) -> Run:
        paths = {
            "trace": run.trace,
            "briefing": run.briefing,
            "recording": run.recording,
            "workspace_diff": run.workspace_diff,
        }
        return run.model_copy(
            update={key: _copy_stored_file(path, source, output_directory) for key, path in paths.items()}
        )

    for runs in (results.runs, results.control_runs, results.baseline_runs):
        runs[:] = map(copy_files, runs)


def _copy_stored_file(name: str | None, source: Path, output_directory: Path) -> str | None:
    if not (file := find_stored_file(source, name)):
        return None
    name = file.relative_to(source.resolve()).as_posix()
    write_atomically(output_directory / name, file.read_bytes())
    return name
