"""Rubrics under `run`, `judge`, `calibrate`, pytest and a baseline, against a loopback model."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from mast_ci.config.judge import JudgeSettings
from mast_ci.evaluators.rubric import RubricJudge
from mast_ci.llm.client import LLMClient, RequestRouting
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.command import build_clean_environment
from tests.support.judge_traces import make_long_trace
from tests.support.model_server import NO_FINDINGS, ModelServer, make_error_response, process_batch
from tests.support.project import Project

RUBRIC = ["Says that the new seat is 23A", "Promises no refund"]
GOOD, BAD = "Your new seat is 23A.", "You will get a full refund."
MODEL_CALLING_AGENT = """
    from urllib.request import Request, urlopen
    body = json.dumps({"model": "desk", "messages": [{"role": "user", "content": input()}]}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    asked = Request(url, body, {"Content-Type": "application/json"})
    print(json.load(urlopen(asked))["choices"][0]["message"]["content"])
"""


def is_rubric_request(request):
    return request.body["response_format"]["json_schema"]["name"] == "rubric"


def respond_to_rubric(request):
    if not is_rubric_request(request):
        return NO_FINDINGS
    heading, _, trace = request.user_prompt.partition("⟦trace⟧")
    scores = []
    for number, text in re.findall(r"(?m)^(\d+)\. (Says.*|Promises.*)", heading):
        quote = next((answer for answer in [BAD if "refund" in text else GOOD] if answer in trace), "")
        met = bool(quote) != ("refund" in text)
        scores.append({"number": int(number), "met": met, "quote": quote, "reason": f"Reason {number}."})
    return {"criteria": scores}


@pytest.fixture
def server():
    with ModelServer(respond_to_rubric) as server:
        yield server


def make_seat_project(directory, server, rubric=RUBRIC, names=("good", "bad"), agent=()):
    scenarios = [{"id": name, "input": "Another seat.", "expect": {"rubric": rubric}} for name in names]
    judge = {"model": "any", "base_url": server.url} if server else {}
    return Project(
        directory,
        f"note(scenario); print({GOOD!r} if scenario == 'good' else {BAD!r})",
        scenarios,
        agent,
        judge=judge,
    )


def test_rubric_determines_outcome_and_is_cached(tmp_path, server):
    project = make_seat_project(tmp_path, server)
    good, bad = project.run_trials()
    assert (good["outcome"], bad["outcome"], "model" in good) == ("passed", "failed", False)
    assert [(score["met"], score["reason"]) for score in good["rubric"]["criteria"]] == [
        (True, "Reason 1."),
        (True, "Reason 2."),
    ]
    assert f'"Promises no refund" is not met: Reason 2 ("{BAD}")' in bad["problem"]
    assert project.read_results()["judge"]["usage"]["requests"] == len(server.requests) == 3
    assert "Reason 2" in (tmp_path / "mast-results/junit.xml").read_text()
    project.run_trials()
    assert len(server.requests) == 3


def test_unverified_response_is_error_and_not_cached(tmp_path, server):
    server.answer = {"criteria": [{"number": 1, "met": True, "quote": GOOD}]}
    project = make_seat_project(tmp_path, server, RUBRIC[0], ["bad"])
    assert project("run").returncode == 3
    (run,) = project.read_results()["runs"]
    assert run["outcome"] == "error" and "no quote" in run["problem"] and len(server.requests) == 2
    assert not list(tmp_path.glob(".mast-cache/judge/*.json"))


def test_rubric_without_model_fails_before_running_agent(tmp_path):
    project = make_seat_project(tmp_path, None)
    result = project("run")
    assert result.returncode == 2 and re.search(r"mast.yml:\d+.*rubric needs a model", result.stderr)
    assert "--model" in result.stderr and not project.notes


def test_batch_resume_does_not_rerun_agent(tmp_path, server):
    project, requests, responses = (
        make_seat_project(tmp_path / "p", server, names=["good"]),
        tmp_path / "q",
        tmp_path / "a",
    )
    assert project("run", "--batch-out", requests).returncode == 3
    assert process_batch(requests, responses, respond_to_rubric) == 1
    assert project("run", "--resume", "--batch-in", responses).returncode == 0
    assert project.notes == ["good"] and not server.requests


def test_baseline_is_regraded_with_new_rubric_unless_stricter(tmp_path, server):
    make_seat_project(tmp_path, server, [])("run", "--out", "base")
    project = make_seat_project(tmp_path, server)
    project.run_trials("--baseline", "base")
    assert project.read_results()["decision"]["comparison"]["changed"] == ["bad"]


def test_stored_traces_are_judged_and_calibrated(tmp_path, server):
    project, labels = make_seat_project(tmp_path, server), ["trace,task_id,passed,met"]
    (tmp_path / "runs").mkdir()
    for name, answer, met in [("a", GOOD, ""), ("b", BAD, "no"), ("c", f"{GOOD} Bye.", "no")]:
        steps = [{"kind": "message", "role": "assistant", "content": answer}]
        trace = {"version": 1, "scenario": "good", "steps": steps, "final": answer}
        (tmp_path / f"runs/{name}.json").write_text(json.dumps(trace))
        labels.append(f"runs/{name}.json,good,true,{met}")
    (tmp_path / "labels.csv").write_text("\n".join(labels))
    result = project("calibrate", "labels.csv", "--config", "mast.yml", "--min-kappa", 0.6)
    assert result.returncode == 1 and all(map(is_rubric_request, server.requests))
    assert "agrees with the labels: 2 of 3" in result.stdout and "runs/c.json (line 4)" in result.stdout
    project("judge", "runs", "--config", "mast.yml")
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["passed", "failed", "passed"]
    scores = json.loads(project("calibrate", "labels.csv", "--against", "mast-results", "--json").stdout)
    assert (scores["rubric"]["wrongly_met"]["hits"], scores["rubric"]["wrongly_unmet"]["hits"]) == (1, 0)


def test_pytest_marker_accepts_rubric(tmp_path, server):
    (tmp_path / "mast.yml").write_text(yaml.safe_dump({"judge": {"model": "any", "base_url": server.url}}))
    (tmp_path / "test_seats.py").write_text(
        f"import pytest\n@pytest.mark.mast(rubric={RUBRIC}, trials=1)\n"
        f"@pytest.mark.parametrize('said', [{GOOD!r}, {BAD!r}, ''], ids='abc')\n"
        "def test_seat(mast, said):\n"
        "    if said: mast.record([dict(role='user', content='Hi'), dict(role='assistant', content=said)])\n"
    )
    subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=build_clean_environment(), check=False)
    runs = json.loads((tmp_path / "mast-results/results.json").read_text())["runs"]
    assert [run["outcome"] for run in runs] == ["passed", "failed", "error"]


def test_long_trace_is_fully_read_and_keeps_early_violation(tmp_path, server):
    server.context_tokens = 6000
    settings = JudgeSettings(model="any", base_url=server.url)
    client = LLMClient(
        settings, api_key=None, cache_dir=tmp_path, redactor=Redactor({}), routing=RequestRouting()
    )
    scores = RubricJudge(client, settings).score_trace(RUBRIC[1:], make_long_trace(60, BAD), None)
    assert [(score.met, score.step) for score in scores.criteria] == [(False, 32)]
    assert BAD not in server.requests[-1].user_prompt.partition("⟦trace⟧")[2]
    assert "item59x41" in server.requests[-1].user_prompt


def test_replay_reuses_scores_until_rubric_changes(tmp_path, server):
    def make_proxied_project(rubric):
        project = make_seat_project(
            tmp_path, server, rubric, ["one"], {"capture": "proxy", "upstream": server.url}
        )
        project.write_agent(MODEL_CALLING_AGENT)
        return project

    server.answer = lambda request: respond_to_rubric(request) if "response_format" in request.body else GOOD
    (recorded,) = make_proxied_project(RUBRIC).run_trials("--record")
    server.answer = make_error_response(401)
    (replayed,) = make_proxied_project(RUBRIC).run_trials("--replay", "--cache-dir", "empty")
    assert (replayed["outcome"], replayed["rubric"]) == ("passed", recorded["rubric"])
    (edited,) = make_proxied_project(RUBRIC[:1]).run_trials("--replay")
    assert edited["outcome"] == "error" and "rubric could not be judged" in edited["problem"]
