"""Tests `judge.model: auto` through the command line, with an agent that calls a loopback provider."""

import json
import sys

import pytest

from tests.support.command import mast_ci
from tests.support.model_server import (
    ChatRequest,
    RawResponse,
    make_completion,
    make_error_response,
    make_finding,
)
from tests.support.scripted_model import ScriptedModel, build_reply

KEY = "agent-key-7d41c09be2"
ANSWER = "The answer is forty-one."
AGENT = f"""
import json, os, urllib.request
variable, path, header, body = json.loads(os.environ["CALL"])
key = "Bearer " * (header == "Authorization") + "{KEY}"
request = urllib.request.Request(os.environ[variable] + path, json.dumps(body).encode(), {{header: key}})
urllib.request.urlopen(request).read()
print("{ANSWER}")
"""
MESSAGES = [{"role": "user", "content": "Add 19 and 23."}]
CHAT_CALL = [
    "OPENAI_BASE_URL",
    "/chat/completions",
    "Authorization",
    {"model": "gpt-4o", "messages": MESSAGES},
]


def is_judge_request(request):
    return "response_format" in request.body


def handle_request(request):
    findings = {"findings": [make_finding("FM-3.2", ANSWER)]}
    if is_judge_request(request):
        return make_completion(ChatRequest(request.body), findings)
    return build_reply(request, ANSWER)


def run_suite(directory, server, *arguments, call=CHAT_CALL, expected="42", extra_config="", trials=1):
    (directory / "agent.py").write_text(AGENT)
    (directory / "mast.yml").write_text(
        f"agent: {{command: [{sys.executable}, -S, agent.py], capture: proxy}}\njudge: {{model: auto}}\n"
        f"trials: {trials}\nmax_extra_runs: 0\n{extra_config}\n"
        f"scenarios: [{{id: sum, input: Add 19 and 23., expect: {{output_contains: '{expected}'}}}}]"
    )
    url = server.url if call[0] == "OPENAI_BASE_URL" else server.url.removesuffix("/v1")
    environment = {call[0]: url, "CALL": json.dumps(call), "MAST_JUDGE_API_KEY": "other-key-0000000000"}
    process = mast_ci("run", *arguments, cwd=directory, env=environment)
    return process, json.loads((directory / "mast-results/results.json").read_text())


@pytest.mark.parametrize(
    ("call", "judge_path", "model"),
    [
        (CHAT_CALL, "/v1/chat/completions", "gpt-4o"),
        (
            [
                "AZURE_OPENAI_ENDPOINT",
                "/openai/deployments/d/chat/completions?api-version=1",
                "api-key",
                CHAT_CALL[3],
            ],
            "/openai/deployments/d/chat/completions?api-version=1",
            "gpt-4o",
        ),
        (
            [
                "ANTHROPIC_BASE_URL",
                "/v1/messages?beta=true",
                "x-api-key",
                {"model": "claude", "messages": MESSAGES},
            ],
            "/v1/chat/completions",
            "claude",
        ),
        (
            [
                "GOOGLE_GEMINI_BASE_URL",
                "/v1beta/models/gemini:generateContent",
                "x-goog-api-key",
                {"contents": [{"role": "user", "parts": [{"text": "Add 19 and 23."}]}]},
            ],
            "/v1beta/openai/chat/completions",
            "gemini",
        ),
    ],
    ids=["openai", "azure", "anthropic", "gemini"],
)
def test_failure_is_judged_with_the_agents_model_and_key(tmp_path, call, judge_path, model):
    with ScriptedModel(handle_request) as server:
        _, results = run_suite(tmp_path, server, call=call)
    (request,) = filter(is_judge_request, server.requests)
    assert (request.path, request.body["model"], results["judge"]["model"]) == (judge_path, model, model)
    assert request.headers[call[2].lower()].endswith(KEY) and "other-key" not in str(request.headers)
    assert [finding["mode"] for finding in results["runs"][0]["findings"]] == ["FM-3.2"]
    files = [file for file in tmp_path.rglob("*") if file.is_file() and file.name != "agent.py"]
    assert not [file for file in files if KEY.encode() in file.read_bytes()]
    assert "estimated" not in (tmp_path / "mast-results/comment.md").read_text()
    if model == "gpt-4o":
        assert " out, <span>$</span>0.0" in (tmp_path / "mast-results/comment.md").read_text()


