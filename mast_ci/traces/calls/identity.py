"""Attribution of model calls and their steps to agents, when a recording names none."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from mast_ci.json_values import decode_json
from mast_ci.traces.calls.activity import ModelCall
from mast_ci.traces.calls.auxiliary_calls import filter_agent_calls
from mast_ci.traces.calls.call_graph import (
    get_tool_names,
    has_same_prompt_heading,
    is_model_event,
    is_same_agent,
)
from mast_ci.traces.calls.conversations import ConversationGraph, ToolInvocation
from mast_ci.traces.calls.merging import collect_offered_tools, merge_activities
from mast_ci.traces.calls.prompt_formats import parse_agent_name
from mast_ci.traces.calls.side_calls import remove_side_calls
from mast_ci.traces.events import MessageEvent, ToolCallEvent
from mast_ci.traces.model import Trace

MAIN_AGENT = "main"
_MAX_NAME_LENGTH = 64


@dataclass(eq=False, slots=True)
class _InferredAgent:
    first_call: ModelCall
    name: str | None = None
    gap: str = "no handoff or tool call is known to have started it"
    """The reason that the agent cannot be identified, if `name` is None."""
    is_distinct: bool = True
    """False if it may be an earlier agent with another prompt."""


def build_attributed_trace(calls: Sequence[ModelCall], output: str, names: Mapping[str, str]) -> Trace:
    """Merge `calls` into a trace whose steps name their agents. A single agent is named only by `names`.

    `output` is the agent's printed output. `names` maps an agent's name to text from its system prompt.
    """
    for call in calls:
        call.agent = _match_configured_name(call, names) or parse_agent_name(call.system_prompt)
    calls = remove_side_calls(filter_agent_calls(calls, output), output)
    graph = ConversationGraph(calls)
    resolver = _AgentResolver(graph)
    if not resolver.has_identities:
        return merge_activities(calls)
    gaps = resolver.assign_names()
    trace = merge_activities(calls)
    _attribute_steps(trace, graph)
    calls_by_agent: dict[str, list[ModelCall]] = defaultdict(list)
    for call in calls:
        calls_by_agent[call.agent or ""].append(call)
    if trace.tools is not None and len(calls_by_agent) > 1:
        trace.agent_tools = {
            name: collect_offered_tools(group) or {} for name, group in calls_by_agent.items()
        }
    trace.identity_gaps = gaps or None
    return trace


def _match_configured_name(call: ModelCall, names: Mapping[str, str]) -> str | None:
    """Return the name whose text occurs first in the system prompt, which may go on to quote other agents."""
    if not names:
        return None
    texts = (
        event.text for event in call.inputs if isinstance(event, MessageEvent) and event.role == "system"
    )
    prompt = _normalize_text(" ".join(texts))
    matches = [
        (position, -len(text), name)
        for name, text in names.items()
        if (position := prompt.find(_normalize_text(text))) >= 0
    ]
    return min(matches)[2] if matches else None


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


class _AgentResolver:
    """Determines the agent of each call of `graph`."""

    def __init__(self, graph: ConversationGraph) -> None:
        self._graph, self._calls = graph, graph.calls
        self._agents: list[_InferredAgent] = []
        self._agent_by_index: list[_InferredAgent] = []
        self._declared_names = self._collect_declared_names()
        self._has_transfer = False
        for index in range(len(self._calls)):
            self._agent_by_index.append(self._resolve_agent(index))

    @property
    def has_identities(self) -> bool:
        """Whether the run has a named agent or certainly has several."""
        tool_user_count = sum(bool(agent.first_call.tools) and agent.is_distinct for agent in self._agents)
        return (
            self._has_transfer
            or tool_user_count > 1
            or any(call.agent or call.conversation for call in self._calls)
        )

    def assign_names(self) -> dict[str, str]:
        """Set the `agent` of each call, and return the gap of each agent that has a generated name."""
        gaps = {}
        used_names = {agent.name for agent in self._agents}
        generated_names = (name for number in count(2) if (name := f"agent_{number}") not in used_names)
        main_agent = next(
            (
                agent
                for agent, call in zip(self._agent_by_index, self._calls, strict=True)
                if call.tools or call.has_tool_call
            ),
            self._agents[0],
        )
        for agent in self._agents:
            if agent.name is None and agent is main_agent and MAIN_AGENT not in used_names:
                agent.name = MAIN_AGENT
            elif agent.name is None:
                agent.name = next(generated_names)
                gaps[agent.name] = f"The agent '{agent.name}' is unidentified: {agent.gap}."
        for call, agent in zip(self._calls, self._agent_by_index, strict=True):
            call.agent = agent.name
        return gaps

    def _collect_declared_names(self) -> dict[str, str]:
        """Return by system prompt the name that the framework gives its replies in later requests."""
        names: dict[str, set[str]] = defaultdict(set)
        prompts: dict[str, str] = {}
        for call in self._calls:
            for events, is_reply in ((call.inputs, False), (call.outputs, True)):
                for event in events:
                    key = (event.id or "") if isinstance(event, ToolCallEvent) else event.text
                    if is_reply and is_model_event(event):
                        prompts[key] = call.system_prompt
                    elif event.agent and key and prompts.get(key):
                        names[prompts[key]].add(event.agent)
        return {prompt: found.pop() for prompt, found in names.items() if len(found) == 1}

    def _resolve_agent(self, index: int) -> _InferredAgent:
        call, predecessor = self._calls[index], self._graph.predecessors[index]
        name = call.agent or self._declared_names.get(call.system_prompt)
        if predecessor is not None:
            return self._resolve_successor(call, predecessor, name)
        if name:
            return self._get_named_agent(name, call)
        invocations = self._graph.get_chain(index).invocations
        match sorted({_get_invocation_name(invocation) for invocation in invocations}):
            case []:
                return self._find_agent(call) or self._add_agent(_InferredAgent(call))
            case [name]:
                return self._get_delegate(name, call)
            case names:
                gap = f"any of the concurrent calls to {', '.join(names)} may have started it"
                return self._add_agent(_InferredAgent(call, gap=gap))

    def _resolve_successor(self, call: ModelCall, predecessor: int, name: str | None) -> _InferredAgent:
        """Return the agent of `call`, which continues the history of the call at index `predecessor`."""
        previous, previous_agent = self._calls[predecessor], self._agent_by_index[predecessor]
        invocations = self._graph.invocations[predecessor]
        has_same_tools = get_tool_names(call) == get_tool_names(previous)
        is_unchanged = has_same_tools and call.system_prompt == previous.system_prompt
        target = (
            None if is_unchanged else next(filter(None, (item.handoff_target for item in invocations)), None)
        )
        self._has_transfer |= bool(target)
        if name:
            return self._get_named_agent(name, call)
        if not target and (has_same_prompt_heading(call, previous) or not call.system_prompt):
            return previous_agent
        if not target and call.tools and not has_same_tools and len(invocations) == 1:
            if known_agent := self._find_agent(call):
                return known_agent
            target = _get_invocation_name(invocations[0])
        if not target:
            gap = "the system prompt changed without a handoff"
            return self._find_agent(call) or self._add_agent(
                _InferredAgent(call, gap=gap, is_distinct=not has_same_tools)
            )
        for agent in self._agents:
            if (
                agent is not previous_agent
                and agent.first_call.system_prompt == call.system_prompt != ""
                and get_tool_names(agent.first_call) == get_tool_names(call)
            ):
                agent.name = agent.name or target
                return agent
        return self._get_named_agent(target, call)

    def _get_delegate(self, name: str, call: ModelCall) -> _InferredAgent:
        """Return the agent that the tool `name` started. Its different agents get numeric suffixes."""
        for number in count(1):
            agent = self._get_named_agent(name if number == 1 else f"{name}_{number}", call)
            if is_same_agent(agent.first_call, call) or get_tool_names(agent.first_call) == get_tool_names(
                call
            ):
                break
        return agent

    def _get_named_agent(self, name: str, call: ModelCall) -> _InferredAgent:
        existing = next((agent for agent in self._agents if agent.name == name), None)
        return existing or self._add_agent(_InferredAgent(call, name))

    def _find_agent(self, call: ModelCall) -> _InferredAgent | None:
        return next((agent for agent in self._agents if is_same_agent(agent.first_call, call)), None)

    def _add_agent(self, agent: _InferredAgent) -> _InferredAgent:
        self._agents.append(agent)
        return agent


def _get_invocation_name(invocation: ToolInvocation) -> str:
    """Return the agent that an argument such as `subagent_type` selects, or else the tool's name."""
    arguments = decode_json(invocation.event.arguments)
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        if (
            "agent" in key.lower()
            and isinstance(value, str)
            and len(value) <= _MAX_NAME_LENGTH
            and len(value.split()) == 1
        ):
            return value
    return (
        invocation.handoff_target
        if invocation.result and invocation.handoff_target
        else invocation.event.name
    )


def _attribute_steps(trace: Trace, graph: ConversationGraph) -> None:
    """Set the conversation of each step, both ends of each delegation, and the final answer."""
    calls = {call.source: call for call in graph.calls}
    senders = {
        graph.calls[chain.indexes[0]].conversation: graph.calls[chain.invocations[0].start].agent
        for chain in graph.chains
        if chain.invocations
    }
    delegates = {
        (
            graph.calls[item.start].source,
            item.event.name,
            repr(decode_json(item.event.arguments)),
        ): graph.calls[chain.indexes[0]].agent
        for chain in graph.chains
        for item in chain.invocations
        if len({_get_invocation_name(other) for other in chain.invocations}) == 1
    }
    for step in trace.steps:
        if call := calls.get(step.source):
            step.conversation = call.conversation
            if step.kind == "tool":
                step.to = delegates.get((step.source, step.name or "", repr(step.arguments)))
            if step.role == "user" and call.conversation:
                step.agent = step.agent or senders.get(call.conversation)
    answers = [step for step in trace.steps if step.role == "assistant" and not step.conversation]
    if answers and any(step.conversation and step.content == trace.final for step in trace.steps):
        trace.final = answers[-1].content
