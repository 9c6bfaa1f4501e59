"""A task's best-loss improvements, written by the drivers and read by the context at pauses."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from lowlands.strategies.kernels.jit import jit_entry_point

# Evaluation counts fall into logarithmic buckets of this ratio, and only the last improvement in a
# bucket is kept. The history therefore lags by at most this factor, and has a few hundred rows for
# any task length.
BUCKET_RATIO = 1.02
MAX_TRACE_ROWS = 2048  # sufficient for up to 2 ** 58 evaluations at that ratio

TRACE = np.dtype(
    [
        # The task's evaluation count before the driver's next evaluation.
        ("evaluation_offset", np.float64),
        ("best_loss", np.float64),  # the best loss so far
        ("row_count", np.int64),  # rows in use
        ("bucket", np.int64),  # the bucket of the last row
        ("rows", np.float64, (MAX_TRACE_ROWS, 2)),  # evaluations, loss
    ]
)

LossTrace = Any  # an array (1,) of TRACE


def create_trace() -> LossTrace:
    """Create an empty trace."""
    trace = np.zeros(1, TRACE)
    trace["best_loss"] = np.inf
    return trace


@register_jitable
def get_log_bucket(evaluations: float) -> int:
    """Return the index of the logarithmic bucket that contains `evaluations`."""
    return int(math.log(max(evaluations, 1.0)) / math.log(BUCKET_RATIO))


@jit_entry_point
def record_improvement(trace: LossTrace, cost: float, loss: float) -> None:
    """Record `loss` if it is a new best, at `cost` evaluations after the trace's offset."""
    record = trace[0]
    if not -np.inf < loss < record.best_loss:
        return
    evaluations = np.ceil(record.evaluation_offset + cost)
    if record.row_count == 0 or get_log_bucket(evaluations) != record.bucket:
        record.row_count += 1
        record.bucket = get_log_bucket(evaluations)
    record.best_loss = loss
    record.rows[record.row_count - 1, 0] = evaluations
    record.rows[record.row_count - 1, 1] = loss
