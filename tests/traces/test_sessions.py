"""Session files of coding agents and benchmarks, which contain more than the conversation."""

import io
import json
import zipfile

import pytest

from mast_ci.traces import loading
from mast_ci.traces.discovery import find_trace_files
from mast_ci.traces.model import TraceError
from mast_ci.traces.reading import read_traces
from tests.traces import format_samples
from tests.traces.chat_messages import (
    CHAT,
    CHAT_SUMMARY,
    make_assistant_message,
    make_call_message,
    make_result_message,
    make_user_message,
    summarize_steps,
)
from tests.traces.format_samples import make_claude_code_lines, make_codex_lines, make_text_block


def make_text_reply(text):
    return {"role": "assistant", "content": [make_text_block(text)]}


def make_slash_command(name, arguments=""):
    return make_user_message(f"<command-name>{name}</command-name>\n<command-args>{arguments}</command-args>")


def test_claude_code_local_commands_and_notices_are_not_the_task(read_trace):
    command_output = make_user_message("<local-command-stdout>Set model</local-command-stdout>")
    prompt = make_user_message(
        [make_text_block("<ide_opened_file>a.py</ide_opened_file>"), make_text_block("Pay")]
    )
    lines = [
        make_slash_command("/clear"),
        make_slash_command("/model"),
        command_output,
        make_user_message("<bash-input>ls</bash-input>"),
        prompt,
    ]
    trace = read_trace(make_claude_code_lines([*lines, make_text_reply("Paid.")]))
    assert summarize_steps(trace) == [
        "system: <ide_opened_file>a.py</ide_opened_file>",
        "user: Pay",
        "assistant: Paid.",
    ]


def test_answered_slash_command_is_task_and_clear_starts_new_run(write_file):
    lines = [
        make_slash_command("/review", "12"),
        make_text_reply("Fine."),
        make_slash_command("/clear"),
        make_user_message("Pay"),
        make_text_reply("Paid."),
    ]
    traces = read_traces(write_file(make_claude_code_lines(lines)))
    assert [(item.id, item.task, item.final) for item in traces] == [
        ("s", "/review 12", "Fine."),
        ("s-2", "Pay", "Paid."),
    ]


@pytest.mark.parametrize(("parent", "expected_prefix"), [("u2", ["Hi", "Yes?"]), (None, [])])
def test_a_rewind_abandons_a_branch(read_trace, parent, expected_prefix):
    lines = make_claude_code_lines(
        [
            make_user_message("Hi"),
            make_text_reply("Yes?"),
            make_user_message("Buy"),
            make_text_reply("Bought."),
            make_user_message("Pay"),
            make_text_reply("Paid."),
        ]
    )
    lines[4]["parentUuid"] = parent
    assert [step.content for step in read_trace(lines).steps] == [*expected_prefix, "Pay", "Paid."]


def test_parallel_results_are_not_treated_as_branches(read_trace):
    lines = make_claude_code_lines(
        [format_samples.make_anthropic_messages()[index] for index in (0, 1, 3, 2, 4, 5)]
    )
    lines[3]["parentUuid"], lines[4]["parentUuid"] = "u2", "u3"
    assert [step.content for step in read_trace(lines).steps][1:3] == [
        format_samples.LOOKUP_RESULT,
        format_samples.PAYMENT_ERROR,
    ]


def test_subagent_sets_neither_task_nor_final_answer(read_trace):
    subagent_lines = [
        line | {"isSidechain": True, "agentId": "scout", "uuid": f"x{n}"}
        for n, line in enumerate(
            make_claude_code_lines([make_user_message("Look"), make_text_reply("Seen.")])
        )
    ]
    trace = read_trace(
        [
            subagent_lines[0],
            *make_claude_code_lines([make_user_message("Pay"), make_text_reply("Paid.")]),
            subagent_lines[1],
        ]
    )
    assert (trace.task, trace.final, trace.agents) == ("Pay", "Paid.", ["scout"])
    assert read_trace(subagent_lines).task == "Look"


def test_subagent_in_separate_file_is_reported_as_gap(read_trace):
    lines = make_claude_code_lines()
    lines[2]["toolUseResult"] = {"totalToolUseCount": 3}
    assert "separate file" in read_trace(lines).gaps[0]


def make_tool_turn(call_id, tool, **result_fields):
    call = {"type": "tool_use", "id": call_id, "name": tool, "input": {}}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": "ok"}
    return [
        {"type": "assistant", "message": {"role": "assistant", "content": [call]}},
        {"type": "user", "message": make_user_message([result]), "toolUseResult": result_fields},
    ]


