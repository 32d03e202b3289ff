"""Formats counts, costs and statistics of the results as text for the reports."""

from collections.abc import Sequence

from mast_ci.errors import MastError
from mast_ci.results.comparison import (
    BaselineComparison,
    PairedComparison,
    RunCount,
    ScenarioChange,
    SuspectedRegression,
)
from mast_ci.results.costs import CostSummary
from mast_ci.results.decision import Decision, Verdict
from mast_ci.results.findings import JudgeUsage
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.wording import (
    format_amount,
    format_count,
    format_fraction,
    format_p_value,
    format_percent,
    format_scenario_label,
    format_whole_percent,
    join_truncated,
    truncate_line,
)

_UNIT_LABELS = {"tokens": "Tokens", "usd": "Cost", "seconds": "Time"}


def get_decision(results: Results) -> Decision:
    if results.decision is None:
        raise MastError("The results have no `decision`", "Run `mast-ci gate` on them first.")
    return results.decision


def quote_name(name: str, max_length: int = 200) -> str:
    """Enclose `name` in backticks, replacing its own backticks so that it cannot close the span."""
    return "`" + truncate_line(name, max_length).replace("`", "'") + "`"


def format_rate(count: RunCount) -> str:
    return format_percent(count.hits / count.runs) if count.runs else "–"


def format_headline(verdict: Verdict, blocks: bool) -> str:
    label = {"pass": "passed", "fail": "failed", "undecided": "undecided"}[verdict]
    return label if blocks or verdict == "pass" else f"{label}, but not blocking"


def format_trials(runs: Sequence[Run]) -> str:
    """List the trial numbers of `runs`, such as `trials 1, 2 (replayed), 4 (extra)`.

    Several extra trials after regular ones are only counted.
    """
    regular_runs = [run for run in runs if not run.extra]
    if regular_runs and (extra_count := len(runs) - len(regular_runs)) > 1:
        return f"{format_trials(regular_runs)}, plus {extra_count:,} extra"
    return f"trial{'' if len(runs) == 1 else 's'} {join_truncated([_format_trial(run) for run in runs], 6)}"


def _format_trial(run: Run) -> str:
    qualifiers = [run.variant, "extra" if run.extra else None, "replayed" if run.recorded else None]
    return f"{run.trial} ({', '.join(filter(None, qualifiers))})" if any(qualifiers) else str(run.trial)


def format_subject(record: ScenarioChange | SuspectedRegression | PairedComparison) -> str:
    """Return the label of the scenario and variant that `record` refers to."""
    return format_scenario_label(record.scenario, record.variant)


def format_paired_counts(base: RunCount, candidate: RunCount, base_name: str) -> str:
    return f"{base.hits:,} of {base.runs:,} on {base_name} and {candidate.hits:,} of {candidate.runs:,} here"


def describe_paired_runs(comparison: PairedComparison, base_name: str) -> str:
    verb = f"showed {comparison.mode} in" if comparison.mode else "passed"
    return f"{verb} {format_paired_counts(comparison.base, comparison.here, base_name)}"


def describe_suspect(suspect: SuspectedRegression) -> str:
    symptom = f"shows {suspect.mode}" if suspect.mode else "fails"
    if suspect.status == "confirmed":
        return f"{symptom} significantly more often"
    if suspect.status == "cleared":
        return "was cleared by further trials"
    if suspect.trials_needed is None:
        return f"now {symptom}, but the baseline has too few trials to prove a regression"
    return f"now {symptom} ({format_count(suspect.trials_needed, 'more trial')} would resolve it)"


def describe_pass_rate_change(comparison: BaselineComparison) -> str:
    before, after = comparison.before, comparison.after
    if not (before.runs and after.runs):
        return "No scenario could be compared"
    scenarios = format_count(comparison.compared, "scenario")
    return f"Pass rate {format_rate(before)} → {format_rate(after)} in the {scenarios} on both sides"


def describe_run_counts(results: Results) -> str:
    """Summarize the runs by outcome, followed by the replays, retries and additional runs."""
    decision = get_decision(results)
    totals = decision.totals
    counts_by_outcome = {
        "passed": totals.passed,
        "failed": totals.failed,
        "ended in an error": totals.errors,
        "with no known outcome": totals.unknown,
    }
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts_by_outcome.items() if count)
    scenarios = format_count(len({run.scenario for run in results.runs}), "scenario")
    sentences = [f"{format_count(totals.runs, 'run')} of {scenarios}{': ' if outcomes else ''}{outcomes}."]
    regular_runs = [run for run in results.runs if not run.extra]
    if flagged_count := sum(run.outcome == "passed" and bool(run.findings) for run in regular_runs):
        sentences.append(f"A failure mode shows in {flagged_count:,} that passed.")
    if totals.unjudged:
        sentences.append(f"{totals.unjudged:,} went unjudged.")
    if replayed_count := sum(run.recorded is not None for run in results.runs):
        sentences.append(f"{replayed_count:,} replayed from recordings.")
    if retry_count := sum(len(run.retries) for run in results.runs):
        sentences.append(f"{retry_count:,} {'retry' if retry_count == 1 else 'retries'} came before them.")
    if (experiment := decision.experiment) and experiment.runs:
        extra_runs = f"{experiment.runs:,} of at most {format_count(experiment.max_runs, 'extra run')}"
        sentences.append(f"Plus {extra_runs}, {experiment.control_runs:,} of them on {experiment.base}.")
    elif totals.extra:
        extra_trials = format_count(totals.extra, "extra trial")
        sentences.append(f"Plus {extra_trials} on suspected regressions, excluded from every rate.")
    if blame_run_count := sum(blame.runs for blame in results.blame):
        sentences.append(f"Blame took {blame_run_count:,} more.")
    return " ".join(sentences)


