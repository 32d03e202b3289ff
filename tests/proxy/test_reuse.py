"""`reuse`: model calls are live only from the first request that differs from the baseline's."""

import json
import time
import uuid

import pytest

from mast_ci.ci.artifacts import get_baseline_rejection_reason
from mast_ci.proxy.recording import Recording
from mast_ci.proxy.reuse import ReuseBaseline, collect_volatile_values
from mast_ci.proxy.volatile import VolatileValueScanner
from tests.support.capture import (
    EXAMPLE_AGENT_PRELUDE,
    TASK,
    InProcessProject,
    capture_agent,
    post_chat,
    send_request,
)
from tests.support.command import ROOT
from tests.support.model_server import RawResponse, make_error_response
from tests.support.pull_request import run_git
from tests.support.scripted_model import SUCCESS_ANSWER, ScriptedModel, build_reply

AGENT_SCRIPT = EXAMPLE_AGENT_PRELUDE + "note('ran'); print(desk.answer(sys.stdin.read()))"
SCENARIO = {"id": "one", "input": TASK, "expect": {"output_contains": "issued"}}


def build_user_message(text):
    return {"role": "user", "content": f"{TASK} {text}"}


@pytest.fixture
def run_with_reuse(proxy, live, model):
    """Record two trials of `baseline_agent`, and return which calls of a third trial were reused."""

    def run_trials(baseline_agent, candidate_agent=None, environment=None):
        trials = [
            capture_agent(proxy, baseline_agent, live, reusable=ReuseBaseline()).reusable_calls
            for _ in range(2)
        ]
        recordings = [
            Recording(version=1, scenario="one", trial=1, outcome="passed", calls=calls) for calls in trials
        ]
        reusable = ReuseBaseline(
            recordings[0],
            [collect_volatile_values(entry, VolatileValueScanner(ROOT)) for entry in recordings],
        )
        model.requests.clear()
        capture = capture_agent(
            proxy, candidate_agent or baseline_agent, environment or live, reusable=reusable
        )
        reused = [entry.reused_seconds is not None for entry in capture.exchanges]
        assert environment or len(model.requests) == reused.count(False)
        return reused

    return run_trials


def test_everything_after_the_first_difference_is_live(run_with_reuse):
    def create_agent(*texts):
        return lambda variables: [post_chat(variables, build_user_message(text)) for text in texts]

    assert run_with_reuse(create_agent("a", "b", "c"), create_agent("a", "x", "c")) == [True, False, False]
    assert run_with_reuse(create_agent("a", "b"), create_agent("b", "a", "a")) == [True, True, False]


@pytest.mark.parametrize(
    "change",
    [
        {"body": {"model": "other"}},
        {"body": {"seed": 2}},
        {"body": {"seed": True}},
        {"body": {"user": "someone"}},
        {"body": {"messages": [build_user_message("on 2026-03-06, ticket 12345678")]}},
        {"body": {"messages": [build_user_message("on 2026-03-05, ticket 12345679")]}},
        {"query": "?api-version=2025-01-01"},
        {"headers": {"Anthropic-Beta": "tools-2025-01-01"}},
        {"headers": {"X-Route": "cheap"}},
        {"path": "/other/chat/completions"},
    ],
)
def test_any_change_that_the_provider_could_see_is_live(run_with_reuse, change):
    def create_agent(body=(), query="?api-version=2024-01-01", headers=(), path="/chat/completions"):
        body = {
            "model": "m",
            "seed": 1,
            "messages": [build_user_message("on 2026-03-05, ticket 12345678")],
            **dict(body),
        }
        headers = {"Anthropic-Beta": "tools-2024-01-01", **dict(headers)}
        return lambda variables: send_request(variables["OPENAI_BASE_URL"] + path + query, body, headers)

    assert run_with_reuse(create_agent(), create_agent(**change)) == [False]


def test_another_upstream_is_live(run_with_reuse, live):
    with ScriptedModel() as other:
        assert run_with_reuse(post_chat, post_chat, live | {"OPENAI_BASE_URL": other.url}) == [False]
        assert len(other.requests) == 1


def test_api_keys_proxy_url_and_volatile_values_do_not_prevent_reuse(run_with_reuse):
    def create_agent(key, day):
        def run_agent(variables):
            url = variables["OPENAI_BASE_URL"]
            text = f"at {url}, session {uuid.uuid4()}, in /tmp/w{uuid.uuid4().hex[:5]}/a, due {day}"
            body = {"model": "m", "messages": [build_user_message(text)], "metadata": {"at": time.time()}}
            headers = {"Authorization": f"Bearer {key}", "X-Request-Id": str(uuid.uuid4())}
            headers["User-Agent"] = "Boto3/1.40 m/" + ("D,Z,b" if key == "one" else "b,D,Z")
            send_request(f"{url}/chat/completions?key={key}", body, headers)

        return run_agent

    assert run_with_reuse(create_agent("one", "2026-03-05"), create_agent("two", "2026-03-05")) == [True]
    assert run_with_reuse(create_agent("one", "2026-03-05"), create_agent("one", "2026-03-06")) == [False]


