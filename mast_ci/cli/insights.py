"""The `insights` command."""

import gc
import re
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import click

from mast_ci.cli.options import PATH
from mast_ci.config.loader import CONFIG_NAMES, load_settings
from mast_ci.errors import MastError
from mast_ci.insights.analysis import compute_insights
from mast_ci.parsing.field_types import parse_date
from mast_ci.pipeline.insights import HistoryQuery, load_history, resolve_example_traces
from mast_ci.reports.insights.terminal import print_insights
from mast_ci.reports.insights.writer import INSIGHT_FILES, write_insights


def _parse_date_option(_context: click.Context, _option: click.Parameter, text: str | None) -> date | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,4})\s*(d|days?|w|weeks?)", text.strip().lower()):
        return datetime.now(UTC).date() - timedelta(int(match[1]) * (7 if match[2].startswith("w") else 1))
    try:
        return parse_date(text)
    except ValueError as error:
        raise click.BadParameter(f"{error} For a relative date, use a value such as 30d.") from error


@click.command("insights")
@click.argument("paths", metavar="RESULTS...", nargs=-1, required=True, type=PATH)
@click.option(
    "--out",
    type=PATH,
    default="mast-insights",
    show_default=True,
    metavar="DIR",
    help="The output directory.",
)
@click.option("--since", callback=_parse_date_option, metavar="DATE|30d", help="Only runs from this day on.")
@click.option("--until", callback=_parse_date_option, metavar="DATE|30d", help="Only runs up to this day.")
@click.option("--compare", is_flag=True, help="Compare each of RESULTS as a separate system.")
@click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    help="Take the policy and owners from this file instead of ./mast.yml.",
)
def command(
    paths: tuple[Path, ...],
    out: Path,
    since: date | None,
    until: date | None,
    compare: bool,
    config: Path | None,
) -> None:
    """Find fatal modes, compare systems, follow trends, and rank a backlog. It never blocks.

    RESULTS are results files, directories that contain them, and label files (JSON Lines or CSV).
    """
    if since and until and since > until:
        raise MastError(f"--since {since} is after --until {until}", "Swap them.")
    if overwritten_paths := {path.resolve() for path in paths} & {
        (out / name).resolve() for name in INSIGHT_FILES
    }:
        raise MastError(
            f"is an input that a report in --out={out} would overwrite",
            "Use a different --out.",
            file=min(overwritten_paths),
        )
    config = config or next((Path(name) for name in CONFIG_NAMES if Path(name).is_file()), None)
    suite = load_settings(config)
    variants = [] if compare else [variant.name for variant in suite.config.variants]
    query = HistoryQuery(
        paths, since, until, compare, variants, suite.load_policy(None).fatal if config else None
    )
    # The runs stay alive until the end and form no reference cycles, so collection only costs time.
    gc.disable()
    try:
        insights = compute_insights(load_history(query), suite.config.owners)
    finally:
        gc.enable()
    resolve_example_traces(insights)
    write_insights(insights, out, suite.get_template_directory())
    print_insights(insights, out)
