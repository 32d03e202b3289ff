"""The records of a definition review: the `results.json` of `spec`, also embedded in that of `run`."""

from datetime import datetime
from typing import Any, Literal

from mast_ci.parsing.field_types import ModeId, Version
from mast_ci.results.decision import CheckResult, Notice, Verdict, get_exit_code
from mast_ci.results.findings import JudgeUsage
from mast_ci.results.record import Record

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class SpecFinding(Record):
    rule: str
    mode: ModeId
    severity: Severity
    file: str
    line: int
    quote: str
    """The text of `line`, stripped and redacted."""
    message: str
    rewrite: str
    agent: str | None = None
    source: Literal["rule", "model"] = "rule"
    default_severity: Severity | None = None
    """The rule's severity, if the policy overrides it."""
    blocks: bool = False
    waiver: str | None = None
    """The reason given by the matching waiver."""


class AgentSummary(Record):
    name: str
    kind: Literal["model", "human", "workflow"] = "model"


class AgentEdge(Record):
    source: str
    target: str
    kind: Literal["passes", "verifies", "broken"] = "passes"


class SystemSummary(Record):
    name: str
    format: str
    files: list[str]
    agents: list[AgentSummary] = []
    edges: list[AgentEdge] = []


class SpecResults(Record):
    version: Version
    verdict: Verdict = "undecided"
    blocks: bool = True
    """False for `pass`, under an advisory policy, and for `undecided` with `on_undecided: warn`."""
    reason: str = ""
    agents: list[str]
    findings: list[SpecFinding]
    set_aside: list[SpecFinding] = []
    """Findings that are waived, or whose rule is disabled by the policy."""
    unjudged: list[str] = []
    """The reasons why the LLM review is incomplete. Any entry prevents a `pass` verdict."""
    unreadable: list[str] = []
    """The error for each unreadable file. Any entry makes the exit code 2 under every policy."""
    assessed: list[str] = []
    """The ids of the rules that were applicable to the files."""
    checks: list[CheckResult] = []
    notices: list[Notice] = []
    notes: list[str] = []
    systems: list[SystemSummary] = []
    model: str | None = None
    usage: JudgeUsage = JudgeUsage()
    name: str | None = None
    created: datetime | None = None
    commit: str | None = None
    policy: dict[str, Any] | None = None

    @property
    def exit_code(self) -> int:
        if self.unreadable:
            return 2
        return get_exit_code(self.verdict, self.blocks)
