"""Reads CrewAI crews from `agents.yaml`, `tasks.yaml` and the associated Python.

Any one of these files loads the whole crew. The Python may use a `@CrewBase` class or plain `Agent(...)` and
`Task(...)` calls.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from mast_ci.spec.python_ast import FunctionNode, PythonCall, PythonModule
from mast_ci.spec.source import YAML_SUFFIXES, LocatedText, SourceFile, SourceLoader, SourceLocation
from mast_ci.spec.system import (
    AgentDefinition,
    AgentSystem,
    NameReference,
    ReferenceKind,
    TaskDefinition,
    link_sequence,
)
from mast_ci.spec.tree import ConfigNode, collect_texts, parse_yaml_tree

_IMPORT = re.compile(r"(?m)^[ \t]*(?:from|import) +crewai\b")
_KUBERNETES = re.compile(r"(?m)^apiVersion *:")
_KEY = re.compile(r"\b(role|goal|backstory|description|expected_output|agent) *:")
_IDENTIFYING_KEYS = {
    "agents": ("role", "goal", "backstory"),
    "tasks": ("description", "expected_output", "agent"),
}
_OUTPUT_CHECK_KEYS = ("guardrail", "guardrails", "human_input")
_REFERENCE_KINDS: dict[str, ReferenceKind] = {"agent": "agent", "context": "context", "tools": "tool"}
_NAME_SUFFIX = re.compile(r"_(?:task|agent)$")


@dataclass
class PythonCrew:
    """The CrewAI calls in one `@CrewBase` class, or in a module without such a class."""

    name: str
    location: SourceLocation
    calls: list[PythonCall]
    """Each call is labelled with the method or variable name by which other entries refer to it."""
    config_paths: dict[str, str] = field(default_factory=dict)
    """The YAML paths, keyed by `agents` and `tasks`."""
    methods: dict[str, list[str]] | None = None
    """Method names, keyed by decorator. None for a crew that is not a class."""
    has_base_class: bool = False

    @property
    def has_dynamic_assignment(self) -> bool:
        """Whether a manager, a callback or an agent from an undecorated method can assign tasks."""
        keys = [
            key
            for kind in ("Crew", "Task")
            for _, call in self.get_call_arguments(kind)
            for key in call.entries
        ]
        adds_tasks = any(key.startswith("manager") or key in ("callback", "task_callback") for key in keys)
        labels = {label for label, _ in self.get_call_arguments("Agent")}
        return adds_tasks or (self.methods is not None and not labels.issubset(self.methods["agent"]))

    def get_call_arguments(self, name: str) -> list[tuple[str, ConfigNode]]:
        return [(call.label, call.config) for call in self.calls if _get_call_kind(call) == name]


def _find_crews(module: PythonModule) -> list[PythonCrew]:
    classes = [
        node
        for node in ast.walk(module.root)
        if isinstance(node, ast.ClassDef) and "CrewBase" in _get_decorator_names(node)
    ]
    if classes:
        return [_parse_crew_class(module, node) for node in classes]
    calls = [
        call for call in module.find_calls("crewai") if _get_call_kind(call) in ("Agent", "Task", "Crew")
    ]
    return [PythonCrew(module.source.path.stem, calls[0].node.location, calls)] if calls else []


def _get_call_kind(call: PythonCall) -> str:
    return call.name.removeprefix("Conditional")


def _get_decorator_names(node: ast.ClassDef | FunctionNode) -> list[str]:
    return [
        getattr(decorator, "id", None) or getattr(decorator, "attr", "") for decorator in node.decorator_list
    ]


def _parse_crew_class(module: PythonModule, node: ast.ClassDef) -> PythonCrew:
    paths = {kind: f"config/{kind}.yaml" for kind in ("agents", "tasks")}
    methods, calls = defaultdict(list), []
    for statement in node.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if name in ("agents_config", "tasks_config"):
                    paths[name.removesuffix("_config")] = module.evaluate_expression(value).text
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                decorators = _get_decorator_names(statement)
                for decorator in decorators:
                    methods[decorator].append(statement.name)
                for call in module.find_calls("crewai", statement):
                    calls.append(
                        PythonCall(call.node, statement.name)
                        if _get_call_kind(call).lower() in decorators
                        else call
                    )
    return PythonCrew(
        node.name, module.get_location(node), calls, paths, methods, has_base_class=bool(node.bases)
    )


@dataclass
class _CrewEntry:
    """An agent or a task: its YAML `config`, overridden by the Python arguments in `code`."""

    name: str
    config: ConfigNode
    code: ConfigNode | None = None
    label: str = ""

    def __getitem__(self, key: str) -> ConfigNode:
        return self.code[key] if self.code and key in self.code else self.config[key]

    @property
    def has_unknown_arguments(self) -> bool:
        return self.code is None or self.code.is_dynamic


def matches_format(path: Path, text: str) -> bool:
    if path.suffix.lower() == ".py":
        return bool(_IMPORT.search(text))
    if path.suffix.lower() not in YAML_SUFFIXES or _KUBERNETES.search(text):
        return False
    keys = set(_KEY.findall(text))
    has_standard_name = path.stem == "agents" or (path.stem == "tasks" and path.with_stem("agents").exists())
    has_tasks = "task" in path.stem.lower() and len(keys.intersection(_IDENTIFYING_KEYS["tasks"])) > 1
    return has_standard_name or has_tasks or keys.issuperset(_IDENTIFYING_KEYS["agents"])


def read_systems(source: SourceFile, loader: SourceLoader) -> list[AgentSystem]:
    if source.path.suffix.lower() == ".py":
        crews = _find_crews(loader.call_cached(PythonModule, source))
        systems = [_build_system(_resolve_config_files(crew, loader), crew, loader) for crew in crews]
    elif not any(_read_yaml_entries(source, kind, loader) for kind in _IDENTIFYING_KEYS):
        systems = []
    elif crews := list(_find_crews_using(source, loader)):
        systems = [_build_system(_resolve_config_files(crew, loader), crew, loader) for crew in crews]
    else:
        systems = [_build_system(_find_config_pair(source, loader), None, loader)]
    return [system for system in systems if system.agents or system.tasks]


def _read_yaml_entries(source: SourceFile, kind: str, loader: SourceLoader) -> dict[str, ConfigNode]:
    tree = loader.call_cached(parse_yaml_tree, source)
    entries = (tree[kind] if tree[kind].entries else tree).entries
    candidates = {
        name: node for name, node in entries.items() if any(key in node for key in _IDENTIFYING_KEYS[kind])
    }
    is_crewai = any(sum(key in node for key in _IDENTIFYING_KEYS[kind]) > 1 for node in candidates.values())
    return candidates if is_crewai else {}


def _resolve_config_files(crew: PythonCrew, loader: SourceLoader) -> dict[str, SourceFile]:
    files = {
        kind: loader.read_referenced_file(path, crew.location.source)
        for kind, path in crew.config_paths.items()
    }
    return {kind: file for kind, file in files.items() if file}


def _find_crews_using(source: SourceFile, loader: SourceLoader) -> Iterator[PythonCrew]:
    for python_file in loader.read_nearby_files(source.path.parent, (".py",), levels=2):
        if "@CrewBase" in python_file.text:
            crews = _find_crews(loader.call_cached(PythonModule, python_file))
            yield from (crew for crew in crews if source in _resolve_config_files(crew, loader).values())


def _find_config_pair(source: SourceFile, loader: SourceLoader) -> dict[str, SourceFile]:
    files = {kind: source for kind in _IDENTIFYING_KEYS if _read_yaml_entries(source, kind, loader)}
    for kind, other_kind in (("agents", "tasks"), ("tasks", "agents")):
        for suffix in YAML_SUFFIXES:
            sibling = loader.read_referenced_file(source.path.stem.replace(other_kind, kind) + suffix, source)
            if sibling and sibling is not source:
                files.setdefault(kind, sibling)
    return dict(sorted(files.items()))


def _build_system(files: dict[str, SourceFile], crew: PythonCrew | None, loader: SourceLoader) -> AgentSystem:
    source_files = list(dict.fromkeys([*files.values(), *([crew.location.source] if crew else [])]))
    directory = source_files[0].path.resolve().parent
    name = crew.name if crew else (directory.parent if directory.name == "config" else directory).name
    system = AgentSystem(
        "crewai",
        name,
        crew.location if crew else source_files[0].location,
        source_files,
        duplicate_names="harmless",
    )
    agents, tasks = (
        _build_entries(kind, files.get(kind), crew, system, loader) for kind in ("agents", "tasks")
    )
    agent_names, task_names = _build_aliases(agents), _build_aliases(tasks)
    system.tasks = [_build_task(entry, agent_names, task_names) for entry in tasks]
    agents_with_task_tools = {
        task.agent for task, entry in zip(system.tasks, tasks, strict=True) if entry["tools"].is_set
    }
    has_unassigned_task = any(task.agent is None for task in system.tasks)
    system.agents = [
        _build_agent(
            entry,
            entry.name in agents_with_task_tools or (has_unassigned_task and bool(agents_with_task_tools)),
        )
        for entry in agents
    ]
    assigned_agents = [task.agent for task in system.tasks if task.agent]
    system.links = link_sequence(assigned_agents)
    system.is_pipeline = len(tasks) > 1 and len(agents) > 1
    system.has_output_check = any(
        entry[key].is_set for entry in (*agents, *tasks) for key in _OUTPUT_CHECK_KEYS
    )
    system.has_dynamic_links = crew is None or crew.has_base_class
    has_delegation = (crew and crew.has_dynamic_assignment) or any(
        entry["allow_delegation"].is_set for entry in agents
    )
    if assigned_agents and not (has_unassigned_task or has_delegation):
        # A manager agent is assigned in Python and needs no task.
        system.entry_points = assigned_agents + [
            entry.name for entry in agents if "manager" in entry.name.lower()
        ]
    system.references += _find_references(agents, tasks, crew)
    return system


def _build_entries(
    kind: str, file: SourceFile | None, crew: PythonCrew | None, system: AgentSystem, loader: SourceLoader
) -> list[_CrewEntry]:
    """Return the agents or tasks, with those built in Python first, in execution order."""
    yaml_entries = _read_yaml_entries(file, kind, loader) if file else {}
    keys = loader.call_cached(parse_yaml_tree, file).entries if file else {}
    entries = []
    for label, code in crew.get_call_arguments(kind[:-1].capitalize()) if crew else ():
        config = code["config"]
        key = config["key"] if config.symbol == f"self.{kind}_config" else ConfigNode(None, config.location)
        if file and key.text and not key.is_dynamic:
            reference_kind: ReferenceKind = "agent" if kind == "agents" else "context"
            system.references.append(
                NameReference(reference_kind, key.located_text, keys, f"a key of {file.path.name}")
            )
        if key.text in yaml_entries:
            entries.append(_CrewEntry(key.text, yaml_entries[key.text], code, label))
        elif key.text or any(identifying_key in code for identifying_key in _IDENTIFYING_KEYS[kind][:2]):
            name = label or code["role"].text or code["name"].text or kind[:-1]
            placeholder = ConfigNode(None, code.location, is_dynamic=config.is_set or code.is_dynamic)
            entries.append(
                _CrewEntry(name, placeholder, replace(code, is_dynamic=placeholder.is_dynamic), label)
            )
    built_names = {entry.name for entry in entries}
    return entries + [
        _CrewEntry(name, node) for name, node in yaml_entries.items() if name not in built_names
    ]


def _build_aliases(entries: list[_CrewEntry]) -> dict[str, str]:
    """Map every name that can refer to one of `entries` to that entry's name."""
    short_names = {_NAME_SUFFIX.sub("", entry.name): entry.name for entry in entries}
    return (
        short_names
        | {entry.name: entry.name for entry in entries}
        | {labelled.label: labelled.name for labelled in entries if labelled.label}
    )


