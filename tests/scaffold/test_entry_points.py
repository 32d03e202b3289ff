"""Tests which entry point `init` selects, for each kind of project."""

import pytest

from mast_ci.config.loader import load_settings
from mast_ci.scaffold.agent_detection import scan_sources
from tests.scaffold.test_project_detection import root, run_init, write_files

__all__ = ["root"]

CLIENT = "import anthropic\n"
ADK = "from google.adk.agents import LlmAgent\n"
GRAPH = "from langgraph.graph import MessagesState, StateGraph\n"
PARSER = "from crew import run\nparser = argparse.ArgumentParser()\n"
REQUEST_MODELS = """from pydantic import BaseModel, Field
class Question(BaseModel):
    question: str = Field(..., min_length=1)
    session_id: str | None = None
    verbose: bool = False
class Feedback(BaseModel):
    message: str
    rating: int = Field(ge=1)
"""
ROUTES = """router = APIRouter(prefix="/desk")
@router.post("/chat/feedback")
def rate_agent(feedback: Feedback): ...
@router.post("/ask/stream")
def stream(body: Question): ...
@router.post("/ask")
async def ask(body: schemas.Question, db: Session = Depends(get_db)): ...
"""


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "a.py": ADK + "root_agent = LlmAgent()",
                "z.py": ADK + "from a import root_agent as a\nroot_agent = LlmAgent()",
            },
            "z:root_agent",
        ),
        (
            {"a.py": "import smolagents\ndef create_agent(log=None):\n  a = CodeAgent()\n  return a"},
            "a:create_agent",
        ),
        ({"a.py": GRAPH + "def wire(llm):\n  return builder.compile()\ndesk = wire(llm)"}, "a:desk"),
        ({"a.py": CLIENT + "class Bot:\n  def run_step(self, a): ...\n  def run(self, a): ..."}, "a:Bot.run"),
        ({"a.py": CLIENT + "class Bot:\n  def __init__(self, db): ...\n  def run(self, a): ..."}, None),
        ({"a.py": CLIENT + "def invoke_llm(prompt): ...\ndef run_session(agent): ..."}, None),
        ({"a.py": "import langgraph\ngraph = builder.compile()\ndef answer(text): ..."}, "a:answer"),
        (
            {"crew.py": CLIENT, "main.py": PARSER + "parser.add_argument('topic')"},
            ["python3", "main.py", "{input}"],
        ),
        (
            {
                "crew.py": CLIENT,
                "cli.py": PARSER + "p.add_argument('--model')\np.add_argument('-q', '--query')",
            },
            ["python3", "cli.py", "--query", "{input}"],
        ),
        ({"crew.py": CLIENT, "main.py": PARSER + "p.add_argument('topic')\np.add_argument('out')"}, None),
        ({"a.ts": "import { Agent } from '@mastra/core/agent';\nexport const a = new Agent({});"}, "a.ts:a"),
        ({"a.ts": "import { createAgent } from 'langchain';\nexport const a = createAgent({});"}, "a.ts:a"),
        ({"langgraph.json": '{"graphs": {"desk": "./src/a.ts:desk"}}'}, "src/a.ts:desk"),
    ],
)
def test_best_entry_point_is_selected(tmp_path, files, expected):
    write_files(tmp_path, files)
    assert next((agent.value for agent in scan_sources(tmp_path).agents), None) == expected


def test_mastra_model_name_needs_the_providers_key(tmp_path):
    source = "import { Agent } from '@mastra/core/agent';\nexport const a = new Agent({ model: 'openai/m' });"
    write_files(tmp_path, {"a.ts": source})
    scan = scan_sources(tmp_path)
    assert (scan.api_key_variables, scan.supports_proxy) == (["OPENAI_API_KEY"], True)


def test_fastapi_route_becomes_a_started_service(root):
    main = 'from app.routes import desk\napi = FastAPI()\napi.include_router(desk.router, prefix="/v2")'
    files = {"main.py": main, "schemas.py": REQUEST_MODELS, "routes/desk.py": CLIENT + ROUTES}
    write_files(root, {f"backend/app/{name}": text for name, text in files.items()})
    run_init()
    agent = load_settings(root).config.agent
    assert (agent.start, agent.url, agent.body) == (
        "python3 -m uvicorn app.main:api --app-dir backend --port {port}",
        "http://127.0.0.1:{port}/v2/desk/ask",
        {"question": "{input}", "session_id": "{session}"},
    )
