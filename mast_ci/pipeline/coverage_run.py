"""`mast-ci coverage`: runs the agent, checks that mutants are safe, and classifies its instructions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mast_ci.agents.process import JobCancelled
from mast_ci.agents.process_scope import supervise_job
from mast_ci.agents.runner import TrialRunner
from mast_ci.config.suite import Suite
from mast_ci.coverage.behavior import FAILURE, Behavior, describe_change
from mast_ci.coverage.contracts import derive_contract
from mast_ci.coverage.prompts import InstructionIndex
from mast_ci.coverage.search import (
    REFERENCE_RUNS,
    UNMUTATED,
    InstructionSearch,
    MutantTrial,
    Removal,
    SearchStoppedError,
)
from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.pipeline.concurrency import TrialThrottle, resolve_concurrency
from mast_ci.pipeline.control_session import ControlSession, index_variants
from mast_ci.pipeline.divergence import DivergenceClassifier
from mast_ci.pipeline.executor import ThreadedTrialExecutor
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.journal import AttemptJournal
from mast_ci.pipeline.mutant_trials import MutantTrialRunner, load_system_prompts
from mast_ci.pipeline.recordings import RecordingStore
from mast_ci.pipeline.suite_run import RunOptions, create_working_tree, list_generated_directories
from mast_ci.pipeline.tool_coverage import OfferedTools, compute_tool_coverage, load_run_trace
from mast_ci.pipeline.tool_policies import ToolPolicyBuilder
from mast_ci.pipeline.trial_runner import CheckoutTarget, GradedTrialRunner
from mast_ci.proxy.instructions import InstructionSplitter
from mast_ci.proxy.mutation import list_unsafe_tools
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.results.coverage import CoverageResults, DerivedContract, InstructionCoverage
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import TrialRequest
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.traces.calls.prompt_formats import has_unrecorded_code_calls
from mast_ci.traces.model import Trace
from mast_ci.wording import format_count, format_names, format_scenario_label, summarize_causes

MUTANT_DIRECTORY = "mutant"
_CODE_TOOL = "python_interpreter"
"""Stands for the code that a code agent runs, which may call any tool."""


def list_scenario_keys(suite: Suite) -> list[ScenarioKey]:
    variants = index_variants(suite.config.variants)
    return [(loaded.scenario.id, variant) for loaded in suite.scenarios for variant in variants]


def find_unsafe_tools(suite: Suite, runs: Sequence[Run], directory: Path) -> list[str]:
    """Return the tools that may write among those that `runs` were offered or called."""
    runs_by_scenario: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        runs_by_scenario[run.scenario].append(run)
    names: set[str] = set()
    for loaded in suite.scenarios:
        own_runs = runs_by_scenario[loaded.scenario.id]
        schemas: dict[str, Any] = dict.fromkeys(name for run in own_runs for name in run.called)
        # An agent that calls its tools in text or code offers none in the request.
        for trace in filter(None, (load_run_trace(run, directory) for run in own_runs)):
            schemas |= (trace.tools or {}) | ({_CODE_TOOL: None} if has_unrecorded_code_calls(trace) else {})
        schemas |= OfferedTools(own_runs, directory).schemas
        names.update(list_unsafe_tools(schemas, loaded.scenario.tools))
    return sorted(names)


def measure_coverage(
    suite: Suite, job: JobContext, options: RunOptions, allows_side_effects: bool
) -> CoverageResults:
    """Run `suite` and its mutants. Raises MastError if the unmutated agent never runs."""
    scenarios = [loaded.to_scenario_info(job.redactor) for loaded in suite.scenarios]
    results = Results.from_runs([], scenarios=scenarios)
    with _open_executor(suite, job, options, results) as (executor, control):
        coverage = _CoverageSession(
            suite, job, executor, control, results, allows_side_effects
        ).compute_coverage()
    job.grader.close()
    runs = [*results.runs, *results.control_runs]
    coverage.runs = len(runs)
    coverage.tokens = sum(run.tokens or 0 for run in runs) or None
    coverage.usd = sum(run.usd or 0 for run in runs) or None
    coverage.warnings = list(map(job.redactor.redact_text, coverage.warnings))
    return coverage


@contextmanager
def _open_executor(
    suite: Suite, job: JobContext, options: RunOptions, results: Results
) -> Iterator[tuple[ThreadedTrialExecutor, ControlSession]]:
    job_id = compute_fingerprint(str(job.output_directory.resolve()))
    agent_runner = TrialRunner(suite.config, suite.directory, options.environment, job.cancel_event, job_id)
    if missing_names := agent_runner.get_missing_variables():
        raise MastError(f"`agent.requires` names {', '.join(missing_names)}, which is not set", "Set it.")
    directories, agent = list_generated_directories(suite, job), suite.config.agent
    runner = GradedTrialRunner(
        suite,
        job,
        agent_runner,
        AttemptJournal(job.output_directory, False, create_working_tree(suite, job, options)),
        RecordingStore(suite.directory, job.grader),
        TrialThrottle(resolve_concurrency(agent), agent.jobs == "auto", job.cancel_event),
        ToolPolicyBuilder(suite, job.baseline, options.environment, directories),
    )
    with supervise_job(job_id), ExitStack() as exit_stack:
        control = ControlSession(suite, job, options.environment, job_id, exit_stack)
        if options.against and options.against.lower() != "none":
            control.resolve_base(options.against, 1, directories)
        runner.tool_policies.set_base(control.base_commit, control.collect_base_tools())
        exit_stack.enter_context(agent_runner.open_side(job.redactor))
        classifier = DivergenceClassifier(job.baseline, results, job.output_directory, suite.directory)
        executor = ThreadedTrialExecutor(suite, job, runner, control, classifier)
        target = CheckoutTarget(
            MUTANT_DIRECTORY, job.commit, index_variants(suite.config.variants), job.redactor
        )
        executor.register_target("mutant", replace(runner, target=target))
        yield executor, control


class _CoverageSession:
    def __init__(
        self,
        suite: Suite,
        job: JobContext,
        executor: ThreadedTrialExecutor,
        control: ControlSession,
        results: Results,
        allows_side_effects: bool,
    ) -> None:
        self._suite = suite
        self._job = job
        self._executor = executor
        self._control = control
        self._results = results
        self._allows_side_effects = allows_side_effects
        self._keys = list_scenario_keys(suite)
        self._scenarios = {loaded.scenario.id: loaded for loaded in suite.scenarios}
        self._index = InstructionIndex(InstructionSplitter(job.redactor, suite.directory))
        self._trials = MutantTrialRunner(suite, job, executor, results, self._index, allows_side_effects)
        self._coverage = CoverageResults(version=FORMAT_VERSION, name=job.name, commit=job.commit)

    def compute_coverage(self) -> CoverageResults:
        coverage, results, directory = self._coverage, self._results, self._job.output_directory
        has_proxy = self._suite.config.agent.capture == "proxy"
        trials = [(key, UNMUTATED) for key in self._keys for _ in range(REFERENCE_RUNS)]
        self._job.progress.set_total(len(trials))
        try:
            behaviors = self._trials.run_trials(trials, obeys_budget=False)
        except SearchStoppedError:
            raise KeyboardInterrupt from None
        if not any(behavior is not None for behavior in behaviors):
            cause = summarize_causes(run.problem for run in results.runs).rstrip(".")
            raise MastError(f"no run of the agent finished: {cause}", "Make `mast-ci run` work first.")
        coverage.tools = compute_tool_coverage(results, directory, OfferedTools(results.runs, directory))
        for run in results.runs:
            self._index.add_prompts(load_system_prompts(run, self._job))
        if not self._index.texts:
            coverage.warnings.append(
                "No instruction was tested, since no model request had a system prompt."
                if has_proxy
                else "No instruction was tested. That requires `capture: proxy` under `agent`."
            )
            return coverage
        selected = frozenset(range(len(self._index.texts))) - self._find_base_instructions()
        references: dict[ScenarioKey, list[Behavior]] = {key: [] for key in self._keys}
        for (key, _), behavior in zip(trials, behaviors, strict=True):
            references[key] += [] if behavior is None else [behavior]
        instructions = {
            key: pool for key in self._keys if (pool := self._find_stable_instructions(key) & selected)
        }
        search = InstructionSearch(
            instructions, references, self._trials.run_trials, self._executor.concurrency
        )
        if instructions and not self._allows_side_effects:
            coverage.unsafe_tools = find_unsafe_tools(self._suite, results.runs, directory)
        if instructions and not coverage.unsafe_tools:
            self._run_search(search, len(selected))
        coverage.mutant_runs = sum(len(runs) for (_, removal), runs in self._trials.runs.items() if removal)
        coverage.instructions = [self._describe_instruction(index, search) for index in sorted(selected)]
        coverage.prompts = self._index.build_prompts(sorted(selected))
        if unstable := selected.difference(*instructions.values()):
            coverage.warnings.append(
                f"{format_count(len(unstable), 'instruction')} occurred in only one run of a scenario, "
                "which is too rarely to test."
            )
        return coverage

    def _find_stable_instructions(self, key: ScenarioKey) -> Removal:
        """Return the instructions in at least two runs of `key`. Others may contain a value of one run."""
        counts = Counter(
            index
            for run in self._trials.runs[key, UNMUTATED]
            for index in self._index.find_indices(load_system_prompts(run, self._job))
        )
        return frozenset(index for index, count in counts.items() if count > 1)

    def _find_base_instructions(self) -> Removal:
        """Run each scenario once on the base, and return the instructions that its prompts have too."""
        control = self._control
        if not control.base_commit and not control.info:
            return frozenset()
        info = control.info
        try:
            if control.agent and info and info.status != "unavailable":
                self._executor.prepare_control()
            if info and info.status == "sound":
                requests = [
                    TrialRequest(key, 1, "control") for key in self._keys if key[1] not in info.new_variants
                ]
                self._results.control_runs += (run for _, run in self._executor.execute_trials(requests))
        except JobCancelled:
            raise KeyboardInterrupt from None
        prompts = [
            prompt for run in self._results.control_runs for prompt in load_system_prompts(run, self._job)
        ]
        if info and info.status == "sound" and prompts:
            self._coverage.against = info.name
            return self._index.find_indices(prompts)
        cause = (
            info.flaws[0].cause
            if info and info.flaws
            else "its agent sent no system prompt"
            if info
            else "`control` is off"
        )
        self._coverage.warnings.append(
            f"Every instruction was selected, since the base's prompts are unknown: {cause}."
        )
        return frozenset()

    def _run_search(self, search: InstructionSearch, instruction_count: int) -> None:
        warnings = self._coverage.warnings
        subject, report_message = (
            format_count(instruction_count, "instruction"),
            self._job.progress.report_message,
        )
        report_message(f"Testing {subject}.")
        try:
            search.classify_instructions(
                lambda count: report_message(f"Testing {subject}: {count} with an effect.")
            )
        except SearchStoppedError as error:
            warnings.append(str(error))
        warnings += [
            f"`job_budget.{unit}` had no effect, since no run has a known value for it."
            for unit in self._trials.budget.list_unmeasured_limits(self._results)
        ]
        if search.failing_keys:
            warnings.append(
                f"The unmutated agent fails {_format_keys(search.failing_keys)}, so no mutant ran there."
            )
        if search.unrunnable_keys:
            causes = summarize_causes(run.problem for run in self._results.runs if run.outcome == "error")
            warnings.append(f"The search gave up on {_format_keys(search.unrunnable_keys)}: {causes}")
        if count := len(self._trials.unremoved_indices):
            warnings.append(
                f"The proxy could not remove {format_count(count, 'instruction')} from the request."
            )

    def _describe_instruction(self, index: int, search: InstructionSearch) -> InstructionCoverage:
        status, effect = search.get_status(index), search.effects.get(index)
        if status == "no_effect" and index in self._trials.unremoved_indices:
            status = "untested"
        instruction = InstructionCoverage(text=self._index.texts[index], status=status)
        if effect:
            instruction.scenarios = [effect.key[0]]
            instruction.change = describe_change(effect.change.feature, effect.change.is_gained)
            if effect.change.feature != FAILURE:
                instruction.contract = self._derive_contract((effect.key, frozenset([index])))
        return instruction

    def _derive_contract(self, mutant: MutantTrial) -> DerivedContract | None:
        loaded = self._scenarios[mutant[0][0]]
        # The variants, matrix faults and dataset rows of one definition share its contract.
        agent_traces = [
            trace
            for key in self._keys
            if (self._scenarios[key[0]].file, self._scenarios[key[0]].line) == (loaded.file, loaded.line)
            for trace in self._load_traces((key, UNMUTATED))
        ]
        mutant_traces = self._load_traces(mutant)
        scanner = VolatileValueScanner(self._suite.directory)
        contract = derive_contract(loaded.scenario.contract, agent_traces, mutant_traces, scanner)
        if not contract:
            return None
        return DerivedContract(
            scenario=loaded.scenario.id,
            file=self._job.format_path(loaded.file),
            line=loaded.line,
            yaml=self._job.redactor.redact_text(contract.yaml),
            agent_runs=len(agent_traces),
            mutant_runs=len(mutant_traces),
            mutant_violations=contract.violation_count,
        )

    def _load_traces(self, trial: MutantTrial) -> list[Trace]:
        runs = [run for run in self._trials.runs[trial] if run.outcome != "error"]
        return [trace for run in runs if (trace := load_run_trace(run, self._job.output_directory))]


def _format_keys(keys: set[ScenarioKey]) -> str:
    return format_names(sorted(format_scenario_label(*key) for key in keys))
