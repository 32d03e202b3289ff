"""Reads the native format, which defines a system or extends one loaded from a framework's files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mast_ci.config.system_spec import AgentSpec, SystemSpec
from mast_ci.parsing.validation import validate_model
from mast_ci.spec.source import YAML_SUFFIXES, SourceFile, SourceLoader, SourceLocation
from mast_ci.spec.system import (
    AgentDefinition,
    AgentLink,
    AgentLoop,
    AgentSystem,
    LoopBound,
    NameReference,
    RunSettings,
    TaskDefinition,
    find_cycles,
)
from mast_ci.spec.tree import ConfigNode, collect_texts, parse_yaml_document, parse_yaml_tree

USER = "user"

_TOP_KEY = re.compile(r"""(?m)^["']?(\w+)["']? *:""")
_VERSION = re.compile(r"""(?im)^["']?version["']? *: *["']?\d+(?:\.0)?(?![\w.])""")
_AGENT_LIST = re.compile(r"""(?im)^["']?agents["']? *:(?:\s++|#.*+)*+[-\[]""")


def matches_format(path: Path, text: str) -> bool:
    if path.suffix.lower() not in YAML_SUFFIXES:
        return False
    keys = {key.lower() for key in _TOP_KEY.findall(text)}
    has_native_key = _VERSION.search(text) or keys & {"task", "max_steps"} or "hands_off_to" in text
    has_agents = has_native_key and _AGENT_LIST.search(text) and "name" in text.lower()
    return bool(has_agents or keys & {"adds_to", "done_when"})


def get_base_paths(source: SourceFile, loader: SourceLoader) -> list[tuple[Path, SourceLocation]]:
    """Return each `adds_to` path in `source` with its location."""
    paths = _lowercase_keys(loader.call_cached(parse_yaml_tree, source))["adds_to"].items
    return [(source.path.parent / path.text, path.location) for path in paths]


def read_systems(
    source: SourceFile, loader: SourceLoader, base_systems: Sequence[AgentSystem] = ()
) -> list[AgentSystem]:
    """Return the system that `source` defines, merged with the `base_systems` that it extends."""
    document = parse_yaml_document(source)
    spec, tree = (
        validate_model(SystemSpec, document, document.data),
        _lowercase_keys(loader.call_cached(parse_yaml_tree, source)),
    )
    if not spec.agents and not base_systems:
        raise tree["agents"].location.create_error(
            "defines no agents", "Add one, such as `agents: [{name: coder}]`."
        )
    location = tree.get_first("agents", "adds_to").location
    system = _merge_base_systems(
        AgentSystem("mast-ci", spec.name or source.path.stem, location, [source], is_pipeline=True),
        base_systems,
    )
    done_when = next(iter(collect_texts(tree["done_when"])), None)
    settings_location = tree["task"].location if spec.task else location
    system.run_settings = RunSettings(
        settings_location, done_when, spec.max_steps, spec.progress, spec.on_unclear, spec.on_failure
    )
    system.tasks += [
        TaskDefinition("task", task.location, task, None) for task in collect_texts(tree["task"])
    ]
    nodes = [_lowercase_keys(node) for node in tree["agents"].items]
    inherited = {agent.name: agent for agent in system.agents}
    agents = [
        _merge_agent(system, agent_spec, node, inherited)
        for agent_spec, node in zip(spec.agents, nodes, strict=True)
    ]
    handoffs = _add_links(system, agents, nodes, spec.tools)
    system.loops += _find_loops(system, handoffs)
    if spec.max_steps:
        system.loops = [replace(loop, bound=LoopBound.LIMIT) for loop in system.loops]
    if not base_systems and handoffs:
        # Without handoffs, the harness determines the execution order, so there is no entry point.
        system.entry_points = [agents[0].name]
    return [system]


def _find_loops(system: AgentSystem, handoffs: dict[AgentLink, SourceLocation]) -> Iterator[AgentLoop]:
    """Yield the cycles in `handoffs`, except those that wait for a human."""
    human_names = {USER, *(agent.name for agent in system.agents if agent.kind == "human")}
    for members in find_cycles([link for link in handoffs if link.source not in human_names]):
        closing_location = next(
            handoffs[link] for name in members if (link := AgentLink(members[-1], name)) in handoffs
        )
        description = "they hand off in a cycle, and there is no `max_steps`"
        rewrite = "Add `max_steps: 40` at the top level, and enforce it in the harness."
        yield AgentLoop(closing_location, members, LoopBound.NONE, description, rewrite)


def _lowercase_keys(node: ConfigNode) -> ConfigNode:
    return ConfigNode({key.lower(): value for key, value in node.entries.items()}, node.location)


def _merge_base_systems(system: AgentSystem, base_systems: Sequence[AgentSystem]) -> AgentSystem:
    for base_system in base_systems:
        system.files += [file for file in base_system.files if file not in system.files]
        for attribute in ("agents", "links", "loops", "tasks", "references", "stop_words"):
            getattr(system, attribute).extend(getattr(base_system, attribute))
        system.has_output_check |= base_system.has_output_check
    if base_systems:
        system.is_pipeline = any(base_system.is_pipeline for base_system in base_systems)
        system.duplicate_names = base_systems[0].duplicate_names if len(base_systems) == 1 else "harmless"
        system.entry_points = base_systems[0].entry_points if len(base_systems) == 1 else None
        system.has_dynamic_links = any(base_system.has_dynamic_links for base_system in base_systems)
    return system


def _merge_agent(
    system: AgentSystem, spec: AgentSpec, node: ConfigNode, inherited: dict[str, AgentDefinition]
) -> AgentDefinition:
    if not (agent := inherited.get(spec.name)):
        agent = AgentDefinition(
            spec.name, node["name"].location, has_unknown_tools=bool(inherited) and "tools" not in node
        )
        system.agents.append(agent)
        if inherited and not (spec.role or spec.instructions or spec.human):
            expected = "an agent of the files in `adds_to`, and has no role of its own"
            system.references.append(NameReference("agent", node["name"].located_text, inherited, expected))
    agent.kind = "human" if spec.human else "model" if agent.kind == "prompt" else agent.kind
    agent.role = spec.role or agent.role
    agent.instructions += collect_texts(node["instructions"])
    agent.tools += spec.tools
    agent.has_unknown_tools &= "tools" not in node
    agent.verifies += collect_texts(*node["verifies"].items)
    return agent


def _add_links(
    system: AgentSystem, agents: list[AgentDefinition], nodes: list[ConfigNode], tools: list[str]
) -> dict[AgentLink, SourceLocation]:
    """Add the links and references of `agents` to `system`, and return the location of each handoff."""
    names = dict.fromkeys([*(agent.name for agent in system.agents), USER])
    handoffs: dict[AgentLink, SourceLocation] = {}
    for agent, node in zip(agents, nodes, strict=True):
        targets = collect_texts(*node["hands_off_to"].items)
        handoffs |= {AgentLink(agent.name, target.value): target.location for target in targets}
        for name in (*targets, *agent.verifies):
            system.references.append(
                NameReference("agent", name, names, "an agent of this system", agent.name)
            )
        for tool in collect_texts(*node["tools"].items) if tools else ():
            system.references.append(
                NameReference("tool", tool, tools, "in the top-level `tools`", agent.name)
            )
    system.links += handoffs
    return handoffs
