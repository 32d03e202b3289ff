"""Finds the base's scenarios that the working tree still defines, but that mast.yml no longer loads."""

import filecmp
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mast_ci.config.loader import list_definition_files, load_scenario_file
from mast_ci.config.suite import LoadedScenario, Suite
from mast_ci.control.base_agent import BaseAgent
from mast_ci.errors import MastError
from mast_ci.gate.renames import match_renamed_scenarios
from mast_ci.git import try_run_git
from mast_ci.pipeline.baseline_runs import sort_newest_first
from mast_ci.pipeline.control_session import ControlSession
from mast_ci.pipeline.job import JobContext
from mast_ci.results.job_results import Results


def find_unloaded_scenarios(
    suite: Suite, job: JobContext, control: ControlSession, results: Results
) -> dict[str, str]:
    """Return the file that still defines each unloaded scenario, by its id on the base.

    The base is the control's commit, or else the newest baseline.
    """
    current_ids = {loaded.scenario.id for loaded in (*suite.scenarios, *suite.unselected)}
    if control.agent and control.base_suite and (base_suite := control.base_suite.suite):
        predecessors = control.base_suite.predecessors
        missing = {
            name: loaded.fingerprint for name, loaded in predecessors.items() if name not in current_ids
        }
        definitions = _iter_changed_definitions(suite, base_suite, control.agent)
    elif job.baseline.directories:
        infos = sort_newest_first(job.baseline)[0][0].scenarios
        known_ids = current_ids.union(match_renamed_scenarios(infos, results.scenarios, results.unselected))
        absent = [info for info in infos if info.id not in known_ids and info.file]
        missing = {info.id: info.fingerprint or "" for info in absent}
        definitions = _iter_namesake_definitions(suite, {Path(info.file or "").name for info in absent})
    else:
        return {}
    ids_by_fingerprint = {fingerprint: name for name, fingerprint in missing.items()}
    files = {}
    for file, loaded in definitions if missing else ():
        name = (
            loaded.scenario.id
            if loaded.scenario.id in missing
            else ids_by_fingerprint.get(loaded.fingerprint)
        )
        if name:
            files[name] = job.redactor.redact_text(job.format_path(file))
    return files


def _iter_changed_definitions(
    suite: Suite, base_suite: Suite, agent: BaseAgent
) -> Iterator[tuple[Path, LoadedScenario]]:
    """Yield the scenarios of the unloaded files that the base loaded, or that the change adds or edits."""
    root, base_root = agent.checkout.repository.root, agent.checkout.root
    base_files = {file.resolve() for file in list_definition_files(base_suite) - {base_suite.document.path}}
    changed_files = [root / name for name in agent.list_changed_paths()]
    loaded_files = {file.resolve() for file in list_definition_files(suite)}
    kept_files = {root / file.relative_to(base_root) for file in base_files if file.is_relative_to(base_root)}
    for file in sorted({*kept_files, *changed_files} - loaded_files):
        if not file.is_file():
            continue
        # A moved file may have a new suffix, or relative paths that resolve only in its old directory.
        if original := next((item for item in base_files if filecmp.cmp(item, file, shallow=False)), None):
            yield from ((file, loaded) for _, loaded in _load_files(base_suite, [original]))
        elif file in kept_files or file.suffix.lower() in (".yml", ".yaml"):
            yield from _load_files(suite, [file])


def _iter_namesake_definitions(suite: Suite, filenames: set[str]) -> Iterator[tuple[Path, LoadedScenario]]:
    """Yield the scenarios of the unloaded files in the suite's directory that have one of `filenames`."""
    listing = try_run_git(suite.directory, "ls-files", "--cached", "--others", "--exclude-standard", "-z")
    files = (
        (suite.directory / name for name in listing.split("\0")) if listing else suite.directory.rglob("*")
    )
    loaded_files = {file.resolve() for file in list_definition_files(suite)}
    yield from _load_files(
        suite, (file for file in files if file.name in filenames and file.resolve() not in loaded_files)
    )


def _load_files(suite: Suite, files: Iterable[Path]) -> Iterator[tuple[Path, LoadedScenario]]:
    for file in files:
        with suppress(MastError):
            yield from ((file, loaded) for loaded in load_scenario_file(suite, file))
