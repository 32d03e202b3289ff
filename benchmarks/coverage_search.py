"""Measures the search of `mast-ci coverage` against a simulated agent with planted instructions.

python -m benchmarks.coverage_search [SUITES]
"""

import random
import sys
from collections import Counter
from statistics import mean

from mast_ci.coverage.behavior import FAILURE, BehaviorFeature
from mast_ci.coverage.search import REFERENCE_RUNS, UNMUTATED, InstructionSearch

INSTRUCTION_COUNT, SCENARIO_COUNT, VARIATION = 40, 20, 0.15
NAIVE_RUN_COUNT = INSTRUCTION_COUNT * SCENARIO_COUNT * 3
TOOLS = [BehaviorFeature("call", f"tool_{number}") for number in range(8)]


class SimulatedAgent:
    """Each planted instruction adds or drops one call in 1 to 3 scenarios, or for one in five in all of them.

    A `detected` one also fails at least one of those. A varying run ignores the removals or not, at even
    odds, then adds or drops one call of the same tools, and fails in a third of cases.
    """

    def __init__(self, seed, planted_count):
        self.random = generator = random.Random(seed)
        self.keys = [(f"scenario-{number}", None) for number in range(SCENARIO_COUNT)]
        self.usual_calls = {key: frozenset(generator.sample(TOOLS, 3)) for key in self.keys}
        self.expected = dict.fromkeys(range(INSTRUCTION_COUNT), "no_effect")
        self.effects = {key: {} for key in self.keys}
        self.run_count = 0
        for number, index in enumerate(generator.sample(range(INSTRUCTION_COUNT), planted_count)):
            self.expected[index] = "undetected" if number % 2 else "detected"
            count = SCENARIO_COUNT if generator.random() < 0.2 else generator.randint(1, 3)
            for position, key in enumerate(generator.sample(self.keys, count)):
                fails = not number % 2 and (position == 0 or generator.random() < 0.5)
                self.effects[key][index] = {generator.choice(TOOLS), *[FAILURE] * fails}

    def run_trials(self, trials):
        self.run_count += len(trials)
        return [self.run_trial(*trial) for trial in trials]

    def run_trial(self, key, removed):
        changes = set().union(*(effect for index, effect in self.effects[key].items() if index in removed))
        if self.random.random() < VARIATION:
            changes = (changes if self.random.random() < 0.5 else set()) ^ {self.random.choice(TOOLS)}
            changes |= {FAILURE} if self.random.random() < 1 / 3 else set()
        return self.usual_calls[key] ^ changes


def measure_search(suite_count, planted_count, concurrency):
    """Return the count of each (expected, reported) status, and the run count of each suite."""
    statuses, run_counts = Counter(), []
    for seed in range(suite_count):
        agent = SimulatedAgent(seed, planted_count)
        references = {key: agent.run_trials([(key, UNMUTATED)] * REFERENCE_RUNS) for key in agent.keys}
        instructions = dict.fromkeys(agent.keys, frozenset(agent.expected))
        search = InstructionSearch(instructions, references, agent.run_trials, concurrency)
        search.classify_instructions()
        statuses.update((status, search.get_status(index)) for index, status in agent.expected.items())
        run_counts.append(agent.run_count)
    return statuses, run_counts


def compute_rate(statuses, expected, reported):
    return statuses[expected, reported] / sum(
        count for pair, count in statuses.items() if pair[0] == expected
    )


def main():
    suite_count = int(sys.argv[1]) if sys.argv[1:] else 200
    print(f"One mutant at a time: {NAIVE_RUN_COUNT} runs")
    print("planted  jobs  detected  undetected  inert called undetected  mean runs  max runs  over a quarter")
    for planted_count, concurrency in ((4, 1), (10, 1), (10, 8), (20, 1)):
        statuses, run_counts = measure_search(suite_count, planted_count, concurrency)
        print(
            f"{planted_count:7}{concurrency:6}{compute_rate(statuses, 'detected', 'detected'):10.1%}"
            f"{compute_rate(statuses, 'undetected', 'undetected'):12.1%}"
            f"{compute_rate(statuses, 'no_effect', 'undetected'):25.2%}{mean(run_counts):11.0f}"
            f"{max(run_counts):10}{mean(count > NAIVE_RUN_COUNT / 4 for count in run_counts):16.0%}"
        )


if __name__ == "__main__":
    main()
