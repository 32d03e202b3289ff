"""The definition of an offline rule and of its violations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.results.findings import Finding
from mast_ci.traces.model import Trace

MAX_QUOTE_LENGTH = 300


@dataclass(frozen=True, slots=True)
class RuleViolation:
    """A violation of a rule or contract key at the 1-based `step`."""

    step: int
    reason: str
    quote: str | None = None
    """A substring of the step's text. Defaults to its start."""
    is_confirmed: bool = True
    """If False, the mode is only possible."""
    related_steps: Sequence[int] = ()
    """The step numbers that `reason` cites, in order."""
    failed_step: int | None = None
    """The step of the call that `reason` reports as certainly failed."""
    if_failed: RuleViolation | None = None
    """The confirmed violation that replaces this unconfirmed one if the run fails its check."""
    expected_tool: str | None = None
    """The tool that a contract requires, and that was not called as required."""

    def to_finding(self, trace: Trace, mode: str, rule: str, source: Literal["rule", "contract"]) -> Finding:
        step = trace.steps[self.step - 1]
        quote = (self.quote or step.text)[:MAX_QUOTE_LENGTH]
        return Finding(
            mode=mode,
            step=self.step,
            agent=step.agent,
            quote=quote,
            reason=self.reason,
            source=source,
            rule=rule,
            related_steps=list(self.related_steps),
            failed_step=self.failed_step,
            expected_tool=self.expected_tool,
        )


@dataclass(frozen=True, slots=True)
class TraceRule:
    """An offline rule that detects one failure `mode`."""

    id: str
    mode: str
    summary: str
    find_violations: Callable[[TraceAnalysis], Iterator[RuleViolation]]
    requires_complete_trace: bool = True
    """True if the rule depends on the absence of a step, such as a later success or a write."""
    scope: Literal["run", "conversation", "delegation"] = "delegation"
    """The steps that the rule sees at once: all, one conversation's, or also the calls of its sub-agents."""
