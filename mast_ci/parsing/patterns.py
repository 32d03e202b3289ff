"""Evaluates users' regular expressions in a worker process with a CPU time limit.

A match that backtracks exponentially holds the GIL, so in this process it would block timeouts and signals.
"""

import atexit
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Lock

from mast_ci.errors import MastError
from mast_ci.wording import truncate

MAX_MATCH_SECONDS = 3
_REPEATED_MATCH_SECONDS = 0.2
"""The limit for a pattern that has already exceeded `MAX_MATCH_SECONDS`, so that a suite does not stall."""
_WORKER_SOURCE = """
import pickle, re, signal, sys
sys.path[:] = sys.argv[1:]
while sys.stdin.buffer.peek(1):
    function, arguments, seconds = pickle.load(sys.stdin.buffer)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    result = function(*arguments)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    pickle.dump(result and (isinstance(result, re.Match) or result), sys.stdout.buffer)
    sys.stdout.flush()
"""


class PatternTimeoutError(MastError):
    """Raised when a regular expression exceeds its CPU time limit."""


class _PatternWorker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._slow_subjects: set[str] = set()
        self._lock = Lock()
        atexit.register(self._stop_process)

    def call_function(self, subject: str, function: Callable[..., object], *arguments: object) -> object:
        """Return `function(*arguments)`, with True in place of a match. `subject` names it in the error."""
        with self._lock:
            seconds = _REPEATED_MATCH_SECONDS if subject in self._slow_subjects else MAX_MATCH_SECONDS
            request = pickle.dumps((function, arguments, seconds))
            self._process = process = self._process or subprocess.Popen(
                [sys.executable, "-I", "-c", _WORKER_SOURCE, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            with suppress(EOFError, BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
                return pickle.load(process.stdout)
            self._stop_process()
            self._slow_subjects.add(subject)
        raise PatternTimeoutError(
            f"{truncate(subject, 200)} exceeded its limit of {MAX_MATCH_SECONDS} s of CPU time",
            r"Remove nested repetition, such as (\w+\s?)+, which backtracks exponentially.",
        )

    def _stop_process(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


call_with_time_limit = _PatternWorker().call_function


def matches_pattern(pattern: str, text: str) -> bool:
    """Return whether `re.search` finds `pattern` in `text`. Raises `PatternTimeoutError`."""
    return bool(call_with_time_limit(f"The pattern {pattern}", re.search, pattern, text))
