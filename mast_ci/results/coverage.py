"""The model of `coverage.json`."""

from typing import Literal

from mast_ci.parsing.field_types import Version
from mast_ci.results.record import Record

InstructionStatus = Literal["detected", "undetected", "no_effect", "untested"]


class ToolCoverage(Record):
    name: str
    called: bool
    asserted: bool | None = None
    """Whether a contract or a denial names the tool. Absent if the results do not show it."""
    handoff: bool = False
    scenarios: list[str] = []
    """The scenarios that call the tool."""


class DerivedContract(Record):
    """A contract that the agent satisfied in every run, and that its mutant violated."""

    scenario: str
    file: str
    line: int
    yaml: str
    """The scenario's `contract` key. A list in it includes the entries that the scenario already has."""
    agent_runs: int
    mutant_runs: int
    mutant_violations: int


class InstructionCoverage(Record):
    text: str
    status: InstructionStatus
    scenarios: list[str] = []
    """The scenarios in which the effect was confirmed. The search does not look for all of them."""
    change: str | None = None
    """How the agent behaves without the instruction."""
    contract: DerivedContract | None = None


class PromptSegment(Record):
    text: str
    instruction: int | None = None
    """An index into `instructions`. Absent for headings, white space and unselected instructions."""


class CoveredPrompt(Record):
    """One agent's system prompt."""

    segments: list[PromptSegment]


class CoverageResults(Record):
    version: Version
    name: str | None = None
    commit: str | None = None
    against: str | None = None
    """The base. If it is set, `instructions` has only those that the base's prompts lack."""
    tools: list[ToolCoverage] = []
    instructions: list[InstructionCoverage] = []
    prompts: list[CoveredPrompt] = []
    unsafe_tools: list[str] = []
    """The tools that may write, because of which no mutant ran."""
    runs: int = 0
    """The number of agent runs, including `mutant_runs`."""
    mutant_runs: int = 0
    tokens: int | None = None
    usd: float | None = None
    warnings: list[str] = []
