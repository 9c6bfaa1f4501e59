"""The fused loss and gradient of narrow networks, without tensor cores or padding.

One program is one warp, which evaluates one network on one chunk of rows. Each thread takes every
32nd row, and holds every weight and gradient accumulator in a register. A layer is a tuple of
scalars in the order of `Layout`, and its units are a tuple of (32,) vectors.
"""

# Triton unrolls loops that grow a tuple, and has no syntax to annotate such a variable.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from lowlands.strategies.gpu.formulas import apply_activation, compute_loss_term

WARP_SIZE = tl.constexpr(32)


@triton.jit
def load_layer(pointer: tl.tensor, WEIGHT_COUNT: tl.constexpr) -> tl.tuple:
    """Return a layer's weights, and an accumulator of zeros for each."""
    weights, sums = (), ()
    for index in tl.static_range(WEIGHT_COUNT):
        weights += (tl.load(pointer + index),)
        sums += (tl.zeros((WARP_SIZE,), pointer.dtype.element_ty),)
    return weights, sums


@triton.jit
def apply_layer(weights: tl.tuple, inputs: tl.tuple, OUTPUT_COUNT: tl.constexpr) -> tl.tuple:
    """Return a layer's pre-activations."""
    outputs = ()
    for j in tl.static_range(OUTPUT_COUNT):
        z = weights[OUTPUT_COUNT * len(inputs) + j] + weights[j * len(inputs)] * inputs[0]
        for i in tl.static_range(1, len(inputs)):
            z += weights[j * len(inputs) + i] * inputs[i]
        outputs += (z,)
    return outputs


@triton.jit
def activate_layer(outputs: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Return the activations of a layer's pre-activations, and their derivatives."""
    values, slopes = (), ()
    for j in tl.static_range(len(outputs)):
        value, slope = apply_activation(outputs[j], ACTIVATION)
        values += (value,)
        slopes += (slope,)
    return values, slopes


@triton.jit
def compute_row_losses(outputs: tl.tuple, targets: tl.tensor, LOSS: tl.constexpr) -> tl.tuple:
    """Return the rows' weighted losses, and their derivatives by each output.

    `targets` points to the rows' first targets; their row weights follow the last ones.
    """
    log_normaliser = outputs[0]
    if LOSS == "cross_entropy":
        for j in tl.static_range(1, len(outputs)):
            log_normaliser = tl.maximum(log_normaliser, outputs[j])
        mass = tl.exp(outputs[0] - log_normaliser)
        for j in tl.static_range(1, len(outputs)):
            mass += tl.exp(outputs[j] - log_normaliser)
        log_normaliser += tl.log(mass)
    row_weights = tl.load(targets + len(outputs) * WARP_SIZE)
    total, deltas = tl.zeros_like(row_weights), ()
    for j in tl.static_range(len(outputs)):
        target = tl.load(targets + j * WARP_SIZE)
        value, derivative = compute_loss_term(outputs[j], target, log_normaliser, LOSS)
        total += value
        deltas += (derivative * row_weights,)
    return total * row_weights, deltas


@triton.jit
def add_outer_product(sums: tl.tuple, deltas: tl.tuple, inputs: tl.tuple) -> tl.tuple:
    """Return a layer's accumulators plus its gradient: deltas x inputs, and then the deltas."""
    updated = ()
    for j in tl.static_range(len(deltas)):
        for i in tl.static_range(len(inputs)):
            updated += (sums[j * len(inputs) + i] + deltas[j] * inputs[i],)
    for j in tl.static_range(len(deltas)):
        updated += (sums[len(deltas) * len(inputs) + j] + deltas[j],)
    return updated


@triton.jit
def backpropagate(weights: tl.tuple, deltas: tl.tuple, slopes: tl.tuple) -> tl.tuple:
    """Return the deltas of the previous layer, whose activations have the derivatives `slopes`."""
    previous = ()
    for i in tl.static_range(len(slopes)):
        total = weights[i] * deltas[0]
        for j in tl.static_range(1, len(deltas)):
            total += weights[j * len(slopes) + i] * deltas[j]
        previous += (total * slopes[i],)
    return previous


@triton.jit
def compute_register_gradient(
    points: tl.tensor,
    lane_jobs: tl.tensor,
    results: tl.tensor,
    rows: tl.tensor,
    decay_pointer: tl.tensor,
    row_count: int,
    chunk_size: int,
    WIDTHS: tl.constexpr,
    OFFSETS: tl.constexpr,
    STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LOSS: tl.constexpr,
) -> None:
    """Write each active lane's gradient and loss on each chunk of rows. Grid: (lanes, chunks).

    Args:
        points: (lanes, STRIDE) weights.
        lane_jobs: (lanes,); a lane with a negative entry is skipped.
        results: (chunks, lanes, STRIDE): the gradient, and the loss in the last column.
        rows: (row_count / 32, columns, 32): inputs, targets, and the row's weight in the loss.
        decay_pointer: The weight decay, whose term the first chunk adds.
        WIDTHS: The inputs, hidden layers and outputs.
        OFFSETS: The index of each layer's first weight, and then the weight count.
    """
    lane, chunk = tl.program_id(0), tl.program_id(1)
    if tl.load(lane_jobs + lane) < 0:
        return
    DEPTH: tl.constexpr = len(WIDTHS) - 1
    points += lane * STRIDE
    results += (chunk * tl.num_programs(0) + lane) * STRIDE
    weights, sums = (), ()
    for layer in tl.static_range(DEPTH):
        loaded = load_layer(points + OFFSETS[layer], OFFSETS[layer + 1] - OFFSETS[layer])
        weights += (loaded[0],)
        sums += (loaded[1],)

    losses = tl.zeros((WARP_SIZE,), points.dtype.element_ty)
    for first_row in range(
        chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, row_count), WARP_SIZE
    ):
        block = rows + tl.cast(first_row, tl.int64) * (WIDTHS[0] + WIDTHS[DEPTH] + 1)
        block += tl.arange(0, WARP_SIZE)
        inputs = ()
        for i in tl.static_range(WIDTHS[0]):
            inputs += (tl.load(block + i * WARP_SIZE),)
        units, slopes = (inputs,), ()
        for k in tl.static_range(DEPTH - 1):
            activated = activate_layer(apply_layer(weights[k], units[k], WIDTHS[k + 1]), ACTIVATION)
            units += (activated[0],)
            slopes += (activated[1],)
        outputs = apply_layer(weights[DEPTH - 1], units[DEPTH - 1], WIDTHS[DEPTH])
        row_losses, deltas = compute_row_losses(outputs, block + WIDTHS[0] * WARP_SIZE, LOSS)
        losses += row_losses
        updated = ()
        for k in tl.static_range(DEPTH - 1, -1, -1):
            updated = (add_outer_product(sums[k], deltas, units[k]),) + updated  # noqa: RUF005
            if k > 0:
                deltas = backpropagate(weights[k], deltas, slopes[k - 1])
        sums = updated

    decay = tl.where(chunk == 0, tl.load(decay_pointer), 0.0)
    loss = tl.sum(losses)
    for layer in tl.static_range(DEPTH):
        for index in tl.static_range(len(sums[layer])):
            penalty_slope = decay * weights[layer][index]
            loss += penalty_slope * weights[layer][index]
            derivative = tl.sum(sums[layer][index]) + 2.0 * penalty_slope
            tl.store(results + OFFSETS[layer] + index, derivative)
    tl.store(results + STRIDE - 1, loss)
