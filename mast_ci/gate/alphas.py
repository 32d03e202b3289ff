"""Divides the policy's `false_alarm` among the tests that apply to a job."""

from typing import get_args

from mast_ci.config.policy import Policy, RegressionPolicy
from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.pairing import BaselinePairing
from mast_ci.results.costs import CostUnit
from mast_ci.stats.significance import AlphaAllocation


def count_cost_limits(policy: Policy) -> int:
    return sum(getattr(policy.regression, unit, None) is not None for unit in get_args(CostUnit))


def allocate_alphas(evidence: GateEvidence, pairing: BaselinePairing) -> AlphaAllocation:
    """Return the allocation. It depends on the whole suite, so that all shards and their merge agree."""
    results = evidence.results
    new_scenarios = set(results.control.new_scenarios if results.control else ())
    if pairing.baselines:
        new_scenarios |= evidence.scenario_ids - pairing.baseline_scenarios
    variant_count = max(1, len(results.variants))
    return AlphaAllocation(
        (evidence.policy.regression or RegressionPolicy()).false_alarm,
        len(evidence.fatal_modes),
        pairing.suite_size,
        max(len(new_scenarios) * variant_count, len(pairing.unmatched_pairs)),
        count_cost_limits(evidence.policy),
    )