def _resolve_alias(node: ConfigNode, aliases: dict[str, str]) -> str | None:
    name = node.text or node.symbol or node["provider"].text
    name = name.rpartition(".")[2]
    return aliases.get(name) or aliases.get(_NAME_SUFFIX.sub("", name))


def _build_agent(entry: _CrewEntry, has_task_tools: bool) -> AgentDefinition:
    tools = entry["tools"]
    names = [tool.text or tool["provider"].text.rpartition(".")[2] or tool.symbol for tool in tools.items]
    return AgentDefinition(
        entry.name,
        entry.config.location,
        role=entry["role"].text,
        instructions=collect_texts(entry["goal"], entry["backstory"]),
        has_unknown_instructions=any(entry[key].is_dynamic for key in _IDENTIFYING_KEYS["agents"]),
        tools=list(filter(None, names)),
        # The tool name that the model sees is set by the tool's class, so it is unknown here.
        has_unknown_tools=entry.has_unknown_arguments
        or has_task_tools
        or any(entry[key].is_set for key in ("tools", "allow_code_execution", "mcps")),
    )


def _build_task(entry: _CrewEntry, agents: dict[str, str], tasks: dict[str, str]) -> TaskDefinition:
    expected, context = entry["expected_output"], entry["context"]
    is_typed = any(entry[key].is_set for key in ("output_json", "output_pydantic"))
    task = TaskDefinition(
        entry.name,
        entry.config.location,
        entry["description"].located_text,
        None if expected.is_dynamic or is_typed else expected.located_text,
        _resolve_alias(entry["agent"], agents),
    )
    if isinstance(context.value, list) and not context.is_dynamic:
        task.context = [
            LocatedText(_resolve_alias(item, tasks) or "", item.location) for item in context.items
        ]
        task.context_location = context.location
    return task


def _find_references(
    agents: list[_CrewEntry], tasks: list[_CrewEntry], crew: PythonCrew | None
) -> Iterator[NameReference]:
    """Yield the agent, context and tool references in the YAML, which resolve to decorated methods."""
    for owners, key, decorator, targets in (
        (tasks, "agent", "agent", agents),
        (tasks, "context", "task", tasks),
        (agents + tasks, "tools", "tool", []),
    ):
        kind = _REFERENCE_KINDS[key]
        keys, aliases = [entry.name for entry in targets], _build_aliases(targets)
        for entry in {entry.name: entry for entry in owners}.values():
            for item in (item for item in entry.config[key].items if item.text):
                if crew and crew.methods is not None:
                    expected = f"a method of `{crew.name}` with `@{decorator}`"
                    yield NameReference(
                        kind,
                        item.located_text,
                        crew.methods[decorator],
                        expected,
                        None,
                        not crew.has_base_class,
                    )
                elif targets and not _resolve_alias(item, aliases):
                    expected = (
                        f"a key among the {decorator}s, and no crew.py is there to show a method of that name"
                    )
                    yield NameReference(kind, item.located_text, keys, expected, is_certain=False)
