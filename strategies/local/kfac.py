"""The K-FAC initial inverse Hessian of L-BFGS for layered networks (Martens and Grosse, 2015).

A layer's Gauss-Newton matrix is approximately G (x) A, where A is the mean outer product of its
inputs, with a 1 for the bias, and G is that of the derivatives with respect to its pre-activations.
The preconditioner maps the layer's gradient V (outputs, inputs + 1) to G^-1 V A^-1.

All data is in one flat workspace: the layer count, the widths, and then a `LayerBlock` for each
layer.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from lowlands.strategies.kernels.jit import jit_inline, jit_internal
from lowlands.strategies.kernels.linalg import gemm_with_bias, invert_matrix
from lowlands.strategies.kernels.simd import Pointer, offset_pointer, pad_length

DAMPING = 0.01  # relative to the mean curvature, in addition to that of the weight decay
# Factors cost more than a gradient, so their update interval grows as a descent converges.
FIRST_FACTOR_ITERATION = 5
MIN_FACTOR_INTERVAL = 15  # iterations between updates
FACTOR_INTERVAL_DIVISOR = 4  # the interval is at least the iteration count divided by this
MIN_TRACE = 1e-100  # keeps the ratio of the two factors' traces finite if one is zero


class LayerBlock(NamedTuple):
    """One layer's matrices, with rows padded to a multiple of the wide vector length."""

    a: Pointer  # (inputs + 1, inputs + 1)
    g: Pointer  # (outputs, outputs)
    partial_product: Pointer  # (inputs + 1, outputs): V' G^-1
    full_product: Pointer  # (outputs, inputs + 1): G^-1 V A^-1
    zeros: Pointer  # (inputs + outputs,): the bias argument of `gemm_with_bias`


@register_jitable
def _compute_end_offsets(input_count: int, output_count: int) -> tuple[int, int, int, int, int]:
    """Return the end offset of each field of a `LayerBlock`."""
    a_end = (input_count + 1) * pad_length(input_count + 1)
    g_end = a_end + output_count * pad_length(output_count)
    partial_end = g_end + (input_count + 1) * pad_length(output_count)
    full_end = partial_end + output_count * pad_length(input_count + 1)
    return a_end, g_end, partial_end, full_end, full_end + pad_length(input_count + output_count)


def get_workspace_size(widths: Sequence[int]) -> int:
    """Return the number of elements in the workspace of a network with layer `widths`."""
    block_sizes = (_compute_end_offsets(*pair)[-1] for pair in itertools.pairwise(widths))
    return pad_length(len(widths) + 1) + sum(block_sizes)


def _get_factor_sizes(widths: Sequence[int]) -> list[tuple[int, int]]:
    """Return the dimensions of A and G for each layer."""
    return [(inputs + 1, outputs) for inputs, outputs in itertools.pairwise(widths)]


def count_multiplications_per_row(widths: Sequence[int]) -> float:
    """Count the multiplications per data row that accumulate the factors' upper triangles."""
    return sum(a * a + g * g for a, g in _get_factor_sizes(widths)) / 2


def count_multiplications(widths: Sequence[int]) -> float:
    """Count the preconditioner's multiplications per iteration, which applies it twice."""
    return sum(
        2 * a * g * (a + g) + 4 * (a**3 + g**3) / MIN_FACTOR_INTERVAL
        for a, g in _get_factor_sizes(widths)
    )


def write_workspace_header(workspace: np.ndarray, widths: Sequence[int]) -> None:
    """Write the layer count and `widths` at the start of the flat `workspace`."""
    workspace[: len(widths) + 1] = len(widths) - 1, *widths


@jit_inline
def _get_layer_shape(workspace: Pointer, layer: int) -> tuple[int, int]:
    return int(workspace[layer + 1]), int(workspace[layer + 2])


