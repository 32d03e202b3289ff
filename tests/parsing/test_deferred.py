import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from mast_ci.results.findings import Finding
from mast_ci.results.record import Record

THREADS = 8


@pytest.fixture
def short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def validate_concurrently(pool):
    class UnbuiltRecord(Record):
        trial: int
        findings: list[Finding] = []

    barrier = Barrier(THREADS)

    def validate_record(trial):
        barrier.wait()
        return UnbuiltRecord(trial=trial).model_dump()["trial"]

    return list(pool.map(validate_record, range(THREADS)))


def test_deferred_model_is_thread_safe_on_first_use(short_switch_interval):
    with ThreadPoolExecutor(THREADS) as pool:
        assert all(validate_concurrently(pool) == list(range(THREADS)) for _ in range(200))
