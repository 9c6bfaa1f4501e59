"""Executors that simulate workers in this process."""

import random

from lowlands.cluster.executor import TaskLost
from lowlands.driver.executors.in_process import InProcessExecutor


def make_shuffling_executor(worker_count, seed):
    """Return an executor class that completes tasks in random order and loses some."""
    rng = random.Random(seed)

    class Shuffling(InProcessExecutor):
        def __init__(self):
            super().__init__()
            self.worker_count, self.pending = worker_count, []

        has_idle_worker = property(lambda self: len(self.pending) < worker_count)

        def submit_task(self, task_id, request):
            self.pending.append((task_id, request))

        def wait_for_results(self, poll):
            task_id, request = self.pending.pop(rng.randrange(len(self.pending)))
            if rng.random() < 0.1 or request.run_index not in self._resources_by_run:
                return [(task_id, TaskLost(None))]
            super().submit_task(task_id, request)
            return super().wait_for_results(poll)

    return Shuffling
