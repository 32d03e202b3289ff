"""Checks for runs that are missing, ended in an error or were not judged. No policy can disable them."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from mast_ci.gate.evidence import ClassifiedRun, GateEvidence, is_unjudged, list_scenario_ids
from mast_ci.results.baselines import Baseline
from mast_ci.results.decision import CheckResult
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.wording import format_count, format_fraction, format_names, join_with_and, summarize_causes


@dataclass(frozen=True)
class CompletenessCheck:
    """Makes the verdict undecided while runs, judgements or the baseline are missing."""

    evidence: GateEvidence
    baseline: Baseline
    resolved_keys: Set[ScenarioKey]
    """Scenarios that the control resolved. An error in their extra runs only voids one pair."""

    def evaluate(self) -> Iterator[CheckResult]:
        yield from _check_complete(self.evidence)
        if self.evidence.first_pass_runs:
            yield _check_run_errors(self.evidence, self.resolved_keys)
            yield from _check_judge_errors(self.evidence)
            yield from _check_quotes(self.evidence)
        if self.baseline.is_unavailable:
            yield CheckResult(
                rule="baseline",
                status="undecided",
                message=f"The baseline could not be fetched: {_format_causes([self.baseline.description])}",
                hint="Run the job again, or pass stored results with `--baseline`.",
            )


def check_any_run_passed(evidence: GateEvidence) -> Iterator[CheckResult]:
    """Yield an undecided result if every run of `mast-ci run` failed, which no comparison can excuse."""
    results, unwaived = evidence.results, evidence.exclude_waived(evidence.first_pass_runs)
    is_whole_run = evidence.is_from_run_command and not results.shard
    if unwaived and is_whole_run and all(run.outcome == "failed" for run in results.runs):
        yield CheckResult(
            rule="runs.passed",
            status="undecided",
            message="No run passed, so nothing shows that the agent works: "
            f"{_format_causes([classified.run.problem for classified in unwaived])}",
            hint="Fix the cause, or run at least one scenario that passes.",
            scenarios=list_scenario_ids(unwaived),
        )


def _check_complete(evidence: GateEvidence) -> Iterator[CheckResult]:
    results, runs = evidence.results, evidence.first_pass_runs
    if results.incomplete:
        hints = results.incomplete_hints
        causes = [_format_causes([_remove_hint(entry, hints.get(entry))]) for entry in results.incomplete]
        remedies = list(dict.fromkeys(filter(None, map(hints.get, results.incomplete))))
        yield CheckResult(
            rule="runs.complete",
            status="undecided",
            message=" ".join(causes),
            summary=causes[0] if len(causes) > 1 else None,
            hint=remedies[0] if remedies else None,
            remedy=" ".join(remedies) or None,
            causes=results.incomplete,
        )
        return
    if not runs and results.shard:
        message = "This shard has no runs."
        hint = "Use fewer shards; an empty shard does not affect the verdict of `merge`."
    elif not runs:
        message = "There are no runs to check."
        hint = "Provide at least one scenario or trace."
    elif not evidence.assessed_modes and all(
        classified.run.outcome == "unknown" and not classified.unchecked_modes for classified in runs
    ):
        message = "Nothing could be checked: no run has a known outcome, and no mode was assessed."
        hint = "Provide `--outcomes`, traces that contain the agent's steps, or a `--model`."
    else:
        return
    yield CheckResult(rule="runs.complete", status="undecided", message=message, hint=hint)


def _check_run_errors(evidence: GateEvidence, resolved_keys: Set[ScenarioKey]) -> CheckResult:
    error_runs = [
        classified
        for classified in evidence.all_runs
        if classified.run.outcome == "error"
        and not (classified.run.extra and classified.key in resolved_keys)
    ]
    if not (unwaived := evidence.exclude_waived(error_runs)):
        message = f"No run{' outside the waived scenarios' if error_runs else ''} ended in an error."
        return CheckResult(rule="runs.tried", status="holds", message=message)
    return _build_problem_result(
        "runs.tried",
        f"{_format_run_proportion(evidence, unwaived)} could not be tried or read",
        unwaived,
        [(classified.run.problem, classified.run.hint) for classified in unwaived],
        default_hint="Fix the cause and run again.",
    )


def _check_judge_errors(evidence: GateEvidence) -> Iterator[CheckResult]:
    runs = evidence.first_pass_runs
    unwaived = evidence.exclude_waived(evidence.all_runs)
    if unjudged := [classified for classified in unwaived if is_unjudged(classified.run)]:
        yield _build_problem_result(
            "runs.judged",
            f"{_format_run_proportion(evidence, unjudged)} could not be judged",
            unjudged,
            [(model.problem, model.hint) for classified in unjudged if (model := classified.run.model)],
        )
    elif judged_count := sum(bool(c.run.model) and not is_unjudged(c.run) for c in runs):
        message = f"The model judged {format_fraction(judged_count, len(runs))}."
        yield CheckResult(rule="runs.judged", status="holds", message=message)


def _check_quotes(evidence: GateEvidence) -> Iterator[CheckResult]:
    gated_modes = evidence.policy.get_gated_modes(evidence.modes)
    unproven = [
        (classified, modes)
        for classified in evidence.all_runs
        if classified.unchecked_modes
        if (
            modes := (classified.unproven_modes & gated_modes)
            - evidence.get_waived_modes(classified.run.scenario)
        )
    ]
    if unproven:
        runs = [classified for classified, _ in unproven]
        mode_list = join_with_and(sorted({mode for _, modes in unproven for mode in modes}))
        yield CheckResult(
            rule="runs.quoted",
            status="undecided",
            message=f"The model reported {mode_list} in {_format_run_proportion(evidence, runs)} "
            f"({format_names(list_scenario_ids(runs))}) with a quote that is not in the trace.",
            hint="Read the trace.",
            remedy="Read the trace. If the model is wrong, waive the mode there or use a stronger `--model`.",
            scenarios=list_scenario_ids(runs),
        )


def _build_problem_result(
    rule: str,
    prefix: str,
    runs: Sequence[ClassifiedRun],
    problems: Sequence[tuple[str | None, str | None]],
    default_hint: str | None = None,
) -> CheckResult:
    """Build an undecided result from `(problem, hint)` pairs. It takes the hint of a single problem."""
    counts = Counter(problem for problem, _ in problems)
    ((most_common, _),) = counts.most_common(1)
    hint = dict(problems)[most_common]
    summary = f"{prefix}: {_format_causes([_remove_hint(most_common, hint)])}"
    has_one_cause = len(counts) == 1
    return CheckResult(
        rule=rule,
        status="undecided",
        message=summary if has_one_cause else f"{prefix}: {_format_causes(list(counts.elements()))}",
        summary=None if has_one_cause else summary,
        hint=hint if has_one_cause and hint else default_hint,
        scenarios=list_scenario_ids(runs),
        causes=list(filter(None, counts)),
        statistics={"observed": len(runs)},
    )


def _remove_hint(problem: str | None, hint: str | None) -> str | None:
    return problem.removesuffix(hint).rstrip() if problem and hint else problem


def _format_causes(problems: Sequence[str | None]) -> str:
    text = summarize_causes(problems)
    return text if text.endswith("?") else f"{text}."


def _format_run_proportion(evidence: GateEvidence, runs: Sequence[ClassifiedRun]) -> str:
    extra_count = sum(classified.run.extra for classified in runs)
    total = len(evidence.exclude_waived(evidence.first_pass_runs))
    noun = "run" if total == len(evidence.first_pass_runs) else "unwaived run"
    parts = [format_fraction(len(runs) - extra_count, total, noun)] if extra_count < len(runs) else []
    return join_with_and([*parts, format_count(extra_count, "extra trial")] if extra_count else parts)
