"""Tests reuse of the host runtime's virtual environment. The act tests cover the real installation."""

from pathlib import Path

from action import host


def test_venv_is_reused_until_its_interpreter_breaks(tmp_path, monkeypatch):
    created_interpreters = []

    def fake_installer(title, command):
        if "venv" in command.arguments:
            created_interpreters.append(Path(command.arguments[-1], "bin/python"))
            created_interpreters[-1].parent.mkdir(parents=True, exist_ok=True)
            created_interpreters[-1].write_text("#!/bin/sh\n")
            created_interpreters[-1].chmod(0o755)
        return 0

    monkeypatch.setattr(host, "run_in_log_group", fake_installer)
    runtime = host.HostRuntime({"RUNNER_TOOL_CACHE": str(tmp_path)})
    runtime.install_gate()
    runtime.install_gate()
    assert len(created_interpreters) == 1
    created_interpreters[0].write_text("#!/bin/sh\necho No module named mast_ci; exit 1\n")
    runtime.install_gate()
    assert len(created_interpreters) == 2
    created_interpreters[0].unlink()
    runtime.install_gate()
    assert len(created_interpreters) == 3
