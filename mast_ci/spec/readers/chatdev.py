"""Reads ChatDev 2 workflows: graphs of agent, input and loop-control nodes."""

import re
from pathlib import Path

from mast_ci.spec.source import YAML_SUFFIXES, SourceFile, SourceLoader
from mast_ci.spec.system import (
    AgentDefinition,
    AgentLink,
    AgentLoop,
    AgentSystem,
    LoopBound,
    NameReference,
    find_cycles,
)
from mast_ci.spec.tree import ConfigNode, collect_texts, parse_yaml_tree

_REQUIRED_KEYS = [re.compile(pattern) for pattern in (r"(?m)^graph *:", r"\bnodes *:", r"\btype *:")]
_LOOP_LIMIT_TYPES = ("loop_counter", "loop_timer", "human")


def matches_format(path: Path, text: str) -> bool:
    return path.suffix.lower() in YAML_SUFFIXES and all(key.search(text) for key in _REQUIRED_KEYS)


def read_systems(source: SourceFile, loader: SourceLoader) -> list[AgentSystem]:
    """Return one system for the graph in `source`, and one for each of its subgraphs."""
    graphs = [loader.call_cached(parse_yaml_tree, source)["graph"]]
    systems = []
    for graph in graphs:
        nodes = graph["nodes"].items
        if any(node["type"].text in ("agent", "subgraph") for node in nodes):
            systems.append(_build_system(graph, nodes))
        for node in (node for node in nodes if node["type"].text == "subgraph"):
            subgraph = node["config"]["config"]
            if file := loader.read_referenced_file(subgraph["path"].text, subgraph.location.source):
                tree = loader.call_cached(parse_yaml_tree, file)
                subgraph = tree.entries.get("graph", tree)
            graphs += [subgraph] if subgraph not in graphs else []
    return systems


def _build_system(graph: ConfigNode, nodes: list[ConfigNode]) -> AgentSystem:
    source = graph.location.source
    system = AgentSystem(
        "chatdev", graph["id"].text or source.path.stem, graph.location, [source], is_pipeline=True
    )
    system.agents = [_build_agent(node) for node in nodes]
    locations = {agent.name: agent.location for agent in system.agents}
    starts, edges = collect_texts(*graph["start"].items), graph["edges"].items
    endpoints = [endpoint for edge in edges for endpoint in collect_texts(edge["from"], edge["to"])]
    system.references = [
        NameReference("agent", name, locations, "a node of the graph", is_certain="${" not in name.value)
        for name in (*starts, *collect_texts(*graph["end"].items), *endpoints)
    ]
    # An edge that does not trigger only carries data.
    triggers = [edge for edge in edges if "trigger" not in edge or edge["trigger"].is_set]
    system.links = [AgentLink(edge["from"].text, edge["to"].text) for edge in triggers]
    if graph["is_majority_voting"].is_set:
        system.is_pipeline = False
    elif starts:
        system.entry_points = [start.value for start in starts]
    system.has_output_check = any(node["type"].text in ("subgraph", "python") for node in nodes)
    limit_nodes = {node["id"].text for node in nodes if node["type"].text in _LOOP_LIMIT_TYPES}
    for members in find_cycles(system.links):
        bound = LoopBound.EXTERNAL if limit_nodes.isdisjoint(members) else LoopBound.LIMIT
        description = "it has no `loop_counter`, so it may go on to the engine's cap of 100 rounds"
        rewrite = "Lead the cycle through a node with `type: loop_counter` and `max_iterations: 5`."
        system.loops.append(
            AgentLoop(locations.get(members[0], graph.location), members, bound, description, rewrite)
        )
    return system


def _build_agent(node: ConfigNode) -> AgentDefinition:
    kind, config = node["type"].text, node["config"]
    toolings = config["tooling"].items
    tools = [tool["name"].text for tooling in toolings for tool in tooling["config"]["tools"].items]
    return AgentDefinition(
        node["id"].text,
        node["id"].location,
        "model" if kind == "agent" else "human" if kind == "human" else "step",
        instructions=collect_texts(config["role"], config["content"]),
        # Other nodes supply further prompts, so the same role can be reused in several phases.
        has_unknown_instructions=True,
        tools=tools,
        has_unknown_tools=any(":" in tool for tool in tools)
        or any(tooling["type"].text != "function" for tooling in toolings),
    )
