"""Builds each trial's `ToolPolicy` from both commits' `tools`, the baseline and the diff."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from mast_ci.config.settings import Scenario
from mast_ci.config.suite import Suite
from mast_ci.config.tool_policy import ToolHistory, ToolPolicy
from mast_ci.config.tools import ToolsByScenario
from mast_ci.errors import MastError
from mast_ci.files import MIB, read_text
from mast_ci.git import GitRepository
from mast_ci.pipeline.prompt_diffs import load_prompt_snapshots
from mast_ci.results.baselines import Baseline

_WORD = re.compile(r"[A-Za-z_][\w-]{1,127}")
_FILE_HEADER = re.compile(r"^diff --git ", re.MULTILINE)
_MAX_UNTRACKED_FILES = 200


class ToolPolicyBuilder:
    """Reads the baseline and the diff at most once, and only for a trial with a stub or denial."""

    def __init__(
        self,
        suite: Suite,
        baseline: Baseline,
        environment: Mapping[str, str],
        generated_directories: Sequence[Path],
    ) -> None:
        self._suite = suite
        self._baseline = baseline
        self._environment = environment
        self._generated_directories = generated_directories
        self._candidate_tools = {loaded.scenario.id: loaded.scenario.tools for loaded in suite.scenarios}
        self._base_commit = "HEAD"
        self._base_tools: ToolsByScenario = {}

    def set_base(self, commit: str | None, tools: ToolsByScenario) -> None:
        """Set the base before the first trial. With no `commit`, the diff is the uncommitted changes."""
        self._base_commit, self._base_tools = commit or "HEAD", tools

    def build_policy(self, scenario: Scenario, candidate_id: str, *, is_candidate: bool) -> ToolPolicy:
        """Return the policy for `scenario`, which is one side's version of the scenario `candidate_id`."""
        base_tools = self._base_tools.get(candidate_id, self._base_tools.get(None, {}))
        other_tools = () if is_candidate else (self._candidate_tools[candidate_id], base_tools)
        if not (policy := ToolPolicy(scenario.tools, other_tools)).intercepted_patterns:
            return policy
        history = ToolHistory(
            frozenset().union(*self._baseline_tools.values()),
            frozenset(self._baseline_tools.get(candidate_id, ())),
            *self._changed_words,
        )
        return ToolPolicy(scenario.tools, other_tools, history)

    @cached_property
    def _baseline_tools(self) -> dict[str, set[str]]:
        """The tools offered in each scenario, except in runs with an error, such as a refused call."""
        scenarios_by_file: dict[tuple[Path, str], set[str]] = defaultdict(set)
        for results, directory in zip(self._baseline.results, self._baseline.directories, strict=False):
            for run in results.runs:
                if run.briefing and run.outcome != "error":
                    scenarios_by_file[directory, run.briefing].add(run.scenario)
        tools: dict[str, set[str]] = defaultdict(set)
        for (directory, name), scenario_ids in scenarios_by_file.items():
            names = {tool for snapshot in load_prompt_snapshots(name, directory) for tool in snapshot.tools}
            for scenario_id in scenario_ids:
                tools[scenario_id] |= names
        return tools

    @cached_property
    def _changed_words(self) -> tuple[frozenset[str], frozenset[str]]:
        """The words that became rarer in some source file, and those that became more frequent."""
        removed: set[str] = set()
        added: set[str] = set()
        with suppress(MastError):
            for old_text, new_text in self._list_edits(
                GitRepository(self._suite.directory, self._environment)
            ):
                old_counts, new_counts = Counter(_WORD.findall(old_text)), Counter(_WORD.findall(new_text))
                removed.update(old_counts - new_counts)
                added.update(new_counts - old_counts)
        return frozenset(removed), frozenset(added)

    def _list_edits(self, repository: GitRepository) -> Iterator[tuple[str, str]]:
        """Yield the removed and the added text of each file, other than the suite's own files."""
        suite, root = self._suite, repository.root
        files = {suite.document.path, *(loaded.file for loaded in (*suite.scenarios, *suite.unselected))}
        excluded = [os.path.relpath(path.resolve(), root) for path in (*files, *self._generated_directories)]

        def is_source(path: str) -> bool:
            return not any(f"{path}/".startswith(f"{prefix}/") for prefix in excluded)

        options = ("-U0", "-M", "--no-ext-diff", "--no-textconv", "--no-color", "--no-prefix")
        diff = repository.run_git("-c", "core.quotePath=false", "diff", *options, self._base_commit, "--")
        for section in _FILE_HEADER.split(diff):
            header, _, body = section.partition("\n@@")
            if is_source(header.rpartition("\n+++ ")[2].rstrip("\t")):
                lines = body.split("\n")
                old_text, new_text = ("\n".join(line for line in lines if line[:1] == sign) for sign in "-+")
                yield old_text, new_text
        for path in [*filter(is_source, repository.list_uncommitted_paths())][:_MAX_UNTRACKED_FILES]:
            with suppress(MastError):
                yield "", read_text(root / path, MIB) if (root / path).is_file() else ""
