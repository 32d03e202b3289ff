"""Mutation tests: after any field is removed or renamed, the remaining content is parsed or a gap is
reported.
"""

import json

import pytest

from mast_ci.json_values import decode_json
from mast_ci.traces.model import TraceError
from mast_ci.traces.reading import read_traces
from tests.traces.format_samples import ANSWER, CALLS, LOOKUP_RESULT, PAYMENT_ERROR, SAMPLES_BY_FAMILY, TASK

FILES = [
    pytest.param(name, data, id=f"{family}-{name}")
    for family, files in SAMPLES_BY_FAMILY.items()
    for name, data in files
]
KIND_KEYS = (
    "type",
    "role",
    "kind",
    "part_kind",
    "action",
    "observation",
    "run_type",
    "key",
    "openinference.span.kind",
)


def iter_mutations(value, path=""):
    """Yield `(description, mutated value)` for each single mutation of `value`, including in
    embedded JSON.
    """
    if isinstance(value, str) and isinstance(inner := decode_json(value), dict | list):
        yield from (
            (description, json.dumps(mutated)) for description, mutated in iter_mutations(inner, path)
        )
    elif isinstance(value, list):
        for index, item in enumerate(value):
            before, after = value[:index], value[index + 1 :]
            yield f"remove {path}/{index}", before + after
            yield from (
                (description, [*before, mutated, *after])
                for description, mutated in iter_mutations(item, f"{path}/{index}")
            )
    elif isinstance(value, dict):
        for key, item in value.items():
            other_fields = {other: mutated for other, mutated in value.items() if other != key}
            yield f"remove {path}/{key}", other_fields
            yield f"rename {path}/{key}", other_fields | {"novel": item}
            if key in KIND_KEYS and isinstance(item, str):
                yield f"retype {path}/{key}", value | {key: "novel"}
            yield from (
                (description, value | {key: mutated})
                for description, mutated in iter_mutations(item, f"{path}/{key}")
            )


def find_lost_content(data, traces):
    """Return the calls, results and messages that occur in `data` but not in `traces`."""
    serialized = json.dumps(data)
    steps = [step for trace in traces for step in trace.steps]
    names, step_text = [step.name for step in steps], "\n".join(step.content for step in steps)
    lost = [name for _, name, _, _ in CALLS if name in serialized and name not in names]
    return lost + [
        text
        for text in (TASK, LOOKUP_RESULT, PAYMENT_ERROR, ANSWER)
        if text in serialized and text not in step_text
    ]


@pytest.mark.parametrize(("name", "data"), FILES)
def test_every_format_sample_produces_same_steps(read_trace, name, data):
    trace = read_trace(data)
    tools = [step for step in trace.steps if step.kind == "tool"]
    assert (trace.format, trace.gaps, trace.crash, trace.final) == (name, [], None, ANSWER)
    assert trace.task == (None if name == "codex-exec" else TASK)
    assert [(step.name, step.arguments, step.failed) for step in tools] == [
        (tool, arguments, output == PAYMENT_ERROR) for _, tool, arguments, output in CALLS
    ]
    assert not find_lost_content(data, [trace]) and len(trace.steps) == (3 if name == "codex-exec" else 4)


@pytest.mark.parametrize(("name", "data"), FILES)
def test_no_mutation_loses_content_without_gap(write_file, name, data):
    unreported_losses, gap_count = [], 0
    for description, mutated_data in iter_mutations(data):
        try:
            traces = read_traces(write_file(mutated_data))
        except TraceError as error:
            assert error.remedy
            continue
        has_gaps = any(trace.gaps or trace.crash for trace in traces)
        gap_count += has_gaps
        if not has_gaps and (lost := find_lost_content(mutated_data, traces)):
            unreported_losses.append(f"{description} loses {lost}")
    assert unreported_losses == [] and gap_count
