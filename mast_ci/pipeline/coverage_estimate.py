"""Estimates the cost of `mast-ci coverage` from stored results, without running the agent."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path
from statistics import mean

from mast_ci.config.suite import Suite
from mast_ci.coverage.prompts import InstructionIndex
from mast_ci.coverage.search import REFERENCE_RUNS, estimate_run_count
from mast_ci.pipeline.coverage_run import find_unsafe_tools, list_scenario_keys
from mast_ci.pipeline.prompt_diffs import load_prompt_snapshots
from mast_ci.proxy.instructions import InstructionSplitter
from mast_ci.reports.coverage.summary import describe_unsafe_tools
from mast_ci.results.job_results import Results
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.wording import format_amount, format_count

_ASSUMED_INSTRUCTION_COUNT = 40


def describe_coverage_cost(
    suite: Suite, results: Results | None, directory: Path, allows_side_effects: bool
) -> Iterator[str]:
    """Yield the lines that `--dry-run` prints. `results` are those in `directory`, if it has any."""
    keys = list_scenario_keys(suite)
    runs = [run for run in results.runs if (run.scenario, run.variant) in keys] if results else []
    index = InstructionIndex(InstructionSplitter(Redactor({}), suite.directory))
    for path in dict.fromkeys(run.briefing for run in runs):
        index.add_prompts(snapshot.system for snapshot in load_prompt_snapshots(path, directory))
    scenarios_text = format_count(len(keys), "scenario")
    if suite.config.agent.capture != "proxy":
        counts = {"For tool coverage, which is all without `capture: proxy`": len(keys) * REFERENCE_RUNS}
        yield f"{scenarios_text}."
    else:
        instruction_count = len(index.texts) or _ASSUMED_INSTRUCTION_COUNT
        counts = {
            f"If {label} an effect": estimate_run_count(len(keys), instruction_count, effect_count)
            for label, effect_count in (
                ("no instruction has", 0),
                ("a quarter of them have", ceil(instruction_count / 4)),
                ("all of them have", instruction_count),
            )
        }
        qualifier = "" if index.texts else "an assumed "
        yield f"{scenarios_text}, and {qualifier}{format_count(instruction_count, 'instruction')}."
    for label, run_count in counts.items():
        costs = [format_count(run_count, "run")]
        for unit in ("tokens", "usd", "seconds"):
            if values := [value for run in runs if (value := getattr(run, unit)) is not None]:
                suffix = {"tokens": " tokens", "seconds": " of agent time"}.get(unit, "")
                costs.append(format_amount(mean(values) * run_count, unit).removesuffix(suffix) + suffix)
        yield f"{label}: about {', '.join(costs)}."
    if limits := suite.config.job_budget.model_dump(exclude_none=True):
        limits_text = " or ".join(f"{value:,.10g} {unit}" for unit, value in limits.items())
        yield f"`job_budget` stops the search at {limits_text}."
    if not runs:
        yield f"{directory} has no runs of these scenarios. For tokens and prices, run `mast-ci run` first."
    elif not allows_side_effects and (names := find_unsafe_tools(suite, runs, directory)):
        yield describe_unsafe_tools(names)
