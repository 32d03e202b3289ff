"""The view model of insights, shared by the terminal, Markdown and HTML reports."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mast_ci.reports.insights.headline import build_headline, is_contract_failure
from mast_ci.results.insights import (
    BacklogItem,
    ChangePoint,
    ExampleRun,
    InsightResults,
    LiftEstimate,
    MetricEstimate,
    ModePair,
    RateEstimate,
    SystemMetrics,
    SystemTrend,
    TrendSeries,
)
from mast_ci.taxonomy import CATEGORIES
from mast_ci.wording import format_count, format_p_value, format_whole_percent, join_with_and

EMPTY_CELL = "–"


@dataclass(frozen=True)
class InsightTable:
    header: list[str]
    rows: list[list[str]]
    verdicts: Sequence[str] = ()
    """The verdict of each row, which determines its color. Empty if the rows have none."""


class InsightSummary:
    def __init__(self, insights: InsightResults) -> None:
        self.insights = insights
        contract_modes = {item.mode for item in insights.backlog if is_contract_failure(item)}
        self.verdicts = {
            row.mode: "fails a contract"
            if row.mode in contract_modes and row.verdict != "fatal"
            else row.verdict
            for row in insights.fatality
        }
        """The label of each mode. A contract's finding fails its run, so more data would not change it."""
        headline = build_headline(insights)
        self.headline, self.evidence, self.first_step = (
            headline.conclusion,
            headline.evidence,
            headline.first_step,
        )

    def format_mode_title(self, mode: str | None) -> str:
        return f"{mode} {self.insights.mode_names[mode]}".strip() if mode else "Pass rate"

    @property
    def scope_text(self) -> str:
        insights = self.insights
        outcome_labels = {"passed": "passed", "failed": "failed", "unknown": "with no known outcome"}
        outcomes = ", ".join(
            f"{run_count:,} {text}"
            for name, text in outcome_labels.items()
            if (run_count := insights.outcomes.get(name))
        )
        systems = f" and {format_count(len(insights.systems), 'system')}" if len(insights.systems) > 1 else ""
        runs = (
            f"{format_count(insights.runs, 'run')} of {format_count(insights.scenarios, 'scenario')}{systems}"
        )
        return f"{runs}, from {format_count(insights.sources, 'file')}: {outcomes}."

    @property
    def date_range(self) -> str:
        return " to ".join(
            dict.fromkeys(str(day) for day in (self.insights.first_day, self.insights.last_day) if day)
        )

    @property
    def policy_advice(self) -> str:
        if new_modes := self.insights.newly_fatal:
            modes = join_with_and(new_modes, 20)
            return f"To add {modes} to your policy's fatal modes, and keep the others, use this line:"
        if self.insights.policy_line:
            return "Your policy already lists every mode that was found fatal:"
        return "The data supports no `fatal` line yet, so keep the one in your policy."

    @property
    def unassessed_modes_note(self) -> str:
        modes = self.insights.not_assessed
        return (
            f"Not assessed: {join_with_and(modes, 20)}. A model judge can assess every mode." if modes else ""
        )

    @property
    def fatality_table(self) -> InsightTable:
        rows = [
            [
                self.format_mode_title(row.mode),
                self.format_rate(row.in_failed),
                self.format_rate(row.in_passed),
                self.format_lift(row.lift),
                self.verdicts[row.mode],
            ]
            for row in self.insights.fatality
        ]
        return InsightTable(
            ["Failure mode", "In failed", "In passed", "Lift (95%)", "Verdict"],
            rows,
            [row.verdict for row in self.insights.fatality],
        )

    @property
    def signature_scope_text(self) -> str:
        """A sentence that states which runs the signature covers, which can differ from the failed runs."""
        insights = self.insights
        assessed = insights.outcomes.get("failed", 0) - insights.failed_unassessed
        unknown = insights.signatures[0].failures - assessed
        parts = [
            assessed and f"the {format_count(assessed, 'failed run')} that a judge or label assessed",
            unknown and f"{format_count(unknown, 'run')} with a mode and no known outcome",
        ]
        return f"This covers {' and '.join(part for part in parts if part)}."

    @property
    def signature_table(self) -> InsightTable:
        rows = [
            [
                self.format_system_name(entry.system),
                f"{entry.failures:,}",
                f"{entry.unexplained:,}",
                f"{entry.density:.2f}",
                *(
                    format_whole_percent(entry.categories[name]) if entry.categories else EMPTY_CELL
                    for name in CATEGORIES
                ),
            ]
            for entry in self.insights.signatures
        ]
        published = [
            "MAST study",
            *[EMPTY_CELL] * 3,
            *(format_whole_percent(entry.share) for entry in CATEGORIES.values()),
        ]
        return InsightTable(["", "Runs", "Unclassified", "Modes per run", *CATEGORIES], [*rows, published])

    @property
    def comparison_table(self) -> InsightTable:
        systems = self.insights.comparison.systems if self.insights.comparison else []
        k = min((max(metrics.pass_k) for metrics in systems), default=1)
        columns = {
            "System": [metrics.system for metrics in systems],
            "Pass rate (95%)": [self.format_interval(metrics.pass_rate) for metrics in systems],
            "Against the first (95%)": [self.format_difference(metrics) for metrics in systems],
            f"pass^{k}": [
                format_whole_percent(metrics.pass_k[k]) if k > 1 else EMPTY_CELL for metrics in systems
            ],
            "Tokens a run": [_format_cost(metrics.tokens, ",.0f") for metrics in systems],
            "Seconds a run": [_format_cost(metrics.seconds, ",.1f") for metrics in systems],
        }
        nonempty_columns = {name: cells for name, cells in columns.items() if set(cells) != {EMPTY_CELL}}
        return InsightTable(
            list(nonempty_columns), [list(row) for row in zip(*nonempty_columns.values(), strict=True)]
        )

    @property
    def backlog_table(self) -> InsightTable:
        rows = [
            [
                f"{rank}. {self.format_mode_title(item.mode)}",
                self.format_score(item.score),
                self.format_failed_runs(item),
                format_whole_percent(item.prevalence.value),
                f"{item.blast_radius:.2f}",
                item.owner or EMPTY_CELL,
            ]
            for rank, item in enumerate(self.insights.backlog, 1)
        ]
        return InsightTable(
            ["Failure mode", "Score", "Failed runs", "Prevalence", "Blast radius", "Owner"], rows
        )

    @property
    def trend_descriptions(self) -> list[str]:
        """A sentence for each change point, or for each system that has none."""
        return [line for trend in self.insights.trends for line in self._describe_trend(trend)]

    def _describe_trend(self, trend: SystemTrend) -> Iterator[str]:
        prefix = f"{trend.system}: " if len(self.insights.systems) > 1 else ""
        change_points = [(series, change_point) for series in trend.series for change_point in series.steps]
        for series, change_point in sorted(change_points, key=lambda pair: pair[1].at):
            title = self.format_mode_title(series.mode)
            yield f"{prefix}{title} {self.describe_change_point(trend, change_point)}"
        if not change_points:
            span = f"from `{trend.points[0].label}` to `{trend.points[-1].label}`"
            yield f"{prefix}No significant change in {format_count(len(trend.points), 'point')}, {span}."

    def format_system_name(self, name: str | None) -> str:
        return name or ("All systems" if len(self.insights.systems) > 1 else "These runs")

    @staticmethod
    def describe_change_point(trend: SystemTrend, change_point: ChangePoint) -> str:
        point, previous_point = trend.points[change_point.at], trend.points[change_point.at - 1]
        location = f"at commit `{point.label}`" if point.commit else f"at `{point.label}`"
        if point.commit and point.commit == previous_point.commit:
            location = f"on {point.day}, with no new commit since `{point.commit[:7]}`"
        verb = "rose" if change_point.after > change_point.before else "fell"
        before, after = map(format_whole_percent, (change_point.before, change_point.after))
        movement = f"{verb} from {before} to {after}"
        first, last = trend.points[change_point.earliest].label, trend.points[change_point.latest].label
        uncertainty = f" It may lie anywhere from `{first}` to `{last}`." if first != last else ""
        return f"{movement} {location} ({format_p_value(change_point.p_value)}).{uncertainty}"

    @staticmethod
    def is_improvement(series: TrendSeries, change_point: ChangePoint) -> bool:
        return (change_point.after > change_point.before) == (series.mode is None)

    @staticmethod
    def describe_mode_pair(pair: ModePair) -> str:
        significance = "significantly more than expected" if pair.related else "which is not significant"
        together = (
            f"{format_count(pair.together, 'failure')} ({pair.expected:,.1f} if unrelated), {significance}"
        )
        text = f"{pair.first} and {pair.second} come together in {together}."
        if not (ordered := pair.in_order + pair.out_of_order):
            return text
        first = f"first ({pair.in_order:,} of {ordered:,})"
        order = f"tends to come {first}" if pair.ordered else f"came {first}, too few to be sure"
        return f"{text} {pair.first} {order}."

    @staticmethod
    def format_score(score: float) -> str:
        """Format `score` per 100 runs."""
        return "<0.1" if 0 < score < 0.0005 else f"{100 * score:,.1f}"

    @staticmethod
    def format_failed_runs(item: BacklogItem) -> str:
        return f"{item.in_failed.hits:,} of {item.in_failed.runs:,}" if item.in_failed else EMPTY_CELL

    @staticmethod
    def format_rate(rate: RateEstimate | None) -> str:
        return f"{format_whole_percent(rate.value)} of {rate.runs:,}" if rate else EMPTY_CELL

    @staticmethod
    def format_interval(estimate: MetricEstimate) -> str:
        value, low, high = map(format_whole_percent, (estimate.value, estimate.low, estimate.high))
        return f"{value} ({low.removesuffix('%')}–{high})"

    @staticmethod
    def format_lift(lift: LiftEstimate | None) -> str:
        if not lift:
            return EMPTY_CELL
        value, low, high = (
            "∞" if bound is None else f"{bound:.1f}" for bound in (lift.value, lift.low, lift.high)
        )
        return f"{value}{'' if lift.value is None else '×'} ({low}–{high})"

    @staticmethod
    def format_difference(metrics: SystemMetrics) -> str:
        if not (change := metrics.difference):
            return EMPTY_CELL
        value, low, high = (
            f"{round(100 * bound):+d}".replace("-", "−") for bound in (change.value, change.low, change.high)
        )
        verdict = ("better" if change.value > 0 else "worse") if metrics.differs else "not significant"
        return f"{value} points ({low} to {high}), {verdict}"

    def format_example_context(self, example: ExampleRun) -> str:
        parts = [
            f"trial {example.trial}" if example.trial is not None else None,
            f"step {example.step}" if example.step else None,
            example.system if len(self.insights.systems) > 1 else None,
            example.commit and example.commit[:7],
            str(example.day or ""),
        ]
        return ", ".join(filter(None, parts))

    @staticmethod
    def format_show_command(example: ExampleRun) -> str:
        return shlex.join(["mast-ci", "show", example.trace]) if example.trace else ""

    @staticmethod
    def format_example_location(example: ExampleRun) -> str:
        return f"{example.file}:{example.line}" if example.line else example.file


def _format_cost(cost: MetricEstimate | None, format_spec: str) -> str:
    if not cost:
        return EMPTY_CELL
    interval = f" ({cost.low:{format_spec}}–{cost.high:{format_spec}})" if cost.low < cost.high else ""
    return f"{cost.value:{format_spec}}{interval}"
