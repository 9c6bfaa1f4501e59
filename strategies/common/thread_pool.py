"""Helper threads for a pass over many samples, and the accounting of their CPU time.

A thread has helpers only inside `limit_threads`. No result depends on the thread count.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor


class _ThreadPoolState(threading.local):
    thread_count = 1  # including the calling thread
    executor: ThreadPoolExecutor
    helper_cpu_seconds = 0.0


_pool_state = _ThreadPoolState()


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Let the calling thread use `thread_count` threads, itself included, in the block."""
    previous_state = vars(_pool_state).copy()
    with ThreadPoolExecutor(max(thread_count - 1, 1), "lowlands") as executor:
        _pool_state.thread_count = thread_count
        _pool_state.executor = executor
        try:
            yield
        finally:
            vars(_pool_state).clear()
            vars(_pool_state).update(previous_state)


def get_thread_count() -> int:
    """Return the number of jobs that the calling thread may pass to `run_in_parallel`."""
    return _pool_state.thread_count


def get_helper_cpu_seconds() -> float:
    """Return the CPU time that helper threads have used on behalf of the calling thread."""
    return _pool_state.helper_cpu_seconds


def run_in_parallel(jobs: Sequence[Callable[[], None]]) -> None:
    """Run the first of `jobs` in the calling thread, and each other in a helper thread."""
    futures = [_pool_state.executor.submit(_measure_cpu_seconds, job) for job in jobs[1:]]
    try:
        jobs[0]()
    finally:
        _pool_state.helper_cpu_seconds += sum(future.result() for future in futures)


def _measure_cpu_seconds(job: Callable[[], None]) -> float:
    start_time = time.thread_time()
    job()
    return time.thread_time() - start_time
