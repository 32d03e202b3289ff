"""`agent.start`."""

import socket

import pytest

from tests.support.capture import InProcessProject
from tests.support.project import PYTHON, has_ended
from tests.support.scripted_model import ScriptedModel, build_reply

SERVICE = """
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlopen
class Desk(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        try:
            status, text = 200, answer()
        except KeyError:
            __import__("traceback").print_exc()
            status, text = 500, "Internal Server Error"
        self.send_response(status), self.end_headers(), self.wfile.write(text.encode())
    def log_message(self, *args): pass
note(os.getpid())
HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Desk).serve_forever()
"""


def create_project(directory, script, trials=1, **agent):
    agent = {"url": "http://127.0.0.1:{port}/chat", "start": " ".join([*PYTHON, "main.py"])} | agent
    return InProcessProject(directory, script + SERVICE, agent=agent, trials=trials)


def test_parallel_services_are_isolated_and_stopped(tmp_path):
    script = """
def answer():
    while len(open("notes").readlines()) < 3:
        time.sleep(0.01)
    body = {"model": "m", "messages": [{"role": "user", "content": f"trial {trial}"}]}
    urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode()).read()
    return os.environ.get("GITHUB_TOKEN", "Hello")
"""
    with ScriptedModel(lambda request: build_reply(request, "Hello")) as model:
        project = create_project(tmp_path, script, 3, capture="proxy", upstream=model.url, jobs=3)
        runs = project.run_trials(GITHUB_TOKEN="not-for-the-agent")
    assert [[step["content"] for step in project.read_steps(run)] for run in runs] == [
        [f"trial {number}", "Hello"] for number in (1, 2, 3)
    ]
    assert len(set(project.notes)) == 3 and all(map(has_ended, project.notes))


@pytest.mark.parametrize(
    ("script", "agent", "outcome", "expected_text"),
    [
        (
            "print('No database'); print('Bye'); sys.exit(3)",
            {},
            "error",
            "3 before it was ready. End of its log: No database",
        ),
        ("sys.exit(0)", {}, "error", "stay in the foreground"),
        ("import absent_library", {}, "error", "install what it needs"),
        ("time.sleep(600)", {"timeout": 0.3}, "error", "did not respond on its port"),
        ("def answer(): sys.exit('Out of seats')", {}, "failed", "Out of seats"),
        ("def answer(): raise KeyError('seat')", {}, "failed", "Log: KeyError: 'seat'"),
    ],
)
def test_service_crash_reports_its_log(tmp_path, script, agent, outcome, expected_text):
    [run] = create_project(tmp_path, script, **agent).run_trials()
    assert run["outcome"] == outcome and expected_text in run["problem"]


def test_trials_on_different_ports_report_one_cause(tmp_path):
    script = "import http.server; http.server.BaseHTTPRequestHandler.send_response_only = wrong_path\n"
    wrong_path = "def wrong_path(self, *status): self.wfile.write(b'HTTP/1.0 404 Not Found\\r\\n')\n"
    runs = create_project(
        tmp_path, f"{wrong_path}{script}def answer(): return 'No such page'", 2
    ).run_trials()
    [problem] = {run["problem"] for run in runs}
    assert len(runs) == 2 and problem.startswith("The service returned status 404: No such page.")


def test_fixed_port_serializes_trials_and_must_be_free(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}"
        project = create_project(tmp_path, "def answer(): return 'Hi'", 2, url=url, jobs=2)
        assert all("already in use" in run["problem"] for run in project.run_trials())
    assert [run["outcome"] for run in project.run_trials()] == ["passed"] * 2
