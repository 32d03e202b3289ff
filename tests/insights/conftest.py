import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from mast_ci.cli import main


@pytest.fixture
def run_insights(tmp_path, monkeypatch):
    """Return a function that runs `insights` in-process in `tmp_path`, with `insights.json` as `.data`."""
    monkeypatch.chdir(tmp_path)

    def invoke_insights(*arguments, exit_code=0):
        result = CliRunner().invoke(main, ["insights", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        result.data = None if exit_code else json.loads(Path("mast-insights/insights.json").read_bytes())
        return result

    return invoke_insights
