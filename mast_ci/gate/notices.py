"""Warnings and notes about waivers and mode coverage. They never block."""

from collections.abc import Iterator, Sequence

from mast_ci.config.policy import matches_glob
from mast_ci.gate.evidence import GateEvidence
from mast_ci.results.decision import Notice
from mast_ci.wording import format_names, join_with_and


def create_warning(message: str) -> Notice:
    return Notice(level="warning", message=message)


def create_note(message: str) -> Notice:
    return Notice(level="note", message=message)


def get_waiver_notices(evidence: GateEvidence, lost_scenarios: Sequence[str]) -> Iterator[Notice]:
    for waiver in evidence.expired_waivers:
        yield create_warning(
            f"The waiver for {waiver.description} expired on {waiver.expires} and no longer applies."
        )
    for waiver, scenarios in evidence.active_waivers:
        is_used = scenarios or any(matches_glob(name, waiver.scenario) for name in lost_scenarios)
        if evidence.scenario_ids and not is_used and not evidence.results.partial:
            yield create_note(f"The waiver for {waiver.description} matches no scenario.")
    if waived := sorted(
        info.id
        for info in evidence.results.scenarios
        if info.must_pass and info.id in evidence.waived_scenarios
    ):
        yield create_warning(f"A waiver disables `must_pass` for {format_names(waived)}.")


def get_coverage_notices(evidence: GateEvidence) -> Iterator[Notice]:
    if shard := evidence.results.shard:
        yield create_warning(
            f"This is shard {shard.index} of {shard.count}: `mast-ci merge` gives the suite's verdict."
        )
    # A label or a test's own assertions are an external `check`.
    unchecked_ids = {
        run.scenario for run in evidence.results.runs if run.outcome == "passed" and not run.check
    }
    if unasserted_ids := [
        info.id for info in evidence.results.scenarios if info.asserts_nothing and info.id in unchecked_ids
    ]:
        yield create_warning(
            f"Nothing is asserted in {format_names(unasserted_ids)}, so only a failure mode can block. "
            "Add an `expect` or a `contract`."
        )
    if undefined_modes := [
        mode for mode in evidence.fatal_modes if mode not in evidence.modes.keys() | evidence.assessed_modes
    ]:
        yield create_warning(
            f"`fatal` names {join_with_and(undefined_modes)}, which the judge does not define."
        )
    unproven_modes = {
        mode
        for classified in evidence.first_pass_runs
        if classified.unchecked_modes
        for mode in classified.unproven_modes
    }
    if ungated_modes := sorted(unproven_modes - evidence.policy.get_gated_modes(evidence.modes)):
        yield create_note(
            f"The model reported {join_with_and(ungated_modes)} with a quote that is not in the trace. "
            "No rule of the policy depends on it."
        )
