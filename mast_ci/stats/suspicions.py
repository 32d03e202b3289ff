"""Tracks which scenarios and suites are suspected of a regression, and plans the runs that decide them.

A suspicion is a function of the counts alone, so stored results show which ones the budget left open. No
constant here affects the validity of the sequential test. They are tuned with `benchmarks/false_alarms.py`.
"""

from collections.abc import Iterator, Set
from functools import cached_property
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from mast_ci.stats.exact_test import Stratum, compute_fisher_p_value
from mast_ci.stats.screening import DropEstimate, ScenarioEstimate, estimate_scenario, fit_suite_prior
from mast_ci.stats.sequential_test import (
    Metric,
    ScenarioKey,
    SequentialTest,
    find_regressed_metrics,
)

MIN_BATCH_SIZE = 8
"""The number of trials between two evaluations, unless more run concurrently."""
DISMISSAL_BAYES_FACTOR = 0.35
MAX_SCREENING_RUNS = 12
"""The number of candidate-only runs after which a scenario is either paired or dismissed."""
_PAIRING_BAYES_FACTOR = 30.0
_PAIRED_DISMISSAL_BAYES_FACTOR = 1.5
"""Replaces `DISMISSAL_BAYES_FACTOR` after `MAX_SCREENING_RUNS` extra runs."""
_PAIRING_FAILURE_COUNT = 6
"""A scenario with this many failures and no pass is paired, whatever its history."""
_RARE_PASS_FAILURE_COUNT = 20
"""Replaces `_PAIRING_FAILURE_COUNT` for a scenario that passed under a third of its history."""
_MIN_PAIRS_BELOW_HISTORY = 12
"""A significant drop from history needs this many pairs, to show whether the control shares it."""
_MAX_PAIRS_PER_SCENARIO = 60
_MIN_PAIRS_WITHOUT_PASS = 4
_TOTAL_PAIRS_WITHOUT_PASS = 80
"""Divided among the scenarios that the candidate never passes, so that an outage stays cheap."""
_MAX_INCONCLUSIVE_RUNS = 3
_MAX_SUITE_INCONCLUSIVE_RUNS = 12
_SUITE_DROPS = (0.07, 0.12, 0.25)
"""The relative drops in pass rate under the hypothesis that every scenario regressed."""
_SUITE_DROPS_WITHOUT_HISTORY = (0.2, 0.4)
"""Larger, because ruling out a small drop with pairs alone would exhaust the budget."""
_SUITE_DISMISSAL_BAYES_FACTOR = 0.08
_SUITE_DISMISSAL_BAYES_FACTOR_WITH_SHORT_HISTORY = 0.17
"""Higher, because a history of under three times the first pass leaves most harmless changes suspected."""
_MAX_HISTORY_BAYES_FACTOR = 10.0
"""Limits the weight of the first pass, whose drop may come from the provider and not from the change."""
_STABILITY_EXPONENT = 18


class SampleRequest(NamedTuple):
    key: ScenarioKey
    is_paired: bool


class ScenarioSuspicion(NamedTuple):
    bayes_factor: float
    needs_pairs: bool
    max_batch_count: int
    """The number of samples that can run at once with little waste."""


