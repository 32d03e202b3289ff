"""Loads mast.yml and its scenario files, and expands the fault matrix."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from glob import escape, glob
from pathlib import Path
from typing import Any

import yaml

from mast_ci.config.contract import Contract
from mast_ci.config.criteria import FaultExpectations
from mast_ci.config.datasets import ASSERTION_KEYS, add_row_to_errors, expand_dataset, is_dataset
from mast_ci.config.environment import Fixture
from mast_ci.config.fault import Fault
from mast_ci.config.mcp import load_mcp_declaration
from mast_ci.config.settings import Config, Scenario
from mast_ci.config.suite import LoadedScenario, Suite
from mast_ci.config.tools import ToolSettingsByPattern, get_intercepted_patterns, merge_tool_settings
from mast_ci.errors import ErrorCollector, MastError, suggest_name
from mast_ci.parsing.validation import validate_model
from mast_ci.parsing.yaml_document import KeyPath, YamlDocument, read_yaml

MATRIX_TAG = "faults"

_GOAL_KEYS = ("must_call", "must_finish", "must_ask", "must_share")
"""The contract keys that an injected fault can make unsatisfiable. The other keys always apply."""


def _check_faults(faults: Sequence[Fault], config: Config, source: YamlDocument, location: KeyPath) -> None:
    agent = config.agent
    for index, fault in enumerate(faults):
        needs_model_proxy = fault.target == "model" or (fault.target == "tool" and not config.mcp)
        if needs_model_proxy and agent.capture != "proxy":
            remedy = "Set `capture: proxy` under `agent`."
            if agent.url and not agent.start:
                remedy = "A running service cannot be given the proxy. Add `start`, or use only input faults."
            raise source.create_error(
                [*location, index], f"the fault '{fault.label}' needs the proxy", remedy
            )
        if _slugify_fault(fault) in map(_slugify_fault, faults[:index]):
            raise source.create_error(
                [*location, index], f"the fault '{fault.label}' is listed twice", "Keep one."
            )


def _check_matrix_tags(config: Config, document: YamlDocument, scenarios: list[Scenario]) -> None:
    known_tags = {tag.lower() for scenario in scenarios if not scenario.faults for tag in scenario.tags}
    for index, fault in enumerate(config.fault_matrix):
        for tag in fault.tags:
            if tag.lower() not in known_tags:
                cause = f"no scenario without faults of its own has the tag '{tag}'"
                raise document.create_error(
                    ["fault_matrix", index, "tags"], cause, suggest_name(tag, sorted(known_tags))
                )


def _expand_fault_matrix(
    definition: Scenario, config: Config, file: Path, line: int
) -> Iterator[LoadedScenario]:
    """Yield `definition`, then one copy of it for each applicable fault in `config.fault_matrix`.

    Assertions written beside a fault always apply. Goals written for the fault-free run are dropped.
    """
    scenario = definition.model_copy(update={"contract": definition.contract.merge_defaults(config.contract)})
    if definition.faults:
        contract = definition.contract.merge_defaults(_remove_goals(config.contract))
        yield LoadedScenario(
            scenario, file, line, FaultExpectations(contract=contract, expect=scenario.expect)
        )
        return
    yield LoadedScenario(scenario, file, line)
    # `_check_faults` reports a repeated fault, which must not also be reported as a duplicate id.
    for suffix, fault in {_slugify_fault(fault): fault for fault in config.fault_matrix}.items():
        if not fault.tags or any(map(scenario.has_tag, fault.tags)):
            changes = {"id": f"{scenario.id}+{suffix}", "tags": [*scenario.tags, MATRIX_TAG]}
            with_fault = scenario.model_copy(update={**changes, "faults": [fault], "must_pass": False})
            yield LoadedScenario(
                with_fault,
                file,
                line,
                FaultExpectations(contract=_remove_goals(scenario.contract), expect=fault.expect),
            )


def _remove_goals(contract: Contract) -> Contract:
    return contract.model_copy(update=dict.fromkeys(_GOAL_KEYS))


def _slugify_fault(fault: Fault) -> str:
    """Return an id suffix for `fault` that needs no shell quoting and contains no glob character."""
    return "-".join(re.findall(r"[\w.%]+", fault.label.replace("*", "any")))


CONFIG_NAMES = ("mast.yml", "mast.yaml")

_VALUE_REQUIRED_SECTIONS = (*ASSERTION_KEYS, "budget")
_FREE_FORM_KEYS = ("input", "turns", "body", "tools")


def _read_document(file: Path, errors: ErrorCollector) -> YamlDocument:
    document = read_yaml(file)
    for error in _find_blank_assertions(document.root, file):
        errors.add_error(error)
    return document


def _find_blank_assertions(node: yaml.Node | None, file: Path, section: str = "") -> Iterator[MastError]:
    """Yield an error for each assertion key with no value, which is null and would always pass."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _find_blank_assertions(item, file)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if section in _VALUE_REQUIRED_SECTIONS and value.value == "" and not value.style:
                remedy = "Give it one, in quotes if it starts with '#', or remove the key."
                yield MastError(
                    f"'{key.value}' has no value", remedy, file=file, line=key.start_mark.line + 1
                )
            if section not in _VALUE_REQUIRED_SECTIONS and key.value.lower() not in _FREE_FORM_KEYS:
                yield from _find_blank_assertions(value, file, key.value.lower())


