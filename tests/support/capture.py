"""Helpers that drive the capture server, and run suites, inside the test process."""

import json
import os
from contextlib import chdir, contextmanager
from http.client import HTTPConnection, IncompleteRead
from subprocess import CompletedProcess
from threading import Event
from unittest import mock
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from mast_ci.cli import main
from mast_ci.config.scenario import RunnableScenario
from mast_ci.proxy.capture import CaptureSpec
from mast_ci.proxy.faults import FaultSampler
from tests.support.command import ROOT, build_clean_environment
from tests.support.project import PYTHON, Project

TASK = "Refund order A-1001"
USER_MESSAGE = {"role": "user", "content": TASK}
EXAMPLE_DIRECTORY = ROOT / "examples" / "unchanged-agent"
EXAMPLE_AGENT_PRELUDE = f"""
sys.path.insert(0, {str(EXAMPLE_DIRECTORY)!r})
sys.dont_write_bytecode = True
import agent as desk
desk.PROMPT = os.environ.get("PROMPT", desk.PROMPT)
"""
"""A script prefix that imports the example agent as `desk`."""
MODEL_CLIENT_PRELUDE = """
from urllib.request import urlopen
def ask(text):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    reply = json.load(urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    return reply["choices"][0]["message"]["content"]
"""
"""A script prefix that defines `ask`, which sends one message to the model."""


@contextmanager
def open_response(url, body=None, headers=None, method="POST"):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    path = url.removeprefix(f"http://{parts.netloc}")
    try:
        connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
        yield connection.getresponse()
    finally:
        connection.close()


def send_request(url, body=None, headers=None, method="POST"):
    with open_response(url, body, headers, method) as response:
        data = response.read()
        is_json = data and response.getheader("Content-Type", "").startswith("application/json")
        return response.status, json.loads(data) if is_json else data.decode()


def post_chat(variables, *messages, **fields):
    body = {"model": "m", "messages": messages or [USER_MESSAGE], **fields}
    return send_request(variables["OPENAI_BASE_URL"] + "/chat/completions", body)


def assert_chat_is_truncated(variables, **fields):
    with pytest.raises(IncompleteRead):
        post_chat(variables, **fields)


def build_tool_turn(call_id, name, result):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def capture_agent(
    capture, agent, environment, faults=(), directory=ROOT, timeout=60, tools=(), number=1, seed=0, **sources
):
    """Capture one call of `agent`, a function of the environment that an agent's process would get."""
    scenario = RunnableScenario.model_validate({"id": "one", "faults": list(faults), "tools": dict(tools)})
    sampler = FaultSampler(scenario.id, number, seed)
    spec = CaptureSpec(scenario, sampler, directory, environment, timeout, Event(), **sources)
    return capture.capture_run(spec, agent)[1]


class InProcessProject(Project):
    """A project that runs the CLI in the test process. Its agent is still a subprocess."""

    def write_agent(self, script):
        super().write_agent(script)
        (self.directory / "agent.py").replace(self.directory / "main.py")

    def __init__(self, directory, script="", scenarios=({"id": "one", "input": TASK},), agent=(), **config):
        entry_point = {"command": None} if "url" in agent else {"command": [*PYTHON, "main.py"]}
        super().__init__(directory, script, scenarios, entry_point | dict(agent), **config)

    def __call__(self, *arguments, **env):
        with (
            chdir(self.directory),
            mock.patch.dict(os.environ, build_clean_environment(**env), clear=True),
            mock.patch("mast_ci.pipeline.trial_runner.RETRY_DELAYS", (0, 0)),
        ):
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)

    def read_steps(self, run):
        return json.loads((self.directory / "mast-results" / run["trace"]).read_text())["steps"]


def get_modes(run):
    return [finding["mode"] for finding in run["findings"]]
