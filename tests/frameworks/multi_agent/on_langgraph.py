"""A handoff between subgraphs and two concurrent agents as tools. Each message has its agent's name."""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

model = ChatOpenAI(model="scripted")


def run_graph(graph, text):
    messages = graph.invoke({"messages": [("user", text)]})["messages"]
    with Path("reported").open("a") as file:
        for message in (message for message in messages if message.type == "ai"):
            for label in [call["name"] for call in message.tool_calls] or [message.content]:
                file.write(f"{message.name}|{label}\n")
    return messages[-1].content


@tool(description="Reads a file.")
def read_file(path: str) -> str:
    return "def add(a, b): return a + b"


@tool(description="Hands off to the lead.")
def transfer_to_lead(runtime: ToolRuntime) -> Command:
    result = ToolMessage("Transferred.", tool_call_id=runtime.tool_call_id)
    return Command(
        goto="lead", update={"messages": [*runtime.state["messages"], result]}, graph=Command.PARENT
    )


def build_reviewer(name):
    agent = create_agent(model, [read_file], system_prompt=f"You review {name}.", name=name)

    @tool(name, description="Reviews.")
    def review_file(input: str) -> str:
        return run_graph(agent, input)

    return review_file


builder = StateGraph(MessagesState)
for name, prompt, tools in (
    ("triage", "You route requests.", [transfer_to_lead]),
    ("lead", "You lead the review.", [build_reviewer("style"), build_reviewer("logic")]),
):
    builder.add_node(name, create_agent(model, tools, system_prompt=prompt, name=name))
builder.add_edge(START, "triage")
task = sys.stdin.read()
model.invoke([("system", "You screen requests."), ("user", task)])
print(run_graph(builder.compile(), task))
