"""Evaluation of many points with a non-vectorized function of unknown speed."""

import math
from collections.abc import Callable

import numpy as np

from lowlands.strategies.common import clock
from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution import evaluation_batch
from lowlands.strategies.execution.budget import EvaluationBudget
from lowlands.strategies.execution.evaluation_batch import EvaluationBatch
from lowlands.strategies.execution.replay import ReplayLog, UnfinishedEntry, compute_checksum
from lowlands.strategies.execution.stop_condition import StopCondition
from lowlands.strategies.execution.task_timer import TaskTimer
from lowlands.strategies.objectives.base import Objective
from lowlands.strategies.objectives.black_box.function_wrapper import STOP_CHECK_SECONDS

RngPositions = range | list[int]  # the generator position of each call


class PointwiseRunner:
    """The caller of a task's non-vectorized function, which can stop or pause between calls.

    It charges nothing: `budget` and `timer` only give the mean time of a call.

    Attributes:
        pending_batch: The calls that the task has paused for, which other workers may make.
    """

    def __init__(
        self,
        objective: Objective,
        budget: EvaluationBudget,
        stop_condition: StopCondition,
        replay_log: ReplayLog,
        timer: TaskTimer,
        can_distribute: bool,
    ) -> None:
        self.pending_batch: EvaluationBatch | None = None
        self._objective = objective
        self._budget = budget
        self._stop_condition = stop_condition
        self._replay_log = replay_log
        self._timer = timer
        self._can_distribute = can_distribute
        self._replay_seconds = 0.0

    def evaluate_points(
        self, points: np.ndarray, rng_positions: RngPositions, target_loss: float
    ) -> np.ndarray:
        """Return the losses of the first `len(rng_positions)` of `points`.

        There are fewer if one reaches `target_loss` or the task stops. The replay log entry has NaN
        for the remaining points.
        """

        def replay(entry: np.ndarray) -> np.ndarray | UnfinishedEntry:
            completed_count = _count_completed_losses(entry[: len(rng_positions)], target_loss)
            return entry[:completed_count].copy() if completed_count else UnfinishedEntry()

        def compute(unfinished_entry: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            if unfinished_entry is None:
                entry = np.empty(len(points))
                entry.fill(math.nan)  # faster than np.full for a few points
            else:
                entry = unfinished_entry.copy()
            losses = entry[: len(rng_positions)]
            completed_count = self._fill_losses(losses, points, rng_positions, target_loss)
            return losses[:completed_count], entry

        return self._replay_log.serve_request(compute_checksum(points), replay, compute)

    def _fill_losses(
        self,
        losses: np.ndarray,
        points: np.ndarray,
        rng_positions: RngPositions,
        target_loss: float,
    ) -> int:
        """Run `compute_missing_losses` until the task stops, and return the completed count."""

        def should_stop(completed_count: int) -> bool:
            if self._stop_condition.poll_reason():
                return True
            return self._request_distribution(losses, points, rng_positions, completed_count)

        self._replay_seconds = self._replay_seconds or clock.get_time() - self._timer.start_time
        if self._can_distribute and self._request_distribution(losses, points, rng_positions, 0):
            return 0
        try:
            return compute_missing_losses(
                self._objective, losses, points, rng_positions, target_loss, should_stop
            )
        except TaskTerminated as termination:  # raised inside the user's code
            self._stop_condition.reason = termination.stop_reason
            return int(np.isnan(losses).argmax())

    def _request_distribution(
        self,
        losses: np.ndarray,
        points: np.ndarray,
        rng_positions: RngPositions,
        completed_count: int,
    ) -> bool:
        """Pause the task if idle workers should compute the NaN `losses`; return whether so."""
        if not (self._can_distribute and self._replay_log.has_capacity):
            return False
        (indices,) = np.isnan(losses).nonzero()
        call_count = self._budget.evaluation_count / self._budget.loss_cost + completed_count
        if call_count:
            call_seconds = self._timer.wall_seconds / call_count
        else:
            call_seconds = self._objective.evaluation_seconds
        if not evaluation_batch.should_distribute(len(indices), call_seconds, self._replay_seconds):
            return False
        if self._stop_condition.reason is None:
            self._stop_condition.reason = StopReason.PAUSED
            positions = np.asarray(rng_positions)[indices]
            self.pending_batch = EvaluationBatch(indices, points[indices], positions, call_seconds)
        return True


def compute_missing_losses(
    objective: Objective,
    losses: np.ndarray,
    points: np.ndarray,
    rng_positions: RngPositions,
    target_loss: float,
    should_stop: Callable[[int], bool],
) -> int:
    """Compute the NaN entries of `losses` (k,) in order, and return the completed count.

    A failed evaluation becomes infinite. The loop stops after a loss reaches `target_loss`, or when
    `should_stop`, which receives the completed count, returns true.
    """
    call_rng = objective.call_rng
    points = objective.clip(points).copy()
    next_poll_time = clock.get_time() + STOP_CHECK_SECONDS
    for index, loss in enumerate(losses.tolist()):
        if loss != loss:
            if (current_time := clock.get_time()) > next_poll_time:
                if should_stop(index):
                    return index
                next_poll_time = current_time + STOP_CHECK_SECONDS
            if call_rng:
                call_rng.evaluation_offset = rng_positions[index]
            loss = objective.compute_loss(points[index])
            losses[index] = loss = loss if math.isfinite(loss) else math.inf
        if loss <= target_loss:
            return index + 1
    return len(losses)


def _count_completed_losses(losses: np.ndarray, target_loss: float) -> int:
    """Return the result of `compute_missing_losses` if it needs no evaluation, else 0."""
    (stop_indices,) = (~(losses > target_loss)).nonzero()
    if not len(stop_indices):
        return len(losses)
    return 0 if math.isnan(losses[stop_indices[0]]) else int(stop_indices[0]) + 1
