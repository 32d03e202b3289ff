"""The base commit's scenarios and policy, and how a change edits them."""

import os
import re
from collections.abc import Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mast_ci.config.agent import format_command
from mast_ci.config.loader import CONFIG_NAMES, list_definition_files, load_criteria
from mast_ci.config.settings import Config
from mast_ci.config.suite import LoadedScenario, Suite
from mast_ci.control.base_agent import BaseAgent, join_agent_commands
from mast_ci.control.scenario_files import ScenarioFiles
from mast_ci.errors import MastError
from mast_ci.gate.renames import match_renamed_scenarios
from mast_ci.results.runs import ScenarioInfo
from mast_ci.traces.redaction.redactor import Redactor

_DEFINITION_KEYS = {"scenarios", "contract", "fault_matrix", "workspace"}
"""The keys of mast.yml that define scenarios, and neither the agent nor the gate."""
_SETTINGS_FILE = re.compile(r"(?i)\.(?:ya?ml|json)$|(?:^|/)[^/]*(?:\.env|mcp|policy)[^/]*$")
"""Matches the paths of policies, `.env` files and MCP declarations."""


class BaseSuite:
    """The suite at the base commit, matched to the candidate's suite."""

    def __init__(self, candidate_suite: Suite, agent: BaseAgent) -> None:
        """Load the suite from the checkout of `agent`. A suite that cannot be loaded has no scenarios."""
        self._candidate_suite = candidate_suite
        self._base_config = agent.config
        self._checkout = checkout = agent.checkout
        self._changed_paths = set(agent.list_changed_paths())
        self.suite: Suite | None = None
        with suppress(MastError, OSError):
            self._check_out_definitions(agent.commit)
            names = (candidate_suite.document.path.name, *CONFIG_NAMES)
            files = (checkout.suite_directory / name for name in names)
            self.suite = load_criteria(next(filter(Path.exists, files), checkout.suite_directory))

        self._candidates = {
            loaded.scenario.id: loaded for loaded in (*candidate_suite.scenarios, *candidate_suite.unselected)
        }
        base_scenarios = self.suite.scenarios if self.suite else []
        renames = match_renamed_scenarios(
            map(_get_fingerprints, base_scenarios), map(_get_fingerprints, self._candidates.values()), ()
        )
        self.predecessors: dict[str, LoadedScenario] = {}
        """The base's scenarios. The key of a renamed one is the candidate's id."""
        for loaded in base_scenarios:
            scenario_id = renames.get(loaded.scenario.id, loaded.scenario.id)
            self.predecessors[scenario_id] = _share_equal_fixture(loaded, self._candidates.get(scenario_id))

        self._definition_paths = _list_definition_paths(candidate_suite, checkout.repository.root)
        if self.suite:
            self._definition_paths |= _list_definition_paths(self.suite, checkout.root)
        agent_commands = "\n".join(
            join_agent_commands(config, includes_before=False)
            for config in (candidate_suite.config, agent.config)
        )
        self._files = ScenarioFiles(
            checkout.repository, agent.commit, self._changed_paths, self._definition_paths, agent_commands
        )

    def _check_out_definitions(self, commit: str) -> None:
        """Check out the files that the base's suite is loaded from. A passing change needs no others."""
        suite, checkout = self._candidate_suite, self._checkout
        repository = checkout.repository
        paths = _list_definition_paths(suite, repository.root)
        # Only with the same definitions do the candidate's paths show which files the base needs.
        if (
            not self._changed_paths.isdisjoint(paths)
            or not all((repository.root / name).exists() for name in self._changed_paths)
            or any(loaded.fixture for loaded in (*suite.scenarios, *suite.unselected))
            or repository.list_symlinks()
        ):
            checkout.check_out_commit(commit)
            return
        paths |= self._changed_paths
        repository.check_out_commit(
            commit, checkout.root, lambda name: name in paths or bool(_SETTINGS_FILE.search(name))
        )

    def list_new_scenarios(self) -> list[str]:
        """Return the ids of the selected scenarios that have no predecessor."""
        scenario_ids = (loaded.scenario.id for loaded in self._candidate_suite.scenarios)
        return [scenario_id for scenario_id in scenario_ids if scenario_id not in self.predecessors]

    def list_modified_scenarios(self, redactor: Redactor) -> list[ScenarioInfo]:
        """Return the base's version of each edited or deleted scenario. A rename is not an edit."""
        modified = []
        for scenario_id, predecessor in self.predecessors.items():
            candidate = self._candidates.get(scenario_id)
            if candidate and replace(predecessor, file=candidate.file, line=candidate.line) == candidate:
                continue
            info = predecessor.to_scenario_info(redactor).model_copy(update={"id": scenario_id})
            if not candidate or info != candidate.to_scenario_info(redactor):
                modified.append(info)
        return modified

    def list_edited_files(self) -> list[str]:
        """Return the changed files that belong to a scenario which exists on both sides."""
        scenario_ids = self._candidates.keys() & self.predecessors.keys()
        commands = (
            command
            for scenario_id in scenario_ids
            for command in _list_commands(self.predecessors[scenario_id], self._base_config)
        )
        # A named file counts even if another file mentions it, which would make it not owned.
        return sorted(self._find_owned_changes(scenario_ids) | self._files.find_named_changes(commands))

    def find_scenario_changes(self) -> set[str]:
        """Return the changed paths that define a scenario or belong to one, on either side."""
        owned_paths = self._find_owned_changes(self._candidates.keys() | self.predecessors.keys())
        return owned_paths | (self._changed_paths & self._definition_paths)

    def list_agent_changes(self) -> list[str]:
        """Return the changed paths that may affect the agent. mast.yml is one if a setting in it differs."""
        suite = self._candidate_suite
        config_path = os.path.relpath(suite.document.path.resolve(), self._checkout.repository.root)
        scenario_paths = self.find_scenario_changes()
        if not self._has_equal_settings():
            scenario_paths.discard(config_path)
        return sorted(self._changed_paths - scenario_paths)

    def has_only_scenario_changes(self) -> bool:
        return self._has_equal_settings() and self._changed_paths <= self.find_scenario_changes()

    def _has_equal_settings(self) -> bool:
        # `--trials`, `--jobs` and `--max-extra-runs` override the candidate's `config`.
        settings = [
            {key.lower(): value for key, value in suite.document.data.items()}
            for suite in (self._candidate_suite, self.suite)
            if suite and isinstance(suite.document.data, dict)
        ]
        if len(settings) < 2:
            return False
        candidate, base = settings
        keys = (candidate.keys() | base.keys()) - _DEFINITION_KEYS
        return all(candidate.get(key) == base.get(key) for key in keys)

    def has_edited_check(self, scenario_id: str) -> bool:
        """Return whether both sides have a `check`, and its command, files or workspace differ."""
        predecessor = self.predecessors.get(scenario_id)
        if not (predecessor and predecessor.scenario.expect.check):
            return False
        candidate = self._candidates[scenario_id]
        commands = _list_commands(candidate, self._candidate_suite.config)
        return bool(candidate.scenario.expect.check) and (
            commands != _list_commands(predecessor, self._base_config)
            or candidate.fixture != predecessor.fixture
            or bool(self._files.find_reachable_changes(commands))
        )

    def load_policy(self, policy_flag: str | None) -> dict[str, Any] | None:
        """Return the base's policy. If `policy_flag` is a file in the repository, use the base's version."""
        checkout = self._checkout
        if (
            policy_flag
            and Path(policy_flag).is_file()
            and (file := checkout.resolve_in_working_tree(Path(policy_flag).resolve()))
        ):
            policy_flag = str(checkout.root / file.relative_to(checkout.repository.root))
        with suppress(MastError):
            return self.suite.load_policy(policy_flag).to_dict() if self.suite else None
        return None

    def _find_owned_changes(self, scenario_ids: Set[str]) -> set[str]:
        """Return the changed files of the commands and workspaces of `scenario_ids`, on either side."""
        checkout, commands, workspaces, agent_paths = self._checkout, [], set[Path](), []
        root, directory = checkout.repository.root, checkout.repository.suite_directory
        for scenarios, config in (
            (self._candidates, self._candidate_suite.config),
            (self.predecessors, self._base_config),
        ):
            agent_paths += [(directory / file.source).resolve() for file in config.agent.files]
            for loaded in (scenarios[name] for name in scenario_ids & scenarios.keys()):
                commands += _list_commands(loaded, config)
                workspaces.update([loaded.fixture.directory] if loaded.fixture else [])
        workspace_changes = {
            name
            for name in self._changed_paths
            if not workspaces.isdisjoint([*(root / name).parents, *(checkout.root / name).parents])
        }
        return {
            name
            for name in self._files.find_owned_changes(commands) | workspace_changes
            if not any(map((root / name).is_relative_to, agent_paths))
        }


def _list_commands(loaded: LoadedScenario, config: Config) -> list[str]:
    """Return the `before` and `check` commands of `loaded`."""
    fault_expect = loaded.fault_expectations.expect if loaded.fault_expectations else None
    commands = (
        config.agent.before,
        loaded.scenario.expect.check,
        fault_expect.check if fault_expect else None,
    )
    return [format_command(command) for command in commands if command]


def _share_equal_fixture(base: LoadedScenario, candidate: LoadedScenario | None) -> LoadedScenario:
    """Give `base` the candidate's fixture if it is unchanged, since only that one has its ignored files."""
    fixture = candidate.fixture if candidate else None
    is_equal = fixture and base.fixture and fixture.fingerprint == base.fixture.fingerprint
    return replace(base, fixture=fixture) if is_equal else base


def _get_fingerprints(loaded: LoadedScenario) -> ScenarioInfo:
    return ScenarioInfo(id=loaded.scenario.id, fingerprint=loaded.fingerprint, setup=loaded.setup_fingerprint)


def _list_definition_paths(suite: Suite, root: Path) -> set[str]:
    return {os.path.relpath(file.resolve(), root) for file in list_definition_files(suite)}
