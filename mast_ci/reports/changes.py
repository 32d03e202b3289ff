"""Lists the changes against the baseline and the control that no `FailureDetail` covers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from mast_ci.reports.formatting import (
    describe_paired_runs,
    describe_suspect,
    format_paired_counts,
    format_subject,
    quote_name,
)
from mast_ci.results.comparison import PairedComparison, ScenarioChange, SuspectedRegression
from mast_ci.results.decision import Decision

_SUSPECT_STATUS_ORDER = ("confirmed", "open", "cleared")


def is_notable_comparison(comparison: PairedComparison) -> bool:
    """Return whether paired runs were made and show a difference or a bad candidate run."""
    expected_hits = 0 if comparison.mode else comparison.here.runs
    is_clean = comparison.status == "same" and comparison.here.hits == expected_hits
    return bool(comparison.base.runs) and not is_clean


def describe_suspects(decision: Decision) -> dict[str, str]:
    """Map the label of each suspected regression to a description of its status, cleared ones last."""
    if not decision.comparison:
        return {}
    # Further trials would add nothing for a scenario whose regression is already proven.
    proven_ids = {
        scenario_id
        for check in decision.checks
        if check.status == "violated" and check.is_regression
        for scenario_id in check.scenarios
    }
    suspects = [
        suspect
        for suspect in decision.comparison.suspects
        if suspect.status != "open" or suspect.scenario not in proven_ids
    ]
    descriptions: dict[str, list[str]] = defaultdict(list)
    for suspect in sorted(suspects, key=lambda suspect: _SUSPECT_STATUS_ORDER.index(suspect.status)):
        label = format_subject(suspect)
        if suspect.status != "cleared" or label not in descriptions:
            descriptions[label].append(describe_suspect(suspect))
    return {label: "; ".join(parts) for label, parts in descriptions.items()}


def group_changes(
    decision: Decision, excluded_ids: Set[str], suspects: Mapping[str, str]
) -> dict[str, list[str]]:
    """Group the changes by heading, skipping the outcomes of the scenarios in `excluded_ids`.

    An outcome is listed once, under the heading with the strongest evidence.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    listed_labels: set[str] = set()
    for heading, record, description in _iter_outcome_changes(decision, suspects):
        if record.scenario not in excluded_ids and (label := format_subject(record)) not in listed_labels:
            listed_labels.add(label)
            groups[heading].append(f"{quote_name(label)} {description}")
    if comparison := decision.comparison:
        suite_changes = {
            "Added": comparison.added,
            "Edited": comparison.changed,
            "Removed": comparison.removed,
        }
        groups |= {heading: list(map(quote_name, ids)) for heading, ids in suite_changes.items() if ids}
        for old_id, new_id in comparison.renamed.items():
            groups["Renamed"].append(f"{quote_name(old_id)} → {quote_name(new_id)}")
    return dict(groups)


def _iter_outcome_changes(
    decision: Decision, suspects: Mapping[str, str]
) -> Iterator[tuple[str, PairedComparison | ScenarioChange | SuspectedRegression, str]]:
    """Yield `(heading, record, description)`, in order of decreasing strength of evidence."""
    if experiment := decision.experiment:
        for paired in filter(is_notable_comparison, experiment.scenarios):
            yield "Run again", paired, describe_paired_runs(paired, experiment.base)
    if comparison := decision.comparison:
        for heading, changes in [
            ("Fixed", comparison.fixed),
            ("Newly failing", comparison.newly_failing),
            ("Still failing", comparison.still_failing),
        ]:
            for change in changes:
                counts = format_paired_counts(change.before, change.after, "the baseline")
                yield heading, change, f"passed {counts}"
        for suspect in comparison.suspects:
            if description := suspects.get(format_subject(suspect)):
                yield "Suspected", suspect, description
