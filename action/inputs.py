"""Parses the Action's inputs. Each input is passed in the environment variable `MAST_INPUT_<NAME>`."""

import glob
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from mast_ci.agents.environment import WITHHELD_VARIABLES, build_agent_environment
from mast_ci.errors import MastError, suggest_name

INPUT_PREFIX = "MAST_INPUT_"

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\s*[=:]\s*(.*)", re.ASCII)
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@dataclass(frozen=True)
class ActionInputs:
    environment: Mapping[str, str]

    def get_text(self, name: str) -> str:
        return self.environment.get(INPUT_PREFIX + name.upper().replace("-", "_"), "").strip()

    def get_choice(self, name: str, choices: Collection[str]) -> str:
        """Return the input `name`, which must be one of `choices`. The default is the first choice."""
        value = self.get_text(name).lower() or next(iter(choices))
        if value not in choices:
            raise MastError(
                f"The input `{name}` has the invalid value '{self.get_text(name)}'",
                suggest_name(value, choices),
            )
        return value

    def get_arguments(self, name: str) -> list[str]:
        return _split_arguments(name, self.get_text(name).replace("\\\n", " "))

    def get_paths(self, name: str) -> list[str]:
        """Split the input `name` into paths. A line that is an existing path is not split at spaces."""
        lines = [line.strip() for line in self.get_text(name).splitlines()]
        return [
            path
            for line in lines
            if line
            for path in ([line] if _is_existing_path(line) else _split_arguments(name, line))
        ]

    def get_variables(self) -> dict[str, str]:
        """Parse the `env` input: `NAME=value` lines, and names of variables to copy from the job."""
        job_environment = filter_job_environment(self.environment)
        variables = {}
        for line_number, line in enumerate(map(str.strip, self.get_text("env").splitlines()), 1):
            if line.startswith("#"):
                continue
            assignment = _ASSIGNMENT.fullmatch(line)
            for name in [assignment[1]] if assignment else line.replace(",", " ").split():
                _validate_variable_name(name, line_number)
                if assignment:
                    variables[name] = _strip_quotes(assignment[2])
                elif name in job_environment:
                    variables[name] = job_environment[name]
        return variables


def filter_job_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without Action inputs, tokens, the judge's key and command file paths."""
    job_environment = build_agent_environment(environment)
    return {
        name: value
        for name, value in job_environment.items()
        if not name.startswith((INPUT_PREFIX, "INPUT_"))
    }


def expand_globs(patterns: list[str]) -> list[str]:
    """Expand `patterns`, keeping those without a match for mast-ci to report.

    Call this after `setup`, which may create the files.
    """
    paths = []
    for pattern in patterns:
        matches = [] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        paths += matches or [pattern]
    return [f"./{path}" if path.startswith("-") else path for path in paths]


def _validate_variable_name(name: str, line_number: int) -> None:
    if not _VARIABLE_NAME.fullmatch(name):
        # The line may be part of a secret, so the message omits it.
        hint = "Set a multi-line value in the step's own `env:`, and give only its name here."
        raise MastError(f"Line {line_number} of the input `env` is neither NAME nor NAME=value", hint)
    if name in WITHHELD_VARIABLES:
        hint = "Pass the judge's key as `api-key`. Use another name for a token that the agent needs."
        raise MastError(f"The input `env` names {name}, which is withheld from the agent", hint)


def _strip_quotes(value: str) -> str:
    return value[1:-1] if re.fullmatch(r"""'[^']*'|"[^"]*\"""", value) else value


def _is_existing_path(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:
        return False


def _split_arguments(name: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise MastError(
            f"The input `{name}` cannot be split into arguments: {error}", "Check its quotes."
        ) from error
