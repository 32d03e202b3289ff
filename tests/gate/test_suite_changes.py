"""Under random suite edits, a large drop never passes and an unchanged agent is never blocked."""

import random

import pytest

from mast_ci.config.judge import JudgeSettings
from mast_ci.config.settings import Scenario
from mast_ci.config.suite import LoadedScenario
from mast_ci.evaluators.grader import Grader
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.gate.evaluation import evaluate_gate, plan_additional_trials
from mast_ci.pipeline.baselines import GradedScenario, regrade_baseline
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Attempt, RecordedGrade
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.gating import DEFAULT_POLICY, TODAY

GRADER = Grader(JudgeSettings(), None, Redactor({}))


class RandomSuiteChange:
    """A target branch, and a pull request with a random mix of changes to its suite."""

    def __init__(self, seed, directory):
        self.rng = rng = random.Random(seed)
        self.directory = directory
        self.before = [self._make_scenario(f"s{n}", f"task {n}") for n in range(rng.randint(10, 14))]
        probabilities = {
            kind: rng.choice([0, 0, 0.2, 0.9]) for kind in ("rename", "edit", "remove", "regrade", "skip")
        }
        self.stored = [
            loaded for loaded in self.before if rng.random() >= probabilities["skip"]
        ] or self.before[:1]
        self.after = []
        for loaded in self.before:
            edits = {kind for kind in probabilities if rng.random() < probabilities[kind]}
            if "remove" not in edits:
                name, text = loaded.scenario.id + "r" * ("rename" in edits), loaded.scenario.input
                self.after.append(
                    self._make_scenario(name, text + "." * ("edit" in edits), "regrade" in edits)
                )
        added = max(10 - len(self.after), rng.choice([0, 0, 1, 8]))
        self.after += [self._make_scenario(f"new{n}", f"new task {n}") for n in range(added)]
        self.replayed = [rng.random() < 0.25 for _ in ("baseline", "pull request")]

    def _make_scenario(self, name, text, contract=False):
        keys = {"expect": {"output_contains": "yes"}, "contract": {"never_call": "drop"} if contract else {}}
        return LoadedScenario(Scenario.model_validate({"id": name, "input": text, **keys}), self.directory, 1)

    def _make_run(self, loaded, trial, passes, side, extra=False):
        answer, name = "yes" if passes else "no", loaded.scenario.id
        attempt = Attempt(scenario=name, trial=trial, ending="finished", extra=extra)
        if self.replayed[side]:
            attempt = attempt.model_copy(
                update={"recorded": RecordedGrade(outcome="passed" if passes else "failed")}
            )
        trace = Trace(
            [Step("tool", "ok", name="look"), Step("message", answer, role="assistant")], final=answer
        )
        grader = OfflineGrader(self.directory, GRADER.redactor)
        if side:
            evaluated, _ = grader.evaluate_attempt(attempt, trace, loaded.criteria)
        else:
            evaluated = grader.evaluate_and_store(attempt, trace, loaded.criteria, f"{name}.{trial}")
        return GRADER.grade_attempt(evaluated, loaded.criteria, self.directory).result()

    def _make_results(self, suite, passes, side):
        runs = [
            self._make_run(loaded, trial, passes(loaded, trial), side)
            for loaded in suite
            for trial in (1, 2, 3)
        ]
        return Results.from_runs(
            runs,
            scenarios=[loaded.to_scenario_info(GRADER.redactor) for loaded in suite],
            judge=GRADER.judge_info,
        )

    def run_gate(self, passed_before, passes_now):
        stored, results = (
            self._make_results(self.stored, passed_before, 0),
            self._make_results(self.after, passes_now, 1),
        )
        scenarios = [
            GradedScenario(loaded.to_scenario_info(GRADER.redactor), loaded.criteria) for loaded in self.after
        ]
        baseline = regrade_baseline(Baseline([stored], directories=[self.directory]), scenarios, [], GRADER)
        suite = {loaded.scenario.id: loaded for loaded in self.after}
        while requests := plan_additional_trials(results, DEFAULT_POLICY, baseline, TODAY):
            for request in requests:
                name, trial = request.key[0], request.number
                passes = passes_now(suite[name], (trial - 1) % 3 + 1)
                results.runs.append(self._make_run(suite[name], trial, passes, 1, extra=True))
        return evaluate_gate(results, DEFAULT_POLICY, baseline, TODAY)


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_drop_from_all_passing_to_a_third_never_passes(seeds, tmp_path):
    for seed in seeds:
        change = RandomSuiteChange(seed, tmp_path)
        trials = [(loaded.scenario.id, trial) for trial in (1, 2, 3) for loaded in change.after]
        # One pass in every scenario is the hardest drop to detect, since none of them fails every trial.
        if seed % 2:
            change.rng.shuffle(trials)
        passing = set(trials[: len(trials) // 3])
        decision = change.run_gate(
            lambda *_: True,
            lambda loaded, n, passing_trials=passing: (loaded.scenario.id, n) in passing_trials,
        )
        assert decision.exit_code, (seed, decision.reason)


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_deterministic_unchanged_agent_is_never_blocked(seeds, tmp_path):
    for seed in seeds:
        change = RandomSuiteChange(seed, tmp_path)
        failing = {loaded.scenario.input for loaded in change.stored if change.rng.random() < 0.4}

        def is_passing(loaded, _, failing=failing):
            return loaded.scenario.input not in failing

        decision = change.run_gate(is_passing, is_passing)
        assert decision.exit_code == 0, (seed, decision.reason)
