"""The file format of a recording: the model calls of one trial, and the trial's outcome."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, JsonValue

from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint, write_atomically
from mast_ci.format_version import VersionError, check_version
from mast_ci.json_values import JsonObject
from mast_ci.parsing.field_types import ModeId, Version
from mast_ci.providers.registry import PROVIDER_FORMATS
from mast_ci.results.findings import RubricResult
from mast_ci.results.record import Record
from mast_ci.results.runs import Outcome
from mast_ci.results.store import parse_record, read_json, to_json

RECORDINGS_DIRECTORY = "recordings"
REUSE_SUFFIX = ".reuse.json"
"""The suffix of the recordings in a results directory, which `--replay` cannot use."""
MAX_RECORDED_CALLS = 10_000

_HISTORY_KEYS = dict.fromkeys(provider.history_key for provider in reversed(PROVIDER_FORMATS))
_DELTA_WINDOW = 8
"""How many earlier calls are searched for a base request, since parallel agents interleave calls."""


class RecordedCall(Record):
    endpoint: str
    extends: Annotated[int, Field(ge=1)] | None = None
    """The number of an earlier call, whose request supplies every key that this one omits."""
    keeps: Annotated[int, Field(ge=0)] | None = None
    """The number of messages of that call that precede the messages of this one."""
    request: dict[str, JsonValue]
    status: int = Field(ge=200, le=599)
    streamed: bool | None = None
    """Whether the response was a stream, if that differs from what the request asked for."""
    response: dict[str, JsonValue]
    """The reply. Under `reuse`, it is empty if the call must be made live."""
    sent_to: dict[str, JsonValue] | None = None
    """Under `reuse`: digests of the upstream URL, the query and the non-secret headers."""
    seconds: Annotated[FiniteFloat, Field(ge=0)] | None = None
    """Under `reuse`: the time that the run waited for this response."""


class RecordedUserTurn(Record):
    heard: str
    """A fingerprint of the simulated user's settings and the conversation so far."""
    played: str | None = None
    """A fingerprint of the simulated user's settings alone."""
    say: str | None = None
    """The message, or None if the user ended the conversation."""


class GraderVersions(Record):
    """The graders that produced `outcome` and `modes`. The defaults apply to recordings that omit them."""

    scenario: str | None = None
    rules: int | str = 1
    model: str | None = None


class Recording(Record):
    version: Version
    scenario: str
    variant: str | None = None
    trial: int
    outcome: Outcome
    modes: list[ModeId] = []
    graded_by: GraderVersions = GraderVersions()
    user: list[RecordedUserTurn] | None = None
    rubric: RubricResult | None = None
    """The rubric scores, which a replay with an identical conversation reuses."""
    calls: Annotated[list[RecordedCall], Field(max_length=MAX_RECORDED_CALLS)]


def get_recording_path(directory: Path, trial_name: str) -> Path:
    """Return a path that is unique for `trial_name`, even on a case-insensitive file system."""
    name, _, number = trial_name.rpartition(".")
    slug = "-".join(re.findall(r"[a-z0-9_+@-]+", name.lower()))[:100]
    return (
        directory
        / RECORDINGS_DIRECTORY
        / f"{slug if slug == name else f'{slug}-{compute_fingerprint(name)[:8]}'}.{number}.json"
    )


def save_recording(recording: Recording, file: Path) -> None:
    encoded = recording.model_copy(update={"calls": list(_delta_encode_calls(recording.calls))})
    write_atomically(file, to_json(encoded, indent=1) + "\n")


def load_recording(file: Path) -> Recording:
    """Read `file` and expand its delta-encoded requests. Raises `MastError` if it is invalid."""
    try:
        data = read_json(file)
        if isinstance(data, dict) and "version" in data:
            check_version(data["version"])
        recording = parse_record(Recording, data, file)
        for index, call in enumerate(recording.calls):
            if call.extends:
                if call.extends > index:
                    raise MastError(f"call {index + 1} extends a call that does not precede it")
                call.request = _expand_request(recording.calls[call.extends - 1].request, call)
                call.extends = call.keeps = None
    except MastError as error:
        hint = error.remedy if isinstance(error, VersionError) else "Restore it, or run with --record."
        raise MastError(error.cause, hint, file=file, line=error.line) from error
    return recording


def get_history(request: JsonObject) -> tuple[str, list[Any]]:
    """Return the key under which `request` lists its messages, and the messages."""
    return next(
        ((key, request[key]) for key in _HISTORY_KEYS if isinstance(request.get(key), list)), ("", [])
    )


def _delta_encode_calls(calls: Sequence[RecordedCall]) -> Iterable[RecordedCall]:
    """Yield `calls` with each request reduced to its difference from an earlier request."""
    for index, call in enumerate(calls):
        key, history = get_history(call.request)
        candidates = [
            candidate
            for candidate in range(max(0, index - _DELTA_WINDOW), index)
            if calls[candidate].endpoint == call.endpoint
        ]
        if not candidates:
            yield call
            continue
        shared_count, base = max(
            (_count_common_prefix(history, get_history(calls[candidate].request)[1]), candidate)
            for candidate in candidates
        )
        base_request = calls[base].request
        request = {name: value for name, value in call.request.items() if base_request.get(name) != value}
        request |= dict.fromkeys(sorted(base_request.keys() - call.request.keys()))
        if shared_count:
            request[key] = history[shared_count:]
        yield call.model_copy(update={"extends": base + 1, "keeps": shared_count or None, "request": request})


def _count_common_prefix(first_items: list[Any], second_items: list[Any]) -> int:
    pairs = list(zip(first_items, second_items, strict=False))
    return next((index for index, (first, second) in enumerate(pairs) if first != second), len(pairs))


def _expand_request(base_request: JsonObject, call: RecordedCall) -> JsonObject:
    request = {name: value for name, value in (base_request | call.request).items() if value is not None}
    if call.keeps:
        key, added = get_history(call.request)
        request[key] = [*get_history(base_request)[1][: call.keeps], *added]
    return request
