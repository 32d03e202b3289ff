"""Concurrency limits, outages, slow patterns, closed pipes and the files that `--resume` ignores."""

import json
import subprocess
import time
from contextlib import ExitStack
from threading import Event

import pytest

from mast_ci.agents.process import JobCancelled
from mast_ci.config.agent import AgentSettings
from mast_ci.parsing import patterns
from mast_ci.pipeline import concurrency
from mast_ci.pipeline.concurrency import TrialThrottle, resolve_concurrency
from mast_ci.proxy.capture_result import analyze_exchanges
from mast_ci.proxy.exchange import ProxyExchange
from tests.support.capture import InProcessProject
from tests.support.command import MAST_CI, build_clean_environment
from tests.support.model_server import make_error_response
from tests.support.project import Project
from tests.support.scripted_model import ScriptedModel, build_reply

MODEL_CLIENT = """
import urllib.request
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
"""
SLOW_PATTERN = r"^(\w+\s?)+$"


@pytest.mark.parametrize(
    ("settings", "available_mib", "expected"),
    [
        ({"jobs": "auto"}, 1024, 4),
        ({"jobs": " Auto"}, 100, 1),
        ({"jobs": "auto", "before": "reset"}, 8192, 1),
        ({"jobs": "auto", "command": None, "start": "serve", "url": "http://127.0.0.1:8000/"}, 8192, 1),
        ({"jobs": 12, "before": "reset"}, 100, 12),
    ],
)
def test_auto_jobs_depend_on_memory_and_shared_state(monkeypatch, settings, available_mib, expected):
    monkeypatch.setattr(concurrency, "read_available_memory", lambda: available_mib << 20)
    assert resolve_concurrency(AgentSettings(**{"command": "agent"} | settings)) == expected


@pytest.mark.parametrize("jobs", [0, 257, "many", 1.5, True])
def test_invalid_jobs_are_rejected(jobs):
    with pytest.raises(ValueError, match="Write `auto`, or 1 to 256"):
        AgentSettings(command="agent", jobs=jobs)


def test_jobs_fit_the_hard_descriptor_limit(tmp_path):
    project = Project(tmp_path, "", agent={"command": "sleep 1; echo ok", "jobs": 40}, trials=40)
    command = ["sh", "-c", 'ulimit -Sn 64; ulimit -Hn 200; exec "$@"', "sh", *MAST_CI, "run"]
    subprocess.run(command, cwd=tmp_path, env=build_clean_environment(), capture_output=True, check=True)
    assert {run["outcome"] for run in project.read_results()["runs"]} == {"passed"}


def count_free_slots(throttle):
    """The throttle must be cancelled, so that it raises instead of waiting."""
    with ExitStack() as slots:
        for count in range(100):
            try:
                slots.enter_context(throttle.acquire_slot())
            except JobCancelled:
                return count
    return None


@pytest.mark.parametrize(("is_adaptive", "expected"), [(True, [4, 2, 8]), (False, [8, 8, 8])])
def test_rate_limit_halves_concurrency_once_a_round_until_it_recovers(monkeypatch, is_adaptive, expected):
    monkeypatch.setattr(concurrency, "read_available_memory", lambda: 1 << 40)
    cancelled = Event()
    cancelled.set()
    throttle, slot_counts = TrialThrottle(8, is_adaptive, cancelled), []
    for is_rate_limited, attempt_count in [(True, 8), (True, 4), (False, 40)]:
        start_time = time.monotonic()
        for _ in range(attempt_count):
            throttle.record_attempt(start_time, is_rate_limited, 0)
        slot_counts.append(count_free_slots(throttle))
    assert slot_counts == expected


