import sys

from desk import MODEL, PROMPT, STREAM, issue_refund, lookup_order
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model=MODEL, streaming=STREAM)
graph = create_agent(model, [lookup_order, issue_refund], system_prompt=PROMPT, name="desk")
state = graph.invoke({"messages": [{"role": "user", "content": sys.stdin.read()}]})
print(state["messages"][-1].content)
