"""Reads `Agent(...)` definitions of the OpenAI Agents SDK."""

import re
from collections.abc import Container, Iterator
from pathlib import Path

from mast_ci.spec.python_ast import PythonCall, PythonModule
from mast_ci.spec.source import LocatedText, SourceFile, SourceLoader, SourceLocation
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
)
from mast_ci.spec.tree import ConfigNode, collect_texts

_IMPORT = re.compile(r"(?m)^[ \t]*(?:from +agents[\w.]* +import|import +agents\b)")
_AGENT_CLASSES = ("Agent", "RealtimeAgent", "SandboxAgent")


def matches_format(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".py" and "Agent" in text and bool(_IMPORT.search(text))


def read_systems(source: SourceFile, loader: SourceLoader) -> list[AgentSystem]:
    module = loader.call_cached(PythonModule, source)
    calls = module.find_calls("agents")
    agent_calls = [
        call for call in calls if call.name in _AGENT_CLASSES and call.config.get_first("name", "0").is_set
    ]
    if not agent_calls:
        return []
    functions = () if "name_override" in source.text else module.functions
    agents = {id(call.node.value): _build_agent(call, functions) for call in agent_calls}
    system = AgentSystem(
        "openai-agents", source.path.stem, agent_calls[0].node.location, [source], list(agents.values())
    )
    system.duplicate_names = "harmless"
    system.has_output_check = any(call.config["output_guardrails"].is_set for call in agent_calls)
    labels = [call.label for call in agent_calls if call.label]
    for attribute in ("handoffs", "tools"):
        declared = [(call.node, call.config[attribute]) for call in agent_calls]
        for owner, value in declared + module.find_attribute_writes(attribute):
            if agent := agents.get(id(owner.value)):
                targets = [_unwrap_handoff(item) for item in value.items or [value]]
                system.references += _find_undefined_references(module, agent, attribute, targets, labels)
                target_names = [
                    agents[id(target.value)].name for target in targets if id(target.value) in agents
                ]
                system.links += [AgentLink(agent.name, name) for name in target_names]
                agent.has_unknown_tools |= attribute == "tools" and bool(owner.symbol)
                agent.tools += [
                    f"transfer_to_{re.sub(r'[^a-z0-9]', '_', name.lower())}" for name in target_names
                ]
    if len({agent.name for agent in system.agents}) == len(agents):
        system.loops = list(_find_loops(system, calls, agents))
    return [system]


def _build_agent(call: PythonCall, functions: Container[str]) -> AgentDefinition:
    """Build the agent for `call`. Only tools in `functions` are known to keep their Python name."""
    config = call.config
    name, tools = config.get_first("name", "0"), config["tools"]
    names = [
        tool["config"]["tool_name"].text or tool.symbol or tool["provider"].text.rpartition(".")[2]
        for tool in tools.items
    ]
    return AgentDefinition(
        (not name.is_dynamic and name.text) or call.label or name.text or "Agent",
        call.node.location,
        role=config["handoff_description"].text,
        instructions=collect_texts(config["instructions"]),
        has_unknown_instructions=config["instructions"].is_dynamic or "prompt" in config,
        tools=list(filter(None, names)),
        has_unknown_tools=tools.is_dynamic
        or config["mcp_servers"].is_set
        or call.name == "SandboxAgent"
        or any(tool.symbol not in functions and "tool_name" not in tool["config"] for tool in tools.items),
    )


def _unwrap_handoff(item: ConfigNode) -> ConfigNode:
    is_wrapped = item["provider"].text.endswith("handoff")
    return item["config"].get_first("agent", "0") if is_wrapped else item


def _find_undefined_references(
    module: PythonModule, agent: AgentDefinition, attribute: str, targets: list[ConfigNode], labels: list[str]
) -> Iterator[NameReference]:
    for target in filter(module.is_undefined, targets):
        name, expected = LocatedText(target.symbol, target.location), "defined or imported in this file"
        if attribute == "handoffs":
            yield NameReference("agent", name, labels, expected, agent.name)
        else:
            yield NameReference("tool", name, (), expected, agent.name)


def _find_loops(
    system: AgentSystem, calls: list[PythonCall], agents: dict[int, AgentDefinition]
) -> Iterator[AgentLoop]:
    """Yield the handoff cycles. The runner's default limit of 10 turns applies unless `max_turns=None`."""
    adjacency = build_adjacency_list(system.links)
    unlimited_at: dict[str, SourceLocation] = {}
    for call in calls:
        turns, start = call.config["max_turns"], call.config.get_first("starting_agent", "0")
        if "max_turns" in call.config and turns.value is None and not turns.is_dynamic:
            starts = [agents[id(start.value)]] if id(start.value) in agents else []
            unlimited_at |= dict.fromkeys(
                find_reachable([agent.name for agent in starts], adjacency), turns.location
            )
    for members in find_cycles(system.links):
        if location := unlimited_at.get(members[0]):
            description = "they hand off to each other, and `max_turns=None` lifts the runner's limit"
            yield AgentLoop(location, members, LoopBound.NONE, description, "Write `max_turns=20`.")
        else:
            yield AgentLoop(system.location, members, LoopBound.LIMIT, "", "")
