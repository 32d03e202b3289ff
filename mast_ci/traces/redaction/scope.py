"""The redactor of the running trial, for code that shortens text long before grading redacts it.

Part of a secret no longer matches its value or its pattern, so text is redacted before it is shortened.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mast_ci.traces.redaction.redactor import Redactor

_current_redactor: ContextVar[Redactor | None] = ContextVar("redactor", default=None)


@contextmanager
def use_redactor(redactor: Redactor) -> Iterator[None]:
    """Make `redact_in_scope` use `redactor` in this thread for the duration of the context."""
    with _current_redactor.set(redactor):
        yield


def redact_in_scope(text: str) -> str:
    """Redact `text` with the current redactor, or else with one for the process's environment."""
    return (_current_redactor.get() or Redactor(os.environ)).redact_text(text)
