"""Builds the rows of the report tables: failure modes, injected faults and variants."""

from collections import Counter
from dataclasses import dataclass, field

from mast_ci.reports.formatting import format_rate, get_decision
from mast_ci.results.comparison import ModeChange
from mast_ci.results.decision import ModeTally
from mast_ci.results.job_results import Results
from mast_ci.taxonomy import CATEGORIES
from mast_ci.wording import format_percent


@dataclass(frozen=True)
class ModeRow:
    tally: ModeTally
    name: str
    change: ModeChange | None
    occurrences: str
    """The run counts as text, such as `3 (25%), 1 waived`."""
    limit: str
    rate_change: str
    """The mode's frequency before and after, in the scenarios that the baseline also has."""


@dataclass
class FaultRow:
    label: str
    passed: int = 0
    failed: int = 0
    unknown: int = 0
    """The number of runs in which the fault fired and the outcome is unknown or an error."""
    never_fired: int = 0
    modes: Counter[str] = field(default_factory=Counter)
    """The number of failed runs that show each mode."""

    @property
    def pass_fraction(self) -> str:
        """The passed runs out of the graded ones in which the fault fired, such as `1 of 3`."""
        graded_count = self.passed + self.failed
        fraction = f"{self.passed} of {graded_count}" if graded_count else "–"
        return f"{fraction} ({self.unknown} not graded)" if self.unknown else fraction

    @property
    def failure_summary(self) -> str:
        """The failed runs and their modes, such as `3: FM-3.3 ×2`."""
        modes = ", ".join(f"{mode} ×{runs}" for mode, runs in self.modes.most_common(4))
        return ": ".join(filter(None, [str(self.failed), modes])) if self.failed else ""


@dataclass
class VariantRow:
    name: str
    runs: int = 0
    passed: int = 0
    failed: int = 0


def build_mode_rows(results: Results) -> list[ModeRow]:
    """Return a row for each mode that occurs here or in the baseline, or whose limit is violated or
    undecided.
    """
    decision = get_decision(results)
    names = {mode_id: mode.name for mode_id, mode in (results.modes | CATEGORIES).items()}
    changes = {change.mode: change for change in decision.comparison.modes} if decision.comparison else {}
    rows = []
    for tally in decision.tallies:
        change = changes.get(tally.id)
        has_occurred = tally.runs or tally.waived or tally.possible or (change and change.before.hits)
        is_redundant_category = tally.id in CATEGORIES and not tally.limit
        if (has_occurred and not is_redundant_category) or tally.status in ("violated", "undecided"):
            limit = ", ".join(filter(None, [tally.limit, "fatal" if tally.fatal else None]))
            # A row has percentages only if they share a denominator.
            is_partial = change is not None and change.after.runs != decision.totals.runs
            occurrences = _format_occurrences(tally, None if is_partial else decision.totals.runs)
            rate_change = _format_change(change, is_partial) if change else ""
            rows.append(ModeRow(tally, names.get(tally.id, ""), change, occurrences, limit, rate_change))
    return sorted(rows, key=lambda row: (row.tally.status != "violated", row.tally.status != "undecided"))


def _format_change(change: ModeChange, as_counts: bool) -> str:
    return " → ".join(
        f"{count.hits:,} of {count.runs:,}" if as_counts else format_rate(count)
        for count in (change.before, change.after)
    )


def _format_occurrences(tally: ModeTally, total: int | None) -> str:
    if not (tally.assessed or tally.runs or tally.waived or tally.possible):
        return "not assessed"
    percentage = f" ({format_percent(tally.runs / total)})" if tally.runs and total else ""
    other_counts = {"possible": tally.possible, "waived": tally.waived}
    return f"{tally.runs:,}{percentage}" + "".join(
        f", {runs:,} {kind}" for kind, runs in other_counts.items() if runs
    )


def build_fault_rows(results: Results) -> list[FaultRow]:
    rows: dict[str, FaultRow] = {}
    for run in results.runs:
        for fault in () if run.extra else run.faults:
            row = rows.setdefault(fault.label, FaultRow(fault.label))
            if not fault.fired:
                row.never_fired += 1
            elif run.outcome == "passed":
                row.passed += 1
            elif run.outcome == "failed":
                row.failed += 1
                row.modes.update(sorted(run.modes))
            else:
                row.unknown += 1
    return sorted(rows.values(), key=lambda row: (-row.failed, row.passed))


def build_variant_rows(results: Results) -> list[VariantRow]:
    rows: dict[str, VariantRow] = {}
    for run in results.runs:
        if run.variant and not run.extra:
            row = rows.setdefault(run.variant, VariantRow(run.variant))
            row.runs += 1
            row.passed += run.outcome == "passed"
            row.failed += run.outcome == "failed"
    return list(rows.values())
