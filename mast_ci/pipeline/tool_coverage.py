"""Computes from stored results which offered tools and handoffs are called, and which are asserted."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from mast_ci.config.tool_names import matches_tool_name
from mast_ci.coverage.behavior import get_call_name
from mast_ci.errors import MastError
from mast_ci.evaluators.contracts.call_matching import normalize_agent_name
from mast_ci.files import compute_fingerprint, read_bytes
from mast_ci.json_values import get_nested
from mast_ci.pipeline.baseline_runs import sort_newest_first
from mast_ci.pipeline.prompt_diffs import load_prompt_snapshots
from mast_ci.providers.content import parse_tool_definitions
from mast_ci.proxy.mutation import is_handoff_tool
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.results.baselines import Baseline
from mast_ci.results.coverage import ToolCoverage
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.store import MAX_BYTES, find_stored_trace
from mast_ci.traces.events import get_handoff_agent
from mast_ci.traces.model import Trace
from mast_ci.traces.serialization import deserialize_trace

_AGENT_SELECTOR_TOOL = "transfer_to_agent"


def load_run_trace(run: Run, directory: Path) -> Trace | None:
    """Return the stored trace of `run`, or None if it is missing or invalid."""
    with suppress(MastError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if file := find_stored_trace(directory, run):
            return deserialize_trace(read_bytes(file, MAX_BYTES))
    return None


class OfferedTools:
    """The tools that `runs` offered: from their prompt snapshots, or else from one trace per scenario."""

    def __init__(self, runs: Sequence[Run], directory: Path) -> None:
        self.schemas: dict[str, Any] = {}
        self._definitions: dict[tuple[str, bool], list[Any]] = defaultdict(list)
        """By the tool's name and whether the definition is complete, as opposed to only a schema."""
        for path in dict.fromkeys(run.briefing for run in runs):
            for snapshot in load_prompt_snapshots(path, directory):
                self.schemas |= parse_tool_definitions(list(snapshot.tools.values()))
                for name, definition in snapshot.tools.items():
                    self._definitions[name, True].append(definition)
        samples = {(run.scenario, run.variant): run for run in runs if run.trace and not run.briefing}
        for run in samples.values():
            for name, schema in (((trace := load_run_trace(run, directory)) and trace.tools) or {}).items():
                self.schemas.setdefault(name, schema)
                self._definitions[name, False].append(schema)

    def list_changed_names(self, base: OfferedTools) -> Iterator[str]:
        """Yield the tools that `base` lacks, or of which it has none of the definitions."""
        for name in self.schemas:
            pairs = [
                (self._fingerprints[key], base._fingerprints[key])
                for key in ((name, True), (name, False))
                if key in self._definitions and key in base._definitions
            ]
            if name not in base.schemas or (pairs and all(new.isdisjoint(old) for new, old in pairs)):
                yield name

    @cached_property
    def _fingerprints(self) -> dict[tuple[str, bool], set[str]]:
        scanner = VolatileValueScanner(Path())
        return {
            key: {compute_fingerprint(scanner.mask_values(definition)) for definition in definitions}
            for key, definitions in self._definitions.items()
        }


def compute_tool_coverage(results: Results, directory: Path, offered: OfferedTools) -> list[ToolCoverage]:
    """Return the coverage of each tool that is in `offered` or called, sorted by name."""
    scenarios_by_tool: dict[str, set[str]] = defaultdict(set)
    # `called` omits handoffs, so only a suite that offers one pays for reading every trace.
    has_handoffs = any(map(get_handoff_agent, offered.schemas))
    for run in results.runs:
        names = set(run.called)
        if has_handoffs and (trace := load_run_trace(run, directory)):
            targets = {get_call_name(step) for step in trace.steps if step.kind == "handoff"}
            names.update(
                name
                for name in offered.schemas
                if _get_contract_name(name) in targets or (targets and name == _AGENT_SELECTOR_TOOL)
            )
        for name in names:
            scenarios_by_tool[name].add(run.scenario)
    patterns = {pattern for run in results.runs for pattern in run.offered or ()} | {
        pattern
        for info in results.scenarios
        for pattern, settings in (info.tools or {}).items()
        if get_nested(settings, "deny")
    }
    # A run stores its contract's tool names only if its trace lists the offered tools.
    has_unknown_patterns = not offered.schemas and any(run.contracted for run in results.runs)
    return [
        ToolCoverage(
            name=name,
            called=name in scenarios_by_tool,
            asserted=_is_asserted(name, patterns, offered.schemas)
            or (None if has_unknown_patterns else False),
            handoff=name in offered.schemas and is_handoff_tool(name, offered.schemas[name]),
            scenarios=sorted(scenarios_by_tool.get(name, ())),
        )
        for name in sorted({*offered.schemas, *scenarios_by_tool})
        if matches_tool_name(name, "*")
    ]


def _get_contract_name(tool_name: str) -> str:
    agent = get_handoff_agent(tool_name)
    return f"transfer_to_{normalize_agent_name(agent)}" if agent else tool_name


def _is_asserted(name: str, patterns: Collection[str], offered: Collection[str]) -> bool:
    return any(
        matches_tool_name(name, pattern, offered)
        or matches_tool_name(_get_contract_name(name), pattern, offered)
        or (name == _AGENT_SELECTOR_TOOL and pattern.startswith("transfer_to_"))
        for pattern in patterns
        if pattern != "*"
    )


def add_changed_tools(results: Results, baseline: Baseline, output_directory: Path) -> Results:
    """Return `results` with the untested tools that are new or changed since the newest baseline."""
    sources = sort_newest_first(baseline)
    if results.partial or results.shard or results.incomplete or not sources:
        return results
    if not (offered := OfferedTools(results.runs, output_directory)).schemas:
        return results
    stored, directory = sources[0]
    if not (base := OfferedTools(stored.runs, directory)).schemas:
        return results
    names = set(offered.list_changed_names(base))
    tools = compute_tool_coverage(results, output_directory, offered) if names else []
    # A tool that is asserted and never called is forbidden, which needs no further scenario.
    untested = [tool for tool in tools if tool.name in names and not tool.asserted]
    return results.model_copy(update={"changed_tools": untested or None})
