"""The tutorial's agent, calling its model over HTTP as a real agent does."""

from agent import agent
from pydantic_ai.models.openai import OpenAIChatModel

agent.model = OpenAIChatModel("stand-in")
