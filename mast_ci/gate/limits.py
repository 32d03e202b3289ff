"""Checks of fixed limits. Proven runs make a check violated, and unchecked runs can make it undecided."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mast_ci.config.policy import ModeLimit, ThresholdRules, expand_mode_ids
from mast_ci.gate.evidence import ClassifiedRun, GateEvidence, has_model_judge, list_scenario_ids
from mast_ci.gate.reuse import discount_repeated_failures
from mast_ci.results.costs import CostUnit
from mast_ci.results.decision import CheckResult
from mast_ci.taxonomy import CATEGORIES
from mast_ci.wording import format_count, format_fraction, format_names, format_percent, join_with_and

RULE_ASSESSED_MODES = frozenset({"FM-1.3", "FM-1.5", "FM-2.1", "FM-2.6", "FM-3.1", "FM-3.3"})
"""The modes that the rules assess without a model."""
_MEASUREMENT_HINTS: dict[CostUnit, str] = {
    "tokens": "Set `capture: proxy`, or write token usage into the trace.",
    "usd": "Set `capture: proxy` and use a model with a known price, or limit `tokens` instead.",
    "seconds": "Run the scenarios with `mast-ci run`, or give each run its `seconds`.",
}
_CAPTURED_MEASUREMENT_HINTS: dict[CostUnit, str] = _MEASUREMENT_HINTS | {
    "tokens": "The provider reported no usage. Use one that does, or write token usage into the trace.",
    "usd": "Use a model with a known price and a provider that reports usage, or limit `tokens` instead.",
}

_EPSILON = 1e-12
_ASSESS_HINT = (
    "Name a model with `--model`, or record traces with the tool calls that rules and contracts need."
)
_CONFIRM_HINT = "Name a model with `--model` to confirm or dismiss the finding."
_CONFIRM_REMEDY = (
    f"{_CONFIRM_HINT} If the agent was right, add the phrase with which it reported the failure to "
    "`judge.admissions`, or waive the finding by its `quote`. To count only proven findings, add "
    "`if_assessed: true` to the limit."
)
_SKIP_LIMIT_HINT = "To skip the limit instead, add `if_assessed: true` to it."


@dataclass(frozen=True)
class ThresholdCheck:
    """Applies the mode limits, pass rate, failure count and per-run caps of `rules` to `runs`."""

    evidence: GateEvidence
    rules: ThresholdRules
    runs: Sequence[ClassifiedRun]

    def evaluate(self) -> Iterator[CheckResult]:
        if self.runs:
            yield from discount_repeated_failures(self._check_runs, self.runs)

    def _check_runs(self, runs: Sequence[ClassifiedRun]) -> Iterator[CheckResult]:
        evidence, rules = self.evidence, self.rules
        for mode_id, limit in rules.active_limits.items():
            yield _check_mode_limit(evidence, runs, mode_id, limit)
        if rules.min_pass_rate is not None:
            yield _check_min_pass_rate(evidence, runs, rules.min_pass_rate)
        if rules.max_failed is not None:
            yield _check_max_failed(evidence, runs, rules.max_failed)
        if rules.max_tokens_per_run is not None:
            yield _check_per_run_limit(evidence, runs, "tokens", rules.max_tokens_per_run)
        if rules.max_seconds_per_run is not None:
            yield _check_per_run_limit(evidence, runs, "seconds", rules.max_seconds_per_run)


@dataclass(frozen=True)
class MustPassCheck:
    """Requires every first-pass trial of each `must_pass` scenario to pass."""

    evidence: GateEvidence

    def evaluate(self) -> Iterator[CheckResult]:
        return discount_repeated_failures(self._check_runs, self.evidence.first_pass_runs)

    def _check_runs(self, all_runs: Sequence[ClassifiedRun]) -> Iterator[CheckResult]:
        results, build_result = self.evidence.results, partial(CheckResult, rule="must_pass")
        required = {info.id for info in results.scenarios if info.must_pass} - self.evidence.waived_scenarios
        runs = [classified for classified in all_runs if classified.run.scenario in required]
        missing = set() if results.partial or results.shard else required.difference(list_scenario_ids(runs))
        not_passed = {classified.run.scenario for classified in runs if classified.run.outcome != "passed"}
        if failed := _filter_by_outcome(runs, "failed"):
            scenarios, times = list_scenario_ids(failed), format_count(len(failed), "time")
            message = f"{format_names(scenarios)} must pass every trial, and failed {times}."
            yield build_result(status="violated", message=message, scenarios=scenarios)
        elif scenarios := sorted(missing | not_passed):
            message = f"{format_names(scenarios)} must pass every trial, and not every outcome is known."
            yield build_result(status="undecided", message=message, scenarios=scenarios)
        elif runs:
            yield build_result(
                status="holds", message=f"{format_names(list_scenario_ids(runs))} passed every trial."
            )


@dataclass(frozen=True)
class ModeOccurrences:
    """The runs that show a mode, or any mode of a category."""

    proven_runs: list[ClassifiedRun]
    waived_count: int
    unchecked_count: int
    possible_runs: list[ClassifiedRun]


def find_mode_occurrences(
    evidence: GateEvidence, runs: Sequence[ClassifiedRun], mode_id: str
) -> ModeOccurrences:
    """Partition `runs` by how certainly they show the mode or category `mode_id`."""
    modes = expand_mode_ids(mode_id, evidence.modes)
    proven_runs, waived_count, unchecked_count, possible_runs = [], 0, 0, []
    for classified in runs:
        is_certain = not (classified.unchecked_modes or classified.possible_modes or classified.waived_modes)
        if is_certain and modes.isdisjoint(classified.found_modes):
            continue
        unwaived_modes = modes - evidence.get_waived_modes(classified.run.scenario)
        if not unwaived_modes.isdisjoint(classified.found_modes):
            proven_runs.append(classified)
            continue
        waived_count += not modes.isdisjoint(classified.found_modes | classified.waived_modes)
        if not unwaived_modes.isdisjoint(classified.unchecked_modes):
            unchecked_count += 1
        elif not unwaived_modes.isdisjoint(classified.possible_modes):
            possible_runs.append(classified)
    return ModeOccurrences(proven_runs, waived_count, unchecked_count, possible_runs)


def format_mode_title(evidence: GateEvidence, mode_id: str) -> str:
    definition = evidence.modes.get(mode_id) or CATEGORIES.get(mode_id)
    return f"{mode_id} ({definition.name})" if definition else mode_id


def get_mode_fix(evidence: GateEvidence, mode_id: str) -> str | None:
    mode = evidence.modes.get(mode_id)
    return mode.fix if mode and mode.fix else None


def _filter_by_outcome(runs: Sequence[ClassifiedRun], outcome: str) -> list[ClassifiedRun]:
    return [classified for classified in runs if classified.run.outcome == outcome]


def _exceeds_limit(limit: ModeLimit, hit_count: int, run_count: int) -> bool:
    exceeds_rate = limit.max_rate is not None and hit_count > (limit.max_rate + _EPSILON) * run_count
    return exceeds_rate or (limit.max is not None and hit_count > limit.max)


def _check_mode_limit(
    evidence: GateEvidence, runs: Sequence[ClassifiedRun], mode_id: str, limit: ModeLimit
) -> CheckResult:
    occurrences = find_mode_occurrences(evidence, runs, mode_id)
    hit_count, run_count = len(occurrences.proven_runs), len(runs)
    build_result = partial(
        CheckResult, rule=f"limits.{mode_id}", statistics={"observed": hit_count, "run_count": run_count}
    )
    rate = f" ({format_percent(hit_count / run_count)})" if limit.max_rate and hit_count else ""
    title = format_mode_title(evidence, mode_id)
    counts = f"{title} shows in {format_fraction(hit_count, run_count)}{rate}, with {limit}"
    if _exceeds_limit(limit, hit_count, run_count):
        scenarios = list_scenario_ids(occurrences.proven_runs)
        result = build_result(
            status="violated",
            message=f"{counts}: {format_names(scenarios)}.",
            hint=get_mode_fix(evidence, mode_id),
            scenarios=scenarios,
        )
        is_final = limit.max_rate == 0 or (limit.max is not None and hit_count > limit.max)
        return result if is_final else evidence.downgrade_if_partial(result)

    upper_bound = hit_count + occurrences.unchecked_count
    if _exceeds_limit(limit, upper_bound, run_count):
        unchecked = format_count(occurrences.unchecked_count, "unchecked run")
        return build_result(status="undecided", message=f"{counts}, but {unchecked} could exceed the limit.")
    modes = expand_mode_ids(mode_id, evidence.modes)
    unassessable_modes = sorted(modes - evidence.assessable_modes)
    if len(unassessable_modes) == len(modes):
        return _check_unassessable_limit(evidence, mode_id, limit)

    unassessed = [] if limit.if_assessed else _find_unassessed_runs(evidence, runs, modes)
    possible = [] if limit.if_assessed else occurrences.possible_runs
    could_exceed = _exceeds_limit(limit, upper_bound + len(possible) + len(unassessed), run_count)
    if could_exceed and possible:
        summary = (
            f"{counts}, but it is possible in {format_count(len(possible), 'run')} "
            f"of {format_names(list_scenario_ids(possible))}."
        )
        detail = f"{format_count(len(unassessed), 'more run')} could not be assessed for it."
        return build_result(
            status="undecided",
            message=f"{summary} {detail}" if unassessed else summary,
            summary=summary if unassessed else None,
            hint=_CONFIRM_HINT,
            remedy=_CONFIRM_REMEDY,
            scenarios=list_scenario_ids(possible + unassessed),
        )
    if could_exceed:
        return build_result(
            status="undecided",
            message=f"{counts}, but {format_count(len(unassessed), 'run')} could not be assessed for it, "
            f"in {format_names(list_scenario_ids(unassessed))}.",
            hint=_ASSESS_HINT,
            remedy=f"{_ASSESS_HINT} {_SKIP_LIMIT_HINT}",
            scenarios=list_scenario_ids(unassessed),
        )

    parts = [counts]
    if occurrences.waived_count:
        parts.append(f"{format_count(occurrences.waived_count, 'more run')} waived")
    if occurrences.possible_runs:
        parts.append(f"possible in {format_count(len(occurrences.possible_runs), 'run')}")
    if (assessed_count := sum(not modes.isdisjoint(item.assessed_modes) for item in runs)) < run_count:
        parts.append(f"assessed in {format_count(assessed_count, 'run')}")
    if unassessable_modes:
        parts.append(f"not assessed for {join_with_and(unassessable_modes, len(modes))}")
    return build_result(status="holds", message="; ".join(parts) + ".")


def _find_unassessed_runs(
    evidence: GateEvidence, runs: Sequence[ClassifiedRun], modes: set[str]
) -> list[ClassifiedRun]:
    """Return the `runs` that no judge assessed for `modes`.

    The LLM judge skips passed runs by design, so they are exempt unless the rules should assess `modes`.
    """
    exempts_passed_runs = has_model_judge(evidence.results) and not modes <= RULE_ASSESSED_MODES
    return [
        classified
        for classified in runs
        if modes.isdisjoint(
            classified.assessed_modes | classified.unchecked_modes | classified.possible_modes
        )
        and not modes <= evidence.get_waived_modes(classified.run.scenario)
        and not (exempts_passed_runs and classified.assessed_modes and classified.run.outcome == "passed")
    ]


def _check_unassessable_limit(evidence: GateEvidence, mode_id: str, limit: ModeLimit) -> CheckResult:
    rule = f"limits.{mode_id}"
    message = f"No judge could assess {format_mode_title(evidence, mode_id)} in any run"
    if limit.if_assessed:
        return CheckResult(rule=rule, status="skipped", message=f"{message}.")
    hint = (
        _ASSESS_HINT
        if mode_id in evidence.modes or mode_id in CATEGORIES
        else f"Define {mode_id} as a custom mode of the judge, or correct its id in the policy."
    )
    return CheckResult(
        rule=rule,
        status="undecided",
        message=f"{message}, so its limit is unchecked.",
        hint=hint,
        remedy=f"{hint} {_SKIP_LIMIT_HINT}",
    )


def _check_min_pass_rate(
    evidence: GateEvidence, runs: Sequence[ClassifiedRun], minimum: float
) -> CheckResult:
    build_result = partial(CheckResult, rule="min_pass_rate")
    if not (rated := [classified for classified in runs if classified.run.outcome != "unknown"]):
        message = "No run has a known outcome, so there is no pass rate."
        return build_result(status="undecided", message=message, hint="Provide outcomes with `--outcomes`.")
    if not (unwaived := evidence.exclude_waived(rated)):
        return build_result(status="skipped", message="Every scenario is waived.")
    failed, error_count = _filter_by_outcome(unwaived, "failed"), len(_filter_by_outcome(unwaived, "error"))
    run_count = len(unwaived)
    pass_count, required_count = run_count - len(failed) - error_count, (minimum - _EPSILON) * run_count
    build_result = partial(
        build_result,
        statistics={"observed": pass_count / run_count, "limit": minimum, "run_count": run_count},
    )
    fraction = format_fraction(pass_count, run_count, "run" if run_count == len(rated) else "unwaived run")
    counts = (
        f"{fraction} passed ({format_percent(pass_count / run_count)}), "
        f"with at least {format_percent(minimum)} required"
    )
    if pass_count + error_count < required_count:
        scenarios = list_scenario_ids(failed)
        message = f"{counts}: {format_names(scenarios)} failed."
        result = build_result(status="violated", message=message, scenarios=scenarios)
        return result if minimum == 1 else evidence.downgrade_if_partial(result)
    if pass_count < required_count:
        message = f"{counts}, but {format_count(error_count, 'unchecked run')} could change the result."
        return build_result(status="undecided", message=message)
    return build_result(status="holds", message=f"{counts}.")


def _check_max_failed(evidence: GateEvidence, runs: Sequence[ClassifiedRun], maximum: int) -> CheckResult:
    if not (rated := [classified for classified in runs if classified.run.outcome != "unknown"]):
        return CheckResult(rule="max_failed", status="skipped", message="No run has a known outcome.")
    unwaived = evidence.exclude_waived(rated)
    failed, error_count = _filter_by_outcome(unwaived, "failed"), len(_filter_by_outcome(unwaived, "error"))
    statistics: dict[str, float] = {"observed": len(failed), "limit": maximum, "run_count": len(unwaived)}
    build_result = partial(CheckResult, rule="max_failed", statistics=statistics)
    noun = "run" if len(unwaived) == len(rated) else "unwaived run"
    counts = f"{format_fraction(len(failed), len(unwaived), noun)} failed, with {ModeLimit(max=maximum)}"
    if len(failed) > maximum:
        scenarios = list_scenario_ids(failed)
        return build_result(
            status="violated", message=f"{counts}: {format_names(scenarios)}.", scenarios=scenarios
        )
    if len(failed) + error_count > maximum:
        message = f"{counts}, but {format_count(error_count, 'unchecked run')} could exceed the limit."
        return build_result(status="undecided", message=message)
    return build_result(status="holds", message=f"{counts}.")


def _check_per_run_limit(
    evidence: GateEvidence, runs: Sequence[ClassifiedRun], unit: CostUnit, maximum: float
) -> CheckResult:
    unwaived = evidence.exclude_waived(runs)
    costs = [(item, getattr(item.run, unit)) for item in unwaived if item.run.outcome != "error"]
    highest_cost = round(max((cost or 0 for _, cost in costs), default=0), 2)
    build_result = partial(
        CheckResult, rule=f"max_{unit}_per_run", statistics={"observed": highest_cost, "limit": maximum}
    )
    limit_text, highest_text = f"{maximum:,.10g} {unit}", f"{highest_cost:,.10g}"
    if exceeding := [classified for classified, cost in costs if cost is not None and cost > maximum]:
        scenarios, fraction = list_scenario_ids(exceeding), format_fraction(len(exceeding), len(runs))
        message = f"{fraction} took over {limit_text}, up to {highest_text}: {format_names(scenarios)}."
        return build_result(status="violated", message=message, scenarios=scenarios)
    if unmeasured := [classified for classified, cost in costs if cost is None]:
        return build_result(
            status="undecided",
            message=f"{format_fraction(len(unmeasured), len(runs))} recorded no {unit} to check.",
            hint=get_measurement_hint(unit, unmeasured),
            scenarios=list_scenario_ids(unmeasured),
        )
    if error_count := len(unwaived) - len(costs):
        message = f"{format_count(error_count, 'unchecked run')} could have taken over {limit_text}."
        return build_result(status="undecided", message=message)
    return build_result(
        status="holds", message=f"No run took over {limit_text}; the maximum was {highest_text}."
    )


def get_measurement_hint(unit: CostUnit, runs: Sequence[ClassifiedRun]) -> str:
    """Return how to measure `unit` in `runs`. It suggests the proxy only if that saw no model call."""
    is_captured = any(classified.run.model_calls for classified in runs)
    return (_CAPTURED_MEASUREMENT_HINTS if is_captured else _MEASUREMENT_HINTS)[unit]
