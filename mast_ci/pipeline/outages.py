"""A circuit breaker that stops retries, and then trials, while every attempt meets a transient error."""

import time
from dataclasses import dataclass, field, replace
from threading import Lock

from mast_ci.results.problems import TrialProblem

_MIN_SCENARIOS = 3
"""An error that fewer scenarios show may be caused by their inputs."""
_MIN_FAILED_TRIALS = 12
_MIN_SECONDS_AFTER_SUCCESS = 60
"""How long an outage must last to stop a job in which the provider has already worked."""


@dataclass
class _Outage:
    problem: TrialProblem
    start_time: float = field(default_factory=time.monotonic)
    scenario_ids: list[str] = field(default_factory=list)
    """One item for each consecutive trial that ended in a transient error."""


type AgentKey = tuple[str | None, str | None]
"""The names of a target and a variant, each of which may have its own provider."""


class OutageBreaker:
    def __init__(self) -> None:
        self._outages: dict[AgentKey, _Outage] = {}
        self._working_agents: set[AgentKey] = set()
        self._lock = Lock()

    def record_trial(self, agent: AgentKey, scenario_id: str, transient_problem: TrialProblem | None) -> None:
        with self._lock:
            if transient_problem:
                self._outages.setdefault(agent, _Outage(transient_problem)).scenario_ids.append(scenario_id)
            else:
                self._outages.pop(agent, None)
                self._working_agents.add(agent)

    def allows_retry(self, agent: AgentKey) -> bool:
        with self._lock:
            return self._get_total_outage(agent) is None

    def get_blocking_problem(self, agent: AgentKey) -> TrialProblem | None:
        """Return the error to report instead of starting a trial of `agent`, or None to start it."""
        with self._lock:
            outage = self._get_total_outage(agent)
            if not outage or len(outage.scenario_ids) < _MIN_FAILED_TRIALS:
                return None
            is_brief = time.monotonic() - outage.start_time < _MIN_SECONDS_AFTER_SUCCESS
            if is_brief and agent in self._working_agents:
                return None
            return replace(outage.problem, is_transient=False)

    def _get_total_outage(self, agent: AgentKey) -> _Outage | None:
        outage = self._outages.get(agent)
        return outage if outage and len(set(outage.scenario_ids)) >= _MIN_SCENARIOS else None
