"""Runs one trial, or restores it from the journal, and submits it for grading."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from mast_ci.agents.runner import TrialRunner
from mast_ci.agents.trial import TrialResult, TrialSpec
from mast_ci.config.agent import Variant
from mast_ci.config.suite import LoadedScenario, Suite
from mast_ci.errors import MastError
from mast_ci.evaluators.grader import RunCallback
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.evaluators.protocol import EvaluatedAttempt
from mast_ci.evaluators.rubric import get_pending_criteria
from mast_ci.files import compute_fingerprint
from mast_ci.pipeline.agent_endpoint import share_agent_endpoint
from mast_ci.pipeline.concurrency import TrialThrottle
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.journal import AttemptJournal
from mast_ci.pipeline.outages import OutageBreaker
from mast_ci.pipeline.prompt_diffs import store_prompt_snapshots
from mast_ci.pipeline.recordings import RecordingStore
from mast_ci.pipeline.reuse import ReuseStore
from mast_ci.pipeline.simulated_user import run_trial_with_user
from mast_ci.pipeline.tool_policies import ToolPolicyBuilder
from mast_ci.pipeline.workspace_diffs import store_workspace_diff
from mast_ci.proxy.reuse import ReuseBaseline
from mast_ci.results.problems import TrialProblem
from mast_ci.results.runs import Attempt, RecordedGrade, Run
from mast_ci.results.trials import PromptMutation, ResponseSource
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.redaction.scope import use_redactor

RETRY_DELAYS = (0.5, 2.0)
"""Seconds before each retry of a transient error."""
_SKIPPED_TRIAL_NOTE = "It was not started, since all recent trials ended in a transient error."
_STALE_RECORDING_NOTE = "Its recording was missing or no longer matched, so it ran live."
_STALE_HISTORY_NOTE = (
    "The provider's stored history had values from the baseline's run, so it ran again live."
)
_REJECTED_REUSE_NOTE = "The provider rejected a request that followed reused responses, so it ran again live."


@dataclass(frozen=True)
class ResolvedTrial:
    """A trial request with its scenario and variant looked up."""

    loaded_scenario: LoadedScenario
    variant: Variant | None
    number: int
    is_extra: bool = False
    response_source: ResponseSource = "live"
    live_reason: str | None = None
    """The note that explains why a trial is repeated without recorded responses."""
    mutation: PromptMutation | None = None

    @property
    def key(self) -> ScenarioKey:
        return self.loaded_scenario.scenario.id, self.variant.name if self.variant else None

    @property
    def name(self) -> str:
        return format_trial_name(self.key, self.number)


def format_trial_name(key: ScenarioKey, number: int) -> str:
    """Return the name of a trial's trace and recording, such as `refund@small.2`."""
    scenario_id, variant = key
    return f"{scenario_id}@{variant}.{number}" if variant is not None else f"{scenario_id}.{number}"


@dataclass(frozen=True)
class CheckoutTarget:
    """An agent other than the candidate: the base commit, the candidate with reverted hunks, or a mutant."""

    name: str
    """Also the subdirectory of the output directory that stores the traces."""
    identity: object
    """Identifies the code. `--resume` keeps this target's runs only while it is unchanged."""
    variants: Mapping[str | None, Variant | None]
    """The variant to run for each of the candidate's variant names."""
    redactor: Redactor
    scenarios: Mapping[str, LoadedScenario] = field(default_factory=dict)
    """This target's own version of each scenario, by the candidate's id. Others run as the candidate's."""


