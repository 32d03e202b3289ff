import json
import re
from html import unescape
from pathlib import Path

import jsonschema
import xmlschema
import yaml
from markdown_it import MarkdownIt

from tests.support import specs
from tests.support.specs import invoke_cli, run_review, write_files

INVALID_EDITS = ("max_steps: 40\n", ""), ("[coder, user]", "[coder, usr]"), ("on_unclear", "# on_unclear")
INJECTION_PAYLOAD = 'x"]; click n0 "https://evil.example" %% ``` <img src=x> @octocat\n::error::no'


def build_injection_system():
    agents = [{"name": INJECTION_PAYLOAD, "hands_off_to": ["end", f"{INJECTION_PAYLOAD}!"]}, {"name": "end"}]
    return {"my team, 1.yml": yaml.safe_dump({"version": 1, "agents": agents})}


def test_terminal_prints_location_quote_and_fix():
    assert run_review(specs.NATIVE, INVALID_EDITS[0]).output.startswith(
        "team.yml:25: error: The loop of `coder` and `reviewer` has no bound: they hand off in a cycle, and "
        "there is no `max_steps`. [unbounded-loop, FM-1.5]\n"
        "  25 | hands_off_to: [coder]\n"
        "  fix: Add `max_steps: 40` at the top level, and enforce it in the harness.\n"
    )


def test_sarif_omits_only_waived_findings():
    write_files({"policy.yml": "spec: {waivers: [{rule: unbounded-loop, reason: Capped}]}"})
    output = run_review(specs.NATIVE, *INVALID_EDITS, flags=("--policy", "policy.yml"))
    (run,) = json.loads(output.read_report("spec.sarif"))["runs"]
    assert [(entry["ruleId"], entry["level"]) for entry in run["results"]] == output.rule_severities
    assert [finding["rule"] for finding in output.results["set_aside"]] == ["unbounded-loop"]
    for result in run["results"]:
        location = result["locations"][0]["physicalLocation"]
        lines = Path(location["artifactLocation"]["uri"]).read_text().splitlines()
        assert lines[location["region"]["startLine"] - 1].strip() == location["region"]["snippet"]["text"]


def test_sarif_fingerprints_survive_a_line_shift_and_leave_githubs_key_unset():
    def get_results(*edits):
        output = run_review(specs.NATIVE, *INVALID_EDITS, *edits)
        return json.loads(output.read_report("spec.sarif"))["runs"][0]["results"]

    original, shifted = get_results(), get_results(("version: 1\n", "version: 1\n\n"))
    assert original[0]["locations"] != shifted[0]["locations"]
    fingerprints = [result["partialFingerprints"] for result in original]
    assert fingerprints == [result["partialFingerprints"] for result in shifted]
    # GitHub's upload-sarif computes `primaryLocationLineHash`, and warns about a value that differs.
    assert {key for fingerprint in fingerprints for key in fingerprint} == {"mastCi/v1"}


def test_sarif_message_escapes_placeholders_and_links():
    output = run_review(specs.NATIVE, ("[coder, user]", "[coder, '{0} [a](1)']"))
    (result,) = json.loads(output.read_report("spec.sarif"))["runs"][0]["results"]
    assert result["message"]["text"].startswith("`{{0}} [a] (1)`")


def test_sarif_and_junit_match_schemas(shared):
    write_files(build_injection_system())
    output = invoke_cli("spec", ".", shared / "specs", "--model", "with-no-key")
    schema = json.loads((shared / "schemas/sarif-schema-2.1.0.json").read_text())
    jsonschema.Draft4Validator(schema).validate(json.loads(output.read_report("spec.sarif")))
    xmlschema.XMLSchema(shared / "schemas/junit-10.xsd").validate(output.read_report("junit.xml"))
    assert "my%20team%2C%201.yml" in output.read_report("spec.sarif")


def test_junit_fails_only_blocking_checks():
    assert run_review(specs.NATIVE, *INVALID_EDITS).read_report("junit.xml").count("<failure") == 2
    assert "<failure" not in run_review(
        specs.NATIVE, *INVALID_EDITS, flags=("--policy", "advisory")
    ).read_report("junit.xml")


def test_comment_contains_fix_checklist_and_diagram():
    comment = run_review(specs.NATIVE, *INVALID_EDITS).read_report("comment.md")
    assert comment.startswith("### ❌ mast-ci `spec`: failed")
    assert "**Fix:** Write `user`" in comment
    assert "| ❌ | Done is concrete, and every loop is bounded | 1 error |" in comment
    assert all(line in comment for line in ("n1 --> n2", "n2 -. verifies .-> n1", "n0 -. missing .-x n3"))
    assert comment.endswith("<!-- mast-ci: spec -->\n")


def test_checklist_marks_unassessed_topics():
    assert "| ➖ | Work is verified by another, with evidence | Not assessed |" in run_review(
        specs.PROMPT
    ).read_report("comment.md")


def test_page_opens_with_the_first_fix_and_names_each_systems_file():
    page = run_review(specs.NATIVE, INVALID_EDITS[0]).read_report("report.html")
    assert "<b>To do:</b> Start with <code>team.yml</code>, line 25. Add <code>max_steps: 40</code>" in page
    assert " · team.yml</span></summary>" in page


def test_agent_names_are_escaped_in_all_reports(tmp_path):
    write_files(build_injection_system())
    summary = tmp_path / "summary"
    output = invoke_cli("spec", ".", GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=summary)
    commands = [line for line in output.output.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == len(output.findings)
    assert commands[0].startswith("::error file=my team%2C 1.yml,line=")
    tokens = MarkdownIt().enable("table").parse(summary.read_text())
    (graph,) = (token.content for token in tokens if token.type == "fence")
    labels = re.findall(r'"([^"]*)"', graph)
    assert all(re.fullmatch(r"(?:[\w ]|#\d+;)+", label) for label in labels)
    assert unescape(labels[0].replace("#", "&#")).startswith(INJECTION_PAYLOAD[:30])
    assert (
        "<img"
        not in MarkdownIt().render(summary.read_text())
        + output.read_report("report.html").partition("<main>")[2]
    )


def test_comment_with_many_findings_fits_size_limit():
    agents = [{"name": f"agent{index}", "hands_off_to": "é" * 300 + str(index)} for index in range(300)]
    output = run_review({"team.yml": yaml.safe_dump({"version": 1, "agents": agents}, allow_unicode=True)})
    comment = output.read_report("comment.md")
    assert len(output.errors) == 300
    assert len(comment.encode()) < 65_536
    assert "292 more findings" in comment
