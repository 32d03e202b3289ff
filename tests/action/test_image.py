"""Tests the Dockerfile and `runner: container` with buildah. Opt-in: see docs/ci.md."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.action.act import FAKES_DIRECTORY, build_workflow, require_tool
from tests.action.test_control import create_shallow_clone
from tests.support.github_server import TOKEN

ROOT_FILESYSTEM = os.environ.get("MAST_CI_TEST_ROOTFS")
pytestmark = pytest.mark.skipif(
    not ROOT_FILESYSTEM, reason="set MAST_CI_TEST_ROOTFS to a Debian tree from debootstrap, and run as root"
)

# The agent's click version and PYTHONPATH would both break mast-ci if it were not isolated from them.
PROBE = """
import click, os, shutil, sys
assert sys.version_info[:2] == (3, 11) and "/opt/mast-ci" not in os.environ["PATH"]
assert click.__version__ == "7.1.2" and shutil.which("tabulate")
assert os.getuid() == 1001 and not os.access("/opt/mast-ci/bin/as-project", os.W_OK)
assert not [name for name in os.environ if "TOKEN" in name or "API_KEY" in name or name == "GITHUB_ENV"]
print("All assertions passed")
"""
# `after` fails if the agent's detached process has survived it.
ENVIRONMENT_CONFIG = """
trials: 1
workspace: fixture
services:
  files:
    start: python -m http.server --bind 127.0.0.1 {port}
    env: {FILES_URL: "http://127.0.0.1:{port}"}
agent:
  command: |
    setsid env -i sleep 600 >/dev/null 2>&1 &
    echo $! > ../detached.pid
    python -c "import urllib.request as r; r.urlretrieve('$FILES_URL/served.txt', 'answer.txt')"
  after: '! grep -qs sleep /proc/$(cat "$MAST_WORKDIR/../detached.pid")/cmdline'
scenarios:
  - {id: download, must_pass: true, expect: {check: grep right answer.txt}}
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory, python_mirror):
    """The directory of the fake `docker`, with one base image that has Python 3.11 and two without Python.

    The images download the gate's Python from a loopback mirror.
    """
    home = tmp_path_factory.mktemp("docker")
    (home / "docker").write_text(
        f"#!/bin/sh\nexec '{sys.executable}' '{FAKES_DIRECTORY / 'docker.py'}' \"$@\"\n"
    )
    (home / "docker").chmod(0o755)

    def run_buildah(*arguments):
        store = ["--storage-driver=vfs", f"--root={home / 'storage'}", f"--runroot={home / 'run'}"]
        return subprocess.check_output([require_tool("buildah"), *store, *arguments], text=True).strip()

    base = run_buildah("from", "scratch")
    run_buildah("add", base, ROOT_FILESYSTEM, "/")
    # pip in the image needs this machine's CA certificates.
    run_buildah("copy", base, "/etc/ssl/certs/ca-certificates.crt", "/etc/host-ca.crt")
    run_buildah(
        "config", "--env=PIP_CERT=/etc/host-ca.crt", "--env=PATH=/usr/local/bin:/usr/bin:/usr/sbin", base
    )
    run_buildah("config", *(f"--env={name}={value}" for name, value in python_mirror.items()), base)
    run_buildah("commit", base, "default-base")
    run_buildah("run", "--isolation=chroot", base, "--", "apt-get", "purge", "-y", "--autoremove", "python3*")
    run_buildah("commit", base, "no-python")
    run_buildah("run", "--isolation=chroot", base, "--", "rm", "/usr/bin/apt-get")
    run_buildah("commit", "--rm", base, "no-python-no-apt")
    yield home
    run_buildah("rmi", "--all", "--force")


