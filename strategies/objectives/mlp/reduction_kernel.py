"""The kernel of `parallel_reduction.py`, separate so that the cache key omits the Python part."""

import numpy as np

from lowlands.strategies.kernels.jit import jit_entry_point
from lowlands.strategies.kernels.tiles import TILE_ROWS
from lowlands.strategies.local.state import KRONECKER_FACTORS, get_row
from lowlands.strategies.objectives.mlp.curvature import sum_kronecker_factors
from lowlands.strategies.objectives.mlp.forward_backward import KernelNetwork, sum_data_loss


@jit_entry_point
def sum_blocks(
    kernel_networks: tuple[KernelNetwork, KernelNetwork],
    is_float32: bool,
    request: int,
    block_range: tuple[int, int],
    loss_sums: np.ndarray,
    block_sums: np.ndarray,
) -> None:
    """Compute the sums of the blocks in `block_range`, at the weights in `kernel_networks`.

    The summed losses are written to `loss_sums` (blocks,), and the gradients or Kronecker
    workspaces to `block_sums` (blocks, width).
    """
    network64, network32 = kernel_networks
    tile_count = (network64.row_count + TILE_ROWS - 1) // TILE_ROWS
    for block in range(block_range[0], block_range[1]):
        start_row = block * tile_count // len(loss_sums) * TILE_ROWS
        stop_row = min((block + 1) * tile_count // len(loss_sums) * TILE_ROWS, network64.row_count)
        out = get_row(block_sums, block)
        if request == KRONECKER_FACTORS and is_float32:
            sum_kronecker_factors(network32, out, start_row, stop_row)
        elif request == KRONECKER_FACTORS:
            sum_kronecker_factors(network64, out, start_row, stop_row)
        elif is_float32:
            loss_sums[block] = sum_data_loss(network32, request, out, start_row, stop_row)
        else:
            loss_sums[block] = sum_data_loss(network64, request, out, start_row, stop_row)