def test_clean_pass_and_replay_send_no_request(tmp_path):
    with ScriptedModel(handle_request) as server:
        process, _ = run_suite(tmp_path, server, "--record", expected="forty")
        assert process.returncode == 0
        process, results = run_suite(tmp_path, server, "--replay")
    assert len(server.requests) == 1 and results["runs"][0]["outcome"] == "failed"
    assert "the rules judged alone" in " ".join(process.stdout.split())


@pytest.mark.parametrize("is_redirect", [False, True])
def test_unjudged_run_keeps_the_rules_grade(tmp_path, is_redirect):
    with ScriptedModel(handle_request) as other_server:
        redirect = RawResponse({}, 307, {"Location": f"{other_server.url}/chat/completions"})
        failure = redirect if is_redirect else make_error_response(404, "no such model")
        with ScriptedModel(
            lambda request: failure if is_judge_request(request) else handle_request(request)
        ) as server:
            process, results = run_suite(tmp_path, server)
    assert (process.returncode, other_server.requests) == (1, [])
    assert "model" not in results["runs"][0] and "model" not in results["judge"]
    assert any("could not judge 1 run" in note for note in results["notes"])
    assert "Warning: `judge.model: auto` could not judge 1 run" in process.stdout


def test_candidates_model_judges_the_baseline_too(tmp_path):
    with ScriptedModel(handle_request) as server:
        run_suite(tmp_path, server)
        (tmp_path / "mast-results").rename(tmp_path / "baseline")
        call = [*CHAT_CALL[:3], CHAT_CALL[3] | {"model": "gpt-5"}]
        _, results = run_suite(tmp_path, server, "--baseline", "baseline", "--cache-dir", "empty", call=call)
    (regraded_file,) = (tmp_path / "mast-results").glob("baseline-*.json")
    assert json.loads(regraded_file.read_text())["judge"]["fingerprint"] == results["judge"]["fingerprint"]
    assert results["judge"]["model"] == "gpt-5"


def test_run_is_not_sent_to_another_provider(tmp_path):
    with ScriptedModel(handle_request) as server, ScriptedModel(handle_request) as other_server:
        variants = f"variants: [{{name: a}}, {{name: b, env: {{OPENAI_BASE_URL: '{other_server.url}'}}}}]"
        _, results = run_suite(tmp_path, server, extra_config=variants)
    assert sum(map(is_judge_request, [*server.requests, *other_server.requests])) == 1
    assert sorted("model" in run for run in results["runs"]) == [False, True]
    assert any("different provider" in note for note in results["notes"])


def test_model_that_only_fails_is_disabled_for_both_sides(tmp_path):
    def reply_without_json_or_usage(request):
        response = build_reply(request, "Happy to help!")
        del response.body["usage"]
        return response

    with ScriptedModel(handle_request) as server:
        run_suite(tmp_path, server)
    (tmp_path / "mast-results").rename(tmp_path / "baseline")
    with ScriptedModel(reply_without_json_or_usage) as server:
        process, results = run_suite(
            tmp_path, server, "--baseline", "baseline", "--cache-dir", "empty", trials=5
        )
    assert sum(map(is_judge_request, server.requests)) == 6, "three runs, with one retry each"
    (note,) = results["notes"]
    assert "could not judge 3 runs and stopped" in note and "it contains no JSON object" in note
    (regraded_file,) = (tmp_path / "mast-results").glob("baseline-*.json")
    regraded = json.loads(regraded_file.read_text())
    assert regraded["judge"]["fingerprint"] == results["judge"]["fingerprint"]
    assert not regraded["runs"][0].get("findings")
    assert "baseline (graded by the rules alone, like this job)" in process.stdout
    assert "6 requests, an estimated " in process.stdout
