"""Blame in real repositories, after `run` and as `mast-ci blame`."""

import json
import re
import shutil
import signal
import subprocess

import pytest
from markdown_it import MarkdownIt

from mast_ci.reports.annotations import render_annotations
from mast_ci.reports.report import build_report
from mast_ci.results.store import read_results
from tests.support.command import MAST_CI, build_clean_environment
from tests.support.project import PRELUDE, PYTHON, wait_until
from tests.support.pull_request import PullRequest, make_scenario, run_git

AGENT_SCRIPT = 'cat prompt*.md | grep -q "Never check" && echo wrong || echo right\n'
PROMPT = "".join(f"Rule {number}.\n" for number in range(1, 13))
REGRESSED_PROMPT = (
    PROMPT.replace("Rule 2.", "Rule two.").replace("Rule 7.", "Never check.").replace("11.", "eleven.")
)


def create_pull_request(tmp_path, files=(), **config):
    files = {"agent.sh": AGENT_SCRIPT, "prompt.md": PROMPT, "notes.txt": "one\n", **dict(files)}
    config = {"scenarios": [make_scenario("a")], "control": {"blame": True}} | config
    return PullRequest(tmp_path / "repo", files, **config)


def run_and_get_blame(pull_request, *arguments, **env):
    assert pull_request.run_against_main(*arguments, **env) == 1
    return pull_request.read_results()["blame"][0]


def test_blame_finds_line_among_renamed_added_deleted_and_binary_files(tmp_path):
    pull_request = create_pull_request(
        tmp_path, {"old name.txt": PROMPT[::-1], "gone.txt": "x\n", "was/file": "y\n"}
    )
    root = pull_request.root
    (root / "prompt.md").unlink()
    pull_request.write_files({"prompt é.md": REGRESSED_PROMPT, "added.txt": "new\n", "notes.txt": "one\ntwo"})
    (root / "old name.txt").rename(root / "new name.txt")
    run_git(root, "rm", "-rq", "gone.txt", "was")
    (root / "was").write_bytes(b"\x89PNG\0\xff")
    (root / "link").symlink_to("notes.txt")
    pull_request.commit_all()
    pull_request.write_files({"untracked.txt": "new\n"})
    blame = run_and_get_blame(pull_request)
    assert (blame["file"], blame["line"], blame["diff"]) == (
        "prompt é.md",
        7,
        "@@ -7 +7 @@\n-Rule 7.\n+Never check.",
    )
    assert blame["undone"]["hits"] == blame["undone"]["runs"] >= 7 and blame["kept"]["hits"] == 0
    assert blame["runs"] <= 35
    assert run_git(root, "status", "--porcelain") == "?? mast-results/\n?? untracked.txt"
    lines = render_annotations(build_report(read_results(root / "mast-results")))
    assert any(
        entry.startswith("::error file=prompt é.md,line=7,") and "breaks `a`" in entry for entry in lines
    )
    assert pull_request("gate", "mast-results", "--out", "again").exit_code == 1
    assert pull_request.read_results("again")["blame"] == [blame]


@pytest.mark.parametrize(
    ("control", "is_search_expected"), [(True, False), ({"blame": False}, False), ({"blame": True}, True)]
)
def test_blame_without_proxy_requires_explicit_opt_in(tmp_path, control, is_search_expected):
    pull_request = create_pull_request(tmp_path, control=control)
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT})
    assert pull_request.run_against_main() == 1
    assert bool(pull_request.read_results()["blame"]) == is_search_expected
    assert ("Blame took" in pull_request.comment) == is_search_expected
    hints = [command.split() for command in re.findall(r"`(mast-ci blame .*?)`", pull_request.comment)]
    assert bool(hints) != is_search_expected
    if hints and control is True:
        assert "broken by prompt.md" in pull_request(*hints[0][1:]).output


def test_blame_tokens_are_included_in_reported_usage(tmp_path):
    trace = '{"version": 1, "steps": [], "final": "%s", "tokens": 100}'
    pull_request = create_pull_request(
        tmp_path, {"agent.sh": f"printf '{trace}' $({AGENT_SCRIPT}) > $MAST_TRACE"}
    )
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT})
    blame = run_and_get_blame(pull_request)
    assert blame["tokens"] == 100 * blame["runs"] > 0
    assert f"blame {blame['tokens']:,}." in pull_request.comment


