"""The built-in network's forward and backward passes."""

from typing import Any, NamedTuple

import numpy as np

from lowlands.strategies.kernels.activations import apply_activation, apply_activation_derivative
from lowlands.strategies.kernels.callback import call_python_callback
from lowlands.strategies.kernels.jit import jit_entry_point, jit_inline, jit_internal
from lowlands.strategies.kernels.linalg import gemm_with_bias
from lowlands.strategies.kernels.losses import sum_losses
from lowlands.strategies.kernels.simd import (
    Pointer,
    broadcast_scalar,
    count_lanes,
    fma,
    load_vector,
    offset_pointer,
    reduce_sum,
    store_vector,
)
from lowlands.strategies.kernels.tiles import TILE_ROWS, add_dot_products, add_unit_sums
from lowlands.strategies.local.state import (
    GRADIENT,
    LOSS,
    MINIBATCH,
    get_row,
)

# Constants are passed as NumPy scalars below, since Numba recompiles a callee for each literal.
MINIBATCH_ROWS = 32  # must divide TILE_ROWS

# Rows of `KernelNetwork.scratch`. Row 0 holds the activations, and is accessed by `offset_pointer`.
DELTAS = 1  # the loss's derivatives with respect to the pre-activations
ZEROS = 2
PREACTIVATIONS = 3
WEIGHTED_INPUTS = 4  # a layer's inputs times the row weights; present only if `is_weighted`


class KernelNetwork(NamedTuple):
    """A network and its training data in the kernels' layout, in one precision."""

    widths: np.ndarray  # (layers + 1,), inputs first
    x: np.ndarray  # tiles of inputs, flat
    y: np.ndarray  # tiles of targets, each followed by a unit of row weights, 0 on padding
    scratch: np.ndarray  # (4 or 5, units * TILE_ROWS): activations, and the rows named above
    weights: np.ndarray  # a zero-padded copy in the precision of the other arrays
    row_count: int  # without padding
    size: int  # number of weights
    activation: int  # kernel index
    keeps_preactivations: bool  # whether the activation's derivative needs them
    loss: int  # kernel index
    is_softmax: bool
    is_weighted: bool  # whether the rows have weights, whose mean is 1
    averaged_output_count: int  # the summed loss is divided by `row_count` and by this
    decay: float  # times the sum of squared weights
    # If nonzero, the address of the reduction in `strategies/objectives/mlp/parallel_reduction.py`.
    callback: int = 0


@jit_internal
def forward(network: KernelNetwork, w: Pointer, x: Pointer, row_count: int) -> int:
    """Compute each layer's activations for a tile, and return the outputs' offset in `scratch`.

    `w` is (size,), and `x` is a tile (inputs, TILE_ROWS) with `row_count` rows in use.
    """
    layer_count = len(network.widths) - 1
    offset = 0
    for layer in range(layer_count):
        input_count = network.widths[layer]
        output_count = network.widths[layer + 1]
        z = offset_pointer(network.scratch, offset)
        bias = offset_pointer(w, input_count * output_count)
        shape = output_count, input_count, input_count, np.int64(1)
        gemm_with_bias(z, x, w, bias, shape, (row_count, np.int64(TILE_ROWS)))
        if layer < layer_count - 1:
            preactivations = offset_pointer(get_row(network.scratch, PREACTIVATIONS), offset)
            apply_activation(
                z,
                preactivations,
                (output_count, row_count),
                network.activation,
                network.keeps_preactivations,
            )
            offset += output_count * TILE_ROWS
        x = z
        w = offset_pointer(bias, output_count)
    return offset


@jit_internal
def propagate_deltas(
    network: KernelNetwork, w: Pointer, layer: int, offset: int, row_count: int
) -> None:
    """Backpropagate the deltas of `layer` to the layer below, which is at `offset`."""
    input_count = network.widths[layer]
    output_count = network.widths[layer + 1]
    lower_deltas = offset_pointer(get_row(network.scratch, DELTAS), offset)
    shape = (input_count, output_count, np.int64(1), input_count)
    row_layout = row_count, np.int64(TILE_ROWS)
    deltas = offset_pointer(lower_deltas, input_count * TILE_ROWS)
    gemm_with_bias(lower_deltas, deltas, w, get_row(network.scratch, ZEROS), shape, row_layout)
    preactivations = offset_pointer(get_row(network.scratch, PREACTIVATIONS), offset)
    apply_activation_derivative(
        lower_deltas,
        offset_pointer(network.scratch, offset),
        preactivations,
        (input_count, row_count),
        network.activation,
    )


