"""Runs individual steps as the runner does. A fake `docker` logs each call and runs the command locally."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mast_ci.results.store import to_json
from tests.support.command import MAST_CI, ROOT, build_clean_environment
from tests.support.github_server import TOKEN, build_zip_archive, read_outputs
from tests.support.platform_server import build_error_response
from tests.support.stored_results import make_gated_results

FAKE_DOCKER_SCRIPT = f"""#!{sys.executable}
import json, os, sys
arguments = sys.argv[1:]
with open(os.path.join(os.path.dirname(__file__), "calls.jsonl"), "a") as log:
    print(json.dumps({{"arguments": arguments, "environment": dict(os.environ)}}), file=log)
if arguments[0] in ("save", "load"):
    sys.exit(open(arguments[1].partition("=")[2], "a").close())
if arguments[0] == "build":
    sys.exit("--build-arg=BASE=too-old" in arguments)
settings = [item.removeprefix("--env=").partition("=") for item in arguments if item.startswith("--env=")]
environment = {{"PATH": os.environ["PATH"]}}
environment |= {{name: value or os.environ[name] for name, _, value in settings}}
if "setup" in arguments:
    os.execve("/bin/sh", ["sh", "-c", arguments[-1]], environment)
gate_arguments = arguments[arguments.index("/opt/mast-ci/bin/mast-ci") + 1 :]
os.execve(sys.executable, {MAST_CI!r} + gate_arguments, environment)
"""


class FakeJob:
    def __init__(self, directory, event):
        self.directory, self.workspace, self.outputs = directory, directory / "workspace", {}
        (directory / "bin").mkdir()
        (directory / "bin/docker").write_text(FAKE_DOCKER_SCRIPT)
        (directory / "bin/docker").chmod(0o755)
        self.workspace.mkdir()
        self.write_suite("echo Hello")
        self.environment = build_clean_environment(
            **event.build_environment(directory),
            GITHUB_WORKSPACE=self.workspace,
            RUNNER_TEMP=directory / "temp",
            PATH=os.pathsep.join(
                [str(directory / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
            ),
        )

    def write_suite(self, command, extra_scenarios=""):
        agent = json.dumps({"command": command})
        scenarios = f"  - {{id: greet, input: Hi}}\n{extra_scenarios}"
        text = f"version: 1\ntrials: 1\nagent: {agent}\nscenarios:\n{scenarios}"
        (self.workspace / "mast.yml").write_text(text)

    def start_step(self, step, **inputs):
        inputs["plan"] = self.outputs.get("plan", "")
        return subprocess.Popen(
            ["bash", ROOT / "action/start.sh", step],
            env=self.environment | {f"MAST_INPUT_{name.upper()}": text for name, text in inputs.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def wait_for_step(self, process):
        log = process.communicate(timeout=120)[0]
        assert "Traceback" not in log, log
        if (self.directory / "outputs").exists():
            self.outputs = read_outputs(self.directory / "outputs")
        return process.returncode, log

    def run_step(self, step, **inputs):
        return self.wait_for_step(self.start_step(step, **inputs))

    def read_docker_calls(self):
        return [json.loads(line) for line in (self.directory / "bin/calls.jsonl").read_text().splitlines()]


@pytest.fixture
def job(github, tmp_path):
    return FakeJob(tmp_path, github.create_pull_request_event(github.open_pull_request()))


@pytest.fixture
def job_on_main(github, tmp_path):
    return FakeJob(tmp_path, github.create_push_event())


def test_containers_receive_only_required_secrets_via_environment(job, github):
    job.environment["UNRELATED"] = "not asked for"
    job.run_step("prepare", image="node:22")
    job.run_step("fetch", token=TOKEN)
    job.run_step("setup", setup="true", env="AGENT_KEY=agent-secret")
    job.run_step("gate", api_key="judge-secret", env="AGENT_KEY=agent-secret")
    job.run_step("publish", token=TOKEN)
    build, _, *calls = job.read_docker_calls()
    assert "--build-arg=BASE=node:22" in build["arguments"]
    secrets = (TOKEN, "agent-secret", "judge-secret")
    assert [[secret for secret in secrets if secret in str(call["environment"])] for call in calls] == [
        [TOKEN],
        ["agent-secret"],
        ["agent-secret", "judge-secret"],
        [TOKEN],
    ]
    for arguments in (call["arguments"] for call in calls):
        assert not any(
            text in str(arguments) for text in (*secrets, "UNRELATED", "GITHUB_OUTPUT", "STEP_SUMMARY")
        )
        assert {"--network=host", f"--user={os.getuid()}:{os.getgid()}"} <= set(arguments)
        mounted = [argument.split(":")[1] for argument in arguments if argument.startswith("--volume=")]
        assert mounted == [
            str(job.directory / name) for name in ("workspace", "temp/mast-ci/default/shared", "event.json")
        ]
    assert (job.outputs["verdict"], job.outputs["exit-code"], len(github.comments)) == ("pass", "0", 1)
    assert (job.directory / "summary.md").read_text().count("<!-- mast-ci") == 1


def test_docker_prefixed_variables_neither_leak_nor_configure_client(job):
    secrets = [f"DOCKER_{name}=hub-secret" for name in ("PASSWORD", "PAT", "AUTH_CONFIG", "HOST_PASSPHRASE")]
    job.run_step("prepare")
    job.run_step("setup", setup="true", env="\n".join([*secrets, "DOCKER_CONTEXT=for-the-agent"]))
    call = job.read_docker_calls()[-1]
    assert {"--env=DOCKER_PASSWORD", "--env=DOCKER_CONTEXT=for-the-agent"} <= set(call["arguments"])
    assert "hub-secret" not in str(call["arguments"])
    assert "for-the-agent" not in str(call["environment"])


def test_glob_matches_outside_workspace_are_mounted(job):
    trace = job.directory / "run-1.trace.json"
    trace.write_text('{"version": 1, "steps": [{"kind": "message", "content": "Hello"}]}')
    job.run_step("prepare", command="judge", path=f"{job.directory}/*.trace.json", baseline="none")
    job.run_step("gate")
    assert {str(trace), f"--volume={trace}:{trace}:ro"} <= set(job.read_docker_calls()[-1]["arguments"])


def test_unusable_base_image_reports_both_hints(job):
    exit_code, log = job.run_step("prepare", image="too-old")
    assert exit_code == 2
    assert all(text in log.splitlines()[-1] for text in ("::error", "Python 3.9", "`runner: host`"))


def test_unwritable_tool_cache_is_reported(job):
    job.environment["RUNNER_TOOL_CACHE"] = str(job.workspace / "mast.yml")
    exit_code, log = job.run_step("prepare", runner="host")
    assert (exit_code, log[:7], "mast.yml" in log) == (2, "::error", True)


def test_failed_setup_fails_job_with_workflow_commands_disabled(job):
    job.run_step("prepare")
    exit_code, log = job.run_step("setup", setup="echo '::error::from a package'; exit 7")
    lines = log.splitlines()
    stop = next(line for line in lines if line.startswith("::stop-commands::"))
    assert (
        lines.index(stop) < lines.index("::error::from a package") < lines.index(f"::{stop.split('::')[2]}::")
    )
    assert (exit_code, "exited with 7" in lines[-1]) == (2, True)
    assert "gcc or git, set `image: python:3.15`" in lines[-1]


@pytest.mark.parametrize(
    ("args", "message"), [("--no-such-flag", "No such option"), ("--help", "wrote no results")]
)
def test_command_without_results_fails_despite_stale_results(job, args, message):
    (job.workspace / "old").mkdir()
    (job.workspace / "old/results.json").write_text('{"verdict": "pass"}')
    job.run_step("prepare", args=f"--out old {args}", baseline="none")
    exit_code, log = job.run_step("gate")
    assert (exit_code, "verdict" in job.outputs) == (2, False)
    assert log.splitlines()[-1].startswith("::error") and message in log.splitlines()[-1]


def test_baseline_fetch_failure_is_undecided(job, github):
    github.inject_fault("artifacts", build_error_response(403, "Resource not accessible by integration"))
    job.run_step("prepare")
    job.run_step("fetch", token=TOKEN)
    job.run_step("gate")
    assert (job.outputs["verdict"], job.outputs["exit-code"]) == ("undecided", "3")
    assert "actions: read" in (job.directory / "summary.md").read_text()


def test_publish_failure_does_not_change_verdict(job):
    job.run_step("prepare", baseline="none")
    job.run_step("gate")
    exit_code, log = job.run_step("publish", token="expired")
    assert (exit_code, log.splitlines()[-1][:9], "401" in log) == (0, "::warning", True)


@pytest.mark.parametrize(
    ("command", "args", "artifact"),
    [
        ("exit 1", "", "mast-baseline-default"),
        ("no-such-program", "", "mast-results-default"),
        ("echo Hello", "--scenario greet", "mast-results-default"),
    ],
)
def test_baseline_accepts_failing_results_but_not_undecided_or_partial(job_on_main, command, args, artifact):
    job_on_main.write_suite(command, "  - {id: other, input: Ho}\n")
    job_on_main.run_step("prepare", baseline="none", args=args)
    assert job_on_main.run_step("gate")[0] == 0
    assert job_on_main.outputs["artifact"] == artifact


def test_symlinks_are_removed_from_results(job):
    job.write_suite(
        f"mkdir -p mast-results && ln -s {job.directory}/event.json mast-results/link && echo Hello"
    )
    job.run_step("prepare", baseline="none")
    job.run_step("gate")
    assert job.outputs["verdict"] == "pass"
    assert not (job.workspace / "mast-results/link").is_symlink()


def test_cancelled_job_stops_agent_and_is_undecided(job):
    job.write_suite("touch started; sleep 600")
    job.run_step("prepare", baseline="none")
    gate = job.start_step("gate")
    while not (job.workspace / "started").exists() and gate.poll() is None:
        time.sleep(0.05)
    gate.send_signal(signal.SIGINT)
    job.wait_for_step(gate)
    assert job.outputs["verdict"] == "undecided"


def test_killed_gate_publishes_completed_runs_as_undecided(job, github):
    start_log = job.directory / "starts"
    kill = f"kill -9 $(cat {job.directory}/pid)"
    job.write_suite(
        f'echo . >> {start_log}; [ "$MAST_SCENARIO" = greet ] || {kill}; echo Hi', "  - {id: slow}\n"
    )
    docker = job.directory / "bin/docker"
    docker.write_text(
        FAKE_DOCKER_SCRIPT.replace(
            "\nos.execve",
            f"\nprint(os.getpid(), file=open('{job.directory}/pid', 'w'), flush=True)\nos.execve",
        )
    )
    job.run_step("prepare", baseline="none")
    assert (job.run_step("gate")[0], job.outputs["completed"]) == (2, "false")
    job.run_step("recover")
    job.run_step("publish", token=TOKEN)
    assert (job.outputs["verdict"], start_log.read_text().count(".")) == ("undecided", 2)
    assert "after 1 of 2 runs" in github.comments[0]["body"]


def test_default_image_is_loaded_from_cache(job):
    job.run_step("locate", image="node:22")
    assert "key" not in job.outputs
    job.run_step("locate")
    for is_new in ("true", "false"):
        job.run_step("prepare")
        assert job.outputs["installed"] == is_new
    assert [call["arguments"][0] for call in job.read_docker_calls()] == [
        "build",
        "run",
        "save",
        "load",
        "run",
    ]
    assert job.read_docker_calls()[3]["arguments"][1] == f"--input={job.outputs['path']}"


def test_spec_review_is_published_despite_unreadable_definition(job, github):
    (job.workspace / "agents.py").write_text("from agents import Agent\nhelper = Agent(name='Helper')\n")
    (job.workspace / "broken.py").write_text("from agents import Agent\nother = Agent(\n")
    job.run_step("prepare", command="spec", path="agents.py broken.py")
    assert (job.run_step("gate")[0], job.outputs["exit-code"]) == (0, "2")
    job.run_step("publish", token=TOKEN)
    assert "broken.py" in github.comments[0]["body"]


def test_merge_uses_latest_shard_attempt(job):
    downloads = job.directory / "temp/mast-ci/default/shared/downloads"
    job.write_suite('test "$GITHUB_RUN_ATTEMPT" = 10 && echo Hello')
    uploads = {}
    for attempt in ("1", "10"):
        job.environment["GITHUB_RUN_ATTEMPT"] = attempt
        job.run_step("prepare", baseline="none", args="--shard 1/1")
        job.run_step("gate", env="GITHUB_RUN_ATTEMPT")
        uploads[job.outputs["artifact"]] = (job.workspace / job.outputs["results"]).rename(
            job.directory / attempt
        )
    job.run_step("prepare", command="merge", baseline="none")
    assert len(uploads) == 2
    for name, directory in uploads.items():
        shutil.copytree(directory, downloads / name)
    job.run_step("gate")
    assert job.outputs["verdict"] == "pass"


def test_publish_uses_latest_gate_attempt(job, github):
    job.write_suite('test "$GITHUB_RUN_ATTEMPT" = 2 && echo Hello')
    uploads = {}
    for attempt, output in (("1", "artifact"), ("2", "copy")):
        job.environment["GITHUB_RUN_ATTEMPT"] = attempt
        job.run_step("prepare", baseline="none", against="none")
        job.run_step("gate", env="GITHUB_RUN_ATTEMPT")
        assert job.outputs["artifact"] == "mast-results-default"
        uploads[job.outputs[output]] = (job.workspace / job.outputs["results"]).rename(
            job.directory / attempt
        )
    job.run_step("prepare", command="publish")
    for name, directory in uploads.items():
        shutil.copytree(directory, job.directory / "temp/mast-ci/default/shared/downloads" / name)
    log = job.run_step("publish", token=TOKEN)[1]
    assert log.count("the comment") == 1 and "✅" in github.comments[0]["body"]


def test_spec_changed_without_definitions_publishes_nothing(job):
    (job.workspace / "notes.txt").write_text("Nothing about agents.")
    job.run_step("prepare", command="spec", path="notes.txt", args="--changed", policy="strict")
    assert job.run_step("gate")[0] == 0
    assert (job.outputs["exit-code"], "results" in job.outputs) == ("0", False)


def test_insights_reads_stored_results(job, github):
    for _ in range(2):
        archive = build_zip_archive(
            {"results.json": to_json(make_gated_results(commit=github.advance_main()))}
        )
        github.add_artifact(github.add_run("push", github.main), "mast-baseline-default", archive)
    job.run_step("prepare", command="insights")
    assert job.outputs["comments"] == "false"
    assert "the last 2" in job.run_step("fetch", token=TOKEN)[1]
    assert job.run_step("gate")[0] == 0
    assert (job.outputs["exit-code"], job.outputs["results"]) == ("0", "mast-insights")
    assert (job.workspace / job.outputs["report"]).samefile(job.workspace / "mast-insights/insights.html")
    # Under the gate's name, the upload would overwrite the gate's results of the same run.
    assert job.outputs["artifact"] == "mast-insights-default"
    assert "2 runs" in (job.directory / "summary.md").read_text()


def test_coverage_uploads_its_report_and_posts_no_comment(job):
    job.run_step("prepare", command="coverage", against="none")
    assert job.outputs["comments"] == "false"
    assert job.run_step("gate")[0] == 0
    assert (job.outputs["exit-code"], job.outputs["artifact"]) == ("0", "mast-coverage-default")
    assert (job.workspace / job.outputs["report"]).samefile(job.workspace / "mast-coverage/coverage.html")
    assert "requires `capture: proxy`" in (job.directory / "summary.md").read_text()


def test_merge_without_shards_reports_hint(job):
    job.run_step("prepare", command="merge", name="big", baseline="none")
    exit_code, log = job.run_step("gate")
    assert (exit_code, "same `name` as the shards" in log) == (2, True)