def test_retry_waits_for_retry_after(tmp_path):
    request_times = []

    def respond(request):
        request_times.append(time.monotonic())
        if request_times[-1] - request_times[0] < 2:
            return make_error_response(429, headers={"Retry-After": "2"})
        return build_reply(request, "ok")

    with ScriptedModel(respond) as model:
        project = InProcessProject(tmp_path, MODEL_CLIENT, agent={"capture": "proxy", "upstream": model.url})
        [run] = project.run_trials()
    assert (run["outcome"], len(request_times)) == ("passed", 2)


@pytest.mark.parametrize(("first_scenario_works", "expected_starts"), [(False, 18), (True, 26)])
def test_total_outage_stops_retries_and_then_trials(tmp_path, first_scenario_works, expected_starts):
    working_id = "s0" if first_scenario_works else "none"
    command = f"echo run >> notes; [ $MAST_SCENARIO = {working_id} ] && echo ok || exit 75"
    project = InProcessProject(tmp_path, "", [{"id": f"s{n}"} for n in range(20)], {"command": command})
    runs = project.run_trials()
    assert [run["outcome"] for run in runs[1:]] == ["error"] * 19
    assert (
        len(project.notes) == expected_starts and project.read_results()["decision"]["verdict"] == "undecided"
    )


@pytest.mark.parametrize(("last_chunk_time", "is_stalled"), [(101, True), (108, False)])
def test_stream_that_stalls_is_provider_error(last_chunk_time, is_stalled):
    exchange = ProxyExchange("POST /chat/completions", b'{"messages": [], "stream": true}', status=200)
    exchange.chunks = [b'data: {"choices":[{"index":0,"delta":{"content":"o"}}]}\n\n']
    exchange.start_time, exchange.last_chunk_time, exchange.seconds = 100, last_chunk_time, 10
    error = analyze_exchanges([exchange], 10, "").error
    assert bool(error and "a stream stalled" in error.cause) == is_stalled


@pytest.mark.parametrize(
    "scenario",
    [
        {"expect": {"output_matches": "^.(\\w+\\s?)+$"}},
        {"expect": {"output_schema": {"type": "string", "pattern": SLOW_PATTERN}}},
        {"input": "hi", "turns": [{"when": "^.(\\w+\\s?)+$", "say": "thanks"}]},
    ],
)
def test_pattern_that_backtracks_makes_its_run_an_error(tmp_path, monkeypatch, scenario):
    monkeypatch.setattr(patterns, "MAX_MATCH_SECONDS", 1)
    answer = json.dumps("Your refund for the kettle was issued today and should arrive within five days!")
    scenarios = [{"id": "slow", **scenario}, {"id": "fast", "expect": {"output_matches": "ket+le"}}]
    slow, fast = InProcessProject(tmp_path, f"print({answer!r})", scenarios).run_trials()
    assert (slow["outcome"], fast["outcome"]) == ("error", "passed") and "of CPU time" in slow["problem"]


def test_closed_pipe_changes_neither_exit_code_nor_reports(tmp_path):
    project = Project(tmp_path, "print('ok')")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*MAST_CI, "run"], cwd=tmp_path, env=build_clean_environment(), **streams) as job:
        job.stdout.close()
    assert job.returncode == 0 and project.read_results()["decision"]["verdict"] == "pass"


def test_resume_ignores_logs_and_agent_outputs_but_not_an_edit(tmp_path):
    command = "echo run >> notes; mkdir -p out; echo $$ > out/$MAST_SCENARIO.md; echo ok"
    project = InProcessProject(tmp_path, "", [{"id": "a"}, {"id": "b"}], {"command": command})
    (tmp_path / "prompt.txt").write_text("first")
    project.run_trials()
    with (tmp_path / "output.txt").open("w") as log:
        subprocess.run([*MAST_CI, "run"], cwd=tmp_path, env=build_clean_environment(), stdout=log, check=True)
    project.run_trials("--resume")
    assert len(project.notes) == 4
    (tmp_path / "prompt.txt").write_text("second")
    project.run_trials("--resume")
    assert len(project.notes) == 6
