"""The GPU memory of a set of lanes, and the launches that advance them."""

import contextlib
import gc
from typing import Protocol

import numpy as np
import torch
import triton

from lowlands.strategies.gpu import planning
from lowlands.strategies.gpu.device import get_torch_device
from lowlands.strategies.gpu.directions import DENSE_PAIRS, LIMITED_PAIRS
from lowlands.strategies.gpu.interface import Snapshot
from lowlands.strategies.gpu.optimiser_kernels import (
    MAX_SCALE,
    STATE_SIZE,
    advance_lanes,
    refill_lanes,
)

MAX_DENSE_BLOCK = 256
MAX_LIMITED_BLOCK = 8192


class BatchGradient(Protocol):
    """The loss and gradient of many points, in one precision."""

    is_capturable: bool  # whether a CUDA graph can replay its launches

    def __call__(
        self, points: torch.Tensor, lane_jobs: torch.Tensor, results: torch.Tensor
    ) -> None:
        """Write the gradients of `points` to `results`, with the losses in the last column.

        Both are (lanes, stride). Lanes with a negative entry in `lane_jobs` may be skipped.
        """


def compute_stride(size: int) -> int:
    """Return the length of a row of `size` weights and one loss, aligned to 16 bytes."""
    return (size // 4 + 1) * 4


def choose_step_parameters(size: int, is_dense: bool) -> dict[str, int]:
    """Return the compile-time parameters of `advance_lanes` for `size` weights."""
    stride = compute_stride(size)
    block = min(triton.next_power_of_2(stride), MAX_DENSE_BLOCK if is_dense else MAX_LIMITED_BLOCK)
    # No more threads than elements, or two warps would update the same entry of BFGS's matrix.
    warp_count = min(max(block // 32, 1), 4) if is_dense else min(max(block // 256, 1), 16)
    return {
        "IS_DENSE": is_dense,
        "STRIDE": stride,
        "BLOCK": block,
        "ROWS": 16,
        "num_warps": warp_count,
    }


class LanePool:
    """Runs up to `capacity` descents on `lane_count` lanes; `advance_lanes` describes the arrays.

    A CUDA graph holds only addresses, so every tensor is allocated once, and is reused in place.
    """

    def __init__(
        self,
        gradient: BatchGradient,
        size: int,
        lane_count: int,
        capacity: int,
        dtype: torch.dtype,
        is_dense: bool,
        steps_per_poll: int,
    ) -> None:
        def allocate_zeros(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=get_torch_device())

        self._gradient = gradient
        self._size = size
        self.lane_count = lane_count
        self._parameters = choose_step_parameters(size, is_dense)
        stride = compute_stride(size)
        pair_count = (DENSE_PAIRS if is_dense else LIMITED_PAIRS).value
        self._trials = allocate_zeros(lane_count, stride)
        self._results = allocate_zeros(lane_count, stride)
        self._lane_jobs = allocate_zeros(lane_count, dtype=torch.int32) - 1
        self._finished_flags = allocate_zeros(lane_count, dtype=torch.int32)
        self._counters = allocate_zeros(2, dtype=torch.int32)
        self._points = allocate_zeros(capacity, stride)
        self._free_masks = allocate_zeros(capacity, stride, dtype=torch.int8)
        self._states = allocate_zeros(capacity, STATE_SIZE.value)
        self._vectors = allocate_zeros(lane_count, 2 + 2 * pair_count, stride)
        self._models = allocate_zeros(lane_count, (stride + 1) * stride if is_dense else pair_count)
        self._settings = allocate_zeros(MAX_SCALE.value + 1)
        self._job_count = 0
        self._graph = None
        if not planning.is_interpreted():
            self._launch_step()  # compiles the kernels; no lane has a job yet
            if gradient.is_capturable:
                self._graph = self._capture_steps(steps_per_poll)

    def _capture_steps(self, step_count: int) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would first empty the allocator's cache, which is slow.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # collecting another pool's graph would invalidate the capture
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            graph.capture_begin(capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            for _ in range(step_count):
                self._launch_step()
        return graph

    def _launch_step(self) -> None:
        self._gradient(self._trials, self._lane_jobs, self._results)
        advance_lanes[(self.lane_count,)](
            self._trials,
            self._results,
            self._lane_jobs,
            self._finished_flags,
            self._counters,
            self._points,
            self._free_masks,
            self._states,
            self._vectors,
            self._models,
            self._settings,
            **self._parameters,
        )
        self._refill_lanes()

    def _refill_lanes(self) -> None:
        refill_lanes[(self.lane_count,)](
            self._trials,
            self._lane_jobs,
            self._finished_flags,
            self._counters,
            self._points,
            self.lane_count,
            MAX_LANES=triton.next_power_of_2(planning.MAX_LANES),
            STRIDE=self._parameters["STRIDE"],
            BLOCK=self._parameters["BLOCK"],
        )

    def load_jobs(
        self, starts: np.ndarray, pinned: np.ndarray | None, settings: list[float]
    ) -> None:
        """Replace all jobs by descents from `starts` (k, size), and fill the lanes."""
        count = self._job_count = len(starts)
        self._settings.copy_(torch.tensor(settings, dtype=torch.float64))
        points = self._points[:count, : self._size]
        free_masks = self._free_masks[:count, : self._size]
        points.copy_(torch.tensor(starts, dtype=points.dtype))
        if pinned is None:
            free_masks.fill_(1)
        else:
            free_masks.copy_(torch.tensor(~pinned))
            points.masked_fill_(free_masks == 0, 0)
        self._states[:count] = 0
        self._counters.copy_(torch.tensor([0, count]))
        self._finished_flags.fill_(1)
        self._refill_lanes()

    def take_steps(self) -> bool:
        """Take a few steps in every lane, and return whether all jobs have finished."""
        if self._graph:
            self._graph.replay()
        else:
            self._launch_step()
        return int(self._counters[0]) == self._job_count

    def read_jobs(self) -> tuple[torch.Tensor, np.ndarray]:
        """Return the jobs' current points (k, size), on the device, and their states."""
        count = self._job_count
        return self._points[:count, : self._size], self._states[:count].double().cpu().numpy()

    def _list_mutable_tensors(self) -> dict[str, torch.Tensor]:
        return {
            "trials": self._trials,
            "lane_jobs": self._lane_jobs,
            "counters": self._counters,
            "points": self._points[: self._job_count],
            "states": self._states[: self._job_count],
            "vectors": self._vectors,
            "models": self._models,
        }

    @property
    def snapshot_bytes(self) -> int:
        """The size of the result of `take_snapshot`."""
        return sum(tensor.nbytes for tensor in self._list_mutable_tensors().values())

    def take_snapshot(self) -> Snapshot:
        """Return a copy of all that has changed since `load_jobs`."""
        tensors = self._list_mutable_tensors()
        return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Continue the loaded jobs from `snapshot`, unless it has another number of lanes."""
        if len(snapshot["lane_jobs"]) == self.lane_count:
            for name, tensor in self._list_mutable_tensors().items():
                tensor.copy_(torch.tensor(snapshot[name]))
