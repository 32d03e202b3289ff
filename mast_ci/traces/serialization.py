"""Serialization of traces in the `mast` format, which `read_traces` reads without loss."""

import json
from dataclasses import fields
from typing import Any

from mast_ci.format_version import FORMAT_VERSION, check_version
from mast_ci.traces.model import Step, Trace

_STEP_FIELDS = (
    "role",
    "agent",
    "name",
    "to",
    "arguments",
    "content",
    "injected",
    "source",
    "result_source",
    "conversation",
)
_TRACE_FIELDS = [field.name for field in fields(Trace) if field.name not in ("steps", "gaps")]


def serialize_trace(trace: Trace) -> str:
    return json.dumps(trace_to_dict(trace), ensure_ascii=False)


def deserialize_trace(text: str | bytes) -> Trace:
    """Parse the output of `serialize_trace`, skipping the slower validation of the `mast` reader."""
    record = json.loads(text)
    check_version(record.pop("version"))
    return Trace(**record | {"steps": [Step(**step) for step in record["steps"]]})


def trace_to_dict(trace: Trace) -> dict[str, Any]:
    record: dict[str, Any] = {"version": FORMAT_VERSION, "task": trace.task, "final": trace.final}
    record |= {name: value for name in _TRACE_FIELDS if (value := getattr(trace, name)) is not None}
    if trace.gaps:
        record["gaps"] = trace.gaps
    record["steps"] = [_step_to_dict(step) for step in trace.steps]
    return record


def _step_to_dict(step: Step) -> dict[str, Any]:
    record: dict[str, Any] = {"kind": step.kind}
    for name in _STEP_FIELDS:
        if (value := getattr(step, name)) is not None:
            record[name] = value
    if step.kind == "tool":
        record["failed"] = step.failed
        if step.unanswered:
            record["unanswered"] = True
    return record
