"""Fetches the control's commit. The token is passed to a single git process and is never stored."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from action.inputs import filter_job_environment
from mast_ci.ci.job import GitHubJob
from mast_ci.errors import MastError
from mast_ci.git import GitRepository

_COMMIT_SHA = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def fetch_base_commit(
    job: GitHubJob, against: str, path: str, environment: Mapping[str, str], token: str
) -> None:
    """Fetch the ref `against` into the repository that contains `path`, unless it is already present.

    A failure is only logged, because only the gate knows whether it needs the base commit.
    """
    try:
        directory = Path(path) if Path(path).is_dir() else Path(path).parent
        repository = GitRepository(
            directory if directory.is_dir() else Path(), filter_job_environment(environment)
        )
        ref = job.select_base_commit(repository.list_parent_commits()) if against == "auto" else against
        with suppress(MastError):
            repository.resolve_commit(ref)
            return
        _fetch_ref(repository, ref, environment, token)
    except MastError as error:
        print(f"The base commit could not be fetched: {error.cause}.", flush=True)


def _fetch_ref(repository: GitRepository, ref: str, environment: Mapping[str, str], token: str) -> None:
    server = (environment.get("GITHUB_SERVER_URL") or "https://github.com").rstrip("/")
    credentials = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    git_config = [
        # An empty value clears a header stored by the checkout; GitHub rejects duplicate headers.
        (f"http.{server}/.extraheader", ""),
        (f"http.{server}/.extraheader", f"Authorization: Basic {credentials}" if token else ""),
        ("credential.helper", ""),
        ("core.hooksPath", "/dev/null"),
        ("maintenance.auto", "false"),
    ]
    variables = {"GIT_CONFIG_COUNT": str(len(git_config)), "GIT_TERMINAL_PROMPT": "0"}
    for index, (key, value) in enumerate(git_config):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    ref_name = ref.removeprefix("origin/")
    refspec = ref_name if _COMMIT_SHA.fullmatch(ref_name) else f"+{ref_name}:refs/remotes/origin/{ref_name}"
    has_origin = "origin" in repository.run_git("remote").split()
    remote = "origin" if has_origin else f"{server}/{environment.get('GITHUB_REPOSITORY', '')}"
    # A full clone must not become shallow, because the job's later steps may need its history.
    depth_options = (
        ["--depth=1"] if repository.run_git("rev-parse", "--is-shallow-repository").strip() == "true" else []
    )
    repository.run_git(
        "fetch", "--no-tags", "--no-recurse-submodules", *depth_options, "--", remote, refspec, **variables
    )
