"""Warnings for a policy or settings that are less strict than the target branch's."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from mast_ci.config.policy import Policy, ThresholdRules, Waiver, contains_quote
from mast_ci.config.relaxations import find_setting_relaxations, find_tool_relaxations
from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.history import get_creation_time
from mast_ci.gate.notices import create_note, create_warning
from mast_ci.results.decision import Notice
from mast_ci.results.job_results import Results
from mast_ci.wording import format_names, format_percent, join_with_and, truncate_line

_MAX_LISTED_ITEMS = 10


def get_relaxation_notices(evidence: GateEvidence, baselines: Sequence[Results]) -> Iterator[Notice]:
    latest = max(
        baselines,
        key=lambda item: (bool(item.policy), get_creation_time(item)),
        default=Results.from_runs([]),
    )
    yield from _get_setting_notices(evidence.results, latest)
    optional_ids = {info.id for info in evidence.results.scenarios if not info.must_pass}
    if dropped := sorted(info.id for info in latest.scenarios if info.must_pass and info.id in optional_ids):
        yield create_warning(f"This change removes `must_pass` from {format_names(dropped)}.")
    if not latest.policy:
        return
    try:
        old_policy = Policy.model_validate(latest.policy)
    except ValidationError, UnicodeEncodeError:
        yield create_note("The baseline's policy cannot be read, so a relaxed policy would go undetected.")
        return
    if changes := list(_find_policy_relaxations(old_policy, evidence.policy)):
        reference = "the baseline's" if latest.runs else "the target branch's"
        yield create_warning(f"The policy is looser than {reference}: {'; '.join(changes)}.")
    if new_waivers := [
        waiver
        for waiver, _ in evidence.active_waivers
        if not any(_subsumes_waiver(item, waiver) for item in old_policy.waivers)
    ]:
        descriptions = (
            f"{waiver.description} ({truncate_line(waiver.reason, 100)})" for waiver in new_waivers
        )
        noun = "waiver" if len(new_waivers) == 1 else "waivers"
        yield create_warning(f"New or extended {noun}: {join_with_and(descriptions, _MAX_LISTED_ITEMS)}.")


def _get_setting_notices(results: Results, latest: Results) -> Iterator[Notice]:
    """Compare the settings with the base commit's mast.yml if it was read, and otherwise with `latest`."""
    # Results that store no `judge.admissions` were judged without any.
    defaults: dict[str, Any] = {"judge": {"admissions": []}} if latest.runs else {}
    old_settings = defaults | (latest.settings or {}) | ((results.control and results.control.settings) or {})
    try:
        changes = find_setting_relaxations(old_settings, results.settings)
        if changes := [*changes, *_find_scenario_tool_relaxations(results, latest, changes)]:
            yield create_warning(f"The settings are looser than the target branch's: {'; '.join(changes)}.")
    except TypeError, AttributeError, ValueError:
        yield create_note("The stored settings cannot be read, so relaxed settings would go undetected.")


def _find_scenario_tool_relaxations(
    results: Results, latest: Results, suite_changes: list[str]
) -> Iterator[str]:
    """Describe relaxations in each scenario's own `tools`, except those in `suite_changes`."""
    old_tools = {info.id: info.tools for info in latest.scenarios}
    scenarios_by_change: dict[str, list[str]] = {}
    for info in results.scenarios:
        for change in (
            find_tool_relaxations(old_tools[info.id] or {}, info.tools or {}) if info.id in old_tools else ()
        ):
            scenarios_by_change.setdefault(change, []).append(info.id)
    return (
        f"for {format_names(ids)}, {change}"
        for change, ids in scenarios_by_change.items()
        if change not in suite_changes
    )


def _subsumes_waiver(old: Waiver, new: Waiver) -> bool:
    covers_period = old.expires is None or (new.expires is not None and new.expires <= old.expires)
    covers_scope = old.scenario in (None, new.scenario) and old.mode in (None, new.mode)
    return covers_scope and contains_quote(new.quote or "", old.quote) and covers_period


def _find_policy_relaxations(old: Policy, new: Policy) -> Iterator[str]:
    if new.advisory and not old.advisory:
        yield "it is now advisory"
    if (old.on_undecided, new.on_undecided) == ("block", "warn"):
        yield "`on_undecided` is now `warn`"
    if old.regression and not new.regression:
        yield "`regression` was removed"
    elif old.regression and new.regression and new.regression.false_alarm < old.regression.false_alarm:
        old_text, new_text = (
            format_percent(old.regression.false_alarm),
            format_percent(new.regression.false_alarm),
        )
        yield f"`false_alarm` went from {old_text} to {new_text}, which detects fewer regressions"
    for unit in ("tokens", "usd", "seconds") if old.regression and new.regression else ():
        if _is_limit_raised(
            old_limit := getattr(old.regression, unit), new_limit := getattr(new.regression, unit)
        ):
            yield _format_change(
                f"regression.{unit}", f"{old_limit:+.0%}", None if new_limit is None else f"{new_limit:+.0%}"
            )
    if removed_modes := sorted(set(old.fatal) - set(new.fatal)):
        yield f"`fatal` no longer includes {join_with_and(removed_modes, _MAX_LISTED_ITEMS)}"
    yield from _find_threshold_relaxations(old, new, "")
    yield from _find_threshold_relaxations(old.without_baseline, new.without_baseline, "without_baseline.")


def _find_threshold_relaxations(old: ThresholdRules, new: ThresholdRules, prefix: str) -> Iterator[str]:
    if old.min_pass_rate and (new.min_pass_rate or 0) < old.min_pass_rate:
        new_text = None if new.min_pass_rate is None else format_percent(new.min_pass_rate)
        yield _format_change(f"{prefix}min_pass_rate", format_percent(old.min_pass_rate), new_text)
    for key in ("max_failed", "max_tokens_per_run", "max_seconds_per_run"):
        old_value, new_value = getattr(old, key), getattr(new, key)
        if _is_limit_raised(old_value, new_value):
            yield _format_change(
                prefix + key, f"{old_value:,.10g}", None if new_value is None else f"{new_value:,.10g}"
            )
    for mode_id, old_limit in old.active_limits.items():
        key, new_limit = f"{prefix}limits.{mode_id}", new.limits.get(mode_id)
        if new_limit is None:
            yield _format_change(key, str(old_limit), None)
        elif 0 not in (new_limit.max, new_limit.max_rate) and (
            _is_limit_raised(old_limit.max, new_limit.max)
            or _is_limit_raised(old_limit.max_rate, new_limit.max_rate)
        ):
            yield _format_change(key, str(old_limit), str(new_limit))
        elif new_limit.if_assessed and not old_limit.if_assessed:
            yield f"`{key}` now applies only if assessed"


def _is_limit_raised(old: float | None, new: float | None) -> bool:
    return old is not None and (new is None or new > old)


def _format_change(key: str, old_text: str, new_text: str | None) -> str:
    return f"`{key}` was removed" if new_text is None else f"`{key}` went from {old_text} to {new_text}"