def write_session_with_subagents(directory):
    """Write a session whose background sub-agent `a1` starts `a2`, and return the session's file."""
    prompt, notice = (
        {"type": "user", "message": make_user_message(text)}
        for text in ("Tidy up", "<task-notification>\n<task-id>a1</task-id>\n</task-notification>")
    )
    main_lines = [
        *(prompt, *make_tool_turn("t1", "Agent", status="async_launched", agentId="a1")),
        *(*make_tool_turn("t2", "Read"), notice, {"type": "assistant", "message": make_text_reply("Done.")}),
    ]
    files = {"s.jsonl": main_lines}
    for agent_id, lines in {
        "a1": make_tool_turn("t3", "Agent", totalToolUseCount=1, agentId="a2"),
        "a2": make_tool_turn("t4", "Bash"),
    }.items():
        sidechain_fields = {"isSidechain": True, "agentId": agent_id}
        files[f"s/subagents/agent-{agent_id}.jsonl"] = [line | sidechain_fields for line in lines]
    (directory / "s/subagents").mkdir(parents=True)
    for name, lines in files.items():
        (directory / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return directory / "s.jsonl"


def test_subagent_files_are_read_as_part_of_their_session(tmp_path):
    [trace] = read_traces(file := write_session_with_subagents(tmp_path))
    calls = [(step.agent, step.name) for step in trace.steps if step.kind == "tool"]
    assert calls == [(None, "Agent"), (None, "Read"), ("a1", "Agent"), ("a2", "Bash")]
    assert (trace.gaps, trace.final, find_trace_files([tmp_path]).files) == ([], "Done.", [file])


@pytest.mark.parametrize("agent_id", ["a1", "a2"])
def test_truncated_subagent_file_is_reported_as_gap(tmp_path, agent_id):
    file = write_session_with_subagents(tmp_path)
    (tmp_path / f"s/subagents/agent-{agent_id}.jsonl").write_text('{"type": "assi')
    assert "separate file" in read_traces(file)[0].gaps[0]


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        (json.dumps({"output": "locked", "metadata": {"exit_code": 1}}), True),
        (json.dumps({"output": "fine", "metadata": {"exit_code": 0}}), False),
        ("Chunk ID: 1a\nWall time: 0.1 seconds\nProcess exited with code 2\nOutput:\nlocked", True),
        ("Chunk ID: 1a\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\nExit code: 1", False),
        ("apply_patch verification failed: no such file", True),
    ],
)
def test_codex_failure_formats_are_detected(read_trace, output, failed):
    prompt, call, answer = format_samples.make_responses_history()[:3]
    assert read_trace(make_codex_lines([prompt, call, answer | {"output": output}])).steps[1].failed is failed


def test_codex_context_and_rolled_back_turns_are_excluded(read_trace):
    def make_prompt(text):
        return {"type": "message", **make_user_message([make_text_block(text, "input_text")])}

    context = (
        make_prompt("# AGENTS.md instructions for /app"),
        make_prompt("<environment_context></environment_context>"),
    )
    lines = make_codex_lines([*context, make_prompt("Buy"), make_text_reply("Bought."), make_prompt("Pay")])
    lines.insert(5, {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}})
    lines.append({"type": "event_msg", "payload": {"type": "turn_aborted", "reason": "interrupted"}})
    trace = read_trace(lines)
    assert (trace.task, trace.final, trace.crash) == ("Pay", None, "the turn was interrupted")


def test_codex_exec_deduplicates_commands_and_keeps_unfinished_ones(read_trace):
    def make_line(event, name, **item):
        return {"type": event, "item": {"id": name, "type": "command_execution", "command": name, **item}}

    executed = (
        make_line("item.started", "ls"),
        make_line("item.completed", "ls", aggregated_output="no", exit_code=2),
    )
    trace = read_trace(
        [*executed, make_line("item.started", "top"), {"type": "turn.failed", "error": {"message": "Quota"}}]
    )
    assert summarize_steps(trace) == ['shell({"command": "ls"}) → no!', 'shell({"command": "top"})?']
    assert trace.crash == "Quota"


def test_gemini_cli_lines_replace_and_rewind_messages(read_trace):
    shell = {"id": "a", "name": "run_shell_command", "args": {}, "status": "success"}
    executed = shell | {
        "result": [{"functionResponse": {"response": {"output": "Output: no\nExit Code: 1"}}}]
    }
    trace = read_trace(
        (
            {"sessionId": "s", "projectHash": "0"},
            {"id": "1", "type": "user", "content": "Buy"},
            {"$rewindTo": "1"},
            {"id": "2", "type": "user", "content": [{"text": "Pay"}]},
            {"id": "3", "type": "gemini", "content": ""},
            {"$set": {"summary": "Paying"}},
            {"id": "3", "type": "gemini", "thoughts": [{"description": "Try it"}], "toolCalls": [executed]},
        )
    )
    assert summarize_steps(trace) == [
        "user: Pay",
        "reasoning: Try it",
        "run_shell_command({}) → Output: no\nExit Code: 1!",
    ]


