"""Builds the conclusion that opens the insights: the mode to fix first, its evidence and the first step."""

from dataclasses import dataclass

from mast_ci.insights.estimates import estimate_ratio
from mast_ci.insights.fatality import FATAL_LIFT_THRESHOLD, JUDGE_SCOPE_NOTE
from mast_ci.reports.formatting import quote_name
from mast_ci.results.insights import BacklogItem, InsightResults, ModeFatality
from mast_ci.wording import format_count, format_fraction, format_whole_percent, join_with_and

_MAX_COMMAND_LENGTH = 1000


@dataclass(frozen=True)
class InsightHeadline:
    """The main conclusion, the evidence for it, and the recommended first action."""

    conclusion: str
    evidence: str
    first_step: str


def build_headline(insights: InsightResults) -> InsightHeadline:
    """Build the headline, which says to fix the top mode only if the evidence ties it to the failures."""
    failed_count = insights.outcomes.get("failed", 0)
    if insights.backlog and (top_item := insights.backlog[0]).score:
        row = next(row for row in insights.fatality if row.mode == top_item.mode)
        title, unexplained = _format_item_title(insights, top_item), _describe_unexplained_failures(insights)
        if row.verdict == "fatal" or is_contract_failure(top_item) or _is_dominant(top_item, row):
            sentences = [_describe_frequency(top_item), _describe_basis(top_item, row), unexplained]
            return InsightHeadline(f"Fix first: {title}", " ".join(filter(None, sentences)), top_item.cure)
        sentences = [f"{title} leads the backlog.", _describe_frequency(top_item), row.reason, unexplained]
        return InsightHeadline(
            "Too little evidence to say which mode matters most",
            " ".join(filter(None, sentences)),
            _get_confirmation_hint(insights, top_item),
        )
    if failed_count:
        conclusion = (
            f"{format_fraction(failed_count, insights.runs)} failed, and no failure mode explains why"
        )
        return InsightHeadline(
            conclusion, _describe_unexplained_failures(insights), _get_unexplained_failures_hint(insights)
        )
    conclusion = "No run is known to have failed" if "unknown" in insights.outcomes else "No run failed"
    evidence = "Only passed runs show a failure mode." if insights.backlog else "No failure mode was seen."
    hint = "Give the runs' outcomes to `mast-ci judge` with `--outcomes`."
    return InsightHeadline(
        conclusion, evidence, hint if "unknown" in insights.outcomes else "Add harder scenarios."
    )


def is_contract_failure(item: BacklogItem) -> bool:
    """Return whether a contract found the mode in most of the failed runs that show it."""
    return item.in_failed is not None and 2 * item.contract_failures > item.in_failed.hits


def _is_dominant(item: BacklogItem, row: ModeFatality) -> bool:
    """Return whether most failed runs show the mode, and significantly fewer passed runs of any system do."""
    if row.verdict == "benign" or not (item.in_failed and item.in_passed):
        return False
    return (
        item.in_failed.low > 0.5 and estimate_ratio(item.in_failed, item.in_passed).low > FATAL_LIFT_THRESHOLD
    )


def _describe_frequency(item: BacklogItem) -> str:
    parts = [
        f"{format_fraction(rate.hits, rate.runs, noun)} ({format_whole_percent(rate.value)})"
        for rate, noun in ((item.in_failed, "failed run"), (item.in_passed, "passed run"))
        if rate
    ]
    return f"It shows in {' and '.join(parts)}." if parts else ""


def _describe_basis(item: BacklogItem, row: ModeFatality) -> str:
    if is_contract_failure(item):
        return f"A contract found it in {format_count(item.contract_failures, 'run')}."
    if row.verdict == "fatal":
        return ""
    return "It is not proven fatal, since that requires a difference between runs of the same system."


def _format_item_title(insights: InsightResults, item: BacklogItem) -> str:
    return f"{item.mode} {insights.mode_names[item.mode]}".strip()


def _describe_unexplained_failures(insights: InsightResults) -> str:
    failed_count, unassessed_count = insights.outcomes.get("failed", 0), insights.failed_unassessed
    unexplained_count = insights.failed_unexplained
    sentences = [
        unassessed_count
        and f"No judge or label assessed {format_fraction(unassessed_count, failed_count, 'failed run')}.",
        unexplained_count
        and f"No mode was found in {format_fraction(unexplained_count, failed_count, 'failed run')}.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _get_unexplained_failures_hint(insights: InsightResults) -> str:
    if insights.failed_unassessed > insights.failed_unexplained:
        return "Label the modes of the failed runs, or have `mast-ci judge` read their traces."
    if insights.not_assessed and insights.judge_commands:
        return _get_judge_hint(insights)
    return "Read a failed run beside a passed one in `report.html`."


def _get_confirmation_hint(insights: InsightResults, item: BacklogItem) -> str:
    if JUDGE_SCOPE_NOTE in insights.notes and insights.judge_commands:
        return _get_judge_hint(insights)
    if 2 * (insights.failed_unassessed + insights.failed_unexplained) > insights.outcomes.get("failed", 0):
        return _get_unexplained_failures_hint(insights)
    return f"Read the examples of {item.mode} in the backlog, and add passed and failed runs to compare."


def _get_judge_hint(insights: InsightResults) -> str:
    commands = join_with_and([quote_name(text, _MAX_COMMAND_LENGTH) for text in insights.judge_commands], 4)
    return f"Have a model judge the failed and the passed runs, then repeat this analysis: {commands}"
