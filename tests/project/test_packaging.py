"""The installed package works away from the checkout."""

import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.action.act import copy_action
from tests.support.command import ROOT, build_clean_environment


def run_command(*command, cwd, **env):
    process = subprocess.run(
        command, cwd=cwd, env=build_clean_environment(**env), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_with_its_presets_and_templates(tmp_path, source):
    checkout, site, project = (tmp_path / name for name in ("checkout", "site", "project"))
    copy_action(checkout)
    sources = {file.relative_to(checkout).as_posix() for file in checkout.rglob("*") if file.is_file()}
    shutil.copy(ROOT / ".gitignore", checkout)
    pip = (sys.executable, "-m", "pip", "-q")
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        run_command(*pip, "wheel", *offline, "-w", tmp_path, checkout, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Release"]):
            run_command("git", *arguments, cwd=checkout)
        package = f"git+{checkout.as_uri()}"
    run_command(*pip, "install", *offline, "--no-compile", "--target", site, package, cwd=tmp_path)
    shutil.rmtree(checkout)

    used = run_command(
        sys.executable, "-c", "import mast_ci; print(mast_ci.__file__)", cwd=tmp_path, PYTHONPATH=site
    )
    assert used.startswith(str(site))
    run_command(site / "bin/mast-ci", "init", project, cwd=tmp_path, PYTHONPATH=site)
    run_command(site / "bin/mast-ci", "run", "--policy", "strict", cwd=project, PYTHONPATH=site)
    assert "passed" in (project / "mast-results/comment.md").read_text()
    assert (project / "mast-results/report.html").is_file()
    with tarfile.open(project / ".github/actions/mast-ci/mast-ci.tar.gz") as local_action:
        assert set(local_action.getnames()) == sources
