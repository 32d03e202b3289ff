"""Compares the keys of mast.yml that can make the gate less strict. Results store them as `settings`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mast_ci.config.tools import ToolSettings, resolve_pattern_settings
from mast_ci.wording import format_names


def _compare_control(old: Any, new: Any) -> Iterator[str]:
    if old is None:
        return
    if new is None:
        yield "`control` was removed"
        return
    if old.get("setup") and new.get("setup") != old["setup"]:
        yield f"`control.setup` {'has changed' if new.get('setup') else 'was removed'}"
    if old.get("blame") and not new.get("blame"):
        yield "`control.blame` is no longer enabled"
    if added_globs := [glob for glob in new.get("keep", ()) if glob not in old.get("keep", ())]:
        yield f"`control.keep` now hides {format_names(added_globs)} from blame"


def _compare_max_extra_runs(old: Any, new: Any) -> Iterator[str]:
    if new < old:
        yield f"`max_extra_runs` went from {old:,} to {new:,}"


def _compare_job_budget(old: Any, new: Any) -> Iterator[str]:
    for unit, limit in new.items():
        if limit is not None and (old.get(unit) is None or limit < old[unit]):
            yield f"`job_budget.{unit}` now ends the extra runs at {limit:,.10g}"


def _compare_reuse(old: Any, new: Any) -> Iterator[str]:
    if new and not old:
        yield "`reuse` is now enabled, so the baseline's responses replace model calls"


def _compare_judge(old: Any, new: Any) -> Iterator[str]:
    if added := [phrase for phrase in new["admissions"] if phrase not in old["admissions"]]:
        yield f"`judge.admissions` now treats {format_names(added)} as reporting a failure"


def find_tool_relaxations(old: Any, new: Any) -> Iterator[str]:
    old_tools, new_tools = (
        {name: ToolSettings.model_validate(settings) for name, settings in tools.items()}
        for tools in (old, new)
    )
    for name in old_tools | new_tools:
        old_tool, new_tool, subject = (
            resolve_pattern_settings(old_tools, name),
            resolve_pattern_settings(new_tools, name),
            f"{format_names([name])} in `tools`",
        )
        if old_tool.deny and not new_tool.deny:
            yield f"{subject} is no longer denied"
        elif old_tool.is_intercepted and not new_tool.is_intercepted:
            yield f"{subject} is no longer a stub, so it really runs"
        elif new_tool.is_stub and not old_tool.is_intercepted:
            yield f"{subject} is now a stub, so its code is no longer tested"
        if (
            new_tool.effect != old_tool.effect
            and new_tool.effect != "write"
            and (old_tool.effect == "write" or new_tool.effect)
        ):
            yield f"{subject} {'now has `effect: read`' if new_tool.effect else 'has lost `effect: write`'}"
        if old_tool.failed_if and new_tool.failed_if != old_tool.failed_if:
            yield f"{subject} has {'another' if new_tool.failed_if else 'lost its'} `failed_if`"


SETTING_COMPARATORS: dict[str, Callable[[Any, Any], Iterator[str]]] = {
    "control": _compare_control,
    "max_extra_runs": _compare_max_extra_runs,
    "job_budget": _compare_job_budget,
    "reuse": _compare_reuse,
    "judge": _compare_judge,
    "tools": find_tool_relaxations,
}
"""For each key, a function that describes how the new value is less strict. Every key listed here is stored.
"""


def find_setting_relaxations(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> list[str]:
    """Describe how `new` is less strict than `old`, for the keys in both.

    Raises TypeError or AttributeError if a stored value is malformed.
    """
    old, new = old or {}, new or {}
    return [
        change
        for key, compare in SETTING_COMPARATORS.items()
        if key in old and key in new
        for change in compare(old[key], new[key])
    ]
