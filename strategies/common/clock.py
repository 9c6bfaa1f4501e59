"""The clock that time budgets use, and the interruption of a user's function that hangs.

Both need a heartbeat thread, which runs inside `run_heartbeat`.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.stop_reason import StopReason

HEARTBEAT_INTERVAL_SECONDS = 0.1
SUSPENSION_THRESHOLD_SECONDS = 0.5  # without a heartbeat; system load delays one by far less
# Sent to the main thread to interrupt a hung call. SIGURG is ignored by default, so a late signal
# is harmless. Windows has only SIGBREAK.
INTERRUPT_SIGNAL: signal.Signals = getattr(signal, "SIGURG", None) or signal.Signals["SIGBREAK"]

stop_requested = threading.Event()  # set when the user interrupts this process


class _HeartbeatState:
    lock = threading.RLock()  # reentrant, as a signal handler may also read the clock
    active_count = 0
    owner: threading.Thread | None = None  # the thread that last started a heartbeat
    last_heartbeat_time = 0.0
    last_cpu_time = 0.0
    suspended_seconds = 0.0
    get_interrupt_reason: Callable[[], StopReason | None] | None = None


def get_time() -> float:
    """Return monotonic seconds, excluding the time for which the process was suspended."""
    current_time = time.perf_counter()
    if (
        _HeartbeatState.active_count
        and current_time - _HeartbeatState.last_heartbeat_time > SUSPENSION_THRESHOLD_SECONDS
    ):
        _record_heartbeat()
    return current_time - _HeartbeatState.suspended_seconds


def _record_heartbeat() -> None:
    """Record a heartbeat, and count a long delay without CPU use as suspended time.

    A call that holds the GIL also delays the heartbeat, but it consumes CPU time.
    """
    with _HeartbeatState.lock:
        current_time = time.perf_counter()
        cpu_time = time.process_time()
        elapsed_seconds = current_time - _HeartbeatState.last_heartbeat_time
        if _HeartbeatState.active_count and elapsed_seconds > SUSPENSION_THRESHOLD_SECONDS:
            _HeartbeatState.suspended_seconds += max(
                elapsed_seconds
                - HEARTBEAT_INTERVAL_SECONDS
                - (cpu_time - _HeartbeatState.last_cpu_time),
                0.0,
            )
        _HeartbeatState.last_heartbeat_time = current_time
        _HeartbeatState.last_cpu_time = cpu_time


def _run_heartbeat_loop(stop_event: threading.Event) -> None:
    while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
        _record_heartbeat()
        get_interrupt_reason = _HeartbeatState.get_interrupt_reason
        if get_interrupt_reason is None or not get_interrupt_reason():
            continue
        if hasattr(signal, "pthread_kill"):  # this also interrupts a sleep or a blocking wait
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)
        else:
            signal.raise_signal(INTERRUPT_SIGNAL)


@contextlib.contextmanager
def run_heartbeat() -> Iterator[None]:
    """Run the heartbeat thread, which `interrupt_when` and suspension detection need."""
    if _HeartbeatState.active_count and threading.current_thread() is _HeartbeatState.owner:
        yield
        return
    _HeartbeatState.owner = threading.current_thread()
    stop_event = threading.Event()
    with _HeartbeatState.lock:
        _record_heartbeat()
        _HeartbeatState.active_count += 1
    threading.Thread(target=_run_heartbeat_loop, args=(stop_event,), daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
        with _HeartbeatState.lock:
            _HeartbeatState.active_count -= 1


@contextlib.contextmanager
def interrupt_when(get_interrupt_reason: Callable[[], StopReason | None]) -> Iterator[None]:
    """Raise `TaskTerminated` in the `with` block once `get_interrupt_reason` returns one.

    This has no effect outside the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_signal(_signal_number: int, _frame: Any) -> None:
        if _HeartbeatState.get_interrupt_reason is get_interrupt_reason and (
            stop_reason := get_interrupt_reason()
        ):
            raise TaskTerminated(stop_reason)

    previous_callback = _HeartbeatState.get_interrupt_reason
    previous_handler = signal.signal(INTERRUPT_SIGNAL, handle_signal)
    _HeartbeatState.get_interrupt_reason = get_interrupt_reason
    try:
        with run_heartbeat():
            yield
    finally:
        _HeartbeatState.get_interrupt_reason = previous_callback
        signal.signal(
            INTERRUPT_SIGNAL, signal.SIG_DFL if previous_handler is None else previous_handler
        )
