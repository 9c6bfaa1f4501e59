"""The built-in network's Gauss-Newton Hessian and Kronecker factors."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from lowlands.strategies.kernels.callback import call_python_callback
from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.kernels.losses import sample_hessian_root
from lowlands.strategies.kernels.simd import (
    WIDE,
    Pointer,
    compute_sqrt,
    count_lanes,
    load_vector,
    offset_pointer,
    pad_length,
    store_vector,
)
from lowlands.strategies.kernels.tiles import TILE_ROWS, add_dot_products
from lowlands.strategies.local import kfac
from lowlands.strategies.local.state import (
    KRONECKER_FACTORS,
    get_row,
)
from lowlands.strategies.objectives.mlp.forward_backward import (
    DELTAS,
    WEIGHTED_INPUTS,
    KernelNetwork,
    backward,
    forward,
    get_tile,
    propagate_deltas,
)


@register_jitable
def count_refresh_rows(size: int, row_count: int) -> int:
    """Return the sample size of a HESSIAN_REFRESH: 2 `size`, or more if that costs one pass."""
    return min((max(2 * size, 8 * row_count // size) // TILE_ROWS + 1) * TILE_ROWS, row_count)


@jit_internal
def compute_gauss_newton(
    network: KernelNetwork, w: Pointer, matrix: np.ndarray, is_estimate: bool
) -> None:
    """Write the Gauss-Newton Hessian's upper triangle to the first `size` rows of `matrix`.

    The rows from 2 `size` onwards hold a Jacobian tile. The result is exact for squared errors.
    With `is_estimate`, which supports any loss, it uses a sample of the rows and one random
    combination of each row's outputs.
    """
    size = network.size
    output_count = network.widths[-1]
    width = matrix.shape[1]
    hessian = offset_pointer(matrix, 0)
    jacobian = get_row(matrix, 2 * size)
    sample_size = count_refresh_rows(size, network.row_count) if is_estimate else network.row_count
    for i in range(size * width):
        hessian[i] = 0.0
    for start in range(0, sample_size, TILE_ROWS):
        x, y, row_count = get_tile(network, start, sample_size)
        offset = forward(network, w, x, row_count)
        delta = offset_pointer(get_row(network.scratch, DELTAS), offset)
        for output in range(1 if is_estimate else output_count):
            if is_estimate:
                z = offset_pointer(network.scratch, offset)
                sample_hessian_root(delta, z, y, output_count, row_count, network.is_softmax)
            for o in range(0 if is_estimate else output_count):
                seed = math.sqrt(2 / output_count) if o == output else 0.0
                for r in range(0, row_count, WIDE):
                    row_weights = load_vector(y, output_count * TILE_ROWS + r)
                    store_vector(delta, o * TILE_ROWS + r, compute_sqrt(row_weights) * seed)
            backward(network, w, x, row_count, offset, (hessian, jacobian), np.bool_(True))
            shape = size, size, width
            add_dot_products(hessian, jacobian, jacobian, shape, row_count, np.bool_(True))
    for i in range(size):
        for j in range(i, size):
            hessian[i * width + j] *= 1 / sample_size
        hessian[i * width + i] += 2 * network.decay


@jit_internal
def _apply_row_weights(
    network: KernelNetwork, a: Pointer, row_weights: Pointer, unit_count: int, row_count: int
) -> Pointer:
    """Return the tile `a` (unit_count, TILE_ROWS) multiplied by `row_weights` (TILE_ROWS,)."""
    if not network.is_weighted:
        return a
    weighted = get_row(network.scratch, WEIGHTED_INPUTS)
    for unit in range(unit_count):
        for r in range(0, row_count, count_lanes(a)):
            offset = unit * TILE_ROWS + r
            store_vector(weighted, offset, load_vector(a, offset) * load_vector(row_weights, r))
    return weighted


@jit_internal
def sum_kronecker_factors(
    network: KernelNetwork, workspace: Pointer, start_row: Any, stop_row: int
) -> None:
    """Sum the Kronecker factors over the rows from `start_row` to `stop_row` into `workspace`."""
    w = offset_pointer(network.weights, 0)
    upper_only = np.bool_(True)
    layer_count = len(network.widths) - 1
    kfac.clear_factors(workspace)
    for start in range(start_row, stop_row, TILE_ROWS):
        x, y, row_count = get_tile(network, start, stop_row)
        offset = forward(network, w, x, row_count)
        end = network.size
        z = offset_pointer(network.scratch, offset)
        delta = offset_pointer(get_row(network.scratch, DELTAS), offset)
        sample_hessian_root(delta, z, y, network.widths[-1], row_count, network.is_softmax)
        for layer in range(layer_count - 1, -1, -1):
            input_count = network.widths[layer]
            output_count = network.widths[layer + 1]
            block = kfac.get_layer_block(workspace, layer)
            delta = offset_pointer(get_row(network.scratch, DELTAS), offset)
            offset = offset - input_count * TILE_ROWS
            end = end - (input_count + 1) * output_count
            a_stride = pad_length(input_count + 1)
            a = offset_pointer(network.scratch, offset) if layer else x
            row_weights = offset_pointer(y, network.widths[-1] * TILE_ROWS)
            weighted = _apply_row_weights(network, a, row_weights, input_count, row_count)
            shape = output_count, output_count, pad_length(output_count)
            add_dot_products(block.g, delta, delta, shape, row_count, upper_only)
            shape = input_count, input_count, a_stride
            add_dot_products(block.a, weighted, a, shape, row_count, upper_only)
            bias_column = offset_pointer(block.a, input_count)
            shape = input_count, np.int64(1), a_stride
            add_dot_products(bias_column, a, row_weights, shape, row_count, not upper_only)
            if layer:
                propagate_deltas(network, offset_pointer(w, end), layer, offset, row_count)


@jit_internal
def update_kronecker_factors(network: KernelNetwork, workspace: Pointer) -> None:
    """Compute and invert the Kronecker factors at the most recently evaluated weights."""
    if network.callback:
        request = np.int64(KRONECKER_FACTORS)
        call_python_callback(network.callback, request, network.x.itemsize, workspace)
    else:
        sum_kronecker_factors(network, workspace, np.int64(0), network.row_count)
    kfac.invert_factors(workspace, network.row_count, network.decay)
