"""The findings, scores and usage that the evaluators record for one run."""

from typing import Literal

from mast_ci.parsing.field_types import ModeId
from mast_ci.results.record import Record


class VoteCount(Record):
    """The number of judge votes that agreed with a finding, out of the votes cast."""

    agreed: int
    cast: int


class Citation(Record):
    """A passage of the trace."""

    step: int | None = None
    """The 1-based step number."""
    quote: str = ""


class Finding(Record):
    """One occurrence of a failure mode, with the quote from the trace that supports it."""

    mode: ModeId
    step: int | None = None
    """The 1-based step number."""
    agent: str | None = None
    quote: str = ""
    reason: str = ""
    source: Literal["rule", "contract", "model"] = "rule"
    rule: str | None = None
    """The id of the offline rule, or the contract key, that produced the finding."""
    votes: VoteCount | None = None
    """If `agreed` is less than `cast`, the vote was split and the finding needs manual review."""
    related_steps: list[int] = []
    """The step numbers that `contradicts` and `reason` cite, in order."""
    failed_step: int | None = None
    """The step of the tool call that `reason` reports as failed, if the failure is certain."""
    contradicts: Citation | None = None
    """The instruction, result or statement that the quoted act contradicts, verified against the trace."""
    expected_tool: str | None = None
    """The tool that a contract requires, and that was not called as required."""


class FailedTurn(Record):
    """The first turn of a conversation in which an expectation or a contract failed."""

    number: int
    """1-based. The scenario's `input` is turn 1."""
    say: str
    """The user's message, redacted and truncated."""
    answer: str
    """The agent's answer, redacted and truncated."""
    steps: tuple[int, int] | None = None
    """The numbers of the turn's first and last step. Absent if the trace lacks the user's messages."""


class RootCause(Record):
    """The earliest step whose error caused the run to fail."""

    step: int
    agent: str | None = None
    part: Literal["perception", "planning", "tool_use", "grounding", "environment"] | None = None
    quote: str = ""
    reason: str = ""


class Assessment(Record):
    """The result of one evaluator for one run. A mode in `assessed` with no finding is absent."""

    assessed: list[str] = []
    findings: list[Finding] = []
    possible: list[Finding] = []
    """Unconfirmed findings. Their modes are not in `assessed`."""
    findings_if_failed: list[Finding] = []
    """Findings that replace unconfirmed ones if the run finished and failed its check."""
    failures: list[str] = []
    """The failure messages of an evaluator that determines the outcome."""
    failed_turn: FailedTurn | None = None
    """The turn of the first of `failures`, in a conversation of several turns."""
    unchecked: list[str] = []
    """The cause and a hint for each assertion that could not be checked. These never count as passed."""
    hint: str | None = None
    """The hint with which the last item of `unchecked` ends."""
    notes: list[str] = []


class JudgeReview(Record):
    """The status and coverage of the LLM judge's review of a run in its scope."""

    status: Literal["read", "unjudged"]
    problem: str | None = None
    """Why the run is unjudged, followed by `hint`. Identical for runs with the same cause."""
    hint: str | None = None
    """How to resolve `problem`."""
    coverage: float | None = None
    """The proportion of the trace that was sent to the model."""
    windows: int | None = None
    unproven: list[Finding] = []
    """Findings whose quote is not in the trace. They do not count, and their modes are not assessed."""
    outvoted: list[Finding] = []
    """Findings that the majority vote rejected. They do not count."""


class CriterionScore(Record):
    """The model's result for one criterion of a rubric."""

    text: str
    met: bool
    reason: str = ""
    quote: str = ""
    """Text from one of the agent's steps, verified against the trace."""
    step: int | None = None


class RubricResult(Record):
    """The scores of one run for all criteria of its rubric."""

    criteria: list[CriterionScore]
    key: str = ""
    """A fingerprint of the model, rubric and transcript. The scores are reused while it matches."""


class JudgeUsage(Record):
    """The requests and tokens that the judge's client used in one job."""

    requests: int = 0
    cached: int = 0
    """The number of responses served from the disk cache."""
    input_tokens: int = 0
    cached_input_tokens: int = 0
    """The part of `input_tokens` that the provider read from its prompt cache."""
    output_tokens: int = 0
    estimated_requests: int = 0
    """The requests for which the server reported no usage. Their tokens are estimates."""
    usd: float | None = None
    """The cost at list prices. Absent if the price of any request is unknown."""

    def __add__(self, other: JudgeUsage) -> JudgeUsage:
        names = JudgeUsage.model_fields.keys() - {"usd"}
        prices = [usage.usd for usage in (self, other) if usage.input_tokens or usage.output_tokens]
        usd = round(sum(filter(None, prices)), 10) if prices and None not in prices else None
        return JudgeUsage(usd=usd, **{name: getattr(self, name) + getattr(other, name) for name in names})
