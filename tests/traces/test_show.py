import json
import re
import textwrap

from tests.support.command import ROOT, mast_ci
from tests.traces.chat_messages import (
    CHAT,
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
)


def test_terminal_output_lists_steps(write_file, tmp_path):
    output = mast_ci(
        "show", write_file([*CHAT[:3], make_call_message(("b", "mail", {})), CHAT[3]]), cwd=tmp_path
    )
    assert output.stdout.strip() == textwrap.dedent("""\
        Run: format openai, 4 steps, 2 tool calls (1 failed)
        Task:
          Pay

        1  user
             Pay
        2  tool pay({"sum": 5}) FAILED
             Error: declined
        3  tool mail({}) NO RESULT
        4  assistant
             Paid.

        Final answer:
          Paid.""")


def test_error_message_quoting_file_is_redacted(write_file, tmp_path):
    path = write_file({"version": "tangerine-walrus", "steps": [{"kind": "message", "content": "Hi"}]})
    rejected = mast_ci("show", path, cwd=tmp_path, env={"DB_PASSWORD": "tangerine-walrus"})
    assert rejected.returncode == 2 and "[REDACTED:DB_PASSWORD]" in rejected.stderr


def test_long_steps_are_truncated_without_full_flag(write_file, tmp_path):
    path = write_file("x" * 700 + "END")
    output = mast_ci("show", path, cwd=tmp_path).stdout
    assert "103 more characters" in output and "read as plain steps" in output
    assert "END" in mast_ci("show", path, "--full", cwd=tmp_path).stdout


def test_json_output_is_one_redacted_line_per_run_and_round_trips(write_file, tmp_path):
    path = write_file([CHAT, [make_user_message("Key?"), make_assistant_message("It is opensesame1")]])
    stdout = mast_ci("show", path, "--json", cwd=tmp_path, env={"SHOP_TOKEN": "opensesame1"}).stdout
    first, second = map(json.loads, stdout.splitlines())
    assert (first["tool_calls"], first["failed_tool_calls"], first["agents"]) == (["pay"], ["pay"], [])
    assert second["final"] == "It is [REDACTED:SHOP_TOKEN]"
    assert mast_ci("show", write_file(stdout, "again"), "--json", cwd=tmp_path).stdout == stdout


def test_control_sequences_in_agent_text_are_escaped(write_file, tmp_path):
    untrusted_text = "\n::error::x ##[group] \x1b[2J\0 \ud800"
    path = write_file(
        [
            make_user_message(untrusted_text),
            make_call_message(("a", untrusted_text, {"a": untrusted_text})) | {"name": untrusted_text},
            make_result_message("a", untrusted_text),
        ]
    )
    for flags in ([], ["--full"], ["--json"]):
        output = mast_ci("show", path, *flags, cwd=tmp_path).stdout
        assert "error" in output and not re.search(r"(?m)^\s*::|##\[|[\x1b\0]", output)


def test_an_unreadable_file_exits_2(write_file, tmp_path):
    output = mast_ci("show", write_file('[{"role": "us'), cwd=tmp_path)
    assert output.returncode == 2 and "trace:1: is truncated" in output.stderr


def test_the_documented_reader_works_through_its_entry_point(write_file, tmp_path):
    docs = (ROOT / "docs/traces.md").read_text()
    write_file(re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1], "site/acme_reader.py")
    write_file("Name: acme\nVersion: 1\n", "site/acme-1.dist-info/METADATA")
    write_file("[mast_ci.readers]\nacme = acme_reader\n", "site/acme-1.dist-info/entry_points.txt")
    path = write_file(
        {"acme_run": [{"tool": "pay", "input": {}, "output": "no", "ok": False}], "answer": "Paid."}
    )
    output = json.loads(
        mast_ci("show", path, "--json", cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"}).stdout
    )
    assert (output["format"], output["failed_tool_calls"], output["final"]) == ("acme", ["pay"], "Paid.")
    path = write_file(
        {"acme_run": [{"tool": "pay", "input": {}, "output": {"a": 1}, "ok": True}], "answer": "Paid."}
    )
    rejected = mast_ci("show", path, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"})
    assert "'content' as dict, not str" in rejected.stderr and "Traceback" not in rejected.stderr


def test_gap_is_redacted_in_output_notes_and_stored_trace(write_file, tmp_path):
    path = write_file({"steps": [{"kind": "message", "content": "Hi"}], "gaps": ["Lost tangerine-walrus."]})
    env, gap = {"DB_PASSWORD": "tangerine-walrus"}, "Lost [REDACTED:DB_PASSWORD]."
    assert f"incomplete. {gap}" in mast_ci("show", path, cwd=tmp_path, env=env).stdout
    mast_ci("judge", path, "--out", "out", cwd=tmp_path, env=env)
    [run] = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    assert f"The trace is incomplete. {gap}" in run["notes"]
    assert json.loads((tmp_path / "out" / run["trace"]).read_text())["gaps"] == [gap]
