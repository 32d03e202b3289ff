"""A control that may execute the candidate's code never rules out a regression."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.pull_request import AGENT_SCRIPT, PullRequest, run_git

IMPORT_COMMAND = "python -c 'import desk; print(desk.ANSWER)'"
PACKAGE_FILES = {"src/desk.py": 'ANSWER = "right"\n', "pyproject.toml": '[project]\nname = "desk"\n'}


def assert_not_isolated(pull_request, cause, **env):
    """Assert that the gate blocks, and reports an isolation issue that contains `cause`."""
    exit_code = pull_request.run_against_main(**env)
    control = pull_request.read_results()["control"]
    assert (control["status"], exit_code) in (("doubtful", 3), ("unavailable", 1))
    assert cause in " ".join(issue["cause"] for issue in control["flaws"])
    assert control["flaws"][0]["remedy"] in pull_request.warnings


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    return next(tmp_path.glob("env/lib/*/site-packages")), f"{tmp_path}/env/bin:{os.environ['PATH']}"


def install_editable(site_packages, root):
    (site_packages / "__editable__.desk.pth").write_text(f"{root}/src\n")


def install_from_directory(site_packages, root):
    (site_packages / "desk.py").write_text((root / "src/desk.py").read_text() + "# built\n")
    (site_packages / "other-1.0.dist-info").mkdir()
    (site_packages / "other-1.0.dist-info/direct_url.json").write_text(json.dumps({"url": root.as_uri()}))


def install_wheel(site_packages, root):
    (site_packages / "desk.py").write_text((root / "src/desk.py").read_text() + "# built\n")
    (site_packages / "desk-1.0.dist-info").mkdir()


def install_copy(site_packages, root):
    (site_packages / "desk.py").write_text((root / "src/desk.py").read_text())


def install_symlink(site_packages, root):
    (site_packages / "desk.py").symlink_to(root / "src/desk.py")


@pytest.mark.parametrize(
    "install", [install_editable, install_from_directory, install_wheel, install_copy, install_symlink]
)
def test_installed_candidate_package_breaks_isolation(tmp_path, venv, install):
    pull_request = PullRequest(
        tmp_path / "repo", PACKAGE_FILES, agent={"command": IMPORT_COMMAND}, trials=1, max_extra_runs=4
    )
    pull_request.write_files({"src/desk.py": 'ANSWER = "wrong"\n'})
    install(venv[0], pull_request.root)
    assert_not_isolated(pull_request, "this change", PATH=venv[1])


def test_venv_in_the_working_tree_breaks_isolation_only_with_the_candidate_installed(tmp_path):
    pull_request = PullRequest(tmp_path, PACKAGE_FILES | {".gitignore": ".venv"}, trials=1, max_extra_runs=8)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    variables = {"PATH": f"{tmp_path}/.venv/bin:{os.environ['PATH']}", "VIRTUAL_ENV": tmp_path / ".venv"}
    pull_request.write_files({"rates.sh": "a=0"})
    pull_request.run_against_main(**variables)
    assert pull_request.read_results()["control"]["status"] == "sound"
    install_editable(next(tmp_path.glob(".venv/lib/*/site-packages")), tmp_path)
    pull_request.run_against_main(**variables)
    assert pull_request.read_results()["control"]["status"] == "doubtful"


def test_setup_uses_separate_venv_and_isolates_control(tmp_path, venv):
    site_packages = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    config = {
        "agent": {"command": IMPORT_COMMAND},
        "control": {"setup": f"pip --version && cp src/desk.py {site_packages}"},
    }
    pull_request = PullRequest(tmp_path / "repo", PACKAGE_FILES, trials=1, **config)
    pull_request.write_files(
        {"src/desk.py": 'ANSWER = "wrong"\n', "pyproject.toml": PACKAGE_FILES["pyproject.toml"] + "# new"}
    )
    install_from_directory(venv[0], pull_request.root)
    assert pull_request.run_against_main(PATH=venv[1]) == 1
    assert pull_request.read_results()["control"]["status"] == "sound"
    assert pull_request.read_results()["violations"][0]["rule"] == "regression.control"
    assert "wrong" in (venv[0] / "desk.py").read_text()


@pytest.mark.parametrize("setup", ["/usr/bin/python3 -m pip install .", "uv pip install --system ."])
def test_setup_with_system_install_is_rejected(tmp_path, setup):
    pull_request = PullRequest(tmp_path / "repo", control={"setup": f"exit 0; {setup}"})
    pull_request.write_files({"rates.sh": "a=0"})
    assert_not_isolated(pull_request, "outside the control's environment")


def test_variable_is_redirected_to_checkout_or_reported(tmp_path):
    pull_request = PullRequest(
        tmp_path / "repo", {"agent.sh": AGENT_SCRIPT.replace("./rates.sh", '"$RATES"')}
    )
    pull_request.write_files({"rates.sh": "a=0", "new.sh": "a=0"})
    assert pull_request.run_against_main(RATES=pull_request.root / "rates.sh") == 1
    assert pull_request.read_results()["control"]["status"] == "sound"
    assert_not_isolated(pull_request, "`RATES`", RATES=pull_request.root / "new.sh")


def test_absolute_command_or_symlink_breaks_isolation(tmp_path):
    root = tmp_path / "command"
    pull_request = PullRequest(root, agent={"command": f"cd {root} && sh agent.sh"})
    pull_request.write_files({"rates.sh": "a=0"})
    assert_not_isolated(pull_request, "absolute path")
    (root := tmp_path / "link").mkdir()
    (root / "linked.sh").symlink_to(root / "rates.sh")
    pull_request = PullRequest(root, {"agent.sh": AGENT_SCRIPT.replace("rates.sh", "linked.sh")})
    pull_request.write_files({"rates.sh": "a=0"})
    assert_not_isolated(pull_request, "`linked.sh`")


@pytest.mark.parametrize(
    "name", ["uv.lock", "package.json", "requirements/dev.txt", "Dockerfile", ".github/workflows/ci.yml"]
)
def test_changed_manifest_or_workflow_breaks_isolation(tmp_path, name):
    pull_request = PullRequest(tmp_path / "repo", {name: "uses: x/mast-ci@v1"})
    pull_request.write_files({name: "uses: x/mast-ci@v1\nmodel: worse"})
    assert_not_isolated(pull_request, f"`{name}`", a=0)


def test_artifacts_and_unrelated_workflows_are_ignored(tmp_path):
    files = {
        "rates.sh": "a=0; date >> calls.txt; mkdir -p sent/; date > sent/$$.eml",
        ".github/workflows/docs.yml": "on: {push: master}",
    }
    pull_request = PullRequest(tmp_path / "repo", files)
    artifacts = [
        "__pycache__/a.pyc",
        "old/results.json",
        "run.log",
        "todo.txt",
        "calls.txt",
        "build/lib/a.py",
        "sent/1.eml",
    ]
    pull_request.write_files(dict.fromkeys([*artifacts, ".github/workflows/docs.yml"], ""))
    assert (pull_request.run_against_main(), pull_request.read_results()["control"]["flaws"]) == (3, [])


def test_file_shared_by_check_and_agent_keeps_base_version(tmp_path):
    files = {"agent.sh": "cat prompts/*", "prompts/a.txt": "right"}
    scenarios = [{"id": "a", "expect": {"check": "test -e prompts/a.txt && grep right"}}]
    pull_request = PullRequest(tmp_path / "repo", files, scenarios=scenarios)
    pull_request.write_files({"prompts/a.txt": "wrong"})
    assert (pull_request.run_against_main(), pull_request.read_results()["control"]["status"]) == (1, "sound")


def test_drop_from_baseline_is_undecided_when_control_is_not_isolated(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", {"uv.lock": "old"})
    pull_request("run", "--trials", 3, "--out", "base")
    pull_request.write_files({"uv.lock": "new"})
    assert pull_request.run_against_main("--baseline", "base", a=0) == 3
    assert "the control is not isolated" in pull_request.read_results()["decision"]["reason"]


def test_setup_that_modifies_candidate_environment_aborts_job(tmp_path, venv):
    pull_request = PullRequest(tmp_path / "repo", control={"setup": f"mkdir {venv[0]}/desk-1.0.dist-info"})
    pull_request.write_files({"rates.sh": "a=0"})
    assert pull_request.run_against_main(PATH=venv[1]) != 0
    assert "installed into the environment of this change" in pull_request.read_results()["incomplete"][0]


def test_control_without_passing_runs_is_reported(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", {"rates.sh": "ls *.ke? || exit 1"})
    pull_request.write_files({"rates.sh": "a=0", "secret.key": ""})
    assert pull_request.run_against_main() == 3
    assert "passes here or on main" in pull_request.read_results()["decision"]["reason"]


def test_control_with_only_errors_is_reported(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", agent={"command": "no-such-program"})
    pull_request.update_config(agent={"command": "sh agent.sh"})
    assert pull_request.run_against_main(a=0) == 3
    assert "could not be tried" in pull_request.read_results()["decision"]["reason"]


def test_control_without_proxy_does_not_run_with_denied_tools(tmp_path):
    pull_request = PullRequest(tmp_path / "repo")
    pull_request.update_config(agent={"command": "exit 1", "capture": "proxy"}, tools={"send_mail": "deny"})
    assert_not_isolated(pull_request, "`send_mail`")
    assert pull_request.read_results()["control_runs"] == []


SERVICE_SOURCE = """\
import http.server, json, pathlib, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"output": pathlib.Path("answer.txt").read_text()}).encode())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_service_is_isolated_only_when_started_by_gate(tmp_path):
    agent = {"url": "http://127.0.0.1:{port}/", "start": [sys.executable, "-S", "service.py", "{port}"]}
    files = {"service.py": SERVICE_SOURCE, "answer.txt": "right"}
    scenarios = [{"id": "a", "expect": {"output_contains": "right"}}]
    pull_request = PullRequest(tmp_path / "started", files, agent=agent, scenarios=scenarios, trials=1)
    pull_request.write_files({"answer.txt": "wrong"})
    assert (pull_request.run_against_main(), pull_request.read_results()["control"]["status"]) == (1, "sound")

    server = SERVICE_SOURCE.replace("http.server.HTTPServer", "s = http.server.HTTPServer").replace(
        ".serve_forever()", "; print(s.server_port, flush=True); s.serve_forever()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", server, "0"], cwd=pull_request.root, stdout=subprocess.PIPE
    ) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}/"
            assert_not_isolated(PullRequest(tmp_path / "running", agent={"url": url}), "did not start")
        finally:
            process.kill()


