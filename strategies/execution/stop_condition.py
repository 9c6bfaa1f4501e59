"""The stop reasons of a task that depend on timing: timeout, cancellation, pause and hang."""

from collections.abc import Callable

from lowlands.strategies.common import clock
from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.replay import ReplayLog

# A task that should stop counts as hung once it has not polled for this long, and for
# `HANG_INTERVAL_FACTOR` times its longest interval between polls so far.
HANG_TIMEOUT_SECONDS = 1.5
HANG_INTERVAL_FACTOR = 3


class StopCondition:
    """The condition that a task polls to learn whether it must stop.

    Args:
        limits: Gives `max_seconds` and `pause_after_seconds`, which count from now.
        is_cancelled: Returns whether the task should stop now.
        replay_log: A task never stops during replay, and pauses only after new work, so that every
            checkpoint contains more than the previous one.
        evaluation_seconds: The expected time of one evaluation, and so between two polls.

    Attributes:
        reason: The stop reason, or None. Polling never resets it.
    """

    def __init__(
        self,
        limits: TaskLimits,
        is_cancelled: Callable[[], bool],
        replay_log: ReplayLog,
        evaluation_seconds: float = 0.0,
    ) -> None:
        self.reason: StopReason | None = None
        self._limits = limits
        self._is_cancelled = is_cancelled
        self._replay_log = replay_log
        self._start_time = self._last_poll_time = clock.get_time()
        self._max_poll_interval = evaluation_seconds

    def poll_reason(self, may_pause: bool = True) -> StopReason | None:
        """Return the stop reason, or None. Unless `may_pause`, no new pause starts."""
        current_time = clock.get_time()
        if current_time - self._last_poll_time > self._max_poll_interval:
            self._max_poll_interval = current_time - self._last_poll_time
        self._last_poll_time = current_time
        if self.reason or self._replay_log.is_replaying:
            return self.reason
        elapsed_seconds = current_time - self._start_time
        if elapsed_seconds > self._limits.max_seconds:
            self.reason = StopReason.SECONDS
        elif self._is_cancelled():
            self.reason = StopReason.INTERRUPTED
        elif (
            may_pause
            and elapsed_seconds > self._limits.pause_after_seconds
            and self._replay_log.has_progressed
        ):
            self.reason = StopReason.PAUSED
        return self.reason

    def raise_if_stopped(self, may_pause: bool = True) -> None:
        """Raise `TaskTerminated` if `poll_reason` returns a stop reason."""
        if stop_reason := self.poll_reason(may_pause):
            raise TaskTerminated(stop_reason)

    def get_hang_reason(self) -> StopReason | None:
        """Return the stop reason of a task that should stop but has ceased polling, or None.

        Any thread may call this method.
        """
        current_time = clock.get_time()
        timeout = max(HANG_TIMEOUT_SECONDS, HANG_INTERVAL_FACTOR * self._max_poll_interval)
        if current_time - self._last_poll_time < timeout:
            return None
        if current_time - self._start_time > self._limits.max_seconds:
            return StopReason.SECONDS
        return StopReason.INTERRUPTED if clock.stop_requested.is_set() else None
