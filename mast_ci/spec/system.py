"""The format-independent model of an agent system, and graph algorithms over its links."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from typing import Literal

from mast_ci.spec.source import LocatedText, SourceFile, SourceLocation

type ReferenceKind = Literal["agent", "tool", "context"]
type AdjacencyList = Mapping[str, Sequence[str]]


@dataclass(eq=False)
class AgentDefinition:
    """An agent, or another graph node, as its source files define it."""

    name: str
    location: SourceLocation
    kind: Literal["model", "human", "workflow", "step", "prompt"] = "model"
    """A `workflow` runs other agents, a `step` is a non-agent graph node, and a `prompt` is unnamed."""
    role: str = ""
    instructions: list[LocatedText] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    has_unknown_tools: bool = False
    """Whether the agent may have tools that the source files do not declare."""
    has_unknown_instructions: bool = False
    verifies: list[LocatedText] = field(default_factory=list)
    history_disabled_at: SourceLocation | None = None
    """The location of the setting that excludes the conversation history from the agent's context."""
    input_keys: list[str] = field(default_factory=list)
    """The shared-state keys that the agent reads."""
    output_keys: list[str] = field(default_factory=list)

    @property
    def is_llm(self) -> bool:
        return self.kind in ("model", "prompt")


@dataclass(frozen=True)
class AgentLink:
    source: str
    target: str


class LoopBound(IntEnum):
    """The mechanism that terminates a loop, ordered from weakest to strongest."""

    NONE = 0
    AGENT_DECISION = 1
    """An agent must emit a stop signal."""
    EXTERNAL = 2
    """A very high framework default, or code outside the definition."""
    LIMIT = 3


@dataclass
class AgentLoop:
    location: SourceLocation
    members: list[str]
    bound: LoopBound
    termination_description: str
    """A clause, used in messages, that explains how the loop terminates or why it does not."""
    rewrite: str


@dataclass
class TaskDefinition:
    name: str
    location: SourceLocation
    description: LocatedText
    expected_output: LocatedText | None
    """None if the format has no such field, or if code supplies the value."""
    agent: str | None = None
    context: list[LocatedText] | None = None
    """The tasks whose output this task receives. None means all earlier tasks."""
    context_location: SourceLocation | None = None


@dataclass(frozen=True)
class NameReference:
    """A reference to an agent, tool or context, which is valid if `name` is in `known_names`."""

    kind: ReferenceKind
    name: LocatedText
    known_names: Collection[str]
    expected_description: str
    """What `name` should refer to, such as `a participant of the team`."""
    owner: str | None = None
    is_certain: bool = True
    """False if code outside the definition may define the name."""
    hint: str | None = None
    """A format-specific fix, which replaces the spelling suggestion."""


@dataclass
class RunSettings:
    """Run-level settings, which only the native format declares."""

    location: SourceLocation
    done_when: LocatedText | None = None
    max_steps: int | None = None
    progress: str | None = None
    on_unclear: str | None = None
    on_failure: str | None = None


@dataclass(eq=False)
class AgentSystem:
    """A set of agents with their links, loops and tasks. Readers build it, and rules check it."""

    format: str
    name: str
    location: SourceLocation
    files: list[SourceFile]
    agents: list[AgentDefinition] = field(default_factory=list)
    links: list[AgentLink] = field(default_factory=list)
    entry_points: list[str] | None = None
    """The agents at which a run starts. None if any agent can be called externally."""
    loops: list[AgentLoop] = field(default_factory=list)
    tasks: list[TaskDefinition] = field(default_factory=list)
    references: list[NameReference] = field(default_factory=list)
    stop_words: list[LocatedText] = field(default_factory=list)
    run_settings: RunSettings | None = None
    is_pipeline: bool = False
    """Whether agents consume each other's output, unlike in a router or a set of independent agents."""
    has_output_check: bool = False
    """Whether a guardrail, a human or an unresolved component may check the output."""
    has_dynamic_links: bool = False
    """Whether code outside the definition may add links between agents."""
    external_agents: Collection[str] = ()
    """The names of callable agents that are defined outside `files`."""
    duplicate_names: Literal["refused", "ambiguous", "harmless"] = "refused"

    @property
    def llm_agents(self) -> list[AgentDefinition]:
        return [agent for agent in self.agents if agent.is_llm]

    @property
    def is_team(self) -> bool:
        """Whether several LLM agents cooperate. Being defined in the same Python file is not sufficient."""
        return len(self.llm_agents) > 1 and bool(
            self.is_pipeline or self.links or self.duplicate_names != "harmless"
        )

    @property
    def has_human(self) -> bool:
        return any(agent.kind == "human" for agent in self.agents)

    def iter_instructions(self) -> Iterator[tuple[str | None, LocatedText]]:
        """Yield each instruction and task text with its agent's name, which is None if unknown."""
        for agent in self.agents:
            yield from ((None if agent.kind == "prompt" else agent.name, text) for text in agent.instructions)
        for task in self.tasks:
            yield from ((task.agent, text) for text in (task.description, task.expected_output) if text)


def build_adjacency_list(links: Iterable[AgentLink]) -> AdjacencyList:
    targets = defaultdict(list)
    for link in links:
        targets[link.source].append(link.target)
    return dict(targets)


def link_sequence(names: Iterable[str]) -> list[AgentLink]:
    """Link each of `names` to the next one, omitting self-links."""
    return [AgentLink(source, target) for source, target in pairwise(names) if source != target]


def find_reachable(
    start_names: Iterable[str], adjacency: AdjacencyList, excluded: Container[str] = ()
) -> list[str]:
    """Return the names reachable from `start_names` in breadth-first order, skipping `excluded`."""
    order = [name for name in dict.fromkeys(start_names) if name not in excluded]
    visited = set(order)
    for name in order:
        for target in adjacency.get(name, ()):
            if target not in visited and target not in excluded:
                visited.add(target)
                order.append(target)
    return order


def find_cycles(links: Sequence[AgentLink]) -> list[list[str]]:
    """Return the strongly connected components of `links` that contain a cycle (Kosaraju's algorithm)."""
    adjacency = build_adjacency_list(links)
    reverse_adjacency = build_adjacency_list(AgentLink(link.target, link.source) for link in links)
    indexes = {name: index for index, name in enumerate(adjacency)}
    assigned: set[str] = set()
    components = []
    for name in reversed(_compute_postorder(adjacency)):
        component = find_reachable([name], reverse_adjacency, assigned)
        assigned.update(component)
        if len(component) > 1 or (component and name in adjacency.get(name, ())):
            components.append(sorted(component, key=indexes.__getitem__))
    return sorted(components, key=lambda component: indexes[component[0]])


def _compute_postorder(adjacency: AdjacencyList) -> list[str]:
    """Return the nodes of `adjacency` in depth-first postorder, without recursion."""
    order, visited = [], set()
    stack = [(name, False) for name in reversed(list(adjacency))]
    while stack:
        name, is_expanded = stack.pop()
        if is_expanded:
            order.append(name)
        elif name not in visited:
            visited.add(name)
            stack += [(name, True), *((target, False) for target in adjacency.get(name, ()))]
    return order