def test_adk_drops_partial_events_and_parses_reasoning_and_handoff(read_trace):
    def make_event(author, *parts, **fields):
        return {"author": author, "invocation_id": "i", "content": {"parts": list(parts)}, **fields}

    handoff = {"function_call": {"name": "transfer_to_agent", "args": {"agent_name": "till"}}, "text": None}
    events = [
        make_event("user", {"text": "Pay"}),
        make_event("desk", handoff),
        make_event("till", {"text": "Pa"}, partial=True),
    ]
    trace = read_trace([*events, make_event("till", {"text": "Easy", "thought": True}, {"text": "Paid."})])
    assert summarize_steps(trace)[2:] == ["[till] reasoning: Easy", "[till] assistant: Paid."]
    assert trace.steps[1].to == "till"


@pytest.mark.parametrize(("code", "failed"), [(0, False), (1, True), (-1, False)])
def test_an_openhands_evaluation_has_exit_codes_and_its_error(read_trace, code, failed):
    history = [
        {"id": 1, "source": "agent", "action": "run", "args": {"command": "ls", "blocking": False}},
        {
            "id": 2,
            "cause": 1,
            "observation": "run",
            "content": "a",
            "extras": {"metadata": {"exit_code": code}},
        },
    ]
    trace = read_trace({"instance_id": "app-1", "history": history, "error": "Too many iterations"})
    assert summarize_steps(trace) == ['run({"command": "ls"}) → a' + "!" * failed]
    assert (trace.scenario, trace.crash) == ("app-1", "Too many iterations")


def test_single_openhands_event_error_explains_concatenation(read_trace):
    with pytest.raises(TraceError, match="cat events"):
        read_trace(format_samples.make_openhands_sdk_events()[1])


def test_tau2_user_tool_calls_are_not_agent_steps(read_trace):
    user_tool_messages = (
        make_call_message(("u", "reboot", {})) | {"role": "user"},
        make_result_message("u", "Error: no") | {"requestor": "user"},
    )
    trace = read_trace(
        format_samples.make_tau2_results(
            [CHAT[0], *user_tool_messages, CHAT[1], make_result_message("a", "No") | {"error": True}],
            "max_steps",
        )
    )
    assert [(step.name, step.failed) for step in trace.steps if step.kind == "tool"] == [("pay", True)]
    assert (trace.scenario, trace.trial, trace.gaps) == ("7", 2, []) and "max_steps" in trace.crash


def test_swe_agent_rejected_edit_is_a_failure(read_trace):
    history = [
        make_user_message("Fix"),
        make_assistant_message("Editing") | {"action": "edit 1:1"},
        make_user_message("Your edit was not applied: no match"),
    ]
    assert read_trace({"trajectory": [], "info": {}, "history": history}).steps[-1].failed


def make_archive(files, method=zipfile.ZIP_ZSTANDARD):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as file:
        for name, content in files.items():
            file.writestr(name, json.dumps(content))
    return buffer.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_ZSTANDARD, zipfile.ZIP_DEFLATED])
def test_an_inspect_archive_has_a_run_for_each_sample(write_file, method):
    sample = {
        "id": 1,
        "epoch": 1,
        "messages": [*CHAT[:3], make_assistant_message("attachment://k")],
        "attachments": {"k": "Paid."},
    }
    unlisted = sample | {"epoch": 2, "events": [{"event": "tool", "id": "z", "function": "grep"}]}
    files = {"header.json": {}, "samples/1_epoch_1.json": sample, "samples/1_epoch_2.json": unlisted}
    first, second = read_traces(write_file(make_archive(files, method), "log.eval"))
    assert (summarize_steps(first), first.gaps, second.trial) == (
        CHAT_SUMMARY,
        [],
        2,
    ) and "'grep'" in second.gaps[0]


def test_unrelated_corrupt_or_oversized_archive_is_rejected(read_trace, monkeypatch):
    monkeypatch.setattr(loading, "MAX_BYTES", 2**20)
    large = make_archive({"header.json": {}, "samples/1.json": " " * 2**21})
    for data, cause in [
        (make_archive({"a.json": {}}), "not an Inspect log"),
        (large[:-30], "corrupt"),
        (large, "1 MiB"),
    ]:
        with pytest.raises(TraceError, match=cause):
            read_trace(data)


def test_local_command_without_output_is_not_the_task(read_trace):
    lines = make_claude_code_lines(
        [
            make_slash_command("/exit"),
            make_user_message("Caveat"),
            make_user_message("Pay"),
            make_text_reply("Paid."),
        ]
    )
    lines[1]["isMeta"] = True
    assert read_trace(lines).task == "Pay"


