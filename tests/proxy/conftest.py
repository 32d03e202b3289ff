from contextlib import closing

import pytest

from mast_ci.config.agent import AgentSettings
from mast_ci.proxy.capture import TraceCapture
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.scripted_model import ScriptedModel


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def live(model):
    """The environment of an agent whose provider is the scripted model."""
    return {
        "OPENAI_BASE_URL": model.url,
        "ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"),
        "OPENAI_API_KEY": "k",
    }


@pytest.fixture
def proxy():
    """A proxy for each test: a shared one could reuse a connection to an earlier model's port."""
    with closing(TraceCapture(AgentSettings(command="x", capture="proxy"), Redactor({}))) as capture:
        yield capture


@pytest.fixture(scope="module")
def receiver():
    with closing(TraceCapture(AgentSettings(command="x", capture="otlp"), Redactor({}))) as capture:
        yield capture
