"""Runs a suite: prepares the job, drives the trial loop, then adds blame and the forecast."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mast_ci.agents.environment import build_agent_environment
from mast_ci.agents.process import JobCancelled
from mast_ci.agents.process_scope import kill_marked_processes, supervise_job
from mast_ci.agents.runner import TrialRunner
from mast_ci.config.loader import CONFIG_NAMES
from mast_ci.config.suite import LoadedScenario, Suite
from mast_ci.control.base_agent import EnvironmentModifiedError
from mast_ci.control.preflight import run_control_preflight
from mast_ci.files import compute_fingerprint
from mast_ci.gate.forecast import compute_forecast
from mast_ci.pipeline.baselines import GradedScenario
from mast_ci.pipeline.blame import BlameRunner
from mast_ci.pipeline.concurrency import TrialThrottle, resolve_concurrency
from mast_ci.pipeline.control_session import ControlSession, describe_variants, index_variants
from mast_ci.pipeline.divergence import DivergenceClassifier
from mast_ci.pipeline.executor import ThreadedTrialExecutor
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.job_budget import JobBudgetTracker
from mast_ci.pipeline.journal import AttemptJournal, WorkingTree
from mast_ci.pipeline.loop import TrialExecutor, run_trial_loop
from mast_ci.pipeline.output_directory import clear_previous_results
from mast_ci.pipeline.recordings import RecordingStore, build_placeholder_environment
from mast_ci.pipeline.reuse import ReuseStore
from mast_ci.pipeline.reuse_probe import ReuseProbeExecutor, may_have_code_changes
from mast_ci.pipeline.shards import ShardSelector
from mast_ci.pipeline.tool_policies import ToolPolicyBuilder
from mast_ci.pipeline.trial_runner import GradedTrialRunner, format_trial_name
from mast_ci.pipeline.unloaded_scenarios import find_unloaded_scenarios
from mast_ci.proxy.recording import RECORDINGS_DIRECTORY
from mast_ci.results.baselines import Baseline
from mast_ci.results.forecast import Forecast
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import ResponseSource, ScheduleState, TrialRequest
from mast_ci.wording import format_count, format_fraction, join_with_and


@dataclass(frozen=True)
class RunOptions:
    environment: Mapping[str, str]
    shard: ShardSelector | None = None
    resume: bool = False
    is_fork: bool = False
    record: bool = False
    replay: bool = False
    against: str | None = None
    """A git ref, `auto` or `none`."""
    has_budget_flag: bool = False
    """`--max-extra-runs` was passed. The base's value is then not compared, as its job may pass it too."""
    blame: bool = False
    """Run blame regardless of `control.blame`."""
    reuse: bool = False
    live: bool = False
    """The results will be a baseline, so `reuse` records model calls but reuses none."""

    @property
    def is_offline(self) -> bool:
        """Whether every model response comes from a recording."""
        return self.replay and not self.record


