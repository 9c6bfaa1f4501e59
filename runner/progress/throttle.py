"""Rate limiting of progress updates."""

import time

# The delay after an update, as a multiple of its duration, which bounds its overhead to about 3%.
BACKOFF_FACTOR = 30


class Throttle:
    """A timer that says when the next update is due. The first is due after `delay` seconds."""

    def __init__(self, delay: float = 0.0) -> None:
        self._due_time = time.monotonic() + delay

    def is_due(self) -> bool:
        """Return whether the delay has elapsed."""
        return time.monotonic() >= self._due_time

    def postpone(self, delay: float, update_seconds: float = 0.0) -> None:
        """Make the next update due in `delay` seconds, or later if `update_seconds` was long."""
        self._due_time = time.monotonic() + max(delay, BACKOFF_FACTOR * update_seconds)
