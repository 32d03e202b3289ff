"""Splits a suite into shards, and merges their results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint
from mast_ci.pipeline.trial_numbers import assign_trial_numbers
from mast_ci.results.comparison import ControlInfo, IsolationIssue
from mast_ci.results.findings import JudgeUsage
from mast_ci.results.job_results import Results, Shard
from mast_ci.results.store import RESULTS_FILE, find_results, read_results


@dataclass(frozen=True)
class ShardSelector:
    """Shard `index` of `count`, where `index` starts at 1."""

    index: int
    count: int

    def select_items[T](self, items: Sequence[T]) -> list[T]:
        """Select this shard's `items` round-robin, which spreads adjacent items of similar cost evenly."""
        return list(items[self.index - 1 :: self.count])

    def to_record(self, suite: object) -> Shard:
        return Shard(index=self.index, count=self.count, suite=compute_fingerprint(suite))


def find_shard_results(path: Path, output_directory: Path) -> list[Path]:
    """Return the results files under `path`, except a previous merge's in `output_directory`."""
    is_output_directory = path.resolve() == output_directory.resolve()
    files = (is_output_directory and sorted(path.rglob(RESULTS_FILE))) or find_results(path)
    input_files = [file for file in files if file.parent.resolve() != output_directory.resolve()]
    if not input_files or (input_files != files and read_results(output_directory).shard):
        raise MastError(
            "is both --out and an input directory, and would be overwritten",
            "Use a different --out.",
            file=output_directory,
        )
    return input_files


def merge_results(parts: Sequence[Results]) -> Results:
    """Combine `parts` into the results of one job. A duplicate shard is counted once."""
    parts = sorted(parts, key=lambda part: part.shard.index if part.shard else 0)
    problems = list(_find_merge_problems(parts))
    parts = list(
        {part.shard.index if part.shard else -position: part for position, part in enumerate(parts)}.values()
    )
    scenarios = {scenario.id: scenario for part in parts for scenario in part.scenarios}
    runs = [run for part in parts for run in part.runs]
    if runs and all(run.source for run in runs):
        runs = assign_trial_numbers(runs)
        scenarios = dict(sorted(scenarios.items()))
    order = {name: position for position, name in enumerate(scenarios)}
    runs.sort(
        key=lambda run: (order.get(run.scenario, len(order)), run.scenario, run.variant or "", run.trial)
    )
    usage = sum((part.judge.usage for part in parts), JudgeUsage())
    judge = next((part.judge for part in parts if part.judge.model), parts[0].judge)
    unselected = list(
        dict.fromkeys(name for part in parts for name in part.unselected if name not in scenarios)
    )
    merged_fields = {
        "unselected": unselected,
        "partial": bool(unselected) or all(part.partial and not part.unselected for part in parts),
        "runs": runs,
        "control": _merge_control_info(parts),
        "control_runs": [run for part in parts for run in part.control_runs],
        "baseline_runs": [run for part in parts for run in part.baseline_runs],
        "blame": [blame for part in parts for blame in part.blame],
        "prompt_diffs": [diff for part in parts for diff in part.prompt_diffs],
        "scenarios": list(scenarios.values()),
        "shard": None,
        "exhausted_budget": next(filter(None, (part.exhausted_budget for part in parts)), None),
        "spec": next((part.spec for part in parts if part.spec), None),
        "judge": judge.model_copy(update={"usage": usage}),
        "incomplete": [],
        "incomplete_hints": {entry: hint for part in parts for entry, hint in part.incomplete_hints.items()},
        "notes": list(dict.fromkeys(line for part in parts for line in part.notes)),
        "warnings": list(dict.fromkeys(line for part in parts for line in part.warnings or ())) or None,
    }
    merged = parts[0].model_copy(update=merged_fields)
    for cause, hint in problems:
        merged.add_incomplete(cause, hint)
    stored_entries = (entry for part in parts for entry in part.incomplete)
    merged.incomplete = list(dict.fromkeys([*merged.incomplete, *stored_entries]))
    return merged


def _merge_control_info(parts: Sequence[Results]) -> ControlInfo | None:
    """Merge the shards' controls. The result is isolated only if all used one commit without issues."""
    controls = [part.control for part in parts if part.control]
    if not controls:
        return None
    issues = list({issue.cause: issue for control in controls for issue in control.flaws}.values())
    if len(controls) < len(parts) or len({control.commit for control in controls}) > 1:
        issues.append(
            IsolationIssue(
                cause="the shards did not all use the same control",
                remedy="Give every shard the same `--against`.",
            )
        )
    statuses = {control.status for control in controls}
    has_run = not statuses.isdisjoint(("sound", "doubtful"))
    status = ("doubtful" if issues else "sound") if has_run else ("unavailable" if issues else "unused")
    new_scenarios = list(dict.fromkeys(name for control in controls for name in control.new_scenarios))
    vacuous_checks = [name for control in controls for name in control.vacuous_checks]
    update = {"new_scenarios": new_scenarios, "vacuous_checks": vacuous_checks}
    return controls[0].model_copy(update=update | {"status": status, "flaws": issues})


def _find_merge_problems(parts: Sequence[Results]) -> Iterator[tuple[str, str]]:
    """Yield (cause, hint) for each reason that `parts` do not form one complete job."""
    shards = [part.shard for part in parts if part.shard]
    suite_identities = {(part.shard and (part.shard.count, part.shard.suite), part.commit) for part in parts}
    if not shards:
        yield from _check_duplicate_runs(parts)
    elif len(suite_identities) > 1:
        hint = "Give every shard the same commit, N, scenarios and trials, or the same trace files."
        yield "The results are not shards of one suite.", hint
        return
    else:
        yield from _check_shard_indices(shards)
    # Under `auto`, each shard's judge depends on the model that its own runs used.
    if len({"auto" if part.judge.auto else part.judge.fingerprint for part in parts} - {None}) > 1:
        yield "The shards used different judges.", "Use the same model and mast-ci version for every shard."


def _check_shard_indices(shards: Sequence[Shard]) -> Iterator[tuple[str, str]]:
    occurrences, shard_count = Counter(shard.index for shard in shards), shards[0].count
    for index, count in occurrences.items():
        if count > 1:
            yield f"Shard {index}/{shard_count} was passed {count} times.", "Pass it once."
    missing = [f"{index}/{shard_count}" for index in range(1, shard_count + 1) if index not in occurrences]
    if missing:
        yield f"Shard {', '.join(missing)} is missing.", "Run it, and merge again."


def _check_duplicate_runs(parts: Sequence[Results]) -> Iterator[tuple[str, str]]:
    """Detect overlap among results that were split without --shard, as with --tag."""
    keys = ((run.scenario, run.variant, run.trial, run.source) for part in parts for run in part.runs)
    if duplicate_count := sum(count > 1 for count in Counter(keys).values()):
        yield f"{duplicate_count} runs occur more than once.", "Pass each results directory once."