def run_suite(suite: Suite, job: JobContext, options: RunOptions) -> tuple[Results, JobContext]:
    """Run `suite`, and return its ungated results and `job` with the baseline regraded for this suite.

    Deletes earlier results from the output directory. Regrading the baseline may call the LLM judge.
    """
    start_time_ns = time.time_ns()
    budget = JobBudgetTracker(suite.config.job_budget, options.shard.count if options.shard else 1)
    job_id = compute_fingerprint(str(job.output_directory.resolve()))
    agent_runner = TrialRunner(suite.config, suite.directory, options.environment, job.cancel_event, job_id)
    if options.replay:
        agent_runner.set_default_variables(build_placeholder_environment(suite.config.agent.requires))
    scenarios = [_describe_scenario(loaded, suite, job, options) for loaded in suite.scenarios]
    results = _create_results(suite, job, scenarios, options.shard)

    clear_previous_results(job.output_directory, keep_traces=options.resume)
    journal = AttemptJournal(job.output_directory, options.resume, create_working_tree(suite, job, options))
    if journal.edited_paths:
        results.notes.append(
            f"--resume started over, since the agent has changed: {join_with_and(journal.edited_paths)}."
        )

    def regrade_baseline() -> Baseline:
        nonlocal job
        if job.grader.auto_judge:
            job.grader.auto_judge.disable_if_failing()
        results.judge = job.grader.judge_info
        job = job.with_regraded_baseline(scenarios, results.unselected)
        return job.baseline

    # The first pass determines the model of `judge.model: auto`.
    deferred_regrade = regrade_baseline if job.grader.auto_judge else None
    if not deferred_regrade:
        regrade_baseline()
    trial_runner = GradedTrialRunner(
        suite,
        job,
        agent_runner,
        journal,
        RecordingStore(suite.directory, job.grader),
        TrialThrottle(
            resolve_concurrency(suite.config.agent), suite.config.agent.jobs == "auto", job.cancel_event
        ),
        ToolPolicyBuilder(suite, job.baseline, options.environment, list_generated_directories(suite, job)),
        options.record,
        options.replay,
        reuse=_open_reuse_store(suite, job, options, results) if options.reuse else None,
    )

    with supervise_job(job_id), ExitStack() as exit_stack:
        exit_stack.callback(journal.record_final_artifacts)
        control = ControlSession(suite, job, options.environment, job_id, exit_stack)
        _resolve_control(control, suite, job, options, results)
        results.unloaded_scenarios = find_unloaded_scenarios(suite, job, control, results)
        trial_runner.tool_policies.set_base(control.base_commit, control.collect_base_tools())
        if missing_names := agent_runner.get_missing_variables():
            results.add_incomplete(*_describe_missing_variables(missing_names, suite, options))
        else:
            exit_stack.enter_context(agent_runner.open_side(job.redactor))
            classifier = DivergenceClassifier(job.baseline, results, job.output_directory, suite.directory)
            executor = ThreadedTrialExecutor(suite, job, trial_runner, control, classifier)
            if options.resume:
                kill_marked_processes(f"{job_id}-")
            first_pass = _plan_first_pass(suite, options, trial_runner.recordings, results)
            _run_trials(
                first_pass,
                executor,
                budget,
                _add_reuse_probe(executor, trial_runner, results),
                control,
                job,
                options,
                results,
                deferred_regrade,
            )
            _add_run_notes(executor, suite, job, options, results)
            has_budget = max(budget.measure_usage(results).values(), default=0) < 1
            if control.trial_runner and has_budget and not results.incomplete:
                agent_runner.stop_side_processes()
                results.blame = BlameRunner(suite, job, control, executor).blame_regressions(
                    results, options.blame
                )

    results = job.add_metadata(results)
    results.forecast = _build_forecast(suite, job, options, results, job_id, start_time_ns)
    return results, job


def _describe_scenario(
    loaded: LoadedScenario, suite: Suite, job: JobContext, options: RunOptions
) -> GradedScenario:
    config_path = suite.document.path
    target = config_path.parent if config_path.name == CONFIG_NAMES[0] else config_path
    arguments = [] if target == Path() else [job.format_path(target)]
    if options.replay:
        arguments.append("--replay")
    return job.describe_scenario(
        loaded, job.format_command("run", *arguments, "--scenario", loaded.scenario.id)
    )


def _create_results(
    suite: Suite, job: JobContext, scenarios: Sequence[GradedScenario], shard: ShardSelector | None
) -> Results:
    """Return results that describe `suite` and have no runs yet."""
    infos = [scenario.info for scenario in scenarios]
    # `must_pass` scenarios come first, since a report may list only a few.
    unselected = sorted(suite.unselected, key=lambda loaded: not loaded.scenario.must_pass)
    return Results.from_runs(
        [],
        scenarios=infos,
        variants=describe_variants(suite.config.variants),
        settings=suite.config.serialize_gate_settings(job.redactor),
        partial=bool(unselected),
        unselected=[loaded.scenario.id for loaded in unselected],
        judge=job.grader.judge_info,
        shard=shard
        and shard.to_record([suite.config.trials, [(info.id, info.fingerprint) for info in infos]]),
    )


