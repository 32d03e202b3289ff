"""The pytest plugin, which runs marked tests as scenarios.

A session without marked tests must load no other mast-ci module. The imports are therefore inside the hooks:
pytest reads every attribute of a plugin module, which would resolve a `lazy import`.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mast_ci.pytest_plugin.marker import TrialFixture

MARKER_NAME = "mast"
"""The name of the marker, the fixture, and the report attribute that carries a serialized attempt."""

_OPTIONS = {
    "config": ("FILE", "a mast.yml with the policy, judge, trials and contract (default: the rootdir's)"),
    "out": ("DIR", "the output directory (default: mast-results)"),
    "policy": ("FILE|PRESET", "a policy file, or default, strict or advisory"),
    "name": ("NAME", "the gate's name, which separates its comment and baseline from other gates"),
    "model": ("NAME", "the judge's model"),
    "base-url": ("URL", "an OpenAI-compatible server for the judge"),
    "cache-dir": ("DIR", "the judge's response cache directory"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mast-ci")
    for name, (metavar, help_text) in _OPTIONS.items():
        group.addoption(f"--mast-{name}", metavar=metavar, help=help_text)
    group.addoption("--mast-trials", type=int, metavar="N", help="runs of each marked test (default: 3)")
    group.addoption(
        "--mast-baseline", action="append", default=[], metavar="RESULTS", help="results to compare with"
    )


def pytest_configure(config: pytest.Config) -> None:
    keys = "id, input, description, tags, must_pass, weight, contract, rubric, trials"
    config.addinivalue_line("markers", f"{MARKER_NAME}({keys}): run this test as a mast-ci scenario")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_SessionController())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker(MARKER_NAME) or MARKER_NAME in metafunc.fixturenames:
        from mast_ci.pytest_plugin.marker import parametrize_trials

        parametrize_trials(metafunc)


def pytest_itemcollected(item: pytest.Item) -> None:
    """Add the fixture, which sets $MAST_TRACE, to marked `unittest.TestCase` methods."""
    if (
        isinstance(item, pytest.Function)
        and item.get_closest_marker(MARKER_NAME)
        and MARKER_NAME not in item.fixturenames
    ):
        item.fixturenames.append(MARKER_NAME)


@pytest.fixture(name=MARKER_NAME)
def _provide_trial(request: pytest.FixtureRequest) -> Iterator[TrialFixture]:
    """Provide the current trial. Pass the agent's trace to `mast.record(...)`."""
    from mast_ci.pytest_plugin.marker import start_trial

    with start_trial(request) as trial:
        yield trial


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if item.get_closest_marker(MARKER_NAME) or MARKER_NAME in getattr(item, "fixturenames", ()):
        from mast_ci.pytest_plugin.attempts import build_attempt_report

        setattr(report, MARKER_NAME, build_attempt_report(item, call, report))
    return report


class _SessionController:
    """Collects all test reports in the controller process, and runs the gate at the end of the session."""

    def __init__(self) -> None:
        self._attempts: dict[str, str] = {}
        self._has_other_failures = False
        self._summary = ""

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_other_failures |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if attempt := getattr(report, MARKER_NAME, None):
            self._attempts[report.nodeid] = attempt
        else:
            self._has_other_failures |= report.failed

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._attempts:
            from mast_ci.pytest_plugin.session import gate_session

            exit_code, self._summary = gate_session(session, list(self._attempts.values()))
            if exit_code or (
                session.exitstatus == pytest.ExitCode.TESTS_FAILED and not self._has_other_failures
            ):
                session.exitstatus = exit_code

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary:
            terminalreporter.section("mast-ci")
            terminalreporter.write(self._summary)