def test_the_context_of_a_saved_gemini_chat_is_not_the_task(read_trace):
    context = {"role": "user", "parts": [{"text": "<session_context>Today is Monday</session_context>"}]}
    trace = read_trace([context, *format_samples.make_gemini_contents()])
    assert (trace.task, trace.gaps, len(trace.steps)) == (format_samples.TASK, [], 5)


def test_version_1_of_mini_swe_agent_has_its_commands_in_its_replies(read_trace):
    messages = [
        make_user_message("Fix"),
        make_assistant_message("Look:\n```bash\nls\n```"),
        make_user_message("<returncode>2</returncode>"),
    ]
    saved = {
        "trajectory_format": "mini-swe-agent-1",
        "info": {"exit_status": "Submitted"},
        "messages": messages,
    }
    assert summarize_steps(read_trace(saved))[-1] == 'bash({"command": "ls"}) → <returncode>2</returncode>!'


def test_claude_code_may_write_a_result_before_its_call(read_trace):
    lines = make_claude_code_lines()
    trace = read_trace([lines[0], lines[2], lines[1], *lines[3:]])
    assert (summarize_steps(trace), trace.gaps) == (summarize_steps(read_trace(lines)), [])


def test_unrecovered_claude_code_api_error_is_a_crash(read_trace):
    prompt_line, reply_line = make_claude_code_lines([make_user_message("Pay"), make_text_reply("Paid.")])
    error = {"type": "system", "subtype": "api_error", "error": {"status": 500}}
    assert read_trace([prompt_line, error]).crash == "the last model call failed"
    assert read_trace([prompt_line, error, reply_line]).crash is None


@pytest.mark.parametrize(("tool", "has_gap"), [("exec", False), ("shell", True)])
def test_calls_inside_codex_script_produce_no_gap(read_trace, tool, has_gap):
    script = {"type": "custom_tool_call", "call_id": "a", "name": tool, "input": "tools.apply_patch(fix)"}
    lines = make_codex_lines([format_samples.make_responses_history()[0], script])
    lines.append({"type": "event_msg", "payload": {"type": "patch_apply_end", "call_id": "exec-1"}})
    assert bool(read_trace(lines).gaps) is has_gap


def test_unanswered_finish_call_is_final_answer(read_trace):
    ending = [make_user_message("Pay"), make_call_message(("a", "finish", {"message": "Paid."}))]
    assert summarize_steps(read_trace(ending)) == ["user: Pay", "assistant: Paid."]
    assert read_trace([*ending, make_result_message("a", "Order closed")]).steps[1].name == "finish"


def make_gemini_session(*messages):
    records = [{"type": kind, "content": text} for kind, text in messages]
    return {"sessionId": "s", "projectHash": "p", "messages": records}


def test_gemini_cli_injected_user_messages_are_not_the_task(read_trace):
    notices = ("User has manually exited Plan Mode.", "System: Please continue.")
    session = make_gemini_session(*(("user", item) for item in (*notices, "Pay")), ("gemini", "Paid."))
    session["messages"][1]["displayContent"] = [{"functionResponse": {"name": "pay", "response": {}}}]
    trace = read_trace(session)
    assert (trace.task, trace.gaps) == ("Pay", [])


@pytest.mark.parametrize(
    ("ending", "crash"),
    [
        ([("gemini", "Paid.")], None),
        ([("error", "No quota"), ("gemini", "Paid.")], None),
        ([("error", "No quota"), ("info", "See the log")], "No quota"),
        ([("gemini", "I will"), ("error", "[API Error: cut]")], "[API Error: cut]"),
    ],
)
def test_gemini_local_command_error_is_not_a_crash(read_trace, ending, crash):
    assert (
        read_trace(make_gemini_session(("user", "Pay"), *ending, ("error", "No such folder"))).crash == crash
    )


def test_an_openhands_instance_without_events_does_not_stop_the_others(write_file):
    line = {"instance_id": "a", "instruction": "Pay", "test_result": {}}
    agent_events = [
        event for event in format_samples.make_openhands_sdk_events() if event["source"] != "user"
    ]
    executed, unstarted = read_traces(write_file((line | {"history": agent_events}, line | {"history": []})))
    assert (executed.task, executed.crash, unstarted.task, unstarted.crash) == (
        "Pay",
        None,
        "Pay",
        "the run recorded no events",
    )


@pytest.mark.parametrize("unnamed", [{}, {"session_id": "default"}])
def test_claude_code_prompt_without_id_joins_next_session(read_trace, unnamed):
    prompt = {"type": "user", "message": make_user_message("Pay"), **unnamed}
    hook = {"type": "control_request", "request": {"tool_use_id": "a"}}
    trace = read_trace(
        (prompt, hook, {"type": "assistant", "message": make_assistant_message("Paid."), "session_id": "s"})
    )
    assert (trace.task, trace.final, trace.gaps) == ("Pay", "Paid.", [])
