"""Running batches of descents on a GPU within a task's budget, with pauses and replay.

A batch is charged as if its descents had run one after another. Where the budget ends, the descent
that crosses it is repeated with the remainder, and the later ones are discarded. So a result
depends on neither the number of lanes nor the timing.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.evaluator import BudgetedEvaluator
from lowlands.strategies.execution.replay import ReplayMismatch, UnfinishedEntry, compute_checksum
from lowlands.strategies.gpu.interface import (
    GRADIENT_COST,
    MAX_GRADIENTS,
    UNFINISHED,
    DescentBatch,
    DescentSettings,
)

# A replay log entry: the columns of a batch, its `max_gradients`, and the backend's snapshot if the
# batch is unfinished.
_Entry = tuple[dict[str, Any], int, Any]


class BatchRequest(NamedTuple):
    """Descents to run."""

    starts: np.ndarray  # (k, size)
    pinned: np.ndarray | None  # (k, size) mask of the weights that are fixed at zero
    settings: DescentSettings

    def select_rows(self, indices: np.ndarray | slice) -> "BatchRequest":
        """Return the request for the descents at `indices`."""
        pinned = None if self.pinned is None else self.pinned[indices]
        return BatchRequest(self.starts[indices], pinned, self.settings)


class BatchRunner:
    """A runner that computes batches and charges them to `evaluator`.

    Attributes:
        stop_reason: The reason why no further batch may run, or None.
    """

    def __init__(self, evaluator: BudgetedEvaluator) -> None:
        self._evaluator = evaluator
        self._budget = evaluator.budget
        self._backend = evaluator.objective.get_backend()
        self.stop_reason: StopReason | None = None

    def run_batch(self, request: BatchRequest) -> DescentBatch:
        """Compute and charge a batch, and return as many of its descents as the budget allows."""
        return self.charge_batch(request, self.compute_batch(request))

    def compute_batch(self, request: BatchRequest) -> DescentBatch:
        """Run or replay the descents, up to the first that reaches the target. Charge nothing."""
        evaluator = self._evaluator
        max_gradients = min(self._budget.remaining_evaluations // GRADIENT_COST, MAX_GRADIENTS)
        if not max_gradients:
            self.stop_reason = StopReason.EVALUATIONS
            return DescentBatch.create_empty(evaluator.objective.size)
        settings = request.settings._replace(
            max_gradients=max_gradients,
            in_float32=request.settings.in_float32 and max_gradients > 1,
        )
        request = request._replace(settings=settings)
        batch = evaluator.replay_log.serve_request(
            compute_checksum(request.starts),
            partial(self._replay_entry, request),
            partial(self._run_on_backend, request),
        )
        target_indices = np.flatnonzero(batch.losses <= evaluator.limits.target_loss)
        return batch.select_rows(slice(target_indices[0] + 1)) if len(target_indices) else batch

    def _replay_entry(self, request: BatchRequest, entry: _Entry) -> DescentBatch | UnfinishedEntry:
        columns, max_gradients, snapshot = entry
        batch = DescentBatch(**columns | {"outcomes": np.array(columns["outcomes"], object)})
        was_capped = batch.evaluations.max() >= GRADIENT_COST * max_gradients
        if was_capped and max_gradients != request.settings.max_gradients:
            raise ReplayMismatch
        return batch if snapshot is None else UnfinishedEntry()

    def _run_on_backend(
        self, request: BatchRequest, unfinished_entry: _Entry | None
    ) -> tuple[DescentBatch, _Entry | None]:
        """Run or continue the descents; return them and their replay log entry."""

        def poll_stop_reason(may_pause: bool) -> StopReason | None:
            self.stop_reason = self._evaluator.stop_condition.poll_reason(may_pause)
            return self.stop_reason

        snapshot = unfinished_entry[2] if unfinished_entry else None
        batch, new_snapshot = self._backend.run_batch(*request, poll_stop_reason, snapshot)
        snapshot = (new_snapshot or snapshot) if self.stop_reason else None
        entry = None
        if snapshot or not self.stop_reason:
            columns = vars(batch) | {"outcomes": batch.outcomes.tolist()}
            entry = columns, request.settings.max_gradients, snapshot
        if self.stop_reason:
            self._evaluator.mark_resume_point()
        if self.stop_reason == StopReason.PAUSED:
            # Report only the first descent: the budget might yet discard any other.
            batch = batch.select_rows(slice(1))
        return batch, entry

    def charge_batch(self, request: BatchRequest, batch: DescentBatch) -> DescentBatch:
        """Charge the descents of `batch` that the budget allows, and return a copy of them."""
        was_interrupted = self.stop_reason is not None
        affordable_count = int(
            np.searchsorted(batch.evaluations.cumsum(), self._budget.remaining_evaluations, "right")
        )
        charged = batch.select_rows(np.arange(affordable_count))
        self._evaluator.record_descents(charged)
        is_unfinished = charged.outcomes == UNFINISHED
        charged.outcomes[is_unfinished] = "limit"
        if not was_interrupted and affordable_count < len(batch):
            truncated_descent = self.run_batch(
                request.select_rows(slice(affordable_count, affordable_count + 1))
            )
            charged = DescentBatch.concatenate([charged, truncated_descent])
        if affordable_count < len(batch) or is_unfinished.any():
            self.stop_reason = self.stop_reason or StopReason.EVALUATIONS
        has_reached_target = self._evaluator.history.best.loss <= self._evaluator.limits.target_loss
        if has_reached_target and self.stop_reason != StopReason.PAUSED:
            self.stop_reason = StopReason.TARGET_LOSS
        return charged
