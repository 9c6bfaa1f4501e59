"""The GPU's descent backend: arrays of starts in, arrays of end points out."""

import gc
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.gpu import optimiser_kernels
from lowlands.strategies.gpu.device import get_torch_device
from lowlands.strategies.gpu.interface import (
    GRADIENT_COST,
    OUTCOME_NAMES,
    BatchTraits,
    DescentBatch,
    DescentSettings,
    Snapshot,
)
from lowlands.strategies.gpu.lanes import BatchGradient, LanePool, compute_stride
from lowlands.strategies.local.objective_traits import ConvergenceCriteria

POLL_SECONDS = 2e-3  # estimated time of the steps in one CUDA graph
MAX_STEPS_PER_POLL = 24
# A snapshot is written to a checkpoint, so it is taken only after one second of work per this many
# bytes.
SNAPSHOT_BYTES_PER_SECOND = 10e6

# Relative to the loss: the gradient norm at which float32 stops resolving a minimum, and a gain
# over FLOAT32_STALL_WINDOW iterations that its rounding could produce.
FLOAT32_TOLERANCE = 1e-4
FLOAT32_STALL = 1e-6
FLOAT32_STALL_WINDOW = 30
LOSS_ERRORS = {torch.float32: 1e-6, torch.float64: 4e-15}  # relative
MAX_SELF_SCALING = 2.0  # of the inverse Hessian in one update; rounding can suggest far more


