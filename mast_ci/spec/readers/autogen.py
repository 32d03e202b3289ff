"""Reads AutoGen teams and agents from serialized components or from Python."""

import re
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from mast_ci.spec.python_ast import PythonModule
from mast_ci.spec.source import YAML_SUFFIXES, LocatedText, SourceFile, SourceLoader
from mast_ci.spec.system import (
    AgentDefinition,
    AgentLink,
    AgentLoop,
    AgentSystem,
    LoopBound,
    NameReference,
    find_cycles,
    link_sequence,
)
from mast_ci.spec.tree import ConfigNode, collect_texts, parse_json_tree, parse_yaml_tree

_TEAM_CLASSES = ("RoundRobinGroupChat", "SelectorGroupChat", "Swarm", "MagenticOneGroupChat", "GraphFlow")
_LIMIT_CONDITIONS = ("MaxMessage", "TokenUsage", "Timeout", "TextMessage", "SourceMatch")
_SIGNAL_CONDITIONS = ("TextMention", "Handoff", "StopMessage", "FunctionCall")
_COMPOSITE_CONDITIONS = ("OrTerminationCondition", "AndTerminationCondition")
_LIMIT_PARAMETERS = ("termination_condition", "max_turns")
# Before AutoGen 0.7, these teams also accept the limits positionally, starting at this index.
_FIRST_LIMIT_INDEX = {"RoundRobinGroupChat": 1, "Swarm": 1, "GraphFlow": 2}
_USER_HANDOFF_HINT = (
    "Add a `HandoffTermination` with the target `user` to the team's `termination_condition`."
)

_COMPONENT = re.compile(r"""(?<!\\")provider["']? *: *["']?autogen_(?:agentchat|ext\.agents)""")
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from|import) +autogen(?:_agentchat)?\b")


