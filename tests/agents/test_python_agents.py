"""`agent.python`, in an interpreter that cannot import mast-ci."""

import json
import os
import subprocess

import pytest

from tests.support.capture import InProcessProject
from tests.support.frameworks import find_python_with
from tests.support.project import PYTHON, has_ended
from tests.support.scripted_model import ScriptedModel, build_reply, get_tool_results

SCENARIO = {"id": "talk", "input": "a", "turns": ["b"]}


def create_project(directory, script, scenario=SCENARIO, **agent):
    agent = {"command": None, "python": "main:desk", "interpreter": PYTHON} | agent
    return InProcessProject(directory, script, [scenario], agent)


FUNCTION_AGENTS = [
    ("def desk(text): print('log'); return text + sys.stdin.read() + os.environ['MAST_TURN']", "b2"),
    ("async def desk(messages): return '|'.join(each['content'] for each in messages)", "a|a|b"),
    ("def desk(chat: list[dict], loud=False): return len(chat)", "3"),
    ("def desk(text, heard=[]): heard.append(text); return {'output': ''.join(heard)}", "ab"),
    ("def desk(messages): return [*messages, {'role': 'assistant', 'content': 'c'}]", "c"),
    ("async def desk(text): yield text; yield '!'", "b!"),
    ("def desk(): return lambda text: {'total': 7}", '{"total": 7}'),
]


@pytest.mark.parametrize(("script", "output"), FUNCTION_AGENTS)
def test_function_is_called_according_to_its_signature(tmp_path, script, output):
    [run] = create_project(tmp_path, script, SCENARIO | {"expect": {"output_equals": output}}).run_trials()
    assert run["outcome"] == "passed", run["problem"]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (
            "class Desk:\n    heard = ''\n    def chat(self, text): self.heard += text; return self.heard",
            "Desk.chat",
        ),
        (
            "def build_agent(heard=[]): return lambda text: heard.append(text) or ''.join(heard)",
            "build_agent",
        ),
    ],
)
def test_class_or_builder_is_called_once_without_arguments(tmp_path, script, name):
    scenario = SCENARIO | {"expect": {"output_equals": "ab"}}
    [run] = create_project(tmp_path, script, scenario, python=f"main:{name}").run_trials()
    assert run["outcome"] == "passed", run["problem"]


SEAT_TOOL = """
def get_seat(flight: str) -> str:
    'Look up a seat.\\n\\nArgs:\\n    flight: The flight.'
    return "23A"
"""
PROXIED_AGENTS = {
    "google.adk": "from google.adk import Agent\n"
    "desk = Agent(name='desk', model='gemini-test', tools=[get_seat])",
    "smolagents": "import smolagents as s\n"
    "desk = s.ToolCallingAgent([s.tool(get_seat)], s.OpenAIModel('test'))",
}


@pytest.mark.parametrize("module", PROXIED_AGENTS)
def test_framework_agent_keeps_history_under_the_proxy(tmp_path, module):
    def reply_as_seat_model(request):
        history = json.dumps(request.body)
        if "23A" not in history:
            return build_reply(request, calls=[("get_seat", {"flight": "LL1"})])
        answer = "Still 23A." if "Sure?" in history and "My seat?" in history else "Seat 23A."
        if module == "smolagents":
            return build_reply(request, calls=[("final_answer", {"answer": answer})])
        return build_reply(request, answer)

    scenario = {"id": "talk", "input": "My seat?", "turns": ["Sure?"], "contract": {"must_call": "get_seat"}}
    with ScriptedModel(reply_as_seat_model) as model:
        [run] = create_project(
            tmp_path,
            SEAT_TOOL + PROXIED_AGENTS[module],
            scenario | {"expect": {"output_equals": "Still 23A."}},
            interpreter=[find_python_with(module)],
            capture="proxy",
            upstream=model.url,
            env={"OPENAI_API_KEY": "unused", "GOOGLE_API_KEY": "unused"},
        ).run_trials()
    assert run["outcome"] == "passed", run["problem"]


@pytest.fixture(scope="module")
def oldest_python():
    python = os.environ.get("MAST_CI_OLDEST_PYTHON")
    if not python:
        pytest.skip("set MAST_CI_OLDEST_PYTHON to the path of a Python 3.9 interpreter")
    assert subprocess.check_output([python, "--version"], text=True).startswith("Python 3.9.")
    # -I and -S leave only the standard library importable.
    return [python, "-I", "-S"]


