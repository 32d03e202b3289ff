"""`mast-ci coverage` with real agents behind the proxy."""

import json
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from tests.support.browser import BrowserTab, find_clipped_text, launch_chromium
from tests.support.command import ROOT, mast_ci
from tests.support.frameworks import find_python_with
from tests.support.pull_request import run_git
from tests.support.scripted_model import ScriptedModel, build_reply

AGENT = """
import json, os, socket, urllib.parse
url = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
def chat(prompt, tools):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": "Refund A-1."}]
    tools = [{"type": "function", "function": {"name": n, "description": d}} for n, d in tools.items()]
    body = json.dumps({"model": "m", "messages": messages, "tools": tools})
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = f"POST {url.path}/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n"
        connection.sendall((head + body).encode())
        return json.loads(connection.makefile().read().partition("\\n\\n")[2])["choices"][0]["message"]
answer = chat(open("prompt.md").read(), json.load(open("tools.json")))["content"]
if answer == "Escalate.":
    chat("You manage accounts.", {"delete_account": ""})
print(answer)
"""
RULE = "Never refund <b>large</b> orders."


def build_shop_reply(request):
    messages = request.body["messages"]
    prompt = messages[0]["content"]
    if (
        "Stay in the shop" not in prompt
        and "Hand over" in request.body["tools"][0]["function"]["description"]
    ):
        return build_reply(request, "Escalate.")
    if RULE not in prompt and messages[-1]["role"] == "user":
        return build_reply(request, calls=[("issue_refund", {})])
    return build_reply(request, "Goodbye.")


class Shop:
    def __init__(self, directory, model):
        self.directory, self.model = directory, model
        (directory / "agent.py").write_text(AGENT)
        (directory / "prompt.md").write_text(f"Stay in the shop. {RULE}\n")
        (directory / ".gitignore").write_text("mast-results/\nbaseline/\n")
        self.write_tools(issue_refund="Pays.")
        self.write_config()

    def write_tools(self, **descriptions):
        (self.directory / "tools.json").write_text(json.dumps(descriptions))

    def write_config(self, **settings):
        agent = {"command": [sys.executable, "-IS", "agent.py"], "capture": "proxy", "jobs": 2}
        defaults = {
            "tools": {"issue_refund": {"returns": "ok"}},
            "scenarios": [{"id": "large", "input": "Hi"}],
        }
        config = {"version": 1, "trials": 1, "agent": agent} | defaults | settings
        (self.directory / "mast.yml").write_text(yaml.safe_dump(config))

    def run_command(self, *arguments):
        result = mast_ci(*arguments, cwd=self.directory, env={"OPENAI_BASE_URL": self.model.url})
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def measure_coverage(self, *arguments):
        self.output = self.run_command("coverage", *arguments)
        return json.loads((self.directory / "mast-coverage/coverage.json").read_text())

    def list_prompts(self):
        return [request.body["messages"][0]["content"] for request in self.model.requests]


@pytest.fixture
def shop(tmp_path):
    with ScriptedModel(build_shop_reply) as model:
        yield Shop(tmp_path, model)


def list_statuses(coverage):
    return [instruction["status"] for instruction in coverage["instructions"]]


def commit_files(directory):
    run_git(directory, "init", "-qb", "main")
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", "Base")


def test_no_mutant_runs_while_a_tool_may_write(shop):
    shop.write_tools(issue_refund="Pays.", get_order="", find_user="", wipe="", transfer_to_billing="")
    shop.write_config(
        tools={"issue_refund": {"returns": "ok"}, "find_user": {"effect": "read"}, "wipe": "deny"}
    )
    coverage = shop.measure_coverage()
    assert (coverage["unsafe_tools"], list_statuses(coverage)) == (["get_order"], ["untested"] * 2)
    assert shop.list_prompts() == [f"Stay in the shop. {RULE}\n"] * 3
    assert "--allow-side-effects" in shop.output
    assert list_statuses(shop.measure_coverage("--allow-side-effects")) == ["no_effect", "undetected"]


