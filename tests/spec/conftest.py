import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Create an empty repository and make it the working directory."""
    directory = tmp_path / "repository"
    (directory / ".git").mkdir(parents=True)
    monkeypatch.chdir(directory)
    return directory
