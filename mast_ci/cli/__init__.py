"""The command-line entry point. It loads one module per command and converts exceptions to exit codes."""

import atexit
import gc
import os
import sys
import traceback
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

import click

from mast_ci import __version__
from mast_ci.cli.streams import ignore_closed_pipes
from mast_ci.errors import MastError
lazy from mast_ci.cli.stale_reports import delete_stale_reports
lazy from mast_ci.reports.sanitize import sanitize_log_text
lazy from mast_ci.results.decision import ERROR_EXIT_CODE, get_exit_code
lazy from mast_ci.traces.redaction.redactor import Redactor

COMMANDS = {
    "init": "Write a working mast.yml, scenario, policy and workflow.",
    "run": "Run the scenarios, judge them, and apply the policy.",
    "blame": "Find the change that broke a scenario.",
    "coverage": "Report the tools and instructions that the suite does not test.",
    "judge": "Judge trace files or directories, and apply the policy.",
    "gate": "Apply a policy and a baseline to stored results.",
    "merge": "Join the results of shards, then gate them.",
    "baseline": "Fetch the default branch's stored results from GitHub.",
    "publish": "Post or update the pull request's comment.",
    "spec": "Review agent definitions before deploy.",
    "show": "Print the parsed steps of a trace.",
    "explain": "Say what a failure mode is and how to fix it.",
    "calibrate": "Measure the judge against labels.",
    "insights": "Find fatal modes, compare systems, and rank a backlog.",
}
"""The summary of each command, defined here so that `--help` imports no command module."""
_GATING_COMMANDS = ("run", "blame", "judge", "gate", "merge", "spec")


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"mast_ci.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        # Traces and records have no reference cycles, so frequent garbage collection only costs time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        ignore_closed_pipes()
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        arguments = list(ctx.args)
        try:
            return super().invoke(ctx)
        except click.UsageError:
            if ctx.invoked_subcommand in _GATING_COMMANDS:
                delete_stale_reports(arguments)
            raise
        except click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError:
            raise
        except KeyboardInterrupt:
            _exit_with_error("interrupted before there was a verdict.", get_exit_code("undecided"))
        except MastError as error:
            _exit_with_error("\nerror: ".join(map(str, error.errors)), ERROR_EXIT_CODE)
        except OSError as error:
            _exit_with_error(str(error), ERROR_EXIT_CODE)
        except Exception:
            # Python's own exit code for this, 1, would blame the agent.
            _exit_with_error(
                f"this is a bug in mast-ci. Please report it:\n{traceback.format_exc()}", ERROR_EXIT_CODE
            )


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    click.echo(f"error: {sanitize_log_text(Redactor(os.environ).redact_text(message))}", err=True)
    sys.exit(exit_code)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mast-ci")
@click.pass_context
def main(context: click.Context) -> None:
    """A CI gate for AI agents.

    Exit codes: 0 pass, 1 fail, 2 bad usage or configuration, 3 undecided.
    """
    if os.environ.get("NO_COLOR"):
        context.color = False
