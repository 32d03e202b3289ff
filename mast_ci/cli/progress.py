"""Progress output on stderr: a bar on a terminal, and plain lines otherwise."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

lazy from rich import progress
lazy from rich.console import Console
lazy from rich.markup import escape

from mast_ci.pipeline.job import ProgressListener
from mast_ci.reports.sanitize import sanitize_log_text
from mast_ci.results.runs import Run

_EXTRA_RUN_INTERVAL = 25
"""One extra run in this many is printed even if it repeats a result, to show that the job is progressing."""


class _CountingProgress(ProgressListener):
    """Counts first-pass runs against a fixed total, and all later runs as extra."""

    def __init__(self) -> None:
        self._total: int | None = None
        self._done_count = self._extra_count = 0
        self._lock = Lock()

    def set_total(self, run_count: int) -> None:
        self._total = run_count

    def _count_run(self, run: Run, side: str) -> str:
        """Count `run` and return the counter's text. The caller must hold the lock."""
        if side or run.extra or self._done_count == self._total:
            self._extra_count += 1
            return f"extra {self._extra_count}"
        self._done_count += 1
        return f"{self._done_count}/{self._total}" if self._total else str(self._done_count)


class _LineProgress(_CountingProgress):
    def __init__(self, every_run: bool) -> None:
        super().__init__()
        self._every_run = every_run
        self._extra_results: set[tuple[object, ...]] = set()

    def report_message(self, message: str) -> None:
        print(sanitize_log_text(message), file=sys.stderr, flush=True)

    def report_run(self, run: Run, side: str = "") -> None:
        with self._lock:
            counter = f"[{self._count_run(run, side)}]"
            if self._every_run:
                if not ((side or run.extra) and self._record_extra_run(run, side)):
                    line = sanitize_log_text(f"{counter} {_format_run(run, side)}")
                    print(line, file=sys.stderr, flush=True)
            elif self._done_count % max(50, 10 ** (len(str(self._done_count)) - 1)) == 0:
                print(f"{counter} judged", file=sys.stderr, flush=True)

    def _record_extra_run(self, run: Run, side: str) -> bool:
        """Return whether to omit `run`, because an earlier line has the same scenario, side and result."""
        result = (run.scenario, run.variant, side, run.outcome, frozenset(run.modes))
        is_repeated = result in self._extra_results
        self._extra_results.add(result)
        return is_repeated and self._extra_count % _EXTRA_RUN_INTERVAL != 0


def _format_run(run: Run, side: str) -> str:
    variant = f" ({run.variant})" if run.variant else ""
    trial = " ".join(filter(None, [side or "extra" * run.extra, f"trial {run.trial}"]))
    conjunction = "but" if run.outcome == "passed" else "and"
    modes_text = f", {conjunction} shows {', '.join(sorted(run.modes))}" if run.modes else ""
    return f"{run.scenario}{variant}, {trial}: {run.outcome}{modes_text}"


class _BarProgress(_CountingProgress):
    def __init__(self, title: str) -> None:
        super().__init__()
        columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn())
        self.display = progress.Progress(
            *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), transient=True
        )
        self._task = self.display.add_task(title, total=None)
        self._title = title
        self._bad_count = 0

    def set_total(self, run_count: int) -> None:
        super().set_total(run_count)
        self.display.update(self._task, total=run_count)

    def report_message(self, message: str) -> None:
        self._title = escape(sanitize_log_text(message))
        self.display.update(self._task, description=self._title)

    def report_run(self, run: Run, side: str = "") -> None:
        with self._lock:
            self._count_run(run, side)
            self._bad_count += not (side or run.extra) and run.outcome in ("failed", "error")
            failures = f" [red]({self._bad_count} not passed)[/red]" if self._bad_count else ""
            extras = f" +{self._extra_count} extra" if self._extra_count else ""
            self.display.update(
                self._task, completed=self._done_count, description=self._title + failures + extras
            )


@contextmanager
def show_progress(title: str, *, every_run: bool) -> Iterator[ProgressListener]:
    if not sys.stderr.isatty():
        yield _LineProgress(every_run)
        return
    bar = _BarProgress(title)
    with bar.display:
        yield bar
