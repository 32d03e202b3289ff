"""Finds the changed files that belong to a scenario: those that its `before` or `check` command uses."""

import os
import re
from collections.abc import Iterable, Iterator, Set
from functools import cache, cached_property
from pathlib import PurePosixPath

from mast_ci.control.project_files import (
    SOURCE_SUFFIXES,
    build_reference_patterns,
    can_load_files,
    find_named_paths,
)
from mast_ci.files import MIB
from mast_ci.git import GitRepository


class ScenarioFiles:
    """All paths are relative to the repository's root."""

    def __init__(
        self,
        repository: GitRepository,
        commit: str,
        changed_paths: Set[str],
        definition_paths: Set[str],
        agent_commands: str,
    ) -> None:
        self._repository = repository
        self._commit = commit
        self._changed_paths = changed_paths - definition_paths
        self._definition_paths = definition_paths
        self._agent_commands = agent_commands
        # The rows of a dataset repeat the same few commands.
        self._list_named_files = cache(lambda command: frozenset(self._iter_named_files(command)))
        self._find_reachable_files = cache(self._follow_references)
        self._find_referrers = cache(self._search_referrers)

    def find_reachable_changes(self, commands: Iterable[str]) -> frozenset[str]:
        """Return the changed files that `commands` use, directly or transitively."""
        return self._collect_files(commands) & self._changed_paths

    def find_owned_changes(self, commands: Iterable[str]) -> set[str]:
        """Return the changed files that `commands` use and the agent does not."""
        reachable = self._collect_files(commands)
        changed = set(reachable & self._changed_paths)
        return changed - self._find_agent_files(reachable) if changed else changed

    def find_named_changes(self, commands: Iterable[str]) -> set[str]:
        """Return the changed files under a path that `commands` name, and the agent's commands do not."""
        named_files = set[str]().union(*map(self._list_named_files, set(commands)))
        return (named_files & self._changed_paths) - self._list_named_files(self._agent_commands)

    def _collect_files(self, commands: Iterable[str]) -> frozenset[str]:
        return self._find_reachable_files(frozenset[str]().union(*map(self._list_named_files, set(commands))))

    def _iter_named_files(self, command: str) -> Iterator[str]:
        root, directory = self._repository.root, self._repository.suite_directory
        for path in find_named_paths(command, directory):
            if path.is_relative_to(root) and not directory.is_relative_to(path):
                name = path.relative_to(root).as_posix()
                yield from (item for item in self._changed_paths if f"{item}/".startswith(f"{name}/"))
                if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
                    yield name

    @cached_property
    def _reference_patterns(self) -> dict[str, re.Pattern[str]]:
        return {
            name: re.compile("|".join(build_reference_patterns(PurePosixPath(name))), re.MULTILINE)
            for name in self._changed_paths
        }

    def _follow_references(self, direct_files: frozenset[str]) -> frozenset[str]:
        reachable, pending = set(direct_files), list(direct_files)
        while pending:
            file = self._repository.root / pending.pop()
            if file.is_file() and file.stat().st_size <= MIB:
                text = file.read_text("utf-8", "replace")
                matches = [
                    name
                    for name, pattern in self._reference_patterns.items()
                    if name not in reachable and pattern.search(text)
                ]
                reachable.update(matches)
                pending += matches
        return frozenset(reachable)

    def _search_referrers(self, patterns: tuple[str, ...]) -> set[str]:
        matches = filter(can_load_files, self._repository.grep_files(self._commit, patterns))
        return set(matches) - self._definition_paths

    def _find_agent_files(self, reachable: frozenset[str]) -> set[str]:
        referrers, agent_files = {}, set()
        for name in reachable:
            path = PurePosixPath(name)
            patterns = build_reference_patterns(path)
            # An agent may load a whole directory of prompts or data without referencing a filename.
            if path.suffix not in SOURCE_SUFFIXES and not self._repository.suite_directory.is_relative_to(
                self._repository.root / path.parent
            ):
                patterns += build_reference_patterns(path.parent)
            referrers[name] = self._find_referrers(tuple(patterns)) - {name}
            if referrers[name] - reachable or re.search("|".join(patterns), self._agent_commands):
                agent_files.add(name)
        while indirectly_shared := {
            name for name in reachable - agent_files if referrers[name] & agent_files
        }:
            agent_files |= indirectly_shared
        return agent_files
