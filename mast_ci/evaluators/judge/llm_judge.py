"""The LLM judge. It fails closed: a mode that it could not review or verify is not assessed."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.judge import JudgeSettings
from mast_ci.evaluators.judge.prompt import JudgeContext, JudgeResult, build_system_prompt
from mast_ci.evaluators.judge.response import build_response_schema, parse_judge_response
from mast_ci.evaluators.judge.review import TraceReviewer, vote_on_findings
from mast_ci.evaluators.outcome import build_run, decide_outcome
from mast_ci.evaluators.protocol import EvaluatedAttempt, EvaluationContext
from mast_ci.files import compute_fingerprint
from mast_ci.llm.client import LLMClient, RequestRouting
from mast_ci.llm.request import CompletionError, CompletionRequest
from mast_ci.results.findings import Assessment, Finding, JudgeReview, JudgeUsage
from mast_ci.results.runs import Attempt, Run
from mast_ci.taxonomy import MODES
from mast_ci.traces.model import Trace
from mast_ci.traces.redaction.redactor import Redactor

METHOD_VERSION = 2
"""Increment when a change to transcripts, windows, quote verification or voting can change findings."""


class LLMJudge:
    """Classifies traces with a model. Findings of `confirm_modes` need a separate confirmation."""

    def __init__(
        self,
        settings: JudgeSettings,
        *,
        api_key: str | None,
        cache_dir: Path,
        confirm_modes: Collection[str],
        redactor: Redactor,
        routing: RequestRouting | None = None,
    ) -> None:
        self._settings = settings
        self._confirm_modes = confirm_modes
        self._routing = routing or RequestRouting()
        self._modes = {mode.id: mode for mode in (*MODES.values(), *settings.custom_modes)}
        self.client = LLMClient(
            settings, api_key=api_key, cache_dir=cache_dir, redactor=redactor, routing=self._routing
        )
        self._request_template = CompletionRequest(
            system_prompt=self.client.redact_text(build_system_prompt(settings, confirm_modes)),
            user_prompt="",
            schema=build_response_schema(self._modes),
            parse_response=partial(parse_judge_response, modes=self._modes),
        )
        self._compact_system_prompt = self.client.redact_text(
            build_system_prompt(settings, confirm_modes, is_compact=True)
        )

    @property
    def model(self) -> str | None:
        return self._settings.model

    @property
    def fallback_count(self) -> int:
        """The number of runs in scope for which `judge_attempt` returned None."""
        return 0

    @property
    def fingerprint(self) -> str:
        """A fingerprint that is equal for two judges whose findings are comparable."""
        settings = self._settings
        method = [METHOD_VERSION, self.model, settings.scope, settings.votes, settings.context_tokens]
        voted_modes = sorted(self._confirm_modes) if settings.votes > 1 else []
        return compute_fingerprint(
            [*method, voted_modes, self._request_template.system_prompt, self._request_template.schema]
        )

    @property
    def usage(self) -> JudgeUsage:
        return self.client.usage

    @property
    def notes(self) -> list[str]:
        """Messages to display after judging."""
        return self.client.notes

    def get_routing_error(self, attempt: Attempt) -> CompletionError | None:
        """Return the reason why the trace of `attempt` must not be sent to the model, if there is one."""
        return None

    def judge_attempt(self, attempt: Attempt, trace: Trace, context: JudgeContext) -> JudgeResult | None:
        """Review the `trace` of `attempt`. None means that the run keeps the rules' grade."""
        return self.judge_trace(trace, context)

    def judge_trace(self, trace: Trace, judge_context: JudgeContext) -> JudgeResult:
        """Review the redacted `trace`. Thread-safe. A provider error gives an unjudged result."""
        context_tokens = self._settings.context_tokens
        reviewer = TraceReviewer(
            self.client,
            self._request_template,
            self._compact_system_prompt,
            context_tokens,
            trace,
            self._redact_context(judge_context),
        )
        review_error = None
        try:
            reviewer.review_all_windows()
        except CompletionError as error:
            review_error = error
            if self._routing.dry_run:
                reviewer.estimate_remaining_windows()
        voted_modes = [mode for mode in self._modes.values() if mode.id in self._confirm_modes]
        voting = vote_on_findings(
            reviewer, voted_modes, self._settings.votes, judge_context.possible_findings
        )
        cause = None if review_error else reviewer.cause
        review_error = review_error or voting.error
        findings = _deduplicate_findings(voting.confirmed)
        unverified = _deduplicate_findings(
            finding for window in reviewer.reviewed_windows for finding in window.response.unverified
        )
        unassessed_modes = set(self._modes) if review_error else {finding.mode for finding in unverified}
        unassessed_modes -= {finding.mode for finding in findings}
        return JudgeResult(
            Assessment(
                assessed=[mode for mode in self._modes if mode not in unassessed_modes], findings=findings
            ),
            cause,
            JudgeReview(
                status="unjudged" if review_error else "read",
                problem=str(review_error) if review_error else None,
                hint=review_error.hint if review_error else None,
                coverage=reviewer.coverage,
                windows=len(reviewer.reviewed_windows),
                unproven=unverified,
                outvoted=_deduplicate_findings(voting.outvoted),
            ),
        )

    def stop(self) -> None:
        """Cancel all requests. Reviews in progress return unjudged."""
        self.client.stop()

    def close(self) -> None:
        """Close the client, which writes the batch file if one was requested."""
        self.client.close()

    def _redact_context(self, judge_context: JudgeContext) -> JudgeContext:
        redact = self.client.redact_text
        return replace(
            judge_context,
            expected=[redact(text) for text in judge_context.expected],
            problem=judge_context.problem and redact(judge_context.problem),
            workspace_diff=judge_context.workspace_diff and redact(judge_context.workspace_diff),
        )


