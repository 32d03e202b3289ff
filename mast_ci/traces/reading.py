"""Format detection and reading of trace files, with built-in readers and entry-point plugins."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Protocol, cast

from mast_ci.errors import MastError, suggest_name
from mast_ci.traces.discovery import is_document_name
from mast_ci.traces.envelopes import get_messages, iter_candidate_payloads, starts_with_message
from mast_ci.traces.loading import load_trace_data
from mast_ci.traces.model import NotATraceError, Trace, TraceError
from mast_ci.traces.subagent_files import insert_subagent_lines
from mast_ci.traces.validation import convert_to_trace_errors, validate_text_fields, validate_traces

ENTRY_POINT_GROUP = "mast_ci.readers"

_SPAN_FORMATS = (
    "recording",
    "otlp",
    "otel-console",
    "langfuse",
    "langsmith",
    "jaeger",
    "mlflow",
    "span-list",
)
_SESSION_FORMATS = ("claude-code", "codex", "codex-exec", "adk-session", "openhands")
BUILT_IN_FORMATS = (
    *_SPAN_FORMATS,
    *("atif", "inspect", "tau2", "mini-swe-agent", "swe-agent", "crewai", "smolagents", "turns", "mast"),
    *_SESSION_FORMATS,
    *("gemini-cli", "pydantic-ai", "autogen", "ag2", "langchain", "magentic-one", "ag2-classic", "ai-sdk"),
    *("anthropic", "openai", "chatdev", "metagpt", "hyperagent", "openmanus", "appworld", "text"),
)
"""Format names in detection order. Formats with more distinctive markers come first."""

_NON_TRACE_KEYS = (
    ({"version", "runs"}, "results"),
    ({"version", "verdict"}, "results"),
    ({"trace", "passed"}, "labels"),
    ({"trace", "modes"}, "labels"),
)
_UNKNOWN_FORMAT_HINT = "Save it as docs/traces.md shows, or register a reader for it."


class TraceReader(Protocol):
    """A module or object that parses one format.

    `data` is the file's parsed JSON (a list for JSON Lines), or else its text or bytes.
    """

    def matches(self, data: Any) -> bool:
        """Return whether `data` is in this format. Called for every file, so it must be fast."""

    def read(self, data: Any) -> list[Trace]:
        """Return one trace for each run in `data`. May raise `TraceError`."""


def list_format_names() -> list[str]:
    """Return all format names in detection order.

    Plugins come first, so they can override built-in readers.
    """
    return list(dict.fromkeys((*_get_entry_points(), *BUILT_IN_FORMATS)))


def _get_candidate_formats(data: Any) -> list[str]:
    """Return the formats to try for `data`.

    Chat messages take precedence over spans or events beside them.
    """
    excluded = (*_SPAN_FORMATS, *_SESSION_FORMATS) if starts_with_message(data) else ()
    return [name for name in list_format_names() if name not in excluded or name in _get_entry_points()]


def resolve_format_name(name: str) -> str:
    """Return the format that matches `name`, ignoring case. Raise `MastError` if there is none."""
    names = {format_name.lower(): format_name for format_name in list_format_names()}
    if name.strip().lower() not in names:
        raise MastError(f"'{name}' is not a trace format", suggest_name(name, names.values()))
    return names[name.strip().lower()]


@cache
def load_reader(name: str) -> TraceReader:
    """Import the plugin or built-in reader for the format `name`."""
    if name not in _get_entry_points():
        return cast(TraceReader, import_module(f"mast_ci.traces.formats.{name.replace('-', '_')}"))
    try:
        return cast(TraceReader, _get_entry_points()[name].load())
    except Exception as error:
        remedy = "Fix or uninstall the package that registers it."
        raise MastError(f"the trace reader '{name}' cannot be loaded: {error!r}", remedy) from error


@cache
def _get_entry_points() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _diagnose_unknown_data(data: Any) -> TraceError:
    """Return the most specific error for `data` that no reader matches."""
    record = data[0] if isinstance(data, list) and data else data
    if isinstance(record, dict):
        for keys, file_type in _NON_TRACE_KEYS:
            if keys <= record.keys():
                return NotATraceError(
                    f"contains {file_type}, not a trace", "Specify a file written by an agent run."
                )
    if isinstance(data, dict) and str(data.get("kind")).endswith("Event"):
        remedy = "Join the events of the conversation into one file: cat events/*.json > run.json."
        return TraceError("contains a single OpenHands event", remedy)
    if any(isinstance(message, str) for message in get_messages(data)):
        remedy = (
            "Save them as objects, not with default=str: json.dump([m.model_dump() for m in messages], file)."
        )
        return TraceError("stores its messages as strings, such as Python reprs", remedy)
    if isinstance(data, bytes):
        return TraceError("is not UTF-8 text", "Save it as UTF-8.")
    if not data or (isinstance(data, dict) and [] in data.values() and not get_messages(data)):
        return TraceError("contains no messages or steps", "Save the messages of the run once it has ended.")
    return TraceError("matches no supported trace format", _UNKNOWN_FORMAT_HINT)


def read_traces(path: Path, format: str | None = None) -> list[Trace]:
    """Read one trace for each run in `path`, detecting the format unless `format` is given.

    Returns at least one trace, or raises `TraceError`.
    """
    format = resolve_format_name(format) if format else None
    with convert_to_trace_errors(path):
        if is_document_name(path.name) and not format:
            raise NotATraceError("is not a trace", "Specify a file written by an agent run.")
        data = insert_subagent_lines(load_trace_data(path, as_text=format == "text"), path)
        traces = validate_traces(_parse_data(data, format))
    if len(traces) > 1:
        for number, trace in enumerate(traces, 1):
            trace.id = trace.id or str(number)
    return traces


def _parse_data(data: Any, format: str | None) -> list[Trace]:
    if (traces := _read_if_detected(data, format)) is not None:
        return traces
    if isinstance(error := _diagnose_unknown_data(data), NotATraceError) and not format:
        raise error
    for content, gaps in iter_candidate_payloads(data):
        # A payload may match a format's markers without having its structure.
        with suppress(AttributeError, LookupError, TypeError):
            if (traces := _read_if_detected(content, format)) and all(map(_has_turns, traces)):
                return [replace(trace, gaps=list(dict.fromkeys(trace.gaps + gaps))) for trace in traces]
    if format:
        return _read_explicit_format(format, data)
    raise error


def _has_turns(trace: Trace) -> bool:
    return any(step.role != "system" for step in trace.steps)


def _read_if_detected(data: Any, format: str | None) -> list[Trace] | None:
    if name := _detect_format(data, format):
        return _run_reader(name, data)
    if isinstance(data, list) and any(
        _detect_format(run, format) for run in data if not isinstance(run, str)
    ):
        return [trace for number, run in enumerate(data, 1) for trace in _read_run(number, run, format)]
    return None


def _detect_format(data: Any, format: str | None) -> str | None:
    names = [format] if format else _get_candidate_formats(data)
    return next((name for name in names if load_reader(name).matches(data)), None)


def _read_run(number: int, run: Any, format: str | None) -> list[Trace]:
    try:
        if isinstance(run, str) or not (name := _detect_format(run, format)):
            raise TraceError("it is not a trace in a supported format", "Fix or remove it.")
        return _run_reader(name, run)
    except MastError as error:
        raise TraceError(f"run {number}: {error.cause}", error.remedy) from error


def _read_explicit_format(format: str, data: Any) -> list[Trace]:
    try:
        return _run_reader(format, data)
    except (AttributeError, LookupError, TypeError) as error:
        raise TraceError(
            f"is not in the format '{format}'", "Omit --format to detect the format automatically."
        ) from error


def _run_reader(name: str, data: Any) -> list[Trace]:
    traces = load_reader(name).read(data)
    for trace in traces:
        if name not in BUILT_IN_FORMATS:
            validate_text_fields(trace)
        if trace.format == "mast":
            trace.format = name
    return traces
