"""What a batched descent backend takes and returns. This module needs no PyTorch or Triton."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

RUNNING, CONVERGED, LIMIT, FAILED, DIVERGED, EXHAUSTED = range(6)  # the kernel's outcome codes
UNFINISHED = "unfinished"  # stopped by `max_gradients` or externally, not by a stopping rule
OUTCOME_NAMES = np.array(
    [UNFINISHED, "converged", "limit", "failed", "diverged", UNFINISHED], object
)
GRADIENT_COST = 2  # evaluations
MAX_GRADIENTS = 2**23  # of one descent; the kernel counts them in float32

Snapshot = dict[str, np.ndarray]  # the GPU memory of a suspended batch


class DescentSettings(NamedTuple):
    """The optimiser and the stopping rules that all descents of a batch share."""

    is_dense: bool  # BFGS, or else L-BFGS
    in_float32: bool
    max_iterations: int
    max_gradients: int = MAX_GRADIENTS  # of one descent, including the float64 one at its end point
    first_step: float = 1.0
    loss_threshold: float = math.inf  # stop a descent that will stay above this loss
    known_loss: float = math.nan  # stop a descent that is converging to this loss
    max_weight: float = math.inf  # above which a descent has diverged


@dataclass
class DescentBatch:
    """The end points of k descents."""

    weights: np.ndarray  # (k, size)
    losses: np.ndarray  # (k,) in float64; infinite where there is none
    gradient_norms: np.ndarray  # (k,)
    outcomes: np.ndarray  # (k,) entries of OUTCOME_NAMES
    evaluations: np.ndarray  # (k,); 0 for a descent that has not started

    def __len__(self) -> int:
        return len(self.losses)

    def select_rows(self, indices: np.ndarray | slice) -> "DescentBatch":
        """Return the descents at `indices`; for a slice they share this batch's memory."""
        return DescentBatch(*(column[indices] for column in vars(self).values()))

    @staticmethod
    def create_empty(size: int) -> "DescentBatch":
        """Return a batch of no descents in `size` dimensions."""
        columns = np.empty(0), np.empty(0), np.empty(0, object), np.empty(0, np.int64)
        return DescentBatch(np.empty((0, size)), *columns)

    @staticmethod
    def concatenate(batches: "list[DescentBatch]") -> "DescentBatch":
        """Return a copy of all descents of one or more `batches`."""
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return DescentBatch(*map(np.concatenate, columns))


@dataclass(frozen=True)
class BatchTraits:
    """How an objective's descents are batched on a GPU; independent of the device."""

    lane_count: int  # descents that advance at the same time
    batch_size: int  # the maximum descents per call; several per lane, to keep lanes busy
    evaluation_seconds: float  # estimated time of one evaluation in a full batch
    is_dense: bool  # whether "auto" is BFGS, or else L-BFGS
    searches_in_float32: bool
    prefers_cpu: bool = False  # whether one core is faster for a single descent


class DescentBackend(Protocol):
    """Evaluates arrays of points, and descends from them."""

    def evaluate_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the float64 losses (k,) and gradients (k, size) of `points` (k, size)."""

    def compile_kernels(self) -> None:
        """Compile or load the kernels of the gradient and of the default optimiser."""

    def run_batch(
        self,
        starts: np.ndarray,
        pinned: np.ndarray | None,
        settings: DescentSettings,
        should_stop: Callable[[bool], object],
        snapshot: Snapshot | None = None,
    ) -> tuple[DescentBatch, Snapshot | None]:
        """Descend from each of at most `batch_size` starts.

        Args:
            starts: (k, size).
            pinned: (k, size) mask of the weights that are fixed at zero.
            settings: The optimiser and its limits.
            should_stop: Polled every few milliseconds. Its argument says whether the work done so
                far justifies the cost of a snapshot.
            snapshot: From an earlier call with the same arguments, to continue it.

        Returns:
            The end points, or the current points if `should_stop` returned true. In that case also
            a snapshot, if one is justified.
        """
