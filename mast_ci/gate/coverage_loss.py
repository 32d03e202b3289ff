"""Notices for scenarios, variants, assertions and tools that a change no longer checks."""

from collections.abc import Iterable, Iterator, Sequence

from mast_ci.gate.evidence import GateEvidence, list_scenario_ids
from mast_ci.gate.notices import create_note, create_warning
from mast_ci.gate.pairing import BaselinePairing
from mast_ci.results.decision import Notice
from mast_ci.results.job_results import Results
from mast_ci.results.runs import ScenarioInfo
from mast_ci.wording import format_count, format_names, join_with_and, summarize_causes, truncate_line

_MAX_LISTED_ITEMS = 10


def get_coverage_loss_notices(evidence: GateEvidence, pairing: BaselinePairing) -> Iterator[Notice]:
    results = evidence.results
    baselines, removed = pairing.latest_baselines, pairing.removed_scenarios
    if not pairing.baselines:
        baselines, current_ids = (
            evidence.base_definitions,
            {*(info.id for info in results.scenarios), *results.unselected},
        )
        removed = [info.id for item in baselines for info in item.scenarios if info.id not in current_ids]
    yield from _get_deleted_scenario_warnings(removed, baselines)
    if results.control and (files := results.control.edited_checks):
        yield create_warning(
            f"This change edits {format_names(files)}, which a scenario's `check`, `before` or "
            "workspace uses. Verify that the scenario is still as strict."
        )
    if skipped_scenarios := pairing.skipped_scenarios:
        names = (f"`{truncate_line(name, 60)}`" for name in skipped_scenarios)
        yield create_warning(
            f"Only a part of the suite ran. Nothing checked {join_with_and(names, _MAX_LISTED_ITEMS)}."
        )
    outcomes = {item.run.outcome for item in evidence.first_pass_runs}
    if outcomes == {"failed"} and pairing.pairs and not any(pair.baseline.passed for pair in pairing.pairs):
        yield create_warning(
            "No run passes here or in the baseline, so the comparison cannot detect a regression."
        )
    yield from _get_deleted_variant_warnings(evidence, pairing.latest_baselines)
    if unrated_scenarios := sorted(
        {
            pair.scenario
            for pair in pairing.pairs
            if pair.baseline.outcome_count and not pair.candidate.outcome_count + pair.candidate.error_count
        }
    ):
        yield create_warning(
            f"The baseline has outcomes for {format_names(unrated_scenarios)} and these runs have none, "
            "so a failure would go undetected. Provide them with `--outcomes`, "
            "or list the scenario in `--config`."
        )
    yield from _get_edited_setup_warnings(evidence, baselines)
    yield from _get_dropped_assertion_warnings(evidence, baselines)
    yield from _get_missing_tool_notices(evidence, pairing.latest_baselines)
    run_warnings = dict.fromkeys(text for run in results.runs for text in run.warnings)
    yield from (create_warning(truncate_line(text, 300)) for text in list(run_warnings)[:_MAX_LISTED_ITEMS])
    if retried := [item for item in evidence.all_runs if item.run.retries and item.run.outcome != "error"]:
        causes = summarize_causes(cause for item in retried for cause in item.run.retries)
        yield create_warning(
            f"{format_count(len(retried), 'run')} completed only after a retry, "
            f"in {format_names(list_scenario_ids(retried))}. The earlier attempts do not count: {causes}."
        )


def _get_deleted_scenario_warnings(
    scenarios: Iterable[str], baselines: Sequence[Results]
) -> Iterator[Notice]:
    required = {info.id for results in baselines for info in results.scenarios if info.must_pass}
    if removed := sorted(scenarios, key=lambda name: name not in required):
        names = (f"`{truncate_line(name, 60)}`{' (`must_pass`)' * (name in required)}" for name in removed)
        count_text = format_count(len(removed), "scenario")
        yield create_warning(f"This change deletes {count_text}: {join_with_and(names, _MAX_LISTED_ITEMS)}.")


def _get_deleted_variant_warnings(evidence: GateEvidence, baselines: Sequence[Results]) -> Iterator[Notice]:
    results = evidence.results
    current_variants = {info.name for info in results.variants} | {run.variant for run in results.runs}
    baseline_variants = {run.variant for baseline in baselines for run in baseline.runs if run.variant}
    if results.runs and (deleted_variants := sorted(baseline_variants - current_variants)):
        yield create_warning(
            f"This change deletes {format_count(len(deleted_variants), 'variant')}: "
            f"{format_names(deleted_variants)}."
        )


def _get_edited_setup_warnings(evidence: GateEvidence, baselines: Sequence[Results]) -> Iterator[Notice]:
    """Warn of scenarios whose runs on the target branch answered a different input."""
    setups = {info.id: info.setup for info in evidence.results.scenarios if info.id in evidence.scenario_ids}
    old_infos = baselines[0].scenarios if baselines else ()
    if edited_ids := [
        old.id for old in old_infos if old.setup and setups.get(old.id) not in (None, old.setup)
    ]:
        yield create_warning(
            f"This change edits the input or setup of {format_names(edited_ids)}. "
            "The target branch's runs are of the earlier version."
        )


def _get_dropped_assertion_warnings(evidence: GateEvidence, baselines: Sequence[Results]) -> Iterator[Notice]:
    """Warn of removed or replaced assertions. A reviewer must decide whether a replacement is as strict."""
    current = {info.id: info for info in evidence.results.scenarios}
    weakened = [
        (old, new)
        for old in (baselines[0].scenarios if baselines else ())
        if (new := current.get(old.id)) and old.fingerprint and new.fingerprint not in (None, old.fingerprint)
        if _has_dropped_assertion(old, new)
    ]
    if weakened:
        old, new = weakened[0]
        example = next((line for line in old.expected if line not in new.expected), None)
        detail = f", such as: {summarize_causes([example])}" if example else ""
        names = format_names(dict.fromkeys(old.id for old, _ in weakened))
        yield create_warning(f"This change drops or replaces checks in {names}{detail}.")


def _has_dropped_assertion(old: ScenarioInfo, new: ScenarioInfo) -> bool:
    """Compare the assertion fingerprints, or the descriptions in results that store none."""
    if old.assertions is None or new.assertions is None:
        return not set(old.expected) <= set(new.expected)
    return not set(old.assertions) <= set(new.assertions)


def _get_missing_tool_notices(evidence: GateEvidence, baselines: Sequence[Results]) -> Iterator[Notice]:
    """Report contract tools that no run was offered. One that the baseline also lacked gets only a note."""
    missing, missing_in_baseline = _find_unoffered_tools([evidence.results]), _find_unoffered_tools(baselines)
    newly_missing = missing - missing_in_baseline if baselines else set()
    if newly_missing:
        yield create_warning(
            f"A contract names {format_names(sorted(newly_missing))}, which the agent is no longer offered "
            "in any run, so that clause checks nothing. "
            "If the tool was renamed, rename it in the contract too."
        )
    if always_missing := sorted(missing - newly_missing):
        yield create_note(
            f"A contract names {format_names(always_missing)}, which the agent is not offered in any run."
        )


def _find_unoffered_tools(all_results: Sequence[Results]) -> set[str]:
    offers = {
        offer for results in all_results for run in results.runs for offer in (run.offered or {}).items()
    }
    return {tool for tool, _ in offers if (tool, True) not in offers}
