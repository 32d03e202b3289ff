"""Finds the tool calls at which a failed run's trace diverges from that of a passed run."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, Literal

from mast_ci.errors import MastError
from mast_ci.reports.formatting import quote_name
from mast_ci.reports.workspace_diff import WorkspaceDiff, load_workspace_diff
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_trace
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.reading import read_traces

MAX_DIVERGENCES = 20
_ALIGNMENT_WINDOW = 200
"""The number of calls aligned after the first divergence. Alignment takes quadratic time."""
_MAX_VALUE_LENGTH = 80
_MISSING = object()
_THINKING_TOOL_PATTERN = re.compile(
    r"(?i)(?:.*(?:__|\.))?(?:(?:sequential_?)?think(?:ing)?|scratchpad)(?:_?tool)?"
)

type ReferenceOrigin = Literal["control", "baseline", "job"]
type _NumberedStep = tuple[int, Step]


@dataclass(frozen=True)
class DivergentStep:
    """One side of a divergence."""

    number: int
    step: Step
    action: str
    """A verb phrase, such as: calls `refund` with `order` = `"A-1"`."""
    is_call: bool = False
    """False if the run answers or ends instead."""


@dataclass(frozen=True)
class TraceDivergence:
    kind: Literal["call", "answer"]
    """`answer` only if all calls are equal."""
    failed: DivergentStep
    passed: DivergentStep


@dataclass(frozen=True)
class ReferenceRun:
    """A passed run that another run of the same scenario is compared with."""

    run: Run
    origin: ReferenceOrigin


class DivergenceFinder:
    """Selects a reference for a run and compares their traces, which are stored under `output_directory`."""

    def __init__(self, results: Results, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._read_cached_trace = lru_cache(maxsize=4)(_read_trace)
        self._passed_by_scenario: defaultdict[str, list[ReferenceRun]] = defaultdict(list)
        self._references_by_key: dict[tuple[str, str | None], list[ReferenceRun]] = {}
        runs_by_origin: dict[ReferenceOrigin, list[Run]] = {
            "control": results.control_runs,
            "baseline": results.baseline_runs,
            "job": results.runs,
        }
        for origin, runs in runs_by_origin.items():
            for run in sorted(runs, key=lambda run: len(run.findings)):
                if run.outcome == "passed":
                    self._passed_by_scenario[run.scenario].append(ReferenceRun(run, origin))

    def find_reference(self, run: Run) -> ReferenceRun | None:
        """Return a passed run with a stored trace to compare `run` with.

        The same variant is preferred, and then the control, the baseline and this job, in that order.
        """
        if run.outcome == "passed" and not run.findings:
            return None
        if (key := (run.scenario, run.variant)) not in self._references_by_key:
            candidates = sorted(
                self._passed_by_scenario[run.scenario],
                key=lambda reference: reference.run.variant != run.variant,
            )
            with_trace = (
                reference
                for reference in candidates
                if reference.run.trace and self.find_trace_file(reference.run)
            )
            # The second candidate is used when `run` itself is the first.
            self._references_by_key[key] = list(islice(with_trace, 2))
        return next(
            (reference for reference in self._references_by_key[key] if reference.run is not run), None
        )

    def has_other_passed_run(self, run: Run) -> bool:
        """Return whether another run of the same scenario passed, with or without a stored trace."""
        return any(reference.run is not run for reference in self._passed_by_scenario[run.scenario])

    def find_divergences(self, run: Run) -> list[TraceDivergence]:
        """Compare `run` with its reference. The list is empty if there is none or a trace is unreadable."""
        if not (reference := self.find_reference(run)):
            return []
        trace, reference_trace = self.load_trace(run), self.load_trace(reference.run)
        return compare_traces(trace, reference_trace) if trace and reference_trace else []

    def find_trace_file(self, run: Run) -> Path | None:
        return find_stored_trace(self._output_directory, run)

    def load_workspace_diff(self, run: Run) -> WorkspaceDiff | None:
        return load_workspace_diff(self._output_directory, run)

    def load_trace(self, run: Run) -> Trace | None:
        path = self.find_trace_file(run)
        return self._read_cached_trace(path) if path else None


def _read_trace(path: Path) -> Trace | None:
    try:
        return read_traces(path, "mast")[0]
    except MastError:
        return None


def compare_traces(failed: Trace, passed: Trace) -> list[TraceDivergence]:
    """Return the divergences in step order. Handoffs count as calls, and thinking tools are ignored."""
    if not (failed.steps and passed.steps):
        return []
    unequal_calls = _iter_unequal_calls(_list_calls(failed), _list_calls(passed))
    if call_pairs := list(islice(unequal_calls, MAX_DIVERGENCES)):
        return [
            TraceDivergence(
                "call",
                _build_divergent_step(failed, failed_call, passed_call),
                _build_divergent_step(passed, passed_call, failed_call),
            )
            for failed_call, passed_call in call_pairs
        ]
    failed_answer, passed_answer = _find_final_answer(failed), _find_final_answer(passed)
    if not (failed_answer and passed_answer):
        return []
    if failed_answer.step.content.split() == passed_answer.step.content.split():
        return []
    return [TraceDivergence("answer", failed_answer, passed_answer)]


def _list_calls(trace: Trace) -> list[_NumberedStep]:
    return [
        (number, step)
        for number, step in enumerate(trace.steps, 1)
        if step.kind != "message" and not _THINKING_TOOL_PATTERN.fullmatch(step.name or "")
    ]


def _iter_unequal_calls(
    left_calls: list[_NumberedStep], right_calls: list[_NumberedStep]
) -> Iterator[tuple[_NumberedStep | None, _NumberedStep | None]]:
    """Align two call lists and yield the pairs that differ.

    An inserted call is paired with the other list's next call, or with None at the end of that list.
    """
    left_keys, right_keys = (
        [_get_call_key(step) for _, step in calls] for calls in (left_calls, right_calls)
    )
    prefix_length = get_common_prefix_length(left_keys, right_keys)
    window = slice(prefix_length, prefix_length + _ALIGNMENT_WINDOW)
    matcher = SequenceMatcher(None, left_keys[window], right_keys[window], autojunk=False)
    for tag, left_start, left_end, right_start, right_end in matcher.get_opcodes():
        shorter, longer = sorted((left_end - left_start, right_end - right_start))
        for offset in range(0 if tag == "equal" else min(shorter + 1, longer)):
            left_index = prefix_length + left_start + offset
            right_index = prefix_length + right_start + offset
            # A call at the end of the window appears inserted when its match lies outside the window.
            if left_keys[left_index : left_index + 1] != right_keys[right_index : right_index + 1]:
                yield (
                    left_calls[left_index] if left_index < len(left_calls) else None,
                    right_calls[right_index] if right_index < len(right_calls) else None,
                )


def get_common_prefix_length(left: Sequence[object], right: Sequence[object]) -> int:
    pairs = enumerate(zip_longest(left, right))
    return next((index for index, (left_item, right_item) in pairs if left_item != right_item), len(left))


def _get_call_key(step: Step) -> tuple[str | None, str | None]:
    return (
        (step.to, None) if step.kind == "handoff" else (step.name, _canonicalize_json(_get_arguments(step)))
    )


def _get_arguments(step: Step) -> Any:
    return {} if step.arguments is None else step.arguments


def _canonicalize_json(value: Any) -> str:
    """Serialize `value` so that key order does not matter and 20.0 equals 20."""
    normalized = json.loads(json.dumps(value), parse_float=_parse_number)
    return json.dumps(normalized, sort_keys=True, ensure_ascii=False)


def _parse_number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _build_divergent_step(
    trace: Trace, call: _NumberedStep | None, other_call: _NumberedStep | None
) -> DivergentStep:
    """Describe `call`. If it is None, point to the first assistant message after the last call."""
    if call:
        return DivergentStep(
            *call, _describe_call(call[1], other_call[1] if other_call else None), is_call=True
        )
    last_call_number = max((number for number, _ in _list_calls(trace)), default=0)
    later_steps = enumerate(trace.steps[last_call_number:], last_call_number + 1)
    number = next((number for number, step in later_steps if step.role == "assistant"), len(trace.steps))
    return DivergentStep(number, trace.steps[number - 1], "makes no further call")


def _find_final_answer(trace: Trace) -> DivergentStep | None:
    for number, step in reversed(list(enumerate(trace.steps, 1))):
        if step.role == "assistant" and step.content.strip():
            return DivergentStep(number, step, f"answers {_quote_value(step.content)}")
    return None


def _describe_call(step: Step, other_step: Step | None) -> str:
    """Describe the call in `step`, with its first argument that differs if `other_step` has the same tool."""
    if step.kind == "handoff":
        return f"hands off to {_quote_value(step.to or '')}"
    action = f"calls {_quote_value(step.name or '')}"
    if not other_step or (other_step.kind, other_step.name) != (step.kind, step.name):
        return action
    path, value, other_value = _find_first_difference(_get_arguments(step), _get_arguments(other_step))
    if value is _MISSING:
        return f"{action} without {_quote_value(path)}"
    text = _canonicalize_json(value)
    start = 0 if other_value is _MISSING else get_common_prefix_length(text, _canonicalize_json(other_value))
    if start > _MAX_VALUE_LENGTH // 2:
        text = f"…{text[start - _MAX_VALUE_LENGTH // 4 :]}"
    assignment = f"{_quote_value(path)} = " if path else ""
    return f"{action} with {assignment}{_quote_value(text)}"


def _find_first_difference(left: Any, right: Any) -> tuple[str, Any, Any]:
    """Return the path of the first values that differ, such as `flights[1].date`, and both values."""
    path = ""
    while True:
        if isinstance(left, dict) and isinstance(right, dict):
            keys = sorted({*left, *right})
            children = ((f".{key}", left.get(key, _MISSING), right.get(key, _MISSING)) for key in keys)
        elif isinstance(left, list) and isinstance(right, list):
            pairs = enumerate(zip_longest(left, right, fillvalue=_MISSING))
            children = ((f"[{index}]", *pair) for index, pair in pairs)
        else:
            return path.removeprefix("."), left, right
        segment, left, right = next(
            (segment, left_child, right_child)
            for segment, left_child, right_child in children
            if left_child is _MISSING
            or right_child is _MISSING
            or _canonicalize_json(left_child) != _canonicalize_json(right_child)
        )
        path += segment


def _quote_value(text: str) -> str:
    return quote_name(text, _MAX_VALUE_LENGTH)
