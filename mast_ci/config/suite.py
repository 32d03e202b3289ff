"""A loaded configuration with its scenarios, and scenario selection."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from mast_ci.config.agent import JobCount
from mast_ci.config.criteria import FaultExpectations, GradingCriteria
from mast_ci.config.environment import Fixture
from mast_ci.config.mcp import load_mcp_declaration
from mast_ci.config.policy import Policy
from mast_ci.config.policy_file import load_policy
from mast_ci.config.secrets import create_project_redactor
from mast_ci.config.settings import Config, Scenario
from mast_ci.config.tools import serialize_tool_settings
from mast_ci.errors import MastError, suggest_name
from mast_ci.files import compute_fingerprint
from mast_ci.parsing.yaml_document import YamlDocument
from mast_ci.results.runs import ScenarioInfo
from mast_ci.traces.redaction.redactor import Redactor


@dataclass(frozen=True)
class LoadedScenario:
    """A scenario with the file and line that define it."""

    scenario: Scenario
    file: Path
    line: int
    fault_expectations: FaultExpectations | None = None
    fixture: Fixture | None = None

    @cached_property
    def fingerprint(self) -> str:
        if not self.fault_expectations:
            return self._add_fixture(self.scenario.fingerprint)
        expectations = self.fault_expectations.model_dump(mode="json", exclude_defaults=True)
        return self._add_fixture(compute_fingerprint([self.scenario.fingerprint, expectations]))

    @cached_property
    def setup_fingerprint(self) -> str:
        """A digest that is equal for two scenarios if each can grade the attempts of the other."""
        check = (
            self.fault_expectations
            and self.fault_expectations.expect
            and self.fault_expectations.expect.check
        )
        return self._add_fixture(compute_fingerprint([self.scenario.setup_fingerprint, check]))

    def _add_fixture(self, fingerprint: str) -> str:
        return compute_fingerprint([fingerprint, self.fixture.fingerprint]) if self.fixture else fingerprint

    @cached_property
    def criteria(self) -> GradingCriteria:
        scenario = self.scenario
        return GradingCriteria(
            scenario.expect,
            scenario.contract,
            self.fault_expectations,
            scenario.faults,
            scenario.expectation_descriptions,
            scenario.tools,
            scenario.scripted_turns,
        )

    def to_scenario_info(self, redactor: Redactor) -> ScenarioInfo:
        scenario = self.scenario
        return ScenarioInfo(
            id=scenario.id,
            fingerprint=self.fingerprint,
            setup=self.setup_fingerprint,
            asserts_nothing=scenario.asserts_nothing,
            must_pass=scenario.must_pass,
            weight=scenario.weight,
            tags=scenario.tags,
            tools=redactor.redact_value(serialize_tool_settings(scenario.tools)) or None,
            expected=[redactor.redact_text(line) for line in scenario.expectation_descriptions],
            assertions=[
                compute_fingerprint(redactor.redact_value(item)) for item in scenario.list_assertions()
            ],
        )


@dataclass(frozen=True)
class Suite:
    """The validated mast.yml with its selected scenarios."""

    document: YamlDocument
    config: Config
    scenarios: list[LoadedScenario]
    unselected: Sequence[LoadedScenario] = ()

    @property
    def directory(self) -> Path:
        return self.document.path.parent

    def load_policy(self, policy_option: str | None) -> Policy:
        """Load the policy that `--policy` names, or else the one in mast.yml."""
        if policy_option:
            return load_policy(policy_option, Path())
        try:
            return load_policy(self.config.policy, self.directory)
        except MastError as error:
            if error.file:
                raise
            raise self.document.create_error(["policy"], f"policy: {error.cause}", error.remedy) from None

    def get_template_directory(self) -> Path | None:
        directory = self.directory / self.config.templates if self.config.templates else None
        if directory and not os.path.isdir(directory):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            raise self.document.create_error(
                ["templates"], f"'{directory}' is not a directory", "Check the path."
            )
        return directory

    def create_redactor(self, environment: Mapping[str, str]) -> Redactor:
        """Return a redactor for the secrets in `environment`, the suite's settings and its `.env` files."""
        try:
            mcp_document = load_mcp_declaration(self.config.mcp, self.directory).document
        except MastError:
            # Only a trial needs the file, and it reports the error.
            mcp_document = {}
        settings = [
            self.config.model_dump(mode="json", exclude={"scenarios", "tools", "contract"}),
            mcp_document,
            *({"env": loaded.scenario.env} for loaded in (*self.scenarios, *self.unselected)),
        ]
        fixtures = {loaded.fixture.directory for loaded in self.scenarios if loaded.fixture}
        return create_project_redactor(self.directory, environment, settings, sorted(fixtures))

    def require_proxy(self, flag: str) -> None:
        if self.config.agent.capture != "proxy":
            remedy = "Set `capture: proxy` under `agent`. A service also needs `start`."
            raise self.document.create_error(["agent", "capture"], f"{flag} needs the proxy", remedy)

    def with_overrides(
        self, *, trials: int | None, jobs: JobCount | None, max_extra_runs: int | None = None
    ) -> Suite:
        agent = self.config.agent.model_copy(update={"jobs": jobs or self.config.agent.jobs})
        config = self.config.model_copy(update={"agent": agent, "trials": trials or self.config.trials})
        if max_extra_runs is not None:
            config = config.model_copy(update={"max_extra_runs": max_extra_runs})
        return replace(self, config=config)

    def select_scenarios(self, ids: Sequence[str], tags: Sequence[str]) -> Suite:
        """Return a copy with only the scenarios that match one of `ids`, which may be globs, or one of
        `tags`.
        """
        if not ids and not tags:
            return self
        scenarios = [loaded.scenario for loaded in self.scenarios]
        selected_ids = match_scenario_ids([scenario.id for scenario in scenarios], ids)
        for tag in tags:
            tagged = {loaded.id for loaded in scenarios if loaded.has_tag(tag)}
            if not tagged:
                known_tags = [name for scenario in scenarios for name in scenario.tags]
                raise MastError(f"no scenario has the tag '{tag}'", suggest_name(tag, known_tags))
            selected_ids |= tagged
        selected = [loaded for loaded in self.scenarios if loaded.scenario.id in selected_ids]
        return replace(
            self,
            scenarios=selected,
            unselected=[loaded for loaded in self.scenarios if loaded.scenario.id not in selected_ids],
        )


def match_scenario_ids(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Return the `names` that match one of `patterns`. Raises MastError for a pattern with no match."""
    selected_ids: set[str] = set()
    for pattern in patterns:
        matched_ids = (
            {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern)}
        )
        if not matched_ids:
            raise MastError(f"no scenario has the id '{pattern}'", suggest_name(pattern, names))
        selected_ids |= matched_ids
    return selected_ids