def matches_format(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".py":
        return bool(_IMPORT.search(text))
    return suffix in (".json", *YAML_SUFFIXES) and bool(_COMPONENT.search(text))


def read_systems(source: SourceFile, loader: SourceLoader) -> list[AgentSystem]:
    """Return one system for each team in `source`, and one for any agents that are in no team."""
    suffix, is_cancellable = source.path.suffix.lower(), False
    functions: Container[str] = ()
    if suffix == ".py":
        module = loader.call_cached(PythonModule, source)
        functions = module.functions
        is_cancellable = not module.attributes.isdisjoint(("cancel", "wait_for"))
        calls = [
            call
            for name in ("autogen_agentchat", "autogen_ext", "autogen")
            for call in module.find_calls(name)
        ]
        components = [call.node for call in calls]
    else:
        components = list(
            loader.call_cached(
                parse_json_tree if suffix == ".json" else parse_yaml_tree, source
            ).walk_containers()
        )
    teams = [
        component
        for component in components
        if _get_class_name(component) in _TEAM_CLASSES or "participants" in component["config"]
    ]
    member_ids = {id(member.value) for team in teams for member in _get_participants(team).items}
    standalone_agents = [
        _build_agent(component, functions)
        for component in components
        if _is_agent(component) and id(component.value) not in member_ids
    ]
    systems = [_build_team(team, is_cancellable, functions) for team in teams]
    if standalone_agents:
        systems.append(
            AgentSystem(
                "autogen",
                source.path.stem,
                standalone_agents[0].location,
                [source],
                standalone_agents,
                duplicate_names="harmless",
            )
        )
    return systems


def _get_class_name(component: ConfigNode) -> str:
    return component["provider"].text.rpartition(".")[2]


def _is_agent(component: ConfigNode) -> bool:
    has_agent_type = component["component_type"].text == "agent" or _get_class_name(component).endswith(
        ("Agent", "Surfer")
    )
    return has_agent_type and bool(component["config"].get_first("name", "0").text)


def _get_participants(team: ConfigNode) -> ConfigNode:
    return team["config"].get_first("participants", "0")


def _get_limit_argument(team: ConfigNode, name: str) -> ConfigNode:
    first_index = _FIRST_LIMIT_INDEX.get(_get_class_name(team))
    return (
        team["config"].get_first(name, str(first_index + _LIMIT_PARAMETERS.index(name)))
        if first_index
        else team["config"][name]
    )


def _is_python(node: ConfigNode) -> bool:
    return node.location.source.path.suffix.lower() == ".py"


def _is_resolved(member: ConfigNode) -> bool:
    """Return whether the name and class of `member` are known statically."""
    name = member["config"].get_first("name", "0")
    return member["provider"].text.startswith("autogen") and bool(name.text) and not name.is_dynamic


def _build_agent(component: ConfigNode, functions: Container[str]) -> AgentDefinition:
    """Build the agent for `component`. Only tools in `functions` are known to keep their Python name."""
    config, class_name = component["config"], _get_class_name(component)
    name, message = config.get_first("name", "0"), config["system_message"]
    location = name.location if name.text else component.location
    agent = AgentDefinition(
        name.text or component.symbol or class_name or "?", location, role=config["description"].text
    )
    has_default = _is_python(component) and "system_message" not in config
    agent.instructions = collect_texts(message)
    agent.has_unknown_instructions = has_default or message.is_dynamic or class_name != "AssistantAgent"
    if class_name == "UserProxyAgent":
        agent.kind = "human"
    elif "participants" in config or class_name in _TEAM_CLASSES or not _is_agent(component):
        agent.kind = "step"
    workbenches = config["workbench"].items
    tool_lists = [config["tools"], *(workbench["config"]["tools"] for workbench in workbenches)]
    tools = [
        tool["config"]["name"].text if "provider" in tool else tool.symbol
        for tool_list in tool_lists
        for tool in tool_list.items
    ]
    agent.tools = [
        *filter(None, tools),
        *(f"transfer_to_{target.value}" for target in _get_handoff_targets(component)),
    ]
    agent.has_unknown_tools = (
        class_name != "AssistantAgent"
        or component["provider"].text.startswith("autogen.")
        or not all(tools)
        or any("provider" not in tool and tool.symbol not in functions for tool in config["tools"].items)
        or any(tool_list.is_dynamic for tool_list in (*tool_lists, config["workbench"]))
        or any(not _get_class_name(workbench).startswith("Static") for workbench in workbenches)
    )
    return agent


def _get_handoff_nodes(component: ConfigNode) -> list[ConfigNode]:
    handoffs = component["config"]["handoffs"]
    return [
        item if item.text else (item["config"] if "provider" in item else item)["target"]
        for item in handoffs.items
    ] + [replace(handoffs, value=None)] * handoffs.is_dynamic


def _get_handoff_targets(component: ConfigNode) -> list[LocatedText]:
    return collect_texts(*(target for target in _get_handoff_nodes(component) if not target.is_dynamic))


def _build_team(team: ConfigNode, is_cancellable: bool, functions: Container[str]) -> AgentSystem:
    config, class_name, participants = team["config"], _get_class_name(team), _get_participants(team)
    members, location = participants.items, team["provider"].location
    agents = [_build_agent(member, functions) for member in members]
    is_resolved = not participants.is_dynamic and all(map(_is_resolved, members))
    name = config["name"].text or team["label"].text or class_name
    system = AgentSystem(
        "autogen", name, location, [location.source], agents, is_pipeline=class_name != "Swarm"
    )
    system.has_dynamic_links, system.duplicate_names = (
        not is_resolved,
        "refused" if is_resolved else "harmless",
    )
    system.has_output_check = (
        not is_resolved
        or class_name == "MagenticOneGroupChat"
        or "CodeExecutorAgent" in map(_get_class_name, members)
    )
    condition = _get_limit_argument(team, "termination_condition")
    conditions = [node for node in condition.walk_containers() if "provider" in node]
    system.stop_words = collect_texts(
        *(
            _get_literal_argument(child, "text")
            for child in conditions
            if _get_class_name(child).startswith("TextMention")
        )
    )
    names = [agent.name for agent in agents]
    external_targets = [
        _get_literal_argument(child, "target").text
        for child in conditions
        if _get_class_name(child) == "HandoffTermination"
    ]
    known_names = dict.fromkeys(names + external_targets)
    all_conditions = [
        condition,
        *(operand for parent in conditions for operand in parent["config"]["conditions"].items),
    ]
    # Only a Swarm follows handoffs, so an invalid target is fatal only there.
    is_certain = (
        class_name == "Swarm"
        and is_resolved
        and all(external_targets)
        and not any(map(_is_custom_condition, all_conditions))
    )
    for agent, member in zip(agents, members, strict=True):
        for target in _get_handoff_targets(member):
            system.links.append(AgentLink(agent.name, target.value))
            expected = "a participant of the team or the target of a `HandoffTermination`"
            hint = _USER_HANDOFF_HINT if target.value == "user" else None
            system.references.append(
                NameReference("agent", target, known_names, expected, agent.name, is_certain, hint)
            )
    if class_name == "RoundRobinGroupChat":
        system.links += link_sequence([*names, *names[:1]])
    elif (
        class_name == "Swarm"
        and is_resolved
        and not any(handoff.is_dynamic for member in members for handoff in _get_handoff_nodes(member))
    ):
        # After a handoff to the user, the caller may resume the swarm at any agent.
        system.entry_points = None if external_targets else names[:1]
    elif class_name == "GraphFlow":
        _add_graph(system, config["graph"])
    if class_name != "GraphFlow" or find_cycles(system.links):
        system.loops = [_build_loop(team, system, is_cancellable)]
    return system


def _is_custom_condition(condition: ConfigNode) -> bool:
    """Return whether `condition` runs custom code, which may stop the team at any handoff."""
    class_name = _get_class_name(condition)
    is_known = condition["provider"].text.startswith("autogen") or class_name in _COMPOSITE_CONDITIONS
    return condition.is_set and (class_name == "FunctionalTermination" or not is_known)


def _add_graph(system: AgentSystem, graph: ConfigNode) -> None:
    names = dict.fromkeys(agent.name for agent in system.agents)
    for name, node in graph["nodes"].entries.items():
        targets = collect_texts(*(edge["target"] for edge in node["edges"].items))
        system.links += [AgentLink(name, target.value) for target in targets]
        for target in (LocatedText(name, node.location), *targets):
            system.references.append(NameReference("agent", target, names, "a participant of the team", name))


def _get_literal_argument(condition: ConfigNode, name: str) -> ConfigNode:
    value = condition["config"].get_first(name, "0")
    return replace(value, value=None) if value.is_dynamic else value


def _classify_condition(
    condition: ConfigNode, participant_names: list[str] | None, cache: dict[int, LoopBound] | None = None
) -> LoopBound:
    """Return the loop bound that `condition` provides. `participant_names` is None if they are unknown."""
    cache = {} if cache is None else cache
    class_name = _get_class_name(condition).removesuffix("Condition").removesuffix("Termination")
    if class_name in ("Or", "And"):
        if id(condition.value) not in cache:
            operand_bounds = [
                _classify_condition(operand, participant_names, cache)
                for operand in condition["config"]["conditions"].items
            ]
            cache[id(condition.value)] = (max if class_name == "Or" else min)(
                operand_bounds, default=LoopBound.NONE
            )
        return cache[id(condition.value)]
    source_list = condition["config"].get_first("sources", "0" if class_name == "SourceMatch" else "source")
    source_names = {source.text for source in source_list.items if not source.is_dynamic}
    if (
        participant_names
        and source_names
        and len(source_names) == len(source_list.items)
        and source_names.isdisjoint([*participant_names, "user"])
    ):
        return LoopBound.NONE
    if class_name in _LIMIT_CONDITIONS or class_name in _SIGNAL_CONDITIONS:
        return LoopBound.LIMIT if class_name in _LIMIT_CONDITIONS else LoopBound.AGENT_DECISION
    return LoopBound.EXTERNAL if condition.is_set else LoopBound.NONE


def _build_loop(team: ConfigNode, system: AgentSystem, is_cancellable: bool) -> AgentLoop:
    config, class_name, names = team["config"], _get_class_name(team), [agent.name for agent in system.agents]
    condition = _get_limit_argument(team, "termination_condition")
    has_default_turns = (
        class_name == "MagenticOneGroupChat" and _is_python(team) and "max_turns" not in config
    )
    bound = _classify_condition(condition, None if system.has_dynamic_links else names)
    description = {
        LoopBound.NONE: "its `termination_condition` waits for an agent that is not in the team"
        if condition.is_set
        else "the team has neither a `termination_condition` nor `max_turns`",
        LoopBound.AGENT_DECISION: "it ends only if an agent triggers the `termination_condition`",
    }.get(bound, "only code outside the definition can end it")
    waits_for_human = system.has_human and class_name == "RoundRobinGroupChat"
    if _get_limit_argument(team, "max_turns").is_limit or waits_for_human or has_default_turns:
        bound = LoopBound.LIMIT
    elif bound == LoopBound.NONE and class_name == "MagenticOneGroupChat":
        bound, description = LoopBound.AGENT_DECISION, "it ends only if the orchestrator decides so"
    elif bound == LoopBound.NONE and (
        system.has_human or system.has_dynamic_links or is_cancellable or class_name not in _TEAM_CLASSES
    ):
        bound, description = LoopBound.EXTERNAL, "only a person, or code outside the definition, can end it"
    setting = "`max_turns=20`" if _is_python(team) else '`"max_turns": 20` in its `config`'
    return AgentLoop(system.location, names, bound, description, f"Give the team {setting}.")