def _read_config(path: Path, errors: ErrorCollector) -> YamlDocument:
    """Read the configuration at `path`, which is the file or its directory."""
    candidates = [path / name for name in CONFIG_NAMES] if path.is_dir() else [path]
    if file := next((file for file in candidates if file.exists()), None):
        return _read_document(file, errors)
    raise MastError(
        "does not exist", "Check the path, or create one with `mast-ci init`.", file=candidates[0]
    )


def load_settings(path: Path | None) -> Suite:
    """Load the policy, judge and template settings from `path`, without requiring an agent or scenarios."""
    errors = ErrorCollector()
    document = _read_config(path, errors) if path else YamlDocument(Path(CONFIG_NAMES[0]), {}, None)
    sections = document.data if isinstance(document.data, dict) else {}
    placeholders = {"agent": {"command": "true"}, "scenarios": []}
    missing = {name: value for name, value in placeholders.items() if name not in map(str.lower, sections)}
    config = _validate_config(document, sections | missing, errors)
    errors.raise_errors()
    return Suite(document, config, [])


def _validate_config(document: YamlDocument, data: Any, errors: ErrorCollector) -> Config:
    """Return `data` as a Config. If it is invalid, raise `errors`, with those of its inline scenarios."""
    with errors.catch_errors():
        return validate_model(Config, document, data)
    sections = {key.lower(): value for key, value in data.items()} if isinstance(data, dict) else {}
    entries = sections.get("scenarios")
    for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        if isinstance(entry, dict) and not is_dataset(entry):
            with errors.catch_errors():
                validate_model(Scenario, document, entry, ["scenarios", index], within=Config)
    errors.raise_errors()
    raise AssertionError("an invalid configuration has at least one error")


def load_criteria(path: Path | None) -> Suite:
    """Load the settings and the scenarios from `path`, to grade traces that were produced elsewhere."""
    suite = load_settings(path)
    return replace(
        suite, scenarios=_load_scenarios(suite.document, suite.config, ErrorCollector(), will_run=False)
    )


def load_suite(path: Path) -> Suite:
    """Load and validate the runnable suite at `path`. Raises MastError."""
    errors = ErrorCollector()
    document = _read_config(path, errors)
    config = _validate_config(document, document.data, errors)
    names = [variant.name for variant in config.variants]
    if len(set(names)) < len(names):
        errors.add_error(
            document.create_error(["variants"], "two variants have the same name", "Rename one.")
        )
    with errors.catch_errors():
        _check_faults(config.fault_matrix, config, document, ["fault_matrix"])
    with errors.catch_errors():
        _check_intercepted_tools(config.tools, config, document, [])
    with errors.catch_errors():
        _check_mcp_servers(config, document)
    if not (scenarios := _load_scenarios(document, config, errors, will_run=True)):
        raise document.create_error(
            ["scenarios"], "there are no scenarios", "Add one with an `id` and an `input`."
        )
    with errors.catch_errors():
        _check_agent_files(config, document, scenarios)
    with errors.catch_errors():
        _check_matrix_tags(config, document, [loaded.scenario for loaded in scenarios])
    errors.raise_errors()
    return Suite(document, config, scenarios)


