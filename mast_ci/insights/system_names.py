"""Infers whether unnamed results come from different systems or from one system over time."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date

from mast_ci.insights.observations import group_by

_MAX_EXPERIMENT_DAYS = 2


@dataclass(frozen=True, eq=False)
class ResultsMetadata:
    """The properties of a results file from which its system name is inferred."""

    path_parts: tuple[str, ...]
    gate_name: str | None
    commit: str | None
    day: date | None
    scenarios: frozenset[str]
    is_shard: bool


def infer_system_names(results: Sequence[ResultsMetadata]) -> dict[ResultsMetadata, str]:
    names: dict[ResultsMetadata, str] = {}
    for gate_name, group in group_by(results, lambda result: result.gate_name).items():
        if labels := _name_concurrent_systems(group) or _name_systems_by_layout(group):
            names |= {
                result: f"{gate_name} ({label})" if gate_name else label for result, label in labels.items()
            }
        else:
            names |= dict.fromkeys(group, gate_name or _find_common_directory(group))
    return names


def shorten_paths(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """Return a short name for each of `paths`, without their common leading and trailing parts."""
    if len(set(paths)) == 1:
        return [path[-1] for path in paths]
    for remainder in (slice(1, None), slice(None, -1)):
        end_index = 0 if remainder.start else -1
        while min(map(len, paths)) > 1 and len({path[end_index] for path in paths}) == 1:
            paths = [path[remainder] for path in paths]
    base_names = [path[-1] for path in paths]
    return base_names if len(set(base_names)) == len(set(paths)) else ["/".join(path) for path in paths]


def _name_concurrent_systems(results: Sequence[ResultsMetadata]) -> dict[ResultsMetadata, str]:
    """Name `results` by directory if they ran the same scenarios at one commit and at about the same time."""
    scenario_counts = Counter(scenario for result in results for scenario in result.scenarios)
    if (
        len({result.commit for result in results}) > 1
        or len({result.day for result in results}) > _MAX_EXPERIMENT_DAYS
        or any(result.is_shard for result in results)
        or max(scenario_counts.values(), default=0) < 2
    ):
        return {}
    return dict(zip(results, shorten_paths([result.path_parts for result in results]), strict=True))


def _name_systems_by_layout(results: Sequence[ResultsMetadata]) -> dict[ResultsMetadata, str]:
    """Name `results` by a SYSTEM/COMMIT or COMMIT/SYSTEM layout, if the systems have commits in common."""
    layouts: tuple[Callable[[ResultsMetadata], tuple[str, ...]], ...] = (
        lambda result: result.path_parts[:-1],
        lambda result: result.path_parts[-1:],
    )
    for get_system_path in layouts:
        commits = [
            {result.commit for result in group} for group in group_by(results, get_system_path).values()
        ]
        if (
            len(commits) > 1
            and len(set.intersection(*commits)) > 1
            and not any(item.is_shard for item in results)
        ):
            return dict(
                zip(results, shorten_paths([get_system_path(result) for result in results]), strict=True)
            )
    return {}


def _find_common_directory(results: Sequence[ResultsMetadata]) -> str:
    common = "results"
    for parts in zip(*(result.path_parts for result in results), strict=False):
        if len(set(parts)) > 1:
            break
        common = parts[0]
    return common