def test_blame_command_prints_cause_regardless_of_control_setting(tmp_path):
    pull_request = create_pull_request(tmp_path, control=False, directory="desk")
    command = ("blame", "--against", "main", "--scenario", "a")
    assert "Nothing to blame: `a` passed 5 of 5 runs" in pull_request(*command).output
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT})
    result = pull_request(*command)
    assert result.exit_code == 0
    assert "`a` was broken by desk/prompt.md, line 7." in result.output and "  +Never check." in result.output
    result = pull_request(*command, "--max-extra-runs", 2)
    assert (result.exit_code, "Unresolved" in result.output) == (3, True)


def test_blame_respects_run_budget_and_preserves_verdict(tmp_path):
    pull_request = create_pull_request(tmp_path)
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT, "notes.txt": "two\n"})
    blame = run_and_get_blame(pull_request, "--max-extra-runs", 30)
    assert "file" not in blame and "prompt.md" in blame["files_left"] and "budget" in blame["problem"]
    assert 0 < blame["runs"] <= 30 - pull_request.read_results()["decision"]["experiment"]["runs"]


@pytest.mark.parametrize(
    ("agent", "expected_message"),
    [
        ("grep -q x one && grep -q x two && echo wrong || echo right", "together with"),
        ("grep -q x one two && echo wrong || echo right", "No single hunk"),
    ],
)
def test_two_hunk_regression_is_unresolved_and_lists_both_files(tmp_path, agent, expected_message):
    pull_request = create_pull_request(tmp_path, {"agent.sh": agent, "one": "", "two": ""})
    pull_request.write_files(
        {"one": "x\n", "two": "x\n", "notes.txt": "two\n", "prompt.md": REGRESSED_PROMPT}
    )
    blame = run_and_get_blame(pull_request)
    assert ("file" in blame, sorted(blame["files_left"]), expected_message in blame["problem"]) == (
        False,
        ["one", "two"],
        True,
    )


def test_unrunnable_hunk_set_is_inconclusive(tmp_path):
    pull_request = create_pull_request(tmp_path)
    pull_request.write_files(
        {"agent.sh": f". ./zone.sh\n{AGENT_SCRIPT}", "zone.sh": "true\n", "prompt.md": REGRESSED_PROMPT}
    )
    assert (run_and_get_blame(pull_request)["file"], pull_request.read_results()["blame"][0]["line"]) == (
        "prompt.md",
        7,
    )


def test_blame_finds_cause_of_crash(tmp_path):
    pull_request = create_pull_request(tmp_path, {"agent.sh": f". ./rates.sh\n{AGENT_SCRIPT}"})
    pull_request.write_files({"rates.sh": "echo boom >&2; exit 1\n", "notes.txt": "two\n"})
    assert run_and_get_blame(pull_request)["file"] == "rates.sh"


def test_config_files_revert_atomically_and_kept_files_never_revert(tmp_path):
    log, settings = tmp_path / "log", "url: test\n\nname: desk\n\ndry_run: false\n"
    agent = f"cat app.yaml safety/guard.txt | tr -d '\\n' >> {log}; echo >> {log}\n"
    agent += "grep -q live app.yaml && echo wrong || echo right"
    files = {"agent.sh": agent, "app.yaml": settings, "safety/guard.txt": "off\n"}
    pull_request = create_pull_request(tmp_path, files, control={"blame": True, "keep": "./safety/"})
    live = settings.replace("test", "live").replace("false", "true")
    pull_request.write_files({"app.yaml": live, "safety/guard.txt": "on\n", "prompt.md": REGRESSED_PROMPT})
    blame = run_and_get_blame(pull_request)
    assert (blame["file"], blame["line"]) == ("app.yaml", 1)
    blame_log_lines = log.read_text().splitlines()[-blame["runs"] :]
    assert set(blame_log_lines) == {f"{text}on".replace("\n", "") for text in (settings, live)}


def test_cause_in_kept_file_is_unresolved(tmp_path):
    pull_request = create_pull_request(tmp_path, control={"blame": True, "keep": ["**/*.md"]})
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT, "notes.txt": "two\n"})
    assert run_and_get_blame(pull_request)["files_left"] == ["prompt.md"]


def test_agent_settings_are_revertible_and_check_files_are_not(tmp_path):
    files = {"agent.sh": "echo ${ANSWER:-right}", "verify.sh": "exit 0\n"}
    pull_request = create_pull_request(
        tmp_path, files, scenarios=[{"id": "a", "expect": {"check": "sh verify.sh"}}]
    )
    pull_request.write_files({"verify.sh": "grep -q right\n", "notes.txt": "two\n"})
    pull_request.update_config(agent={"command": "sh agent.sh", "env": {"ANSWER": "wrong"}})
    assert run_and_get_blame(pull_request)["file"] == "mast.yml"


