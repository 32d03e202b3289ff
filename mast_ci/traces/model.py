"""The framework-independent trace model and its errors."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from mast_ci.errors import MastError

Role = Literal["system", "user", "assistant", "reasoning"]

_encode_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(slots=True)
class Step:
    """One message, tool call or handoff in a trace."""

    kind: Literal["message", "tool", "handoff"]
    content: str = ""
    """The message text, tool result or handoff payload."""
    agent: str | None = None
    role: Role | None = None
    name: str | None = None
    """The name of the called tool."""
    arguments: Any = None
    """The call's arguments as a JSON value, decoded to an object where possible."""
    failed: bool = False
    unanswered: bool = False
    """True if the trace contains no result for this tool call."""
    to: str | None = None
    """The target of a handoff, or the sub-agent that a tool call started."""
    injected: str | None = None
    """The kind of fault that replaced this tool's real result."""
    source: int | None = None
    """The 0-based index in the source file's list of messages, spans or lines."""
    result_source: int | None = None
    """The source index of the tool result, if it differs from `source`."""
    conversation: str | None = None
    """The sub-agent invocation that contains the step, such as `2`, or `2.1` for one that `2` started."""

    @property
    def call(self) -> str:
        """The tool call formatted as `name(arguments)`."""
        arguments = "" if self.arguments is None else _encode_json(self.arguments)
        return f"{self.name}({arguments})"

    @property
    def text(self) -> str:
        """The full text of the step, from which findings quote."""
        if self.kind == "tool":
            return self.call if self.unanswered else f"{self.call} → {self.content}"
        if self.kind == "handoff":
            return f"handoff to {self.to}: {self.content}" if self.content else f"handoff to {self.to}"
        return self.content


class Exchange(TypedDict):
    """A user message and the answer that the user received."""

    say: str
    answer: str


@dataclass(slots=True)
class Trace:
    """The messages, tool calls and handoffs of one agent run."""

    steps: list[Step] = field(default_factory=list)
    """Step numbers in findings and reports are 1-based indexes into this list."""
    task: str | None = None
    final: str | None = None
    tools: dict[str, Any] | None = None
    """The tools offered to the model, by name, each with its JSON Schema or None. None when unknown."""
    crash: str | None = None
    """The error message, if the run ended with an exception or a timeout."""
    detail: Literal["full", "plain_text", "input_output"] = "full"
    """The source's level of detail: messages and tool calls, an unparsed log, or input and output only."""
    format: str = "mast"
    tokens: int | None = None
    """Total tokens of the agent's model calls, if the source records them."""
    id: str | None = None
    """Identifies the run within a file that contains several."""
    scenario: str | None = None
    trial: int | None = None
    date: str | None = None
    """The date of the run, as YYYY-MM-DD."""
    gaps: list[str] = field(default_factory=list)
    """Descriptions of data missing from `steps`: not parsed, or dropped or truncated by an exporter."""
    turns: list[Exchange] | None = None
    """The exchanges of a conversation with several turns. `steps` may hold a model's unfiltered text."""
    agent_tools: dict[str, dict[str, Any]] | None = None
    """The part of `tools` that each agent was offered, if the run has several agents."""
    identity_gaps: dict[str, str] | None = None
    """The description of each agent that could not be identified, by its generated name."""

    def get_offered_tools(self, agent: str | None) -> dict[str, Any] | None:
        """Return the tools offered to `agent`, or those of all agents if its own are unknown."""
        return (self.agent_tools or {}).get(agent or "", self.tools)

    @property
    def agents(self) -> list[str]:
        """The names of the agents in the trace, in order of first appearance."""
        return list(dict.fromkeys(step.agent for step in self.steps if step.agent))


class TraceError(MastError):
    """A trace file is unreadable, truncated or empty."""


class NotATraceError(TraceError):
    """The file is recognizably not a trace, such as a README, a labels file or `results.json`."""