class GpuBackend:
    """The `DescentBackend` of any batched gradient.

    Args:
        size: The number of weights.
        traits: The numbers of lanes and jobs.
        convergence: The convergence criteria of a float64 descent.
        create_gradient: Returns the gradient in a given precision.
    """

    _instances: ClassVar[weakref.WeakSet["GpuBackend"]] = weakref.WeakSet()

    def __init__(
        self,
        size: int,
        traits: BatchTraits,
        convergence: ConvergenceCriteria,
        create_gradient: Callable[[torch.dtype], BatchGradient],
    ) -> None:
        self._instances.add(self)
        self._size = size
        self._traits = traits
        self._convergence = convergence
        self._create_gradient = create_gradient
        self._max_lanes = traits.lane_count  # halved whenever memory runs out
        self._gradients: dict[torch.dtype, BatchGradient] = {}
        self._pools: dict[tuple[int, int, torch.dtype, bool], LanePool] = {}

    def _get_gradient(self, dtype: torch.dtype) -> BatchGradient:
        if dtype not in self._gradients:
            self._gradients[dtype] = self._create_gradient(dtype)
        return self._gradients[dtype]

    def _count_lanes(self, job_count: int) -> int:
        """Round up to a power of 4, as each number of lanes has its own memory and graph."""
        return min(4 ** (((job_count - 1).bit_length() + 1) // 2), self._max_lanes)

    def _get_pool(self, job_count: int, dtype: torch.dtype, is_dense: bool) -> LanePool:
        lane_count = self._count_lanes(job_count)
        capacity = self._traits.batch_size if lane_count == self._max_lanes else lane_count
        pool_key = lane_count, capacity, dtype, is_dense
        if pool_key not in self._pools:
            step_seconds = lane_count * GRADIENT_COST * self._traits.evaluation_seconds
            step_count = int(np.clip(POLL_SECONDS / step_seconds, 1, MAX_STEPS_PER_POLL))
            self._pools[pool_key] = LanePool(
                self._get_gradient(dtype), self._size, *pool_key, step_count
            )
        return self._pools[pool_key]

    def _retry_with_fewer_lanes[Result](self, compute: Callable[[], Result]) -> Result:
        """Call `compute` until the GPU's memory suffices.

        The first retry has the memory that all backends had cached; later ones halve the lanes.
        """
        is_retry = False
        while True:
            try:
                return compute()
            except torch.OutOfMemoryError:
                if is_retry and self._max_lanes == 1:
                    raise LowlandsError(
                        f"the GPU's free memory is too small for one descent of {self._size:,} "
                        'weights; use fewer rows or weights, or device="cpu"'
                    ) from None
            if is_retry:
                self._max_lanes //= 2
            is_retry = True
            for backend in self._instances:
                backend._pools.clear()
                backend._gradients.clear()
            gc.collect()
            torch.cuda.empty_cache()

    def compile_kernels(self) -> None:
        """Compile or load the kernels of the gradient and of the default optimiser."""
        is_dense = self._traits.is_dense
        for dtype in [torch.float64, torch.float32][: 1 + self._traits.searches_in_float32]:
            self._retry_with_fewer_lanes(partial(self._get_pool, 1, dtype, is_dense))

    def evaluate_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the float64 losses (k,) and gradients (k, size) of `points` (k, size)."""
        host_points = torch.tensor(np.ascontiguousarray(points))
        results = self._retry_with_fewer_lanes(lambda: self._evaluate_on_device(host_points).cpu())
        return results[:, -1].numpy().copy(), results[:, : self._size].numpy().copy()

    def _evaluate_on_device(self, points: torch.Tensor) -> torch.Tensor:
        """Return (k, stride) float64 gradients on the device; the last column has the losses."""
        lane_count = self._count_lanes(max(len(points), 1))
        row_count = -(-len(points) // lane_count) * lane_count
        device = get_torch_device()
        shape = row_count, compute_stride(self._size)
        padded, results = (torch.zeros(shape, dtype=torch.float64, device=device) for _ in range(2))
        padded[: len(points), : self._size] = points
        lane_jobs = torch.zeros(row_count, dtype=torch.int32, device=device)
        lane_jobs[len(points) :] = -1
        for first in range(0, row_count, lane_count):
            rows = slice(first, first + lane_count)
            # A copy is aligned to 16 bytes, as the compiled kernels expect.
            self._get_gradient(torch.float64)(padded[rows], lane_jobs[rows].clone(), results[rows])
        return results[: len(points)]

    def run_batch(
        self,
        starts: np.ndarray,
        pinned: np.ndarray | None,
        settings: DescentSettings,
        should_stop: Callable[[bool], object],
        snapshot: Snapshot | None = None,
    ) -> tuple[DescentBatch, Snapshot | None]:
        """Descend from each of `starts`; see `DescentBackend.run_batch`."""

        def run_pool() -> tuple[DescentBatch, Snapshot | None]:
            dtype = torch.float32 if settings.in_float32 else torch.float64
            pool = self._get_pool(len(starts), dtype, settings.is_dense)
            pool.load_jobs(starts, pinned, self._encode_settings(settings, dtype))
            if snapshot:
                pool.restore_snapshot(snapshot)
            snapshot_time = time.monotonic() + pool.snapshot_bytes / SNAPSHOT_BYTES_PER_SECOND
            new_snapshot = None
            while not pool.take_steps():
                is_snapshot_due = time.monotonic() >= snapshot_time
                if should_stop(is_snapshot_due):
                    new_snapshot = pool.take_snapshot() if is_snapshot_due else None
                    break
            return self._read_batch(pool, pinned, settings.in_float32), new_snapshot

        return self._retry_with_fewer_lanes(run_pool)

    def _encode_settings(self, settings: DescentSettings, dtype: torch.dtype) -> list[float]:
        """Return the array `settings` of `advance_lanes`."""
        tolerance, floor, stall, window, _ = self._convergence
        if settings.in_float32:
            tolerance, stall, window = FLOAT32_TOLERANCE, FLOAT32_STALL, FLOAT32_STALL_WINDOW
        return [
            settings.max_gradients - settings.in_float32,
            settings.max_iterations,
            settings.first_step,
            settings.loss_threshold,
            settings.known_loss,
            settings.max_weight,
            tolerance,
            floor,
            stall,
            window,
            LOSS_ERRORS[dtype],
            MAX_SELF_SCALING,
        ]

    def _read_batch(
        self, pool: LanePool, pinned: np.ndarray | None, in_float32: bool
    ) -> DescentBatch:
        """Read the results of the jobs in `pool`.

        A float32 descent is re-evaluated in float64 at its end point, which counts as one gradient.
        """
        points, states = pool.read_jobs()
        outcomes, gradient_counts, norms, losses = states[
            :, : optimiser_kernels.LOSS.value + 1
        ].T.copy()
        has_started = gradient_counts > 0
        if in_float32:
            results = self._evaluate_on_device(points)
            losses = results[:, -1].cpu().numpy().copy()
            gradients = results[:, : self._size].cpu().numpy()
            if pinned is not None:
                gradients[pinned] = 0
            norms = np.sqrt(np.vecdot(gradients, gradients))
            gradient_counts += has_started
        has_loss = has_started & np.isfinite(losses)
        return DescentBatch(
            weights=points.cpu().numpy().astype(float),
            losses=np.where(has_loss, losses, np.inf),
            gradient_norms=np.where(has_loss, norms, np.nan),
            outcomes=OUTCOME_NAMES[outcomes.astype(int)],
            evaluations=GRADIENT_COST * gradient_counts.astype(np.int64),
        )
