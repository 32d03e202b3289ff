"""Deletes the previous job's reports after a usage error, which click raises before the command starts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from mast_ci.cli.job_setup import claim_output_directory
from mast_ci.cli.options import DEFAULT_OUTPUT_DIRECTORY, PATH, GateFlags
from mast_ci.errors import MastError


@click.command(
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True}, add_help_option=False
)
@click.option("--out", type=PATH, default=DEFAULT_OUTPUT_DIRECTORY)
@click.option("--baseline", "baselines", type=PATH, multiple=True)
@click.pass_context
def _claim_directory(context: click.Context, out: Path, baselines: tuple[Path, ...]) -> None:
    flags = GateFlags(out, None, baselines, None, None)
    with claim_output_directory(flags, map(Path, context.args)):
        pass


def delete_stale_reports(arguments: Sequence[str]) -> None:
    """Delete the reports in the `--out` of `arguments`, unless it is a baseline or another job uses it."""
    with suppress(click.UsageError, MastError, OSError):
        _claim_directory.invoke(_claim_directory.make_context(None, list(arguments)))
