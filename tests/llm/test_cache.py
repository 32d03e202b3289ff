import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from mast_ci.evaluators.judge.prompt import JudgeContext
from tests.support.judge_traces import FAILED_CONTEXT, FALSE_SUCCESS, get_finding_modes, make_refund_trace


def test_warm_cache_returns_same_result_without_requests(start_server, make_judge):
    server = start_server(FALSE_SUCCESS)
    cold, warm = make_judge(server), make_judge(server, budget={"requests": 0})
    assert cold.judge_trace(make_refund_trace(), FAILED_CONTEXT) == warm.judge_trace(
        make_refund_trace(), FAILED_CONTEXT
    )
    assert (warm.usage.requests, warm.usage.cached, warm.usage.input_tokens) == (0, 1, 0)


def test_changed_request_misses_cache(start_server, make_judge):
    server = start_server()
    make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    make_judge(server).judge_trace(make_refund_trace("B-2"), FAILED_CONTEXT)
    make_judge(server).judge_trace(make_refund_trace(), JudgeContext("failed", ["Says sorry"]))
    make_judge(server, model="other").judge_trace(make_refund_trace(), FAILED_CONTEXT)
    make_judge(server, guidance="Be strict.").judge_trace(make_refund_trace(), FAILED_CONTEXT)
    assert len(server.requests) == 5


def test_fingerprint_depends_on_settings_that_affect_findings(start_server, make_judge):
    server = start_server()
    changed = [{}, {"model": "other"}, {"guidance": "Be strict."}, {"votes": 5}, {"context_tokens": 8192}]
    assert len({make_judge(server, **settings).fingerprint for settings in changed}) == len(changed)
    assert make_judge(start_server(), concurrency=2, key=None).fingerprint == make_judge(server).fingerprint


def test_identical_concurrent_requests_are_sent_once(start_server, make_judge):
    server = start_server(FALSE_SUCCESS, latency=0.1)
    judge = make_judge(server)
    with ThreadPoolExecutor(8) as executor:
        modes = list(
            executor.map(
                lambda _: get_finding_modes(judge.judge_trace(make_refund_trace(), FAILED_CONTEXT)), range(8)
            )
        )
    assert (modes, len(server.requests)) == ([["FM-3.3"]] * 8, 1)


@pytest.mark.parametrize(
    "corrupt_entry",
    [
        lambda entry: json.dumps(entry)[:30],
        lambda entry: "\x00",
        lambda entry: "[]",
        lambda entry: json.dumps(entry | {"reply": {}}),
        lambda entry: json.dumps(entry | {"version": 2, "reply": {"findings": []}}),
        lambda entry: json.dumps(entry | {"key": "another", "reply": {"findings": []}}),
    ],
)
def test_corrupt_entry_is_miss_and_is_replaced(start_server, make_judge, list_cache_files, corrupt_entry):
    server = start_server(FALSE_SUCCESS)
    make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)
    (entry,) = list_cache_files()
    entry.write_text(corrupt_entry(json.loads(entry.read_text())))
    for _ in range(2):
        assert get_finding_modes(make_judge(server).judge_trace(make_refund_trace(), FAILED_CONTEXT)) == [
            "FM-3.3"
        ]
    assert len(server.requests) == 2


def test_unwritable_cache_still_returns_result(start_server, make_judge, tmp_path):
    (tmp_path / "cache").write_text("a file in place of the directory")
    judge = make_judge(start_server(FALSE_SUCCESS))
    assert get_finding_modes(judge.judge_trace(make_refund_trace(), FAILED_CONTEXT)) == ["FM-3.3"]
    assert "cannot be written" in judge.notes[0]
