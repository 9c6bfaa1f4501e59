"""The exceptions that the Python API raises when an experiment is stopped."""

import signal
from typing import TYPE_CHECKING

from lowlands.progress.listener import ProgressListener

if TYPE_CHECKING:
    from lowlands.analysis.results import Results


class Interrupted(KeyboardInterrupt):
    """Raised when Ctrl-C stops an experiment, after its results are saved.

    Args:
        results: The results up to the interruption; also the attribute `results`.

    Example:
        >>> try:
        ...     results = ll.run(problem, seconds=3600)
        ... except ll.Interrupted as stop:
        ...     results = stop.results
    """

    def __init__(self, results: "Results") -> None:
        super().__init__(
            "the experiment was interrupted; partial results are in this exception's .results"
        )
        self.results = results


class Terminated(SystemExit):
    """Raised when SIGTERM or SIGHUP stops an experiment, after its results are saved.

    If it is not caught, the program exits.

    Args:
        number: The signal number. The exit status is 128 + `number`.
        results: The results up to the signal; also the attribute `results`.

    Example:
        >>> try:
        ...     results = ll.run(problem, seconds=3600, out="results/long")
        ... except ll.Terminated as stop:
        ...     print(stop.results.best.loss)
    """

    def __init__(self, results: "Results", number: int = signal.SIGTERM) -> None:
        super().__init__(128 + number)
        self.results = results


def raise_if_stopped(results: "Results", stop_signal: int, listener: ProgressListener) -> None:
    """Raise the callback's exception, or the one for `stop_signal`, once `results` are saved."""
    if listener.error:
        vars(listener.error).setdefault("results", results)
        raise listener.error
    if stop_signal == signal.SIGINT:
        raise Interrupted(results)
    if stop_signal:
        raise Terminated(results, stop_signal)
