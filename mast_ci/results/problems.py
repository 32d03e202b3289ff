"""The reason that a trial, or one of its commands, did not succeed."""

from dataclasses import dataclass
from typing import Literal, Self

from mast_ci.errors import MastError


@dataclass(frozen=True)
class TrialProblem:
    outcome: Literal["failed", "error"]
    """`failed` counts against the agent. `error` means that the trial is no evidence about the agent."""
    cause: str
    is_transient: bool = False
    """Whether a retry may succeed."""
    hint: str = ""
    """What the user can do about it."""
    is_rate_limit: bool = False
    """Whether the agent's output shows that the provider limited its request rate."""

    @classmethod
    def from_error(cls, error: MastError, subject: str = "") -> Self:
        """Convert `error` to an `error` outcome. `subject` replaces its file and line in the cause."""
        if subject:
            return cls("error", f"{subject} {error.cause.rstrip('.')}.", hint=error.remedy)
        return cls("error", str(MastError(error.cause, file=error.file, line=error.line)), hint=error.remedy)

    @property
    def message(self) -> str:
        """The cause, followed by the hint."""
        return f"{self.cause.rstrip('.')}. {self.hint}" if self.hint else self.cause
