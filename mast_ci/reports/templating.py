"""Renders `report_templates/`, or a user's files of the same names, in Jinja's sandbox."""

import base64
import hashlib
import os
import traceback
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import (
    ChoiceLoader,
    FileSystemLoader,
    PrefixLoader,
    StrictUndefined,
    TemplateNotFound,
    TemplateSyntaxError,
)
from jinja2.runtime import BlockReference, Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup
from pydantic import BaseModel

from mast_ci.errors import MastError, suggest_name
from mast_ci.files import get_resource_directory
from mast_ci.reports import formatting, markdown
from mast_ci.reports.sanitize import strip_unprintable
from mast_ci.wording import format_count, format_whole_percent, join_truncated

_TEMPLATE_ERROR_HINT = "Fix the template, or remove it to use the built-in one."


class _TemplateSandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # `BaseModel` has methods that read files and unpickle data.
        if isinstance(obj, BaseModel) and hasattr(BaseModel, attr):
            return False
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = super().call(context, callee, *args, **kwargs)
        # The output of a macro or `super()` consists of values that are already escaped.
        is_escaped = isinstance(callee, Macro | BlockReference) and not self.autoescape
        return markdown.EscapedMarkdown(result) if is_escaped else result


def render_template(
    name: str, variables: Mapping[str, object], template_directory: Path | None = None
) -> str:
    """Render the template `name`, preferring a file in `template_directory` to the built-in one.

    Values are escaped for HTML if `name` ends in `.html.j2`, and for Markdown otherwise.
    """
    if template_directory:
        template_directory = Path(os.path.normpath(template_directory))
        _validate_template_directory(template_directory)
    try:
        return (
            _get_environment(template_directory, name.endswith(".html.j2"))
            .get_template(name)
            .render(variables)
        )
    except TemplateSyntaxError as error:
        raise MastError(
            str(error.message), _TEMPLATE_ERROR_HINT, file=error.filename, line=error.lineno
        ) from error
    except Exception as error:
        if template_directory is None:
            raise
        raise _convert_template_error(error, template_directory, name) from error


def _validate_template_directory(template_directory: Path) -> None:
    """Raise `MastError` unless `template_directory` overrides a template, so that a misnamed file is not
    ignored.
    """
    if not template_directory.is_dir():
        raise MastError("--templates is not a directory", "Check the path.", file=template_directory)
    builtin_names = sorted(file.name for file in get_resource_directory("report_templates").iterdir())
    if not any((template_directory / name).is_file() for name in builtin_names):
        first_name = min((file.name for file in template_directory.glob("[!.]*")), default="")
        raise MastError(
            "--templates contains no file named like a built-in template",
            suggest_name(first_name, builtin_names),
            file=template_directory,
        )


def _convert_template_error(error: Exception, template_directory: Path, name: str) -> MastError:
    """Convert `error` to a `MastError` at the template's file and line, which Jinja puts in the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    directory_frames = [frame for frame in frames if Path(frame.filename).is_relative_to(template_directory)]
    template_frames = [frame for frame in directory_frames if not frame.filename.endswith(".py")]
    file, line = (
        (template_frames[-1].filename, template_frames[-1].lineno)
        if template_frames
        else (str(template_directory / name), None)
    )
    if isinstance(error, UnicodeDecodeError):
        return MastError("is not UTF-8 text, or includes a file that is not", "Save it as UTF-8.", file=file)
    cause = f"there is no template '{error.name}'" if isinstance(error, TemplateNotFound) else str(error)
    return MastError(cause or type(error).__name__, _TEMPLATE_ERROR_HINT, file=file, line=line)


@cache
def _get_environment(template_directory: Path | None, is_html: bool) -> _TemplateSandbox:
    builtin_loader = FileSystemLoader(get_resource_directory("report_templates"))
    user_loaders = [FileSystemLoader(template_directory, encoding="utf-8-sig")] if template_directory else []
    loader = ChoiceLoader([*user_loaders, builtin_loader, PrefixLoader({"builtin": builtin_loader})])
    environment = _TemplateSandbox(
        loader=loader,
        autoescape=is_html,
        finalize=_finalize_html_value if is_html else markdown.escape_text,
        undefined=StrictUndefined,
        optimized=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count_of": format_count,
        "movement": formatting.describe_pass_rate_change,
        "percent": format_whole_percent,
        "rate": formatting.format_rate,
        "some": join_truncated,
        "subject": formatting.format_subject,
        "trials": formatting.format_trials,
    }
    if is_html:
        environment.filters["inline"] = lambda name: Markup(loader.get_source(environment, name)[0])
        environment.filters |= {"digest": _compute_csp_hash, "prose": _render_code_spans}
    else:
        environment.filters |= {
            "code": markdown.format_code,
            "code_tag": markdown.format_code_tag,
            "command": markdown.format_command,
            "fenced": markdown.format_code_block,
            "link": markdown.format_link,
            "quote": markdown.format_quote,
            "safe": markdown.EscapedMarkdown,
        }
    return environment


def _compute_csp_hash(script: str) -> str:
    """Return the hash that allows the inline `script` in a Content Security Policy."""
    return "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _finalize_html_value(value: object) -> object:
    return value if isinstance(value, Markup) else strip_unprintable("" if value is None else str(value))


def _render_code_spans(value: str | None) -> Markup:
    parts = markdown.CODE_SPAN_PATTERN.split(strip_unprintable(value or ""))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in enumerate(parts)
    )
