"""Builds the command that lets a model judge both the failed and the passed runs of a job."""

import shlex
from contextlib import suppress
from pathlib import PurePosixPath

from mast_ci.results.job_results import Results


def build_judge_command(results: Results, file: str) -> str | None:
    """Return the command that rewrites `file`, or None if a model has already judged every run.

    It extends a scenario's command to the suite. `MODEL`, `TRACES` and `LABELS` are placeholders.
    """
    if results.judge.model and results.judge.scope == "all":
        return None
    arguments = _get_suite_arguments(results) or ["mast-ci", "judge", "TRACES", "--outcomes", "LABELS"]
    if not results.judge.model and "--model" not in arguments:
        arguments += ["--model", "MODEL"]
    output_directory = str(PurePosixPath(file).parent)
    return shlex.join([*_remove_option(arguments, "--scope"), "--scope", "all", "--out", output_directory])


def _get_suite_arguments(results: Results) -> list[str] | None:
    with suppress(ValueError):
        arguments = shlex.split(next((info.reproduce for info in results.scenarios if info.reproduce), ""))
        # Without `--scenario`, the command names the files of only one scenario.
        if arguments[:2] in (["mast-ci", "run"], ["mast-ci", "judge"]) and "--scenario" in arguments:
            return _remove_option(arguments, "--scenario")
    return None


def _remove_option(arguments: list[str], name: str) -> list[str]:
    index = arguments.index(name) if name in arguments else len(arguments)
    return arguments[:index] + arguments[index + 2 :]
