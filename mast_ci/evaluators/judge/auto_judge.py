"""The judge of `judge.model: auto`. It uses the agent's own model, and falls back to the rules."""

import threading
from collections import Counter
from dataclasses import replace
from typing import Any, override

from mast_ci.config.judge import JudgeSettings
from mast_ci.evaluators.judge.llm_judge import LLMJudge
from mast_ci.evaluators.judge.prompt import JudgeContext, JudgeResult
from mast_ci.llm.connection import AgentEndpoint
from mast_ci.llm.request import CompletionError
from mast_ci.results.runs import Attempt
from mast_ci.traces.model import Trace
from mast_ci.wording import format_count

MAX_FAILURES_WITHOUT_SUCCESS = 3
"""The number of runs that the model may fail to judge before its first success."""

_HINT = "Name a model in `judge.model`."
_NO_CALL_CAUSE = "No live model call of the agent passed through `capture: proxy`."
_OTHER_PROVIDER_CAUSE = "The scenario or variant uses a different provider from the judge's."


class AutoJudge(LLMJudge):
    """Sends no request until `observe_endpoint` supplies the endpoint of one of the candidate's runs."""

    def __init__(self, settings: JudgeSettings, **options: Any) -> None:
        super().__init__(settings, api_key=None, **options)
        self._lock = threading.Condition()
        self._endpoint: AgentEndpoint | None = None
        self._excluded_keys: set[tuple[str, str | None]] = set()
        """The scenarios and variants whose runs the provider of `_endpoint` has not seen."""
        self._fallback_causes = Counter[str]()
        self._has_judged = False
        self._failure_count = 0
        self._started_count = 0
        self._is_disabled = False
        """Whether the model is no longer used, so that the rules grade both the base and the candidate."""
        self.record_unavailable(_NO_CALL_CAUSE)

    @property
    @override
    def model(self) -> str | None:
        """The agent's model. None if it is unknown or could judge no run, as the rules then judge alone."""
        is_usable = self._has_judged or not self._fallback_causes
        return self._endpoint.model if self._endpoint and is_usable else None

    @property
    @override
    def fallback_count(self) -> int:
        return self._fallback_causes.total()

    @property
    @override
    def notes(self) -> list[str]:
        if not self._endpoint:
            return [
                f"`judge.model: auto` found no model, so the rules judged alone. {self._unavailable_cause}"
            ]
        outcome = " and stopped, so the rules judged alone" if self._is_disabled else ", so the rules did"
        causes = self._fallback_causes.most_common(3)
        if self._is_disabled:
            causes = [(cause, self.fallback_count) for cause, _ in causes[:1]]
        fallback_notes = [
            f"`judge.model: auto` could not judge {format_count(count, 'run')}{outcome}. {cause}"
            for cause, count in causes
        ]
        return [*fallback_notes, *super().notes]

    def observe_endpoint(self, attempt: Attempt, endpoint: AgentEndpoint) -> None:
        """Record that `attempt` used `endpoint`. The first endpoint becomes the judge's."""
        with self._lock:
            if not self._endpoint:
                self.client.connect_agent_endpoint(endpoint)
                self._endpoint = endpoint
            elif endpoint.origin != self._endpoint.origin:
                self._excluded_keys.add((attempt.scenario, attempt.variant))

    def record_unavailable(self, cause: str, attempt: Attempt | None = None) -> None:
        """Record the `cause` for which `attempt` supplies no endpoint."""
        with self._lock:
            self._unavailable_cause = cause
            if attempt:
                self._excluded_keys.add((attempt.scenario, attempt.variant))

    def disable_if_failing(self) -> None:
        """Stop using a model that has only failed. Call it before the base is graded."""
        with self._lock:
            self._is_disabled |= bool(self._failure_count) and not self._has_judged

    @override
    def get_routing_error(self, attempt: Attempt) -> CompletionError | None:
        if not self._endpoint:
            return CompletionError(self._unavailable_cause, _HINT)
        is_excluded = (attempt.scenario, attempt.variant) in self._excluded_keys
        return CompletionError(_OTHER_PROVIDER_CAUSE, _HINT) if is_excluded else None

    @override
    def judge_attempt(self, attempt: Attempt, trace: Trace, context: JudgeContext) -> JudgeResult | None:
        if self._is_disabled:
            return None
        if error := self.get_routing_error(attempt):
            if self._endpoint:
                self._record_fallback(error.cause)
            return None
        if not self._wait_for_admission():
            return None
        is_judged = False
        try:
            result = self.judge_trace(trace, context)
            is_judged = result.review.status != "unjudged"
        finally:
            self._record_result(is_judged)
        if not is_judged:
            # The hint refers to settings that `auto` does not use.
            self._record_fallback((result.review.problem or "").removesuffix(result.review.hint or ""))
            return None
        # A mode with an unverified quote keeps the rules' grade, and must not leave a limit undecided.
        return replace(result, review=result.review.model_copy(update={"unproven": []}))

    def _wait_for_admission(self) -> bool:
        """Return whether a review may start.

        Before the first success, only `MAX_FAILURES_WITHOUT_SUCCESS` reviews start. No review can therefore
        succeed after the model is disabled.
        """
        with self._lock:
            self._lock.wait_for(
                lambda: (
                    self._has_judged
                    or self._is_disabled
                    or self._started_count < MAX_FAILURES_WITHOUT_SUCCESS
                )
            )
            self._started_count += 1
            return not self._is_disabled

    def _record_result(self, is_judged: bool) -> None:
        with self._lock:
            self._has_judged |= is_judged
            self._failure_count += not is_judged
            if self._failure_count >= MAX_FAILURES_WITHOUT_SUCCESS:
                self.disable_if_failing()
            self._lock.notify_all()

    def _record_fallback(self, cause: str) -> None:
        with self._lock:
            self._fallback_causes[f"{cause.strip()} {_HINT}"] += 1
