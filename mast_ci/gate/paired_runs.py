"""Feeds stored runs to the sequential test, so that `run`, `gate` and `merge` reach the same verdict."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import sqrt

from mast_ci.gate.alphas import allocate_alphas
from mast_ci.gate.evidence import ClassifiedRun, GateEvidence, has_model_judge
from mast_ci.gate.history import BaselineSample
from mast_ci.gate.pairing import BaselinePairing, ScenarioPair
from mast_ci.gate.reuse import get_repeated_failures, is_reused_pass
from mast_ci.gate.suite_rates import FatalModeCheck, PassRateCheck
from mast_ci.results.comparison import MAX_EXTRA_RUNS
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.stats.sequential_test import (
    Metric,
    Observation,
    ScenarioKey,
    SequentialTest,
    SequentialTestConfig,
)
from mast_ci.stats.suspicions import KnownFailures, SuspicionTracker
from mast_ci.wording import format_names


def get_max_extra_runs(results: Results) -> int:
    """Return the extra-run budget of `results`. With a control, shards divide it equally."""
    setting = (results.settings or {}).get("max_extra_runs")
    shard_count = results.shard.count if results.shard and results.control else 1
    return (setting if isinstance(setting, int) else MAX_EXTRA_RUNS) // max(1, shard_count)


def count_extra_runs(results: Results) -> int:
    return sum(run.extra for run in results.runs) + len(results.control_runs)


def format_budget_hint(results: Results, scenario: str) -> str:
    """Return the hint for a suspicion of `scenario` that the budget left open."""
    limit = (
        f"`job_budget.{results.exhausted_budget}` or `agent.jobs`"
        if results.exhausted_budget == "seconds"
        else f"`job_budget.{results.exhausted_budget}`"
        if results.exhausted_budget
        else f"`max_extra_runs` to {max(100, 2 * get_max_extra_runs(results)):,}"
    )
    return f"To decide it, raise {limit}, or run {format_names([scenario])} alone."


class PairedRuns:
    """The sequential tests and their suspicions, after the first pass and all extra runs of `evidence`."""

    def __init__(self, evidence: GateEvidence, pairing: BaselinePairing) -> None:
        results = evidence.results
        assert results.control
        self._evidence = evidence
        self._pairing = pairing
        self._all_modes = frozenset(evidence.modes)
        self._has_model_judge = has_model_judge(results)
        self._shard_count = max(1, results.control.shards)
        self._control_runs: dict[tuple[ScenarioKey, int], Run] = {}
        self._indexed_control_count = 0
        self.alpha, self._history_alphas = allocate_alphas(evidence, pairing).split_with_control(
            is_isolated=results.control.status != "doubtful"
        )

        new_variants, new_scenarios = set(results.control.new_variants), set(results.control.new_scenarios)
        live_runs = evidence.exclude_waived(pairing.live_runs)
        self.new_keys = {item.key for item in live_runs if item.run.scenario in new_scenarios}
        """The scenarios that the control cannot run, because the base lacks them."""
        first_pass = [
            item
            for item in live_runs
            if item.run.variant not in new_variants and item.key not in self.new_keys
        ]
        self.shards = self._create_tests(first_pass)
        """One sequential test for each job that contributed to the results."""
        self._shard_by_key = {key: shard for shard in self.shards for key in shard.counts[None]}
        failed_keys = {
            item.key
            for item in first_pass
            if item.run.outcome == "failed" and None not in get_repeated_failures(item.run)
        }
        for classified in first_pass:
            if (
                classified.run.reused_calls
                and classified.key in failed_keys
                and is_reused_pass(classified.run)
            ):
                continue
            observation = self._observe_run(classified)
            # A failure that only repeats the reused baseline run is no reason to suspect a regression.
            if repeated := get_repeated_failures(classified.run):
                observation = {m: is_bad for m, is_bad in observation.items() if m not in repeated}
            self._shard_by_key[classified.key].add_initial_run(classified.key, observation)
        self.known_failures = self._find_known_failures()
        self.trackers = [self._create_tracker(shard) for shard in self.shards]
        self.add_extra_runs([item for item in evidence.all_runs if item.run.extra])

    def add_extra_runs(self, runs: Sequence[ClassifiedRun]) -> None:
        """Add the candidate's extra `runs`, each with its control run if it has one."""
        control_runs = self._evidence.results.control_runs
        for run in control_runs[self._indexed_control_count :]:
            self._control_runs[(run.scenario, run.variant), run.trial] = run
        self._indexed_control_count = len(control_runs)
        for classified in runs:
            key = classified.key
            if shard := self._shard_by_key.get(key):
                control_run = self._control_runs.get((key, classified.run.trial))
                control = self._observe_control_run(control_run, classified.run) if control_run else None
                shard.add_extra_run(key, self._observe_run(classified), control)
            else:
                self.shards[0].run_count += 1

    def _create_tests(self, first_pass: Sequence[ClassifiedRun]) -> list[SequentialTest]:
        results, fatal_modes = self._evidence.results, self._evidence.fatal_modes
        shard_indexes = {info.id: index % self._shard_count for index, info in enumerate(results.scenarios)}
        history = {pair.key: dict(_count_history(pair, fatal_modes)) for pair in self._pairing.pairs}
        histories: defaultdict[int, dict[ScenarioKey, dict[Metric, tuple[int, int]]]] = defaultdict(dict)
        for key in dict.fromkeys(classified.key for classified in first_pass):
            histories[shard_indexes.get(key[0], 0)][key] = history.get(key, {})
        suite_size = max(
            len(shard_indexes) * max(1, len(results.variants)), sum(map(len, histories.values())), 1
        )
        max_runs = get_max_extra_runs(results) // (1 if results.shard else self._shard_count)
        config = SequentialTestConfig(self.alpha, max_runs, suite_size, self._shard_count)
        return [SequentialTest(counts, fatal_modes, config) for counts in list(histories.values()) or [{}]]

    def _create_tracker(self, test: SequentialTest) -> SuspicionTracker:
        alphas = self._history_alphas
        tracker = SuspicionTracker(
            test, alphas.get_scenario_alpha(False), alphas.get_scenario_alpha(True), self.known_failures
        )
        for screen in tracker.screens:
            # The exact test is slow, and cannot be significant for a small drop.
            if screen.history_drop.excess_failures > 1.5 * sqrt(screen.history_drop.variance):
                pairs = [pair for pair in self._pairing.pairs if pair.key in screen.counts]
                alpha = (
                    alphas.fatal_mode_alpha if screen.metric else alphas.pass_rate_alpha
                ) / self._shard_count
                arguments = (self._evidence, pairs, self._pairing.history, alpha)
                result = (
                    FatalModeCheck(*arguments).check_mode(screen.metric)
                    if screen.metric
                    else PassRateCheck(*arguments).result
                )
                screen.is_suite_below_history = result.statistics.get("p_value", 1) <= alpha
        return tracker

    def _find_known_failures(self) -> KnownFailures:
        control, pairing = self._evidence.results.control, self._pairing
        assert control
        on_base, accepted = set(), set()
        for metric, key in (
            (metric, key)
            for shard in self.shards
            for metric, counts_by_key in shard.counts.items()
            for key, counts in counts_by_key.items()
            if counts.never_passed
        ):
            samples = pairing.history.pooled_samples.get(key, [])
            base_samples = [
                sample
                for sample in samples
                if control.commit and pairing.baselines[sample.job_index].commit == control.commit
            ]
            if _is_always_bad(base_samples, metric):
                on_base.add((metric, key))
            if metric is None and (control.only_scenarios_changed or _is_always_bad(samples[:1], None)):
                accepted.add(key)
        return KnownFailures(on_base, accepted)

    def _observe_run(self, classified: ClassifiedRun) -> Observation:
        outcome = classified.run.outcome
        if outcome == "error":
            return {}
        waived_modes = self._evidence.get_waived_modes(classified.run.scenario)
        observation: dict[Metric, bool] = {} if outcome == "unknown" else {None: outcome == "failed"}
        for mode in self._evidence.fatal_modes:
            if mode in waived_modes or mode not in classified.unchecked_modes:
                observation[mode] = mode in classified.found_modes and mode not in waived_modes
        return observation

    def _observe_control_run(self, control_run: Run, candidate_run: Run) -> Observation:
        """Observe `control_run`, omitting the modes of `candidate_run` for which it was not assessed."""
        observation = self._observe_run(self._evidence.classify_run(control_run, self._all_modes))
        if self._has_model_judge and (control_run.assessed or control_run.model):
            return observation
        if not candidate_run.findings:
            return observation
        unassessed_modes = candidate_run.modes.difference(
            control_run.assessed, control_run.modes, control_run.possible_modes
        )
        return {metric: is_bad for metric, is_bad in observation.items() if metric not in unassessed_modes}


def _is_always_bad(samples: Sequence[BaselineSample], metric: Metric) -> bool:
    counts = [sample.count_bad_runs(metric) for sample in samples]
    return bool(counts) and all(0 < bad_count == run_count for bad_count, run_count in counts)


def _count_history(pair: ScenarioPair, fatal_modes: list[str]) -> Iterator[tuple[Metric, tuple[int, int]]]:
    """Yield the baseline's good and bad run counts for each metric.

    An edited scenario has the history of its predecessor, which is the version that the control runs.
    """
    baseline = pair.baseline
    yield None, (baseline.passed, baseline.failed)
    for mode in fatal_modes:
        bad_count = baseline.found_modes.count(mode)
        yield mode, (baseline.judged_counts.get(mode, 0) - bad_count, bad_count)