@dataclass(frozen=True)
class GradedTrialRunner:
    """Runs trials of `target`, or of the candidate if it is None, with retries, recording and journaling."""

    suite: Suite
    job: JobContext
    runner: TrialRunner
    journal: AttemptJournal
    recordings: RecordingStore
    throttle: TrialThrottle
    tool_policies: ToolPolicyBuilder
    record: bool = False
    replay: bool = False
    target: CheckoutTarget | None = None
    reuse: ReuseStore | None = None
    outages: OutageBreaker = field(default_factory=OutageBreaker)

    def is_finished(self, trial: ResolvedTrial) -> bool:
        """Return whether the journal of an earlier job contains `trial`."""
        return self.journal.get_attempt(self._compute_journal_key(trial)) is not None

    def run_trial(self, trial: ResolvedTrial) -> Future[Run]:
        """Run `trial` until the agent exits, and return the future of its graded run. Raises JobCancelled."""
        key, on_graded = (
            self._compute_journal_key(trial),
            partial(self.job.progress.report_run, side=self.target.name if self.target else ""),
        )
        if journaled := self.journal.get_attempt(key):
            return self._submit_for_grading(trial, journaled, on_graded)
        result, evaluated = self._run_with_retries(trial)
        if reason := self._get_live_rerun_reason(result, evaluated.attempt):
            result, evaluated = self._run_with_retries(
                replace(trial, response_source="live", live_reason=reason)
            )
        if not self.record or trial.is_extra or evaluated.attempt.recorded:
            self.journal.add_attempt(key, evaluated)
            return self._submit_for_grading(trial, evaluated, on_graded)

        def save_recording(run: Run) -> Run:
            if note := self.recordings.save_recording(trial.name, trial.loaded_scenario, run, result):
                run = run.model_copy(update={"notes": [*run.notes, note]})
            # A run whose rubric went unjudged has no recording, so --resume must run it again.
            if run.outcome != "error":
                self.journal.add_attempt(key, evaluated)
            on_graded(run)
            return run

        return self._submit_for_grading(trial, evaluated, save_recording)

    def _get_live_rerun_reason(self, result: TrialResult, attempt: Attempt) -> str | None:
        if self.record and attempt.recorded and attempt.ending == "untried":
            return _STALE_RECORDING_NOTE
        if any(call.has_stale_history for call in result.capture.model_calls):
            return _STALE_HISTORY_NOTE
        # A reused response may reference state that the provider has deleted, such as a stored response.
        is_rejected = any(call.status in (400, 404) for call in result.capture.model_calls)
        return _REJECTED_REUSE_NOTE if attempt.reused_calls and is_rejected else None

    def _submit_for_grading(
        self, trial: ResolvedTrial, evaluated: EvaluatedAttempt, on_graded: RunCallback
    ) -> Future[Run]:
        return self.job.grader.grade_attempt(
            evaluated, self._get_own_scenario(trial).criteria, self.job.output_directory, on_graded
        )

    def _get_own_scenario(self, trial: ResolvedTrial) -> LoadedScenario:
        loaded = trial.loaded_scenario
        return self.target.scenarios.get(loaded.scenario.id, loaded) if self.target else loaded

    def _run_with_retries(self, trial: ResolvedTrial) -> tuple[TrialResult, EvaluatedAttempt]:
        retries: list[str] = []
        delays = iter(RETRY_DELAYS)
        agent_key = self.target.name if self.target else None, trial.key[1]
        if blocking_problem := self.outages.get_blocking_problem(agent_key):
            return self._skip_trial(trial, blocking_problem)
        while True:
            result, evaluated = self._run_and_assess(trial, retries)
            problem = (
                result.capture.outage
                if evaluated.failed_due_to_outage
                else result.problem or result.check_problem
            )
            problem = problem if problem and problem.is_transient else None
            if (
                not problem
                or not self.outages.allows_retry(agent_key)
                or (delay := next(delays, None)) is None
            ):
                self.outages.record_trial(agent_key, trial.key[0], problem)
                return result, evaluated
            retries.append(problem.message)
            self.job.cancel_event.wait(delay)

    def _skip_trial(
        self, trial: ResolvedTrial, problem: TrialProblem
    ) -> tuple[TrialResult, EvaluatedAttempt]:
        result = TrialResult(problem)
        attempt = result.build_attempt(TrialSpec(trial.loaded_scenario.scenario, trial.variant, trial.number))
        attempt = attempt.model_copy(update={"extra": trial.is_extra, "notes": [_SKIPPED_TRIAL_NOTE]})
        grader = OfflineGrader(
            self.job.output_directory, self.target.redactor if self.target else self.job.redactor
        )
        return result, grader.evaluate_attempt(attempt, None, trial.loaded_scenario.criteria)[0]

    def _run_throttled(self, spec: TrialSpec) -> TrialResult:
        with self.throttle.acquire_slot() as start_time:
            result = run_trial_with_user(self.runner, spec, self.job)
            # Injected, replayed and reused responses say nothing about the provider's load.
            calls = [call for call in result.capture.exchanges if not (call.fault_kind or spec.recording)]
            is_rate_limited = any(call.status == 429 for call in calls) or bool(
                result.problem and result.problem.is_rate_limit
            )
            retry_time = max((call.retry_time for call in calls if not call.auth_error), default=0)
            self.throttle.record_attempt(start_time, is_rate_limited, retry_time)
        return result

    def _run_and_assess(
        self, trial: ResolvedTrial, retries: list[str]
    ) -> tuple[TrialResult, EvaluatedAttempt]:
        criteria, target = self._get_own_scenario(trial).criteria, self.target
        scenario_id, variant = trial.key
        trial = self._apply_tool_policy(trial, self._get_own_scenario(trial))
        if not target:
            result, attempt = self._run_attempt(trial, retries)
            evaluated = self.job.offline_grader.evaluate_and_store(
                attempt, result.trace, criteria, trial.name
            )
            if (
                attempt.recorded
                and attempt.ending == "finished"
                and get_pending_criteria(evaluated, criteria)
            ):
                evaluated.rubric_scores = self.recordings.load_recording(trial.name).rubric
            return result, evaluated
        result, attempt = self._run_attempt(replace(trial, variant=target.variants[variant]), retries)
        attempt = attempt.model_copy(update={"scenario": scenario_id, "variant": variant})
        grader = OfflineGrader(self.job.output_directory / target.name, target.redactor)
        evaluated = grader.evaluate_and_store(attempt, result.trace, criteria, trial.name)
        evaluated.attempt = evaluated.attempt.model_copy(
            update={"trace": evaluated.attempt.trace and f"{target.name}/{evaluated.attempt.trace}"}
        )
        return result, evaluated

    def _apply_tool_policy(self, trial: ResolvedTrial, own: LoadedScenario) -> ResolvedTrial:
        """Return `trial` with `own`, this side's version of its scenario, under the job's tool policy."""
        policy = self.tool_policies.build_policy(own.scenario, trial.key[0], is_candidate=not self.target)
        return replace(trial, loaded_scenario=replace(own, scenario=own.scenario.with_tool_policy(policy)))

    def _run_attempt(self, trial: ResolvedTrial, retries: list[str]) -> tuple[TrialResult, Attempt]:
        loaded, recorded_grade = trial.loaded_scenario, None
        reuse = None if trial.is_extra else self.reuse
        spec = TrialSpec(loaded.scenario, trial.variant, trial.number)
        try:
            recording = (
                self.recordings.load_recording(trial.name) if trial.response_source == "replay" else None
            )
        except MastError as error:
            result = TrialResult(TrialProblem.from_error(error))
            recorded_grade = RecordedGrade(outcome="error")
        else:
            expect = loaded.fault_expectations.expect if loaded.fault_expectations else None
            spec = TrialSpec(
                loaded.scenario, trial.variant, trial.number, self.suite.config.seed, expect, recording
            )
            if reuse:
                is_reused = trial.response_source == "reuse"
                reusable = reuse.load_recording(trial.key, trial.number) if is_reused else ReuseBaseline()
                spec = replace(spec, reusable=reusable)
            with use_redactor(self.target.redactor if self.target else self.job.redactor):
                result = self._run_throttled(replace(spec, fixture=loaded.fixture, mutation=trial.mutation))
            recorded_grade = self.recordings.get_recorded_grade(recording, loaded) if recording else None
        attempt = result.build_attempt(spec)
        if (auto_judge := self.job.grader.auto_judge) and not (self.target or recorded_grade):
            share_agent_endpoint(auto_judge, attempt, result.capture.model_calls)
        redactor = self.target.redactor if self.target else self.job.redactor
        attempt = attempt.model_copy(
            update={
                "extra": trial.is_extra,
                "retries": retries,
                "recorded": recorded_grade,
                "notes": [*attempt.notes, *filter(None, [trial.live_reason])],
                "workspace_diff": store_workspace_diff(
                    result.workspace_changes, redactor, self.job.output_directory
                ),
                "briefing": store_prompt_snapshots(
                    result.capture.model_calls, redactor, self.job.output_directory
                ),
            }
        )
        return result, reuse.save_recording(trial.name, attempt, result) if reuse else attempt

    def _compute_journal_key(self, trial: ResolvedTrial) -> str:
        """Return a fingerprint of all inputs of `trial`, so that `--resume` keeps it only if none changed."""
        config = self.suite.config
        agent = config.agent.model_dump(mode="json", exclude={"jobs"})
        agent |= config.model_dump(mode="json", include={"services", "mcp"})
        variant = trial.variant and trial.variant.model_dump(mode="json")
        scenario = [trial.loaded_scenario.fingerprint, trial.loaded_scenario.scenario.timeout, config.seed]
        response_inputs: list[object] = [
            self.record,
            self.replay,
            self.replay and self.recordings.compute_digest(trial.name),
        ]
        if self.reuse and not trial.is_extra:
            response_inputs += [self.reuse.source_ids, trial.live_reason]
        rules_version = self.job.grader.rules_version
        code_identity = [self.target.name, self.target.identity] if self.target else self.job.commit
        return compute_fingerprint(
            [
                trial.name,
                trial.is_extra,
                scenario,
                agent,
                variant,
                response_inputs,
                code_identity,
                rules_version,
            ]
        )
