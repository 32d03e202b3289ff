"""Review one trace window by window, and ask separately about each suspected mode that can block."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mast_ci.evaluators.judge import prompt
from mast_ci.evaluators.judge.prompt import JudgeContext
from mast_ci.evaluators.judge.response import JudgeResponse, QuoteVerifier, VerifiedResponse
from mast_ci.evaluators.judge.transcript import (
    TranscriptPosition,
    TranscriptWindow,
    WindowSplitter,
    build_transcript,
)
from mast_ci.llm.client import LLMClient
from mast_ci.llm.request import (
    BYTES_PER_TOKEN,
    CompletionError,
    CompletionRequest,
    ContextLengthError,
    count_bytes,
)
from mast_ci.results.findings import Finding, RootCause, VoteCount
from mast_ci.taxonomy import Mode
from mast_ci.traces.model import Trace

_TRACE_BYTES_PER_TOKEN = 3
_OUTPUT_TOKEN_FRACTION = 1 / 8
_OVERHEAD_TOKENS = 400
"""Reserved for the closing instruction, which may contain a procedure, and the server's chat template."""
_MIN_WINDOW_BYTES = 1500
_MIN_PROCEDURE_CONTEXT_TOKENS = 4500
"""With less context, the decision procedures would leave no room for a window."""


@dataclass(frozen=True)
class ReviewedWindow:
    window: TranscriptWindow
    context_text: str
    request: CompletionRequest[JudgeResponse]
    response: VerifiedResponse