class JudgeEvaluator:
    """Classifies an attempt with the LLM judge. It adds findings, and never changes the outcome."""

    def __init__(self, judge: LLMJudge, settings: JudgeSettings) -> None:
        self._judge = judge
        self._scope = settings.scope

    def applies_to(self, evaluated: EvaluatedAttempt, criteria: GradingCriteria) -> bool:
        outcome, _ = decide_outcome(evaluated)
        is_out_of_scope = outcome == "error" or (outcome == "passed" and self._scope == "failures")
        return bool(evaluated.attempt.trace) and not is_out_of_scope

    def evaluate(self, evaluated: EvaluatedAttempt, context: EvaluationContext) -> EvaluatedAttempt:
        if context.trace is None:
            hint = "Run the trial again."
            review = JudgeReview(status="unjudged", problem=f"The stored trace is corrupt. {hint}", hint=hint)
            return evaluated.model_copy(update={"judge_review": review})
        run = build_run(evaluated)
        if not self._needs_review(run, context.trace):
            return evaluated
        expected = [context.redactor.redact_text(line) for line in context.criteria.descriptions]
        judge_context = JudgeContext(run.outcome, expected, run.problem, context.workspace_diff, run.possible)
        if not (result := self._judge.judge_attempt(evaluated.attempt, context.trace, judge_context)):
            return evaluated
        return evaluated.model_copy(
            update={"judge": result.assessment, "root_cause": result.cause, "judge_review": result.review}
        )

    def _needs_review(self, run: Run, trace: Trace) -> bool:
        """Return whether to review `run`. A false claim can pass, so a suspicious pass is reviewed too."""
        is_suspicious = bool(run.possible) or any(step.failed for step in trace.steps)
        return run.outcome != "passed" or self._scope == "all" or is_suspicious


def _deduplicate_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Return the first of `findings` for each mode and step, in step order."""
    findings_by_key: dict[tuple[str, int | None], Finding] = {}
    for finding in findings:
        findings_by_key.setdefault((finding.mode, finding.step), finding)
    return sorted(
        findings_by_key.values(), key=lambda finding: (finding.step is None, finding.step, finding.mode)
    )
