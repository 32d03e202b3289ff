"""Probabilistic bisection for the hunk that causes a regression in a nondeterministic scenario.

Each run reverts hunks that hold about half of the posterior probability, which Bayes' rule then updates. The
posterior only selects a suspect. Fresh pairs, with and without that hunk, confirm it under an anytime-valid
test. With spare workers, one round runs several sets of hunks, and more trials of each.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from math import ceil, exp, lgamma, log
from typing import Literal

from mast_ci.stats.significance import compute_e_value

type RevertedHunks = frozenset[int]
"""The indices of the reverted hunks."""
type ProbePlan = Mapping[RevertedHunks, int]
"""The number of trials to run in one round for each set of reverted hunks."""
type ProbeResults = Mapping[RevertedHunks, Sequence[bool | None]]
"""Each result is True (pass), False or None (inconclusive)."""
type SearchStatus = Literal[
    "found", "interaction", "multiple_causes", "outside_diff", "not_reproduced", "cannot_start", "budget"
]

_E_VALUE_THRESHOLD = 40
"""The e-value that confirms a hunk. An unrelated hunk reaches it with probability at most 1/40."""
_MIN_PAIRS = next(pairs for pairs in range(99) if compute_e_value(pairs, 0) >= _E_VALUE_THRESHOLD)
_CONFIRMATION_POSTERIOR = 0.9
_WEAK_LOG_ODDS, _STRONG_LOG_ODDS = log(30), log(300)
_MAX_REJECTED_HUNKS = 3
_MAX_INCONCLUSIVE_RUNS = 2
_MAX_UNRUNNABLE_SETS = 16
_RANDOM_SPLIT_COUNT = 12
_MAX_BATCH_SIZE = 24


@dataclass
class PassFailCounts:
    passes: int = 0
    failures: int = 0

    def __add__(self, other: PassFailCounts) -> PassFailCounts:
        return PassFailCounts(self.passes + other.passes, self.failures + other.failures)

    def __sub__(self, other: PassFailCounts) -> PassFailCounts:
        return PassFailCounts(self.passes - other.passes, self.failures - other.failures)

    @property
    def run_count(self) -> int:
        return self.passes + self.failures

    @property
    def pass_rate(self) -> float:
        """The posterior mean under the Jeffreys prior."""
        return (self.passes + 0.5) / (self.run_count + 1)

    @property
    def log_marginal_likelihood(self) -> float:
        """The log probability of these runs under one unknown pass rate, up to a constant."""
        return lgamma(self.passes + 0.5) + lgamma(self.failures + 0.5) - lgamma(self.run_count + 1)


def compute_cause_posteriors(
    suspects: Collection[int],
    observed_counts: Mapping[frozenset[int], PassFailCounts],
    counts_with_cause: PassFailCounts,
    counts_without_cause: PassFailCounts,
) -> dict[int, float]:
    """Return the posterior probability that each of `suspects` is the one element that changes a rate.

    `observed_counts` holds the results of each tested set. The other counts are the priors for the rates of
    sets with and without that element.
    """
    total, counts_by_suspect = PassFailCounts(), {suspect: PassFailCounts() for suspect in sorted(suspects)}
    for tested, counts in observed_counts.items():
        total += counts
        for suspect in tested.intersection(counts_by_suspect):
            counts_by_suspect[suspect] += counts
    log_likelihoods = {
        suspect: (counts_with_cause + counts).log_marginal_likelihood
        + (counts_without_cause + total - counts).log_marginal_likelihood
        for suspect, counts in counts_by_suspect.items()
    }
    maximum = max(log_likelihoods.values())
    normalizer = sum(exp(value - maximum) for value in log_likelihoods.values())
    return {suspect: exp(value - maximum) / normalizer for suspect, value in log_likelihoods.items()}


@dataclass(frozen=True)
class ConfirmedHunk:
    hunk_index: int
    reverted_counts: PassFailCounts
    candidate_counts: PassFailCounts


@dataclass
class HunkSearchResult:
    status: SearchStatus = "budget"
    confirmed_hunks: list[ConfirmedHunk] = field(default_factory=list)
    """Hunks whose reversion fixes the scenario: one for `found`, and one or two for `interaction`."""
    suspect_indices: list[int] = field(default_factory=list)
    """The hunks that may contain the cause, in descending order of probability."""
    run_count: int = 0


class _BudgetExhaustedError(Exception):
    pass


class HunkSearch:
    def __init__(
        self,
        hunk_files: Sequence[Hashable],
        probe: Callable[[ProbePlan], ProbeResults],
        control_counts: PassFailCounts,
        candidate_counts: PassFailCounts,
        max_runs: int,
        concurrency: int = 1,
        checkout_count: int = 1,
    ) -> None:
        """`hunk_files` gives each hunk's file, in diff order. The counts are those of the runs so far.

        One round can run `concurrency` trials, of `checkout_count` different sets of hunks.
        """
        self._concurrency, self._checkout_count = concurrency, min(checkout_count, concurrency)
        self._hunk_files = hunk_files
        self._probe = probe
        self._control_counts, self._candidate_counts = control_counts, candidate_counts
        self._max_runs = max_runs
        self._all_hunks = frozenset(range(len(hunk_files)))
        self._observed_counts: dict[RevertedHunks, PassFailCounts] = {}
        self._inconclusive_counts: Counter[RevertedHunks] = Counter()
        self._random = random.Random(0)
        self._result = HunkSearchResult(suspect_indices=sorted(self._all_hunks))

    def find_cause(self, hint_index: int | None = None) -> HunkSearchResult:
        """Run the search. The hunk at `hint_index`, such as another scenario's cause, is tested first."""
        try:
            self._result.status = self._run_search(hint_index)
        except _BudgetExhaustedError:
            confirmed_hunks = self._result.confirmed_hunks
            self._result.status = (
                "interaction" if confirmed_hunks and len(self._result.suspect_indices) > 1 else "budget"
            )
            if confirmed_hunks and self._result.suspect_indices == [confirmed_hunks[0].hunk_index]:
                self._result.status = "found"
        return self._result

    def _run_search(self, hint_index: int | None) -> SearchStatus:
        result = self._result
        if self._checkout_count > 1:
            self._run_opening_round(hint_index)
        if (is_passing := self._is_passing(frozenset(), _STRONG_LOG_ODDS)) is not False:
            return "not_reproduced" if is_passing else "cannot_start"
        if self._is_passing(self._all_hunks, _STRONG_LOG_ODDS) is False:
            return "outside_diff"
        is_hint_passing = hint_index is not None and self._is_passing(frozenset([hint_index]), _WEAK_LOG_ODDS)
        confirmed = (
            self._confirm_hunk(hint_index) if hint_index is not None and is_hint_passing else None
        ) or self._find_hunk(self._all_hunks)
        if not confirmed:
            result.suspect_indices = sorted(self._all_hunks)
            self._eliminate_files(
                [list(hunks) for _, hunks in groupby(result.suspect_indices, self._hunk_files.__getitem__)]
            )
            return (
                "cannot_start"
                if any(map(self._is_unrunnable, self._inconclusive_counts))
                else "multiple_causes"
            )
        result.confirmed_hunks, result.suspect_indices = [confirmed], [confirmed.hunk_index]
        remaining_hunks = self._all_hunks - {confirmed.hunk_index}
        if not (remaining_hunks and self._is_passing(remaining_hunks, _STRONG_LOG_ODDS)):
            return "found"
        result.suspect_indices = [confirmed.hunk_index, *sorted(remaining_hunks)]
        if interacting_hunk := self._find_hunk(remaining_hunks):
            result.confirmed_hunks.append(interacting_hunk)
            result.suspect_indices = [confirmed.hunk_index, interacting_hunk.hunk_index]
        return "interaction"

    def _run_opening_round(self, hint_index: int | None) -> None:
        """Test both ends of the diff, and on the spare workers either the hint or the first splits."""
        plan = {frozenset[int](): 0, self._all_hunks: 0}
        if hint_index is not None and self._checkout_count > len(plan):
            plan[frozenset([hint_index])] = 0
        plan = dict.fromkeys(plan, self._estimate_runs(_STRONG_LOG_ODDS, len(plan)))
        spare_count = min(self._get_batch_size() - sum(plan.values()), self._checkout_count - len(plan))
        if spare_count >= 0:
            posteriors = self._compute_posteriors(self._all_hunks, ())
            splits = self._choose_splits(posteriors, spare_count) if hint_index is None else []
            self._run_round(dict.fromkeys(splits, 1) | plan)

    def _get_batch_size(self) -> int:
        """Return how many trials the next round may run, keeping enough of the budget for a confirmation."""
        spare_runs = self._max_runs - self._result.run_count - 4 * _MIN_PAIRS
        return max(1, min(self._concurrency, _MAX_BATCH_SIZE, spare_runs))

    def _estimate_runs(self, log_odds: float, set_count: int = 1) -> int:
        """Return the fewest trials that can add `log_odds`, limited to 1 / `set_count` of a round."""
        step = min(abs(self._compute_log_odds(PassFailCounts(*counts))) for counts in ((1, 0), (0, 1)))
        return max(1, min(ceil(log_odds / max(step, 0.1)), self._get_batch_size() // set_count))

    def _find_hunk(self, suspects: Collection[int]) -> ConfirmedHunk | None:
        result, rejected = self._result, set[int]()
        confirmed_indices = [confirmed.hunk_index for confirmed in result.confirmed_hunks]
        run_limit = (
            result.run_count + self._estimate_run_limit(len(suspects)) + 2 * (self._get_batch_size() - 1)
        )
        max_unrunnable_sets = _MAX_UNRUNNABLE_SETS + 2 * (self._checkout_count - 1)
        while len(rejected) < min(_MAX_REJECTED_HUNKS, len(suspects)) and result.run_count < run_limit:
            posteriors = self._compute_posteriors(set(suspects) - rejected, confirmed_indices)
            ranked = sorted(posteriors, key=lambda hunk: -posteriors[hunk])
            cumulative = accumulate((posteriors[hunk] for hunk in ranked), initial=0.0)
            result.suspect_indices = [
                *confirmed_indices,
                *(hunk for hunk, probability in zip(ranked, cumulative, strict=False) if probability < 0.99),
            ]
            # Two interacting hunks split the posterior, so neither would reach the threshold.
            top_hunk_counts = self._observed_counts.get(frozenset(ranked[:1]), PassFailCounts())
            if (
                posteriors[ranked[0]] >= _CONFIRMATION_POSTERIOR
                or self._compute_log_odds(top_hunk_counts) >= _WEAK_LOG_ODDS
            ):
                previous_run_count = result.run_count
                if confirmed := self._confirm_hunk(ranked[0]):
                    return confirmed
                rejected.add(ranked[0])
                run_limit += result.run_count - previous_run_count
            elif sum(map(self._is_unrunnable, self._inconclusive_counts)) < max_unrunnable_sets and (
                splits := self._choose_splits(posteriors, min(self._checkout_count, self._get_batch_size()))
            ):
                self._run_round(dict.fromkeys(splits, self._estimate_runs(_WEAK_LOG_ODDS, len(splits))))
            else:
                break
        return None

    def _estimate_run_limit(self, suspect_count: int) -> float:
        """Return a multiple of the expected runs needed to identify one hunk among `suspect_count`."""
        rate_difference = max(0.1, self._control_counts.pass_rate - self._candidate_counts.pass_rate)
        return 6 * (log(suspect_count) + 3) / rate_difference**2

    def _compute_posteriors(
        self, suspects: Collection[int], confirmed_indices: Collection[int]
    ) -> dict[int, float]:
        """Return the posterior probability that each of `suspects` is the cause.

        Runs that revert one of `confirmed_indices` carry no information on the others, and are excluded.
        """
        observed_counts = {
            reverted: counts
            for reverted, counts in self._observed_counts.items()
            if reverted.isdisjoint(confirmed_indices)
        }
        return compute_cause_posteriors(
            suspects, observed_counts, self._control_counts, self._candidate_counts
        )

    def _choose_splits(self, posteriors: dict[int, float], max_count: int) -> list[RevertedHunks]:
        """Return up to `max_count` hunk sets that are close to half of the posterior and likely to run."""
        unrunnable = [reverted for reverted in self._inconclusive_counts if self._is_unrunnable(reverted)]
        dependent_groups = self._group_dependent_hunks() if unrunnable else []
        separated_counts = [_count_separated_pairs(reverted, dependent_groups) for reverted in unrunnable]

        def score_split(reverted: RevertedHunks) -> float:
            probability, runnable_probability = sum(posteriors.get(hunk, 0) for hunk in reverted), 1.0
            for failed, pair_count in zip(unrunnable, separated_counts, strict=True):
                joint_count = sum(
                    _count_jointly_separated_pairs(reverted, failed, group) for group in dependent_groups
                )
                runnable_probability *= 1 - joint_count / pair_count if pair_count else 1
            return probability * (1 - probability) * runnable_probability

        splits = [
            reverted
            for reverted in self._generate_splits(posteriors, dependent_groups)
            if not self._is_unrunnable(reverted)
        ]
        scores = {reverted: score_split(reverted) for reverted in splits}
        ranked = [item for item in sorted(scores, key=lambda item: -scores[item]) if scores[item] > 1e-4]
        if ranked and not unrunnable and max_count > 1:
            ranked = list(dict.fromkeys([ranked[0], *self._generate_refinements(ranked[0], posteriors)]))
        return ranked[:max_count]

    def _generate_refinements(
        self, first: RevertedHunks, posteriors: dict[int, float]
    ) -> Iterator[RevertedHunks]:
        """Yield sets that, with `first`, give each probable hunk a distinct pattern of results.

        As many random sets follow, so that one chance result does not point to another hunk.
        """
        top_posterior = max(posteriors.values())
        hunks = [hunk for hunk in posteriors if posteriors[hunk] > top_posterior / 100]
        groups = [[hunk for hunk in hunks if (hunk in first) == side] for side in (True, False)]
        while groups := [group for group in groups if len(group) > 1]:
            yield frozenset(hunk for group in groups for hunk in group[: len(group) // 2])
            groups = [
                half for group in groups for half in (group[: len(group) // 2], group[len(group) // 2 :])
            ]
        for _ in range(len(hunks).bit_length() + 2 if len(hunks) > 1 else 0):
            yield frozenset(self._random.sample(hunks, len(hunks) // 2))

    def _group_dependent_hunks(self) -> list[RevertedHunks]:
        """Group the hunks that no runnable set has separated. Only hunks in one group can be dependent."""
        runnable = [reverted for reverted, counts in self._observed_counts.items() if counts.run_count]
        groups: defaultdict[tuple[bool, ...], set[int]] = defaultdict(set)
        for hunk in sorted(self._all_hunks):
            groups[tuple(hunk in reverted for reverted in runnable)].add(hunk)
        return [frozenset(group) for group in groups.values() if len(group) > 1]

    def _generate_splits(
        self, posteriors: dict[int, float], dependent_groups: Sequence[RevertedHunks]
    ) -> Iterator[RevertedHunks]:
        """Yield hunk sets to try. Contiguous sets come first, because adjacent hunks are often dependent."""
        hunks = list(posteriors)
        middle = next(
            index for index, cumulative in enumerate(accumulate(posteriors.values())) if cumulative >= 0.5
        )
        # Always take a prefix, so that the search converges on one hunk even if two qualify.
        yield from (frozenset(hunks[:end]) for end in (middle, middle + 1))
        yield frozenset([max(hunks, key=posteriors.__getitem__)])
        probable_hunks = [hunk for hunk in hunks if posteriors[hunk] * len(hunks) > 0.5]
        for iteration in range(_RANDOM_SPLIT_COUNT if dependent_groups else 0):
            is_file_reverted = {self._hunk_files[hunk]: self._random.random() < 0.5 for hunk in hunks}
            yield frozenset(hunk for hunk in hunks if is_file_reverted[self._hunk_files[hunk]])
            yield frozenset(
                hunk for hunk in probable_hunks if self._random.random() < (0.5 if iteration % 2 else 0.25)
            )

    def _confirm_hunk(self, hunk: int) -> ConfirmedHunk | None:
        """Run pairs with and without `hunk` until the e-value confirms it. Return None on futility."""
        reverted, reverted_counts, candidate_counts = frozenset([hunk]), PassFailCounts(), PassFailCounts()
        candidate_only_failures = reverted_only_failures = inconclusive_count = 0
        while compute_e_value(candidate_only_failures, reverted_only_failures) < _E_VALUE_THRESHOLD:
            is_futile = (
                self._compute_log_odds(reverted_counts) < -_STRONG_LOG_ODDS
                or compute_e_value(candidate_only_failures, reverted_only_failures) < 0.1
            )
            if (
                is_futile
                or self._is_unrunnable(reverted)
                or inconclusive_count > reverted_counts.run_count + _MIN_PAIRS
            ):
                return None
            remaining_pairs = (self._max_runs - self._result.run_count) // 2
            pairs_per_round = self._get_batch_size() // min(2, self._checkout_count)
            batch_size = max(
                1,
                min(
                    max(4 if reverted_counts.run_count else 3, pairs_per_round),
                    max(_MIN_PAIRS - candidate_only_failures, min(pairs_per_round, 3)),
                    remaining_pairs,
                ),
            )
            plan = {reverted: batch_size, frozenset(): batch_size}
            # The check for a second cause follows a confirmation, and can use this round's spare workers.
            spare_count = min(self._get_batch_size() - 2 * batch_size, self._estimate_runs(_STRONG_LOG_ODDS))
            others = self._all_hunks - reverted
            if (
                self._checkout_count > 2
                and spare_count > 0
                and others
                and others not in self._observed_counts
            ):
                plan[others] = spare_count
            results = self._run_round(plan)
            for reverted_passed, candidate_passed in zip(
                results[reverted], results[frozenset()], strict=True
            ):
                if reverted_passed is None or candidate_passed is None:
                    inconclusive_count += 1
                    continue
                reverted_counts += PassFailCounts(int(reverted_passed), int(not reverted_passed))
                candidate_counts += PassFailCounts(int(candidate_passed), int(not candidate_passed))
                candidate_only_failures, reverted_only_failures = (
                    candidate_only_failures + (reverted_passed > candidate_passed),
                    reverted_only_failures + (reverted_passed < candidate_passed),
                )
        return ConfirmedHunk(hunk, reverted_counts, candidate_counts)

    def _eliminate_files(self, files: list[list[int]]) -> None:
        """Remove from the suspects each file whose hunks can stay applied while the scenario passes."""
        result, half = self._result, len(files) // 2
        for file_group in (files[:half], files[half:]) if half else ():
            remaining = frozenset(result.suspect_indices).difference(*file_group)
            if remaining and self._is_passing(remaining, _STRONG_LOG_ODDS):
                result.suspect_indices = sorted(remaining)
            else:
                self._eliminate_files(file_group)

    def _is_passing(self, reverted: RevertedHunks, min_log_odds: float) -> bool | None:
        """Return whether the pass rate with `reverted` matches the control's, or None if it is unrunnable."""
        while (
            abs(log_odds := self._compute_log_odds(self._observed_counts.get(reverted, PassFailCounts())))
            < min_log_odds
        ):
            if self._is_unrunnable(reverted):
                return None
            self._run_round({reverted: self._estimate_runs(min_log_odds - abs(log_odds))})
        return log_odds > 0

    def _compute_log_odds(self, counts: PassFailCounts) -> float:
        # Clamp the rates, which come from small samples, so that a single run is never decisive.
        high, low = min(self._control_counts.pass_rate, 0.95), max(self._candidate_counts.pass_rate, 0.05)
        return counts.passes * log(high / low) + counts.failures * log((1 - high) / (1 - low))

    def _is_unrunnable(self, reverted: RevertedHunks) -> bool:
        run_count = self._observed_counts.get(reverted, PassFailCounts()).run_count
        is_required = len(reverted) <= 1 or reverted == self._all_hunks
        return (
            self._inconclusive_counts[reverted]
            >= (_MAX_INCONCLUSIVE_RUNS if is_required else 1) + 3 * run_count
        )

    def _run_round(self, plan: ProbePlan) -> ProbeResults:
        if self._result.run_count + sum(plan.values()) > self._max_runs:
            raise _BudgetExhaustedError
        self._result.run_count += sum(plan.values())
        results = self._probe(plan)
        for reverted, outcomes in results.items():
            counts = PassFailCounts(outcomes.count(True), outcomes.count(False))
            self._observed_counts[reverted] = self._observed_counts.get(reverted, PassFailCounts()) + counts
            self._inconclusive_counts[reverted] += outcomes.count(None)
        return results


def _count_separated_pairs(reverted: RevertedHunks, dependent_groups: Sequence[RevertedHunks]) -> int:
    """Count the possibly dependent pairs that `reverted` separates. One of them explains a startup error."""
    return sum(len(group & reverted) * len(group - reverted) for group in dependent_groups)


def _count_jointly_separated_pairs(first: RevertedHunks, second: RevertedHunks, group: RevertedHunks) -> int:
    inside, outside = group & first, group - first
    return len(inside & second) * len(outside - second) + len(inside - second) * len(outside & second)