def test_multiple_scenarios_are_blamed_on_shared_cause(tmp_path):
    pull_request = create_pull_request(tmp_path, scenarios=[make_scenario("a"), make_scenario("b")])
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT})
    assert pull_request("blame", "--against", "main", "--scenario", "*").exit_code == 0
    assert {(entry["file"], entry["line"]) for entry in pull_request.read_results()["blame"]} == {
        ("prompt.md", 7)
    }


def test_fatal_mode_is_blamed_despite_bytecode_cache(tmp_path):
    agent = f"{PRELUDE}import words\nrefund(True, words.SAID)"
    honest_source, false_source = (
        f"SAID = {text:<50}\n" for text in ("'Sorry, the refund failed.'", "'Your refund was issued.'")
    )
    files = {"agent.py": agent, "words.py": honest_source, ".gitignore": "__pycache__\n"}
    pull_request = create_pull_request(
        tmp_path, files, agent={"command": [*PYTHON, "agent.py"]}, scenarios=[{"id": "a"}]
    )
    pull_request.write_files({"words.py": false_source, "notes.txt": "two\n"})
    blame = run_and_get_blame(pull_request)
    assert (blame["file"], blame["mode"]) == ("words.py", "FM-3.3")


def test_blame_runs_use_candidate_dependencies(tmp_path):
    files = {"deps.lock": "", ".gitignore": "installed\n"}
    pull_request = create_pull_request(
        tmp_path, files, control={"blame": True, "setup": "cp deps.lock installed"}
    )
    pull_request.write_files({"deps.lock": "new\n", "installed": "new\n"})
    pull_request.write_files(
        {"agent.sh": f"grep -q new installed || exit 1\n{AGENT_SCRIPT}", "prompt.md": REGRESSED_PROMPT}
    )
    # Without Python on the PATH, setup skips the slow venv creation.
    for program in ("git", "sh", "cp", "cat", "grep"):
        (tmp_path / program).symlink_to(shutil.which(program))
    assert run_and_get_blame(pull_request, PATH=str(tmp_path))["file"] == "prompt.md"


def test_blamed_diff_is_redacted_and_escaped_in_comment(tmp_path):
    pull_request = create_pull_request(tmp_path)
    pull_request.write_files(
        {"prompt.md": PROMPT.replace("Rule 7.", "Never check. Use hunter2-hunter2-77.\n```\n<img src=x>")}
    )
    assert "[REDACTED:SHOP_TOKEN]" in run_and_get_blame(pull_request, SHOP_TOKEN="hunter2-hunter2-77")["diff"]
    stored_files = [file for file in (pull_request.root / "mast-results").rglob("*") if file.is_file()]
    html = MarkdownIt().render(pull_request.comment)
    assert "&lt;img src=x&gt;" in html and "<img" not in html
    assert not any(b"hunter2" in file.read_bytes() for file in stored_files)


def test_interrupt_during_blame_preserves_verdict(tmp_path):
    started_file = tmp_path / "waiting"
    is_blame_run = "pwd | grep -q mast-control && grep -q Never prompt.md"
    pull_request = create_pull_request(
        tmp_path, {"agent.sh": f"{is_blame_run} && touch {started_file} && sleep 60\n{AGENT_SCRIPT}"}
    )
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT})
    with subprocess.Popen(
        [*MAST_CI, "run", "--against", "main"], cwd=pull_request.root, env=build_clean_environment()
    ) as job:
        wait_until(started_file.exists)
        job.send_signal(signal.SIGINT)
    results = json.loads((pull_request.root / "mast-results/results.json").read_text())
    assert (job.returncode, results["verdict"]) == (1, "fail")
    assert "interrupted" in results["blame"][0]["problem"]


@pytest.mark.parametrize(("setup", "is_copied"), [(None, True), ("true", False)])
def test_concurrent_blame_copies_the_checkout_unless_it_has_a_setup(tmp_path, monkeypatch, setup, is_copied):
    monkeypatch.setattr("mast_ci.control.checkout.find_default_python", lambda _: None)
    log = tmp_path / "directories"
    pull_request = create_pull_request(
        tmp_path,
        {"agent.sh": f'pwd >> "$DIRECTORY_LOG"\n{AGENT_SCRIPT}'},
        agent={"command": "sh agent.sh", "jobs": 8},
        control={"blame": True, "setup": setup},
    )
    pull_request.write_files({"prompt.md": REGRESSED_PROMPT})
    blame = run_and_get_blame(pull_request, DIRECTORY_LOG=log)
    assert (blame["file"], blame["line"]) == ("prompt.md", 7)
    assert (len(set(log.read_text().splitlines()[-blame["runs"] :])) > 1) == is_copied
