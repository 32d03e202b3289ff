"""A guardrail, a handoff and two concurrent agents as tools. Hooks report the agent of each reply."""

import sys
from pathlib import Path

from agents import Agent, GuardrailFunctionOutput, RunHooks, Runner, function_tool, input_guardrail


class ReportingHooks(RunHooks):
    async def on_llm_end(self, context, agent, response):
        for item in response.output:
            report_step(agent.name, item.name if item.type == "function_call" else item.content[0].text)


def report_step(agent, text):
    with Path("reported").open("a") as file:
        file.write(f"{agent}|{text}\n")


@function_tool
def read_file(path: str) -> str:
    return "def add(a, b): return a + b"


@input_guardrail(run_in_parallel=False)
async def check_topic(context, agent, text):
    result = await Runner.run(Agent("guard", instructions="You screen requests."), text)
    return GuardrailFunctionOutput(None, "off topic" in result.final_output)


hooks = ReportingHooks()
reviewers = [
    Agent(name, instructions=f"You review {name}.", tools=[read_file]).as_tool(name, "Reviews.", hooks=hooks)
    for name in ("style", "logic")
]
lead = Agent("lead", instructions="You lead the review.", tools=reviewers)
triage = Agent("triage", instructions="You route requests.", handoffs=[lead], input_guardrails=[check_topic])
print(Runner.run_sync(triage, sys.stdin.read(), hooks=hooks).final_output)
