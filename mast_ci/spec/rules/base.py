"""The rule and violation types, and the text-matching helpers that rules share."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from mast_ci.results.spec import SEVERITIES, Severity
from mast_ci.spec.source import LocatedText, SourceLocation
from mast_ci.spec.system import AgentSystem
from mast_ci.wording import truncate_line

_NEGATION = re.compile(r"(?i)\b(?:not|never|no|avoid|without|cannot)\b|n['’]t\b")
_LOOKBEHIND_LENGTH = 60


def find_unnegated_matches(pattern: re.Pattern[str], text: LocatedText) -> Iterator[re.Match[str]]:
    """Yield the matches of `pattern` in `text` that have no negation earlier in their sentence."""
    for match in pattern.finditer(text.value):
        prefix = text.value[max(0, match.start() - _LOOKBEHIND_LENGTH) : match.start()]
        if not _NEGATION.search(re.split(r"[.!?;\n]", prefix)[-1]):
            yield match


def split_words(text: str) -> list[str]:
    """Split `text` into lowercase words, including identifiers such as `CodeReviewer` and `run_tests`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def has_instructions(system: AgentSystem) -> bool:
    return any(system.iter_instructions())


class RuleTopic(StrEnum):
    REQUIREMENTS = "Requirements can be checked, and agree"
    ROLES = "Roles are distinct, and one owns the stop"
    TERMINATION = "Done is concrete, and every loop is bounded"
    REFERENCES = "All that is named exists, and can be reached"
    CONTEXT = "Progress is tracked, and context arrives"
    RECOVERY = "Unclear input and failures have a path"
    VERIFICATION = "Work is verified by another, with evidence"


@dataclass(frozen=True)
class SpecViolation:
    """A problem that a rule or the LLM found at `location`, with a suggested `rewrite`."""

    location: SourceLocation
    message: str
    rewrite: str
    agent: str | None = None
    is_certain: bool = True
    """False if code outside the definition may resolve it, which lowers the severity by one level."""


@dataclass(frozen=True)
class SpecRule:
    id: str
    mode: str
    severity: Severity
    topic: RuleTopic
    summary: str
    check: Callable[[AgentSystem], Iterable[SpecViolation]] = lambda _: ()
    is_applicable: Callable[[AgentSystem], object] = lambda _: False
    """Returns a truthy value if the system has the data that `check` requires."""
    model_instruction: str | None = None
    """The rule's description in the LLM prompt. None if the rule is only checked statically."""

    def get_severity(self, violation: SpecViolation) -> Severity:
        return (
            self.severity if violation.is_certain else SEVERITIES[min(SEVERITIES.index(self.severity) + 1, 2)]
        )


def format_agent_name(agent: str | None) -> str:
    return f"`{truncate_line(agent, 60)}`" if agent else "The agent"
