"""The fused loss and gradient of wider networks, on tensor cores.

One program evaluates one network on one chunk of rows, a tile of rows at a time. Widths are padded
to powers of two, with zero weights for the padding. A single output is not padded: its products
are sums along a row, which costs less than a matrix product with 15 columns of zeros.
"""

# Triton unrolls loops that grow a tuple, and has no syntax to annotate such a variable.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from lowlands.strategies.gpu.formulas import apply_activation, compute_loss_term


@triton.jit
def multiply_matrices(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return left @ right. Three TF32 products keep float32's accuracy; one has errors of 1e-3."""
    if left.dtype == tl.float32:
        product = tl.dot(left, right, input_precision="tf32x3")
    else:
        product = tl.dot(left, right, input_precision="ieee", out_dtype=tl.float64)
    return product


@triton.jit
def locate_layer(
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Return the offsets and masks of a layer's matrix (ROWS, COLUMNS) and biases (1, COLUMNS).

    The matrix is (inputs, outputs) with padding; that of a single output is a row (1, ROWS).
    """
    outputs = tl.arange(0, COLUMNS)[None, :]
    if COLUMNS == 1:
        offsets = tl.arange(0, ROWS)[None, :]
        mask = offsets < INPUTS
    else:
        inputs = tl.arange(0, ROWS)[:, None]
        offsets = outputs * INPUTS + inputs
        mask = (outputs < OUTPUTS) & (inputs < INPUTS)
    return offsets, mask, INPUTS * OUTPUTS + outputs, outputs < OUTPUTS


@triton.jit
def apply_layer(matrix: tl.tensor, biases: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Return a layer's pre-activations (rows, outputs)."""
    if biases.shape[1] == 1:
        product = tl.sum(inputs * matrix, 1, keep_dims=True)
    else:
        product = multiply_matrices(inputs, matrix)
    return product + biases


@triton.jit
def compute_row_losses(
    outputs: tl.tensor,
    targets: tl.tensor,
    row_weights: tl.tensor,
    OUTPUT_COUNT: tl.constexpr,
    LOSS: tl.constexpr,
) -> tl.tuple:
    """Return the weighted terms of the loss and their derivatives, both 0 on padding."""
    is_output = tl.arange(0, outputs.shape[1])[None, :] < OUTPUT_COUNT
    log_normaliser = outputs
    if LOSS == "cross_entropy":
        logits = tl.where(is_output, outputs, float("-inf"))
        largest = tl.max(logits, 1, keep_dims=True)
        log_normaliser = largest + tl.log(tl.sum(tl.exp(logits - largest), 1, keep_dims=True))
    values, derivatives = compute_loss_term(outputs, targets, log_normaliser, LOSS)
    return (
        tl.where(is_output, values * row_weights, 0.0),
        tl.where(is_output, derivatives * row_weights, 0.0),
    )


@triton.jit
def compute_tile_gradient(
    points: tl.tensor,
    lane_jobs: tl.tensor,
    results: tl.tensor,
    inputs: tl.tensor,
    targets: tl.tensor,
    row_weights: tl.tensor,
    decay_pointer: tl.tensor,
    row_count: int,
    chunk_size: int,
    WIDTHS: tl.constexpr,
    OFFSETS: tl.constexpr,
    STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LOSS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write each active lane's gradient and loss on each chunk of rows. Grid: (lanes, chunks).

    The arguments are those of `compute_register_gradient`, except for these.

    Args:
        inputs: (row_count, PADDED[0]).
        targets: (row_count, PADDED[-1]).
        row_weights: (row_count,) each row's weight in the loss.
        PADDED: The padded widths.
        TILE: The rows in a tile, which divides `row_count` and `chunk_size`.
    """
    lane, chunk = tl.program_id(0), tl.program_id(1)
    if tl.load(lane_jobs + lane) < 0:
        return
    DEPTH: tl.constexpr = len(WIDTHS) - 1
    DTYPE: tl.constexpr = points.dtype.element_ty
    points += lane * STRIDE
    results += (chunk * tl.num_programs(0) + lane) * STRIDE
    # Sums over a tile's rows cross warps, so they are left until the last tile.
    matrices, biases, matrix_sums, bias_sums = (), (), (), ()
    for layer in tl.static_range(DEPTH):
        offsets, mask, bias_offsets, bias_mask = locate_layer(
            WIDTHS[layer], WIDTHS[layer + 1], PADDED[layer], PADDED[layer + 1]
        )
        matrices += (tl.load(points + OFFSETS[layer] + offsets, mask, 0.0),)
        biases += (tl.load(points + OFFSETS[layer] + bias_offsets, bias_mask, 0.0),)
        bias_sums += (tl.zeros((TILE, PADDED[layer + 1]), DTYPE),)
        if PADDED[layer + 1] == 1:
            matrix_sums += (tl.zeros((TILE, PADDED[layer]), DTYPE),)
        else:
            matrix_sums += (tl.zeros((PADDED[layer], PADDED[layer + 1]), DTYPE),)

    losses = tl.zeros((TILE, PADDED[DEPTH]), DTYPE)
    for first_row in range(
        chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, row_count), TILE
    ):
        rows = tl.cast(first_row, tl.int64) + tl.arange(0, TILE)[:, None]
        units = (tl.load(inputs + rows * PADDED[0] + tl.arange(0, PADDED[0])[None, :]),)
        slopes = ()
        for k in tl.static_range(DEPTH - 1):
            value, slope = apply_activation(
                apply_layer(matrices[k], biases[k], units[k]), ACTIVATION
            )
            units += (value,)
            slopes += (slope,)
        row_losses, deltas = compute_row_losses(
            apply_layer(matrices[DEPTH - 1], biases[DEPTH - 1], units[DEPTH - 1]),
            tl.load(targets + rows * PADDED[DEPTH] + tl.arange(0, PADDED[DEPTH])[None, :]),
            tl.load(row_weights + rows),
            WIDTHS[DEPTH],
            LOSS,
        )
        losses += row_losses
        new_matrix_sums, new_bias_sums = (), ()
        for k in tl.static_range(DEPTH - 1, -1, -1):
            if PADDED[k + 1] == 1:
                product = units[k] * deltas
            else:
                product = multiply_matrices(tl.trans(units[k]), deltas)
            new_matrix_sums = (matrix_sums[k] + product,) + new_matrix_sums  # noqa: RUF005
            new_bias_sums = (bias_sums[k] + deltas,) + new_bias_sums  # noqa: RUF005
            if k > 0:
                if PADDED[k + 1] == 1:
                    deltas = deltas * matrices[k] * slopes[k - 1]
                else:
                    deltas = multiply_matrices(deltas, tl.trans(matrices[k]))
                    deltas *= slopes[k - 1]
        matrix_sums, bias_sums = new_matrix_sums, new_bias_sums

    decay = tl.where(chunk == 0, tl.load(decay_pointer), 0.0)
    loss = tl.sum(losses)
    for layer in tl.static_range(DEPTH):
        offsets, mask, bias_offsets, bias_mask = locate_layer(
            WIDTHS[layer], WIDTHS[layer + 1], PADDED[layer], PADDED[layer + 1]
        )
        matrix, bias, matrix_sum = matrices[layer], biases[layer], matrix_sums[layer]
        if PADDED[layer + 1] == 1:
            matrix_sum = tl.sum(matrix_sum, 0, keep_dims=True)
        bias_sum = tl.sum(bias_sums[layer], 0, keep_dims=True)
        tl.store(results + OFFSETS[layer] + offsets, matrix_sum + 2.0 * decay * matrix, mask)
        tl.store(results + OFFSETS[layer] + bias_offsets, bias_sum + 2.0 * decay * bias, bias_mask)
        loss += decay * (tl.sum(matrix * matrix) + tl.sum(bias * bias))
    tl.store(results + STRIDE - 1, loss)


@triton.jit(do_not_specialize=["chunk_count", "size"])
def sum_chunks(
    chunk_results: tl.tensor, results: tl.tensor, chunk_count: int, size: int, BLOCK: tl.constexpr
) -> None:
    """Add `chunk_results` (chunk_count, size) into `results` (size,), in a fixed order."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), results.dtype.element_ty)
    for chunk in tl.range(chunk_count, loop_unroll_factor=4):
        total += tl.load(chunk_results + chunk * size + offsets, offsets < size, 0.0)
    tl.store(results + offsets, total, offsets < size)
