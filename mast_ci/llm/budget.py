"""Track the judge's usage, and enforce `judge.budget`."""

import threading

from mast_ci.config.judge import JudgeBudgetSettings
from mast_ci.llm.request import CompletionError
from mast_ci.providers.usage import TokenUsage
from mast_ci.results.findings import JudgeUsage

ESTIMATED_OUTPUT_TOKENS = 500


class RequestBudget:
    """Reserves each request's estimated usage before it is sent, so concurrent requests cannot exceed
    `limits`.
    """

    def __init__(self, limits: JudgeBudgetSettings) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._reserved_requests = 0
        self._reserved_tokens = 0
        self._usage = JudgeUsage()

    @property
    def usage(self) -> JudgeUsage:
        with self._lock:
            return self._usage.model_copy()

    def reserve_request(self, estimated_tokens: int) -> None:
        with self._lock:
            requests = self._reserved_requests + 1
            tokens = self._reserved_tokens + estimated_tokens + ESTIMATED_OUTPUT_TOKENS
            for unit, total, limit in (
                ("requests", requests, self._limits.requests),
                ("tokens", tokens, self._limits.tokens),
            ):
                if limit is not None and total > limit:
                    raise CompletionError(
                        f"The judge's budget of {limit:,} {unit} is exhausted.",
                        f"Increase judge.budget.{unit}, or run again: completed responses are cached.",
                    )
            self._reserved_requests, self._reserved_tokens = requests, tokens

    def finalize_reservation(
        self, estimated_tokens: int, tokens: TokenUsage, usd: float | None, is_estimate: bool = False
    ) -> None:
        """Replace a reservation of `estimated_tokens` with the used `tokens`."""
        with self._lock:
            self._reserved_tokens += tokens.total - estimated_tokens - ESTIMATED_OUTPUT_TOKENS
        self.record_usage(tokens, usd, is_estimate)

    def record_usage(self, tokens: TokenUsage, usd: float | None, is_estimate: bool = False) -> None:
        """Add one request. `usd` is the list price of `tokens`, or None if it is unknown."""
        usage = JudgeUsage(
            requests=1,
            input_tokens=tokens.total_input,
            cached_input_tokens=tokens.cached,
            output_tokens=tokens.output,
            estimated_requests=int(is_estimate),
            usd=usd,
        )
        with self._lock:
            self._usage += usage

    def record_cache_hit(self) -> None:
        with self._lock:
            self._usage.cached += 1
