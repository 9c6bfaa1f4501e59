"""Search directions of BFGS and L-BFGS, for one descent in one Triton program.

With the step s, the change of gradient y and the inverse Hessian H, self-scaled BFGS
(Al-Baali, 1998) updates

    H <- scale H + along s s' + cross (Hy s' + s Hy'),
    cross = -scale / s'y,    along = (1 - cross y'Hy) / s'y.

`pairs` is a ring of (s, y), in which entry `pair_count` (modulo its length) is the newest.
"""

import triton
import triton.language as tl

from lowlands.strategies.gpu.vectors import combine_vectors, store_block

DENSE_PAIRS = tl.constexpr(2)  # the newest pair, and the one whose update is still pending
LIMITED_PAIRS = tl.constexpr(16)  # as on the CPU


@triton.jit
def compute_dense_direction(
    direction: tl.tensor,
    gradient: tl.tensor,
    pairs: tl.tensor,
    matrix: tl.tensor,
    pair_count: tl.tensor,
    products: tl.tuple,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Replace `direction` by -H gradient, and return its product with the gradient.

    The matrix is stored one update behind, so that each iteration reads and writes it once. The
    three coefficients of the pending update follow it, and Hy replaces y in the pending pair.

    Args:
        matrix: (STRIDE + 1, STRIDE). It is not read while `pair_count` is 0.
        products: s'y, y'y and s'gradient of the newest pair.
        scale: The self-scaling factor of this update.
    """
    DTYPE: tl.constexpr = direction.dtype.element_ty
    curvature, change_square, step_slope = products
    step = pairs + (pair_count % DENSE_PAIRS) * 2 * STRIDE
    change = step + STRIDE
    pending_step = pairs + ((pair_count + 1) % DENSE_PAIRS) * 2 * STRIDE
    pending_product = pending_step + STRIDE
    coefficients = matrix + STRIDE * STRIDE
    is_first = pair_count == 0
    diagonal = curvature / change_square
    pending_scale = tl.load(coefficients)
    pending_along = tl.load(coefficients + 1)
    pending_cross = tl.load(coefficients + 2)

    quadratic_terms = tl.zeros((BLOCK,), DTYPE)
    slope_terms = tl.zeros((BLOCK,), DTYPE)
    for first_column in range(0, STRIDE, BLOCK):
        columns = first_column + tl.arange(0, BLOCK)
        mask = columns < STRIDE
        y = tl.load(change + columns, mask, 0.0)
        g = tl.load(gradient + columns, mask, 0.0)
        if is_first:
            for first_row in range(0, STRIDE, ROWS):
                rows = first_row + tl.arange(0, ROWS)[:, None]
                entries = tl.where(rows == columns[None, :], diagonal, 0.0)
                tl.store(matrix + rows * STRIDE + columns[None, :], entries, (rows < STRIDE) & mask)
            h_gradient = diagonal * g
            h_change = diagonal * y
        else:
            s_columns = tl.load(pending_step + columns, mask, 0.0)[None, :]
            hy_columns = tl.load(pending_product + columns, mask, 0.0)[None, :]
            left_columns = pending_along * s_columns + pending_cross * hy_columns
            right_columns = pending_cross * s_columns
            sums = tl.zeros((ROWS, BLOCK), DTYPE)
            for first_row in range(0, STRIDE, ROWS):
                rows = first_row + tl.arange(0, ROWS)[:, None]
                pointers = matrix + rows * STRIDE + columns[None, :]
                entries = pending_scale * tl.load(pointers, (rows < STRIDE) & mask, 0.0)
                entries += tl.load(pending_step + rows, rows < STRIDE, 0.0) * left_columns
                entries += tl.load(pending_product + rows, rows < STRIDE, 0.0) * right_columns
                sums += entries * tl.load(gradient + rows, rows < STRIDE, 0.0)
                tl.store(pointers, entries, (rows < STRIDE) & mask)
            h_gradient = tl.sum(sums, 0)
            # The previous direction is -H times the previous gradient.
            h_change = h_gradient + tl.load(direction + columns, mask, 0.0)
        quadratic_terms += y * h_change
        slope_terms += g * h_change
        store_block(change + columns, h_change, mask)
        store_block(direction + columns, h_gradient, mask)

    scale = tl.where(is_first, 1.0, scale)
    cross = -scale / curvature
    along = (1.0 - cross * tl.sum(quadratic_terms)) / curvature
    tl.store(coefficients, scale)
    tl.store(coefficients + 1, along)
    tl.store(coefficients + 2, cross)
    step_factor = -along * step_slope - cross * tl.sum(slope_terms)
    combine_vectors(direction, -scale, direction, step_factor, step, gradient, STRIDE, BLOCK)
    return combine_vectors(
        direction, 1.0, direction, -cross * step_slope, change, gradient, STRIDE, BLOCK
    )


@triton.jit
def compute_limited_direction(
    direction: tl.tensor,
    gradient: tl.tensor,
    pairs: tl.tensor,
    curvatures: tl.tensor,
    pair_count: tl.tensor,
    products: tl.tuple,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Compute `direction` by the two-loop recursion, and return its product with the gradient.

    Each pass over the direction also takes the product that the next pass needs.

    Args:
        curvatures: (LIMITED_PAIRS,) s'y of each pair.
        products: s'y, y'y and s'gradient of the newest pair.
    """
    curvature, change_square, _ = products
    slot = pair_count % LIMITED_PAIRS
    count = tl.minimum(pair_count + 1, LIMITED_PAIRS)
    tl.store(curvatures + slot, curvature)
    slots = tl.arange(0, LIMITED_PAIRS)
    alphas = tl.zeros((LIMITED_PAIRS,), direction.dtype.element_ty)

    product = combine_vectors(
        direction, -1.0, gradient, 0.0, gradient, pairs + slot * 2 * STRIDE, STRIDE, BLOCK
    )
    for age in range(count):
        slot = (pair_count - age) % LIMITED_PAIRS
        change = pairs + (2 * slot + 1) * STRIDE
        alpha = product / tl.load(curvatures + slot)
        alphas = tl.where(slots == slot, alpha, alphas)
        is_oldest = age == count - 1
        older_step = 2 * ((slot + LIMITED_PAIRS - 1) % LIMITED_PAIRS)
        probe = pairs + tl.where(is_oldest, 2 * slot + 1, older_step) * STRIDE
        factor = tl.where(is_oldest, curvature / change_square, 1.0)
        product = combine_vectors(
            direction, factor, direction, -factor * alpha, change, probe, STRIDE, BLOCK
        )
    for index in range(count):
        slot = (pair_count + 1 - count + index) % LIMITED_PAIRS
        step = pairs + 2 * slot * STRIDE
        factor = tl.sum(tl.where(slots == slot, alphas, 0.0)) - product / tl.load(curvatures + slot)
        if index == count - 1:
            probe = gradient
        else:
            probe = pairs + (2 * ((slot + 1) % LIMITED_PAIRS) + 1) * STRIDE
        product = combine_vectors(direction, 1.0, direction, factor, step, probe, STRIDE, BLOCK)
    return product
