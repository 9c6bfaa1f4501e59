"""The listener that keeps a results directory's progress file up to date."""

import contextlib
import time

from lowlands.progress.listener import ProgressListener
from lowlands.progress.throttle import Throttle
from lowlands.store.progress_file import ProgressHistory
from lowlands.strategies.common.errors import LowlandsError
from lowlands.utils.storage import Storage

MIN_WRITE_INTERVAL_SECONDS = 1.0


class ProgressFileListener(ProgressListener):
    """Writes the history to the progress file in `storage`, which `lowlands watch` reads.

    Write errors are suppressed, because they must not end the search.
    """

    needs_progress = True

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._throttle = Throttle()

    def log_message(self, message: str) -> None:
        """Ignore `message`, since the file has no field for it."""

    def on_start(self, history: ProgressHistory) -> None:
        self._write_history(history)

    def on_step(self, history: ProgressHistory) -> None:
        self._write_history(history)

    def on_progress(self, history: ProgressHistory) -> bool:
        if self._throttle.is_due():
            self._write_history(history)
        return False

    def on_finish(self, history: ProgressHistory) -> None:
        self._write_history(history)

    def _write_history(self, history: ProgressHistory) -> None:
        start_time = time.monotonic()
        with contextlib.suppress(LowlandsError):
            history.write_file(self._storage)
        self._throttle.postpone(MIN_WRITE_INTERVAL_SECONDS, time.monotonic() - start_time)
