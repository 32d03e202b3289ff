"""Pairs each scenario's candidate runs with its pooled baseline runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mast_ci.gate.evidence import ClassifiedRun, GateEvidence, has_model_judge
from mast_ci.gate.history import BaselineHistory, BaselineSample, get_creation_time
from mast_ci.gate.renames import apply_renames
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.stats.sequential_test import ScenarioKey


@dataclass(slots=True)
class OutcomeCounts:
    """The outcome and mode counts of one scenario's runs."""

    run_count: int = 0
    passed: int = 0
    failed: int = 0
    error_count: int = 0
    bad_count: int = 0
    """Runs that failed or show an unwaived fatal mode."""
    found_modes: list[str] = field(default_factory=list)
    """Contains each mode once for every run that shows it."""
    unchecked_modes: list[str] = field(default_factory=list)

    @property
    def outcome_count(self) -> int:
        return self.passed + self.failed

    def add_run(self, classified: ClassifiedRun, modes: frozenset[str] | None = None) -> None:
        outcome = classified.run.outcome
        self.run_count += 1
        self.passed += outcome == "passed"
        self.failed += outcome == "failed"
        self.error_count += outcome == "error"
        if found := classified.found_modes:
            self.found_modes += found if modes is None else found & modes
        if unchecked := classified.unchecked_modes:
            self.unchecked_modes += unchecked if modes is None else unchecked & modes


@dataclass(slots=True)
class BaselineCounts(OutcomeCounts):
    judged_counts: dict[str, int] = field(default_factory=dict)
    """The number of comparable runs for each mode."""

    def add_runs(self, runs: list[ClassifiedRun], modes: frozenset[str]) -> None:
        for classified in runs:
            self.add_run(classified, modes)
        self.judged_counts |= {mode: self.judged_counts.get(mode, 0) + len(runs) for mode in modes}


@dataclass(frozen=True, slots=True)
class ScenarioPair:
    """The baseline, first-pass and extra counts of one scenario and variant."""

    scenario: str
    variant: str | None
    baseline: BaselineCounts
    candidate: OutcomeCounts
    extra: OutcomeCounts
    is_edited: bool = False
    """`baseline` counts the runs of the scenario's previous version."""
    is_replayed: bool = False
    reused_runs: Sequence[ClassifiedRun] = ()
    """The candidate runs that reused the responses of a baseline run."""

    @property
    def key(self) -> ScenarioKey:
        return self.scenario, self.variant


def _pool_samples(samples: list[BaselineSample]) -> tuple[BaselineCounts, bool]:
    """Return the summed counts of `samples`, and whether the scenario was edited after the newest."""
    counts = BaselineCounts()
    for sample in samples:
        counts.add_runs(sample.runs, sample.modes)
    return counts, samples[0].is_edited


def _sum_counts(parts: Iterable[BaselineCounts]) -> BaselineCounts:
    total = BaselineCounts()
    for part in parts:
        total.run_count += part.run_count
        total.passed += part.passed
        total.failed += part.failed
        total.found_modes += part.found_modes
        total.unchecked_modes += part.unchecked_modes
        total.judged_counts |= {
            mode: total.judged_counts.get(mode, 0) + run_count
            for mode, run_count in part.judged_counts.items()
        }
    return total


def _is_missing_or_equal(first: str | None, second: str | None) -> bool:
    return first is None or second is None or first == second


def _deduplicate_results(all_results: Iterable[Results]) -> Iterator[Results]:
    """Skip repeated results, so that passing a baseline twice does not double its weight."""
    seen: list[Results] = []
    for results in all_results:
        if results.created is None or results not in seen:
            seen.append(results)
            yield results


def _get_sort_key(key: ScenarioKey) -> tuple[str, str]:
    return key[0], key[1] or ""