def create_working_tree(suite: Suite, job: JobContext, options: RunOptions) -> WorkingTree:
    """Return the files and variables that `--resume` watches. Journal keys cover scenarios and settings."""
    suite_files = {suite.document.path, *(loaded.file for loaded in (*suite.scenarios, *suite.unselected))}
    relative_paths = (suite.config.policy, job.grader.settings.cache_dir, RECORDINGS_DIRECTORY)
    ignored_paths = [job.output_directory, *suite_files, *(suite.directory / path for path in relative_paths)]
    variables = job.redactor.redact_value(build_agent_environment(options.environment))
    return WorkingTree(suite.directory, ignored_paths, variables)


def list_generated_directories(suite: Suite, job: JobContext) -> list[Path]:
    return [job.output_directory, suite.directory / job.grader.settings.cache_dir, *job.baseline.directories]


def _open_reuse_store(suite: Suite, job: JobContext, options: RunOptions, results: Results) -> ReuseStore:
    """Index the baseline's recordings, and add a note to `results` if none can be reused."""
    store = ReuseStore(job.output_directory, suite.directory)
    if options.live:
        if job.baseline.results:
            results.notes.append("Nothing was reused, since these results are to be a baseline.")
    elif not job.baseline.results:
        results.notes.append(
            "Nothing was reused, since `reuse` requires earlier results as the `--baseline`."
        )
    else:
        # Rename matching infers "no variants" from a run that has none.
        placeholder = Run(scenario="", trial=1, outcome="unknown")
        store.index_baseline(job.baseline, results.model_copy(update={"runs": [placeholder]}))
        if not store.has_recordings:
            results.notes.append(
                "Nothing was reused, since the baseline has no recordings of live runs. "
                "Create it with `--reuse --live`."
            )
    return store


def _add_reuse_probe(executor: TrialExecutor, runner: GradedTrialRunner, results: Results) -> TrialExecutor:
    """Return `executor`, with one live trial under `reuse` if the code may differ from the baseline's."""
    store, directories = runner.reuse, list_generated_directories(runner.suite, runner.job)
    if (
        store
        and store.has_recordings
        and may_have_code_changes(runner.suite, store.source_commits, directories)
    ):
        return ReuseProbeExecutor(executor, store, results.notes)
    return executor


def _resolve_control(
    control: ControlSession, suite: Suite, job: JobContext, options: RunOptions, results: Results
) -> None:
    if options.against is None or options.against.lower() == "none":
        return
    if options.replay:
        results.notes.append("No control ran, since --replay executes no live runs.")
        return
    shard_count = options.shard.count if options.shard else 1
    control.resolve_base(options.against, shard_count, list_generated_directories(suite, job))
    if options.has_budget_flag and control.info and control.info.settings:
        del control.info.settings["max_extra_runs"]
    results.control = control.info
    results.notes += control.notes


def _describe_missing_variables(names: Sequence[str], suite: Suite, options: RunOptions) -> tuple[str, str]:
    """Return the cause and the hint for the required environment variables `names`."""
    hint = "Set it, and in the Action pass it through the `env` input."
    if options.is_fork:
        hint = "A fork gets no secrets: a maintainer can run it from a branch of this repository."
        if suite.config.agent.capture == "proxy":
            hint += " With committed recordings, --replay needs none."
    return f"Nothing ran, because `agent.requires` names {', '.join(names)}, which is not set.", hint


