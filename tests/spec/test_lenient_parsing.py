"""Tests of lenient parsing, and of reviews that continue after an unreadable file."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mast_ci.spec.readers.markdown import split_front_matter
from mast_ci.spec.source import SourceFile
from tests.support import specs
from tests.support.specs import invoke_cli, run_review, write_files

EXAMPLE = '<example>\nContext: A bug\nuser: "Fix it"\nname: Ada\nassistant: "I will."\n</example>'
INVALID_AGENT = {"agents/broken.md": "---\nname: broken\ntools: [Read\n---\nHelp."}


@pytest.mark.parametrize(
    "lines",
    [
        f"description: Use it for bugs. Examples:\\n\\n{EXAMPLE}\n{EXAMPLE}",
        'description: Use it when: a test fails\nuser: "One"\nuser: "Two"',
        'description: "Say "done" at the end"',
        "description: Plans: all of them\n\n  and more: of them",
        "description: [Beta] finds bugs\nargument-hint: [file] [line]",
        "color: @red\ndescription: `fixer` fixes\nmodel: *",
        "description:Fixes bugs\n# A comment",
    ],
)
def test_invalid_yaml_front_matter_preserves_name_tools_and_lines(lines):
    result = run_review({"agents/a.md": f"---\nname: fixer\n{lines}\ntools: Raed, Write\n---\nFix bugs."})
    assert (result.results["agents"], result.rule_severities) == (
        ["fixer"],
        [("unknown-tool", "warning")],
    )
    assert result.findings[0]["quote"] == "tools: Raed, Write"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("ab :\n\"'[]{}#*&-|>\\\t", max_size=40))
def test_arbitrary_description_preserves_following_keys(tmp_path_factory, description):
    text = f"---\nname: a\ndescription: x: {description.replace('---', '')}\ntools: Read\n---\nHelp."
    header, body = split_front_matter(SourceFile(tmp_path_factory.getbasetemp() / "a.md", text))
    assert (header["name"].text, header["tools"].text, body.value.strip()) == ("a", "Read", "Help.")
    assert text.split("\n")[header["tools"].location.line - 1] == "tools: Read"


@pytest.mark.parametrize(
    "tools", ["*", "['web/fetch', 'search/codebase', 'web-search']", "[fetch, codebase]"]
)
def test_copilot_tool_aliases_are_accepted(tools):
    text = f"---\ndescription: Looks things up\ntools: {tools}\n---\nUse the fetch_webpage tool."
    assert run_review({"a.agent.md": text}).rule_severities == []


def test_copilot_file_type_is_detected_by_suffix():
    header = "---\nname: Style\ndescription: How we write\n---\nBe brief."
    files = {"plain.agent.md": "Review the change.", "old.chatmode.md": "---\ndescription: Plans\n---\nPlan."}
    result = run_review(files | {"style.instructions.md": header})
    assert (sorted(result.results["agents"]), result.rule_severities) == (["old", "plain"], [])


@pytest.mark.parametrize("name", ["AGENTS.md", "CLAUDE.md", "SKILL.md"])
def test_repository_document_is_reviewed_only_when_passed_explicitly(name):
    write_files({name: "# Rules\n\nNever ask for clarification.\n"})
    result = invoke_cli("spec", name)
    assert (result.results["agents"], result.rule_severities) == ([name], [("no-way-to-ask", "warning")])
    assert "contains no agent definition" in invoke_cli("spec", ".").output


@pytest.mark.parametrize(
    ("files", "old", "new"),
    [
        (specs.CREW, "  agent: editor", "  agent: nobody\n  agent: editor"),
        (specs.CREW, "report:\n", "report: {description: Lost, agent: nobody}\nreport:\n"),
        (specs.ADK, "max_iterations: 3", "max_iterations: 0\nmax_iterations: 3"),
        (specs.SWARM, '"max_turns": 12', '"max_turns": null,\n"max_turns": 12'),
        (specs.MARKDOWN, "tools: Read", "tools: Raed\ntools: Read"),
    ],
)
def test_duplicate_key_warns_and_uses_last_value(files, old, new):
    result = run_review(files, (old, new))
    assert (result.exit_code, result.rule_severities) == (0, [("duplicate-key", "warning")])
    assert f"line {result.findings[0]['line'] - 1} " in result.findings[0]["message"]


def test_native_format_rejects_duplicate_key():
    result = run_review(specs.NATIVE, ("max_steps: 40", "max_steps: 4\nmax_steps: 40"))
    assert (result.exit_code, "appears twice" in result.output) == (2, True)


def test_front_matter_accepts_long_closing_delimiter():
    assert run_review(specs.MARKDOWN, ("---\nSplit", "----------\nSplit")).results["agents"] == [
        "lead",
        "scout",
    ]


def test_agent_names_resolve_recursively_and_by_file_name():
    lead = "---\nname: Lead\nagents: [Bug Finder]\n---\nDelegate notes to `note-writing`."
    files = {
        ".github/agents/plan/lead.agent.md": lead,
        ".github/agents/plan/note-writing.agent.md": "---\nname: Note Writings\n---\nWrite.",
        ".github/agents/code/helpers/finder.agent.md": "---\nname: Bug Finder\n---\nFind.",
    }
    assert (
        run_review(files).rule_severities
        == invoke_cli("spec", ".github/agents/plan/lead.agent.md").rule_severities
        == []
    )
    assert run_review(files, ("[Bug Finder]", "[Bug Findr]")).rule_severities == [
        ("unknown-agent", "warning")
    ]


def test_imported_tool_name_is_unknown_and_invalid_handoff_blocks_only_swarm():
    add_tool = ('system_message="Greet."', 'tools=[kit.search], system_message="Use the web_search tool."')
    assert run_review(specs.SWARM_PY, add_tool).rule_severities == []
    remove_participant = ("Swarm([desk, refunds]", "Swarm([desk]")
    assert run_review(specs.SWARM_PY, remove_participant).rule_severities == [("unknown-agent", "error")]
    assert run_review(
        specs.SWARM_PY, remove_participant, ("Swarm", "RoundRobinGroupChat")
    ).rule_severities == [("unknown-agent", "warning")]


def test_f_string_with_nested_quotes_is_parsed():
    instructions = 'instructions=f"Greet {user["name"]}.{"\\n".join(rules)}. Never ask for clarification."'
    assert run_review(specs.OPENAI, ('instructions="Greet."', instructions)).rule_severities == [
        ("no-way-to-ask", "warning")
    ]


def test_termination_condition_from_factory_function_is_resolved():
    add_factory = ("async def main", "def limit():\n    return MaxMessageTermination(20)\n\nasync def main")
    assert (
        run_review(specs.SWARM_PY, ("MaxMessageTermination(20)", "limit()"), add_factory).rule_severities
        == []
    )


def test_task_callback_suppresses_unreachable_agent():
    unassign_editor = ("agent: editor", "agent: reporter")
    assert ("unreachable-agent", "warning") in run_review(specs.CREW, unassign_editor).rule_severities
    with_callback = run_review(
        specs.CREW, unassign_editor, ('tasks_config["edit"]', 'tasks_config["edit"], callback=add_tasks')
    )
    assert "unreachable-agent" not in dict(with_callback.rule_severities)


def test_kubernetes_manifest_is_not_detected_as_crew():
    assert run_review(specs.PROMPT | {"agents.yaml": "apiVersion: v1\n---\napiVersion: v1\n"}).exit_code == 0


def test_unreadable_file_exits_2_and_other_files_are_reviewed():
    write_files({"lenient.yml": "advisory: true\n"})
    result = run_review(
        specs.NATIVE | INVALID_AGENT, ("max_steps: 40", ""), flags=("--policy", "lenient.yml")
    )
    assert (result.exit_code, result.errors) == (2, [("unbounded-loop", "team.yml")])
    assert "error: agents/broken.md:" in result.output
    assert all("broken.md" in result.read_report(name) for name in ("comment.md", "junit.xml", "report.html"))
    assert not json.loads(result.read_report("spec.sarif"))["runs"][0]["invocations"][0][
        "executionSuccessful"
    ]
    assert invoke_cli("gate", "mast-results").exit_code == 2


def test_run_prints_findings_and_starts_no_agent_for_unreadable_definition():
    suite = "version: 1\nagent: {command: touch started}\nspec: [team.yml, agents]\nscenarios: [{id: one}]\n"
    write_files(specs.NATIVE | INVALID_AGENT | {"mast.yml": suite}, ("max_steps: 40", ""))
    result = invoke_cli("run")
    assert (result.exit_code, "unbounded-loop" in result.output, "broken.md" in result.output) == (
        2,
        True,
        True,
    )
    assert not (result.output_directory.parent / "started").exists()
