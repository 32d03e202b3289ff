"""Executes trial requests with real agents, on a thread pool."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from mast_ci.agents.process import JobCancelled
from mast_ci.config.suite import Suite
from mast_ci.pipeline.control_session import ControlSession, index_variants
from mast_ci.pipeline.divergence import DivergenceClassifier
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.trial_runner import GradedTrialRunner, ResolvedTrial
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.runs import Run
from mast_ci.results.trials import TrialRequest, TrialTarget
from mast_ci.stats.sequential_test import ScenarioKey

_LIVE_RERUN_NOTE = "It failed on the baseline's reused responses, as the baseline did, so it was rerun live."


class ThreadedTrialExecutor:
    """The `TrialExecutor` of `mast-ci run`. It runs up to `concurrency` trials at a time."""

    def __init__(
        self,
        suite: Suite,
        job: JobContext,
        candidate_runner: GradedTrialRunner,
        control: ControlSession,
        divergence_classifier: DivergenceClassifier,
    ) -> None:
        self._divergence_classifier = divergence_classifier
        self._job = job
        self._control = control
        self._scenarios = {loaded.scenario.id: loaded for loaded in suite.scenarios}
        self._variants = index_variants(suite.config.variants)
        self._runners: dict[TrialTarget, GradedTrialRunner] = {"candidate": candidate_runner}
        self._requested_trials: set[tuple[TrialTarget, ScenarioKey, int]] = set()
        self.concurrency = candidate_runner.throttle.max_concurrency
        self.resumed_count = 0
        """The number of runs that `--resume` took from the journal."""

    @property
    def requested_count(self) -> int:
        """The number of distinct trials requested so far."""
        return len(self._requested_trials)

    def register_target(self, target: TrialTarget, runner: GradedTrialRunner) -> None:
        """Use `runner` for all later requests of `target`."""
        self._runners[target] = runner

    def prepare_control(self) -> ControlInfo:
        info = self._control.prepare_agent(self._runners["candidate"])
        if self._control.trial_runner:
            self.register_target("control", self._control.trial_runner)
        self._control.check_shared_processes(self._runners["candidate"])
        return info

    def execute_trials(
        self, requests: Sequence[TrialRequest], runners: Sequence[GradedTrialRunner] = ()
    ) -> Iterator[tuple[TrialRequest, Run]]:
        """Yield each request with its run. After a cancellation, yield the finished runs and raise.

        `runners` has one runner for each request, and defaults to those registered for their targets.
        """
        runners = runners or [self._runners[request.target] for request in requests]
        trials = [self._resolve_request(request) for request in requests]
        self._requested_trials.update((request.target, request.key, request.number) for request in requests)
        self.resumed_count += sum(map(GradedTrialRunner.is_finished, runners, trials, strict=True))
        with ThreadPoolExecutor(self.concurrency) as pool:
            futures = list(pool.map(self._run_trial, runners, trials))
        runs = [(request, run.result()) for request, run in zip(requests, futures, strict=True) if run]
        for request, run in runs:
            yield (
                request,
                self._divergence_classifier.classify_run(run) if request.target == "control" else run,
            )
        if any(request.target == "control" for request in requests):
            self._control.check_shared_processes(self._runners["candidate"])
        if self._job.cancel_event.is_set():
            raise JobCancelled

    def _resolve_request(self, request: TrialRequest) -> ResolvedTrial:
        scenario_id, variant = request.key
        is_rerun = (request.target, request.key, request.number) in self._requested_trials
        return ResolvedTrial(
            self._scenarios[scenario_id],
            self._variants[variant],
            request.number,
            request.is_extra,
            request.response_source,
            _LIVE_RERUN_NOTE if is_rerun else None,
            mutation=request.mutation,
        )

    def _run_trial(self, runner: GradedTrialRunner, trial: ResolvedTrial) -> Future[Run] | None:
        """Return None if `trial` was cancelled. Any other exception cancels the whole job."""
        try:
            return runner.run_trial(trial)
        except JobCancelled:
            return None
        except BaseException:
            self._job.request_cancellation()
            raise