@pytest.mark.parametrize(("script", "output"), FUNCTION_AGENTS)
def test_host_runs_function_agents_on_python_3_9(tmp_path, oldest_python, script, output):
    scenario = SCENARIO | {"expect": {"output_equals": output}}
    [run] = create_project(tmp_path, script, scenario, interpreter=oldest_python).run_trials()
    assert run["outcome"] == "passed", run["problem"]


@pytest.mark.parametrize(
    ("script", "outcome", "expected_text"),
    [
        ("def desk(text): raise KeyError('order')", "failed", "KeyError: 'order'"),
        ("def desks(text): pass", "error", "Did you mean 'desks'"),
    ],
)
def test_host_reports_errors_on_python_3_9(tmp_path, oldest_python, script, outcome, expected_text):
    [run] = create_project(tmp_path, script, interpreter=oldest_python).run_trials()
    assert run["outcome"] == outcome and expected_text in run["problem"]


def test_package_file_loads_with_shell_command_interpreter(tmp_path):
    package = tmp_path / "back-end" / "desk"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("WORD = 'hello'")
    (package / "bot.py").write_text("from . import WORD\ndef answer(text): return WORD")
    agent = {"python": "back-end/desk/bot.py:answer", "interpreter": f"echo starting; {' '.join(PYTHON)}"}
    [run] = create_project(
        tmp_path, "", SCENARIO | {"expect": {"output_equals": "hello"}}, **agent
    ).run_trials()
    assert run["outcome"] == "passed"


@pytest.mark.parametrize(
    ("script", "agent", "outcome", "expected_text"),
    [
        ("def desk(text): print('log'); raise KeyError('order')", {}, "failed", "1: KeyError: 'order'"),
        ("def desk(text): sys.exit(0)", {}, "failed", "without an answer"),
        ("def desk(text): sys.exit(75)", {}, "error", "exited with 75"),
        ("import mast_ci.absent", {}, "error", "install what it needs"),
        ("def desks(text): pass", {}, "error", "Did you mean 'desks'"),
        ("def desk(text, other): pass", {}, "error", "one argument"),
        ("desk = 7", {}, "error", "Name a function"),
        ("", {"interpreter": ["no-such-python"]}, "error", "no-such-python"),
    ],
)
def test_missing_answer_is_classified_as_failure_or_error(tmp_path, script, agent, outcome, expected_text):
    [run] = create_project(tmp_path, script, **agent).run_trials()
    assert run["outcome"] == outcome and expected_text in run["problem"]


def test_missing_module_error_names_the_interpreter(tmp_path):
    [run] = create_project(tmp_path, "import absent_library").run_trials()
    assert run["outcome"] == "error"
    assert f"'absent_library' in {PYTHON[0]} (set `agent.interpreter`" in run["problem"]


def test_name_suggestion_has_no_duplicate_punctuation(tmp_path):
    stdout = create_project(tmp_path, "def desks(text): pass")("run").stdout
    assert "Did you mean 'desks'?" in stdout and "?." not in stdout


def test_hanging_agent_is_killed_at_timeout(tmp_path):
    project = create_project(tmp_path, "def desk(text): note(os.getpid()); time.sleep(600)", timeout=1.5)
    [run] = project.run_trials()
    assert "timed out" in run["problem"] and all(map(has_ended, project.notes))


SEAT_PRELUDE = '''
import dataclasses
@dataclasses.dataclass
class Trip:
    flight: str = "LL1"
def update_seat(seat: str) -> str:
    """Changes the seat."""
    return "moved"
'''
FRAMEWORKS = {
    "agents": """
from agents import Agent, function_tool
seats = Agent(name="Seats", model="m", tools=[function_tool(update_seat)])
desk = Agent[Trip](name="Triage", model="m", handoffs=[seats], instructions=lambda run, _: run.context.flight)
""",
    "pydantic_ai": """
from pydantic_ai import Agent
desk = Agent("openai:m", tools=[update_seat], deps_type=Trip, instructions=lambda run: run.deps.flight)
""",
    "langgraph": """
from langchain.agents import create_agent
desk = create_agent("openai:m", [update_seat], system_prompt="LL1")
""",
}


