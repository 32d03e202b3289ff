"""The error type for problems that the user can fix."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

MAX_REPORTED_ERRORS = 20


class MastError(Exception):
    """A problem that the user can fix. The command line prints it without a traceback and exits 2."""

    def __init__(
        self, cause: str, remedy: str = "", *, file: Path | str | None = None, line: int | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.file = file
        self.line = line

    def __str__(self) -> str:
        location = "".join(f"{part}:" for part in (self.file, self.line) if part)
        return f"{location} {self.cause.rstrip('.')}. {self.remedy}".strip()

    @property
    def errors(self) -> Sequence[MastError]:
        """The individual errors, of which a `MastErrorGroup` has several."""
        return [self]


class MastErrorGroup(MastError):
    """Several independent errors. `cause`, `remedy`, `file` and `line` are those of the first."""

    def __init__(self, errors: Sequence[MastError]) -> None:
        super().__init__(errors[0].cause, errors[0].remedy, file=errors[0].file, line=errors[0].line)
        self._errors = errors

    def __str__(self) -> str:
        return "\n".join(map(str, self._errors))

    @property
    def errors(self) -> Sequence[MastError]:
        return self._errors


class ErrorCollector:
    """Accumulates independent errors, so that one run reports up to `MAX_REPORTED_ERRORS` of them."""

    def __init__(self) -> None:
        self._errors: dict[str, MastError] = {}

    def add_error(self, error: MastError) -> None:
        """Store `error` unless it is a duplicate. At the limit, raise all stored errors."""
        self._errors |= {str(item): item for item in error.errors}
        if len(self._errors) >= MAX_REPORTED_ERRORS:
            self.raise_errors()

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Store a MastError that the block raises, and continue after the block."""
        try:
            yield
        except MastError as error:
            self.add_error(error)

    def raise_errors(self) -> None:
        """Raise the stored errors, if there are any, sorted by line within each file."""
        errors = list(self._errors.values())[:MAX_REPORTED_ERRORS]
        files = [error.file for error in errors]
        errors.sort(key=lambda error: (files.index(error.file), error.line or 0))
        if errors:
            raise errors[0] if len(errors) == 1 else MastErrorGroup(errors)


def suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a hint for `unknown_name`: the closest of `valid_names`, or else a list of them."""
    names = {name.lower(): name for name in valid_names}
    if close_matches := get_close_matches(unknown_name.lower(), names):
        # Transposed letters are the likeliest typo, and difflib scores them no higher than a substitution.
        best_match = min(close_matches, key=lambda name: sorted(name) != sorted(unknown_name.lower()))
        return f"Did you mean '{names[best_match]}'?"
    listed_names = list(names.values())[:20]
    return (
        f"Use one of: {', '.join(listed_names)}{', …' if len(names) > len(listed_names) else ''}."
        if listed_names
        else ""
    )
