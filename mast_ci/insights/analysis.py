"""Combines all analyses into `InsightResults`."""

from collections import Counter
from collections.abc import Mapping

from mast_ci.format_version import FORMAT_VERSION
from mast_ci.insights.backlog import build_backlog
from mast_ci.insights.comparison import compare_systems
from mast_ci.insights.fatality import classify_modes, format_policy_line, get_scope_note
from mast_ci.insights.observations import RunHistory, get_observed_modes
from mast_ci.insights.signature import compute_signatures
from mast_ci.insights.trends import compute_trends
from mast_ci.results.insights import InsightResults
from mast_ci.wording import format_names


def compute_insights(history: RunHistory, owners: Mapping[str, str]) -> InsightResults:
    """Run every analysis on `history`. `owners` maps mode and category ids to backlog owners."""
    runs, systems = history.runs, history.systems
    fatality, comparison = classify_modes(runs), compare_systems(runs, systems)
    fatal_modes = {row.mode for row in fatality if row.verdict == "fatal"}
    failed_runs = [run for run in runs if run.outcome == "failed"]
    days = {run.day for run in runs if run.day}
    assessed_modes = frozenset[str]().union(*{run.assessed_modes for run in runs})
    latest_commands = {run.system: run.batch.judge_command for run in runs}
    notes = [*filter(None, [get_scope_note(runs)]), *history.notes]
    if len(systems) > 1 and not comparison:
        notes.append(
            f"{format_names(systems)} share no scenario with a known outcome, so they are not compared."
        )
    return InsightResults(
        version=FORMAT_VERSION,
        sources=len({run.batch for run in runs}),
        runs=len(runs),
        outcomes=dict(sorted(Counter(run.outcome for run in runs).items())),
        failed_unassessed=sum(not run.assessed_modes for run in failed_runs),
        failed_unexplained=sum(bool(run.assessed_modes) and not run.findings for run in failed_runs),
        scenarios=len({run.scenario for run in runs}),
        systems=systems,
        first_day=min(days, default=None),
        last_day=max(days, default=None),
        notes=notes,
        mode_names={mode: history.modes[mode].name for mode in get_observed_modes(runs)},
        not_assessed=[mode for mode in history.modes if mode not in assessed_modes],
        judge_commands=list(dict.fromkeys(filter(None, latest_commands.values()))),
        fatality=fatality,
        policy_line=format_policy_line(fatal_modes, history.fatal_modes),
        newly_fatal=sorted(fatal_modes - history.fatal_modes),
        signatures=compute_signatures(runs, systems, history.modes),
        comparison=comparison,
        trends=compute_trends(runs, systems),
        backlog=build_backlog(history, fatality, owners),
    )
