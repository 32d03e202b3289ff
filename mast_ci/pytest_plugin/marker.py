"""The `mast` marker, which defines a scenario, and the `mast` fixture, which records its trace."""

import ast
import inspect
import re
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
from pydantic import ValidationError
from pydantic_core import to_json

from mast_ci.config.loader import CONFIG_NAMES, load_settings
from mast_ci.config.settings import MAX_TRIALS, Scenario
from mast_ci.config.suite import Suite
from mast_ci.config.tools import get_intercepted_patterns
from mast_ci.errors import MastError, suggest_name
from mast_ci.files import compute_fingerprint
from mast_ci.parsing.validation import describe_validation_error
from mast_ci.pytest_plugin import MARKER_NAME

_MARKER_KEYS = ("id", "input", "description", "tags", "must_pass", "weight", "contract", "rubric", "trials")
_SUITE_KEY = pytest.StashKey[Suite]()
_MAX_ID_LENGTH = 180


@dataclass(frozen=True)
class TrialFixture:
    scenario: str
    number: int
    input: str
    """The marker's `input`."""
    trace_file: Path
    """The value of $MAST_TRACE, for an agent that writes its own trace."""
    replaced_trace_files: list[Path] = field(default_factory=list, repr=False)
    """The traces that later calls to `record` replaced."""

    def record(self, trace: object) -> None:
        """Store `trace`, in any supported format: a framework's messages, JSON text, or a file path."""
        if isinstance(trace, Path):
            trace = trace.read_bytes()
        elif isinstance(trace, str):
            trace = trace.encode(errors="replace")
        if self.trace_file.exists():
            self.replaced_trace_files.append(
                self.trace_file.rename(f"{self.trace_file}-{len(self.replaced_trace_files)}")
            )
        self.trace_file.write_bytes(
            trace if isinstance(trace, bytes) else to_json(trace, bytes_mode="base64")
        )


TRIAL_KEY = pytest.StashKey[TrialFixture]()


def get_suite(config: pytest.Config) -> Suite:
    if _SUITE_KEY not in config.stash:
        default_files = (file for name in CONFIG_NAMES if (file := config.rootpath / name).exists())
        config_path = config.getoption("mast_config")
        config.stash[_SUITE_KEY] = load_settings(
            Path(config_path) if config_path else next(default_files, None)
        )
    return config.stash[_SUITE_KEY]


def reject_stubs(config: pytest.Config) -> None:
    """Raise MastError if the suite stubs or denies a tool, which requires the proxy."""
    suite = get_suite(config)
    if names := get_intercepted_patterns(suite.config.tools):
        cause = f"tools.{names[0]} is stubbed or denied, which needs the proxy and is unsupported in pytest"
        remedy = "Mock that tool in the test, and pass --mast-config a file without stubs or denials."
        raise suite.document.create_error(["tools", names[0]], cause, remedy)


def parametrize_trials(metafunc: pytest.Metafunc) -> None:
    """Generate one test per trial. An invalid marker or mast.yml fails the collection."""
    try:
        reject_stubs(metafunc.config)
        build_scenario(metafunc.definition)
        overrides = (
            metafunc.config.getoption("mast_trials"),
            _get_marker_arguments(metafunc.definition).get("trials"),
        )
        trials = next(
            (count for count in overrides if count is not None), get_suite(metafunc.config).config.trials
        )
        if not isinstance(trials, int) or not 1 <= trials <= MAX_TRIALS:
            raise MastError(f"trials={trials!r} is invalid", f"Use an integer from 1 to {MAX_TRIALS}.")
    except MastError as error:
        message = f"{metafunc.definition.nodeid}: {error}"
    else:
        if MARKER_NAME not in metafunc.fixturenames:
            metafunc.fixturenames.append(MARKER_NAME)
        metafunc.parametrize(
            MARKER_NAME, range(1, trials + 1), indirect=True, ids=lambda number: f"trial{number}"
        )
        return
    pytest.fail(message, pytrace=False)


def get_trial_number(item: pytest.Item) -> int:
    callspec = getattr(item, "callspec", None)
    return int(callspec.params.get(MARKER_NAME, 1)) if callspec else 1


def build_scenario(item: pytest.Item) -> Scenario:
    arguments = {key: value for key, value in _get_marker_arguments(item).items() if key != "trials"}
    if "rubric" in arguments:
        arguments["expect"] = {"rubric": arguments.pop("rubric")}
    scenario_id = str(
        arguments.get("id") or item.nodeid.removesuffix(_format_parameter_suffix(item, with_trial=True))
    )
    scenario_id += _format_parameter_suffix(item, with_trial=False)
    if len(scenario_id) > _MAX_ID_LENGTH:
        scenario_id = f"{scenario_id[:_MAX_ID_LENGTH]}-{compute_fingerprint(scenario_id)[:10]}"
    try:
        scenario = Scenario.model_validate(arguments | {"id": scenario_id})
    except ValidationError as error:
        detail = error.errors()[0]
        raise MastError(*describe_validation_error(detail, detail["loc"])) from error
    config = get_suite(item.config).config
    return scenario.model_copy(
        update={"contract": scenario.contract.merge_defaults(config.contract), "tools": config.tools}
    )


def get_normalized_body(item: pytest.Item) -> str:
    """Return the test's body without formatting, so that its assertions can be fingerprinted."""
    try:
        module = ast.parse(textwrap.dedent(inspect.getsource(item.function)))  # type: ignore[attr-defined]
    except AttributeError, OSError, TypeError, SyntaxError:
        return ""
    return "\n".join(map(ast.unparse, getattr(module.body[0], "body", [])))


def _get_marker_arguments(item: pytest.Item) -> dict[str, Any]:
    """Merge the arguments of all `mast` markers on `item`. For each key, the closest marker wins."""
    arguments: dict[str, Any] = {}
    for marker in item.iter_markers(MARKER_NAME):
        arguments = dict(zip(("id",), marker.args, strict=False)) | dict(marker.kwargs) | arguments
    if unknown := [key for key in arguments if key not in _MARKER_KEYS]:
        raise MastError(
            f"the marker has the unknown key '{unknown[0]}'", suggest_name(unknown[0], _MARKER_KEYS)
        )
    return arguments


def _format_parameter_suffix(item: pytest.Item, *, with_trial: bool) -> str:
    text = getattr(getattr(item, "callspec", None), "id", "")
    if not with_trial:
        token = f"trial{get_trial_number(item)}"
        text = re.sub(rf"^{token}(-|$)|-{token}(?=-|$)", "", text, count=1)
    return f"[{text}]" if text else ""


@contextmanager
def start_trial(request: pytest.FixtureRequest) -> Iterator[TrialFixture]:
    # `parametrize_trials` does not validate `unittest.TestCase` methods.
    reject_stubs(request.config)
    scenario = build_scenario(request.node)
    with (
        tempfile.TemporaryDirectory(prefix="mast-") as temporary_directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        trial = TrialFixture(
            scenario.id, get_trial_number(request.node), scenario.input, Path(temporary_directory, "trace")
        )
        patch.setenv("MAST_SCENARIO", trial.scenario)
        patch.setenv("MAST_TRIAL", str(trial.number))
        patch.setenv("MAST_TRACE", str(trial.trace_file))
        request.node.stash[TRIAL_KEY] = trial
        yield trial