class BaselinePairing:
    """Matches the scenarios of `evidence` to those of `baseline`, following renames."""

    def __init__(self, evidence: GateEvidence, baseline: Baseline) -> None:
        self._evidence = evidence
        self.baselines: list[Results] = []
        """Newest first, with scenarios and variants renamed to their current names."""
        self.latest_baselines: list[Results] = []
        """The baselines that together describe the most recent version of the suite."""
        self.renames: dict[str, str] = {}
        self.other_judge_count = 0
        """The number of latest baselines with a different judge, of which only outcomes are compared."""
        self.error_count = 0
        """The number of baseline runs that ended in an error."""
        self._samples: defaultdict[ScenarioKey, list[BaselineSample]] = defaultdict(list)
        is_dated = all(item.created for item in baseline.results)
        ordered_results = (
            sorted(baseline.results, key=get_creation_time, reverse=True) if is_dated else baseline.results
        )
        for original in _deduplicate_results(ordered_results):
            results, renames = apply_renames(original, evidence.results)
            self.baselines.append(results)
            if not is_dated or all(
                item.partial or item.shard or item.commit == original.commit for item in self.latest_baselines
            ):
                self.latest_baselines.append(results)
                self.renames |= renames
            self._collect_samples(results)
        self.history = BaselineHistory(self.baselines, self._samples, evidence.fatal_modes)
        self._baseline_counts = {
            key: _pool_samples(samples) for key, samples in self.history.pooled_samples.items()
        }
        self.suite_size = len(self._baseline_counts)
        """Taken from the baseline, so that every shard divides `false_alarm` identically."""

        self.live_runs = [item for item in evidence.first_pass_runs if not item.run.recorded]
        self.replayed_runs = [item for item in evidence.first_pass_runs if item.run.recorded]
        self.pairs: list[ScenarioPair] = []
        self.unmatched_pairs: list[ScenarioPair] = []
        """Scenarios without a baseline outcome. Those that were assessed for modes are also in `pairs`."""
        self._extra_counts: defaultdict[ScenarioKey, OutcomeCounts] = defaultdict(OutcomeCounts)
        self._pair_scenarios()

        results = evidence.results
        self.baseline_scenarios = {
            name
            for item in self.latest_baselines
            for name in (*(info.id for info in item.scenarios), *(run.scenario for run in item.runs))
        }
        absent_scenarios = sorted(self.baseline_scenarios - evidence.scenario_ids - set(results.unselected))
        # Without `unselected`, an absent scenario may have been filtered out and not removed.
        may_be_unselected = (results.partial and not results.unselected) or (
            results.shard and any(run.source for run in results.runs)
        )
        self.removed_scenarios = [] if may_be_unselected else absent_scenarios
        self.skipped_scenarios = results.unselected or (
            absent_scenarios if results.partial and not results.shard else []
        )

    def add_extra_runs(self, runs: Iterable[ClassifiedRun]) -> None:
        """Add `runs` to the `extra` counts of their pairs."""
        for classified in runs:
            self._count_run(self._extra_counts[classified.key], classified)

    def _count_run(self, counts: OutcomeCounts, classified: ClassifiedRun) -> None:
        counts.add_run(classified)
        if modes := classified.found_modes:
            evidence = self._evidence
            modes = modes.intersection(evidence.fatal_modes) - evidence.get_waived_modes(
                classified.run.scenario
            )
        counts.bad_count += bool(modes) or classified.run.outcome == "failed"

    def get_variant_totals(self, variant: str | None) -> BaselineCounts:
        """Count the baseline's unwaived runs of `variant`, or of all variants if it has none."""
        return self._totals_by_variant.get(variant, self.baseline_totals)

    @cached_property
    def baseline_totals(self) -> BaselineCounts:
        return _sum_counts(self._totals_by_variant.values())

    @cached_property
    def _totals_by_variant(self) -> dict[str | None, BaselineCounts]:
        groups: defaultdict[str | None, list[BaselineCounts]] = defaultdict(list)
        for (scenario, variant), (counts, _) in self._baseline_counts.items():
            if scenario not in self._evidence.waived_scenarios:
                groups[variant].append(counts)
        return {variant: _sum_counts(group) for variant, group in groups.items()}

    def _collect_samples(self, results: Results) -> None:
        candidate = self._evidence.results
        has_same_judge = _is_missing_or_equal(results.judge.fingerprint, candidate.judge.fingerprint)
        self.other_judge_count += not has_same_judge and results is self.latest_baselines[-1]
        assessable_modes = self._evidence.assessable_modes if has_same_judge else frozenset()
        model_modes, all_modes = (
            frozenset(results.modes if has_model_judge(results) else ()),
            frozenset(results.modes),
        )
        fingerprints = {info.id: info.fingerprint for info in candidate.scenarios}
        baseline_fingerprints = {info.id: info.graded_as or info.fingerprint for info in results.scenarios}
        groups: defaultdict[tuple[ScenarioKey, bool], list[ClassifiedRun]] = defaultdict(list)
        for run in results.runs:
            if not run.extra and run.outcome == "error":
                self.error_count += 1
            elif not run.extra:
                groups[(run.scenario, run.variant), bool(run.recorded or run.reused_calls)].append(
                    self._evidence.classify_run(run, all_modes)
                )
        for (key, is_replayed), runs in groups.items():
            modes = assessable_modes & model_modes.union(
                *(classified.assessed_modes | classified.possible_modes for classified in runs)
            )
            fingerprint = baseline_fingerprints.get(key[0])
            is_edited = not _is_missing_or_equal(fingerprint, fingerprints.get(key[0]))
            self._samples[key].append(
                BaselineSample(len(self.baselines) - 1, fingerprint, is_edited, is_replayed, runs, modes)
            )

    def _pair_scenarios(self) -> None:
        evidence, extra = self._evidence, self._extra_counts
        first_pass: defaultdict[ScenarioKey, OutcomeCounts] = defaultdict(OutcomeCounts)
        # Without a baseline, only the control identifies the new scenarios.
        new_scenarios = set(evidence.results.control.new_scenarios if evidence.results.control else ())
        for classified in evidence.all_runs:
            if not self.baselines and classified.run.scenario not in new_scenarios:
                continue
            self._count_run((extra if classified.run.extra else first_pass)[classified.key], classified)
        replayed_keys = {classified.key for classified in self.replayed_runs}
        reused_runs: defaultdict[ScenarioKey, list[ClassifiedRun]] = defaultdict(list)
        for classified in evidence.first_pass_runs:
            if classified.run.reused_from:
                reused_runs[classified.key].append(classified)
        for key in sorted(first_pass, key=_get_sort_key):
            (baseline, is_edited), candidate = (
                self._baseline_counts.get(key) or (BaselineCounts(), False),
                first_pass[key],
            )
            pair = ScenarioPair(
                *key,
                baseline,
                candidate,
                extra[key],
                is_edited,
                key in replayed_keys,
                reused_runs.get(key, ()),
            )
            if baseline.judged_counts or (
                baseline.outcome_count and candidate.outcome_count + candidate.error_count
            ):
                self.pairs.append(pair)
            if not baseline.outcome_count and (candidate.outcome_count or not baseline.judged_counts):
                self.unmatched_pairs.append(pair)

    def build_replay_pairs(self) -> list[ScenarioPair]:
        """Pair each replayed scenario with the grades in its recordings."""
        pairs: dict[ScenarioKey, ScenarioPair] = {}
        for classified in self.replayed_runs:
            run, key = classified.run, classified.key
            if run.recorded and run.recorded.outcome != "error":
                pair = pairs.get(key) or pairs.setdefault(
                    key, ScenarioPair(*key, BaselineCounts(), OutcomeCounts(), OutcomeCounts())
                )
                recorded_run = run.model_copy(update={"outcome": run.recorded.outcome})
                modes = frozenset(run.recorded.modes)
                pair.baseline.add_runs(
                    [ClassifiedRun(recorded_run, modes, modes, frozenset())], self._evidence.assessable_modes
                )
                pair.candidate.add_run(classified)
        return [pairs[key] for key in sorted(pairs, key=_get_sort_key)]
