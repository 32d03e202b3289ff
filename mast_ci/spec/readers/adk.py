"""Reads Google ADK agent configs: one YAML file for each agent, linked by `config_path`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.spec.source import YAML_SUFFIXES, LocatedText, SourceFile, SourceLoader
from mast_ci.spec.system import (
    AgentDefinition,
    AgentLink,
    AgentLoop,
    AgentSystem,
    LoopBound,
    NameReference,
    build_adjacency_list,
    find_cycles,
    find_reachable,
    link_sequence,
)
from mast_ci.spec.tree import ConfigNode, collect_texts, parse_yaml_tree

_WORKFLOW_CLASSES = ("SequentialAgent", "ParallelAgent", "LoopAgent")
_NAME_KEY = re.compile(r"(?m)^name *:")
_ADK_KEY = re.compile(r"(?m)^(?:agent_class|instruction|sub_agents) *:")
# Scoped keys (`user:name`) and optional keys (`name?`) need not be written by an agent.
_STATE_KEY = re.compile(r"\{ *([A-Za-z_][\w:.]*+\??) *\}")


def matches_format(path: Path, text: str) -> bool:
    is_config = path.stem == "root_agent" or bool(_NAME_KEY.search(text) and _ADK_KEY.search(text))
    return path.suffix.lower() in YAML_SUFFIXES and is_config


def read_systems(source: SourceFile, loader: SourceLoader) -> list[AgentSystem]:
    """Read the whole system that `source` belongs to, even if it is a sub-agent's config."""
    root = _find_root_config(source, loader)
    system = AgentSystem("adk", "", root.location, [root], duplicate_names="ambiguous")
    configs = {root: _load_config(root, loader)}
    calls: list[AgentLink] = []
    unresolved_parents = set()
    for file in system.files:
        name, children = configs[file]["name"].text, []
        for path in _get_config_paths(configs[file]):
            if not (child := loader.read_referenced_file(path.value, file)):
                system.references.append(
                    NameReference("agent", path, _list_nearby_configs(file), "a file", name)
                )
                unresolved_parents.add(name)
                continue
            if child not in configs:
                configs[child] = _load_config(child, loader)
                system.files.append(child)
            children.append(configs[child]["name"].text)
        calls += [AgentLink(name, child) for child in children]
        system.links += _build_links(configs[file], children)
    system.agents = [_build_agent(config) for config in configs.values()]
    system.name, system.location = system.agents[0].name, system.agents[0].location
    system.loops = list(_find_loops(list(configs.values()), calls, unresolved_parents))
    system.is_pipeline = any(
        _get_agent_class(config) in ("SequentialAgent", "LoopAgent") for config in configs.values()
    )
    system.has_dynamic_links = bool(unresolved_parents) or any(map(_has_custom_code, configs.values()))
    if len(configs) > 1 and not unresolved_parents:
        system.references += _find_state_references(system)
    return [system]


def _load_config(source: SourceFile, loader: SourceLoader) -> ConfigNode:
    config = loader.call_cached(parse_yaml_tree, source)
    if not config["name"].text:
        raise config.location.create_error(
            "is an ADK agent config with no name", "Add a line such as `name: writer`."
        )
    return config


def _find_root_config(source: SourceFile, loader: SourceLoader) -> SourceFile:
    ancestors = [source]
    for file in ancestors:
        parents = (
            candidate
            for candidate in loader.read_nearby_files(file.path.parent, YAML_SUFFIXES)
            if _includes_config(candidate, file, loader)
        )
        if file.path.stem != "root_agent" and (parent := next(parents, None)) and parent not in ancestors:
            ancestors.append(parent)
    return ancestors[-1]


def _includes_config(parent: SourceFile, child: SourceFile, loader: SourceLoader) -> bool:
    with suppress(MastError):
        if child.path.name in parent.text and parent is not child:
            paths = _get_config_paths(loader.call_cached(parse_yaml_tree, parent))
            return any(loader.read_referenced_file(path.value, parent) is child for path in paths)
    return False


def _get_config_paths(config: ConfigNode) -> list[LocatedText]:
    """Return the `config_path` of each sub-agent and each agent tool in `config`."""
    return collect_texts(
        *(node["config_path"] for key in ("sub_agents", "tools") for node in config[key].walk_containers())
    )


def _list_nearby_configs(file: SourceFile) -> list[str]:
    directory = file.path.parent
    paths = [*directory.glob("*.y*ml"), *directory.glob("*/*.y*ml")]
    return sorted(os.path.relpath(path, directory) for path in paths if path != file.path and path.is_file())


