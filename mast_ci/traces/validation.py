"""Validation of the traces that readers return, and conversion of reader exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.json_values import MAX_DEPTH, exceeds_max_depth
from mast_ci.traces.model import NotATraceError, Trace, TraceError

_MAX_TOKENS = 10**18
_TEXT_FIELDS = ("content", "agent", "name", "to", "task", "final", "crash", "id", "scenario")
_DEPTH_ERROR = (f"nests deeper than the limit of {MAX_DEPTH} levels", "Flatten the data in it.")


@contextmanager
def convert_to_trace_errors(file: Path | None = None) -> Iterator[None]:
    """Re-raise any exception as a `TraceError` for `file`.

    Input data and third-party readers are untrusted, and one bad trace must not abort the others.
    """
    try:
        yield
    except MastError as error:
        error_type = NotATraceError if isinstance(error, NotATraceError) else TraceError
        raise error_type(error.cause, error.remedy, file=file, line=error.line) from error
    except RecursionError as error:
        raise TraceError(*_DEPTH_ERROR, file=file) from error
    except Exception as error:
        cause = f"has a structure that its reader does not expect ({error!r:.200})"
        raise TraceError(cause, "Compare it with docs/traces.md.", file=file) from error


def validate_traces(traces: list[Trace]) -> list[Trace]:
    """Return `traces`, or raise `TraceError` if there is none, or one is empty or exceeds a limit."""
    for number, trace in enumerate(traces or [Trace()], 1):
        if not (trace.final or trace.crash or any(step.text for step in trace.steps)):
            prefix = f"run {number} " if len(traces) > 1 else ""
            raise TraceError(
                f"{prefix}contains no messages or steps", "Save the messages of the run once it has ended."
            )
        if exceeds_max_depth([trace.tools, *(step.arguments for step in trace.steps if step.arguments)]):
            raise TraceError(*_DEPTH_ERROR)
        if abs(trace.tokens or 0) > _MAX_TOKENS:
            raise TraceError(
                f"'tokens' exceeds the limit of {_MAX_TOKENS:,}", "Correct or remove the token count."
            )
    return traces


def validate_text_fields(trace: Trace) -> None:
    """Raise `TraceError` if a text field of `trace` is not a string. Applied to third-party readers only."""
    for record in (trace, *trace.steps):
        for name in _TEXT_FIELDS:
            value = getattr(record, name, "")
            if not isinstance(value, str) and (value is not None or name == "content"):
                raise TraceError(
                    f"its reader returned '{name}' as {type(value).__name__}, not str",
                    "Convert the value to a string in the reader.",
                )
