"""Tests of the scheduled workflow under act, with a fake GitHub API and artifact action."""

import io
import json
import zipfile
from random import Random

from mast_ci.results.store import to_json
from tests.action.act import WORKFLOWS, ActRunner
from tests.support.github_server import GitHubServer, build_zip_archive
from tests.support.histories import generate_known_effects


def test_scheduled_workflow_detects_change_point_in_stored_results(act_home, tmp_path):
    with GitHubServer() as github:
        commits = []
        for results in generate_known_effects(Random(1), commits=8, step_at=4):
            commits.append(sha := github.advance_main())
            stored = to_json(results.model_copy(update={"commit": sha, "verdict": "fail"}))
            github.add_artifact(
                github.add_run("push", sha),
                "mast-baseline-default",
                build_zip_archive({"results.json": stored}),
            )
        act = ActRunner(act_home, github, tmp_path)
        (act.project / "mast.yml").write_text("owners: {FC3: Evaluation team}\n")
        assert act.run_workflow(
            (WORKFLOWS / "insights.yml").read_text(), github.create_main_event("schedule")
        ).passed
    uploaded = github.artifacts[-1]
    assert (uploaded["name"], github.comments) == ("mast-insights-default", [])
    archive = zipfile.ZipFile(io.BytesIO(github.archives[uploaded["id"]]))
    assert f"at commit <code>{commits[4][:7]}</code>" in archive.read("insights.html").decode()
    assert json.loads(archive.read("insights.json"))["backlog"][0]["owner"] == "Evaluation team"
