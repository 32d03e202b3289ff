"""Checks the docs against the code."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest
import yaml
from markdown_it import MarkdownIt

from mast_ci.cli import main
from mast_ci.config.loader import load_settings
from mast_ci.config.policy import Policy
from mast_ci.config.policy_file import load_policy
from mast_ci.config.settings import Config, Scenario
from mast_ci.parsing.validation import validate_model
from mast_ci.parsing.yaml_document import read_yaml
from mast_ci.results.decision import CheckResult, Decision
from mast_ci.results.findings import Finding
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from tests.support.command import ROOT, build_clean_environment

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def get_code_blocks(page, language):
    return [token.content for token in parse_page(page) if token.type == "fence" and token.info == language]


def get_anchors(page):
    parsed = parse_page(page)
    titles = (parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open")
    named = re.findall(r'<a (?:id|name)="([^"]+)"', page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles} | set(named)


def get_links(page):
    inline = (child for token in parse_page(page) for child in token.children or ())
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
    return [*filter(None, targets), *re.findall(r'<img src="([^"]+)"', page.read_text(encoding="utf-8"))]


@for_each_page
def test_links_resolve(page):
    for link in get_links(page):
        path, _, anchor = link.partition("#")
        if not path.startswith("https://"):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in get_anchors(target)), link


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in get_links(PAGES[0])}
    assert [page.name for page in PAGES[3:] if f"docs/{page.name}" not in linked] == []


@for_each_page
def test_commands_use_flags_that_exist(page):
    text = "\n".join(get_code_blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?:^|[ /])mast-ci ([a-z]+ .*)", text, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        command = main.get_command(click.Context(main), name)
        known = {flag for option in command.params for flag in option.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


@for_each_page
def test_yaml_examples_load(page, tmp_path):
    """Workflows and agent definitions have tests of their own."""
    file = tmp_path / "example.yml"
    for text in get_code_blocks(page, "yaml"):
        file.write_text(text, encoding="utf-8")
        data = yaml.safe_load(text)
        if isinstance(data, list) and "id" in data[0] and "uses" not in data[0]:
            document = read_yaml(file)
            assert all(validate_model(Scenario, document, entry) for entry in document.data)
        elif isinstance(data, dict) and data.keys() & Policy.model_fields.keys() - Config.model_fields.keys():
            assert load_policy(file.name, tmp_path)
        elif isinstance(data, dict) and data.keys() & Config.model_fields.keys() - {"version", "spec"}:
            suite = load_settings(file)
            entries = [entry for entry in suite.config.scenarios if not isinstance(entry, str)]
            assert all(validate_model(Scenario, suite.document, entry) for entry in entries)


@pytest.mark.parametrize("script", ["write_reference.py", "write_schemas.py"])
def test_generated_files_are_current(tmp_path, script):
    generated = (
        "docs/reference.md",
        *(f"mast_ci/schemas/{file.name}" for file in ROOT.glob("mast_ci/schemas/*")),
    )
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for directory in ("docs", "mast_ci/schemas"):
        (tmp_path / directory).mkdir(parents=True)
    subprocess.run([sys.executable, tmp_path / "scripts" / script], check=True)
    entries = [name for name in generated if (tmp_path / name).exists()]
    assert entries
    stale = [name for name in entries if (tmp_path / name).read_bytes() != (ROOT / name).read_bytes()]
    assert stale == [], f"run scripts/{script}"


def test_the_pytest_example_runs(tmp_path):
    agent = """
def run_agent(task):
    call = {"id": "1", "type": "function", "function": {"name": "issue_refund", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    return [{"role": "assistant", "tool_calls": [call]}, result, {"role": "assistant", "content": "issued"}]
"""
    (example,) = get_code_blocks(ROOT / "docs/scenarios.md", "python")
    (tmp_path / "test_example.py").write_text(example + agent)
    command = [sys.executable, "-m", "pytest"]
    process = subprocess.run(
        command, cwd=tmp_path, env=build_clean_environment(), capture_output=True, text=True
    )
    assert process.returncode == 0 and "All 3 runs passed" in process.stdout, process.stdout


def test_results_page_matches_the_stored_records():
    page = ROOT / "docs/results.md"
    results_example, finding_example = get_code_blocks(page, "json")
    assert len(Results.model_validate_json(results_example).runs) == 2
    assert json.loads(finding_example).keys() <= Finding.model_fields.keys()
    tables = re.findall(r"(?m)^\| Field.*\n((?:\|.*\n)+)", page.read_text(encoding="utf-8"))
    for table, record_class in zip(tables, (Results, Run, Decision, CheckResult), strict=True):
        first_column = "".join(row.split("|")[1] for row in table.splitlines())
        assert set(re.findall(r"`(\w+)`", first_column)) <= record_class.model_fields.keys()
