"""Tests that each reader follows the semantics of its framework."""

import json
from pathlib import Path

import pytest

from tests.support import specs
from tests.support.specs import (
    VALID_SYSTEMS,
    build_assistant,
    build_component,
    build_team,
    invoke_cli,
    run_review,
    write_files,
)

TEXT_CONDITION = build_component("conditions.TextMentionTermination", text="Be the")
MAX_MESSAGES_CONDITION = build_component("conditions.MaxMessageTermination", max_messages=9)
TWO_AGENTS = build_assistant("writer"), build_assistant("critic")
USER = build_component("agents.UserProxyAgent", name="person")
UNBOUNDED, UNLIMITED = [("unbounded-loop", "error")], [("no-step-limit", "warning")]


@pytest.mark.parametrize("name", VALID_SYSTEMS)
def test_valid_system_reports_agents_and_no_findings(name):
    files, agents = VALID_SYSTEMS[name]
    result = run_review(files)
    assert (result.exit_code, result.results["agents"], result.findings) == (0, agents, [])
    assert len(result.results["systems"]) == 1
    assert not Path("was-run").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "rule", "file"),
    [
        ("own", "max_steps: 40\n", "", "unbounded-loop", "team.yml"),
        ("own", "[reviewer]", "[reveiwer]", "unknown-agent", "team.yml"),
        ("own", "verifies: [coder]", "verifies: [codr]", "unknown-agent", "team.yml"),
        ("own", "[search_code, edit_file]", "[edit_files]", "unknown-tool", "team.yml"),
        ("swarm", '"max_turns": 12', '"max_turns": null', "unbounded-loop", "team.json"),
        ("swarm", '"target": "refunds"', '"target": "refund"', "unknown-agent", "team.json"),
        ("swarm.py", ", termination_condition=stop", "", "unbounded-loop", "swarm.py"),
        ("swarm.py", '["refunds"]', '["refund"]', "unknown-agent", "swarm.py"),
        ("adk", "max_iterations: 3\n", "", "unbounded-loop", "polish.yaml"),
        ("adk", "max_iterations: 3", "max_iterations: 0", "unbounded-loop", "polish.yaml"),
        ("adk", "parts/critic.yaml", "parts/critik.yaml", "unknown-agent", "polish.yaml"),
        ("adk", "parts/critic.yaml", "root_agent.yaml", "unbounded-loop", "polish.yaml"),
        ("crew", "agent: editor", "agent: editr", "unknown-agent", "tasks.yaml"),
        ("crew", "- report", "- reprot", "unknown-context", "tasks.yaml"),
        ("crew", '["editor"]', '["editr"]', "unknown-agent", "crew.py"),
        ("crew", "backstory: Curious", "backstory: Curious, tools: [search]", "unknown-tool", "agents.yaml"),
        ("chatdev", "to: Critic", "to: Critik", "unknown-agent", "flow.yaml"),
        ("openai", "max_turns=12", "max_turns=None", "unbounded-loop", "desk.py"),
        ("openai", "agent=refunds", "agent=refund", "unknown-agent", "desk.py"),
    ],
)
def test_single_invalid_edit_blocks_valid_system(name, old, new, rule, file):
    result = run_review(VALID_SYSTEMS[name][0], (old, new))
    assert (result.exit_code, result.errors) == (1, [(rule, file)])


@pytest.mark.parametrize(
    ("name", "changes", "rule"),
    [
        ("crew.yaml", [("agent: editor", "agent: editr")], "unknown-agent"),
        ("crew", [("agent: editor", "agent: editr"), ("class News:", "class News(Base):")], "unknown-agent"),
        ("markdown", [("Agent(scout", "Agent(scuot")], "unknown-agent"),
        ("chatdev", [("loop_counter", "passthrough")], "no-step-limit"),
        ("adk", [("  {draft}", "  {darft}")], "unknown-context"),
        ("adk", [("  {draft}", "  it")], "missing-context"),
        (
            "adk",
            [("max_iterations: 3\n", ""), ("include_contents: none", "tools: [{name: exit_loop}]")],
            "no-step-limit",
        ),
        (
            "adk",
            [("max_iterations: 3\n", ""), ("include_contents: none", "tools: [{name: my.stop}]")],
            "no-step-limit",
        ),
        ("swarm.py", [("termination_condition=stop", "**options")], None),
        ("swarm.py", [("[desk, refunds], termination_condition=stop", "members")], "no-step-limit"),
        ("swarm.py", [('["desk"]', '["desk", "user"]')], None),
        ("swarm.py", [("termination_condition=stop", "stop")], None),
        ("swarm.py", [("termination_condition=stop", "None, 12")], None),
        ("swarm.py", [('["desk"]', '["desk", "boss"]'), ('target="user"', "target=BOSS")], "unknown-agent"),
        (
            "swarm.py",
            [('["desk"]', '["desk", "boss"]'), ('HandoffTermination(target="user")', "imported")],
            "unknown-agent",
        ),
        ("crew.yaml", [("- report", "- report_task")], None),
        ("crew", [("def editor(", "def chief("), ("agent: editor", "agent: chief")], None),
        ("openai", [("agent=refunds", "agent=other"), ("RULES =", "from more import *\nRULES =")], None),
        ("openai", [(", max_turns=12", "")], None),
    ],
)
def test_uncertain_finding_does_not_block(name, changes, rule):
    result = run_review(VALID_SYSTEMS[name][0], *changes)
    assert (result.exit_code, result.rule_severities) == (0, [(rule, "warning")] if rule else [])


