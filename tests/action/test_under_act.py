"""Runs complete workflows with `runner: host`. GitHub's API and the cache and artifact actions are fakes."""

import json
import shutil

import yaml

from tests.action.act import WORKFLOWS, build_workflow, copy_action
from tests.support.github_server import FORK, READ_ONLY_TOKEN, TOKEN, GitHubServer
from tests.support.model_server import ModelServer

BUG = {"REFUND_DESK_BUG": "1"}
JUDGE_KEY = "sk-judge-key-0123456789abcdef"

LOCAL_ACTION = build_workflow(
    {"uses": "./", "id": "mast", "with": {"runner": "host"}},
    {
        "if": "${{ !cancelled() }}",
        "run": "echo OUTPUTS ${{ steps.mast.outputs.verdict }} ${{ steps.mast.outputs.pass-rate }} "
        "$(ls ${{ steps.mast.outputs.junit }})",
    },
)


def load_example(name, **inputs):
    """Return the example workflow `name`, with `inputs` added to each use of the Action."""
    return add_action_inputs((WORKFLOWS / name).read_text(), **inputs)


def add_action_inputs(text, **inputs):
    workflow = yaml.safe_load(text)
    workflow["on"] = workflow.pop(True)
    for job in workflow["jobs"].values():
        for step in job["steps"]:
            if step.get("uses", "").startswith("YOUR-ORG/"):
                step["with"] |= inputs
    return yaml.safe_dump(workflow)


def append_text(file, text):
    file.write_text(file.read_text() + text)


def list_artifact_names(github):
    return [artifact["name"] for artifact in github.artifacts]


def test_local_action_updates_comment_and_fails_on_violation(act, github):
    copy_action(act.project)
    first = act.run_workflow(LOCAL_ACTION, github.create_pull_request_event(github.open_pull_request()))
    assert first.passed
    assert "OUTPUTS pass 1 mast-results/junit.xml" in first.log
    (comment,) = github.comments
    assert f"/artifacts/{github.artifacts[0]['id']})" in comment["body"]

    second = act.run_workflow(
        LOCAL_ACTION, github.create_pull_request_event(github.open_pull_request()), env=BUG
    )
    assert not second.passed
    assert "OUTPUTS fail 0." in second.log
    assert github.comments == [comment]
    assert "FM-3.3" in comment["body"].splitlines()[1]
    assert list_artifact_names(github) == ["mast-results-default"] * 2


def test_fork_is_undecided_until_maintainer_pushes_commit(act, github):
    suite = act.project / "mast.yml"
    suite.write_text(suite.read_text().replace("agent:\n", "agent:\n  requires: [OPENAI_API_KEY]\n"))
    workflow = load_example("gate.yml", runner="host", setup="")
    pull = github.open_pull_request(8, source=FORK, branch="main")
    trigger = github.create_pull_request_event(pull)
    fork_result = act.run_workflow(workflow, trigger, token=READ_ONLY_TOKEN)
    assert not fork_result.passed
    assert all(text in fork_result.log for text in ("Verdict undecided", "workflow_run"))
    assert github.comments == []

    assert act.run_workflow(
        load_example("fork-comments.yml"), github.create_workflow_run_event(trigger)
    ).passed
    (comment,) = github.comments
    assert (comment["pull"], "OPENAI_API_KEY" in comment["body"]) == (8, True)

    reviewed = github.create_push_event(pull["head"]["sha"], "reviewed/8")
    assert act.run_workflow(workflow, reviewed, secrets={"OPENAI_API_KEY": "sk-agent-key-0123456789"}).passed
    assert github.comments == [comment]
    assert "✅" in comment["body"].splitlines()[0]
    assert "mast-baseline-default" not in list_artifact_names(github)