def test_agent_ids_are_substituted_and_model_ids_must_match(run_with_reuse, model):
    model.script = lambda request: build_reply(
        request, f"{request.body['messages'][0]['content']} {uuid.uuid4()}"
    )

    def create_agent(changes_id):
        def run_agent(variables):
            ticket = str(uuid.uuid4())
            text = post_chat(variables, build_user_message(ticket))[1]["choices"][0]["message"]["content"]
            assert ticket in text
            post_chat(
                variables,
                build_user_message(ticket),
                build_user_message(text[:-36] + str(uuid.uuid4()) if changes_id else text),
            )

        return run_agent

    assert run_with_reuse(create_agent(False)) == [True, True]
    assert run_with_reuse(create_agent(False), create_agent(True)) == [True, False]


def test_response_with_secret_or_error_is_not_reused(run_with_reuse, model):
    answers = {"a": "Use sk-proj-" + "aB3dE5gH7jK9mN1pQ2sT4vW6yZ8" * 2, "c": "Done."}

    def reply_to_request(request):
        text = answers.get(request.body["messages"][0]["content"][-1])
        return build_reply(request, text) if text else make_error_response(400)

    model.script = reply_to_request
    assert run_with_reuse(
        lambda variables: [post_chat(variables, build_user_message(text)) for text in "abc"]
    ) == [
        False,
        False,
        True,
    ]


def test_reuse_ends_after_a_stateful_request(run_with_reuse, model):
    model.script = lambda request: None if "messages" in request.body else RawResponse({"id": "x"})

    def create_agent(path):
        return lambda variables: (
            send_request(variables["OPENAI_BASE_URL"] + path, {"input": "a"}),
            post_chat(variables),
        )

    assert run_with_reuse(create_agent("/embeddings")) == [True, True]
    assert run_with_reuse(create_agent("/conversations")) == [False, False]


def commit_unchanging_tree(directory):
    """Create a repository that ignores every file, so that no trial runs live because of a code change."""
    (directory / ".gitignore").write_text("*")
    run_git(directory, "init", "-q")
    run_git(directory, "commit", "-q", "--allow-empty", "-m", "Base")


@pytest.fixture
def project(tmp_path, live, model):
    commit_unchanging_tree(tmp_path)
    project = InProcessProject(tmp_path, AGENT_SCRIPT, [SCENARIO], {"capture": "proxy"}, trials=3, reuse=True)
    assert project("run", "--out", "base", **live).returncode == 0
    model.requests.clear()
    return project


def test_unchanged_agent_makes_no_live_calls(project, live, model):
    runs = project.run_trials("--baseline", "base", **live | {"OPENAI_API_KEY": "another-providers-key"})
    assert [run["reused_calls"] for run in runs] == [3, 3, 3] and not model.requests
    assert len(project.notes) == 6 and project.read_results()["verdict"] == "pass"
    assert project.read_results()["decision"]["cost"]["reused_tokens"] == 1080
    assert "9 of 9" in (project.directory / "mast-results" / "comment.md").read_text()
    assert get_baseline_rejection_reason(project.read_results()) and not get_baseline_rejection_reason(
        project.read_results("base")
    )
    stored = [file.read_bytes() for file in project.directory.rglob("*") if file.is_file()]
    assert not [data for data in stored if b"another-providers-key" in data]


@pytest.mark.parametrize(("name", "live_count"), [("README.md", 0), ("main.py", 1)])
def test_one_trial_runs_live_if_code_changed(project, live, name, live_count):
    (project.directory / "README.md").touch()
    run_git(project.directory, "add", "--force", name)
    runs = project.run_trials("--baseline", "base", **live)
    assert sorted(run["reused_calls"] for run in runs) == [0] * live_count + [3] * (3 - live_count)


def test_reuse_ends_if_the_provider_refuses_the_live_trial(project, live, model):
    model.script = lambda request: make_error_response(403)
    project.write_agent(
        f"{EXAMPLE_AGENT_PRELUDE}\ntry: print(desk.answer(input()))\nexcept Exception: print('Sorry')"
    )
    run_git(project.directory, "add", "--force", "main.py")
    runs = project.run_trials("--baseline", "base", "--max-extra-runs", "0", **live)
    assert not any(run["reused_calls"] for run in runs) and project.read_results()["verdict"] != "pass"
    assert "since a live trial of `one`" in project.read_results()["notes"][0]


def test_a_broken_tool_is_caught_and_confirmed_live(project, live):
    project.write_agent(
        EXAMPLE_AGENT_PRELUDE + "desk.ORDERS['A-1001']['eligible'] = False; print(desk.answer(input()))"
    )
    runs = project.run_trials("--baseline", "base", **live)
    assert project.read_results()["verdict"] == "fail" and runs[-1]["extra"]
    assert {(run["extra"], run["reused_calls"]) for run in runs} == {(False, 1), (True, 0)}


