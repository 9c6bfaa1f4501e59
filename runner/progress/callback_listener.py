"""The progress listener of the Python API."""

import sys
from collections.abc import Callable
from typing import Any

from lowlands.progress.listener import ProgressListener
from lowlands.progress.text_rendering import render_progress_table
from lowlands.progress.throttle import Throttle
from lowlands.store.progress_file import Progress, ProgressHistory
from lowlands.strategies.common.errors import LowlandsError

Callback = Callable[[Progress], object]

NOTEBOOK_REFRESH_SECONDS = 0.5  # delay before the first display, and the interval between updates


class CallbackListener(ProgressListener):
    """Calls the user's `callback`, and updates a display if it runs in a notebook."""

    def __init__(self, callback: Callback | None) -> None:
        if callback is not None and not callable(callback):
            raise LowlandsError(f"callback should be a function; got {type(callback).__name__}")
        self._callback = callback
        ipython = sys.modules.get("IPython")
        self._is_in_notebook = hasattr(ipython and ipython.get_ipython(), "kernel")
        self.needs_progress = self._is_in_notebook or callback is not None
        self._display: Any = None
        self._display_throttle = Throttle(NOTEBOOK_REFRESH_SECONDS)

    def on_progress(self, history: ProgressHistory) -> bool:
        """Pass the latest record to the callback, and return whether the search should stop.

        A callback that has requested a stop or raised an exception is not called again.
        """
        if self._is_in_notebook and self._display_throttle.is_due():
            self._update_display(history)
        try:
            should_stop = bool(self._callback and self._callback(history.records[-1]))
        except StopIteration:
            should_stop = True
        except (Exception, SystemExit) as error:
            # Otherwise it would be reported as an objective failure.
            self.error = error
            should_stop = True
        if should_stop:
            self._callback = None
        return should_stop

    def on_finish(self, history: ProgressHistory) -> None:
        """Update the notebook display with the final progress."""
        if self._display:
            self._update_display(history)

    def _update_display(self, history: ProgressHistory) -> None:
        from IPython.display import display

        self._display_throttle.postpone(NOTEBOOK_REFRESH_SECONDS)
        mime_bundle = {"text/plain": render_progress_table(history.records)}
        if self._display:
            self._display.update(mime_bundle, raw=True)
        else:
            self._display = display(mime_bundle, raw=True, display_id=True)
