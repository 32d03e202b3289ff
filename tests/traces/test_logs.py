import pytest

from mast_ci.traces.reading import read_traces
from tests.traces.chat_messages import summarize_steps

SEPARATOR = "-" * 80
CHATDEV = """[2026-01-01 10:00:00 INFO] **[Preprocessing]**
**ChatDev Starts** (1)
**task_prompt**: Make a clock
**project_name**: Clock
[2026-01-01 10:00:01 INFO] Boss: **[Start Chat]**

[You are Coder.]

Write it.
[2026-01-01 10:00:02 INFO] **[OpenAI_Usage_Info Receive]**
total_tokens: 30
[2026-01-01 10:00:02 INFO] Coder: **Coder<->Boss on : Coding, turn 0**

[You are Coder.]

print(time)
"""
METAGPT = f"""[2026-01-01 10:00:00] FROM: Human TO: {{'<all>'}}
ACTION: UserRequirement
CONTENT:
Make a clock
{SEPARATOR}

[2026-01-01 10:00:05] NEW MESSAGES:

Coder:
print(time)
{SEPARATOR}
Tester: Fine.
{SEPARATOR}
"""
METAGPT_CONSOLE = (
    "2026-01-01 10:00:00.1 | INFO     | metagpt.roles.role:_act:1 - Al(Coder): to do Write\nprint(time)"
)
HYPERAGENT = """HyperAgent_x - INFO - Initialized tools
HyperAgent_x - INFO - Planner's Response: Find it.
Subgoal: look
HyperAgent_x - INFO - Navigator->Planner: In a.py.
"""
MAGENTIC = """pip says hello
---------- TextMessage (user) ----------
Who?
---------- MagenticOneOrchestrator ----------
Ask the web.
"""
AG2 = f"""user_proxy (to desk):

Pay

{SEPARATOR}
desk (to user_proxy):

***** Suggested tool call (a): pay *****
Arguments:
{{"sum": 5}}
{"*" * 40}

{SEPARATOR}
user_proxy (to desk):

***** Response from calling tool (a) *****
Error: no
{"*" * 40}
"""
OPENMANUS = "Enter your prompt: Run it\n" + "".join(
    f"2026-01-01 10:00:00.000 | INFO     | app.agent.toolcall:think:1 - {line}\n"
    for line in (
        "✨ Manus's thoughts: I will run it.",
        "🛠️ Manus selected 1 tools to use",
        '🔧 Tool arguments: {"code": "x"}',
        "🔧 Activating tool: 'python'...",
        "🎯 Tool 'python' completed its mission! Result: "
        "Observed output of cmd `python` executed:\nError: no",
    )
)
APPWORLD = """******************** Task 1/2 (t_1)  ********************
Play a song.
Response from Supervisor Agent
    send_message('spotify', 'Play')

Entering spotify Agent message loop
    Response from Spotify Agent
        apis.spotify.play()

    Message to spotify Agent
        Playing.
Exiting Spotify Agent message loop
"""
LOGS = {
    "chatdev": (
        CHATDEV,
        ["system: You are Coder.", "[Boss] user: Write it.", "[Coder] assistant: print(time)"],
    ),
    "metagpt": (
        METAGPT,
        ["user: Make a clock", "[Coder] assistant: print(time)", "[Tester] assistant: Fine."],
    ),
    "metagpt console": (METAGPT_CONSOLE, ["[Coder] assistant: print(time)"]),
    "hyperagent": (
        HYPERAGENT,
        ["[Planner] assistant: Find it.\nSubgoal: look", "[Navigator] handoff to Planner: In a.py."],
    ),
    "magentic-one": (
        MAGENTIC,
        ["system: pip says hello", "user: Who?", "[MagenticOneOrchestrator] assistant: Ask the web."],
    ),
    "ag2-classic": (AG2, ["[user_proxy] user: Pay", '[desk] pay({"sum": 5}) → Error: no!']),
    "openmanus": (
        OPENMANUS,
        ["[Manus] assistant: I will run it.", '[Manus] python({"code": "x"}) → Error: no!'],
    ),
    "appworld": (
        APPWORLD,
        ["[Supervisor] handoff to Spotify", "[Spotify] assistant: apis.spotify.play()", "user: Playing."],
    ),
}


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize(
    "serialize", [str, lambda log: log.replace("\n", "\r\n"), lambda log: {"trajectory": log.split("\n")}]
)
def test_log_is_split_into_turns_with_speakers(read_trace, name, serialize):
    log, expected_suffix = LOGS[name]
    trace = read_trace(serialize(log))
    assert (trace.format, summarize_steps(trace)[-len(expected_suffix) :]) == (
        name.split()[0],
        expected_suffix,
    )


def test_log_task_tokens_and_line_numbers_are_parsed(read_trace):
    chatdev = read_trace(CHATDEV)
    assert (chatdev.task, chatdev.tokens, chatdev.steps[-1].source) == ("Make a clock", 30, 11)
    assert read_trace(OPENMANUS).task == "Run it"


def test_each_appworld_task_is_a_run(write_file):
    traces = read_traces(write_file(APPWORLD + APPWORLD.replace("t_1", "t_2")))
    assert [(trace.scenario, trace.task) for trace in traces] == [
        ("t_1", "Play a song."),
        ("t_2", "Play a song."),
    ]
    assert [trace.steps[1].source for trace in traces] == [2, 14]


def test_magentic_one_history_is_parsed(read_trace):
    turns = {
        "human": "Who?",
        "Orchestrator (thought)": "Hm.",
        "Orchestrator (-> Web)": "Look.",
        "Web": "FINAL ANSWER: Al",
    }
    trace = read_trace({"history": [{"role": role, "content": text} for role, text in turns.items()]})
    assert summarize_steps(trace)[:3] == [
        "user: Who?",
        "[Orchestrator] reasoning: Hm.",
        "[Orchestrator] handoff to Web: Look.",
    ]
    assert trace.final == "Al"


def test_turns_with_only_speaker_and_content_are_parsed(read_trace):
    steps = [
        {"agent": "mathproxy", "content": "Solve"},
        {"agent": "solver", "content": "4", "kind": "tool_call"},
    ]
    trace = read_trace({"steps": steps, "metadata": {"task": "2+2"}})
    assert (summarize_steps(trace), trace.task) == (
        ["[mathproxy] user: Solve", "[solver] assistant: 4"],
        "2+2",
    )


@pytest.mark.parametrize(
    ("log", "steps"),
    [
        ("[INFO] one\n  more\n[INFO] two\n", ["[INFO] one\n  more", "[INFO] two"]),
        ("one\nmore\n\n\ntwo", ["one\nmore", "two"]),
        ('{"level": "info"}\nstarted', ['{"level": "info"}', "started"]),
    ],
)
def test_unrecognized_log_is_read_as_plain_text(read_trace, log, steps):
    trace = read_trace(log, "run.log")
    assert ([step.content for step in trace.steps], trace.detail, trace.final) == (steps, "plain_text", None)
