"""Distribute the evaluations of a run's paused tasks to other workers."""

import collections
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from lowlands.strategies.execution.evaluation_batch import EvaluationBatch
from lowlands.strategies.execution.replay import TaskCheckpoint
from lowlands.strategies.execution.task_result import TaskResult
from lowlands.strategies.task import TaskRequest


@dataclass
class _PausedTask:
    """A paused task that is waiting for its evaluation batches."""

    task_index: int
    request: TaskRequest
    task_checkpoint: TaskCheckpoint
    pending_batch_count: int


class EvaluationDispatcher:
    """The dispatcher of evaluation batches.

    It records their losses in the task checkpoints, which are part of the run's checkpoint.
    """

    def __init__(self) -> None:
        self._batch_indices = itertools.count()
        self._unsent_batches = collections.deque[tuple[_PausedTask, EvaluationBatch]]()
        self._sent_batches: dict[int, tuple[_PausedTask, EvaluationBatch]] = {}
        self.failed_tasks: set[int] = set()  # these must evaluate their own points from now on

    def enqueue_batches(
        self,
        task_index: int,
        request: TaskRequest,
        task_checkpoint: TaskCheckpoint,
        batch: EvaluationBatch,
    ) -> None:
        """Split the `batch` at which task `task_index` paused, and queue the pieces."""
        sub_batches = batch.split_into_tasks()
        paused_task = _PausedTask(task_index, request, task_checkpoint, len(sub_batches))
        self._unsent_batches.extend((paused_task, sub_batch) for sub_batch in sub_batches)

    def take_next_request(self, seconds: float) -> tuple[int, TaskRequest] | None:
        """Return the index and request of the next unsent batch, or None."""
        if not self._unsent_batches:
            return None
        batch_index = next(self._batch_indices)
        paused_task, batch = self._sent_batches[batch_index] = self._unsent_batches.popleft()
        request = paused_task.request
        limits = replace(request.limits, max_seconds=seconds, pause_after_seconds=math.inf)
        return batch_index, replace(request, task=batch, limits=limits, task_checkpoint=None)

    def receive_result(self, batch_index: int, task_result: TaskResult) -> int | None:
        """Store a batch's losses, and return its task's index if no batch remains pending."""
        paused_task, batch = self._sent_batches.pop(batch_index)
        losses = task_result.outcome
        if losses is None:
            losses = np.full(len(batch.indices), math.nan)
        paused_task.task_checkpoint.record_losses(
            batch.indices, losses, task_result.cpu_seconds, task_result.wall_seconds
        )
        if np.isnan(losses).any() or (task_result.error_message and np.isinf(losses).all()):
            # So that the task's own result reports the error.
            self.failed_tasks.add(paused_task.task_index)
        paused_task.pending_batch_count -= 1
        return None if paused_task.pending_batch_count else paused_task.task_index

    def drop_unsent_batches(self) -> None:
        """Discard the unsent batches, whose tasks are no longer needed."""
        self._unsent_batches.clear()
