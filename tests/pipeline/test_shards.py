import json
import re

import pytest

from tests.support.command import mast_ci
from tests.support.model_server import NO_FINDINGS, ModelServer, make_finding
from tests.support.project import Project

SUITE = [{"id": f"s{number}", "expect": {"output_equals": "ok"}} for number in range(7)]


def summarize_results(directory):
    results = json.loads((directory / "results.json").read_text())
    runs = [(run["scenario"], run["trial"], run["outcome"], run["extra"]) for run in results["runs"]]
    assert all((directory / run["trace"]).is_file() for run in results["runs"])
    return results["verdict"], runs, re.sub(r"→ [\d.]+ s a run", "", (directory / "comment.md").read_text())


@pytest.fixture(scope="module")
def sharded_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    Project(directory, "", SUITE, {"command": "echo ok"}, trials=3)("run", "--out", "main")
    project = Project(directory, "", SUITE, {"command": "test $MAST_SCENARIO = s4 || echo ok"}, trials=3)
    for index in (1, 2, 3):
        project("run", "--baseline", "main", "--shard", f"{index}/3", "--out", f"shards/{index}")
    return project


def test_merged_shards_match_unsharded_verdict_and_comment(sharded_project):
    assert sharded_project("run", "--baseline", "main", "--out", "whole").returncode == 1
    assert sharded_project("merge", "shards", "--baseline", "main", "--out", "joined").returncode == 1
    assert summarize_results(sharded_project.directory / "joined") == summarize_results(
        sharded_project.directory / "whole"
    )
    sizes = [
        len({run["scenario"] for run in sharded_project.read_results(f"shards/{n}")["runs"]})
        for n in (1, 2, 3)
    ]
    assert sizes == [3, 2, 2]


@pytest.mark.parametrize(
    ("shard_paths", "expected_message"),
    [
        (["shards/1", "shards/3"], "2/3 is missing"),
        (["shards/1", "shards/2"], "3/3 is missing"),
        (["shards", "shards/1"], "1/3 was passed 2 times"),
        (["shards", "main"], "not shards of one suite"),
    ],
)
def test_missing_duplicate_or_unrelated_shard_is_undecided(sharded_project, shard_paths, expected_message):
    process = sharded_project("merge", *shard_paths, "--baseline", "main")
    assert process.returncode == 3 and expected_message in process.stdout


@pytest.mark.parametrize("out", ["parts", "parts/joined"])
def test_merge_ignores_previous_merge_output(tmp_path, out):
    project = Project(tmp_path, "", SUITE[:2], {"command": "echo $ANSWER"})
    for answer, exit_code in (("ok", 0), ("wrong", 1)):
        for index in (1, 2):
            project("run", "--shard", f"{index}/2", "--out", f"parts/{index}", ANSWER=answer)
        assert project("merge", "parts", "--out", out).returncode == exit_code


def test_shards_without_baseline_leave_suspected_regression_undecided(sharded_project):
    for index in (1, 2):
        sharded_project("run", "--shard", f"{index}/2", "--out", f"no-baseline/{index}")
    process = sharded_project("merge", "no-baseline", "--baseline", "main")
    assert process.returncode == 3 and "regression in `s4`" in process.stdout


def test_merge_rejects_conflicting_policies(sharded_project):
    sharded_project("run", "--baseline", "main", "--shard", "1/3", "--policy", "advisory", "--out", "lenient")
    merge = ("merge", "lenient", "shards/2", "shards/3", "--baseline", "main")
    process = sharded_project(*merge)
    assert process.returncode == 2 and "different policies" in process.stderr
    assert sharded_project(*merge, "--policy", "default").returncode == 1


def test_merge_refuses_to_overwrite_shard(sharded_project):
    process = sharded_project("merge", "shards", "--out", "shards/1")
    assert process.returncode == 2 and sharded_project.read_results("shards/1")["shard"]["index"] == 1


def test_regression_found_by_new_judge_is_preserved_by_merge(tmp_path):
    def build_response(request):
        return (
            {"findings": [make_finding("FM-3.1", "I give up", 2)]}
            if "I give up" in request.user_prompt
            else NO_FINDINGS
        )

    project = Project(tmp_path, "", SUITE[:4], {"command": "echo $ANSWER; exit 1"}, trials=3)
    project("run", "--out", "main", ANSWER="No luck")
    with ModelServer(build_response) as server:
        run = ("run", "--baseline", "main", "--model", "any", "--base-url", server.url)
        assert project(*run, "--out", "whole", ANSWER="I give up").returncode == 1
        for index in (1, 2):
            project(*run, "--shard", f"{index}/2", "--out", f"shards/{index}", ANSWER="I give up")
    merged = project("merge", "shards", "--baseline", "main", "--out", "joined")
    assert merged.returncode == 1 and "judged again" in merged.stdout
    rules = [
        {violation["rule"] for violation in project.read_results(out)["violations"]}
        for out in ("whole", "joined")
    ]
    assert "regression.fatal.FM-3.1" in rules[0] & rules[1]
    assert project("gate", "joined", "--baseline", "main").returncode == 1


def test_judged_traces_merge_with_more_shards_than_files(tmp_path):
    chat = [{"role": "user", "content": "Say hello"}, {"role": "assistant", "content": "Hello."}]
    (tmp_path / "logs").mkdir()
    for name in "abc":
        (tmp_path / f"logs/{name}.json").write_text(json.dumps(chat))
    (tmp_path / "labels.csv").write_text("trace,task_id,passed\nlogs/a.json,t,yes\nlogs/b.json,t,no\n")
    judge = ("judge", "logs", "--outcomes", "labels.csv")
    mast_ci(*judge, "--out", "whole", cwd=tmp_path)
    for index in (1, 2, 3, 4):
        mast_ci(*judge, "--shard", f"{index}/4", "--out", f"shards/{index}", cwd=tmp_path)
    assert mast_ci("merge", "shards", "--out", "joined", cwd=tmp_path).returncode == 1
    assert summarize_results(tmp_path / "joined") == summarize_results(tmp_path / "whole")
