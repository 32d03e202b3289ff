"""Apply the model evaluators to redacted attempts in a thread pool, and build their runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.judge import JudgeSettings
from mast_ci.errors import MastError
from mast_ci.evaluators.judge.auto_judge import AutoJudge
from mast_ci.evaluators.judge.llm_judge import JudgeEvaluator, LLMJudge
from mast_ci.evaluators.outcome import build_run
from mast_ci.evaluators.protocol import EvaluatedAttempt, EvaluationContext, Evaluator, run_evaluators
from mast_ci.evaluators.rubric import (
    RubricEvaluator,
    RubricJudge,
)
from mast_ci.evaluators.rules import RULES_VERSION
from mast_ci.files import MIB, compute_fingerprint, read_bytes
from mast_ci.llm.client import LLMClient
from mast_ci.results.job_results import JudgeInfo
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_file
from mast_ci.traces.model import Trace
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.serialization import deserialize_trace

type RunCallback = Callable[[Run], Run | None]


class Grader:
    """Completes the attempts that `OfflineGrader` has evaluated. `model` is the LLM judge, if any."""

    def __init__(self, settings: JudgeSettings, model: LLMJudge | None, redactor: Redactor) -> None:
        self.settings = settings
        self.redactor = redactor
        self._llm_judge = model
        self._rubric_evaluator = RubricEvaluator(RubricJudge(model.client, settings) if model else None)
        # The rubric determines the outcome, which is part of the judge's prompt.
        self._evaluators: list[Evaluator] = [self._rubric_evaluator]
        if model:
            self._evaluators.append(JudgeEvaluator(model, settings))
        self._executor = ThreadPoolExecutor(settings.concurrency)

    @property
    def model_fingerprint(self) -> str | None:
        return self._llm_judge.fingerprint if self._llm_judge and self._llm_judge.model else None

    @property
    def rules_version(self) -> int | str:
        """`RULES_VERSION`, with a fingerprint of `judge.admissions` if that is set."""
        admissions = sorted(set(self.settings.admissions))
        return f"{RULES_VERSION}+{compute_fingerprint(admissions)}" if admissions else RULES_VERSION

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint([self.rules_version, self.model_fingerprint])

    @property
    def judge_info(self) -> JudgeInfo:
        if not self._llm_judge:
            return JudgeInfo(fingerprint=self.fingerprint)
        return JudgeInfo(
            fingerprint=self.fingerprint,
            model=self._llm_judge.model,
            auto=bool(self.auto_judge),
            scope=self.settings.scope or "failures",
            custom_modes=self.settings.custom_modes,
            usage=self._llm_judge.usage,
        )

    @property
    def llm_client(self) -> LLMClient | None:
        """The judge's client, for requests that are not about a trace. `auto` has none."""
        return self._llm_judge.client if self._llm_judge and not self.auto_judge else None

    @property
    def auto_judge(self) -> AutoJudge | None:
        return self._llm_judge if isinstance(self._llm_judge, AutoJudge) else None

    @property
    def fallback_count(self) -> int:
        """The number of runs that keep the rules' grade because the `auto` judge could not judge them."""
        return self._llm_judge.fallback_count if self._llm_judge else 0

    @property
    def notes(self) -> list[str]:
        return self._llm_judge.notes if self._llm_judge else []

    def grade_attempt(
        self,
        evaluated: EvaluatedAttempt,
        criteria: GradingCriteria,
        results_directory: Path,
        on_graded: RunCallback = lambda run: None,
    ) -> Future[Run]:
        """Return the future run of `evaluated`, whose trace is stored in `results_directory`.

        `on_graded` receives the run, and may return a replacement. If no model evaluator applies, it runs
        in this thread and the future is already done.
        """

        def complete_run(result: EvaluatedAttempt) -> Run:
            run = build_run(result)
            return on_graded(run) or run

        return self._submit_evaluators(self._evaluators, evaluated, criteria, results_directory, complete_run)

    def score_rubric(
        self, evaluated: EvaluatedAttempt, criteria: GradingCriteria, results_directory: Path
    ) -> Future[EvaluatedAttempt]:
        """Apply only the rubric to `evaluated`, to obtain the outcome before `grade_attempt`."""
        return self._submit_evaluators(
            [self._rubric_evaluator], evaluated, criteria, results_directory, lambda result: result
        )

    def stop(self) -> None:
        """Cancel all model requests. Pending runs complete as unjudged."""
        if self._llm_judge:
            self._llm_judge.stop()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        if self._llm_judge:
            self._llm_judge.close()

    def _submit_evaluators[T](
        self,
        evaluators: Sequence[Evaluator],
        evaluated: EvaluatedAttempt,
        criteria: GradingCriteria,
        results_directory: Path,
        finalize: Callable[[EvaluatedAttempt], T],
    ) -> Future[T]:
        """Run `evaluators` and then `finalize`, in the thread pool if any evaluator applies."""
        if not any(evaluator.applies_to(evaluated, criteria) for evaluator in evaluators):
            return _make_completed_future(finalize(evaluated))

        def evaluate_stored_trace() -> T:
            trace = _load_stored_trace(evaluated.attempt.trace, results_directory)
            routing_error = self._llm_judge.get_routing_error(evaluated.attempt) if self._llm_judge else None
            context = EvaluationContext(
                criteria,
                self.redactor,
                trace,
                workspace_diff=_load_workspace_diff(evaluated.attempt.workspace_diff, results_directory),
                routing_error=routing_error,
            )
            return finalize(run_evaluators(evaluators, evaluated, context))

        return self._executor.submit(evaluate_stored_trace)


def _load_stored_trace(relative_path: str | None, results_directory: Path) -> Trace | None:
    """Return the trace at `relative_path`, or None if it is missing or corrupt."""
    if not relative_path:
        return None
    try:
        return deserialize_trace((results_directory / relative_path).read_bytes())
    except MastError, OSError, ValueError, TypeError, KeyError:
        return None


def _load_workspace_diff(relative_path: str | None, results_directory: Path) -> str | None:
    """Return the diff at `relative_path`, or None if the run has none or it is missing."""
    with suppress(MastError):
        if file := find_stored_file(results_directory, relative_path):
            return read_bytes(file, MIB).decode(errors="replace")
    return None


def _make_completed_future[T](result: T) -> Future[T]:
    future = Future[T]()
    future.set_result(result)
    return future