class MetricScreen:
    """The suspicions of one job under one metric."""

    def __init__(
        self, test: SequentialTest, metric: Metric, scenario_alpha: float, known_failures: KnownFailures
    ) -> None:
        self.metric = metric
        self.counts = test.counts[metric]
        self.totals = test.totals[metric]
        self.is_suite_below_history = False
        """Whether the first pass is significantly below history. The caller runs that test."""
        self._scenario_alpha = scenario_alpha
        self._known_failures = known_failures
        self._cache: dict[ScenarioKey, tuple[int, ScenarioSuspicion | None, ScenarioEstimate]] = {}
        never_passed_count = sum(
            not c.initial_passes and c.initial_failures > 0 for c in self.counts.values()
        )
        never_passed_count -= len(self.counts) // 5  # A flaky suite has this many by chance.
        self._pair_limit = min(
            _MAX_PAIRS_PER_SCENARIO,
            max(2 * _MIN_PAIRS_WITHOUT_PASS, _TOTAL_PAIRS_WITHOUT_PASS // max(1, never_passed_count)),
        )
        self._prior = fit_suite_prior(
            (c.history_passes, c.history_failures)
            if c.history_count
            else (c.initial_passes, c.initial_failures)
            for c in self.counts.values()
        )
        self._lacks_history = any(c.initial_failures and not c.history_count for c in self.counts.values())
        """Whether the first pass has a failure that only the control can explain."""
        has_long_history = (
            sum(c.history_count - 3 * (c.initial_passes + c.initial_failures) for c in self.counts.values())
            >= 0
        )
        self._suite_threshold = (
            _SUITE_DISMISSAL_BAYES_FACTOR
            if has_long_history
            else _SUITE_DISMISSAL_BAYES_FACTOR_WITH_SHORT_HISTORY
        )
        self._failed_keys = [key for key, counts in self.counts.items() if counts.initial_failures]

    @cached_property
    def history_drop(self) -> DropEstimate:
        """The first pass against history."""
        excess = expected_passes = variance = 0.0
        for counts in self.counts.values():
            run_count = counts.initial_passes + counts.initial_failures
            if run_count and (history_count := counts.history_count):
                total = history_count + run_count
                weight = run_count * history_count / total
                passes = counts.history_passes + counts.initial_passes
                excess += weight * (counts.history_passes / history_count - counts.initial_passes / run_count)
                expected_passes += weight * counts.history_passes / history_count
                variance += weight * passes * (total - passes) / (total * (total - 1))
        return DropEstimate(excess, expected_passes, variance)

    def find_suspected_scenarios(self) -> dict[ScenarioKey, ScenarioSuspicion]:
        """Return the open suspicions of single scenarios, including stalled ones."""
        keys = self.counts if self.totals.pair_count else self._failed_keys
        return {key: suspicion for key in keys if (suspicion := self._assess_scenario(key)[0])}

    def is_suite_suspected(self) -> bool:
        """Return whether a drop across the suite is still plausible."""
        totals = self.totals
        if (self.is_suite_below_history and totals.pair_count < _MIN_PAIRS_BELOW_HISTORY) or (
            self.is_control_unproven() and totals.pair_count < self._pair_limit // 2
        ):
            return True
        discordant_count = totals.candidate_only_failures + totals.control_only_failures
        paired_drop = DropEstimate(
            totals.candidate_only_failures - totals.control_only_failures,
            totals.pair_count * (totals.control_passes + 1) / (totals.pair_count + 1),
            discordant_count,
        )
        if (
            self._history_bayes_factor * paired_drop.compute_bayes_factor(_SUITE_DROPS)
            >= self._suite_threshold
        ):
            return bool(totals.control_passes) or totals.pair_count < _MIN_PAIRS_BELOW_HISTORY
        return (
            self._has_flaky_scenario_without_history()
            and paired_drop.compute_bayes_factor(_SUITE_DROPS_WITHOUT_HISTORY) >= DISMISSAL_BAYES_FACTOR
            and bool(totals.control_passes)
        )

    def is_control_unproven(self) -> bool:
        """Return whether the control has passed no run, although failures without history depend on it."""
        return not self.totals.control_passes and self._has_flaky_scenario_without_history()

    def is_control_failing(self, key: ScenarioKey) -> bool:
        """Return whether the control has no pass of a scenario that the candidate mostly fails.

        Pairs cannot show a difference then. It is expected only if the scenario also failed in history.
        """
        counts = self.counts[key]
        return (
            self.metric is None
            and bool(counts.control_failures)
            and not counts.control_passes
            and counts.candidate_failures > counts.candidate_passes
            and counts.history_passes >= counts.history_failures
        )

    def is_below_history(self, key: ScenarioKey) -> bool:
        """Return whether the candidate's runs of `key` are significantly worse than its history."""
        counts = self.counts[key]
        stratum = Stratum(
            counts.history_failures, counts.history_count, counts.candidate_failures, counts.candidate_count
        )
        return counts.candidate_failures > 1 and compute_fisher_p_value(stratum) <= self._scenario_alpha

    def is_stalled(self, key: ScenarioKey) -> bool:
        """Return whether most extra runs of `key`, or of the whole suite, were inconclusive."""
        counts, totals = self.counts[key], self.totals
        return bool(totals.inconclusive_runs) and (
            counts.inconclusive_runs >= max(_MAX_INCONCLUSIVE_RUNS, counts.extra_count + 1)
            or totals.inconclusive_runs >= max(_MAX_SUITE_INCONCLUSIVE_RUNS, 3 * totals.extra_count)
        )

    def iterate_suite_keys(self) -> Iterator[ScenarioKey]:
        """Yield scenarios for suite-wide pairs without end, in proportion to their expected evidence."""
        queue = []
        for index, (key, counts) in enumerate(self.counts.items()):
            if not self.is_stalled(key):
                rate = self._assess_scenario(key)[1].base_pass_rate
                # A stable scenario has few discordant pairs under the null, so it reveals a drop best.
                # Without history, only a scenario that has failed can have dropped.
                weight = (
                    rate**_STABILITY_EXPONENT
                    if counts.history_count
                    else rate * (0.02 + counts.candidate_failures / (counts.candidate_count + 1))
                ) + 1e-9
                queue.append(
                    ((counts.pair_count + counts.inconclusive_runs + 1) / weight, index, weight, key)
                )
        heapify(queue)
        while queue:
            priority, index, weight, key = heappop(queue)
            yield key
            heappush(queue, (priority + 1 / weight, index, weight, key))

    @cached_property
    def _history_bayes_factor(self) -> float:
        drop = self.history_drop
        if drop.excess_failures <= 0:
            return 0.0
        return min(_MAX_HISTORY_BAYES_FACTOR, drop.compute_bayes_factor(_SUITE_DROPS))

    def _has_flaky_scenario_without_history(self) -> bool:
        return self._lacks_history and any(
            counts.candidate_passes and not counts.history_count
            for counts in map(self.counts.__getitem__, self._failed_keys)
        )

    def _assess_scenario(self, key: ScenarioKey) -> tuple[ScenarioSuspicion | None, ScenarioEstimate]:
        counts = self.counts[key]
        run_count = counts.candidate_passes + counts.candidate_failures
        if (cached := self._cache.get(key)) is None or cached[0] != run_count:
            estimate = estimate_scenario(
                self._prior,
                counts.history_passes,
                counts.history_failures,
                counts.control_passes,
                counts.control_failures,
                counts.candidate_passes,
                counts.candidate_failures,
            )
            suspicion = (
                self._find_suspicion(key, estimate.bayes_factor) if counts.candidate_failures else None
            )
            cached = self._cache[key] = (run_count, suspicion, estimate)
        return cached[1], cached[2]

    def _find_suspicion(self, key: ScenarioKey, bayes_factor: float) -> ScenarioSuspicion | None:
        counts = self.counts[key]
        pair_count = counts.pair_count
        if counts.never_passed:
            is_accepted = not counts.history_passes if self.metric else key in self._known_failures.accepted
            limit = _MIN_PAIRS_WITHOUT_PASS if is_accepted else self._pair_limit // 2
            is_known = (self.metric, key) in self._known_failures.on_base
            if not counts.control_passes and (is_known or pair_count >= limit):
                return None
            is_rarely_passing = 0 < 2 * counts.history_passes < counts.history_failures
            if is_rarely_passing and counts.candidate_failures < _RARE_PASS_FAILURE_COUNT:
                return ScenarioSuspicion(bayes_factor, False, 3)
            needs_pairs = (
                bayes_factor >= _PAIRING_BAYES_FACTOR
                or counts.candidate_failures >= _PAIRING_FAILURE_COUNT
                or not counts.history_passes
            )
            max_count = 8 if counts.control_passes or bayes_factor >= _PAIRING_BAYES_FACTOR else 4
            return ScenarioSuspicion(bayes_factor, needs_pairs, max_count if needs_pairs else 3)
        if pair_count >= _MAX_PAIRS_PER_SCENARIO:
            return None
        if self.is_control_failing(key):
            return ScenarioSuspicion(bayes_factor, True, 2) if pair_count < self._pair_limit else None
        if bayes_factor >= _PAIRING_BAYES_FACTOR:
            return ScenarioSuspicion(bayes_factor, True, 8)
        if pair_count < _MIN_PAIRS_BELOW_HISTORY and self.is_below_history(key):
            return ScenarioSuspicion(bayes_factor, True, 4)
        if counts.extra_count >= MAX_SCREENING_RUNS:
            is_open = bayes_factor >= _PAIRED_DISMISSAL_BAYES_FACTOR
            return ScenarioSuspicion(bayes_factor, True, 4) if is_open else None
        if bayes_factor < DISMISSAL_BAYES_FACTOR:
            return None
        return ScenarioSuspicion(bayes_factor, False, 1 if bayes_factor < 1 else 2 if bayes_factor < 4 else 3)


class KnownFailures(NamedTuple):
    on_base: Set[tuple[Metric, ScenarioKey]] = frozenset()
    """What every trial failed in results of the base commit. The same failure is not suspected."""
    accepted: Set[ScenarioKey] = frozenset()
    """The scenarios that do not block if neither side passes them."""


_NO_KNOWN_FAILURES = KnownFailures()


class SuspicionTracker:
    """The suspicions of `test`, which must already have its initial runs."""

    def __init__(
        self,
        test: SequentialTest,
        outcome_alpha: float,
        mode_alpha: float,
        known_failures: KnownFailures = _NO_KNOWN_FAILURES,
    ) -> None:
        """`outcome_alpha` and `mode_alpha` are the levels of one scenario's test against its history."""
        self.test = test
        self.screens = [
            MetricScreen(test, metric, mode_alpha if metric else outcome_alpha, known_failures)
            for metric, scenarios in test.counts.items()
            if any(counts.initial_failures for counts in scenarios.values())
        ]
        """One for each metric that the first pass failed."""

    def plan_next_runs(self, concurrency: int = 1) -> list[SampleRequest]:
        """Return the next batch, most suspected scenarios first. It is empty once the test has stopped."""
        test = self.test
        remaining_count = test.config.max_runs - test.run_count
        if remaining_count <= 0 or find_regressed_metrics([test]):
            return []
        free_count = min(remaining_count, max(MIN_BATCH_SIZE, concurrency))
        requests = []
        for request in self._iterate_requests(concurrency):
            if (free_count := free_count - 1 - request.is_paired) < 0:
                break
            requests.append(request)
        return requests

    def _iterate_requests(self, concurrency: int) -> Iterator[SampleRequest]:
        suspicions: dict[ScenarioKey, ScenarioSuspicion] = {}
        for screen in self.screens:
            for key, suspicion in screen.find_suspected_scenarios().items():
                if not screen.is_stalled(key):
                    suspicions[key] = max(suspicion, suspicions.get(key, suspicion), key=_get_priority)
        ranked = sorted(suspicions.items(), key=lambda item: _get_priority(item[1]), reverse=True)
        suite_screen = next((screen for screen in self.screens if screen.is_suite_suspected()), None)
        outcomes = self.test.counts[None]
        if 3 * self.test.run_count > self.test.config.max_runs and any(
            outcomes[key].never_passed for key in suspicions
        ):
            # A scenario without a pass blocks if the budget ends first, so weaker suspicions wait for it.
            suite_screen = None
            ranked = [
                (key, suspicion)
                for key, suspicion in ranked
                if outcomes[key].never_passed or suspicion.bayes_factor >= _PAIRING_BAYES_FACTOR
            ]
        samples = [
            (count / max(1.0, min(suspicion.bayes_factor, 8.0)), SampleRequest(key, suspicion.needs_pairs))
            for key, suspicion in ranked
            for count in range(suspicion.max_batch_count)
        ]
        # Workers that would otherwise be idle take the speculative samples.
        if concurrency <= 1 and not any(
            suspicion.bayes_factor >= _PAIRING_BAYES_FACTOR for _, suspicion in ranked
        ):
            samples = [sample for sample in samples if not sample[0]]
        if ranked and ranked[0][1].bayes_factor >= _PAIRING_BAYES_FACTOR:
            key, suspicion = ranked[0]
            samples = [(-1.0 if request.key == key else rank, request) for rank, request in samples]
        yield from (request for _, request in sorted(samples, key=lambda sample: sample[0]))
        if suite_screen and (concurrency > 1 or not ranked):
            yield from (SampleRequest(key, True) for key in suite_screen.iterate_suite_keys())


def _get_priority(suspicion: ScenarioSuspicion) -> tuple[bool, float]:
    return suspicion.needs_pairs, suspicion.bayes_factor
