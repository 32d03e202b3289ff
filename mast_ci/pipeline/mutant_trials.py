"""Runs the trials of `mast-ci coverage` through the executor, and reduces each run to its behavior."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

from mast_ci.agents.process import JobCancelled
from mast_ci.config.suite import Suite
from mast_ci.coverage.behavior import Behavior, extract_behavior
from mast_ci.coverage.prompts import InstructionIndex
from mast_ci.coverage.search import MutantTrial, Removal, SearchStoppedError
from mast_ci.gate.evidence import GateEvidence
from mast_ci.pipeline.executor import ThreadedTrialExecutor
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.job_budget import JobBudgetTracker
from mast_ci.pipeline.prompt_diffs import load_prompt_snapshots
from mast_ci.pipeline.tool_coverage import load_run_trace
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import PromptMutation, TrialRequest
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.traces.model import Trace

_INTERRUPTED_MESSAGE = "The job was interrupted."


def load_system_prompts(run: Run, job: JobContext) -> list[str]:
    return [snapshot.system for snapshot in load_prompt_snapshots(run.briefing, job.output_directory)]


class MutantTrialRunner:
    """The `MutantProbe` of real agents. It adds every run to `results`."""

    def __init__(
        self,
        suite: Suite,
        job: JobContext,
        executor: ThreadedTrialExecutor,
        results: Results,
        index: InstructionIndex,
        allows_side_effects: bool,
    ) -> None:
        self._job = job
        self._executor = executor
        self._results = results
        self._index = index
        self._mutation = PromptMutation(frozenset(), allows_side_effects)
        self._has_budget = any(suite.config.job_budget.model_dump().values())
        self._scanner = VolatileValueScanner(suite.directory)
        self._evidence = GateEvidence(results, job.policy, job.start_time.date())
        self._trial_numbers: Counter[ScenarioKey] = Counter()
        self.budget = JobBudgetTracker(suite.config.job_budget)
        self.runs: dict[MutantTrial, list[Run]] = defaultdict(list)
        self.unremoved_indices: set[int] = set()
        """The instructions that a mutant's prompt still contained."""

    def run_trials(self, trials: Sequence[MutantTrial], obeys_budget: bool = True) -> list[Behavior | None]:
        """Run `trials`. Raises SearchStoppedError, with the reason, at `job_budget` or an interruption."""
        behaviors = []
        is_limited = obeys_budget and self._has_budget
        for batch in batched(trials, self._executor.concurrency if is_limited else len(trials), strict=False):
            for unit, fraction in self.budget.measure_usage(self._results).items() if is_limited else ():
                if fraction >= 1:
                    raise SearchStoppedError(f"The search stopped at `job_budget.{unit}`.")
            trials_by_request = {self._create_request(*trial): trial for trial in batch}
            try:
                for request, run in self._executor.execute_trials(list(trials_by_request)):
                    self._results.runs.append(run)
                    self.runs[trials_by_request[request]].append(run)
                    behaviors.append(self._extract_behavior(run, trials_by_request[request][1]))
            except JobCancelled:
                raise SearchStoppedError(_INTERRUPTED_MESSAGE) from None
        return behaviors

    def _create_request(self, key: ScenarioKey, removal: Removal) -> TrialRequest:
        self._trial_numbers[key] += 1
        if not removal:
            return TrialRequest(key, self._trial_numbers[key])
        mutation = replace(self._mutation, removed_instructions=self._index.get_keys(removal))
        return TrialRequest(key, self._trial_numbers[key], "mutant", "coverage", mutation=mutation)

    def _extract_behavior(self, run: Run, removal: Removal) -> Behavior | None:
        if run.outcome == "error":
            return None
        if removal:
            self.unremoved_indices |= removal & self._index.find_indices(load_system_prompts(run, self._job))
        trace = load_run_trace(run, self._job.output_directory)
        if trace is None and run.outcome != "failed":
            return None
        return extract_behavior(trace or Trace(), self._is_failure(run), self._scanner)

    def _is_failure(self, run: Run) -> bool:
        """Return whether the gate would count `run` against a pull request."""
        evidence = self._evidence
        modes = evidence.classify_run(run, frozenset()).found_modes - evidence.get_waived_modes(run.scenario)
        is_failed = run.outcome == "failed" and run.scenario not in evidence.waived_scenarios
        return is_failed or not modes.isdisjoint(evidence.fatal_modes)