def _load_scenarios(
    document: YamlDocument, config: Config, errors: ErrorCollector, *, will_run: bool
) -> list[LoadedScenario]:
    """Load the scenarios of `config`. Raise their errors together with the earlier ones in `errors`."""
    scenarios: dict[str, LoadedScenario] = {}
    definition_locations: dict[str, str] = {}
    fixtures = _FixtureLoader(document.path.parent, is_required=will_run)

    def load_entry(source: YamlDocument, location: KeyPath, entry: Any) -> None:
        for row, definition in (
            expand_dataset(entry, source, location, document.path.parent)
            if is_dataset(entry)
            else [(None, entry)]
        ):
            with add_row_to_errors(row):
                scenario = validate_model(Scenario, source, definition, location, within=Config)
                if will_run:
                    _check_runnable(scenario, config, source, location)
                if scenario.workspace:
                    fixture = fixtures.load_fixture(scenario.workspace, source, [*location, "workspace"])
                else:
                    fixture = fixtures.load_fixture(config.workspace, document, ["workspace"])
            scenario = scenario.model_copy(
                update={"tools": merge_tool_settings(scenario.tools, config.tools)}
            )
            position = (row.file, row.line or 1) if row else (source.path, source.get_line(location))
            for loaded in _expand_fault_matrix(scenario, config, *position):
                name = loaded.scenario.id
                if name in scenarios:
                    cause = f"the id '{name}' is already used at {definition_locations[name]}"
                    if row:
                        raise row.create_error(cause, "Give each row an id of its own.")
                    raise source.create_error(location, cause, "Rename one.")
                scenarios[name] = replace(loaded, fixture=fixture) if fixture else loaded
                definition_locations[name] = (
                    f"row {row.number} of {row.file}" if row else f"{position[0]}:{position[1]}"
                )

    for source, location, entry in _iter_entries(document, config, errors):
        with errors.catch_errors():
            load_entry(source, location, entry)
    errors.raise_errors()
    return list(scenarios.values())


class _FixtureLoader:
    """Resolves `workspace` values, and hashes each directory once."""

    def __init__(self, project_directory: Path, is_required: bool) -> None:
        """Unless `is_required` is set, an invalid `workspace` is ignored, since no trial will use it."""
        self._project_directory = project_directory.resolve()
        self._is_required = is_required
        self._fixtures: dict[str, Fixture] = {}

    def load_fixture(self, name: str | None, source: YamlDocument, location: KeyPath) -> Fixture | None:
        if name and name not in self._fixtures:
            try:
                self._fixtures[name] = self._read_fixture(name)
            except MastError as error:
                if self._is_required:
                    raise source.create_error(location, f"workspace: {error.cause}", error.remedy) from None
        return self._fixtures.get(name or "")

    def _read_fixture(self, name: str) -> Fixture:
        if not os.path.isdir(self._project_directory / name):  # noqa: PTH112 (Path.is_dir raises on a long name)
            raise MastError(f"{name!r} is not a directory", "Write a path relative to mast.yml.")
        directory = (self._project_directory / name).resolve()
        if self._project_directory.is_relative_to(directory):
            raise MastError(
                f"{name!r} contains mast.yml, so every change to the agent would also edit the scenario",
                "Use a directory such as fixtures/shop, and list the agent's files under `agent.files`.",
            )
        try:
            return Fixture.from_directory(directory)
        except OSError as error:
            raise MastError(
                f"'{error.filename}' cannot be read: {error.strerror}", "Check its mode."
            ) from error


def _check_agent_files(config: Config, document: YamlDocument, scenarios: list[LoadedScenario]) -> None:
    for index, name in enumerate(file.source for file in config.agent.files):
        location: KeyPath = ["agent", "files", index]
        if not os.path.exists(document.path.parent / name):  # noqa: PTH110 (Path.exists raises on a long name)
            remedy = "Write a path relative to mast.yml, without wildcards."
            raise document.create_error(location, f"agent.files: {name!r} does not exist", remedy)
        if not any(loaded.fixture for loaded in scenarios):
            cause = "`agent.files` are copied into the workspace, but no scenario has one"
            raise document.create_error(location, cause, "Add `workspace`, or remove `files`.")