def test_judge_gets_key_and_cache_while_setup_and_agent_get_no_secret(act, github, tmp_path):
    (act.project / "mast.yml").write_text(
        f"version: 1\ntrials: 1\nagent:\n  command: env > {tmp_path}/agent.env; echo Hello\n"
        "judge: {scope: all}\nscenarios:\n  - {id: greet, input: Hi}\n"
    )
    with ModelServer() as model:
        inputs = {"runner": "host", "setup": f"env > {tmp_path}/setup.env", "base-url": model.url}
        run_options = {
            "secrets": {"MAST_JUDGE_API_KEY": JUDGE_KEY, "OPENAI_API_KEY": "sk-agent-key-0123456789"},
            "variables": {"MAST_JUDGE_MODEL": "some-model"},
            "env": {"GH_TOKEN": TOKEN},
        }
        for _ in range(2):
            event = github.create_pull_request_event(github.open_pull_request())
            assert act.run_workflow(load_example("gate.yml", **inputs), event, **run_options).passed
    assert [request.headers["authorization"] for request in model.requests] == [f"Bearer {JUDGE_KEY}"]
    for environment_dump in ((tmp_path / name).read_text() for name in ("setup.env", "agent.env")):
        assert "OPENAI_API_KEY=sk-agent-key" in environment_dump
        withheld = (TOKEN, JUDGE_KEY, "GITHUB_ENV=", "GITHUB_OUTPUT=", "GITHUB_PATH=", "tool_cache/mast-ci")
        assert [text for text in withheld if text in environment_dump] == []


def test_gates_comment_separately_and_invalid_config_is_annotated(act, github, tmp_path):
    for name in ("billing", "support"):
        shutil.copytree(act.project, tmp_path / "agents" / name)
    shutil.move(tmp_path / "agents", act.project)
    append_text(act.project / "agents/support/mast.yml", "trails: 5\n")
    result = act.run_workflow(
        load_example("several-gates.yml"), github.create_pull_request_event(github.open_pull_request())
    )
    assert not result.passed
    assert any("::error" in line and "Did you mean 'trials'?" in line for line in result.log.splitlines())
    (comment,) = github.comments
    assert comment["body"].endswith("<!-- mast-ci: agents/billing -->")


def test_merge_job_owns_verdict_comment_and_baseline(act, github):
    assert act.run_workflow(load_example("shards.yml"), github.create_push_event()).passed
    shards = ["mast-shard-default.1-of-2", "mast-shard-default.2-of-2"]
    assert sorted(list_artifact_names(github)) == ["mast-baseline-default", *shards]

    result = act.run_workflow(
        load_example("shards.yml"), github.create_pull_request_event(github.open_pull_request()), env=BUG
    )
    assert (result.passed, result.log.count("Job succeeded"), result.log.count("Job failed")) == (False, 2, 1)
    assert len(github.find_requests("POST .*/comments")) == 1
    assert all(text in github.comments[0]["body"] for text in ("the base commit", "FM-3.3"))


def test_judge_command_accepts_glob(act, github):
    trace = {
        "version": 1,
        "task": "Greet",
        "steps": [{"kind": "message", "role": "assistant", "content": "Hello"}],
    }
    outcome = {"trace": "traces/deep/a b.json", "passed": True}
    script = act.project / "run-evals.sh"
    script.write_text(
        f"mkdir -p traces/deep\necho '{json.dumps(trace)}' > 'traces/deep/a b.json'\n"
        f"echo '{json.dumps(outcome)}' > outcomes.jsonl\n"
    )
    script.chmod(0o755)
    assert act.run_workflow(
        load_example("judge-traces.yml"), github.create_pull_request_event(github.open_pull_request())
    ).passed
    assert list_artifact_names(github) == ["mast-results-evals"]


def test_enterprise_workflow_uploads_baseline(act):
    server = {"GITHUB_SERVER_URL": "https://git.example.com"}
    with GitHubServer("/api/v3") as act.github:
        github = act.github
        assert act.run_workflow(
            load_example("enterprise-server.yml"), github.create_push_event(), env=server
        ).passed
        assert list_artifact_names(github) == ["mast-baseline-default"]
        assert act.run_workflow(
            load_example("enterprise-server.yml"), github.create_merge_group_event(github.main), env=server
        ).passed
        assert len(github.find_requests("GET /api/v3/.*/zip")) == 1
