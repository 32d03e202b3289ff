"""Loads an agent and runs its turns. The project's interpreter executes this file as a script.

That interpreter may be Python 3.9 without mast-ci, so only the standard library is imported. Each line on
stdin requests a reply to $MAST_MESSAGES, which is written to the file named by the third argument.
"""

from __future__ import annotations

import asyncio
import dataclasses
import importlib
import inspect
import json
import os
import re
import sys
import traceback
import uuid
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

BUILDER_NAME = re.compile(r"(?:create|build|make|get|init|initialize|setup)_\w*(?:agent|graph|workflow)")
"""A function with such a name builds the agent, even if it has optional parameters."""

_ANSWER_KEYS = ("final_output", "output", "answer", "reply", "response", "content", "text", "message")
_MESSAGES_NAME = re.compile(r"(?i)messages|msgs|history|conversation")
_LIST_TYPE = re.compile(r"(?i)(?:<class ')?(?:[\w.]+\.)?(?:list|sequence)\b")

_loop = asyncio.new_event_loop()
"""Shared by all turns, since an async client is bound to the event loop that first used it."""
_project_directory = Path.cwd()
"""The interpreter starts here, and then changes to the trial's workspace if there is one."""
_hints: list[str] = []
"""Likely causes to print if the agent crashes on a None value."""


class InvalidAgentError(Exception):
    """Raised when `agent.python` does not refer to a supported agent."""


def load_object(target: str) -> Any:
    location, _, names = target.rpartition(":")
    if location.endswith(".py"):
        if not (_project_directory / location).is_file():
            raise InvalidAgentError(f"the file {location} does not exist. Use a path relative to mast.yml.")
        root = (_project_directory / location).parent
        module_parts = [Path(location).stem]
        while (root / "__init__.py").exists():
            root, module_parts = root.parent, [root.name, *module_parts]
        sys.path.insert(0, str(root))
        location = ".".join(module_parts)
    try:
        target_object = importlib.import_module(location)
    except ModuleNotFoundError as error:
        error.msg = f"{error} in {sys.executable} (set `agent.interpreter` to use another Python)"
        raise
    for name in names.split("."):
        if not hasattr(target_object, name):
            close_matches = importlib.import_module("difflib").get_close_matches(
                name, dir(target_object), n=1
            )
            hint = f"Did you mean '{close_matches[0]}'?" if close_matches else "Name a function or an agent."
            raise InvalidAgentError(f"{location} has no attribute '{name}'. {hint}")
        owner, target_object = target_object, getattr(target_object, name)
        if inspect.isclass(owner) and inspect.isfunction(target_object):
            is_method = "self" in inspect.signature(target_object).parameters
            target_object = getattr(owner(), name) if is_method else target_object
    return target_object


def resolve_awaitable(value: Any) -> Any:
    return _loop.run_until_complete(value) if inspect.isawaitable(value) else value


def to_jsonable(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return str(value)


def to_text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
        value = "".join(part.get("text", "") for part in value if part["type"].endswith("text")) or value
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, default=to_jsonable, ensure_ascii=False)


