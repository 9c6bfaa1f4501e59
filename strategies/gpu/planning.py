"""Choosing a network's gradient kernel and the number of lanes, from the problem's shape alone.

The limits here size batches, so changing them changes seeded results.
"""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowlands.strategies.common import cost_model
from lowlands.strategies.gpu.interface import GRADIENT_COST, BatchTraits
from lowlands.strategies.networks.layout import Layout

MAX_REGISTER_WEIGHTS = 112  # a weight and its accumulator take 2 of a thread's 255 registers
MAX_TILE_WEIGHTS = 10_240  # padded; the accumulators of more do not fit a multiprocessor
MIN_TILE_WIDTH = 16  # of a tensor core's operands
MAX_TILE_ROWS = 64
# Rows of one program. Float64 runs on few lanes, which need short chunks to fill the GPU.
FLOAT32_CHUNK_SIZE = 2048
FLOAT64_CHUNK_SIZE = 128
MAX_CHUNKS = 264

MAX_DENSE_WEIGHTS = 700  # above, BFGS's matrix costs more than the iterations that it saves
MAX_LANES = 2112  # 16 for each of an H100's multiprocessors
MIN_LANES = 4
INTERPRETED_LANES = 2  # the interpreter runs lanes one after another
JOBS_PER_LANE = 8  # in a full batch, so that its longest descent is a small part of its time
STEP_SECONDS = 5e-4  # the time of one step of all lanes, above which there are fewer lanes
MAX_LANE_BYTES = 2**31  # of all lanes together
LANE_VECTORS = 48  # of L-BFGS, with the lane's jobs

MAX_FLOAT32_ERROR = 1e-4  # relative, of a user's loss and gradient that are searched in float32


def is_interpreted() -> bool:
    """Return whether Triton's interpreter runs the kernels, on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@dataclass(frozen=True)
class KernelPlan:
    """The launch parameters of a fused gradient."""

    chunk_size: int  # rows
    tile_size: int = 0  # rows; 0 selects the register kernel
    warp_count: int = 1
    stage_count: int = 1


def pad_widths(widths: tuple[int, ...]) -> tuple[int, ...]:
    """Return the tile kernel's widths: powers of two, except for a single output."""
    padded = [max(MIN_TILE_WIDTH, 1 << (width - 1).bit_length()) for width in widths]
    return (*padded[:-1], 1 if widths[-1] == 1 else padded[-1])


def _count_padded_weights(layout: Layout) -> int:
    return sum(a * b for a, b in itertools.pairwise(pad_widths(layout.widths)))


def plan_kernels(layout: Layout, row_count: int, in_float32: bool) -> list[KernelPlan]:
    """Return the plans to try in order, each needing less shared memory than the last.

    The list is empty for a network that is too large for a fused kernel.
    """
    chunk_size = FLOAT32_CHUNK_SIZE if in_float32 else FLOAT64_CHUNK_SIZE
    chunk_count = min(math.ceil(row_count / chunk_size), MAX_CHUNKS)
    chunk_size = math.ceil(row_count / chunk_count / MAX_TILE_ROWS) * MAX_TILE_ROWS
    if in_float32 and layout.size <= MAX_REGISTER_WEIGHTS:
        return [KernelPlan(chunk_size)]
    padded_weights = _count_padded_weights(layout)
    if padded_weights > MAX_TILE_WEIGHTS:
        return []
    plan = KernelPlan(chunk_size, MAX_TILE_ROWS, 4 if padded_weights <= 4096 else 8, 2)
    return [plan, replace(plan, tile_size=MIN_TILE_WIDTH, stage_count=1)]


def estimate_network_seconds(layout: Layout, row_count: int) -> float:
    """Return the estimated time of one float32 gradient in a full batch."""
    weight_count, widths = layout.size, layout.widths
    if layout.size <= MAX_REGISTER_WEIGHTS:
        weight_seconds, unit_seconds = cost_model.GPU_REGISTER_SECONDS
    elif _count_padded_weights(layout) <= MAX_TILE_WEIGHTS:
        weight_seconds, unit_seconds = cost_model.GPU_TILE_SECONDS
        weight_count, widths = _count_padded_weights(layout), pad_widths(widths)
    else:
        weight_seconds, unit_seconds = cost_model.GPU_AUTODIFF_SECONDS
    return row_count * (weight_seconds * weight_count + unit_seconds * sum(widths[1:]))


def plan_batches(
    size: int,
    gradient_seconds: float,
    searches_in_float32: bool,
    gradient_bytes: float = 0,
    max_lanes: int = MAX_LANES,
) -> BatchTraits:
    """Choose the number of lanes, by the time of a step and by memory.

    Args:
        size: The number of weights.
        gradient_seconds: The estimated time of one gradient in a full batch.
        searches_in_float32: Whether float32 is accurate enough for the loss.
        gradient_bytes: The temporary memory of one gradient.
        max_lanes: The maximum number of lanes that the gradient can evaluate at once.
    """
    is_dense = size <= MAX_DENSE_WEIGHTS
    if is_dense:
        seconds = gradient_seconds + cost_model.GPU_BFGS_ENTRY_SECONDS * size**2
    else:
        seconds = gradient_seconds + cost_model.GPU_LBFGS_WEIGHT_SECONDS * size
    lane_bytes = gradient_bytes + 4 * size * (LANE_VECTORS + size * is_dense)
    lane_count = min(max_lanes, INTERPRETED_LANES) if is_interpreted() else max_lanes
    while lane_count > MIN_LANES and lane_count * seconds > STEP_SECONDS:
        lane_count //= 2
    while lane_count > 1 and lane_count * lane_bytes > MAX_LANE_BYTES:
        lane_count //= 2
    batch_size = lane_count * (2 if is_interpreted() else JOBS_PER_LANE)
    return BatchTraits(
        lane_count, batch_size, seconds / GRADIENT_COST, is_dense, searches_in_float32
    )


def plan_autodiff_batches(
    size: int, multiplication_count: float, point_bytes: float | None, searches_in_float32: bool
) -> BatchTraits:
    """Return `plan_batches` for a user's loss.

    Args:
        size: The number of weights.
        multiplication_count: The multiplications in one loss.
        point_bytes: The temporary memory of one gradient; None if the loss cannot be batched.
        searches_in_float32: Whether float32 is accurate enough for the loss.
    """
    if not point_bytes:
        return plan_batches(size, STEP_SECONDS, searches_in_float32, max_lanes=1)
    seconds = cost_model.GPU_AUTODIFF_SECONDS[0] * multiplication_count
    seconds += cost_model.GPU_BYTE_SECONDS * point_bytes
    return plan_batches(size, seconds, searches_in_float32, point_bytes)


def is_float32_accurate(rounded: Sequence[np.ndarray], exact: Sequence[np.ndarray]) -> bool:
    """Return whether each array computed in float32 is close to its float64 counterpart."""
    return all(
        np.abs(a - b).max() <= MAX_FLOAT32_ERROR * np.abs(b).max()
        for a, b in zip(rounded, exact, strict=True)
    )
