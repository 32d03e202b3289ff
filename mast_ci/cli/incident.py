"""The parts of `init --from` that use a model or the agent: diagnosing a trace, and reproducing it."""

import os
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from mast_ci.cli.job_setup import open_judging_job
from mast_ci.cli.judge_options import JudgeFlags
from mast_ci.cli.options import GateFlags
from mast_ci.config.suite import Suite
from mast_ci.errors import MastError
from mast_ci.evaluators.judge.llm_judge import LLMJudge
from mast_ci.pipeline.suite_run import RunOptions, run_suite
from mast_ci.reports.sanitize import sanitize_log_text
from mast_ci.results.runs import Run
from mast_ci.wording import format_count, join_with_and, truncate

_MAX_REPRODUCED_SCENARIOS = 10
_MAX_PROBLEM_LENGTH = 300


@contextmanager
def open_trace_judge(suite: Suite | None) -> Iterator[LLMJudge | None]:
    """Yield the judge that `suite` names. `auto` yields None, since no agent has run."""
    judge = None
    if suite and not suite.config.judge.is_auto:
        redactor = suite.create_redactor(os.environ)
        judge = JudgeFlags().create_judge(
            suite.config.judge, suite.load_policy(None), redactor, suite.directory
        )
    if not judge:
        yield None
        return
    with closing(judge):
        yield judge


def reproduce_incidents(suite: Suite, files: Collection[Path], trials: int | None) -> None:
    """Run the scenarios that `files` define, and print how often each one fails."""
    scenario_ids = [loaded.scenario.id for loaded in suite.scenarios if loaded.file.resolve() in files]
    if not scenario_ids:
        return
    selected_ids = scenario_ids[:_MAX_REPRODUCED_SCENARIOS]
    remainder = f", of {len(scenario_ids)} new ones" if selected_ids != scenario_ids else ""
    click.echo(f"\nRunning {format_count(len(selected_ids), 'scenario')}{remainder}. --trials 0 skips this.")
    try:
        suite = suite.select_scenarios(selected_ids, ()).with_overrides(
            trials=trials, jobs=None, max_extra_runs=0
        )
        with (
            tempfile.TemporaryDirectory(prefix="mast-") as directory,
            open_judging_job(suite, GateFlags(Path(directory), None, (), None, None), JudgeFlags()) as job,
        ):
            results, _ = run_suite(suite, job, RunOptions(os.environ, live=True))
    except MastError as error:
        click.echo(sanitize_log_text(f"It could not run: {error}"))
        return
    for line in results.incomplete:
        click.echo(sanitize_log_text(line))
    for loaded in suite.scenarios:
        runs = [run for run in results.runs if run.scenario == loaded.scenario.id and not run.extra]
        if runs:
            description = _describe_reproduction(runs, has_assertions=bool(loaded.scenario.list_assertions()))
            click.echo(sanitize_log_text(f"{loaded.scenario.id}: {description}"))


def _describe_reproduction(runs: list[Run], *, has_assertions: bool) -> str:
    # A crash fails any scenario, so it does not show that the assertions detect the incident.
    graded_runs = [run for run in runs if run.outcome != "error" and run.ending != "crashed"]
    failed_runs = [run for run in graded_runs if run.outcome == "failed"]
    sentences = []
    if not has_assertions:
        sentences.append(
            "it asserts nothing, so it cannot detect the failure. Add an `expect` or a `contract`."
        )
    elif graded_runs:
        # Errors can depend on the outcome, so a fraction of the graded runs alone would mislead.
        bound = "at least " if failed_runs and len(graded_runs) < len(runs) else ""
        sentences.append(
            f"the failure reproduced in {bound}{len(failed_runs)} of {format_count(len(runs), 'run')}."
        )
        sentences.append(
            _get_commonest_problem(failed_runs)
            if failed_runs
            else "Either the agent is fixed, or the scenario does not detect the failure."
        )
    if modes := sorted({mode for run in graded_runs for mode in run.modes}):
        sentences.append(f"The runs show {join_with_and(modes, len(modes))}.")
    if broken_runs := [run for run in runs if run not in graded_runs]:
        sentences.append(
            f"{format_count(len(broken_runs), 'run')} had an error: {_get_commonest_problem(broken_runs)}"
        )
    return " ".join(sentences)


def _get_commonest_problem(runs: list[Run]) -> str:
    [(problem, _)] = Counter(run.problem or "" for run in runs).most_common(1)
    return truncate(" ".join(problem.split()), _MAX_PROBLEM_LENGTH).rstrip(".") + "."
