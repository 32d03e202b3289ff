import re
from html import unescape

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mast_ci.reports import markdown
from mast_ci.reports.sanitize import sanitize_log_text, strip_unprintable
from tests.reports.samples import HOSTILE_TEXT, ParsedHtml, render_markdown

FRAGMENTS = [*HOSTILE_TEXT.split(" "), *"`*_[]()<>&|\\!#@-+=~:\n ", "1. ", "    ", "word", "&amp;", "---"]
MARKDOWN_TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


def extract_text(html):
    return "".join(unescape(re.sub("<[^>]*>", "", html)).replace("`", "").split())


@pytest.mark.parametrize("escape", [markdown.escape_text, markdown.format_code])
@pytest.mark.parametrize(
    "context",
    ["{}", "Reason\n{}", "- {}", "| a |\n|---|\n| {} |", "<details><summary>{}</summary></details>"],
)
@given(value=MARKDOWN_TEXTS)
@example(value=HOSTILE_TEXT)
def test_escaped_value_is_literal_in_every_context(escape, context, value):
    html, plain = render_markdown(context.format(escape(value))), render_markdown(context.format("x"))
    page = ParsedHtml(html)
    assert set(page.tags) <= {*ParsedHtml(plain).tags, "code", "span", "wbr"}
    assert not re.search(r"@|#\d|GH-\d|://|www\.|:tada:", " ".join(page.prose))
    assert page.tags.count("td") == ParsedHtml(plain).tags.count("td")
    if len(value) < markdown.MAX_CODE_LENGTH:
        assert "".join(strip_unprintable(value).replace("`", "").split()) in extract_text(html)


@given(value=MARKDOWN_TEXTS)
@example(value=HOSTILE_TEXT)
def test_quotes_and_commands_cannot_escape_code_block(value):
    for format_block, tags in [
        (markdown.format_quote, ["blockquote", "p", "code"]),
        (markdown.format_command, ["pre", "code"]),
    ]:
        text = format_block(value)
        page = ParsedHtml(render_markdown(f"{text}\n\nafter"))
        assert page.tags == [*tags, "p"]
        assert "".join(page.prose).strip() == "after"
        assert not re.search(r"(?m)^/|<!-- mast-ci", text)


def test_builtin_message_needs_no_escaping():
    message = "FM-3.3 (Incorrect verification) shows in 3 of 15 runs, 20%: `card-closed` and max_failed."
    assert markdown.escape_text(message) == message


def test_only_http_url_becomes_link():
    assert (
        markdown.format_link("run", "https://example.invalid/runs/1")
        == "[run](https://example.invalid/runs/1)"
    )
    assert markdown.format_link("run", "javascript:alert(1)") == "run"
    assert markdown.format_link("run", "https://example.invalid/) @team") == "run"


@given(value=MARKDOWN_TEXTS | st.text())
@example(value=HOSTILE_TEXT)
def test_sanitize_log_text_removes_workflow_commands(value):
    safe = sanitize_log_text(value)
    assert "##[" not in safe
    assert not any(line.lstrip().startswith("::") for line in safe.split("\n"))
