"""The command-line entry point. It installs the Ctrl-C handler before any slow import."""

import contextlib
import os
import signal
import sys
from typing import Any, NoReturn

_received_signals: list[int] = []  # the signals received outside a search


def _exit_interrupted(*_: Any) -> NoReturn:
    """Exit immediately with the status for SIGINT.

    The exit handlers are skipped, because they fail on a partly started Ray. A local Ray instance
    shuts down by itself.
    """
    with contextlib.suppress(OSError):
        os.write(2, b"interrupted\n")
    os._exit(128 + signal.SIGINT)


def _handle_interrupt(signal_number: int, _frame: Any) -> NoReturn:
    """Raise KeyboardInterrupt. A search installs its own handler, which saves first."""
    _received_signals.append(signal_number)
    signal.signal(signal.SIGINT, _exit_interrupted)
    # Extension modules and compiler callbacks print exceptions that they cannot raise, and
    # continue.
    sys.excepthook = _exit_interrupted
    sys.unraisablehook = _exit_interrupted
    raise KeyboardInterrupt


def main() -> None:
    """Run the command. Ctrl-C prints one line, even if a library wraps the exception."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        from lowlands.cli import main as run_command

        run_command()
    finally:
        if _received_signals:
            _exit_interrupted()


if __name__ == "__main__":
    main()
