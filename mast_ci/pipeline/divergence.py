"""Classifies where a failed control run first differs from a passing baseline run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from mast_ci.errors import MastError
from mast_ci.gate.renames import apply_renames
from mast_ci.json_values import map_strings
from mast_ci.pipeline.baseline_runs import sort_newest_first
from mast_ci.pipeline.prompt_diffs import load_prompt_snapshots
from mast_ci.proxy.volatile import VolatileValueScanner, mask_volatile_text
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Divergence, Run
from mast_ci.results.store import find_stored_trace
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.traces.reading import read_traces

_MAX_REFERENCE_RUNS = 5


class CapturedStep(NamedTuple):
    role: str | None
    call: str | None
    """The tool's name and arguments, or None if the step is no tool call."""
    content: str


@dataclass(frozen=True)
class CapturedRun:
    """What the proxy captured of one run, with volatile values masked."""

    steps: Sequence[CapturedStep]
    requests: Sequence[tuple[str, str]]
    """The model, and the system prompt, tools and settings, of each distinct kind of request."""

    def collect_tool_results(self) -> dict[str, str]:
        """Return the first result of each distinct call."""
        return {step.call: step.content for step in reversed(self.steps) if step.call}


class DivergenceClassifier:
    def __init__(self, baseline: Baseline, results: Results, output_directory: Path, directory: Path) -> None:
        """`results` supplies the current scenario and variant names. `directory` is the suite's."""
        self._baseline = baseline
        self._results = results
        self._output_directory = output_directory
        self._directory = directory

    def classify_run(self, run: Run) -> Run:
        """Return the control's `run` with its `divergence`, which is None unless the proxy captured both."""
        if run.outcome != "failed" and not run.findings:
            return run
        if run.ending == "crashed":
            return run.model_copy(update={"divergence": "crash"})
        references = self._passing_runs.get((run.scenario, run.variant), [])
        scanner = VolatileValueScanner(self._directory)
        if not (references and (captured := _load_captured_run(run, self._output_directory, scanner))):
            return run
        loaded = filter(None, (_load_captured_run(*reference, scanner) for reference in references))
        kinds = [find_divergence(captured, reference) for reference in islice(loaded, _MAX_REFERENCE_RUNS)]
        divergence = "model_response" if "model_response" in kinds else next(filter(None, kinds), None)
        return run.model_copy(update={"divergence": divergence})

    @cached_property
    def _passing_runs(self) -> dict[ScenarioKey, list[tuple[Run, Path]]]:
        """The passing runs of each scenario in the newest baseline that has any, with their directory."""
        passing_runs: dict[ScenarioKey, list[tuple[Run, Path]]] = {}
        for stored, directory in sort_newest_first(self._baseline):
            groups: dict[ScenarioKey, list[tuple[Run, Path]]] = {}
            for run in apply_renames(stored, self._results)[0].runs:
                if run.outcome == "passed":
                    groups.setdefault((run.scenario, run.variant), []).append((run, directory))
            passing_runs = groups | passing_runs
        return passing_runs


def find_divergence(run: CapturedRun, reference: CapturedRun) -> Divergence | None:
    """Return the kind of the first difference between `run` and `reference`, or None if they are equal."""
    # With another number of snapshots, a response may have led to an agent that only one run reached.
    compared_count = len(run.requests) if len(run.requests) == len(reference.requests) else 1
    if run.requests[:compared_count] != reference.requests[:compared_count]:
        return "request"
    # A model words nearly every response differently, which must not hide a changed tool result.
    results, reference_results = run.collect_tool_results(), reference.collect_tool_results()
    if any(reference_results.get(call, result) != result for call, result in results.items()):
        return "tool_result"
    for step, reference_step in zip_longest(run.steps, reference.steps):
        if step == reference_step:
            continue
        if any(item and item.role in ("system", "user") for item in (step, reference_step)):
            return "request"
        is_same_call = step and reference_step and step.call and step.call == reference_step.call
        return "tool_result" if is_same_call else "model_response"
    return None


def _load_captured_run(run: Run, directory: Path, scanner: VolatileValueScanner) -> CapturedRun | None:
    snapshots, file = load_prompt_snapshots(run.briefing, directory), find_stored_trace(directory, run)
    if not (snapshots and file):
        return None
    try:
        steps = read_traces(file, "mast")[0].steps
    except MastError:
        return None

    def serialize(value: object) -> str:
        masked = map_strings(value, lambda text: mask_volatile_text(text, scanner))
        return json.dumps(masked, sort_keys=True)

    return CapturedRun(
        [
            CapturedStep(
                step.role,
                serialize([step.name, step.arguments]) if step.kind == "tool" else None,
                serialize([step.to, step.content, step.failed]),
            )
            for step in steps
        ],
        [(item.model, serialize([item.system, item.tools, item.settings])) for item in snapshots],
    )