@jit_internal
def backward(
    network: KernelNetwork,
    w: Pointer,
    x: Pointer,
    row_count: int,
    offset: int,
    out: tuple[Pointer, Pointer],
    per_row: np.bool_,
) -> None:
    """Backpropagate the deltas of the outputs to the weights.

    `out` is a gradient (size,), to which the sum over rows is added, and a tile (size, TILE_ROWS).
    If `per_row` is true, each row's derivatives are written to the tile instead.
    """
    end = network.size
    gradient, tile = out
    for layer in range(len(network.widths) - 2, -1, -1):
        input_count = network.widths[layer]
        output_count = network.widths[layer + 1]
        bias_offset = end - output_count
        start = end - (input_count + 1) * output_count
        delta = offset_pointer(get_row(network.scratch, DELTAS), offset)
        offset -= input_count * TILE_ROWS
        a = offset_pointer(network.scratch, offset) if layer else x
        if per_row:
            for o in range(output_count):
                for r in range(0, row_count, count_lanes(x)):
                    d = load_vector(delta, o * TILE_ROWS + r)
                    store_vector(tile, (bias_offset + o) * TILE_ROWS + r, d)
                    for i in range(input_count):
                        product = d * load_vector(a, i * TILE_ROWS + r)
                        store_vector(tile, (start + o * input_count + i) * TILE_ROWS + r, product)
        else:
            shape = output_count, input_count, input_count
            add_dot_products(offset_pointer(gradient, start), delta, a, shape, row_count, per_row)
            add_unit_sums(offset_pointer(gradient, bias_offset), delta, output_count, row_count)
        if layer:
            propagate_deltas(network, offset_pointer(w, start), layer, offset, row_count)
        end = start


@jit_inline
def get_tile(network: KernelNetwork, start_row: int, stop_row: int) -> tuple[Pointer, Pointer, int]:
    """Return pointers to the inputs and targets at `start_row`, and the padded row count."""
    tile_start = start_row // TILE_ROWS * TILE_ROWS
    row_offset = start_row % TILE_ROWS
    lane_count = count_lanes(network.x)
    x = offset_pointer(network.x, tile_start * network.widths[0] + row_offset)
    y = offset_pointer(network.y, tile_start * (network.widths[-1] + 1) + row_offset)
    return x, y, (min(TILE_ROWS, stop_row - start_row) + lane_count - 1) // lane_count * lane_count


@jit_internal
def sum_data_loss(
    network: KernelNetwork, request: Any, gradient: Pointer, start_row: int, stop_row: int
) -> float:
    """Return the loss summed over the rows from `start_row` to `stop_row`, without decay.

    Unless `request` is LOSS, the summed gradient is written to `gradient` (size,).
    """
    w = offset_pointer(network.weights, 0)
    for i in range(0 if request == LOSS else network.size):
        gradient[i] = 0.0
    loss_sum = 0.0
    for start in range(start_row, stop_row, TILE_ROWS):
        x, y, row_count = get_tile(network, start, stop_row)
        offset = forward(network, w, x, row_count)
        z = offset_pointer(network.scratch, offset)
        delta = offset_pointer(get_row(network.scratch, DELTAS), offset)
        loss_sum += sum_losses(network.loss, (delta, z, y, network.widths[-1], row_count))
        if request != LOSS:
            backward(network, w, x, row_count, offset, (gradient, z), np.bool_(False))
    return loss_sum


@jit_internal
def evaluate_request(
    network: KernelNetwork, request: Any, weights: Pointer, gradient: Pointer, batch_index: int
) -> float:
    """Return the loss at `weights` (size,), in the precision of `network`.

    Unless `request` is LOSS, the gradient is written to `gradient` (size,).
    """
    size = network.size
    w = offset_pointer(network.weights, 0)
    start_row, stop_row = 0, network.row_count
    if request == MINIBATCH:
        start_row = batch_index * MINIBATCH_ROWS
        stop_row = min(start_row + MINIBATCH_ROWS, network.row_count)
    for i in range(size):
        w[i] = weights[i]
    if network.callback and request != MINIBATCH:
        loss_sum = call_python_callback(
            network.callback, min(request, GRADIENT), network.x.itemsize, gradient
        )
    else:
        loss_sum = sum_data_loss(network, request, gradient, start_row, stop_row)
    mean_factor = 1 / ((stop_row - start_row) * network.averaged_output_count)
    squares = broadcast_scalar(w, 0.0)
    for i in range(0, size, count_lanes(w)):
        squares = fma(load_vector(w, i), load_vector(w, i), squares)
    for i in range(0 if request == LOSS else size):
        gradient[i] = mean_factor * gradient[i] + 2 * network.decay * weights[i]
    return mean_factor * loss_sum + network.decay * reduce_sum(squares)


@jit_entry_point
def evaluate_points(
    network: KernelNetwork,
    request: int,
    points: np.ndarray,
    losses: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Evaluate LOSS or GRADIENT at `points` (k, size), into `losses` (k,) and `gradients`.

    `gradients` is (k, size), and is not written if `request` is LOSS.
    """
    for k in range(len(points)):
        losses[k] = evaluate_request(network, request, get_row(points, k), get_row(gradients, k), k)