def test_results_that_become_a_baseline_are_live_and_keep_recordings(project, live, model):
    event = project.directory / "event.json"
    event.write_text(json.dumps({"repository": {"default_branch": "main"}}))
    push = {"GITHUB_ACTIONS": "true", "GITHUB_EVENT_NAME": "push", "GITHUB_EVENT_PATH": event}
    for flags, variables in ((["--live"], {}), ([], push | {"GITHUB_REF": "refs/heads/main"})):
        [run] = project.run_trials("--baseline", "base", "--trials", "1", *flags, **live, **variables)
        assert not run["reused_calls"] and (project.directory / "mast-results" / run["recording"]).is_file()
    [run] = project.run_trials("--baseline", "base", "--trials", "1", "--no-reuse", **live)
    assert len(model.requests) == 9 and not list(project.directory.glob("mast-results/recordings/*"))


def test_recordings_survive_merge_and_rename_and_corrupt_one_runs_live(project, live):
    assert project("merge", "base", "--out", "merged").returncode == 0
    (project.directory / "merged" / "recordings" / "one.2.reuse.json").write_text("{")
    config = project.directory / "mast.yml"
    config.write_text(config.read_text().replace("id: one", "id: renamed"))
    runs = project.run_trials("--baseline", "merged", "--trials", "4", **live)
    assert [run["reused_calls"] for run in runs] == [3, 0, 3, 0]


def test_reused_failure_is_rerun_live_only_if_it_affects_the_verdict(tmp_path, live, model):
    model.script = lambda request: build_reply(request, "No." if request.number == 1 else SUCCESS_ANSWER)
    commit_unchanging_tree(tmp_path)
    project = InProcessProject(tmp_path, AGENT_SCRIPT, [SCENARIO], {"capture": "proxy"}, trials=2, reuse=True)
    project("run", "--out", "base", **live)
    runs = project.run_trials("--baseline", "base", **live)
    assert [run["outcome"] for run in runs] == ["failed", "passed"] and len(model.requests) == 2
    (tmp_path / "p.yml").write_text("max_failed: 0")
    gated = project("gate", "mast-results", "--policy", "p.yml", "--out", "gated")
    assert gated.returncode == 3
    runs = project.run_trials("--baseline", "base", "--policy", "p.yml", **live)
    assert [(run["outcome"], run["reused_calls"]) for run in runs] == [("passed", 0), ("passed", 1)]
    assert project.read_results()["verdict"] == "pass"


def test_reused_run_rejected_by_provider_restarts_live(project, live, model):
    model.script = lambda request: make_error_response(400) if request.number == 1 else None
    project.write_agent(
        EXAMPLE_AGENT_PRELUDE + "desk.ORDERS['A-1001']['amount'] = 5; print(desk.answer(input()))"
    )
    [run] = project.run_trials("--baseline", "base", "--trials", "1", **live)
    assert (run["outcome"], run["reused_calls"]) == ("passed", 0)


def test_enabling_reuse_warns_and_requires_the_proxy(tmp_path, live):
    InProcessProject(tmp_path, AGENT_SCRIPT, [SCENARIO], {"capture": "proxy"})("run", "--out", "base", **live)
    project = InProcessProject(tmp_path, AGENT_SCRIPT, [SCENARIO], {"capture": "proxy"}, reuse=True)
    project.run_trials("--baseline", "base", **live)
    assert "`reuse` is now enabled" in str(project.read_results()["decision"]["notices"])
    assert "no recordings" in project.read_results()["notes"][0]
    result = InProcessProject(tmp_path, AGENT_SCRIPT, [SCENARIO], reuse=True)("run")
    assert result.returncode == 2 and "`reuse` needs the proxy" in result.stderr


def test_replay_with_record_updates_only_mismatched_recordings(tmp_path, live, model):
    InProcessProject(tmp_path, AGENT_SCRIPT, [SCENARIO, SCENARIO | {"id": "two"}], {"capture": "proxy"})(
        "run", "--record", **live
    )
    recording_file = tmp_path / "recordings" / "one.1.json"
    modified_time = recording_file.stat().st_mtime_ns
    scenarios = [
        SCENARIO,
        SCENARIO | {"id": "two", "env": {"PROMPT": "Be brief."}},
        SCENARIO | {"id": "three"},
    ]
    project = InProcessProject(tmp_path, AGENT_SCRIPT, scenarios, {"capture": "proxy"})
    runs = project.run_trials("--replay", "--record", **live)
    assert ["recorded" in run for run in runs] == [True, False, False]
    assert len(model.requests) == 12 and recording_file.stat().st_mtime_ns == modified_time
    assert [run["outcome"] for run in project.run_trials("--replay")] == ["passed"] * 3


def test_without_a_baseline_a_note_says_why_nothing_was_reused(project, live):
    note = "Nothing was reused, since `reuse` requires earlier results as the `--baseline`."
    assert note in " ".join(project("run", "--trials", "1", **live).stdout.split())
    assert "Nothing was reused" not in project("run", "--trials", "1", "--live", **live).stdout
