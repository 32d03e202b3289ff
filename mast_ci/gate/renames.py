"""Matches renamed scenarios and variants to their predecessors, so that they keep their baseline."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping

from mast_ci.results.job_results import Results
from mast_ci.results.runs import ScenarioInfo


def match_renamed_scenarios(
    before: Iterable[ScenarioInfo], after: Iterable[ScenarioInfo], unselected: Collection[str]
) -> dict[str, str]:
    """Map old scenario ids to new ones, by full fingerprint first and then by setup fingerprint."""
    old, new = {info.id: info for info in before}, {info.id: info for info in after}
    current_ids = {*new, *unselected}
    removed = [info for info in old.values() if info.id not in current_ids]
    added = [info for info in new.values() if info.id not in old]
    renames = _match_by_fingerprint(
        {info.id: info.graded_as or info.fingerprint for info in removed},
        {info.id: info.fingerprint for info in added},
    )
    matched_ids = set(renames.values())
    return renames | _match_by_fingerprint(
        {info.id: info.setup for info in removed if info.id not in renames},
        {info.id: info.setup for info in added if info.id not in matched_ids},
    )


def match_renamed_variants(before: Results, after: Results) -> dict[str | None, str | None]:
    """Map old variant names to new ones by fingerprint. A single removed and a single added variant also
    match.
    """
    old, new = _get_variant_fingerprints(before), _get_variant_fingerprints(after)
    removed = {name: fingerprint for name, fingerprint in old.items() if name not in new}
    added = {name: fingerprint for name, fingerprint in new.items() if name not in old}
    renames = _match_by_fingerprint(removed, added)
    unmatched_old, unmatched_new = (
        [name for name in removed if name not in renames],
        [name for name in added if name not in renames.values()],
    )
    # A suite that gains or loses its variants keeps comparing its first one.
    if (
        unmatched_old
        and unmatched_new
        and (len(unmatched_old) == len(unmatched_new) == 1 or None in (*unmatched_old, *unmatched_new))
    ):
        renames[unmatched_old[0]] = unmatched_new[0]
    return renames


def apply_renames(before: Results, after: Results) -> tuple[Results, dict[str, str]]:
    """Return `before` with the scenario and variant names of `after`, and the mapping of old to new names."""
    scenarios = match_renamed_scenarios(before.scenarios, after.scenarios, after.unselected)
    variants = match_renamed_variants(before, after)
    if not scenarios and not variants:
        return before, {}
    runs = [
        run.model_copy(
            update={
                "scenario": scenarios.get(run.scenario, run.scenario),
                "variant": variants.get(run.variant, run.variant),
            }
        )
        for run in before.runs
    ]
    infos = [info.model_copy(update={"id": scenarios.get(info.id, info.id)}) for info in before.scenarios]
    variant_labels = {f"variant {old or '(none)'}": new or "(none)" for old, new in variants.items()}
    return before.model_copy(update={"runs": runs, "scenarios": infos}), scenarios | variant_labels


def _get_variant_fingerprints(results: Results) -> dict[str | None, str | None]:
    """Map each variant name to its fingerprint, or to None if that is unknown."""
    fingerprints: dict[str | None, str | None] = {info.name: info.fingerprint for info in results.variants}
    return fingerprints or dict.fromkeys(run.variant for run in results.runs)


def _match_by_fingerprint[Name](
    removed: Mapping[Name, str | None], added: Mapping[Name, str | None]
) -> dict[Name, Name]:
    """Map `removed` names to `added` names with an equal fingerprint. Duplicates match in order."""
    candidates: defaultdict[str | None, deque[Name]] = defaultdict(deque)
    for name, fingerprint in added.items():
        candidates[fingerprint].append(name)
    return {
        name: candidates[fingerprint].popleft()
        for name, fingerprint in removed.items()
        if fingerprint and candidates[fingerprint]
    }