def test_absolute_working_tree_path_in_source_breaks_isolation(tmp_path):
    root = tmp_path / "repo"
    pull_request = PullRequest(root, {"agent.sh": AGENT_SCRIPT.replace("./rates.sh", f"{root}/rates.sh")})
    pull_request.write_files({"rates.sh": "a=0"})
    assert_not_isolated(pull_request, "`agent.sh` has an absolute path to this change's `rates.sh`")


def test_base_is_checked_out_once_without_baseline(tmp_path):
    git_log = tmp_path / "git.log"
    pull_request = PullRequest(tmp_path / "repo")
    pull_request.write_files({"rates.sh": "a=0"})
    assert pull_request.run_against_main(GIT_TRACE=git_log) == 1
    assert git_log.read_text().count("built-in: git read-tree --reset -u") == 1


def test_passing_change_checks_out_no_unrelated_file(tmp_path):
    log = tmp_path / "smudged"
    files = {".gitattributes": "*.bin filter=log\n", "model.bin": "weights", "notes.txt": "one"}
    pull_request = PullRequest(tmp_path / "repo", files, trials=1)
    run_git(pull_request.root, "config", "filter.log.smudge", f"echo %f >> {log}; cat")
    pull_request.write_files({"notes.txt": "two"})
    assert pull_request.run_against_main() == 0 and not log.exists()
    pull_request.write_files({"agent.sh": "echo wrong"})
    assert pull_request.run_against_main() == 1 and log.read_text() == "model.bin\n"
