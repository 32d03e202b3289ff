"""Stores deduplicated prompt snapshots, and diffs them against the base's, ignoring volatile values."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path

from pydantic import JsonValue, TypeAdapter, ValidationError

from mast_ci.errors import MastError
from mast_ci.files import MIB, compute_fingerprint, read_bytes, write_atomically
from mast_ci.gate.renames import apply_renames
from mast_ci.pipeline.baseline_runs import find_regressed_keys, sort_newest_first
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.proxy.prompt_snapshots import collect_prompt_snapshots
from mast_ci.proxy.volatile import VolatileValueScanner, mask_volatile_text
from mast_ci.results.baselines import Baseline
from mast_ci.results.blame import PromptDiff
from mast_ci.results.job_results import Results
from mast_ci.results.record import Record
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_file
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.wording import truncate

MAX_DIFF_LINES = 24
MAX_LINE_LENGTH = 200

MAX_DIFFED_SCENARIOS = 20
_SNAPSHOT_PATH_TEMPLATE = "briefings/{}.json"
_SAMPLE_SIZE = 5
_MAX_SNAPSHOT_BYTES = 16 * MIB


_MAX_SECTION_LINES = 12
_MAX_ALIGNED_LINES = 2000
_SENTENCE_END_PATTERN = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")

type PromptSections = dict[str, list[str]]
"""Maps each section (the model, the system prompt, each tool, the settings) to its lines."""


class PromptSnapshot(Record):
    model: str = ""
    answered_by: str = ""
    system: str = ""
    tools: dict[str, dict[str, JsonValue]] = {}
    settings: dict[str, JsonValue] = {}


def diff_prompt_snapshots(
    before: Sequence[list[PromptSnapshot]],
    after: Sequence[list[PromptSnapshot]],
    scanner: VolatileValueScanner,
) -> tuple[list[str], str, int]:
    """Return (changed sections, diff, omitted line count). `before` and `after` each hold a few runs."""
    old, new = _PromptSample(before, scanner), _PromptSample(after, scanner)
    changes: PromptSections = {}
    for old_sections, new_sections in _pair_calls(old, new):
        for section in {**new_sections, **old_sections}:
            section_lines = changes.setdefault(section, [])
            new_lines = list(
                _diff_section(section, old_sections.get(section, []), new_sections.get(section, []), old, new)
            )
            section_lines += [] if set(new_lines) <= set(section_lines) else new_lines
    changes = {section: lines for section, lines in changes.items() if lines}
    diff_lines: list[str] = []
    omitted_count = 0
    for section, lines in changes.items():
        line_limit = max(
            0,
            min(
                MAX_DIFF_LINES - len(diff_lines) - 1,
                _MAX_SECTION_LINES if len(changes) > 1 else MAX_DIFF_LINES,
            ),
        )
        diff_lines += [f"@@ {section}", *lines[:line_limit]] if line_limit else []
        omitted_count += len(lines[line_limit:])
    return list(changes), "\n".join(diff_lines), omitted_count


class _PromptSample:
    """The prompts of a few runs of one side. `stable_keys` are the lines that occur in every run."""

    def __init__(self, runs: Sequence[list[PromptSnapshot]], scanner: VolatileValueScanner) -> None:
        self._scanner = scanner
        sections = [[_split_sections(snapshot) for snapshot in run] for run in runs]
        self.calls = sections[0]
        keys_by_run = [set().union(*map(self.collect_keys, run)) for run in sections]
        self.stable_keys = set.intersection(*keys_by_run)

    def normalize_line(self, section: str, line: str) -> str:
        """Mask the ids, timestamps and working directory paths in `line`."""
        if section == "model":
            return line
        return mask_volatile_text(line, self._scanner).rstrip()

    def collect_keys(self, sections: PromptSections) -> set[tuple[str, str]]:
        return {
            (section, self.normalize_line(section, line))
            for section, lines in sections.items()
            for line in lines
        }


def _split_sections(snapshot: PromptSnapshot) -> PromptSections:
    response_model_lines = [f"answered by {snapshot.answered_by}"] * (
        snapshot.answered_by not in ("", snapshot.model)
    )
    sections = {
        "model": [snapshot.model, *response_model_lines],
        "system prompt": _split_sentences(snapshot.system),
    }
    for name, tool in snapshot.tools.items():
        definition = {key: value for key, value in tool.items() if key != "name"}
        sections[f"tool {' '.join(name.split())[:80]}"] = [
            f"name: {name!r}"[:MAX_LINE_LENGTH],
            *_flatten_json(definition),
        ]
    return sections | {"settings": list(_flatten_json(snapshot.settings))}


def _split_sentences(text: str) -> list[str]:
    """Split `text` into lines, and long lines into sentences."""
    lines = (
        _SENTENCE_END_PATTERN.split(line) if len(line) > MAX_LINE_LENGTH else [line]
        for line in text.splitlines()
    )
    return [sentence for line in lines for sentence in line if sentence.strip()]


def _flatten_json(value: JsonValue, path: str = "") -> Iterator[str]:
    if isinstance(value, dict) and (value or not path):
        for key in sorted(value):
            yield from _flatten_json(value[key], f"{path}.{' '.join(key.split())}".lstrip("."))
    else:
        text = value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)
        yield from (f"{path}: {line}" for line in _split_sentences(text))


def _pair_calls(old: _PromptSample, new: _PromptSample) -> Iterator[tuple[PromptSections, PromptSections]]:
    """Pair the first calls, then similar calls. Others may belong to an agent that only one side reached."""
    yield old.calls[0], new.calls[0]
    old_key_sets = [old.collect_keys(call) for call in old.calls]
    for call in new.calls[1:]:
        keys = new.collect_keys(call)
        similarity, best_index = max(
            (len(keys & old_keys) / len(keys | old_keys), index)
            for index, old_keys in enumerate(old_key_sets)
        )
        prompts = [
            {line for section, line in key_set if section == "system prompt"}
            for key_set in (keys, old_key_sets[best_index])
        ]
        is_same_agent = prompts[0] & prompts[1] or not any(prompts)
        if (
            similarity >= 0.5
            and is_same_agent
            and not any(new.collect_keys(new_call) == old_key_sets[best_index] for new_call in new.calls)
        ):
            yield old.calls[best_index], call


def _diff_section(
    section: str, old_lines: list[str], new_lines: list[str], old: _PromptSample, new: _PromptSample
) -> Iterator[str]:
    before, after = (
        [old.normalize_line(section, line) for line in old_lines],
        [new.normalize_line(section, line) for line in new_lines],
    )
    for removed_indices, added_indices in _align_lines(before, after):
        removed = [
            old_lines[index] for index in removed_indices if (section, before[index]) in old.stable_keys
        ]
        added = [new_lines[index] for index in added_indices if (section, after[index]) in new.stable_keys]
        character_pairs = zip(removed[0], added[0], strict=False) if len(removed) == len(added) == 1 else ()
        common_prefix_length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], character_pairs))
        yield from (f"-{_truncate_around_difference(line, common_prefix_length)}" for line in removed)
        yield from (f"+{_truncate_around_difference(line, common_prefix_length)}" for line in added)


def _align_lines(before: list[str], after: list[str]) -> list[tuple[Sequence[int], Sequence[int]]]:
    if max(len(before), len(after)) > _MAX_ALIGNED_LINES:
        # Alignment takes quadratic time, so compare very long prompts as sets of lines.
        old, new = set(before), set(after)
        removed_indices = [index for index, line in enumerate(before) if line not in new]
        return [(removed_indices, [index for index, line in enumerate(after) if line not in old])]
    opcodes = SequenceMatcher(None, before, after).get_opcodes()
    return [(range(a, b), range(c, d)) for kind, a, b, c, d in opcodes if kind != "equal"]


def _truncate_around_difference(line: str, common_prefix_length: int) -> str:
    """Truncate `line` so that the first difference, at `common_prefix_length`, remains visible."""
    if len(line) > MAX_LINE_LENGTH and common_prefix_length > MAX_LINE_LENGTH // 2:
        line = f"…{line[common_prefix_length - MAX_LINE_LENGTH // 4 :]}"
    return truncate(line, MAX_LINE_LENGTH)


def store_prompt_snapshots(
    calls: Sequence[ProxyExchange], redactor: Redactor, output_directory: Path
) -> str | None:
    """Write the redacted snapshots of `calls`, and return the path relative to `output_directory`."""
    try:
        if not (snapshots := collect_prompt_snapshots(calls)):
            return None
        name, text = _redact_snapshots(json.dumps(snapshots), redactor)
    except RecursionError:
        return None
    if not (output_directory / name).exists():
        write_atomically(output_directory / name, text)
    return name


@lru_cache(maxsize=32)
def _redact_snapshots(text: str, redactor: Redactor) -> tuple[str, str]:
    redacted = json.dumps(redactor.redact_value(json.loads(text)), ensure_ascii=False)
    return _SNAPSHOT_PATH_TEMPLATE.format(compute_fingerprint(redacted)), redacted


def add_prompt_diffs(results: Results, baseline: Baseline, output_directory: Path) -> Results:
    """Return `results` with a diff for each regressed scenario, and delete unreferenced snapshots.

    An existing diff is kept if the base's snapshots are no longer available.
    """
    regressed_keys = _list_regressed_keys(results)
    diffs = {(prompt_diff.scenario, prompt_diff.variant): prompt_diff for prompt_diff in results.prompt_diffs}
    candidate_runs = _group_runs_by_key(results.runs, regressed_keys)
    pending_keys = [key for key in regressed_keys if key in candidate_runs][:MAX_DIFFED_SCENARIOS]
    scanner = VolatileValueScanner(Path()) if pending_keys else None
    for base_name, runs, directory in _iter_base_runs(results, baseline, output_directory):
        if not (pending_keys and scanner):
            break
        for key, base_runs in _group_runs_by_key(runs, pending_keys).items():
            before, after = (
                _load_snapshot_sample(base_runs, directory, "passed"),
                _load_snapshot_sample(candidate_runs[key], output_directory, "failed"),
            )
            if before and after:
                sections, diff, omitted_count = diff_prompt_snapshots(before, after, scanner)
                diffs[key] = PromptDiff(
                    scenario=key[0],
                    variant=key[1],
                    base=base_name,
                    parts=sections,
                    diff=diff,
                    left_out=omitted_count,
                )
                pending_keys.remove(key)
    referenced_paths = {run.briefing for run in (*results.runs, *results.control_runs)}
    for file in output_directory.glob(_SNAPSHOT_PATH_TEMPLATE.format("?" * 32)):
        if _SNAPSHOT_PATH_TEMPLATE.format(file.stem) not in referenced_paths:
            file.unlink()
    return results.model_copy(update={"prompt_diffs": [diffs[key] for key in regressed_keys if key in diffs]})


def _list_regressed_keys(results: Results) -> list[ScenarioKey]:
    """Return the keys of the regressed scenarios, starting with those from the paired test."""
    decision = results.decision
    assert decision
    comparisons = decision.experiment.scenarios if decision.experiment else []
    keys: list[ScenarioKey] = [
        (comparison.scenario, comparison.variant) for comparison in comparisons if comparison.status != "same"
    ]
    violating_ids = {
        name for check in decision.checks if check.status == "violated" for name in check.scenarios
    }
    keys += [(run.scenario, run.variant) for run in results.runs if run.scenario in violating_ids]
    keys += sorted(find_regressed_keys(decision.comparison), key=str) if decision.comparison else []
    if not decision.comparison:
        keys += [(diff.scenario, diff.variant) for diff in results.prompt_diffs]
    return list(dict.fromkeys(keys))


def _iter_base_runs(
    results: Results, baseline: Baseline, output_directory: Path
) -> Iterator[tuple[str, list[Run], Path]]:
    if results.control:
        yield results.control.name, results.control_runs, output_directory
    for stored, directory in sort_newest_first(baseline):
        yield "the baseline", apply_renames(stored, results)[0].runs, directory


def _group_runs_by_key(runs: Iterable[Run], keys: Iterable[ScenarioKey]) -> dict[ScenarioKey, list[Run]]:
    groups: dict[ScenarioKey, list[Run]] = {key: [] for key in keys}
    for run in runs:
        if run.briefing and (run.scenario, run.variant) in groups:
            groups[run.scenario, run.variant].append(run)
    return {key: runs for key, runs in groups.items() if runs}


def _load_snapshot_sample(runs: list[Run], directory: Path, outcome: str) -> list[list[PromptSnapshot]]:
    """Load up to `_SAMPLE_SIZE` distinct snapshot files, preferring runs with `outcome`."""
    selected_runs = [run for run in runs if run.outcome == outcome] or runs
    names = dict.fromkeys(run.briefing for run in selected_runs)
    return list(
        islice(filter(None, (load_prompt_snapshots(name, directory) for name in names)), _SAMPLE_SIZE)
    )


def load_prompt_snapshots(name: str | None, directory: Path) -> list[PromptSnapshot]:
    """Load the snapshot file `name` of the results in `directory`. Return [] if it is missing or invalid."""
    with suppress(MastError, ValidationError):
        if file := find_stored_file(directory, name):
            return TypeAdapter(list[PromptSnapshot]).validate_json(read_bytes(file, _MAX_SNAPSHOT_BYTES))
    return []