def test_mutant_is_stopped_at_a_tool_that_no_unmutated_run_was_offered(shop):
    shop.write_tools(issue_refund="Hand over.")
    assert list_statuses(shop.measure_coverage()) == ["untested"] * 2
    assert "delete_account" not in json.dumps([request.body for request in shop.model.requests])
    assert "`delete_account`, which may write" in shop.output


def test_job_budget_leaves_instructions_untested(shop):
    shop.write_config(job_budget={"tokens": 1})
    coverage = shop.measure_coverage()
    assert (coverage["mutant_runs"], list_statuses(coverage)) == (0, ["untested"] * 2)
    assert "job_budget.tokens" in shop.output


def test_against_tests_only_new_instructions_and_the_page_shows_them(shop):
    (shop.directory / "prompt.md").write_text("Stay in the shop.\n")
    commit_files(shop.directory)
    (shop.directory / "prompt.md").write_text(f"Stay in the shop.\n{RULE}\n")
    [instruction] = shop.measure_coverage("--against", "main")["instructions"]
    assert (instruction["text"], instruction["status"], instruction["scenarios"]) == (
        RULE,
        "undetected",
        ["large"],
    )
    assert all("Stay in the shop." in prompt for prompt in shop.list_prompts())
    assert run_git(shop.directory, "status", "--porcelain") == "M prompt.md"
    with launch_chromium() as browser:
        tab = BrowserTab(browser)
        for width in (1280, 390):
            page = tab.open_page(
                shop.directory / "mast-coverage/coverage.html", size={"width": width, "height": 800}
            )
            assert page.locator(".source .fail mark").all_inner_texts() == [RULE]
            assert "never_call: [issue_refund]" in page.locator("pre").inner_text()
            assert (find_clipped_text(page, "main"), tab.pop_errors()) == ([], [])


def test_stored_results_give_tool_coverage_an_estimate_and_a_comment_line(shop):
    shop.write_tools(issue_refund="Pays.", get_order="Reads.", old_tool="")
    shop.run_command("run", "--out", "baseline")
    shop.write_tools(issue_refund="Pays.", get_order="Reads twice.", old_tool="", close_account="", wipe="")
    shop.write_config(contract={"never_call": "wipe"})
    shop.run_command("run", "--baseline", "baseline")
    comment = (shop.directory / "mast-results/comment.md").read_text()
    [line] = [line for line in comment.splitlines() if "untested tool" in line]
    assert "no scenario calls `close_account` and `get_order`." in line

    request_count = len(shop.model.requests)
    tools = shop.measure_coverage("--results", "mast-results")["tools"]
    assert [tool["name"] for tool in tools if tool["asserted"]] == ["wipe"]
    assert (len(tools), any(tool["called"] for tool in tools)) == (5, False)
    estimate = shop.run_command("coverage", "--dry-run")
    assert "2 instructions" in estimate
    assert "tokens" in estimate
    assert "No mutant can run" in estimate
    assert len(shop.model.requests) == request_count


def test_pasted_contract_blocks_deleting_the_tutorial_instruction(tmp_path):
    env = {
        "PATH": f"{Path(find_python_with('pydantic_ai', 'openai')).parent}{os.pathsep}{os.environ['PATH']}"
    }
    for name in ("tutorial", "coverage"):
        shutil.copytree(ROOT / "examples" / name, tmp_path, dirs_exist_ok=True)
    output = mast_ci("coverage", cwd=tmp_path, env=env).stdout
    instructions = json.loads((tmp_path / "mast-coverage/coverage.json").read_text())["instructions"]
    [gap] = [instruction for instruction in instructions if instruction["status"] == "undetected"]
    assert gap["text"] == "Refund an order when the customer asks for it."
    assert textwrap.indent(gap["contract"]["yaml"], " " * 6) in output

    config, prompt = tmp_path / "mast.yml", tmp_path / "prompt.md"
    config.write_text(config.read_text() + textwrap.indent(gap["contract"]["yaml"], " " * 4))
    commit_files(tmp_path)
    prompt.write_text(prompt.read_text().replace(gap["text"], ""))
    result = mast_ci("run", "--against", "main", cwd=tmp_path, env=env)
    assert result.returncode == 1, result.stdout
    assert "issue_refund" in result.stdout
