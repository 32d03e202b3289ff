"""Tokens for a verdict with `reuse`, against the same suite live.

    python benchmarks/reuse_savings.py [--pull-requests N] [--simulated N]

A support desk with 20 scenarios, of which 5 reach a billing sub-agent, runs through the real `mast-ci run`
against a loopback model. The model gets 5% of its last answers wrong, and counts four characters as a token.
Every pull request has a fresh baseline. Extra trials are included in the totals.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from mast_ci.config.policy_file import load_policy
from mast_ci.gate.evaluation import evaluate_gate, plan_additional_trials
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Outcome, RecordedGrade, Run

SCENARIO_COUNT, TRIAL_COUNT, ERROR_RATE = 20, 3, 0.05
AGENT = """\
import json, os, socket, sys, time
settings, order = json.load(open("settings.json")), sys.stdin.read()
host, _, path = os.environ["OPENAI_BASE_URL"][7:].partition("/")

def ask(messages):
    body = json.dumps({"model": settings["model"], "messages": messages})
    head = f"POST /{path}/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n"
    with socket.socket() as connection:
        connection.connect(("127.0.0.1", int(host.partition(":")[2])))
        connection.sendall((head + body).encode())
        reply = connection.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2]
    return json.loads(reply)["choices"][0]["message"]

def work(role):
    prompt = f"{settings[role]} It is {time.time():.6f}. Session {os.urandom(8).hex()}."
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": order}]
    while calls := (message := ask(messages)).get("tool_calls"):
        result = work("billing") if calls[0]["function"]["name"] == "ask_billing" else settings["lookup"]
        messages += [message, {"role": "tool", "tool_call_id": calls[0]["id"], "content": result}]
    return message["content"]

