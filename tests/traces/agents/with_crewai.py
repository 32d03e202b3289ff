import json
import os

from crewai import Agent, Crew, Task
from crewai.tools import tool

from desk import MODEL, TASK, lookup_order, make_refund_tool

tools = [tool(lookup_order), tool(make_refund_tool())]
agent = Agent(role="desk", goal="Handle refunds", backstory="You are careful.", llm=MODEL, tools=tools)
crew = Crew(agents=[agent], tasks=[Task(description=TASK, expected_output="The outcome", agent=agent)])

output = crew.kickoff()
with open(os.environ["MAST_TRACE"], "w") as file:
    json.dump(output.model_dump(), file, default=str)