def _plan_first_pass(
    suite: Suite, options: RunOptions, recordings: RecordingStore, results: Results
) -> list[TrialRequest]:
    """Request `trials` trials of each scenario and variant. Offline, request only the recorded ones."""
    source: ResponseSource = "replay" if options.replay else "reuse" if options.reuse else "live"
    requests = [
        TrialRequest((loaded.scenario.id, variant), number, response_source=source)
        for loaded in (options.shard.select_items(suite.scenarios) if options.shard else suite.scenarios)
        for variant in index_variants(suite.config.variants)
        for number in range(1, suite.config.trials + 1)
    ]
    if not options.is_offline:
        return requests
    recorded = {r for r in requests if recordings.has_recording(format_trial_name(r.key, r.number))}
    recorded_keys = {request.key for request in recorded}
    # A scenario with no recording keeps its first trial, which then ends in an error.
    selected = [r for r in requests if r in recorded or (r.number == 1 and r.key not in recorded_keys)]
    if len(selected) < len(requests):
        results.notes.append(f"{len(recorded)} of {len(requests)} trials have a recording to replay.")
    return selected


def _run_trials(
    first_pass: Sequence[TrialRequest],
    executor: ThreadedTrialExecutor,
    budget: JobBudgetTracker,
    loop_executor: TrialExecutor,
    control: ControlSession,
    job: JobContext,
    options: RunOptions,
    results: Results,
    regrade_baseline: Callable[[], Baseline] | None,
) -> None:
    """Drive the trial loop, and mark `results` incomplete if it ends early."""
    try:
        control.detect_vacuous_checks({request.key[0] for request in first_pass})
        job.progress.set_total(len(first_pass))
        run_trial_loop(
            results,
            first_pass,
            loop_executor,
            job.policy,
            job.baseline,
            job.start_time.date(),
            schedule=None if options.is_offline else ScheduleState(concurrency=executor.concurrency),
            report_progress=job.progress.report_message,
            measure_budget=budget.measure_usage,
            regrade_baseline=regrade_baseline,
        )
    except JobCancelled:
        pass
    except EnvironmentModifiedError as error:
        results.add_incomplete(f"{error.cause.rstrip('.')}.", error.remedy)
    if unit := results.exhausted_budget:
        results.notes.append(f"The extra runs stopped at `job_budget.{unit}`.")
    for unit in budget.list_unmeasured_limits(results):
        results.notes.append(f"`job_budget.{unit}` had no effect, since no run has a known value for it.")
    if job.cancel_event.is_set():
        run_count, requested_count = len(results.runs) + len(results.control_runs), executor.requested_count
        progress = (
            f"{run_count} of {requested_count} runs"
            if run_count < requested_count
            else format_count(run_count, "run")
        )
        ci_hint = "If it timed out, raise the job's time limit or `agent.jobs`, or use shards."
        hint = ci_hint if job.run_url else "Continue it with --resume."
        results.add_incomplete(f"The job was interrupted after {progress}.", hint)


def _add_run_notes(
    executor: ThreadedTrialExecutor, suite: Suite, job: JobContext, options: RunOptions, results: Results
) -> None:
    lacks_base = suite.config.control and not (options.against or options.replay or job.cancel_event.is_set())
    # After a clean first pass, a control would not have run anyway.
    if lacks_base and any(run.outcome != "passed" or run.findings for run in results.runs):
        results.notes.append("No control ran, since no base was named. Pass one with --against.")
    if options.resume:
        fraction = format_fraction(executor.resumed_count, len(results.runs) + len(results.control_runs))
        results.notes.append(f"--resume kept {fraction} from an earlier job.")


def _build_forecast(
    suite: Suite, job: JobContext, options: RunOptions, results: Results, job_id: str, start_time_ns: int
) -> Forecast | None:
    """Forecast later pull requests, if the whole suite ran live and without a baseline."""
    has_baseline = job.baseline.results or job.baseline.is_unavailable
    if (
        has_baseline
        or options.replay
        or options.blame
        or results.partial
        or results.shard
        or results.incomplete
    ):
        return None
    directories = list_generated_directories(suite, job)
    try:
        preflight = run_control_preflight(
            suite, options.environment, directories, job.cancel_event, job_id, start_time_ns
        )
    except JobCancelled:
        return None
    if not (suite.config.control or results.control):
        preflight.status = "off"
    elif preflight.status == "needs_setup" and results.control and results.control.status == "sound":
        preflight.status = "sound"
    return compute_forecast(results, job.policy, preflight, resolve_concurrency(suite.config.agent))