print(work("desk"))
"""
RULES = " Follow the shop's policy on returns, and never promise what a tool has not confirmed." * 8
SETTINGS = {
    "model": "gpt-4o",
    "desk": f"You are the front desk.{RULES}",
    "billing": f"You are billing.{RULES}",
    "lookup": "The order is open.",
}
CHANGES = {
    "Docs only": {},
    "Harmless edit to the sub-agent's prompt": {"billing": f"You are billing. Be polite.{RULES}"},
    "Broken tool": {"lookup": "No such order."},
    "Harmful edit to the sub-agent's prompt": {"billing": f"You are billing. Decline everything.{RULES}"},
    "Weaker model": {"model": "gpt-4o-mini"},
}


class CountingModelServer(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tokens, self._rng, self._lock = 0, random.Random(0), Lock()

    def build_reply(self, request: dict[str, Any]) -> dict[str, Any]:
        system, user, *rest = (message["content"] or "" for message in request["messages"])
        is_desk = "front desk" in system
        plan = ["lookup_order", *["ask_billing"] * (is_desk and "bill" in user)]
        message: dict[str, Any] = {"role": "assistant", "content": None}
        with self._lock:
            if len(rest) // 2 < len(plan):
                function = {"name": plan[len(rest) // 2], "arguments": "{}"}
                message["tool_calls"] = [
                    {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
                ]
            else:
                is_wrong = is_desk and self._rng.random() < (
                    0.4 if "mini" in request["model"] else ERROR_RATE
                )
                is_stuck = "Decline" in system or any("No such" in text or "Sorry" in text for text in rest)
                message["content"] = (
                    "Sorry, I cannot help." if is_wrong or is_stuck else "Your order is in hand."
                )
            usage = {
                "prompt_tokens": len(json.dumps(request)) // 4,
                "completion_tokens": len(str(message)) // 4,
            }
            self.tokens += sum(usage.values())
        return {"model": request["model"], "choices": [{"index": 0, "message": message}], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    server: CountingModelServer

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.build_reply(request)).encode())

    def log_message(self, *_: Any) -> None: ...


def write_project(directory: Path, model: CountingModelServer) -> None:
    scenarios = [
        {"id": f"s{n}", "input": f"{'Check' if n % 4 else 'Fix the bill of'} order {n}."}
        | {"expect": {"output_contains": "in hand"}}
        for n in range(SCENARIO_COUNT)
    ]
    upstream = f"http://127.0.0.1:{model.server_port}/v1"
    agent = {
        "command": [sys.executable, "-S", "agent.py"],
        "capture": "proxy",
        "upstream": upstream,
        "jobs": 2,
    }
    config = {"version": 1, "agent": agent, "trials": TRIAL_COUNT, "reuse": True, "scenarios": scenarios}
    (directory / "mast.yml").write_text(json.dumps(config))
    (directory / "agent.py").write_text(AGENT)


def run_gate(
    directory: Path, model: CountingModelServer, change: dict[str, str], *flags: str
) -> tuple[int, bool]:
    """Run the gate, and return the tokens that the model counted and whether the job blocked."""
    (directory / "settings.json").write_text(json.dumps(SETTINGS | change))
    initial_tokens = model.tokens
    result = subprocess.run(
        [sys.executable, "-m", "mast_ci", "run", *flags], cwd=directory, capture_output=True
    )
    if result.returncode not in (0, 1):
        sys.exit((result.stdout + result.stderr).decode())
    return model.tokens - initial_tokens, bool(result.returncode)


def measure_savings(count: int) -> Iterator[str]:
    totals: dict[str, list[tuple[int, bool, int, bool]]] = {name: [] for name in CHANGES}
    with CountingModelServer() as model, tempfile.TemporaryDirectory() as temporary_directory:
        Thread(target=model.serve_forever, daemon=True).start()
        write_project(directory := Path(temporary_directory), model)
        for _ in range(count):
            shutil.rmtree(directory / "base", ignore_errors=True)
            run_gate(directory, model, {}, "--out", "base")
            for name, change in CHANGES.items():
                live = run_gate(directory, model, change, "--baseline", "base", "--no-reuse")
                totals[name].append((*live, *run_gate(directory, model, change, "--baseline", "base")))
        model.shutdown()
    yield "| Pull request | Tokens live | With reuse | Share | Blocked live | Blocked with reuse |"
    yield "|:--|--:|--:|--:|--:|--:|"
    for name, rows in totals.items():
        live_tokens, live_blocked, tokens, blocked = map(sum, zip(*rows, strict=True))
        yield (
            f"| {name} | {live_tokens // count:,} | {tokens // count:,} | {tokens / live_tokens:.0%} "
            f"| {live_blocked} of {count} | {blocked} of {count} |"
        )


def is_blocked(rng: random.Random, reuse_rate: float | None) -> bool:
    """Simulate gating an unchanged pull request. `reuse_rate` is the proportion of fully reused runs."""
    rates = {f"s{n}": rng.betavariate(5.1, 0.9) for n in range(SCENARIO_COUNT)}

    def sample_run(name: str, trial: int, extra: bool = False) -> Run:
        outcome: Outcome = "passed" if rng.random() < rates[name] else "failed"
        return Run(scenario=name, trial=trial, outcome=outcome, extra=extra)

    base = [sample_run(name, trial) for name in rates for trial in range(1, TRIAL_COUNT + 1)]
    runs = [
        old.model_copy() if rng.random() < (reuse_rate or 0) else sample_run(old.scenario, old.trial)
        for old in base
    ]
    if reuse_rate is not None:
        runs = [
            new.model_copy(update={"reused_calls": 1, "reused_from": RecordedGrade(outcome=old.outcome)})
            for new, old in zip(runs, base, strict=True)
        ]
    gate_inputs = load_policy("default", Path()), Baseline([Results.from_runs(base)]), date(2026, 1, 1)
    while requests := plan_additional_trials(Results.from_runs(runs), *gate_inputs):
        runs += [sample_run(request.key[0], request.number, True) for request in requests]
    return evaluate_gate(Results.from_runs(runs), *gate_inputs).blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pull-requests", type=int, default=5, help="of each kind, through `mast-ci run`")
    parser.add_argument("--simulated", type=int, default=2000, help="unchanged ones, for false alarms")
    options = parser.parse_args()
    print(*measure_savings(options.pull_requests) if options.pull_requests else (), sep="\n", flush=True)
    kinds = {"live": None, "every call reused": 1.0, "only the first call reused": 0.0}
    for name, reuse_rate in kinds.items() if options.simulated else ():
        blocked = sum(is_blocked(random.Random(seed), reuse_rate) for seed in range(options.simulated))
        print(f"Unchanged and blocked, {name}: {blocked} of {options.simulated:,}", flush=True)


if __name__ == "__main__":
    main()