@jit_internal
def get_layer_block(workspace: Pointer, layer: int) -> LayerBlock:
    """Return pointers to the matrices of `layer` in `workspace`."""
    start = offset_pointer(workspace, pad_length(int(workspace[0]) + 2))
    for earlier_layer in range(layer):
        block_size = _compute_end_offsets(*_get_layer_shape(workspace, earlier_layer))[-1]
        start = offset_pointer(start, block_size)
    shape = _get_layer_shape(workspace, layer)
    a_end, g_end, partial_end, full_end, _ = _compute_end_offsets(*shape)
    return LayerBlock(
        start,
        offset_pointer(start, a_end),
        offset_pointer(start, g_end),
        offset_pointer(start, partial_end),
        offset_pointer(start, full_end),
    )


@jit_internal
def clear_factors(workspace: Pointer) -> None:
    """Set every layer's A and G to zero, before new sums over the rows."""
    for layer in range(int(workspace[0])):
        a = get_layer_block(workspace, layer).a
        _, g_end, _, _, _ = _compute_end_offsets(*_get_layer_shape(workspace, layer))
        for i in range(g_end):
            a[i] = 0.0


@jit_internal
def _compute_mean_diagonal(matrix: Pointer, size: int) -> float:
    trace = MIN_TRACE
    for i in range(size):
        trace += matrix[i * pad_length(size) + i]
    return trace / size


@jit_internal
def invert_factors(workspace: Pointer, row_count: int, decay: float) -> None:
    """Replace the accumulated factors in `workspace` by their damped inverses.

    The input is the upper triangles of the sums over the rows, except the bias entry of A's
    diagonal. The damping is split between A and G in proportion to their mean diagonals.
    """
    curvature = 0.0
    total_weight_count = 0.0
    for layer in range(int(workspace[0])):
        input_count, output_count = _get_layer_shape(workspace, layer)
        block = get_layer_block(workspace, layer)
        block.a[input_count * pad_length(input_count + 1) + input_count] = row_count
        weight_count = (input_count + 1) * output_count
        a_diagonal = _compute_mean_diagonal(block.a, input_count + 1)
        curvature += weight_count * a_diagonal * _compute_mean_diagonal(block.g, output_count)
        total_weight_count += weight_count
    damping = DAMPING * curvature / total_weight_count + 2 * decay * row_count * row_count
    for layer in range(int(workspace[0])):
        input_count, output_count = _get_layer_shape(workspace, layer)
        block = get_layer_block(workspace, layer)
        a_diagonal = _compute_mean_diagonal(block.a, input_count + 1)
        ratio = a_diagonal / _compute_mean_diagonal(block.g, output_count)
        invert_matrix(block.a, input_count + 1, math.sqrt(damping * ratio))
        invert_matrix(block.g, output_count, math.sqrt(damping / ratio))


@jit_internal
def apply_preconditioner(workspace: Pointer, vector: Pointer) -> None:
    """Multiply `vector` (size,) in place by the inverse Hessian estimate, up to a scale factor."""
    one = np.int64(1)
    for layer in range(int(workspace[0])):
        input_count, output_count = _get_layer_shape(workspace, layer)
        block = get_layer_block(workspace, layer)
        biases = offset_pointer(vector, input_count * output_count)
        g_stride = pad_length(output_count)
        a_stride = pad_length(input_count + 1)
        bias_row = offset_pointer(block.partial_product, input_count * g_stride)
        g_layout = g_stride, g_stride
        shape = input_count, output_count, one, input_count
        gemm_with_bias(block.partial_product, block.g, vector, block.zeros, shape, g_layout)
        bias_shape = one, output_count, one, one
        gemm_with_bias(bias_row, block.g, biases, block.zeros, bias_shape, g_layout)
        a_layout = a_stride, a_stride
        shape = output_count, input_count + 1, one, g_stride
        gemm_with_bias(
            block.full_product, block.a, block.partial_product, block.zeros, shape, a_layout
        )
        for o in range(output_count):
            weight_row = offset_pointer(vector, o * input_count)
            source = offset_pointer(block.full_product, o * a_stride)
            for i in range(input_count):
                weight_row[i] = source[i]
            biases[o] = source[input_count]
        vector = offset_pointer(biases, output_count)
