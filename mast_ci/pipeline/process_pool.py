"""Maps a function over many items on all CPU cores."""

import os
import signal
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context, parent_process
from threading import Thread, active_count

from mast_ci.errors import MastError

_MIN_ITEMS_PER_WORKER = {"fork": 40, "spawn": 500}
"""With fewer items, starting a worker process takes longer than it saves."""
_MAX_CHUNK_SIZE = 100


def map_in_processes[T, R](function: Callable[[T], R], items: Sequence[T]) -> Generator[R]:
    """Yield `function(item)` in the order of `items`. Closing the generator cancels the pending items."""
    core_count = os.process_cpu_count() or 1
    # A fork starts at once, but is safe only while no other thread could hold a lock.
    start_method = "fork" if sys.platform == "linux" and active_count() == 1 else "spawn"
    worker_count = min(core_count, len(items) // _MIN_ITEMS_PER_WORKER[start_method])
    if worker_count < 2:
        yield from map(function, items)
        return

    pool = ProcessPoolExecutor(worker_count, get_context(start_method), _initialize_worker)
    try:
        yield from pool.map(function, items, chunksize=min(_MAX_CHUNK_SIZE, len(items) // (8 * worker_count)))
    except BrokenExecutor as error:
        raise MastError("a worker process was killed", "Give the job more memory, or use --shard.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    """Ignore termination signals, which the parent handles, and exit when the parent does."""

    def exit_with_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    Thread(target=exit_with_parent, daemon=True).start()