def reply_as_seat_model(request):
    body = request.body
    tools, items = str(body["tools"]), str(body.get("messages") or body["input"])
    if "transfer_to_seats" in tools:
        return build_reply(request, calls=[("transfer_to_seats", {})])
    if "moved" in get_tool_results(body):
        return build_reply(request, "You have 23A.")
    if "23A" in items and "Move me" in items:
        return build_reply(request, calls=[("update_seat", {"seat": "23A"})])
    return build_reply(request, "Which seat?")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_framework_agent_keeps_history_and_reports_tool_calls(tmp_path, framework):
    scenario = {
        "id": "seat",
        "input": "Move me",
        "turns": {"when": "seat", "say": "23A"},
        "expect": {"output_equals": "You have 23A."},
        "contract": {"must_finish": {"tool": "update_seat", "arguments": {"seat": {"matches": "^23"}}}},
    }
    no_tracing = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    project = create_project(
        tmp_path, SEAT_PRELUDE + FRAMEWORKS[framework], scenario, interpreter=find_python_with(framework)
    )
    with ScriptedModel(reply_as_seat_model) as model:
        [run] = project.run_trials(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="none", **no_tracing)
    assert run["outcome"] == "passed", run["problem"]
    steps = [step for step in project.read_steps(run) if step.get("role") != "system"]
    assert [step["content"] for step in steps if step["kind"] != "handoff"] == [
        *("Move me", "Which seat?", "23A", "moved", "You have 23A.")
    ]
    assert [step["to"] for step in steps if step["kind"] == "handoff"] == ["Seats"] * (framework == "agents")
    assert run["tokens"] == 120 * len(model.requests) and "LL1" in str(model.requests[0].body)


def test_a_graph_that_interrupts_is_resumed_with_the_next_turn(tmp_path):
    script = """
        from langgraph.graph import MessagesState, StateGraph
        from langgraph.types import interrupt
        class Cart: pass
        class State(MessagesState):
            cart: Cart
        desk = StateGraph(State)
        def ask(state): return {"messages": [("ai", "Got " + interrupt("Sure?"))], "cart": Cart()}
        desk.add_node(ask)
        desk.set_entry_point("ask")
    """
    project = create_project(tmp_path, script, interpreter=find_python_with("langgraph"))
    [run] = project.run_trials(LANGSMITH_TRACING="false")
    assert [step["content"] for step in project.read_steps(run)] == ["a", "Sure?", "b", "Got b"]


@pytest.mark.parametrize(("store", "first"), [("None", "a"), ("own", "earlier a")])
def test_graph_uses_its_own_store_or_a_per_trial_store(tmp_path, store, first):
    script = f"""
        from langgraph.config import get_store
        from langgraph.graph import MessagesState, StateGraph
        from langgraph.store.memory import InMemoryStore
        own = InMemoryStore()
        own.put(("said",), "earlier", dict())
        def recall(state):
            get_store().put(("said",), state["messages"][-1].content, dict())
            return dict(messages=[("ai", " ".join(each.key for each in get_store().search(("said",))))])
        desk = StateGraph(MessagesState).add_node(recall).set_entry_point("recall").compile(store={store})
    """
    project = create_project(tmp_path, script, interpreter=find_python_with("langgraph"))
    [run] = project.run_trials(LANGSMITH_TRACING="false")
    assert [step["content"] for step in project.read_steps(run)] == ["a", first, "b", f"{first} b"]


def test_stubbed_trace_retains_agent_names(tmp_path):
    scenario = {
        "id": "seat",
        "input": "Move me to 23A",
        "tools": {"update_seat": {"returns": "moved"}},
        "contract": {"roles": {"Triage": [], "Seats": "update_seat"}},
    }
    script, python = SEAT_PRELUDE + FRAMEWORKS["agents"], find_python_with("agents")
    with ScriptedModel(reply_as_seat_model) as model:
        project = create_project(
            tmp_path, script, scenario, interpreter=python, capture="proxy", upstream=model.url
        )
        [run] = project.run_trials(OPENAI_API_KEY="none", OPENAI_AGENTS_DISABLE_TRACING="1")
    assert run["outcome"] == "passed", run["problem"]
    assert [step["agent"] for step in project.read_steps(run) if "agent" in step] == [
        "Triage",
        "Triage",
        "Seats",
        "Seats",
    ]


def test_crash_on_missing_context_suggests_agent_context(tmp_path):
    script = SEAT_PRELUDE.replace('flight: str = "LL1"', "flight: str") + FRAMEWORKS["pydantic_ai"]
    with ScriptedModel(reply_as_seat_model) as model:
        project = create_project(tmp_path, script, interpreter=find_python_with("pydantic_ai"))
        [run] = project.run_trials(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="none")
    assert "no attribute 'flight'" in run["problem"] and "Set `agent.context`" in run["problem"]
