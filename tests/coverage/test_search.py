from pathlib import Path
from statistics import mean

import pytest
import yaml

from benchmarks.coverage_search import NAIVE_RUN_COUNT, compute_rate, measure_search
from mast_ci.config.contract import Contract
from mast_ci.coverage.behavior import FAILURE, BehaviorFeature
from mast_ci.coverage.contracts import derive_contract
from mast_ci.coverage.search import UNMUTATED, InstructionSearch
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.traces.model import Step, Trace

REFUND = BehaviorFeature("call", "refund")


def classify_instructions(get_features, scenario_ids=("a",)):
    """Return the statuses of 4 instructions, given `get_features(scenario_id, removed)`."""

    def run_trials(trials):
        results = [get_features(key[0], removed) for key, removed in trials]
        return [None if result is None else frozenset(result) for result in results]

    keys = [(scenario_id, None) for scenario_id in scenario_ids]
    references = {key: run_trials([(key, UNMUTATED)] * 3) for key in keys}
    search = InstructionSearch(dict.fromkeys(keys, frozenset(range(4))), references, run_trials)
    search.classify_instructions()
    return [search.get_status(index) for index in range(4)]


def test_search_meets_its_targets_on_a_varying_agent():
    statuses, run_counts = measure_search(8, planted_count=10, concurrency=1)
    assert compute_rate(statuses, "detected", "detected") >= 0.9
    assert compute_rate(statuses, "undetected", "undetected") >= 0.9
    assert compute_rate(statuses, "no_effect", "undetected") <= 0.05
    assert mean(run_counts) <= NAIVE_RUN_COUNT / 4


def test_instruction_masked_by_another_removal_is_found():
    # Instruction 0 enables refunds, and instruction 2 forbids the large one.
    def get_features(scenario_id, removed):
        return [REFUND] * (0 not in removed and (scenario_id == "small" or 2 in removed))

    assert classify_instructions(get_features, ("large", "small")) == ["undetected", "no_effect"] * 2


def test_instruction_is_detected_by_a_scenario_other_than_the_first_that_changes():
    def get_features(scenario_id, removed):
        return [REFUND if scenario_id == "a" else FAILURE] * (1 in removed)

    assert classify_instructions(get_features, "ab") == ["no_effect", "detected", "no_effect", "no_effect"]


def test_redundant_instructions_have_no_effect_alone():
    assert classify_instructions(lambda _, removed: [REFUND] * ({1, 3} <= removed)) == ["no_effect"] * 4


@pytest.mark.parametrize("get_features", [lambda _, removed: None if removed else [], lambda *_: [FAILURE]])
def test_errors_and_failing_scenarios_are_no_evidence(get_features):
    assert classify_instructions(get_features) == ["untested"] * 4


def build_trace(*calls):
    steps = [Step("tool", "ok", name=name, arguments=arguments) for name, arguments in calls]
    return Trace([*steps, Step("message", "Done.", role="assistant")], final="Done.")


LOOKUP, SMALL, LARGE = ("lookup", {}), ("refund", {"amount": 5}), ("refund", {"amount": 500})


@pytest.mark.parametrize(
    ("agent_runs", "mutant_calls", "existing", "expected"),
    [
        ([[LOOKUP]], [LOOKUP, SMALL], {}, {"never_call": ["refund"]}),
        ([[LOOKUP]], [LOOKUP, SMALL], {"never_call": ["delete"]}, {"never_call": ["delete", "refund"]}),
        ([[SMALL]], [LARGE], {}, {"must_call": [{"tool": "refund", "arguments": {"amount": 5}}]}),
        ([[LOOKUP, SMALL]], [SMALL, LOOKUP], {}, {"order": ["lookup", "refund"]}),
        ([[SMALL]], [SMALL, SMALL], {}, {"max_repeats": 0}),
        ([[LOOKUP], [LOOKUP, SMALL]], [LOOKUP, SMALL], {}, None),
    ],
)
def test_contract_passes_on_the_agent_and_fails_on_the_mutant(agent_runs, mutant_calls, existing, expected):
    contract = derive_contract(
        Contract.model_validate(existing),
        [build_trace(*calls) for calls in agent_runs],
        [build_trace(*mutant_calls)],
        VolatileValueScanner(Path()),
    )
    assert (contract and yaml.safe_load(contract.yaml)["contract"]) == expected
