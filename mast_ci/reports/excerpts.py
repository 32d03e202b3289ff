"""Shortens a trace that is too large for the page, keeping the quotes and their context."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from mast_ci.results.runs import Run
from mast_ci.traces.model import Step, Trace
from mast_ci.wording import truncate

MAX_FINDINGS = 20
MAX_QUOTE_LENGTH = 1000
MAX_NAME_LENGTH = 80

_SIZE_LIMITS = ((20_000, 2000), (4000, 1000), (1500, 300), (500, 150), (200, 60), (100, 25), (40, 0))
"""Pairs of (maximum characters per text, maximum steps per trace), in decreasing order."""

type _Span = tuple[int, int]


def iter_excerpts(trace: Trace, run: Run, required_steps: Sequence[int] = ()) -> Iterator[dict[str, Any]]:
    """Yield ever smaller excerpts of `trace` that keep `required_steps` and the steps that `run` quotes.

    They use the stored format, except that each step has a `number` and a tool call is a string.
    """
    spans_by_step = _find_quote_spans(trace, run)
    for max_length, max_steps in _SIZE_LIMITS:
        yield {
            **{
                key: _elide_middle(getattr(trace, key) or "", max_length)
                for key in ("task", "final", "crash")
            },
            "length": len(trace.steps),
            "steps": [
                _serialize_step(number, trace.steps[number - 1], spans_by_step.get(number, []), max_length)
                for number in _select_steps(trace, [*spans_by_step, *required_steps], max_steps)
            ],
        }


def _find_quote_spans(trace: Trace, run: Run) -> dict[int, list[_Span]]:
    """Map each quoted step number to the approximate spans of its quotes, which may be an empty list."""
    spans: dict[int, list[_Span]] = defaultdict(list)
    for claim in (run.cause, *run.findings[:MAX_FINDINGS], *run.possible[:MAX_FINDINGS]):
        if claim and claim.step and 1 <= claim.step <= len(trace.steps):
            pattern = r"\s+".join(map(re.escape, claim.quote[:200].partition("…")[0].split()))
            match = re.search(pattern, trace.steps[claim.step - 1].text)
            length = min(len(claim.quote), MAX_QUOTE_LENGTH)
            spans[claim.step] += [(match.start(), match.start() + length)] if match else []
    return spans


def _select_steps(trace: Trace, required: list[int], limit: int) -> list[int]:
    """Return the `required` step numbers, then up to `limit` in total nearest to them, to injected faults and
    to both ends.
    """
    length = len(trace.steps)
    if length <= limit:
        return list(range(1, length + 1))
    injected = islice((number for number, step in enumerate(trace.steps, 1) if step.injected), MAX_FINDINGS)
    anchors = [*required, *injected, length, 1]
    nearby = (
        anchor + direction * distance
        for distance in range(limit)
        for anchor in anchors
        for direction in (-1, 1)
    )
    selected = set(required)
    for number in nearby:
        if len(selected) >= limit:
            break
        if 1 <= number <= length:
            selected.add(number)
    return sorted(selected)


def _serialize_step(number: int, step: Step, quotes: list[_Span], limit: int) -> dict[str, Any]:
    names = {
        "agent": step.agent,
        "name": step.name,
        "to": step.to,
        "injected": step.injected,
        "conversation": step.conversation,
    }
    fields = {
        "number": number,
        "kind": step.kind,
        "role": step.role,
        "failed": step.failed,
        "unanswered": step.unanswered,
        **{key: truncate(name or "", MAX_NAME_LENGTH) for key, name in names.items()},
        "call": _elide_between_quotes(step.call, quotes, 0, limit) if step.kind == "tool" else None,
        "content": _elide_between_quotes(step.content, quotes, len(step.text) - len(step.content), limit),
    }
    return {key: value for key, value in fields.items() if value}


def _elide_between_quotes(text: str, quotes: list[_Span], offset: int, limit: int) -> str:
    """Elide the parts of `text` between the `quotes`. `offset` is the start of `text` in the step's text."""
    parts = []
    position = 0
    for start, end in sorted(quotes):
        start, end = max(start - offset, position), min(end - offset, len(text))
        if start < end:
            parts += [_elide_middle(text[position:start], limit), text[start:end]]
            position = end
    return "".join(parts) + _elide_middle(text[position:], limit)


def _elide_middle(text: str, limit: int) -> str:
    """Replace the middle of `text` with a count of the omitted characters, keeping `limit` characters."""
    half = limit // 2
    if len(text) <= limit + 40:
        return text
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters omitted …] {text[-half:]}"
