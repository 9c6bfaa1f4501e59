"""A task's best point, and the history of its loss."""

import numpy as np

from lowlands.strategies.common.records import HistoryRow, Point
from lowlands.strategies.execution.task_timer import TaskTimer
from lowlands.strategies.local.loss_trace import create_trace, get_log_bucket


class LossHistory:
    """The best point of a task, and the last improvement in each bucket of evaluations.

    Args:
        rows: The list to append to, which holds the checkpoint's rows if the task is resuming.
        timer: Gives each row's CPU time.
        recorded_evaluations: The evaluations that `rows` already covers. Replaying them updates
            `best`, and adds no row.

    Attributes:
        best: The point with the lowest loss so far.
        trace: The buffer in which compiled optimisers record their improvements.
    """

    def __init__(
        self, rows: list[HistoryRow], timer: TaskTimer, recorded_evaluations: int = 0
    ) -> None:
        self.rows = rows
        self.best = Point()
        self.trace = create_trace()
        self._timer = timer
        self._recorded_evaluations = recorded_evaluations

    @property
    def first_loss(self) -> float:
        """The loss in the first row, or 0 if there is none."""
        return self.rows[0].best_loss if self.rows else 0.0

    def record_losses(
        self, points: np.ndarray, losses: np.ndarray, evaluations: int, loss_cost: int
    ) -> None:
        """Record the (k,) `losses` of the first k `points`.

        `evaluations` is the count before the first loss, and each loss adds `loss_cost`.
        """
        if not len(losses) or not losses[best_index := losses.argmin()] < self.best.loss:
            return
        cpu_seconds = self._timer.cpu_seconds
        best_loss = self.best.loss
        for loss in losses[: best_index + 1].tolist():
            evaluations += loss_cost
            if loss < best_loss:
                best_loss = loss
                if evaluations > self._recorded_evaluations:
                    self._append_rows([HistoryRow(evaluations, cpu_seconds, loss)])
        self.best = Point(float(losses[best_index]), np.array(points[best_index], float))

    def record_end_points(
        self, weights: np.ndarray, losses: np.ndarray, evaluations: np.ndarray
    ) -> None:
        """Record descents that ended at `weights` (k, size), at the (k,) counts `evaluations`."""
        best_losses = np.minimum.accumulate(np.append(self.best.loss, losses))
        for index in np.flatnonzero(losses < best_losses[:-1]):
            self.best = Point(float(losses[index]), weights[index].copy())
            if evaluations[index] > self._recorded_evaluations:
                row = HistoryRow(int(evaluations[index]), self._timer.cpu_seconds, self.best.loss)
                self._append_rows([row])

    def start_trace(self, fractional_evaluations: float) -> None:
        """Empty `trace`, for optimisers that start at the count `fractional_evaluations`."""
        trace = self.trace[0]
        trace["evaluation_offset"] = fractional_evaluations
        trace["best_loss"] = self.best.loss
        trace["row_count"] = 0

    def record_trace(
        self, start_evaluations: float, start_seconds: float, evaluations: int
    ) -> None:
        """Record the improvements in `trace`, which led to `best` at the count `evaluations`.

        CPU seconds are interpolated linearly from `start_evaluations` and `start_seconds`.
        """
        trace = self.trace[0]
        best_loss = self.best.loss
        cpu_seconds = self._timer.cpu_seconds
        seconds_per_evaluation = (cpu_seconds - start_seconds) / max(
            evaluations - start_evaluations, 1
        )
        rows = [
            HistoryRow(
                min(int(row_evaluations), evaluations),
                start_seconds + seconds_per_evaluation * (row_evaluations - start_evaluations),
                loss,
            )
            for row_evaluations, loss in trace["rows"][: trace["row_count"]].tolist()
            if loss >= best_loss
        ]
        if rows:
            self._append_rows(rows)
        if not rows or rows[-1].best_loss > best_loss:
            self._append_rows([HistoryRow(evaluations, cpu_seconds, best_loss)])

    def _append_rows(self, new_rows: list[HistoryRow]) -> None:
        """Append `new_rows`, which are in distinct buckets, keeping one row per bucket."""
        rows = self.rows
        if rows and get_log_bucket(rows[-1].evaluations) == get_log_bucket(new_rows[0].evaluations):
            rows.pop()
        rows += new_rows
