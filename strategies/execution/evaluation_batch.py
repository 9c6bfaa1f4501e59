"""Distributing the slow function calls of one task over idle workers.

The task pauses with the missing losses as NaN in its last replay log entry. Other workers compute
them, and the task resumes. A pause changes no table, so the decision may depend on timing.
"""

import math
from dataclasses import dataclass

import numpy as np

MIN_SECONDS_TO_DISTRIBUTE = 0.03  # the total time of the calls: a few round trips to a worker
REPLAY_COST_FACTOR = 4  # plus this multiple of the task's replay time, which each pause incurs
MIN_BATCH_SECONDS = 0.01


@dataclass
class EvaluationBatch:
    """Some of a task's function calls, run as a separate task whose outcome is their losses."""

    indices: np.ndarray  # (k,) in the paused task's last replay log entry
    points: np.ndarray  # (k, size)
    rng_positions: np.ndarray  # (k,) the generator position of each call
    call_seconds: float

    def split_into_tasks(self) -> list["EvaluationBatch"]:
        """Split the calls into batches of about `MIN_BATCH_SECONDS` each."""
        batch_size = math.ceil(MIN_BATCH_SECONDS / self.call_seconds)
        batch_slices = [
            slice(offset, offset + batch_size) for offset in range(0, len(self.indices), batch_size)
        ]
        return [
            EvaluationBatch(
                self.indices[batch_slice],
                self.points[batch_slice],
                self.rng_positions[batch_slice],
                self.call_seconds,
            )
            for batch_slice in batch_slices
        ]


def should_distribute(call_count: int, call_seconds: float, replay_seconds: float) -> bool:
    """Return whether pausing to run `call_count` calls on other workers would save time."""
    return (
        call_count > 1
        and call_count * call_seconds
        > MIN_SECONDS_TO_DISTRIBUTE + REPLAY_COST_FACTOR * replay_seconds
    )
