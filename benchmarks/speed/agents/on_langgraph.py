from desk import MODEL, PROMPT, lookup_order
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

agent = create_agent(ChatOpenAI(model=MODEL), [lookup_order], system_prompt=PROMPT)


async def run_agent(text: str) -> str:
    state = await agent.ainvoke({"messages": [{"role": "user", "content": text}]})
    return state["messages"][-1].content
