"""The judge's command-line flags."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mast_ci.cli.judge_options import JudgeFlags
from mast_ci.config.judge import JudgeSettings
from mast_ci.config.policy import Policy
from mast_ci.errors import MastError
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.serialization import serialize_trace
from tests.support.command import mast_ci
from tests.support.judge_traces import (
    API_KEY,
    FAILED_CONTEXT,
    get_unjudged_reason,
    make_long_trace,
    make_refund_trace,
)
from tests.support.model_server import make_error_response


@pytest.fixture
def judge(tmp_path):
    (tmp_path / "traces").mkdir()
    for number in range(6):
        (tmp_path / f"traces/run{number}.json").write_text(
            serialize_trace(make_long_trace(1, middle=f"I counted {number} crates."))
        )
    (tmp_path / "policy.yml").write_text("version: 1\nlimits:\n  FM-2.3: {max: 0}\n")

    def run(server, *flags, **env):
        model = ("--model", "any", "--base-url", server.url)
        return mast_ci("judge", "traces", "--policy", "policy.yml", *model, *flags, cwd=tmp_path, env=env)

    return run


def test_status_401_is_undecided_and_reported_once_without_key(start_server, judge, tmp_path):
    server = start_server(make_error_response(401, f"Incorrect API key provided: {API_KEY}"))
    result = judge(server, MAST_JUDGE_API_KEY=API_KEY, OPENAI_API_KEY="the-agents-own-key")
    assert result.returncode == 3 and result.stdout.count("answered 401") == 1
    assert server.requests[0].headers["authorization"] == f"Bearer {API_KEY}"
    assert "<error" in (tmp_path / "mast-results/junit.xml").read_text()
    file_contents = "".join(file.read_text() for file in tmp_path.rglob("*") if file.is_file())
    assert API_KEY not in file_contents + result.stdout + result.stderr


def test_processes_share_cache_and_cache_hit_skips_sdk_import(start_server, judge, tmp_path):
    server = start_server(latency=0.05)
    with ThreadPoolExecutor() as executor:
        assert list(executor.map(lambda out: judge(server, "--out", out).returncode, "ab")) == [0, 0]
    request_count = len(server.requests)
    warm = judge(server, PYTHONPROFILEIMPORTTIME=1)
    imported = {line.rpartition("|")[2].strip() for line in warm.stderr.splitlines()}
    assert "click" in imported and not imported & {"openai", "httpx2"}
    assert (warm.returncode, len(server.requests)) == (0, request_count)
    assert json.loads((tmp_path / "mast-results/results.json").read_text())["judge"]["usage"]["cached"] == 6


def test_only_corrupt_cache_entries_are_requested_again(start_server, judge, tmp_path):
    server = start_server()
    assert judge(server).returncode == 0
    truncated_entry, binary_entry, *_ = sorted((tmp_path / ".mast-cache/judge").glob("*.json"))
    truncated_entry.write_text(truncated_entry.read_text()[:40])
    binary_entry.write_bytes(b"\xff\x00")
    request_count = len(server.requests)
    assert (judge(server).returncode, len(server.requests)) == (0, request_count + 2)
    assert json.loads((tmp_path / "mast-results/results.json").read_text())["judge"]["usage"]["cached"] == 4
    assert json.loads(truncated_entry.read_text()).keys() == json.loads(binary_entry.read_text()).keys()


def test_non_empty_flag_overrides_config_file():
    settings = JudgeSettings(
        model="a", votes=5, base_url="http://a.test/v1", budget={"tokens": 9, "requests": 9}
    )
    applied = JudgeFlags(
        model="", votes=1, base_url="http://b.test/v1/", budget_requests=0
    ).override_settings(settings)
    assert (applied.model, applied.votes, applied.base_url) == ("a", 1, "http://b.test/v1")
    assert (applied.budget.tokens, applied.budget.requests) == (9, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (JudgeFlags(dry_run=True), "need a model"),
        (JudgeFlags(model="any", base_url="localhost"), "--base-url: this is not an HTTP URL"),
        (JudgeFlags(model="any", batch_out=Path("a"), batch_in=(Path("./a"),)), "would overwrite"),
    ],
)
def test_invalid_flag_combinations_are_rejected(flags, message, tmp_path):
    with pytest.raises(MastError, match=message):
        flags.create_judge(JudgeSettings(), Policy(), Redactor({}), tmp_path)


def test_missing_model_disables_judge_and_missing_key_sends_no_request(tmp_path, monkeypatch):
    for name in ("MAST_JUDGE_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, "")
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("looked up a host"))
    assert JudgeFlags().create_judge(JudgeSettings(), Policy(), Redactor({}), tmp_path) is None
    judge = JudgeFlags(model="any").create_judge(JudgeSettings(), Policy(), Redactor({}), tmp_path)
    assert "has no key" in get_unjudged_reason(judge.judge_trace(make_refund_trace(), FAILED_CONTEXT))
    assert judge.usage.requests == 0
