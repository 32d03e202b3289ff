"""The gate's requests to the trial loop. These types are never stored."""

from dataclasses import dataclass
from typing import Literal

from mast_ci.stats.sequential_test import ScenarioKey

type TrialTarget = Literal["candidate", "control", "reverted_hunks", "mutant"]
type TrialPurpose = Literal[
    "first_pass", "screening", "paired_test", "cost_comparison", "baseline_test", "blame", "coverage"
]
type ResponseSource = Literal["live", "replay", "reuse"]
type SchedulePhase = Literal["live_reruns", "sequential_test", "cost_comparison", "baseline_tests"]


@dataclass(frozen=True, slots=True)
class PromptMutation:
    """The change that turns the candidate into a mutant."""

    removed_instructions: frozenset[str]
    """The keys of the instructions that the proxy removes from every system prompt."""
    allows_side_effects: bool = False
    """Whether the mutant may be offered a tool that is not stubbed, denied or marked `effect: read`."""


@dataclass(frozen=True, slots=True)
class TrialRequest:
    """One trial to execute. A candidate and a control request with equal `key` and `number` form a pair."""

    key: ScenarioKey
    number: int
    """1-based, and unique for each `key` and `target`. Requesting a number again replaces its run."""
    target: TrialTarget = "candidate"
    purpose: TrialPurpose = "first_pass"
    response_source: ResponseSource = "live"
    """Whether model responses come from the provider, from `recordings/` or from the baseline."""
    mutation: PromptMutation | None = None
    """Set if `target` is `mutant`."""

    @property
    def is_extra(self) -> bool:
        return self.purpose != "first_pass"


@dataclass(frozen=True)
class ScheduleState:
    """The scheduling state that the runs do not record. The loop passes it to the next gate evaluation."""

    phase: SchedulePhase = "live_reruns"
    concurrency: int = 1
    """The number of trials that the executor runs at once."""
    requires_control: bool = False
    """The loop must prepare the control before the next evaluation."""
