"""A seeded property test of the verdict, over mixes of ordinary edits in real git repositories.

`MAST_CI_SEEDS=200` runs more seeds.
"""

import os
import random
from dataclasses import dataclass, field

import pytest

from tests.support.pull_request import PullRequest, run_git

TOPICS = ("refund", "search", "greeting")
AGENT_SCRIPT = """\
read -r topic rest
[ "$topic" != "$UNSUPPORTED_TOPIC" ] && ! grep -q "$topic" "$INSTALLED_LOCKFILE" || { echo wrong; exit; }
. "./answers/$topic.sh"
"""
"""Deterministic. It also depends on the job's variables and installed packages, which both sides share."""
BREAKS = ("answer", "crash", "env_file", "lockfile")
HISTORIES = ("none", "fresh", "stale", "stale_with_target_failing")


@dataclass
class Repository:
    """The state from which the files of one commit are written."""

    pull_request: PullRequest
    answers: dict = field(default_factory=lambda: dict.fromkeys(TOPICS, "echo right"))
    ids: dict = field(default_factory=lambda: {topic: topic for topic in TOPICS})
    input_suffix: str = ""
    extra_expectations: dict = field(default_factory=dict)
    check_path: str = "verify.sh"
    variables: dict = field(default_factory=lambda: {"UNSUPPORTED_TOPIC": "none", "LOG_LEVEL": "info"})
    files: dict = field(default_factory=lambda: {"uv.lock": "1", "website/package-lock.json": "1"})

    def commit_files(self):
        run_git(self.pull_request.root, "rm", "-rqf", "--ignore-unmatch", "*verify.sh")
        self.pull_request.write_files(
            {f"answers/{topic}.sh": script for topic, script in self.answers.items()}
            | {"ci.env": "".join(f"{name}={value}\n" for name, value in self.variables.items())}
            | {self.check_path: "grep -q right", "CHANGES.md": run_git(self.pull_request.root, "log", "-1")}
            | self.files
        )
        expect = {"check": f"sh {self.check_path}", **self.extra_expectations}
        self.pull_request.update_config(
            scenarios=[
                {"id": name, "input": f"{topic} please{self.input_suffix}", "expect": dict(expect)}
                for topic, name in self.ids.items()
            ]
        )
        self.pull_request.commit_all()

    def run_job(self, *arguments):
        """Export ci.env and install the lockfile, as a workflow would, and return the gate's exit code."""
        installed = self.pull_request.root.parent / "installed.lock"
        installed.write_text(self.files["uv.lock"])
        return self.pull_request("run", *arguments, INSTALLED_LOCKFILE=installed, **self.variables).exit_code


def apply_harmless_edits(repository, generator, known_failure):
    def is_drawn():
        return generator.random() < 0.35

    repository.input_suffix = "." * is_drawn()
    repository.check_path = "checks/verify.sh" if is_drawn() else "verify.sh"
    repository.extra_expectations = {"output_excludes": "Traceback"} if is_drawn() else {}
    repository.variables["LOG_LEVEL"] = "debug" if is_drawn() else "info"
    for name in repository.files:
        repository.files[name] += " 2" * is_drawn()
    if is_drawn():
        repository.pull_request.write_files({".env": "EDITOR=vi"})
    # A scenario with a new id and a new input or `check` is new, and a new scenario must pass.
    is_recognizable = not repository.input_suffix and repository.check_path == "verify.sh"
    for topic in TOPICS:
        if is_drawn() and (is_recognizable or topic != known_failure):
            repository.ids[topic] = f"{topic}-v2"


def apply_break(repository, kind, topic):
    if kind == "env_file":
        repository.variables["UNSUPPORTED_TOPIC"] = topic
    elif kind == "lockfile":
        repository.files["uv.lock"] += f" {topic}"
    else:
        repository.answers[topic] = "exit 1" if kind == "crash" else "echo wrong"


@pytest.mark.parametrize("seed", range(int(os.environ.get("MAST_CI_SEEDS", "6"))))
def test_total_break_never_passes_and_unchanged_agent_never_fails(tmp_path, seed):
    generator = random.Random(seed)
    target, other, _ = generator.sample(TOPICS, 3)
    known_failure, history = generator.choice([None, other]), generator.choice(HISTORIES)
    break_kind = generator.choice(BREAKS) if seed % 2 else None
    files = {"agent.sh": AGENT_SCRIPT, ".gitignore": ".env\nmast-results\n"}
    repository = Repository(PullRequest(tmp_path / "repo", files, trials=3))
    root, baseline = repository.pull_request.root, tmp_path / "baseline"

    run_git(root, "checkout", "-q", "main")
    for topic in filter(None, [known_failure, history == "stale_with_target_failing" and target]):
        repository.answers[topic] = "echo wrong"
    repository.commit_files()
    if history != "none":
        repository.run_job("--out", baseline)
    if history.startswith("stale"):
        repository.answers[target] = "echo right"
        repository.commit_files()
    run_git(root, "checkout", "-qB", "change")
    apply_harmless_edits(repository, generator, known_failure)
    if break_kind:
        apply_break(repository, break_kind, target)
    repository.commit_files()

    exit_code = repository.run_job("--against", "main", *["--baseline", baseline] * (history != "none"))
    print(f"{history=} {break_kind=} {known_failure=} {target=} {exit_code=}")
    assert exit_code in ((1, 3) if break_kind else (0, 3))


@pytest.mark.parametrize(("input_suffix", "exit_code"), [("", 0), (".", 1)])
def test_renamed_known_failure_is_a_new_scenario_if_its_input_changes_too(tmp_path, input_suffix, exit_code):
    files = {"agent.sh": AGENT_SCRIPT, ".gitignore": "mast-results\n"}
    repository = Repository(PullRequest(tmp_path / "repo", files, trials=1))
    run_git(repository.pull_request.root, "checkout", "-q", "main")
    repository.answers["refund"] = "echo wrong"
    repository.commit_files()
    repository.run_job("--out", tmp_path / "baseline")
    run_git(repository.pull_request.root, "checkout", "-qB", "change")
    repository.ids["refund"], repository.input_suffix = "refund-v2", input_suffix
    repository.commit_files()
    assert repository.run_job("--against", "main", "--baseline", tmp_path / "baseline") == exit_code