def _check_intercepted_tools(
    tools: ToolSettingsByPattern, config: Config, source: YamlDocument, location: KeyPath
) -> None:
    if config.agent.capture != "proxy" and (names := get_intercepted_patterns(tools)):
        cause = f"only the proxy can keep '{names[0]}' from running"
        raise source.create_error(
            [*location, "tools", names[0]], cause, "Set `capture: proxy` under `agent`."
        )


def _check_mcp_servers(config: Config, document: YamlDocument) -> None:
    if config.mcp and config.agent.url and not config.agent.start:
        cause = "a running service cannot be given the MCP proxy"
        raise document.create_error(["mcp"], cause, "Add `start` under `agent`, or remove `mcp`.")
    if isinstance(config.mcp, str) and not os.path.isfile(document.path.parent / config.mcp):  # noqa: PTH113
        cause = f"the MCP servers file '{config.mcp}' does not exist"
        raise document.create_error(["mcp"], cause, "Give its path relative to this file.")
    load_mcp_declaration(config.mcp, document.path.parent)


def _check_runnable(scenario: Scenario, config: Config, source: YamlDocument, location: KeyPath) -> None:
    _check_intercepted_tools(scenario.tools, config, source, location)
    _check_faults(scenario.faults, config, source, [*location, "faults"])


def list_definition_files(suite: Suite) -> set[Path]:
    """Return mast.yml, and the scenario files and datasets that `suite` was loaded from."""
    patterns = (entry for entry in suite.config.scenarios if isinstance(entry, str))
    return {
        suite.document.path,
        *(file for pattern in patterns for file in _match_files(pattern, suite.directory)),
        *(loaded.file for loaded in (*suite.scenarios, *suite.unselected)),
    }


def load_scenario_file(suite: Suite, file: Path) -> list[LoadedScenario]:
    """Load the scenarios of `file` with the settings of `suite`, which need not list it. Raises MastError."""
    config = suite.config.model_copy(update={"scenarios": [escape(str(file.absolute()))]})
    return _load_scenarios(suite.document, config, ErrorCollector(), will_run=False)


def _match_files(pattern: str, directory: Path) -> list[Path]:
    # Path.glob takes no absolute pattern.
    matches = [directory / name for name in sorted(glob(pattern, root_dir=directory, recursive=True))]  # noqa: PTH207
    return [file for file in matches if file.is_file()]


def _iter_entries(
    document: YamlDocument, config: Config, errors: ErrorCollector
) -> Iterator[tuple[YamlDocument, KeyPath, Any]]:
    directory = document.path.parent
    visited = {document.path.resolve()}
    for index, entry in enumerate(config.scenarios):
        if not isinstance(entry, str):
            yield document, ["scenarios", index], entry
            continue
        if not (files := _match_files(entry, directory)):
            remedy = "Give a glob such as scenarios/*.yml, relative to this file."
            errors.add_error(
                document.create_error(["scenarios", index], f"'{entry}' matches no file", remedy)
            )
        for file in files:
            if file.suffix.lower() in (".csv", ".tsv", ".jsonl"):
                remedy = f'Write it like {{from: {file.name}, id: "{{id}}", input: "{{question}}"}}.'
                cause = f"'{file.name}' is a dataset"
                errors.add_error(document.create_error(["scenarios", index], cause, remedy))
            elif file.resolve() not in visited:
                visited.add(file.resolve())
                with errors.catch_errors():
                    yield from _iter_file_entries(_read_document(file, errors))


def _iter_file_entries(document: YamlDocument) -> Iterator[tuple[YamlDocument, KeyPath, Any]]:
    if isinstance(document.data, dict) and {"id", "from"} & {*map(str.lower, document.data)}:
        yield document, [], document.data
    elif isinstance(document.data, list) and document.data:
        yield from ((document, [index], entry) for index, entry in enumerate(document.data))
    else:
        raise document.create_error([], "contains no list of scenarios", "Start each one with `- id: NAME`.")
