"""The checkouts in which blame reverts hunks. With several, one round can test several sets of hunks."""

import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from mast_ci.config.settings import Config
from mast_ci.control.hunks import ChangedFile, Hunk, HunkReverter
from mast_ci.files import MIB
from mast_ci.pipeline.control_session import ControlSession
from mast_ci.pipeline.trial_runner import GradedTrialRunner

_MAX_CHECKOUTS = 14
_MAX_COPIED_BYTES = 512 * MIB
_MIN_FILE_BYTES = 16 * 1024
"""The size that a smaller file counts as, since copying it takes about as long."""


class BlameCheckouts:
    """The control's checkout with the candidate's files, and copies of it that are made on first use."""

    def __init__(
        self,
        control: ControlSession,
        files: Sequence[ChangedFile],
        candidate_config: Config,
        concurrency: int,
    ) -> None:
        assert control.agent and control.trial_runner
        self._control, self._template, self._files = control, control.trial_runner, files
        self._checkout = checkout = control.agent.checkout
        self._configs = candidate_config, control.agent.config
        self._template.runner.stop_side_processes()
        self._reverters = {0: HunkReverter(checkout.root, files)}
        self._runners: dict[tuple[int, bool], GradedTrialRunner] = {}
        self._reverters[0].revert_hunks(())
        control.agent.rerun_setup()
        # A setup installs paths into this checkout. `before` and services may claim one port for a side.
        is_relocatable = not control.agent.setup_command and not any(
            config.agent.before or any(service.scope == "side" for service in config.services.values())
            for config in self._configs
        )
        max_copies = min(concurrency, _MAX_CHECKOUTS) - 1 if is_relocatable else 0
        self.count = 1 + (max_copies and min(max_copies, _count_affordable_copies(checkout.root)))

    def prepare_runner(
        self, index: int, reverted: Collection[Hunk], uses_base_config: bool
    ) -> GradedTrialRunner | None:
        """Revert `reverted` in checkout `index` and return its runner, or None on a path conflict."""
        root = self._checkout.root
        if index:
            root = self._checkout.temporary_root / f"files-{index}" / root.name
        if index not in self._reverters:
            shutil.copytree(self._checkout.root, root, symlinks=True, ignore=_list_uncopied_names)
            self._reverters[index] = HunkReverter(root, self._files)
        if not self._reverters[index].revert_hunks(reverted):
            return None
        if (index, uses_base_config) not in self._runners:
            runner = self._control.create_trial_runner(self._configs[uses_base_config], self._template, root)
            # The fork servers hold no module of the project, so one import serves all checkouts.
            if first_runner := self._runners.get((0, uses_base_config)):
                runner.runner.fork_servers = first_runner.runner.fork_servers
            self._runners[index, uses_base_config] = runner
        return self._runners[index, uses_base_config]


def _list_uncopied_names(directory: str, names: list[str]) -> list[str]:
    """Return the bytecode caches, sockets and FIFOs among `names`."""
    paths = (Path(directory, name) for name in names)
    return [
        path.name
        for path in paths
        if path.name == "__pycache__" or not (path.is_symlink() or path.is_file() or path.is_dir())
    ]


def _count_affordable_copies(root: Path) -> int:
    """Return how many copies of `root` fit the size limit, or 0 if it has packages that refer to its path."""
    total_bytes = _MIN_FILE_BYTES
    for directory, subdirectories, names in os.walk(root):
        total_bytes += sum(max(_MIN_FILE_BYTES, Path(directory, name).lstat().st_size) for name in names)
        if total_bytes > _MAX_COPIED_BYTES or "pyvenv.cfg" in names or "node_modules" in subdirectories:
            return 0
    return _MAX_COPIED_BYTES // total_bytes
