"""Selects the stored traces that the page embeds, and serializes them within a size budget."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pydantic_core import from_json

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes
from mast_ci.reports.divergence import DivergenceFinder
from mast_ci.reports.excerpts import iter_excerpts
from mast_ci.reports.scenarios import ScenarioReport
from mast_ci.results.runs import Run
from mast_ci.traces.reading import read_traces

MAX_TRACES = 200
MAX_TRACE_BYTES = MIB
MAX_TOTAL_BYTES = 10 * MIB
"""Divided evenly among the embedded traces."""

_RESERVED_REFERENCE_COUNT = 40


def dump_script_json(value: object) -> str:
    """Serialize `value` as JSON that is safe inside a `<script>` element."""
    return _escape_script_json(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def _escape_script_json(json_text: str) -> str:
    return json_text.replace("<", "\\u003c")


def select_traces(scenarios: list[ScenarioReport], finder: DivergenceFinder) -> list[tuple[Run, Path]]:
    """Return the `MAX_TRACES` runs of highest priority that have a stored trace, with its path."""
    runs = _sort_by_priority(scenarios, finder)
    return list(islice(((run, path) for run in runs if (path := finder.find_trace_file(run))), MAX_TRACES))


def serialize_traces(
    selected: list[tuple[Run, Path]], required_steps: Mapping[int, list[int]]
) -> dict[int, str]:
    """Return the JSON of each readable trace, keyed by `id(run)`.

    `required_steps` maps `id(run)` to the step numbers that must be kept if the trace is shortened.
    """
    max_bytes = min(MAX_TRACE_BYTES, MAX_TOTAL_BYTES // max(len(selected), 1))
    json_by_run = {}
    for run, path in selected:
        for text in _iter_serializations(path, run, max_bytes, required_steps.get(id(run), [])):
            if len(text.encode(errors="backslashreplace")) <= max_bytes:
                json_by_run[id(run)] = text
                break
    return json_by_run


def _iter_serializations(path: Path, run: Run, max_bytes: int, required_steps: list[int]) -> Iterator[str]:
    """Yield the trace as stored, which is ten times faster than parsing it, then ever smaller excerpts."""
    with suppress(MastError, ValueError):
        content = read_bytes(path, max_bytes)
        data = from_json(content, allow_inf_nan=False)
        if isinstance(data, dict) and "version" in data and isinstance(data.get("steps"), list):
            yield _escape_script_json(content.decode())

    with suppress(MastError):
        yield from map(dump_script_json, iter_excerpts(read_traces(path, "mast")[0], run, required_steps))


def _sort_by_priority(scenarios: list[ScenarioReport], finder: DivergenceFinder) -> list[Run]:
    """Order the runs: failures in round-robin order of scenario, their reference runs, then the others."""
    ranked_failures: list[tuple[int, Run]] = []
    other_runs: list[Run] = []
    for scenario in scenarios:
        runs = [run for run in scenario.runs if run.trace]
        ranked_failures += enumerate(run for run in runs if _is_failure(run, scenario))
        other_runs += [run for run in runs if not _is_failure(run, scenario)]
    failures = [run for _, run in sorted(ranked_failures, key=lambda pair: pair[0])]
    other_runs.sort(key=lambda run: (not (run.findings or run.possible), run.outcome == "passed"))
    references = _list_references(failures, finder)
    # If some failures must be omitted anyway, reserve slots for the references of the first ones.
    split_index = MAX_TRACES - _RESERVED_REFERENCE_COUNT if len(failures) > MAX_TRACES else len(failures)
    ordered_runs = [
        *failures[:split_index],
        *references[:_RESERVED_REFERENCE_COUNT],
        *failures[split_index:],
        *references,
        *other_runs,
        *_list_references(other_runs, finder),
    ]
    return list({id(run): run for run in ordered_runs}.values())


def _list_references(runs: list[Run], finder: DivergenceFinder) -> list[Run]:
    references = filter(None, map(finder.find_reference, runs))
    return list({id(reference.run): reference.run for reference in references}.values())


def _is_failure(run: Run, scenario: ScenarioReport) -> bool:
    return run.outcome == "failed" or bool(run.findings and (scenario.rules or run.outcome == "unknown"))
