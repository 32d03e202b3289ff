"""Runs a scenario's `check` after an agent that does nothing, to detect a check that cannot fail."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from mast_ci.agents.runner import TrialRunner
from mast_ci.agents.trial import TrialSpec
from mast_ci.config.scenario import RunBudget
from mast_ci.config.settings import Config
from mast_ci.config.suite import LoadedScenario
from mast_ci.traces.redaction.redactor import Redactor


def replace_agent_with_null(config: Config) -> Config:
    """Return `config` with an agent that has the same environment, and exits at once with no output."""
    entry_points: dict[str, object] = dict.fromkeys(("python", "node", "url", "start", "capture"))
    agent = config.agent.model_copy(update=entry_points | {"command": ["true"]})
    return config.model_copy(update={"agent": agent})


def run_null_trials(
    runner: TrialRunner, scenarios: Mapping[str, LoadedScenario], redactor: Redactor, concurrency: int
) -> dict[str, bool]:
    """Return whether each `check` accepted the null agent of `runner`. A check that cannot run is omitted."""

    def run_trial(loaded: LoadedScenario) -> bool | None:
        update: dict[str, object] = {
            "turns": [],
            "user": None,
            "faults": [],
            "tools": {},
            "budget": RunBudget(),
        }
        result = runner.run_trial(
            TrialSpec(loaded.scenario.model_copy(update=update), fixture=loaded.fixture)
        )
        problem = result.check_problem
        return not problem if result.is_checked and not (problem and problem.outcome == "error") else None

    with runner.open_side(redactor), ThreadPoolExecutor(concurrency) as pool:
        results = zip(scenarios, pool.map(run_trial, scenarios.values()), strict=True)
        return {scenario_id: is_accepted for scenario_id, is_accepted in results if is_accepted is not None}
