"""Renders the pull-request comment, which is also the job summary."""

import re
from pathlib import Path
from urllib.parse import quote

from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint
from mast_ci.reports.markdown import MARKER_PREFIX
from mast_ci.reports.report import Report, get_template_variables
from mast_ci.reports.templating import render_template

MAX_COMMENT_BYTES = 65_536 - 1_000
"""GitHub's limit, minus a margin for the footer that `publish` adds."""

_TEMPLATE_NAME = "comment.md.j2"
_LIST_LIMITS = (25, 12, 6, 3, 1)
_BLANK_LINES_PATTERN = re.compile(r"\n{3,}")
_TRUNCATION_NOTICE = "\n\n**The rest was cut to fit the size limit.** All of it is in `report.html`."


def build_comment_marker(gate_name: str | None) -> str:
    """Return the HTML comment that identifies the pull-request comment of the gate `gate_name`."""
    if not gate_name:
        return f"{MARKER_PREFIX} -->"
    key = quote(gate_name, safe="/", errors="backslashreplace").replace("--", "-%2D")
    return f"{MARKER_PREFIX}: {key if len(key) <= 200 else compute_fingerprint(gate_name)} -->"


def render_comment(report: Report, template_directory: Path | None = None, run_url: str | None = None) -> str:
    variables = get_template_variables(report, run_url)
    return render_within_size_limit(_TEMPLATE_NAME, variables, report.results.name, template_directory)


def render_within_size_limit(
    template_name: str, variables: dict[str, object], gate_name: str | None, template_directory: Path | None
) -> str:
    """Render a comment with decreasing values of the variable `limit` until it fits `MAX_COMMENT_BYTES`.

    The output of a template that ignores `limit` is truncated at a line break.
    """
    suffix = f"\n\n{build_comment_marker(gate_name)}"
    max_body_bytes = MAX_COMMENT_BYTES - len(suffix)
    for limit in _LIST_LIMITS:
        text = render_template(template_name, variables | {"limit": limit}, template_directory)
        body = _BLANK_LINES_PATTERN.sub("\n\n", text).strip().encode(errors="replace")
        if template_directory and not body:
            raise MastError(
                "the template renders an empty comment",
                "Add content to it, or remove it to use the built-in template.",
                file=template_directory / template_name,
            )
        if len(body) <= max_body_bytes:
            return body.decode() + suffix
    complete_lines = body[: max_body_bytes - len(_TRUNCATION_NOTICE)].rpartition(b"\n")[0]
    return complete_lines.decode() + _TRUNCATION_NOTICE + suffix