@pytest.fixture
def run_action(act, github, engine, monkeypatch):
    monkeypatch.setenv("PATH", f"{engine}{os.pathsep}{os.environ['PATH']}")

    def run_action(event=None, **inputs):
        event = event or github.create_pull_request_event(github.open_pull_request())
        workflow = build_workflow(
            {"run": "chown -R 1001:1001 ."}, {"uses": "YOUR-ORG/mast-ci@v1", "with": inputs}
        )
        return act.run_workflow(workflow, event, env={"FAKE_DOCKER_HOME": engine}, timeout=1800)

    return run_action


def test_image_blocks_example_regression(run_action, github):
    assert not run_action(env="REFUND_DESK_BUG=1").passed
    assert "FM-3.3" in github.comments[0]["body"]


def test_control_runs_in_image(run_action, act, github, tmp_path):
    shutil.rmtree(act.project)
    # git rejects a repository owned by another user. On a real runner, the job's user owns the workspace.
    (act.home / "config/git").mkdir(parents=True, exist_ok=True)
    (act.home / "config/git/config").write_text("[safe]\ndirectory = *\n")
    event, _ = create_shallow_clone(tmp_path, github, act.project, control=True)
    assert not run_action(event).passed
    assert " on main and 0 of " in github.comments[0]["body"]


def test_workspace_and_services_run_in_image(run_action, act, github):
    (act.project / "fixture").mkdir()
    (act.project / "fixture/answer.txt").write_text("old\n")
    (act.project / "served.txt").write_text("wrong\n")
    (act.project / "mast.yml").write_text(ENVIRONMENT_CONFIG)
    assert not run_action().passed
    assert "-old\n+wrong" in github.comments[0]["body"]
    assert "`after`" not in github.comments[0]["body"]


def test_image_runs_without_action(act, engine):
    def run_docker(*arguments):
        command = [engine / "docker", arguments[0], "--network=host", *arguments[1:]]
        return subprocess.run(command, env=os.environ | {"FAKE_DOCKER_HOME": str(engine)}).returncode

    assert run_docker("build", "--tag=alone", act.home / "mast-ci") == 0
    os.chown(act.project, 1001, 1001)
    options = ["--user=1001:1001", "--env=HOME=/tmp", f"--volume={act.project}:/work", "--workdir=/work"]
    assert run_docker("run", *options, "alone", "mast-ci", "run") == 0
    assert (act.project / "mast-results/junit.xml").stat().st_uid == 1001
    version_check = """
        python3 -V | grep -F 3.11. && python -V | grep -F 3.11. && ! command -v python3.15 &&
        /opt/mast-ci/bin/python -V | grep -F 3.15.
    """
    assert run_docker("run", *options, "alone", "sh", "-c", version_check) == 0


def test_setup_installs_agent_packages_as_non_root_on_base_without_python(run_action, act, github, engine):
    (act.project / "requirements.txt").write_text("click==7.1.2\ntabulate\n")
    (act.project / "probe.py").write_text(PROBE)
    (act.project / "lib").mkdir()
    (act.project / "lib/yaml.py").write_text("raise SystemExit('mast-ci read PYTHONPATH')")
    (act.project / "mast.yml").write_text(
        "version: 1\ntrials: 1\nagent: {command: python probe.py}\nscenarios:\n  - {id: probe, input: Go}\n"
    )
    inputs = {"image": "no-python", "setup": "pip install -r requirements.txt", "env": "PYTHONPATH=lib"}
    assert run_action(**inputs, **{"api-key": "sk-judge-key-0123456789"}).passed
    assert len(github.comments) == 1
    calls = Path(engine, "calls.jsonl").read_text()
    assert not any(secret in calls for secret in (TOKEN, "sk-judge-key"))


def test_missing_dependency_reports_both_hints(run_action, act, github):
    (act.project / "desk.py").write_text("import pydantic\n")
    assert not run_action().passed
    assert all(hint in github.comments[0]["body"] for hint in ("`setup`", "runner: host"))


def test_base_without_installable_python_fails_with_hint(run_action):
    result = run_action(image="no-python-no-apt")
    assert not result.passed
    assert all(text in result.log for text in ("has no Python 3.9 or later", "`runner: host`"))
