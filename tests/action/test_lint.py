import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mast_ci.files import write_atomically
from mast_ci.scaffold.action_source import LOCAL_ACTION
from mast_ci.scaffold.project import DependencySetup, ProjectLayout
from mast_ci.scaffold.rendering import render_workflow_files
from tests.action.act import WORKFLOWS, require_tool
from tests.support.command import ROOT
from tests.support.pull_request import run_git

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
OWN_ACTION_PREFIXES = ("YOUR-ORG/", "./")
INSTALL_COMMANDS = [
    *(("pip", None), ("pip", "pip install -e ."), ("uv", "uv sync --locked"), ("poetry", "poetry install")),
    *(("npm", None), ("npm", "npm ci"), ("pnpm", "pnpm install"), ("yarn", "yarn install")),
]


@pytest.fixture(scope="module")
def workflows(tmp_path_factory):
    """The example workflows, this repository's own, and those that `init` writes for each toolchain."""
    directory = tmp_path_factory.mktemp("workflows")
    run_git(directory, "init", "-q")
    for index, (tool_name, command) in enumerate(INSTALL_COMMANDS):
        python = "3.10" if tool_name in ("pip", "uv", "poetry") else None
        dependencies = DependencySetup(
            tool_name, command, "my agent: 2", command and "my agent: 2/lock", python
        )
        project = ProjectLayout(directory / f"my agent: {index}", directory, "1.0", dependencies)
        action = "YOUR-ORG/mast-ci@v1" if index else LOCAL_ACTION
        for file, text in render_workflow_files(project, action, ["A_API_KEY"] * (index % 2)).items():
            write_atomically(file, text)
    own_workflows = (file for root in (directory, ROOT) for file in root.glob(".github/workflows/*.yml"))
    return [*own_workflows, *WORKFLOWS.glob("[!.]*.yml")]


def assert_command_succeeds(*command):
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_workflows_pass_actionlint(workflows):
    # Version 3 is the only one that Enterprise Server supports.
    # The example of a weekly workflow calls a file that only a user's repository has.
    ignored = ('"actions/upload-artifact@v3', 'reusable workflow file for "./.github/workflows/mast-ci.yml"')
    assert_command_succeeds(require_tool("actionlint"), *(f"-ignore={text}" for text in ignored), *workflows)


def test_workflows_pass_zizmor(workflows):
    zizmor = shutil.which("zizmor", path=Path(sys.executable).parent) or require_tool("zizmor")
    assert_command_succeeds(zizmor, "--offline", "--no-config", "--persona=pedantic", "action.yml")
    assert_command_succeeds(
        zizmor, "--offline", "--strict-collection", "--config=.github/zizmor.yml", *workflows
    )


def test_scripts_pass_shellcheck():
    assert_command_succeeds(require_tool("shellcheck"), *(ROOT / "action").rglob("*.sh"), ROOT / ".ci/run")


def test_workflows_use_only_declared_inputs(workflows):
    jobs = [job for file in workflows for job in yaml.safe_load(file.read_text())["jobs"].values()]
    uses = [
        step
        for job in jobs
        for step in job.get("steps", ())
        if step.get("uses", "").startswith(OWN_ACTION_PREFIXES)
    ]
    assert len(uses) > len(INSTALL_COMMANDS)
    assert {name for step in uses for name in step["with"]} <= set(ACTION["inputs"])


def test_secrets_are_passed_only_to_required_steps():
    def find_steps_with(secret):
        return [step["name"] for step in ACTION["runs"]["steps"] if f"inputs.{secret}" in str(step)]

    assert find_steps_with("api-key") == ["Run the gate", "Report the runs of a gate that was killed"]
    assert find_steps_with("token") == [
        "Download the results to merge or publish",
        "Fetch the baseline",
        "Publish the comment",
    ]
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])


def test_upload_and_publish_run_after_timeout():
    steps = {step["name"]: step for step in ACTION["runs"]["steps"]}
    assert all(
        steps[name]["if"].startswith("always()") for name in ("Upload the results", "Publish the comment")
    )


def test_workflows_set_no_timeout_on_the_actions_step(workflows):
    """A step's timeout also cancels the `always()` steps of a composite action."""
    jobs = [job for file in workflows for job in yaml.safe_load(file.read_text())["jobs"].values()]
    action_steps = [
        step
        for job in jobs
        for step in job.get("steps", ())
        if step.get("uses", "").startswith(OWN_ACTION_PREFIXES)
    ]
    assert action_steps and not any("timeout-minutes" in step for step in action_steps)


def test_each_action_is_used_at_one_major_version(workflows):
    """Catches a pin that an update missed. Enterprise Server's example needs an older version."""
    majors = {}
    for file in (ROOT / "action.yml", *workflows, *ROOT.glob("docs/*.md")):
        for name, major in re.findall(
            r"uses: ([\w-]+/[\w-]+)\S*@(?:\w{40} # )?v(\d+)(?!\d*-node)", file.read_text()
        ):
            majors.setdefault(name, set()).add(major)
    assert {"actions/upload-artifact", "actions/download-artifact", "astral-sh/setup-uv"} <= majors.keys()
    assert {name: versions for name, versions in majors.items() if len(versions) > 1} == {}


def test_gate_workflows_have_no_schedule(workflows):
    triggers = [yaml.safe_load(file.read_text())[True] for file in workflows]
    assert [trigger for trigger in triggers if "pull_request" in trigger and "schedule" in trigger] == []


def test_docs_list_all_inputs_and_outputs():
    docs = (ROOT / "docs/ci.md").read_text()
    assert [name for name in (*ACTION["inputs"], *ACTION["outputs"]) if f"| `{name}`" not in docs] == []


def test_constraints_satisfy_package_requirements():
    lines = (ROOT / "action/constraints.txt").read_text().splitlines()
    pins = dict(line.split(" ;")[0].split("==") for line in lines if not line.startswith("#"))
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(text)
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin and pin in requirement.specifier, f"renew action/constraints.txt for {text}"


def test_steps_import_only_standard_library():
    assert_command_succeeds(sys.executable, "-B", "-E", "-S", "-c", "import action.steps")