@pytest.mark.parametrize(
    ("kind", "members", "condition", "expected"),
    [
        ("RoundRobinGroupChat", TWO_AGENTS, None, UNBOUNDED),
        ("SelectorGroupChat", TWO_AGENTS, None, UNBOUNDED),
        ("RoundRobinGroupChat", (*TWO_AGENTS, USER), None, []),
        ("SelectorGroupChat", (*TWO_AGENTS, USER), None, UNLIMITED),
        ("MagenticOneGroupChat", TWO_AGENTS, None, UNLIMITED),
        ("RoundRobinGroupChat", TWO_AGENTS, TEXT_CONDITION, UNLIMITED),
        (
            "RoundRobinGroupChat",
            TWO_AGENTS,
            build_component(
                "base.OrTerminationCondition", conditions=[TEXT_CONDITION, MAX_MESSAGES_CONDITION]
            ),
            [],
        ),
        (
            "RoundRobinGroupChat",
            TWO_AGENTS,
            build_component(
                "base.AndTerminationCondition", conditions=[TEXT_CONDITION, MAX_MESSAGES_CONDITION]
            ),
            UNLIMITED,
        ),
        (
            "RoundRobinGroupChat",
            TWO_AGENTS,
            build_component("conditions.SourceMatchTermination", sources=["critic"]),
            [],
        ),
        (
            "RoundRobinGroupChat",
            TWO_AGENTS,
            build_component("conditions.SourceMatchTermination", sources=["x"]),
            UNBOUNDED,
        ),
    ],
)
def test_autogen_termination_condition_determines_loop_finding(kind, members, condition, expected):
    assert run_review(build_team(kind, *members, termination_condition=condition)).rule_severities == expected


def test_autogen_graph_requires_bound_only_with_cycle():
    nodes = {"writer": {"edges": [{"target": "critic"}]}, "critic": {"edges": []}}
    assert run_review(build_team("GraphFlow", *TWO_AGENTS, graph={"nodes": nodes})).rule_severities == []
    nodes["critic"]["edges"] = [{"target": "writer", "condition": "AGAIN"}]
    assert (
        run_review(build_team("GraphFlow", *TWO_AGENTS, graph={"nodes": nodes})).rule_severities == UNBOUNDED
    )


def test_crewai_reader_parses_plain_python():
    script = """
        import crewai
        scout = crewai.Agent(role="Scout", goal="Find", backstory="Quick")
        idle = crewai.Agent(role="Poet", goal="Rhyme", backstory="Slow")
        find = crewai.Task(description="Find it", expected_output="One URL", agent=scout)
    """
    result = run_review({"main.py": script})
    assert result.results["agents"] == ["scout", "idle"]
    assert [(finding["rule"], finding["agent"], finding["line"]) for finding in result.findings] == [
        ("unreachable-agent", "idle", 3)
    ]


def test_finding_in_block_scalar_has_exact_line():
    (finding,) = run_review(specs.ADK, ("  {draft}", "  {darft}")).findings
    assert (finding["line"], finding["quote"]) == (4, "{darft}")
    assert "`draft`" in finding["rewrite"]


def test_native_format_extends_framework_files():
    write_files(specs.ADK, ("max_iterations: 3\n", ""))
    extension = "adds_to: app\nmax_steps: 30\nagents:\n  - {name: critic, verifies: drafter}\n"
    write_files({"system.yml": extension})
    for path in (".", "system.yml", "app/polish.yaml"):
        result = invoke_cli("spec", path)
        assert (result.exit_code, len(result.results["systems"])) == (0, 1)
        assert ("verifier-without-evidence", "warning") in result.rule_severities
    assert run_review({"system.yml": extension}, ("name: critic", "name: critik")).errors == [
        ("unknown-agent", "system.yml")
    ]
    invalid_base = run_review({"system.yml": extension}, ("adds_to: app", "adds_to: ap"))
    assert (invalid_base.exit_code, "system.yml:1:" in invalid_base.output) == (2, True)


def test_public_corpus_matches_expected_agents_and_findings(shared):
    expected = json.loads((shared / "specs/expected.json").read_text())
    assert expected
    for name, label in expected.items():
        result = invoke_cli("spec", shared / "specs" / name)
        assert sorted(result.results["agents"]) == sorted(label["agents"]), name
        faults = {(fault["mode"], Path(fault["file"]).name) for fault in label["structural_faults"]}
        assert {
            (finding["mode"], Path(finding["file"]).name) for finding in result.findings if finding["blocks"]
        } == faults, name
        assert result.exit_code == bool(faults)
        assert len(result.findings) <= 3, name
