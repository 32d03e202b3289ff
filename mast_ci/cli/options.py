"""The options that the gating commands share."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from mast_ci.config.agent import parse_job_count
from mast_ci.pipeline.shards import ShardSelector

PATH = click.Path(path_type=Path)
DEFAULT_OUTPUT_DIRECTORY = "mast-results"
MAX_SHARDS = 1000


@dataclass(frozen=True)
class GateFlags:
    out: Path
    policy: str | None
    baselines: tuple[Path, ...]
    name: str | None
    templates: Path | None


_BASELINE_OPTION = click.option(
    "--baseline",
    "baselines",
    type=PATH,
    multiple=True,
    metavar="RESULTS",
    help="Results to compare with. Repeat it to combine several.",
)
_GATE_OPTIONS = (
    click.option(
        "--out",
        type=PATH,
        default=DEFAULT_OUTPUT_DIRECTORY,
        show_default=True,
        metavar="DIR",
        help="Where results go.",
    ),
    click.option("--policy", metavar="FILE|PRESET", help="A policy file, or default, strict or advisory."),
    _BASELINE_OPTION,
    click.option(
        "--name", metavar="NAME", help="Names this gate, so that it has its own comment and baseline."
    ),
    click.option(
        "--templates",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        metavar="DIR",
        help="Templates that replace the built-in ones of the same name.",
    ),
)


def add_gate_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the gate options to `command`, which receives them as the keyword argument `gate_flags`."""
    return _add_options(command, _GATE_OPTIONS)


def add_review_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the gate options except --baseline, which does not apply to a review of definitions."""
    return _add_options(command, [option for option in _GATE_OPTIONS if option is not _BASELINE_OPTION])


def _add_options(command: Callable[..., None], options: Sequence[Callable[..., Any]]) -> Callable[..., None]:
    @functools.wraps(command)
    def call_with_gate_flags(**arguments: Any) -> None:
        arguments.setdefault("baselines", ())
        flags = GateFlags(**{field.name: arguments.pop(field.name) for field in fields(GateFlags)})
        command(gate_flags=flags, **arguments)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), call_with_gate_flags)


def _parse_shard(_context: click.Context, _option: click.Parameter, text: str | None) -> ShardSelector | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise click.BadParameter(f"write I/N with I from 1 to N, such as 2/4. N is at most {MAX_SHARDS}.")
    return ShardSelector(int(match[1]), int(match[2]))


shard_option = click.option(
    "--shard", callback=_parse_shard, metavar="I/N", help="Run part I of N. Join the parts with `merge`."
)
jobs_option = click.option(
    "--jobs", type=parse_job_count, metavar="N", help="The number of trials to run concurrently, or `auto`."
)
scenario_option = click.option(
    "--scenario",
    "scenarios",
    multiple=True,
    metavar="ID",
    help="Only this scenario. Repeatable; may be a glob.",
)
