"""Tests of file discovery, and of invalid files and partial systems."""

import os
from pathlib import Path

import pytest

from tests.support import specs
from tests.support.specs import VALID_SYSTEMS, invoke_cli, run_review, write_files

UNRELATED_FILES = {
    "README.md": "# Bot\n\nYou are a developer, so run `make`. You must install it first.\n",
    "notes.txt": "Milk, eggs\n",
    "docs/guide.md": "---\ntitle: Guide\nname: guide\ndescription: How to\n---\nRead on.\n",
    "compose.yml": "version: 1\nservices:\n  db: {image: postgres}\n",
    "chart/values.yaml": "agents:\n  enabled: {{ .Values.on }}\n: [",
    "roles/tasks.yaml": "- name: Install\n  apt: {name: git}\n",
    "mast.yml": "version: 1\nagent: {command: python agent.py}\nscenarios: [{id: one}]\n",
    "fleet.yml": "version: 2.4.1\nagents:\n  - {name: builder, cpus: 4}\n",
    "package.json": "{ not json",
    "tool.py": "from agents import helpers\nclass Agent: ...\nAgent()\n",
    "old.py": "print 'hello'\n",
}


@pytest.mark.parametrize("path", [*UNRELATED_FILES, ".", "missing"])
def test_path_without_definition_is_error(path):
    write_files(UNRELATED_FILES)
    result = invoke_cli("spec", path)
    assert result.exit_code == 2
    assert ("does not exist" if path == "missing" else "contains no agent definition") in result.output


def test_multiple_systems_are_discovered_among_unrelated_files():
    for files in (UNRELATED_FILES, *(files for files, _ in VALID_SYSTEMS.values())):
        write_files(files)
    write_files({".venv/pyvenv.cfg": "", ".venv/lib/agents.yaml": "[", "node_modules/x/agents.yaml": "["})
    for _ in range(2):
        result = invoke_cli("spec", ".", "app", "news/crew.py")
        assert (result.exit_code, result.findings, len(result.results["systems"])) == (
            0,
            [],
            len(VALID_SYSTEMS) - 1,
        )


@pytest.mark.parametrize("name", ["adk", "crew", "crew.yaml", "markdown"])
def test_each_file_of_valid_system_passes_alone(name):
    write_files(VALID_SYSTEMS[name][0])
    for path in VALID_SYSTEMS[name][0]:
        result = invoke_cli("spec", path)
        assert (result.exit_code, result.findings) == (0, []), path


@pytest.mark.parametrize("path", specs.CREW_YAML)
def test_single_crewai_yaml_file_passes(path):
    result = run_review({path: specs.CREW_YAML[path]})
    assert (result.exit_code, result.findings) == (0, [])


def test_reviewing_one_file_reports_finding_in_related_file():
    write_files(specs.ADK, ("max_iterations: 3\n", ""))
    assert invoke_cli("spec", "app/parts/critic.yaml").errors == [("unbounded-loop", "polish.yaml")]


def test_changed_flag_accepts_paths_without_definitions():
    write_files(UNRELATED_FILES)
    assert invoke_cli("spec", "--changed", *UNRELATED_FILES).exit_code == 0
    write_files(specs.NATIVE, ("max_steps: 40", ""))
    assert invoke_cli("spec", "--changed", *UNRELATED_FILES, "team.yml").exit_code == 1
    assert invoke_cli("spec", "README.md", "team.yml").exit_code == 2


