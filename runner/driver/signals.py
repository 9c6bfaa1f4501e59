"""Turn SIGINT, SIGTERM and SIGHUP into a graceful shutdown."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lowlands.strategies.common import clock


def _list_stop_signals() -> list[signal.Signals]:
    """Return the signals to handle; only the main thread can handle any."""
    if threading.current_thread() is not threading.main_thread():
        return []
    signals = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, SIGHUP must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


@contextlib.contextmanager
def handle_stop_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Call `on_signal` for each stop signal; a second Ctrl-C raises KeyboardInterrupt."""
    received: list[int] = []

    def handle_signal(signal_number: int, _frame: Any) -> None:
        received.append(signal_number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        clock.stop_requested.set()
        on_signal(signal_number)

    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in _list_stop_signals()
    }
    try:
        yield
    finally:
        if received:
            clock.stop_requested.clear()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)
