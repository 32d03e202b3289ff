"""Predicts whether the control would be isolated, without a checkout, `control.setup` or an agent run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from threading import Event

from mast_ci.config.suite import Suite
from mast_ci.control.base_agent import BaseAgent
from mast_ci.control.checkout import Checkout
from mast_ci.control.isolation import SETUP_HINT
from mast_ci.errors import MastError
from mast_ci.git import GitRepository
from mast_ci.results.comparison import IsolationIssue
from mast_ci.results.forecast import ControlPreflight


def run_control_preflight(
    suite: Suite,
    environment: Mapping[str, str],
    output_directories: list[Path],
    cancel_event: Event,
    job_id: str,
    start_time_ns: int,
) -> ControlPreflight:
    """Check isolation for a future pull request, assuming that the current files are committed.

    `output_directories` are those that mast-ci writes to, and `start_time_ns` precedes the first run. Raises
    JobCancelled on an interrupt.
    """
    try:
        repository = GitRepository(suite.directory, environment)
        with Checkout(repository, environment, cancel_event, job_id) as checkout:
            agent = _PreflightAgent(suite, checkout, output_directories, start_time_ns)
            issue = next(agent.find_isolation_issues(), None)
    except MastError as error:
        issue = IsolationIssue(cause=error.cause, remedy=error.remedy)
    except OSError as error:
        issue = IsolationIssue(
            cause=f"the control's setup failed: {error.strerror}", remedy="Check the free disk space."
        )
    else:
        if not issue:
            return ControlPreflight(status="needs_setup" if agent.setup_command else "sound")
    redact = suite.create_redactor(environment).redact_text
    return ControlPreflight(
        status="doubtful", flaw=IsolationIssue(cause=redact(issue.cause), remedy=redact(issue.remedy))
    )


class _PreflightAgent(BaseAgent):
    """A base agent whose checkout has only symlinks and a placeholder for each referenced path."""

    def __init__(
        self, suite: Suite, checkout: Checkout, output_directories: list[Path], start_time_ns: int
    ) -> None:
        repository = checkout.repository
        try:
            commit = repository.resolve_commit("HEAD")
        except MastError as error:
            raise MastError("the repository has no commit yet", "Commit the agent and mast.yml.") from error
        super().__init__(suite, suite.config, checkout, commit, output_directories)
        self._changed_paths.clear()
        self._untracked_files.assume_committed(start_time_ns, self._uncommitted_paths)
        checkout.suite_directory.mkdir(parents=True)
        environments = [
            checkout.candidate_environment,
            suite.config.agent.env,
            *(variant.env for variant in suite.config.variants),
        ]
        for text in (self._agent_commands, *(value for env in environments for value in env.values())):
            for path in filter(
                self._untracked_files.is_tracked_or_new, checkout.find_working_tree_paths(text)
            ):
                self._map_to_checkout(path).mkdir(parents=True, exist_ok=True)
        for link in (repository.root / name for name in repository.list_symlinks()):
            if link.is_symlink() and not self._map_to_checkout(link).exists():
                self._map_to_checkout(link).parent.mkdir(parents=True, exist_ok=True)
                self._map_to_checkout(link).symlink_to(link.readlink())
        checkout.redirect_environment()

    def find_isolation_issues(self) -> Iterator[IsolationIssue]:
        """Yield the isolation issues, except those that a configured `control.setup` would fix."""
        yield from (
            issue for issue in self._find_leaks() if not (self.setup_command and issue.remedy == SETUP_HINT)
        )

    def _map_to_checkout(self, path: Path) -> Path:
        return self.checkout.root / path.relative_to(self.checkout.repository.root)
