"""Fixtures that create an LLM judge and a loopback model server."""

from contextlib import ExitStack

import pytest

from mast_ci.config.judge import JudgeSettings
from mast_ci.evaluators.judge.llm_judge import LLMJudge
from mast_ci.llm import transport
from mast_ci.llm.client import RequestRouting
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.judge_traces import API_KEY
from tests.support.model_server import ModelServer


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(transport, "INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr(transport, "RATE_LIMIT_TIMEOUT_SECONDS", 0)


@pytest.fixture
def start_server():
    with ExitStack() as servers:
        yield lambda *answer, **options: servers.enter_context(ModelServer(*answer, **options))


@pytest.fixture
def make_judge(tmp_path):
    """Return a factory for judges that share one cache directory."""

    def create_judge(server, *, confirm=(), key=API_KEY, secrets=None, routing=None, **settings):
        return LLMJudge(
            JudgeSettings(**{"model": "any", "base_url": server.url, **settings}),
            api_key=key,
            cache_dir=tmp_path / "cache",
            confirm_modes=confirm,
            redactor=Redactor(secrets or {}),
            routing=RequestRouting(**routing or {}),
        )

    return create_judge


@pytest.fixture
def list_cache_files(tmp_path):
    return lambda: sorted((tmp_path / "cache").rglob("*.json"))
