"""The native file format for agent definitions, which `mast-ci spec` reviews."""

from typing import Annotated

from pydantic import PositiveInt

from mast_ci.config.policy import NonEmptyString
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.parsing.field_types import OneOrMany, StringList, Version
from mast_ci.parsing.validation import StrictModel


class AgentSpec(StrictModel):
    name: NonEmptyString
    role: str | None = None
    """A one-line description of the agent's responsibility."""
    instructions: str | None = None
    tools: StringList = []
    hands_off_to: StringList = []
    """The names of the agents that this agent can hand off to, or `user`."""
    verifies: StringList = []
    """The names of the agents whose output this agent verifies."""
    human: bool = False
    """Whether a human performs this role."""


class SystemSpec(StrictModel):
    version: Version = FORMAT_VERSION
    name: str | None = None
    adds_to: StringList = []
    """Framework files or directories to extend, relative to this file. Agents are merged by name."""
    task: str | None = None
    """The task that the system performs."""
    done_when: str | None = None
    """The completion condition, which a program or a human must be able to verify."""
    max_steps: PositiveInt | None = None
    """The step limit that the harness enforces for a run."""
    progress: str | None = None
    """Where completed work is recorded."""
    on_unclear: str | None = None
    """How ambiguous input is handled."""
    on_failure: str | None = None
    """How a tool failure, or an unresponsive or off-task agent, is handled."""
    tools: StringList = []
    """All available tools. If set, each agent's `tools` must be a subset."""
    agents: Annotated[list[AgentSpec], OneOrMany] = []
    """The agents. The first one is the entry point."""