def describe_usage(usage: JudgeUsage) -> str:
    qualifier = "an estimated " if usage.estimated_requests else ""
    tokens = f"{qualifier}{usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"
    if usage.usd:
        tokens += f", {format_amount(usage.usd, 'usd')}"
    cache_hits = f"; {usage.cached:,} from the cache" if usage.cached else ""
    return f"{format_count(usage.requests, 'request')}, {tokens}{cache_hits}"


def describe_token_usage(results: Results) -> str:
    """Name the judge and give the tokens used by the judge, the agent, the control and blame."""
    judge_sentence = "Judged offline, with no model."
    if results.judge.usage.requests and not results.judge.model:
        judge_sentence = f"Judged by rules, after the model failed: {describe_usage(results.judge.usage)}."
    if model := results.judge.model:
        usage = results.judge.usage
        detail = describe_usage(usage) if usage.requests or usage.cached else "no request was sent"
        judge_sentence = f"Judged by rules and `{model}`: {detail}."
    agent_tokens = sum(max(0, (run.tokens or 0) - (run.reused_tokens or 0)) for run in results.runs)
    if not agent_tokens:
        return judge_sentence
    other_tokens = {
        "the control": sum(run.tokens or 0 for run in results.control_runs),
        "blame": sum(blame.tokens for blame in results.blame),
    }
    suffix = "".join(f", and {name} {tokens:,}" for name, tokens in other_tokens.items() if tokens)
    return f"{judge_sentence} The agent used {format_count(agent_tokens, 'token')}{suffix}."


def describe_costs(cost: CostSummary) -> str:
    """Give the tokens, cost and time per run, and the savings from reuse."""
    return " ".join(filter(None, [_describe_cost_per_run(cost), _describe_reuse(cost)]))


def describe_token_change(cost: CostSummary) -> str:
    """Give the tokens per run before and after, or an empty string if there is no earlier value."""
    changes = [change for change in cost.per_run if change.unit == "tokens" and change.before]
    return _describe_cost_per_run(CostSummary(per_run=changes))


def _describe_cost_per_run(cost: CostSummary) -> str:
    """Return an empty string if the token count is unknown and the duration has no earlier value."""
    if not any(change.after if change.unit == "tokens" else change.before for change in cost.per_run):
        return ""
    sentences = []
    for change in cost.per_run:
        if change.after is not None or change.unit == "usd":
            before = "" if change.before is None else f"{format_amount(change.before, change.unit)} → "
            after = format_amount(change.after, change.unit) + ("" if change.after is None else " a run")
            sentences.append(f"{_UNIT_LABELS[change.unit]}: {before}{after}.")
    return " ".join(sentences)


def _describe_reuse(cost: CostSummary) -> str:
    if not cost.reused_calls:
        return ""
    calls = format_fraction(cost.reused_calls, max(cost.reused_calls, cost.model_calls), "model call")
    return f"Reused {calls} from the baseline, which saved {format_count(cost.reused_tokens, 'token')}."


def describe_deciding_statistic(decision: Decision) -> str:
    """Give the statistic and threshold of the first violated statistical test, or an empty string."""
    for check in decision.checks:
        values = check.statistics if check.status == "violated" else {}
        if values.keys() >= {"e_value", "alpha", "pair_count"} and values["alpha"] > 0:
            pairs = format_count(int(values["pair_count"]), "pair")
            return (
                f"Deciding statistic: an e-value of {values['e_value']:,.1f} from {pairs} of runs, "
                f"where {1 / values['alpha']:,.1f} or more is significant."
            )
        if values.keys() >= {"p_value", "alpha"}:
            p_value = format_p_value(values["p_value"])
            return f"Deciding statistic: {p_value}, where {values['alpha']:.2g} or less is significant."
        if check.kind == "scenario_regression" and values.keys() >= {"observed", "limit"}:
            trials = format_count(int(values["observed"]), "consecutive failing trial")
            return f"Deciding statistic: {trials}, where {values['limit']:,.0f} or more is significant."
    return ""


def describe_statistics(decision: Decision, has_waived_scenarios: bool) -> list[str]:
    """Return one sentence for each statistic that `decision` holds."""
    totals, comparison = decision.totals, decision.comparison
    lines = []
    if totals.pass_rate is not None:
        bounds = " to ".join(map(format_whole_percent, totals.interval or ()))
        interval = f" (95% interval {bounds})" if bounds else ""
        lines.append(f"Pass rate {format_whole_percent(totals.pass_rate)}{interval}.")
    if len(totals.pass_k) > 1:
        values = [f"pass^{k} {format_whole_percent(value)}" for k, value in sorted(totals.pass_k.items())]
        lines.append(f"Probability that k trials of a scenario all pass: {join_truncated(values, 8)}.")
    if totals.flaky:
        lines.append(f"Flaky: {join_truncated([f'`{name}`' for name in totals.flaky], 10)}.")
    if comparison and comparison.change_interval:
        low, high = (f"{bound * 100:+.1f}" for bound in comparison.change_interval)
        p_value = ""
        # After a failure, only the violated check's own statistic explains the verdict.
        if comparison.p_value is not None and decision.verdict != "fail":
            p_value = f"; {format_p_value(comparison.p_value)} for a drop"
        scope = " of unwaived scenarios" if has_waived_scenarios else ""
        lines.append(f"Change in pass rate{scope}: {low} to {high} points (95% interval){p_value}.")
    if comparison and comparison.compared:
        lines.append(
            "This suite is too small to catch a broad drop reliably. Add scenarios or `trials`."
            if comparison.detectable_drop is None
            else "The smallest broad drop that this suite would usually catch is "
            f"{comparison.detectable_drop * 100:.0f} points."
        )
    return lines