def _get_agent_class(config: ConfigNode) -> str:
    name = config["agent_class"].text or "LlmAgent"
    return name.rpartition(".")[2] if name.startswith("google.adk.") else name


def _get_tool_names(config: ConfigNode) -> list[str]:
    return [tool["name"].text or tool.text for tool in config["tools"].items]


def _build_links(config: ConfigNode, children: list[str]) -> list[AgentLink]:
    name = config["name"].text
    if _get_agent_class(config) == "SequentialAgent":
        return link_sequence([name, *children])
    if _get_agent_class(config) == "LoopAgent":
        return link_sequence([name, *children, *children[:1]])
    return [AgentLink(name, child) for child in children]


def _build_agent(config: ConfigNode) -> AgentDefinition:
    tools = _get_tool_names(config)
    return AgentDefinition(
        config["name"].text,
        config["name"].location,
        "model" if _get_agent_class(config) in ("LlmAgent", "Agent") else "workflow",
        role=config["description"].text,
        instructions=collect_texts(config["instruction"], config["static_instruction"]),
        tools=[tool.rpartition(".")[2] for tool in tools] + ["transfer_to_agent"] * ("sub_agents" in config),
        has_unknown_tools=any(tool[:1].isupper() or "toolset" in tool.lower() for tool in tools),
        history_disabled_at=config["include_contents"].location
        if config["include_contents"].text.lower() == "none"
        else None,
        input_keys=_STATE_KEY.findall(config["instruction"].text),
        output_keys=[key.value for key in collect_texts(config["output_key"])],
    )


def _has_custom_code(config: ConfigNode) -> bool:
    """Return whether `config` has a custom tool, callback or class, which can escalate and write state."""
    return (
        _get_agent_class(config) not in (*_WORKFLOW_CLASSES, "LlmAgent", "Agent")
        or any("." in tool for tool in _get_tool_names(config))
        or any("callback" in key and node.is_set for key, node in config.entries.items())
        or any("code" in child for child in config["sub_agents"].items)
    )


def _find_loops(
    configs: list[ConfigNode], calls: list[AgentLink], unresolved_parents: set[str]
) -> Iterator[AgentLoop]:
    configs_by_name, adjacency = (
        {config["name"].text: config for config in configs},
        build_adjacency_list(calls),
    )
    for name, config in configs_by_name.items():
        if _get_agent_class(config) != "LoopAgent":
            continue
        descendants = find_reachable([name], adjacency)
        if config["max_iterations"].is_limit:
            bound, description = LoopBound.LIMIT, ""
        elif any(
            tool.endswith("exit_loop")
            for descendant in descendants
            for tool in _get_tool_names(configs_by_name[descendant])
        ):
            bound, description = LoopBound.AGENT_DECISION, "it ends only if an agent calls `exit_loop`"
        elif any(
            descendant in unresolved_parents or _has_custom_code(configs_by_name[descendant])
            for descendant in descendants
        ):
            bound, description = (
                LoopBound.EXTERNAL,
                "it ends only if a custom tool, callback or agent escalates",
            )
        else:
            bound, description = (
                LoopBound.NONE,
                "it has no `max_iterations`, and no agent in it can call `exit_loop`",
            )
        location = config.get_first("max_iterations", "agent_class").location
        yield AgentLoop(
            location,
            descendants[1:] or descendants,
            bound,
            description,
            f"Give `{name}` the line `max_iterations: 5`.",
        )
    for members in find_cycles(calls) if len(configs_by_name) == len(configs) else ():
        location = configs_by_name[members[-1]].get_first("sub_agents", "tools").location
        rewrite = "Remove the `config_path` that leads back, and repeat work with a `LoopAgent`."
        yield AgentLoop(location, members, LoopBound.NONE, "their files include each other", rewrite)


def _find_state_references(system: AgentSystem) -> Iterator[NameReference]:
    output_keys = {key for agent in system.agents for key in agent.output_keys}
    for agent in system.agents if output_keys and not system.has_dynamic_links else ():
        for key in filter(str.isidentifier, dict.fromkeys(agent.input_keys)):
            name = LocatedText(key, agent.instructions[0].location.locate_text(f"{{{key}}}"))
            yield NameReference(
                "context", name, output_keys, "any agent's `output_key`", agent.name, is_certain=False
            )
