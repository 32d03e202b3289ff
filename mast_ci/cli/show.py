"""`mast-ci show`: print a parsed and redacted trace."""

import os
from pathlib import Path

import click

from mast_ci.config.secrets import create_project_redactor
from mast_ci.reports.trace_view import format_json_line, print_trace
from mast_ci.traces.reading import read_traces


@click.command("show")
@click.argument("trace_file", metavar="TRACE", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print mast-ci's own format, one line for each run.")
@click.option("--format", metavar="NAME", help="The file's format. By default it is detected.")
@click.option("--full", is_flag=True, help="Do not shorten long steps.")
def command(trace_file: Path, as_json: bool, format: str | None, full: bool) -> None:
    """Print the parsed steps of a trace, with secrets redacted.

    Findings refer to these step numbers.
    """
    redactor = create_project_redactor(Path(), os.environ)
    for trace in map(redactor.redact_trace, read_traces(trace_file, format)):
        if as_json:
            click.echo(format_json_line(trace))
        else:
            print_trace(trace, full=full)
