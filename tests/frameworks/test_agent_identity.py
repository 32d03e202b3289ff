"""Multi-agent programs in real frameworks, whose own reports must match the proxy's attribution."""

import json
import re
from collections import Counter
from pathlib import Path
from threading import Barrier

import pytest

from mast_ci import read_traces
from tests.frameworks.test_unchanged_agents import KEYS, NO_UPLOADS, build_command
from tests.support.project import Project
from tests.support.scripted_model import ScriptedModel, build_reply

PROGRAMS = Path(__file__).parent / "multi_agent"
MODULES = {
    "on_openai_agents.py": "agents",
    "on_langgraph.py": "langchain_openai",
    "on_pydantic_ai.py": "pydantic_ai",
    "on_ai_sdk.mjs": "ai",
}
TASK = "Review add.py"
READ_FILE = {"calls": [("read_file", {"path": "add.py"})]}
REPLIES = {
    "You screen requests": [{"text": "This request is about code and may proceed."}],
    "You route requests": [{"calls": [("transfer_to_lead", {})]}],
    "You lead the review": [
        {"calls": [("style", {"input": TASK}), ("logic", {"input": TASK})]},
        {"text": "The code is correct."},
    ],
    "You review style": [READ_FILE, {"text": "The style is fine."}],
    "You review logic": [READ_FILE, {"text": "The logic is fine."}],
}


@pytest.mark.parametrize("script", MODULES)
def test_each_step_belongs_to_the_agent_that_the_program_reports(tmp_path, script):
    request_counts, reviewer_barrier = Counter(), Barrier(2, timeout=60)

    def select_reply(request):
        prompt = re.search("|".join(REPLIES), json.dumps(request.body))[0]
        request_counts[prompt] += 1
        if prompt.startswith("You review"):
            reviewer_barrier.wait()
        return build_reply(request, **REPLIES[prompt][request_counts[prompt] - 1])

    agent = {
        "command": build_command(str(PROGRAMS / script), MODULES[script]),
        "capture": "proxy",
        "env": NO_UPLOADS,
        "names": {"triage": "You route"},
    }
    roles = {"triage": [], "lead": ["style", "logic"], "style": ["read_file"], "logic": ["read_file"]}
    contract = {"valid_calls": True, "roles": roles, "max_repeats": 0}
    with ScriptedModel(select_reply) as model:
        scenarios = [{"id": "review", "input": TASK}]
        project = Project(tmp_path, "", scenarios, agent | {"upstream": model.url}, contract=contract)
        [run] = project.run_trials(**KEYS)

    assert (run["outcome"], run["findings"]) == ("passed", []), run
    [trace] = read_traces(tmp_path / "mast-results" / run["trace"])
    attributed = [
        f"{step.agent}|{step.name or (f'transfer_to_{step.to}' if step.to else step.content)}"
        for step in trace.steps
        if step.role in (None, "assistant")
    ]
    assert sorted(attributed) == sorted((tmp_path / "reported").read_text().splitlines())
    assert (len(attributed), trace.task, trace.final) == (8, TASK, "The code is correct.")
    assert not trace.gaps and not trace.identity_gaps
