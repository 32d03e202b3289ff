"""Groups the runs that have the same message, finding or root cause."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from mast_ci.reports.formatting import format_trials
from mast_ci.reports.hints import CitedToolCall, FindingHint, build_hint
from mast_ci.results.findings import Finding, RootCause
from mast_ci.results.runs import Run
from mast_ci.taxonomy import Mode
from mast_ci.traces.model import Step


@dataclass(frozen=True)
class MessageGroup:
    """A message and the runs that have it."""

    message: str
    runs: list[Run]

    @property
    def scenario_ids(self) -> list[str]:
        return list(dict.fromkeys(run.scenario for run in self.runs))


@dataclass(eq=False)
class FindingGroup:
    """A finding and the runs that show the same mode with the same quote.

    `finding`, `title`, `place` and `fix` are documented template variables.
    """

    finding: Finding
    title: str
    default_fix: str
    """The generic fix of the mode."""
    runs: list[Run] = field(default_factory=list)
    cited_steps: dict[int, Step] = field(default_factory=dict)
    """The steps of the first run that the finding cites, by number. Empty if the trace was not loaded."""

    @property
    def place(self) -> str:
        return _format_location(self.finding.step, self.finding.agent, self.runs)

    @property
    def is_split_vote(self) -> bool:
        votes = self.finding.votes
        return votes is not None and votes.agreed < votes.cast

    @property
    def hint(self) -> FindingHint:
        return self.build_hint_for(self.finding)

    @property
    def fix(self) -> str:
        return self.hint.fix

    def build_hint_for(self, finding: Finding, cited_steps: dict[int, Step] | None = None) -> FindingHint:
        """Return the hint for `finding`, a member of this group whose step number may differ."""
        # The rules also detect failures that the trace does not mark, such as matches of `failed_if`.
        failed_step = (finding if cited_steps else self.finding).failed_step
        tool_calls = [
            CitedToolCall(step.name, step.failed or number == failed_step)
            for number, step in (cited_steps or self.cited_steps).items()
            if step.kind == "tool" and step.name
        ]
        tool_call = min(tool_calls, key=lambda call: not call.failed, default=None)
        return build_hint(finding, self.default_fix, tool_call)


@dataclass(frozen=True)
class CauseGroup:
    """A root cause and the failed runs that have it."""

    cause: RootCause
    runs: list[Run]

    @property
    def location(self) -> str:
        component = f" ({self.cause.part.replace('_', ' ')})" if self.cause.part else ""
        return _format_location(self.cause.step, self.cause.agent, self.runs) + component


def format_mode_title(mode_id: str, modes: Mapping[str, Mode]) -> str:
    return f"{mode_id} {modes[mode_id].name}" if mode_id in modes else mode_id


def list_review_notes(run: Run) -> list[str]:
    """Describe the findings of `run` that need manual review: split votes and unverified quotes."""
    notes = [
        f"{finding.mode} counts on a split vote, {votes.agreed} of {votes.cast}"
        for finding in run.findings
        if (votes := finding.votes) and votes.agreed < votes.cast
    ]
    if run.model:
        notes += [
            f"{finding.mode} is unproven: the model's quote is not in the trace, so it does not count"
            for finding in run.model.unproven
        ]
        notes += [f"{finding.mode} lost a split vote, so it does not count" for finding in run.model.outvoted]
    return notes


def group_by_message(pairs: Iterable[tuple[str | None, Run]]) -> list[MessageGroup]:
    """Group `(message, run)` pairs by message, largest group first. Empty messages are skipped."""
    runs_by_message: dict[str, list[Run]] = defaultdict(list)
    for message, run in pairs:
        if message:
            append_unless_last(runs_by_message[message], run)
    groups = (MessageGroup(message, runs) for message, runs in runs_by_message.items())
    return sorted(groups, key=lambda group: -len(group.runs))


def get_unchecked_reason(run: Run) -> str | None:
    """Return why `run` ended in an error or was not judged, or None if it was checked."""
    if run.outcome == "error":
        return run.problem or "The run ended in an error."
    if run.model and run.model.status == "unjudged":
        return run.model.problem or "The model could not judge the run."
    return None


def append_unless_last(runs: list[Run], run: Run) -> None:
    if not runs or runs[-1] is not run:
        runs.append(run)


def _format_location(step_number: int | None, agent: str | None, runs: list[Run]) -> str:
    parts = [f"step {step_number}" if step_number else None, f"agent `{agent}`" if agent else None]
    return ", ".join(filter(None, [*parts, format_trials(runs)]))
