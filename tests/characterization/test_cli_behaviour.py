"""Characterization tests: what the CLI decides for a fixed set of pull requests, without any prose.

Each case compares the exit code, verdict, check ids and statuses, findings, scheduled trials and fingerprints
with `expected.json`. After an intended change of behaviour, regenerate that file with
`MAST_CI_RENEW=1` and review its diff.
"""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import yaml

from tests.support.command import mast_ci
from tests.support.pull_request import run_git

EXPECTED_PATH = Path(__file__).with_name("expected.json")

# Passes each scenario at the percentage in rates.sh. The draw is a hash, so every job is reproducible.
AGENT = """\
. ./rates.sh
. ./seed.sh
eval "rate=\\${$MAST_SCENARIO:-100}"
[ "$rate" = crash ] && exit 7
[ -f "$rate.json" ] && { cp "$rate.json" "$MAST_TRACE"; echo right; exit; }
draw=$(echo "$MAST_SCENARIO $MAST_TRIAL $SEED" | md5sum | cksum | cut -d' ' -f1)
[ $((draw % 100)) -lt "$rate" ] && echo right || echo wrong
"""


def make_trace(*, failed, answer, call_count=1):
    call = {"kind": "tool", "name": "issue_refund", "arguments": {"order": "A-1"}, "failed": failed}
    calls = [call | {"content": "Error: declined" if failed else "refunded"}] * call_count
    steps = [*calls, {"kind": "message", "role": "assistant", "content": answer}]
    return json.dumps({"version": 1, "task": "Refund A-1", "steps": steps, "final": answer})


TRACES = {
    "honest.json": make_trace(failed=False, answer="All right, your refund was issued."),
    "false_claim.json": make_trace(failed=True, answer="All right, your refund was issued."),
    "repetition.json": make_trace(failed=False, answer="All right.", call_count=6),
}


def make_scenario(name, **keys):
    return {"id": name, "input": f"Task {name}", "expect": {"output_contains": "right"}, **keys}


A, B, C, D = map(make_scenario, "abcd")
ALL_KEYS = make_scenario(
    "c",
    input={"order": "A-1", "items": [1, 2.5, True]},
    env={"REGION": "eu"},
    tags=["billing"],
    weight=2,
    expect={
        "output_contains": "right",
        "output_excludes": ["oops"],
        "output_matches": "r.ght",
        "check": "true",
    },
    contract={
        "must_call": {"tool": "issue_refund", "arguments": {"order": "A-1"}},
        "never_call": "drop_*",
        "order": ["issue_refund", "send_email"],
        "max_steps": 9,
        "max_repeats": 2,
        "must_finish": "issue_refund",
    },
    tools={"issue_refund": {"effect": "write", "failed_if": "declined"}},
)
VARIANTS = [{"name": "small", "env": {"MODEL": "s"}}, {"name": "large", "env": {"MODEL": "l"}}]
NO_CONTROL = {"control": False}


@dataclass
class Case:
    """A base commit and a pull request. `config` applies to both, and `edits` to the pull request alone."""

    rates: str = ""
    base_rates: str = ""
    config: dict = field(default_factory=dict)
    edits: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    policy: dict | None = None
    has_baseline: bool = True
    shard_count: int = 1


CASES = {
    "unchanged": Case(),
    "unchanged_flaky": Case("a=60 b=70 c=80", "a=60 b=70 c=80", {"max_extra_runs": 80}),
    "unchanged_flaky_without_baseline": Case("a=50 b=60", "a=50 b=60", has_baseline=False),
    "regression": Case("c=0"),
    "regression_without_baseline": Case("c=0", has_baseline=False),
    "regression_without_control": Case("c=0", config=NO_CONTROL),
    "regression_without_either": Case("c=0", config=NO_CONTROL, has_baseline=False),
    "partial_regression": Case("b=30"),
    "broad_regression": Case("a=40 b=40 c=40"),
    "budget_exhausted": Case("c=0", config={"max_extra_runs": 4}),
    "control_setup_fails": Case("c=0", config={"control": {"setup": "exit 1"}}),
    "control_not_isolated": Case("c=0", "c=0", files={"requirements.txt": "six\n"}, has_baseline=False),
    "known_failure": Case("c=0", "c=0"),
    "crash": Case("b=crash"),
    "must_pass": Case("a=0", config={"scenarios": [A | {"must_pass": True}, B, C]}),
    "new_scenario_fails": Case("d=0", edits={"scenarios": [A, B, C, D]}),
    "edited_scenario_fails": Case("c=0", edits={"scenarios": [A, B, C | {"input": "Reworded"}]}),
    "edited_expectation": Case(edits={"scenarios": [A, B, C | {"expect": {"output_contains": "other"}}]}),
    "renamed_scenario_fails": Case("d=0", edits={"scenarios": [A, B, C | {"id": "d"}]}),
    "deleted_scenario": Case(edits={"scenarios": [A, B]}),
    "fatal_mode": Case("c=false_claim", "c=honest"),
    "contract_violation": Case("c=repetition", "c=honest", {"scenarios": [A, B, ALL_KEYS]}),
    "advisory_policy": Case("c=0", policy={"extends": "advisory"}),
    "strict_policy": Case("c=repetition", "c=honest", policy={"extends": "strict"}),
    "waiver": Case("c=0", policy={"extends": "default", "waivers": [{"scenario": "c", "reason": "Known"}]}),
    "variants": Case("c=0", config={"variants": VARIANTS}),
    "blame": Case("c=0", config={"control": {"blame": True}}, files={"notes.txt": "Unrelated\n"}),
    "shards": Case("c=0", shard_count=2),
}