def get_field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def is_framework_instance(value: Any, package: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of `class_names` in `package`, without importing it."""
    return any(
        cls.__module__.partition(".")[0] == package and cls.__name__ in class_names
        for cls in type(value).__mro__
    )


def build_reply(result: Any) -> dict[str, Any]:
    """Extract the answer text, and any trace, from `result`: a framework's result or a return value."""
    if is_framework_instance(result, "agents", "RunResultBase"):
        return {"text": to_text(result.final_output), "trace": build_openai_agents_trace(result)}
    if is_framework_instance(result, "pydantic_ai", "AgentRunResult"):
        return {"text": to_text(result.output), "trace": json.loads(result.new_messages_json())}
    messages = result if isinstance(result, list) else get_field(result, "messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    role = get_field(last, "role") or get_field(last, "type")
    trace = messages if role in ("assistant", "ai", "tool", "user", "human") else None
    if isinstance(result, dict):
        trace = result.get("trace") or trace
        result = {key: value for key, value in result.items() if key != "trace"}
    answer = next(
        (get_field(result, key) for key in _ANSWER_KEYS if isinstance(get_field(result, key), str)), None
    )
    if answer is None and trace is messages and trace:
        # A user message is not an answer.
        answer = "" if role in ("user", "human") else get_field(last, "content") or ""
    return {"text": to_text(result if answer is None else answer), "trace": trace}


def build_openai_agents_trace(result: Any) -> dict[str, Any]:
    """Build a trace from `result.new_items`, which has the agent names that `to_input_list` drops."""
    steps: list[dict[str, Any]] = []
    calls: dict[str, dict[str, Any]] = {}
    for item in result.new_items:
        raw, step = item.raw_item, {"agent": item.agent.name}
        if item.type == "message_output_item":
            text = "".join(
                get_field(part, "text") or get_field(part, "refusal") or "" for part in raw.content
            )
            steps.append({**step, "kind": "message", "role": "assistant", "content": text})
        elif item.type == "handoff_output_item":
            steps.append({**step, "kind": "handoff", "to": item.target_agent.name})
        elif item.type == "tool_call_item":
            call = {**step, "kind": "tool", "name": get_field(raw, "name") or get_field(raw, "type")}
            try:
                call["arguments"] = json.loads(get_field(raw, "arguments") or "{}")
            except ValueError:
                call["arguments"] = get_field(raw, "arguments")
            calls[get_field(raw, "call_id")] = call
            steps.append(call)
        elif item.type == "tool_call_output_item":
            calls.get(get_field(raw, "call_id"), {})["content"] = to_text(item.output)
    agents = [item.agent for item in result.new_items]
    tools = {tool.name: get_field(tool, "params_json_schema") for agent in agents for tool in agent.tools}
    return {
        "version": 1,
        "steps": steps,
        "tools": None if any(agent.mcp_servers for agent in agents) else tools,
        "tokens": sum(response.usage.total_tokens for response in result.raw_responses) or None,
    }


class FrameworkSession:
    """Keeps the conversation state of a framework's agent between turns, as the framework documents it."""

    def __init__(self, agent: Any, context: Any) -> None:
        self.agent = agent
        self.context = context
        self.result: Any = None
        self.runner: Any = None
        self.thread_id = uuid.uuid4().hex

    def run_openai_agents_turn(self, messages: list[Any]) -> dict[str, Any]:
        agent, items = self.agent, messages[-1:]
        if self.result:
            agent, items = self.result.last_agent, self.result.to_input_list() + items
        runner = importlib.import_module("agents").Runner
        self.result = resolve_awaitable(runner.run(agent, items, context=self.context))
        return build_reply(self.result)

    def run_pydantic_ai_turn(self, messages: list[Any]) -> dict[str, Any]:
        history = self.result and self.result.all_messages()
        run = self.agent.run(messages[-1]["content"], message_history=history, deps=self.context)
        self.result = resolve_awaitable(run)
        return build_reply(self.result)

    def run_smolagents_turn(self, messages: list[Any]) -> dict[str, Any]:
        result = self.agent.run(messages[-1]["content"], reset=False)
        return {
            "text": to_text(
                result.output if is_framework_instance(result, "smolagents", "RunResult") else result
            )
        }

    def run_adk_turn(self, messages: list[Any]) -> dict[str, Any]:
        session = {"user_id": "user", "session_id": self.thread_id}
        if self.runner is None:
            self.runner = importlib.import_module("google.adk.runners").InMemoryRunner(agent=self.agent)
            resolve_awaitable(
                self.runner.session_service.create_session(app_name=self.runner.app_name, **session)
            )
        message = importlib.import_module("google.genai.types").UserContent(messages[-1]["content"])
        events = resolve_awaitable(collect_chunks(self.runner.run_async(new_message=message, **session)))
        answers = (
            "".join(part.text for part in event.content.parts or () if part.text and not part.thought)
            for event in reversed(events)
            if event.content and event.is_final_response()
        )
        return {"text": next(filter(None, answers), "")}

    def run_langgraph_turn(self, messages: list[Any]) -> dict[str, Any]:
        if "messages" not in self.agent.channels:
            raise InvalidAgentError(
                "the graph's state has no `messages`. Name a function that invokes the graph."
            )
        memory = importlib.import_module("langgraph.checkpoint.memory").InMemorySaver
        if not self.agent.checkpointer:
            serializer = importlib.import_module("langgraph.checkpoint.serde.jsonplus").JsonPlusSerializer
            self.agent = self.agent.copy({"checkpointer": memory(serde=serializer(pickle_fallback=True))})
        if self.agent.store is None:
            # LangGraph's server gives every graph a store, so a graph written for it has none.
            store = importlib.import_module("langgraph.store.memory").InMemoryStore()
            self.agent = self.agent.copy({"store": store})
        user_message, state = messages[-1]["content"], self.result or {}
        turn: Any = [importlib.import_module("langchain_core.messages").HumanMessage(user_message)]
        if type(self.agent.channels["messages"]).__name__ == "LastValue":
            turn = [*state.get("messages", []), *turn]
        turn = {"messages": turn}
        if state.get("__interrupt__"):
            turn = importlib.import_module("langgraph.types").Command(resume=user_message)
        saver = self.agent.checkpointer
        is_async = isinstance(saver, memory) or "Async" in type(saver).__name__
        invoke = self.agent.ainvoke if is_async else self.agent.invoke
        options = {} if self.context is None else {"context": self.context}
        self.result = resolve_awaitable(
            invoke(turn, {"configurable": {"thread_id": self.thread_id}}, **options)
        )
        known_ids = {get_field(message, "id") for message in state.get("messages", [])} - {None}
        new_messages = [
            message for message in self.result["messages"] if get_field(message, "id") not in known_ids
        ]
        reply = build_reply(new_messages) if new_messages else {"text": ""}
        if interrupts := self.result.get("__interrupt__"):
            reply["text"] = to_text(interrupts[0].value)
        return reply


async def collect_chunks(chunks: Any) -> list[Any]:
    return [chunk async for chunk in chunks]


def call_function(function: Any, parameter: inspect.Parameter, messages: list[Any]) -> dict[str, Any]:
    is_text = parameter.annotation in (str, "str")
    takes_messages = _LIST_TYPE.match(str(parameter.annotation)) or _MESSAGES_NAME.search(parameter.name)
    argument = messages if takes_messages and not is_text else messages[-1]["content"]
    is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
    result = resolve_awaitable(
        function(**{parameter.name: argument}) if is_keyword_only else function(argument)
    )
    if inspect.isasyncgen(result) or inspect.isgenerator(result):
        chunks = resolve_awaitable(collect_chunks(result)) if inspect.isasyncgen(result) else result
        result = "".join(build_reply(chunk)["text"] for chunk in chunks)
    return build_reply(result)


def instantiate_object(name: str) -> Any:
    target_object = load_object(name)
    return resolve_awaitable(target_object()) if callable(target_object) else target_object


def build_context(setting: Any, context_type: Any) -> Any:
    """Build the agent's context from `setting`, or from the defaults of `context_type` if it is unset."""
    if isinstance(setting, str):
        return instantiate_object(setting)
    fields = {
        name: instantiate_object(value["from"])
        if isinstance(value, dict) and list(value) == ["from"]
        else value
        for name, value in (setting or {}).items()
    }
    try:
        return context_type(**fields)
    except (TypeError, ValueError):
        # The type requires more fields, such as a request or a store, which the agent may never use.
        if context_type is not None and not fields:
            _hints.append("The context is None because its type requires arguments. Set `agent.context`.")
        return SimpleNamespace(**fields) if fields else None


def create_framework_handler(agent: Any, context: Any) -> Callable[[list[Any]], dict[str, Any]] | None:
    if is_framework_instance(agent, "langgraph", "StateGraph"):
        agent = agent.compile()
    if is_framework_instance(agent, "langgraph", "Pregel"):
        return FrameworkSession(
            agent, build_context(context, get_field(agent, "context_schema"))
        ).run_langgraph_turn
    if is_framework_instance(agent, "agents", "Agent"):
        context_type = get_args(getattr(agent, "__orig_class__", None))
        return FrameworkSession(
            agent, build_context(context, next(iter(context_type), None))
        ).run_openai_agents_turn
    if is_framework_instance(agent, "pydantic_ai", "AbstractAgent", "Agent"):
        return FrameworkSession(agent, build_context(context, agent.deps_type)).run_pydantic_ai_turn
    if is_framework_instance(agent, "smolagents", "MultiStepAgent"):
        return FrameworkSession(agent, None).run_smolagents_turn
    if is_framework_instance(agent, "google", "BaseAgent"):
        return FrameworkSession(agent, None).run_adk_turn
    return None


def create_turn_handler(
    agent: Any, context: Any, may_build: bool = True
) -> Callable[[list[Any]], dict[str, Any]]:
    if handle_turn := create_framework_handler(agent, context):
        return handle_turn
    hint = "Name a function that takes the text or the messages, or a supported framework's agent."
    if not callable(agent):
        raise InvalidAgentError(f"the object of type {type(agent).__name__} is not callable. {hint}")
    parameters = list(inspect.signature(agent).parameters.values())
    needs_arguments = any(parameter.default is parameter.empty for parameter in parameters)
    is_builder = not needs_arguments and BUILDER_NAME.fullmatch(getattr(agent, "__name__", ""))
    if may_build and (not parameters or is_builder or inspect.isclass(agent)):
        if needs_arguments:
            raise InvalidAgentError(f"the class requires constructor arguments. {hint}")
        return create_turn_handler(resolve_awaitable(agent()), context, may_build=False)
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if not parameters or any(
        parameter.default is parameter.empty and parameter.kind not in variadic_kinds
        for parameter in parameters[1:]
    ):
        raise InvalidAgentError(f"the function cannot be called with one argument. {hint}")
    return partial(call_function, agent, parameters[0])


def write_reply(file: Path, reply: dict[str, Any]) -> None:
    temporary_file = file.with_suffix(".draft")
    temporary_file.write_text(json.dumps(reply, default=to_jsonable), "utf-8")
    temporary_file.replace(file)


def serve_turns(
    target: str, context: str, file: Path, pending_requests: list[str], on_loaded: Callable[[], None]
) -> None:
    # Replace stdin, so that an agent that calls input() cannot consume the turn requests.
    with os.fdopen(os.dup(0)) as requests, Path(os.devnull).open() as devnull:
        os.dup2(devnull.fileno(), 0)
        handle_turn = None
        for turn_number, _ in enumerate(chain(pending_requests, requests), 1):
            os.environ["MAST_TURN"] = str(turn_number)
            if handle_turn is None:
                handle_turn = create_turn_handler(load_object(target), json.loads(context))
                on_loaded()
            write_reply(file, handle_turn(json.loads(Path(os.environ["MAST_MESSAGES"]).read_text("utf-8"))))


def main(on_loaded: Callable[[], None] = lambda: None) -> None:
    # A forked trial that restarts as a fresh process passes on the request that it has already read.
    target, context, file, working_directory, *pending_requests = sys.argv[1:]
    del sys.argv[1:]
    # The project's modules take precedence over installed copies. This file's directory is removed.
    other_paths = [path for path in sys.path if Path(path) != Path(__file__).resolve().parent]
    sys.path[:] = [str(Path.cwd()), str(Path.cwd() / "src"), *other_paths]
    if not Path(working_directory).samefile("."):
        os.chdir(working_directory)
        os.environ["PWD"] = working_directory
    asyncio.set_event_loop(_loop)
    try:
        serve_turns(target, context, Path(file), pending_requests, on_loaded)
    except InvalidAgentError as error:
        write_reply(Path(file), {"invalid_agent": str(error)})
    except Exception as error:
        # The traceback must end the log, and the agent's threads must not keep the process alive.
        sys.stdout.flush()
        traceback.print_exc()
        if _hints and "'NoneType' object" in str(error):
            print(f"({_hints[0]})", file=sys.stderr, flush=True)
        importlib.import_module("atexit")._run_exitfuncs()
        os._exit(1)


if __name__ == "__main__":
    main()