def test_exclude_skips_files_and_directories():
    write_files({"tests/data/agents.yaml": "a: [", **specs.NATIVE})
    assert invoke_cli("spec", ".").exit_code == 2
    assert invoke_cli("spec", ".", "--exclude", "tests/").exit_code == 0
    assert invoke_cli("spec", ".", "--exclude", "*.yaml").exit_code == 0
    assert invoke_cli("spec", "team.yml", "--exclude", "*.yml").exit_code == 2


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("own", "hands_off_to: [coder]", "hand_off_to: [coder]", "Did you mean 'hands_off_to'"),
        ("own", "version: 1", "version: 2", "newer"),
        ("own", "max_steps: 40", "max_steps: 0", "team.yml:5:"),
        ("swarm", '"max_turns": 12', '"max_turns": 12,', "is not JSON"),
        ("swarm", '"max_turns": 12', '"x": ' + "[" * 99 + "]" * 99, "nests deeper"),
        ("swarm", '"max_turns": 12', '"x": ' + "[" * 99_999, "nests deeper"),
        ("swarm.py", "main(client)", "main(client", "swarm.py:5:"),
        ("adk", "name: critic", "name: [critic", "critic.yaml:"),
        ("adk", "name: critic\n", "", "with no name"),
        ("crew.yaml", "Careful}", "Careful", "agents.yaml:"),
        ("crew.yaml", "  agent: editor", "\tagent: editor", "tasks.yaml:"),
        ("crew", "class News:", "class News", "crew.py:7:"),
        ("chatdev", "start: [Writer]", "start: [Writer", "flow.yaml:"),
        ("markdown", "---\nSplit", "Split", "unterminated front matter"),
        ("markdown", "tools: Read", "tools: [Read", "lead.md:"),
        ("prompt", "tickets.", "tickets." + "x" * 5_000_000, "limit of 4 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_definition_reports_error_and_clears_stale_verdict(name, old, new, message):
    assert run_review(VALID_SYSTEMS[name][0] | {"prompts/other.txt": "Be kind."}).exit_code == 0
    result = run_review(VALID_SYSTEMS[name][0], (old, new))
    assert (result.exit_code, result.results["verdict"], result.findings) == (2, "undecided", [])
    assert message in result.output and message in result.results["unreadable"][0]
    only_invalid = invoke_cli(
        "spec", ".", "--exclude", "prompts", "--exclude", "scout.md", "--exclude", "drafter.yaml"
    )
    assert (
        only_invalid.exit_code,
        list(only_invalid.output_directory.iterdir()),
        message in only_invalid.output,
    ) == (2, [], True)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("name", VALID_SYSTEMS)
def test_bom_and_newlines_are_accepted_and_utf16_is_rejected(name, newline):
    files, agents = VALID_SYSTEMS[name]
    write_files(files)
    texts = {Path(path): Path(path).read_text() for path in files}
    for path, text in texts.items():
        path.write_bytes(f"\n{text}\n\n".replace("\n", newline).encode("utf-8-sig"))
    result = invoke_cli("spec", ".")
    assert (result.exit_code, result.results["agents"], result.findings) == (0, agents, [])
    for path, text in texts.items():
        path.write_text(text, "utf-16")
    assert "is not UTF-8" in invoke_cli("spec", ".").output


def test_native_keys_are_case_insensitive():
    result = run_review(specs.NATIVE, ("agents:", "Agents:"), ("hands_off_to: [rev", "Hands_Off_To: [xrev"))
    assert result.errors == [("unknown-agent", "team.yml")]


def test_fifo_reference_and_external_symlink_are_rejected(project):
    write_files(specs.ADK, ("parts/drafter.yaml", "pipe.yaml"))
    os.mkfifo("app/pipe.yaml")
    assert invoke_cli("spec", ".").errors == [("unknown-agent", "root_agent.yaml")]
    (project.parent / "private.txt").write_text("You are a private file.")
    Path("prompt.txt").symlink_to(project.parent / "private.txt")
    result = invoke_cli("spec", ".")
    assert (result.exit_code, "target is outside the project" in result.output) == (2, True)


def test_reference_outside_repository_is_rejected(project):
    (project.parent / "private.yaml").write_text("name: private\ninstruction: Keep this here.")
    by_reference = run_review(specs.ADK, ("parts/drafter.yaml", "../../private.yaml"))
    assert "root_agent.yaml:4: references 'app/../../private.yaml', which is outside" in by_reference.output
    write_files(specs.ADK | {"team.yml": "adds_to: .."})
    assert "team.yml:1: references '..', which is outside" in invoke_cli("spec", "team.yml").output


def test_exponential_python_expressions_are_evaluated_within_limits():
    lines = ["from autogen_agentchat import agents, conditions, teams", "s0 = 'ab'", "c0 = conditions.X()"]
    for index in range(50):
        lines += [f"s{index + 1} = s{index} + s{index}", f"c{index + 1} = c{index} | c{index}"]
    lines += [
        "a = agents.AssistantAgent('a', system_message=s25)",
        "teams.Swarm([a], termination_condition=c25)",
    ]
    assert run_review({"big.py": "\n".join(lines)}).results["agents"] == ["a"]