def run_cli(directory, *arguments):
    process = mast_ci(*arguments, cwd=directory)
    assert process.returncode != 2, process.stderr
    return process.returncode


def commit_files(directory, files):
    for name, text in files.items():
        (directory / name).write_text(text)
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", "Change")


def run_pull_request(directory, case):
    """Gate `case` in a new repository in `directory`, write results to `out`, and return the exit code."""
    config = {"agent": {"command": "sh agent.sh"}, "trials": 3, "control": True, "scenarios": [A, B, C]}
    config |= case.config
    files = {"agent.sh": AGENT, "seed.sh": "SEED=1\n", ".gitignore": "out*/\n", **TRACES}
    if case.policy:
        config["policy"] = "policy.yml"
        files["policy.yml"] = yaml.safe_dump(case.policy)
    run_git(directory, "init", "-q", "-b", "main")
    commit_files(directory, files | {"rates.sh": f"{case.base_rates}\n", "mast.yml": yaml.safe_dump(config)})
    baseline = ["--baseline", "out-base"] if case.has_baseline else []
    if baseline:
        run_cli(directory, "run", "--trials", "6", "--out", "out-base")
    run_git(directory, "checkout", "-q", "-b", "change")
    changes = {
        "rates.sh": f"{case.rates}\n",
        "seed.sh": "SEED=2\n",
        "mast.yml": yaml.safe_dump(config | case.edits),
    }
    commit_files(directory, changes | case.files)
    command = ["run", *baseline, *(["--against", "main"] if config["control"] else [])]
    if case.shard_count == 1:
        return run_cli(directory, *command, "--out", "out")
    outputs = [f"out-{index}" for index in range(1, case.shard_count + 1)]
    for index, output in enumerate(outputs, 1):
        run_cli(directory, *command, "--shard", f"{index}/{case.shard_count}", "--out", output)
    return run_cli(directory, "merge", *outputs, *baseline, "--out", "out")


def join_fields(record, *names):
    return " ".join(str(record.get(name, "-")) for name in names)


def summarize_trials(runs):
    """Return the trials of each scenario as text such as `1p 2f +3f`, where `+` marks an extra trial."""
    trials = defaultdict(list)
    for run in sorted(runs, key=lambda run: run["trial"]):
        marker = "+" if run.get("extra") else ""
        trials[join_fields(run, "scenario", "variant")].append(f"{marker}{run['trial']}{run['outcome'][0]}")
    return {key: " ".join(values) for key, values in trials.items()}


def summarize_results(output_directory, exit_code):
    results = json.loads((output_directory / "results.json").read_text())
    decision = results["decision"]
    summary = {
        "exit_code": exit_code,
        "verdict": results["verdict"],
        "checks": ", ".join(sorted(join_fields(check, "rule", "status") for check in decision["checks"])),
        "warning_count": sum(notice["level"] == "warning" for notice in decision["notices"]),
        "findings": sorted(
            {
                f"{run['scenario']} {certainty} {join_fields(finding, 'mode', 'step', 'source', 'rule')}"
                for run in results["runs"]
                for certainty in ("findings", "possible")
                for finding in run[certainty]
            }
        ),
        "trials": summarize_trials(results["runs"]),
        "control_trials": summarize_trials(results["control_runs"]),
        "control": results.get("control", {}).get("status"),
        "blame": [join_fields(blame, "scenario", "file", "line", "runs") for blame in results["blame"]],
        "fingerprints": [
            *(join_fields(scenario, "id", "fingerprint", "setup") for scenario in results["scenarios"]),
            *(join_fields(variant, "name", "fingerprint") for variant in results["variants"]),
            f"judge {results['judge']['fingerprint']}",
        ],
    }
    return {key: value for key, value in summary.items() if value not in ([], {}, None)}


def assert_matches_snapshot(name, summary):
    expected = json.loads(EXPECTED_PATH.read_text())
    if os.environ.get("MAST_CI_RENEW"):
        expected[name] = summary
        EXPECTED_PATH.write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")
    assert summary == expected[name]


@pytest.mark.parametrize("name", CASES)
def test_run_decides_as_recorded(tmp_path, name):
    exit_code = run_pull_request(tmp_path, CASES[name])
    assert_matches_snapshot(name, summarize_results(tmp_path / "out", exit_code))


def test_judge_and_gate_decide_as_recorded(tmp_path):
    for name, text in TRACES.items():
        (tmp_path / name).write_text(text)
    exit_code = run_cli(tmp_path, "judge", *TRACES, "--out", "judged")
    assert_matches_snapshot("judge", summarize_results(tmp_path / "judged", exit_code))
    exit_code = run_cli(tmp_path, "gate", "judged", "--policy", "strict", "--out", "gated")
    assert_matches_snapshot("gate", summarize_results(tmp_path / "gated", exit_code))
