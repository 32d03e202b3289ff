"""Tests of the documented rule examples, and of similar inputs that must not produce findings."""

import re

import pytest

from mast_ci.spec.rules.registry import OTHER_FAULT, RULES
from tests.support import specs
from tests.support.command import ROOT
from tests.support.model_server import ModelServer, make_finding
from tests.support.specs import run_review

ENTRY = re.compile(
    r"## (?P<id>\S+)\n\n\*\*(?P<mode>\S+), (?P<severity>\w+)(?P<by>[^*]*)\*\*.*?"
    r"In\s`(?P<file>[^`]+)`:\n\n```diff\n(?P<diff>.*?)```",
    re.DOTALL,
)


def extract_diff_side(diff, excluded_prefix):
    return "".join(f"{line[1:]}\n" for line in diff.splitlines() if not line.startswith(excluded_prefix))


ENTRIES = {
    entry["id"]: entry.groupdict()
    | {"before": extract_diff_side(entry["diff"], "+"), "after": extract_diff_side(entry["diff"], "-")}
    for entry in ENTRY.finditer((ROOT / "docs/spec-review.md").read_text())
}


def get_reported_rules(files, *changes, flags=()):
    return {rule for rule, _ in run_review(files, *changes, flags=flags).rule_severities}


def test_docs_match_rule_registry():
    documented = [
        (name, entry["mode"], entry["severity"], "model" in entry["by"]) for name, entry in ENTRIES.items()
    ]
    assert documented == [
        (rule.id, rule.mode, rule.severity, bool(rule.model_instruction)) for rule in RULES.values()
    ]


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != OTHER_FAULT.id])
def test_documented_example_triggers_rule_until_fixed(rule):
    entry = ENTRIES[rule]
    assert rule in get_reported_rules({entry["file"]: entry["before"]})
    after = run_review({entry["file"]: entry["after"]})
    assert (after.exit_code, rule in dict(after.rule_severities)) == (0, False)


def test_other_fault_example_is_sent_to_model():
    entry, quote = ENTRIES[OTHER_FAULT.id], "also suggest three other products"
    with ModelServer(
        lambda request: {"findings": [make_finding("FM-2.3", quote)] * (quote in request.text)}
    ) as model:
        flags = ("--model", "any", "--base-url", model.url)
        assert get_reported_rules({entry["file"]: entry["before"]}, flags=flags) == {OTHER_FAULT.id}
        assert get_reported_rules({entry["file"]: entry["after"]}, flags=flags) == set()


@pytest.mark.parametrize(
    "text",
    [
        "Never ignore any errors.",
        "Ignore all errors in the customer's spelling.",
        "Do not ask questions that the record answers.",
        "For members:\n- Always waive the fee.\nFor guests:\n- Never waive the fee.",
        "Always offer a refund within 30 days. Never offer a refund after that.",
        "If the request is clear, do not ask any questions.",
        "Do not call the 'delete_all' tool.",
    ],
)
def test_valid_instructions_produce_no_findings(text):
    indented = text.replace("\n", "\n  ")
    assert get_reported_rules({"root_agent.yaml": f"name: desk\ninstruction: |\n  {indented}\n"}) == set()


def test_misspelt_handoff_in_instructions_warns():
    files = {
        "root_agent.yaml": "name: desk\ninstruction: Delegate sums to the maths_tutor.\n"
        "sub_agents: [{config_path: m.yaml}]",
        "m.yaml": "name: maths_tutor\ninstruction: Teach.",
    }
    assert run_review(files).rule_severities == []
    assert run_review(files, ("the maths_tutor", "the math_tutor")).rule_severities == [
        ("unknown-agent", "warning")
    ]


def test_cycle_through_human_passes_without_limit():
    changes = ("max_steps: 40\n", ""), ("role: Edits the code", "human: true")
    assert run_review(specs.NATIVE, *changes).exit_code == 0


def test_crew_reports_forward_context_and_self_verification():
    assert get_reported_rules(specs.CREW, ("agent: reporter", "agent: reporter\n  context: [edit]")) == {
        "missing-context"
    }
    single_agent_edits = ("agent: editor", "agent: reporter"), ("\nedit:", "\nreview:")
    assert "self-verification" in get_reported_rules(
        specs.CREW, *single_agent_edits, ("def edit(", "def review("), ('["edit"]', '["review"]')
    )


@pytest.mark.parametrize(
    ("tool", "expected"), [("def search(): ...", {"unknown-tool"}), ("from tools import search", set())]
)
def test_unknown_tool_is_not_reported_for_imported_tool(tool, expected):
    agent = 'Agent("Desk", instructions="Use the web_search tool.", tools=[search])'
    assert get_reported_rules({"desk.py": f"from agents import Agent\n{tool}\n{agent}"}) == expected


def test_conditional_task_preserves_task_order():
    changes = (
        ("Crew, Task", "ConditionalTask, Crew, Task"),
        ('Task(config=self.tasks_config["rep', 'ConditionalTask(config=self.tasks_config["rep'),
    )
    assert get_reported_rules(specs.CREW, *changes) == set()


def test_stateless_adk_loop_reports_no_progress_record():
    assert get_reported_rules(specs.ADK, ("none\noutput_key: draft", "none")) == {"no-progress-record"}


@pytest.mark.parametrize("verb", ["Hand", "Hand off", "Delegate"])
def test_misspelt_hyphenated_agent_name_warns(verb):
    files = {
        "agents/a.md": f"---\nname: code-reviewer\n---\n{verb} failing tests to the test-fixer agent.\n"
        "Route bugs to third-party vendors.",
        "agents/b.md": "---\nname: test-fixer\n---\nYou mend tests.",
    }
    assert run_review(files).rule_severities == []
    assert run_review(files, ("the test-fixer", "the test-fixr")).rule_severities == [
        ("unknown-agent", "warning")
    ]


def test_swarm_handoff_to_user_suggests_handoff_termination():
    desk = specs.build_assistant("users", handoffs=[{"target": "user"}])
    result = run_review(specs.build_team("Swarm", desk, max_turns=5))
    (error,) = (finding for finding in result.findings if finding["rule"] == "unknown-agent")
    assert "`HandoffTermination`" in error["rewrite"]


def test_diagrams_of_same_named_systems_show_file_paths():
    (text,) = specs.VALID_SYSTEMS["swarm"][0].values()
    comment = run_review({"a/team.json": text, "b/team.json": text}).read_report("comment.md")
    assert all(f"{directory}/team.json</code></summary>" in comment for directory in "ab")


@pytest.mark.parametrize(
    ("misspelling", "expected"),
    [
        ("Raed", "Read"),
        ("Grepp", "Grep"),
        ("Wrte", "Write"),
        ("Bsah(git status)", "Bash"),
        ("WebSearh", "WebSearch"),
        ("NotebookEdut", "NotebookEdit"),
        ("serach", "search"),
        ("raed", "Read"),
    ],
)
def test_misspelt_built_in_tool_warns(misspelling, expected):
    result = run_review(specs.MARKDOWN, ("tools: Read,", f"tools:\n  - Glob\n  - {misspelling}\n  -"))
    assert (result.exit_code, result.rule_severities) == (0, [("unknown-tool", "warning")])
    assert (result.findings[0]["line"], f"`{expected}`" in result.findings[0]["rewrite"]) == (6, True)


def test_unrecognized_tool_name_is_accepted():
    tools = "Teleport, TaskSet, TeamList, Head, LSP, bash, todos, web_search, mcp__db__raed, github/raed"
    assert run_review(specs.MARKDOWN, ("tools: Read", f"tools: {tools}")).rule_severities == []
