import gzip
import json
import os

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from mast_ci.errors import MastError
from mast_ci.traces import loading
from mast_ci.traces.discovery import find_trace_files
from mast_ci.traces.model import NotATraceError, TraceError
from mast_ci.traces.reading import read_traces
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_call_message,
    make_user_message,
    summarize_steps,
)

LINES = "".join(json.dumps(message) + "\n" for message in CHAT)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(LINES.encode()),
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.replace('"assistant"', '" Assistant."'),
        "".join(json.dumps(message, indent=2) for message in CHAT),
    ],
)
def test_compression_bom_and_whitespace_do_not_change_steps(read_trace, data):
    assert summarize_steps(read_trace(data)) == CHAT_SUMMARY


@pytest.mark.parametrize("runs", [[CHAT, CHAT], (CHAT, {"messages": CHAT}), [{"traj": CHAT}] * 2])
def test_multi_run_file_returns_numbered_traces(write_file, runs):
    traces = read_traces(write_file(runs))
    assert [(trace.id, summarize_steps(trace)) for trace in traces] == [
        ("1", CHAT_SUMMARY),
        ("2", CHAT_SUMMARY),
    ]


@given(st.integers(1, len(json.dumps(CHAT)) - 1), st.sampled_from(["a.json", "a.log", "trace"]))
@example(1, "a.log")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_json_truncated_at_any_offset_is_rejected(write_file, length, name):
    with pytest.raises(TraceError):
        read_traces(write_file(json.dumps(CHAT)[:length], name))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "is empty"),
        ("[]", "contains no messages"),
        ({"messages": []}, "contains no messages"),
        ([make_user_message(""), make_assistant_message(None)], "contains no messages"),
        (LINES[:-9], "trace:4: is truncated"),
        (LINES.replace("\n", "\noops\n", 1), "trace:2: is not valid JSON"),
        (gzip.compress(LINES.encode())[:-12], "truncated or corrupt gzip"),
        (LINES.encode("utf-16"), "Save it as UTF-8"),
        (b"PK\x03\x04\xff", "corrupt zip archive"),
        ({"messages": ["content='Pay' additional_kwargs={}"]}, "model_dump()"),
        ([make_user_message("Pay"), "ChatCompletionMessage(content='x')"], "message 2 has no role"),
        ([make_call_message(("a", None, {}))], "calls a tool without a name"),
        (
            [make_assistant_message("") | {"tool_calls": ["ToolCall(name='pay')"]}],
            "calls a tool without a name",
        ),
        ([CHAT, {"other": 1}], "run 2: it is not a trace"),
        ({"turns": [{"who": "a"}]}, "no supported trace format"),
        ({"tasks_output": [3]}, "does not expect"),
        ({"version": 1, "steps": [], "final": "Paid.", "tokens": 10**400}, "'tokens' exceeds the limit"),
        ("[" * 100_000, "nests deeper"),
        ([make_call_message(("a", "f", json.loads("[" * 150 + "]" * 150)))], "nests deeper"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_trace_error_names_file_cause_and_remedy(write_file, data, message):
    path = write_file(data)
    with pytest.raises(TraceError) as caught:
        read_traces(path)
    assert message in str(caught.value)
    assert caught.value.file == path and caught.value.remedy and not isinstance(caught.value, NotATraceError)


def test_size_limit_applies_to_decompressed_gzip(read_trace, monkeypatch):
    monkeypatch.setattr(loading, "MAX_BYTES", 2**20)
    with pytest.raises(TraceError, match="exceeds the limit of 1 MiB when decompressed"):
        read_trace(gzip.compress(b" " * 2**21))
    with pytest.raises(TraceError, match="larger than the limit"):
        read_trace(b" " * 2**21)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("README.txt", "Our traces."),
        ("results.json", {"version": 1, "verdict": "pass", "runs": []}),
        ("labels.jsonl", ({"trace": "a.json", "passed": True},) * 2),
    ],
)
def test_non_trace_files_raise_not_a_trace_error(read_trace, name, data):
    with pytest.raises(NotATraceError):
        read_trace(data, name)


def test_explicit_format_overrides_detection(read_trace):
    assert read_trace(LINES, format="Text").detail == "plain_text"
    with pytest.raises(TraceError, match="is not in the format 'atif'"):
        read_trace(CHAT, format="atif")
    with pytest.raises(MastError, match="Did you mean 'openai'") as caught:
        read_trace(CHAT, format="opnai")
    assert not isinstance(caught.value, TraceError)


def test_directory_search_filters_by_file_name(write_file, tmp_path):
    traces = [
        write_file("", name) for name in ("a.JSON", "b.jsonl.gz", "deep/c.traj", "deep/notice-period.json")
    ]
    other_names = ("README.md", "LICENSE.txt", "shot.png", "all.tar.gz", "labels.jsonl", ".hidden.json")
    for name in (*other_names, ".git/x.json", "out/traces/x.json"):
        write_file("", name)
    os.mkfifo(tmp_path / "pipe.json")
    (tmp_path / "deep/loop").symlink_to(tmp_path)

    discovered = find_trace_files(
        [tmp_path, tmp_path / "deep"], ignore=[tmp_path / "out", tmp_path / "labels.jsonl"]
    )
    assert (discovered.files, discovered.skipped_count) == (traces, len(other_names) + 1)


def test_results_directory_is_searched_only_when_explicit(write_file, tmp_path):
    stored = write_file("", "old/traces/a.json")
    write_file("", "old/results.json"), write_file("", "old/junit.xml")
    assert stored not in find_trace_files([tmp_path]).files
    assert stored in find_trace_files([tmp_path / "old"]).files


def test_explicit_file_is_included_and_must_exist(write_file, tmp_path):
    assert find_trace_files([write_file("", "run.out")]).files == [tmp_path / "run.out"]
    with pytest.raises(MastError, match="does not exist"):
        find_trace_files([tmp_path / "typo"])
