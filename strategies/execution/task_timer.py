"""The CPU time and wall time of a task, accumulated across its checkpoints."""

import time

from lowlands.strategies.common import clock, thread_pool


class TaskTimer:
    """A timer that starts when it is created, and must be read in the same thread.

    Attributes:
        start_time: The value of `clock.get_time` when the task started or resumed.
    """

    def __init__(self) -> None:
        self.start_time = clock.get_time()
        self._cpu_start_time = time.thread_time() + thread_pool.get_helper_cpu_seconds()
        self._previous_wall_seconds = 0.0

    @property
    def cpu_seconds(self) -> float:
        """The CPU time of this thread and its helper threads, including any added time."""
        return time.thread_time() + thread_pool.get_helper_cpu_seconds() - self._cpu_start_time

    @property
    def wall_seconds(self) -> float:
        """The wall time, including any added time."""
        return self._previous_wall_seconds + clock.get_time() - self.start_time

    def add_time(self, cpu_seconds: float, wall_seconds: float) -> None:
        """Add time that was spent on the task before a checkpoint, or in another process."""
        self._cpu_start_time -= cpu_seconds
        self._previous_wall_seconds += wall_seconds
