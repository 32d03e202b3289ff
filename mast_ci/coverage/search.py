"""Adaptive group testing for the instructions on which a nondeterministic agent's behavior depends.

Each scenario is screened with all unclassified instructions removed. Where a feature of its behavior changes,
probabilistic bisection selects a suspect, and fresh pairs of runs confirm it alone. Screening then repeats,
because one removal can mask another. The search performs no I/O, so a simulated agent can drive it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import log2

from mast_ci.coverage.behavior import FAILURE, Behavior, BehaviorFeature
from mast_ci.results.coverage import InstructionStatus
from mast_ci.stats.hunk_search import PassFailCounts, compute_cause_posteriors
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.stats.significance import compute_e_value

type Removal = frozenset[int]
"""The indices of the removed instructions. It is empty for the unmutated agent."""
type MutantTrial = tuple[ScenarioKey, Removal]
type MutantProbe = Callable[[Sequence[MutantTrial]], Sequence[Behavior | None]]
"""Runs the trials, and returns None for one that ended in an error. It may raise `SearchStoppedError`."""

UNMUTATED: Removal = frozenset()
REFERENCE_RUNS = 3
_MAX_REFERENCE_RUNS = 9
_CLEAR_MARGIN, _CHANGE_MARGIN = 2, 3
"""The difference between the runs with and without a change that ends a screening."""
_MAX_SCREENING_RUNS = 8
_MAX_ERRORS = 4
_MAX_SPLITS_PER_ROUND = 3
_SUSPECT_POSTERIOR = 0.8
_E_VALUE_THRESHOLD = 10
"""A suspect that has no effect reaches this e-value with probability at most 1/10."""
_MIN_PAIRS = next(pairs for pairs in range(99) if compute_e_value(pairs, 0) >= _E_VALUE_THRESHOLD)
_MAX_PAIRS = 16
_MAX_REJECTIONS = 2


class SearchStoppedError(Exception):
    """The budget ended, or the job was cancelled."""


class _UnrunnableError(Exception):
    """The runs of one scenario repeatedly ended in an error."""


@dataclass(frozen=True)
class BehaviorChange:
    feature: BehaviorFeature
    is_gained: bool

    def count_runs(self, behaviors: Iterable[Behavior]) -> PassFailCounts:
        """Count the runs that show the change as passes, and the others as failures."""
        counts = Counter((self.feature in behavior) == self.is_gained for behavior in behaviors)
        return PassFailCounts(counts[True], counts[False])


@dataclass(frozen=True)
class ConfirmedEffect:
    key: ScenarioKey
    change: BehaviorChange


def estimate_run_count(scenario_count: int, instruction_count: int, effect_count: int) -> int:
    """Estimate the runs of a search in which `effect_count` instructions have an effect."""
    screening_runs = scenario_count * (_CLEAR_MARGIN + 0.5) * (3 if effect_count else 1)
    runs_per_effect = 2 * log2(max(instruction_count, 1)) + 2 * (_MIN_PAIRS + 1) + _CHANGE_MARGIN
    return round(scenario_count * REFERENCE_RUNS + screening_runs + effect_count * runs_per_effect)


class InstructionSearch:
    def __init__(
        self,
        instructions: Mapping[ScenarioKey, Removal],
        references: Mapping[ScenarioKey, Sequence[Behavior]],
        probe: MutantProbe,
        concurrency: int = 1,
    ) -> None:
        """`instructions` are those in each scenario's prompts, and `references` its unmutated runs."""
        self._instructions = instructions
        self._probe = probe
        self._concurrency = concurrency
        self._behaviors: dict[MutantTrial, list[Behavior]] = defaultdict(list)
        self._behaviors.update({(key, UNMUTATED): list(runs) for key, runs in references.items()})
        self._error_counts: Counter[MutantTrial] = Counter()
        self._rejections: Counter[tuple[ScenarioKey, int, bool]] = Counter()
        self._cleared: dict[tuple[ScenarioKey, bool], Removal] = {}
        self.effects: dict[int, ConfirmedEffect] = {}
        self.failing_keys: set[ScenarioKey] = set()
        """The scenarios that usually fail unmutated, and so cannot detect a mutant."""
        self.unrunnable_keys: set[ScenarioKey] = set()

    def classify_instructions(self, report_effect_count: Callable[[int], None] = lambda _: None) -> None:
        """Run the search. After a `SearchStoppedError`, `get_status` reflects the work so far."""
        self._find_failing_scenarios()
        # The second search is for an instruction that only changes calls in one scenario, but fails another.
        for failures_only in (False, True):
            self._find_effects(failures_only, report_effect_count)

    def get_status(self, index: int) -> InstructionStatus:
        effect = self.effects.get(index)
        if effect and effect.change.feature == FAILURE:
            return "detected"
        keys = [
            key
            for key, indices in self._instructions.items()
            if index in indices and key not in self.failing_keys
        ]
        failures_only = effect is not None
        is_complete = keys and all(
            self._rejections[key, index, failures_only] >= _MAX_REJECTIONS
            or (
                index in self._cleared.get((key, failures_only), ())
                and self._cleared[key, failures_only] == self._get_pool(key, failures_only)
            )
            for key in keys
        )
        return "untested" if not is_complete else "undetected" if effect else "no_effect"

    def _find_failing_scenarios(self) -> None:
        for key in self._instructions:
            try:
                if self._is_usual(key, FAILURE):
                    self.failing_keys.add(key)
            except _UnrunnableError:
                self.unrunnable_keys.add(key)

    def _is_usual(self, key: ScenarioKey, feature: BehaviorFeature) -> bool:
        """Return whether most unmutated runs have `feature`. Add runs while they disagree."""
        references = self._behaviors[key, UNMUTATED]
        while True:
            margin = 2 * sum(feature in behavior for behavior in references) - len(references)
            if abs(margin) >= REFERENCE_RUNS or len(references) >= _MAX_REFERENCE_RUNS:
                return margin > 0
            self._run_or_raise([(key, UNMUTATED)] * (REFERENCE_RUNS - abs(margin)))

    def _get_pool(self, key: ScenarioKey, failures_only: bool) -> Removal:
        """Return the instructions whose effect on the scenario `key` is still in question."""
        return frozenset(
            index
            for index in self._instructions[key]
            if self._rejections[key, index, failures_only] < _MAX_REJECTIONS
            and (index in self.effects) == failures_only
            and not (failures_only and self.effects[index].change.feature == FAILURE)
        )

    def _find_effects(self, failures_only: bool, report_effect_count: Callable[[int], None]) -> None:
        while pools := {
            key: pool
            for key in self._instructions
            if key not in self.failing_keys
            and key not in self.unrunnable_keys
            and (pool := self._get_pool(key, failures_only))
            and pool != self._cleared.get((key, failures_only))
        }:
            for key in self._screen_scenarios(pools, failures_only):
                try:
                    while (pool := self._get_pool(key, failures_only)) and (
                        change := self._screen_scenarios({key: pool}, failures_only).get(key)
                    ):
                        self._resolve_change(key, pool, change, failures_only)
                        report_effect_count(len(self.effects))
                except _UnrunnableError:
                    self.unrunnable_keys.add(key)

    def _screen_scenarios(
        self, pools: Mapping[ScenarioKey, Removal], failures_only: bool
    ) -> dict[ScenarioKey, BehaviorChange]:
        """Return a change for each scenario that has one without its pool. Earlier runs are reused."""
        changes: dict[ScenarioKey, BehaviorChange] = {}
        pending = dict(pools)
        while pending:
            trials: list[MutantTrial] = []
            for key, pool in list(pending.items()):
                run_count = len(self._behaviors[key, pool])
                change, margin = self._find_strongest_change(key, pool, failures_only)
                # A scenario that showed no change without a larger pool is only checked for masking.
                clear_margin = 1 if (key, failures_only) in self._cleared else _CLEAR_MARGIN
                is_last_run = run_count >= _MAX_SCREENING_RUNS
                if self._error_counts[key, pool] >= _MAX_ERRORS + run_count:
                    self.unrunnable_keys.add(key)
                elif change and (margin >= _CHANGE_MARGIN or (is_last_run and margin >= 0)):
                    changes[key] = change
                    self._cleared.pop((key, failures_only), None)
                elif margin <= -clear_margin or is_last_run:
                    self._cleared[key, failures_only] = pool
                else:
                    trials += [(key, pool)] * min(margin + clear_margin, _CHANGE_MARGIN - margin)
                    continue
                del pending[key]
            self._run_trials(trials)
        return changes

    def _find_strongest_change(
        self, key: ScenarioKey, pool: Removal, failures_only: bool
    ) -> tuple[BehaviorChange | None, int]:
        """Return the most frequent change without `pool`, and the runs with it minus those without it."""
        mutants, references = self._behaviors[key, pool], self._behaviors[key, UNMUTATED]
        reference_counts = Counter(feature for behavior in references for feature in behavior)
        features = {FAILURE} if failures_only else {FAILURE}.union(reference_counts, *mutants)
        strongest, strongest_margin = None, -len(mutants)
        for feature in sorted(features, key=lambda feature: feature.sort_key):
            rate = reference_counts[feature] / max(len(references), 1)
            if feature != FAILURE and 1 / 3 < rate < 2 / 3:
                continue
            change = BehaviorChange(feature, is_gained=feature == FAILURE or rate < 1 / 2)
            counts = change.count_runs(mutants)
            if (margin := counts.passes - counts.failures) > strongest_margin:
                strongest, strongest_margin = change, margin
        return strongest, strongest_margin

    def _resolve_change(
        self, key: ScenarioKey, pool: Removal, change: BehaviorChange, failures_only: bool
    ) -> None:
        """Confirm or reject one instruction of `pool` as the cause of `change`."""
        references = self._behaviors[key, UNMUTATED]
        reference_count = len(references)
        self._is_usual(key, change.feature)
        if len(references) > reference_count:
            return  # The screening must be evaluated again with the additional runs.
        suspect = self._select_suspect(key, pool, change)
        if confirmed := self._confirm_suspect(key, suspect, change):
            self.effects[suspect] = ConfirmedEffect(key, confirmed)
        else:
            # An instruction that matters only together with another is selected again, and then set aside.
            self._rejections[key, suspect, failures_only] += 1

    def _select_suspect(self, key: ScenarioKey, pool: Removal, change: BehaviorChange) -> int:
        """Bisect over the prefixes of `pool`. Among several causes, that finds the first."""
        indices = sorted(pool)
        split_count = min(self._concurrency, _MAX_SPLITS_PER_ROUND)
        # Earlier selections' runs are not reused: a chance result among them would mislead every later one.
        observed_counts: dict[Removal, PassFailCounts] = defaultdict(PassFailCounts)
        for _ in range(round(6 * log2(len(indices))) + 1):
            posteriors = compute_cause_posteriors(
                indices,
                observed_counts,
                change.count_runs(self._behaviors[key, pool]),
                change.count_runs(self._behaviors[key, UNMUTATED]),
            )
            suspect = max(indices, key=posteriors.__getitem__)
            if posteriors[suspect] >= _SUSPECT_POSTERIOR:
                break
            cumulative = list(accumulate(posteriors[index] for index in indices[:-1]))
            prefixes = [
                frozenset(indices[: _find_nearest_index(cumulative, number / (split_count + 1)) + 1])
                for number in range(1, split_count + 1)
            ]
            behaviors = self._run_or_raise([(key, prefix) for prefix in prefixes])
            for prefix, behavior in zip(prefixes, behaviors, strict=True):
                observed_counts[prefix] += change.count_runs([] if behavior is None else [behavior])
        return suspect

    def _confirm_suspect(
        self, key: ScenarioKey, suspect: int, change: BehaviorChange
    ) -> BehaviorChange | None:
        """Test `suspect` alone on fresh pairs. Return `change`, or the failure if the scenario also fails."""
        mutants: list[Behavior] = []
        references: list[Behavior] = []
        wins = losses = 0
        while compute_e_value(wins, losses) < _E_VALUE_THRESHOLD:
            if len(mutants) >= _MAX_PAIRS or (len(mutants) >= 3 and 4 * (wins - losses) < len(mutants) - 1):
                return None
            pair_count = max(1, min(self._concurrency // 2, (_MIN_PAIRS if wins else 3) - wins))
            behaviors = self._run_or_raise([(key, frozenset([suspect])), (key, UNMUTATED)] * pair_count)
            for mutant, reference in zip(behaviors[::2], behaviors[1::2], strict=True):
                if mutant is not None and reference is not None:
                    mutants.append(mutant)
                    references.append(reference)
                    difference = change.count_runs([mutant]).passes - change.count_runs([reference]).passes
                    wins, losses = wins + (difference > 0), losses + (difference < 0)
        failure = BehaviorChange(FAILURE, is_gained=True)
        failure_increase = (
            failure.count_runs(mutants).pass_rate
            - failure.count_runs(self._behaviors[key, UNMUTATED]).pass_rate
        )
        return failure if failure_increase > 1 / 2 else change

    def _run_or_raise(self, trials: Sequence[MutantTrial]) -> Sequence[Behavior | None]:
        behaviors = self._run_trials(trials)
        if any(self._error_counts[trial] >= _MAX_ERRORS + len(self._behaviors[trial]) for trial in trials):
            raise _UnrunnableError
        return behaviors

    def _run_trials(self, trials: Sequence[MutantTrial]) -> Sequence[Behavior | None]:
        behaviors = self._probe(trials) if trials else []
        for trial, behavior in zip(trials, behaviors, strict=True):
            if behavior is None:
                self._error_counts[trial] += 1
            else:
                self._behaviors[trial].append(behavior)
        return behaviors


def _find_nearest_index(values: Sequence[float], target: float) -> int:
    return min(range(len(values)), key=lambda index: abs(values[index] - target))