class TraceReviewer:
    """Reviews one `trace`. `request_template` is the request without its user prompt.

    `compact_system_prompt` replaces the template's if the model's context is too short for that.
    """

    def __init__(
        self,
        client: LLMClient,
        request_template: CompletionRequest[JudgeResponse],
        compact_system_prompt: str,
        context_tokens: int,
        trace: Trace,
        judge_context: JudgeContext,
    ) -> None:
        self._client = client
        self._request_template = request_template
        self._compact_system_prompt = compact_system_prompt
        self._context_tokens = context_tokens
        self._judge_context = judge_context
        self._splitter = WindowSplitter(build_transcript(trace))
        self._verifier = QuoteVerifier(trace)
        self._position = TranscriptPosition()
        self._facts = ""
        self._last_request = request_template
        self.reviewed_windows: list[ReviewedWindow] = []
        self.cause: RootCause | None = None

    @property
    def coverage(self) -> float:
        return self._splitter.compute_coverage(self._position)

    def review_all_windows(self) -> None:
        """Review every window. On CompletionError, the finished windows remain in `reviewed_windows`."""
        oversized_requests: list[CompletionRequest[JudgeResponse]] = []
        while True:
            window, context_text, request = self._build_next_request()
            try:
                response = self._request_with_correction(request)
            except ContextLengthError as error:
                oversized_requests.append(self._last_request)
                self._reduce_context(error.context_limit, count_bytes(request.user_prompt))
                if self._available_bytes >= _MIN_WINDOW_BYTES:
                    continue
                for oversized_request in oversized_requests:
                    self._client.evict_request(oversized_request)
                raise
            self.reviewed_windows.append(ReviewedWindow(window, context_text, request, response))
            self._position = window.end
            self._facts = response.facts or self._facts
            self.cause = response.cause or self.cause
            if window.is_last:
                return

    def estimate_remaining_windows(self) -> None:
        """Submit the requests for the remaining windows so that a dry run counts them."""
        window, *_ = self._build_next_request()
        while not window.is_last:
            window, _, request = self._build_next_request(window.end)
            with suppress(CompletionError):
                self._client.complete_request(request)

    def request_vote(self, reviewed: ReviewedWindow, mode: Mode, vote_number: int) -> VerifiedResponse:
        """Ask whether the window of `reviewed` shows `mode`."""
        user_prompt = prompt.build_follow_up_prompt(reviewed.context_text, reviewed.window, mode)
        try:
            return self._request_with_correction(
                replace(reviewed.request, user_prompt=user_prompt, vote_number=vote_number)
            )
        except ContextLengthError:
            self._client.evict_request(self._last_request)
            raise

    def _request_with_correction(self, request: CompletionRequest[JudgeResponse]) -> VerifiedResponse:
        """Send `request`, and retry once if the response has quotes that are not in the trace."""
        response = self._request_and_verify(request)
        if not response.missing_quotes:
            return response
        retry_request = replace(
            request,
            user_prompt=request.user_prompt + prompt.build_correction_prompt(response.missing_quotes),
        )
        return response.merge_retry(self._request_and_verify(retry_request))

    def _request_and_verify(self, request: CompletionRequest[JudgeResponse]) -> VerifiedResponse:
        self._last_request = request
        parsed_response = self._client.complete_request(request)
        return self._verifier.verify_response(
            replace(parsed_response, cause=None)
            if self._judge_context.outcome == "passed"
            else parsed_response
        )

    @property
    def _system_prompt(self) -> str:
        is_short = self._context_tokens < _MIN_PROCEDURE_CONTEXT_TOKENS
        return self._compact_system_prompt if is_short else self._request_template.system_prompt

    @property
    def _fixed_tokens(self) -> int:
        return count_bytes(self._system_prompt) // BYTES_PER_TOKEN + _OVERHEAD_TOKENS

    @property
    def _max_output_tokens(self) -> int:
        return min(
            self._request_template.max_output_tokens, int(self._context_tokens * _OUTPUT_TOKEN_FRACTION)
        )

    @property
    def _available_bytes(self) -> int:
        """The bytes available for the judge context and the window."""
        return (self._context_tokens - self._max_output_tokens - self._fixed_tokens) * _TRACE_BYTES_PER_TOKEN

    def _build_next_request(
        self, start: TranscriptPosition | None = None
    ) -> tuple[TranscriptWindow, str, CompletionRequest[JudgeResponse]]:
        available_bytes = max(self._available_bytes, _MIN_WINDOW_BYTES)
        judge_context = prompt.format_context(self._judge_context, min(4000, available_bytes // 8))
        window = self._splitter.build_window(
            start or self._position, available_bytes - count_bytes(judge_context), self._format_notes()
        )
        user_prompt = prompt.build_user_prompt(
            judge_context, window, max_note_words=min(600, available_bytes // 100)
        )
        request = replace(
            self._request_template,
            system_prompt=self._system_prompt,
            user_prompt=user_prompt,
            max_output_tokens=self._max_output_tokens,
        )
        return window, judge_context, request

    def _format_notes(self) -> str:
        if self.cause is None:
            return self._facts
        return f'The likeliest cause so far is step {self.cause.step}: "{self.cause.quote}"\n{self._facts}'

    def _reduce_context(self, context_limit: int | None, sent_bytes: int) -> None:
        """Reduce the context to `context_limit` if that is smaller, or else halve the window."""
        if context_limit and context_limit < self._context_tokens:
            self._context_tokens = context_limit
        else:
            halved_tokens = min(sent_bytes, self._available_bytes) // 2 // _TRACE_BYTES_PER_TOKEN
            self._context_tokens = int((self._fixed_tokens + halved_tokens) / (1 - _OUTPUT_TOKEN_FRACTION))


@dataclass
class VotingResult:
    confirmed: list[Finding] = field(default_factory=list)
    outvoted: list[Finding] = field(default_factory=list)
    error: CompletionError | None = None
    """Set if missing votes could have changed a decision."""


def vote_on_findings(
    reviewer: TraceReviewer, modes: Collection[Mode], vote_count: int, possible_findings: Sequence[Finding]
) -> VotingResult:
    """Decide each of `modes` that a window's review or one of the rules' `possible_findings` suspects.

    The review is the first of `vote_count` votes, and each other one is a question about that mode alone.
    Voting stops once the majority is certain.
    """
    result = VotingResult()
    modes_by_id = {mode.id: mode for mode in modes} if vote_count > 1 else {}
    for reviewed in reviewer.reviewed_windows:
        window, response = reviewed.window, reviewed.response
        later_findings = [
            finding
            for finding in possible_findings
            if not window.is_last and (finding.step is None or finding.step > window.last_step_number)
        ]
        suspected_modes = response.suspected_modes.union(
            finding.mode for finding in possible_findings if finding not in later_findings
        ) - {finding.mode for finding in response.unverified}
        suspected_modes |= {finding.mode for finding in response.verified}
        possible_findings = later_findings
        result.confirmed += [finding for finding in response.verified if finding.mode not in modes_by_id]
        for mode_id in sorted(suspected_modes & modes_by_id.keys()):
            _vote_on_mode(reviewer, reviewed, modes_by_id[mode_id], vote_count, result)
    return result


def _vote_on_mode(
    reviewer: TraceReviewer, reviewed: ReviewedWindow, mode: Mode, vote_count: int, result: VotingResult
) -> None:
    """Add to `result` the findings of `mode` in `reviewed`, or an error if the votes do not decide."""
    findings = [finding for finding in reviewed.response.verified if finding.mode == mode.id]
    votes: list[bool | None] = [bool(findings), *[None] * (vote_count - 1)]
    is_review_unsure = not findings and mode.id in reviewed.response.suspected_modes
    error = None
    for vote_number in range(2, vote_count + 1):
        if _decide_votes(votes) is not None:
            break
        try:
            response = reviewer.request_vote(reviewed, mode, vote_number)
        except CompletionError as vote_error:
            error = vote_error
        else:
            votes[vote_number - 1] = _get_vote(response, mode.id)
            findings = findings or [finding for finding in response.verified if finding.mode == mode.id]
    count = VoteCount(agreed=votes.count(True), cast=vote_count - votes.count(None) - is_review_unsure)
    findings = [finding.model_copy(update={"votes": count}) for finding in findings]
    decision = _decide_votes(votes)
    if decision:
        result.confirmed += findings
    elif decision is False:
        result.outvoted += findings
    else:
        result.error = error or CompletionError(
            "The vote on a finding is undecided: some votes quote text that is not in the trace.",
            "Use a stronger model.",
        )


def _decide_votes(votes: Sequence[bool | None]) -> bool | None:
    """Return the decision of `votes`, or None if the missing ones could change it."""
    worst_case = _is_confirmed([vote is True for vote in votes])
    return worst_case if worst_case == _is_confirmed([vote is not False for vote in votes]) else None


def _is_confirmed(votes: Sequence[bool]) -> bool:
    """Return the majority of `votes`. The first separate question breaks a tie."""
    return votes[1] if 2 * sum(votes) == len(votes) else 2 * sum(votes) > len(votes)


def _get_vote(response: VerifiedResponse, mode: str) -> bool | None:
    """Return whether `response` confirms `mode`, or None (abstention) if its quote is unverified."""
    if any(finding.mode == mode for finding in response.verified):
        return True
    return None if any(finding.mode == mode for finding in response.unverified) else False
