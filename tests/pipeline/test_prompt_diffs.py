"""Diffs of the candidate's model requests against the base's."""

import json
import shutil
from pathlib import Path

import pytest

from mast_ci.pipeline.prompt_diffs import MAX_DIFF_LINES, PromptSnapshot, diff_prompt_snapshots
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.proxy.prompt_snapshots import collect_prompt_snapshots
from mast_ci.proxy.volatile import VolatileValueScanner
from tests.support.project import PYTHON
from tests.support.pull_request import PullRequest, make_scenario
from tests.support.scripted_model import ScriptedModel, build_reply


def diff_runs(before, after):
    sides = ([[PromptSnapshot(**call) for call in run] for run in side] for side in (before, after))
    return diff_prompt_snapshots(*sides, VolatileValueScanner(Path("/srv/desk")))


def build_provider_requests(model, prompt, description, temperature):
    tool = {"name": "refund", "description": description}
    common = {"model": model, "temperature": temperature, "stream": False}
    system = {"role": "developer", "content": prompt}
    return {
        "/v1/chat/completions": common
        | {"messages": [system], "tools": [{"type": "function", "function": tool}]},
        "/v1/responses": common | {"instructions": prompt, "input": "Hello", "tools": [tool]},
        "/v1/messages": common | {"system": [{"type": "text", "text": prompt}], "tools": [tool]},
        f"/v1beta/models/{model}:generateContent": {
            "systemInstruction": {"parts": [{"text": prompt}]},
            "tools": [{"functionDeclarations": [tool]}],
            "generationConfig": {"temperature": temperature},
        },
        f"/model/{model}/converse": {
            "system": [{"text": prompt}],
            "toolConfig": {"tools": [{"toolSpec": tool}]},
            "inferenceConfig": {"temperature": temperature},
        },
    }


@pytest.mark.parametrize("provider_index", range(5))
def test_diff_shows_model_prompt_tools_and_settings_for_each_provider(provider_index):
    sides = [
        list(build_provider_requests(*arguments).items())[provider_index]
        for arguments in (
            ("m-2024-08-06", "Hi.\nCheck.", "Once.", 0),
            ("m-2024-11-20", "Hi.\nGuess.", "Twice.", 1),
        )
    ]
    before, after = (
        [collect_prompt_snapshots([ProxyExchange(f"POST {path}", json.dumps(body).encode())])]
        for path, body in sides
    )
    sections, diff, _ = diff_runs(before, after)
    assert sections == ["model", "system prompt", "tool refund", "settings"]
    assert diff.splitlines()[:9] == [
        *("@@ model", "-m-2024-08-06", "+m-2024-11-20", "@@ system prompt", "-Check.", "+Guess."),
        *("@@ tool refund", "-description: Once.", "+description: Twice."),
    ]
    assert diff.endswith("temperature: 1") and len(diff.splitlines()) == 12


def test_volatile_values_are_ignored():
    checkout = "/tmp/mast-control-ab12-x_y/files/desk"
    before = [
        [{"system": f"Today is 2026-01-02.\nYou are in {checkout}/src.\nMood: {mood}"}] for mood in "ab"
    ]
    after = [[{"system": f"Today is 2026-03-04.\nYou are in /srv/desk/src.\nMood: {mood}"}] for mood in "cd"]
    assert diff_runs(before, after) == ([], "", 0)


def test_calls_are_paired_by_agent_and_unmatched_agents_omitted():
    triage, refunds = {"system": "Route it."}, {"system": "Refund.\nBe kind.\nBe brief.\nCheck."}
    changed = {"system": refunds["system"].replace("Check.", "Guess.")}
    after = [[triage, {"system": "Sell."}, changed]]
    assert diff_runs([[triage, refunds]], after)[1] == "@@ system prompt\n-Check.\n+Guess."


def test_diff_is_truncated_around_first_difference():
    old, new = ({"system": "word " * 500 + end} for end in ("always", "never"))
    assert [line[-6:] for line in diff_runs([[old]], [[new]])[1].splitlines()[1:]] == ["always", " never"]
    _, diff, omitted_count = diff_runs([[{}]], [[{"system": "".join(f"Rule {n}\n" for n in range(5000))}]])
    assert (len(diff.splitlines()), omitted_count) == (MAX_DIFF_LINES, 5001 - MAX_DIFF_LINES)


AGENT_SOURCE = """\
import json, os, urllib.request
messages = [{"role": "system", "content": os.environ["SYSTEM_PROMPT"]}, {"role": "user", "content": "Hi"}]
body = json.dumps({"model": "m", "messages": messages}).encode()
answer = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
print(answer["choices"][0]["message"]["content"])
"""


def test_environment_change_is_diffed_against_baseline_redacted_and_preserved(tmp_path):
    with ScriptedModel(
        lambda request: build_reply(request, "right" if "Check" in str(request.body) else "wrong")
    ) as model:
        agent = {"command": [*PYTHON, "agent.py"], "capture": "proxy", "upstream": model.url}
        pull_request = PullRequest(
            tmp_path / "repo", {"agent.py": AGENT_SOURCE}, agent=agent, scenarios=[make_scenario("a")]
        )
        assert pull_request("run", "--out", "first", SYSTEM_PROMPT="Check.").exit_code == 0
        pull_request("gate", "first", "--out", "base")
        pull_request(
            "run",
            "--baseline",
            "base",
            SYSTEM_PROMPT="Use hunter2-hunter2-77.",
            SHOP_TOKEN="hunter2-hunter2-77",
        )
    (prompt_diff,) = pull_request.read_results()["prompt_diffs"]
    assert prompt_diff["diff"] == "@@ system prompt\n-Check.\n+Use [REDACTED:SHOP_TOKEN]."
    assert "Prompt diff of" in (pull_request.root / "mast-results/report.html").read_text()
    files = list((pull_request.root / "mast-results/briefings").iterdir())
    assert len(files) == 1 and "hunter2" not in files[0].read_text()
    shutil.rmtree(pull_request.root / "base")
    for command in ("gate", "merge"):
        pull_request(command, "mast-results", "--out", command)
        assert pull_request.read_results(command)["prompt_diffs"] == [prompt_diff]
