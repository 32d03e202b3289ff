"""Limits the number of concurrent trials by `agent.jobs`, the machine and the provider's rate limit."""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Condition, Event

import psutil

from mast_ci.agents.process import JobCancelled
from mast_ci.config.agent import PORT_PLACEHOLDER, AgentSettings
from mast_ci.files import MIB

MAX_RETRY_AFTER_SECONDS = 120
_JOBS_PER_CPU = 8
_MAX_AUTOMATIC_JOBS = 32
_TRIAL_MEMORY_BYTES = 256 * MIB
_DESCRIPTORS_PER_TRIAL = 16
_RESERVED_DESCRIPTORS = 64
_POLL_SECONDS = 0.1
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def resolve_concurrency(agent: AgentSettings) -> int:
    """Return the maximum number of concurrent trials, after raising the limit on open files for them."""
    if agent.jobs != "auto":
        job_count = agent.jobs
    elif agent.before or (agent.start and not PORT_PLACEHOLDER.search(agent.url or "")):
        # These trials share the state that `before` resets, or one port.
        job_count = 1
    else:
        cpu_limit = _JOBS_PER_CPU * (os.process_cpu_count() or 1)
        job_count = min(cpu_limit, _MAX_AUTOMATIC_JOBS, read_available_memory() // _TRIAL_MEMORY_BYTES)
    descriptor_limit = _raise_descriptor_limit(_RESERVED_DESCRIPTORS + _DESCRIPTORS_PER_TRIAL * job_count)
    return max(1, (descriptor_limit - _RESERVED_DESCRIPTORS) // _DESCRIPTORS_PER_TRIAL)


def _raise_descriptor_limit(requested: int) -> int:
    """Raise the soft limit toward `requested`, and return how many of those descriptors are available."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= requested:
        return requested
    with suppress(ValueError, OSError):
        limit = requested if hard_limit == resource.RLIM_INFINITY else min(requested, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
        return limit
    return soft_limit


def read_available_memory() -> int:
    """Return the bytes that new processes can use, within the container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP_DIRECTORY / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP_DIRECTORY / "memory.stat").read_text().splitlines())
        return min(available, limit - int(usage["anon"]))
    return available


class TrialThrottle:
    """Delays attempts until a provider's `Retry-After` has passed.

    If `is_adaptive`, a rate limit also halves the number of concurrent attempts, which then grows by one for
    each round without a rate limit, and no second attempt starts while memory is low.
    """

    def __init__(self, max_concurrency: int, is_adaptive: bool, cancelled: Event) -> None:
        self.max_concurrency = max_concurrency
        self._is_adaptive = is_adaptive
        self._cancelled = cancelled
        self._condition = Condition()
        self._limit = float(max_concurrency)
        self._active_count = 0
        self._resume_time = self._decrease_time = 0.0

    @contextmanager
    def acquire_slot(self) -> Iterator[float]:
        """Wait until an attempt may start, and yield that time. Raises `JobCancelled`."""
        with self._condition:
            while not self._can_start():
                if self._cancelled.is_set():
                    raise JobCancelled
                self._condition.wait(_POLL_SECONDS)
            self._active_count += 1
        try:
            yield time.monotonic()
        finally:
            with self._condition:
                self._active_count -= 1
                self._condition.notify()

    def record_attempt(self, start_time: float, is_rate_limited: bool, retry_time: float) -> None:
        """Adapt to an attempt's result. `retry_time` is when the provider accepts requests again, or 0."""
        now = time.monotonic()
        with self._condition:
            self._resume_time = max(self._resume_time, min(retry_time, now + MAX_RETRY_AFTER_SECONDS))
            if not is_rate_limited:
                self._limit = min(self.max_concurrency, self._limit + 1 / self._limit)
            # Attempts that started before the last decrease report the same overload.
            elif self._is_adaptive and start_time > self._decrease_time:
                self._limit, self._decrease_time = max(1, self._limit / 2), now

    def _can_start(self) -> bool:
        if time.monotonic() < self._resume_time or self._active_count >= int(self._limit):
            return False
        return not (
            self._is_adaptive and self._active_count and read_available_memory() < _TRIAL_MEMORY_BYTES
        )
